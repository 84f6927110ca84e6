use std::{sync::Arc, time::Duration};

use kube::core::Status;

use crate::{ApiError, Error, base::text::one_line, values::hiding::without_quoted_values};

/// No server asks for more; a proxy that does must not stop a watch for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

/// Why a request failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the API server answered {}: {}", .status.code, one_line(&without_quoted_values(.status)))]
    Refused { status: Box<Status>, retry_after: Option<Duration> },
    #[error("no answer from the API server: {0}")]
    Broken(String, Option<Arc<kube::Error>>),
    #[error("no answer from the API server: the watch was silent for {0:?}")]
    Silent(Duration),
    #[error("a malformed answer from the API server: {0}")]
    Malformed(String),
    #[error("an answer from the API server is larger than the limit of {0} bytes")]
    TooLarge(usize),
}

impl Fault {
    /// `seconds` is the `Retry-After` header; inside a watch, the status carries it.
    pub fn refused(status: Box<Status>, seconds: Option<u64>) -> Self {
        let seconds = seconds.or(status.details.as_ref().map(|details| details.retry_after_seconds.into()));
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER));
        Self::Refused {
            retry_after: retry_after.filter(|_| status.code == 429 || status.code >= 500),
            status,
        }
    }

    pub fn broken(why: String) -> Self {
        Self::Broken(why, None)
    }

    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(status.code) } else { None }
    }

    fn says(&self, words: &str) -> bool {
        matches!(self, Self::Refused { status, .. } if status.message.contains(words))
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// Whether there are no credentials to send, or the server does not accept them.
    pub fn is_unauthenticated(&self) -> bool {
        match self {
            Self::Broken(_, source) => matches!(source.as_deref(), Some(kube::Error::Auth(_))),
            _ => self.code() == Some(401) || (self.code() == Some(403) && self.says("system:anonymous")),
        }
    }

    /// The server is there, and asks us to come back later.
    pub fn is_throttling(&self) -> bool {
        self.code() == Some(429)
    }

    /// The resourceVersion or continue token can no longer be served.
    pub fn is_expired(&self) -> bool {
        self.code() == Some(410) || self.says("Too large resource version")
    }

    /// The server is building its watch cache, which takes milliseconds, whatever `Retry-After` says.
    pub fn is_cold_cache(&self) -> bool {
        self.code() == Some(429) && self.says("storage is (re)initializing")
    }

    /// `request` reads like `apply Secret shop/tls`.
    pub fn during(self, request: String) -> Error {
        match self {
            Self::Refused { status, .. } => ApiError::new(one_line(&request), status).into(),
            other => {
                let reason = other.to_string();
                let source =
                    if let Self::Broken(_, source) = other { source.and_then(Arc::into_inner) } else { None };
                Error::Connection { request: one_line(&request), reason, source: source.map(Into::into) }
            }
        }
    }

    pub fn retry_after(&self) -> Duration {
        if let Self::Refused { retry_after: Some(delay), .. } = self { *delay } else { Duration::ZERO }
    }
}
