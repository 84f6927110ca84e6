//! How a reconcile ends.

use std::{fmt, time::Duration};

use crate::values::{
    error::{BoxError, Routine, causes, with_causes},
    state::Wait,
};

/// A delay worked out from a deadline that has passed must not make a failure spin.
const SHORTEST_RETRY: Duration = Duration::from_millis(50);

/// What is to follow a reconcile that succeeded.
///
/// ```
/// # use std::time::Duration;
/// # use dynwatch::Action;
/// # let is_backup_running = true;
/// let action = if is_backup_running { Action::requeue_after(Duration::from_secs(30)) } else { Action::done().prune() };
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Action {
    pub(crate) requeue_after: Option<Duration>,
    pub(crate) prune: bool,
}

impl Action {
    /// Reconcile again when something changes.
    pub fn done() -> Self {
        Self { requeue_after: None, prune: false }
    }

    /// Reconcile again after `delay`, or sooner if something changes.
    pub fn requeue_after(delay: Duration) -> Self {
        Self { requeue_after: Some(delay), prune: false }
    }

    /// Also deletes the children that this controller applied earlier and this pass neither applied nor
    /// [kept](crate::Context::keep).
    ///
    /// Nothing is pruned if an apply failed in this pass, or a kind that it uses came, went or changed version during
    /// it. A copy of a child is never pruned. A kind whose watch is not `Ready` is pruned once it is. An object that
    /// leaves its watch's selector gets no pass, and so keeps its children.
    ///
    /// Three guards limit what a bug can do. What they hold shows in the condition `Held`, and is no error.
    ///
    /// - A child with the annotation `dynwatch/keep: "true"` or `helm.sh/resource-policy: keep` stays.
    /// - One that holds [data](crate::Controller::disposable) stays until someone confirms.
    /// - Unless the owner's spec was edited, or a kind has come or gone, a controller prunes at most 20 children in five
    ///   minutes, or a tenth of them if that is more. The rest wait their turn.
    ///
    /// Only [`reconcile`](crate::Reconciler::reconcile) can prune. From another hook, this is logged and counted.
    ///
    #[doc = include_str!("../../reference/prune.md")]
    pub fn prune(self) -> Self {
        Self { prune: true, ..self }
    }
}

/// Why a reconcile failed. `?` makes one from any error, and `.into()` from a string.
///
/// It is retried with backoff, unless the error is, or was caused by, [`Terminal`] or
/// [`Unavailable`](crate::Unavailable). Its text is logged, so keep secrets out of it.
pub struct Failure {
    error: BoxError,
    pub(crate) retry_after: Option<Duration>,
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into(), retry_after: None }
    }
}

impl Failure {
    /// Retries after `delay` (at least 50 ms), or sooner if something changes, instead of by the controller's
    /// backoff. It has no effect on a failure that is terminal or waits for a watch.
    ///
    /// ```
    /// # use dynwatch::Failure;
    /// # use std::time::Duration;
    /// let failure = Failure::from("the registry's rate limit is reached").retry_after(Duration::from_secs(60));
    /// ```
    #[must_use]
    pub fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay.max(SHORTEST_RETRY)), ..self }
    }

    /// Whether it only says that the pass must wait: for a watch, the Lease, or a later state of an object. dynwatch tries again by
    /// itself, and counts no error. So do not report it as one.
    pub fn is_wait(&self) -> bool {
        !self.is_terminal() && (self.wait().is_some() || self.routine().is_some())
    }

    fn find<T: std::error::Error + 'static>(&self) -> Option<&T> {
        causes(&*self.error).find_map(|cause| cause.downcast_ref())
    }

    pub(crate) fn wait(&self) -> Option<Wait> {
        self.find().copied()
    }

    pub(crate) fn is_terminal(&self) -> bool {
        self.find::<NotRetried>().is_some()
    }

    pub(crate) fn is_for_leader(&self) -> bool {
        self.routine() == Some(Routine::NotLeader)
    }

    pub(crate) fn routine(&self) -> Option<Routine> {
        self.find().copied()
    }
}

/// The error and its causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&with_causes(&*self.error))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Failure({self})")
    }
}

/// An error that retrying cannot mend, such as a bad spec. The object is reconciled again only when
/// something changes, or at the resync. It keeps that meaning inside anyhow's errors, and in your own as a
/// source or transparently.
///
/// ```
/// # use dynwatch::{Failure, Terminal};
/// fn check(replicas: i32) -> Result<(), Failure> {
///     if replicas < 0 {
///         return Err(Terminal::new("spec.replicas is negative").into());
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Terminal {
    text: String,
    #[source]
    marker: NotRetried,
}

impl Terminal {
    /// From any error or string.
    pub fn new(error: impl Into<Failure>) -> Self {
        Self { text: error.into().to_string(), marker: NotRetried }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("not retried")]
struct NotRetried;

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;
    use crate::{Error, State, Unavailable};

    #[derive(Debug, thiserror::Error)]
    enum Users {
        #[error(transparent)]
        Runtime(#[from] Error),
        #[error(transparent)]
        Terminal(#[from] Terminal),
    }

    #[test]
    fn the_meaning_survives_users_wrappers() {
        let wait = Wait::new();
        let unavailable = || Error::from(Unavailable::new("syncing", State::Syncing, wait));
        let terminal = || Terminal::new("bad spec");
        let with_context = |error: Users| Err::<(), _>(error).context("step").unwrap_err();
        for failure in [
            Failure::from(Users::from(unavailable())),
            anyhow::Error::from(unavailable()).into(),
            with_context(unavailable().into()).into(),
        ] {
            assert_eq!((failure.wait(), failure.is_terminal(), failure.is_wait()), (Some(wait), false, true));
        }
        for failure in [
            Failure::from(Users::from(terminal())),
            anyhow::Error::from(terminal()).into(),
            with_context(terminal().into()).into(),
        ] {
            assert_eq!((failure.wait(), failure.is_terminal()), (None, true));
        }
        let conflict = || Error::outdated("apply Pod a/b".into());
        for failure in [Failure::from(Users::from(conflict())), anyhow::Error::from(conflict()).into()] {
            assert!(failure.routine().is_some() && failure.is_wait());
            assert_eq!(failure.to_string(), conflict().to_string());
        }
        assert!(!Failure::from("plain").is_terminal() && !Failure::from("plain").is_wait());
    }
}
