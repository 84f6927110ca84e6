//! What runs in a contender's process.
//!
//! It reads commands on standard input and answers each with a line of JSON: `stats`; `heap`; `start`;
//! `until N`, once its count of progress has reached N; and `reads N`.

pub mod clusters;
#[path = "../../../examples/webapp-operator/operator.rs"]
pub mod webapp;
pub mod webapp_bodies;
mod webapp_floor;
mod webapp_with_kube;
mod with_dynwatch;
mod with_kube;

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::Notify,
};

/// The owner whose reconcile marks the end of the replayed events.
pub const SENTINEL: &str = "app-0";

/// The contender that only sends and reads what a WebApp operator must.
pub const FLOOR: &str = "bare client";

/// A dynwatch controller's default, which the other WebApp operators get too.
const WEBAPP_WORKERS: u16 = 8;
/// So many objects are read again and again.
const HOT: usize = 100;

static PROGRESS: AtomicU64 = AtomicU64::new(0);
static AWAITED: AtomicU64 = AtomicU64::new(u64::MAX);
static REACHED: Notify = Notify::const_new();
/// Times reads of a cache of so many objects.
static READS: OnceLock<Box<dyn Fn(usize) -> Value + Send + Sync>> = OnceLock::new();

fn advance() {
    if PROGRESS.fetch_add(1, SeqCst) + 1 == AWAITED.load(SeqCst) {
        REACHED.notify_one();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    /// Reconciles each Certificate, doing nothing.
    Sync,
    /// Each reconcile sleeps for a second, and asks for the next after this delay.
    Sleep(Duration),
    /// Reconciles Apps that own Certificates. All but the sentinel hang, so events only queue keys.
    Owners,
    /// Counts progress when a kind that is absent at first has synced, and for dynwatch when it has gone again.
    Activate,
    /// One controller for each of a comma-separated list of kinds, counting objects.
    Follow,
    /// Each ConfigMap reads its Secret. Progress is counted when a pass begins, and when it has read.
    Secrets,
    /// Reconciles each Pod, doing nothing.
    Pods,
    /// The WebApp operator.
    WebApp,
    /// Watches the ConfigMaps of so many namespaces, and counts each time that all are ready.
    Namespaces,
    /// Each ConfigMap has children in a cluster of its own. Progress is counted once for each edit.
    Clusters,
    /// Counts the clusters that have been added and removed.
    ClusterChurn,
}

impl Task {
    /// The body of every contender's reconciler. It gives the delay until another pass.
    async fn reconcile(self, name: Option<&str>) -> Option<Duration> {
        match self {
            Self::Owners if name != Some(SENTINEL) => std::future::pending().await,
            Self::Sleep(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            _ => {}
        }
        advance();
        if let Self::Sleep(delay) = self { Some(delay) } else { None }
    }
}

/// Nanoseconds per call, over a third of a second.
fn time<T>(mut call: impl FnMut(usize) -> T) -> f64 {
    let (began, mut calls, mut batch) = (Instant::now(), 0, 1);
    while began.elapsed() < Duration::from_millis(300) {
        (calls..calls + batch).for_each(|number| _ = std::hint::black_box(call(number)));
        (calls, batch) = (calls + batch, (batch * 2).min(4096));
    }
    began.elapsed().as_nanos() as f64 / calls as f64
}

pub async fn serve(contender: &str, task: &str, subject: &str, live_heap: fn() -> usize) -> Result<()> {
    let task = match task {
        "sync" => Task::Sync,
        "sleep" => Task::Sleep(Duration::ZERO),
        "sleep-and-wait" => Task::Sleep(Duration::from_millis(10)),
        "owners" => Task::Owners,
        "activate" => Task::Activate,
        "follow" => Task::Follow,
        "secrets" => Task::Secrets,
        "pods" => Task::Pods,
        "webapp" => Task::WebApp,
        "namespaces" => Task::Namespaces,
        "clusters" => Task::Clusters,
        "cluster-churn" => Task::ClusterChurn,
        _ => bail!("no task {task}"),
    };
    if task == Task::Follow {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    }
    let (config, mut commands) = (kube::Config::infer().await?, BufReader::new(tokio::io::stdin()).lines());
    while let Some(command) = commands.next_line().await? {
        let mut reads = Value::Null;
        match command.split_once(' ').unwrap_or((&command, "")) {
            ("start", _) if contender.starts_with("dynwatch") => {
                with_dynwatch::start(contender, task, subject, config.clone())?
            }
            ("start", _) if contender == FLOOR => webapp_floor::start(config.clone().try_into()?),
            ("start", _) => with_kube::start(contender, task, subject, config.clone())?,
            ("until", count) => {
                AWAITED.store(count.parse()?, SeqCst);
                while PROGRESS.load(SeqCst) < AWAITED.load(SeqCst) {
                    REACHED.notified().await;
                }
            }
            ("reads", count) => {
                reads = READS.get().map_or(Value::Null, |reads| reads(count.parse().unwrap_or(1)))
            }
            _ => {}
        }
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let (cpu_us, tasks) = (
            cpu.tv_sec * 1_000_000 + cpu.tv_nsec / 1000,
            tokio::runtime::Handle::current().metrics().num_alive_tasks(),
        );
        println!(
            "{}",
            json!({"cpu_us": cpu_us, "heap": live_heap(), "tasks": tasks, "progress": PROGRESS.load(SeqCst), "reads": reads})
        );
    }
    Ok(())
}
