//! Children that name their owner in annotations. The garbage collector ignores them, so a finalizer
//! holds the owner until they are deleted.

use std::sync::Arc;

use kube::api::Patch;
use serde_json::{Map, Value, json};

use super::{
    Scope, Writer, finalizer,
    prune::{controlled_children, delete},
    request::{Place, as_manager},
    writer::OWNERSHIP_ANNOTATIONS,
};
use crate::{
    State,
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
/// and then lets the object go. Where some may be unseen, it waits for their watch instead.
pub async fn release_children(scope: &Scope) -> Result<()> {
    let finalizer = &scope.writer.children_finalizer;
    if !scope.object()?.finalizers().contains(finalizer) {
        return Ok(());
    }

    let (spare, mut saw_all) = (scope.memory.lock().spares_children_of(scope.object()?), true);
    for source in &scope.writer.owned {
        source.check_enumerated()?;
        for handle in source.members() {
            let (children, complete) =
                controlled_children(scope, &handle, &[State::Ready, State::Terminating])?;
            saw_all &= complete;
            for child in children.iter().filter(|child| is_our_annotated(&scope.writer, child)) {
                if spare {
                    disown(scope, &handle, child).await?
                } else {
                    delete(scope, &handle, child).await?
                }
            }
        }
    }
    if saw_all { finalizer::set(scope, finalizer, false).await } else { Ok(()) }
}

async fn disown(scope: &Scope, handle: &ErasedHandle, child: &Record) -> Result<()> {
    let annotations = Map::from_iter(OWNERSHIP_ANNOTATIONS.map(|name| (name.into(), Value::Null)));
    let patch =
        json!({"metadata": {"resourceVersion": child.resource_version(), "annotations": annotations}});
    let (place, params) = (Place::find(handle, child.key())?, as_manager(&scope.writer.field_manager));
    place.wrote(&scope.requests().patch(&place, &params, Patch::Merge(&patch)).await?).map(drop)
}
