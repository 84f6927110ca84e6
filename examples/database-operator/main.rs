use std::process::ExitCode;

use clap::Parser;
use dynwatch::{LeaderElection, Manager, ManagerBuilder};
use dynwatch_examples::{
    Port,
    database::{Buckets, Database, Databases, NAME},
    print_plan, print_roles, print_yaml, shutdown_signal,
};
use kube::{Config, CustomResourceExt};

/// Nothing is sent there: an offline manager never runs, and a plan spares the bucket service.
const NO_BUCKETS: &str = "http://127.0.0.1:0";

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
    /// Prints what `run` would do, and changes nothing. Exits with 0 for no change, 3 for changes and 1 for a failure.
    Plan {
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Runs against the current kubeconfig while it holds the Lease `database-operator`, until SIGTERM or Ctrl-C.
    Run {
        /// The bucket service, as in http://buckets:8080.
        #[arg(long, value_name = "URL")]
        buckets: String,
        #[command(flatten)]
        port: Port,
    },
}

fn manager(builder: ManagerBuilder, buckets: Buckets) -> anyhow::Result<Manager> {
    let manager = builder.leader_election(LeaderElection::new()).build()?;
    Databases::add(&manager, buckets)?;
    Ok(manager)
}

fn main() -> ExitCode {
    let command = Command::parse();
    // A pass logs what it has created, which would mislead in a plan.
    let level = if matches!(command, Command::Plan { .. }) { "warn" } else { "info" };
    dynwatch_examples::run(level, async {
        match command {
            Command::Crd => print_yaml(&[Database::crd()])?,
            Command::Rbac { operator_namespace } => {
                let home = operator_namespace.trim().to_lowercase();
                let buckets = Buckets::new(NO_BUCKETS)?;
                print_roles(&manager(Manager::offline(&home, NAME), buckets)?, &home, NAME, true)?;
            }
            Command::Plan { json } => {
                let builder = Manager::builder(Config::infer().await?, NAME).planning();
                return print_plan(manager(builder, Buckets::new(NO_BUCKETS)?)?, json).await;
            }
            Command::Run { buckets, port } => {
                let (buckets, shutdown) = (Buckets::new(&buckets)?, shutdown_signal()?);
                let manager = manager(port.prepare(Manager::builder(Config::infer().await?, NAME)), buckets)?;
                port.open(&manager)?;
                manager.run(shutdown).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}
