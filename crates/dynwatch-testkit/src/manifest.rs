//! Manifests as JSON values.

use std::path::Path;

pub(crate) use dynwatch_model::text;
use serde::Serialize;
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::{Error, Result, error::Doing};

pub(crate) fn to_value(manifest: &impl Serialize) -> Result<Value> {
    serde_json::to_value(manifest).map_err(|cause| Error::Manifest(format!("not a manifest: {cause}")))
}

/// Reads the manifests in a YAML or JSON file, for [`Cluster::install`](crate::Cluster::install) or
/// [`Cluster::apply`](crate::Cluster::apply).
///
/// As for kubectl, a leading zero makes a number octal, so `0644` is 420.
///
/// # Errors
/// [`Error::Setup`] if the file cannot be read or parsed, or a document in it is no object with a `kind`.
pub fn read_manifests(path: impl AsRef<Path>) -> Result<Vec<Value>> {
    let step = format!("read {}", path.as_ref().display());
    // A snippet could show a Secret.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_multiple_with_options(&std::fs::read_to_string(path).doing(&step)?, options)
            .doing(&step)?;
    let check = |Spanned { value, referenced, .. }: Spanned<Value>| {
        if text(&value["kind"]).is_empty() {
            return Err(format!("the document at line {} is no object with a kind", referenced.line()))
                .doing(&step);
        }
        Ok(value)
    };
    documents.into_iter().filter(|document| !document.value.is_null()).map(check).collect()
}
