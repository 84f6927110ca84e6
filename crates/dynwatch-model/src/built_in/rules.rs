//! What the server does for built-in kinds that no schema tells. Each goes by the kind's collection.

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{CRDS, NAMESPACES, items, text};

pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

pub fn counts_generations(collection: &str) -> bool {
    matches!(
        collection,
        CRDS | "cronjobs"
            | "daemonsets"
            | "deployments"
            | "ingresses"
            | "jobs"
            | "networkpolicies"
            | "poddisruptionbudgets"
            | "pods"
            | "replicasets"
            | "statefulsets"
    )
}

/// A Deployment hands its annotations on to its ReplicaSets.
pub fn annotations_count_as_spec(collection: &str) -> bool {
    collection == "deployments"
}

pub fn is_created_by_put(collection: &str) -> bool {
    matches!(
        collection,
        "clusterrolebindings" | "clusterroles" | "events" | "leases" | "rolebindings" | "roles" | "services"
    )
}

/// For a delete that names none.
pub fn propagation(collection: &str) -> Option<&'static str> {
    (collection == "jobs").then_some("Orphan")
}

pub fn update_needs_version(collection: &str) -> bool {
    matches!(collection, CRDS | "leases" | "poddisruptionbudgets")
}

/// For the others it is a Status.
pub fn delete_gives_object(collection: &str) -> bool {
    matches!(collection, "persistentvolumeclaims" | "pods" | "serviceaccounts" | "services")
}

/// What the server adds to a new object, with no manager.
pub fn complete_new(collection: &str, object: &mut Value) {
    if matches!(collection, "persistentvolumeclaims" | "pods") {
        object["status"]["phase"] = "Pending".into();
    }
    let known = items(&object["metadata"]["finalizers"]);
    if collection == "persistentvolumeclaims" && !known.contains(&CLAIM_PROTECTION.into()) {
        object["metadata"]["finalizers"] = [known, &[CLAIM_PROTECTION.into()]].concat().into();
    }
}

fn fill(parent: &mut Value, name: &str, default: Value) {
    if let Some(fields) = parent.as_object_mut() {
        fields.entry(name).or_insert(default);
    }
}

/// Go's empty PodSpec has its list of containers, so no manager is the one to add that.
pub fn fill_blank(collection: &str, blank: &mut Value) {
    let path = match collection {
        "pods" => "/spec",
        "cronjobs" => "/spec/jobTemplate/spec/template/spec",
        _ => "/spec/template/spec",
    };
    if let Some(pod) = blank.pointer_mut(path) {
        fill(pod, "containers", json!([]));
    }
}

/// Only the defaults that other modelled behaviour reads.
pub fn fill_defaults(collection: &str, object: &mut Value) {
    match collection {
        "deployments" | "replicasets" | "statefulsets" => fill(&mut object["spec"], "replicas", json!(1)),
        "secrets" => {
            fill(object, "type", json!("Opaque"));
            let plain = object.as_object_mut().and_then(|fields| fields.remove("stringData"));
            for (key, value) in plain.iter().filter_map(Value::as_object).flatten() {
                object["data"][key] = json!(ByteString(text(value).into()));
            }
        }
        NAMESPACES => {
            let name = object["metadata"]["name"].clone();
            object["metadata"]["labels"]["kubernetes.io/metadata.name"] = name;
            fill(&mut object["status"], "phase", json!("Active"));
        }
        CRDS => {
            let kind = text(&object["spec"]["names"]["kind"]).to_owned();
            fill(&mut object["spec"]["names"], "singular", kind.to_lowercase().into());
            fill(&mut object["spec"]["names"], "listKind", format!("{kind}List").into());
            fill(&mut object["spec"], "conversion", json!({"strategy": "None"}));
        }
        _ => {}
    }
}
