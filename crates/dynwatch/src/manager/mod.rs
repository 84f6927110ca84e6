//! The entry point: it owns the watches, the queue and the controllers.
//!
//! `builder` wires the parts together, and `core` starts and stops them. `additions` holds what users add besides
//! controllers, `clusters` adds other clusters, `crds` installs CRDs, and `extension` serves the webhook and command-line crates. The other files report on them.

mod additions;
mod builder;
mod clusters;
mod core;
#[cfg(feature = "crds")]
mod crds;
mod explain;
pub mod extension;
mod health;
#[cfg(feature = "server")]
mod history_page;
mod rbac;
mod scrape;
#[cfg(feature = "server")]
mod serve;
#[cfg(test)]
mod tests;
mod watch_status;

use std::{
    fmt,
    sync::{Arc, Weak},
};

pub use builder::ManagerBuilder;
pub use clusters::RemoteCluster;
pub use health::NotReady;
#[cfg(feature = "server")]
pub use history_page::Callers;
use kube::{Client, Config};
pub use rbac::{Rbac, Roles};
use tokio_util::task::TaskTracker;
pub use watch_status::WatchStatus;

use self::{builder::ClientSource, core::Core};
use crate::{
    Action, Adoption, AdoptionReport, Context, Controller, Decodable, Error, Failure, Handle, IntoSelector,
    Kind, KindSelector, KindSet, NamespaceSet, Owner, Reconciler, Watch, WorldController, WorldReconciler,
    base::sealed::Token,
    children::{Adopter, Direction},
    cluster::{ErasedHandle, ErasedSource, namespaces_matching},
    controller::{FromFn, Runtime},
    request::{Sender, WriteLog},
    schedule::ControllerId,
    values::{cause::CauseType, error::Result},
};

/// Runs watches and controllers. It is cheap to clone.
///
/// Watches and controllers are added the same way before and while it runs.
///
/// ```no_run
/// # use dynwatch::{Manager, State, Watch};
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let manager = Manager::builder(kube::Config::infer().await?, "my-operator").build()?;
/// let routes = manager.watch(Watch::dynamic("route.openshift.io/v1/Route".parse()?))?;
/// // Runs until Routes are installed.
/// manager.run(routes.wait_for(State::Ready)).await?;
/// # Ok(()) }
/// ```
///
#[doc = include_str!("../../reference/running.md")]
#[derive(Clone)]
pub struct Manager(Arc<HaltsOnDrop>);

/// Halts when the last `Manager` is dropped. The tasks of one that never ran would otherwise keep each other alive.
struct HaltsOnDrop(Arc<Core>);

impl Drop for HaltsOnDrop {
    fn drop(&mut self) {
        self.0.halt();
    }
}

/// Stops a controller. Dropping it leaves the controller running.
#[derive(Clone, Debug)]
pub struct ControllerHandle {
    core: Weak<Core>,
    id: ControllerId,
    running: Option<TaskTracker>,
}

impl ControllerHandle {
    /// Removes the controller, cancels its reconciles and waits until they have ended. It needs no request.
    /// The name is then free again, and watches that nothing else holds stop.
    pub async fn stop(&self) {
        self.core.upgrade().inspect(|core| core.remove(self.id));
        if let Some(running) = &self.running {
            running.wait().await;
        }
    }
}

impl Manager {
    /// Options for a manager. `name` is a DNS label such as `my-operator`. It names the field manager and
    /// the Lease, and is stored on applied objects, so keep it from one release to the next.
    pub fn builder(config: Config, name: &str) -> ManagerBuilder {
        ManagerBuilder::new(ClientSource::Config(config.into()), name)
    }

    /// Like [`Self::builder`], for a client with your own middleware. All requests go through it, so with kube's own
    /// connector each watch takes a connection.
    ///
    /// Build it with `Config::default_retry` off. Otherwise kube retries a 429, 503 or 504 unseen until the
    /// request times out, which delays new watches and hides the cause of outages. The manager cannot renew the
    /// certificate of such a client, and [asks for a restart](Self::check_health) once that has expired.
    pub fn with_client(client: Client, name: &str) -> ManagerBuilder {
        ManagerBuilder::new(ClientSource::Client(client), name)
    }

    /// Like [`Self::builder`], for a manager that has no cluster and cannot run, as for [`Self::rbac`].
    /// `namespace` is where the operator would run, and so the Lease's default.
    pub fn offline(namespace: &str, name: &str) -> ManagerBuilder {
        ManagerBuilder::new(ClientSource::Offline(namespace.into()), name)
    }

    fn new(core: Core) -> Self {
        Self(Arc::new(HaltsOnDrop(core.into())))
    }

    fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// The client. From [`Self::builder`], it does not retry by itself, and its credentials are renewed.
    ///
    /// Once the manager runs with an election, only the leader can write through it, or `exec`. Others get a
    /// `kube::Error::Service` that holds [`Error::NotLeader`]; they can still read, and post reviews of tokens and
    /// access. As in an [`ApiError`](crate::ApiError), the refusal of a write lacks values that may be secret.
    pub fn client(&self) -> Client {
        self.core().runtime.client.clone()
    }

    /// Starts a watch, or joins an equal one. The kind need not be installed.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed kind, selector or namespace; [`Error::Stopped`].
    pub fn watch<K>(&self, watch: Watch<K>) -> Result<Handle<K>> {
        watch.start(&self.core().runtime.cluster.registry)
    }

    /// Watches every kind in a set, as kinds come and go. `describe` gives the watch for each, and is also
    /// called once now with a sample kind, to check it.
    ///
    /// ```
    /// # use dynwatch::{KindSelector, Manager, Watch};
    /// # fn watch(manager: Manager) -> Result<(), dynwatch::Error> {
    /// let all = manager.watch_set("*.cert-manager.io".parse()?, Watch::dynamic)?;
    /// let some = manager.watch_set(KindSelector::category("managed")?, |kind| Watch::metadata(kind).labels("team=a"))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Self::watch`].
    pub fn watch_set<K: 'static>(
        &self,
        kinds: KindSelector,
        describe: impl Fn(Kind) -> Watch<K> + Send + 'static,
    ) -> Result<KindSet<K>> {
        let (core, dispatcher) = (self.core(), self.core().runtime.dispatcher.clone());
        core.check_not_stopping()?;
        let set = KindSet::start(&core.runtime.cluster.registry, kinds, describe, move |wait| {
            dispatcher.wake(wait, &CauseType::Availability.into())
        })?;
        let mut sets = core.sets.lock();
        sets.retain(|set| set.strong_count() > 0);
        sets.push(Arc::downgrade(&set.set));
        Ok(set)
    }

    /// The namespaces whose labels match, for [`Watch::namespace_set`]. It needs the right to list and watch
    /// namespaces. One that is being deleted stays in the set until it is gone.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed selector; [`Error::Stopped`].
    pub fn namespaces_matching(&self, selector: impl IntoSelector) -> Result<NamespaceSet> {
        namespaces_matching(&self.core().runtime.cluster.registry, selector.into_selector(Token)?)
    }

    /// Adds a controller. It starts once each of its watches has a first verdict, or after the
    /// [start time-out](ManagerBuilder::start_timeout).
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed option, a name in use, or another manager's watch;
    /// [`Error::Stopped`].
    pub fn add<K: Decodable>(
        &self,
        controller: Controller<K>,
        reconciler: impl Reconciler<K>,
    ) -> Result<ControllerHandle> {
        self.core().add_controller(&self.core().runtime, controller, reconciler)
    }

    /// Like [`Self::add`], with a function or closure for [`Reconciler::reconcile`]. Each call gets a clone of
    /// `state`, such as a handle, a tuple of handles, an `Arc`, or `()`.
    ///
    /// ```
    /// # use dynwatch::{Action, Controller, Manager, Watch};
    /// # use k8s_openapi::api::core::v1::{Node, Pod};
    /// # fn add(manager: Manager) -> Result<(), dynwatch::Error> {
    /// let pods = manager.watch(Watch::<Pod>::typed())?;
    /// let nodes = manager.watch(Watch::<Node>::typed())?;
    /// manager.add_fn(Controller::new("pods", &pods).uses(&nodes), nodes, |pod, cx, nodes| async move {
    ///     if let Some(name) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) {
    ///         println!("{} has a node: {}", cx.key(), nodes.get("", name)?.is_some());
    ///     }
    ///     Ok(Action::done())
    /// })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Self::add`].
    pub fn add_fn<K, S, F>(
        &self,
        controller: Controller<K>,
        state: S,
        reconcile: impl Fn(Arc<K>, Context<K>, S) -> F + Send + Sync + 'static,
    ) -> Result<ControllerHandle>
    where
        K: Decodable,
        S: Clone + Send + Sync + 'static,
        F: Future<Output = Result<Action, Failure>> + Send,
    {
        self.add(controller, FromFn { state, reconcile })
    }

    /// Adds a controller that reconciles everything at once.
    ///
    /// # Errors
    /// As [`Self::add`].
    pub fn add_world(
        &self,
        controller: WorldController,
        reconciler: impl WorldReconciler,
    ) -> Result<ControllerHandle> {
        self.core().add_world(&self.core().runtime, controller, reconciler)
    }

    /// [`Context::adopt`](crate::Context::adopt), from outside a reconcile.
    ///
    /// # Errors
    /// As that, [`Error::Invalid`] for another manager's watch, and [`Error::NotLeader`] on a standby.
    pub async fn adopt<K>(
        &self,
        owner: &Owner,
        watch: &Handle<K>,
        adoption: Adoption,
    ) -> Result<Vec<AdoptionReport>> {
        self.change_ownership(owner, &watch.erased, adoption, Direction::Adopt).await
    }

    /// [`Context::release`](crate::Context::release), from outside a reconcile.
    ///
    /// # Errors
    /// As [`Self::adopt`].
    pub async fn release<K>(
        &self,
        owner: &Owner,
        watch: &Handle<K>,
        adoption: Adoption,
    ) -> Result<Vec<AdoptionReport>> {
        self.change_ownership(owner, &watch.erased, adoption, Direction::Release).await
    }

    async fn change_ownership(
        &self,
        owner: &Owner,
        handle: &Arc<ErasedHandle>,
        adoption: Adoption,
        direction: Direction,
    ) -> Result<Vec<AdoptionReport>> {
        let runtime = &self.core().runtime;
        ErasedSource::One(handle.clone()).check_belongs_to(&runtime.cluster.registry)?;
        let sender = &Sender::new(runtime.layers.clone(), WriteLog::default());
        let is_our_mark =
            |mark: &str| mark.split_once('/').is_some_and(|(manager, _)| manager == runtime.name);
        Adopter { sender, field_manager: &runtime.name, is_our_mark: &is_our_mark, label: None }
            .run(owner, handle, adoption, direction)
            .await
    }

    /// Runs until `shutdown` completes, whatever its output. An outage or a missing kind never ends it.
    ///
    /// After the [delay](ManagerBuilder::shutdown_delay), it starts no more reconciles. It gives running ones the [grace period](ManagerBuilder::shutdown_grace),
    /// releases the Lease, ends its tasks and drops the reconcilers. Dropping the future ends all at once.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the manager is running, offline or built for planning; [`Error::Stopped`] if it has run.
    pub async fn run(self, shutdown: impl Future) -> Result<()> {
        if self.core().runtime.layers.is_dry_run {
            return Err(Error::invalid("call", "run", "the manager is built for planning, so call `plan`"));
        }
        self.core().run(shutdown).await
    }
}

impl Core {
    fn add_controller<K: Decodable>(
        self: &Arc<Self>,
        runtime: &Runtime,
        controller: Controller<K>,
        reconciler: impl Reconciler<K>,
    ) -> Result<ControllerHandle> {
        controller.check_filters()?;
        // In a plan, their keys may be meant for the replica that runs.
        let controller = if runtime.layers.is_dry_run { controller.without_streams() } else { controller };
        let added =
            self.add(runtime, &controller.settings.clone(), |runtime| controller.attach(runtime, reconciler));
        added.map(|id| self.handle(id))
    }

    fn add_world(
        self: &Arc<Self>,
        runtime: &Runtime,
        controller: WorldController,
        reconciler: impl WorldReconciler,
    ) -> Result<ControllerHandle> {
        let added =
            self.add(runtime, &controller.settings.clone(), |runtime| controller.attach(runtime, reconciler));
        added.map(|id| self.handle(id))
    }

    fn handle(self: &Arc<Self>, id: ControllerId) -> ControllerHandle {
        ControllerHandle { core: Arc::downgrade(self), id, running: self.runtime.dispatcher.running(id) }
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Manager({})", self.core().runtime.name)
    }
}
