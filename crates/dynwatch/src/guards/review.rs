//! Looks at all that a controller holds: whose turn has come, and what a confirmation on the Lease has released.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use super::{Fleet, Guard, Guards, Waiting, confirm::Offers, hold::annotate};
use crate::{Key, base::clock, cluster::Work, reads::Reader, request::Author};

impl Guards {
    /// Gives the owners to wake, and whether time alone may change that.
    pub fn review(
        &self,
        reader: &Reader,
        author: &Author,
        mut owners: Vec<(Work, Waiting)>,
    ) -> (BTreeSet<Work>, bool) {
        let mut due = BTreeSet::new();
        let mut is_timed = false;
        for guard in [Guard::Data, Guard::Brake, Guard::Rollout] {
            let ids = |waiting: &Waiting| {
                Vec::from_iter(waiting.holds.iter().filter(|hold| hold.0 == guard).map(|hold| hold.1))
            };
            let held = BTreeSet::from_iter(owners.iter().flat_map(|(_, waiting)| ids(waiting)));
            if held.is_empty() {
                self.fleet.lock().offers[guard as usize] = Offers::default();
                continue;
            }
            is_timed |= guard.gives_turns();
            self.offer_on_lease(guard, held, &author.mark);
            let confirmation = self.confirmation_on_lease(guard);
            let fleet = &mut *self.fleet.lock();
            let (mut room, may_go_on) = self.room(fleet, guard, reader, author);
            owners.sort_by(|(a, first), (b, second)| {
                (first.since[guard as usize], a).cmp(&(second.since[guard as usize], b))
            });
            let is_asleep =
                |waiting: &Waiting| waiting.since[guard as usize].is_some() && waiting.count(guard) > 0;
            for (work, waiting) in owners.iter().filter(|(_, waiting)| is_asleep(waiting)) {
                let is_released =
                    |id: u64| fleet.offers[guard as usize].is_released(id, confirmation.as_deref());
                if room > 0 || may_go_on.contains(&waiting.owner) || ids(waiting).into_iter().any(is_released)
                {
                    due.insert(work.clone());
                    room = room.saturating_sub(if guard == Guard::Brake { waiting.count(guard) } else { 1 });
                }
            }
        }
        (due, is_timed)
    }

    /// In children for the brake, and in owners for a roll-out. With it come the owners that need none.
    fn room(
        &self,
        fleet: &mut Fleet,
        guard: Guard,
        reader: &Reader,
        author: &Author,
    ) -> (usize, BTreeSet<u64>) {
        let Fleet { brake, turns, census, .. } = fleet;
        let now = clock::now();
        match (guard, self.options.rollout) {
            (Guard::Brake, _) => {
                brake.forget_old(now);
                let exposure = census.exposure(reader, author, brake, self.wanted.load(Relaxed), now);
                (brake.room(exposure, now), BTreeSet::new())
            }
            (Guard::Rollout, Some(rollout)) => {
                let progress = census.progress(reader, author, rollout, now);
                (turns.free(&progress), progress.may_go_on().collect())
            }
            _ => Default::default(),
        }
    }

    fn offer_on_lease(&self, guard: Guard, held: BTreeSet<u64>, controller: &str) {
        let children = format!("{} objects in all", held.len());
        let is_new = self.election.is_some() && self.fleet.lock().offers[guard as usize].make(held).1;
        if let Some(command) = self.command_for_all(guard).filter(|_| is_new) {
            tracing::warn!("{controller} {}. To go ahead with all, run: {command}", guard.explain(&children));
        }
    }

    /// `None` without a Lease.
    pub fn command_for_all(&self, guard: Guard) -> Option<String> {
        let election = self.election.as_ref()?;
        let change = format!("{}={}", guard.annotation(), self.fleet.lock().offers[guard as usize].newest()?);
        Some(annotate("lease", &Key::new(&election.namespace, &election.name), &change))
    }
}
