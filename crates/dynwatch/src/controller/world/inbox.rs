//! Gathers a world controller's changes, and queues a pass after each burst.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::change::Batch;
use crate::{
    Causes, ChangeType,
    base::{
        clock,
        clock::{after, sleep_until},
    },
    cluster::{ErasedHandle, ErasedSource, Event, Origin, Subscription, WakeReason, Work},
    controller::state::ControllerState,
    schedule::Priority,
    values::cause::{Cause, CauseType},
};

pub(super) const TASK: &str = "a world controller's triggers";

pub(super) struct Inbox {
    pub controller: Arc<ControllerState>,
    /// The quiet that ends a burst, and the longest that a change is held.
    debounce: (Duration, Duration),
    /// The changes since the last pass began.
    fresh: Mutex<Batch>,
    /// The keys for which something claimed has changed since then.
    woken: Mutex<BTreeMap<Work, WakeReason>>,
    /// Why the next pass is queued.
    causes: Mutex<Causes>,
    changed: Notify,
    /// When a timer has asked for a pass in which every step runs. An earlier pass does not count as that one.
    full_pass_due: Mutex<Option<Instant>>,
}

impl Inbox {
    pub fn new(controller: Arc<ControllerState>, debounce: (Duration, Duration)) -> Self {
        Self {
            controller,
            debounce,
            fresh: Mutex::default(),
            woken: Mutex::default(),
            causes: Mutex::default(),
            changed: Notify::new(),
            full_pass_due: Mutex::default(),
        }
    }

    pub fn listen(self: &Arc<Self>) -> Vec<Subscription> {
        let join = |source: ErasedSource| {
            let inbox = self.clone();
            let sender = source.clone();
            source.join(Arc::new(move |handle, event| inbox.on_event(&sender, handle, event)))
        };
        let inbox = self.clone();
        let claims = self
            .controller
            .setup
            .reader
            .listen(Arc::new(move |work, reason, cause, _| inbox.on_claim(work, reason, cause)));
        self.controller.settings.sources().into_iter().map(join).chain([claims]).collect()
    }

    /// Makes the next pass like a first one, with every object among its changes. A plan has no events to go by.
    pub fn catch_up(&self) {
        self.ask_for_full_pass(clock::now());
        for source in self.controller.settings.sources() {
            source.each(|handle| handle.informer().replay(&|event| self.on_event(&source, handle, event)));
        }
    }

    fn on_claim(&self, work: &Work, reason: WakeReason, cause: &Cause) {
        self.woken
            .lock()
            .entry(work.clone())
            .and_modify(|noted| *noted = reason.max(*noted))
            .or_insert(reason);
        self.wake(cause);
    }

    pub fn take_woken(&self) -> BTreeMap<Work, WakeReason> {
        std::mem::take(&mut *self.woken.lock())
    }

    fn on_event(&self, source: &ErasedSource, handle: &Arc<ErasedHandle>, event: &Event<'_>) {
        let memories = &self.controller.memories;
        let (key, type_, created) = match *event {
            Event::Availability { new_answer: true, .. } => (None, ChangeType::Availability, false),
            Event::Object { old, new: Some(new), origin } => {
                let work = Work::object(handle, new);
                memories.observe(&work, new);
                if origin == Origin::Changed && memories.absorbs(&work, new) {
                    return;
                }
                let type_ = if old.is_none() { ChangeType::Added } else { ChangeType::Updated };
                (Some(work.key), type_, old.is_none() && origin != Origin::Replayed)
            }
            Event::Object { old: Some(old), origin, .. } => {
                let work = Work::object(handle, old);
                // Not `deleted`: a world's deletions are kept in its batch of changes, not in its memories.
                memories.left(&work);
                (
                    Some(work.key),
                    if origin == Origin::Left { ChangeType::Left } else { ChangeType::Deleted },
                    false,
                )
            }
            Event::Object { .. } | Event::Availability { .. } => return,
        };
        let mut fresh = self.fresh.lock();
        fresh.note(source, handle, key, type_, created);
        let dropped = std::mem::take(&mut fresh.dropped);
        drop(fresh);
        self.controller.dropped_deletions(dropped);
        self.wake(&handle.informer().cause_of(event));
    }

    /// Asks for a pass after the debounce.
    pub fn wake(&self, cause: &Cause) {
        self.causes.lock().add(cause);
        self.changed.notify_one();
    }

    /// Puts an object among the next pass's changes, without asking for that pass.
    pub fn revisit(&self, work: &Work) {
        if let Some(handle) = &work.handle {
            self.fresh.lock().revisit(handle, &work.key);
        }
    }

    pub fn take_changes(&self) -> Batch {
        std::mem::take(&mut *self.fresh.lock())
    }

    pub fn ask_for_full_pass(&self, at: Instant) {
        let mut due = self.full_pass_due.lock();
        *due = Some(due.map_or(at, |earlier| earlier.min(at)));
    }

    /// True, once, when the time for a full pass has come.
    pub fn take_full_pass(&self) -> bool {
        self.full_pass_due.lock().take_if(|due| *due <= clock::now()).is_some()
    }

    pub fn until_full_pass(&self) -> Option<Duration> {
        self.full_pass_due.lock().map(|due| due.saturating_duration_since(clock::now()))
    }

    pub async fn supervise(self: Arc<Self>) {
        let promotions = self.controller.on_promotion(|| {
            self.causes.lock().add(&CauseType::Leader.into());
            self.catch_up();
            self.changed.notify_one();
        });
        futures::future::join3(self.keep_running(), self.controller.oversee(), promotions).await;
    }

    async fn keep_running(&self) {
        self.controller.first_verdicts().await;
        *self.causes.lock() = Causes::of(CauseType::Start);
        self.controller.open();
        let mut restarts = self.controller.panics.restarts(TASK);
        while restarts.panicked(self.run()).await {
            self.causes.lock().add(&CauseType::Resync.into());
            restarts.pause().await;
        }
    }

    async fn run(&self) {
        let controller = &self.controller;
        let (quiet, longest) = self.debounce;
        let mut resync = after(clock::now(), controller.settings.resync);
        loop {
            // The pass about to be queued covers what has been noted so far.
            let _ = self.changed.notified().now_or_never();
            let causes = std::mem::take(&mut *self.causes.lock());
            if !causes.is_empty() {
                controller.enqueue_for(Work::world(), Priority::High, &causes);
            }
            tokio::select! {
                biased;
                () = sleep_until(Some(resync)) => {
                    self.ask_for_full_pass(resync);
                    self.causes.lock().add(&CauseType::Resync.into());
                    resync = after(clock::now(), controller.settings.resync);
                }
                () = self.changed.notified() => {
                    let burst = async { while tokio::time::timeout(quiet, self.changed.notified()).await.is_ok() {} };
                    let _ = tokio::time::timeout(longest, burst).await;
                }
            }
        }
    }
}
