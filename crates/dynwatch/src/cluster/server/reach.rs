//! When no server could be reached, as the poll of discovery finds. An idle watch cannot tell: it hears nothing either
//! way.

use std::time::Instant;

use parking_lot::Mutex;

use super::cursor::LONGEST_GAP;

#[derive(Default)]
struct PollTimes {
    /// When the one that is under way began.
    asked: Option<Instant>,
    last_outage: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Reach(Mutex<PollTimes>);

impl Reach {
    pub fn asking(&self, now: Instant) {
        self.0.lock().asked = Some(now);
    }

    pub fn answered(&self, by_a_server: bool, now: Instant) {
        let mut polls = self.0.lock();
        if polls.asked.take().is_some_and(|asked| now > asked + LONGEST_GAP) || !by_a_server {
            polls.last_outage = Some(now);
        }
    }

    pub(super) fn was_lost_since(&self, since: Instant, now: Instant) -> bool {
        let polls = self.0.lock();
        polls.last_outage >= Some(since) || polls.asked.is_some_and(|asked| now > asked + LONGEST_GAP)
    }
}
