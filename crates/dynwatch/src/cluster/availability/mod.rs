//! What is known about a kind, and the rules that decide it.
//!
//! The `machine` takes `signals` from discovery and from a feed. While the kind is served, it has a `life`, whose
//! `schema` says when to list again. No verdict is given without `proof`.

mod life;
mod machine;
#[cfg(test)]
mod model;
mod proof;
mod schema;
mod signals;

use std::{fmt, sync::Arc};

pub(crate) use machine::{BETWEEN_MISSES, Machine};
pub(crate) use signals::{CrdAnswer, CrdStamp, Crds, Ending, Evidence, Gap, Input, Lookup, Order, Trouble};

use crate::{Kind, State};

/// A watch's state at one moment, with the reason for it.
#[derive(Clone, Debug)]
pub struct Availability(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: Kind,
    state: State,
    version: Option<String>,
    message: String,
}

impl Availability {
    pub(crate) fn probing(kind: Kind) -> Self {
        let message = machine::PROBING.into();
        Self(Arc::new(Details { kind, state: State::Probing, version: None, message }))
    }

    /// The next value.
    pub(crate) fn then(&self, state: State, version: Option<&str>, message: String) -> Self {
        Self(Arc::new(Details {
            kind: self.kind().clone(),
            state,
            version: version.map(Into::into),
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
