use dynwatch_cli::Operator;
use dynwatch_examples::bundle::{self, Bundle, NAME};
use kube::CustomResourceExt;

const ABOUT: &str = "An operator that applies the manifests in each Bundle, whatever their kinds.

Bind its service account to a role for those kinds. Whoever can write a Bundle uses the operator's rights in that
namespace, so give the operator no right that they may not have.";

#[derive(clap::Args)]
struct Flags {
    /// Lets a Bundle's `spec.cluster` name a Secret in its namespace that is labelled `dynwatch/cluster`, and has a kubeconfig.
    #[arg(long)]
    clusters: bool,
}

fn main() -> std::process::ExitCode {
    Operator::new(NAME, env!("CARGO_PKG_VERSION")).about(ABOUT).leader_elect(false).main(
        |setup, flags: &Flags| {
            setup.crd(Bundle::crd());
            if flags.clusters {
                bundle::add_clusters(setup.manager())?;
            }
            Ok(bundle::add(setup.manager())?)
        },
    )
}
