use std::{fs::File, path::PathBuf, process::ExitStatus, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::image::Container;
use crate::{Cluster, Result, error::Doing};

/// A process in a container. It is killed when this is dropped.
pub(super) struct Process {
    cluster: Cluster,
    /// For the janitor.
    name: String,
    id: Pid,
    /// Where bubblewrap writes the id of the program inside, since it passes no signal on.
    sandbox_info: PathBuf,
}

impl Process {
    pub fn start(container: &Container<'_>, words: &[String]) -> Result<Self> {
        let pod = container.pod;
        let name = format!("{}-{:x}", pod.name, fastrand::u64(..));
        let sandbox_info = pod.folder.join(format!("{name}.json"));
        let log = || File::options().create(true).append(true).open(pod.log_path()).doing("open a log file");
        let mut command = container.command(words, &sandbox_info)?;
        let id = pod.cluster.janitor().launch(&name, command.stdout(log()?).stderr(log()?))?;
        Ok(Self { cluster: pod.cluster.clone(), name, id, sandbox_info })
    }

    /// Only before [`Self::wait`] has returned, while the id is still ours.
    pub fn signal(&self, signal: Signal) {
        let info: Option<Value> =
            std::fs::read(&self.sandbox_info).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let inside = info.and_then(|info| Pid::from_raw(info["child-pid"].as_i64()?.try_into().ok()?));
        // It fails only for a process that has just ended.
        let _ = kill_process(inside.unwrap_or(self.id), signal);
    }

    pub async fn wait(&mut self) -> ExitStatus {
        loop {
            if let Some(exit) = self.cluster.janitor().reap(&self.name) {
                return exit;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.cluster.janitor().kill(&self.name);
    }
}
