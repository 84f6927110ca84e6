//! What a manager's handles share, and the order in which it starts and stops.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{additions::Additions, rbac::Rules};
use crate::{
    Error, Handle,
    cluster::Set,
    controller::{Attached, ControllerState, Passes, Runtime, Settings},
    explain::Chronicle,
    schedule::{Campaign, ControllerId},
    values::{error::Result, served::Served},
};

/// `ManagerBuilder` documents each.
#[derive(Clone, Copy)]
pub(super) struct Shutdown {
    pub delay: Duration,
    pub grace: Duration,
}

pub(super) struct Core {
    pub runtime: Runtime,
    pub chronicle: Option<Chronicle>,
    #[cfg(feature = "plan")]
    pub rehearsal: Option<Arc<crate::request::Rehearsal>>,
    #[cfg(feature = "server")]
    pub history_callers: Mutex<Option<super::Callers>>,
    /// Another port has the pages, so that of `serve` answers only probes.
    #[cfg(feature = "server")]
    pub has_moved_pages: AtomicBool,
    pub additions: Additions,
    pub sets: Mutex<Vec<Weak<Set>>>,
    /// Set once every watch has had a verdict. One that starts later does not make the manager unready.
    pub has_synced: AtomicBool,
    #[cfg(feature = "crds")]
    pub installations: crate::crd::Installations,
    pub webhook_host: std::sync::OnceLock<String>,
    /// The kinds that this manager's webhooks convert.
    pub converted: Mutex<Vec<Served>>,
    /// The rights that CRDs and webhooks need.
    pub further_rules: Mutex<Rules>,
    /// By the name of a ClusterRole of their own.
    pub separate_rules: Mutex<BTreeMap<String, Rules>>,
    pub shutdown: Shutdown,
    /// From the order to shut down. `stopping` follows after the delay.
    pub is_leaving: AtomicBool,
    pub stopping: CancellationToken,
    pub is_offline: bool,
    /// By slug, since two names with one slug would share a finalizer, and by the number of another cluster.
    controllers: Mutex<BTreeMap<(String, Option<u64>), Attached>>,
    resign: CancellationToken,
    resigned: CancellationToken,
}

impl Core {
    pub fn new(
        runtime: Runtime,
        chronicle: Option<Chronicle>,
        #[cfg(feature = "plan")] rehearsal: Option<Arc<crate::request::Rehearsal>>,
        shutdown: Shutdown,
        is_offline: bool,
    ) -> Self {
        Self {
            is_offline,
            runtime,
            chronicle,
            #[cfg(feature = "plan")]
            rehearsal,
            #[cfg(feature = "server")]
            history_callers: Mutex::default(),
            #[cfg(feature = "server")]
            has_moved_pages: AtomicBool::new(false),
            additions: Additions::default(),
            sets: Mutex::default(),
            has_synced: AtomicBool::new(false),
            #[cfg(feature = "crds")]
            installations: Default::default(),
            webhook_host: std::sync::OnceLock::new(),
            converted: Mutex::default(),
            further_rules: Mutex::default(),
            separate_rules: Mutex::default(),
            stopping: CancellationToken::new(),
            controllers: Mutex::default(),
            shutdown,
            is_leaving: AtomicBool::new(false),
            resign: CancellationToken::new(),
            resigned: CancellationToken::new(),
        }
    }

    pub fn campaign(&self, campaign: Campaign, lease: Handle<Lease>) {
        let Runtime { layers, dispatcher, tasks, .. } = &self.runtime;
        let (running, resigned) = (
            campaign.supervise(lease, layers.authority.clone(), dispatcher.clone(), self.resign.clone()),
            self.resigned.clone().drop_guard(),
        );
        let (installed, resign) = (self.crds_installed(), self.resign.clone());
        tasks.spawn(crate::schedule::ELECTION_TASK, async move {
            // A replica that cannot work yet must leave the Lease to one that can.
            resign.run_until_cancelled(installed).await;
            running.await;
            drop(resigned);
        });
    }

    pub(super) fn crds_installed(&self) -> impl Future<Output = ()> + use<> {
        #[cfg(feature = "crds")]
        return self.installations.clone().done();
        #[cfg(not(feature = "crds"))]
        std::future::ready(())
    }

    pub fn check_not_stopping(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// `runtime` is that of the cluster in which it is to run.
    pub fn add(
        &self,
        runtime: &Runtime,
        settings: &Settings,
        attach: impl FnOnce(&Runtime) -> Attached,
    ) -> Result<ControllerId> {
        settings.check(&runtime.cluster.registry, &self.runtime.cluster.registry)?;
        let slug = settings.slug();
        let cluster = runtime.cluster.passport().map(|passport| passport.number);
        let mut controllers = self.controllers.lock();
        self.check_not_stopping()?;
        // Those of the fleet are counted in sum, and apart from the manager's own.
        let mut namesakes = controllers.range((slug.clone(), None)..=(slug.clone(), Some(u64::MAX)));
        if let Some((_, other)) =
            namesakes.find(|((_, other), _)| *other == cluster || other.is_none() || cluster.is_none())
        {
            let reason =
                format!("the manager already has a controller named {:?}", other.controller.settings.name);
            return Err(Error::invalid("controller name", &settings.name, reason));
        }
        Ok(controllers.entry((slug, cluster)).or_insert(attach(runtime)).controller.id)
    }

    pub fn remove(&self, id: ControllerId) {
        let attached =
            self.controllers.lock().extract_if(.., |_, attached| attached.controller.id == id).next();
        if let Some((_, attached)) = attached {
            attached.controller.retire(&self.runtime.dispatcher);
        }
        self.runtime.dispatcher.remove_controller(id);
    }

    pub fn sets(&self) -> Vec<Arc<Set>> {
        self.sets.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Those of the manager's own cluster.
    pub fn controllers(&self) -> Vec<Arc<ControllerState>> {
        self.all_controllers().into_iter().filter(|controller| controller.cluster().is_none()).collect()
    }

    /// Namesakes are next to each other.
    pub fn all_controllers(&self) -> Vec<Arc<ControllerState>> {
        self.controllers.lock().values().map(|attached| attached.controller.clone()).collect()
    }

    /// In the order in which they were added.
    pub fn passes(&self) -> Vec<(Arc<ControllerState>, Arc<dyn Passes>)> {
        let controllers = self.controllers.lock();
        let mut all = Vec::from_iter(
            controllers.values().map(|added| (added.controller.clone(), added.passes.clone())),
        );
        all.sort_by_key(|(controller, _)| controller.id);
        all
    }

    pub async fn run(&self, shutdown: impl Future) -> Result<()> {
        self.run_as(true, shutdown).await
    }

    /// The queue stays closed, unless an election is won. So passes run only as `work` calls them.
    pub async fn stand_by(&self, work: impl Future) -> Result<()> {
        self.run_as(false, work).await
    }

    async fn run_as(&self, runs_passes: bool, shutdown: impl Future) -> Result<()> {
        let Runtime { tasks, dispatcher, .. } = &self.runtime;
        if self.is_offline {
            return Err(Error::invalid("call", "run", "the manager is offline"));
        }
        if !tasks.start() {
            return Err(match tasks.is_stopped() {
                true => Error::Stopped,
                false => Error::invalid("call", "run", "the manager is running already"),
            });
        }
        let halts = Halts(self);
        let leads_alone = runs_passes && self.runtime.election.is_none();
        if runs_passes && !leads_alone {
            dispatcher.stand_for_election();
        }
        let leading_alone = async {
            self.crds_installed().await;
            dispatcher.begin_term();
            std::future::pending().await
        };
        let shutdown = async {
            shutdown.await;
            self.is_leaving.store(true, Relaxed);
            if !self.shutdown.delay.is_zero() {
                tokio::time::sleep(self.shutdown.delay).await;
            }
        };
        tokio::select! {
            biased;
            () = leading_alone, if leads_alone && !self.runtime.layers.is_dry_run => {}
            () = shutdown => {}
        }

        // The caches and the Lease are kept up until the last reconcile has ended.
        self.stopping.cancel();
        if tokio::time::timeout(self.shutdown.grace, dispatcher.drain()).await.is_err() {
            tracing::warn!("cancelling the reconciles that outlasted {:?}", self.shutdown.grace);
            dispatcher.end_term();
            dispatcher.drain().await;
        }
        self.additions.end_tasks().await;
        if self.runtime.election.is_some() {
            self.resign.cancel();
            self.resigned.cancelled().await;
        }
        drop(halts);
        tasks.ended().await;
        Ok(())
    }

    /// Ends everything at once.
    pub fn halt(&self) {
        let Runtime { tasks, cluster, dispatcher, layers, .. } = &self.runtime;
        self.stopping.cancel();
        dispatcher.close();
        layers.authority.open_until(None);
        dispatcher.end_term();
        tasks.stop();
        let controllers = std::mem::take(&mut *self.controllers.lock());
        for attached in controllers.into_values() {
            dispatcher.remove_controller(attached.controller.id);
        }
        self.additions.clear();
        self.runtime.fleet.clear();
        cluster.transport.close();
    }
}

/// Also covers a `run` future that is dropped.
struct Halts<'a>(&'a Core);

impl Drop for Halts<'_> {
    fn drop(&mut self) {
        self.0.halt();
    }
}
