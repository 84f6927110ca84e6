//! The example operators, and what their binaries share.

#[path = "bundle-operator/operator.rs"]
pub mod bundle;
#[path = "database-operator/operator.rs"]
pub mod database;
#[path = "gateway-policy/operator.rs"]
pub mod gateway_policy;
#[path = "webapp-operator/operator.rs"]
pub mod webapp;

#[cfg(doctest)]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../docs/claims.md")]
struct Claims;

use std::{io::Write, process::ExitCode};

use dynwatch::{Manager, Rbac};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Runs a program with logs on standard error, at `level` unless `RUST_LOG` says otherwise.
#[tokio::main]
pub async fn run(level: &str, program: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    match program.await {
        Ok(()) => ExitCode::SUCCESS,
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
