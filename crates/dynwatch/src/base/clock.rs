//! The only place that reads the time. It follows tokio's clock, so pausing that pauses the whole runtime.
//!
//! This crate's `clippy.toml` forbids the other ways to read it.

#![expect(clippy::disallowed_methods, reason = "these are the reads that all others go through")]

use std::time::{Duration, Instant, SystemTime};

use k8s_openapi::jiff::Timestamp;

#[cfg(test)]
thread_local! {
    static WALL_ORIGIN: std::cell::Cell<Option<(Instant, SystemTime)>> = const { std::cell::Cell::new(None) };
}

/// Monotonic time, for every deadline and duration.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

/// Wall time, only for what is shown to people or stored in the cluster.
pub fn wall() -> SystemTime {
    #[cfg(test)]
    if let Some((instant, wall)) = WALL_ORIGIN.get() {
        return wall + since(instant);
    }
    // Zero, unless tokio's clock is paused and has jumped ahead.
    let skipped = now().saturating_duration_since(Instant::now());
    SystemTime::now() + skipped
}

/// [`wall`], as Kubernetes' types hold it.
pub fn timestamp() -> Timestamp {
    Timestamp::try_from(wall()).unwrap_or(Timestamp::MAX)
}

/// Sets this thread's wall time, so that two runs store the same timestamps.
#[cfg(test)]
pub fn set_wall(time: SystemTime) {
    WALL_ORIGIN.set(Some((now(), time)));
}

/// Never returns for `None`.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        // tokio would wait for its next tick, even for a deadline that has passed.
        Some(deadline) if deadline <= now() => {}
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// `now + delay`, without overflow: a user's `Duration::MAX` is taken as ten years.
pub fn after(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 86400))
}
