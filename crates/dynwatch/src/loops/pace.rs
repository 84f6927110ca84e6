//! Spaces out the passes of an object whose writes go round in a loop. No I/O and no clock.
//!
//! A *turn* is a pass that writes what would not need writing if the last write had stood: it repairs a child again,
//! answers someone else's answer to its status, or rewrites a child only because it has rewritten it. New children and
//! news from children are no turns.

use std::{
    fmt,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    Key,
    object::{Record, hash, managed::EDIT_MANAGER},
    request::Place,
};

/// So many turns in a row are not slowed.
const FREE_TURNS: u32 = 8;
const DELAYS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));
/// A loop is over when no turn has come for this long after one was allowed.
const CALM: Duration = Duration::from_secs(10);

/// Who keeps changing what. It never holds a value.
#[derive(Clone)]
pub(crate) struct Fight {
    pub kind: String,
    pub key: Key,
    pub field: String,
    pub manager: String,
}

impl Fight {
    pub fn new(place: &Place, (field, manager): (String, String)) -> Self {
        Self { kind: place.served.kind.clone(), key: place.key.clone(), field, manager }
    }

    /// The field manager of an edit ends in the name of the object that it is made for.
    pub fn manager_without_names(&self) -> String {
        let steps = if self.manager.starts_with(EDIT_MANAGER) { 4 } else { usize::MAX };
        Vec::from_iter(self.manager.split('/').take(steps)).join("/")
    }
}

impl fmt::Display for Fight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {} keeps being changed by {}", self.field, self.kind, self.key, self.manager)
    }
}

pub(super) struct Pace {
    spec: u64,
    turns: u32,
    last_turn: Instant,
    pub fight: Option<Fight>,
}

/// Changes with an edit of the object's spec, and with the start of its deletion.
pub(crate) fn spec_mark(object: Option<&Record>) -> u64 {
    let Some(object) = object else { return 0 };
    let without_generation = || {
        let mut fields: serde_json::Map<String, Value> = object.parse().unwrap_or_default();
        fields.retain(|name, _| !matches!(name.as_str(), "metadata" | "status"));
        hash(&fields) as i64
    };
    hash(&(object.is_deleting(), object.generation().unwrap_or_else(without_generation)))
}

impl Pace {
    pub fn new(spec: u64, now: Instant) -> Self {
        Self { spec, turns: 0, last_turn: now, fight: None }
    }

    /// The earliest time for another pass.
    pub fn resumes_at(&self) -> Instant {
        let delay = self.turns.checked_sub(FREE_TURNS).map(|beyond| DELAYS.0 * (1 << beyond.min(16)));
        self.last_turn + delay.unwrap_or_default().min(DELAYS.1)
    }

    pub fn is_calm(&self, now: Instant) -> bool {
        now > self.resumes_at() + CALM
    }

    pub fn is_over(&self, spec: u64, now: Instant) -> bool {
        spec != self.spec || self.is_calm(now)
    }

    /// Whether the next turn is the first to be slowed, so that the fight is to be reported.
    pub fn wants_report(&self) -> bool {
        self.turns + 1 >= FREE_TURNS && self.fight.is_none()
    }

    pub fn count_turn(&mut self, now: Instant) {
        self.turns = self.turns.saturating_add(1);
        self.last_turn = now;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    proptest! {
            #![proptest_config(seeded(500))]

            /// Each step is how long the rival takes to answer, in milliseconds.
            #[test]
            fn any_loop_is_slowed_and_no_wait_is_endless(answers in prop::collection::vec(0..15_000u64, 1..200)) {
                let mut now = clock::now();
                let mut pace = Pace::new(0, now);
    let mut turns = Vec::new();
                for answer in answers {
                    // Most rivals answer at once.
                    now += Duration::from_millis(if answer < 14_000 { answer / 1000 } else { answer });
                    prop_assert!(pace.is_over(1, now) && pace.resumes_at() <= now + DELAYS.1);
                    if pace.is_over(0, now) {
                        pace = Pace::new(0, now);
                    }
                    now = now.max(pace.resumes_at());
                    pace.count_turn(now);
                    turns.push(now);
                }
                for window in turns.windows(41) {
                    prop_assert!(window[40] - window[0] > Duration::from_secs(30));
                }
            }
        }
}
