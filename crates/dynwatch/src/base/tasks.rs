//! The manager's background tasks: held back until it runs, and all ended when it stops.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use tracing::{Instrument, Span};

use super::{panics::Panics, skips::Skips};

enum TasksPhase {
    Waiting(Vec<BoxFuture<'static, ()>>),
    Running(tokio::runtime::Handle),
    Stopped,
    /// The tasks run among these, and log in this span.
    Among(Arc<Tasks>, Span),
}

pub(crate) struct Tasks {
    pub panics: Arc<Panics>,
    pub skips: Arc<Skips>,
    phase: Mutex<TasksPhase>,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            panics: Arc::default(),
            skips: Arc::default(),
            phase: Mutex::new(TasksPhase::Waiting(Vec::new())),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    /// Some of the tasks, which can be stopped by themselves.
    pub fn part(self: &Arc<Self>, span: Span) -> Arc<Self> {
        Arc::new(Self {
            panics: self.panics.clone(),
            skips: self.skips.clone(),
            phase: Mutex::new(TasksPhase::Among(self.clone(), span)),
            tracker: TaskTracker::new(),
            stop: self.token(),
        })
    }

    /// Runs `task` until it ends, the token is cancelled, or the manager stops. `name` reads like "the CRD
    /// watch". A panic makes the manager unhealthy, so a task that can start again uses [`Panics::restarts`].
    pub fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> CancellationToken {
        let token = self.stop.child_token();
        // The token comes first, or at the stop a watch would report the closing of its connection as a failure.
        let until_cancelled =
            futures::future::select(Box::pin(token.clone().cancelled_owned()), Box::pin(task));
        self.spawn_self_ending(name, until_cancelled.map(drop));
        token
    }

    /// Like [`Self::spawn`], for a task that needs no clean-up after a panic: `start` is just called again.
    pub fn supervise<F: Future<Output = ()> + Send>(
        &self,
        name: &'static str,
        start: impl Fn() -> F + Send + 'static,
    ) -> CancellationToken {
        let panics = self.panics.clone();
        self.spawn(name, async move {
            let mut restarts = panics.restarts(name);
            while restarts.panicked(start()).await {
                restarts.pause().await;
            }
        })
    }

    /// Like [`Self::spawn`], for a task that watches for the stop by itself.
    pub fn spawn_self_ending(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let panics = self.panics.clone();
        let task = AssertUnwindSafe(task)
            .catch_unwind()
            .map(move |ended| ended.unwrap_or_else(|_| panics.give_up(name)));
        self.spawn_boxed(Box::pin(task));
    }

    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        let mut phase = self.phase.lock();
        match &mut *phase {
            TasksPhase::Waiting(waiting) => waiting.push(task),
            TasksPhase::Running(runtime) => {
                let runtime = runtime.clone();
                drop(phase);
                self.tracker.spawn_on(task, &runtime);
            }
            TasksPhase::Stopped => {}
            TasksPhase::Among(all, span) => {
                let (all, span) = (all.clone(), span.clone());
                drop(phase);
                all.spawn_boxed(if span.is_none() { task } else { Box::pin(task.instrument(span)) });
            }
        }
    }

    /// A token that is also cancelled when the manager stops.
    pub fn token(&self) -> CancellationToken {
        self.stop.child_token()
    }

    /// False if the tasks were started before.
    pub fn start(&self) -> bool {
        let mut phase = self.phase.lock();
        let TasksPhase::Waiting(waiting) = &mut *phase else { return false };
        let waiting = std::mem::take(waiting);
        *phase = TasksPhase::Running(tokio::runtime::Handle::current());
        drop(phase);
        for task in waiting {
            self.tracker.spawn(task);
        }
        true
    }

    pub fn is_running(&self) -> bool {
        match &*self.phase.lock() {
            TasksPhase::Among(all, _) => all.is_running(),
            phase => matches!(phase, TasksPhase::Running(_)),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub fn stop(&self) {
        self.stop.cancel();
        let never_started = std::mem::replace(&mut *self.phase.lock(), TasksPhase::Stopped);
        drop(never_started);
        self.tracker.close();
    }

    pub async fn ended(&self) {
        self.tracker.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;

    #[tokio::test]
    async fn no_task_sees_what_the_stop_does_to_another() {
        let (tasks, has_seen) = (Tasks::new(), Arc::new(AtomicBool::new(false)));
        let ((connection, closed), seen) = (futures::channel::oneshot::channel::<()>(), has_seen.clone());
        tasks.spawn("a watch", closed.map(move |_| seen.store(true, Relaxed)));
        tasks.start();
        tokio::task::yield_now().await;
        tasks.stop();
        drop(connection);
        tasks.ended().await;
        assert!(!has_seen.load(Relaxed));
    }
}
