//! Leader election on a `coordination.k8s.io` Lease.
//!
//! `machine` decides who may lead. `campaign` makes the requests, opens the authority for writes, and starts and ends the
//! queue's term.

mod campaign;
mod machine;

use std::time::Duration;

pub(crate) use campaign::{Campaign, ELECTION_TASK, Election};

use crate::{
    Error,
    base::{names::check_subdomain, random},
    cluster::Namespaces,
    values::error::Result,
};

/// Options for [`ManagerBuilder::leader_election`](crate::ManagerBuilder::leader_election).
///
/// The Lease is compatible with client-go's, so a Go operator that uses the same name and namespace can
/// be replaced in a rolling update.
///
/// ```
/// # use dynwatch::{LeaderElection, Manager};
/// # fn build(config: kube::Config) -> Result<Manager, dynwatch::Error> {
/// Manager::builder(config, "my-operator").leader_election(LeaderElection::new().namespace("operators")).build()
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LeaderElection {
    name: Option<String>,
    namespace: Option<String>,
    identity: Option<String>,
    is_pausable: bool,
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
}

impl Default for LeaderElection {
    fn default() -> Self {
        let [lease_duration, renew_deadline, retry_period] = [15, 10, 2].map(Duration::from_secs);
        Self {
            name: None,
            namespace: None,
            identity: None,
            is_pausable: false,
            lease_duration,
            renew_deadline,
            retry_period,
        }
    }
}

impl LeaderElection {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The Lease's name. The default is the manager's. Give each shard its own.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.trim().into());
        self
    }

    /// The Lease's namespace. The default is the client's, which in a Pod is the Pod's.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// This replica's name in the Lease, which no other may share. The default is `$HOSTNAME` and a random
    /// suffix.
    pub fn identity(mut self, identity: &str) -> Self {
        self.identity = Some(identity.trim().into());
        self
    }

    /// How long others wait for a silent leader (15 s by default, rounded up to seconds), how long the
    /// leader goes on without a renewal (10 s), and the time between tries (2 s). Each must be longer than
    /// the next.
    pub fn timing(self, lease_duration: Duration, renew_deadline: Duration, retry_period: Duration) -> Self {
        Self { lease_duration, renew_deadline, retry_period, ..self }
    }

    /// Lets the annotation `dynwatch/paused` on the Lease stop every write. Off by default.
    ///
    /// From its next renewal on, the leader keeps the Lease and acts as a standby does, so finalizers wait too. It catches up
    /// when the annotation goes.
    pub fn pausable(mut self) -> Self {
        self.is_pausable = true;
        self
    }

    pub(crate) fn resolve(self, manager: &str, default_namespace: &str) -> Result<Election> {
        let Self { lease_duration, renew_deadline, retry_period, .. } = self;
        let ordered =
            lease_duration > renew_deadline && renew_deadline > retry_period && !retry_period.is_zero();
        if !ordered || lease_duration > Duration::from_secs(86400) {
            let given = format!("{lease_duration:?}, {renew_deadline:?}, {retry_period:?}");
            return Err(Error::invalid(
                "Lease timing",
                &given,
                "each must be longer than the next, above zero and at most a day",
            ));
        }
        let name = self.name.unwrap_or_else(|| manager.into());
        check_subdomain(&name).map_err(|why| Error::invalid("Lease name", &name, format!("it {why}")))?;
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| manager.into());
        let identity = self.identity.unwrap_or_else(|| format!("{host}_{:016x}", random::number(..)));
        if identity.is_empty() {
            return Err(Error::invalid(
                "Lease identity",
                "",
                "it is empty, which would mean that nobody holds the Lease",
            ));
        }
        let namespace = Namespaces::check_one(self.namespace.as_deref().unwrap_or(default_namespace))?;
        let lease_seconds = lease_duration.as_secs_f64().ceil() as i32;
        Ok(Election {
            name,
            namespace,
            identity,
            lease_seconds,
            renew_deadline,
            retry_period,
            is_pausable: self.is_pausable,
            health: Default::default(),
            orders: Default::default(),
        })
    }
}
