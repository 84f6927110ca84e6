//! The status of the object being reconciled.

mod conditions;
mod mid_pass;
mod parents;
pub mod unsent;
