//! What can be applied, and how it becomes an apply body.

use kube::Resource;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{Error, base::sealed::Token, values::error::Result};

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
