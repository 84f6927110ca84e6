use std::process::ExitCode;

use clap::{Args, Parser};
use dynwatch::{LeaderElection, Manager, ManagerBuilder};
use dynwatch_examples::{
    Port, WebhookAddress, WebhookPort,
    database::{Buckets, Database, Databases, NAME, v1alpha1},
    print_plan, print_roles, print_yaml, shutdown_signal,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Config, CustomResourceExt};

/// Nothing is sent there: an offline manager never runs, and a plan spares the bucket service.
const NO_BUCKETS: &str = "http://127.0.0.1:0";

/// An operator for a database with volumes, a generated password and a bucket for backups.
#[derive(Parser)]
#[command(name = NAME)]
enum Command {
    /// Prints the Database CRD. With a webhook, it also has the version v1alpha1.
    Crd {
        #[command(flatten)]
        home: Home,
    },
    /// Prints a service account and the least roles that `run` needs.
    Rbac {
        #[command(flatten)]
        home: Home,
        /// Adds the rights for `run --install-crd`.
        #[arg(long)]
        install_crd: bool,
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
        #[command(flatten)]
        webhook: WebhookPort,
        /// Installs or upgrades the Database CRD first, and migrates the stored Databases.
        #[arg(long)]
        install_crd: bool,
    },
}

#[derive(Args)]
struct Home {
    /// The namespace that the operator runs in.
    #[arg(long, value_name = "NS", default_value = "default")]
    operator_namespace: String,
    #[command(flatten)]
    webhook: WebhookAddress,
}

fn manager(builder: ManagerBuilder, buckets: Buckets) -> anyhow::Result<Manager> {
    let manager = builder.leader_election(LeaderElection::new()).build()?;
    Databases::add(&manager, buckets)?;
    Ok(manager)
}

/// Gives the CRD, which serves the older version only if there is a webhook to convert it.
fn add_crd(
    manager: &Manager,
    port: &WebhookPort,
    installs: bool,
) -> anyhow::Result<CustomResourceDefinition> {
    let mut crd = Database::crd();
    if let Some(mut webhooks) = port.address.webhooks(manager)? {
        crd = webhooks.convert(v1alpha1::conversion())?;
        port.open(webhooks)?;
    }
    if installs {
        manager.install_crd(crd.clone(), env!("CARGO_PKG_VERSION"))?;
    }
    Ok(crd)
}

fn main() -> ExitCode {
    let command = Command::parse();
    // A pass logs what it has created, which would mislead in a plan.
    let level = if matches!(command, Command::Plan { .. }) { "warn" } else { "info" };
    dynwatch_examples::run(level, async {
        match command {
            Command::Crd { home } => {
                let manager = Manager::offline(&home.operator_namespace, NAME).build()?;
                print_yaml(&[add_crd(&manager, &WebhookPort::unopened(home.webhook), false)?])?;
            }
            Command::Rbac { home, install_crd } => {
                let namespace = home.operator_namespace.trim().to_lowercase();
                let manager = manager(Manager::offline(&namespace, NAME), Buckets::new(NO_BUCKETS)?)?;
                add_crd(&manager, &WebhookPort::unopened(home.webhook), install_crd)?;
                print_roles(&manager, &namespace, NAME, true)?;
            }
            Command::Plan { json } => {
                let builder = Manager::builder(Config::infer().await?, NAME).planning();
                return print_plan(manager(builder, Buckets::new(NO_BUCKETS)?)?, json).await;
            }
            Command::Run { buckets, port, webhook, install_crd } => {
                let (buckets, shutdown) = (Buckets::new(&buckets)?, shutdown_signal()?);
                let manager = manager(port.prepare(Manager::builder(Config::infer().await?, NAME)), buckets)?;
                add_crd(&manager, &webhook, install_crd)?;
                port.open(&manager)?;
                manager.run(shutdown).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}
