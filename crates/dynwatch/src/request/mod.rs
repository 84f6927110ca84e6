//! The one way in which a write is sent.
//!
//! A `Sender` passes each request through the same layers, and notes each write in its `log`. `objects` forms the
//! requests about a cached object, `remote` those about others, and `events` publishes Events. A pass's `Scope` is its
//! sender, and the `Author` and the object that it writes for. `client` is what users send through. In a plan, `dry_run`
//! lies below all of them.

mod client;
mod dropped_versions;
#[cfg(feature = "plan")]
mod dry_run;
mod events;
mod log;
mod objects;
mod place;
mod remote;
mod scope;
mod sender;
mod tether;

pub(crate) use client::{tethered, users_client};
#[cfg(feature = "plan")]
pub(crate) use dry_run::Rehearsal;
#[cfg(feature = "plan")]
pub use dry_run::{FieldChange, PlannedChange};
pub use log::PastWrite;
pub(crate) use log::{WriteLog, Writes};
pub use objects::metadata_patch_of;
pub(crate) use objects::{DeleteOptions, IDENTITY, UnseenRemovals, as_manager, forced_apply, metadata_patch};
pub(crate) use place::Place;
pub use remote::Remote;
pub(crate) use scope::{Author, Primary, Scope};
pub(crate) use sender::{Layers, Sender};
