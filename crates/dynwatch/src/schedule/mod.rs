//! When a pass may run, and whether this process may write.
//!
//! The `queue` orders the passes of all controllers. The `lease` starts and ends its terms, and keeps the `authority` up
//! to date, which every write asks. A pass notes in its `wakeups` what else is to run it again.

mod authority;
mod lease;
mod parking;
mod queue;
mod wakeups;

pub(crate) use authority::Authority;
pub use lease::LeaderElection;
pub(crate) use lease::{Campaign, ELECTION_TASK, Election};
pub(crate) use queue::{ControllerId, Dispatcher, Outcome, Position, Priority, QueueStats, Runner};
pub(crate) use wakeups::Wakeups;
