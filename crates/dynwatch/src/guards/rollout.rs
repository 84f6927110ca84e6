//! Whose Pods may be restarted for a change that no edit has asked for. No I/O and no clock.
//!
//! A workload that has had its turn says so in its stamp. Until it is ready it counts against the share, also for the next
//! leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    Error,
    object::{Record, managed::TEMPLATE_HASH, stable_hash},
    values::error::Result,
};

/// A write that has got no answer may land for this long.
const IN_DOUBT: Duration = Duration::from_secs(60);
const LONGEST_REPLACEMENT: Duration = Duration::from_secs(1800);
const ROLLED: &str = ",rolled";

/// How many owners get a new Pod template at a time; see [`Controller::rollout`](crate::Controller::rollout).
///
/// ```
/// # use dynwatch::{Controller, Handle, Rollout, kube::core::DynamicObject};
/// # fn describe(apps: &Handle<DynamicObject>) -> Controller<DynamicObject> {
/// Controller::new("apps", apps).rollout(Rollout::percent(10))
/// # }
/// ```
///
#[doc = include_str!("../../reference/rollout.md")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rollout {
    amount: usize,
    is_percent: bool,
}

impl Rollout {
    /// So many owners, which must be more than zero.
    pub fn count(owners: usize) -> Self {
        Self { amount: owners, is_percent: false }
    }

    /// From 1 to 100 percent of the owners. It is rounded down, but to no less than one.
    pub fn percent(percent: usize) -> Self {
        Self { amount: percent, is_percent: true }
    }

    pub(crate) fn check(self) -> Result<()> {
        let is_fit = self.amount > 0 && !(self.is_percent && self.amount > 100);
        let refusal = || {
            Error::invalid(
                "roll-out",
                &self.amount.to_string(),
                "give a count above zero, or 1 to 100 percent",
            )
        };
        is_fit.then_some(()).ok_or_else(refusal)
    }

    pub(super) fn share_of(self, owners: usize) -> usize {
        if self.is_percent { (owners * self.amount / 100).max(1) } else { self.amount }
    }
}

/// The value of [`TEMPLATE_HASH`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub hash: u64,
    /// It has got its template in a roll-out.
    pub is_rolled: bool,
}

impl Stamp {
    pub fn of_template(template: &Value) -> Self {
        let mut template = template.clone();
        template.sort_all_objects();
        Self { hash: stable_hash(&template.to_string()), is_rolled: false }
    }

    pub fn on(workload: &Record) -> Option<Self> {
        let text = workload.annotation(TEMPLATE_HASH)?;
        let hash = u64::from_str_radix(text.trim_end_matches(ROLLED), 16).ok()?;
        Some(Self { hash, is_rolled: text.ends_with(ROLLED) })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{}", self.hash, if self.is_rolled { ROLLED } else { "" })
    }
}

/// What is known of a workload that is about to be written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    /// A repair of someone's change is none.
    pub has_new_template: bool,
    pub is_edited: bool,
    pub was_rolled: bool,
    pub is_ready: bool,
}

impl Update {
    /// `None` if it needs a turn, and else whether it still counts as rolled.
    pub fn without_turn(self) -> Option<bool> {
        match self {
            Self { has_new_template: false, .. } => Some(self.was_rolled),
            // An edit must not free the place of a workload that the release has broken.
            Self { is_edited: true, .. } => Some(self.was_rolled && !self.is_ready),
            _ => None,
        }
    }
}

/// What the caches showed at one time.
#[derive(Clone)]
pub(super) struct RolloutProgress {
    pub at: Instant,
    /// How many owners may be under way. It is none while a cache may hide some.
    pub share: usize,
    /// The owners of workloads that are rolled and not ready.
    pub under_way: BTreeSet<u64>,
}

impl RolloutProgress {
    /// These need no free turn, so that a fix or a roll-back reaches them. More than the share can be unready, as when
    /// nodes are drained, and a bad release must not reach all of those.
    pub fn may_go_on(&self) -> impl Iterator<Item = u64> {
        self.under_way.iter().copied().take(self.share)
    }
}

/// The owners that have been given a turn, each with the time by which the caches will show that.
#[derive(Default)]
pub(super) struct Turns(BTreeMap<u64, Instant>);

impl Turns {
    pub fn free(&mut self, progress: &RolloutProgress) -> usize {
        self.0.retain(|_, shown_by| *shown_by >= progress.at);
        let unseen = self.0.keys().filter(|owner| !progress.under_way.contains(owner)).count();
        progress.share.saturating_sub(progress.under_way.len() + unseen)
    }

    pub fn take(&mut self, owner: u64, progress: &RolloutProgress, now: Instant) -> bool {
        let may_go = self.free(progress) > 0
            || progress.may_go_on().any(|known| known == owner)
            || self.0.contains_key(&owner);
        if may_go {
            self.0.insert(owner, now + IN_DOUBT);
        }
        may_go
    }

    pub fn is_writing(&self, owner: u64, now: Instant) -> bool {
        self.0.get(&owner).is_some_and(|shown_by| *shown_by > now)
    }

    pub fn extend(&mut self, owner: u64, now: Instant) {
        if self.is_writing(owner, now) {
            self.0.insert(owner, now + LONGEST_REPLACEMENT);
        }
    }

    /// The server has answered.
    pub fn end(&mut self, owner: u64, now: Instant) {
        self.0.entry(owner).and_modify(|shown_by| *shown_by = now);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{base::clock, testing::seeded};

    #[test]
    fn a_share_is_at_least_one() {
        assert_eq!([0, 9, 29, 200].map(|owners| Rollout::percent(10).share_of(owners)), [1, 1, 2, 20]);
        assert_eq!(Rollout::count(3).share_of(200), 3);
        let all = [Rollout::count(0), Rollout::percent(0), Rollout::percent(101), Rollout::count(101)];
        assert_eq!(all.map(|rollout| rollout.check().is_ok()), [false, false, false, true]);
    }

    #[test]
    fn of_more_unready_owners_than_the_share_only_the_share_goes_on() {
        let progress = RolloutProgress { at: clock::now(), share: 2, under_way: [1, 2, 3].into() };
        assert_eq!(
            [1, 2, 3, 4].map(|owner| Turns::default().take(owner, &progress, progress.at)),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_stamp_never_changes() {
        let stamp = Stamp { is_rolled: true, ..Stamp::of_template(&json!({"b": 1, "a": "x"})) };
        assert_eq!(stamp.to_string(), "1fc46df94e7ae50d,rolled");
    }

    #[test]
    fn only_a_new_template_that_no_edit_has_asked_for_needs_a_turn() {
        for (has_new_template, is_edited, was_rolled, is_ready, expected) in [
            (true, false, false, true, None),
            (true, false, true, false, None),
            (false, false, false, true, Some(false)),
            (false, false, true, true, Some(true)),
            (true, true, true, true, Some(false)),
            (true, true, true, false, Some(true)),
            (true, true, false, false, Some(false)),
        ] {
            let update = Update { has_new_template, is_edited, was_rolled, is_ready };
            assert_eq!(update.without_turn(), expected, "{update:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        /// An owner asks for a turn (0), its write lands (1) or it becomes ready (2). Or the caches are looked at again.
        #[test]
        fn no_more_than_the_share_are_under_way_however_old_the_look(
            share in 1..4usize,
            steps in prop::collection::vec((0..4u8, 0..8u64), 0..100),
        ) {
            let mut now = clock::now();
            let mut turns = Turns::default();
            let mut progress = RolloutProgress { at: now, share, under_way: BTreeSet::new() };
            let mut writing = BTreeSet::new();
            let mut unready = BTreeSet::new();
            for (step, owner) in steps {
                now += Duration::from_millis(100);
                match step {
                    0 => writing.extend(turns.take(owner, &progress, now).then_some(owner)),
                    1 if writing.remove(&owner) => {
                        unready.insert(owner);
                        turns.end(owner, now);
                    }
                    2 => _ = unready.remove(&owner),
                    3 => {
                        progress = RolloutProgress { at: now, share, under_way: unready.clone() };
                        prop_assert_eq!(turns.free(&progress), share - writing.union(&unready).count());
                    }
                    _ => {}
                }
                prop_assert!(writing.union(&unready).count() <= share);
            }
        }
    }
}
