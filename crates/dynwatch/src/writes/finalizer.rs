//! Finalizers on the object being reconciled.

use serde_json::json;

use super::{Scope, subject::patch_metadata};
use crate::{object::Record, values::error::Result};

/// Adds or removes a finalizer, unless that is done.
pub async fn set(scope: &Scope, name: &str, present: bool) -> Result<()> {
    scope.ledger.lock().has_children_finalizer |= present && name == scope.writer.children_finalizer;
    let change = |object: &Record| {
        let mut finalizers = object.finalizers();
        let is_due = finalizers.iter().any(|finalizer| finalizer == name) != present;
        finalizers.retain(|finalizer| finalizer != name);
        finalizers.extend(present.then(|| name.to_owned()));
        Ok(is_due.then(|| json!({"finalizers": finalizers})))
    };
    patch_metadata(scope, present, change).await
}
