//! One namespace's (or all namespaces') objects: what the watch has delivered, under our own writes.
//!
//! # The overlay
//!
//! A pass must see its own writes at once, but their events come later. So the answer to a write is put in the
//! tables, and an `Overlay` keeps what the watch has really delivered for that object.
//!
//! - Readers see the write. Listeners hear only of what was delivered, so each change is told once, by its event.
//! - An answer that the watch has already passed is ignored, so the cache never goes back in time.
//! - The overlay ends when an event or a bookmark reaches the write's resourceVersion, or when a list that began
//!   after the write has ended. For a delete, the object must also be gone from what was delivered.
//! - An answer that shows the object outside the watch's selectors hides it. No event at that resourceVersion will come.
//! - A read that finds another state than the cache's is shown in the same way, even an earlier one after a restore.
//! - If a list finds a later state than the write's, the write is told first. If it finds no trace of the write,
//!   the way from the write to what was listed is told.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{RwLock, RwLockWriteGuard};

use super::tables::{Index, Tables};
use crate::{
    Key,
    object::{Record, version_number},
};

/// How many objects are indexed under one hold of the lock, which is a few milliseconds' work.
const INDEXED_AT_ONCE: usize = 128;

/// A change in what the server has told us. At least one side is there, and both have one UID.
#[derive(Debug)]
pub(crate) struct Difference {
    pub old: Option<Record>,
    pub new: Option<Record>,
}

fn differ(old: Option<Record>, new: Option<Record>, changes: &mut Vec<Difference>) {
    match (old, new) {
        (Some(old), Some(new)) if old.uid() != new.uid() => {
            changes
                .extend([Difference { old: Some(old), new: None }, Difference { old: None, new: Some(new) }]);
        }
        (None, None) => {}
        // A watch from resourceVersion 0 begins with every object.
        (Some(old), Some(new))
            if old.resource_version() == new.resource_version() && old.json() == new.json() => {}
        (old, new) => changes.push(Difference { old, new }),
    }
}

/// An own write that the watch has not delivered yet. The tables show the write.
struct Overlay {
    delivered: Option<Record>,
    /// The resourceVersion that the watch must reach.
    version: u64,
    /// For a delete: the object that must then be gone too.
    deleted_uid: Option<String>,
    /// The latest list that had begun when the write returned.
    list: u32,
    /// Its number among the store's writes.
    write: u64,
    /// It corrects what was delivered, so a bookmark does not end it.
    is_correction: bool,
}

impl Overlay {
    fn is_overtaken(&self, reached: u64) -> bool {
        let undeleted =
            self.delivered.as_ref().is_some_and(|record| Some(record.uid()) == self.deleted_uid.as_deref());
        reached >= self.version && !undeleted
    }
}

#[derive(Clone, Copy, PartialEq)]
enum OverlayFate {
    Stored,
    Unselected,
    Deleted,
}

#[derive(Default)]
struct Inner {
    /// Shared with snapshots, and copied on the first write after one.
    tables: Arc<Tables>,
    overlays: BTreeMap<Key, Overlay>,
    /// Everything up to this resourceVersion has been delivered.
    reached: u64,
    /// Counts the lists begun.
    list: u32,
    writes: u64,
}

#[derive(Default)]
pub(crate) struct Store(RwLock<Inner>);

impl Inner {
    fn delivered(&self, namespace: &str, name: &str) -> Option<&Record> {
        match (!self.overlays.is_empty()).then(|| self.overlays.get(&Key::new(namespace, name))) {
            Some(Some(overlay)) => overlay.delivered.as_ref(),
            _ => self.tables.get(namespace, name),
        }
    }

    fn show(&mut self, namespace: &str, name: &str, record: Option<Record>) -> Option<Record> {
        let old = Arc::make_mut(&mut self.tables).set(namespace, name, record.clone());
        if let (Some(old), Some(new)) = (&old, &record) {
            new.succeed(old);
        }
        old
    }

    /// Takes in that `subject` exists, or no longer does, as of `reached`.
    fn deliver(&mut self, subject: Record, exists: bool, reached: u64, changes: &mut Vec<Difference>) {
        let new = exists.then(|| subject.clone());
        let overlay =
            (!self.overlays.is_empty()).then(|| self.overlays.remove_entry(&subject.key())).flatten();
        let old = match overlay {
            None => self.show(subject.namespace(), subject.name(), new.clone()),
            Some((key, mut overlay)) => {
                let mut old = std::mem::replace(&mut overlay.delivered, new.clone());
                if overlay.is_overtaken(reached) {
                    let shown = self.show(key.namespace(), key.name(), overlay.delivered);
                    // A pass may have gone by it, and no event has told of it.
                    if overlay.is_correction {
                        differ(std::mem::replace(&mut old, shown.clone()), shown, changes);
                    }
                } else {
                    self.overlays.insert(key, overlay);
                }
                old
            }
        };
        differ(old, new, changes);
    }

    /// A list has skipped the event of an own write to this object. It is told now, or an owner that the write has added
    /// would never hear that someone has taken it off again.
    fn deliver_skipped_write(&mut self, subject: &Record, before: u64, changes: &mut Vec<Difference>) {
        let overlay = (!self.overlays.is_empty()).then(|| self.overlays.get(&subject.key())).flatten();
        let Some(overlay) = overlay.filter(|overlay| overlay.version < before) else { return };
        let delivered = overlay.delivered.as_ref().map(Record::version_number);
        let written = self.tables.get(subject.namespace(), subject.name());
        if let Some(written) = written.filter(|written| Some(written.version_number()) > delivered) {
            self.deliver(written.clone(), true, 0, changes);
        }
    }

    fn page(&mut self, records: Vec<Record>, changes: &mut Vec<Difference>) {
        for record in records {
            // By content: after a schema change, an object reads differently at the same resourceVersion.
            match self
                .delivered(record.namespace(), record.name())
                .filter(|known| known.json() == record.json())
            {
                Some(known) => known.mark_listed(self.list),
                None => {
                    record.mark_listed(self.list);
                    let reached = record.version_number();
                    self.deliver_skipped_write(&record, reached, changes);
                    self.deliver(record, true, reached, changes);
                }
            }
        }
    }

    fn end_list(&mut self, resource_version: &str, changes: &mut Vec<Difference>) {
        let (list, reached) = (self.list, version_number(resource_version));
        for record in self.all_delivered(|record| record.listed_in() != list) {
            self.deliver_skipped_write(&record, reached, changes);
            self.deliver(record, false, reached, changes);
        }
        self.reached = reached;
        // Deleted while the watch was down, or taken back by a restore of etcd, so no event has told of it or will.
        self.drop_overlays(|overlay| overlay.list != list || overlay.is_overtaken(reached), changes);
    }

    fn all_delivered(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let shown = self
            .tables
            .all()
            .filter(|record| self.overlays.is_empty() || !self.overlays.contains_key(&record.key()));
        let covered = self.overlays.values().filter_map(|overlay| overlay.delivered.as_ref());
        shown.chain(covered).filter(|record| wanted(record)).cloned().collect()
    }

    /// Adds to `changes` how what readers see changes by that.
    fn drop_overlays(&mut self, done: impl Fn(&Overlay) -> bool, changes: &mut Vec<Difference>) {
        for (key, overlay) in Vec::from_iter(self.overlays.extract_if(.., |_, overlay| done(overlay))) {
            let written = self.show(key.namespace(), key.name(), overlay.delivered.clone());
            differ(written, overlay.delivered, changes);
        }
    }

    fn overlay(&mut self, subject: &Record, fate: OverlayFate) {
        let (key, version) = (subject.key(), subject.version_number());
        let shown =
            self.show(key.namespace(), key.name(), (fate == OverlayFate::Stored).then(|| subject.clone()));
        let (delivered, version) = match self.overlays.remove(&key) {
            Some(earlier) => (earlier.delivered, version.max(earlier.version)),
            None => (shown, version),
        };
        let deleted_uid = (fate == OverlayFate::Deleted).then(|| subject.uid().into());
        self.writes += 1;
        self.overlays.insert(
            key,
            Overlay {
                delivered,
                version,
                deleted_uid,
                list: self.list,
                write: self.writes,
                is_correction: false,
            },
        );
    }
}

/// What the watch calls. Each adds what changed to `changes`.
impl Store {
    pub fn begin_list(&self) {
        let mut inner = self.0.write();
        inner.list = inner.list.wrapping_add(1);
    }

    /// Pages take effect in place, so a relist never holds two copies of the cache.
    pub fn page(&self, records: Vec<Record>, changes: &mut Vec<Difference>) {
        self.0.write().page(records, changes);
    }

    /// Removes whatever the list did not hold.
    pub fn end_list(&self, resource_version: &str, changes: &mut Vec<Difference>) {
        self.0.write().end_list(resource_version, changes);
    }

    /// Replaces all objects at once, so that readers never see a mix. They are those as of `resource_version`, so own
    /// writes after that stay. `listed_after` is [`Self::writes`] from when their list began. Earlier writes go whatever
    /// their resourceVersion, since a restore of etcd may have taken them back.
    pub fn swap(
        &self,
        records: Vec<Record>,
        resource_version: &str,
        listed_after: u64,
        changes: &mut Vec<Difference>,
    ) {
        let mut inner = self.0.write();
        let list = inner.list.wrapping_add(1);
        inner.list = list;
        let later = inner.overlays.values_mut().filter(|overlay| overlay.write > listed_after);
        later.for_each(|overlay| overlay.list = list);
        Arc::make_mut(&mut inner.tables).defers_indexing = true;
        inner.page(records, changes);
        inner.end_list(resource_version, changes);
        Arc::make_mut(&mut inner.tables).defers_indexing = false;
    }

    pub fn event(&self, record: Record, exists: bool, changes: &mut Vec<Difference>) {
        let (mut inner, reached) = (self.0.write(), record.version_number());
        inner.reached = inner.reached.max(reached);
        inner.deliver(record, exists, reached, changes);
    }

    pub fn bookmark(&self, resource_version: &str) {
        let (mut inner, reached) = (self.0.write(), version_number(resource_version));
        inner.reached = inner.reached.max(reached);
        inner.drop_overlays(
            |overlay| !overlay.is_correction && overlay.is_overtaken(reached),
            &mut Vec::new(),
        );
    }
}

/// What writers call.
impl Store {
    /// Shows the server's answer to a write, unless the watch is already past it.
    pub fn wrote(&self, record: &Record) {
        self.overlay_if_newer(record, OverlayFate::Stored);
    }

    /// Like [`Self::wrote`], for an answer that the watch's selectors do not match.
    pub fn wrote_unselected(&self, record: &Record) {
        self.overlay_if_newer(record, OverlayFate::Unselected);
    }

    /// A consistent read that began while `before` was shown has found another state that is no later. So etcd has been
    /// restored, or the schema has changed, and the list that will tell has yet to come.
    pub fn contradicted(&self, before: &Record, stored: &Record, is_selected: bool) {
        let (mut inner, version) = (self.0.write(), stored.version_number());
        if inner.tables.get(before.namespace(), before.name()).map(Record::address) != Some(before.address())
        {
            return;
        }
        inner.overlay(stored, if is_selected { OverlayFate::Stored } else { OverlayFate::Unselected });
        inner
            .overlays
            .entry(stored.key())
            .and_modify(|overlay| (overlay.version, overlay.is_correction) = (version, true));
    }

    /// How many answers have been shown so far.
    pub fn writes(&self) -> u64 {
        self.0.read().writes
    }

    fn overlay_if_newer(&self, record: &Record, fate: OverlayFate) {
        let mut inner = self.0.write();
        let shown = inner.tables.get(record.namespace(), record.name());
        // An earlier state of the same object proves that it is not, even if a restore of etcd has made `reached` wrong.
        let reached = shown.is_none_or(|shown| shown.uid() != record.uid()).then_some(inner.reached);
        let shown = shown.map(Record::version_number);
        let pending = inner.overlays.get(&record.key()).map(|overlay| overlay.version);
        if Some(record.version_number()) > reached.max(shown).max(pending) {
            inner.overlay(record, fate);
        }
    }

    /// For a snapshot: shows another form of an object.
    pub fn show_instead(&self, record: Record) {
        self.0.write().show(record.namespace(), record.name(), Some(record.clone()));
    }

    /// Hides an object that a write has removed.
    pub fn deleted(&self, record: &Record) {
        let mut inner = self.0.write();
        let shown = inner.tables.get(record.namespace(), record.name());
        if shown.map_or(record.version_number() > inner.reached, |shown| shown.uid() == record.uid()) {
            inner.overlay(record, OverlayFate::Deleted);
        }
    }
}

/// The tables order these by address, which differs from run to run.
fn by_name(mut records: Vec<Record>) -> Vec<Record> {
    records.sort_unstable_by(|a, b| (a.name(), a.namespace()).cmp(&(b.name(), b.namespace())));
    records
}

/// What readers call.
impl Store {
    pub fn get(&self, namespace: &str, name: &str) -> Option<Record> {
        self.0.read().tables.get(namespace, name).cloned()
    }

    pub fn list(&self, namespace: Option<&str>) -> Vec<Record> {
        let tables = &self.0.read().tables;
        let Some(namespace) = namespace else {
            let mut records = Vec::with_capacity(tables.len);
            records.extend(tables.all().cloned());
            return records;
        };
        tables.in_namespace(namespace).into_iter().flatten().cloned().collect()
    }

    /// Adds the objects that have been kept decoded as `K` to `objects`, and gives the rest.
    pub fn kept<K: Send + Sync + 'static>(&self, objects: &mut Vec<Arc<K>>) -> Vec<Record> {
        if let Some(rest) = self.0.read().tables.kept(objects) {
            return rest;
        }
        // Skipped while a snapshot shares the tables, since that would copy them.
        if let Some(tables) = Arc::get_mut(&mut self.0.write().tables) {
            tables.add_kept();
        }
        self.list(None)
    }

    pub fn len(&self, namespace: Option<&str>) -> usize {
        let tables = &self.0.read().tables;
        namespace
            .map_or(tables.len, |namespace| tables.in_namespace(namespace).map_or(0, |table| table.len()))
    }

    pub fn bytes(&self) -> usize {
        self.0.read().tables.bytes
    }

    /// Scans the store.
    pub fn decode_failures(&self) -> usize {
        self.0.read().tables.all().filter(|record| record.failed_to_decode()).count()
    }

    pub fn owned_by_uid(&self, uid: &str) -> Vec<Record> {
        let owned = |record: &&Record| record.owners().any(|owner| owner.uid == uid);
        by_name(self.0.read().tables.maybe_owned_by(uid).filter(owned).cloned().collect())
    }

    /// Also finds children that another runtime annotated, without a UID.
    pub fn owned_by(&self, parent: &Record) -> Vec<Record> {
        let tables = &self.0.read().tables;
        let candidates = tables.maybe_owned_by(parent.uid()).chain(tables.maybe_owned_by(parent.name()));
        by_name(candidates.filter(|record| record.owners().any(|owner| owner.is(parent))).cloned().collect())
    }

    /// The objects that are there already are indexed by [`Self::index_some`].
    pub fn add_index(&self, index: &Arc<Index>) {
        if !self.0.read().tables.has_index(index) {
            Arc::make_mut(&mut self.0.write().tables).add_index(index);
        }
    }

    /// Indexes a few of the objects that are not yet. False if there were none.
    pub fn index_some(&self) -> bool {
        let has_backlog = self.0.read().tables.has_backlog();
        if has_backlog {
            let mut inner = self.0.write();
            Arc::make_mut(&mut inner.tables).work_off_backlog(INDEXED_AT_ONCE);
            // Whoever waits for the lock goes first, though the caller will be back at once.
            RwLockWriteGuard::unlock_fair(inner);
        }
        has_backlog
    }

    /// The caller finishes an index that is not whole yet, as in a snapshot that is older than the index.
    pub fn indexed(&self, index: &Arc<Index>, value: &str) -> Vec<Record> {
        loop {
            let found = self.0.read().tables.indexed(index, value);
            if let Some(found) = found {
                return by_name(found);
            }
            self.add_index(index);
            self.index_some();
        }
    }

    /// A store that keeps showing what this one shows now.
    pub fn frozen(&self) -> Self {
        Self(RwLock::new(Inner { tables: self.0.read().tables.clone(), ..Inner::default() }))
    }

    /// A new store of what the server has delivered, for when this one may have been left half changed.
    pub fn rebuilt(&self) -> Self {
        let mut inner = Inner::default();
        inner.page(self.delivered(), &mut Vec::new());
        Self(inner.into())
    }

    /// What the server has delivered, for when the store is given up.
    pub fn delivered(&self) -> Vec<Record> {
        self.0.read().all_delivered(|_| true)
    }
}

#[cfg(test)]
mod tests;
