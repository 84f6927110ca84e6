//! Sums up what a pass has gone by.

use std::sync::Arc;

use super::{Pass, PassReport, attention::Sight};
use crate::{
    base::last_use::Moment,
    children::{KindMask, Looks},
    cluster::ErasedHandle,
};

impl Pass {
    /// For a call that comes to the children.
    pub(super) fn attend(&self) -> &Arc<Looks> {
        self.memory.attention.lock().defer();
        &self.looks
    }

    /// After a `reconcile` that has succeeded. `None` unless another pass would do nothing, as things are.
    pub async fn sight(&self, began: Moment, has_pruned: bool, report: &PassReport) -> Option<Sight> {
        let primary = self.scope.primary().ok()?;
        let has_changed_itself =
            primary.latest.lock().await.resource_version() != primary.given.resource_version();
        let is_unfinished = !report.setbacks.is_empty()
            || !report.waits.is_empty()
            || report.guards.is_holding
            || primary.given.is_deleting()
            || self.children().has_unfinished_applies();
        let noted = std::mem::take(&mut *self.looks.0.lock());
        // A reconciler that goes step by step counts on the event of one step to bring the next. Only by pruning does it say
        // that it has made all that it wants.
        let may_go_on = (noted.has_created && !has_pruned) || (noted.sets_own_status && has_changed_itself);
        if is_unfinished || may_go_on || noted.has_outdated_itself {
            return None;
        }
        Some(Sight {
            read: self.with_reads_since(began, noted.read),
            has_judged: noted.has_judged,
            pruned: (!noted.pruned.is_empty()).then(|| noted.pruned.into()),
        })
    }

    /// Whoever has made them, since the pass may have spawned a task.
    fn with_reads_since(&self, began: Moment, mut read: KindMask) -> KindMask {
        if self.setup.layers.client_use.is_since(began) {
            return KindMask::ALL;
        }
        let mut add = |handle: &ErasedHandle| {
            let view = handle.view();
            if let Some(served) = view.served().filter(|_| view.stores.last_read.is_since(began)) {
                read.add(&served.group, &served.kind);
            }
        };
        self.setup.declared.all.iter().for_each(|source| source.each(|handle| add(handle)));
        self.setup.reader.child_watches().iter().for_each(|handle| add(handle));
        read
    }
}
