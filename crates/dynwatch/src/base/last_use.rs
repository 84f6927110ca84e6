//! Tells whether something has been used since a moment, on whichever task or thread.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Only the order of its values matters, so managers can share it.
static MOMENTS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        Self(MOMENTS.fetch_add(1, SeqCst) + 1)
    }
}

#[derive(Default)]
pub struct LastUse(AtomicU64);

impl LastUse {
    /// Mostly it only loads, so that readers on several cores do not slow each other.
    pub fn mark(&self) {
        let now = MOMENTS.load(SeqCst);
        if self.0.load(SeqCst) < now {
            self.0.fetch_max(now, SeqCst);
        }
    }

    pub fn is_since(&self, moment: Moment) -> bool {
        self.0.load(SeqCst) >= moment.0
    }
}
