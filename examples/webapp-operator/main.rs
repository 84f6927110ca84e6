mod validation;

use std::{process::ExitCode, time::Duration};

use clap::{Args, Parser};
use dynwatch::{LeaderElection, Manager, ManagerBuilder};
use dynwatch_examples::{
    Port, WebhookAddress, WebhookPort, print_plan, print_roles, print_yaml, shutdown_signal,
    webapp::{NAME, WebApp, WebApps},
};
use kube::{Config, CustomResourceExt};

/// An operator that uses Routes and cert-manager where they are installed.
#[derive(Parser)]
#[command(name = NAME)]
enum Command {
    /// Prints the WebApp CRD.
    Crd,
    /// Prints a service account and the least roles that `run --leader-elect` needs.
    Rbac {
        #[command(flatten)]
        scope: Scope,
        /// The namespace that the operator runs in [default: --namespace, or else `default`].
        #[arg(long, value_name = "NS")]
        operator_namespace: Option<String>,
        /// Leaves out the right to watch CRDs, so that new kinds are noticed by polling alone.
        #[arg(long)]
        no_crds: bool,
        #[command(flatten)]
        webhook: WebhookAddress,
    },
    /// Prints what `run` would do, and changes nothing. Exits with 0 for no change, 3 for changes and 1 for a failure.
    Plan {
        #[command(flatten)]
        scope: Scope,
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Runs against the current kubeconfig, until SIGTERM or Ctrl-C.
    Run {
        #[command(flatten)]
        scope: Scope,
        /// Reconciles only while holding the Lease `webapp-operator`, or `webapp-operator-SHARD`.
        #[arg(long)]
        leader_elect: bool,
        #[command(flatten)]
        port: Port,
        #[command(flatten)]
        webhook: WebhookPort,
        /// How long a kind must seem gone before that is believed without proof, as for an aggregated API.
        #[arg(long, value_name = "SECONDS", default_value_t = 60)]
        verdict_delay: u64,
    },
}

#[derive(Args)]
struct Scope {
    /// Watches this namespace only, and keeps the Lease in it.
    #[arg(long, value_name = "NS")]
    namespace: Option<String>,
    /// Takes the WebApps labelled demo.example.com/shard=NAME, instead of those without that label.
    #[arg(long, value_name = "NAME")]
    shard: Option<String>,
}

impl Scope {
    fn manager(
        &self,
        mut builder: ManagerBuilder,
        leader_elect: bool,
        webhook: Option<&WebhookPort>,
    ) -> anyhow::Result<Manager> {
        let shard = self.shard.as_deref().map(str::trim);
        if leader_elect {
            let name = shard.map_or(NAME.into(), |shard| format!("{NAME}-{shard}"));
            let election = LeaderElection::new().name(&name).pausable();
            builder = builder.leader_election(match &self.namespace {
                Some(namespace) => election.namespace(namespace),
                None => election,
            });
        }
        let manager = builder.build()?;
        let operator = WebApps::add(&manager, self.namespace.as_deref(), shard)?;
        if let Some(port) = webhook
            && let Some(mut webhooks) = port.address.webhooks(&manager)?
        {
            validation::add(&mut webhooks, &operator, self.namespace.as_deref())?;
            port.open(webhooks)?;
        }
        Ok(manager)
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    // A pass logs what it has created, which would mislead in a plan.
    let level = if matches!(command, Command::Plan { .. }) { "warn" } else { "info" };
    dynwatch_examples::run(level, async {
        match command {
            Command::Crd => print_yaml(&[WebApp::crd()])?,
            Command::Rbac { scope, operator_namespace, no_crds, webhook } => {
                let home = operator_namespace
                    .or(scope.namespace.clone())
                    .unwrap_or("default".into())
                    .trim()
                    .to_lowercase();
                let manager = scope.manager(
                    Manager::offline(&home, NAME),
                    true,
                    Some(&WebhookPort::unopened(webhook)),
                )?;
                print_roles(&manager, &home, NAME, !no_crds)?;
            }
            Command::Plan { scope, json } => {
                let builder = Manager::builder(Config::infer().await?, NAME).planning();
                return print_plan(scope.manager(builder, false, None)?, json).await;
            }
            Command::Run { scope, leader_elect, port, webhook, verdict_delay } => {
                let shutdown = shutdown_signal()?;
                let builder = Manager::builder(Config::infer().await?, NAME)
                    .verdict_delay(Duration::from_secs(verdict_delay));
                let manager = scope.manager(port.prepare(builder), leader_elect, Some(&webhook))?;
                port.open(&manager)?;
                manager.run(shutdown).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}
