use std::fmt::Display;

/// What went wrong in the test kit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Binaries, files, ports or processes could not be set up.
    #[error("{0}")]
    Setup(String),
    /// A manifest is not what the call needs.
    #[error("{0}")]
    Manifest(String),
    /// The API server refused a request or could not be reached.
    #[error(transparent)]
    Api(#[from] kube::Error),
    /// A condition did not come true in time.
    #[error("timed out waiting for {0}")]
    TimedOut(String),
    /// An [`Exploration`](crate::Exploration) has found trials that end otherwise than the clean runs.
    #[error("{0}")]
    Differs(crate::ExplorationReport),
    /// A [round trip](crate::Cluster::round_trip) has changed an object, or could not convert it.
    #[error("{0}")]
    RoundTrip(String),
}

/// A result with the test kit's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait Doing<T> {
    /// Turns a failure into [`Error::Setup`], naming the step that failed.
    fn doing(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Setup(format!("cannot {step}: {cause}")))
    }
}
