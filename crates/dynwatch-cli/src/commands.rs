//! What each command does.

use std::{io::Write, process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use dynwatch::{Callers, Manager};
use kube::Config;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::{
    assembly::{Choices, Program, WebhookChoices},
    flags::{Command, LogFormat, Rights, Run, Scope},
    reviewed, ship,
};

/// `elects` is the default of `--leader-elect`.
pub(crate) async fn execute(command: Command, program: &Program<'_>, elects: bool) -> Result<ExitCode> {
    match &command {
        Command::Run(flags) => start_log(LevelFilter::INFO, flags.log_format)?,
        // A pass logs what it has created, which would mislead in a plan.
        _ => start_log(LevelFilter::WARN, LogFormat::Text)?,
    }
    match command {
        Command::Run(flags) => run(program, flags, elects).await?,
        Command::Plan { scope, json } => return plan(program, scope, json).await,
        Command::Crd { operator_namespace, webhook } => {
            let choices =
                Choices { webhooks: webhook.parse()?.map(WebhookChoices::unopened), ..Choices::default() };
            print_yaml(&program.offline(&operator_namespace, choices)?.crds)?;
        }
        Command::Rbac(flags) => print_roles(program, flags)?,
        Command::Manifests { scope, operator_namespace, image, no_install_crd } => {
            print_yaml(&ship::manifests(program, scope, operator_namespace, image, !no_install_crd)?)?;
        }
        Command::Chart(package) => ship::write(&package.folder, &ship::chart(program, &package.image)?)?,
        Command::Bundle { package, channel, install_crd } => {
            ship::write(&package.folder, &ship::bundle(program, &package.image, &channel, install_crd)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn start_log(level: LevelFilter, format: LogFormat) -> Result<()> {
    let filter =
        EnvFilter::builder().with_default_directive(level.into()).from_env().context("in RUST_LOG")?;
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // It fails if the author has set a subscriber, which then stays.
    let _ = match format {
        LogFormat::Text => log.try_init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).try_init(),
    };
    Ok(())
}

fn print_yaml(manifests: &[impl serde::Serialize]) -> Result<()> {
    Ok(std::io::stdout().write_all(ship::to_yaml(manifests)?.as_bytes())?)
}

fn print_roles(program: &Program<'_>, flags: Rights) -> Result<()> {
    let home = flags.operator_namespace.or(flags.scope.namespace.clone()).unwrap_or("default".into());
    let choices = Choices {
        scope: flags.scope,
        elects: true,
        webhooks: flags.webhook.parse()?.map(WebhookChoices::unopened),
        installs_crds: flags.install_crd,
    };
    let mut assembly = program.offline(&home, choices)?;
    if flags.no_crds {
        assembly.rbac = assembly.rbac.crds(false);
    }
    if flags.secure_metrics {
        assembly.rbac = reviewed::allow(assembly.rbac);
    }
    print_yaml(&[vec![assembly.service_account()], assembly.roles()?].concat())
}

async fn plan(program: &Program<'_>, scope: Scope, as_json: bool) -> Result<ExitCode> {
    let builder = (program.configure)(Manager::builder(Config::infer().await?, program.name)).planning();
    let plan = program.assemble(builder, Choices { scope, ..Choices::default() })?.manager.plan().await?;
    let text = if as_json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(plan.exit_code())
}

async fn run(program: &Program<'_>, flags: Run, elects: bool) -> Result<()> {
    let shutdown = shutdown_signal()?;
    let address = flags.webhook_address.parse()?;
    ensure!(address.is_none() || flags.webhook.is_some(), "--webhook must say where to listen");
    let webhooks = address.zip(flags.webhook);
    let choices = Choices {
        scope: flags.scope,
        elects: flags.leader_elect.unwrap_or(elects),
        webhooks: webhooks.map(|(address, listen)| WebhookChoices {
            address,
            listen,
            cert_folder: flags.webhook_cert_dir,
        }),
        installs_crds: flags.install_crd,
    };

    let mut builder = (program.configure)(Manager::builder(Config::infer().await?, program.name));
    if flags.history {
        builder = builder.history(16, 10_000);
    }
    if let Some(seconds) = flags.verdict_delay {
        builder = builder.verdict_delay(Duration::from_secs(seconds));
    }
    if let Some(seconds) = flags.shutdown_delay {
        builder = builder.shutdown_delay(Duration::from_secs(seconds));
    }
    let assembly = program.assemble(builder, choices)?;
    let manager = assembly.manager;
    tracing::info!("starting {} {}", program.name, program.version);
    match assembly.webhooks {
        Some(webhooks) => tracing::info!("webhooks answer on {}", webhooks.bound),
        None => ensure!(flags.webhook.is_none(), "--webhook was given, but this operator has no hook"),
    }
    if flags.history {
        manager.serve_history(Callers::Loopback)?;
    }
    if let Some(address) = flags.metrics_listen {
        let bound = reviewed::serve(&manager, address, flags.metrics_cert_dir).await?;
        tracing::info!("metrics are served over TLS on {bound}");
    }
    if let Some(address) = flags.listen {
        let bound = manager.serve(address).with_context(|| format!("cannot listen on {address}"))?;
        tracing::info!("listening on {bound}");
    }
    Ok(manager.run(shutdown).await?)
}

/// Completes on SIGTERM or Ctrl-C. Both are caught from this call on.
fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}
