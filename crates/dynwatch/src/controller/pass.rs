//! What every pass goes through: it is guarded, judged and counted.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;

use super::{ControllerState, Failure, metrics::Ending};
use crate::{
    base::{backoff::Backoff, clock, text::one_line},
    memory::Loan,
    object::hash,
    queue::Outcome,
    values::{error::Routine, state::Wait},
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
    pass: impl Future<Output = Attempt> + Unpin,
) -> Outcome {
    let started = clock::now();
    let attempt = controller.panics.catch("a pass", pass).await.unwrap_or_else(|| {
        loan.memory.lock().forget_writes();
        let setback = Setback { failure: "dynwatch panicked".into(), ending: Ending::Panic };
        Attempt { setbacks: vec![setback], ..Attempt::default() }
    });
    let ending = log_ending(&attempt, loan);
    controller.metrics.record(ending, queued_for, clock::since(started));
    schedule(controller, attempt, loan)
}

fn schedule(controller: &ControllerState, attempt: Attempt, loan: &Loan) -> Outcome {
    let Attempt { setbacks, requeue_after, waits } = attempt;
    let mut outcome = Outcome { requeue_after, waits, ..Outcome::default() };
    for Setback { failure, ending } in setbacks {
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
        tracing::debug!("reconcile put off: {}", setback.failure);
        return Ending::Requeue;
    }
    if loan.memory.lock().logged_failure.take().is_some() {
        tracing::info!("reconcile succeeds again");
    }
    if attempt.requeue_after.is_some() { Ending::RequeueAfter } else { Ending::Success }
}
