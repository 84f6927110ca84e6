//! Children that name their owner in annotations. The garbage collector ignores them, so a finalizer
//! holds the owner until they are deleted.

use std::sync::Arc;

use kube::api::{Patch, PropagationPolicy};
use serde_json::{Map, Value, json};

use super::{
    Scope, Writer, finalizer,
    prune::{controlled_children, delete, is_no_copy, owned_kinds},
    request::{Place, as_manager, metadata_patch},
    writer::OWNERSHIP_ANNOTATIONS,
};
use crate::{
    Error, State,
    memory::{FOREGROUND, ORPHAN},
    object::{Link, Record},
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
};

fn is_our_annotated(writer: &Writer, child: &Record) -> bool {
    child.controller().is_some_and(|owner| owner.link == Link::Annotation)
        && writer.has_marked(child) != Some(false)
}

/// Whether `owner` has annotated children and not yet the finalizer, as after bulk adoption.
pub fn lacks_finalizer(writer: &Writer, owner: &Record) -> bool {
    let has_some = |handle: Arc<ErasedHandle>| {
        let ours = |child: &Record| is_our_annotated(writer, child);
        handle.view().readable_stores().any(|store| store.owned_by_uid(owner.uid()).iter().any(ours))
    };
    writer.owned.iter().flat_map(ErasedSource::members).any(has_some)
        && !owner.finalizers().contains(&writer.children_finalizer)
}

/// For an object being deleted: deletes (or orphans) the children that the garbage collector ignores,
/// and then lets the object go. Where some may be unseen, it waits for their watch instead. After a delete in the
/// foreground, it also waits until they have gone.
pub async fn release_children(scope: &Scope) -> Result<()> {
    let finalizer = &scope.writer.children_finalizer;
    if !scope.object()?.finalizers().contains(finalizer) {
        return Ok(());
    }

    let (propagation, mut is_done) = (scope.memory.lock().propagation(scope.object()?), true);
    let mut is_confirmed = false;
    for source in owned_kinds(scope)? {
        source.check_enumerated()?;
        for handle in source.members() {
            let (children, complete) =
                controlled_children(scope, &handle, &[State::Ready, State::Terminating])?;
            is_done &= complete;
            let is_ours = |child: &&Record| {
                is_our_annotated(&scope.writer, child)
                    && (scope.writer.has_marked(child).is_none() || is_no_copy(scope, child))
            };
            for child in children.iter().filter(is_ours) {
                if !child.is_deleting() && !std::mem::replace(&mut is_confirmed, true) {
                    confirm_deletion(scope).await?;
                }
                match propagation {
                    _ if child.is_deleting() => {}
                    Some(ORPHAN) => disown(scope, &handle, child).await?,
                    _ => delete(scope, &handle, child, PropagationPolicy::Background).await?,
                }
                // A child that lingers wakes its owner when it goes.
                let lingers = || {
                    handle
                        .view()
                        .find(child.namespace(), child.name())
                        .is_some_and(|now| now.uid() == child.uid())
                };
                is_done &= !(propagation == Some(FOREGROUND) && lingers());
            }
        }
    }
    if is_done { finalizer::set(scope, finalizer, false).await } else { Ok(()) }
}

/// A restore of etcd can take a deletion back, and the children's cache may have caught up before the owner's.
async fn confirm_deletion(scope: &Scope) -> Result<()> {
    let subject = scope.subject()?;
    let place = Place::find(&subject.handle, subject.given.key())?;
    match scope.requests().get_record(&place).await? {
        Some(stored) if stored.uid() == subject.given.uid() && !stored.is_deleting() => {
            Err(Error::conflict(place.doing("delete the children of")))
        }
        _ => Ok(()),
    }
}

async fn disown(scope: &Scope, handle: &ErasedHandle, child: &Record) -> Result<()> {
    let annotations = Map::from_iter(OWNERSHIP_ANNOTATIONS.map(|name| (name.into(), Value::Null)));
    let patch = metadata_patch(child, json!({"annotations": annotations}));
    let (place, params) = (Place::find(handle, child.key())?, as_manager(&scope.writer.field_manager));
    place.wrote(&scope.requests().patch(&place, &params, Patch::Merge(&patch)).await?).map(drop)
}
