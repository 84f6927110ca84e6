//! Adding and removing other clusters, and controllers that run in each.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use kube::Client;
use tokio_util::sync::CancellationToken;

use super::core::Core;
use crate::{
    Action, ClusterConfig, ClusterSecrets, ClusterStatus, Context, Controller, ControllerHandle, Decodable,
    Error, Failure, Handle, Key, Manager, Reconciler, Watch, WorldController, WorldReconciler,
    base::skips::Skipped,
    cluster::Cluster,
    controller::{FromFn, Runtime},
    pass::cluster_name,
    values::error::Result,
};

impl Manager {
    /// Adds another cluster, which every owner may [use](Context::in_cluster). For a name that is there, it brings new
    /// credentials, and the caches stay if those lead to the same cluster.
    ///
    /// A cluster is known by the UID of its namespace `kube-system`, so the credentials must allow getting that. One that is
    /// unreachable is tried again, and never makes the manager unready.
    ///
    /// ```
    /// # use dynwatch::{ClusterConfig, Manager};
    /// # fn add(manager: Manager, east: kube::Config, west: kube::Config) -> Result<(), dynwatch::Error> {
    /// manager.add_cluster("east", east)?;
    /// manager.add_cluster("west", ClusterConfig::from(west).namespaces(["shop"]))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `name` is a DNS subdomain, or for a malformed namespace; [`Error::Stopped`].
    pub fn add_cluster(&self, name: &str, config: impl Into<ClusterConfig>) -> Result<()> {
        self.core().check_not_stopping()?;
        self.core().runtime.fleet.add(Key::new("", &cluster_name(name)?), config.into())
    }

    /// Removes a cluster that was [added](Self::add_cluster), with its watches and controllers. Nothing in it is deleted,
    /// and owners that have children there wait for its return. False if there is no such cluster.
    pub fn remove_cluster(&self, name: &str) -> bool {
        cluster_name(name).is_ok_and(|name| self.core().runtime.fleet.remove(&Key::new("", &name)))
    }

    /// Adds a cluster for each of these Secrets, and follows their changes. It is named by the Secret's key.
    ///
    /// The kubeconfig is under `kubeconfig`, or `value` as Cluster API has it. It may be 256 KiB long, and needs an
    /// `https` server and credentials of its own. Programs, auth providers, paths and proxies are refused. The annotation
    /// `dynwatch/namespaces: a,b` confines the watches in that cluster.
    ///
    /// ```
    /// # use dynwatch::{ClusterSecrets, Manager};
    /// # fn add(manager: Manager) -> Result<(), dynwatch::Error> {
    /// manager.add_clusters_from(ClusterSecrets::labelled("dynwatch/cluster"))
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed or empty selector, a malformed namespace, or a second call; [`Error::Stopped`].
    pub fn add_clusters_from(&self, secrets: ClusterSecrets) -> Result<()> {
        let runtime = &self.core().runtime;
        runtime.fleet.follow_secrets(secrets, &runtime.cluster.registry)
    }

    /// The other clusters, sorted by name.
    pub fn clusters(&self) -> Vec<ClusterStatus> {
        self.core().runtime.fleet.statuses()
    }

    /// Calls `set_up` for each other cluster once it has answered, to add watches and controllers there. They go with the
    /// cluster. If its name comes to lead to another, that gets a call of its own.
    ///
    /// Each cluster's controller has its own workers and guards, and [`Context::cluster`] tells a pass where it is. `set_up`
    /// must not block. If it fails or panics, that is logged and counted, and its controllers are stopped.
    ///
    /// ```
    /// # use dynwatch::{Action, Controller, Manager, Watch};
    /// # use k8s_openapi::api::core::v1::Node;
    /// # fn add(manager: Manager) -> Result<(), dynwatch::Error> {
    /// manager.in_each_cluster(|cluster| {
    ///     let nodes = cluster.watch(Watch::<Node>::typed())?;
    ///     cluster.add_fn(Controller::new("nodes", &nodes), (), |_, cx, ()| async move {
    ///         println!("{} is in {:?}", cx.key(), cx.cluster());
    ///         Ok(Action::done())
    ///     })?;
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::Stopped`].
    pub fn in_each_cluster(
        &self,
        set_up: impl Fn(&RemoteCluster) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<()> {
        self.core().check_not_stopping()?;
        let core = Arc::downgrade(self.core());
        self.core().runtime.fleet.greet_each(Arc::new(move |cluster| {
            let Some(remote) = RemoteCluster::new(&core, cluster) else { return };
            let tasks = &remote.runtime.tasks;
            let result = tasks.panics.contain("the set-up of a cluster", &remote.name, || set_up(&remote));
            if let Some(Err(failure)) = &result {
                tasks.skips.note(Skipped::Cluster, 1, || {
                    format!("cannot set up the cluster {}: {failure}", remote.name)
                });
            }
            if !matches!(result, Some(Ok(()))) {
                remote.ended.cancel();
            }
        }));
        Ok(())
    }
}

/// Another cluster, as [`Manager::in_each_cluster`] gives it. It is cheap to clone.
#[derive(Clone)]
pub struct RemoteCluster {
    name: Key,
    core: Weak<Core>,
    runtime: Arc<Runtime>,
    ended: CancellationToken,
}

struct RemovesOnDrop(ControllerHandle);

impl Drop for RemovesOnDrop {
    fn drop(&mut self) {
        self.0.core.upgrade().inspect(|core| core.remove(self.0.id));
    }
}

impl RemoteCluster {
    fn new(core: &Weak<Core>, cluster: &Arc<Cluster>) -> Option<Self> {
        Some(Self {
            name: Key::clone(&cluster.passport()?.name),
            runtime: core.upgrade()?.runtime.in_cluster(cluster).into(),
            core: core.clone(),
            ended: cluster.registry.tasks.token(),
        })
    }

    /// As [`ClusterStatus::name`].
    pub fn name(&self) -> &Key {
        &self.name
    }

    /// As [`Manager::client`].
    pub fn client(&self) -> Client {
        self.runtime.client.clone()
    }

    /// Completes when the cluster has been removed or replaced, its set-up has failed, or the manager has stopped.
    pub fn ended(&self) -> impl Future<Output = ()> + Send + use<> {
        self.ended.clone().cancelled_owned()
    }

    /// As [`Manager::watch`].
    ///
    /// # Errors
    /// As that. [`Error::Stopped`] also once the cluster has been removed.
    pub fn watch<K>(&self, watch: Watch<K>) -> Result<Handle<K>> {
        watch.start(&self.runtime.cluster.registry)
    }

    /// As [`Manager::add`]. The controller may also name the manager's own watches in `watches`, `references`, `uses` and
    /// `requires`. Its name must differ from those of the manager's own controllers.
    ///
    /// # Errors
    /// As that.
    pub fn add<K: Decodable>(
        &self,
        controller: Controller<K>,
        reconciler: impl Reconciler<K>,
    ) -> Result<ControllerHandle> {
        self.tied(|core| core.add_controller(&self.runtime, controller, reconciler))
    }

    /// As [`Manager::add_fn`].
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

    /// As [`Manager::add_world`], over this cluster's watches.
    ///
    /// # Errors
    /// As [`Self::add`].
    pub fn add_world(
        &self,
        controller: WorldController,
        reconciler: impl WorldReconciler,
    ) -> Result<ControllerHandle> {
        self.tied(|core| core.add_world(&self.runtime, controller, reconciler))
    }

    /// Has the controller that `add` gives go with the cluster.
    fn tied(&self, add: impl FnOnce(&Arc<Core>) -> Result<ControllerHandle>) -> Result<ControllerHandle> {
        let core = self.core.upgrade().filter(|_| !self.ended.is_cancelled()).ok_or(Error::Stopped)?;
        let handle = add(&core)?;
        let (removes, ended) = (RemovesOnDrop(handle.clone()), self.ended());
        self.runtime.tasks.spawn_self_ending("a cluster's controller", async move {
            ended.await;
            drop(removes);
        });
        Ok(handle)
    }
}

impl fmt::Debug for RemoteCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteCluster({})", self.name)
    }
}
