//! What is measured. Contenders take turns within each repeat, so that drift affects all alike.

mod churn;
mod claims;
mod clusters;
mod connections;
mod load;
mod operator;
mod server;
mod testing;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use dynwatch_testkit::Cluster;

use crate::{
    data,
    process::{Contender, Programs},
    report::Report,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Case {
    /// The WebApp operator in each runtime.
    Operator,
    /// The same on dynwatch alone, with ten times as many WebApps.
    LargeOperator,
    /// From applying a CRD to having its kind synced.
    Activation,
    /// Absent kinds: their cost, and activation after a long absence.
    Idle,
    /// Install and remove one kind, many times.
    Cycles,
    /// Install and remove many kinds at once.
    Kinds,
    /// Thousands of watches, and dead connections.
    Connections,
    /// CPU per event.
    Events,
    /// Dispatch with many reconciles in flight.
    Dispatch,
    /// Resident memory of a cache that is compressed, and of one that is not.
    Compression,
    /// CPU, memory and reads, with many objects.
    Cache,
    /// Streaming lists against pages.
    Streaming,
    /// Memory and CPU with many Pods.
    Pods,
    /// Reads of a few Secrets among many, from inside a pass.
    Claims,
    /// Children in many clusters, some of them silent, and clusters that come and go.
    Clusters,

    /// The test kit in memory and on a real server, in a debug build.
    Testing,
    /// `cache`, and then ten times as many objects.
    Scale,
}

struct Bench {
    cluster: Cluster,
    kubeconfig: PathBuf,
    programs: Programs,
    report: Report,
    quick: bool,
    certificates: usize,
}

impl Bench {
    fn size(&self, full: usize, quick: usize) -> usize {
        if self.quick { quick } else { full }
    }

    fn spawn(&self, contender: &str, task: &str, subject: &str, count_heap: bool) -> Result<Contender> {
        self.programs.spawn(contender, task, subject, &self.kubeconfig, count_heap)
    }
}

pub async fn run(chosen: &[Case], quick: bool, only: Vec<String>) -> Result<Report> {
    let (programs, cluster) = (Programs::build(only).await?, Cluster::start().await?);
    let mut bench = Bench {
        kubeconfig: cluster.kubeconfig(&cluster.config())?,
        cluster,
        programs,
        report: Report::default(),
        certificates: 0,
        quick,
    };
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo")?;
    let cpu = cpu_info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("unknown CPU", |(_, name)| name);
    let server = bench.cluster.client()?.apiserver_version().await?.git_version;
    let (cores, mode) = (std::thread::available_parallelism()?, if quick { "quick" } else { "full" });
    bench.report.setting =
        format!("{cores} cores of {cpu}, shared with kube-apiserver {server} and etcd; {mode} mode.");
    data::create_teams(&bench.cluster).await?;
    let wants = |case| {
        chosen.is_empty() || chosen.contains(&case) || (case == Case::Cache && chosen.contains(&Case::Scale))
    };
    for &case in Case::value_variants().iter().filter(|&&case| wants(case)) {
        let (began, known) = (std::time::Instant::now(), bench.report.len());
        match case {
            Case::Operator => bench.operator().await?,
            Case::LargeOperator => bench.large_operator().await?,
            Case::Compression => bench.compression().await?,
            Case::Connections => bench.connections().await?,
            Case::Streaming => bench.streaming().await?,
            Case::Pods => bench.pods().await?,
            Case::Activation => bench.activation().await?,
            Case::Idle => bench.idle().await?,
            Case::Cycles => bench.cycles().await?,
            Case::Kinds => bench.kinds().await?,
            Case::Events => bench.events().await?,
            Case::Dispatch => bench.dispatch().await?,
            Case::Cache => bench.cache().await?,
            Case::Claims => bench.claims().await?,
            Case::Clusters => bench.clusters().await?,
            Case::Testing => bench.testing().await?,
            Case::Scale => bench.scale().await?,
        }
        // So that a later failure loses nothing.
        eprintln!("{case:?} took {:.0?}{}", began.elapsed(), bench.report.rows_from(known));
    }
    Ok(bench.report)
}
