//! Triggers in, passes out.
//!
//! A controller's `Settings` say what it has declared. Once it is added, its passes share one `ControllerState`.
//! `per_object` and `world` each turn events into keys, and keys into passes. `running` guards each pass and files its
//! report. `oversight` wakes the owners that guards have held.

mod departure;
mod metrics;
mod oversight;
mod per_object;
mod running;
mod scrape;
mod settings;
mod state;
mod world;

pub(crate) use per_object::FromFn;
pub use per_object::{Controller, Reconciler};
pub(crate) use running::Passes;
pub(crate) use scrape::report;
#[cfg(feature = "plan")]
pub(crate) use settings::CLUSTERS_FINALIZERS;
pub(crate) use settings::{Granularity, Role, Settings, shared_setters};
pub(crate) use state::{Attached, ControllerState, Recorder, Runtime};
pub use world::{
    Change, ChangeType, Links, Step, StepOutcome, StepReport, Topology, Workflow, World, WorldController,
    WorldReconciler,
};
