//! The lowest layer of a plan's requests, which stores nothing.
//!
//! Every request of a planning manager, its users' too, goes through one `Rehearsal`. That reads the `target` from the
//! URL, turns a write into a dry run, and keeps a `shadow` of the object as the write would have left it. Reads get the
//! shadow, so nothing above knows that nothing was stored. In the end, each shadow gives a `change`.

mod change;
mod merge;
mod rehearsal;
mod shadow;
mod target;
mod unstored;
mod write;

pub use change::{FieldChange, PlannedChange};
pub(crate) use rehearsal::Rehearsal;
