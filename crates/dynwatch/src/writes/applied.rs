use std::{
    fmt,
    ops::Deref,
    sync::{Arc, Weak},
};

use super::Scope;
use crate::{Entry, Readiness, object::Record, watch::ErasedHandle};

/// What an apply did to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApplyOutcome {
    /// There was no such object.
    Created,
    /// The object was there, and has changed.
    Updated,
    /// The object was as wanted already.
    Unchanged,
}

/// The result of an [`Apply`](crate::Apply) or an [edit](crate::Context::edit). It dereferences to the [`Entry`] of the
/// stored object.
pub struct Applied<K> {
    entry: Entry<K>,
    outcome: ApplyOutcome,
    handle: Arc<ErasedHandle>,
    scope: Weak<Scope>,
}

impl<K> Applied<K> {
    pub(crate) fn new(
        scope: &Arc<Scope>,
        handle: Arc<ErasedHandle>,
        (record, outcome): (Record, ApplyOutcome),
    ) -> Self {
        Self {
            entry: Entry::new(record, handle.reading.keep_decoded),
            outcome,
            handle,
            scope: Arc::downgrade(scope),
        }
    }

    /// The stored object's own readiness, by its [watch's rule](crate::Watch::readiness). Use it to hold back the next
    /// step of a roll-out, and then [keep](crate::Context::keep) that step's children, or do not prune.
    pub fn readiness(&self) -> Readiness {
        let verdict = self.handle.judge(&self.entry.record);
        self.scope.upgrade().zip(verdict.lasts).into_iter().for_each(|(scope, time)| scope.wake_after(time));
        verdict.readiness
    }

    /// What the apply did.
    pub fn outcome(&self) -> ApplyOutcome {
        self.outcome
    }
}

impl<K> Clone for Applied<K> {
    fn clone(&self) -> Self {
        Self {
            entry: self.entry.clone(),
            outcome: self.outcome,
            handle: self.handle.clone(),
            scope: self.scope.clone(),
        }
    }
}

impl<K> Deref for Applied<K> {
    type Target = Entry<K>;

    fn deref(&self) -> &Entry<K> {
        &self.entry
    }
}

impl<K> fmt::Debug for Applied<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?}", self.outcome, self.entry)
    }
}
