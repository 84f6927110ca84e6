//! Creates, updates, merge patches, applies and deletes.

use http::Method;
use serde_json::{Value, json};

use super::{
    Answer, Key, Kind, Model, Request,
    fields::{Managers, Writer, drop_blank_fields},
    is_deleting, items, uid,
};

pub(super) const ORPHAN: &str = "orphan";
pub(super) const FOREGROUND: &str = "foregroundDeletion";
/// A status with this field stands for one that is past etcd's limit.
pub const TOO_LARGE: &str = "tooLarge";
/// A spec with this field is refused, by a rule that quotes its value.
pub const QUOTED: &str = "password";
/// What a client cannot change.
const SERVERS_METADATA: [&str; 6] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

fn set(object: &mut Value, name: &str, field: Option<&Value>) {
    match (field, object.as_object_mut()) {
        (Some(field), _) => object[name] = field.clone(),
        (None, Some(fields)) => drop(fields.remove(name)),
        (None, None) => {}
    }
}

pub(super) fn count_generation(object: &mut Value) {
    let generation = &mut object["metadata"]["generation"];
    *generation = (generation.as_u64().unwrap_or_default() + 1).into();
}

fn drop_empty_metadata(object: &mut Value) {
    let is_empty = |field: &Value| *field == json!({}) || *field == json!([]);
    object["metadata"]
        .as_object_mut()
        .into_iter()
        .for_each(|metadata| metadata.retain(|_, field| !is_empty(field)));
}

fn differs_in_spec(old: &Value, new: &Value) -> bool {
    let names = [old, new]
        .into_iter()
        .flat_map(|object| object.as_object().into_iter().flatten())
        .map(|(name, _)| name);
    names
        .filter(|name| !matches!(name.as_str(), "metadata" | "status"))
        .any(|name| old.get(name) != new.get(name))
}

fn conflict(key: &Key) -> Answer {
    Answer::refusal(409, "Conflict", &key.name)
}

fn invalid(key: &Key) -> Answer {
    Answer::refusal(422, "Invalid", &key.name)
}

/// Whether `expected` names a value for this field that the stored object does not have.
fn fails(expected: &Value, field: &str, stored: &Value) -> bool {
    expected.get(field).is_some_and(|expected| *expected != stored["metadata"][field])
}

fn check_preconditions(kind: &Kind, request: &Request, stored: Option<&Value>) -> Result<(), Answer> {
    let (key, expected) = (request.key(), &request.body["metadata"]);
    let is_main = request.subresource.is_empty();
    let Some(stored) = stored else {
        return match request.method {
            Method::POST | Method::PATCH
                if request.is_apply != (request.method == Method::PATCH) || !is_main =>
            {
                Err(Answer::refusal(404, "NotFound", &key.name))
            }
            Method::PUT if kind.is_custom => Err(Answer::refusal(404, "NotFound", &key.name)),
            _ if request.method != Method::POST && expected.get("uid").is_some() => Err(conflict(&key)),
            _ if kind.is_terminating => Err(Answer::refusal(403, "Forbidden", &key.name)),
            _ => Ok(()),
        };
    };
    match request.method {
        Method::POST => Err(Answer::refusal(409, "AlreadyExists", &key.name)),
        _ if fails(expected, "resourceVersion", stored) => Err(conflict(&key)),
        Method::PUT if fails(expected, "uid", stored) => Err(conflict(&key)),
        _ if is_main && fails(expected, "uid", stored) => Err(invalid(&key)),
        _ => Ok(()),
    }
}

fn validate(key: &Key, old: &Value, new: &Value) -> Result<(), Answer> {
    let refuse = |mut refusal: Answer, message: String| {
        refusal.body["message"] = message.into();
        Err(refusal)
    };
    if new["status"].get(TOO_LARGE).is_some() {
        return refuse(Answer::refusal(500, "", ""), "etcdserver: request is too large".into());
    }
    if let Some(value) = new["spec"].get(QUOTED) {
        return refuse(invalid(key), format!("spec.{QUOTED}: Invalid value: {value}: {value} is too short"));
    }
    // As a CRD's rule `self == oldSelf` has it.
    let frozen = [old, new].map(|object| object["spec"].get("frozen"));
    if matches!(frozen, [Some(old), Some(new)] if old != new) {
        let (mut refusal, message) = (invalid(key), r#"Invalid value: "integer": it is immutable"#);
        refusal.body["details"]["causes"] =
            json!([{"reason": "FieldValueInvalid", "field": "spec.frozen", "message": message}]);
        return Err(refusal);
    }
    let [before, finalizers] = [old, new].map(|object| items(&object["metadata"]["finalizers"]));
    let controllers =
        items(&new["metadata"]["ownerReferences"]).iter().filter(|owner| owner["controller"] == true);
    let gains_finalizer = finalizers.iter().any(|finalizer| !before.contains(finalizer));
    if controllers.count() > 1 || (is_deleting(old) && gains_finalizer) { Err(invalid(key)) } else { Ok(()) }
}

/// The part of a body that the request's path can change. The rest is as in `otherwise`.
fn writable(request: &Request, mut body: Value, otherwise: &Value) -> Value {
    if request.subresource == "status" {
        let mut object = otherwise.clone();
        set(&mut object, "status", body.get("status"));
        return object;
    }
    ["apiVersion", "kind", "defaulted", "status"]
        .iter()
        .for_each(|name| set(&mut body, name, otherwise.get(name)));
    SERVERS_METADATA
        .iter()
        .for_each(|name| set(&mut body["metadata"], name, otherwise["metadata"].get(name)));
    drop_empty_metadata(&mut body);
    body
}

impl Model {
    pub fn write(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let key = request.key();
        let stored = self.etcd.get(&key);
        check_preconditions(kind, request, stored)?;
        let (is_new, blank) =
            (stored.is_none(), json!({"metadata": {"name": key.name, "namespace": key.namespace}}));
        let old = stored.unwrap_or(&blank);
        let mut new = self.edited(kind, request, old);
        validate(&key, old, &new)?;
        if kind.is_custom && (is_new || differs_in_spec(old, &new)) {
            count_generation(&mut new);
        }

        let is_stored = request.parameter("dryRun").is_empty() && new != *old;
        if is_new {
            (new["metadata"]["uid"], new["metadata"]["creationTimestamp"]) =
                (self.new_uid().into(), self.timestamp());
        }
        let mut body = kind.show(&new, &request.version, false);
        if is_stored && is_deleting(&new) && items(&new["metadata"]["finalizers"]).is_empty() {
            self.etcd.remove(&key);
        } else if is_stored {
            body["metadata"]["resourceVersion"] =
                self.etcd.put(key, new)["metadata"]["resourceVersion"].clone();
        } else if is_new {
            set(&mut body["metadata"], "resourceVersion", request.body["metadata"].get("resourceVersion"));
        }
        Ok(Answer { code: if is_new { 201 } else { 200 }, body })
    }

    fn edited(&self, kind: &Kind, request: &Request, old: &Value) -> Value {
        let writer = Writer {
            is_update: !request.is_apply,
            time: super::text(&self.timestamp()).into(),
            manager: request.parameter("fieldManager").into(),
            api_version: kind.api_version(&request.version),
            subresource: request.subresource.clone(),
        };
        let (mut managers, mut new);
        if request.is_apply {
            managers = Managers::of(old);
            new = managers.apply(writer, old, &writable(request, request.body.clone(), &json!({})));
        } else {
            let mut body = if request.method == Method::PATCH { old.clone() } else { json!({}) };
            json_patch::merge(&mut body, &request.body);
            new = writable(request, body, old);
            new.get_mut("spec").into_iter().for_each(drop_blank_fields);
            let sets_entries = new["metadata"].get("managedFields").is_some();
            managers = Managers::of(if sets_entries { &new } else { old });
            managers.update(writer, old, &new);
        }
        new["metadata"]["namespace"] = request.namespace.clone().into();
        // Nothing reads the entries of a Lease, and it is written all the time.
        if kind.is_custom {
            managers.store_in(&mut new);
        }
        drop_empty_metadata(&mut new);
        new
    }

    pub fn delete(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let (key, old) = (request.key(), self.stored(request)?);
        if ["uid", "resourceVersion"].iter().any(|field| fails(&request.body["preconditions"], field, old)) {
            return Err(conflict(&key));
        }
        let (mut new, mut finalizers) = (old.clone(), items(&old["metadata"]["finalizers"]).to_vec());
        // With options in the body, the server reads none from the URL.
        let is_dry = request.body["dryRun"][0] == "All";
        if let Some(policy) = request.body["propagationPolicy"].as_str() {
            for (finalizer, its_policy) in [(ORPHAN, "Orphan"), (FOREGROUND, "Foreground")] {
                finalizers.retain(|name| name != finalizer);
                finalizers.extend((policy == its_policy).then(|| finalizer.into()));
            }
        }
        if finalizers.is_empty() {
            // A real server refuses this precondition, even the right one, when the policy takes the last finalizer off.
            if old["metadata"]
                .get("finalizers")
                .and(request.body["preconditions"].get("resourceVersion"))
                .is_some()
            {
                return Err(conflict(&key));
            }
            let details = json!({"name": key.name, "uid": uid(old)});
            if !is_dry {
                self.etcd.remove(&key);
            }
            return Ok(Answer::ok(json!({"kind": "Status", "status": "Success", "details": details})));
        }
        new["metadata"]["finalizers"] = finalizers.into();
        if !is_deleting(old) {
            new["metadata"]["deletionTimestamp"] = self.timestamp();
            new["metadata"]["deletionGracePeriodSeconds"] = 0.into();
            count_generation(&mut new);
        }
        if is_dry {
            return Ok(Answer::ok(kind.show(&new, &request.version, false)));
        }
        if new != *old {
            self.etcd.put(key, new);
        }
        self.get(kind, request)
    }
}
