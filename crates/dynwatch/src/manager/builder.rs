use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, Config};

use super::core::{Core, Shutdown};
use crate::{
    Error, LeaderElection, Manager, Watch,
    base::{names::check_label, tasks::Tasks},
    cluster::{Access, Cluster, ClusterOptions, Limits, Namespaces, RequestMetrics, Wire},
    controller::Runtime,
    explain::Chronicle,
    fleet::{Fleet, Outfit},
    request::{Layers, users_client},
    schedule::{Authority, Campaign, Dispatcher},
    values::error::Result,
};

const DAY: Duration = Duration::from_secs(86400);

pub(super) enum ClientSource {
    Config(Box<Config>),
    Client(Client),
    /// With the default namespace.
    Offline(String),
}

impl ClientSource {
    /// Empty where a user's client hides it.
    fn host(&self) -> String {
        let Self::Config(config) = self else { return String::new() };
        let (url, host) = (&config.cluster_url, config.cluster_url.host().unwrap_or_default());
        url.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"))
    }

    fn into_wire(self, tasks: &Arc<Tasks>) -> Result<Wire> {
        let config = match self {
            Self::Client(client) => return Ok(client.into()),
            Self::Config(config) => *config,
            Self::Offline(namespace) => {
                let mut config = Config::new(http::Uri::from_static("http://127.0.0.1:0"));
                (config.default_namespace, config.root_cert) =
                    (Namespaces::check_one(&namespace)?, Some(Vec::new()));
                config
            }
        };
        Wire::new(config, tasks).map_err(|error| Error::Client { source: error.into() })
    }
}

/// Options for a [`Manager`]. [`Self::build`] reports any that is out of range.
///
/// ```
/// # use dynwatch::{LeaderElection, Manager};
/// # fn build(config: kube::Config) -> Result<Manager, dynwatch::Error> {
/// Manager::builder(config, "my-operator").namespaces(["shop"]).leader_election(LeaderElection::new()).build()
/// # }
/// ```
#[must_use]
pub struct ManagerBuilder {
    connection: ClientSource,
    name: String,
    cluster: ClusterOptions,
    namespaces: Option<Vec<String>>,
    /// Writes per second, and the burst.
    write_rate: Option<(u32, u32)>,
    concurrency: usize,
    start_timeout: Duration,
    shutdown: Shutdown,
    leader_election: Option<LeaderElection>,
    /// Passes per object, and in all.
    history: Option<(usize, usize)>,
    is_planning: bool,
}

impl ManagerBuilder {
    pub(super) fn new(connection: ClientSource, name: &str) -> Self {
        Self {
            connection,
            name: name.trim().into(),
            cluster: ClusterOptions {
                namespaces: Namespaces::All,
                poll_interval: Duration::from_secs(2),
                watch_crds: true,
                verdict_delay: Duration::from_secs(60),
                limits: Limits {
                    request_timeout: Duration::from_secs(30),
                    watch_timeout: Duration::from_secs(120),
                    message_bytes: 64 << 20,
                },
                names_fields: false,
            },
            namespaces: None,
            write_rate: None,
            concurrency: usize::MAX,
            start_timeout: Duration::from_secs(10),
            shutdown: Shutdown { delay: Duration::ZERO, grace: Duration::from_secs(30) },
            leader_election: None,
            history: None,
            is_planning: false,
        }
    }

    /// Confines the operator to these namespaces, so that Roles in them are enough. There must be at least one.
    ///
    /// It holds for each watch, set, permitted kind, list and admission hook that names no namespaces itself. Use
    /// [`Watch::all_namespaces`] for one that must reach further, and for one of a cluster-scoped kind that is not [typed](Watch::typed).
    pub fn namespaces(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.namespaces = Some(names.into_iter().map(|name| name.as_ref().into()).collect());
        self
    }

    /// How often discovery is polled: from 10 ms to a day, and 2 s by default. Without the CRD watch, it is
    /// how late a new kind can be noticed.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.cluster.poll_interval = interval;
        self
    }

    /// Whether to watch the metadata of CRDs, which makes changes show at once. On by default; without the
    /// right to, the manager says so once and relies on polling. Off, it also reads no CRD to prove a verdict.
    pub fn watch_crds(mut self, enabled: bool) -> Self {
        self.cluster.watch_crds = enabled;
        self
    }

    /// How long a kind must seem absent or forbidden before that is believed without proof: up to a day, and 60 s by
    /// default. Its watch is `Stale` meanwhile.
    ///
    /// There is no proof if `/readyz` is closed to the operator, or if a kind goes without its objects being deleted,
    /// as an aggregated API does. Rights on CRDs give proof for custom resources in both cases.
    ///
    /// A [storage migration](Manager::install_crd) waits as long, for every API server to learn of the new version.
    pub fn verdict_delay(mut self, delay: Duration) -> Self {
        self.cluster.verdict_delay = delay;
        self
    }

    /// The deadline of every request but an open watch: from 10 ms to a day, and 30 s by default.
    pub fn request_timeout(mut self, limit: Duration) -> Self {
        self.cluster.limits.request_timeout = limit;
        self
    }

    /// How long a silently dead watch can go unnoticed: from 2 s to a day, and 2 minutes by default.
    /// Watches are renewed after a half to three quarters of it. Over HTTP/2, pings find a dead connection within 30 s.
    pub fn watch_timeout(mut self, limit: Duration) -> Self {
        self.cluster.limits.watch_timeout = limit;
        self
    }

    /// The largest watch event or response that is read: from 64 KiB to 1 GiB, and 64 MiB by default. A
    /// list whose pages are larger is asked for in smaller ones.
    pub fn max_message_bytes(mut self, limit: usize) -> Self {
        self.cluster.limits.message_bytes = limit;
        self
    }

    /// How many reconciles may run at once in all controllers together. By default only each controller's
    /// own limit applies. Unless the limit is 1, a pass stops counting when it goes to [another cluster](crate::Context::in_cluster).
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.concurrency = limit;
        self
    }

    /// Limits the writes of all controllers together to `per_second`, after a `burst` at once. Both must be more than
    /// zero. Off by default. The Lease, reads and what you send through the client never wait for it.
    pub fn write_rate(mut self, per_second: u32, burst: u32) -> Self {
        self.write_rate = Some((per_second, burst));
        self
    }

    /// How long a controller waits for the first verdicts of its watches before it starts without them.
    /// The default is 10 s.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.start_timeout = limit;
        self
    }

    /// How long running reconciles get to finish at shutdown before they are cancelled. The default is 30 s.
    pub fn shutdown_grace(mut self, limit: Duration) -> Self {
        self.shutdown.grace = limit;
        self
    }

    /// How long all goes on after the order to shut down, and none by default. A Service sends requests to a Pod for a
    /// few seconds more, so give an operator with webhooks 5 s. They then close each connection after its next answer.
    pub fn shutdown_delay(mut self, delay: Duration) -> Self {
        self.shutdown.delay = delay;
        self
    }

    /// Reconciles only while this replica holds a Lease. Off by default.
    ///
    /// A standby keeps its caches warm. A leader that cannot renew cancels its reconciles and refuses
    /// writes before anyone may take over, and then stands by.
    pub fn leader_election(mut self, options: LeaderElection) -> Self {
        self.leader_election = Some(options);
        self
    }

    /// Keeps the last `per_object` passes of each object, and at most `in_all`, for [`Manager::history`]. The first may
    /// be up to 1,000 and the second up to a million; 16 and 10,000 suit most operators.
    ///
    /// It is off by default, and then costs nothing. While it is on, each update that causes a pass is parsed.
    pub fn history(mut self, per_object: usize, in_all: usize) -> Self {
        self.history = Some((per_object, in_all));
        self.cluster.names_fields = true;
        self
    }

    /// Makes a manager for [`Manager::plan`], which cannot [run](Manager::run). Every write becomes a dry run, also
    /// through [its client](Manager::client), and what has no dry run, such as `exec`, is refused. It takes no Lease,
    /// starts no leader's task, and uses a connection for each watch. It needs the feature `plan`.
    #[cfg(feature = "plan")]
    pub fn planning(mut self) -> Self {
        self.is_planning = true;
        self
    }

    fn check(&self) -> Result<()> {
        let is_fit =
            |&(each, all): &(usize, usize)| (1..=1000).contains(&each) && (1..=1_000_000).contains(&all);
        if let Some((each, all)) = self.history.filter(|limits| !is_fit(limits)) {
            let reason = "keep 1 to 1,000 passes per object, and 1 to a million in all";
            return Err(Error::invalid("size of the history", &format!("{each}, {all}"), reason));
        }
        check_label(&self.name)
            .map_err(|why| Error::invalid("manager name", &self.name, format!("it {why}")))?;
        let tick = Duration::from_millis(10);
        for (what, value, least) in [
            ("poll interval", self.cluster.poll_interval, tick),
            ("verdict delay", self.cluster.verdict_delay, Duration::ZERO),
            ("request time-out", self.cluster.limits.request_timeout, tick),
            ("watch time-out", self.cluster.limits.watch_timeout, Duration::from_secs(2)),
        ] {
            if !(least..=DAY).contains(&value) {
                return Err(Error::invalid(
                    what,
                    &format!("{value:?}"),
                    format!("it must be from {least:?} to a day"),
                ));
            }
        }
        if !(64 << 10..=1 << 30).contains(&self.cluster.limits.message_bytes) {
            return Err(Error::invalid(
                "message size",
                &self.cluster.limits.message_bytes.to_string(),
                "it must be from 64 KiB to 1 GiB",
            ));
        }
        if let Some((rate, burst)) = self.write_rate.filter(|(rate, burst)| *rate == 0 || *burst == 0) {
            return Err(Error::invalid(
                "write rate",
                &format!("{rate}, {burst}"),
                "both must be more than zero",
            ));
        }
        if self.concurrency == 0 {
            return Err(Error::invalid("concurrency", "0", "it must be more than zero"));
        }
        tokio::runtime::Handle::try_current()
            .map_err(|_| Error::invalid("call", "build", "kube's client needs a tokio runtime"))?;
        Ok(())
    }

    /// Builds the manager. Nothing touches the network until it runs.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an option out of range, or outside a tokio runtime; [`Error::Client`] if kube
    /// cannot use the configuration.
    pub fn build(mut self) -> Result<Manager> {
        self.check()?;
        if let Some(names) = self.namespaces {
            self.cluster.namespaces = Namespaces::fixed(names)?;
        }
        let is_offline = matches!(self.connection, ClientSource::Offline(_));
        let tasks = Arc::new(Tasks::new());
        let host = self.connection.host();
        let config = match &self.connection {
            ClientSource::Config(config) if !self.is_planning => Some((**config).clone()),
            _ => None,
        };
        let wire = self.connection.into_wire(&tasks)?;
        #[cfg(feature = "plan")]
        let rehearsal = self.is_planning.then(|| crate::request::Rehearsal::new(wire.client.clone()));
        #[cfg(feature = "plan")]
        let wire = rehearsal.as_ref().map_or(wire, |rehearsal| rehearsal.client().into());
        let election = self
            .leader_election
            .map(|options| options.resolve(&self.name, wire.client.default_namespace()))
            .transpose()?
            .filter(|_| !self.is_planning)
            .map(Arc::new);
        let dispatcher = Dispatcher::start(tasks.clone(), self.concurrency);
        let access =
            Access { wire: wire.into(), config, metrics: RequestMetrics::new(host).into(), passport: None };
        let cluster = Cluster::new(access, self.cluster.clone(), &tasks, dispatcher.waking_parked());
        let fleet = Fleet::new(Outfit {
            home: cluster.transport.clone(),
            tasks: tasks.clone(),
            dispatcher: dispatcher.clone(),
            options: self.cluster,
            metrics: RequestMetrics::new("other-clusters".into()).into(),
            #[cfg(feature = "plan")]
            rehearsal: rehearsal.clone(),
        });
        let transport = cluster.transport.clone();
        let authority =
            if election.is_some() { Authority::Until(None.into()) } else { Authority::NoElection };
        let layers =
            Arc::new(Layers::new(transport.clone(), authority.into(), self.write_rate, self.is_planning));
        let chronicle = self.history.map(|(per_object, in_all)| Chronicle::new(per_object, in_all));
        let runtime = Runtime {
            name: self.name,
            client: users_client(&cluster, &layers),
            cluster: cluster.into(),
            fleet,
            tasks,
            dispatcher,
            layers,
            election: election.clone(),
            start_timeout: self.start_timeout,
            fleet_metrics: Arc::default(),
            logs_writes: chronicle.is_some() || self.is_planning,
            recorder: chronicle.clone().map(|chronicle| Arc::new(chronicle) as _),
        };
        let manager = Manager::new(Core::new(
            runtime,
            chronicle,
            #[cfg(feature = "plan")]
            rehearsal,
            self.shutdown,
            is_offline,
        ));
        if let Some(election) = election {
            let name = format!("metadata.name={}", election.name);
            let lease =
                manager.watch(Watch::<Lease>::typed().namespaces([&election.namespace]).fields(&name))?;
            manager.core().campaign(Campaign::new(election, transport), lease);
        }
        Ok(manager)
    }
}

impl fmt::Debug for ManagerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ManagerBuilder({})", self.name)
    }
}
