use proptest::prelude::*;
use serde_json::json;

use super::{ApplyStep::*, Look::*, *};
use crate::{
    Key,
    children::{
        Relation,
        samples::{applied, author, body, deleting, owner, with},
    },
    testing::{record, seeded, widgets},
};

#[derive(Clone)]
struct Case {
    spec: Value,
    owner: Value,
    adopts: bool,
    may_replace: bool,
    is_kind_terminating: bool,
    has_cleanup: bool,
    /// What the last apply of the same body has left.
    left: Option<Value>,
}

fn case(spec: Value) -> Case {
    Case {
        spec,
        owner: json!({}),
        adopts: false,
        may_replace: false,
        is_kind_terminating: false,
        has_cleanup: false,
        left: None,
    }
}

impl Case {
    fn with_terms<T>(&self, ask: impl FnOnce(&Terms<'_>) -> T) -> T {
        let author = author();
        let owner = owner(self.owner.clone());
        let tie = Tie::new(&author, Some(&owner), Relation::Controlled, self.adopts, "ns");
        let Self { may_replace, is_kind_terminating, has_cleanup, .. } = *self;
        ask(&Terms { tie: &tie, may_replace, is_kind_terminating, has_cleanup })
    }

    fn step(&self, found: Option<&Value>, look: Look) -> ApplyStep {
        let body = body(self.spec.clone());
        let served = widgets("v1");
        let wanted = Wanted::new(&body, None, "m/c", &served);
        let last = self.left.as_ref().map(record).map(|left| LastApply::new(&wanted, &left, &left));
        self.with_terms(|terms| decide(&wanted, terms, found.map(record).as_ref(), look, last))
    }
}

#[test]
fn a_missing_child_is_created_unless_its_kind_or_its_owner_is_going() {
    let plain = case(json!({"size": 1}));
    let going = |finalizer, has_cleanup| Case { owner: deleting(finalizer), has_cleanup, ..plain.clone() };
    for (case, refusal) in [
        (plain.clone(), None),
        (Case { is_kind_terminating: true, ..plain.clone() }, Some(Refusal::KindTerminating)),
        (going("a/b", false), Some(Refusal::OwnerDeleting)),
        (going("a/b", true), None),
        (going(FOREGROUND, true), Some(Refusal::CollectorAtWork)),
    ] {
        // The cache alone is no reason to refuse.
        assert_eq!(case.step(None, CachedWhole), if refusal.is_some() { Read } else { Create });
        assert_eq!(case.step(None, Server), refusal.map_or(Create, Refuse));
    }
}

#[test]
fn an_existing_object_is_skipped_read_patched_or_refused() {
    let plain = case(json!({"size": 1}));
    let adopting = Case { adopts: true, ..plain.clone() };
    let replacing = Case { may_replace: true, ..plain.clone() };
    let same = applied(json!({"size": 1}), 1);
    let other = applied(json!({"size": 2}), 1);
    let changed = |object: &Value, metadata| with(object.clone(), json!({"metadata": metadata}));
    let foreign =
        changed(&other, json!({"ownerReferences": null, "annotations": null, "managedFields": null}));
    let rival = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    let not_ours = |error| Refuse(Refusal::NotOurs(error));
    let child = || Key::new("ns", "child");
    for (case, found, look, expected) in [
        (&plain, same.clone(), CachedWhole, Confirm),
        (&plain, with(same.clone(), json!({"spec": {"theirs": 1}})), CachedWhole, Confirm),
        (&plain, other.clone(), CachedWhole, Patch),
        (
            &Case { left: Some(same.clone()), ..plain.clone() },
            applied(json!({"size": 2}), 2),
            CachedTrimmed,
            Patch,
        ),
        (&plain, other.clone(), CachedMetadata, Read),
        (&plain, changed(&same, json!({"ownerReferences": null})), CachedWhole, Patch),
        (
            &plain,
            foreign.clone(),
            CachedWhole,
            not_ours(OwnershipError::NotAdopted { child: child(), kind: "Widget".into() }),
        ),
        (&adopting, foreign.clone(), CachedWhole, Patch),
        (
            &adopting,
            changed(&foreign, deleting("a/b")),
            Server,
            not_ours(OwnershipError::Deleting { child: child() }),
        ),
        (
            &adopting,
            changed(&foreign, json!({"ownerReferences": [rival]})),
            Server,
            not_ours(OwnershipError::AlreadyControlled { child: child(), controller: "Pod p".into() }),
        ),
        (&plain, changed(&same, deleting("a/b")), CachedWhole, Confirm),
        (&replacing, changed(&same, deleting("a/b")), CachedWhole, Refuse(Refusal::OldOneLingers)),
    ] {
        assert_eq!(case.step(Some(&found), look), expected, "{found}");
    }
}

#[test]
fn another_state_under_the_version_of_our_write_is_patched() {
    let left = applied(json!({"size": 1}), 1);
    let case = Case { left: Some(left.clone()), ..case(json!({"size": 1})) };
    assert_eq!(case.step(Some(&left), CachedWhole), Skip);
    for restored in
        [applied(json!({"size": 2}), 1), with(left, json!({"metadata": {"ownerReferences": null}}))]
    {
        assert_eq!(case.step(Some(&restored), CachedWhole), Patch, "{restored}");
    }
}

#[test]
fn after_a_restart_a_body_that_the_object_may_have_come_from_is_tried() {
    let stored = applied(json!({"list": [{"a": 1, "default": 1}]}), 1);
    for (spec, look, expected) in [
        (json!({"list": [{"a": 1}]}), CachedWhole, Try),
        (json!({"list": [{"a": 1}]}), CachedTrimmed, Read),
        (json!({"list": [{"a": 1, "default": 1}], "off": false}), Server, Try),
        (json!({"list": [{"a": 2}]}), CachedWhole, Patch),
        (json!({"list": [{"a": 1}], "new": 1}), CachedWhole, Patch),
    ] {
        assert_eq!(case(spec.clone()).step(Some(&stored), look), expected, "{spec}");
    }
}

/// As a server stores a built-in kind: without zeros, and with other numbers normalised.
fn as_stored(spec: &Value) -> Value {
    let fields = spec.as_object().unwrap().iter().filter(|(_, value)| **value != 0);
    Value::from_iter(fields.map(|(name, value)| (name.clone(), json!(value.as_u64().unwrap().min(2)))))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn an_apply_is_skipped_exactly_while_no_field_of_its_body_has_changed(
        spec in prop::collection::btree_map("[abc]", 0..4u8, 1..4),
        field in "[abcd]",
        is_trimmed: bool,
    ) {
        let stored = as_stored(&json!(spec));
        let case = Case { left: Some(applied(stored.clone(), 1)), ..case(json!(spec)) };
        let settled = |found: &Value| match case.step(Some(found), if is_trimmed { CachedTrimmed } else { CachedWhole }) {
            Read => case.step(Some(found), Server),
            step => step,
        };
        prop_assert_eq!(settled(&applied(stored.clone(), 1)), Skip);

        // Someone sets a field, and so takes it from us.
        let edited = with(applied(with(stored, json!({&field: null})), 2), json!({"spec": {&field: 9}}));
        let expected = || if spec.contains_key(&field) { Patch } else { Skip };
        prop_assert_eq!(settled(&edited), expected());
        let after_restart = Case { left: None, ..case.clone() }.step(Some(&edited), CachedWhole);
        prop_assert!(matches!(after_restart, Patch | Try) || (after_restart, expected()) == (Confirm, Skip));
    }
}
