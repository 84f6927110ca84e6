//! What a controller has said that its passes write to.

use crate::{cluster::ErasedSource, object::hash};

pub(crate) struct Declared {
    pub owned: Vec<ErasedSource>,
    /// Those, and the watches of their descendants.
    pub family: Vec<ErasedSource>,
    pub edited: Vec<ErasedSource>,
    pub scaled: Vec<ErasedSource>,
    pub all: Vec<ErasedSource>,
    pub has_cleanup: bool,
    /// An edited object must be claimed, since no trigger of the controller would tell of its changes.
    pub claims_edited: bool,
}

impl Declared {
    /// Changes whenever a watch gives a new answer, or a set's members change. Only pruning needs it.
    pub fn answers(&self) -> u64 {
        let mut sum = 0;
        for source in &self.all {
            source.each(|handle| sum = hash(&(sum, handle.id(), handle.view().answers)));
        }
        sum
    }
}
