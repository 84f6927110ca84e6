use std::time::Instant;

use parking_lot::RwLock;

use crate::base::clock;

/// Whether this replica may write.
#[derive(Debug)]
pub(crate) enum Gate {
    NoElection,
    /// Checked against the clock at each write, so that a paused process cannot write late.
    Until(RwLock<Option<Instant>>),
}

impl Gate {
    pub fn is_open(&self) -> bool {
        match self {
            Self::NoElection => true,
            Self::Until(until) => until.read().is_some_and(|until| clock::now() < until),
        }
    }

    /// Returns once the time has passed, so a [`Self::open_until`] of an earlier one is noticed late.
    pub async fn closed(&self) {
        while self.is_open() {
            let until =
                if let Self::Until(until) = self { until.read().or(Some(clock::now())) } else { None };
            clock::sleep_until(until).await;
        }
    }

    pub fn open_until(&self, time: Option<Instant>) {
        if let Self::Until(until) = self {
            *until.write() = time;
        }
    }
}
