//! Why one request is refused, and the guard around users' code.

use std::{panic::AssertUnwindSafe, time::Duration};

use dynwatch::{
    __private::{is_unavailable, one_line, without_values},
    Failure,
};
use futures::FutureExt;
use kube::core::Status;
use serde::{Deserializer, Serialize, de::DeserializeOwned};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// By the user's function.
    Denied,
    /// The function has read a watch that has no answer.
    Unavailable,
    Undecodable,
    /// What the function gave cannot be passed on.
    Unusable,
    Panic,
    Timeout,
}

impl Reason {
    pub fn label(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub reason: Reason,
    pub message: String,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: one_line(message.as_ref()) }
    }

    pub fn status(&self) -> Status {
        let (code, reason) = match self.reason {
            Reason::Denied => (403, "Forbidden"),
            Reason::Unavailable => (503, "ServiceUnavailable"),
            Reason::Undecodable => (400, "BadRequest"),
            Reason::Unusable | Reason::Panic => (500, "InternalError"),
            Reason::Timeout => (504, "Timeout"),
        };
        Status::failure(&self.message, reason).with_code(code)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::new(
            if is_unavailable(&failure) { Reason::Unavailable } else { Reason::Denied },
            failure.to_string(),
        )
    }
}

/// Makes a panic or a time-out the refusal of this request alone.
pub(crate) async fn guarded<T>(
    limit: Duration,
    answer: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    match tokio::time::timeout(limit, AssertUnwindSafe(answer).catch_unwind()).await {
        Ok(Ok(answer)) => answer,
        // Its message may quote an object.
        Ok(Err(_)) => Err(Refusal::new(Reason::Panic, "the webhook panicked; see the operator's log")),
        Err(_) => Err(Refusal::new(Reason::Timeout, format!("the webhook did not finish in {limit:?}"))),
    }
}

/// The refusal names the field, and never its value.
pub(crate) fn decode<'a, K: DeserializeOwned>(
    object: impl Deserializer<'a, Error = serde_json::Error>,
) -> Result<K, Refusal> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let why =
            format!("the object does not decode: {} at {}", without_values(error.inner()), error.path());
        Refusal::new(Reason::Undecodable, why)
    })
}

pub(crate) fn encode(object: &impl Serialize) -> Result<Value, Refusal> {
    serde_json::to_value(object)
        .map_err(|why| Refusal::new(Reason::Unusable, format!("the object does not encode: {why}")))
}
