//! What an informer tells its listeners.
//!
//! # What listeners can rely on
//!
//! - A listener is called in place, on the informer's task, so no event waits in a buffer. It must not block.
//! - The cache already shows a change when it is told. A listener that queues a key can therefore be sure that
//!   the pass will see that change, or a later one.
//! - Listeners are called in the order in which they were added, one event at a time. The events of one lane
//!   come in the server's order; those of different lanes in none.
//! - While a lane cannot be read, only removals are told. When it becomes readable, the change of availability
//!   comes first, and then each of its objects.
//! - When a kind goes, the change of availability comes first, and then the removal of each object. So whoever
//!   hears of a removal finds the kind absent.
//! - An own write is told once, when the watch delivers it.
//! - A watch of changes alone gives no old state with an update. Where it has missed events, it tells of a new answer.
//! - A listener that joins late is told of each object on the joiner's thread, while live events already come.
//!   It may hear of an object twice, or of an old state after a new one, so it should act on keys only.

use super::View;
use crate::object::Record;

/// Why an object is being told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// It was created, changed or deleted in the cluster.
    Changed,
    /// It was there already, and the listener hears of it for the first time.
    Listed,
    /// It may have been told of before: its lane is readable again, or has switched versions.
    Replayed,
    /// It is no longer watched, but may well exist.
    Left,
}

pub(crate) enum Event<'a> {
    /// At least one side is there.
    Object { old: Option<&'a Record>, new: Option<&'a Record>, origin: Origin },
    /// Some lane's state has changed.
    Availability {
        view: &'a View,
        /// What `installed()` gives, the version or the installation has changed, so a pass might decide otherwise.
        new_answer: bool,
        /// The state of the watch as a whole has changed.
        new_state: bool,
    },
}

pub(crate) type Listener = dyn Fn(&Event<'_>) + Send + Sync;
