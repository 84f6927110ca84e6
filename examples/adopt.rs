use std::{io::Write, process::ExitCode};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use dynwatch::{Adoption, AdoptionOutcome, Handle, Manager, Owner, State, Watch};
use futures::StreamExt;

/// Gives existing objects an owner, or releases them from it. None is taken from another controller.
///
/// Deleting the owner then deletes them. Objects that an owner reference cannot reach get annotations,
/// which only the owner's operator acts on.
#[derive(Parser)]
#[command(name = "adopt")]
struct Args {
    /// The owner's kind, as in demo.example.com/v1/WebApp or deployments.apps.
    owner_kind: String,
    /// The owner's name.
    owner_name: String,
    /// The kind of the objects, as in v1/ConfigMap.
    kind: String,
    /// Their names.
    #[arg(required_unless_present = "selector", conflicts_with = "selector")]
    names: Vec<String>,
    /// Chooses them by label instead.
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// The objects' namespace [default: the kubeconfig's].
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// The owner's namespace [default: the objects'].
    #[arg(long, value_name = "NS")]
    owner_namespace: Option<String>,
    /// Adds a reference that does not control them.
    #[arg(long, conflicts_with = "release")]
    shared: bool,
    /// Takes the owner away instead.
    #[arg(long)]
    release: bool,
    /// Reports what would happen, and changes nothing.
    #[arg(long)]
    dry_run: bool,
}

async fn until_ready<K>(watch: &Handle<K>) -> anyhow::Result<()> {
    let mut changes = watch.availability_changes();
    while let Some(now) = changes.next().await {
        match now.state() {
            State::Probing | State::Syncing => {}
            State::Ready => return Ok(()),
            _ => bail!("{now}"),
        }
    }
    bail!("stopped")
}

async fn adopt(args: &Args, manager: &Manager, default_namespace: &str) -> anyhow::Result<()> {
    let namespace = args.namespace.as_deref().unwrap_or(default_namespace);
    let owner_namespace = args.owner_namespace.as_deref().unwrap_or(namespace).trim().to_lowercase();
    let owners = manager.watch(Watch::metadata(args.owner_kind.parse()?).namespaces([&owner_namespace]))?;
    let objects = manager.watch(Watch::metadata(args.kind.parse()?).namespaces([namespace]))?;
    tokio::try_join!(until_ready(&owners), until_ready(&objects))?;
    let owner = owners.get(&owner_namespace, args.owner_name.trim())?;
    let owner = Owner::new(
        &*owner.with_context(|| format!("there is no {} named {:?}", owners.kind(), args.owner_name))?,
    )?;

    let mut adoption = args
        .selector
        .clone()
        .map_or_else(|| Adoption::named(&args.names), Adoption::labelled)
        .namespace(namespace);
    if args.shared {
        adoption = adoption.shared();
    }
    if args.dry_run {
        adoption = adoption.dry_run();
    }
    let (reports, done) = match args.release {
        true => (manager.release(&owner, &objects, adoption).await?, "released"),
        false => (manager.adopt(&owner, &objects, adoption).await?, "adopted"),
    };
    let mut failed = 0;
    for report in &reports {
        let outcome = match report.outcome() {
            AdoptionOutcome::Changed if args.dry_run => Ok(format!("would be {done}")),
            AdoptionOutcome::Changed => Ok(done.into()),
            AdoptionOutcome::Unchanged => Ok("unchanged".into()),
            AdoptionOutcome::Refused(why) => Err(format!("refused: {why}")),
            AdoptionOutcome::Failed(why) => Err(format!("failed: {why}")),
            _ => Err("not found".into()),
        };
        failed += usize::from(outcome.is_err());
        writeln!(
            std::io::stdout(),
            "{}\t{}",
            report.key().to_string().escape_debug(),
            outcome.unwrap_or_else(|text| text)
        )?;
    }
    if reports.is_empty() {
        eprintln!("no object matches");
    }
    ensure!(failed == 0, "{failed} of {} objects could not be {done}", reports.len());
    Ok(())
}

fn main() -> ExitCode {
    dynwatch_examples::run("error", async {
        let (args, config) = (Args::parse(), kube::Config::infer().await?);
        let (namespace, manager) =
            (config.default_namespace.clone(), Manager::builder(config, "adopt").build()?);
        let mut result = Ok(());
        manager.clone().run(async { result = adopt(&args, &manager, &namespace).await }).await?;
        result
    })
}
