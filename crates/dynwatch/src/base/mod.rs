//! Building blocks that know nothing of watches or controllers.

#[cfg(feature = "server")]
pub mod accept;
pub mod backoff;
pub mod clock;
pub mod last_use;
pub mod latest;
pub mod names;
pub mod panics;
pub mod random;
pub mod scrape;
pub mod sealed;
pub mod shared;
pub mod skips;
pub mod tasks;
pub mod text;
