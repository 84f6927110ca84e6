//! What all passes of one controller share.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kube::Client;
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::{
    metrics::ControllerMetrics,
    running::Passes,
    settings::{Granularity, Role, Settings},
};
use crate::{
    Causes, Key,
    base::{panics::Panics, shared::shared, skips::Skipped, tasks::Tasks},
    children::Declared,
    cluster::{Cluster, ErasedSource, Informer, Subscription, Transport, Work},
    fleet::Fleet,
    guards::Guards,
    loops::Pacing,
    pass::{DELETION_BACKLOG, Memories, PassReport, PassSetup, PassStart},
    reads::{Reader, Travel},
    request::{Author, Layers, WriteLog, users_client},
    schedule::{ControllerId, Dispatcher, Election, Priority},
    values::{cause::Cause, state::Wait},
};

/// Keeps the history.
pub(crate) trait Recorder: Send + Sync {
    fn passed(&self, controller: &ControllerState, work: &Work, report: &PassReport);

    /// An event has come since the last pass began, and causes no other.
    fn ignored(&self, controller: &ControllerState, work: &Work, event: &Cause);
}

/// What the manager lends to its controllers.
#[derive(Clone)]
pub(crate) struct Runtime {
    pub name: String,
    pub tasks: Arc<Tasks>,
    pub cluster: Arc<Cluster>,
    pub fleet: Arc<Fleet>,
    pub dispatcher: Arc<Dispatcher>,
    pub layers: Arc<Layers>,
    pub election: Option<Arc<Election>>,
    pub client: Client,
    pub start_timeout: Duration,
    /// Reports are to list their writes.
    pub logs_writes: bool,
    pub recorder: Option<Arc<dyn Recorder>>,
    /// By the name of a controller that runs in each cluster.
    pub fleet_metrics: Arc<Mutex<BTreeMap<String, Weak<ControllerMetrics>>>>,
}

impl Runtime {
    /// For controllers whose primaries are in another cluster.
    pub fn in_cluster(&self, cluster: &Arc<Cluster>) -> Self {
        Self {
            tasks: cluster.registry.tasks.clone(),
            cluster: cluster.clone(),
            layers: self.layers.for_cluster(&cluster.transport).into(),
            client: users_client(cluster, &self.layers),
            ..self.clone()
        }
    }

    /// Of all clusters.
    pub fn informers(&self) -> Vec<Arc<Informer>> {
        [self.cluster.clone()]
            .into_iter()
            .chain(self.fleet.clusters())
            .flat_map(|cluster| cluster.registry.informers())
            .collect()
    }

    fn metrics_for(&self, controller: &str) -> Arc<ControllerMetrics> {
        if self.cluster.passport().is_none() {
            return ControllerMetrics::new().into();
        }
        shared(&self.fleet_metrics, controller.into(), ControllerMetrics::new)
    }
}

/// A controller that has been added. Dropping it stops its triggers.
pub(crate) struct Attached {
    pub controller: Arc<ControllerState>,
    pub passes: Arc<dyn Passes>,
    pub _listening: Vec<Subscription>,
    pub _task: DropGuard,
}

pub(crate) struct ControllerState {
    pub id: ControllerId,
    pub settings: Settings,
    pub setup: Arc<PassSetup>,
    pub memories: Arc<Memories>,
    pub panics: Arc<Panics>,
    pub(super) metrics: Arc<ControllerMetrics>,
    pub(super) recorder: Option<Arc<dyn Recorder>>,
    logs_writes: bool,
    start_timeout: Duration,
    dispatcher: Weak<Dispatcher>,
    /// A pass has run on a standby since the last term.
    has_stood_by: AtomicBool,
}

fn pass_setup(runtime: &Runtime, settings: &Settings, id: ControllerId) -> PassSetup {
    let travel = runtime
        .cluster
        .passport()
        .is_none()
        .then(|| Travel::new(runtime.fleet.clone(), &runtime.dispatcher, id, settings.concurrency));
    let with = |roles: &[Role]| ErasedSource::distinct(settings.with(roles));
    let mut author =
        Author::new(&runtime.name, &settings.name, &settings.slug(), settings.field_manager.clone());
    author.former_managers = settings.former_managers.clone();
    let (layers, pacing, claims_edited) = match settings.granularity {
        Granularity::Object => (runtime.layers.clone(), Pacing::WholePasses, true),
        Granularity::World { writes_at_once } => {
            (runtime.layers.limited_to(writes_at_once).into(), Pacing::SingleWrites, false)
        }
    };
    PassSetup {
        reader: Reader::new(
            runtime.cluster.clone(),
            travel,
            &settings.name,
            settings.permits.clone(),
            settings.sources(),
            author.qualified_name.clone(),
        ),
        declared: Declared {
            owned: with(&[Role::Owned]),
            undeletable: with(&[Role::Undeletable]),
            family: with(&[Role::Owned, Role::Descendant]),
            edited: with(&[Role::Edited]),
            scaled: with(&[Role::Scaled]),
            all: settings.sources(),
            finalizer: settings.finalizer.clone(),
            has_cleanup: settings.has_cleanup(),
            claims_edited,
        },
        guards: Guards::new(
            settings.guards.clone(),
            with(&[Role::Primary, Role::Reported]),
            with(&[Role::Owned]),
            runtime.election.clone(),
            !layers.is_dry_run,
        ),
        required: with(&[Role::Required]),
        author: author.into(),
        client: runtime.client.clone(),
        layers,
        pacing,
    }
}

impl ControllerState {
    /// `remembered` are the watches whose objects it has passes for.
    pub fn new(
        runtime: &Runtime,
        settings: Settings,
        id: ControllerId,
        remembered: Vec<ErasedSource>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            setup: pass_setup(runtime, &settings, id).into(),
            metrics: runtime.metrics_for(&settings.name),
            settings,
            memories: Memories::new(remembered).into(),
            panics: runtime.tasks.panics.clone(),
            recorder: runtime.recorder.clone(),
            logs_writes: runtime.logs_writes,
            start_timeout: runtime.start_timeout,
            dispatcher: Arc::downgrade(&runtime.dispatcher),
            has_stood_by: false.into(),
        })
    }

    /// Waits for each watch's first verdict, but not for ever: one stalled kind must not stop the rest.
    pub async fn first_verdicts(&self) {
        let sources = self.settings.sources();
        let verdicts = futures::future::join_all(sources.iter().map(ErasedSource::first_verdict));
        if tokio::time::timeout(self.start_timeout, verdicts).await.is_err() {
            tracing::warn!(controller = self.settings.name, "starting before every watch has a verdict");
        }
    }

    pub fn pass_start(&self, causes: &Causes) -> PassStart {
        let is_standby = self.settings.is_on_every_replica
            && self.dispatcher.upgrade().is_some_and(|dispatcher| dispatcher.is_standby());
        if is_standby {
            self.has_stood_by.store(true, Relaxed);
        }
        let start =
            PassStart { log: WriteLog::new(self.logs_writes), is_standby, ..self.start_of_look(causes) };
        self.with_current_kinds(start)
    }

    /// For a `Pass` that only reads.
    pub fn start_of_look(&self, causes: &Causes) -> PassStart {
        PassStart {
            setup: self.setup.clone(),
            causes: causes.clone(),
            log: WriteLog::default(),
            answers: 0,
            kind_changes: 0,
            is_standby: false,
        }
    }

    pub(super) fn with_current_kinds(&self, start: PassStart) -> PassStart {
        let answers = self.setup.declared.answers();
        PassStart {
            answers,
            kind_changes: self.setup.guards.begin_pass(&self.setup.declared.all, answers),
            ..start
        }
    }

    pub(super) fn transport(&self) -> &Transport {
        &self.setup.layers.transport
    }

    /// Calls `catch_up` whenever the replica comes to lead after passes on a standby.
    pub(super) async fn on_promotion(&self, catch_up: impl Fn()) {
        let Some(dispatcher) = self.dispatcher.upgrade().filter(|_| self.settings.is_on_every_replica) else {
            return;
        };
        loop {
            let term = dispatcher.term().await;
            if self.has_stood_by.swap(false, Relaxed) {
                catch_up();
            }
            term.cancelled().await;
        }
    }

    /// Lets its keys run.
    pub fn open(&self) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.open(self.id);
        }
    }

    pub fn enqueue(&self, work: Work, priority: Priority, cause: &Cause) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.add(self.id, work, priority, cause);
        }
    }

    pub fn enqueue_for(&self, work: Work, priority: Priority, causes: &Causes) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.add_for(self.id, work, priority, causes);
        }
    }

    /// Takes a key off the queue. False if it is running.
    pub fn dequeue(&self, work: &Work) -> bool {
        self.dispatcher.upgrade().is_none_or(|dispatcher| dispatcher.forget(self.id, work))
    }

    /// Whether any of these watches has changed since it was looked at.
    pub(super) fn has_changed(&self, waits: &[Wait]) -> bool {
        !waits.is_empty() && self.dispatcher.upgrade().is_some_and(|dispatcher| dispatcher.has_changed(waits))
    }

    pub fn dropped_deletions(&self, count: usize) {
        self.transport().skips.note(Skipped::Deletion, count, || {
            format!(
                "the controller {} has {DELETION_BACKLOG} unhandled deletions, and drops those of objects that it never handled",
                self.settings.name
            )
        });
    }

    /// `None` for the manager's own.
    pub fn cluster(&self) -> Option<&Key> {
        Some(&self.setup.reader.passport()?.name)
    }
}
