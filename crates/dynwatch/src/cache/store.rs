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
//! - If a list ends an overlay whose object was never delivered, that is told as a deletion.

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

/// An own write that the watch has not delivered yet. The tables show the write.
struct Overlay {
    delivered: Option<Record>,
    /// The resourceVersion that the watch must reach.
    version: u64,
    /// For a delete: the object that must then be gone too.
    deleted_uid: Option<String>,
    /// The latest list that had begun when the write returned.
    list: u32,
}

impl Overlay {
    fn is_overtaken(&self, reached: u64) -> bool {
        let undeleted =
            self.delivered.as_ref().is_some_and(|record| Some(record.uid()) == self.deleted_uid.as_deref());
        reached >= self.version && !undeleted
    }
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
                let old = std::mem::replace(&mut overlay.delivered, new.clone());
                if overlay.is_overtaken(reached) {
                    self.show(key.namespace(), key.name(), overlay.delivered);
                } else {
                    self.overlays.insert(key, overlay);
                }
                old
            }
        };
        match (old, new) {
            (Some(old), Some(new)) if old.uid() != new.uid() => {
                changes.extend([
                    Difference { old: Some(old), new: None },
                    Difference { old: None, new: Some(new) },
                ]);
            }
            (None, None) => {}
            // A watch from resourceVersion 0 begins with every object.
            (Some(old), Some(new))
                if old.resource_version() == new.resource_version() && old.json() == new.json() => {}
            (old, new) => changes.push(Difference { old, new }),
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
                    self.deliver(record, true, reached, changes);
                }
            }
        }
    }

    fn end_list(&mut self, resource_version: &str, changes: &mut Vec<Difference>) {
        let (list, reached) = (self.list, version_number(resource_version));
        for record in self.all_delivered(|record| record.listed_in() != list) {
            self.deliver(record, false, reached, changes);
        }
        self.reached = reached;
        // Written and then deleted while the watch was down, so no event has told of it or will.
        let unlisted = self.drop_overlays(|overlay| overlay.list != list || overlay.is_overtaken(reached));
        changes.extend(unlisted.into_iter().map(|written| Difference { old: Some(written), new: None }));
    }

    fn all_delivered(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let shown = self
            .tables
            .all()
            .filter(|record| self.overlays.is_empty() || !self.overlays.contains_key(&record.key()));
        let covered = self.overlays.values().filter_map(|overlay| overlay.delivered.as_ref());
        shown.chain(covered).filter(|record| wanted(record)).cloned().collect()
    }

    /// Gives the objects that vanish with their overlays.
    fn drop_overlays(&mut self, done: impl Fn(&Overlay) -> bool) -> Vec<Record> {
        let dropped: Vec<_> = self.overlays.extract_if(.., |_, overlay| done(overlay)).collect();
        let vanishes = |(key, overlay): (Key, Overlay)| {
            let is_gone = overlay.delivered.is_none();
            self.show(key.namespace(), key.name(), overlay.delivered).filter(|_| is_gone)
        };
        dropped.into_iter().filter_map(vanishes).collect()
    }

    fn overlay(&mut self, subject: &Record, exists: bool) {
        let (key, version) = (subject.key(), subject.version_number());
        let shown = self.show(key.namespace(), key.name(), exists.then(|| subject.clone()));
        let (delivered, version) = match self.overlays.remove(&key) {
            Some(earlier) => (earlier.delivered, version.max(earlier.version)),
            None => (shown, version),
        };
        let deleted_uid = (!exists).then(|| subject.uid().into());
        self.overlays.insert(key, Overlay { delivered, version, deleted_uid, list: self.list });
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
    /// writes after that stay.
    pub fn swap(&self, records: Vec<Record>, resource_version: &str, changes: &mut Vec<Difference>) {
        let mut inner = self.0.write();
        let list = inner.list.wrapping_add(1);
        inner.list = list;
        inner.overlays.values_mut().for_each(|overlay| overlay.list = list);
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
        inner.drop_overlays(|overlay| overlay.is_overtaken(reached));
    }
}

/// What writers call.
impl Store {
    /// Shows the server's answer to a write, unless the watch is already past it.
    pub fn wrote(&self, record: &Record) {
        let mut inner = self.0.write();
        let shown = inner.tables.get(record.namespace(), record.name()).map(|shown| shown.version_number());
        let pending = inner.overlays.get(&record.key()).map(|overlay| overlay.version);
        if Some(record.version_number()) > Some(inner.reached).max(shown).max(pending) {
            inner.overlay(record, true);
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
            inner.overlay(record, false);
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
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, widget};

    #[derive(Clone, Debug)]
    enum Action {
        /// `own` writes have their answer handed to the store after `lag` more events.
        Write {
            name: u8,
            exists: bool,
            own: bool,
            lag: usize,
        },
        Deliver,
        Relist,
    }

    fn action() -> impl Strategy<Value = Action> {
        prop_oneof![
            6 => (0..3u8, prop::bool::weighted(0.7), any::<bool>(), 0..3usize)
                .prop_map(|(name, exists, own, lag)| Action::Write { name, exists, own, lag }),
            4 => Just(Action::Deliver),
            1 => Just(Action::Relist),
        ]
    }

    fn summary(records: impl IntoIterator<Item = Record>) -> BTreeMap<String, String> {
        records.into_iter().map(|record| (record.name().into(), record.json().into())).collect()
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn reads_see_own_writes_and_end_at_the_truth(actions in prop::collection::vec(action(), 0..40)) {
            let store = Store::default();
            let index = Arc::new(Index::new("all".into(), Box::new(|_| vec!["x".into()]), Arc::default()));
            store.add_index(&index);
            let (mut server, mut events, mut changes) = (BTreeMap::<String, Record>::new(), VecDeque::new(), vec![]);
            for (version, action) in (1..).zip(actions) {
                match action {
                    Action::Write { name, exists, own, lag } => {
                        let name = name.to_string();
                        let before = server.remove(&name);
                        let uid = before.as_ref().map_or(format!("uid{version}"), |record| record.uid().into());
                        if exists {
                            server.insert(name.clone(), widget(&name, &uid, version));
                        } else if before.is_none() {
                            continue;
                        }
                        events.push_back((widget(&name, &uid, version), exists));
                        for (record, exists) in events.drain(..lag.min(events.len())) {
                            store.event(record, exists, &mut changes);
                        }
                        if own {
                            if exists { store.wrote(&widget(&name, &uid, version)) } else { store.deleted(&before.unwrap()) }
                            let shown = store.get("ns", &name);
                            // A namesake that the watch has yet to remove may still show after a delete.
                            prop_assert_eq!(shown.as_ref().is_some_and(|shown| shown.uid() == uid), exists);
                            prop_assert!(!exists || shown.unwrap().resource_version() == version.to_string());
                        }
                    }
                    Action::Deliver => {
                        if let Some((record, exists)) = events.pop_front() {
                            store.event(record, exists, &mut changes);
                        }
                    }
                    Action::Relist => {
                        events.clear();
                        let listed = server.values().map(|record| crate::testing::record(&record.parse().unwrap()));
                        store.swap(listed.collect(), &version.to_string(), &mut changes);
                    }
                }
            }
            for (record, exists) in events {
                store.event(record, exists, &mut changes);
            }
            let truth = summary(server.into_values());
            prop_assert_eq!(&summary(store.list(None)), &truth);
            prop_assert_eq!(&summary(store.indexed(&index, "x")), &truth);
            prop_assert_eq!(store.bytes(), truth.values().map(String::len).sum::<usize>());
            prop_assert!(store.0.read().overlays.is_empty());

            let mut replayed = BTreeMap::new();
            for Difference { old, new } in changes {
                let name = old.as_ref().or(new.as_ref()).unwrap().name().to_owned();
                let known = replayed.remove(&name);
                // An own write that was never delivered can be told of as deleted.
                prop_assert!(known == old.map(|old| old.json().to_owned()) || (known.is_none() && new.is_none()));
                replayed.extend(new.map(|new| (name, new.json().to_owned())));
            }
            prop_assert_eq!(replayed, truth);
        }
    }

    #[test]
    fn a_list_begun_before_a_write_keeps_it_and_a_later_one_does_not() {
        let (store, mut changes) = (Store::default(), vec![]);
        store.begin_list();
        store.wrote(&widget("a", "uid", 9));
        store.end_list("5", &mut changes);
        assert!(store.get("ns", "a").is_some());
        store.begin_list();
        store.end_list("6", &mut changes);
        assert!(store.get("ns", "a").is_none());
        assert!(matches!(changes[..], [Difference { old: Some(_), new: None }]));
    }

    #[test]
    fn a_snapshot_stays_as_it_was_and_shares_the_bodies() {
        let (store, record) = (Store::default(), widget("a", "uid", 1));
        store.event(record.clone(), true, &mut vec![]);
        let snapshot = store.frozen();
        store.event(widget("a", "uid", 2), false, &mut vec![]);
        assert_eq!((store.len(None), snapshot.get("ns", "a").unwrap().address()), (0, record.address()));
    }
}
