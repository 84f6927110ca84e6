use kube::core::{Status, response::StatusCause};

use crate::base::text::one_line;

/// A longer cause quotes a large part of an object.
const LONGEST_CAUSE: usize = 200;
/// The server has no code for an immutable field, and each kind has its own words.
const IMMUTABLE: [&str; 6] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "cannot be changed",
    "forbidden: updates to",
];

/// The API server refused a request. It prints in short, without any large value that the server has quoted.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {request}: the API server answered {}: {}", .status.code, summary(.status))]
pub struct ApiError {
    request: String,
    status: Box<Status>,
    /// A downcast to the error itself is lost through anyhow and `#[error(transparent)]`; a source is not.
    #[source]
    routine: Option<Routine>,
}

/// A refusal that is no failure of the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Routine {
    /// One of our writes met a newer object, which the next pass will see.
    #[error("answered 409")]
    Conflict,
    /// Nothing can be created in a namespace that is being deleted.
    #[error("answered 403")]
    NamespaceTerminating,
}

impl ApiError {
    /// `request` reads like `apply Secret shop/tls`.
    pub(crate) fn new(request: String, status: Box<Status>) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let routine = match causes.any(|cause| cause.reason == "NamespaceTerminating") {
            true => Some(Routine::NamespaceTerminating),
            false => status.is_conflict().then_some(Routine::Conflict),
        };
        Self { request, routine, status }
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
        self.status.code == 422 && self.status.details.iter().flat_map(|details| &details.causes).any(says_so)
    }

    /// The server's whole answer, with its code, reason, message and causes.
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

/// The server's message as one line. Of a cause like `Invalid value: {...}: field is immutable`, the value is left out.
pub(crate) fn summary(status: &Status) -> String {
    let mut message = status.message.clone();
    for cause in status.details.iter().flat_map(|details| &details.causes).take(16) {
        if let Some((what, why)) =
            around_value(&cause.message).filter(|_| cause.message.len() > LONGEST_CAUSE)
        {
            message = message.replace(&cause.message, &format!("{what}: {why}"));
        }
    }
    one_line(&message)
}
