//! What passes have read, and the watches that tell when it changes.
//!
//! A read is a `Question`. The controller's `Reader` checks it against its `permit`s and finds a watch that can answer
//! it: a declared one, or one from the manager's `pool`. A `tap` listens to that watch, and finds in its `topics` whose
//! `Claim` an event touches. An object's claims are `held` in its memory, and a watch runs while one of them needs it.

mod fetcher;
mod held;
mod permit;
mod pool;
mod presence;
mod question;
mod reader;
mod tap;
mod topics;

pub(crate) use held::{Held, MAX_KINDS_PER_OBJECT, Tally};
pub(crate) use permit::{Permit, Permits};
pub(crate) use pool::Pool;
pub use presence::Presence;
pub(crate) use question::Question;
pub(crate) use reader::Reader;
pub(crate) use tap::{ClaimId, Reason, Tap};
