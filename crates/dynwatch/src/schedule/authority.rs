//! The one answer to "may this process write now?"

use std::time::Instant;

use parking_lot::RwLock;

use crate::base::clock;

/// Whether this replica may write.
#[derive(Debug)]
pub(crate) enum Authority {
    NoElection,
    /// Checked against the clock at each write, so that a paused process cannot write late.
    Until(RwLock<Option<Instant>>),
}

impl Authority {
    pub fn is_open(&self) -> bool {
        match self {
            Self::NoElection => true,
            Self::Until(until) => until.read().is_some_and(|until| clock::now() < until),
        }
    }

    /// Gives `None` instead of starting `write` too late. That includes a write which is still waiting for a connection.
    pub async fn while_open<T>(&self, write: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.closed() => None,
            answer = write => Some(answer),
        }
    }

    /// Returns once the time has passed, so a [`Self::open_until`] of an earlier one is noticed late.
    async fn closed(&self) {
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
