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
    Pending,
    Failed {
        line: String,
        /// The host of the webhook that the server could not call.
        uncalled: Option<String>,
    },
    Done,
}

/// How a try has left the CRD.
pub(crate) enum Stored {
    Written,
    /// The server has yet to accept its names.
    Unjudged,
    Established,
    BeingDeleted,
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
            progress: Latest::new(InstallProgress::Pending),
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

    /// Why the replica is not ready. If only its own webhook is in the way, it must be: no call reaches it until then.
    pub fn obstacle(&self, own_webhook: Option<&String>) -> Option<String> {
        match &*self.progress.read() {
            InstallProgress::Pending => Some(format!("the CRD {} is not installed yet", self.key)),
            InstallProgress::Failed { uncalled: Some(host), .. } if Some(host) == own_webhook => None,
            InstallProgress::Failed { line, .. } => Some(line.clone()),
            InstallProgress::Done => None,
        }
    }

    /// Until it has succeeded.
    pub async fn run(self: Arc<Self>) {
        let mut backoff = Backoff::jittered(RETRY_BACKOFF.0, RETRY_BACKOFF.1);
        loop {
            match self.try_once().await {
                Ok(Stored::Established) => return self.progress.set(InstallProgress::Done),
                // Its objects' finalizers may be waiting for our reconciles.
                Ok(Stored::BeingDeleted) => self.progress.set(InstallProgress::Done),
                Ok(Stored::Written | Stored::Unjudged) => {}
                // Another replica was faster.
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    let line = format!("cannot install the CRD {}: {error}", self.key);
                    self.crds.layers.transport.skips.note(Skipped::Crd, 1, || line.clone());
                    self.progress.edit(|now| {
                        if *now != InstallProgress::Done {
                            *now = InstallProgress::Failed {
                                line,
                                uncalled: error.uncalled_webhook().map(Into::into),
                            };
                        }
                    });
                }
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }

    pub async fn try_once(&self) -> Result<Stored> {
        let (key, release) = (&self.key, &self.wanted.release);
        let stored = self.crds.get(key).await?;
        match self.wanted.step(stored.as_ref()) {
            UpgradeStep::Create(crd) => {
                self.crds.create(key, crd).await?;
                tracing::info!("installed the CRD {key} of release {release}");
                return Ok(Stored::Written);
            }
            UpgradeStep::Replace(crd) => {
                self.crds.replace(key, &crd).await?;
                tracing::info!("upgraded the CRD {key} to release {release}");
                return Ok(Stored::Written);
            }
            UpgradeStep::Keep => {}
            UpgradeStep::Outwait => return Ok(Stored::BeingDeleted),
            UpgradeStep::Yield(newer) => self.crds.layers.transport.skips.note(Skipped::Crd, 1, || {
                format!(
                    "leaving the CRD {key} as it is: release {newer} has installed it, and this is {release}"
                )
            }),
            UpgradeStep::Refuse(why) => return Err(Error::invalid("upgrade of the CRD", key.name(), why)),
        }
        match upgrade::is_established(&stored.unwrap_or_default()) {
            Ok(true) => Ok(Stored::Established),
            Ok(false) => Ok(Stored::Unjudged),
            Err(why) => Err(Error::invalid("names of the CRD", key.name(), why)),
        }
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
