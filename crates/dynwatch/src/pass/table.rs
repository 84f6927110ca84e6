//! The entries of one controller, and the rule that drops them. No I/O and no clock.

use std::{collections::BTreeMap, hash::Hash, num::NonZeroU64, sync::Arc};

use super::memories::Memory;
use crate::base::random::HashMap;

/// The table is shrunk when a burst, such as a first list, has left it mostly empty and larger than this.
const KEPT_CAPACITY: usize = 256;

#[derive(Default)]
struct Row {
    /// No pass has begun since the object arrived.
    never_reconciled: bool,
    /// The deletion that `Reconciler::deleted` has yet to hear of. It has a number, so that a pass clears only the one
    /// that it has handled.
    deletion: Option<NonZeroU64>,
    memory: Option<Arc<Memory>>,
    /// How many loans of `memory` are out.
    loans: u8,
}

pub(super) struct Table<K> {
    entries: HashMap<K, Row>,
    deletions: usize,
    deletion_limit: usize,
    /// By number, the deletions that may be dropped: those of objects that were never reconciled, as on a standby.
    droppable: BTreeMap<NonZeroU64, K>,
    next_number: NonZeroU64,
}

impl<K: Clone + Eq + Hash> Table<K> {
    pub fn new(deletion_limit: usize) -> Self {
        Self {
            entries: HashMap::default(),
            deletions: 0,
            deletion_limit,
            droppable: BTreeMap::new(),
            next_number: NonZeroU64::MIN,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn deletion(&self, key: &K) -> Option<NonZeroU64> {
        self.entries.get(key)?.deletion
    }

    fn entry(&mut self, key: &K) -> &mut Row {
        self.entries.entry(key.clone()).or_default()
    }

    /// Drops an entry that holds nothing.
    fn tidy(&mut self, key: &K) {
        let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.loans == 0) else { return };
        entry.memory.take_if(|memory| memory.is_empty());
        if entry.memory.is_none() && entry.deletion.is_none() && !entry.never_reconciled {
            self.entries.remove(key);
            if self.entries.capacity() > KEPT_CAPACITY.max(self.entries.len() * 16) {
                self.entries.shrink_to(self.entries.len() * 2);
            }
        }
    }

    pub fn arrived(&mut self, key: &K) {
        self.entry(key).never_reconciled = true;
    }

    pub fn edit(&mut self, key: &K, edit: impl FnOnce(&Memory)) {
        self.entry(key).memory.get_or_insert_default();
        self.edit_existing(key, edit);
    }

    pub fn edit_existing<T>(&mut self, key: &K, edit: impl FnOnce(&Memory) -> T) -> Option<T> {
        let result = edit(self.entries.get(key)?.memory.as_ref()?);
        self.tidy(key);
        Some(result)
    }

    /// For an edit that cannot make a memory empty.
    pub fn peek(&self, key: &K, edit: impl FnOnce(&Memory)) {
        if let Some(memory) = self.existing(key) {
            edit(memory);
        }
    }

    pub fn existing(&self, key: &K) -> Option<&Arc<Memory>> {
        self.entries.get(key)?.memory.as_ref()
    }

    /// In no particular order.
    pub fn scan<T>(&self, find: impl Fn(&K, &Memory) -> Option<T>) -> Vec<T> {
        self.entries.iter().filter_map(|(key, entry)| find(key, entry.memory.as_ref()?)).collect()
    }

    pub fn left(&mut self, key: &K) {
        if let Some(entry) = self.entries.get_mut(key) {
            *entry = Row { deletion: entry.deletion, ..Row::default() };
            self.tidy(key);
        }
    }

    /// Past the limit, drops the oldest deletion that may be dropped, and gives its key. The newest are kept because a
    /// leader that has just died may have missed them.
    pub fn deleted(&mut self, key: &K) -> Option<K> {
        let number = self.next_number;
        self.next_number = number.saturating_add(1);
        let before = std::mem::replace(self.entry(key), Row { deletion: Some(number), ..Row::default() });
        self.deletions += usize::from(before.deletion.is_none());
        // This deletion also stands for an unhandled one of an earlier namesake, so both must be droppable.
        let namesake_is_droppable =
            before.deletion.is_none_or(|earlier| self.droppable.remove(&earlier).is_some());
        if namesake_is_droppable && before.never_reconciled {
            self.droppable.insert(number, key.clone());
        }
        let (number, oldest) =
            (self.deletions > self.deletion_limit).then(|| self.droppable.pop_first())??;
        self.handled(&oldest, number);
        Some(oldest)
    }

    pub fn handled(&mut self, key: &K, number: NonZeroU64) {
        let entry = self.entries.get_mut(key);
        if let Some(entry) = entry.filter(|entry| entry.deletion == Some(number)) {
            entry.deletion = None;
            // The memory goes too, unless a new object has the name, or it is on loan and `give_back` decides.
            entry.memory.take_if(|_| entry.loans == 0 && !entry.never_reconciled);
            self.deletions -= 1;
            self.droppable.remove(&number);
            self.tidy(key);
        }
    }

    /// A standby's pass cannot handle this deletion. It waits for a term, as far as there is room.
    pub fn leave_to_leader(&mut self, key: &K, number: NonZeroU64) {
        if self.deletion(key) == Some(number) {
            self.droppable.insert(number, key.clone());
        }
    }

    pub fn droppable(&self) -> Vec<K> {
        self.droppable.values().cloned().collect()
    }

    pub fn lend(&mut self, key: &K) -> (Arc<Memory>, Option<NonZeroU64>) {
        let entry = self.entry(key);
        entry.loans += 1;
        entry.never_reconciled = false;
        (entry.memory.get_or_insert_default().clone(), entry.deletion)
    }

    /// The object may have gone before the loan began, and then no event will come to wipe its memory.
    pub fn give_back(&mut self, key: &K, lent: &Arc<Memory>, is_cached: impl FnOnce() -> bool) {
        let is_current =
            |entry: &&mut Row| entry.memory.as_ref().is_some_and(|memory| Arc::ptr_eq(memory, lent));
        let Some(entry) = self.entries.get_mut(key).filter(is_current) else { return };
        entry.loans -= 1;
        let is_empty = lent.is_empty();
        if entry.loans == 0 && (is_empty || (entry.deletion.is_none() && !is_cached())) {
            entry.memory = None;
        }
        self.tidy(key);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
            #![proptest_config(seeded(256))]

            #[test]
            fn only_the_oldest_unseen_deletion_is_dropped_and_only_past_the_limit(
                steps in prop::collection::vec((0..8u8, prop::option::weighted(0.8, any::<bool>())), 0..60),
            ) {
                // Oldest first, with whether some object of that name was reconciled.
                let mut table = Table::new(3);
    let mut model = Vec::<(u8, bool)>::new();
                for (key, deleted) in steps {
                    let earlier = model.extract_if(.., |(known, _)| *known == key).next();
                    if let Some(reconciled) = deleted {
                        let stale = table.deletion(&key);
                        table.arrived(&key);
                        if reconciled {
                            let (memory, _) = table.lend(&key);
                            table.give_back(&key, &memory, || true);
                        }
                        model.push((key, reconciled || earlier.is_some_and(|(_, reconciled)| reconciled)));
                        let oldest = model.iter().position(|(_, reconciled)| !reconciled).filter(|_| model.len() > 3);
                        prop_assert_eq!(table.deleted(&key), oldest.map(|oldest| model.remove(oldest).0));
                        stale.inspect(|&number| table.handled(&key, number));
                    } else if let Some(number) = table.deletion(&key) {
                        table.handled(&key, number);
                    }
                    prop_assert!(table.len() == model.len() && model.iter().all(|(key, _)| table.deletion(key).is_some()));
                }
            }

            /// Each step is an arrival (0), a leaving (1), a deletion (2), or the start or the end of a pass.
            #[test]
            fn a_memory_lasts_exactly_as_long_as_its_object(steps in prop::collection::vec((0..3u8, 0..6u8), 0..80)) {
                let mut table = Table::new(2);
    let mut cached = BTreeSet::new();
    let mut passes = BTreeMap::new();
                // What the last pass has written down, for each object that has been cached since that pass began.
                let mut written = BTreeMap::new();
                for (step, (key, what)) in (0..).zip(steps) {
                    match what {
                        0 if cached.insert(key) => table.arrived(&key),
                        1 if cached.remove(&key) => table.left(&key),
                        2 if cached.remove(&key) => drop(table.deleted(&key)),
                        0..3 => continue,
                        _ => match passes.remove(&key) {
                            Some((memory, deletion)) => {
                                Option::inspect(deletion, |&number| table.handled(&key, number));
                                table.give_back(&key, &memory, || cached.contains(&key));
                            }
                            None => {
                                let (memory, deletion) = table.lend(&key);
                                let before = memory.failures.lock().logged.replace(step);
                                prop_assert!(written.get(&key).is_none_or(|&expected| before == Some(expected)));
                                written.extend(cached.contains(&key).then_some((key, step)));
                                passes.insert(key, (memory, deletion));
                            }
                        },
                    }
                    written.retain(|key, _| cached.contains(key));
                    for (key, entry) in &table.entries {
                        prop_assert!(cached.contains(key) || entry.deletion.is_some() || passes.contains_key(key), "a leak");
                        let is_wiped = entry.memory.is_none() || entry.loans > 0 || entry.deletion.is_some();
                        prop_assert!(is_wiped || cached.contains(key));
                    }
                }
            }
        }
}
