//! The deletions that `Reconciler::deleted` has yet to hear of.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

/// Each has a number, so that a pass clears only the deletion that it handled.
pub(super) struct Deletions<K> {
    pending: HashMap<K, u64>,
    /// Those of objects that no reconciler was ever given, as on a standby.
    unseen: BTreeMap<u64, K>,
    count: u64,
    limit: usize,
}

impl<K: Clone + Eq + Hash> Deletions<K> {
    pub fn new(limit: usize) -> Self {
        Self { pending: HashMap::new(), unseen: BTreeMap::new(), count: 0, limit }
    }

    pub fn pending(&self, key: &K) -> Option<u64> {
        self.pending.get(key).copied()
    }

    /// Past the limit, drops the oldest unseen deletion and gives its key. The newest are those that a leader
    /// which has just died may have missed.
    pub fn note(&mut self, key: K, reconciled: bool) -> Option<K> {
        self.count += 1;
        let namesake = self.pending.insert(key.clone(), self.count);
        if namesake.is_none_or(|number| self.unseen.remove(&number).is_some()) && !reconciled {
            self.unseen.insert(self.count, key);
        }
        let (_, oldest) = (self.pending.len() > self.limit).then(|| self.unseen.pop_first())??;
        self.pending.remove(&oldest);
        Some(oldest)
    }

    pub fn handled(&mut self, key: &K, number: u64) {
        if self.pending(key) == Some(number) {
            self.pending.remove(key);
            self.unseen.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn only_the_oldest_unseen_deletion_is_dropped_and_only_past_the_limit(
            steps in prop::collection::vec((0..8u8, prop::option::weighted(0.8, any::<bool>())), 0..60),
        ) {
            // Oldest first, with whether some object of that name was reconciled.
            let (mut deletions, mut model) = (Deletions::new(3), Vec::<(u8, bool)>::new());
            for (key, deleted) in steps {
                let earlier = model.extract_if(.., |(known, _)| *known == key).next();
                if let Some(reconciled) = deleted {
                    let stale = deletions.pending(&key);
                    model.push((key, reconciled || earlier.is_some_and(|(_, reconciled)| reconciled)));
                    let oldest = model.iter().position(|(_, reconciled)| !reconciled).filter(|_| model.len() > 3);
                    prop_assert_eq!(deletions.note(key, reconciled), oldest.map(|oldest| model.remove(oldest).0));
                    stale.inspect(|&number| deletions.handled(&key, number));
                } else if let Some(number) = deletions.pending(&key) {
                    deletions.handled(&key, number);
                }
                prop_assert!(deletions.pending.len() == model.len() && model.iter().all(|(key, _)| deletions.pending(key).is_some()));
            }
        }
    }
}
