//! The states of a watch, and the error for those that give no answer.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// Where a watch stands. [`Handle::installed`](crate::Handle::installed) turns it into an answer.
///
#[doc = include_str!("../../reference/states.md")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[non_exhaustive]
pub enum State {
    /// No verdict yet.
    Probing,
    /// The kind is not served in any accepted version.
    Absent,
    /// The kind is served, and the first list is running.
    Syncing,
    /// Listed and watching.
    Ready,
    /// The CRD is being deleted. It is still watched, so that finalizers can go; creates are refused.
    Terminating,
    /// It was ready, and is now cut off or failing. The last known objects stay readable.
    Stale,
    /// The server answers 403, which says nothing about whether the kind exists.
    Forbidden,
    /// It has never been ready: the server, a conversion webhook or an aggregated API is failing.
    Failing,
}

impl State {
    pub(crate) const ALL: [Self; 8] = {
        use State::*;
        [Probing, Absent, Syncing, Ready, Terminating, Stale, Forbidden, Failing]
    };

    /// `None` when it is not known.
    pub(crate) fn installed(self) -> Option<bool> {
        match self {
            Self::Ready | Self::Terminating | Self::Stale => Some(true),
            Self::Absent => Some(false),
            Self::Probing | Self::Syncing | Self::Forbidden | Self::Failing => None,
        }
    }

    pub(crate) fn is_readable(self) -> bool {
        self.installed() == Some(true)
    }

    pub(crate) fn is_verdict(self) -> bool {
        !matches!(self, Self::Probing | Self::Syncing)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// A watch cannot give the answer that was asked for right now.
///
/// Return it from a reconcile: the object then waits for the watch, and nothing is logged or counted as a
/// failure. It keeps that meaning inside anyhow's errors, and in your own as a source or transparently.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{why}")]
pub struct Unavailable {
    why: Arc<str>,
    state: State,
    /// A downcast to `Unavailable` is lost through anyhow and `#[error(transparent)]`; a source is not.
    #[source]
    pub(crate) wait: Wait,
}

impl Unavailable {
    pub(crate) fn new(why: impl fmt::Display, state: State, wait: Wait) -> Self {
        Self { why: why.to_string().into(), state, wait }
    }

    /// The state that the watch was in.
    pub fn state(&self) -> State {
        self.state
    }
}

/// Which watch to wait for, and how many changes it had gone through when it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("waiting for the watch")]
pub(crate) struct Wait {
    pub watch: u64,
    pub epoch: u64,
}

impl Wait {
    /// For a new watch. Its id is unique across managers.
    pub fn new() -> Self {
        static WATCHES: AtomicU64 = AtomicU64::new(0);
        Self { watch: WATCHES.fetch_add(1, Ordering::Relaxed), epoch: 0 }
    }
}
