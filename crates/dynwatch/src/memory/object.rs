//! What is remembered of one object.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use parking_lot::Mutex;

use super::own_write::OwnWrite;
use crate::{
    Key,
    base::{backoff::Backoff, random::HashMap},
    object::{Record, group_kind},
    values::served::Served,
};

pub(crate) type SharedMemory = Arc<Mutex<Memory>>;

#[derive(Default)]
pub(crate) struct Memory {
    /// The last apply of each child, so that the same one is not sent again.
    pub applied: HashMap<ChildId, Receipt>,
    /// The last status write, likewise.
    pub status: Option<Receipt>,
    pub own_write: OwnWrite,
    /// The delays of a run of failed passes.
    pub backoff: Option<Box<Backoff>>,
    /// A hash of the failure that was logged last, so that the same one is not logged again.
    pub logged_failure: Option<u64>,
    /// The object's UID, if its deletion is to spare its children. The garbage collector takes its `orphan` finalizer
    /// away within moments, so a pass may come too late to see that.
    orphaning: Option<Box<str>>,
}

impl Memory {
    pub(super) fn is_empty(&self) -> bool {
        let Self { applied, status, own_write, backoff, logged_failure, orphaning } = self;
        applied.is_empty()
            && status.is_none()
            && *own_write == OwnWrite::None
            && backoff.is_none()
            && logged_failure.is_none()
            && orphaning.is_none()
    }

    pub fn observe(&mut self, object: &Record) {
        if object.is_being_orphaned() {
            self.orphaning = Some(object.uid().into());
        }
    }

    pub fn spares_children_of(&self, object: &Record) -> bool {
        object.is_being_orphaned() || self.orphaning.as_deref() == Some(object.uid())
    }

    /// The next pass will send all its writes.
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
}

/// A hash of what was sent, and of the UID and resourceVersion that resulted. While it stays the same,
/// sending again would change nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Receipt(u64);

impl Receipt {
    pub fn new(sent: &impl Hash, result: &Record) -> Self {
        let mut hasher = DefaultHasher::new();
        (sent, result.uid(), result.resource_version()).hash(&mut hasher);
        Self(hasher.finish())
    }
}
