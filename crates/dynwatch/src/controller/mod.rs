//! What object and world controllers have in common.
//!
//! A controller's `Settings` say what it has declared. Once it is added, its passes share one `ControllerState`.
//! Each pass gives the user a `Context` to write with, and ends in an `Attempt`, which `pass` turns into what the
//! queue does next.

mod children;
mod context;
mod departure;
mod dependencies;
mod failure;
mod metrics;
mod pass;
pub(crate) mod reads;
mod settings;
mod state;

pub use children::{Child, Children};
pub use context::Context;
pub(crate) use departure::has_only_left;
pub(crate) use dependencies::{dependencies_condition, lacking};
pub use failure::{Action, Failure, Terminal};
pub(crate) use pass::{Attempt, OnDrop, Setback, guard, run_pass};
pub(crate) use settings::{Role, Settings, shared_setters, undeclared};
pub(crate) use state::{Attached, ControllerState, Runtime};
