//! The benchmarks. One process drives a real API server, and starts each contender as a process of its own.

mod cases;
mod contenders;
mod data;
mod process;
mod report;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Benchmarks dynwatch beside kube and controller-runtime on a real API server. It needs Linux.
#[derive(Parser)]
#[command(name = "bench")]
struct Args {
    /// Fewer objects, kinds and repeats.
    #[arg(long)]
    quick: bool,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
    /// Writes a plot of the case `operator` to this SVG file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Leaves the other contenders out of the cases `operator`, `cache`, `pods` and `clusters`. It can be given several times.
    #[arg(long, value_name = "CONTENDER")]
    only: Vec<String>,
    /// The cases to run [default: all].
    #[arg(value_enum, ignore_case = true)]
    cases: Vec<cases::Case>,
    /// Runs as a contender.
    #[arg(long, hide = true, num_args = 3)]
    contend: Vec<String>,
}

/// `live_heap` gives the bytes allocated and not freed, where that is counted.
#[tokio::main]
pub async fn run(live_heap: fn() -> usize) -> Result<()> {
    let args = Args::parse();
    if let [contender, task, subject] = &args.contend[..] {
        return contenders::serve(contender, task, subject, live_heap).await;
    }
    let report = cases::run(&args.cases, args.quick, args.only).await?;
    if let Some(file) = &args.plot {
        report.plot(file)?;
    }
    println!("{}", if args.json { serde_json::to_string_pretty(&report)? } else { report.table() });
    Ok(())
}
