mod validation;

use dynwatch::{Failure, LeaderElection};
use dynwatch_cli::{Operator, Setup};
use dynwatch_examples::webapp::{NAME, WebApp, WebApps};
use kube::CustomResourceExt;

#[derive(clap::Args)]
struct Flags {
    /// Takes the WebApps labelled demo.example.com/shard=NAME, instead of those without that label. Its Lease is
    /// `webapp-operator-NAME`.
    #[arg(long, value_name = "NAME")]
    shard: Option<String>,
}

impl Flags {
    fn shard(&self) -> Option<&str> {
        self.shard.as_deref().map(str::trim)
    }
}

fn lease(flags: &Flags) -> LeaderElection {
    let name = flags.shard().map_or(NAME.into(), |shard| format!("{NAME}-{shard}"));
    LeaderElection::new().name(&name).pausable()
}

fn set_up(setup: &mut Setup, flags: &Flags) -> Result<(), Failure> {
    setup.crd(WebApp::crd());
    let operator = WebApps::add(setup.manager(), flags.shard())?;
    if let Some(webhooks) = setup.webhooks() {
        validation::add(webhooks, &operator)?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    Operator::new(NAME, env!("CARGO_PKG_VERSION"))
        .about("An operator that uses Routes and cert-manager where they are installed.")
        .leader_elect(false)
        .lease(lease)
        .main(set_up)
}
