//! What `dynwatch-webhook`, `dynwatch-cli` and `dynwatch-testkit` need of a manager. It is no part of the public API, so those crates ask for
//! this exact version of this one.

use std::{
    any::Any,
    fmt::Display,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::FutureExt;
use kube::{
    Resource,
    core::{ApiResource, Selector},
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::core::Core;
#[cfg(feature = "server")]
pub use super::serve::{HttpPage, TEXT, serve_one_request};
#[cfg(feature = "server")]
pub use crate::base::accept::{Berth, accept};
use crate::{
    Error, Failure, IntoSelector, Key, Kind, Manager, Watch,
    base::{sealed::Token, skips::Skipped},
    cluster::Namespaces,
    values::{error::Result, served::Served},
};
pub use crate::{
    base::{
        backoff::Backoff,
        clock::wall,
        names::{check_label, check_subdomain},
        text::{one_line, without_values},
    },
    cluster::is_cluster_scoped,
    explain::PassEnd,
    object::readiness::may_stay_ahead,
    request::{Remote, metadata_patch_of},
};

/// A manager, as its extensions see it. Unlike a [`Manager`], it does not keep that from stopping.
#[derive(Clone)]
pub struct Host(Arc<Core>);

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Host({})", self.name())
    }
}

fn served(resource: &ApiResource) -> Served {
    let ApiResource { group, version, kind, plural, .. } = resource.clone();
    Served { group, version, kind, plural, namespaced: true, ..Served::default() }
}

impl Host {
    /// The host of this manager's extensions.
    pub fn of(manager: &Manager) -> Self {
        Self(manager.core().clone())
    }

    /// The manager's name.
    pub fn name(&self) -> &str {
        &self.0.runtime.name
    }

    /// Where the operator runs.
    pub fn namespace(&self) -> &str {
        self.0.runtime.client.default_namespace()
    }

    /// Those that the manager is confined to, if it is.
    pub fn watched_namespaces(&self) -> Option<Vec<String>> {
        let Namespaces::Fixed(names) = &self.0.runtime.cluster.registry.namespaces else { return None };
        Some(names.iter().cloned().collect())
    }

    /// Whether [`Manager::install_crd`] was given the CRD of this name.
    #[cfg(feature = "crds")]
    pub fn installs_crd(&self, name: &str) -> bool {
        self.0.installations.all().iter().any(|installation| installation.key.name() == name)
    }

    /// The Lease, if there is an election.
    pub fn lease(&self) -> Option<Key> {
        self.0.runtime.election.as_ref().map(|election| Key::new(&election.namespace, &election.name))
    }

    /// The longest time from the order to shut down to the end of the last reconcile.
    pub fn time_to_drain(&self) -> Duration {
        self.0.shutdown.delay.saturating_add(self.0.shutdown.grace)
    }

    /// Whether it has been told to shut down.
    pub fn is_leaving(&self) -> bool {
        self.0.is_leaving.load(Relaxed)
    }

    /// Leaves only the probes on the port of [`Manager::serve`].
    #[cfg(feature = "server")]
    pub fn move_pages(&self) {
        self.0.has_moved_pages.store(true, Relaxed);
    }

    /// The metrics or a debug page, for a caller who may see it.
    #[cfg(feature = "server")]
    pub fn page(&self, uri: &http::Uri) -> HttpPage {
        super::serve::page(&self.0, uri, super::watch_status::Audience::Trusted)
    }

    /// Counts a caller who gets no page, and logs each distinct line once.
    pub fn turned_away(&self, line: String) {
        self.0.runtime.tasks.skips.note(Skipped::Connection, 1, || line);
    }

    /// False for a manager that is offline or plans.
    pub fn can_run(&self) -> bool {
        !self.0.is_offline && !self.0.runtime.layers.is_dry_run
    }

    /// Fails the second time, since the names of what webhooks store come from the manager's. API servers call `host`.
    pub fn reserve_for_webhooks(&self, host: String) -> Result<()> {
        self.0.check_not_stopping()?;
        self.0
            .webhook_host
            .set(host)
            .map_err(|_| Error::invalid("call", "serve", "the manager serves webhooks already"))
    }

    /// Tells whether this replica leads or is about to: its CRDs are in place, and the Lease is neither another's nor paused.
    /// It does not keep the manager alive.
    #[cfg(feature = "crds")]
    pub fn may_lead(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let (election, installations) = (self.0.runtime.election.clone(), self.0.installations.clone());
        move || {
            let is_barred = |election: &Arc<crate::schedule::Election>| {
                election.health.lock().is_anothers || election.orders.read().is_paused
            };
            !election.as_ref().is_some_and(is_barred)
                && installations.all().iter().all(|crd| crd.obstacle(None).is_none())
        }
    }

    /// Gives a token that is cancelled when this replica's term as the leader ends.
    pub async fn term(&self) -> CancellationToken {
        self.0.runtime.dispatcher.term().await
    }

    /// A standby can write through it too.
    pub fn remote<K: Resource<DynamicType = ()>>(&self) -> Remote {
        self.remote_of(&ApiResource::erase::<K>(&()))
    }

    /// Like [`Self::remote`], for a kind that is named at run time.
    pub fn remote_of(&self, resource: &ApiResource) -> Remote {
        Remote {
            served: served(resource),
            layers: self.0.runtime.layers.without_election().into(),
            field_manager: self.name().into(),
        }
    }

    /// Adds `verbs` on one object to the derived role, or on all if the name is empty.
    pub fn allow(&self, remote: &Remote, key: &Key, verbs: &[&'static str]) {
        let name = Some(key.name()).filter(|name| !name.is_empty());
        self.0.allow(key.namespace(), &remote.served.group, &remote.served.plural, name, verbs);
    }

    /// Like [`Self::allow`], for a cluster-scoped object, in a ClusterRole of its own.
    pub fn allow_in_role(&self, role: &str, remote: &Remote, key: &Key, verbs: &[&'static str]) {
        self.0.allow_separately(role, &remote.served, key.name(), verbs);
    }

    /// Notifies `changed` of each change of one object, until the result is dropped.
    pub fn follow(
        &self,
        remote: &Remote,
        key: &Key,
        changed: Arc<Notify>,
    ) -> Result<Box<dyn Any + Send + Sync>> {
        let Served { kind, plural, .. } = &remote.served;
        if self.0.runtime.layers.is_dry_run {
            return Ok(Box::new(()));
        }
        let kind: Kind = format!("{}/{kind}", remote.served.api_version()).parse()?;
        let watch = Watch::metadata(kind).plural(plural).fields(&format!("metadata.name={}", key.name()));
        let watch = match key.namespace() {
            "" => watch.all_namespaces(),
            namespace => watch.namespaces([namespace]),
        };
        let watch = watch.start(&self.0.runtime.cluster.registry)?;
        let listening = watch.erased.informer().listeners.add(Arc::new(move |_| changed.notify_one()));
        Ok(Box::new((listening, watch)))
    }

    /// Keeps the watches of this kind from holding readiness back, since they need a replica that is ready.
    pub fn converts(&self, resource: &ApiResource) {
        self.0.converted.lock().push(served(resource));
    }

    /// Runs a task on every replica, and again after a panic. Its token is cancelled at shutdown, after the last
    /// reconcile, and the manager then waits for its end.
    pub fn spawn<F: Future<Output = ()> + Send>(
        &self,
        name: &'static str,
        start: impl Fn(CancellationToken) -> F + Send + Sync + 'static,
    ) {
        let (additions, tasks) = (&self.0.additions, &self.0.runtime.tasks);
        let (panics, stop) = (tasks.panics.clone(), additions.ends_tasks.clone());
        let supervised = async move {
            let mut restarts = panics.restarts(name);
            while restarts.panicked(start(stop.clone())).await && !stop.is_cancelled() {
                restarts.pause().await;
            }
        };
        tasks.spawn(name, additions.tasks.track_future(supervised).map(drop));
    }

    /// Runs the manager without its queue, until `work` ends.
    pub async fn stand_by<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut output = None;
        self.0.stand_by(async { output = Some(work.await) }).await?;
        output.ok_or(Error::Stopped)
    }

    /// Waits until the CRDs are installed, and each controller's watches have their first verdicts.
    pub async fn started(&self) {
        self.0.crds_installed().await;
        for controller in self.0.controllers() {
            controller.first_verdicts().await;
        }
    }

    /// The state of each watch of the kind of this name, with its resource as in `deployments.apps`.
    pub fn watches_of(&self, kind: &str) -> Vec<(crate::State, String)> {
        let informers = self.0.runtime.cluster.registry.informers();
        let meant =
            informers.iter().filter(|informer| informer.identity.kind.name().eq_ignore_ascii_case(kind));
        let views = meant.map(|informer| informer.view());
        views
            .map(|view| (view.state(), view.served().iter().map(|served| served.resource()).collect()))
            .collect()
    }

    /// Runs one pass, inside [`Self::stand_by`]. A world has no key, and takes any.
    pub async fn pass(&self, controller: &str, key: &Key) -> Result<PassEnd> {
        let all = self.0.passes();
        let Some((_, passes)) = all.iter().find(|(known, _)| known.settings.name == controller) else {
            let names = Vec::from_iter(all.iter().map(|(known, _)| &known.settings.name));
            return Err(Error::invalid(
                "controller name",
                controller,
                format!("the manager has only {names:?}"),
            ));
        };
        let work = passes.all_work().into_iter().find(|work| work.handle.is_none() || work.key == *key);
        let work = work.ok_or_else(|| {
            Error::invalid("key", &key.to_string(), "the controller watches no such object")
        })?;
        Ok(crate::explain::run_single(&self.0.runtime, &**passes, &work).await)
    }

    /// Counts what has failed or was dropped, and logs each distinct line once.
    pub fn skipped(&self, line: String) {
        self.0.runtime.tasks.skips.note(Skipped::Webhook, 1, || line);
    }

    /// Counts a panic in a user's `callback`, and logs it once.
    pub fn panicked(&self, callback: &str, object: impl Display) {
        self.0.runtime.tasks.panics.in_user_code(callback, object);
    }
}

/// An [`Error::Invalid`].
pub fn invalid(what: &'static str, input: &str, reason: impl Display) -> Error {
    Error::invalid(what, input, reason)
}

/// Whether a write has met another state of its object.
pub fn is_conflict(error: &Error) -> bool {
    error.is_conflict()
}

/// Whether a role, a policy or validation has refused a request.
pub fn is_denied(error: &Error) -> bool {
    error.is_denied()
}

/// Whether a write has failed because the API server could not call the webhook at `host`.
pub fn is_failed_call(error: &Error, host: &str) -> bool {
    error.uncalled_webhook().is_some_and(|uncalled| uncalled == host)
}

/// Whether it comes from a watch that has no answer right now.
pub fn is_unavailable(failure: &Failure) -> bool {
    failure.wait().is_some()
}

/// The name, cleaned and checked.
pub fn namespace(name: &str) -> Result<String> {
    Namespaces::check_one(name)
}

/// The selector, checked.
pub fn selector(selector: impl IntoSelector) -> Result<Selector> {
    selector.into_selector(Token)
}
