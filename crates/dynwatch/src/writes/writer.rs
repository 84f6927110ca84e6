//! Who a controller is when it writes, and the mark that it leaves.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{Gate, events::Events};
use crate::{
    Error,
    base::tasks::Tasks,
    claims::Reader,
    object::{CHILD_KEY, OWNER_KEY, OWNER_KIND, OWNER_UID, Record, hash, managed::APPLIED_BY},
    queue::Work,
    server::Transport,
    values::{cause::Cause, error::Result},
    watch::{ErasedHandle, ErasedSource},
};

/// All that a child loses when it is released.
pub(super) const OWNERSHIP_ANNOTATIONS: [&str; 5] = [OWNER_KEY, OWNER_KIND, OWNER_UID, CHILD_KEY, APPLIED_BY];

type Wake = dyn Fn(Work, &Cause) + Send + Sync;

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
    pub edited: Vec<ErasedSource>,
    pub scaled: Vec<ErasedSource>,
    /// Every watch that the controller has declared.
    pub declared: Vec<ErasedSource>,
    pub reader: Reader,
    pub has_cleanup: bool,
    pub is_planning: bool,
    /// For a world controller: how many of its requests may be under way at once.
    pub world_limit: Option<Semaphore>,
    pub events: Events,
    pub tasks: Arc<Tasks>,
    /// Limits the lookouts that need a connection of their own.
    pub lookouts: Arc<Semaphore>,
    /// Queues a key.
    pub wake: Arc<Wake>,
}

impl Writer {
    /// Whether it has declared a kind to own, or one that a pass may name for that.
    pub fn owns_any(&self) -> bool {
        !self.owned.is_empty() || self.reader.permits.let_own_some()
    }

    pub fn check_edited(&self, handle: &ErasedHandle) -> Result<()> {
        self.check_declared(handle, &self.edited, "edits")
    }

    pub fn check_scaled(&self, handle: &ErasedHandle) -> Result<()> {
        self.check_declared(handle, &self.scaled, "scales")
    }

    pub(super) fn check_declared(
        &self,
        handle: &ErasedHandle,
        sources: &[ErasedSource],
        method: &str,
    ) -> Result<()> {
        let reason = || format!("the controller {} must declare that watch with `{method}`", self.mark);
        let declared = sources.iter().any(|source| source.contains(handle));
        declared.then_some(()).ok_or_else(|| Error::invalid("write to", &handle.kind().to_string(), reason()))
    }

    /// Changes whenever a declared watch gives a new answer, or a set's members change. Only pruning needs it.
    pub fn answers(&self) -> u64 {
        let mut sum = 0;
        for source in &self.declared {
            source.each(|handle| sum = hash(&(sum, handle.id(), handle.view().answers)));
        }
        sum
    }

    /// Whether this controller has applied the object itself. A copy has the mark too, but no entry of ours in its
    /// `managedFields`. The mark is the default field manager, which the controller may have had before.
    pub(super) fn has_applied(&self, record: &Record) -> bool {
        [&self.field_manager, &self.mark].iter().any(|manager| record.appliers().digest(manager).is_some())
    }

    pub(super) fn has_marked(&self, record: &Record) -> Option<bool> {
        marked_as(record, &self.mark)
    }
}

/// `None` if the object has no mark.
pub(super) fn marked_as(record: &Record, mark: &str) -> Option<bool> {
    record.annotations().get(APPLIED_BY).map(|found| found == mark)
}
