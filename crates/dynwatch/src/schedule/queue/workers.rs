//! The running passes of one controller, and whose may start next. No I/O and no clock.
//!
//! One namespace may use all workers. If its passes then hang, another must still be served. So the long passes of one
//! namespace count as one for a namespace that has none running. A limit of one is never passed, nor is any while each
//! running pass is of another namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// A pass is long from then on.
pub(super) const LONG: Duration = Duration::from_secs(2);

pub(super) struct Workers {
    limit: usize,
    /// By ticket, and so oldest first: the tenant, and when the pass began.
    running: BTreeMap<u64, (u64, Instant)>,
    /// Likewise for those that take no worker.
    aside: BTreeMap<u64, (u64, Instant)>,
}

/// Whose pass may start.
#[derive(Debug, PartialEq)]
pub(super) enum Vacancy {
    Anyones,
    AllBut(BTreeSet<u64>),
}

impl Vacancy {
    pub fn is_for(&self, tenant: u64) -> bool {
        !matches!(self, Self::AllBut(busy) if busy.contains(&tenant))
    }
}

impl Workers {
    pub fn new(limit: usize) -> Self {
        Self { limit, running: BTreeMap::new(), aside: BTreeMap::new() }
    }

    pub fn begin(&mut self, ticket: u64, tenant: u64, now: Instant) {
        self.running.insert(ticket, (tenant, now));
    }

    pub fn end(&mut self, ticket: u64) {
        self.running.remove(&ticket);
        self.aside.remove(&ticket);
    }

    pub fn set_aside(&mut self, ticket: u64) {
        self.aside.extend(self.running.remove_entry(&ticket));
    }

    pub fn vacancy(&self, now: Instant) -> Option<Vacancy> {
        if self.running.len() < self.limit {
            return Some(Vacancy::Anyones);
        }
        let long = || self.running.values().take_while(|(_, since)| now >= *since + LONG);
        let stuck = BTreeSet::from_iter(long().map(|(tenant, _)| tenant));
        let counted = self.running.len() - long().count() + stuck.len();
        let busy = || Vacancy::AllBut(self.running.values().map(|(tenant, _)| *tenant).collect());
        (counted < self.limit).then(busy)
    }

    pub fn running_for(&self, now: Instant) -> Vec<Duration> {
        self.running
            .values()
            .chain(self.aside.values())
            .map(|(_, since)| now.saturating_duration_since(*since))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    #[test]
    fn the_long_passes_of_one_namespace_count_as_one_for_the_others() {
        let all_but = |busy: &[u64]| Some(Vacancy::AllBut(busy.iter().copied().collect()));
        for (limit, long, young, expected) in [
            (3, &[][..], &[1, 1][..], Some(Vacancy::Anyones)),
            (3, &[], &[1, 1, 1], None),
            (3, &[1], &[1, 1], None),
            (3, &[1, 1, 1], &[], all_but(&[1])),
            (3, &[1, 1, 1], &[2], all_but(&[1, 2])),
            (3, &[1, 1, 1], &[2, 3], None),
            (3, &[1, 2, 3], &[], None),
            (1, &[1], &[], None),
        ] {
            let start = clock::now();
            let mut workers = Workers::new(limit);
            let passes = long.iter().map(|tenant| (tenant, start));
            let passes = passes.chain(young.iter().map(|tenant| (tenant, start + LONG)));
            (0..).zip(passes).for_each(|(ticket, (&tenant, since))| workers.begin(ticket, tenant, since));
            assert_eq!(workers.vacancy(start + LONG), expected, "{limit} {long:?} {young:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn no_namespace_passes_the_limit_and_all_stay_below_twice_that(
            limit in 1..5usize,
            steps in prop::collection::vec((0..6u64, 0..3000u64, prop::option::weighted(0.3, 0..60u64)), 0..60),
        ) {
            let mut now = clock::now();
            let mut workers = Workers::new(limit);
            for (ticket, (tenant, millis, ends)) in (0..).zip(steps) {
                now += Duration::from_millis(millis);
                ends.into_iter().for_each(|ticket| workers.end(ticket));
                // Half of all passes are of one namespace.
                let tenant = tenant.saturating_sub(2);
                if workers.vacancy(now).is_some_and(|vacancy| vacancy.is_for(tenant)) {
                    workers.begin(ticket, tenant, now);
                }
                prop_assert!(workers.running.values().filter(|(known, _)| *known == tenant).count() <= limit);
                prop_assert!(workers.running.len() < 2 * limit);
            }
        }
    }
}
