//! Histories and plans.

mod history;
mod plans;
