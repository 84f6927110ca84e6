//! What has changed since the last pass that succeeded.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Key, Kind, Source,
    cluster::{ErasedHandle, ErasedSource, Work},
    pass::DELETION_BACKLOG,
};

/// What happened to an object or a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeType {
    /// The object is new, or was listed when its watch became readable.
    Added,
    /// The object has changed or was replaced by one of the same name, or the last pass left work for it
    /// undone: a status write failed, or pruning had to wait.
    Updated,
    /// The object has been deleted.
    Deleted,
    /// The object has stopped matching the watch's selectors, or its namespace, version or kind is no longer watched.
    /// It may well exist.
    Left,
    /// The watch was installed or removed, changed version, or became unknown.
    Availability,
}

/// All that happened to one object, or to one watch's availability, between two passes.
#[derive(Clone)]
pub struct Change {
    handle: Arc<ErasedHandle>,
    key: Option<Key>,
    type_: ChangeType,
    /// The sources that told of it. A set's member may have left by the time anyone asks.
    sources: Vec<ErasedSource>,
}

impl Change {
    /// The kind, as its watch names it.
    pub fn kind(&self) -> &Kind {
        self.handle.kind()
    }

    /// The object; `None` for [`ChangeType::Availability`].
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    /// The net effect.
    pub fn type_(&self) -> ChangeType {
        self.type_
    }

    /// Whether it is a change of this watch.
    pub fn is_of<K>(&self, watch: &impl Source<K>) -> bool {
        self.is_from(&ErasedSource::of(watch))
    }

    /// `None` for a change of availability.
    pub(super) fn work(&self) -> Option<Work> {
        Some(Work { handle: Some(self.handle.clone()), key: self.key.clone()? })
    }

    pub(super) fn is_from(&self, source: &ErasedSource) -> bool {
        source.contains(&self.handle) || self.sources.iter().any(|sender| sender.is_same(source))
    }
}

impl std::fmt::Debug for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {}", self.type_, self.kind())?;
        self.key.iter().try_for_each(|key| write!(f, " {key}"))
    }
}

struct Noted {
    change: Change,
    /// It has come since the last pass that succeeded, so no such pass has known of it.
    unseen: bool,
    /// The watch has reported a deletion, and only the server can tell whether the object has just left its selectors.
    is_in_doubt: bool,
}

/// Holds keys only. It is bounded by the objects that are cached or were at the last success, and by the backlog.
#[derive(Default)]
pub(super) struct Batch {
    changes: BTreeMap<(u64, Option<Key>), Noted>,
    removals: usize,
    /// The removals that were dropped since this was last taken.
    pub dropped: usize,
}

impl Batch {
    pub fn note(
        &mut self,
        source: &ErasedSource,
        handle: &Arc<ErasedHandle>,
        key: Option<Key>,
        type_: ChangeType,
        created: bool,
    ) {
        let sources = if matches!(source, ErasedSource::Set(_)) { vec![source.clone()] } else { Vec::new() };
        let is_in_doubt =
            type_ == ChangeType::Deleted && !handle.informer().identity.selection.is_everything();
        let change = Change { handle: handle.clone(), key, type_, sources };
        self.push(Noted { change, unseen: created, is_in_doubt });
    }

    /// Notes an update, unless something is noted of the object already.
    pub fn revisit(&mut self, handle: &Arc<ErasedHandle>, key: &Key) {
        if !self.changes.contains_key(&(handle.id(), Some(key.clone()))) {
            self.note(
                &ErasedSource::One(handle.clone()),
                handle,
                Some(key.clone()),
                ChangeType::Updated,
                false,
            );
        }
    }

    fn push(&mut self, mut later: Noted) {
        use ChangeType::*;
        let id = (later.change.handle.id(), later.change.key.clone());
        if let Some(earlier) = self.changes.remove(&id) {
            self.removals -= usize::from(matches!(earlier.change.type_, Deleted | Left));
            later.unseen = earlier.unseen;
            later.change.type_ = match (earlier.change.type_, later.change.type_) {
                (Added, Updated) => Added,
                (Deleted | Left | Updated, Added) => Updated,
                (_, later) => later,
            };
        }
        let is_removal = matches!(later.change.type_, Deleted | Left);
        if is_removal && later.unseen && self.removals >= DELETION_BACKLOG {
            self.dropped += 1;
        } else {
            self.removals += usize::from(is_removal);
            self.changes.insert(id, later);
        }
    }

    /// Adds a later batch to this one.
    pub fn absorb(&mut self, later: Self) {
        later.changes.into_values().for_each(|noted| self.push(noted));
    }

    pub fn deletions_in_doubt(&self) -> Vec<Work> {
        self.changes
            .values()
            .filter(|noted| noted.is_in_doubt)
            .filter_map(|noted| noted.change.work())
            .collect()
    }

    pub fn end_doubt(&mut self, handle: &ErasedHandle, key: &Key, has_only_left: bool) {
        let Some(noted) = self.changes.get_mut(&(handle.id(), Some(key.clone()))) else { return };
        noted.is_in_doubt = false;
        noted.change.type_ = if has_only_left { ChangeType::Left } else { ChangeType::Deleted };
    }

    /// Sorted, and without those that are in doubt.
    pub fn changes(&self) -> Vec<Change> {
        self.changes.values().filter(|noted| !noted.is_in_doubt).map(|noted| noted.change.clone()).collect()
    }

    /// Forgets all that [`Self::changes`] gives.
    pub fn handled(&mut self) {
        self.changes.retain(|_, noted| noted.is_in_doubt);
        self.removals = self.changes.len();
    }
}
