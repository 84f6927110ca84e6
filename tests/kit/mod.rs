//! The test kit.

mod deployments;
mod explore;
mod processes;
