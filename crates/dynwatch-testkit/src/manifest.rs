//! Manifests as JSON values.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use crate::{Error, Result, error::Doing};

pub(crate) fn to_value(manifest: &impl Serialize) -> Result<Value> {
    serde_json::to_value(manifest).map_err(|cause| Error::Manifest(format!("not a manifest: {cause}")))
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Reads the manifests in a YAML or JSON file, for [`Cluster::install`](crate::Cluster::install) or
/// [`Cluster::apply`](crate::Cluster::apply).
///
/// # Errors
/// [`Error::Setup`] if the file cannot be read or parsed.
pub fn read_manifests(path: impl AsRef<Path>) -> Result<Vec<Value>> {
    let step = format!("read {}", path.as_ref().display());
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(&std::fs::read_to_string(path).doing(&step)?).doing(&step)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}
