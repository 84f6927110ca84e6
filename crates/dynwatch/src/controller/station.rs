//! What all passes of one controller share, and how a pass is run and judged.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::FutureExt;
use kube::{Client, runtime::events::Recorder};

use super::{Failure, Role, Settings};
use crate::{
    informer::{Event, Registry},
    metrics::{ControllerMetrics, Ending},
    queue::{Dispatcher, LaneId, Outcome, Priority, Work},
    text::one_line,
    writes::{Gate, OwnWrites, Writer},
};

/// Past this many unhandled deletions, objects that came and went unreconciled are dropped.
pub(crate) const DELETION_BACKLOG: usize = 10_000;

/// What the manager lends to its controllers.
pub(crate) struct Runtime {
    pub name: String,
    pub client: Client,
    pub registry: Arc<Registry>,
    pub dispatcher: Arc<Dispatcher>,
    pub gate: Arc<Gate>,
    pub start_timeout: Duration,
}

pub(crate) struct Station {
    pub settings: Settings,
    pub writer: Arc<Writer>,
    pub client: Client,
    pub recorder: Recorder,
    pub metrics: ControllerMetrics,
    pub lane: LaneId,
    pub request_timeout: Duration,
    start_timeout: Duration,
    dispatcher: Weak<Dispatcher>,
}

/// A pass that failed, and how.
pub(crate) struct Setback {
    pub failure: Failure,
    ending: Ending,
}

impl<E: Into<Failure>> From<E> for Setback {
    fn from(error: E) -> Self {
        let failure = error.into();
        let ending = match () {
            () if failure.is_terminal() => Ending::Terminal,
            () if failure.wait().is_some() || failure.is_conflict() => Ending::Requeue,
            () => Ending::Error,
        };
        Self { failure, ending }
    }
}

impl Station {
    pub fn new(runtime: &Runtime, settings: Settings, lane: LaneId) -> Self {
        let mark = format!("{}/{}", runtime.name, settings.name);
        let writer = Writer {
            transport: runtime.registry.transport.clone(),
            gate: runtime.gate.clone(),
            field_manager: settings.field_manager.clone().unwrap_or_else(|| mark.clone()),
            mark,
            children_finalizer: format!("{}.dynwatch/{}", runtime.name, settings.slug()),
            owned: settings.with(&[Role::Owned]).cloned().collect(),
            has_cleanup: settings.finalizer.is_some(),
            own_writes: OwnWrites::default(),
            orphaning: Default::default(),
        };
        Self {
            recorder: Recorder::new(
                runtime.client.clone(),
                format!("{}/{}", runtime.name, settings.slug()).as_str().into(),
            ),
            client: runtime.client.clone(),
            request_timeout: writer.transport.limits.request_timeout,
            writer: writer.into(),
            metrics: ControllerMetrics::new(),
            start_timeout: runtime.start_timeout,
            dispatcher: Arc::downgrade(&runtime.dispatcher),
            settings,
            lane,
        }
    }

    pub fn note(&self, event: &Event<'_>) {
        if let Event::Object { old, new, .. } = *event {
            new.or(old).inspect(|object| self.writer.note(object, new.is_some()));
        }
    }

    pub fn enqueue(&self, work: Work, priority: Priority) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.add(self.lane, work, priority);
        }
    }

    /// False if the key is running.
    pub fn forget(&self, work: &Work) -> bool {
        self.dispatcher.upgrade().is_none_or(|dispatcher| dispatcher.forget(self.lane, work))
    }

    /// Waits for each watch's first verdict, but not for ever: one stalled kind must not stop the rest.
    pub async fn first_verdicts(&self) {
        let groups = self.settings.groups();
        let verdicts = futures::future::join_all(groups.iter().map(|group| group.first_verdict()));
        if tokio::time::timeout(self.start_timeout, verdicts).await.is_err() {
            tracing::warn!(controller = self.settings.name, "starting before every watch has a verdict");
        }
    }

    pub fn open(&self) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.open(self.lane);
        }
    }

    /// Runs a user's code, so that its panic or time-out is a failure of this pass alone.
    pub async fn guard<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Setback> {
        let limit = self.settings.timeout;
        match tokio::time::timeout(limit, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(result)) => Ok(result?),
            // The panic hook has printed the message, which may hold anything.
            Ok(Err(_)) => Err(Setback { failure: "the reconciler panicked".into(), ending: Ending::Panic }),
            Err(_) => {
                Err(Setback { failure: format!("timed out after {limit:?}").into(), ending: Ending::Timeout })
            }
        }
    }

    /// Turns a pass's setbacks into what the queue is to do. A failure is logged unless it is the same
    /// as `last_logged`.
    pub fn judge(
        &self,
        setbacks: &[Setback],
        mut outcome: Outcome,
        last_logged: &mut Option<u64>,
    ) -> (Outcome, Ending) {
        for Setback { failure, ending } in setbacks {
            match failure.wait() {
                _ if *ending == Ending::Terminal => {}
                Some(wait) => outcome.waits.push(wait),
                None if failure.retry_after.is_some() => {
                    outcome.requeue_after =
                        outcome.requeue_after.into_iter().chain(failure.retry_after).min();
                }
                None => outcome.retry = true,
            }
        }
        let Some(Setback { failure, ending }) =
            setbacks.iter().find(|setback| setback.ending != Ending::Requeue)
        else {
            if let Some(setback) = setbacks.first() {
                tracing::debug!("reconcile put off: {}", setback.failure);
                return (outcome, Ending::Requeue);
            }
            if last_logged.take().is_some() {
                tracing::info!("reconcile succeeds again");
            }
            let ending = if outcome.requeue_after.is_some() { Ending::RequeueAfter } else { Ending::Success };
            return (outcome, ending);
        };
        let (text, mut hasher) = (one_line(&failure.to_string()), DefaultHasher::new());
        text.hash(&mut hasher);
        if last_logged.replace(hasher.finish()) != Some(hasher.finish()) {
            tracing::warn!("reconcile failed: {text}");
        }
        (outcome, *ending)
    }
}
