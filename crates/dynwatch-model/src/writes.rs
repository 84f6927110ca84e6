//! Creates, updates, patches and applies.

use std::borrow::Cow;

use http::Method;
use serde_json::{Value, json};

use super::{
    Answer, Kind, Model, Request,
    built_in::rules,
    fields::{Managers, Writer},
    is_deleting, items,
    request::BodyType,
    schema::{Flaw, Schema},
    stand_in, text, uid,
};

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

fn differs_in_spec(kind: &Kind, has_status: bool, old: &Value, new: &Value) -> bool {
    let names = [old, new].into_iter().flat_map(|object| object.as_object().into_iter().flatten());
    let mut of_spec =
        names.map(|(name, _)| name).filter(|name| *name != "metadata" && (*name != "status" || !has_status));
    of_spec.any(|name| old.get(name) != new.get(name))
        || (rules::annotations_count_as_spec(kind.built_in_name())
            && old["metadata"]["annotations"] != new["metadata"]["annotations"])
}

/// Whether `expected` names a value for this field that the stored object does not have.
pub(super) fn fails(expected: &Value, field: &str, stored: &Value) -> bool {
    !text(&expected[field]).is_empty() && expected[field] != stored["metadata"][field]
}

/// One write, on its way through the server's checks.
struct Write<'a> {
    kind: &'a Kind,
    request: &'a Request,
    name: &'a str,
    schema: &'a Schema,
    has_status: bool,
}

impl Write<'_> {
    /// The object as the client wants it, or for an apply its part of that.
    fn wanted(&self, stored: Option<&Value>) -> Result<Value, Answer> {
        let Self { kind, request, name, .. } = self;
        if request.method != Method::PATCH || self.request.is_apply() {
            return Ok(request.body.clone());
        }
        let mut object = kind.show(stored.ok_or_else(|| kind.not_found(name))?, &request.version, false);
        if request.body_type == BodyType::JsonPatch {
            let patch: json_patch::Patch =
                serde_json::from_value(request.body.clone()).map_err(Answer::bad_request)?;
            json_patch::patch(&mut object, &patch)
                .map_err(|why| Answer::refusal(422, "Invalid", "").saying(why))?;
        } else {
            json_patch::merge(&mut object, &request.body);
        }
        Ok(object)
    }

    /// Whether the server could decode it.
    fn check_form(&self, wanted: &Value) -> Result<(), Answer> {
        let find = |sought: &[Flaw]| {
            self.schema
                .find_flaw(wanted, None, sought)
                .map(|(path, flaw)| format!("{path}: {}", flaw.words()))
        };
        if !wanted.is_object() || !matches!(wanted["metadata"], Value::Object(_) | Value::Null) {
            return Err(Answer::bad_request("the body is no object"));
        }
        if self.request.is_apply() {
            let flaw = find(&[Flaw::Unknown, Flaw::WrongType, Flaw::DuplicateItem, Flaw::ItemWithoutKey]);
            let refusal = |flaw| {
                Answer::refusal(500, "", "").saying(format!("failed to create typed patch object: {flaw}"))
            };
            return flaw.map(refusal).map_or(Ok(()), Err);
        }
        let is_strict = self.request.parameter("fieldValidation") == "Strict";
        let sought = [is_strict.then_some(Flaw::Unknown), (!self.kind.is_custom).then_some(Flaw::WrongType)];
        match find(&Vec::from_iter(sought.into_iter().flatten())) {
            Some(flaw) if self.request.method == Method::PATCH => {
                Err(self.kind.invalid(self.name, "patch", &flaw))
            }
            Some(flaw) => Err(Answer::bad_request(flaw)),
            None => Ok(()),
        }
    }

    fn check_preconditions(&self, expected: &Value, stored: Option<&Value>) -> Result<(), Answer> {
        let Self { kind, request, name, .. } = self;
        let is_main = request.subresource.is_empty();
        let Some(stored) = stored else {
            let put_creates =
                !kind.is_custom && (kind.is_stand_in || rules::is_created_by_put(&kind.collection));
            return match request.method {
                // A real server tries to create this one from its status.
                _ if !is_main && kind.built_in_name() == "services" => {
                    Err(kind.invalid(name, "spec.ports", "Required value"))
                }
                _ if !is_main => Err(kind.not_found(name)),
                Method::PUT if !put_creates => Err(kind.not_found(name)),
                _ if request.method != Method::POST && expected["uid"].is_string() => {
                    Err(kind.conflict(name))
                }
                _ if kind.is_terminating => {
                    Err(kind.refusal(403, "Forbidden", name, "is forbidden: its CRD is terminating"))
                }
                _ => Ok(()),
            };
        };
        match request.method {
            _ if fails(expected, "resourceVersion", stored) => Err(kind.conflict(name)),
            Method::PUT if fails(expected, "uid", stored) => Err(kind.conflict(name)),
            Method::PUT
                if (kind.is_custom || rules::update_needs_version(kind.built_in_name()))
                    && text(&expected["resourceVersion"]).is_empty() =>
            {
                Err(kind.invalid(name, "metadata.resourceVersion", "must be specified for an update"))
            }
            _ if is_main && fails(expected, "uid", stored) => {
                Err(kind.invalid(name, "metadata.uid", "field is immutable"))
            }
            _ => Ok(()),
        }
    }

    /// The part of a body that the request's path can change. The rest is as in `otherwise`.
    fn writable(&self, mut body: Value, otherwise: &Value) -> Value {
        if self.request.subresource == "status" {
            let mut object = otherwise.clone();
            set(&mut object, "status", body.get("status"));
            return object;
        }
        let fixed = [
            ("apiVersion", true),
            ("kind", true),
            ("status", self.has_status),
            ("defaulted", self.kind.is_stand_in),
        ];
        for (name, _) in fixed.into_iter().filter(|(_, is_fixed)| *is_fixed) {
            set(&mut body, name, otherwise.get(name));
        }
        for name in SERVERS_METADATA.into_iter().chain(["name", "namespace"]) {
            set(&mut body["metadata"], name, otherwise["metadata"].get(name));
        }
        body
    }

    /// An object without managers gets its first by an apply. So does a `scale` whose replicas have none.
    fn is_untracked(&self, managers: &Managers, old: &Value) -> bool {
        match self.request.subresource.as_str() {
            "scale" => !managers.hold_some_of(self.schema, &self.request.body),
            _ => managers.is_empty() && !uid(old).is_empty(),
        }
    }

    /// `old` without the fields that are not tracked.
    fn before_tracking(&self, old: &Value) -> Value {
        let Some(paths) =
            self.kind.shape(&self.request.version).scale.filter(|_| self.request.subresource == "scale")
        else {
            return self.blank();
        };
        let mut object = old.clone();
        json_patch::merge(&mut object, &paths.with_wanted(Value::Null));
        object
    }

    /// What the first write is compared with.
    fn blank(&self) -> Value {
        let mut blank = json!({"metadata": {"name": self.name}});
        if self.kind.is_namespaced {
            blank["metadata"]["namespace"] = self.request.namespace.clone().into();
        }
        if !self.kind.built_in_name().is_empty() {
            self.schema.conform(&mut blank, true);
            rules::fill_blank(self.kind.built_in_name(), &mut blank);
        }
        blank
    }

    /// Only custom kinds are validated by their schemas.
    fn refuse_flaws(&self, old: &Value, object: &Value, sought: &[Flaw]) -> Result<(), Answer> {
        let is_validated = self.kind.is_custom && !self.kind.is_stand_in;
        match is_validated
            .then(|| self.schema.find_flaw(object, Some(old).filter(|old| !uid(old).is_empty()), sought))
            .flatten()
        {
            Some((path, flaw)) => {
                Err(self.kind.invalid(self.name, path.trim_start_matches('.'), flaw.words()))
            }
            None => Ok(()),
        }
    }

    fn edited(&self, old: &Value, mut wanted: Value, time: &str) -> Result<Value, Answer> {
        let Self { kind, request, schema, .. } = self;
        let writer = Writer {
            is_update: !self.request.is_apply(),
            time: time.into(),
            manager: request.manager().into(),
            api_version: kind.api_version(&request.version),
            subresource: request.subresource.clone(),
        };
        let normalise = |object: &mut Value| {
            kind.normalise(&request.version, object);
            if request.version != kind.storage {
                kind.shape(&kind.storage).schema.prune(object);
            }
        };
        let (mut managers, mut new);
        if self.request.is_apply() {
            let applied = self.writable(wanted, &json!({}));
            managers = Managers::of(old);
            if self.is_untracked(&managers, old) {
                let earlier =
                    Writer { is_update: true, manager: "before-first-apply".into(), ..writer.clone() };
                let before = self.before_tracking(old);
                managers.update(schema, earlier, &before, &self.writable(old.clone(), &before));
            }
            let finish = |object: &mut Value| {
                // Other writes lose their nulls when they are decoded.
                self.refuse_flaws(old, object, &[Flaw::Null])?;
                normalise(object);
                Ok(())
            };
            new = managers.apply(
                schema,
                writer,
                [old, &applied],
                request.parameter("force") == "true",
                finish,
            )?;
        } else {
            normalise(&mut wanted);
            new = self.writable(wanted, old);
            let sets_entries = new["metadata"].get("managedFields").is_some();
            managers = Managers::of(if sets_entries { &new } else { old });
            if !self.is_untracked(&managers, old) {
                managers.update(schema, writer, old, &new);
            }
        }
        if request.subresource == "scale" {
            managers.forget_replicas(schema, &request.body);
        }
        // Nothing in the simulator reads the entries of a Lease, and it is written all the time.
        if kind.is_custom || !kind.is_stand_in {
            managers.store_in(&mut new);
        }
        if new["metadata"]["managedFields"] == json!([]) {
            set(&mut new["metadata"], "managedFields", None);
        }
        Ok(new)
    }

    fn validate(&self, old: &Value, new: &Value) -> Result<(), Answer> {
        let Self { kind, request, name, .. } = self;
        if kind.is_stand_in {
            stand_in::validate(&kind.key(request), old, new)?;
        }
        self.refuse_flaws(
            old,
            new,
            &[Flaw::WrongType, Flaw::Missing, Flaw::NotAChoice, Flaw::DuplicateItem],
        )?;
        let [before, finalizers] = [old, new].map(|object| items(&object["metadata"]["finalizers"]));
        if is_deleting(old) && finalizers.iter().any(|finalizer| !before.contains(finalizer)) {
            let why = "no new finalizers can be added if the object is being deleted";
            return Err(kind.invalid(name, "metadata.finalizers", why));
        }
        let owners = items(&new["metadata"]["ownerReferences"]);
        if owners.iter().filter(|owner| owner["controller"] == true).count() > 1 {
            let why = "Only one reference can have Controller set to true";
            return Err(kind.invalid(name, "metadata.ownerReferences", why));
        }
        Ok(())
    }
}

impl Model {
    pub fn write(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let key = kind.key(request);
        let shape = kind.shape(&request.version);
        let has_status = shape.has("status");
        let write = Write { kind, request, name: &key.name, schema: &shape.schema, has_status };
        // A create is validated before it meets what is there.
        let stored = self.etcd.get(&key).filter(|_| request.method != Method::POST);
        let wanted = write.wanted(stored)?;
        write.check_form(&wanted)?;
        write.check_preconditions(&wanted["metadata"], stored)?;

        let is_new = stored.is_none();
        let old = &*stored.map_or_else(|| Cow::Owned(write.blank()), Cow::Borrowed);
        let mut new = write.edited(old, wanted, text(&self.timestamp()))?;
        write.validate(old, &new)?;
        let has_generation = kind.is_custom || rules::counts_generations(kind.built_in_name());
        if has_generation && (is_new || differs_in_spec(kind, has_status, old, &new)) {
            count_generation(&mut new);
        }

        if is_new && self.etcd.get(&key).is_some() {
            return Err(kind.refusal(409, "AlreadyExists", &key.name, "already exists"));
        }

        let is_stored = request.parameter("dryRun").is_empty() && (is_new || new != *old);
        if is_new {
            rules::complete_new(kind.built_in_name(), &mut new);
            new["metadata"]["uid"] = self.new_uid().into();
            new["metadata"]["creationTimestamp"] = self.timestamp();
        }
        let mut body = kind.show(&new, &request.version, request.wants_metadata());
        if is_stored && is_deleting(&new) && !kind.must_outlast_deletion(&new) {
            self.etcd.remove(&key);
        } else if is_stored {
            body["metadata"]["resourceVersion"] =
                self.etcd.put(key, new)["metadata"]["resourceVersion"].clone();
        } else if is_new {
            set(&mut body["metadata"], "resourceVersion", request.body["metadata"].get("resourceVersion"));
        }
        Ok(Answer { code: if is_new { 201 } else { 200 }, body })
    }
}
