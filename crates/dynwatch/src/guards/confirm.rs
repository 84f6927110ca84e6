//! What a confirmation releases. No I/O and no clock.

use std::collections::{BTreeSet, VecDeque};

use crate::object::stable_hash;

/// A command that someone has just copied must still work after more has been held.
const REMEMBERED: usize = 4;

/// The last sets of holds that people were asked to confirm, each under its digest. The newest is first.
#[derive(Default)]
pub(super) struct Offers(VecDeque<(String, BTreeSet<u64>)>);

impl Offers {
    /// Gives the digest that confirms `held`, and whether it is new. It stays the same while the set only shrinks.
    pub fn make(&mut self, held: BTreeSet<u64>) -> (String, bool) {
        if let Some((digest, _)) = self.0.front().filter(|(_, offered)| held.is_subset(offered)) {
            return (digest.clone(), false);
        }
        let ids = String::from_iter(held.iter().map(|id| format!("{id:016x}")));
        let digest = format!("{:016x}", stable_hash(&ids));
        self.0.push_front((digest.clone(), held));
        self.0.truncate(REMEMBERED);
        (digest, true)
    }

    pub fn newest(&self) -> Option<&str> {
        self.0.front().map(|(digest, _)| digest.as_str())
    }

    pub fn is_released(&self, id: u64, confirmation: Option<&str>) -> bool {
        let is_confirmed =
            |digest: &str| confirmation.is_some_and(|given| given.trim().eq_ignore_ascii_case(digest));
        self.0.iter().any(|(digest, offered)| is_confirmed(digest) && offered.contains(&id))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_digest_is_the_same_in_each_process_and_outlasts_a_shrinking_set() {
        let mut offers = Offers::default();
        let (digest, is_new) = offers.make([1, 2].into());
        assert_eq!((digest.as_str(), is_new), ("dc3014c4b6d617cc", true));
        assert_eq!(offers.make([2].into()), (digest.clone(), false));
        assert!(offers.make([2, 3].into()).1);
        let typed = format!(" {}", digest.to_uppercase());
        assert_eq!([2, 3].map(|id| offers.is_released(id, Some(&typed))), [true, false]);
        assert!(!offers.is_released(2, None) && !offers.is_released(2, Some("true")));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_confirmation_releases_what_was_shown_with_it_and_nothing_newer(
            sets in prop::collection::vec(prop::collection::btree_set(0..6u64, 1..5), 1..10),
        ) {
            let mut offers = Offers::default();
            let mut shown = std::collections::BTreeMap::new();
            for held in sets {
                let (digest, _) = offers.make(held.clone());
                prop_assert!(held.iter().all(|&id| offers.is_released(id, Some(&digest))));
                shown.entry(digest).or_insert(held);
                for (digest, first) in &shown {
                    prop_assert!((0..6).all(|id| first.contains(&id) || !offers.is_released(id, Some(digest))));
                }
            }
        }
    }
}
