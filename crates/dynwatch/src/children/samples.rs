//! Owners and children for the tests of decisions.

use serde_json::{Value, json};

use crate::{object::Record, request::Author, testing::record};

pub fn author() -> Author {
    Author::new("m", "c", "c", None)
}

pub fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub fn owner(metadata: Value) -> Record {
    let plain =
        json!({"metadata": {"namespace": "ns", "name": "owner", "uid": "owner", "resourceVersion": "1"}});
    record(&with(plain, json!({"metadata": metadata})))
}

pub fn deleting(finalizer: &str) -> Value {
    json!({"deletionTimestamp": "2020-01-01T00:00:00Z", "finalizers": [finalizer]})
}

/// What [`author`] applies for the plain [`owner`].
pub fn body(spec: Value) -> Value {
    let reference = json!({
        "apiVersion": "example.com/v1", "kind": "Widget", "name": "owner", "uid": "owner",
        "controller": true, "blockOwnerDeletion": true,
    });
    json!({
        "apiVersion": "example.com/v1", "kind": "Widget", "spec": spec,
        "metadata": {
            "namespace": "ns", "name": "child", "ownerReferences": [reference],
            "annotations": {"dynwatch/applied-by": "m/c"},
        },
    })
}

/// An object in which [`author`] holds all of `spec`.
pub fn applied(spec: Value, version: u64) -> Value {
    let mut held =
        Value::from_iter(spec.as_object().unwrap().keys().map(|name| (format!("f:{name}"), json!({}))));
    held["."] = json!({});
    let metadata = json!({"f:ownerReferences": {}, "f:annotations": {"f:dynwatch/applied-by": {}}});
    let set = json!({"f:spec": held, "f:metadata": metadata});
    let entry =
        json!({"manager": "m/c", "operation": "Apply", "apiVersion": "example.com/v1", "fieldsV1": set});
    with(
        body(spec),
        json!({"metadata": {"uid": "child", "resourceVersion": version.to_string(), "managedFields": [entry]}}),
    )
}
