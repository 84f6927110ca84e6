//! What one pass has written, and means to write, on behalf of one object.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;

use super::{Requests, Writer, status::Draft};
use crate::{
    Error, Key,
    error::Result,
    object::{Record, group_kind},
    served::Served,
    state::Wait,
    watch::Member,
};

/// `Kind.group` and key. It has no version, so a version switch orphans nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ChildId(String, Key);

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
pub(super) struct Receipt(u64);

impl Receipt {
    pub fn new(sent: &impl Hash, result: &Record) -> Self {
        let mut hasher = DefaultHasher::new();
        (sent, result.uid(), result.resource_version()).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What is carried from one pass over an object to the next.
#[derive(Default)]
pub(crate) struct Memory {
    pub(super) applied: HashMap<ChildId, Receipt>,
    pub(super) status: Option<Receipt>,
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.applied.is_empty() && self.status.is_none()
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub memory: Memory,
    /// Applied or kept in this pass.
    pub wanted: HashSet<ChildId>,
    /// Applies that failed, were cancelled or are still running.
    pub unfinished: usize,
    pub status: Draft,
    pub waits: Vec<Wait>,
}

pub(super) struct Subject {
    pub member: Arc<Member>,
    /// As the pass was given it.
    pub given: Record,
    /// With the pass's own changes to it, which are made one at a time.
    pub latest: tokio::sync::Mutex<Record>,
}

pub(crate) struct Scope {
    pub writer: Arc<Writer>,
    pub(super) subject: Option<Subject>,
    pub(super) ledger: Mutex<Ledger>,
    ended: AtomicBool,
}

impl Scope {
    pub fn new(writer: Arc<Writer>, subject: Option<(Arc<Member>, Record)>, memory: Memory) -> Self {
        Self {
            writer,
            subject: subject.map(|(member, given)| Subject { member, latest: given.clone().into(), given }),
            ledger: Mutex::new(Ledger { memory, ..Ledger::default() }),
            ended: AtomicBool::new(false),
        }
    }

    pub fn requests(&self) -> Requests<'_> {
        Requests { transport: &self.writer.transport, gate: &self.writer.gate, ended: &self.ended }
    }

    pub(super) fn subject(&self) -> Result<&Subject> {
        self.subject.as_ref().ok_or_else(|| Error::invalid("call", "", "the object has been deleted"))
    }

    pub fn object(&self) -> Result<&Record> {
        Ok(&self.subject()?.given)
    }

    /// Has the pass run again when a watch changes.
    pub fn wait_for(&self, wait: Wait) {
        let waits = &mut self.ledger.lock().waits;
        if waits.iter().all(|known| known.watch != wait.watch) {
            waits.push(wait);
        }
    }

    /// Refuses further writes.
    pub fn end(&self) {
        self.ended.store(true, Ordering::Release);
    }

    /// Only a `complete` pass shows which children are no longer applied.
    pub fn conclude(&self, complete: bool) -> (Memory, Vec<Wait>) {
        self.end();
        let Ledger { mut memory, wanted, waits, .. } = std::mem::take(&mut *self.ledger.lock());
        memory.applied.retain(|child, _| !complete || wanted.contains(child));
        (memory, waits)
    }
}
