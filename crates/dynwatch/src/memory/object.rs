//! What is remembered of one object.

use std::{collections::BTreeMap, hash::Hash, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{Pace, Unsent, own_write::OwnWrites};
use crate::{
    Key,
    base::{backoff::Backoff, random::HashMap},
    claims::Held,
    object::{Digest, Record, Tripwire, group_kind, hash},
    values::served::Served,
};

pub(crate) type SharedMemory = Arc<Mutex<Memory>>;

/// The finalizers by which a delete says what is to become of the children.
pub(crate) const ORPHAN: &str = "orphan";
pub(crate) const FOREGROUND: &str = "foregroundDeletion";

#[derive(Default)]
pub(crate) struct Memory {
    /// The last apply of each child, and edit of each object, that this process has sent.
    pub applied: HashMap<ChildId, LastApply>,
    /// The last status write, so that the same one is not sent again, and a hash of the status that it left.
    pub status: Option<(Receipt, u64)>,
    pub unsent: Option<Box<Unsent>>,
    pub own_write: OwnWrites,
    pace: Option<Box<Pace>>,
    /// How many passes in a row have rewritten a child in which nobody else had changed our fields.
    pub rewrites: u8,
    /// Something other than the object itself has changed since the last pass began. It alone keeps no memory alive.
    pub is_stirred: bool,
    /// They wake the object when something that stands in a child's way goes.
    pub lookouts: Vec<Box<dyn Send + Sync>>,
    pub claims: Held,
    /// The kinds that passes have named and applied children of, and whether the owner is known to have each on record.
    pub child_kinds: BTreeMap<String, bool>,
    /// The delays of a run of failed passes.
    pub backoff: Option<Box<Backoff>>,
    /// A hash of the failure that was logged last, so that the same one is not logged again.
    pub logged_failure: Option<u64>,
    /// The object's UID, and [`ORPHAN`] or [`FOREGROUND`] if it was deleted that way. The garbage collector takes those
    /// away within moments, so a pass may come too late to see them.
    propagation: Option<Box<(String, &'static str)>>,
}

/// [`ORPHAN`] or [`FOREGROUND`], while the object has one.
pub(super) fn propagation(object: &Record) -> Option<&'static str> {
    [ORPHAN, FOREGROUND].into_iter().find(|finalizer| object.is_deleting_with(finalizer))
}

impl Memory {
    pub(super) fn is_empty(&self) -> bool {
        let Self {
            applied,
            status,
            unsent,
            own_write,
            pace,
            rewrites: _,
            is_stirred: _,
            lookouts,
            claims,
            child_kinds,
            backoff,
            logged_failure,
            propagation,
        } = self;
        applied.is_empty()
            && status.is_none()
            && unsent.is_none()
            && own_write.is_idle()
            && pace.is_none()
            && lookouts.is_empty()
            && claims.is_empty()
            && child_kinds.is_empty()
            && backoff.is_none()
            && logged_failure.is_none()
            && propagation.is_none()
    }

    pub fn observe(&mut self, object: &Record) {
        if let Some(finalizer) = propagation(object) {
            self.propagation = Some((object.uid().into(), finalizer).into());
        }
    }

    /// [`ORPHAN`] or [`FOREGROUND`], if the object is being deleted that way.
    pub fn propagation(&self, object: &Record) -> Option<&'static str> {
        let seen = self.propagation.as_ref().filter(|seen| seen.0 == object.uid());
        // No later delete takes that back.
        let was_orphaned = object.appliers().tripwire() == Tripwire::Tripped;
        was_orphaned.then_some(ORPHAN).or(propagation(object)).or(seen.map(|seen| seen.1))
    }

    /// The pace of a loop that is still going on. `spec` gives the object's [`spec_mark`](super::spec_mark).
    pub fn pace(&mut self, spec: impl FnOnce() -> u64, now: Instant) -> Option<&mut Pace> {
        self.pace.take_if(|pace| pace.is_over(spec(), now));
        self.pace.as_deref_mut()
    }

    /// Like [`Self::pace`], but begins one if there is none.
    pub fn pace_or_new(&mut self, spec: u64, now: Instant) -> &mut Pace {
        self.pace(|| spec, now);
        self.pace.get_or_insert_with(|| Pace::new(spec, now).into())
    }

    pub(super) fn fight(&self, now: Instant) -> Option<super::Fight> {
        self.pace.as_ref().filter(|pace| !pace.is_calm(now))?.fight.clone()
    }

    /// The next pass will not take a write for done because this process has sent it.
    pub fn forget_writes(&mut self) {
        self.applied.clear();
        self.status = None;
    }
}

/// A child's `Kind.group` and key. It has no version, so a child stays the same through a version switch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ChildId(String, Key);

impl ChildId {
    pub fn new(served: &Served, key: Key) -> Self {
        Self(group_kind(&served.group, &served.kind), key)
    }

    pub fn of(record: &Record) -> Self {
        Self(group_kind(record.group(), record.kind()), record.key())
    }

    /// Stands for another way of writing to the object, which does not make it a wanted child.
    pub fn for_write(self, verb: &str) -> Self {
        Self(format!("{verb} {}", self.0), self.1)
    }
}

/// What was sent, and what came of it. The two differ where the server normalises a value, such as `2000m`.
#[derive(Clone, Copy)]
pub(crate) struct LastApply {
    pub body: Digest,
    pub our_fields: Option<Digest>,
    /// A hash of what the object has held where the body is blank, if `our_fields` does not cover that.
    pub blanks: Option<u64>,
    pub state: Receipt,
}

/// A hash of what was sent, and of the UID and resourceVersion that resulted. While it stays the same,
/// sending again would change nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Receipt(u64);

impl Receipt {
    pub fn new(sent: &impl Hash, result: &Record) -> Self {
        Self(hash(&(sent, result.uid(), result.resource_version())))
    }

    /// Of the object alone.
    pub fn of(result: &Record) -> Self {
        Self::new(&(), result)
    }
}
