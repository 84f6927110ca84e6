//! Everything that changes the cluster, and the guards around it.
//!
//! A controller has one `Writer`, and each pass a `Scope`: the object that it writes for, and a ledger of what it has
//! written. The operations (`apply`, `prune`, `status`, `finalizer`, `annotated` and `adopt`) each take a scope. They
//! all send through `request`, which checks the `Gate` and shows each answer in the cache.

mod adopt;
pub(crate) mod annotated;
mod applied;
mod apply;
mod condition;
mod desired;
mod draft;
mod fields;
pub(crate) mod finalizer;
mod gate;
mod ownership;
pub(crate) mod prune;
mod request;
mod scope;
pub(crate) mod status;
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
