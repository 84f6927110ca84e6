//! How many children may be pruned that nobody has asked for. No I/O and no clock.
//!
//! A new leader does not know what the last one has pruned, and has no right to store that. So for its first five
//! minutes it earns its allowance bit by bit, and none at all if an owner shows that the brake was on. It has the whole
//! allowance at once only if that covers all that it could prune, since a crash loop then has nothing more to take.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::base::random::HashSet;

pub(super) const WINDOW: Duration = Duration::from_secs(300);
const LEAST_LIMIT: usize = 20;
/// So long after the start, most owners may still be waiting for their first pass.
const FIRST_LOOK: Duration = Duration::from_secs(3);

/// Both include the children that the brake has let through in this window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exposure {
    pub children: usize,
    /// Those that no pass is known to want.
    pub unwanted: usize,
}

pub(super) struct Brake {
    /// `None` if the past is known, or does not count.
    began: Option<Instant>,
    was_on_before: bool,
    /// The children that it has let through in this window, oldest first.
    recent: VecDeque<(Instant, u64)>,
    recent_ids: HashSet<u64>,
}

impl Brake {
    pub fn new() -> Self {
        Self { began: None, was_on_before: false, recent: VecDeque::new(), recent_ids: HashSet::default() }
    }

    /// Another process may have pruned until now.
    pub fn begin_term(&mut self, now: Instant) {
        self.began = Some(now);
        self.was_on_before = false;
    }

    pub fn note_was_on_before(&mut self) {
        self.was_on_before = true;
    }

    pub fn forget_old(&mut self, now: Instant) {
        while let Some((_, id)) = self.recent.pop_front_if(|(time, _)| now >= *time + WINDOW) {
            self.recent_ids.remove(&id);
        }
    }

    pub fn used(&self) -> usize {
        self.recent.len()
    }

    pub fn has_let_through(&self, id: u64) -> bool {
        self.recent_ids.contains(&id)
    }

    /// How many more may go now.
    pub fn room(&self, exposure: Exposure, now: Instant) -> usize {
        let limit = LEAST_LIMIT.max(exposure.children / 10);
        let allowed = match self.began.map_or(WINDOW, |began| now.saturating_duration_since(began)) {
            led if led >= WINDOW => limit,
            _ if self.was_on_before => 0,
            _ if exposure.unwanted <= limit => limit,
            led => (limit as u128 * led.as_millis() / WINDOW.as_millis()) as usize,
        };
        allowed.saturating_sub(self.used())
    }

    /// Trying the same child again costs nothing.
    pub fn let_through(&mut self, id: u64, exposure: Exposure, now: Instant) -> bool {
        if self.room(exposure, now) > 0 && self.recent_ids.insert(id) {
            self.recent.push_back((now, id));
        }
        self.has_let_through(id)
    }

    /// Whether a refusal may only be because other owners have yet to say what they want.
    pub fn is_still_looking(&self, now: Instant) -> bool {
        !self.was_on_before && self.used() == 0 && self.began.is_some_and(|began| now < began + FIRST_LOOK)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    #[test]
    fn a_new_leader_earns_its_allowance_unless_little_is_at_stake() {
        for (seconds, children, unwanted, was_on_before, expected) in [
            (300, 100, 100, false, 20),
            (300, 1000, 1000, true, 100),
            (0, 1000, 100, false, 100),
            (0, 1000, 101, false, 0),
            (60, 1000, 1000, false, 20),
            (299, 1000, 1, true, 0),
        ] {
            let start = clock::now();
            let mut brake = Brake::new();
            brake.begin_term(start);
            brake.was_on_before = was_on_before;
            let room = brake.room(Exposure { children, unwanted }, start + Duration::from_secs(seconds));
            assert_eq!(room, expected, "{seconds} {children} {unwanted} {was_on_before}");
        }
    }

    #[test]
    fn a_delete_that_keeps_failing_takes_one_place() {
        let mut brake = Brake::new();
        let exposure = Exposure { children: 50, unwanted: 50 };
        assert!((0..30).all(|_| brake.let_through(7, exposure, clock::now())));
        assert_eq!(brake.room(exposure, clock::now()), 19);
    }

    proptest! {
        #![proptest_config(seeded(200))]

        /// All children are unwanted. Each step waits, may crash, and prunes all that it may.
        #[test]
        fn no_window_has_more_than_the_limit_and_all_go_in_the_end(
            children in 1..400usize,
            steps in prop::collection::vec((0..200u64, prop::bool::weighted(0.3)), 0..30),
        ) {
            let mut now = clock::now();
            let mut brake = Brake::new();
            brake.begin_term(now);
            let mut pruned = Vec::new();
            let mut shows_brake = false;
            for (seconds, crashes) in steps.into_iter().chain([(300, false); 21]) {
                now += Duration::from_secs(seconds);
                if crashes {
                    brake = Brake::new();
                    brake.begin_term(now);
                    brake.was_on_before = shows_brake;
                }
                brake.forget_old(now);
                let exposed = children - pruned.len() + brake.used();
                let exposure = Exposure { children: exposed, unwanted: exposed };
                while pruned.len() < children && brake.let_through(pruned.len() as u64, exposure, now) {
                    pruned.push(now);
                }
                shows_brake = !brake.is_still_looking(now);
                prop_assert!(pruned.iter().filter(|time| now < **time + WINDOW).count() <= 20.max(children / 10));
            }
            prop_assert_eq!(pruned.len(), children);
        }
    }
}
