//! What can be applied, and how it becomes an apply body. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::{
    Resource,
    core::{DynamicObject, ObjectMeta},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    holding::NOTE_PREFIX,
    kind_record::{CLUSTERS_PREFIX, KINDS_PREFIX},
    ownership::OWNERSHIP_ANNOTATIONS,
    tie::{Relation, Tie},
};
use crate::{
    Error, Key, OwnershipError,
    base::sealed::Token,
    guards::data::ORIGIN,
    object::{
        CREATED_AS, OWNER_KEY, OWNER_KIND, Record, group_of,
        managed::{BODY_HASH, TEMPLATE_HASH},
    },
    values::{error::Result, path::FieldPath, served::Served},
};

/// serde_json reads no deeper, so a deeper object could be written but never decoded.
const MAX_DEPTH: usize = 120;
/// In an apply body, these are refused or act as preconditions.
const SERVER_FIELDS: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// Just the fields of an object that you care about, as JSON. It needs only `metadata.name`, or a `generateName`.
///
/// ```
/// # use dynwatch::Partial;
/// let route = Partial::new(serde_json::json!({
///     "metadata": {"name": "shop"},
///     "spec": {"to": {"kind": "Service", "name": "shop"}},
/// }));
/// ```
#[derive(Clone, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Partial(pub(super) Value);

impl Partial {
    /// Wraps a JSON object. It is checked when it is applied.
    pub fn new(object: Value) -> Self {
        Self(object)
    }
}

/// Never the body: it could be a Secret.
impl std::fmt::Debug for Partial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Partial({})", self.0["metadata"]["name"])
    }
}

/// What [`Context::apply`](crate::Context::apply) takes for a watch of `K`: a `K` or a [`Partial`]. A watch of
/// [`Trimmed`](crate::Trimmed) objects takes only a `Partial`.
///
/// Server-set metadata is left out of both, and so are nulls unless you [keep](crate::Apply::keep_nulls) them. `status`
/// is left out of a `K`. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be applied to a watch of `{K}`",
    note = "pass a `{K}` by value, or wrap JSON in `dynwatch::Partial::new`"
)]
pub trait Desired<K>: sealed::IntoJson<K> {}

impl<K: Resource + Serialize> Desired<K> for K {}

impl<K> Desired<K> for Partial {}

mod sealed {
    pub trait IntoJson<K> {
        fn into_json(self, _: super::Token) -> Result<super::Given, crate::Error>;
    }
}

impl<K: Resource + Serialize> sealed::IntoJson<K> for K {
    fn into_json(self, _: Token) -> Result<Given> {
        let json = serde_json::to_vec(&self).map_err(|why| Error::invalid("object", "", why))?;
        Ok(Given::Typed { key: Key::of(&self), json })
    }
}

impl<K> sealed::IntoJson<K> for Partial {
    fn into_json(self, _: Token) -> Result<Given> {
        Ok(Given::Partial(self.0))
    }
}

/// A body as the user has given it. A typed one becomes a tree only if the apply may have something to do.
#[derive(Hash)]
#[expect(missing_debug_implementations, reason = "it could be a Secret, and users cannot name it")]
pub enum Given {
    Typed { key: Key, json: Vec<u8> },
    Partial(Value),
}

impl Given {
    pub(crate) fn of<K>(desired: impl Desired<K>) -> Result<Self> {
        desired.into_json(Token)
    }

    /// Each is empty if the body lacks it.
    pub(super) fn namespace_and_name(&self) -> [&str; 2] {
        match self {
            Self::Typed { key, .. } => [key.namespace(), key.name()],
            Self::Partial(body) => {
                ["namespace", "name"].map(|field| body["metadata"][field].as_str().unwrap_or_default())
            }
        }
    }

    fn into_tree(self) -> Result<Value> {
        let json = match self {
            Self::Typed { json, .. } => json,
            Self::Partial(body) => return Ok(body),
        };
        let mut object: Value = serde_json::from_slice(&json).map_err(|_| too_deep("object"))?;
        object.as_object_mut().and_then(|fields| fields.remove("status"));
        Ok(object)
    }
}

/// An object with a `metadata` object in it, and with nulls only inside the `free_form` fields.
pub(super) fn cleaned(given: Given, free_form: &[FieldPath]) -> Result<Value> {
    let mut given = given.into_tree()?;
    check_depth("object", &given)?;
    let kept = Vec::from_iter(free_form.iter().map(|field| field.get(&given).cloned()));
    strip_nulls(&mut given);
    free_form.iter().zip(kept).for_each(|(field, value)| field.replace(&mut given, value.as_ref()));
    let mut body = Value::from(into_object("object", given)?);
    let metadata = body.get_mut("metadata").and_then(Value::as_object_mut);
    let metadata = metadata.ok_or_else(|| Error::invalid("object", "", "it has no metadata"))?;
    metadata.retain(|field, _| !SERVER_FIELDS.contains(&field.as_str()));
    Ok(body)
}

/// Fills in the type and the namespace, and writes the body as the server will store it.
pub(super) fn address(body: &mut Value, served: &Served, accepted: &[String], namespace: &str) -> Result<()> {
    let fits = |api_version: &str| {
        let version = api_version.rsplit('/').next().unwrap_or_default();
        group_of(api_version) == served.group
            && (version == served.version || accepted.iter().any(|name| name == version))
    };
    let api_version = body["apiVersion"].as_str();
    let kind = body["kind"].as_str();
    if !(api_version.is_none_or(fits) && kind.is_none_or(|kind| kind.eq_ignore_ascii_case(&served.kind))) {
        let given = format!("{} {}", api_version.unwrap_or_default(), kind.unwrap_or_default());
        return Err(Error::invalid(
            "object type",
            given.trim(),
            format!("the watch is of {} {}", served.api_version(), served.kind),
        ));
    }
    body["apiVersion"] = served.api_version().into();
    body["kind"] = served.kind.as_str().into();
    body["metadata"]["namespace"] = served.namespaced.then_some(namespace).into();
    if is_secret(served) { move_string_data(body) } else { Ok(()) }
}

/// Names the owner in a child's metadata.
pub(super) fn add_owner(body: &mut Value, tie: &Tie<'_>) -> Result<()> {
    drop_copied_ownership(body, tie.reconciled);
    let metadata = ObjectMeta::deserialize(&body["metadata"]).map_err(|_| OwnershipError::MalformedChild)?;
    let mut child = DynamicObject { types: None, metadata, data: Value::Null };
    match tie.owner().map(|owner| tie.naming(owner)) {
        None => {}
        Some(owner) if tie.is_kept && !tie.is_annotated => {
            owner.withhold(&mut child, tie.relation == Relation::Controlled)?
        }
        Some(owner) if tie.relation == Relation::Shared => owner.share(&mut child)?,
        Some(owner) if tie.is_annotated => owner.name_in_annotations(&mut child)?,
        Some(owner) => owner.control(&mut child)?,
    }
    body["metadata"] = json!(child.metadata);
    Ok(())
}

/// The kind and name in the body's own controller reference.
pub(super) fn controller_in(body: &Value) -> Option<[String; 2]> {
    let references = body["metadata"]["ownerReferences"].as_array()?;
    let controller = references.iter().find(|reference| reference["controller"] == true)?;
    Some([controller["kind"].as_str()?.into(), controller["name"].as_str()?.into()])
}

fn annotations_of(body: &mut Value) -> Option<&mut Map<String, Value>> {
    body["metadata"].get_mut("annotations")?.as_object_mut()
}

/// Operators often copy an object's annotations to its children. Those that name its own owner are not theirs.
fn drop_copied_ownership(body: &mut Value, source: Option<&Record>) {
    let Some(annotations) = annotations_of(body) else { return };
    annotations.remove(BODY_HASH);
    let is_copied = |name: &str| {
        let own = annotations.get(name).and_then(Value::as_str);
        own.is_some() && source.and_then(|source| source.annotation(name)).as_deref() == own
    };
    if is_copied(OWNER_KEY) && is_copied(OWNER_KIND) {
        annotations.retain(|name, _| !OWNERSHIP_ANNOTATIONS.contains(&name.as_str()));
    }
}

/// Likewise for what we have noted on an object, which is only about the object that has it.
pub(super) fn drop_copied_records(body: &mut Value) {
    if let Some(annotations) = annotations_of(body) {
        annotations.retain(|name, _| ![ORIGIN, TEMPLATE_HASH, CREATED_AS].contains(&name.as_str()));
        let has_prefix = |name: &str| {
            [KINDS_PREFIX, CLUSTERS_PREFIX, NOTE_PREFIX].iter().any(|prefix| name.starts_with(prefix))
        };
        annotations.retain(|name, _| !(has_prefix(name) && name.contains(".dynwatch/")));
    }
}

pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// Takes out what the cluster fills in, where manifests often hold a blank in its place. Putting that back would start a
/// fight, or be refused for good.
pub(super) fn drop_placeholders(body: &mut Value, served: &Served) {
    let (path, is_any_value): (&[&str], _) = match (served.group.as_str(), served.kind.as_str()) {
        ("rbac.authorization.k8s.io", "ClusterRole") if body["aggregationRule"].is_object() => {
            (&["rules"], true)
        }
        ("", "PersistentVolumeClaim") => (&["spec", "volumeName"], false),
        ("", "Pod") => (&["spec", "nodeName"], false),
        ("admissionregistration.k8s.io", _) => (&["webhooks", "clientConfig", "caBundle"], false),
        ("apiextensions.k8s.io", _) => {
            (&["spec", "conversion", "webhook", "clientConfig", "caBundle"], false)
        }
        ("apiregistration.k8s.io", _) => (&["spec", "caBundle"], false),
        _ => return,
    };
    remove(body, path, is_any_value);
}

/// From each item of the lists on the way.
fn remove(value: &mut Value, path: &[&str], is_any_value: bool) {
    match (value, path) {
        (Value::Array(items), _) => items.iter_mut().for_each(|item| remove(item, path, is_any_value)),
        (Value::Object(fields), [last]) => {
            fields.retain(|name, field| name != last || !(is_any_value || is_blank(field)));
        }
        (Value::Object(fields), [name, rest @ ..]) => {
            fields.get_mut(*name).into_iter().for_each(|field| remove(field, rest, is_any_value));
        }
        _ => {}
    }
}

pub(super) fn is_secret(served: &Served) -> bool {
    served.group.is_empty() && served.kind == "Secret"
}

/// The server stores `stringData` as `data` that nobody owns, so a key that was dropped later would stay.
fn move_string_data(secret: &mut Value) -> Result<()> {
    let Some(plain) = secret.as_object_mut().and_then(|fields| fields.remove("stringData")) else {
        return Ok(());
    };
    let malformed = || Error::invalid("Secret", "", "its data and stringData must be maps of strings");
    let plain: BTreeMap<String, String> = serde_json::from_value(plain).map_err(|_| malformed())?;
    if !(secret["data"].is_object() || secret["data"].is_null()) {
        return Err(malformed());
    }
    plain.into_iter().for_each(|(key, text)| secret["data"][key] = json!(ByteString(text.into())));
    Ok(())
}

/// Without nulls.
pub(crate) fn json_object(what: &'static str, value: &impl Serialize) -> Result<Value> {
    let mut value = serde_json::to_value(value).map_err(|why| Error::invalid(what, "", why))?;
    check_depth(what, &value)?;
    strip_nulls(&mut value);
    into_object(what, value).map(Value::from)
}

fn into_object(what: &'static str, value: Value) -> Result<Map<String, Value>> {
    let Value::Object(fields) = value else {
        return Err(Error::invalid(what, "", "it is not a JSON object"));
    };
    Ok(fields)
}

fn check_depth(what: &'static str, value: &Value) -> Result<()> {
    fn fits(value: &Value, depth: usize) -> bool {
        match value {
            _ if depth > MAX_DEPTH => false,
            Value::Object(fields) => fields.values().all(|field| fits(field, depth + 1)),
            Value::Array(items) => items.iter().all(|item| fits(item, depth + 1)),
            _ => true,
        }
    }
    fits(value, 0).then_some(()).ok_or_else(|| too_deep(what))
}

fn too_deep(what: &'static str) -> Error {
    Error::invalid(what, "", format!("it is nested more than {MAX_DEPTH} deep"))
}

pub(super) fn strip_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(strip_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(strip_nulls),
        _ => {}
    }
}
