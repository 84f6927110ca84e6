use std::time::Duration;

use crate::{Error, Result};

/// Polls `check` until it gives `true`, for at most 60 seconds.
///
/// # Errors
/// [`Error::TimedOut`], naming `what`.
pub async fn eventually<F: Future<Output = bool>>(what: &str, check: impl FnMut() -> F) -> Result<()> {
    within(Duration::from_secs(60), what, check).await
}

/// [`eventually`] with a limit of your own.
///
/// # Errors
/// [`Error::TimedOut`], naming `what`.
pub async fn within<F: Future<Output = bool>>(
    limit: Duration,
    what: &str,
    mut check: impl FnMut() -> F,
) -> Result<()> {
    let polling = async {
        let mut pause = Duration::from_millis(2);
        while !check().await {
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(100));
        }
    };
    tokio::time::timeout(limit, polling).await.map_err(|_| Error::TimedOut(format!("{what} ({limit:?})")))
}
