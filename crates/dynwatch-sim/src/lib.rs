//! Runs dynwatch, through its public API, against API servers in memory, on one thread and a paused clock.
//!
//! A run is a chain of *episodes*. Each draws its `setup` from its seed, starts an empty cluster and one or two
//! replicas of the `operator`, takes `steps`, and then heals every fault. `checks` has what must hold all along, and
//! what must hold once things have settled. `dynwatch_model` gives a server's answers, and `network` spoils them.

#![warn(missing_docs)]

mod apps;
mod checks;
mod episode;
mod network;
mod operator;
mod replica;
mod setup;
mod state;
mod steps;
mod trace;

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

const STEPS_PER_EPISODE: u64 = 250;

/// What a run has come to.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// How many steps were taken.
    pub steps: u64,
    /// A hash of the whole trace.
    pub digest: u64,
    /// How often each step, request, and documented limit has come up.
    pub counts: BTreeMap<&'static str, u64>,
    /// The first broken promise, which ends the run.
    pub failure: Option<Failure>,
}

/// A broken promise, with the arguments that repeat it.
#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    /// The seed of its episode.
    pub seed: u64,
    /// A number of steps at which that seed fails.
    pub steps: u64,
    /// What has gone wrong.
    pub violation: String,
}

/// Takes `steps` steps. With `prints_trace`, each line of the trace goes to standard output.
pub fn run(mut seed: u64, steps: u64, prints_trace: bool) -> Summary {
    let (mut summary, mut digest) = (Summary::default(), DefaultHasher::new());
    while summary.steps < steps && summary.failure.is_none() {
        let episode = episode::run(seed, (steps - summary.steps).min(STEPS_PER_EPISODE), prints_trace);
        episode.digest.hash(&mut digest);
        episode
            .counts
            .into_iter()
            .for_each(|(what, count)| *summary.counts.entry(what).or_default() += count);
        (summary.steps, summary.failure) = (summary.steps + episode.steps, episode.failure);
        seed = fastrand::Rng::with_seed(seed).u64(..);
    }
    Summary { digest: digest.finish(), ..summary }
}

impl Failure {
    /// The failure of the same seed with the fewest steps. Every smaller number is tried, since a later step can hide
    /// the harm of an earlier one.
    pub fn shortest(self) -> Self {
        (1..self.steps).find_map(|steps| episode::run(self.seed, steps, false).failure).unwrap_or(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_trace() {
        let [first, again, other] = [1, 1, 2].map(|seed| run(seed, 400, false));
        assert_eq!((first.steps, &first.failure), (400, &None));
        assert_eq!(first, again);
        assert_ne!(first.digest, other.digest);
    }
}
