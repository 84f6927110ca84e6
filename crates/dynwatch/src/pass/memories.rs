//! All that a controller remembers about each of its objects. Nothing else keeps such state.
//!
//! Events and passes meet here and nowhere else. An event notes what it saw through [`Memories`], and a pass borrows
//! an object's [`Memory`] through a [`Loan`].
//!
//! **One rule drops it: a memory lasts while its object is cached.** A removal from the cache wipes it at once, so a
//! namesake starts afresh, and a pass that is running goes on with a memory that nobody else sees. The passes that
//! handle the deletion get a new one, until they are done. An object with nothing to remember costs nothing.
//!
//! Each job has its own part of a [`Memory`], and says when that is empty.

use std::{num::NonZeroU64, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{attention::Attention, table::Table};
use crate::{
    base::backoff::Backoff,
    children::ChildMemory,
    cluster::{ErasedSource, Work},
    guards::GuardMemory,
    loops::{Fight, LoopMemory},
    object::Record,
    reads::Held,
    status::StatusMemory,
};

#[derive(Default)]
pub(crate) struct Memory {
    pub claims: Mutex<Held>,
    pub guards: Mutex<GuardMemory>,
    pub children: Mutex<ChildMemory>,
    pub status: Mutex<StatusMemory>,
    pub loops: Mutex<LoopMemory>,
    pub failures: Mutex<Failures>,
    /// It is worth nothing without the rest.
    pub attention: Mutex<Attention>,
}

/// Of a run of failed passes.
#[derive(Default)]
pub(crate) struct Failures {
    pub backoff: Option<Box<Backoff>>,
    /// A hash of the one that was logged last, so that it is not logged again.
    pub logged: Option<u64>,
}

impl Memory {
    pub(super) fn is_empty(&self) -> bool {
        let Self { claims, guards, children, status, loops, failures, attention: _ } = self;
        let has_failed =
            matches!(*failures.lock(), Failures { backoff: Some(_), .. } | Failures { logged: Some(_), .. });
        // One statement each, so that one lock is held at a time.
        let lacks_claims = claims.lock().is_empty();
        let lacks_children = children.lock().is_empty();
        let lacks_guards = guards.lock().is_empty();
        let lacks_status = status.lock().is_empty();
        lacks_claims
            && lacks_guards
            && lacks_children
            && lacks_status
            && !has_failed
            && loops.lock().is_empty()
    }
}

/// Past this many unhandled deletions, those of objects that were never reconciled are dropped.
pub(crate) const DELETION_BACKLOG: usize = 10_000;

/// The memories of one controller.
pub(crate) struct Memories {
    table: Mutex<Table<Work>>,
    /// The watches whose objects the controller has passes for.
    sources: Vec<ErasedSource>,
}

/// What events call.
impl Memories {
    pub fn new(sources: Vec<ErasedSource>) -> Self {
        Self { table: Table::new(DELETION_BACKLOG).into(), sources }
    }

    /// The controller hears of an object for the first time.
    pub fn arrived(&self, work: &Work) {
        self.table.lock().arrived(work);
    }

    /// Takes in a state of an object.
    pub fn observe(&self, work: &Work, object: &Record) {
        if ChildMemory::is_notable(object) {
            self.table.lock().edit(work, |memory| memory.children.lock().observe(object));
        }
    }

    /// Whether the event for this state of an object is, or may be, that of the controller's own status write.
    pub fn absorbs(&self, work: &Work, object: &Record) -> bool {
        let absorbs = |memory: &Memory| memory.status.lock().absorbs(object);
        self.table.lock().edit_existing(work, absorbs).unwrap_or(false)
    }

    /// Something that the object depends on has changed.
    pub fn note_outside_change(&self, work: &Work) {
        self.table.lock().peek(work, |memory| {
            memory.loops.lock().has_outside_change = true;
            memory.attention.lock().wake();
        });
    }

    /// For a use that calls users' code, and cannot make the memory empty.
    pub fn existing(&self, work: &Work) -> Option<Arc<Memory>> {
        self.table.lock().existing(work).cloned()
    }

    /// The object has left the cache, and no pass need hear of that.
    pub fn left(&self, work: &Work) {
        self.table.lock().left(work);
    }

    /// The object has been deleted. Gives the key whose deletion was dropped to make room, if one was.
    pub fn deleted(&self, work: &Work) -> Option<Work> {
        self.table.lock().deleted(work)
    }

    pub fn is_cached(&self, work: &Work) -> bool {
        work.handle.as_ref().is_none_or(|handle| {
            self.sources.iter().any(|source| source.contains(handle)) && handle.view().holds(&work.key)
        })
    }

    pub fn deletions_for_leader(&self) -> Vec<Work> {
        self.table.lock().droppable()
    }

    pub fn has_deletion(&self, work: &Work) -> bool {
        self.table.lock().deletion(work).is_some()
    }
}

/// What passes call.
impl Memories {
    /// Borrow before reading the cache. A deletion is noted only after the cache shows it, so the pass then cannot
    /// see a deletion together with the object that was deleted.
    pub fn lend(self: &Arc<Self>, work: &Work) -> Loan {
        let (memory, deletion) = self.table.lock().lend(work);
        Loan { memories: self.clone(), work: work.clone(), memory, deletion }
    }

    pub fn has_claims(&self, work: &Work) -> bool {
        self.table.lock().edit_existing(work, |memory| memory.claims.lock().has_reads()).unwrap_or(false)
    }

    /// Scans all memories.
    pub fn with_unsent_status(&self) -> Vec<Work> {
        let mut found =
            self.table.lock().scan(|work, memory| memory.status.lock().has_unsent().then(|| work.clone()));
        found.sort();
        found
    }

    /// Scans all memories.
    pub fn fights(&self, now: Instant) -> Vec<Fight> {
        self.table.lock().scan(|_, memory| memory.loops.lock().fight(now))
    }

    /// Scans all memories.
    pub fn scan_guards<T>(&self, find: impl Fn(&Work, &GuardMemory) -> Option<T>) -> Vec<T> {
        self.table.lock().scan(|work, memory| find(work, &memory.guards.lock()))
    }

    pub fn with_guards<T>(&self, work: &Work, edit: impl FnOnce(&mut GuardMemory) -> T) -> Option<T> {
        self.table.lock().edit_existing(work, |memory| edit(&mut memory.guards.lock()))
    }

    pub fn stranded(&self, work: &Work) -> Option<Box<str>> {
        self.existing(work)?.children.lock().stranded.clone()
    }

    pub fn fight(&self, work: &Work, now: Instant) -> Option<Fight> {
        self.table.lock().edit_existing(work, |memory| memory.loops.lock().fight(now))?
    }

    /// How many objects something is remembered of.
    pub fn len(&self) -> usize {
        self.table.lock().len()
    }
}

/// An object's memory, for the length of one pass. It is given back when dropped, so also on cancellation.
pub(crate) struct Loan {
    memories: Arc<Memories>,
    pub work: Work,
    pub memory: Arc<Memory>,
    /// The deletion that was unhandled when the pass began.
    deletion: Option<NonZeroU64>,
}

impl Loan {
    pub fn has_deletion(&self) -> bool {
        self.deletion.is_some()
    }

    pub fn leave_deletion_to_leader(&self) {
        if let Some(number) = self.deletion {
            self.memories.table.lock().leave_to_leader(&self.work, number);
        }
    }

    /// A later deletion of the same name stays unhandled.
    pub fn deletion_handled(&self) {
        if let Some(number) = self.deletion {
            self.memories.table.lock().handled(&self.work, number);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.memories
            .table
            .lock()
            .give_back(&self.work, &self.memory, || self.memories.is_cached(&self.work));
    }
}
