//! The example operators, and what their binaries share.

#[path = "bundle-operator/operator.rs"]
pub mod bundle;
#[path = "database-operator/operator.rs"]
pub mod database;
#[path = "gateway-policy/operator.rs"]
pub mod gateway_policy;
#[path = "webapp-operator/operator.rs"]
pub mod webapp;
mod webhook_options;

/// Makes each page's Rust a doctest.
macro_rules! compile_pages {
    ($($page:ident)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}
compile_pages!(children claims crds explaining guards guide migrating operations recipes status testing webhooks world);

use std::{
    io::Write,
    net::SocketAddr,
    process::{ExitCode, Termination},
};

use anyhow::Context;
use dynwatch::{Callers, Manager, ManagerBuilder, Rbac};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
pub use webhook_options::{WebhookAddress, WebhookPort};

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

/// The options of a running operator's HTTP port.
#[derive(clap::Args)]
pub struct Port {
    /// Serves /healthz, /readyz, /metrics and /debug/watches there, as in 0.0.0.0:8080.
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Also serves each object's last passes at /debug/history, to callers on loopback.
    #[arg(long, requires = "listen")]
    history: bool,
}

impl Port {
    pub fn prepare(&self, builder: ManagerBuilder) -> ManagerBuilder {
        if self.history { builder.history(16, 10_000) } else { builder }
    }

    /// For a manager whose builder was [prepared](Self::prepare).
    pub fn open(&self, manager: &Manager) -> anyhow::Result<()> {
        if self.history {
            manager.serve_history(Callers::Loopback)?;
        }
        if let Some(address) = self.listen {
            let bound = manager.serve(address).with_context(|| format!("cannot listen on {address}"))?;
            tracing::info!("listening on {bound}");
        }
        Ok(())
    }
}

/// Prints what a planning manager would do, and gives the exit status for that.
pub async fn print_plan(manager: Manager, as_json: bool) -> anyhow::Result<ExitCode> {
    let plan = manager.plan().await?;
    let text = if as_json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(plan.exit_code())
}

/// Prints manifests as a YAML stream.
pub fn print_yaml(manifests: &[impl serde::Serialize]) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(serde_saphyr::to_string_multiple(manifests)?.as_bytes())?)
}

/// Prints a service account called `name`, and the roles that the manager needs.
pub fn print_roles(manager: &Manager, namespace: &str, name: &str, with_crds: bool) -> anyhow::Result<()> {
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}});
    let roles = manager.rbac(Rbac::new(namespace, name).crds(with_crds))?;
    print_yaml(&Vec::from_iter([account].into_iter().chain(roles.iter().map(|role| json!(role)))))
}
