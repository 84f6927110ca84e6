//! All that belongs to one cluster.
//!
//! `server` sends requests, and `discovery` learns what is served. From both, `availability` decides the state of a kind.
//! An `informer` drives that decision and fills a `cache`. A `watch` is how a user declares and reads one, and `claimed`
//! has those that only passes have asked for.

mod availability;
mod cache;
mod claimed;
mod discovery;
mod informer;
mod server;
mod watch;

use std::{sync::Arc, time::Duration};

pub use availability::Availability;
pub use cache::Cache;
pub(crate) use cache::{Index, Store, indexer};
pub(crate) use claimed::{
    Alarm, ChildChange, Claim, ClaimId, ClaimedWatches, MAX_KINDS, PATIENCE, Question, Tap, WakeListener,
    WakeReason,
};
pub use informer::NamespaceSet;
pub(crate) use informer::{
    Event, Identity, Informer, InformerObserver, LaneView, Namespaces, Origin, Registry, Subscription, View,
};
pub(crate) use server::{
    Credentials, Fault, Limits, Passport, Query, REPLACED, RequestMetrics, Selection, Traffic, Transport,
    Wire, is_uid, without_credentials,
};
pub(crate) use watch::{
    Description, ErasedHandle, ErasedSource, ReadinessRule, Rule, Set, Work, namespaces_matching,
};
pub use watch::{Handle, KindSelector, KindSet, Source, Watch, WatchEvent, is_cluster_scoped};

use self::discovery::Discovery;
use crate::base::tasks::Tasks;

/// How a cluster is followed. `ManagerBuilder` documents each.
#[derive(Clone)]
pub(crate) struct ClusterOptions {
    pub namespaces: Namespaces,
    pub limits: Limits,
    pub poll_interval: Duration,
    pub watch_crds: bool,
    pub verdict_delay: Duration,
    /// The cause that an update gives has the paths of its fields.
    pub names_fields: bool,
}

/// The way to a cluster.
pub(crate) struct Access {
    pub wire: Arc<Wire>,
    /// What `wire` was built from, if it can be built again with new credentials.
    pub config: Option<kube::Config>,
    pub metrics: Arc<RequestMetrics>,
    pub passport: Option<Passport>,
}

pub(crate) struct Cluster {
    pub transport: Arc<Transport>,
    pub credentials: Arc<Credentials>,
    pub registry: Arc<Registry>,
    pub claimed: ClaimedWatches,
}

impl Cluster {
    /// Nothing touches the network until `tasks` are started.
    pub fn new(
        access: Access,
        options: ClusterOptions,
        tasks: &Arc<Tasks>,
        observer: InformerObserver,
    ) -> Self {
        let Access { wire, config, metrics, passport } = access;
        let credentials = Arc::new(Credentials::new(config, wire.client.clone()));
        let transport =
            Arc::new(Transport::new(wire, options.limits, tasks.skips.clone(), metrics, passport));
        // The fleet renews those of other clusters.
        if transport.passport.is_none() {
            credentials.start(transport.clone(), tasks);
        }
        let discovery =
            Discovery::start(transport.clone(), tasks.clone(), options.poll_interval, options.watch_crds);
        let registry = Registry::new(transport.clone(), tasks.clone(), discovery, options, observer);
        Self { transport, credentials, claimed: ClaimedWatches::new(registry.clone()), registry }
    }

    pub fn passport(&self) -> Option<&Passport> {
        self.transport.passport.as_ref()
    }
}
