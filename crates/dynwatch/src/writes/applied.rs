use std::{fmt, ops::Deref};

use crate::Entry;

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

/// The result of an [`Apply`](crate::Apply). It dereferences to the [`Entry`] of the stored object.
pub struct Applied<K> {
    pub(super) entry: Entry<K>,
    pub(super) outcome: ApplyOutcome,
}

impl<K> Applied<K> {
    /// What the apply did.
    pub fn outcome(&self) -> ApplyOutcome {
        self.outcome
    }
}

impl<K> Clone for Applied<K> {
    fn clone(&self) -> Self {
        Self { entry: self.entry.clone(), outcome: self.outcome }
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
