//! What can be applied, and how it becomes an apply body.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::Resource;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    Error,
    base::sealed::Token,
    object::group_of,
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

/// Just the fields of an object that you care about, as JSON. It needs only `metadata.name`.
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
pub trait Desired<K>: sealed::Body<K> {}

impl<K: Resource + Serialize> Desired<K> for K {}

impl<K> Desired<K> for Partial {}

mod sealed {
    pub trait Body<K> {
        fn into_json(self, _: super::Token) -> Result<serde_json::Value, crate::Error>;
    }
}

impl<K: Resource + Serialize> sealed::Body<K> for K {
    fn into_json(self, _: Token) -> Result<Value> {
        let mut object = serde_json::to_value(self).map_err(|why| Error::invalid("object", "", why))?;
        object.as_object_mut().and_then(|fields| fields.remove("status"));
        Ok(object)
    }
}

impl<K> sealed::Body<K> for Partial {
    fn into_json(self, _: Token) -> Result<Value> {
        Ok(self.0)
    }
}

pub(super) fn json<K>(desired: impl Desired<K>) -> Result<Value> {
    desired.into_json(Token)
}

/// An object with a `metadata` object in it, and with nulls only inside the `free_form` fields.
pub(super) fn body(mut given: Value, free_form: &[FieldPath]) -> Result<Value> {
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
    let (api_version, kind) = (body["apiVersion"].as_str(), body["kind"].as_str());
    if !(api_version.is_none_or(fits) && kind.is_none_or(|kind| kind.eq_ignore_ascii_case(&served.kind))) {
        let given = format!("{} {}", api_version.unwrap_or_default(), kind.unwrap_or_default());
        return Err(Error::invalid(
            "object type",
            given.trim(),
            format!("the watch is of {} {}", served.api_version(), served.kind),
        ));
    }
    (body["apiVersion"], body["kind"]) = (served.api_version().into(), served.kind.as_str().into());
    body["metadata"]["namespace"] = served.namespaced.then_some(namespace).into();
    if is_secret(served) { move_string_data(body) } else { Ok(()) }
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
pub(crate) fn json_object(what: &'static str, value: &impl Serialize) -> Result<Map<String, Value>> {
    let mut value = serde_json::to_value(value).map_err(|why| Error::invalid(what, "", why))?;
    check_depth(what, &value)?;
    strip_nulls(&mut value);
    into_object(what, value)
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
    let too_deep = || Error::invalid(what, "", format!("it is nested more than {MAX_DEPTH} deep"));
    fits(value, 0).then_some(()).ok_or_else(too_deep)
}

fn strip_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(strip_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(strip_nulls),
        _ => {}
    }
}
