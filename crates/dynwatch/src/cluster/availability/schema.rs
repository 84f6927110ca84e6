//! Decides when an installed kind must be listed again because its schema may have changed. Objects then
//! read differently with no event.

use std::time::{Duration, Instant};

use super::CrdStamp;

/// The server ends watches on the old schema about a second after a CRD changes.
pub(super) const CRD_SETTLES: Duration = Duration::from_secs(5);
/// We can hear of an edit before the server has taken it in, and a list would then show the old schema
/// under a watch on the new one. So the list waits for the old watch to end, or at most this long.
const RELIST_AFTER_EDIT: Duration = Duration::from_secs(2);
/// A watch that ends sooner after an edit than this was ended for an earlier one.
const EARLIEST_END_AFTER_EDIT: Duration = Duration::from_millis(500);
/// A server that lags takes an edit in late, and delivers objects under the old schema for a second before it ends the
/// watch. So for this long after an edit, each interruption of the watch is followed by a list.
const LAG_AFTER_EDIT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(super) struct Schema {
    crd: Option<CrdStamp>,
    crd_changed: Instant,
    edited: Option<Instant>,
    relist_at: Option<Instant>,
    /// The watch has ended early or broken, which is all that shows of an edit without the CRD watch.
    interrupted: bool,
    /// The last list began before the CRD was known, so its generation is not.
    listed_blind: bool,
}

impl Schema {
    pub fn new(crd: Option<CrdStamp>, now: Instant) -> Self {
        Self {
            listed_blind: crd.is_none(),
            // The last edit may have been just now, so that the first list still shows the schema before it.
            edited: crd.as_ref().is_some_and(|crd| crd.generation > 1).then_some(now),
            crd,
            crd_changed: now,
            relist_at: None,
            interrupted: false,
        }
    }

    pub fn has_seen_crd(&self) -> bool {
        self.crd.is_some()
    }

    pub fn is_terminating(&self) -> bool {
        self.crd.as_ref().is_some_and(|crd| crd.terminating)
    }

    /// Without the CRD watch, nothing would tell that the CRD is back. Discovery still shows that it is terminating.
    pub fn lose_crd_watch(&mut self) {
        self.crd.iter_mut().for_each(|crd| crd.terminating = false);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.relist_at
    }

    pub fn watch_broke(&mut self, now: Instant) {
        self.interrupted = true;
        if self.edited.is_some_and(|edited| now < edited + LAG_AFTER_EDIT) {
            self.relist_at.get_or_insert(now);
        }
    }

    /// True if a list is due now.
    pub fn watch_ended_early(&mut self, now: Instant) -> bool {
        let follows_change = self.crd.is_some() && now < self.crd_changed + CRD_SETTLES;
        self.relist_at.take_if(|_| follows_change && now >= self.crd_changed + EARLIEST_END_AFTER_EDIT);
        if !follows_change {
            self.watch_broke(now);
        }
        follows_change
    }

    /// Takes in the CRD as it is now, and tells whether it is another installation.
    pub fn is_replaced_by(&mut self, crd: &CrdStamp, now: Instant) -> bool {
        if self.crd.as_ref() == Some(crd) {
            return false;
        }
        self.crd_changed = now;
        let Some(before) = self.crd.replace(crd.clone()) else { return false };
        // Most writes under one generation are of the status, which interrupt no watch.
        let may_be_edited =
            before.generation != crd.generation || (self.interrupted && before.revision != crd.revision);
        if may_be_edited && !crd.terminating {
            self.interrupted = false;
            (self.edited, self.relist_at) = (Some(now), Some(now + RELIST_AFTER_EDIT));
        }
        before.uid != crd.uid
    }

    /// True, once, after an edit, and after an interruption that may have hidden one.
    pub fn take_relist(&mut self, crd_watch_is_lost: bool, now: Instant) -> bool {
        if self.relist_at.take_if(|at| *at <= now).is_some() {
            return true;
        }
        let may_have_missed =
            self.interrupted && (crd_watch_is_lost || (self.listed_blind && self.crd.is_some()));
        if may_have_missed {
            (self.interrupted, self.listed_blind) = (false, self.crd.is_none());
        }
        may_have_missed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::clock;

    #[test]
    fn a_crd_that_is_written_under_the_same_generation_is_listed_again_only_after_an_interruption() {
        let stamp = |revision| CrdStamp { uid: "a".into(), generation: 5, revision, terminating: false };
        for (is_interrupted, revisions, expected) in
            [(true, [8, 9], [true, false]), (true, [7, 8], [false, true]), (false, [8, 9], [false, false])]
        {
            let mut now = clock::now();
            let mut schema = Schema::new(Some(stamp(7)), now);
            now += LAG_AFTER_EDIT;
            assert!(!(is_interrupted && schema.watch_ended_early(now)));
            let lists = revisions.map(|revision| {
                assert!(!schema.is_replaced_by(&stamp(revision), now));
                now += RELIST_AFTER_EDIT;
                schema.take_relist(false, now)
            });
            assert_eq!(lists, expected, "interrupted: {is_interrupted}, revisions: {revisions:?}");
        }
    }

    #[test]
    fn a_first_list_that_may_have_met_an_edit_is_repeated_after_a_break() {
        for (generation, pause, expected) in
            [(2, CRD_SETTLES, true), (2, LAG_AFTER_EDIT, false), (1, Duration::ZERO, false)]
        {
            let (now, stamp) =
                (clock::now(), CrdStamp { uid: "a".into(), generation, revision: 1, terminating: false });
            let mut schema = Schema::new(Some(stamp), now);
            assert_eq!(schema.deadline(), None);
            schema.watch_broke(now + pause);
            assert_eq!(
                schema.take_relist(false, now + pause),
                expected,
                "generation {generation}, after {pause:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        /// Each step is a pause in milliseconds, and then an edit (0), an early end (1), a break (2) or nothing.
        #[test]
        fn every_edit_is_followed_by_a_list_that_the_server_was_ready_for(
            steps in prop::collection::vec((0..3000u64, 0..4u8), 1..30),
        ) {
            let stamp = |generation| CrdStamp { uid: "a".into(), generation, revision: 1, terminating: false };
            let (mut now, mut generation, mut unlisted_edit) = (clock::now(), 1, None);
            let mut schema = Schema::new(Some(stamp(generation)), now);
            for (pause, what) in steps {
                now += Duration::from_millis(pause);
                if what == 0 {
                    (generation, unlisted_edit) = (generation + 1, Some(now));
                } else if what == 2 {
                    schema.watch_broke(now);
                }
                prop_assert!(!schema.is_replaced_by(&stamp(generation), now));
                let (after_end, by_itself) = (what == 1 && schema.watch_ended_early(now), schema.take_relist(false, now));
                let is_interrupted_after_edit = matches!(what, 1 | 2) && generation > 1;
                prop_assert!(!by_itself || unlisted_edit.is_some() || is_interrupted_after_edit, "a list for no reason");
                prop_assert!(!is_interrupted_after_edit || after_end || by_itself || schema.deadline().is_some());
                unlisted_edit.take_if(|edit| (after_end || by_itself) && now >= *edit + EARLIEST_END_AFTER_EDIT);
                prop_assert_eq!(schema.deadline(), unlisted_edit.map(|edit| edit + RELIST_AFTER_EDIT));
                prop_assert!(schema.deadline().is_none_or(|deadline| deadline > now));
            }
        }
    }
}
