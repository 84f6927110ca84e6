//! Whether anything has asked for what a pass does: an edit of its owner, or a kind that has come or gone. No I/O and no
//! clock.

use std::collections::BTreeMap;

use serde_json::Value;

/// By watch, how its kind is served. A watch that does not know is left out.
pub(super) type KindStates = BTreeMap<u64, u64>;

/// Learning how a kind is served, as at the start, is no change.
fn differ(before: &KindStates, now: &KindStates) -> bool {
    now.iter().any(|(watch, state)| before.get(watch).is_some_and(|known| known != state))
}

/// Counts how often a controller's declared kinds have come, gone or changed their version.
#[derive(Default)]
pub(super) struct KindChanges {
    last_known: KindStates,
    pub count: u64,
}

impl KindChanges {
    pub fn observe(&mut self, watches: impl IntoIterator<Item = (u64, Option<u64>)>) {
        let or_last = |(watch, state): (u64, Option<u64>)| {
            Some((watch, state.or(self.last_known.get(&watch).copied())?))
        };
        let now = watches.into_iter().filter_map(or_last).collect();
        self.count += u64::from(differ(&self.last_known, &now));
        self.last_known = now;
    }
}

/// What a pass has gone by.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Inputs {
    /// A mark of the owner's spec. `None` stands for an earlier spec that this process has not seen.
    pub spec: Option<u64>,
    /// [`KindChanges::count`].
    pub declared_kinds: u64,
    pub named_kinds: KindStates,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Asker {
    Edit,
    Kind,
    Nobody,
}

impl Inputs {
    /// `self` are those of the last good pass.
    pub fn asker(&self, now: &Self) -> Asker {
        if self.spec != now.spec {
            Asker::Edit
        } else if self.declared_kinds != now.declared_kinds || differ(&self.named_kinds, &now.named_kinds) {
            Asker::Kind
        } else {
            Asker::Nobody
        }
    }

    /// Stands in for the last good pass of an earlier process, of which only the owner's status tells.
    pub fn before_the_start(self, generation: Option<i64>, status: &Value) -> Self {
        let conditions = || status["conditions"].as_array().into_iter().flatten();
        let observed = |part: &Value| part["observedGeneration"].as_i64();
        // Other conditions may be set only now and then, so an old one proves nothing.
        let mut regular = conditions().filter(|condition| condition["type"] == "Ready").chain([status]);
        let is_behind = regular.any(|part| observed(part).is_some())
            && conditions().chain([status]).filter_map(observed).max() < generation;
        Self { spec: self.spec.filter(|_| !is_behind), ..self }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::{Asker::*, *};
    use crate::testing::seeded;

    fn inputs(spec: u64, declared_kinds: u64, named: &[(u64, u64)]) -> Inputs {
        Inputs { spec: Some(spec), declared_kinds, named_kinds: named.iter().copied().collect() }
    }

    #[test]
    fn only_an_edit_or_a_kind_that_comes_or_goes_asks() {
        for (now, expected) in [
            (inputs(1, 0, &[(7, 0)]), Nobody),
            (inputs(2, 1, &[(7, 0)]), Edit),
            (inputs(1, 1, &[(7, 0)]), Kind),
            (inputs(1, 0, &[(7, 1)]), Kind),
            (inputs(1, 0, &[]), Nobody),
            (inputs(1, 0, &[(8, 1)]), Nobody),
        ] {
            assert_eq!(inputs(1, 0, &[(7, 0)]).asker(&now), expected, "{now:?}");
        }
    }

    #[test]
    fn after_a_start_only_a_status_that_is_behind_shows_an_edit() {
        let condition = |type_, generation| json!({"type": type_, "observedGeneration": generation});
        for (status, expected) in [
            (json!(null), Nobody),
            (json!({"observedGeneration": 3}), Nobody),
            (json!({"observedGeneration": 2}), Edit),
            (json!({"conditions": [condition("Ready", 2)]}), Edit),
            (json!({"conditions": [condition("Rare", 1)]}), Nobody),
            (json!({"conditions": [condition("Ready", 2), condition("Other", 3)]}), Nobody),
            (json!({"conditions": [{"type": "Ready"}]}), Nobody),
        ] {
            let now = inputs(1, 0, &[]);
            assert_eq!(now.clone().before_the_start(Some(3), &status).asker(&now), expected, "{status}");
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn spells_in_which_a_kind_is_not_known_are_no_changes(states in prop::collection::vec(prop::option::of(0..3u64), 0..20)) {
            let mut changes = KindChanges::default();
            states.iter().for_each(|&state| changes.observe([(1, state), (2, Some(0))]));
            let mut known = Vec::from_iter(states.into_iter().flatten());
            known.dedup();
            prop_assert_eq!(changes.count as usize, known.len().saturating_sub(1));
        }
    }
}
