//! The kinds that one server holds in memory.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{Answer, Etcd, Kind, Request, is_deleting};

pub const CRDS: &str = "customresourcedefinitions";
pub const LEASES: &str = "leases";
pub(crate) const NAMESPACES: &str = "namespaces";

pub struct Catalog {
    pub(crate) kinds: Vec<Arc<Kind>>,
    /// Like a real one, it is the same again when discovery is.
    pub etag: String,
}

impl Catalog {
    /// Kinds that are as in the catalog `before` keep their caches. Without one, the caches reach back to the start.
    pub fn read(etcd: &Etcd, before: Option<&Self>) -> Self {
        let known = |collection: &str| before?.kind(collection);
        let cached_since = if before.is_some() { etcd.revision } else { 0 };
        let built_in = etcd.built_in_kinds.iter().map(|kind| match known(&kind.collection) {
            _ if kind.collection.is_empty() || before.is_none() => kind.clone(),
            Some(known) => known.clone(),
            None => Arc::new(Kind { cached_since, ..Kind::clone(kind) }),
        });
        let custom = etcd.of(CRDS).map(|(key, crd)| {
            let collection = etcd.collection_of(&key.name);
            match known(collection).filter(|known| known.definition == Kind::definition_of(crd)) {
                Some(same) if same.is_terminating == is_deleting(crd) => same.clone(),
                same => {
                    let cached_since = same.map_or(cached_since, |same| same.cached_since);
                    Arc::new(Kind { cached_since, ..Kind::of(crd, collection) })
                }
            }
        });
        Self::new(built_in.chain(custom).collect())
    }

    pub fn new(kinds: Vec<Arc<Kind>>) -> Self {
        let mut hasher = DefaultHasher::new();
        for kind in kinds.iter().filter(|kind| kind.is_custom) {
            (&kind.collection, &kind.versions, kind.is_terminating, &kind.categories).hash(&mut hasher);
            (&kind.name, kind.is_namespaced).hash(&mut hasher);
            kind.versions.iter().for_each(|version| kind.shape(version).subresources.hash(&mut hasher));
        }
        Self { kinds, etag: format!("\"{:x}\"", hasher.finish()) }
    }

    pub fn without_custom_kinds(&self) -> Self {
        Self::new(self.kinds.iter().filter(|kind| !kind.is_custom).cloned().collect())
    }

    /// By the plural in its objects' keys.
    pub fn kind(&self, collection: &str) -> Option<&Arc<Kind>> {
        self.kinds.iter().find(|kind| kind.collection == collection && !collection.is_empty())
    }

    pub fn find(&self, request: &Request) -> Result<&Arc<Kind>, Answer> {
        let is_meant = |kind: &&Arc<Kind>| {
            kind.plural == request.plural && kind.group == request.group && kind.serves(&request.version)
        };
        self.kinds.iter().find(is_meant).ok_or_else(Answer::no_such_path)
    }
}
