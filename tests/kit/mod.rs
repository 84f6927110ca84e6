//! The test kit.

mod explore;
mod processes;
