//! One version of a kind, as its Rust type reads objects. No I/O.

use kube::CustomResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::schema;
use crate::refusal::{Reason, Refusal, decode, encode};

pub(super) struct Version {
    pub api_version: String,
    pub schema: Value,
    /// Enums of objects.
    pub has_enums: bool,
    through_type: fn(&Value, &Value) -> Result<Value, Refusal>,
}

pub(super) struct Reading {
    /// The object with its missing required fields, if it has any.
    pub completed: Option<Value>,
    /// As the type has it, with its defaults.
    pub seen: Value,
}

impl Version {
    pub fn of<K: CustomResourceExt + DeserializeOwned + Serialize>() -> Self {
        let mut schema = json!(K::crd().spec.versions.first())["schema"]["openAPIV3Schema"].take();
        // A schema leaves out `apiVersion`, `kind` and `metadata`.
        schema["x-kubernetes-preserve-unknown-fields"] = true.into();
        let through_type = |object: &Value, schema: &Value| encode(&decode_whole::<K>(object, schema)?);
        Self {
            api_version: K::api_resource().api_version,
            has_enums: schema.to_string().contains(r#""oneOf""#),
            schema,
            through_type,
        }
    }

    pub fn read(&self, object: &Value) -> Result<Reading, Refusal> {
        if let Ok(seen) = (self.through_type)(object, &self.schema) {
            return Ok(Reading { completed: None, seen });
        }
        let mut completed = object.clone();
        schema::complete(&mut completed, &self.schema);
        Ok(Reading { seen: (self.through_type)(&completed, &self.schema)?, completed: Some(completed) })
    }
}

/// Refuses a field that the type lacks, as after an upgrade of the CRD, since converting would drop it.
fn decode_whole<K: DeserializeOwned>(object: &Value, schema: &Value) -> Result<K, Refusal> {
    // serde cannot tell of a field beside flattened ones, and a schema that is written by hand may have too many.
    let mut unknown = schema::unknown_field(object, schema);
    let mut note = |path: serde_ignored::Path<'_>| {
        let path = path.to_string().replace(".?", "");
        if !matches!(path.split('.').next(), Some("apiVersion" | "kind" | "metadata")) {
            unknown.get_or_insert(path);
        }
    };
    let decoded = decode(serde_ignored::Deserializer::new(object, &mut note))?;
    let refusal = |path| {
        Refusal::new(
            Reason::Undecodable,
            format!("this release does not know the field {path}; is the CRD a newer release's?"),
        )
    };
    unknown.map_or(Ok(decoded), |path| Err(refusal(path)))
}
