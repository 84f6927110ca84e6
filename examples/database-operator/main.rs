use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;
use clap::Parser;
use dynwatch::{LeaderElection, Manager, ManagerBuilder};
use dynwatch_examples::{
    database::{Buckets, Database, Databases, NAME},
    print_roles, print_yaml, shutdown_signal,
};
use kube::{Config, CustomResourceExt};

/// An operator for a database with volumes, a generated password and a bucket for backups.
#[derive(Parser)]
#[command(name = NAME)]
enum Command {
    /// Prints the Database CRD.
    Crd,
    /// Prints a service account and the least roles that `run` needs.
    Rbac {
        /// The namespace that the operator runs in.
        #[arg(long, value_name = "NS", default_value = "default")]
        operator_namespace: String,
    },
    /// Runs against the current kubeconfig while it holds the Lease `database-operator`, until SIGTERM or Ctrl-C.
    Run {
        /// The bucket service, as in http://buckets:8080.
        #[arg(long, value_name = "URL")]
        buckets: String,
        /// Serves /healthz, /readyz, /metrics and /debug/watches there, as in 0.0.0.0:8080.
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
    },
}

fn manager(builder: ManagerBuilder, buckets: Buckets) -> anyhow::Result<Manager> {
    let manager = builder.leader_election(LeaderElection::new()).build()?;
    Databases::add(&manager, buckets)?;
    Ok(manager)
}

fn main() -> ExitCode {
    dynwatch_examples::run("info", async {
        match Command::parse() {
            Command::Crd => print_yaml(&[Database::crd()]),
            Command::Rbac { operator_namespace } => {
                let home = operator_namespace.trim().to_lowercase();
                // An offline manager never runs, so nothing is sent there.
                let buckets = Buckets::new("http://127.0.0.1:0")?;
                print_roles(&manager(Manager::offline(&home, NAME), buckets)?, &home, NAME, true)
            }
            Command::Run { buckets, listen } => {
                let (buckets, shutdown) = (Buckets::new(&buckets)?, shutdown_signal()?);
                let manager = manager(Manager::builder(Config::infer().await?, NAME), buckets)?;
                if let Some(address) = listen {
                    let bound =
                        manager.serve(address).with_context(|| format!("cannot listen on {address}"))?;
                    tracing::info!("listening on {bound}");
                }
                Ok(manager.run(shutdown).await?)
            }
        }
    })
}
