//! Records by name, by owner and by user-defined index.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    sync::{Arc, OnceLock, Weak},
};

use hashbrown::HashTable;

use crate::{
    Decodable,
    base::{
        panics::Panics,
        random::{HashMap, SeededHasher},
    },
    object::{Decoded, NamedOwner, Record},
};

/// Gives an object's values in an index.
pub(crate) type Indexer = Box<dyn Fn(&Record) -> Vec<String> + Send + Sync>;

/// An object that does not decode has no values.
pub(crate) fn indexer<K: Decodable, V: IntoIterator<Item = String>>(
    values: impl Fn(&K) -> V + Send + Sync + 'static,
) -> Indexer {
    Box::new(move |record| {
        record.decode_once().map(|object| Vec::from_iter(values(&object))).unwrap_or_default()
    })
}

pub(crate) struct Index {
    pub name: String,
    indexer: Indexer,
    panics: Arc<Panics>,
}

impl Index {
    pub fn new(name: String, indexer: Indexer, panics: Arc<Panics>) -> Self {
        Self { name, indexer, panics }
    }

    fn values(&self, record: &Record) -> Vec<String> {
        self.panics.contain("an index", record, || (self.indexer)(record)).unwrap_or_default()
    }
}

#[derive(Clone)]
struct IndexTable {
    /// Weak, so that the table goes with the handle that defined it.
    index: Weak<Index>,
    records: BTreeMap<(Arc<str>, usize), Record>,
    /// Each record's values, by its address. They are stored because a user's function may not give them twice.
    values: HashMap<usize, Box<[Arc<str>]>>,
    /// Records that are still to be indexed. Some may have been replaced since.
    backlog: Vec<Record>,
}

impl IndexTable {
    /// False if the index is no longer in use.
    fn add(&mut self, record: &Record) -> bool {
        let Some(index) = self.index.upgrade() else { return false };
        let values: Box<[Arc<str>]> = index.values(record).into_iter().map(Into::into).collect();
        self.records.extend(values.iter().map(|value| ((value.clone(), record.address()), record.clone())));
        if !values.is_empty() {
            self.values.insert(record.address(), values);
        }
        true
    }

    fn remove(&mut self, record: &Record) {
        for value in self.values.remove(&record.address()).into_iter().flatten() {
            self.records.remove(&(value, record.address()));
        }
    }
}

type Kept = (Record, OnceLock<Decoded>);

fn kept_hash(hasher: &SeededHasher, record: &Record) -> u64 {
    hasher.hash_one((record.namespace(), record.name()))
}

fn keep(kept: &mut HashTable<Kept>, hasher: &SeededHasher, record: &Record) {
    let slot = (record.clone(), OnceLock::new());
    kept.insert_unique(kept_hash(hasher, record), slot, |(record, _)| kept_hash(hasher, record));
}

/// Cloning copies pointers, never bodies.
#[derive(Clone, Default)]
pub(super) struct Tables {
    hasher: SeededHasher,
    /// The names are not stored again: the table hashes those in the records.
    by_namespace: HashMap<Box<str>, HashTable<Record>>,
    /// By a hash of the owner, then by the record's address. Readers check for collisions.
    by_owner: BTreeMap<(u64, usize), Record>,
    indexes: Vec<IndexTable>,
    /// Each record beside its decoded form, once all objects have been read through a watch that keeps them
    /// decoded. Going through each record to that form would double the cache misses of such a read.
    kept: Option<HashTable<Kept>>,
    /// New records go to the indexes' backlogs, as when a whole list is swapped in under one lock.
    pub defers_indexing: bool,
    pub len: usize,
    pub bytes: usize,
}

impl Tables {
    pub fn get(&self, namespace: &str, name: &str) -> Option<&Record> {
        self.by_namespace.get(namespace)?.find(self.hasher.hash_one(name), |record| record.name() == name)
    }

    /// Stores or removes an object, and gives back what was there.
    pub fn set(&mut self, namespace: &str, name: &str, new: Option<Record>) -> Option<Record> {
        let (hasher, hash) = (&self.hasher, self.hasher.hash_one(name));
        let table = self.by_namespace.entry_ref(namespace).or_default();
        let old = match (table.find_entry(hash, |record| record.name() == name), new.clone()) {
            (Ok(mut found), Some(new)) => Some(std::mem::replace(found.get_mut(), new)),
            (Ok(found), None) => Some(found.remove().0),
            (Err(absent), Some(new)) => {
                absent.into_table().insert_unique(hash, new, |record| hasher.hash_one(record.name()));
                None
            }
            (Err(_), None) => None,
        };
        if table.is_empty() {
            self.by_namespace.remove(namespace);
        }
        if let Some(old) = &old {
            (self.len, self.bytes) = (self.len - 1, self.bytes - old.json_len());
            for owner in old.owners() {
                self.by_owner.remove(&(self.owner_hash(&owner), old.address()));
            }
            self.indexes.iter_mut().for_each(|table| table.remove(old));
            if let Some(kept) = &mut self.kept
                && let Ok(slot) =
                    kept.find_entry(kept_hash(hasher, old), |(record, _)| record.address() == old.address())
            {
                slot.remove();
            }
        }
        if let Some(new) = &new {
            (self.len, self.bytes) = (self.len + 1, self.bytes + new.json_len());
            for owner in new.owners() {
                self.by_owner.insert((self.owner_hash(&owner), new.address()), new.clone());
            }
            match self.defers_indexing {
                true => self.indexes.iter_mut().for_each(|table| table.backlog.push(new.clone())),
                false => self.indexes.retain_mut(|table| table.add(new)),
            }
            self.kept.iter_mut().for_each(|kept| keep(kept, hasher, new));
        }
        old
    }

    pub fn all(&self) -> impl Iterator<Item = &Record> {
        self.by_namespace.values().flatten()
    }

    pub fn in_namespace(&self, namespace: &str) -> Option<&HashTable<Record>> {
        self.by_namespace.get(namespace)
    }

    fn owner_hash(&self, owner: &NamedOwner<'_>) -> u64 {
        self.hasher.hash_one(if owner.uid.is_empty() { owner.name } else { owner.uid })
    }

    /// A superset of the children of the owner with this UID, or with this name if they give no UID.
    pub fn maybe_owned_by(&self, uid_or_name: &str) -> impl Iterator<Item = &Record> {
        let hash = self.hasher.hash_one(uid_or_name);
        self.by_owner.range((hash, 0)..).take_while(move |(key, _)| key.0 == hash).map(|(_, record)| record)
    }

    pub fn add_kept(&mut self) {
        let mut kept = HashTable::with_capacity(self.len);
        self.all().for_each(|record| keep(&mut kept, &self.hasher, record));
        self.kept = Some(kept);
    }

    /// As [`super::Store::kept`]; `None` before [`Self::add_kept`].
    pub fn kept<K: Send + Sync + 'static>(&self, objects: &mut Vec<Arc<K>>) -> Option<Vec<Record>> {
        let mut rest = Vec::new();
        for (record, shortcut) in self.kept.as_ref()? {
            let kept = shortcut.get().or_else(|| record.kept().map(|kept| shortcut.get_or_init(|| kept)));
            match kept.and_then(|kept| kept.clone().downcast().ok()) {
                Some(object) => objects.push(object),
                None => rest.push(record.clone()),
            }
        }
        Some(rest)
    }

    fn table_of(&self, index: &Arc<Index>) -> Option<&IndexTable> {
        self.indexes.iter().find(|table| std::ptr::eq(table.index.as_ptr(), &**index))
    }

    pub fn has_index(&self, index: &Arc<Index>) -> bool {
        self.table_of(index).is_some()
    }

    /// The records that are there already go to its backlog.
    pub fn add_index(&mut self, index: &Arc<Index>) {
        if !self.has_index(index) {
            let (index, backlog) = (Arc::downgrade(index), self.all().cloned().collect());
            self.indexes.push(IndexTable {
                index,
                records: BTreeMap::new(),
                values: HashMap::default(),
                backlog,
            });
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.indexes.iter().any(|table| !table.backlog.is_empty())
    }

    /// Indexes up to `count` records of each backlog.
    pub fn work_off_backlog(&mut self, count: usize) {
        let mut indexes = std::mem::take(&mut self.indexes);
        indexes.retain_mut(|table| {
            let next = table.backlog.split_off(table.backlog.len().saturating_sub(count));
            if table.backlog.is_empty() {
                table.backlog = Vec::new();
            }
            // One that an overlay has hidden and shown again was indexed then.
            next.iter().all(|record| {
                let is_shown = self
                    .get(record.namespace(), record.name())
                    .is_some_and(|shown| shown.address() == record.address());
                !is_shown || table.values.contains_key(&record.address()) || table.add(record)
            })
        });
        self.indexes = indexes;
    }

    /// `None` until the index has been added, and has no backlog.
    pub fn indexed(&self, index: &Arc<Index>, value: &str) -> Option<Vec<Record>> {
        let table = self.table_of(index).filter(|table| table.backlog.is_empty())?;
        let found = table.records.range((value.into(), 0)..);
        Some(found.take_while(|(key, _)| &*key.0 == value).map(|(_, record)| record.clone()).collect())
    }
}
