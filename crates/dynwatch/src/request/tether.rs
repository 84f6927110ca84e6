//! Ties a pass's writes to its object being in the watch. One that is relabelled is another shard's from then on.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use kube::core::SelectorExt;

use crate::{
    Error,
    base::skips::{Skipped, Skips},
    cluster::{ErasedHandle, Namespaces},
    object::Record,
    values::error::Result,
};

pub(crate) struct Tether {
    handle: Arc<ErasedHandle>,
    object: Record,
    is_untied: AtomicBool,
    /// It stays so if the object comes back, since another shard may have written meanwhile.
    has_left: AtomicBool,
}

impl Tether {
    /// `None` if the watch is no shard, or the pass is one that lets its object go.
    pub fn new(handle: &Arc<ErasedHandle>, object: &Record) -> Option<Arc<Self>> {
        let identity = &handle.informer().identity;
        let is_shard =
            !identity.selection.labels.selects_all() || matches!(identity.namespaces, Namespaces::Set(_));
        (is_shard && !object.is_deleting()).then(|| {
            Arc::new(Self {
                handle: handle.clone(),
                object: object.clone(),
                is_untied: false.into(),
                has_left: false.into(),
            })
        })
    }

    /// No later write is refused by this.
    pub fn untie(&self) {
        self.is_untied.store(true, Relaxed);
    }

    /// `written` is the answer to a write of the pass.
    pub fn untie_if_unselected(&self, written: &Record) {
        let labels = &self.handle.informer().identity.selection.labels;
        if written.uid() == self.object.uid() && !labels.matches(&written.labels()) {
            self.untie();
        }
    }

    pub fn check(&self, skips: &Skips, doing: impl Fn() -> String) -> Result<()> {
        if self.is_untied.load(Relaxed) {
            return Ok(());
        }
        let object = &self.object;
        let view = self.handle.view();
        let lane = view.lane(object.namespace()).ok().flatten();
        let cached = lane.and_then(|lane| lane.store.get(object.namespace(), object.name()));
        let is_gone = cached.is_none_or(|cached| cached.uid() != object.uid());
        if !(self.has_left.fetch_or(is_gone, Relaxed) || is_gone) {
            return Ok(());
        }
        skips.note(Skipped::Write, 1, || {
            format!("a pass over {object} writes no more, since that has left its watch")
        });
        Err(Error::put_off(doing(), "the object being reconciled has left its watch"))
    }
}
