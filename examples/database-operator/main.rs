use dynwatch::Failure;
use dynwatch_cli::{Operator, Setup};
use dynwatch_examples::database::{Buckets, Database, Databases, NAME, v1alpha1};
use kube::CustomResourceExt;

/// Nothing is sent there: an offline manager never runs, and a plan spares the bucket service.
const NO_BUCKETS: &str = "http://127.0.0.1:0";

#[derive(clap::Args)]
struct Flags {
    /// The bucket service, as in http://buckets:8080.
    #[arg(long, value_name = "URL", required = true, value_parser = |url: &str| Buckets::new(url).map(|_| url.to_owned()))]
    buckets: Option<String>,
}

fn set_up(setup: &mut Setup, flags: &Flags) -> Result<(), Failure> {
    // The older version is served only if there is a webhook to convert it.
    let crd = match setup.webhooks() {
        Some(webhooks) => webhooks.convert(v1alpha1::conversion())?,
        None => Database::crd(),
    };
    setup.crd(crd);
    let buckets = Buckets::new(flags.buckets.as_deref().unwrap_or(NO_BUCKETS))?;
    Ok(Databases::add(setup.manager(), buckets)?)
}

fn main() -> std::process::ExitCode {
    Operator::new(NAME, env!("CARGO_PKG_VERSION"))
        .about("An operator for a database with volumes, a generated password and a bucket for backups.")
        .main(set_up)
}
