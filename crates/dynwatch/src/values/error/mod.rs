//! The errors that users see.

mod api;
mod ownership;

use std::fmt::{Display, Write};

pub use api::ApiError;
pub(crate) use api::Routine;
use kube::core::Status;
pub use ownership::OwnershipError;

use crate::{Key, Unavailable, base::text::one_line};

/// What can go wrong in dynwatch.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A kind, selector, name, object or option is malformed, or does not fit the call.
    #[error("invalid {what} {input:?}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// What the input was meant to be.
        what: String,
        /// The input, cut to 200 characters.
        input: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A watch cannot answer right now. A reconcile that returns this waits for the watch.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// A read or write lies outside the watch's namespaces or selectors.
    #[error("{kind} {key} is outside the watch: {reason}")]
    #[non_exhaustive]
    NotWatched {
        /// The object's kind.
        kind: String,
        /// The object.
        key: Key,
        /// Which limit of the watch excludes it.
        reason: String,
    },
    /// A stored object does not fit the Rust type. The reason never quotes its values.
    #[error("{kind} {key} does not decode: {reason}")]
    #[non_exhaustive]
    Decode {
        /// The object's kind.
        kind: String,
        /// The object.
        key: Key,
        /// The field, and what was expected there.
        reason: String,
    },
    /// An object cannot be owned as asked.
    #[error(transparent)]
    Ownership(#[from] OwnershipError),
    /// The API server refused a request.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// A write was not made, or not finished, because the cluster is not yet or no longer as it needs. A reconcile that
    /// returns this runs again, and does not count as failed.
    #[error("cannot {request}, so that is put off: {reason}")]
    #[non_exhaustive]
    PutOff {
        /// What was to be done.
        request: String,
        /// What stands against it.
        reason: String,
        /// Keeps the meaning inside your own errors.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A request got no usable answer: no connection, a deadline, or a malformed response.
    #[error("cannot {request}: {reason}")]
    #[non_exhaustive]
    Connection {
        /// What was being done.
        request: String,
        /// What went wrong.
        reason: String,
        /// kube's error, if there is one.
        source: Option<Box<dyn std::error::Error + Send + Sync>>,
    },
    /// kube could not build a client from the configuration.
    #[error("cannot build a client")]
    #[non_exhaustive]
    Client {
        /// kube's error.
        source: Box<kube::Error>,
    },
    /// A write was tried through a context whose pass has ended.
    #[error("the reconcile that this context belongs to has ended")]
    #[non_exhaustive]
    PassEnded,
    /// A write was tried while this replica does not hold the Lease. A reconcile that returns this runs again when it does,
    /// and does not count as failed.
    #[error("this replica is not the leader")]
    #[non_exhaustive]
    NotLeader {
        /// Keeps the meaning inside your own errors.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The manager has stopped.
    #[error("the manager has stopped")]
    #[non_exhaustive]
    Stopped,
}

impl Error {
    /// Whether the server has refused a write because it changes a field that cannot change, such as a Job's template.
    /// [`Apply::replace`](crate::Apply::replace) acts on that, and also on what the causes of a refusal tell.
    ///
    /// It goes by the words of the refusal, so a rule in your own CRD or webhook should say "immutable".
    pub fn is_immutable(&self) -> bool {
        matches!(self, Self::Api(refusal) if refusal.is_immutable())
    }

    /// Whether the write may succeed on a later state of the cluster: it is [put off](Self::PutOff), or the server has
    /// answered 409.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::PutOff { .. }) || self.has_code(409)
    }

    pub(crate) fn invalid(what: &'static str, input: &str, reason: impl Display) -> Self {
        Self::Invalid {
            what: what.into(),
            input: input.chars().take(200).collect(),
            reason: reason.to_string(),
        }
    }

    /// A 404 for the object, as opposed to one for its kind or version, under which it may live on.
    pub(crate) fn is_object_gone(&self) -> bool {
        let names_an_object =
            |status: &Status| status.details.as_ref().is_some_and(|details| !details.name.is_empty());
        matches!(self, Self::Api(error) if error.status().is_not_found() && names_an_object(error.status()))
    }

    pub(crate) fn put_off(request: String, reason: &str) -> Self {
        Self::PutOff { request: one_line(&request), reason: reason.into(), source: Routine::PutOff.into() }
    }

    pub(crate) fn not_leader() -> Self {
        Self::NotLeader { source: Routine::NotLeader.into() }
    }

    /// A read has shown that the pass has judged by an older state of the object.
    pub(crate) fn outdated(request: String) -> Self {
        Self::put_off(request, "the object has changed")
    }

    pub(crate) fn has_code(&self, code: u16) -> bool {
        matches!(self, Self::Api(error) if error.status().code == code)
    }

    /// The host of the webhook that the server has failed to call, if that is why a write has failed.
    pub(crate) fn uncalled_webhook(&self) -> Option<&str> {
        let Self::Api(refusal) = self else { return None };
        let (_, about_call) = refusal.status().message.split_once("failed calling webhook ")?;
        about_call.split_once("\"https://")?.1.split([':', '/']).next()
    }

    pub(crate) fn is_denied(&self) -> bool {
        matches!(self, Self::Api(refusal) if refusal.is_denied())
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An error followed by those of its causes that it does not already quote.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in causes(error).skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            let _ = write!(text, ": {cause}");
        }
    }
    text
}

pub(crate) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    // Bounded, since a user's `source` could form a cycle.
    std::iter::successors(Some(error), |error| error.source()).take(32)
}
