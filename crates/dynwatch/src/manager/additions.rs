//! What users add to a manager besides watches and controllers: metrics, readiness checks and the leader's tasks.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::core::Core;
use crate::{
    Error, Failure, Manager,
    base::{
        backoff::Backoff, clock, panics::Panics, scrape::Scrape, skips::Skipped, tasks::Tasks, text::one_line,
    },
    values::error::Result,
};

const TASK: &str = "a leader's task";
const RESTART_BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(60));

type Callback<T> = Arc<dyn Fn() -> Result<T, Failure> + Send + Sync>;

#[derive(Default)]
pub(super) struct Additions {
    metrics: Mutex<Vec<Callback<String>>>,
    checks: Mutex<Vec<(String, Callback<()>)>>,
    pub tasks: TaskTracker,
    pub ends_tasks: CancellationToken,
    task_failures: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl Additions {
    /// The users' metrics, each text ending in a line break.
    pub fn metrics(&self, tasks: &Tasks) -> String {
        let (sources, mut all) = (self.metrics.lock().clone(), String::new());
        for source in sources {
            match tasks.panics.contain("a source of metrics", "a scrape", &*source) {
                Some(Ok(text)) => all.extend(text.lines().flat_map(|line| [line, "\n"])),
                Some(Err(error)) => {
                    tasks.skips.note(Skipped::Metrics, 1, || format!("leaving out some metrics: {error}"));
                }
                None => {}
            }
        }
        all
    }

    pub fn report(&self, scrape: &mut Scrape) {
        for (task, total) in self.task_failures.lock().iter() {
            let help = "How often a leader's task has failed or panicked.";
            scrape.counter("dynwatch_leader_task_failures_total", help, &[("task", task)], *total);
        }
    }

    /// Why the users' checks say that the manager is not ready.
    pub fn failed_checks(&self, panics: &Panics) -> Vec<String> {
        let checks = self.checks.lock().clone();
        let reason = |(name, check): (String, Callback<()>)| {
            let checked = panics.contain("a readiness check", &name, &*check);
            Some(one_line(&format!(
                "{name}: {}",
                checked.unwrap_or_else(|| Err("it panicked".into())).err()?
            )))
        };
        checks.into_iter().filter_map(reason).collect()
    }

    /// Cancels the tasks, and waits until they have been dropped.
    pub async fn end_tasks(&self) {
        self.ends_tasks.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// The callbacks may hold the manager, which would then never be freed.
    pub fn clear(&self) {
        let metrics = std::mem::take(&mut *self.metrics.lock());
        let checks = std::mem::take(&mut *self.checks.lock());
        drop((metrics, checks));
    }
}

fn check_name(what: &'static str, name: &str) -> Result<String> {
    let is_fit = (1..=63).contains(&name.trim().len()) && !name.trim().contains(char::is_control);
    is_fit
        .then(|| name.trim().into())
        .ok_or_else(|| Error::invalid(what, name, "write 1 to 63 printable characters"))
}

impl Manager {
    /// Adds your own metrics to [`Self::metrics`] and `/metrics`. `text` is called at each scrape, and gives them in
    /// Prometheus's text format, as every metrics crate can. It must be quick, and must not call [`Self::metrics`].
    ///
    /// If it fails or panics, that is logged and counted, and the other metrics are still served.
    ///
    /// # Errors
    /// [`Error::Stopped`].
    pub fn add_metrics(
        &self,
        text: impl Fn() -> Result<String, Failure> + Send + Sync + 'static,
    ) -> Result<()> {
        self.core().check_not_stopping()?;
        self.core().additions.metrics.lock().push(Arc::new(text));
        Ok(())
    }

    /// Adds a check to [`Self::check_ready`] and `/readyz`, on the leader and on standbys. While it fails or panics,
    /// the manager is not ready, and shows `name` with the error. Reconciles go on.
    ///
    /// It is called at each probe, so it should only read a flag. It must not call [`Self::check_ready`].
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `name` has 1 to 63 printable characters; [`Error::Stopped`].
    pub fn add_ready_check(
        &self,
        name: &str,
        check: impl Fn() -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<()> {
        self.core().check_not_stopping()?;
        self.core().additions.checks.lock().push((check_name("name of a check", name)?, Arc::new(check)));
        Ok(())
    }

    /// Runs a task while this replica leads, or all the time without an election.
    ///
    /// `start` is called each time it begins to lead. The future is dropped when the Lease is lost, and at shutdown
    /// after the last reconcile and before the Lease is released. After a failure or a panic it is started again, with
    /// a backoff from 100 ms to a minute, unless the failure is [`Terminal`](crate::Terminal).
    ///
    /// ```
    /// # fn add(manager: &dynwatch::Manager) -> Result<(), dynwatch::Error> {
    /// manager.add_leader_task("sweeper", || async {
    ///     loop {
    ///         tokio::time::sleep(std::time::Duration::from_secs(3600)).await;
    ///         println!("sweeping");
    ///     }
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `name` has 1 to 63 printable characters; [`Error::Stopped`].
    pub fn add_leader_task<F>(&self, name: &str, start: impl Fn() -> F + Send + Sync + 'static) -> Result<()>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.core().check_not_stopping()?;
        self.core().add_leader_task(check_name("name of a task", name)?, start);
        Ok(())
    }
}

impl Core {
    pub fn add_leader_task<F>(&self, name: String, start: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (additions, tasks) = (&self.additions, &self.runtime.tasks);
        let task =
            LeaderTask { name, panics: tasks.panics.clone(), failures: additions.task_failures.clone() };
        task.failures.lock().entry(task.name.clone()).or_default();
        let dispatcher = self.runtime.dispatcher.clone();
        let in_each_term = async move {
            loop {
                let term = dispatcher.term().await;
                tokio::select! {
                    // The task must not get another poll once the term has ended.
                    biased;
                    () = term.cancelled() => {}
                    () = task.run(&start) => term.cancelled().await,
                }
            }
        };
        let until_shutdown = additions.ends_tasks.clone().run_until_cancelled_owned(in_each_term);
        tasks.spawn(TASK, additions.tasks.track_future(until_shutdown).map(drop));
    }
}

struct LeaderTask {
    name: String,
    panics: Arc<Panics>,
    failures: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl LeaderTask {
    /// Until it has succeeded, or failed for good.
    async fn run<F: Future<Output = Result<(), Failure>>>(&self, start: &(impl Fn() -> F + Sync)) {
        let (mut backoff, mut logged) = (Backoff::new(RESTART_BACKOFF.0, RESTART_BACKOFF.1), None);
        loop {
            let began = clock::now();
            let failure = match AssertUnwindSafe(async { start().await }).catch_unwind().await {
                Ok(Ok(())) => return,
                Ok(Err(failure)) => failure,
                Err(_) => {
                    self.panics.in_user_code(TASK, &self.name);
                    "it panicked".into()
                }
            };
            *self.failures.lock().entry(self.name.clone()).or_default() += 1;
            let text = one_line(&failure.to_string());
            if logged.replace(text.clone()).as_ref() != Some(&text) {
                tracing::warn!(task = self.name, "the leader's task failed: {text}");
            }
            if failure.is_terminal() {
                return;
            }
            if clock::since(began) >= RESTART_BACKOFF.1 {
                backoff.reset();
            }
            tokio::time::sleep(failure.retry_after.unwrap_or_else(|| backoff.next())).await;
        }
    }
}
