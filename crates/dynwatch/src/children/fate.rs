//! Which children are deleted, by pruning or with their owner. No I/O and no clock.

use super::{Declared, ownership::names_another_child};
use crate::{
    object::{Link, Record, Tripwire},
    request::Author,
};

/// The finalizers by which a delete says what is to become of the children.
const ORPHAN: &str = "orphan";
pub(super) const FOREGROUND: &str = "foregroundDeletion";

/// How an owner is being deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cascade {
    Background,
    Foreground,
    Orphan,
}

impl Cascade {
    /// While the owner has the finalizer for it.
    pub fn shown_by(owner: &Record) -> Option<Self> {
        let all = [(ORPHAN, Self::Orphan), (FOREGROUND, Self::Foreground)];
        all.into_iter().find(|(finalizer, _)| owner.is_deleting_with(finalizer)).map(|(_, cascade)| cascade)
    }

    /// `seen` is what an earlier state of the owner has shown.
    pub fn of(owner: &Record, seen: Option<Self>) -> Self {
        match owner.appliers().tripwire() {
            // No later delete takes that back.
            Tripwire::Tripped => Self::Orphan,
            _ => Self::shown_by(owner).or(seen).unwrap_or(Self::Background),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Stays,
    /// It stays, since it is marked to be kept.
    Kept,
    /// It stays, since it has our mark and we have never applied it.
    CopyOfApplied,
    /// It stays, since its annotations are meant for another object.
    CopyOfAdopted,
    /// It stays, since the controller never deletes its kind.
    Undeletable,
    /// It is being deleted already.
    Going,
    Delete,
    Disown,
}

impl Fate {
    pub fn within(self, declared: &Declared, child: &Record) -> Self {
        let is_barred =
            self == Self::Delete && declared.check_deletable(child.group(), child.kind()).is_err();
        if is_barred { Self::Undeletable } else { self }
    }
}

/// For an object that names the pass's object as its controller.
pub(super) fn when_pruning(child: &Record, is_wanted: bool, author: &Author) -> Fate {
    match child {
        _ if child.is_deleting() => Fate::Going,
        _ if is_wanted || author.has_marked(child) != Some(true) => Fate::Stays,
        _ if !author.has_applied(child) => Fate::CopyOfApplied,
        _ if child.is_kept() => Fate::Kept,
        _ => Fate::Delete,
    }
}

/// Likewise, when that is being deleted. Children with a reference are left to the garbage collector.
pub(super) fn with_owner(child: &Record, cascade: Cascade, author: &Author) -> Fate {
    match author.has_marked(child) {
        _ if !is_our_annotated(child, author) => Fate::Stays,
        Some(_) if !author.has_applied(child) => Fate::CopyOfApplied,
        None if names_another_child(child) => Fate::CopyOfAdopted,
        _ if child.is_deleting() => Fate::Going,
        _ if cascade == Cascade::Orphan => Fate::Disown,
        _ if child.is_kept() => Fate::Kept,
        _ => Fate::Delete,
    }
}

pub(super) fn is_our_annotated(child: &Record, author: &Author) -> bool {
    child.controller().is_some_and(|owner| owner.link == Link::Annotation)
        && author.has_marked(child) != Some(false)
}

/// Whether a pass that has judged by one state of the owner would judge alike by the other.
pub(super) fn is_same_owner(first: &Record, second: &Record) -> bool {
    // By content, since resourceVersions repeat after a restore of etcd. The pass may have been shown an unsent status.
    first.resource_version() == second.resource_version() && first.is_alike_but_for_status(second)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::{Fate::*, *};
    use crate::children::history::{ChildId, WantedChildren};
    use crate::{
        children::samples::{applied, author, deleting, owner, with},
        testing::{record, seeded},
    };

    /// A child that we have applied, with these changes of its metadata.
    fn child(changes: &[&str]) -> Record {
        let change = |name: &&str| match *name {
            "annotated" => json!({"ownerReferences": null, "annotations": {
                "operator-sdk/primary-resource": "ns/owner", "operator-sdk/primary-resource-type": "Widget.example.com",
            }}),
            "never applied" => json!({"managedFields": null}),
            "unmarked" => json!({"annotations": {"dynwatch/applied-by": null}}),
            "another's mark" => json!({"annotations": {"dynwatch/applied-by": "m/other"}}),
            "another's name" => json!({"annotations": {"dynwatch/child": "ns/other"}}),
            "deleting" => deleting("a/b"),
            "keep" => json!({"annotations": {"helm.sh/resource-policy": "keep"}}),
            "new UID" => json!({"uid": "new"}),
            "new name" => json!({"name": "new"}),
            _ => unreachable!(),
        };
        let patches = changes.iter().map(|name| json!({"metadata": change(name)}));
        record(&patches.fold(applied(json!({"size": 1}), 1), with))
    }

    #[test]
    fn each_child_has_its_fate() {
        for (changes, if_pruned, if_owner_goes, if_orphaned) in [
            (&[][..], Delete, Stays, Stays),
            (&["annotated"], Delete, Delete, Disown),
            (&["annotated", "keep"], Kept, Kept, Disown),
            (&["annotated", "deleting"], Going, Going, Going),
            (&["annotated", "never applied"], CopyOfApplied, CopyOfApplied, CopyOfApplied),
            (&["annotated", "another's mark"], Stays, Stays, Stays),
            (&["annotated", "never applied", "unmarked"], Stays, Delete, Disown),
            (
                &["annotated", "never applied", "unmarked", "another's name"],
                Stays,
                CopyOfAdopted,
                CopyOfAdopted,
            ),
        ] {
            let child = child(changes);
            assert_eq!(when_pruning(&child, false, &author()), if_pruned, "{changes:?}");
            assert_eq!(with_owner(&child, Cascade::Background, &author()), if_owner_goes, "{changes:?}");
            assert_eq!(with_owner(&child, Cascade::Orphan, &author()), if_orphaned, "{changes:?}");
        }
    }

    #[test]
    fn an_orphaning_is_known_by_the_finalizer_the_memory_or_the_tripwire() {
        let entry = json!({"manager": "dynwatch/orphan-tripwire", "operation": "Apply", "fieldsV1": {}});
        let tripped = with(deleting(FOREGROUND), json!({"managedFields": [entry]}));
        for (metadata, seen, expected) in [
            (deleting("a/b"), None, Cascade::Background),
            (deleting(ORPHAN), None, Cascade::Orphan),
            (deleting(FOREGROUND), None, Cascade::Foreground),
            (deleting("a/b"), Some(Cascade::Orphan), Cascade::Orphan),
            (tripped, Some(Cascade::Foreground), Cascade::Orphan),
        ] {
            assert_eq!(Cascade::of(&owner(metadata.clone()), seen), expected, "{metadata}");
        }
    }

    const CHANGES: [&str; 8] = [
        "annotated",
        "never applied",
        "unmarked",
        "another's mark",
        "deleting",
        "keep",
        "new UID",
        "new name",
    ];

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn only_what_we_have_applied_and_no_longer_want_is_pruned(
            changes in prop::sample::subsequence(&CHANGES, 0..4),
            is_kept: bool,
        ) {
            let mut wanted = WantedChildren::default();
            if is_kept {
                wanted.keep(&child(&[]), "owner");
            }
            let is_another_object = changes.contains(&"new UID") && changes.contains(&"new name");
            let is_ours = !CHANGES[1..6].iter().any(|change| changes.contains(change));
            let is_pruned = when_pruning(&child(&changes), wanted.has(&child(&changes), &ChildId::of(&child(&changes)), ""), &author()) == Delete;
            prop_assert_eq!(is_pruned, is_ours && (!is_kept || is_another_object));
        }
    }
}
