use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, Weak},
};

use futures::Stream;

use super::{ErasedSource, ReadinessRule};
use crate::{
    Availability, Cache, Decodable, Error, Key, Kind, State,
    cluster::{
        cache::Reading,
        informer::{Informer, InformerGuard, LaneView, Registry, View},
        server::Transport,
    },
    values::error::Result,
};

/// A handle without its Rust type.
pub(crate) struct ErasedHandle {
    pub(super) guard: Arc<InformerGuard>,
    pub reading: Arc<Reading>,
    pub readiness: Option<ReadinessRule>,
    /// Tells which manager the handle belongs to.
    pub registry: Weak<Registry>,
}

impl ErasedHandle {
    /// Another way to read an informer that is held already.
    pub fn sharing(
        guard: Arc<InformerGuard>,
        registry: &Arc<Registry>,
        keep_decoded: bool,
        readiness: Option<ReadinessRule>,
    ) -> Arc<Self> {
        let reading = Reading { keep_decoded, ..Reading::default() }.into();
        Arc::new(Self { guard, reading, readiness, registry: Arc::downgrade(registry) })
    }

    pub fn informer(&self) -> &Arc<Informer> {
        &self.guard.informer
    }

    pub fn transport(&self) -> &Arc<Transport> {
        &self.informer().transport
    }

    pub fn id(&self) -> u64 {
        self.informer().id()
    }

    pub fn kind(&self) -> &Kind {
        &self.informer().identity.kind
    }

    pub fn view(&self) -> Arc<View> {
        self.informer().view()
    }

    pub fn installed<K>(&self, view: &View) -> Result<Option<Cache<K>>> {
        Ok(view
            .installed(&view.availability)?
            .then(|| Cache::new(view.stores.clone(), None, self.reading.clone())))
    }

    pub fn installed_in<K>(&self, view: &View, namespace: &str) -> Result<Option<Cache<K>>> {
        let installed = match self.lane(view, namespace, "*") {
            Err(Error::NotWatched { .. }) if view.state() == State::Absent => false,
            lane => view.installed(&lane?.availability)?,
        };
        Ok(installed.then(|| Cache::new(view.stores.clone(), Some(namespace), self.reading.clone())))
    }

    /// The lane that an object belongs in.
    pub fn lane<'a>(&self, view: &'a View, namespace: &str, name: &str) -> Result<&'a LaneView> {
        view.lane(namespace)?
            .ok_or_else(|| self.not_watched(Key::new(namespace, name), "its namespace is not watched"))
    }

    pub fn not_watched(&self, key: Key, reason: impl Into<String>) -> Error {
        Error::NotWatched { kind: self.kind().name().into(), key, reason: reason.into() }
    }
}

/// Reads a watch. It is cheap to clone; the watch stops a second after the last clone is dropped.
///
/// ```
/// # use dynwatch::{Failure, Handle, kube::core::DynamicObject};
/// # fn reconcile(routes: Handle<DynamicObject>) -> Result<(), Failure> {
/// match routes.installed()? { // `?`: not known right now, so the reconcile waits
///     Some(routes) => println!("{} Routes", routes.len()),
///     None => println!("Routes are not installed"),
/// }
/// # Ok(()) }
/// ```
pub struct Handle<K> {
    pub(crate) erased: Arc<ErasedHandle>,
    decodes_to: PhantomData<fn() -> K>,
}

impl<K> Handle<K> {
    pub(crate) fn new(erased: Arc<ErasedHandle>) -> Self {
        Self { erased, decodes_to: PhantomData }
    }

    /// The kind, as the watch names it.
    pub fn kind(&self) -> &Kind {
        self.erased.kind()
    }

    /// The cache if the kind is installed, or `None` if it is known not to be.
    ///
    /// # Errors
    /// [`Error::Unavailable`] when it is not known: the watch, or one of its namespaces, is `Probing`,
    /// `Syncing`, `Forbidden` or `Failing`. So a cache that has not synced can never be read as empty.
    pub fn installed(&self) -> Result<Option<Cache<K>>> {
        self.erased.installed(&self.erased.view())
    }

    /// Like [`Self::installed`], for one namespace, whatever the state of the others.
    ///
    /// # Errors
    /// [`Error::Unavailable`] when it is not known; [`Error::NotWatched`] outside the watch's namespaces.
    pub fn installed_in(&self, namespace: &str) -> Result<Option<Cache<K>>> {
        self.erased.installed_in(&self.erased.view(), namespace)
    }

    /// The state right now. With several namespaces, it is the worst of theirs.
    pub fn availability(&self) -> Availability {
        self.erased.view().availability.clone()
    }

    /// The state right now, and then each change of state or version, until the manager stops. A reader
    /// that falls 64 changes behind misses the oldest. The stream keeps the watch running.
    pub fn availability_changes(&self) -> impl Stream<Item = Availability> + Send + Unpin + 'static + use<K> {
        ErasedSource::One(self.erased.clone()).changes()
    }

    /// Waits until the watch is in `state`.
    ///
    /// # Errors
    /// [`Error::Stopped`] if the manager stops first.
    pub async fn wait_for(&self, state: State) -> Result<Availability> {
        let mut changes = self.availability_changes();
        while let Some(availability) = futures::StreamExt::next(&mut changes).await {
            if availability.state() == state {
                return Ok(availability);
            }
        }
        Err(Error::Stopped)
    }
}

impl<K: Decodable> Handle<K> {
    /// An object from the cache; `None` also if the kind is not installed. `namespace` is ignored for a
    /// cluster-scoped kind.
    ///
    /// # Errors
    /// As [`Self::installed_in`] and [`Cache::get`].
    pub fn get(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>> {
        self.installed_in(namespace)?.map_or(Ok(None), |cache| cache.get(namespace, name))
    }
}

impl<K> Clone for Handle<K> {
    fn clone(&self) -> Self {
        Self::new(self.erased.clone())
    }
}

impl<K> fmt::Debug for Handle<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.availability())
    }
}
