//! The only source of randomness, the order of hash tables included.
//!
//! All of it comes from fastrand's generator for the thread, so on one thread `fastrand::seed` repeats a run.
//! This crate's `clippy.toml` forbids the other sources. Two more rules keep runs repeatable: every `select!` is
//! `biased`, and a table whose keys hold a watch's id or an address is never walked in hash order.

#![expect(clippy::disallowed_methods, clippy::disallowed_types, reason = "all other uses go through these")]

use std::{hash::BuildHasher, ops::RangeBounds};

use foldhash::{SharedSeed, fast::FoldHasher};

pub type HashMap<K, V> = hashbrown::HashMap<K, V, SeededHasher>;
pub type HashSet<K> = hashbrown::HashSet<K, SeededHasher>;

pub fn number(range: impl RangeBounds<u64>) -> u64 {
    fastrand::u64(range)
}

/// Each table draws a seed of its own, so that nobody can choose names that collide.
#[derive(Clone, Debug)]
pub struct SeededHasher(u64);

impl Default for SeededHasher {
    fn default() -> Self {
        Self(number(..))
    }
}

impl BuildHasher for SeededHasher {
    type Hasher = FoldHasher<'static>;

    fn build_hasher(&self) -> Self::Hasher {
        FoldHasher::with_seed(self.0, SharedSeed::global_fixed())
    }
}
