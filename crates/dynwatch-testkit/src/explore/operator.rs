//! Starts the operator so that it can be ended at once, with all its tasks.

use std::{fmt, sync::Arc};

use futures::{FutureExt, future::LocalBoxFuture};
use kube::Config;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) struct Operator(Arc<dyn Fn(Config) -> LocalBoxFuture<'static, String> + Send + Sync>);

/// Dropping it kills the operator too, but does not wait for that.
pub(super) struct Process {
    alive: DropGuard,
    ended: oneshot::Receiver<String>,
}

impl Operator {
    pub fn new<F: Future<Output: fmt::Debug> + 'static>(
        start: impl Fn(Config) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |config| start(config).map(|output| format!("{output:?}")).boxed_local()))
    }

    pub fn start(&self, config: Config) -> Process {
        let (start, killed, (has_ended, ended)) =
            (self.0.clone(), CancellationToken::new(), oneshot::channel());
        let alive = killed.clone().drop_guard();
        std::thread::spawn(move || {
            let how = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let how = runtime.block_on(killed.run_until_cancelled(async { start(config).await }));
                    runtime.shutdown_background();
                    how.unwrap_or_default()
                }
                Err(error) => error.to_string(),
            };
            let _ = has_ended.send(how);
        });
        Process { alive, ended }
    }
}

impl Process {
    /// Waits until it ends by itself, and tells how.
    pub async fn ended(&mut self) -> String {
        (&mut self.ended).await.unwrap_or_else(|_| "a panic".into())
    }

    /// Not for one that has [`Self::ended`].
    pub async fn kill(self) {
        drop(self.alive);
        let _ = self.ended.await;
    }
}
