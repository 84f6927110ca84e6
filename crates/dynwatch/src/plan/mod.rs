//! What a manager would do, found out without doing it.
//!
//! Every request of a planning manager, its users' too, goes through one `Rehearsal`. That reads the `target` from the
//! URL, turns a write into a dry run, and keeps a `shadow` of the object as the write would have left it. Reads get the
//! shadow, so nothing above knows that nothing was stored. In the end, the shadows are the `report`.

mod merge;
mod rehearsal;
mod report;
mod shadow;
mod target;
mod unstored;
mod write;

pub(crate) use rehearsal::Rehearsal;
pub use report::{FieldChange, Plan, PlanFailure, PlannedChange};
