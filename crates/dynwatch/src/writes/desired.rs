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
    values::{error::Result, served::Served},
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

/// What [`Context::apply`](crate::Context::apply) takes for a watch of `K`: a `K` or a [`Partial`].
///
/// Nulls and server-set metadata are left out of both, and `status` out of a `K`. The trait is sealed.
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
        let mut object = json_object("object", &self)?;
        object.remove("status");
        Ok(object.into())
    }
}

impl<K> sealed::Body<K> for Partial {
    fn into_json(self, _: Token) -> Result<Value> {
        Ok(without_nulls("object", self.0)?.into())
    }
}

/// An object with a `metadata` object in it.
pub(super) fn body<K>(desired: impl Desired<K>) -> Result<Value> {
    let mut body = desired.into_json(Token)?;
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

pub(super) fn json_object(what: &'static str, value: &impl Serialize) -> Result<Map<String, Value>> {
    without_nulls(what, serde_json::to_value(value).map_err(|why| Error::invalid(what, "", why))?)
}

fn without_nulls(what: &'static str, mut value: Value) -> Result<Map<String, Value>> {
    fn strip(value: &mut Value, depth: usize) -> bool {
        match value {
            _ if depth > MAX_DEPTH => false,
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().all(|field| strip(field, depth + 1))
            }
            Value::Array(items) => items.iter_mut().all(|item| strip(item, depth + 1)),
            _ => true,
        }
    }
    match (strip(&mut value, 0), value) {
        (false, _) => Err(Error::invalid(what, "", format!("it is nested more than {MAX_DEPTH} deep"))),
        (true, Value::Object(fields)) => Ok(fields),
        (true, _) => Err(Error::invalid(what, "", "it is not a JSON object")),
    }
}
