//! Who may lead, by client-go's rules. No I/O and no clock.
//!
//! The times in a Lease are never compared with ours. Another's Lease has expired once we have seen it
//! unchanged for its whole duration, and ours lasts for the shorter renew deadline from the moment the
//! renewal was sent. So no two replicas lead at once, however their clocks are set.

use std::time::{Duration, Instant};

/// What matters of a Lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Holding {
    pub holder: String,
    pub duration: Duration,
    /// Anything that differs after each renewal.
    pub renewal: String,
}

#[derive(Debug)]
pub(super) struct Elector {
    identity: String,
    renew_deadline: Duration,
    /// The last holding that was seen, and since when it has been unchanged.
    seen: Option<(Holding, Instant)>,
    exists: bool,
    leads_until: Option<Instant>,
}

impl Elector {
    pub fn new(identity: String, renew_deadline: Duration) -> Self {
        Self { identity, renew_deadline, seen: None, exists: false, leads_until: None }
    }

    /// `now` is when the answer came. `None` is a Lease that does not exist.
    pub fn observe(&mut self, holding: Option<Holding>, now: Instant) {
        let existed = std::mem::replace(&mut self.exists, holding.is_some());
        match (holding, &mut self.seen) {
            (Some(holding), Some((seen, _))) if holding == *seen => {}
            (Some(holding), _) => {
                self.leads_until.take_if(|_| holding.holder != self.identity);
                self.seen = Some((holding, now));
            }
            // A deleted Lease is not free at once: its holder may have renewed it just before.
            (None, Some((_, since))) if existed => *since = now,
            (None, _) => {}
        }
    }

    /// When the Lease may be taken; `None` if it may be now, being free or ours.
    pub fn free_at(&self, now: Instant) -> Option<Instant> {
        let (holding, since) = self
            .seen
            .as_ref()
            .filter(|(holding, _)| !holding.holder.is_empty() && holding.holder != self.identity)?;
        Some(*since + holding.duration).filter(|&expiry| expiry > now)
    }

    /// Our write of `holding`, sent at `sent`, has been stored.
    pub fn renewed(&mut self, holding: Holding, sent: Instant, now: Instant) {
        self.observe(Some(holding), now);
        self.leads_until = Some(sent + self.renew_deadline);
    }

    pub fn leads_until(&self, now: Instant) -> Option<Instant> {
        self.leads_until.filter(|&until| until > now)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    const DURATION: Duration = Duration::from_secs(15);
    const DEADLINE: Duration = Duration::from_secs(10);

    /// A replica's round: read, write if allowed, hear the answer. Any time may pass between the stages.
    enum Stage {
        Idle,
        Read(Option<Holding>),
        Sent { read: Option<Holding>, at: Instant },
        Stored { holding: Holding, sent: Instant },
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn two_never_lead_and_one_does_in_the_end(
            steps in prop::collection::vec((0..3usize, prop_oneof![4 => 0..50u64, 1 => 0..9000u64], prop::bool::weighted(0.1)), 0..300),
        ) {
            let (mut now, mut stored, mut writes) = (clock::now(), None::<Holding>, 0);
            let mut replicas = ["a", "b", "c"].map(|name| (Elector::new(name.into(), DEADLINE), Stage::Idle));
            // Then two replicas die, and the third runs without faults.
            let calm = std::iter::repeat_n((0, 500, false), 80);
            for (replica, millis, lost) in steps.into_iter().chain(calm) {
                now += Duration::from_millis(millis);
                let (elector, stage) = &mut replicas[replica];
                *stage = match std::mem::replace(stage, Stage::Idle) {
                    _ if lost => Stage::Idle,
                    Stage::Idle => Stage::Read(stored.clone()),
                    Stage::Read(read) => {
                        elector.observe(read.clone(), now);
                        if elector.free_at(now).is_none() { Stage::Sent { read, at: now } } else { Stage::Idle }
                    }
                    Stage::Sent { read, at } if read == stored => {
                        writes += 1;
                        let holding = Holding { holder: elector.identity.clone(), duration: DURATION, renewal: writes.to_string() };
                        stored = Some(holding.clone());
                        Stage::Stored { holding, sent: at }
                    }
                    Stage::Sent { .. } => Stage::Idle,
                    Stage::Stored { holding, sent } => {
                        elector.renewed(holding, sent, now);
                        Stage::Idle
                    }
                };
                prop_assert!(replicas.iter().filter(|(elector, _)| elector.leads_until(now).is_some()).count() <= 1);
            }
            prop_assert!(replicas[0].0.leads_until(now).is_some());
        }
    }

    #[test]
    fn deleting_a_held_lease_does_not_free_it_and_releasing_it_does() {
        let (mut standby, now) = (Elector::new("b".into(), DEADLINE), clock::now());
        let held_by = |holder: &str| {
            Some(Holding { holder: holder.into(), duration: DURATION, renewal: String::new() })
        };
        standby.observe(held_by("a"), now);
        standby.observe(None, now + DEADLINE);
        standby.observe(None, now + DURATION);
        assert_eq!(standby.free_at(now + DURATION), Some(now + DEADLINE + DURATION));
        standby.observe(held_by(""), now + DURATION);
        assert_eq!(standby.free_at(now + DURATION), None);
    }
}
