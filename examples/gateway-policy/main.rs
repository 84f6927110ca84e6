use std::path::PathBuf;

use dynwatch_cli::Operator;
use dynwatch_examples::gateway_policy::{self, NAME, TlsPolicy};
use kube::CustomResourceExt;

#[derive(clap::Args)]
struct Flags {
    /// Writes the topology to this file after each pass, for Graphviz. A standby does so too.
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
}

fn main() -> std::process::ExitCode {
    Operator::new(NAME, env!("CARGO_PKG_VERSION"))
        .about("A policy operator over Gateway API and cert-manager, neither of which has to be installed.")
        .leader_elect(false)
        .main(|setup, flags: &Flags| {
            setup.crd(TlsPolicy::crd());
            Ok(gateway_policy::add(setup.manager(), flags.dot.clone())?)
        })
}
