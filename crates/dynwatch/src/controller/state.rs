//! What all passes of one controller share.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use kube::{Client, runtime::events::Recorder};
use tokio_util::sync::DropGuard;

use super::{Role, Settings, metrics::ControllerMetrics};
use crate::{
    base::{panics::Panics, scrape::Scrape, skips::Skipped},
    informer::{Registry, Subscription},
    memory::{DELETION_BACKLOG, Memories},
    queue::{ControllerId, Dispatcher, Priority, QueueStats, Work},
    values::state::Wait,
    watch::ErasedSource,
    writes::{Gate, Writer},
};

/// What the manager lends to its controllers.
pub(crate) struct Runtime {
    pub name: String,
    pub client: Client,
    pub registry: Arc<Registry>,
    pub dispatcher: Arc<Dispatcher>,
    pub gate: Arc<Gate>,
    pub start_timeout: Duration,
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
    pub recorder: Recorder,
    pub panics: Arc<Panics>,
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
        let writer = Writer {
            transport: runtime.registry.transport.clone(),
            gate: runtime.gate.clone(),
            field_manager: settings.field_manager.clone().unwrap_or_else(|| mark.clone()),
            mark,
            children_finalizer: format!("{}.dynwatch/{}", runtime.name, settings.slug()),
            owned: settings.with(&[Role::Owned]).cloned().collect(),
            has_cleanup: settings.finalizer.is_some(),
        };
        let reporter = format!("{}/{}", runtime.name, settings.slug());
        Arc::new(Self {
            id,
            settings,
            memories: Memories::new(remembered).into(),
            writer: writer.into(),
            client: runtime.client.clone(),
            recorder: Recorder::new(runtime.client.clone(), reporter.as_str().into()),
            panics: runtime.registry.tasks.panics.clone(),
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

    /// Lets its keys run.
    pub fn open(&self) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.open(self.id);
        }
    }

    pub fn enqueue(&self, work: Work, priority: Priority) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.add(self.id, work, priority);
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
        let help = "Objects that a controller remembers something of between passes.";
        scrape.gauge(
            "dynwatch_remembered_objects",
            help,
            &[("controller", name)],
            self.memories.len() as f64,
        );
    }
}
