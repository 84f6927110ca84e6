//! The watches that passes have asked for, and whom each of their events wakes.
//!
//! A read is a `Question`. The `pool` finds a watch that can answer it. A `tap` listens to that watch, and finds in its
//! `topics` whose `Claim` an event touches. A watch runs while some claim needs it.

mod fetcher;
mod pool;
mod question;
mod tap;
mod topics;

pub(crate) use pool::{ClaimedWatches, MAX_KINDS};
pub(crate) use question::Question;
pub(crate) use tap::{Alarm, ChildChange, Claim, ClaimId, PATIENCE, Tap, WakeListener, WakeReason};
