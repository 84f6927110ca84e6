//! What is known about a kind, and the rules that decide it.

mod machine;
#[cfg(test)]
mod model;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

pub(crate) use machine::{CrdStamp, Crds, Gap, Input, Lookup, Machine, Order, Trouble};

use crate::Kind;

/// Where a watch stands. [`Handle::installed`](crate::Handle::installed) turns it into an answer.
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

/// A watch's state at one moment, with the reason for it.
#[derive(Clone, Debug)]
pub struct Availability(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: Kind,
    state: State,
    version: Option<String>,
    since: SystemTime,
    message: String,
}

impl Availability {
    pub(crate) fn probing(kind: Kind) -> Self {
        let (since, message) = (SystemTime::now(), machine::PROBING.into());
        Self(Arc::new(Details { kind, state: State::Probing, version: None, since, message }))
    }

    /// The next value. `since` moves only with the state.
    pub(crate) fn then(&self, state: State, version: Option<&str>, message: String) -> Self {
        let since = if state == self.state() { self.since() } else { SystemTime::now() };
        Self(Arc::new(Details {
            kind: self.kind().clone(),
            state,
            version: version.map(Into::into),
            since,
            message,
        }))
    }

    /// The kind, as the watch names it.
    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    /// The state.
    pub fn state(&self) -> State {
        self.0.state
    }

    /// The version being watched, while the kind is served.
    pub fn version(&self) -> Option<&str> {
        self.0.version.as_deref()
    }

    /// When the state began.
    pub fn since(&self) -> SystemTime {
        self.0.since
    }

    /// The cause, and what to do about it; empty when `Ready`. It is for people, and may be reworded.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// A new message alone is not worth a log line or a wake-up.
    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        (self.state(), self.version()) != (other.state(), other.version())
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.kind(), self.state())?;
        if self.message().is_empty() { Ok(()) } else { write!(f, ": {}", self.message()) }
    }
}

/// A watch cannot give the answer that was asked for right now.
///
/// Return it from a reconcile, bare or wrapped in your own error: the object then waits for the watch,
/// and nothing is logged or counted as a failure.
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
