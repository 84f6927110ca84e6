//! What every pass goes through: it is guarded, judged and counted.

use std::{
    panic::AssertUnwindSafe,
    time::{Duration, Instant, SystemTime},
};

use futures::FutureExt;

use super::{ControllerState, Failure, metrics::Ending};
use crate::{
    Causes, PastPass,
    base::{backoff::Backoff, clock, text::one_line},
    history::Trail,
    memory::Loan,
    object::hash,
    queue::Outcome,
    values::{
        cause::{Cause, CauseType},
        error::Routine,
        state::Wait,
    },
};

/// A child's namespace may be made again, which no watch of ours would tell.
const NAMESPACE_RETRY: Duration = Duration::from_secs(60);

/// A part of a pass that failed, and how.
pub(crate) struct Setback {
    failure: Failure,
    ending: Ending,
}

impl<E: Into<Failure>> From<E> for Setback {
    fn from(error: E) -> Self {
        let mut failure = error.into();
        if failure.routine() == Some(Routine::NamespaceTerminating) {
            failure.retry_after.get_or_insert(NAMESPACE_RETRY);
        }
        let ending = match () {
            () if failure.is_terminal() => Ending::Terminal,
            () if failure.wait().is_some() || failure.routine().is_some() => Ending::Requeue,
            () => Ending::Error,
        };
        Self { failure, ending }
    }
}

/// What came of a pass.
#[derive(Default)]
pub(crate) struct Attempt {
    pub setbacks: Vec<Setback>,
    pub requeue_after: Option<Duration>,
    /// The watches for which some work was put off.
    pub waits: Vec<Wait>,
    /// Another pass is due at once for this, whose event was held back.
    pub held_back: Option<Box<Cause>>,
}

/// Does something when a pass ends in any way, cancellation included.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs a user's hook, so that its panic or time-out is a failure of this pass alone.
pub(crate) async fn guard<T>(
    controller: &ControllerState,
    hook: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Setback> {
    let limit = controller.settings.timeout;
    match tokio::time::timeout(limit, AssertUnwindSafe(hook).catch_unwind()).await {
        Ok(Ok(result)) => Ok(result?),
        // The panic hook has printed the message, which may hold anything.
        Ok(Err(_)) => Err(Setback { failure: "the reconciler panicked".into(), ending: Ending::Panic }),
        Err(_) => {
            Err(Setback { failure: format!("timed out after {limit:?}").into(), ending: Ending::Timeout })
        }
    }
}

/// Runs a pass over the key that `loan` is for, and gives what the queue is to do next.
pub(crate) async fn run_pass(
    controller: &ControllerState,
    loan: &Loan,
    queued_for: Duration,
    trail: &Trail,
    pass: impl Future<Output = Attempt> + Unpin,
) -> Outcome {
    let started = clock::now();
    controller.metrics.count_causes(&trail.causes);
    let mut filing = trail.is_kept().then(|| Box::new(Filing::new(controller, loan, queued_for, trail)));
    let attempt = controller.panics.catch("a pass", pass).await.unwrap_or_else(|| {
        loan.memory.lock().forget_writes();
        let setback = Setback { failure: "dynwatch panicked".into(), ending: Ending::Panic };
        Attempt { setbacks: vec![setback], ..Attempt::default() }
    });
    let ending = log_ending(&attempt, loan);
    controller.metrics.record(ending, queued_for, clock::since(started));
    if let Some(filing) = &mut filing {
        filing.ending = describe_ending(ending, &attempt);
    }
    let mut outcome = schedule(controller, attempt, loan);
    // Pruning comes after the reconciler, which has judged with those children still there.
    outcome.is_outdated |= controller.writer.is_planning && trail.has_pruned();
    outcome
}

/// Puts a pass in the history when it is dropped, so also one that is cancelled.
struct Filing<'a> {
    controller: &'a ControllerState,
    loan: &'a Loan,
    trail: &'a Trail,
    began: (SystemTime, Instant),
    waited: Duration,
    ending: String,
}

impl<'a> Filing<'a> {
    fn new(controller: &'a ControllerState, loan: &'a Loan, waited: Duration, trail: &'a Trail) -> Self {
        Self {
            controller,
            loan,
            trail,
            began: (clock::wall(), clock::now()),
            waited,
            ending: "was cancelled".into(),
        }
    }
}

impl Drop for Filing<'_> {
    fn drop(&mut self) {
        let (writes, more_writes) = self.trail.take_writes();
        let pass = PastPass {
            began: self.began.0,
            waited: self.waited,
            ran: clock::since(self.began.1),
            causes: self.trail.causes.clone(),
            writes,
            more_writes,
            ending: std::mem::take(&mut self.ending),
        };
        if let Some(archive) = &self.controller.archive {
            archive.lock().add(self.controller.subject(&self.loan.work), pass);
        }
    }
}

/// Without the text of a failure, which may quote anything.
fn describe_ending(ending: Ending, attempt: &Attempt) -> String {
    let is_waiting = attempt.setbacks.iter().any(|setback| setback.failure.wait().is_some());
    match ending {
        Ending::Success | Ending::RequeueAfter => match attempt.requeue_after {
            Some(delay) => return format!("succeeded, to run again in {delay:.0?}"),
            None => "succeeded",
        },
        Ending::Requeue if is_waiting => "was put off until a watch changes",
        Ending::Requeue => "was put off, since the cluster has changed meanwhile",
        Ending::Error => "failed",
        Ending::Terminal => "failed, and is not retried",
        Ending::Panic => "panicked",
        Ending::Timeout => "timed out",
    }
    .into()
}

fn schedule(controller: &ControllerState, attempt: Attempt, loan: &Loan) -> Outcome {
    let Attempt { setbacks, requeue_after, waits, held_back } = attempt;
    let mut outcome = Outcome { requeue_after, waits, ..Outcome::default() };
    if let Some(cause) = held_back {
        (outcome.requeue_after, outcome.carried) = (Some(Duration::ZERO), Causes::of(*cause));
    }
    let worst = setbacks.iter().min_by_key(|setback| setback.ending == Ending::Requeue);
    if let Some(Setback { failure, ending }) = worst.filter(|_| controller.writer.is_planning) {
        outcome.failure = Some(failure.to_string());
        outcome.is_outdated = *ending == Ending::Requeue && failure.wait().is_none();
    }
    for Setback { failure, ending } in setbacks {
        if ending != Ending::Terminal && failure.wait().is_none() {
            outcome.carried.add(&CauseType::Retry.into());
        }
        match failure.wait() {
            _ if ending == Ending::Terminal => {}
            Some(wait) => outcome.waits.push(wait),
            None if failure.retry_after.is_some() => {
                outcome.requeue_after = outcome.requeue_after.into_iter().chain(failure.retry_after).min();
            }
            None => outcome.retry = true,
        }
    }
    // If the awaited watch has changed already, the key runs again. It backs off, so that a reconciler which keeps
    // returning one old error cannot spin.
    let backs_off = outcome.retry || controller.has_changed(&outcome.waits);
    let ((first, longest), backoff) = (controller.settings.backoff, &mut loan.memory.lock().backoff);
    if backs_off {
        outcome.backoff = Some(backoff.get_or_insert_with(|| Backoff::new(first, longest).into()).next());
    } else {
        *backoff = None;
    }
    outcome
}

/// A failure is logged unless it is the same as the key's last.
fn log_ending(attempt: &Attempt, loan: &Loan) -> Ending {
    if let Some(Setback { failure, ending }) =
        attempt.setbacks.iter().find(|setback| setback.ending != Ending::Requeue)
    {
        let text = one_line(&failure.to_string());
        let digest = hash(&text);
        if loan.memory.lock().logged_failure.replace(digest) != Some(digest) {
            tracing::warn!("reconcile failed: {text}");
        }
        return *ending;
    }
    if let Some(setback) = attempt.setbacks.first() {
        tracing::debug!("reconcile put off: {}", one_line(&setback.failure.to_string()));
        return Ending::Requeue;
    }
    if loan.memory.lock().logged_failure.take().is_some() {
        tracing::info!("reconcile succeeds again");
    }
    if attempt.requeue_after.is_some() || attempt.held_back.is_some() {
        Ending::RequeueAfter
    } else {
        Ending::Success
    }
}
