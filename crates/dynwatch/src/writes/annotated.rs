//! Children that name their owner in annotations. The garbage collector ignores them, so a finalizer
//! holds the owner until they are deleted.

use std::sync::Arc;

use kube::api::{Patch, PropagationPolicy};
use serde_json::{Map, Value, json};

use super::{
    Scope, Writer, finalizer,
    ownership::{annotated_key, names_another_child},
    prune::{controlled_children, delete, is_no_copy, owned_kinds},
    request::{Place, as_manager, metadata_patch},
    subject::patch_metadata,
    writer::OWNERSHIP_ANNOTATIONS,
};
use crate::{
    Error, State,
    base::skips::Skipped,
    memory::{FOREGROUND, ORPHAN},
    object::{CHILD_KEY, Link, Record, Tripwire},
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
};

fn is_our_annotated(writer: &Writer, child: &Record) -> bool {
    child.controller().is_some_and(|owner| owner.link == Link::Annotation)
        && writer.has_marked(child) != Some(false)
}

fn children(writer: &Writer, owner: &Record) -> Vec<(Arc<ErasedHandle>, Record)> {
    let mut found = Vec::new();
    for handle in writer.owned.iter().flat_map(ErasedSource::members) {
        for store in handle.view().readable_stores() {
            let ours =
                store.owned_by_uid(owner.uid()).into_iter().filter(|child| is_our_annotated(writer, child));
            found.extend(ours.map(|child| (handle.clone(), child)));
        }
    }
    found
}

/// Whether release 0.2 or an earlier one has adopted the child, so that a copy of it would look the same.
fn lacks_its_name(writer: &Writer, child: &Record) -> bool {
    // `Manager::adopt` writes under the manager's name.
    let manager = writer.mark.split('/').next().unwrap_or_default();
    writer.has_marked(child).is_none()
        && child.annotation(CHILD_KEY).is_none()
        && [&writer.field_manager, &writer.mark, manager]
            .iter()
            .any(|name| child.appliers().has_early_adoption_by(name))
}

/// Whether [`tie_up`] has anything to do, as after bulk adoption.
pub fn has_loose_ends(writer: &Writer, owner: &Record) -> bool {
    let children = children(writer, owner);
    let is_held = || owner.finalizers().contains(&writer.children_finalizer);
    children.iter().any(|(_, child)| lacks_its_name(writer, child))
        || !(children.is_empty() || (is_held() && owner.appliers().tripwire() == Tripwire::Set))
}

/// Holds the owner, and gives each adopted child its own name.
pub async fn tie_up(scope: &Scope) -> Result<()> {
    hold_owner(scope).await?;
    let writer = &scope.writer;
    for (handle, child) in
        children(writer, scope.object()?).iter().filter(|(_, child)| lacks_its_name(writer, child))
    {
        let named =
            set_annotations(scope, handle, child, json!({CHILD_KEY: annotated_key(&child.key())})).await;
        bear_refusal(writer, named, "a child cannot yet be told from a copy of it")?;
    }
    Ok(())
}

/// Gives the owner of annotated children its finalizer and its tripwire.
pub(super) async fn hold_owner(scope: &Scope) -> Result<()> {
    let writer = &scope.writer;
    finalizer::set(scope, &writer.children_finalizer, true).await?;
    bear_refusal(writer, set_tripwire(scope).await, "a delete with `--cascade=orphan` may go unnoticed")
}

/// A role or a policy that refuses such a write must not stop the operator's work. Other failures are tried again.
fn bear_refusal(writer: &Writer, written: Result<()>, what: &str) -> Result<()> {
    match written {
        // It comes with an event, and so with another try.
        Err(error) if error.has_code(409) => Ok(()),
        Err(error) if error.is_denied() => {
            writer.tasks.skips.note(Skipped::Write, 1, || format!("{what}: {error}"));
            Ok(())
        }
        written => written,
    }
}

async fn set_tripwire(scope: &Scope) -> Result<()> {
    let subject = scope.subject()?;
    let needs_one = |owner: &Record| owner.appliers().tripwire() != Tripwire::Set && !owner.is_deleting();
    if !needs_one(&*subject.latest.lock().await) {
        return Ok(());
    }
    let place = Place::find(&subject.handle, subject.given.key())?;
    let stored = scope.requests().get_json(&place).await?.unwrap_or_default();
    let change = |owner: &Record| {
        let is_due = needs_one(owner) && stored["metadata"]["resourceVersion"] == owner.resource_version();
        Ok(is_due.then(|| json!({"managedFields": Tripwire::set_in(&stored)})))
    };
    patch_metadata(scope, false, change).await
}

fn is_original(scope: &Scope, child: &Record) -> bool {
    if scope.writer.has_marked(child).is_some() {
        return is_no_copy(scope, child);
    }
    let is_copy = names_another_child(child);
    let line = || format!("not deleting {child}: its annotations are copied from another object");
    scope.writer.tasks.skips.note(Skipped::Prune, usize::from(is_copy), line);
    !is_copy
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
            let is_ours =
                |child: &&Record| is_our_annotated(&scope.writer, child) && is_original(scope, child);
            for child in children.iter().filter(is_ours) {
                if !child.is_deleting() && !std::mem::replace(&mut is_confirmed, true) {
                    confirm_deletion(scope, propagation == Some(ORPHAN)).await?;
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

/// A restore of etcd can take a deletion back, or bring back one that was to orphan. The children's cache may have
/// caught up before the owner's.
async fn confirm_deletion(scope: &Scope, orphans: bool) -> Result<()> {
    let subject = scope.subject()?;
    let place = Place::find(&subject.handle, subject.given.key())?;
    let is_alike = |stored: &Record| {
        stored.is_deleting() && orphans == (scope.memory.lock().propagation(stored) == Some(ORPHAN))
    };
    match scope.requests().get_record(&place).await? {
        Some(stored) if stored.uid() == subject.given.uid() && !is_alike(&stored) => {
            Err(Error::conflict(place.doing("delete the children of")))
        }
        _ => Ok(()),
    }
}

async fn disown(scope: &Scope, handle: &ErasedHandle, child: &Record) -> Result<()> {
    let annotations = Map::from_iter(OWNERSHIP_ANNOTATIONS.map(|name| (name.into(), Value::Null)));
    set_annotations(scope, handle, child, annotations.into()).await
}

async fn set_annotations(
    scope: &Scope,
    handle: &ErasedHandle,
    child: &Record,
    annotations: Value,
) -> Result<()> {
    let patch = metadata_patch(child, json!({"annotations": annotations}));
    let (place, params) = (Place::find(handle, child.key())?, as_manager(&scope.writer.field_manager));
    place.wrote(&scope.requests().patch(&place, &params, Patch::Merge(&patch)).await?).map(drop)
}
