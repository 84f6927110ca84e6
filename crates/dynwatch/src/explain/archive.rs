//! The last passes of each object, within a limit for each and one for all. No I/O and no clock.

use std::collections::{BTreeMap, VecDeque};

use crate::{Key, schedule::ControllerId};

/// Whose passes they are. It holds no handle, which would keep the watch running.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subject {
    /// For a world, the name of its controller.
    pub key: Key,
    pub controller: ControllerId,
    /// `None` for a world.
    pub watch: Option<u64>,
}

pub(crate) struct Archive<P> {
    per_object: usize,
    in_all: usize,
    /// Oldest first, each with its number.
    passes: BTreeMap<Subject, VecDeque<(u64, P)>>,
    by_number: BTreeMap<u64, Subject>,
    added: u64,
}

impl<P> Archive<P> {
    pub fn new(per_object: usize, in_all: usize) -> Self {
        Self { per_object, in_all, passes: BTreeMap::new(), by_number: BTreeMap::new(), added: 0 }
    }

    /// An object in a loop pushes out its own passes first, so it cannot erase the others'.
    pub fn add(&mut self, subject: Subject, pass: P) {
        self.added += 1;
        self.by_number.insert(self.added, subject.clone());
        let own = self.passes.entry(subject.clone()).or_default();
        own.push_back((self.added, pass));
        if own.len() > self.per_object {
            self.drop_oldest_of(&subject);
        } else if let Some(oldest) =
            self.by_number.values().next().filter(|_| self.by_number.len() > self.in_all)
        {
            self.drop_oldest_of(&oldest.clone());
        }
    }

    fn drop_oldest_of(&mut self, subject: &Subject) {
        let Some(own) = self.passes.get_mut(subject) else { return };
        if let Some((number, _)) = own.pop_front() {
            self.by_number.remove(&number);
        }
        if own.is_empty() {
            self.passes.remove(subject);
        }
    }

    /// Oldest first.
    pub fn of(&self, subject: &Subject) -> impl Iterator<Item = &P> {
        self.passes.get(subject).into_iter().flatten().map(|(_, pass)| pass)
    }

    pub fn last_of(&mut self, subject: &Subject) -> Option<&mut P> {
        self.passes.get_mut(subject)?.back_mut().map(|(_, pass)| pass)
    }

    /// Each subject once, the one that ran last first.
    #[cfg(any(feature = "server", test))]
    pub fn latest(&self) -> impl Iterator<Item = &Subject> {
        let is_last =
            |number: &u64, subject| self.passes[subject].back().is_some_and(|last| last.0 == *number);
        self.by_number
            .iter()
            .rev()
            .filter_map(move |(number, subject)| is_last(number, subject).then_some(subject))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
            #![proptest_config(seeded(256))]

            #[test]
            fn it_keeps_the_latest_passes_within_both_limits(
                (per_object, in_all) in (1..4usize, 1..9usize),
                controllers in prop::collection::vec(0..5u64, 0..60),
            ) {
                let subject = |controller| Subject { key: Key::new("", ""), controller, watch: None };
                let mut archive = Archive::new(per_object, in_all);
    let mut model = Vec::new();
                for (pass, controller) in controllers.into_iter().enumerate() {
                    archive.add(subject(controller), pass);
                    model.push((controller, pass));
                    let own = Vec::from_iter((0..model.len()).filter(|at| model[*at].0 == controller));
                    if own.len() > per_object {
                        model.remove(own[0]);
                    }
                    model.drain(..model.len().saturating_sub(in_all));

                    let mut latest = Vec::new();
                    model.iter().rev().for_each(|(one, _)| latest.extend((!latest.contains(one)).then_some(*one)));
                    prop_assert_eq!(Vec::from_iter(archive.latest().map(|one| one.controller)), &latest[..]);
                    prop_assert_eq!(archive.passes.len(), latest.len());
                    for one in latest {
                        let expected = model.iter().filter(|(of, _)| *of == one).map(|(_, pass)| pass);
                        prop_assert!(archive.of(&subject(one)).eq(expected));
                    }
                }
            }
        }
}
