//! What stands for an image, and how a command is run in it.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use super::{
    environment::expand,
    items,
    replica::Pod,
    unsupported,
    volumes::{ACCOUNT_PATH, Mount},
};
use crate::{Error, Result, error::Doing, manifest::text};

/// As from the range that OpenShift gives a namespace.
const ARBITRARY_USER: u64 = 1_000_650_000;

/// What stands for a container image in [`Cluster::run_deployment`](crate::Cluster::run_deployment).
///
/// All replicas share this machine's network. So in arguments and variables, `0.0.0.0`, `[::]`, `::` and the missing host
/// of `:PORT` become the replica's own loopback address. The program must not listen anywhere else.
#[derive(Clone, Debug)]
pub struct Image(Source);

#[derive(Clone, Debug)]
enum Source {
    Binary(PathBuf),
    Unpacked(PathBuf),
}

impl Image {
    /// A program on this machine, in place of the entry point or of the first word of `command`.
    ///
    /// It sees this machine's files. So an argument or variable that is, or ends in `=` and, a path in a mounted volume
    /// gets the place where the kit keeps that. `KUBECONFIG` leads to the Pod's token, so the Pod must not set it. Other
    /// commands of probes and hooks run on this machine, with your rights.
    pub fn binary(path: impl Into<PathBuf>) -> Self {
        Self(Source::Binary(path.into()))
    }

    /// A real image, in the folder that `umoci unpack --rootless` has made. It needs `bwrap`, from bubblewrap, on the `PATH`.
    ///
    /// It runs as process 1, with a read-only root, and as the Pod's `runAsUser` or else an arbitrary user. Its volumes and
    /// its token are where they would be, and it has no kubeconfig. Mount points are added to the folder. If its entry
    /// point and default arguments have several words, a container with `args` must have a `command` too.
    pub fn unpacked(folder: impl Into<PathBuf>) -> Self {
        Self(Source::Unpacked(folder.into()))
    }
}

/// An image, with all that a Pod gives it.
pub(super) struct Container<'a> {
    pub pod: &'a Pod,
    source: Source,
    entry_point: Vec<String>,
    variables: BTreeMap<String, String>,
    mounts: Vec<Mount>,
}

impl<'a> Container<'a> {
    pub fn new(
        image: &Image,
        pod: &'a Pod,
        given: BTreeMap<String, String>,
        mounts: Vec<Mount>,
    ) -> Result<Self> {
        let absolute = |path: &Path| {
            path.canonicalize()
                .map_err(|why| Error::Manifest(format!("cannot use the image {}: {why}", path.display())))
        };
        let mut variables = BTreeMap::new();
        let (source, entry_point) = match &image.0 {
            Source::Binary(path) => {
                variables.insert("PATH".into(), "/usr/bin:/bin".into());
                // An empty one would have kube read the user's.
                if given.contains_key("KUBECONFIG") {
                    return Err(unsupported(
                        "a container that sets KUBECONFIG, except from an unpacked image",
                    ));
                }
                let path = absolute(path)?;
                let entry_point = vec![path.display().to_string()];
                (Source::Binary(path), entry_point)
            }
            Source::Unpacked(folder) => {
                let config =
                    std::fs::read(absolute(&folder.join("config.json"))?).doing("read config.json")?;
                let process =
                    serde_json::from_slice::<Value>(&config).doing("read config.json")?["process"].take();
                if security(pod, "runAsNonRoot") == true
                    && security(pod, "runAsUser").is_null()
                    && process["user"]["uid"] == 0
                {
                    return Err(Error::Manifest(
                        "the Pod has runAsNonRoot, and the image's user is root".into(),
                    ));
                }
                let has = |field: &str| !items(&pod.container()[field]).is_empty();
                if has("args") && !has("command") && items(&process["args"]).len() > 1 {
                    return Err(unsupported(
                        "`args` without `command`, where the image may have arguments that they replace",
                    ));
                }
                let pairs = items(&process["env"]).iter().filter_map(|pair| text(pair).split_once('='));
                variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
                (
                    Source::Unpacked(absolute(folder)?),
                    items(&process["args"]).iter().map(|word| text(word).into()).collect(),
                )
            }
        };
        variables.extend(given);
        Ok(Self { pod, source, entry_point, variables, mounts })
    }

    pub fn main_command(&self) -> Vec<String> {
        let words = |field: &str| {
            Vec::from_iter(
                items(&self.pod.container()[field]).iter().map(|word| expand(text(word), &self.variables)),
            )
        };
        let command = words("command");
        let start = if command.is_empty() { self.entry_point.clone() } else { self.further_command(command) };
        [start, words("args")].concat()
    }

    /// Puts our binary in place of the container's own program.
    pub fn further_command(&self, mut words: Vec<String>) -> Vec<String> {
        if let (Source::Binary(binary), Some(program)) = (&self.source, words.first_mut())
            && (self.pod.container()["command"][0] == *program
                || Path::new(program).file_name() == binary.file_name())
        {
            *program = binary.display().to_string();
        }
        words
    }

    /// Bubblewrap will describe its sandbox in the file `sandbox_info`.
    pub fn command(&self, words: &[String], sandbox_info: &Path) -> Result<Command> {
        let moved = if matches!(self.source, Source::Binary(_)) { &self.mounts[..] } else { &[] };
        let here = |value: &String| localized(value, self.pod.ip, moved);
        let (program, args) =
            words.split_first().ok_or_else(|| Error::Manifest("a command is empty".into()))?;
        let variables = self.variables.iter().map(|(name, value)| (name, here(value)));
        let mut command = match &self.source {
            Source::Binary(binary) => {
                let mut command =
                    Command::new(if binary == Path::new(program) { program.clone() } else { here(program) });
                let has_token = self.mounts.iter().any(|mount| mount.path == ACCOUNT_PATH);
                let kubeconfig =
                    if has_token { self.pod.token.kubeconfig()? } else { self.pod.folder.join("no-token") };
                command
                    .env_clear()
                    .env("HOME", &self.pod.folder)
                    .envs(variables)
                    .env("KUBECONFIG", kubeconfig);
                command
            }
            Source::Unpacked(folder) => {
                let mut command = self.sandbox(&folder.join("rootfs"), sandbox_info);
                variables.for_each(|(name, value)| _ = command.args(["--setenv", name, &value]));
                command.args(["--", program]);
                command
            }
        };
        command.args(args.iter().map(here)).current_dir(&self.pod.folder);
        Ok(command)
    }

    fn sandbox(&self, root: &Path, info: &Path) -> Command {
        let user = security(self.pod, "runAsUser").as_u64().unwrap_or(ARBITRARY_USER).to_string();
        // Only a shell can hand a program a third file without unsafe code.
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"exec bwrap --info-fd 3 "$@" 3>"$0""#]).arg(info);
        command.args(["--unshare-user", "--uid", &user, "--gid", "0", "--cap-drop", "ALL"]);
        command.args(["--unshare-pid", "--as-pid-1", "--die-with-parent", "--clearenv"]);
        command.arg("--bind").arg(root).args(["/", "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]);
        for mount in &self.mounts {
            command
                .arg(if mount.is_read_only { "--ro-bind" } else { "--bind" })
                .arg(&mount.source)
                .arg(&mount.path);
        }
        command.args(["--remount-ro", "/"]);
        command
    }
}

/// The container's setting, or else the Pod's.
fn security<'a>(pod: &'a Pod, field: &str) -> &'a Value {
    pod.container()["securityContext"].get(field).unwrap_or(&pod.template["spec"]["securityContext"][field])
}

/// An argument or variable, as a process on this machine needs it.
fn localized(word: &str, ip: IpAddr, mounts: &[Mount]) -> String {
    let (flag, value) = word.split_at(word.find('=').map_or(0, |at| at + 1));
    // They are in the order of their paths, so the innermost is last.
    let moved = mounts.iter().rev().find_map(|mount| {
        let rest = value.strip_prefix(&mount.path).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
        Some(format!("{flag}{}{rest}", mount.source.display()))
    });
    let is_separator = |c: char| c.is_whitespace() || "=,;\"'".contains(c);
    let on_loopback = |part: &str| {
        let bare = part.trim_end_matches(is_separator);
        let (scheme, address) = bare.split_at(bare.find("://").map_or(0, |at| at + 3));
        let is_port = |rest: &&str| {
            rest.strip_prefix(':')
                .is_some_and(|port| port.split('/').next().unwrap_or_default().parse::<u16>().is_ok())
        };
        let rest = ["0.0.0.0", "[::]", ""].iter().find_map(|any| address.strip_prefix(any).filter(is_port));
        let rest = rest.or(["0.0.0.0", "[::]", "::"].contains(&address).then_some(""));
        rest.map_or(part.into(), |rest| format!("{scheme}{ip}{rest}{}", &part[bare.len()..]))
    };
    moved.unwrap_or_else(|| word.split_inclusive(is_separator).map(on_loopback).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wildcard_addresses_and_mounted_paths_are_changed() {
        let mount =
            |path: &str, source: &str| Mount { path: path.into(), source: source.into(), is_read_only: true };
        let mounts = [mount("/etc/a", "/pod/outer"), mount("/etc/a/b", "/pod/inner")];
        for (word, expected) in [
            ("--listen=:80", "--listen=127.20.0.1:80"),
            ("0.0.0.0:80", "127.20.0.1:80"),
            ("-l=[::]:80", "-l=127.20.0.1:80"),
            ("op --a=1 --opt=listen=:80,b ':81'", "op --a=1 --opt=listen=127.20.0.1:80,b '127.20.0.1:81'"),
            ("--host=0.0.0.0", "--host=127.20.0.1"),
            ("::", "127.20.0.1"),
            ("http://0.0.0.0:80/a", "http://127.20.0.1:80/a"),
            ("--allow=0.0.0.0/0 a::b :", "--allow=0.0.0.0/0 a::b :"),
            ("--peer=hooks:80", "--peer=hooks:80"),
            ("10.0.0.0:80", "10.0.0.0:80"),
            ("/etc/a", "/pod/outer"),
            ("--file=/etc/a/b/c", "--file=/pod/inner/c"),
            ("/etc/ab", "/etc/ab"),
        ] {
            assert_eq!(localized(word, [127, 20, 0, 1].into(), &mounts), expected);
        }
    }
}
