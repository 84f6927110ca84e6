//! Writes the status that a pass has drafted, in one request.
//!
//! A manager's apply erases whatever it applied before and leaves out now. So fields and conditions
//! that the pass did not set are sent again, and `managedFields` tells which those are.
//!
//! The draft is in the object's memory from before the request until the server has it. One that is still there at the
//! next pass is sent first, and if that fails too, the pass is shown the object as if it had been stored.

use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Scope,
    condition::check_type,
    desired::json_object,
    loops, noting,
    request::{Place, as_manager},
};
use crate::{
    Condition, Error,
    base::skips::Skipped,
    memory::{
        Draft, Fight, Receipt, SharedMemory, Unsent,
        draft::{CONDITIONS, conditions, fields},
        status_in, status_of,
    },
    object::{
        Record, hash,
        managed::{applied_by, extract, is_subset, rival},
    },
    values::error::Result,
    watch::ErasedHandle,
};

const CONFLICT_RETRIES: usize = 5;
const STATUS_AS_WANTED: &str = "its status is as wanted";

/// What this manager has to send again so that nothing is lost.
fn to_carry(object: &Value, manager: &str) -> Value {
    let mut ours =
        applied_by(object, manager, "status").map_or(json!({}), |set| extract(object, set)["status"].take());
    // Without `x-kubernetes-list-type: map`, the list is one value, and holds the others' conditions too.
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    let mut sets = entries.filter_map(|entry| entry["fieldsV1"]["f:status"]["f:conditions"].as_object());
    if !sets.any(|set| set.keys().any(|step| step.starts_with("k:")))
        && !conditions(&object["status"]).is_empty()
    {
        ours = Value::Object(fields(&ours));
        ours[CONDITIONS] = object["status"][CONDITIONS].clone();
    }
    ours
}

pub fn set_condition(scope: &Scope, condition: &Condition) {
    edit(
        scope,
        scope.object().and_then(|object| condition.to_json(object.generation())),
        Draft::set_condition,
    );
}

pub fn remove_condition(scope: &Scope, type_: &str) {
    let checked = scope.object().and_then(|_| check_type(type_.trim()));
    edit(scope, checked.map(|()| type_.trim().into()), Draft::remove_condition);
}

pub fn set_fields(scope: &Scope, status: &impl Serialize) {
    edit(scope, scope.object().and_then(|_| json_object("status", status)), |draft, status| {
        draft.set_fields(&status.into())
    });
}

fn edit<T>(scope: &Scope, part: Result<T>, set: impl FnOnce(&mut Draft, T)) {
    if matches!(scope.requests().check(), Err(Error::PassEnded)) {
        let line =
            || format!("dropping a status that {} has set after its pass had ended", scope.writer.mark);
        return scope.writer.tasks.skips.note(Skipped::Status, 1, line);
    }
    let mut ledger = scope.ledger.lock();
    match part {
        Ok(part) => set(&mut ledger.status, part),
        Err(error) => _ = ledger.malformed_status.get_or_insert(error),
    }
}

/// The object as a pass is to see it: with any status that an earlier pass has set and the server lacks.
pub fn with_unsent(memory: &SharedMemory, handle: &ErasedHandle, object: Record) -> Record {
    let draft = {
        let mut memory = memory.lock();
        memory.unsent.take_if(|unsent| unsent.base.uid() != object.uid());
        let Some(unsent) = &mut memory.unsent else { return object };
        // A write may have read a later state than the cache has.
        if object.version_number() >= unsent.base.version_number() {
            unsent.rebase(&object);
        }
        unsent.draft.clone()
    };
    let show = || {
        let mut shown: Value = object.parse().ok()?;
        shown["status"] = draft.shown_over(&shown["status"]);
        // Not through a `Place`, which a watch that has just become forbidden would not give.
        handle
            .informer()
            .identity
            .selection
            .scanner(handle.view().served()?)
            .object(shown.to_string().as_bytes())
            .ok()
    };
    show().unwrap_or(object)
}

/// The object as the scope's writes have left it.
pub async fn latest(scope: &Scope) -> Result<Record> {
    Ok(scope.subject()?.latest.lock().await.clone())
}

/// Ends the holding back of events, also when the write is cancelled.
struct Sending<'a>(&'a Scope);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let has_held_event = self.0.memory.lock().own_write.abandon();
        self.0.ledger.lock().has_held_event |= has_held_event;
    }
}

/// Writes the status, if that would change it. True if someone else has changed the object meanwhile
/// and the event may have been held back.
pub async fn write(scope: &Scope) -> Result<bool> {
    write_so_far(scope).await?;
    Ok(std::mem::take(&mut scope.ledger.lock().has_held_event))
}

/// Writes in the middle of a pass. It succeeds only if the server has what the pass has set, and had before that what
/// the pass has judged by.
pub async fn write_now(scope: &Scope) -> Result<()> {
    scope.requests().check()?;
    let subject = scope.subject()?;
    scope.keep_status();
    let unsent =
        scope.memory.lock().unsent.as_ref().map(|unsent| (unsent.draft.clone(), unsent.base.clone()));
    let before = latest(scope).await?;
    // Noted before the write, since the reconciler may go on after that has failed or was cancelled.
    if let Some((draft, base)) = &unsent {
        let known = &mut scope.ledger.lock().known_statuses;
        known.extend(known.is_empty().then(|| status_of(base)));
        known.push(draft.alone());
    }
    write_so_far(scope).await.inspect_err(|error| {
        // No `reconcile` will come to set something else, so `cleanup` would fail here for ever.
        if subject.given.is_deleting() && is_final(error) {
            scope.memory.lock().unsent.take_if(|unsent| !unsent.drop_invalid());
        }
    })?;

    let place = Place::find(&subject.handle, before.key())?;
    let not_now = |why| Error::not_now(place.doing("write the status of"), why);
    if scope.memory.lock().unsent.is_some() {
        return Err(not_now("it keeps being changed"));
    }
    // If nothing was sent, only the cache says that the server has it.
    if let Some((draft, base)) = unsent
        && latest(scope).await?.resource_version() == before.resource_version()
    {
        let stored = scope.requests().get_record(&place).await?.filter(|stored| stored.uid() == before.uid());
        scope.ledger.lock().is_status_overtaken |=
            stored.is_none_or(|stored| !draft.is_alike_in(&status_of(&base), &status_of(&stored)));
    }
    let mut ledger = scope.ledger.lock();
    if ledger.is_status_overtaken {
        return Err(not_now("someone else has changed it since the pass began"));
    }
    if !ledger.is_outdated {
        ledger.known_statuses.clear();
    }
    Ok(())
}

async fn write_so_far(scope: &Scope) -> Result<()> {
    scope.keep_status();
    let (malformed, is_due) =
        (scope.ledger.lock().malformed_status.take(), scope.memory.lock().unsent.is_some());
    let written = if is_due { Box::pin(send_until_stored(scope)).await } else { Ok(()) };
    malformed.map_or(written, Err)
}

/// Whether sending the same status again would end the same.
fn is_final(error: &Error) -> bool {
    matches!(error, Error::Api(refusal) if Unsent::is_hopeless(refusal.status()) || error.has_code(403))
}

/// Like [`write()`], before the object is let go. Only a conflict is an error, since any other failure could hold the
/// object for ever. If a retry may mend it, the status is kept for as long as the object stays.
pub async fn write_last(scope: &Scope) -> Result<()> {
    let error = match write(scope).await {
        Err(error) if !error.has_code(409) => error,
        written => return written.map(drop),
    };
    scope.requests().check()?;
    let line = || format!("giving up waiting for the last status of {}: {error}", scope.work.key);
    scope.writer.tasks.skips.note(Skipped::Status, 1, line);
    if is_final(&error) {
        let _given_up = scope.memory.lock().unsent.take();
    }
    Ok(())
}

async fn send_until_stored(scope: &Scope) -> Result<()> {
    let subject = scope.subject()?;
    let mut object = subject.latest.lock().await;
    let (place, mut retries) = (Place::find(&subject.handle, object.key())?, 0..CONFLICT_RETRIES);
    if !place.served.has_status {
        let _given_up = scope.memory.lock().unsent.take();
        return Err(Error::invalid(
            "status",
            &format!("{:?}", *object),
            "its kind has no status subresource",
        ));
    }
    // The status of an object that has gone is kept until the cache drops that. Until then passes must still see it.
    let (_sending, gone) = (Sending(scope), || Error::conflict(place.doing("write the status of")));
    let mut has_read = false;
    loop {
        match send(scope, &place, &mut object, has_read).await {
            Ok(Sent::All) => return Ok(()),
            Ok(Sent::Removals) => continue,
            Err(error) if error.is_object_gone() => return Err(gone()),
            Err(error) if error.has_code(409) && retries.next().is_some() => {}
            Err(error) => {
                if let (Error::Api(refusal), Some(unsent)) = (&error, &mut scope.memory.lock().unsent) {
                    unsent.refused(refusal.status());
                }
                return Err(error);
            }
        }
        let stored = scope.requests().get_record(&place).await?;
        let Some(stored) = stored.filter(|stored| stored.uid() == object.uid()) else {
            return Err(gone());
        };
        (*object, has_read) = (stored, true);
        scope.ledger.lock().skipped_a_change();
    }
}

enum Sent {
    /// All that is to be sent in this pass.
    All,
    Removals,
}

/// One request at most, on condition that the object is still as it was.
async fn send(scope: &Scope, place: &Place, object: &mut Record, has_read: bool) -> Result<Sent> {
    // The base is what is stored; `object` may be the form that the pass was shown.
    let (draft, stored, last, is_overtaken) = {
        let memory = &mut *scope.memory.lock();
        memory.unsent.take_if(|unsent| unsent.base.uid() != object.uid());
        let Some(unsent) = &mut memory.unsent else { return Ok(Sent::All) };
        let is_overtaken = unsent.base.resource_version() != object.resource_version()
            && !unsent.draft.is_alike_in(&status_of(&unsent.base), &status_of(object));
        // An earlier state, as after a restore of etcd, may show the draft as if it were stored.
        if has_read || object.version_number() >= unsent.base.version_number() {
            unsent.rebase(object);
        }
        (unsent.draft.clone(), unsent.base.clone(), memory.status, is_overtaken)
    };
    scope.ledger.lock().is_status_overtaken |= is_overtaken;
    let settle = |status: (Receipt, u64)| {
        let mut memory = scope.memory.lock();
        memory.status = Some(status);
        // More may have been set while the request was under way.
        memory.unsent.take_if(|unsent| unsent.draft == draft).into_iter().for_each(|unsent| unsent.settle());
    };
    if let Some(last) = last.filter(|last| last.0 == Receipt::new(&draft, &stored)) {
        scope.note_skip(place, STATUS_AS_WANTED);
        settle(last);
        return Ok(Sent::All);
    }
    let (before, change) = plan(scope, &draft, place, &stored).await?;
    let Some((status, sent)) = change else {
        scope.note_skip(place, STATUS_AS_WANTED);
        settle((Receipt::new(&draft, &stored), hash(&before)));
        return Ok(Sent::All);
    };

    // Nothing but someone else's change of the status has led to this one.
    let is_turn = !scope.is_stirred && last.is_some_and(|last| last.1 != hash(&before));
    if is_turn && loops::puts_off_turn(scope) {
        scope.note_skip(place, noting::IN_A_LOOP);
        return Ok(Sent::All);
    }
    let fight = if is_turn && loops::wants_report(scope) { name_fight(scope, place).await? } else { None };
    // For a custom resource, the server ignores the UID here.
    let metadata =
        json!({"name": stored.name(), "uid": stored.uid(), "resourceVersion": stored.resource_version()});
    let body = json!({"apiVersion": place.served.api_version(), "kind": place.served.kind, "metadata": metadata, "status": status});
    {
        let mut memory = scope.memory.lock();
        memory.own_write.begin(stored.version_number());
        memory.unsent.iter_mut().for_each(|unsent| unsent.attempt());
    }
    let (params, patch) = match sent {
        Sent::All => (PatchParams::apply(&scope.writer.field_manager).force(), Patch::Apply(&body)),
        Sent::Removals => (as_manager(&scope.writer.field_manager), Patch::Merge(&body)),
    };
    let answer = scope.requests().patch_subresource(place, "status", &params, patch).await?;
    let written = place.wrote(&answer)?;
    // A restore of etcd can give a namesake the same resourceVersion.
    if written.uid() != object.uid() {
        let line = || format!("the status of {} {} has reached a namesake", place.served.kind, place.key);
        scope.writer.tasks.skips.note(Skipped::Status, 1, line);
        return Err(Error::conflict(place.doing("write the status of")));
    }
    *object = written;
    let has_held_event = scope.memory.lock().own_write.stored(object.version_number());
    scope.ledger.lock().has_held_event |= has_held_event;
    scope.ledger.lock().status_base = Some(object.clone());
    let left = hash(&status_in(&answer));
    if let Sent::All = sent {
        settle((Receipt::new(&draft, object), left));
    } else {
        let memory = &mut *scope.memory.lock();
        memory.status = Some((Receipt::of(object), left));
        if let Some(unsent) = &mut memory.unsent {
            unsent.base = object.clone();
            unsent.draft.removed.retain(|type_| !draft.removed.contains(type_));
        }
    }
    if is_turn {
        loops::count_turn(scope, fight).await;
    }
    Ok(sent)
}

/// Names whoever else has written the status last, and a field that we set. Ours may stand, and theirs be others.
async fn name_fight(scope: &Scope, place: &Place) -> Result<Option<Fight>> {
    let Some(answer) = scope.requests().get(place).await? else { return Ok(None) };
    let (mut stored, draft) =
        (place.json(&answer)?, scope.memory.lock().unsent.as_ref().map(|unsent| unsent.draft.alone()));
    if let Some(entries) = stored.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut) {
        entries.retain(|entry| entry["subresource"] == "status");
    }
    let (field, manager) = rival(&stored, &json!({"status": draft}), &scope.writer.field_manager);
    Ok(Some(Fight { kind: place.served.kind.clone(), key: place.key.clone(), field, manager }))
}

/// A merge patch of the status without the conditions to remove, if it has any. An apply would leave those that another
/// manager holds, such as an operator that ours has replaced.
fn removals(draft: &Draft, stored: &Value) -> Option<(Value, Sent)> {
    let (removed, kept): (Vec<_>, Vec<_>) =
        conditions(stored).iter().partition(|condition| draft.removes(condition));
    // An empty list stays, since the schema may require one.
    (!removed.is_empty()).then(|| (json!({CONDITIONS: kept}), Sent::Removals))
}

/// The stored status, and the one to send unless it is stored already.
async fn plan(
    scope: &Scope,
    draft: &Draft,
    place: &Place,
    object: &Record,
) -> Result<(Value, Option<(Value, Sent)>)> {
    // The cache has no `managedFields`. It is enough when nothing changes, or when the draft covers the whole status.
    if place.selection().has_whole_status() {
        let cached = status_of(object);
        if let Some(removals) = removals(draft, &cached) {
            return Ok((cached, Some(removals)));
        }
        let (alone, with_all) = (draft.over(&cached, &Value::Null), draft.over(&cached, &cached));
        if with_all == cached || draft.is_empty() {
            return Ok((cached, None));
        }
        let nothing_to_carry =
            conditions(&alone).len() == conditions(&with_all).len() && fields(&alone) == fields(&with_all);
        if nothing_to_carry && !is_subset(&alone, &cached) {
            return Ok((cached, Some((alone, Sent::All))));
        }
    }
    let stored = scope.requests().get_json(place).await?;
    let is_same = |stored: &Value| {
        let metadata = &stored["metadata"];
        metadata["uid"] == object.uid() && metadata["resourceVersion"] == object.resource_version()
    };
    let mut stored =
        stored.filter(is_same).ok_or_else(|| Error::conflict(place.doing("write the status of")))?;
    let carried = to_carry(&stored, &scope.writer.field_manager);
    let status = Some(draft.over(&stored["status"], &carried)).filter(|status| *status != carried);
    let change = removals(draft, &stored["status"]).or(status.map(|status| (status, Sent::All)));
    Ok((stored["status"].take(), change))
}
