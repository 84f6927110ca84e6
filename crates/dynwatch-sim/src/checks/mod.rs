//! dynwatch's promises. `history` keeps the truth to judge by, `running` judges each thing as it happens, and
//! `settled` judges the state that things come to once every fault is healed. `stateful` has both for the
//! writes that guard state, `claims` for the kinds that passes name, and `explaining` for causes, histories and plans.
//! `ignored` runs the passes that dynwatch skips.
//! `own_crd` plays releases of an operator that installs its CRD, `guards` one that has a bug, `webhooks` one
//! that has hooks, and `clusters` one that has children in others.

mod claims;
mod clusters;
mod explaining;
mod guards;
mod history;
mod ignored;
mod own_crd;
mod running;
mod settled;
mod stateful;
mod webhooks;

pub use clusters::check_clusters;
pub use explaining::check_planning;
pub use guards::check_guards;
pub use history::History;
pub use ignored::{AUDITED_HISTORY, audit, is_aside};
pub use own_crd::check_own_crd;
pub use running::Seen;
pub use webhooks::check_webhooks;

/// The documented limits of the promises. A case that one covers is counted under its text, and is no failure.
mod limits {
    pub const READYZ_IS_LATE: &str = "limit (states.md): without the word of its CRD, a server that seems well but is behind makes a kind without objects absent";
    pub const SCHEMA_SLIPS_BY: &str =
        "limit (states.md): a change of schema can slip between a list and the next watch";
    pub const VERSION_REPEATS: &str =
        "limit (states.md): after a restore of etcd, a status can reach a namesake";
    pub const LEASE_IS_RESTORED: &str = "limit (operations.md): a restore of etcd takes the Lease back too";
}
