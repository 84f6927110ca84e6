//! Sends the unsent status, on condition that the object is still as it was.

use kube::api::Patch;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    LastStatus, StatusMemory, StatusWriter, decide,
    decide::StatusStep,
    draft::Draft,
    leftovers,
    unsent::{Unsent, status_in, status_of},
};
use crate::{
    Error,
    base::{clock, skips::Skipped},
    loops::{Fight, LoopStep},
    object::{FieldNames, ManagedFields, Receipt, Record, hash},
    request::{Place, Primary, as_manager, forced_apply},
    values::error::Result,
};

const CONFLICT_RETRIES: usize = 5;
const WRITING: &str = "write the status of";

/// Whether sending the same status again would end the same.
fn is_final(error: &Error) -> bool {
    error.is_denied() || matches!(error, Error::Api(refusal) if Unsent::is_hopeless(refusal.status()))
}

/// Ends the holding back of events, also when the write is cancelled.
struct Sending<'a>(&'a Mutex<StatusMemory>, &'a Primary);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.1.note_held_event(self.0.lock().own_writes.abandon());
    }
}

/// How much of what is due in this pass a request has settled.
#[derive(PartialEq)]
enum Sent {
    All,
    Removals,
    /// They are tried once, since the server may refuse that or put a default back.
    Leftovers,
}

impl StatusWriter<'_> {
    /// Writes the status, if that would change it. True if someone else has changed the object meanwhile and the event
    /// may have been held back.
    pub async fn write(&self) -> Result<bool> {
        self.write_so_far().await?;
        Ok(self.scope.primary().is_ok_and(Primary::take_held_event))
    }

    /// Makes the last write of the pass early. True if the server has taken one, and so has had the object as the pass saw
    /// it. [`Self::write`] gives a failure.
    pub async fn write_as_proof(&self) -> bool {
        self.keep();
        let Some(primary) = self.scope.primary().ok().filter(|_| self.memory.lock().has_unsent()) else {
            return false;
        };
        let before = primary.latest.lock().await.clone();
        if let Err(error) = self.send_until_stored().await {
            self.state.lock().early_failure = Some(error);
            return false;
        }
        let after = primary.latest.lock().await;
        if after.resource_version() == before.resource_version() {
            return false;
        }
        // A restore of etcd can give another state the same resourceVersion.
        if !after.is_alike_but_for_status(&before) {
            primary.note_unseen_change();
        }
        !primary.is_outdated()
    }

    /// Writes in the middle of a pass. It succeeds only if the server has what the pass has set, and had before that what
    /// the pass has judged by.
    pub async fn write_now(&self) -> Result<()> {
        self.scope.sender.check()?;
        let primary = self.scope.primary()?;
        self.keep();
        let due =
            self.memory.lock().unsent.as_ref().map(|unsent| (unsent.draft.clone(), status_of(&unsent.base)));
        let before = primary.latest.lock().await.clone();
        // Noted before the write, since the reconciler may go on after that has failed or was cancelled.
        if let Some((draft, base)) = &due {
            let known = &mut self.state.lock().known;
            known.extend(known.is_empty().then(|| base.clone()));
            known.push(draft.alone());
        }
        self.write_so_far().await.inspect_err(|error| {
            // No `reconcile` will come to set something else, so `cleanup` would fail here for ever.
            if primary.given.is_deleting() && is_final(error) {
                self.memory.lock().unsent.take_if(|unsent| !unsent.drop_invalid());
            }
        })?;
        let place = primary.place()?;
        if self.memory.lock().has_unsent() {
            return Err(Error::put_off(place.doing(WRITING), "it keeps being changed"));
        }
        // If nothing was sent, only the cache says that the server has it.
        let has_sent = primary.latest.lock().await.resource_version() != before.resource_version();
        if let Some((draft, base)) = due.filter(|_| !has_sent) {
            let stored = self.scope.sender.get_record(&place).await?;
            let is_alike = |stored: Record| {
                stored.uid() == before.uid() && draft.is_alike_in(&base, &status_of(&stored))
            };
            self.state.lock().is_overtaken |= !stored.is_some_and(is_alike);
        }
        let mut state = self.state.lock();
        if state.is_overtaken {
            return Err(Error::put_off(
                place.doing(WRITING),
                "someone else has changed it since the pass began",
            ));
        }
        if !primary.is_outdated() {
            state.known.clear();
        }
        Ok(())
    }

    /// Like [`Self::write`], before the object is let go. Only a conflict is an error, since any other failure could hold
    /// the object for ever. If a retry may mend it, the status is kept for as long as the object stays.
    pub async fn write_last(&self) -> Result<()> {
        let error = match self.write().await {
            Err(error) if !error.is_conflict() => error,
            written => return written.map(drop),
        };
        self.scope.sender.check()?;
        let line = || format!("giving up waiting for the last status of {}: {error}", self.scope.work.key);
        self.scope.skips().note(Skipped::Status, 1, line);
        if is_final(&error) {
            self.give_up();
        }
        Ok(())
    }

    fn give_up(&self) {
        let _logs_when_dropped = self.memory.lock().unsent.take();
    }

    pub(super) async fn write_so_far(&self) -> Result<()> {
        self.keep();
        let malformed = self.state.lock().malformed.take();
        let is_due = self.memory.lock().has_unsent();
        let early_failure = self.state.lock().early_failure.take();
        let written = match early_failure {
            Some(error) => Err(error),
            None if is_due => Box::pin(self.send_until_stored()).await,
            None => Ok(()),
        };
        malformed.map_or(written, Err)
    }

    async fn send_until_stored(&self) -> Result<()> {
        let primary = self.scope.primary()?;
        let mut object = primary.latest.lock().await;
        let place = primary.place()?;
        if !place.served.has_status {
            self.give_up();
            return Err(Error::invalid(
                "status",
                &format!("{:?}", *object),
                "its kind has no status subresource",
            ));
        }
        let _sending = Sending(self.memory, primary);
        // The status of an object that has gone is kept until the cache drops that. Until then passes must still see it.
        let gone = || Error::outdated(place.doing(WRITING));
        let mut retries = 0..CONFLICT_RETRIES;
        let mut has_read = false;
        let mut clears_leftovers = true;
        loop {
            match self.send(&place, &mut object, has_read, clears_leftovers).await {
                Ok(Sent::All) => return Ok(()),
                Ok(Sent::Removals) => continue,
                Ok(Sent::Leftovers) => {
                    clears_leftovers = false;
                    continue;
                }
                Err(error) if error.is_object_gone() => return Err(gone()),
                Err(error) if error.is_conflict() && retries.next().is_some() => {}
                Err(error) => {
                    if let (Error::Api(refusal), Some(unsent)) = (&error, &mut self.memory.lock().unsent) {
                        unsent.refused(refusal.status());
                    }
                    return Err(error);
                }
            }
            let stored = self.scope.sender.get_record(&place).await?;
            *object = stored.filter(|stored| stored.uid() == object.uid()).ok_or_else(gone)?;
            has_read = true;
            primary.note_unseen_change();
        }
    }

    /// The draft, and the stored object that it is to change. `object` may be the form that the pass was shown.
    fn due(&self, object: &Record, has_read: bool) -> Option<(Draft, Record)> {
        let mut state = self.state.lock();
        let mut memory = self.memory.lock();
        let unsent = memory.unsent_for(object)?;
        state.is_overtaken |= unsent.base.resource_version() != object.resource_version()
            && !unsent.draft.is_alike_in(&status_of(&unsent.base), &status_of(object));
        // An earlier state, as after a restore of etcd, may show the draft as if it were stored.
        if has_read || object.version_number() >= unsent.base.version_number() {
            unsent.rebase(object);
        }
        Some((unsent.draft.clone(), unsent.base.clone()))
    }

    /// The server has `draft` in this state of the object.
    fn settle(&self, draft: &Draft, stored: &Record, left: u64) {
        let mut memory = self.memory.lock();
        memory.last = Some(LastStatus { receipt: Receipt::new(draft, stored), left, names: draft.names() });
        // More may have been set while the request was under way.
        if let Some(unsent) = memory.unsent.take_if(|unsent| unsent.draft == *draft) {
            unsent.settle();
        }
    }

    /// Gives a hash of the stored status, and what to do about it.
    async fn next_step(
        &self,
        place: &Place,
        draft: &Draft,
        stored: &Record,
        clears_leftovers: bool,
    ) -> Result<(u64, StatusStep)> {
        let last = self.memory.lock().last;
        if let Some(last) = last.filter(|last| last.receipt == Receipt::new(draft, stored)) {
            return Ok((last.left, StatusStep::Skip));
        }
        // A field that someone else has written with our value must become ours too, or it would stay when we drop it.
        let is_claimed = || {
            last.is_some_and(|last| last.names == draft.names())
                || draft.is_held_by(stored.appliers().status_fields(&self.scope.author.field_manager))
        };
        if place.selection().has_whole_status() {
            let cached = status_of(stored);
            let step = decide::by_cache(draft, &cached, clock::timestamp());
            if let Some(step) = step.filter(|step| *step != StatusStep::Skip || is_claimed()) {
                return Ok((hash(&cached), step));
            }
        }
        let is_same = |whole: &Value| {
            let metadata = &whole["metadata"];
            metadata["uid"] == stored.uid() && metadata["resourceVersion"] == stored.resource_version()
        };
        let whole = self.scope.sender.get_json(place).await?;
        let whole = whole.filter(is_same).ok_or_else(|| Error::outdated(place.doing(WRITING)))?;
        let author = &self.scope.author;
        let step = match clears_leftovers.then(|| leftovers::patch(draft, &whole, author)).flatten() {
            Some(patch) => StatusStep::RemoveLeftovers(patch),
            None => decide::by_object(draft, &whole, &author.field_manager, clock::timestamp()),
        };
        Ok((hash(&whole["status"]), step))
    }

    /// One write at most.
    async fn send(
        &self,
        place: &Place,
        object: &mut Record,
        has_read: bool,
        clears_leftovers: bool,
    ) -> Result<Sent> {
        let Some((draft, stored)) = self.due(object, has_read) else { return Ok(Sent::All) };
        let (before, step) = self.next_step(place, &draft, &stored, clears_leftovers).await?;
        let (status, sent) = match step {
            StatusStep::Skip => {
                self.scope.sender.log.skip(place, "its status is as wanted");
                self.settle(&draft, &stored, before);
                return Ok(Sent::All);
            }
            StatusStep::RemoveConditions(status) => (status, Sent::Removals),
            StatusStep::RemoveLeftovers(status) => (status, Sent::Leftovers),
            StatusStep::Apply(status) => (status, Sent::All),
        };
        // Nothing but someone else's change of the status has led to this one.
        let is_turn =
            !self.has_outside_change && self.memory.lock().last.is_some_and(|last| last.left != before);
        let loop_step = match is_turn {
            true => self.loops.begin_turn(place, self.name_fight(place, &draft)).await?,
            false => LoopStep::None,
        };
        if matches!(loop_step, LoopStep::PutOff) {
            return Ok(Sent::All);
        }

        let left;
        (*object, left) = match self.patch(place, &stored, status, &sent).await {
            Err(error) if sent == Sent::Leftovers && error.is_denied() => {
                self.scope
                    .skips()
                    .note(Skipped::Leftover, 1, || format!("leaving what a predecessor has set: {error}"));
                return Ok(sent);
            }
            written => written?,
        };
        self.state.lock().base = Some(object.clone());
        if sent == Sent::All {
            self.settle(&draft, object, left);
        } else {
            let mut memory = self.memory.lock();
            memory.last =
                Some(LastStatus { receipt: Receipt::of(object), left, names: FieldNames::default() });
            if let Some(unsent) = &mut memory.unsent {
                unsent.base = object.clone();
                unsent
                    .draft
                    .removed
                    .retain(|type_| sent == Sent::Leftovers || !draft.removed.contains(type_));
            }
        }
        self.loops.count(loop_step);
        Ok(sent)
    }

    /// Gives the object that it has left, and a hash of its status.
    async fn patch(
        &self,
        place: &Place,
        stored: &Record,
        status: Value,
        sent: &Sent,
    ) -> Result<(Record, u64)> {
        // For a custom resource, the server ignores the UID here.
        let metadata =
            json!({"name": stored.name(), "uid": stored.uid(), "resourceVersion": stored.resource_version()});
        let served = &place.served;
        let body = json!({"apiVersion": served.api_version(), "kind": served.kind, "metadata": metadata, "status": status});
        {
            let mut memory = self.memory.lock();
            memory.own_writes.begin(stored.version_number());
            memory.unsent.iter_mut().for_each(|unsent| unsent.attempt());
        }
        let manager = &self.scope.author.field_manager;
        let (params, patch) = match sent {
            Sent::All => (forced_apply(manager), Patch::Apply(&body)),
            Sent::Removals | Sent::Leftovers => (as_manager(manager), Patch::Merge(&body)),
        };
        let answer = self.scope.sender.patch_subresource(place, "status", &params, patch).await?;
        let written = place.wrote(&answer)?;
        // A restore of etcd can give a namesake the same resourceVersion.
        if written.uid() != stored.uid() {
            let line = || format!("the status of {} {} has reached a namesake", served.kind, place.key);
            self.scope.skips().note(Skipped::Status, 1, line);
            return Err(Error::outdated(place.doing(WRITING)));
        }
        let has_held_event = self.memory.lock().own_writes.stored(&written);
        self.scope.primary()?.note_held_event(has_held_event);
        Ok((written, hash(&status_in(&answer))))
    }

    /// Names whoever else has written the status last, and a field that we set. Ours may stand, and theirs be others.
    async fn name_fight(&self, place: &Place, draft: &Draft) -> Result<Option<Fight>> {
        let Some(mut stored) = self.scope.sender.get_json(place).await? else { return Ok(None) };
        if let Some(entries) = stored.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut) {
            entries.retain(|entry| entry["subresource"] == "status");
        }
        let wanted = json!({"status": draft.alone()});
        Ok(Some(Fight::new(
            place,
            ManagedFields::of(&stored).rival(&wanted, &self.scope.author.field_manager),
        )))
    }
}
