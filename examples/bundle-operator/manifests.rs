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
pub fn check<'a>(resources: &'a [Value]) -> Vec<Result<Manifest<'a>, String>> {
    let mut seen = BTreeSet::new();
    let check_one = |body: &'a Value| {
        let kind = Kind::of_manifest(body).map_err(|why| why.to_string())?;
        let name = body["metadata"]["name"].as_str().filter(|name| !name.trim().is_empty());
        let name = name.ok_or("it has no metadata.name")?;
        if !seen.insert((kind.group().to_owned(), kind.name().to_ascii_lowercase(), name)) {
            return Err(format!("{} {name} is in the Bundle twice", kind.name()));
        }
        Ok(Manifest { kind, body })
    };
    resources.iter().map(check_one).collect()
}
