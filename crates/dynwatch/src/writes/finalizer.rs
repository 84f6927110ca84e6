//! Finalizers on the object being reconciled.

use kube::api::Patch;
use serde_json::json;

use super::{
    Scope,
    request::{Place, as_manager},
};
use crate::values::error::Result;

const CONFLICT_RETRIES: usize = 4;

/// Adds or removes a finalizer, unless that is done.
///
/// It is a patch with the resourceVersion: an apply would erase this manager's other fields, and
/// would create the object again if it had just gone.
pub async fn set(scope: &Scope, name: &str, present: bool) -> Result<()> {
    let subject = scope.subject()?;
    let (mut object, mut retries) = (subject.latest.lock().await, 0..CONFLICT_RETRIES);
    loop {
        let mut finalizers = object.finalizers();
        if finalizers.iter().any(|finalizer| finalizer == name) == present {
            return Ok(());
        }
        finalizers.retain(|finalizer| finalizer != name);
        finalizers.extend(present.then(|| name.to_owned()));

        let place = Place::find(&subject.handle, object.key())?;
        let patch =
            json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}});
        let patched = match scope
            .requests()
            .patch(&place, &as_manager(&scope.writer.field_manager), Patch::Merge(&patch))
            .await
        {
            Err(error) if error.is_object_gone() && !present => return Ok(()),
            // Adding one is right whatever else has changed. Removing one is not: the change may call for more
            // clean-up.
            Err(error) if error.has_code(409) && present && retries.next().is_some() => {
                let stored = scope.requests().get_record(&place).await?;
                *object = stored
                    .filter(|stored| stored.uid() == object.uid() && !stored.is_deleting())
                    .ok_or(error)?;
                scope.ledger.lock().is_outdated = true;
                continue;
            }
            answer => place.wrote(&answer?)?,
        };
        // Removing the last finalizer deletes the object, and the answer does not say so otherwise.
        if patched.is_deleting() && patched.resource_version() == object.resource_version() {
            place.store.deleted(&patched);
        }
        *object = patched;
        return Ok(());
    }
}
