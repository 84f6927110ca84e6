//! The objects of a watch, and reading them.
//!
//! A watch has one `Store` per lane. A store lays our own writes over its `tables`, which hold the records by name,
//! by owner and by index. `Cache` is the user's view of all the stores of a watch.

mod store;
mod tables;

use std::{collections::BTreeMap, fmt, marker::PhantomData, sync::Arc};

use kube::Resource;
pub(crate) use store::{Difference, Store};
pub(crate) use tables::{Index, Indexer, indexer};

use crate::{
    Decodable, Entry, Error, Key, Kind, base::last_use::LastUse, object::Record, values::error::Result,
};

/// The stores of one watch.
#[derive(Clone)]
pub(crate) struct Stores {
    pub kind: Kind,
    pub namespaced: bool,
    /// By namespace, or one under `""` for all.
    pub by_namespace: BTreeMap<String, Arc<Store>>,
    /// When users' code has last read objects.
    pub last_read: Arc<LastUse>,
}

impl Stores {
    pub fn frozen(&self) -> Self {
        let by_namespace =
            self.by_namespace.iter().map(|(name, store)| (name.clone(), store.frozen().into())).collect();
        Self { by_namespace, ..self.clone() }
    }
}

/// How one handle reads a watch that it may share with others.
#[derive(Default)]
pub(crate) struct Reading {
    pub keep_decoded: bool,
    pub indexes: Vec<Arc<Index>>,
}

/// The objects of an installed kind. It comes from [`Handle::installed`](crate::Handle::installed).
///
/// Reads never wait and never touch the network. They see events as those arrive, and this process's
/// own writes at once. Ask the handle again on each reconcile: a cache stays with one installation of
/// the kind, and stops changing when that ends.
///
/// ```
/// # use dynwatch::{Failure, Handle};
/// # use k8s_openapi::api::core::v1::{Pod, Service};
/// # fn read(pods: Handle<Pod>, owner: Service) -> Result<(), Failure> {
/// let Some(pods) = pods.installed()? else { return Ok(()) };
/// let web = pods.get("shop", "web")?;
/// for entry in pods.owned_by(&owner).iter().filter(|entry| !entry.is_deleting()) {
///     println!("{} runs on {:?}", entry.key(), entry.object()?.spec.as_ref().map(|spec| &spec.node_name));
/// }
/// # Ok(()) }
/// ```
pub struct Cache<K> {
    stores: Arc<Stores>,
    /// Set when narrowed to one namespace.
    only: Option<Arc<str>>,
    reading: Arc<Reading>,
    decodes_to: PhantomData<fn() -> K>,
}

impl<K> Cache<K> {
    pub(crate) fn new(stores: Arc<Stores>, only: Option<&str>, reading: Arc<Reading>) -> Self {
        Self {
            only: only.filter(|_| stores.namespaced).map(Into::into),
            stores,
            reading,
            decodes_to: PhantomData,
        }
    }

    fn store(&self, namespace: &str) -> Option<&Arc<Store>> {
        self.stores.last_read.mark();
        let stores = &self.stores.by_namespace;
        stores.get("").or_else(|| stores.get(namespace))
    }

    fn stores(&self) -> Vec<&Arc<Store>> {
        self.stores.last_read.mark();
        match &self.only {
            Some(only) => Vec::from_iter(self.store(only)),
            None => self.stores.by_namespace.values().collect(),
        }
    }

    fn gather(&self, find: impl Fn(&Store) -> Vec<Record>) -> Vec<Entry<K>> {
        let records = self.stores().into_iter().flat_map(|store| find(store));
        let in_view = |record: &Record| self.only.as_deref().is_none_or(|only| only == record.namespace());
        records.filter(in_view).map(|record| Entry::new(record, self.reading.keep_decoded)).collect()
    }

    fn find<T>(&self, namespace: &str, name: &str, read: impl FnOnce(&Record) -> T) -> Result<Option<T>> {
        let namespace = if self.stores.namespaced { namespace } else { "" };
        let reason = if self.stores.namespaced && namespace.is_empty() {
            "the kind is namespaced, and no namespace was given"
        } else if let Some(store) =
            self.store(namespace).filter(|_| self.only.as_deref().is_none_or(|only| only == namespace))
        {
            return Ok(store.get(namespace, name).as_ref().map(read));
        } else {
            "its namespace is not in this cache"
        };
        Err(Error::NotWatched {
            kind: self.stores.kind.name().into(),
            key: Key::new(namespace, name),
            reason: reason.into(),
        })
    }

    /// An object's entry, not decoded. `namespace` is ignored for a cluster-scoped kind.
    ///
    /// # Errors
    /// [`Error::NotWatched`] if the namespace is not in this cache.
    pub fn entry(&self, namespace: &str, name: &str) -> Result<Option<Entry<K>>> {
        self.find(namespace, name, |record| Entry::new(record.clone(), self.reading.keep_decoded))
    }

    /// Every object, in no particular order. Those that do not decode are included.
    #[doc(alias = "list")]
    pub fn entries(&self) -> Vec<Entry<K>> {
        self.gather(|store| store.list(self.only.as_deref()))
    }

    /// The objects that name `owner`, by reference or by annotation. An index lookup.
    pub fn owned_by(&self, owner: &impl Resource) -> Vec<Entry<K>> {
        let uid = owner.meta().uid.as_deref().unwrap_or_default();
        self.gather(|store| store.owned_by_uid(uid))
    }

    /// The objects for which the index named `index` gave `value`; see [`Watch::index`](crate::Watch::index).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the watch has no such index.
    pub fn indexed(&self, index: &str, value: &str) -> Result<Vec<Entry<K>>> {
        let found = self.reading.indexes.iter().find(|known| known.name == index);
        let index = found.ok_or_else(|| Error::invalid("index", index, "the watch does not define it"))?;
        Ok(self.gather(|store| store.indexed(index, value)))
    }

    /// How many objects there are.
    pub fn len(&self) -> usize {
        self.stores().iter().map(|store| store.len(self.only.as_deref())).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K: Decodable> Cache<K> {
    /// Every object, decoded, in no particular order.
    ///
    /// # Errors
    /// [`Error::Decode`] if any does not fit `K`. With [`Self::entries`], you can go on without it.
    #[doc(alias = "state")]
    pub fn objects(&self) -> Result<Vec<Arc<K>>> {
        if self.only.is_some() || !self.reading.keep_decoded {
            return self.entries().iter().map(Entry::object).collect();
        }
        let mut objects = Vec::with_capacity(self.len());
        for store in self.stores() {
            for record in store.kept(&mut objects) {
                objects.push(record.decode(true)?);
            }
        }
        Ok(objects)
    }

    /// An object, decoded. `namespace` is ignored for a cluster-scoped kind.
    ///
    /// # Errors
    /// [`Error::NotWatched`] if the namespace is not in this cache; [`Error::Decode`] if the object does
    /// not fit `K`.
    pub fn get(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>> {
        self.find(namespace, name, |record| record.decode(self.reading.keep_decoded))?.transpose()
    }
}

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        let (stores, only, reading) = (self.stores.clone(), self.only.clone(), self.reading.clone());
        Self { stores, only, reading, decodes_to: PhantomData }
    }
}

impl<K> fmt::Debug for Cache<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({}, {} objects)", self.stores.kind, self.len())
    }
}
