//! Kinds for the simulator. They take any field, and a few field names act out what real kinds do.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use crate::{Answer, CRDS, Key, Kind, LEASES, kind::Version, schema::Schema};

/// A status with this field stands for one that is past etcd's limit.
pub const TOO_LARGE: &str = "tooLarge";
/// A spec with this field is refused, by a rule that quotes its value.
pub const QUOTED: &str = "password";

/// The fields of a spec that behave as Go's `omitempty` has it in a built-in kind: they have a manager, and are not stored
/// while they hold this value.
pub fn blank_fields() -> [(&'static str, Value); 5] {
    [
        ("flag", json!(false)),
        ("count", json!(0)),
        ("text", json!("")),
        ("list", json!([])),
        ("selector", json!({})),
    ]
}

pub fn drop_blank_fields(spec: &mut Value) {
    let (Some(fields), blanks) = (spec.as_object_mut(), blank_fields()) else { return };
    fields.retain(|name, field| !blanks.iter().any(|(blank, value)| name == blank && field == value));
}

/// A selector is one value, as that of a built-in kind is.
pub(crate) fn version(subresources: &[&str]) -> Version {
    static SCHEMA: LazyLock<Arc<Schema>> = LazyLock::new(|| {
        let spec = json!({"properties": {"selector": {"x-kubernetes-map-type": "atomic"}}});
        Schema::of_custom_kind(&json!({"additionalProperties": spec})).unwrap_or_default().into()
    });
    let subresources = subresources.iter().map(ToString::to_string).collect();
    Version { schema: SCHEMA.clone(), subresources, scale: None }
}

/// All that a manager needs besides custom kinds.
pub(crate) fn built_in_kinds() -> &'static [Arc<Kind>] {
    static KINDS: LazyLock<[Arc<Kind>; 3]> = LazyLock::new(|| {
        let kinds = [
            ("apiextensions.k8s.io", CRDS, "CustomResourceDefinition", &["status"][..]),
            ("coordination.k8s.io", LEASES, "Lease", &[]),
            ("events.k8s.io", "events", "Event", &[]),
        ];
        kinds.map(|(group, plural, name, subresources)| {
            Arc::new(Kind {
                group: group.into(),
                plural: plural.into(),
                collection: plural.into(),
                name: name.into(),
                versions: vec!["v1".into()],
                storage: "v1".into(),
                shapes: [("v1".into(), version(subresources))].into(),
                verbs: Kind::verbs_of_custom(false),
                is_namespaced: plural != CRDS,
                is_stand_in: true,
                ..Kind::default()
            })
        })
    });
    &*KINDS
}

pub(crate) fn validate(key: &Key, old: &Value, new: &Value) -> Result<(), Answer> {
    let invalid = || Answer::refusal(422, "Invalid", &key.name);
    if new["status"].get(TOO_LARGE).is_some() {
        return Err(Answer::refusal(500, "", "").saying("etcdserver: request is too large"));
    }
    if let Some(value) = new["spec"].get(QUOTED) {
        return Err(invalid().saying(format!("spec.{QUOTED}: Invalid value: {value}: {value} is too short")));
    }
    // As a CRD's rule `self == oldSelf` has it.
    match [old, new].map(|object| object["spec"].get("frozen")) {
        [Some(old), Some(new)] if old != new => {
            let message = r#"Invalid value: "integer": it is immutable"#;
            Err(invalid().caused_by("FieldValueInvalid", "spec.frozen", message))
        }
        _ => Ok(()),
    }
}
