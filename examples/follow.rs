use std::{io::Write, pin::pin, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context as _;
use clap::Parser;
use dynwatch::{Action, Availability, Context, Controller, Failure, Key, Kind, Manager, Reconciler, Watch};
use futures::{StreamExt, stream::BoxStream};
use kube::core::DynamicObject;
use serde::Serialize;
use tokio::{sync::mpsc, task::JoinSet};

/// Prints a JSON line for each change of a kind's state and for each reconcile, as kinds come and go.
///
/// A state has `watch`, `state` and `version`, which is null while the kind is not served. A reconcile has `watch`,
/// `reconciled` and `exists`. A `*.group` adds `kind`. Logs go to standard error.
#[derive(Parser)]
#[command(name = "follow")]
struct Args {
    /// Watches this namespace only. It can be repeated.
    #[arg(long, value_name = "NS")]
    namespace: Vec<String>,
    /// How often to poll discovery.
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0)]
    poll: f64,
    /// Adds each object to its line.
    #[arg(long)]
    objects: bool,
    /// Keeps the cached objects compressed.
    #[arg(long)]
    compress: bool,
    /// group/version/Kind, v1/Kind, Kind.group, plural.group, or *.group for all of a group.
    #[arg(required = true, value_name = "KIND")]
    kinds: Vec<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    watch: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<&'a str>,
    #[serde(flatten)]
    news: News<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum News<'a> {
    State {
        state: dynwatch::State,
        version: Option<&'a str>,
    },
    Reconcile {
        reconciled: String,
        exists: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        object: Option<&'a DynamicObject>,
    },
}

struct Printer {
    watch: String,
    is_wildcard: bool,
    objects: bool,
}

impl Printer {
    /// Ends when standard output is closed, as when `head` has had enough.
    async fn run(
        self,
        mut states: BoxStream<'_, Availability>,
        mut reconciles: mpsc::Receiver<Reconciled>,
    ) -> std::io::Result<()> {
        loop {
            tokio::select! {
                // So that `Ready` comes before its objects.
                biased;
                Some(now) = states.next() => self.print(now.kind(), News::State { state: now.state(), version: now.version() })?,
                Some((kind, key, object)) = reconciles.recv() => {
                    let (exists, object) = (object.is_some(), object.as_deref().filter(|_| self.objects));
                    self.print(&kind, News::Reconcile { reconciled: key.to_string(), exists, object })?;
                }
                else => return Ok(()),
            }
        }
    }

    fn print(&self, kind: &Kind, news: News<'_>) -> std::io::Result<()> {
        let line = Line { watch: &self.watch, kind: self.is_wildcard.then(|| kind.name()), news };
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&line)?)
    }
}

/// A reconcile to print, with the object if it exists.
type Reconciled = (Kind, Key, Option<Arc<DynamicObject>>);

struct Follow(mpsc::Sender<Reconciled>);

impl Reconciler<DynamicObject> for Follow {
    async fn reconcile(
        &self,
        object: Arc<DynamicObject>,
        cx: Context<DynamicObject>,
    ) -> Result<Action, Failure> {
        self.0.send((cx.kind().clone(), cx.key().clone(), Some(object))).await?;
        Ok(Action::done())
    }

    async fn deleted(&self, cx: Context<DynamicObject>) -> Result<Action, Failure> {
        self.0.send((cx.kind().clone(), cx.key().clone(), None)).await?;
        Ok(Action::done())
    }
}

async fn follow(args: Args) -> anyhow::Result<()> {
    let (signal, mut printers) = (dynwatch_examples::shutdown_signal()?, JoinSet::new());
    let poll = Duration::try_from_secs_f64(args.poll).context("invalid --poll")?;
    let manager = Manager::builder(kube::Config::infer().await?, "follow").poll_interval(poll).build()?;
    for (number, text) in args.kinds.iter().enumerate() {
        let (namespaces, compress) = (args.namespace.clone(), args.compress);
        let describe = move |kind| {
            let watch = if compress { Watch::dynamic(kind).compress() } else { Watch::dynamic(kind) };
            if namespaces.is_empty() { watch } else { watch.namespaces(&namespaces) }
        };
        let (name, is_wildcard) = (format!("follow-{number}"), text.trim().starts_with('*'));
        let (controller, states) = if is_wildcard {
            let set = manager.watch_set(text.parse()?, describe)?;
            (Controller::new(&name, &set), set.availability_changes().boxed())
        } else {
            let watch = manager.watch(describe(text.parse()?))?;
            (Controller::new(&name, &watch), watch.availability_changes().boxed())
        };
        let (sender, reconciles) = mpsc::channel(64);
        manager.add(controller, Follow(sender))?;
        printers.spawn(
            Printer { watch: text.clone(), is_wildcard, objects: args.objects }.run(states, reconciles),
        );
    }
    Ok(manager.run(futures::future::select(pin!(signal), pin!(printers.join_next()))).await?)
}

fn main() -> ExitCode {
    dynwatch_examples::run("info", follow(Args::parse()))
}
