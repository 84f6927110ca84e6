//! The stored objects, and the history of their changes.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde_json::Value;

use crate::{CRDS, Kind, stand_in};

/// The group is left out. Only a kind whose plural was taken by another has it appended to that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub plural: String,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(plural: &str, namespace: &str, name: &str) -> Self {
        Self { plural: plural.into(), namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.plural, self.namespace, self.name)
    }
}

#[derive(Clone)]
pub struct Event {
    pub revision: u64,
    pub key: Key,
    pub old: Option<Arc<Value>>,
    pub new: Option<Arc<Value>>,
}

#[derive(Clone)]
pub struct Etcd {
    pub revision: u64,
    /// Reads and watches from before this revision are refused.
    pub compacted: u64,
    pub(crate) built_in_kinds: &'static [Arc<Kind>],
    /// By the name of each CRD that there has ever been, the plural in the keys of its objects.
    collections: BTreeMap<String, String>,
    objects: BTreeMap<Key, Arc<Value>>,
    log: Vec<Event>,
}

impl Default for Etcd {
    fn default() -> Self {
        // No object of a real cluster has the resourceVersion 1.
        Self {
            revision: 100,
            compacted: 0,
            built_in_kinds: stand_in::built_in_kinds(),
            collections: BTreeMap::new(),
            objects: BTreeMap::new(),
            log: Vec::new(),
        }
    }
}

impl Etcd {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.objects.get(key).map(Arc::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Arc<Value>)> {
        self.objects.iter()
    }

    pub fn of<'a>(&'a self, plural: &'a str) -> impl Iterator<Item = (&'a Key, &'a Arc<Value>)> {
        self.objects.range(Key::new(plural, "", "")..).take_while(move |(key, _)| key.plural == plural)
    }

    /// The objects of a kind as they were at a revision.
    pub fn of_at(&self, plural: &str, revision: u64) -> BTreeMap<Key, Arc<Value>> {
        let mut objects =
            BTreeMap::from_iter(self.of(plural).map(|(key, object)| (key.clone(), object.clone())));
        for event in self.since(revision).iter().rev().filter(|event| event.key.plural == plural) {
            match &event.old {
                Some(old) => objects.insert(event.key.clone(), old.clone()),
                None => objects.remove(&event.key),
            };
        }
        objects
    }

    pub fn since(&self, revision: u64) -> &[Event] {
        &self.log[self.log.partition_point(|event| event.revision <= revision)..]
    }

    pub(crate) fn collection_of(&self, crd: &str) -> &str {
        self.collections.get(crd).map_or("", String::as_str)
    }

    fn reserve_collection(&mut self, crd: &str) {
        let plural = crd.split('.').next().unwrap_or_default();
        let mut taken =
            self.built_in_kinds.iter().map(|kind| &kind.collection).chain(self.collections.values());
        let collection = if taken.any(|taken| taken == plural) { crd } else { plural };
        self.collections.entry(crd.into()).or_insert_with(|| collection.into());
    }

    /// Gives the object with its new resourceVersion.
    pub fn put(&mut self, key: Key, mut object: Value) -> Arc<Value> {
        if key.plural == CRDS {
            self.reserve_collection(&key.name);
        }
        self.revision += 1;
        object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        let new = Arc::new(object);
        let old = self.objects.insert(key.clone(), new.clone());
        self.log.push(Event { revision: self.revision, key, old, new: Some(new.clone()) });
        new
    }

    pub fn remove(&mut self, key: &Key) {
        if let old @ Some(_) = self.objects.remove(key) {
            self.revision += 1;
            self.log.push(Event { revision: self.revision, key: key.clone(), old, new: None });
        }
    }
}
