//! What passes have done, and what they would do, from their reports.
//!
//! The `archive` keeps the last few, and `recall` puts an object's `history` together. None of those holds the value of a
//! field. `planning` runs each object once, for a `plan`, which also lists the `finalizers` that nobody answers. `single`
//! runs one pass for a test.

mod archive;
#[cfg(feature = "plan")]
mod finalizers;
mod history;
#[cfg(feature = "plan")]
mod plan;
#[cfg(feature = "plan")]
mod planning;
mod recall;
mod single;

#[cfg(feature = "plan")]
pub use finalizers::PlanFinalizer;
#[cfg(feature = "plan")]
pub(crate) use finalizers::unanswered_finalizers;
pub use history::{History, PastPass};
#[cfg(feature = "plan")]
pub use plan::{Plan, PlanFailure, PlanHold};
#[cfg(feature = "plan")]
pub(crate) use planning::plan_controller;
pub(crate) use recall::Chronicle;
pub use single::PassEnd;
pub(crate) use single::run_single;
