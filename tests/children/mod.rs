//! Applying, editing, adopting and deleting objects.

mod adoption;
pub mod apply;
mod cleanup;
mod deleting;
mod edits;
pub mod fields;
mod first_values;
mod generated_names;
mod manifests;
mod named_kinds;
mod namesakes;
mod outdated_caches;
pub mod ownership;
pub mod pruning;
pub mod readiness;
mod replacing;
mod restarts;
mod unowned;
