//! What all passes of one controller share.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use kube::Client;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::DropGuard;

use super::{Role, Settings, metrics::ControllerMetrics};
use crate::{
    Causes, Key, PastPass,
    base::{clock, panics::Panics, scrape::Scrape, skips::Skipped},
    claims::{Pool, Reader},
    history::{Archive, Subject, Trail},
    informer::{Registry, Subscription},
    memory::{DELETION_BACKLOG, Memories},
    queue::{ControllerId, Dispatcher, Priority, QueueStats, Work},
    values::{cause::Cause, state::Wait},
    watch::ErasedSource,
    writes::{Gate, Writer, events::Events, lookout},
};

/// Each is a series of its own, so their number is limited.
const REPORTED_FIGHTS: usize = 100;

/// What the manager lends to its controllers.
pub(crate) struct Runtime {
    pub name: String,
    pub client: Client,
    pub registry: Arc<Registry>,
    pub pool: Arc<Pool>,
    pub dispatcher: Arc<Dispatcher>,
    pub gate: Arc<Gate>,
    pub start_timeout: Duration,
    pub archive: Option<Arc<Mutex<Archive<PastPass>>>>,
    pub is_planning: bool,
}

/// A controller that has been added. Dropping it stops its triggers.
pub(crate) struct Attached {
    pub controller: Arc<ControllerState>,
    pub _listening: Vec<Subscription>,
    pub _task: DropGuard,
}

pub(crate) struct ControllerState {
    pub id: ControllerId,
    pub settings: Settings,
    pub memories: Arc<Memories>,
    pub writer: Arc<Writer>,
    pub client: Client,
    pub panics: Arc<Panics>,
    pub(super) archive: Option<Arc<Mutex<Archive<PastPass>>>>,
    pub(super) metrics: ControllerMetrics,
    start_timeout: Duration,
    dispatcher: Weak<Dispatcher>,
}

impl ControllerState {
    /// `remembered` are the watches whose objects it has passes for.
    pub fn new(
        runtime: &Runtime,
        settings: Settings,
        id: ControllerId,
        remembered: Vec<ErasedSource>,
    ) -> Arc<Self> {
        let mark = format!("{}/{}", runtime.name, settings.name);
        let dispatcher = Arc::downgrade(&runtime.dispatcher);
        let qualified_name = format!("{}.dynwatch/{}", runtime.name, settings.slug());
        let (pool, permits) = (runtime.pool.clone(), settings.permits.clone());
        let writer = Writer {
            reader: Reader::new(pool, &settings.name, permits, settings.sources(), qualified_name.clone()),
            transport: runtime.registry.transport.clone(),
            gate: runtime.gate.clone(),
            field_manager: settings.field_manager.clone().unwrap_or_else(|| mark.clone()),
            mark,
            children_finalizer: qualified_name,
            owned: settings.with(&[Role::Owned]).cloned().collect(),
            edited: settings.with(&[Role::Edited]).cloned().collect(),
            scaled: settings.with(&[Role::Scaled]).cloned().collect(),
            declared: settings.sources(),
            has_cleanup: settings.finalizer.is_some(),
            is_planning: runtime.is_planning,
            world_limit: settings.world_writes.map(|limit| Semaphore::new(limit.min(Semaphore::MAX_PERMITS))),
            events: Events::new(format!("{}/{}", runtime.name, settings.slug())),
            tasks: runtime.registry.tasks.clone(),
            lookouts: Semaphore::new(lookout::CONNECTIONS).into(),
            wake: Arc::new(move |work, cause| {
                dispatcher
                    .upgrade()
                    .into_iter()
                    .for_each(|dispatcher| dispatcher.add(id, work.clone(), Priority::High, cause))
            }),
        };
        Arc::new(Self {
            id,
            settings,
            memories: Memories::new(remembered).into(),
            writer: writer.into(),
            client: runtime.client.clone(),
            panics: runtime.registry.tasks.panics.clone(),
            archive: runtime.archive.clone(),
            metrics: ControllerMetrics::new(),
            start_timeout: runtime.start_timeout,
            dispatcher: Arc::downgrade(&runtime.dispatcher),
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

    pub fn trail(&self, causes: &Causes) -> Trail {
        Trail::new(causes.clone(), self.archive.is_some() || self.writer.is_planning)
    }

    /// What a key's passes are filed under.
    pub fn subject(&self, work: &Work) -> Subject {
        let watch = work.handle.as_ref().map(|handle| handle.id());
        let key = watch.map_or_else(|| Key::new("", &self.settings.name), |_| work.key.clone());
        Subject { key, controller: self.id, watch }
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
        self.writer.transport.skips.note(Skipped::Deletion, count, || {
            format!(
                "the controller {} has {DELETION_BACKLOG} unhandled deletions, and drops those of objects that it never handled",
                self.settings.name
            )
        });
    }

    pub fn report(&self, scrape: &mut Scrape, queue: &QueueStats) {
        let name = &self.settings.name;
        self.metrics.report(scrape, name, self.settings.concurrency, queue);
        // Anyone can read the metrics, so no label names an object.
        let mut fights = BTreeMap::<_, BTreeSet<_>>::new();
        for fight in self.memories.fights(clock::now()) {
            let manager = fight.manager_without_names();
            fights.entry([fight.field, fight.kind, manager]).or_default().insert(fight.key);
        }
        for ([field, kind, manager], objects) in fights.iter().take(REPORTED_FIGHTS) {
            let labels =
                [("controller", name.as_str()), ("field", field), ("kind", kind), ("manager", manager)];
            let help = "Objects whose writes are slowed because this field keeps changing.";
            scrape.gauge("dynwatch_write_loop", help, &labels, objects.len() as f64);
        }
        let help = "Reads and kinds of children that a controller's objects are woken for.";
        scrape.gauge("dynwatch_claims", help, &[("controller", name)], self.writer.reader.claims() as f64);
        let help = "Objects that a controller remembers something of between passes.";
        scrape.gauge(
            "dynwatch_remembered_objects",
            help,
            &[("controller", name)],
            self.memories.len() as f64,
        );
    }
}
