use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;
use clap::Parser;
use dynwatch::{LeaderElection, Manager};
use dynwatch_examples::{
    bundle::{self, Bundle, NAME},
    print_yaml, shutdown_signal,
};
use kube::{Config, CustomResourceExt};

/// An operator that applies the manifests in each Bundle, whatever their kinds.
///
/// Whoever can write a Bundle uses the operator's rights in that namespace. Give the operator no right that they may
/// not have.
#[derive(Parser)]
#[command(name = NAME)]
enum Command {
    /// Prints the Bundle CRD.
    Crd,
    /// Runs against the current kubeconfig, until SIGTERM or Ctrl-C.
    Run {
        /// Watches this namespace only, so that rights in it are enough.
        #[arg(long, value_name = "NS")]
        namespace: Option<String>,
        /// Reconciles only while holding the Lease `bundle-operator`.
        #[arg(long)]
        leader_elect: bool,
        /// Serves /healthz, /readyz, /metrics and /debug/watches there, as in 0.0.0.0:8080.
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
    },
}

fn main() -> ExitCode {
    dynwatch_examples::run("info", async {
        let Command::Run { namespace, leader_elect, listen } = Command::parse() else {
            return print_yaml(&[Bundle::crd()]);
        };
        let shutdown = shutdown_signal()?;
        let mut builder = Manager::builder(Config::infer().await?, NAME);
        if leader_elect {
            let election =
                namespace.iter().fold(LeaderElection::new(), |election, name| election.namespace(name));
            builder = builder.leader_election(election);
        }
        let manager = builder.build()?;
        bundle::add(&manager, namespace.as_deref())?;
        if let Some(address) = listen {
            let bound = manager.serve(address).with_context(|| format!("cannot listen on {address}"))?;
            tracing::info!("listening on {bound}");
        }
        Ok(manager.run(shutdown).await?)
    })
}
