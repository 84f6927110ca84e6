use kube::core::Status;

use crate::base::text::one_line;

/// A longer cause quotes a large part of an object.
const LONGEST_CAUSE: usize = 200;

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

    /// The server's whole answer, with its code, reason, message and causes.
    pub fn status(&self) -> &Status {
        &self.status
    }
}

/// The server's message as one line. Of a cause like `Invalid value: {...}: field is immutable`, the value is left out.
pub(crate) fn summary(status: &Status) -> String {
    let mut message = status.message.clone();
    for cause in status.details.iter().flat_map(|details| &details.causes).take(16) {
        let parts = cause.message.split_once(": ").and_then(|(what, rest)| {
            let value_end = ["}: ", "]: ", "\": "].iter().filter_map(|end| rest.rfind(end)).max()?;
            Some((what, &rest[value_end + 3..]))
        });
        if let Some((what, why)) = parts.filter(|_| cause.message.len() > LONGEST_CAUSE) {
            message = message.replace(&cause.message, &format!("{what}: {why}"));
        }
    }
    one_line(&message)
}
