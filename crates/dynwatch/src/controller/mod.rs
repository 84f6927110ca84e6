//! Controllers that reconcile one object at a time.

mod context;
mod deletions;
mod failure;
mod pass;
mod reconciler;
mod settings;
mod station;
mod triggers;

use std::{fmt, marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

pub use context::Context;
pub(crate) use context::{dependencies_condition, lacking};
pub use failure::{Action, Failure, Terminal};
use futures::{Stream, StreamExt, stream::BoxStream};
pub(crate) use reconciler::FromFn;
pub use reconciler::Reconciler;
pub(crate) use settings::{Role, Settings};
pub(crate) use station::{DELETION_BACKLOG, Runtime, Setback, Station};
use tokio_util::sync::DropGuard;

use crate::{
    Decodable, Entry, Handle, Key, Source,
    cache::Index,
    informer::Subscription,
    object::Record,
    queue::Runner,
    watch::{Group, Member},
};

type Mapper = Box<dyn Fn(&Member, &Record) -> Vec<Key> + Send + Sync>;
type Filter = Box<dyn Fn(&Member, &Record, &Record) -> bool + Send + Sync>;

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
#[must_use]
pub struct Controller<K> {
    pub(crate) settings: Settings,
    primary: Group,
    mappers: Vec<(Group, Mapper)>,
    filters: Vec<(Group, Filter)>,
    streams: Vec<BoxStream<'static, Key>>,
    reconciles: PhantomData<fn() -> K>,
}

/// A controller that has been added. Dropping it stops its triggers.
pub(crate) struct Attached {
    pub station: Arc<Station>,
    pub _listening: Vec<Subscription>,
    pub _task: DropGuard,
}

fn entry<C>(member: &Member, record: &Record) -> Entry<C> {
    Entry::new(record.clone(), member.reading.keep_decoded)
}

impl<K: Decodable> Controller<K> {
    /// `name` is unique in its manager, and has up to 63 ASCII characters. It is stored on the children
    /// that the controller applies, so keep it from one release of your operator to the next.
    pub fn new(name: &str, primary: &impl Source<K>) -> Self {
        let (mut settings, primary) = (Settings::new(name, 8), Group::of(primary));
        settings.declare(Role::Primary, primary.clone());
        Self {
            settings,
            primary,
            mappers: Vec::new(),
            filters: Vec::new(),
            streams: Vec::new(),
            reconciles: PhantomData,
        }
    }

    fn declare<C>(mut self, role: Role, watch: &impl Source<C>) -> Self {
        self.settings.declare(role, Group::of(watch));
        self
    }

    /// Lets the controller apply, prune and adopt objects of this watch. A change of one reconciles its
    /// owners, whether it names them by reference or by annotation.
    pub fn owns<C>(self, watch: &impl Source<C>) -> Self {
        self.declare(Role::Owned, watch)
    }

    /// Includes objects that the children own, such as ReplicaSets and Pods, in [`Context::children`]. A
    /// change of one reconciles the root. Each kind on the way there must be declared.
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
            Group::of(watch),
            Box::new(move |member, record| Vec::from_iter(mapper(&entry(member, record)))),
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
        self,
        watch: &impl Source<C>,
        referred: impl Fn(&K) -> Keys + Send + Sync + 'static,
    ) -> Self
    where
        Keys: IntoIterator<Item = Key>,
    {
        let values = move |object: &K| referred(object).into_iter().map(|key| key.to_string());
        let (index, primary) = (Arc::new(Index::new("references", values)), self.primary.clone());
        // A set's members, which are not known yet, are indexed on first use instead.
        if let Group::One(member) = &primary {
            member.informer().add_index(&index);
        }
        self.watches(watch, move |changed| {
            let (value, mut referrers) = (changed.key().to_string(), Vec::new());
            for view in primary.members().iter().map(|member| member.view()) {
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

    /// Ignores the updates of a watch for which `wanted(old, new)` is false. Creations, deletions and the
    /// start of a deletion always count. The controller must declare the watch.
    pub fn filter<C>(
        mut self,
        watch: &impl Source<C>,
        wanted: impl Fn(&Entry<C>, &Entry<C>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings.filtered.push(Group::of(watch));
        self.filters.push((
            Group::of(watch),
            Box::new(move |member, old, new| wanted(&entry(member, old), &entry(member, new))),
        ));
        self
    }

    /// Reconciles each key that `keys` yields, for changes outside the cluster. A panic ends that stream alone.
    pub fn triggered_by(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        let ends_on_panic = |key: std::thread::Result<Key>| {
            std::future::ready(key.inspect_err(|_| tracing::error!("a stream of keys panicked")).ok())
        };
        self.streams.push(AssertUnwindSafe(keys).catch_unwind().filter_map(ends_on_panic).boxed());
        self
    }

    /// Puts this finalizer, such as `example.com/cleanup`, on each object before its first reconcile, and
    /// calls [`Reconciler::cleanup`] when the object is deleted. There is none by default.
    pub fn finalizer(mut self, name: &str) -> Self {
        self.settings.finalizer = Some(name.trim().into());
        self
    }

    /// How many objects may be reconciled at once. The default is 8.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.lane.concurrency = limit;
        self
    }

    /// How long one call of the reconciler may take. The default is 5 minutes.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.settings.timeout = limit;
        self
    }

    /// How often all objects are reconciled from the cache, changed or not. The default is 10 hours.
    pub fn resync(mut self, period: Duration) -> Self {
        self.settings.resync = period;
        self
    }

    /// The delay after an object's first failure, and the limit that it doubles up to. The defaults are
    /// 50 ms and 5 minutes.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.lane.backoff = (first, longest);
        self
    }

    /// The field manager of the controller's writes. The default is `<manager name>/<controller name>`.
    pub fn field_manager(mut self, name: &str) -> Self {
        self.settings.field_manager = Some(name.trim().into());
        self
    }

    pub(crate) fn attach(self, runtime: &Runtime, reconciler: impl Reconciler<K>) -> Attached {
        let Self { settings, primary, mappers, filters, streams, .. } = self;
        let triggers = runtime.dispatcher.add_lane(settings.lane, |lane| {
            let station = Arc::new(Station::new(runtime, settings, lane));
            let triggers = Arc::new(triggers::Triggers::new(station, primary, mappers, filters));
            (Box::new(pass::Passes::new(triggers.clone(), reconciler)) as Box<dyn Runner>, triggers)
        });
        Attached {
            station: triggers.station.clone(),
            _listening: triggers.listen(),
            _task: runtime.registry.tasks.spawn(triggers.run(streams)).drop_guard(),
        }
    }
}

impl<K> fmt::Debug for Controller<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Controller({})", self.settings.name)
    }
}
