//! Who a controller is when it writes, and the mark that it leaves.

use std::sync::Arc;

use super::Gate;
use crate::{
    Error,
    object::{OWNER_KEY, OWNER_KIND, OWNER_UID, Record},
    server::Transport,
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
};

/// The annotation that names the controller which applied an object, and so may prune it.
pub(super) const APPLIED_BY: &str = "dynwatch/applied-by";
/// All that a child loses when it is released.
pub(super) const OWNERSHIP_ANNOTATIONS: [&str; 4] = [OWNER_KEY, OWNER_KIND, OWNER_UID, APPLIED_BY];

/// What one controller writes with.
pub(crate) struct Writer {
    pub transport: Arc<Transport>,
    pub gate: Arc<Gate>,
    pub field_manager: String,
    /// The value of [`APPLIED_BY`]. Unlike the field manager, it cannot be overridden.
    pub mark: String,
    /// Holds an owner until its annotated children are deleted.
    pub children_finalizer: String,
    pub owned: Vec<ErasedSource>,
    pub has_cleanup: bool,
}

impl Writer {
    pub fn check_owned(&self, handle: &ErasedHandle) -> Result<()> {
        let reason = || format!("the controller {} must declare that watch with `owns`", self.mark);
        let declared = self.owned.iter().any(|source| source.contains(handle));
        declared.then_some(()).ok_or_else(|| Error::invalid("write to", &handle.kind().to_string(), reason()))
    }

    pub(super) fn has_marked(&self, record: &Record) -> Option<bool> {
        marked_as(record, &self.mark)
    }
}

/// `None` if the object has no mark.
pub(super) fn marked_as(record: &Record, mark: &str) -> Option<bool> {
    record.annotations().get(APPLIED_BY).map(|found| found == mark)
}
