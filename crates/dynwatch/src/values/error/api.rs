use kube::core::Status;

/// The API server refused a request.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {request}: the API server answered {}: {}", .status.code, .status.message)]
pub struct ApiError {
    request: String,
    status: Box<Status>,
    /// A downcast to the error itself is lost through anyhow and `#[error(transparent)]`; a source is not.
    #[source]
    conflict: Option<Conflict>,
}

/// One of our writes met a newer object. That is routine, and the next pass will see it.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("answered 409")]
pub(crate) struct Conflict;

impl ApiError {
    /// `request` reads like `apply Secret shop/tls`.
    pub(crate) fn new(request: String, status: Box<Status>) -> Self {
        Self { request, conflict: status.is_conflict().then_some(Conflict), status }
    }

    /// The server's answer, with its code, reason and message.
    pub fn status(&self) -> &Status {
        &self.status
    }
}
