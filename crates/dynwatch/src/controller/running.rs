//! What every pass goes through: it is guarded, and its report is completed, logged and counted.

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};

use super::state::ControllerState;
use crate::{
    Causes, Failure,
    base::{backoff::Backoff, clock, text::one_line},
    cluster::Work,
    object::hash,
    pass::{Ending, Loan, Memory, PassReport, PassStart, Setback},
    schedule::{Outcome, Runner},
    values::error::Result,
};

/// A pass that has run for this long is named in a warning, and counted.
pub(super) const SLOW: Duration = Duration::from_secs(10);

/// Makes the passes of one controller. The queue wants only what is to follow each, and a plan the whole report.
pub(crate) trait Passes: Runner {
    fn pass<'a>(&'a self, work: &'a Work, waited: Duration, causes: &'a Causes) -> BoxFuture<'a, PassReport>;

    /// Every key that there is now.
    fn all_work(&self) -> Vec<Work>;

    /// Before a pass that no event has led up to. `is_repeat` if an earlier one may have written unseen.
    fn catch_up<'a>(&'a self, work: &'a Work, is_repeat: bool) -> BoxFuture<'a, ()>;
}

/// Does something when a pass ends in any way, cancellation included.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl ControllerState {
    /// Runs a user's hook over `work`, so that its panic or time-out is a failure of this pass alone.
    pub(super) async fn guard<T>(
        &self,
        work: &Work,
        hook: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Setback> {
        let limit = self.settings.timeout;
        let mut hook = pin!(AssertUnwindSafe(hook).catch_unwind());
        let mut ended = tokio::time::timeout(limit.min(SLOW), &mut hook).await;
        if ended.is_err() && limit > SLOW {
            tracing::warn!(
                controller = self.settings.name,
                "the pass over {} has run for {SLOW:?}",
                one_line(&work.to_string())
            );
            ended = tokio::time::timeout(limit - SLOW, hook).await;
        }
        match ended {
            Ok(Ok(result)) => Ok(result?),
            // The panic hook has printed the message, which may hold anything.
            Ok(Err(_)) => Err(Setback { failure: "the reconciler panicked".into(), ending: Ending::Panic }),
            Err(_) => {
                Err(Setback { failure: format!("timed out after {limit:?}").into(), ending: Ending::Timeout })
            }
        }
    }

    /// Runs `pass`, which has begun with `start`, over the key that `loan` is for.
    pub(super) async fn run(
        &self,
        loan: &Loan,
        waited: Duration,
        start: &PassStart,
        pass: impl Future<Output = PassReport> + Unpin,
    ) -> PassReport {
        let mut running = Running {
            controller: self,
            work: &loan.work,
            start,
            waited,
            began: clock::now(),
            is_filed: false,
        };
        let mut report = self.panics.catch("a pass", pass).await.unwrap_or_else(|| {
            loan.memory.children.lock().forget_writes();
            loan.memory.status.lock().forget_writes();
            let setback = Setback { failure: "dynwatch panicked".into(), ending: Ending::Panic };
            PassReport { setbacks: vec![setback], ..PassReport::default() }
        });
        report.is_standby = start.is_standby;
        log_ending(&report, &loan.memory);
        report.next = self.with_backoff(report.follow_up(), &loan.memory);
        running.file(&mut report);
        report
    }

    fn with_backoff(&self, mut next: Outcome, memory: &Memory) -> Outcome {
        // If the awaited watch has changed already, the key runs again. It backs off, so that a reconciler which keeps
        // returning one old error cannot spin.
        let backs_off = next.retry || self.has_changed(&next.waits);
        let (first, longest) = self.settings.backoff;
        let backoff = &mut memory.failures.lock().backoff;
        if backs_off {
            next.backoff = Some(backoff.get_or_insert_with(|| Backoff::new(first, longest).into()).next());
        } else {
            *backoff = None;
        }
        next
    }
}

/// A pass that is under way. If it is dropped before its report is filed, it was cancelled.
struct Running<'a> {
    controller: &'a ControllerState,
    work: &'a Work,
    start: &'a PassStart,
    waited: Duration,
    began: Instant,
    is_filed: bool,
}

impl Running<'_> {
    fn file(&mut self, report: &mut PassReport) {
        self.is_filed = true;
        report.causes = self.start.causes.clone();
        report.waited = self.waited;
        report.ran = clock::since(self.began);
        report.writes = self.start.log.take();
        if let Some(recorder) = &self.controller.recorder {
            recorder.passed(self.controller, self.work, report);
        }
        self.controller.metrics.record(report);
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if !self.is_filed {
            self.file(&mut PassReport { is_cancelled: true, ..PassReport::default() });
        }
    }
}

/// A failure is logged unless it is the same as the key's last.
fn log_ending(report: &PassReport, memory: &Memory) {
    let Some(Setback { failure, ending }) = report.worst_setback() else {
        if memory.failures.lock().logged.take().is_some() {
            tracing::info!("reconcile succeeds again");
        }
        return;
    };
    let text = one_line(&failure.to_string());
    if *ending == Ending::Requeue {
        tracing::debug!("reconcile put off: {text}");
    } else if memory.failures.lock().logged.replace(hash(&text)) != Some(hash(&text)) {
        tracing::warn!("reconcile failed: {text}");
    }
}
