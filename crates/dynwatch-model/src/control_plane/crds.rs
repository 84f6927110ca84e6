//! Checks a CRD, and gives it the status that the server's controllers would.

use serde_json::{Value, json};

use crate::{Answer, CRDS, Key, Kind, Model, items, schema::Schema, text};

/// Only what the model itself relies on.
pub(super) fn validate(crds: &Kind, crd: &Value) -> Result<(), Answer> {
    let spec = &crd["spec"];
    let name = text(&crd["metadata"]["name"]);
    let versions = items(&spec["versions"]);
    let is_defined = |stored: &Value| versions.iter().any(|version| version["name"] == *stored);
    let has_schema = |version: &Value| {
        let schema = &version["schema"]["openAPIV3Schema"];
        schema["type"] == "object" && Schema::of_custom_kind(schema).is_ok()
    };
    let (field, why) = if name != format!("{}.{}", text(&spec["names"]["plural"]), text(&spec["group"])) {
        ("metadata.name", r#"must be spec.names.plural+"."+spec.group"#)
    } else if !text(&spec["group"]).contains('.') {
        ("spec.group", "should be a domain with at least one dot")
    } else if versions.iter().filter(|version| version["storage"] == true).count() != 1 {
        ("spec.versions", "must have exactly one version marked as storage version")
    } else if !versions.iter().all(has_schema) {
        ("spec.versions", "each must have a schema of the type object")
    } else if !items(&crd["status"]["storedVersions"]).iter().all(is_defined) {
        ("status.storedVersions", "must appear in spec.versions")
    } else {
        return Ok(());
    };
    Err(crds.invalid(name, field, why))
}

pub(super) fn establish(model: &mut Model, name: &str) {
    let key = Key::new(CRDS, "", name);
    let Some(crd) = model.etcd.get(&key) else { return };
    let mut stored_versions = items(&crd["status"]["storedVersions"]).to_vec();
    let storage = items(&crd["spec"]["versions"]).iter().filter(|version| version["storage"] == true);
    let new = Vec::from_iter(
        storage.map(|version| version["name"].clone()).filter(|name| !stored_versions.contains(name)),
    );
    stored_versions.extend(new);
    let since = &crd["metadata"]["creationTimestamp"];
    let conditions = [("NamesAccepted", "NoConflicts"), ("Established", "InitialNamesAccepted")]
        .map(|(type_, reason)| json!({"type": type_, "status": "True", "reason": reason, "lastTransitionTime": since}));
    let status = json!({"acceptedNames": crd["spec"]["names"], "conditions": conditions, "storedVersions": stored_versions});
    if crd["status"] != status {
        let mut crd = crd.clone();
        crd["status"] = status;
        model.etcd.put(key, crd);
    }
}
