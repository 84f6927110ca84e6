//! All that is known of a pass once it has ended. The log, the metrics, the history and a plan read nothing else.

use std::time::Duration;

use super::{GuardReport, Sight};
use crate::{
    Causes, Error, Failure,
    loops::LoopReport,
    request::Writes,
    schedule::Outcome,
    values::{
        cause::{Cause, CauseType},
        error::Routine,
        state::Wait,
    },
};

/// A child's namespace may be made again, which no watch of ours would tell.
const NAMESPACE_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Success,
    /// It waits for a watch, or lost a race for an object.
    Requeue,
    RequeueAfter,
    Error,
    Terminal,
    Panic,
    Timeout,
    Cancelled,
}

/// A part of a pass that failed, and how.
pub(crate) struct Setback {
    pub failure: Failure,
    pub ending: Ending,
}

impl<E: Into<Failure>> From<E> for Setback {
    fn from(error: E) -> Self {
        let mut failure = error.into();
        if failure.routine() == Some(Routine::NamespaceTerminating) {
            failure.retry_after.get_or_insert(NAMESPACE_RETRY);
        }
        let ending = match () {
            () if failure.is_terminal() => Ending::Terminal,
            () if failure.is_wait() => Ending::Requeue,
            () => Ending::Error,
        };
        Self { failure, ending }
    }
}

#[derive(Default)]
pub(crate) struct PassReport {
    pub causes: Causes,
    /// How long it was queued.
    pub waited: Duration,
    pub ran: Duration,
    /// Empty unless the manager keeps a history, or plans.
    pub writes: Writes,
    pub loops: LoopReport,
    pub guards: GuardReport,
    pub setbacks: Vec<Setback>,
    /// Why no hook was called: the object does not decode. That is no setback, since a retry cannot help.
    pub undecoded: Option<Box<Error>>,
    pub is_cancelled: bool,
    pub is_standby: bool,
    /// The shorter of [`Self::requested`] and the runtime's own timers.
    pub requeue_after: Option<Duration>,
    /// The delay that the hook has returned.
    pub requested: Option<Duration>,
    /// The watches for which some work was put off.
    pub waits: Vec<Wait>,
    /// A cluster whose children it could not see.
    pub lacking_cluster: Option<String>,
    /// Another pass is due at once for this, whose event was held back.
    pub held_back: Option<Box<Cause>>,
    /// What it has gone by, if that is known and it has come to rest.
    pub sight: Option<Sight>,
    /// What the queue is to do, worked out from the rest.
    pub next: Outcome,
}

impl PassReport {
    /// The first failure, or else the first part that was put off.
    pub fn worst_setback(&self) -> Option<&Setback> {
        self.setbacks.iter().min_by_key(|setback| setback.ending == Ending::Requeue)
    }

    pub fn ending(&self) -> Ending {
        match self.worst_setback() {
            Some(setback) => setback.ending,
            None if self.is_cancelled => Ending::Cancelled,
            None if self.requeue_after.is_some() || self.held_back.is_some() => Ending::RequeueAfter,
            None => Ending::Success,
        }
    }

    /// Whether it has tried to write on a standby.
    pub fn waits_to_lead(&self) -> bool {
        self.is_standby && self.setbacks.iter().any(|setback| setback.failure.is_for_leader())
    }

    /// [`Self::next`], but for the backoff, which goes by the passes before.
    pub fn follow_up(&self) -> Outcome {
        let mut next =
            Outcome { requeue_after: self.requeue_after, waits: self.waits.clone(), ..Outcome::default() };
        if let Some(cause) = &self.held_back {
            next.requeue_after = Some(Duration::ZERO);
            next.carried = Causes::of(Cause::clone(cause));
        }
        for Setback { failure, .. } in
            self.setbacks.iter().filter(|setback| setback.ending != Ending::Terminal)
        {
            if let Some(wait) = failure.wait() {
                next.waits.push(wait);
                continue;
            }
            // All runs again when the replica leads.
            if self.is_standby && failure.is_for_leader() {
                continue;
            }
            next.carried.add(&CauseType::Retry.into());
            next.retry |= failure.retry_after.is_none();
            next.requeue_after = next.requeue_after.into_iter().chain(failure.retry_after).min();
        }
        next
    }
}
