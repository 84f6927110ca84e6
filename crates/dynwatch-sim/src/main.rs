//! The simulator's command line.

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// A quarter of a run is spent in the system's allocator otherwise.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs dynwatch against API servers in memory, under random changes and faults.
#[derive(Parser)]
struct Options {
    /// The same seed and steps give the same trace.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many changes and faults to make.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Prints each step, request, answer and pass, and dynwatch's log at the level of RUST_LOG.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let Options { seed, steps, trace } = Options::parse();
    if trace {
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "dynwatch=info".into());
        tracing_subscriber::fmt().without_time().with_env_filter(filter).init();
    }
    let summary = dynwatch_sim::run(seed, steps, trace);
    summary.counts.iter().for_each(|(what, count)| println!("{count:>10} {what}"));
    let has_failed = summary.failure.is_some();
    if let Some(failure) = summary.failure {
        let failure = if trace { failure } else { failure.shortest() };
        println!("FAILED: {}", failure.violation);
        println!("repeat it with --seed {} --steps {} --trace", failure.seed, failure.steps);
    }
    println!("{} steps, digest {:016x}", summary.steps, summary.digest);
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
