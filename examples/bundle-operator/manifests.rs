//! What a Bundle's manifests must look like.

use std::collections::BTreeSet;

use dynwatch::Kind;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::Value;

/// A Bundle's manifests are applied side by side, so this also limits its requests under way.
const MAX_MANIFESTS: usize = 100;

pub struct Manifest<'a> {
    pub kind: Kind,
    pub body: &'a Value,
}

pub fn schema(_: &mut SchemaGenerator) -> Schema {
    let manifest = json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json_schema!({"type": "array", "items": manifest, "maxItems": MAX_MANIFESTS})
}

/// Each manifest with its kind, or what is wrong with it.
pub fn check<'a>(resources: &'a [Value], namespace: &str) -> Vec<Result<Manifest<'a>, String>> {
    let mut seen = BTreeSet::new();
    let check_one = |body: &'a Value| {
        let text = |pointer: &str| {
            let text = body.pointer(pointer).and_then(Value::as_str).filter(|text| !text.trim().is_empty());
            text.ok_or_else(|| format!("it has no {}", pointer[1..].replace('/', ".")))
        };
        let (api_version, name) = (text("/apiVersion")?, text("/metadata/name")?);
        let kind: Kind =
            format!("{api_version}/{}", text("/kind")?).parse().map_err(|why| format!("{why}"))?;
        if kind.versions().len() != 1 {
            return Err(format!("its apiVersion {api_version:?} must name one version"));
        }
        let own = &body["metadata"]["namespace"];
        if !(own.is_null() || own == "" || own == namespace) {
            return Err(format!("its namespace is {own}, and a Bundle reaches only its own"));
        }
        if !seen.insert((kind.group().to_owned(), kind.name().to_ascii_lowercase(), name)) {
            return Err(format!("{} {name} is in the Bundle twice", kind.name()));
        }
        Ok(Manifest { kind, body })
    };
    resources.iter().map(check_one).collect()
}
