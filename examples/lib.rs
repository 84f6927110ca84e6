//! The example operators, and what the other example programs share.

#[path = "bundle-operator/operator.rs"]
pub mod bundle;
#[path = "database-operator/operator.rs"]
pub mod database;
#[path = "gateway-policy/operator.rs"]
pub mod gateway_policy;
#[path = "webapp-operator/operator.rs"]
pub mod webapp;

/// Makes each page's Rust a doctest.
macro_rules! compile_pages {
    ($($page:ident)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}
compile_pages!(children claims clusters crds explaining guards guide in_memory migrating operations recipes shipping status testing webhooks world);

use std::process::{ExitCode, Termination};

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Runs a program with logs on standard error, at `level` unless `RUST_LOG` says otherwise.
#[tokio::main]
pub async fn run(level: &str, program: impl Future<Output = anyhow::Result<impl Termination>>) -> ExitCode {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    match program.await {
        Ok(ending) => ending.report(),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Completes on SIGTERM or Ctrl-C. Both are caught from this call on.
pub fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
