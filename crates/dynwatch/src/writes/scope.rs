//! What one pass has written, and means to write, on behalf of one object.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;

use super::{Requests, Writer, named_kinds::NamedKinds};
use crate::{
    Error,
    base::{clock, random::HashSet},
    claims::Tally,
    history::Trail,
    informer::{LaneView, View},
    memory::{ChildId, Draft, SharedMemory, Unsent},
    object::{Record, hash},
    queue::Work,
    values::{error::Result, state::Wait},
    watch::ErasedHandle,
};

/// What ends with the pass. What outlasts it is in the object's memory.
#[derive(Default)]
pub(super) struct Ledger {
    /// Applied or kept in this pass.
    pub wanted: HashSet<ChildId>,
    /// Hashes of their UIDs.
    pub wanted_uids: HashSet<u64>,
    /// The pass has asked for the finalizer that holds an owner of annotated children.
    pub has_children_finalizer: bool,
    /// Applies that failed, were cancelled or are still running.
    pub unfinished: usize,
    pub status: Draft,
    /// The first malformed part of the status. The rest is still written.
    pub malformed_status: Option<Error>,
    /// A write has found the object changed by someone else, so the pass has judged by an older one.
    pub is_outdated: bool,
    pub has_taken_turn: bool,
    pub has_rewritten: bool,
    /// In a world: when the writes that were put off, because they are part of a loop, may be made.
    pub resume_at: Option<Instant>,
    pub waits: Vec<Wait>,
    /// When something that the pass has judged may change with no event.
    wakes_at: Option<Instant>,
    /// The object as this pass's last status write has left it, which a further status is to change.
    pub status_base: Option<Record>,
    /// A status write has found that someone else has changed what the pass has set.
    pub is_status_overtaken: bool,
    /// The status that the pass was given, and those that it has tried to write. It is empty unless one of these writes
    /// may have moved on to a state that the pass has not seen.
    pub known_statuses: Vec<Value>,
    /// A write has met someone else's change, whose event may be held back or never come.
    pub has_held_event: bool,
    pub tally: Option<Box<Tally>>,
    pub kinds: NamedKinds,
}

impl Ledger {
    /// A write goes on from someone else's change. Another pass is due, since a list that replaces the watch would show
    /// only this pass's last write, and that of a status causes none.
    pub fn skipped_a_change(&mut self) {
        (self.is_outdated, self.has_held_event) = (true, true);
    }
}

/// The object that a pass writes for.
pub(super) struct Subject {
    pub handle: Arc<ErasedHandle>,
    /// As the pass was given it.
    pub given: Record,
    /// With the pass's own changes to it. The lock is held over each such write, so they are made one at a time.
    pub latest: tokio::sync::Mutex<Record>,
}

pub(crate) struct Scope {
    pub writer: Arc<Writer>,
    /// The key that its claims wake.
    pub work: Work,
    /// `None` after a deletion, and for a world's objects that have no owner.
    subject: Option<Subject>,
    pub(super) memory: SharedMemory,
    pub(super) ledger: Mutex<Ledger>,
    /// [`Writer::answers`], from before the pass read anything.
    pub(super) answers: u64,
    /// Something other than the object itself has changed since the last pass.
    pub(super) is_stirred: bool,
    pub trail: Trail,
    ended: AtomicBool,
}

impl Scope {
    pub fn new(
        writer: Arc<Writer>,
        work: Work,
        subject: Option<Record>,
        memory: SharedMemory,
        answers: u64,
        trail: Trail,
    ) -> Self {
        let (is_stirred, lookouts) = {
            let memory = &mut *memory.lock();
            (std::mem::take(&mut memory.is_stirred), std::mem::take(&mut memory.lookouts))
        };
        drop(lookouts);
        Self {
            answers,
            is_stirred,
            trail,
            writer,
            subject: work.handle.clone().zip(subject).map(|(handle, given)| Subject {
                handle,
                latest: given.clone().into(),
                given,
            }),
            work,
            memory,
            ledger: Mutex::default(),
            ended: AtomicBool::new(false),
        }
    }

    pub fn requests(&self) -> Requests<'_> {
        Requests {
            transport: &self.writer.transport,
            gate: &self.writer.gate,
            ended: &self.ended,
            limit: self.writer.world_limit.as_ref(),
            trail: &self.trail,
        }
    }

    pub(super) fn subject(&self) -> Result<&Subject> {
        self.subject.as_ref().ok_or_else(|| Error::invalid("call", "", "the object has been deleted"))
    }

    pub fn object(&self) -> Result<&Record> {
        Ok(&self.subject()?.given)
    }

    /// Whether the pass has the watch from [`Context::owns`](crate::Context::owns).
    pub fn has_named(&self, handle: &ErasedHandle) -> bool {
        handle.informer().identity.is_claimed && self.ledger.lock().kinds.contains(handle)
    }

    pub fn check_owned(&self, handle: &ErasedHandle) -> Result<()> {
        match handle.informer().identity.is_claimed {
            false => self.writer.check_declared(handle, &self.writer.owned, "owns"),
            true if self.has_named(handle) => Ok(()),
            true => Err(Error::invalid(
                "write to",
                &handle.kind().to_string(),
                "the handle is from another object or pass",
            )),
        }
    }

    /// Only annotated children lie outside the namespace of an object that has one.
    pub(super) fn has_children_elsewhere(&self) -> Result<bool> {
        let owner = self.object()?;
        Ok(owner.namespace().is_empty()
            || self.ledger.lock().has_children_finalizer
            || owner.finalizers().contains(&self.writer.children_finalizer))
    }

    /// The lanes that can hold children of the object. Trouble in the others does not count.
    pub fn lanes_with_children<'a>(&self, view: &'a View) -> Result<Vec<&'a LaneView>> {
        if self.has_children_elsewhere()? {
            view.check_namespaces_known()?;
            return Ok(view.lanes.values().collect());
        }
        Ok(Vec::from_iter(view.lane(self.object()?.namespace())?))
    }

    /// Whether an apply has failed, was cancelled or is still running.
    pub fn has_unfinished_applies(&self) -> bool {
        self.ledger.lock().unfinished > 0
    }

    /// Spares a child from pruning in this pass.
    pub fn keep(&self, child: &Record) {
        self.ledger.lock().wanted.insert(ChildId::of(child));
        self.keep_uid(child);
    }

    pub(super) fn keep_uid(&self, child: &Record) {
        self.ledger.lock().wanted_uids.insert(hash(child.uid()));
    }

    pub(super) fn wants(&self, child: &Record) -> bool {
        let ledger = self.ledger.lock();
        ledger.wanted_uids.contains(&hash(child.uid())) || ledger.wanted.contains(&ChildId::of(child))
    }

    /// Has the pass run again when a watch changes.
    pub fn wait_for(&self, wait: Wait) {
        let waits = &mut self.ledger.lock().waits;
        if waits.iter().all(|known| known.watch != wait.watch) {
            waits.push(wait);
        }
    }

    /// Has the pass run again after this time at the latest.
    pub fn wake_after(&self, time: Duration) {
        let (at, earliest) = (clock::after(clock::now(), time), &mut self.ledger.lock().wakes_at);
        *earliest = Some(earliest.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.ledger.lock().wakes_at
    }

    /// Moves the status that has been set so far into the object's memory, where it outlasts the pass.
    pub(super) fn keep_status(&self) {
        let (draft, base, known) = {
            let ledger = &mut *self.ledger.lock();
            (std::mem::take(&mut ledger.status), ledger.status_base.clone(), ledger.known_statuses.clone())
        };
        if let Some(subject) = self.subject.as_ref().filter(|_| !draft.is_empty()) {
            let new = || {
                Unsent::new(base.unwrap_or_else(|| subject.given.clone()), self.writer.tasks.skips.clone())
                    .into()
            };
            let mut memory = self.memory.lock();
            let unsent = memory.unsent.get_or_insert_with(new);
            unsent.extend(draft);
            if !known.is_empty() {
                unsent.yield_to_unseen(&known);
            }
        }
    }

    /// When writes that were put off may be made.
    pub fn resume_at(&self) -> Option<Instant> {
        self.ledger.lock().resume_at
    }

    /// Refuses further writes. It is also called when a pass is cancelled, whose status must not be lost.
    pub fn end(&self) {
        if !self.ended.swap(true, Ordering::AcqRel) {
            self.keep_status();
        }
    }

    /// Ends the pass, and gives the watches that it waits for. A `complete` pass has applied all that it wants, so the
    /// last applies of other children are forgotten.
    pub fn conclude(&self, complete: bool) -> Vec<Wait> {
        self.end();
        let Ledger { wanted, waits, has_rewritten, .. } = std::mem::take(&mut *self.ledger.lock());
        let mut memory = self.memory.lock();
        memory.applied.retain(|child, _| !complete || wanted.contains(child));
        memory.rewrites = if has_rewritten { memory.rewrites.saturating_add(1) } else { 0 };
        waits
    }
}
