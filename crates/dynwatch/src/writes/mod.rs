//! Everything that changes the cluster, and the guards around it.
//!
//! A controller has one `Writer`, and each pass a `Scope`: the object that it writes for, and a ledger of what it has
//! written. The operations (`apply`, `prune`, `status`, `finalizer`, `annotated` and `adopt`) each take a scope. They
//! all send through `request`, which checks the `Gate` and shows each answer in the cache.
//!
//! An apply has helpers: `claim` says whether the object is ours, `takeover` mends its `managedFields`, `repair` clears
//! what makes the server refuse it, and `lookout` waits for an object in its way to go. `loops` paces and names fights.

mod adopt;
pub(crate) mod annotated;
mod applied;
mod apply;
mod claim;
mod condition;
mod desired;
pub(crate) mod events;
pub(crate) mod finalizer;
mod gate;
pub(crate) mod lookout;
mod loops;
mod ownership;
pub(crate) mod prune;
mod repair;
mod request;
mod scope;
pub(crate) mod status;
mod takeover;
mod writer;

pub use adopt::{Adoption, AdoptionOutcome, AdoptionReport};
pub(crate) use adopt::{Direction, change_ownership};
pub use applied::{Applied, ApplyOutcome};
pub use apply::Apply;
pub use condition::Condition;
pub use desired::{Desired, Partial};
pub(crate) use gate::Gate;
pub use ownership::{Ownable, Owner};
pub(crate) use request::Requests;
pub(crate) use scope::Scope;
pub(crate) use writer::Writer;
