//! Starts the operator so that it can be ended at once.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use futures::{FutureExt, future::LocalBoxFuture};
use kube::Client;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Connection, connection::Access, relay};

const PANIC: &str = "a panic";

pub(super) struct Operator(Arc<dyn Fn(Access) -> LocalBoxFuture<'static, String> + Send + Sync>);

/// Dropping it kills the operator too, but does not wait for that.
pub(super) struct Process {
    alive: DropGuard,
    ended: LocalBoxFuture<'static, String>,
}

impl Operator {
    pub fn new<C: Connection, F: Future<Output: fmt::Debug> + 'static>(
        start: impl Fn(C) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |access| match C::try_from(access) {
            Ok(connection) => start(connection).map(|output| format!("{output:?}")).boxed_local(),
            Err(error) => std::future::ready(error.to_string()).boxed_local(),
        }))
    }

    /// With an address it gets a runtime of its own, which ends all its tasks. With a client it must share the test's clock.
    pub fn start(&self, access: Access) -> Process {
        let start = self.0.clone();
        let killed = CancellationToken::new();
        let alive = killed.clone().drop_guard();
        let ended = match access {
            Access::Config(_) => on_own_thread(move || start(access), killed),
            Access::Client(client) => {
                let client = mute_when(killed.clone(), client);
                let running = AssertUnwindSafe(async move { start(client.into()).await }).catch_unwind();
                let running = running.map(|how| how.unwrap_or_else(|_| PANIC.into()));
                killed.run_until_cancelled_owned(running).map(Option::unwrap_or_default).boxed_local()
            }
        };
        Process { alive, ended }
    }
}

fn on_own_thread(
    start: impl FnOnce() -> LocalBoxFuture<'static, String> + Send + 'static,
    killed: CancellationToken,
) -> LocalBoxFuture<'static, String> {
    let (has_ended, ended) = oneshot::channel();
    std::thread::spawn(move || {
        let how = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let how = runtime.block_on(killed.run_until_cancelled(async { start().await }));
                runtime.shutdown_background();
                how.unwrap_or_default()
            }
            Err(error) => error.to_string(),
        };
        let _ = has_ended.send(how);
    });
    ended.map(|how| how.unwrap_or_else(|_| PANIC.into())).boxed_local()
}

/// Tasks that outlive the operator wait for ever at their next request.
fn mute_when(killed: CancellationToken, client: Client) -> Client {
    dynwatch_model::client_in_process(client.clone().default_namespace(), move |request| {
        let answering = killed.clone().run_until_cancelled_owned(relay::pass_on(client.clone(), request));
        let killed = killed.clone();
        async move {
            match answering.await.filter(|_| !killed.is_cancelled()) {
                Some(answer) => answer,
                None => std::future::pending().await,
            }
        }
    })
}

impl Process {
    /// Waits until it ends by itself, and tells how.
    pub async fn ended(&mut self) -> String {
        (&mut self.ended).await
    }

    /// Not for one that has [`Self::ended`].
    pub async fn kill(self) {
        drop(self.alive);
        self.ended.await;
    }
}
