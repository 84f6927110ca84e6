//! Deleting children.

use std::{collections::BTreeSet, sync::Arc};

use kube::api::PropagationPolicy;
use serde_json::{Map, Value};

use super::{Scope, named_kinds, request::Place};
use crate::{
    Effect, Error, State,
    base::skips::Skipped,
    memory::ChildId,
    object::Record,
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
};

/// This controller's children that the pass neither applied nor kept; none after a failed apply.
pub fn unwanted(scope: &Scope, kinds: &[ErasedSource]) -> Result<Vec<(Arc<ErasedHandle>, Record)>> {
    let mut unwanted = Vec::new();
    if scope.has_unfinished_applies() {
        let owner = scope.object()?;
        let line = || {
            format!("not pruning the children of {owner}, because an apply has failed or was never awaited")
        };
        scope.writer.tasks.skips.note(Skipped::Prune, 1, line);
        scope.note_skip_of(
            owner,
            "its children are not pruned, since an apply has failed or was never awaited",
        );
        return Ok(unwanted);
    }
    // The stored form of a child whose apply was put off may still need what the new form does not.
    if scope.resume_at().is_some() {
        scope.note_skip_of(scope.object()?, "its children are not pruned while a write is put off");
        return Ok(unwanted);
    }
    for handle in kinds.iter().flat_map(ErasedSource::members) {
        scope.check_owned(&handle)?;
        if scope.ledger.lock().kinds.spares(&handle) {
            continue;
        }
        for child in controlled_children(scope, &handle, &[State::Ready])?
            .0
            .into_iter()
            .filter(|child| !child.is_deleting())
        {
            if !scope.wants(&child)
                && scope.writer.has_marked(&child) == Some(true)
                && is_no_copy(scope, &child)
            {
                unwanted.push((handle.clone(), child));
            }
        }
    }
    // A kind can be in several watches.
    let mut seen = BTreeSet::new();
    unwanted.retain(|(_, child)| seen.insert(child.uid().to_owned()));
    Ok(unwanted)
}

/// For an object with our mark.
pub(super) fn is_no_copy(scope: &Scope, child: &Record) -> bool {
    let (writer, is_ours) = (&scope.writer, scope.writer.has_applied(child));
    let line = || {
        format!(
            "not deleting {child}: it has the mark of {}, but {} has never applied it",
            writer.mark, writer.field_manager
        )
    };
    writer.tasks.skips.note(Skipped::Prune, usize::from(!is_ours), line);
    if !is_ours {
        scope.note_skip_of(child, "it is not deleted, since this controller has never applied it");
    }
    is_ours
}

/// The declared watches that may hold children, and those of kinds that passes have named.
pub fn owned_kinds(scope: &Scope) -> Result<Vec<ErasedSource>> {
    let named = named_kinds::watches(scope)?.into_iter().map(ErasedSource::One);
    Ok(scope.writer.owned.iter().cloned().chain(named).collect())
}

pub async fn prune(scope: &Scope, kinds: &[ErasedSource]) -> Result<()> {
    delete_unwanted(scope, kinds).await?;
    Box::pin(named_kinds::forget_unused(scope)).await
}

async fn delete_unwanted(scope: &Scope, kinds: &[ErasedSource]) -> Result<()> {
    let unwanted = unwanted(scope, kinds)?;
    if unwanted.is_empty() {
        return Ok(());
    }
    let spare = |reason| unwanted.iter().for_each(|(_, child)| scope.note_skip_of(child, reason));
    let checked = check_owner_is_current(scope, "prune the children of").await;
    checked.inspect_err(|_| spare("it is not pruned yet, since its owner may have changed"))?;
    // After the children were found: a kind that has returned meanwhile has brought some that the pass never saw.
    if scope.writer.answers() != scope.answers || scope.has_new_answers() {
        spare("it is not pruned yet, since a kind has come, gone or changed meanwhile");
        return Err(outdated_answers(scope));
    }
    let mut first_error = None;
    for (handle, child) in unwanted {
        first_error =
            first_error
                .or(remove(scope, &handle, &child, PropagationPolicy::Background, Effect::Prune).await.err());
    }
    first_error.map_or(Ok(()), Err)
}

pub fn outdated_answers(scope: &Scope) -> Error {
    Error::not_now(
        format!("prune the children of {}", scope.work.key),
        "a kind has come, gone or changed meanwhile",
    )
}

/// The pass has judged by the cached owner. If that is out of date, another replica may have made these children
/// for a newer spec.
pub(super) async fn check_owner_is_current(scope: &Scope, verb: &str) -> Result<()> {
    let subject = scope.subject()?;
    let (owner, place) = (subject.latest.lock().await, Place::find(&subject.handle, subject.given.key())?);
    let stored = scope.requests().get_record(&place).await?;
    // By content, since resourceVersions repeat after a restore of etcd. The pass may have been shown an unsent status.
    let without_status = |object: &Record| {
        let mut fields: Map<String, Value> = object.parse().unwrap_or_default();
        fields.remove("status");
        (object.resource_version().to_owned(), fields)
    };
    stored
        .filter(|stored| without_status(stored) == without_status(&owner) && !scope.ledger.lock().is_outdated)
        .map(drop)
        .ok_or_else(|| Error::conflict(place.doing(verb)))
}

/// The object's children in the lanes whose state is `trusted`, and whether every lane was. If not, the pass is
/// run again when the watch changes.
pub(super) fn controlled_children(
    scope: &Scope,
    handle: &ErasedHandle,
    trusted: &[State],
) -> Result<(Vec<Record>, bool)> {
    let (view, uid, mut children) = (handle.view(), scope.object()?.uid(), Vec::new());
    let lanes = scope.lanes_with_children(&view);
    let mut complete = lanes.is_ok();
    for lane in lanes.unwrap_or_default() {
        match lane.state() {
            State::Absent => {}
            state if trusted.contains(&state) => children.extend(lane.store.owned_by_uid(uid)),
            _ => complete = false,
        }
    }
    if !complete {
        scope.wait_for(view.wait);
    }
    children.retain(|child| child.controller().is_some_and(|owner| owner.uid == uid));
    Ok((children, complete))
}

/// Deletes exactly this state of an object.
pub async fn delete(
    scope: &Scope,
    handle: &ErasedHandle,
    object: &Record,
    propagation: PropagationPolicy,
) -> Result<()> {
    remove(scope, handle, object, propagation, Effect::Delete).await
}

async fn remove(
    scope: &Scope,
    handle: &ErasedHandle,
    object: &Record,
    propagation: PropagationPolicy,
    effect: Effect,
) -> Result<()> {
    scope.check_owned(handle)?;
    let place = match Place::of(handle, object) {
        Err(Error::Unavailable(unavailable)) if unavailable.state() == State::Absent => return Ok(()),
        place => place?,
    };
    scope.requests().delete(&place, object, propagation, effect).await?;
    // Making it again would be no turn of a loop.
    scope.memory.lock().applied.remove(&ChildId::of(object));
    tracing::info!("deleted {object:?}");
    Ok(())
}
