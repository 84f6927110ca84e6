//! The example operators, and the code in the manual.

mod binaries;
mod bundle;
mod database;
mod in_memory;
mod manual;
mod upstream_crds;
pub mod webapp;
