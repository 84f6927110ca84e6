use std::fmt;

use kube::core::{Status, response::StatusCause};

use crate::{
    base::text::one_line,
    values::hiding::{Private, without_quoted_values},
};

/// The server has no code for an immutable field, and each kind has its own words.
const IMMUTABLE: [&str; 7] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "cannot be changed",
    "forbidden: updates to",
    "may not add or remove containers",
];

/// The API server refused a request. It prints the fields and the causes, without values that may be secret.
#[derive(Clone, thiserror::Error)]
#[error("cannot {request}: the API server answered {}: {}", .status.code, one_line(.shown))]
pub struct ApiError {
    request: String,
    status: Box<Status>,
    /// The message, less the values.
    shown: String,
    /// A downcast to the error itself is lost through anyhow and `#[error(transparent)]`; a source is not.
    #[source]
    routine: Option<Routine>,
}

impl fmt::Debug for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ApiError({self})")
    }
}

/// A refusal that is no failure of the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Routine {
    /// One of our writes met a newer object, which the next pass will see.
    #[error("answered 409")]
    Conflict,
    /// We have found that out by ourselves.
    #[error("put off")]
    PutOff,
    /// Nothing can be created in a namespace that is being deleted.
    #[error("answered 403")]
    NamespaceTerminating,
    #[error("not the leader")]
    NotLeader,
}

impl ApiError {
    /// `request` reads like `apply Secret shop/tls`.
    pub(crate) fn new(request: String, status: Box<Status>) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let routine = match causes.any(|cause| cause.reason == "NamespaceTerminating") {
            true => Some(Routine::NamespaceTerminating),
            false => status.is_conflict().then_some(Routine::Conflict),
        };
        Self { request, routine, shown: without_quoted_values(&status), status }
    }

    pub(crate) fn hide(&mut self, private: &Private) {
        self.shown = private.hide_in(&self.shown);
    }

    /// Whether a role, a policy or validation has refused the request, so that sending it again would end the same.
    pub(crate) fn is_denied(&self) -> bool {
        [400, 403, 422].contains(&self.status.code)
    }

    pub(super) fn is_immutable(&self) -> bool {
        let says_so = |cause: &StatusCause| {
            // A value that the server quotes could say anything.
            let why = match cause.reason.as_str() {
                "FieldValueForbidden" => &cause.message,
                "FieldValueInvalid" => {
                    around_value(&cause.message).map_or(cause.message.as_str(), |(_, why)| why)
                }
                _ => "",
            };
            let why = why.to_lowercase();
            cause.field != "metadata.uid" && IMMUTABLE.iter().any(|words| why.contains(words))
        };
        // A webhook gives no causes, and 400 or 403 unless it chooses a code.
        let by_webhook = self
            .status
            .message
            .strip_prefix("admission webhook ")
            .and_then(|rest| rest.split_once(" denied the request: "));
        if by_webhook.is_some_and(|(_, why)| why.to_lowercase().contains("immutable")) {
            return self.is_denied();
        }
        self.status.code == 422 && self.status.details.iter().flat_map(|details| &details.causes).any(says_so)
    }

    /// The server's whole answer, with its code, reason, message and causes. It can quote a Secret's values, so use it
    /// to decide, and show the error itself.
    pub fn status(&self) -> &Status {
        &self.status
    }
}

/// What a cause says before and after the value that it quotes.
fn around_value(message: &str) -> Option<(&str, &str)> {
    let (what, rest) = message.split_once(": ")?;
    let value_end = ["}: ", "]: ", "\": "].iter().filter_map(|end| rest.rfind(end)).max()?;
    Some((what, &rest[value_end + 3..]))
}
