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
pub(crate) enum Cause {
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

impl Cause {
    pub fn label(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub cause: Cause,
    pub message: String,
}

impl Refusal {
    pub fn new(cause: Cause, message: impl AsRef<str>) -> Self {
        Self { cause, message: one_line(message.as_ref()) }
    }

    pub fn status(&self) -> Status {
        let (code, reason) = match self.cause {
            Cause::Denied => (403, "Forbidden"),
            Cause::Unavailable => (503, "ServiceUnavailable"),
            Cause::Undecodable => (400, "BadRequest"),
            Cause::Unusable | Cause::Panic => (500, "InternalError"),
            Cause::Timeout => (504, "Timeout"),
        };
        Status::failure(&self.message, reason).with_code(code)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::new(
            if is_unavailable(&failure) { Cause::Unavailable } else { Cause::Denied },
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
        Ok(Err(_)) => Err(Refusal::new(Cause::Panic, "the webhook panicked; see the operator's log")),
        Err(_) => Err(Refusal::new(Cause::Timeout, format!("the webhook did not finish in {limit:?}"))),
    }
}

/// The refusal names the field, and never its value.
pub(crate) fn decode<'a, K: DeserializeOwned>(
    object: impl Deserializer<'a, Error = serde_json::Error>,
) -> Result<K, Refusal> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let why =
            format!("the object does not decode: {} at {}", without_values(error.inner()), error.path());
        Refusal::new(Cause::Undecodable, why)
    })
}

pub(crate) fn encode(object: &impl Serialize) -> Result<Value, Refusal> {
    serde_json::to_value(object)
        .map_err(|why| Refusal::new(Cause::Unusable, format!("the object does not encode: {why}")))
}
