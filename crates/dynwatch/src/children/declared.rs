//! What a controller has said that its passes write to.

use crate::{Error, cluster::ErasedSource, object::hash, values::error::Result};

pub(crate) struct Declared {
    pub owned: Vec<ErasedSource>,
    /// Those of them whose objects the controller never deletes.
    pub undeletable: Vec<ErasedSource>,
    /// The owned ones, and the watches of their descendants.
    pub family: Vec<ErasedSource>,
    pub edited: Vec<ErasedSource>,
    pub scaled: Vec<ErasedSource>,
    pub all: Vec<ErasedSource>,
    pub finalizer: Option<String>,
    /// It has that finalizer, or a former one.
    pub has_cleanup: bool,
    /// An edited object must be claimed, since no trigger of the controller would tell of its changes.
    pub claims_edited: bool,
}

/// Whether one of the watches is of this kind. Another watch may show the same objects.
pub(crate) fn has_kind(sources: &[ErasedSource], group: &str, kind: &str) -> bool {
    sources.iter().flat_map(ErasedSource::members).any(|handle| {
        let is_served = || handle.view().served().is_some_and(|served| served.kind == kind);
        handle.kind().group() == group && (handle.kind().name().eq_ignore_ascii_case(kind) || is_served())
    })
}

impl Declared {
    pub fn check_deletable(&self, group: &str, kind: &str) -> Result<()> {
        match has_kind(&self.undeletable, group, kind) {
            true => Err(Error::invalid(
                "kind to delete",
                kind,
                "the controller has declared it with `owns_without_deleting`",
            )),
            false => Ok(()),
        }
    }

    /// Changes whenever a watch gives a new answer, or a set's members change. Only pruning needs it.
    pub fn answers(&self) -> u64 {
        let mut sum = 0;
        for source in &self.all {
            source.each(|handle| sum = hash(&(sum, handle.id(), handle.view().answers)));
        }
        sum
    }
}
