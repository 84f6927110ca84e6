//! How fast something may be repeated. Neither type reads the clock.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::random;

/// Doubling delays that never run out.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    pub(crate) fn new(first: Duration, last: Duration) -> Self {
        Self {
            builder: ExponentialBuilder::new().with_min_delay(first).with_max_delay(last).without_max_times(),
            delays: None,
        }
    }

    /// Stretches each delay by up to as much again.
    pub fn jittered(first: Duration, last: Duration) -> Self {
        Self { builder: Self::new(first, last).builder.with_jitter(), delays: None }
    }

    /// The delay before the next try.
    #[expect(clippy::should_implement_trait, reason = "it never runs out")]
    pub fn next(&mut self) -> Duration {
        let build = || self.builder.with_jitter_seed(random::number(..)).build();
        self.delays.get_or_insert_with(build).next().unwrap_or_default()
    }

    pub(crate) fn is_fresh(&self) -> bool {
        self.delays.is_none()
    }

    /// Begins again with the first delay.
    pub fn reset(&mut self) {
        self.delays = None;
    }
}

/// Lets a burst through at once, and then one call per period.
#[derive(Clone, Debug)]
pub(crate) struct Throttle {
    period: Duration,
    burst: u32,
    /// When the calls so far would be over at one per period.
    busy_until: Instant,
}

impl Throttle {
    pub fn new(burst: u32, period: Duration, now: Instant) -> Self {
        Self { period, burst, busy_until: now }
    }

    /// The earliest time for the next call.
    pub fn free_at(&self, now: Instant) -> Instant {
        self.busy_until.checked_sub(self.period * self.burst).map_or(now, |free| free.max(now))
    }

    pub fn count_call(&mut self, now: Instant) {
        self.busy_until = self.busy_until.max(now) + self.period;
    }
}
