//! What stands for an image, and how a command is run in it.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use super::{environment::expand, items, replica::Pod, volumes::Mount};
use crate::{Error, Result, error::Doing, manifest::text};

/// As from the range that OpenShift gives a namespace.
const ARBITRARY_USER: u64 = 1_000_650_000;

/// What stands for a container image in [`Cluster::run_deployment`](crate::Cluster::run_deployment).
///
/// All replicas share this machine's network. So an argument or variable that is, or ends in `=` and, `:PORT`,
/// `0.0.0.0:PORT` or `[::]:PORT` gets the replica's own loopback address. The program must not listen anywhere else.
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
    /// gets the place where the kit keeps that. `KUBECONFIG` leads to the Pod's token. Other commands of probes and hooks
    /// are this machine's.
    pub fn binary(path: impl Into<PathBuf>) -> Self {
        Self(Source::Binary(path.into()))
    }

    /// A real image, in the folder that `umoci unpack` has made. It needs `bwrap`, from bubblewrap, on the `PATH`.
    ///
    /// It runs as process 1, with a read-only root, and as the Pod's `runAsUser` or else an arbitrary user. Its volumes and
    /// its token are where they would be, and it has no kubeconfig. Mount points are added to the folder.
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
                variables.insert("KUBECONFIG".into(), pod.token.kubeconfig()?.display().to_string());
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
            Source::Binary(_) => {
                let mut command = Command::new(here(program));
                command.env_clear().envs(variables);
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
    let port = [":", "0.0.0.0:", "[::]:"].iter().find_map(|any| value.strip_prefix(any)?.parse::<u16>().ok());
    // They are in the order of their paths, so the innermost is last.
    let moved = mounts.iter().rev().find_map(|mount| {
        let rest = value.strip_prefix(&mount.path).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
        Some(format!("{flag}{}{rest}", mount.source.display()))
    });
    port.map(|port| format!("{flag}{ip}:{port}")).or(moved).unwrap_or_else(|| word.into())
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
