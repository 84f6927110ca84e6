//! What to send for a draft, given the stored status. No I/O and no clock.
//!
//! A manager's apply erases whatever it applied before and leaves out now. So fields and conditions that the pass did
//! not set are sent again, and `managedFields` tells which those are.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::draft::{CONDITIONS, Draft, conditions, fields};
use crate::object::{
    ManagedFields,
    managed::{extract, is_subset},
};

#[derive(Debug, PartialEq)]
pub(super) enum StatusStep {
    Skip,
    /// This merge patch comes first. An apply would leave the conditions that another manager holds, such as an operator
    /// that ours has replaced.
    RemoveConditions(Value),
    /// Likewise for [`leftovers`](super::leftovers).
    RemoveLeftovers(Value),
    Apply(Value),
}

/// By a status from the cache, which has no `managedFields`. `None` if it takes those to tell.
pub(super) fn by_cache(draft: &Draft, cached: &Value, now: Timestamp) -> Option<StatusStep> {
    if let Some(removal) = removal(draft, cached) {
        return Some(removal);
    }
    let with_all = draft.over(cached, cached, now);
    if with_all == *cached || draft.is_empty() {
        return Some(StatusStep::Skip);
    }
    let alone = draft.over(cached, &Value::Null, now);
    let covers_all =
        conditions(&alone).len() == conditions(&with_all).len() && fields(&alone) == fields(&with_all);
    let may_leave_some = draft.fields.is_some() && lacks_a_field(&alone, cached);
    (covers_all && !may_leave_some && !is_subset(&alone, cached)).then_some(StatusStep::Apply(alone))
}

fn lacks_a_field(wanted: &Value, stored: &Value) -> bool {
    let lacks =
        |(name, field): (&String, &Value)| wanted.get(name).is_none_or(|ours| lacks_a_field(ours, field));
    stored.as_object().is_some_and(|fields| fields.iter().any(lacks))
}

/// By the whole object.
pub(super) fn by_object(draft: &Draft, object: &Value, manager: &str, now: Timestamp) -> StatusStep {
    removal(draft, &object["status"]).unwrap_or_else(|| {
        let carried = to_carry(object, manager);
        let status = draft.over(&object["status"], &carried, now);
        if status == carried { StatusStep::Skip } else { StatusStep::Apply(status) }
    })
}

fn removal(draft: &Draft, stored: &Value) -> Option<StatusStep> {
    let (removed, kept): (Vec<_>, Vec<_>) =
        conditions(stored).iter().partition(|condition| draft.removes(condition));
    // An empty list stays, since the schema may require one.
    (!removed.is_empty()).then(|| StatusStep::RemoveConditions(json!({CONDITIONS: kept})))
}

/// What this manager has to send again so that nothing is lost.
fn to_carry(object: &Value, manager: &str) -> Value {
    let managed = ManagedFields::of(object);
    let set = managed.applied_by(manager, "status");
    let mut ours = set.map_or(json!({}), |set| extract(object, set)["status"].take());
    // Without `x-kubernetes-list-type: map`, the list is one value, and holds the others' conditions too.
    let mut lists = managed.sets().filter_map(|set| set["f:status"]["f:conditions"].as_object());
    let is_by_type = lists.any(|list| list.keys().any(|step| step.starts_with("k:")));
    if !is_by_type && !conditions(&object["status"]).is_empty() {
        ours = Value::Object(fields(&ours));
        ours[CONDITIONS] = object["status"][CONDITIONS].clone();
    }
    ours
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::{StatusStep::*, *};
    use crate::testing::seeded;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// By name, a value and whether it is ours. A name in capitals is the type of a condition.
    type Parts = BTreeMap<String, (u8, bool)>;

    fn is_condition(name: &str) -> bool {
        name.starts_with(char::is_uppercase)
    }

    /// As in `a=1 B=2 theirs:c=3`.
    fn parts(text: &str) -> Parts {
        let part = |word: &str| {
            let (name, value) = word.trim_start_matches("theirs:").split_once('=').unwrap();
            (name.into(), (value.parse().unwrap(), !word.starts_with("theirs:")))
        };
        text.split_whitespace().map(part).collect()
    }

    fn status(parts: &Parts) -> Value {
        let mut status = json!({});
        let mut list = Vec::new();
        for (name, (value, _)) in parts {
            match is_condition(name) {
                true => list.push(
                    json!({"type": name, "status": value, "lastTransitionTime": "1970-01-01T00:00:00Z"}),
                ),
                false => status[name] = json!(value),
            }
        }
        if !list.is_empty() {
            status[CONDITIONS] = list.into();
        }
        status
    }

    fn object(parts: &Parts) -> Value {
        let entry = |(manager, is_ours)| {
            let mut set = json!({".": {}});
            for name in parts.keys().filter(|name| parts[*name].1 == is_ours) {
                match is_condition(name) {
                    true => set["f:conditions"][format!("k:{}", json!({"type": name}))] = json!({}),
                    false => set[format!("f:{name}")] = json!({}),
                }
            }
            json!({"manager": manager, "operation": "Apply", "subresource": "status", "fieldsV1": {"f:status": set}})
        };
        json!({"metadata": {"managedFields": ([("us", true), ("them", false)].map(entry))}, "status": status(parts)})
    }

    fn draft(set: &Parts, removed: Option<&str>) -> Draft {
        let mut draft = Draft::default();
        draft.set_fields(&status(set));
        draft.fields.take_if(|fields| fields.is_empty());
        removed.into_iter().for_each(|type_| draft.remove_condition(type_.into()));
        draft
    }

    #[test]
    fn each_case_has_its_step() {
        let apply = |text| Apply(status(&parts(text)));
        for (stored, set, removed, is_cache_enough, expected) in [
            ("", "a=1 A=1", None, true, apply("a=1 A=1")),
            ("a=1 A=1", "a=1 A=1", None, true, Skip),
            ("a=1 A=1", "A=2", None, false, apply("a=1 A=2")),
            ("a=1 b=1", "a=1", None, false, apply("a=1")),
            ("a=1 b=1", "a=2", None, false, apply("a=2")),
            ("a=1 theirs:b=1", "a=1", None, false, Skip),
            ("A=1 B=1 theirs:C=1", "A=2", None, false, apply("A=2 B=1")),
            ("A=1 theirs:B=1", "A=2", Some("B"), true, RemoveConditions(status(&parts("A=1")))),
            ("A=1", "", Some("B"), true, Skip),
        ] {
            let draft = draft(&parts(set), removed);
            let object = object(&parts(stored));
            assert_eq!(by_object(&draft, &object, "us", NOW), expected, "{set} over {stored}");
            let quick = by_cache(&draft, &object["status"], NOW);
            assert_eq!(quick, is_cache_enough.then_some(expected), "{set} over {stored}");
        }
    }

    #[test]
    fn a_list_that_is_one_value_is_sent_with_the_others_conditions() {
        let mut object = object(&parts("theirs:B=1"));
        object["metadata"]["managedFields"][1]["fieldsV1"]["f:status"]["f:conditions"] = json!({});
        let Apply(sent) = by_object(&draft(&parts("A=1"), None), &object, "us", NOW) else { panic!() };
        assert_eq!(Vec::from_iter(conditions(&sent).iter().map(|one| &one["type"])), ["B", "A"]);
    }

    /// As a server would.
    fn carry_out(step: StatusStep, stored: &mut Parts) {
        let values = |status: &Value| {
            let listed = conditions(status)
                .iter()
                .map(|one| (one["type"].as_str().unwrap().into(), one["status"].clone()));
            let all = fields(status).into_iter().chain(listed);
            Parts::from_iter(all.map(|(name, value)| (name, (value.as_u64().unwrap() as u8, true))))
        };
        match step {
            Skip | RemoveLeftovers(_) => {}
            RemoveConditions(left) => {
                stored.retain(|name, _| !is_condition(name) || values(&left).contains_key(name))
            }
            Apply(sent) => {
                stored.retain(|_, (_, is_ours)| !*is_ours);
                stored.extend(values(&sent));
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn what_was_set_is_stored_nothing_else_is_lost_and_then_nothing_is_sent(
            before in prop::collection::btree_map("[abcABC]", (0..2u8, any::<bool>()), 0..6),
            set in prop::collection::btree_map("[abcAB]", (0..2u8, Just(true)), 0..4),
            removed in prop::option::of(Just("C")),
        ) {
            let draft = draft(&set, removed);
            let decide = |stored: &Parts| {
                by_cache(&draft, &status(stored), NOW).unwrap_or_else(|| by_object(&draft, &object(stored), "us", NOW))
            };
            let mut stored = before.clone();
            for _ in 0..2 {
                carry_out(decide(&stored), &mut stored);
            }
            prop_assert_eq!(decide(&stored), Skip);
            let mut expected = before;
            expected.retain(|name, (_, is_ours)| match is_condition(name) {
                true => Some(name.as_str()) != removed,
                false => !*is_ours || draft.fields.is_none(),
            });
            expected.extend(set);
            prop_assert_eq!(status(&stored), status(&expected));
        }
    }
}
