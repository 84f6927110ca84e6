use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use dynwatch::Manager;
use dynwatch_examples::gateway_policy::{self, NAME, TlsPolicy};
use kube::CustomResourceExt;

/// A policy operator over Gateway API and cert-manager, neither of which has to be installed.
#[derive(Parser)]
#[command(name = NAME)]
enum Command {
    /// Prints the TlsPolicy CRD.
    Crd,
    /// Runs against the current kubeconfig, until SIGTERM or Ctrl-C.
    Run {
        /// Writes the topology to this file after each pass, for Graphviz.
        #[arg(long, value_name = "FILE")]
        dot: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    dynwatch_examples::run("info", async {
        match Command::parse() {
            Command::Crd => dynwatch_examples::print_yaml(&[TlsPolicy::crd()]),
            Command::Run { dot } => {
                let shutdown = dynwatch_examples::shutdown_signal()?;
                let manager = Manager::builder(kube::Config::infer().await?, NAME).build()?;
                gateway_policy::add(&manager, dot)?;
                Ok(manager.run(shutdown).await?)
            }
        }
    })
}
