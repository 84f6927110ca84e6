//! The plain values that every other module speaks of.

pub mod cause;
pub mod difference;
pub mod effect;
pub mod error;
pub mod hiding;
pub mod key;
pub mod kind;
pub mod path;
pub mod selector;
pub mod served;
pub mod standing;
pub mod state;
pub mod workload;
