//! Runs the shared queue on tokio.
//!
//! There is no standing pool: a worker is spawned when a key can start, and goes on to the next key
//! until none can.

mod line;
mod machine;
#[cfg(test)]
mod model;
mod workers;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
pub(crate) use machine::{ControllerId, Outcome, Position, Priority, QueueStats};
use machine::{Queue, Started};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Causes,
    base::{clock, clock::sleep_until, tasks::Tasks},
    cluster::Work,
    object::hash,
    values::{cause::Cause, state::Wait},
};

/// Passes catch their own panics. One in the queue itself may have lost keys, so it does not start again.
const TASK: &str = "the queue";

impl line::Tenanted for Work {
    fn tenant(&self) -> u64 {
        hash(self.key.namespace())
    }
}

/// Runs one controller's passes.
pub(crate) trait Runner: Send + Sync {
    fn run<'a>(&'a self, work: &'a Work, queued_for: Duration, causes: &'a Causes) -> BoxFuture<'a, Outcome>;
}

struct Slot {
    runner: Arc<dyn Runner>,
    /// Cancelled when the controller is removed or the term ends. One token for both is cheaper to wait on.
    cancel: Option<CancellationToken>,
    running: TaskTracker,
    is_open: bool,
    is_on_every_replica: bool,
}

struct Job {
    controller: ControllerId,
    work: Work,
    queued_for: Duration,
    causes: Causes,
    runner: Arc<dyn Runner>,
    cancel: CancellationToken,
    _counted: [tokio_util::task::task_tracker::TaskTrackerToken; 2],
}

struct DispatcherState {
    queue: Queue<Work>,
    slots: BTreeMap<ControllerId, Slot>,
    /// A term is a spell as the leader. Passes are cancelled when it ends.
    term: Option<CancellationToken>,
    /// Likewise for a spell between terms, in which only controllers for every replica run.
    standby: Option<CancellationToken>,
    has_election: bool,
    draining: bool,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

impl DispatcherState {
    /// Begins a spell as the leader, as a standby or as neither. Gives the token of the last, to be cancelled.
    fn change_spell(
        &mut self,
        term: Option<CancellationToken>,
        standby: Option<CancellationToken>,
        now: Instant,
    ) -> Option<CancellationToken> {
        let last = self.term.take().or(self.standby.take());
        self.term = term;
        self.standby = standby;
        for (&id, slot) in &mut self.slots {
            // The tokens that running passes hold are children of the last spell's.
            slot.cancel = None;
            match slot.may_run(self.term.is_some()) {
                true => self.queue.open(id, now),
                false => self.queue.close(id),
            }
        }
        last
    }
}

impl Slot {
    fn may_run(&self, is_leading: bool) -> bool {
        self.is_open && (is_leading || self.is_on_every_replica)
    }
}

pub(crate) struct Dispatcher {
    state: Mutex<DispatcherState>,
    tasks: Arc<Tasks>,
    earlier_timer: Notify,
    new_term: Notify,
    running: TaskTracker,
}

impl Dispatcher {
    pub fn start(tasks: Arc<Tasks>, concurrency: usize) -> Arc<Self> {
        let state = DispatcherState {
            queue: Queue::new(concurrency),
            slots: BTreeMap::new(),
            term: None,
            standby: None,
            has_election: false,
            draining: false,
            alarm: None,
        };
        let dispatcher = Arc::new(Self {
            state: Mutex::new(state),
            tasks,
            earlier_timer: Notify::new(),
            new_term: Notify::new(),
            running: TaskTracker::new(),
        });
        dispatcher.tasks.spawn(TASK, dispatcher.clone().run_timers());
        dispatcher
    }

    /// Changes the state, and starts whatever can start then.
    fn change<T>(self: &Arc<Self>, edit: impl FnOnce(&mut DispatcherState, Instant) -> T) -> T {
        let (result, jobs) = self.change_and_take(edit);
        jobs.into_iter().for_each(|job| self.spawn(job));
        result
    }

    fn change_and_take<T>(&self, edit: impl FnOnce(&mut DispatcherState, Instant) -> T) -> (T, Vec<Job>) {
        let (mut state, now, mut jobs) = (self.state.lock(), clock::now(), Vec::new());
        let result = edit(&mut state, now);
        let DispatcherState { queue, slots, term, standby, draining, alarm, .. } = &mut *state;
        while let Some(spell) = term.as_ref().or(standby.as_ref()).filter(|_| !*draining)
            && let Some(Started { controller, key: work, queued_for, causes }) = queue.start(now)
            && let Some(slot) = slots.get_mut(&controller)
        {
            jobs.push(Job {
                controller,
                work,
                queued_for,
                causes,
                cancel: slot.cancel.get_or_insert_with(|| spell.child_token()).clone(),
                _counted: [self.running.token(), slot.running.token()],
                runner: slot.runner.clone(),
            });
        }
        if let Some(next) = queue.next_timer().filter(|&next| alarm.is_none_or(|alarm| next < alarm)) {
            *alarm = Some(next);
            self.earlier_timer.notify_one();
        }
        (result, jobs)
    }

    fn spawn(self: &Arc<Self>, job: Job) {
        self.tasks.spawn_self_ending(TASK, self.clone().work(job));
    }

    async fn work(self: Arc<Self>, first: Job) {
        let mut next = Some(first);
        while let Some(job) = next {
            let outcome = tokio::select! {
                biased;
                () = job.cancel.cancelled() => {
                    Outcome { requeue_after: Some(Duration::ZERO), carried: job.causes.clone(), ..Outcome::default() }
                }
                outcome = job.runner.run(&job.work, job.queued_for, &job.causes) => outcome,
            };
            let ((), mut jobs) =
                self.change_and_take(|state, now| state.queue.finish(job.controller, job.work, outcome, now));
            drop((job.runner, job._counted));
            next = jobs.pop();
            jobs.into_iter().for_each(|job| self.spawn(job));
            // A run of reconciles that never wait must not starve the informers.
            tokio::task::consume_budget().await;
        }
    }

    async fn run_timers(self: Arc<Self>) {
        loop {
            let alarm = self.change(|state, now| {
                state.queue.fire_timers(now);
                state.alarm = state.queue.next_timer();
                state.alarm
            });
            tokio::select! {
                biased;
                () = sleep_until(alarm) => tokio::task::consume_budget().await,
                () = self.earlier_timer.notified() => {}
            }
        }
    }

    /// `make` is given the controller's id, and gives the runner and anything for the caller.
    pub fn add_controller<T>(
        &self,
        concurrency: usize,
        is_on_every_replica: bool,
        make: impl FnOnce(ControllerId) -> (Arc<dyn Runner>, T),
    ) -> T {
        let controller = self.state.lock().queue.add_controller(concurrency);
        let (runner, made) = make(controller);
        let slot =
            Slot { runner, cancel: None, running: TaskTracker::new(), is_open: false, is_on_every_replica };
        self.state.lock().slots.insert(controller, slot);
        made
    }

    pub fn open(self: &Arc<Self>, controller: ControllerId) {
        self.change(|state, now| {
            let Some(slot) = state.slots.get_mut(&controller) else { return };
            slot.is_open = true;
            if slot.may_run(state.term.is_some()) {
                state.queue.open(controller, now);
            }
        });
    }

    /// Tells when the controller has been removed and its reconciles have ended.
    pub fn running(&self, controller: ControllerId) -> Option<TaskTracker> {
        Some(self.state.lock().slots.get(&controller)?.running.clone())
    }

    /// Cancels the controller's reconciles.
    pub fn remove_controller(&self, controller: ControllerId) {
        let slot = {
            let mut state = self.state.lock();
            state.queue.remove_controller(controller);
            state.slots.remove(&controller)
        };
        if let Some(slot) = slot {
            slot.cancel.inspect(|cancel| cancel.cancel());
            slot.running.close();
        }
    }

    pub fn add(self: &Arc<Self>, controller: ControllerId, work: Work, priority: Priority, cause: &Cause) {
        self.change(|state, now| state.queue.add(controller, work, priority, cause, now));
    }

    pub fn add_for(
        self: &Arc<Self>,
        controller: ControllerId,
        work: Work,
        priority: Priority,
        causes: &Causes,
    ) {
        self.change(|state, now| {
            state.queue.add_with(controller, work, priority, now, |noted| noted.merge(causes))
        });
    }

    pub fn step_aside(self: &Arc<Self>, controller: ControllerId, work: &Work) {
        self.change(|state, now| state.queue.step_aside(controller, work, now));
    }

    pub fn concurrency(&self) -> usize {
        self.state.lock().queue.concurrency()
    }

    pub fn position(&self, controller: ControllerId, work: &Work) -> Position {
        self.state.lock().queue.position(controller, work, clock::now())
    }

    /// False if the key is running.
    pub fn forget(&self, controller: ControllerId, work: &Work) -> bool {
        self.state.lock().queue.forget(controller, work)
    }

    pub fn has_changed(&self, waits: &[Wait]) -> bool {
        self.state.lock().queue.has_changed(waits)
    }

    pub fn wake(self: &Arc<Self>, wait: Wait, cause: &Cause) {
        self.change(|state, now| state.queue.wake(wait, cause, now));
    }

    pub fn forget_watch(&self, watch: u64) {
        self.state.lock().queue.forget_watch(watch);
    }

    pub fn stats(&self, controller: ControllerId) -> QueueStats {
        self.state.lock().queue.stats(controller, clock::now())
    }

    /// From now on, the replica is a standby whenever it is not in a term.
    pub fn stand_for_election(self: &Arc<Self>) {
        self.change(|state, now| {
            state.has_election = true;
            if state.term.is_none() {
                state.change_spell(None, Some(self.tasks.token()), now);
            }
        });
    }

    pub fn is_standby(&self) -> bool {
        self.state.lock().standby.is_some()
    }

    pub fn begin_term(self: &Arc<Self>) {
        let standby = self.change(|state, now| {
            state.term.is_none().then(|| state.change_spell(Some(self.tasks.token()), None, now))?
        });
        standby.inspect(CancellationToken::cancel);
        self.new_term.notify_waiters();
    }

    /// Waits for a term, and gives a token that is cancelled when it ends. None begins during the shutdown.
    pub async fn term(&self) -> CancellationToken {
        loop {
            let begun = self.new_term.notified();
            let term = {
                let state = self.state.lock();
                state.term.clone().filter(|term| !term.is_cancelled() && !state.draining)
            };
            match term {
                Some(term) => return term,
                None => begun.await,
            }
        }
    }

    /// Cancels the running reconciles, also a standby's. They are queued again.
    pub fn end_term(self: &Arc<Self>) {
        let last = self.change(|state, now| {
            let standby = state.has_election.then(|| self.tasks.token());
            state.change_spell(None, standby, now)
        });
        last.inspect(CancellationToken::cancel);
    }

    /// Starts nothing more.
    pub fn close(&self) {
        self.state.lock().draining = true;
    }

    /// Closes, and waits for what is running.
    pub async fn drain(&self) {
        self.close();
        self.running.close();
        self.running.wait().await;
    }
}
