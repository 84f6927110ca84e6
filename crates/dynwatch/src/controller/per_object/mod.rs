//! Controllers that reconcile one object at a time.
//!
//! `Controller` describes one. Its `triggers` turn events into keys on the queue, and its `runner` makes the pass over
//! each key. The two share nothing but the `ControllerState`, whose `hearing` leaves out the events that cannot matter.

mod hearing;
mod reconciler;
mod runner;
mod triggers;

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream::BoxStream};
pub(crate) use reconciler::FromFn;
pub use reconciler::Reconciler;

use self::{
    runner::ObjectRunner,
    triggers::{Filter, Mapper, Triggers},
};
use super::{
    settings::{Role, Settings},
    state::{Attached, ControllerState, Runtime},
};
#[cfg(doc)]
use crate::Context;
use crate::{
    Decodable, Entry, Handle, Key, Source,
    cluster::{ErasedHandle, ErasedSource, Index, indexer},
    controller::shared_setters,
    object::Record,
    values::error::Result,
};

/// Describes a controller: its primary watch, and what else makes it reconcile.
/// [`Manager::add`](crate::Manager::add) starts it, and reports any malformed part.
///
/// When a watch that it names is installed, removed or changes version, all its objects are reconciled.
/// A [`Source`] is one watch or a [`KindSet`](crate::KindSet).
///
/// ```
/// # use dynwatch::{Controller, Handle, Key, kube::core::DynamicObject};
/// # fn describe(apps: Handle<DynamicObject>, routes: Handle<DynamicObject>, secrets: Handle<DynamicObject>) {
/// let controller = Controller::new("apps", &apps)
///     .owns(&routes)
///     .watches(&secrets, |secret| secret.labels().get("app").map(|app| Key::new(secret.namespace(), app)))
///     .filter(&apps, |old, new| old.generation() != new.generation());
/// # }
/// ```
///
#[doc = include_str!("../../../reference/passes.md")]
#[must_use]
pub struct Controller<K> {
    pub(crate) settings: Settings,
    primary: ErasedSource,
    mappers: Vec<(ErasedSource, Mapper)>,
    filters: Vec<(ErasedSource, Filter)>,
    streams: Vec<BoxStream<'static, Key>>,
    /// Over the primary, one for each call of `references`.
    indexes: Vec<Arc<Index>>,
    reconciles: PhantomData<fn() -> K>,
}

fn entry<C>(handle: &ErasedHandle, record: &Record) -> Entry<C> {
    Entry::new(record.clone(), handle.reading.keep_decoded)
}

impl<K: Decodable> Controller<K> {
    /// `name` is unique in its manager, and has up to 63 ASCII characters. It is stored on the children
    /// that the controller applies, so keep it from one release of your operator to the next.
    pub fn new(name: &str, primary: &impl Source<K>) -> Self {
        let mut settings = Settings::new(name, 8);
        let primary = ErasedSource::of(primary);
        settings.declare(Role::Primary, primary.clone());
        Self {
            settings,
            primary,
            mappers: Vec::new(),
            filters: Vec::new(),
            streams: Vec::new(),
            indexes: Vec::new(),
            reconciles: PhantomData,
        }
    }

    /// Lets the controller apply, prune and adopt objects of this watch. A change of one reconciles its
    /// owners, whether it names them by reference or by annotation.
    ///
    /// A change of a child that the last pass has applied is ignored if that pass has not read it, and it leaves the applied
    /// fields, the owners and the readiness as they were. If you read children in a way that dynwatch cannot see, as with a
    /// client that you have built yourself, add a [`filter`](Self::filter) that passes the changes which matter.
    pub fn owns<C>(self, watch: &impl Source<C>) -> Self {
        self.declare(Role::Owned, watch)
    }

    /// Includes objects that the children own, such as ReplicaSets and Pods, in [`Context::children`]. A
    /// change of one reconciles the root, unless the last pass has gone only by its readiness, and that is the same.
    /// Each kind on the way there must be declared.
    pub fn descendants<C>(self, watch: &impl Source<C>) -> Self {
        self.declare(Role::Descendant, watch)
    }

    /// When an object of this watch changes, reconciles the keys that `mapper` gives for its old and its
    /// new state. Keys of objects that do not exist are ignored. `mapper` may read caches, and must be
    /// quick.
    pub fn watches<C, Keys>(
        mut self,
        watch: &impl Source<C>,
        mapper: impl Fn(&Entry<C>) -> Keys + Send + Sync + 'static,
    ) -> Self
    where
        Keys: IntoIterator<Item = Key>,
    {
        self.mappers.push((
            ErasedSource::of(watch),
            Box::new(move |handle, record| Vec::from_iter(mapper(&entry(handle, record)))),
        ));
        self.declare(Role::Read, watch)
    }

    /// Reconciles an object when one of this watch that it refers to changes, comes or goes. `referred` gives
    /// their keys, with the namespace `""` for a cluster-scoped kind. It backs an index, so it has the limits of
    /// [`Watch::index`](crate::Watch::index).
    ///
    /// ```
    /// # use dynwatch::{Controller, Handle, Key, kube::ResourceExt};
    /// # use k8s_openapi::api::core::v1::{Secret, Service};
    /// # fn describe(services: Handle<Service>, secrets: Handle<Secret>) {
    /// let controller = Controller::new("tls", &services).references(&secrets, |service| {
    ///     let name = service.annotations().get("example.com/tls-secret")?;
    ///     Some(Key::new(&service.namespace()?, name))
    /// });
    /// # }
    /// ```
    pub fn references<C, Keys>(
        mut self,
        watch: &impl Source<C>,
        referred: impl Fn(&K) -> Keys + Send + Sync + 'static,
    ) -> Self
    where
        Keys: IntoIterator<Item = Key>,
    {
        let values = move |object: &K| referred(object).into_iter().map(|key| key.to_string());
        let primary = self.primary.clone();
        let index = Arc::new(Index::new("references".into(), indexer(values), primary.panics().clone()));
        self.indexes.push(index.clone());
        self.watches(watch, move |changed| {
            let value = changed.key().to_string();
            let mut referrers = Vec::new();
            for view in primary.members().iter().map(|handle| handle.view()) {
                referrers.extend(view.readable_stores().flat_map(|store| store.indexed(&index, &value)));
            }
            referrers.into_iter().map(|referrer| referrer.key())
        })
    }

    /// Declares a watch that the reconciler only reads. Its objects trigger nothing, but its coming and
    /// going does.
    pub fn uses<C>(self, watch: &impl Source<C>) -> Self {
        self.declare(Role::Read, watch)
    }

    /// Holds reconciles until this kind is installed; see [`Reconciler::blocked`]. Clean-up goes ahead
    /// while it is absent, and waits while that is not known.
    pub fn requires<C>(self, watch: &Handle<C>) -> Self {
        self.declare(Role::Required, watch)
    }

    /// Ignores the updates of a watch for which `wanted(old, new)` is false. Creations, deletions, the
    /// start of a deletion, and annotations that keep, pause or confirm always count. Each update that it passes causes a pass.
    /// The controller must declare the watch.
    pub fn filter<C>(
        mut self,
        watch: &impl Source<C>,
        wanted: impl Fn(&Entry<C>, &Entry<C>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filters.push((
            ErasedSource::of(watch),
            Box::new(move |handle, old, new| wanted(&entry(handle, old), &entry(handle, new))),
        ));
        self
    }

    /// Reconciles each key that `keys` yields, for changes outside the cluster. A panic ends that stream alone.
    pub fn triggered_by(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        self.streams.push(keys.boxed());
        self
    }

    /// Puts this finalizer, such as `example.com/cleanup`, on each object before its first reconcile, and
    /// calls [`Reconciler::cleanup`] when the object is deleted. There is none by default. A name without a
    /// slash, as older operators have, is accepted by the server for custom resources only.
    ///
    #[doc = include_str!("../../../reference/finalizers.md")]
    pub fn finalizer(mut self, name: &str) -> Self {
        self.settings.finalizer = Some(name.trim().into());
        self
    }

    /// Names a finalizer that the operator has used before. It can be called for several.
    ///
    /// An object that has it gets the present one in its place, if there is one. For one that is being deleted already,
    /// [`Reconciler::cleanup`] is called, and then it goes.
    pub fn former_finalizer(mut self, name: &str) -> Self {
        self.settings.former_finalizers.push(name.trim().into());
        self
    }

    /// How many objects may be reconciled at once. The default is 8.
    ///
    /// Namespaces take turns. While passes of one namespace have filled this for over 2 s, others may each run one
    /// more, so up to twice as many less one can run. For a hard limit, use
    /// [`ManagerBuilder::concurrency`](crate::ManagerBuilder::concurrency).
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.concurrency = limit;
        self
    }

    /// Lets the annotation `dynwatch/paused` on an object stop its passes. It then has the condition `Paused`, can still be
    /// deleted, and is reconciled when the annotation goes. Off by default, since whoever can edit the object could
    /// switch off a policy.
    pub fn pausable(mut self) -> Self {
        self.settings.guards.is_pausable = true;
        self
    }

    shared_setters!();

    pub(crate) fn check_filters(&self) -> Result<()> {
        self.filters.iter().try_for_each(|(source, _)| self.settings.check_declared(source))
    }

    pub(crate) fn without_streams(self) -> Self {
        Self { streams: Vec::new(), ..self }
    }

    pub(crate) fn attach(self, runtime: &Runtime, reconciler: impl Reconciler<K>) -> Attached {
        let Self { settings, primary, mappers, filters, streams, indexes, .. } = self;
        let (controller, passes) =
            runtime.dispatcher.add_controller(settings.concurrency, settings.is_on_every_replica, |id| {
                let controller = ControllerState::new(runtime, settings, id, vec![primary.clone()]);
                let passes = Arc::new(ObjectRunner::new(controller.clone(), primary.clone(), reconciler));
                (passes.clone(), (controller, passes))
            });
        let triggers = Arc::new(Triggers::new(controller.clone(), primary, mappers, filters, indexes));
        Attached {
            controller,
            passes,
            _listening: triggers.listen(),
            _task: runtime.tasks.spawn(triggers::TASK, triggers.supervise(streams)).drop_guard(),
        }
    }
}

impl<K> fmt::Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Controller({})", self.settings.name)
    }
}
