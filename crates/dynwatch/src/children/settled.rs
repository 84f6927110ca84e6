//! What a child was when an apply last found or left it as wanted. No I/O and no clock.
//!
//! While that holds for the child's present state, the same apply would do nothing. So it need not be worked through, and
//! the event of that state need not cause a pass.

use super::decide::LastApply;
use crate::object::{Digest, Receipt, Record, hash};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settled {
    child: u64,
    /// A hash of the body, and of all else that decides what is sent.
    pub(super) request: u64,
    state: Receipt,
    /// Unknown if no other state will do.
    our_fields: Digest,
    surroundings: u64,
    /// The apply goes by more than the digest of our fields covers.
    reads_values: bool,
    /// The apply has changed the child.
    is_written: bool,
}

/// Another watch of the same object has not shown the write.
fn id(watch: u64, child: &Record) -> u64 {
    hash(&(watch, child.namespace(), child.name()))
}

/// All that an apply goes by, besides our fields.
fn surroundings(child: &Record, reads_values: bool) -> u64 {
    let values = child.appliers().source().filter(|_| reads_values);
    let owners = Vec::from_iter(child.owners());
    hash(&(child.uid(), owners, child.orders(), child.is_deleting(), child.appliers().is_untidy(), values))
}

/// How an apply has come by its child.
pub(super) struct Finding<'a> {
    pub watch: u64,
    pub request: u64,
    /// `None` for a child that is made once.
    pub last: Option<LastApply>,
    pub manager: &'a str,
    pub is_written: bool,
    pub is_metadata_only: bool,
}

impl Settled {
    pub(super) fn new(child: &Record, finding: &Finding<'_>) -> Self {
        let reads_values = finding.last.is_none_or(LastApply::has_blanks);
        let is_reliable = !(child.is_deleting()
            || child.appliers().is_untidy()
            || (reads_values && finding.is_metadata_only));
        Self {
            child: id(finding.watch, child),
            request: finding.request,
            state: Receipt::ignoring_status(child),
            our_fields: child
                .appliers()
                .digest(finding.manager)
                .filter(|_| is_reliable)
                .unwrap_or(Digest::UNKNOWN),
            surroundings: surroundings(child, reads_values),
            reads_values,
            is_written: finding.is_written,
        }
    }

    /// Whether this is the state that the apply has written.
    pub fn is_echo(&self, child: &Record) -> bool {
        self.is_written && self.state == Receipt::ignoring_status(child)
    }

    pub fn holds_for(&self, child: &Record) -> bool {
        let is_alike = || {
            self.our_fields.is_known()
                && child.appliers().has(self.our_fields)
                && self.surroundings == surroundings(child, self.reads_values)
        };
        self.state == Receipt::ignoring_status(child) || is_alike()
    }

    /// For an apply that has found it to hold.
    pub(super) fn found_again(self, child: &Record) -> Self {
        Self { state: Receipt::ignoring_status(child), is_written: false, ..self }
    }
}

/// Those of one owner's last whole pass.
#[derive(Default)]
pub(super) struct SettledChildren(Box<[Settled]>);

impl SettledChildren {
    /// A child that was applied twice is left out, since the two may undo each other.
    pub fn new(mut all: Vec<Settled>) -> Self {
        all.sort_unstable_by_key(|settled| settled.child);
        let same_child = all.chunk_by(|a, b| a.child == b.child);
        Self(same_child.filter(|applies| applies.len() == 1).flatten().copied().collect())
    }

    pub fn of(&self, watch: u64, child: &Record) -> Option<Settled> {
        Some(self.0[self.0.binary_search_by_key(&id(watch, child), |settled| settled.child).ok()?])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        children::{
            decide::Wanted,
            samples::{applied, author, deleting, with},
        },
        testing::{record, seeded, widgets},
    };

    /// Each with whether it matters to an apply, and to one that is made once.
    fn changes() -> Vec<(Value, bool, bool)> {
        vec![
            (json!({"status": {"phase": "Up"}}), false, false),
            (json!({"spec": {"theirs": 1}}), false, true),
            (json!({"metadata": {"labels": {"theirs": "1"}}}), false, true),
            (json!({"spec": {"size": 2}}), true, true),
            (json!({"metadata": {"managedFields": null}}), true, true),
            (json!({"metadata": {"ownerReferences": null}}), true, true),
            (json!({"metadata": {"uid": "namesake"}}), true, true),
            (json!({"metadata": {"annotations": {"dynwatch/keep": "true"}}}), true, true),
            (json!({"metadata": deleting("a/b")}), true, true),
        ]
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn it_holds_until_something_changes_that_the_apply_goes_by(
            changes in prop::sample::subsequence(changes(), 0..4),
            is_once: bool,
            // A restore of etcd can give another state the same.
            version in "[12]",
        ) {
            let before = with(applied(json!({"size": 1}), 1), json!({"status": {}}));
            let manager = author().field_manager;
            let (child, served) = (record(&before), widgets("v1"));
            let last = LastApply::new(&Wanted::new(&json!({"spec": {"size": 1}}), None, &manager, &served), &child, &child);
            let finding = Finding { watch: 7, request: 0, last: (!is_once).then_some(last), manager: &manager, is_written: true, is_metadata_only: false };
            let all = SettledChildren::new(vec![Settled::new(&child, &finding)]);
            let settled = all.of(7, &child).unwrap();
            prop_assert!(all.of(8, &child).is_none());

            let matters = changes.iter().any(|(_, to_apply, to_once)| if is_once { *to_once } else { *to_apply });
            let after = changes.into_iter().map(|(change, ..)| change).fold(before, with);
            let at = |version: &str| record(&with(after.clone(), json!({"metadata": {"resourceVersion": version}})));
            prop_assert_eq!(settled.holds_for(&at(&version)), !matters);
            prop_assert!(settled.is_echo(&child) && !settled.is_echo(&at("2")) && !settled.found_again(&child).is_echo(&child));
        }
    }
}
