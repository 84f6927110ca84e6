//! Runs the shared queue on tokio.
//!
//! There is no standing pool: a worker is spawned when a key can start, and goes on to the next key
//! until none can.

mod machine;
#[cfg(test)]
mod model;

use std::{
    collections::HashMap,
    hash::{Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};
use machine::Queue;
pub(crate) use machine::{LaneId, LaneOptions, LaneStats, Outcome, Priority};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Key,
    object::LastDecoded,
    state::Wait,
    tasks::{Tasks, sleep_until},
    watch::Member,
};

/// One object of one kind, or with no member, the whole world.
#[derive(Clone)]
pub(crate) struct Work {
    pub member: Option<Arc<Member>>,
    pub key: Key,
}

impl Work {
    fn identity(&self) -> (Option<u64>, &Key) {
        (self.member.as_ref().map(|member| member.id()), &self.key)
    }
}

impl PartialEq for Work {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Work {}

impl Hash for Work {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

pub(crate) trait Runner: Send + Sync {
    fn run<'a>(
        &'a self,
        work: &'a Work,
        queued_for: Duration,
        decoded: &'a mut LastDecoded,
    ) -> BoxFuture<'a, Outcome>;
}

struct Slot {
    runner: Arc<dyn Runner>,
    /// Cancelled when the lane is removed or the term ends. One token for both is cheaper to wait on.
    cancel: Option<CancellationToken>,
    passes: TaskTracker,
}

struct Job {
    lane: LaneId,
    work: Work,
    queued_for: Duration,
    runner: Arc<dyn Runner>,
    cancel: CancellationToken,
    _counted: [tokio_util::task::task_tracker::TaskTrackerToken; 2],
}

struct State {
    queue: Queue<Work>,
    slots: HashMap<LaneId, Slot>,
    /// Keys start only during a term, and are cancelled when it is.
    term: Option<CancellationToken>,
    draining: bool,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

pub(crate) struct Dispatcher {
    state: Mutex<State>,
    tasks: Arc<Tasks>,
    earlier_timer: Notify,
    passes: TaskTracker,
}

impl Dispatcher {
    pub fn start(tasks: Arc<Tasks>, concurrency: usize) -> Arc<Self> {
        let state = State {
            queue: Queue::new(concurrency),
            slots: HashMap::new(),
            term: None,
            draining: false,
            alarm: None,
        };
        let dispatcher = Arc::new(Self {
            state: Mutex::new(state),
            tasks,
            earlier_timer: Notify::new(),
            passes: TaskTracker::new(),
        });
        dispatcher.tasks.spawn(dispatcher.clone().run_timers());
        dispatcher
    }

    /// Changes the state, and starts whatever can start then.
    fn change<T>(self: &Arc<Self>, edit: impl FnOnce(&mut State, Instant) -> T) -> T {
        let (result, jobs) = self.change_and_take(edit);
        jobs.into_iter().for_each(|job| self.spawn(job));
        result
    }

    fn change_and_take<T>(&self, edit: impl FnOnce(&mut State, Instant) -> T) -> (T, Vec<Job>) {
        let (mut state, now, mut jobs) = (self.state.lock(), Instant::now(), Vec::new());
        let result = edit(&mut state, now);
        let State { queue, slots, term, draining, alarm } = &mut *state;
        while let Some(term) = term.as_ref().filter(|_| !*draining)
            && let Some((lane, work, queued_for)) = queue.start(now)
            && let Some(slot) = slots.get_mut(&lane)
        {
            jobs.push(Job {
                lane,
                work,
                queued_for,
                cancel: slot.cancel.get_or_insert_with(|| term.child_token()).clone(),
                _counted: [self.passes.token(), slot.passes.token()],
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
        self.tasks.spawn_self_ending(self.clone().work(job));
    }

    async fn work(self: Arc<Self>, first: Job) {
        let (mut next, mut decoded) = (Some(first), LastDecoded::default());
        while let Some(job) = next {
            let outcome = tokio::select! {
                biased;
                () = job.cancel.cancelled() => Outcome { requeue_after: Some(Duration::ZERO), ..Outcome::default() },
                outcome = AssertUnwindSafe(job.runner.run(&job.work, job.queued_for, &mut decoded)).catch_unwind() => {
                    outcome.unwrap_or(Outcome { retry: true, ..Outcome::default() })
                }
            };
            let ((), mut jobs) =
                self.change_and_take(|state, now| state.queue.finish(job.lane, job.work, outcome, now));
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
                () = sleep_until(alarm) => tokio::task::consume_budget().await,
                () = self.earlier_timer.notified() => {}
            }
        }
    }

    /// `make` is given the lane's id, and gives the runner and anything for the caller.
    pub fn add_lane<T>(&self, options: LaneOptions, make: impl FnOnce(LaneId) -> (Box<dyn Runner>, T)) -> T {
        let lane = self.state.lock().queue.add_lane(options);
        let (runner, made) = make(lane);
        let slot = Slot { runner: runner.into(), cancel: None, passes: TaskTracker::new() };
        self.state.lock().slots.insert(lane, slot);
        made
    }

    pub fn open(self: &Arc<Self>, lane: LaneId) {
        self.change(|state, _| state.queue.open(lane));
    }

    /// Tells when the lane has been removed and its reconciles have ended.
    pub fn passes(&self, lane: LaneId) -> Option<TaskTracker> {
        Some(self.state.lock().slots.get(&lane)?.passes.clone())
    }

    /// Cancels the lane's reconciles.
    pub fn remove_lane(&self, lane: LaneId) {
        let slot = {
            let mut state = self.state.lock();
            state.queue.remove_lane(lane);
            state.slots.remove(&lane)
        };
        if let Some(slot) = slot {
            slot.cancel.inspect(|cancel| cancel.cancel());
            slot.passes.close();
        }
    }

    pub fn add(self: &Arc<Self>, lane: LaneId, work: Work, priority: Priority) {
        self.change(|state, now| state.queue.add(lane, work, priority, now));
    }

    /// False if the key is running.
    pub fn forget(&self, lane: LaneId, work: &Work) -> bool {
        self.state.lock().queue.forget(lane, work)
    }

    pub fn wake(self: &Arc<Self>, wait: Wait) {
        self.change(|state, now| state.queue.wake(wait, now));
    }

    pub fn forget_watch(&self, watch: u64) {
        self.state.lock().queue.forget_watch(watch);
    }

    pub fn stats(&self, lane: LaneId) -> LaneStats {
        self.state.lock().queue.stats(lane, Instant::now())
    }

    pub fn begin_term(self: &Arc<Self>) {
        self.change(|state, _| _ = state.term.get_or_insert_with(|| self.tasks.token()));
    }

    /// Cancels the running reconciles. They are queued again for the next term.
    pub fn end_term(&self) {
        let term = {
            let mut state = self.state.lock();
            // The term's token reaches those that have been handed out.
            state.slots.values_mut().for_each(|slot| slot.cancel = None);
            state.term.take()
        };
        term.inspect(|term| term.cancel());
    }

    /// Starts nothing more, and waits for what is running.
    pub async fn drain(&self) {
        self.state.lock().draining = true;
        self.passes.close();
        self.passes.wait().await;
    }
}
