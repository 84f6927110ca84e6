//! Everything that changes the cluster, and the guards around it.
//!
//! A controller has one `Writer`, and each pass a `Scope`: the object that it writes for, and a ledger of what it has
//! written. The operations (`apply`, `edit`, `prune`, `status`, `finalizer`, `annotated` and `adopt`) each take a
//! scope. They all send through `request`, which checks the `Gate` and shows each answer in the cache.
//!
//! `series` and `blanks` tell which applies and edits are needless, `loops` paces and names fights, and `lookout` waits
//! for an object in a child's way to go. `claiming` holds what a pass reads, and `named_kinds` finds the children of
//! kinds that no declaration has. `noting` describes writes for the history. `remote` is for objects that no cache holds.

mod adopt;
pub(crate) mod annotated;
mod applied;
mod apply;
mod blanks;
mod claiming;
mod condition;
pub(crate) mod desired;
mod edit;
pub(crate) mod events;
pub(crate) mod finalizer;
mod gate;
pub(crate) mod lookout;
mod loops;
pub(crate) mod named_kinds;
mod noting;
mod ownership;
pub(crate) mod prune;
mod remote;
mod request;
mod scope;
mod series;
pub(crate) mod status;
mod subject;
mod writer;

pub use adopt::{Adoption, AdoptionOutcome, AdoptionReport};
pub(crate) use adopt::{Direction, change_ownership};
pub use applied::{Applied, ApplyOutcome};
pub use apply::Apply;
pub use condition::Condition;
#[cfg(feature = "schemars")]
pub use condition::conditions_schema;
pub use desired::{Desired, Partial};
pub(crate) use edit::Editor;
pub(crate) use gate::Gate;
pub use ownership::{Ownable, Owner};
pub use remote::Remote;
pub(crate) use request::Requests;
pub use request::metadata_patch_of;
pub(crate) use scope::Scope;
pub(crate) use subject::refresh;
pub(crate) use writer::Writer;
