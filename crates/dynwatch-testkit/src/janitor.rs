//! Ends a cluster's processes and removes its folder, however the test process ends.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use crate::{Result, error::Doing};

/// Destructors do not run for statics, or on Ctrl-C or kill -9, but a pipe always closes. Each line
/// lists the process groups that are alive; the last list is killed when the pipe closes.
const SCRIPT: &str = r#"
trap '' INT TERM HUP
while read -r line; do alive=$line; done
[ -z "$alive" ] || kill -9 $alive
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"#;

#[derive(Debug)]
pub(crate) struct Janitor {
    folder: PathBuf,
    shell: Child,
    processes: BTreeMap<String, Child>,
}

impl Janitor {
    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("dynwatch-testkit-").tempdir().doing("make a folder")?;
        let shell = Command::new("/bin/sh")
            .args(["-c", SCRIPT, "janitor"])
            .arg(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .doing("start /bin/sh")?;
        Ok(Self { folder: folder.keep(), shell, processes: BTreeMap::new() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// `name` tells apart the processes of one binary.
    pub fn spawn(&mut self, binary: &Path, name: &str, args: &[String]) -> Result<()> {
        let log = File::create(self.log_path(name)).doing("create a log file")?;
        let mut command = Command::new(binary);
        command
            .args(args)
            // No proxy setting, kubeconfig or ETCD_* variable of the user's may reach the servers.
            .env_clear()
            // The servers are small and short-lived, so they may trade memory for CPU.
            .env("GOGC", "200")
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .stderr(log);
        self.launch(name, &mut command).map(drop)
    }

    /// Gives the process's id. It leads a group, so that what it starts ends with it.
    pub fn launch(&mut self, name: &str, command: &mut Command) -> Result<Pid> {
        let child = command
            .stdin(Stdio::null())
            .process_group(0)
            .spawn()
            .doing(format_args!("start {}", command.get_program().display()))?;
        let id = Pid::from_child(&child);
        self.processes.insert(name.into(), child);
        self.report();
        Ok(id)
    }

    pub fn signal(&mut self, name: &str, signal: Signal) -> Result<()> {
        let Some(child) = self.processes.get(name) else { return Ok(()) };
        rustix::process::kill_process(Pid::from_child(child), signal).doing(format_args!("signal {name}"))
    }

    pub fn kill(&mut self, name: &str) -> Option<ExitStatus> {
        let mut child = self.processes.remove(name)?;
        // Both come before the id is freed for reuse by the wait.
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        self.report();
        child.wait().ok()
    }

    pub fn exited(&mut self, name: &str) -> bool {
        self.reap(name);
        !self.processes.contains_key(name)
    }

    /// Forgets a process that has ended, and gives its status.
    pub fn reap(&mut self, name: &str) -> Option<ExitStatus> {
        let id = WaitId::Pid(Pid::from_child(self.processes.get(name)?));
        let ended = waitid(id, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
        if matches!(ended, Ok(None)) { None } else { self.kill(name) }
    }

    pub fn log_tail(&self, name: &str) -> String {
        let log = std::fs::read(self.log_path(name)).unwrap_or_default();
        String::from_utf8_lossy(&log[log.len().saturating_sub(2000)..]).into_owned()
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    fn report(&mut self) {
        let ids: Vec<String> = self.processes.values().map(|child| format!("-{}", child.id())).collect();
        if let Some(pipe) = &mut self.shell.stdin {
            let _ = pipe.write_all(format!("{}\n", ids.join(" ")).as_bytes());
        }
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        while let Some(name) = self.processes.keys().next().cloned() {
            self.kill(&name);
        }
        // Closes the pipe first, so the shell removes the folder.
        let _ = self.shell.wait();
    }
}
