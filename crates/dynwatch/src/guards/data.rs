//! Whether deleting a child would destroy what no pass can make again. No I/O and no clock.

use serde_json::Value;

use crate::object::{ManagedFields, Record};

/// On a Secret or a ConfigMap, says how it may have come by data that the operator does not have.
pub(crate) const ORIGIN: &str = "dynwatch/data";
pub(crate) const MADE_ONCE: &str = "once";
pub(crate) const ADOPTED: &str = "adopted";

pub(crate) fn has_keys(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("", "Secret" | "ConfigMap"))
}

/// `None` if it takes the whole object to tell. An adopted child has no annotation until we have applied it.
pub(super) fn by_metadata(child: &Record, has_applied: bool) -> Option<bool> {
    match (child.group(), child.kind()) {
        ("", "PersistentVolumeClaim" | "PersistentVolume" | "Namespace")
        | ("apiextensions.k8s.io", "CustomResourceDefinition") => Some(true),
        (group, kind) if has_keys(group, kind) && (!has_applied || child.annotation(ORIGIN).is_some()) => {
            None
        }
        _ => Some(false),
    }
}

/// `managers` are the names under which we may have applied it.
pub(super) fn by_object(stored: &Value, managers: [&str; 2]) -> bool {
    let is_adopted = stored["metadata"]["annotations"][ORIGIN] != MADE_ONCE;
    let sets = managers.map(|manager| ManagedFields::of(stored).applied_by(manager, ""));
    ["data", "binaryData"].into_iter().any(|field| {
        let is_ours = |key| {
            sets.iter().flatten().any(|set| set[format!("f:{field}")].get(format!("f:{key}")).is_some())
        };
        stored[field].as_object().into_iter().flatten().any(|(key, _)| !(is_adopted && is_ours(key)))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{
        object::Scanner,
        testing::{seeded, widgets},
        values::served::Served,
    };

    #[test]
    fn volumes_namespaces_and_crds_are_data_and_marked_secrets_may_be() {
        for (group, kind, origin, expected) in [
            ("", "PersistentVolumeClaim", None, Some(true)),
            ("", "PersistentVolume", None, Some(true)),
            ("", "Namespace", None, Some(true)),
            ("apiextensions.k8s.io", "CustomResourceDefinition", None, Some(true)),
            ("example.com", "Namespace", None, Some(false)),
            ("", "Secret", None, Some(false)),
            ("", "Secret", Some(MADE_ONCE), None),
            ("", "ConfigMap", Some(ADOPTED), None),
            ("", "Service", Some(ADOPTED), Some(false)),
        ] {
            let served = Served { group: group.into(), kind: kind.into(), ..widgets("v1") };
            let annotations = Value::from_iter(origin.map(|origin| (ORIGIN, origin)));
            let object = json!({"metadata": {"name": "a", "uid": "a", "resourceVersion": "1", "annotations": annotations}});
            let child = Scanner::new(&served, false).object(object.to_string().as_bytes()).unwrap();
            assert_eq!(by_metadata(&child, true), expected, "{kind}.{group} {origin:?}");
            assert_eq!(by_metadata(&child, false).is_none(), has_keys(group, kind));
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn all_keys_count_if_it_was_made_once_and_others_keys_if_it_was_adopted(
            keys in prop::collection::btree_map("[a-d]", any::<bool>(), 0..4),
            field in prop::sample::select(&["data", "binaryData"]),
            is_adopted: bool,
        ) {
            let entry = |manager, is_ours| {
                let held = keys.iter().filter(|(_, ours)| **ours == is_ours).map(|(key, _)| (format!("f:{key}"), json!({})));
                json!({"manager": manager, "operation": "Apply", "fieldsV1": {format!("f:{field}"): Value::from_iter(held)}})
            };
            let annotations = json!({ORIGIN: if is_adopted { ADOPTED } else { MADE_ONCE }});
            let metadata = json!({"annotations": annotations, "managedFields": [entry("us", true), entry("them", false)]});
            let stored = json!({"metadata": metadata, field: Value::from_iter(keys.keys().map(|key| (key, "x")))});
            prop_assert_eq!(by_object(&stored, ["other", "us"]), keys.values().any(|is_ours| !(is_adopted && *is_ours)));
        }
    }
}
