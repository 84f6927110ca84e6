//! Saving etcd's data, and going back to it.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::Signal;

use crate::{Cluster, Error, Result, Stop, cluster::ETCD, error::Doing};

/// A copy of a cluster's etcd, from [`Cluster::save_etcd`]. Its files go with the cluster.
#[derive(Debug)]
pub struct EtcdCopy(PathBuf);

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let mut entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    // `snap` goes before `wal`, so that the log covers at least what the database holds.
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_folder(&entry.path(), &target)?
        } else {
            fs::copy(entry.path(), target).map(drop)?
        }
    }
    Ok(())
}

impl Cluster {
    /// Copies etcd's data, with every write that has been answered. etcd is paused meanwhile, and no connection is lost.
    ///
    /// # Errors
    /// [`Error::Setup`] if etcd does not answer, or the files cannot be copied.
    pub fn save_etcd(&self) -> Result<EtcdCopy> {
        // A lone etcd 3.4 can answer a write before it has logged it. A read of any key waits in line behind that.
        let read = ureq::post(format!("http://127.0.0.1:{}/v3/kv/range", self.etcd_port())).config();
        let read = read.proxy(None).timeout_global(Some(Duration::from_secs(60))).build();
        read.send(r#"{"key": "AA=="}"#).doing("wait for etcd's log")?;
        let mut janitor = self.janitor();
        let copy = tempfile::tempdir_in(janitor.folder()).doing("make a folder")?.keep();
        janitor.signal(ETCD, Signal::STOP)?;
        let copied = copy_folder(&janitor.folder().join(ETCD), &copy).doing("copy etcd's data");
        janitor.signal(ETCD, Signal::CONT)?;
        copied.map(|()| EtcdCopy(copy))
    }

    /// Goes back to a copy, revisions included, as after a disaster. The API servers that run are killed first, and
    /// started again afterwards.
    ///
    /// # Errors
    /// [`Error::Setup`] if the copy is another cluster's or cannot be read, and as [`Self::start_api_server`].
    pub async fn restore_etcd(&self, copy: &EtcdCopy) -> Result<()> {
        let folder = self.janitor().folder().to_owned();
        if !copy.0.starts_with(&folder) {
            return Err(Error::Setup("the copy is of another cluster's etcd".into()));
        }
        let mut running = self.instances();
        running.retain(|instance| !self.janitor().exited(&instance.name));
        for instance in &running {
            self.stop_instance(instance, Stop::Kill).await?;
        }
        self.janitor().kill(ETCD);
        fs::remove_dir_all(folder.join(ETCD))
            .and_then(|()| copy_folder(&copy.0, &folder.join(ETCD)))
            .doing("restore etcd's data")?;
        self.start_etcd()?;
        futures::future::try_join_all(running.iter().map(|instance| self.start_instance(instance)))
            .await
            .map(drop)
    }
}
