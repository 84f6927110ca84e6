//! Describing a watch, and the handles that read it.
//!
//! A `Watch` is a description. Starting it gives a `Handle`, which holds an informer. A `KindSet` has a handle per
//! member, and its `membership` task adds and removes those. Controllers take either as a `Source`. A handle also gives its `events`.

mod description;
mod events;
mod handle;
mod kinds;
mod membership;
mod namespaces;
mod set;
mod source;
mod verdict;
mod work;

use std::{any::TypeId, fmt, marker::PhantomData, sync::Arc};

pub(crate) use description::Description;
pub use events::WatchEvent;
pub(crate) use handle::ErasedHandle;
pub use handle::Handle;
pub use kinds::KindSelector;
pub(crate) use kinds::Rule;
use kube::{
    Resource,
    core::{ClusterResourceScope, DynamicObject, PartialObjectMeta},
};
pub(crate) use namespaces::namespaces_matching;
pub use set::KindSet;
pub(crate) use set::Set;
pub use source::Source;
pub(crate) use source::{ErasedSource, SourceListener};
pub(crate) use work::Work;

use crate::{
    Decodable, Error, IntoSelector, Kind, NamespaceSet, Readiness, Trimmed,
    base::{names::check_label, sealed::Token},
    cluster::{
        cache::{Index, Indexer, Reading, indexer},
        informer::{Identity, Namespaces, Registry},
        server::Selection,
    },
    object::{Record, Trim},
    values::{error::Result, selector::Fields},
};

pub(crate) type ReadinessRule = Arc<dyn Fn(&Record) -> Readiness + Send + Sync>;

/// Describes what to watch. [`Manager::watch`](crate::Manager::watch) starts it, and reports any
/// malformed part. It also names what a pass [gets](crate::Context::get), [lists](crate::Context::list) or
/// [owns](crate::Context::owns).
///
/// By default a watch covers all objects, in all of [the manager's namespaces](crate::ManagerBuilder::namespaces). Equal
/// watches share one stream and one copy of the objects, whatever their Rust types and indexes.
///
/// ```
/// # use dynwatch::Watch;
/// # use k8s_openapi::api::core::v1::{Pod, Secret};
/// # use kube::core::PartialObjectMeta;
/// let pods = Watch::<Pod>::typed().labels("app=web").namespaces(["shop"]);
/// let secrets = Watch::<PartialObjectMeta<Secret>>::typed();
/// let routes = Watch::dynamic("route.openshift.io/v1/Route".parse()?);
/// # Ok::<(), dynwatch::Error>(())
/// ```
///
#[doc = include_str!("../../../reference/memory.md")]
#[must_use]
pub struct Watch<K> {
    identity: Identity,
    /// Otherwise it gets the manager's.
    has_own_namespaces: bool,
    indexes: Vec<(String, Indexer)>,
    keep_decoded: bool,
    readiness: Option<ReadinessRule>,
    plural: Option<String>,
    /// The first malformed part.
    error: Option<Error>,
    decodes_to: PhantomData<fn() -> K>,
}

impl Watch<DynamicObject> {
    /// Watches a kind that has no Rust type.
    pub fn dynamic(kind: Kind) -> Self {
        Self::of(kind)
    }
}

impl Watch<PartialObjectMeta> {
    /// Watches only the metadata of a kind that has no Rust type.
    pub fn metadata(kind: Kind) -> Self {
        Self::of(kind)
    }
}

impl<K: Decodable> Watch<K> {
    /// Watches the kind of a Rust type, in that type's version. `PartialObjectMeta<T>` watches only the
    /// metadata of `T`.
    pub fn typed() -> Self
    where
        K: Resource<DynamicType = ()>,
    {
        let watch = Self::of(Kind::of::<K>()).plural(&K::plural(&()));
        if is_cluster_scoped::<K>() { watch.all_namespaces() } else { watch }
    }

    /// Watches `kind` and decodes to `K`, which must fit each accepted version.
    pub fn of(kind: Kind) -> Self {
        let error = kind.check().err().map(|why| Error::invalid("kind", &kind.to_string(), why));
        let selection = Selection { metadata_only: K::metadata_api(), ..Selection::default() };
        let identity = Identity { kind, selection, namespaces: Namespaces::All, is_claimed: false };
        Self {
            identity,
            has_own_namespaces: false,
            indexes: Vec::new(),
            keep_decoded: false,
            readiness: None,
            plural: None,
            error,
            decodes_to: PhantomData,
        }
    }

    fn set<T>(mut self, value: Result<T>, store: impl FnOnce(&mut Self, T)) -> Self {
        match value {
            Ok(value) => store(&mut self, value),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Watches only objects whose labels match. It replaces an earlier selector.
    ///
    /// An object that stops matching only leaves the watch: it keeps its children and finalizers, so that
    /// another shard can take it over. For a label that switches a feature on, watch all objects, test the
    /// label in the reconciler, and [prune](crate::Action::prune).
    pub fn labels(self, selector: impl IntoSelector) -> Self {
        self.set(selector.into_selector(Token), |watch, labels| watch.identity.selection.labels = labels)
    }

    /// Watches only objects whose fields match, as in `metadata.name=web`. It replaces an earlier
    /// selector. A field that the server cannot select on makes the watch `Failing`.
    pub fn fields(self, selector: &str) -> Self {
        self.set(Fields::parse(selector), |watch, fields| watch.identity.selection.fields = fields)
    }

    /// Watches only these namespaces, each with its own stream and state, so rights in them are
    /// enough. There must be at least one. A cluster-scoped kind ignores them.
    pub fn namespaces(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.set(Namespaces::fixed(names), Self::choose_namespaces)
    }

    /// Like [`Self::namespaces`], for a set that changes.
    pub fn namespace_set(mut self, set: &NamespaceSet) -> Self {
        self.choose_namespaces(Namespaces::Set(set.clone()));
        self
    }

    /// Watches the whole cluster, whatever [the manager's namespaces](crate::ManagerBuilder::namespaces). Say it of a
    /// cluster-scoped kind, unless the watch is [typed](Self::typed), so that the derived role for it is a ClusterRole.
    pub fn all_namespaces(mut self) -> Self {
        self.choose_namespaces(Namespaces::All);
        self
    }

    fn choose_namespaces(&mut self, namespaces: Namespaces) {
        self.identity.namespaces = namespaces;
        self.has_own_namespaces = true;
    }

    /// Adds an index for [`Cache::indexed`](crate::Cache::indexed).
    ///
    /// `values` runs on every change while the cache is locked, so it must be quick and must not read a
    /// cache. Each change is decoded for it, and an object that does not decode, or on which it panics, is in no
    /// index. If an equal watch is running already, its objects are indexed in the background, and a read of the index
    /// that comes sooner finishes that work.
    pub fn index<V: IntoIterator<Item = String>>(
        self,
        name: &str,
        values: impl Fn(&K) -> V + Send + Sync + 'static,
    ) -> Self {
        let index = match self.indexes.iter().any(|(known, _)| known == name) {
            true => Err(Error::invalid("index", name, "the watch already has one of that name")),
            false => Ok((name.into(), indexer(values))),
        };
        self.set(index, |watch, index| watch.indexes.push(index))
    }

    /// Keeps each object decoded once it has been read, so that reading it again is a pointer copy. That
    /// adds the decoded size to the memory used. If equal watches have different Rust types, only the first type read
    /// is kept.
    ///
    /// It is for code that keeps reading a whole large cache. Without it, the objects that are read most stay decoded,
    /// up to 512 KiB of JSON in the whole process.
    pub fn keep_decoded(mut self) -> Self {
        self.keep_decoded = true;
        self
    }

    /// Keeps only the metadata and these fields of each object: at most 100, written as in `spec.nodeName`, in any
    /// case. A path through a list goes to each item, as `spec.containers.image`, or to a named one, as
    /// `spec.containers[web].image`. A field of `status` is kept with all below it. The server still sends whole objects.
    ///
    /// Objects are read as [`Trimmed`], and `K` must decode without the other fields. Indexes and a readiness rule of
    /// your own come after this call, and see only what is kept. The built-in readiness, and whether an apply is
    /// needed, are judged before the cut. It shares its objects with no watch that keeps other fields.
    ///
    /// ```
    /// # use dynwatch::Watch;
    /// # use k8s_openapi::api::core::v1::Pod;
    /// let pods = Watch::<Pod>::typed()
    ///     .keep_only(["spec.nodeName", "status.phase"])
    ///     .index("node", |pod| pod.kept().spec.as_ref().and_then(|spec| spec.node_name.clone()));
    /// ```
    pub fn keep_only(self, fields: impl IntoIterator<Item = impl AsRef<str>>) -> Watch<Trimmed<K>> {
        let Self { identity, has_own_namespaces, indexes, keep_decoded, readiness, plural, error, .. } = self;
        let misplaced = |why| Err(Error::invalid("call", "keep_only", why));
        let trim = match () {
            () if !identity.selection.has_whole_objects() => {
                misplaced("the watch has no whole objects to trim")
            }
            () if !indexes.is_empty() || readiness.is_some() => {
                misplaced("it must come before index and readiness")
            }
            () => Trim::new(fields),
        };
        let watch = Watch {
            identity,
            has_own_namespaces,
            indexes,
            keep_decoded,
            readiness,
            plural,
            error,
            decodes_to: PhantomData,
        };
        watch.set(trim, |watch, trim| watch.identity.selection.trim = Some(trim.into()))
    }

    /// Keeps the objects compressed, with a dictionary that is learned from them. It needs the feature `compress`.
    ///
    /// It pays from about a thousand objects, and adds a few microseconds to each event and to each decoding. Nothing
    /// else changes for the reader. It shares its objects with no watch that does not compress.
    #[cfg(feature = "compress")]
    pub fn compress(mut self) -> Self {
        self.identity.selection.compress = true;
        self
    }

    /// Replaces the built-in rule by which [`Children`](crate::Children) judges objects of this watch. An object on
    /// which it panics is [`Readiness::Unknown`]. [`Readiness::by_condition`] is a rule for most custom resources.
    ///
    /// If your rule goes by the time, have the reconciler [requeue](crate::Action::requeue_after).
    pub fn readiness(mut self, rule: impl Fn(&K) -> Readiness + Send + Sync + 'static) -> Self {
        self.readiness = Some(Arc::new(move |record| match record.decode(false) {
            Ok(object) => rule(&object),
            Err(error) => Readiness::Unknown(error.to_string()),
        }));
        self
    }

    /// States the kind's plural for [`Manager::rbac`](crate::Manager::rbac), which works offline. A
    /// typed watch knows it. Requests always use the server's plural.
    pub fn plural(self, plural: &str) -> Self {
        let clean = plural.trim().to_ascii_lowercase();
        let checked =
            check_label(&clean).map_err(|why| Error::invalid("plural", plural, format!("it {why}")));
        self.set(checked, |watch, ()| watch.plural = Some(clean))
    }
}

/// As far as its Rust type tells.
pub fn is_cluster_scoped<K: Resource + 'static>() -> bool {
    TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>()
}

impl<K> Watch<K> {
    /// Gives it the manager's namespaces, unless it has its own.
    pub(crate) fn confined(mut self, registry: &Registry) -> Self {
        if !self.has_own_namespaces {
            self.identity.namespaces = registry.namespaces.clone();
        }
        self
    }

    pub(crate) fn start(mut self, registry: &Arc<Registry>) -> Result<Handle<K>> {
        self = self.confined(registry);
        if let Some(error) = self.error {
            return Err(error);
        }
        if registry.tasks.is_stopped() {
            return Err(Error::Stopped);
        }
        let guard = Arc::new(registry.hold(self.identity));
        let index = |(name, indexer)| Arc::new(Index::new(name, indexer, registry.tasks.panics.clone()));
        let reading = Reading {
            keep_decoded: self.keep_decoded,
            indexes: self.indexes.into_iter().map(index).collect(),
        };
        reading.indexes.iter().for_each(|index| guard.informer.add_index(index));
        if let Some(plural) = self.plural {
            let _ = guard.informer.stated_plural.set(plural);
        }
        let (registry, reading) = (Arc::downgrade(registry), reading.into());
        Ok(Handle::new(ErasedHandle { guard, reading, readiness: self.readiness, registry }.into()))
    }
}

impl<K> fmt::Debug for Watch<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.identity).finish()
    }
}
