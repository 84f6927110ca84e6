//! The status of the object being reconciled.
//!
//! A pass sets a `Draft`. That goes into the object's memory as `Unsent` before any request, and stays there until the
//! server has it. One that is still there at the next pass is sent first, and if that fails too, the pass is shown the
//! object as if it had been stored. `decide` and `leftovers` say what to send, and `write` sends it.

mod aside;
mod condition;
mod decide;
mod draft;
mod leftovers;
mod own_write;
mod unsent;
mod write;

pub(crate) use aside::stored_condition;
pub use condition::Condition;
#[cfg(feature = "schemars")]
pub use condition::conditions_schema;
use parking_lot::Mutex;
use serde_json::Value;
pub(crate) use unsent::status_of;

use self::{condition::check_type, draft::Draft, own_write::OwnWrites, unsent::Unsent};
use crate::{
    Error,
    base::{clock, skips::Skipped},
    cluster::ErasedHandle,
    loops::Loops,
    object::{FieldNames, Receipt, Record},
    request::Scope,
    values::error::Result,
};

/// What outlasts a pass.
#[derive(Default)]
pub(crate) struct StatusMemory {
    last: Option<LastStatus>,
    unsent: Option<Box<Unsent>>,
    own_writes: OwnWrites,
}

/// The last write, or the last look that found none needed.
#[derive(Clone, Copy)]
struct LastStatus {
    /// So that the same draft is not sent again.
    receipt: Receipt,
    /// A hash of the status that it has left.
    left: u64,
    /// The fields that the draft had.
    names: FieldNames,
}

impl StatusMemory {
    pub fn is_empty(&self) -> bool {
        self.last.is_none() && self.unsent.is_none() && self.own_writes.is_idle()
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Whether the event for this state is, or may be, that of our own write.
    pub fn absorbs(&mut self, object: &Record) -> bool {
        self.own_writes.absorbs(object)
    }

    /// The next pass will not take a write for done because this process has sent it.
    pub fn forget_writes(&mut self) {
        self.last = None;
    }

    /// What was set for a namesake is given up.
    fn unsent_for(&mut self, object: &Record) -> Option<&mut Unsent> {
        self.unsent.take_if(|unsent| unsent.base.uid() != object.uid());
        self.unsent.as_deref_mut()
    }

    /// The object as a pass is to see it: with any status that an earlier pass has set and the server lacks.
    pub fn show_unsent(&mut self, handle: &ErasedHandle, object: Record) -> Record {
        let Some(unsent) = self.unsent_for(&object) else { return object };
        // A write may have read a later state than the cache has.
        if object.version_number() >= unsent.base.version_number() {
            unsent.rebase(&object);
        }
        let show = || {
            let mut shown: Value = object.parse().ok()?;
            shown["status"] = unsent.draft.shown_over(&shown["status"], clock::timestamp());
            // Not through a `Place`, which a watch that has just become forbidden would not give.
            let mut scanner = handle.informer().identity.selection.scanner(handle.view().served()?);
            scanner.object(shown.to_string().as_bytes()).ok()
        };
        show().unwrap_or(object)
    }
}

/// What ends with a pass.
#[derive(Default)]
pub(crate) struct StatusState {
    draft: Draft,
    /// The first malformed part. The rest is still written.
    malformed: Option<Error>,
    /// The last write of the pass was made early, and has failed.
    early_failure: Option<Error>,
    /// The object as this pass's last status write has left it, which a further status is to change.
    base: Option<Record>,
    /// A write has found that someone else has changed what the pass has set.
    is_overtaken: bool,
    /// The status that the pass was given, and those that it has tried to write. It is empty unless one of these writes
    /// may have moved on to a state that the pass has not seen.
    known: Vec<Value>,
}

#[derive(Clone, Copy)]
pub(crate) struct StatusWriter<'a> {
    pub scope: &'a Scope,
    pub loops: Loops<'a>,
    pub memory: &'a Mutex<StatusMemory>,
    pub state: &'a Mutex<StatusState>,
    /// Something other than the object itself has changed since the last pass.
    pub has_outside_change: bool,
}

impl StatusWriter<'_> {
    pub fn set_condition(&self, condition: &Condition) {
        self.edit(|object| condition.to_json(object.generation()), Draft::set_condition);
    }

    /// Does nothing unless the pass has set `before`, and has yet to write it.
    pub fn replace_condition(&self, before: &Condition, after: &Condition) {
        let before = self.scope.object().and_then(|object| before.to_json(object.generation()));
        if before.is_ok_and(|before| self.state.lock().draft.conditions.contains(&before)) {
            self.set_condition(after);
        }
    }

    pub fn remove_condition(&self, type_: &str) {
        self.edit(|_| check_type(type_).map(|()| type_.into()), Draft::remove_condition);
    }

    pub fn set_fields(&self, status: Result<Value>) {
        self.edit(|_| status, |draft, status| draft.set_fields(&status));
    }

    fn edit<T>(&self, part: impl FnOnce(&Record) -> Result<T>, set: impl FnOnce(&mut Draft, T)) {
        if self.scope.sender.has_ended() {
            let line = || {
                format!("dropping a status that {} has set after its pass had ended", self.scope.author.mark)
            };
            return self.scope.skips().note(Skipped::Status, 1, line);
        }
        if self.scope.leaves_to_leader("statuses") {
            return;
        }
        let part = self.scope.object().and_then(part);
        let mut state = self.state.lock();
        match part {
            Ok(part) => set(&mut state.draft, part),
            Err(error) => _ = state.malformed.get_or_insert(error),
        }
    }

    /// Moves what has been set so far into the memory, where it outlasts the pass.
    pub fn keep(&self) {
        let mut state = self.state.lock();
        let draft = std::mem::take(&mut state.draft);
        if draft.is_empty() {
            return;
        }
        let Ok(given) = self.scope.object() else { return };
        let base = state.base.as_ref().unwrap_or(given);
        let mut memory = self.memory.lock();
        let unsent =
            memory.unsent.get_or_insert_with(|| Unsent::new(base.clone(), self.scope.skips().clone()).into());
        unsent.extend(draft);
        if !state.known.is_empty() {
            unsent.yield_to_unseen(&state.known);
        }
    }
}
