//! The prune that ends a pass over one object, and how it shares its requests with the status.

use super::Pass;
use crate::{
    children::Unwanted,
    object::{Record, hash},
    values::error::Result,
};

impl Pass {
    pub async fn prune(&self) -> Result<()> {
        self.attend();
        let children = self.children();
        children.abandon().await?;
        let due = children.due_for_pruning(&children.owned_kinds()?).await?;
        let is_owner_current =
            self.may_write_status_before(&due) && Box::pin(self.status().write_as_proof()).await;
        let pruned = children.prune_due(&due, is_owner_current).await;
        self.take_in_pruned(&due);
        pruned
    }

    /// After an edit it may not. Its `observedGeneration` would tell users, and the next process, that the pruning is done.
    fn may_write_status_before(&self, due: &[Unwanted]) -> bool {
        let is_due = |child: &Record| due.iter().any(|(_, unwanted)| unwanted.uid() == child.uid());
        let would_change =
            || self.looks.0.lock().ready.as_ref().and_then(|ready| ready.change_without(is_due));
        !due.is_empty() && !self.guarding().is_edited() && would_change().is_none()
    }

    fn take_in_pruned(&self, due: &[Unwanted]) {
        let gone = due
            .iter()
            .filter(|(handle, child)| handle.view().find(child.namespace(), child.name()).is_none());
        let mut pruned = Vec::from_iter(gone.map(|(_, child)| hash(child.uid())));
        pruned.sort_unstable();
        let is_pruned = |child: &Record| pruned.binary_search(&hash(child.uid())).is_ok();
        let mut noted = self.looks.0.lock();
        let change = noted.ready.as_ref().and_then(|ready| ready.change_without(is_pruned));
        noted.has_outdated_itself |= change.is_some() || (noted.has_listed && !pruned.is_empty());
        noted.pruned = pruned;
        drop(noted);
        if let Some([before, after]) = change {
            self.status().replace_condition(&before, &after);
        }
    }
}
