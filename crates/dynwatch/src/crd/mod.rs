//! The operator's own CRDs.
//!
//! A replica leads only once each `Installation` is done, as `upgrade` decides, since an old schema would drop fields of
//! a status. The leader then runs the `migration` of stored objects.

mod migration;
mod upgrade;

use std::{sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use parking_lot::Mutex;
use serde_json::Value;

pub(crate) use self::migration::Migration;
use self::upgrade::{UpgradeStep, WantedCrd};
use crate::{
    Error, Key,
    base::{backoff::Backoff, latest::Latest, skips::Skipped},
    request::Remote,
    values::{error::Result, served::Served},
};

const RETRY_BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

#[derive(Clone, Debug, PartialEq, Eq)]
enum InstallProgress {
    Untried,
    Failed(String),
    Done,
}

#[derive(Clone, Default)]
pub(crate) struct Installations(Arc<Mutex<Vec<Arc<Installation>>>>);

impl Installations {
    pub fn add(&self, installation: Arc<Installation>) -> Result<()> {
        let mut all = self.0.lock();
        if all.iter().any(|other| other.key == installation.key) {
            return Err(Error::invalid("CRD", installation.key.name(), "the manager installs it already"));
        }
        all.push(installation);
        Ok(())
    }

    pub fn all(&self) -> Vec<Arc<Installation>> {
        self.0.lock().clone()
    }

    pub async fn done(self) {
        for installation in self.all() {
            installation.progress.follow().wait_for(|now| *now == InstallProgress::Done).await;
        }
    }
}

pub(crate) struct Installation {
    pub key: Key,
    progress: Latest<InstallProgress>,
    wanted: WantedCrd,
    crds: Remote,
}

impl Installation {
    pub fn new(crd: CustomResourceDefinition, release: &str, crds: Remote) -> Result<Self> {
        let wanted = WantedCrd::new(crd, release)?;
        Ok(Self {
            key: Key::new("", wanted.name()),
            progress: Latest::new(InstallProgress::Untried),
            wanted,
            crds,
        })
    }

    /// Without a version.
    pub fn kind(&self) -> Served {
        let spec = &self.wanted.crd.spec;
        Served {
            group: spec.group.clone(),
            kind: spec.names.kind.clone(),
            plural: spec.names.plural.clone(),
            namespaced: spec.scope == "Namespaced",
            ..Served::default()
        }
    }

    /// Why the replica cannot lead yet.
    pub fn obstacle(&self) -> Option<String> {
        match &*self.progress.read() {
            InstallProgress::Untried => Some(format!("the CRD {} is not installed yet", self.key)),
            InstallProgress::Failed(line) => Some(line.clone()),
            InstallProgress::Done => None,
        }
    }

    /// Until it has succeeded.
    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::jittered(RETRY_BACKOFF.0, RETRY_BACKOFF.1);
        loop {
            match self.try_once().await {
                Ok(true) => return self.progress.set(InstallProgress::Done),
                // Its objects' finalizers may be waiting for our reconciles.
                Ok(false) => self.progress.set(InstallProgress::Done),
                // Another replica was faster.
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    let line = format!("cannot install the CRD {}: {error}", self.key);
                    self.crds.layers.transport.skips.note(Skipped::Crd, 1, || line.clone());
                    self.progress.edit(|now| {
                        if *now != InstallProgress::Done {
                            *now = InstallProgress::Failed(line);
                        }
                    });
                }
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }

    /// False while the stored CRD is being deleted.
    pub async fn try_once(&self) -> Result<bool> {
        let (key, release) = (&self.key, &self.wanted.release);
        match self.wanted.step(self.crds.get(key).await?.as_ref()) {
            UpgradeStep::Create(crd) => {
                self.crds.create(key, crd).await?;
                tracing::info!("installed the CRD {key} of release {release}");
            }
            UpgradeStep::Replace(crd) => {
                self.crds.replace(key, &crd).await?;
                tracing::info!("upgraded the CRD {key} to release {release}");
            }
            UpgradeStep::Keep => {}
            UpgradeStep::Outwait => return Ok(false),
            UpgradeStep::Yield(newer) => self.crds.layers.transport.skips.note(Skipped::Crd, 1, || {
                format!(
                    "leaving the CRD {key} as it is: release {newer} has installed it, and this is {release}"
                )
            }),
            UpgradeStep::Refuse(why) => return Err(Error::invalid("upgrade of the CRD", key.name(), why)),
        }
        Ok(true)
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
