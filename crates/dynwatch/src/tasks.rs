//! The manager's background tasks: held back until it runs, and all ended when it stops.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

enum Phase {
    Waiting(Vec<BoxFuture<'static, ()>>),
    Running(tokio::runtime::Handle),
    Stopped,
}

pub(crate) struct Tasks {
    phase: Mutex<Phase>,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            phase: Mutex::new(Phase::Waiting(Vec::new())),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    /// Runs `task` until it ends, the token is cancelled, or the manager stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> CancellationToken {
        let token = self.stop.child_token();
        let until_cancelled = token.clone().run_until_cancelled_owned(Box::pin(task));
        self.spawn_self_ending(async { until_cancelled.await.unwrap_or_default() });
        token
    }

    /// For a task that watches for the stop by itself.
    pub fn spawn_self_ending(&self, task: impl Future<Output = ()> + Send + 'static) {
        let runtime = match &mut *self.phase.lock() {
            Phase::Waiting(waiting) => return waiting.push(Box::pin(task)),
            Phase::Running(runtime) => runtime.clone(),
            Phase::Stopped => return,
        };
        self.tracker.spawn_on(task, &runtime);
    }

    /// A token that is also cancelled when the manager stops.
    pub fn token(&self) -> CancellationToken {
        self.stop.child_token()
    }

    /// False if the tasks were started before.
    pub fn start(&self) -> bool {
        let mut phase = self.phase.lock();
        let Phase::Waiting(waiting) = &mut *phase else { return false };
        let waiting = std::mem::take(waiting);
        *phase = Phase::Running(tokio::runtime::Handle::current());
        drop(phase);
        for task in waiting {
            self.tracker.spawn(task);
        }
        true
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Running(_))
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub fn stop(&self) {
        self.stop.cancel();
        let never_started = std::mem::replace(&mut *self.phase.lock(), Phase::Stopped);
        drop(never_started);
        self.tracker.close();
    }

    pub async fn ended(&self) {
        self.tracker.wait().await;
    }
}

/// Never returns for `None`.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        // Even a past deadline would cost a tick of tokio's timer.
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// `now + delay`, with a user's `Duration::MAX` taken as a very long time.
pub(crate) fn after(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 86400))
}

/// Calls a user's function from a task that must outlive its panic.
pub(crate) fn contain<T>(what: &str, call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).inspect_err(|_| tracing::error!("{what} panicked")).ok()
}
