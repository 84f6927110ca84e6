//! The test kit.

mod both_servers;
mod deployments;
mod explore;
mod in_memory;
mod likeness;
mod processes;
