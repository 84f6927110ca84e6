//! What is to run a pass again, besides the events of its objects.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{base::clock, values::state::Wait};

#[derive(Default)]
pub(crate) struct Wakeups {
    waits: Mutex<Vec<Wait>>,
    earliest: Mutex<Option<Instant>>,
}

impl Wakeups {
    /// When the state of a watch changes.
    pub fn wait_for(&self, wait: Wait) {
        let mut waits = self.waits.lock();
        if waits.iter().all(|known| known.watch != wait.watch) {
            waits.push(wait);
        }
    }

    pub fn wake_at(&self, time: Instant) {
        let mut earliest = self.earliest.lock();
        *earliest = Some(earliest.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn wake_after(&self, delay: Duration) {
        self.wake_at(clock::after(clock::now(), delay));
    }

    pub fn take_waits(&self) -> Vec<Wait> {
        std::mem::take(&mut self.waits.lock())
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.earliest.lock().map(|time| time.saturating_duration_since(clock::now()))
    }
}
