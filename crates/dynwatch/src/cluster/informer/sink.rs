//! Where a feed's objects go: into the lane's store, and from there to the listeners.

use std::sync::Arc;

use super::{Counters, Informer, Origin, switch::Lead};
use crate::cluster::{
    cache::{Difference, Store},
    server::Delivery,
};

pub(super) struct Sink {
    pub informer: Arc<Informer>,
    pub store: Arc<Store>,
    /// Until the lane can be read, only removals are told; the rest is replayed when it can.
    pub announced: bool,
    pub relisting: bool,
    /// Set during a version switch.
    pub lead: Option<Arc<Lead>>,
}

pub(super) fn fill(store: &Store, delivery: Delivery<'_>, changes: &mut Vec<Difference>) {
    match delivery {
        Delivery::ListStarted => store.begin_list(),
        Delivery::Page(records) => store.page(records, changes),
        Delivery::ListEnded(version) => store.end_list(version, changes),
        Delivery::Changed(record) => store.event(record, true, changes),
        Delivery::Deleted(record) => store.event(record, false, changes),
        Delivery::Bookmark(version) => store.bookmark(version),
    }
}

impl Sink {
    pub fn take(&self, delivery: Delivery<'_>, changes: &mut Vec<Difference>) {
        let event_version = match &delivery {
            Delivery::Changed(record) | Delivery::Deleted(record) if self.lead.is_some() => {
                Some(record.version_number())
            }
            _ => None,
        };
        if self.relisting && matches!(delivery, Delivery::ListEnded(_)) {
            Counters::count(&self.informer.counters.relists);
        }
        if self.informer.identity.selection.changes_only {
            return self.pass_on(delivery);
        }
        fill(&self.store, self.informer.pack(delivery), changes);
        if let Some(lead) = self.lead.as_ref().filter(|_| !changes.is_empty()) {
            event_version.map_or_else(|| lead.lose_track(), |version| lead.advance(version));
        }
        self.tell(changes);
    }

    /// For a watch that stores nothing, and so knows no old states.
    fn pass_on(&self, delivery: Delivery<'_>) {
        let (old, new) = match delivery {
            Delivery::Changed(record) => (None, Some(record)),
            Delivery::Deleted(record) => (Some(record), None),
            // Events were missed, and nothing tells which.
            Delivery::ListEnded(_) if self.announced => return self.informer.publish(|_| Some(true)),
            _ => return,
        };
        self.informer.tell([Difference { old, new }], Origin::Changed);
    }

    pub fn tell(&self, changes: &mut Vec<Difference>) {
        self.informer
            .tell(changes.drain(..).filter(|change| self.announced || change.new.is_none()), Origin::Changed);
    }
}
