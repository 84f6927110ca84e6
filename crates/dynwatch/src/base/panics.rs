//! What becomes of a panic. Each is logged and counted.
//!
//! | Where | What follows |
//! |---|---|
//! | a user's callback | the caller goes on without that one result: [`Panics::contain`] |
//! | one of our tasks | it starts again after a pause: [`Restarts`] |
//! | our code, where no clean state can be had | the manager is unhealthy for good: [`Panics::give_up`] |
//!
//! The panic hook prints the message. We never log it, because it may quote an object.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use futures::FutureExt;
use parking_lot::Mutex;

use super::{
    backoff::Backoff,
    clock,
    scrape::Scrape,
    text::{LoggedLines, one_line},
};

const RESTART_BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));
/// A task that has run this long without a panic has recovered.
const RECOVERY: Duration = Duration::from_secs(60);
/// After this many panics without a recovery, restarts are not helping, and the manager is unhealthy.
const FUTILE_RESTARTS: u32 = 5;

#[derive(Default)]
struct PanicCounts {
    in_user_code: u64,
    in_our_code: u64,
    logged: LoggedLines,
    given_up: BTreeSet<&'static str>,
    /// The tasks that keep panicking, and when each will count as recovered.
    looping: BTreeMap<&'static str, Instant>,
}

/// The panics of one manager.
#[derive(Default)]
pub struct Panics(Mutex<PanicCounts>);

impl Panics {
    /// Calls a user's `callback`, such as "a mapper", about one `object`. Gives `None` if it panics.
    pub fn contain<T>(&self, callback: &str, object: impl Display, call: impl FnOnce() -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(call)).inspect_err(|_| self.in_user_code(callback, object)).ok()
    }

    pub fn in_user_code(&self, callback: &str, object: impl Display) {
        let (line, mut tally) = (one_line(&format!("{callback} panicked on {object}")), self.0.lock());
        tally.in_user_code += 1;
        let is_new = tally.logged.insert(line.clone());
        drop(tally);
        if is_new {
            tracing::error!("{line}");
        }
    }

    /// Runs our own code. Gives `None` if it panics, and the caller must then try again from a clean state.
    pub async fn catch<T>(&self, task: &'static str, run: impl Future<Output = T> + Unpin) -> Option<T> {
        let result = AssertUnwindSafe(run).catch_unwind().await;
        if result.is_err() {
            self.0.lock().in_our_code += 1;
            tracing::error!("{task} panicked and will start again; this is a bug in dynwatch");
        }
        result.ok()
    }

    /// Takes in a panic that cannot be recovered from.
    pub fn give_up(&self, task: &'static str) {
        let mut tally = self.0.lock();
        tally.in_our_code += 1;
        let is_new = tally.given_up.insert(task);
        drop(tally);
        if is_new {
            tracing::error!("{task} panicked, so the process must be restarted; this is a bug in dynwatch");
        }
    }

    /// Why the process should be restarted; empty while it is healthy.
    pub fn unhealthy(&self) -> Vec<String> {
        let (tally, now) = (self.0.lock(), clock::now());
        let looping = tally.looping.iter().filter(|(_, recovers)| now < **recovers);
        let given_up = tally.given_up.iter().map(|task| format!("{task} has panicked"));
        given_up.chain(looping.map(|(task, _)| format!("{task} keeps panicking"))).collect()
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let tally = self.0.lock();
        for (code, total) in [("user", tally.in_user_code), ("dynwatch", tally.in_our_code)] {
            let help = "Panics in callbacks, and in dynwatch itself.";
            scrape.counter("dynwatch_panics_total", help, &[("code", code)], total);
        }
    }

    /// `task` reads like "the CRD watch".
    pub fn restarts(&self, task: &'static str) -> Restarts<'_> {
        Restarts {
            panics: self,
            task,
            backoff: Backoff::new(RESTART_BACKOFF.0, RESTART_BACKOFF.1),
            streak: 0,
        }
    }
}

/// Keeps one task going through its panics.
///
/// ```text
/// while restarts.panicked(work()).await {
///     return_to_a_clean_state();
///     restarts.pause().await;
/// }
/// ```
pub struct Restarts<'a> {
    panics: &'a Panics,
    task: &'static str,
    backoff: Backoff,
    streak: u32,
}

impl Restarts<'_> {
    /// Runs the task once. False if it has ended by itself.
    pub async fn panicked(&mut self, run: impl Future<Output = ()>) -> bool {
        let started = clock::now();
        if self.panics.catch(self.task, Box::pin(run)).await.is_some() {
            return false;
        }
        if clock::since(started) >= RECOVERY {
            self.streak = 0;
            self.backoff.reset();
        }
        self.streak += 1;
        if self.streak >= FUTILE_RESTARTS {
            self.panics.0.lock().looping.insert(self.task, clock::now() + RECOVERY);
        }
        true
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.backoff.next()).await;
    }
}
