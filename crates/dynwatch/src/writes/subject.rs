//! Changes to the metadata of the object being reconciled.

use kube::api::Patch;
use serde_json::Value;

use super::{
    Scope,
    request::{Place, as_manager, metadata_patch},
};
use crate::{Key, object::Record, values::error::Result, watch::ErasedHandle};

const CONFLICT_RETRIES: usize = 4;

/// Reads an object into its cache.
pub(crate) async fn refresh(scope: &Scope, handle: &ErasedHandle, key: &Key) -> Result<()> {
    scope.requests().get_record(&Place::find(handle, key.clone())?).await.map(drop)
}

/// `change` gives the fields of the metadata to set, or `None` if the object is as wanted.
///
/// It is a patch with the resourceVersion: an apply would erase this manager's other fields, and
/// would create the object again if it had just gone.
pub(super) async fn patch_metadata(
    scope: &Scope,
    is_adding: bool,
    mut change: impl FnMut(&Record) -> Result<Option<Value>>,
) -> Result<()> {
    let subject = scope.subject()?;
    let (mut object, mut retries) = (subject.latest.lock().await, 0..CONFLICT_RETRIES);
    while let Some(metadata) = change(&object)? {
        let place = Place::find(&subject.handle, object.key())?;
        let patch = metadata_patch(&object, metadata);
        let patched = match scope
            .requests()
            .patch(&place, &as_manager(&scope.writer.field_manager), Patch::Merge(&patch))
            .await
        {
            Err(error) if error.is_object_gone() && !is_adding => return Ok(()),
            // Adding is right whatever else has changed. Removing is not: the change may call for more clean-up.
            Err(error) if error.has_code(409) && is_adding && retries.next().is_some() => {
                let stored = scope.requests().get_record(&place).await?;
                *object = stored
                    .filter(|stored| stored.uid() == object.uid() && !stored.is_deleting())
                    .ok_or(error)?;
                scope.ledger.lock().skipped_a_change();
                continue;
            }
            answer => place.wrote(&answer?)?,
        };
        // Removing the last finalizer deletes the object, and the answer does not say so otherwise.
        if patched.is_deleting() && patched.resource_version() == object.resource_version() {
            place.store.deleted(&patched);
        }
        *object = patched;
        break;
    }
    Ok(())
}
