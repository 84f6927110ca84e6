//! Drives the election: takes the Lease, renews it, and gives it up.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Resource,
    api::{GetParams, PostParams},
    core::{ObjectMeta, Request},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::machine::{Elector, Holding};
use crate::{
    Handle,
    base::{clock, clock::sleep_until, latest::Latest},
    cluster::{ErasedSource, Fault, Traffic, Transport},
    object::orders::{PAUSED, is_on},
    schedule::{Authority, Dispatcher},
};

pub(crate) const ELECTION_TASK: &str = "the leader election";

pub(crate) struct Election {
    pub name: String,
    pub namespace: String,
    pub identity: String,
    pub lease_seconds: i32,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
    pub is_pausable: bool,
    pub health: Mutex<LeaseHealth>,
    pub orders: Latest<LeaseOrders>,
}

/// What people have written on the Lease, as of this replica's last renewal.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct LeaseOrders {
    /// How often this replica has won the Lease.
    pub term: u64,
    /// It holds the Lease, and may not write.
    pub is_paused: bool,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Default)]
pub(crate) struct LeaseHealth {
    /// Why the last try failed, if it did.
    pub fault: Option<Fault>,
    /// Renewals that had to read the Lease first.
    pub slow_renewals: u64,
    /// As of the last read.
    pub is_anothers: bool,
}

pub(crate) struct Campaign {
    election: Arc<Election>,
    transport: Arc<Transport>,
    elector: Elector,
    /// As our last write left it, so that a renewal is one request.
    ours: Option<Lease>,
}

fn holding(lease: &Lease) -> Holding {
    let spec = lease.spec.clone().unwrap_or_default();
    Holding {
        holder: spec.holder_identity.unwrap_or_default(),
        duration: Duration::from_secs(spec.lease_duration_seconds.unwrap_or_default().max(0) as u64),
        renewal: format!("{:?} {:?}", spec.renew_time, spec.acquire_time),
    }
}

impl Campaign {
    pub fn new(election: Arc<Election>, transport: Arc<Transport>) -> Self {
        Self {
            elector: Elector::new(election.identity.clone(), election.renew_deadline),
            election,
            transport,
            ours: None,
        }
    }

    /// Runs until `resign` is cancelled, which must wait until no reconcile is running.
    pub async fn supervise(
        mut self,
        lease: Handle<Lease>,
        authority: Arc<Authority>,
        dispatcher: Arc<Dispatcher>,
        resign: CancellationToken,
    ) {
        let mut restarts = lease.erased.informer().panics.restarts(ELECTION_TASK);
        while restarts.panicked(self.run(&lease, &authority, &dispatcher, &resign)).await {
            // Like a process that has restarted, it must win the Lease before it writes again.
            authority.open_until(None);
            dispatcher.end_term();
            self = Self::new(self.election, self.transport);
            if resign.run_until_cancelled(restarts.pause()).await.is_none() {
                return;
            }
        }
    }

    async fn run(
        &mut self,
        lease: &Handle<Lease>,
        authority: &Authority,
        dispatcher: &Arc<Dispatcher>,
        resign: &CancellationToken,
    ) {
        let changed = Arc::new(Notify::new());
        let _listening = ErasedSource::of(lease).notify(&changed);
        let (mut leading, mut next_try) = (false, clock::now());
        let mut is_working = false;
        loop {
            let until = self.elector.leads_until(clock::now());
            let was_leading = std::mem::replace(&mut leading, until.is_some());
            let orders = self.orders(was_leading, leading);
            let is_paused = orders.is_paused;
            authority.open_until(until.filter(|_| !is_paused));
            // After the authority, which those who hear of this will ask.
            self.election.orders.edit_if(|known| std::mem::replace(known, orders) != *known);
            match (was_leading, leading) {
                (false, true) => {
                    tracing::info!(lease = self.election.name, identity = self.election.identity, "leading")
                }
                (true, false) => tracing::warn!(lease = self.election.name, "lost the Lease; standing by"),
                _ => {}
            }
            let may_work = leading && !is_paused;
            match (std::mem::replace(&mut is_working, may_work), may_work) {
                (false, true) => dispatcher.begin_term(),
                (true, false) => dispatcher.end_term(),
                _ => {}
            }
            let round = async {
                tokio::select! {
                    biased;
                    () = sleep_until(Some(next_try)) => {}
                    // The watch is a hint that lets a standby take a released Lease at once.
                    () = changed.notified(), if !leading => {}
                }
                self.round().await
            };
            tokio::select! {
                biased;
                () = resign.cancelled() => break,
                () = sleep_until(until) => {}
                next = round => next_try = next,
            }
        }
        authority.open_until(None);
        if let Err(fault) = self.release().await {
            tracing::warn!(
                lease = self.election.name,
                "cannot release the Lease, so it will expire: {fault}"
            );
        }
    }

    fn orders(&self, was_leading: bool, is_leading: bool) -> LeaseOrders {
        let before = self.election.orders.read().clone();
        let annotations =
            self.ours.as_ref().map(|lease| lease.metadata.annotations.clone().unwrap_or_default());
        let annotations = annotations.unwrap_or_else(|| before.annotations.clone());
        let is_paused = is_leading
            && self.election.is_pausable
            && annotations.get(PAUSED).is_some_and(|value| is_on(value));
        match (before.is_paused, is_paused) {
            (false, true) => {
                tracing::warn!(lease = self.election.name, "the Lease has {PAUSED}, so nothing is written")
            }
            (true, false) if is_leading => tracing::info!(lease = self.election.name, "the pause has ended"),
            _ => {}
        }
        LeaseOrders { term: before.term + u64::from(is_leading && !was_leading), is_paused, annotations }
    }

    /// One try, and when to make the next.
    async fn round(&mut self) -> Instant {
        let started = clock::now();
        let result = self.try_to_hold().await;
        // Losing a race for the Lease is how elections work.
        let fault = result.err().filter(|fault| fault.code() != Some(409));
        // Not on a 5xx: a starting server asks for 5 s and is ready much sooner, and the wait could cost the Lease.
        let throttled = fault.as_ref().filter(|fault| fault.is_throttling());
        let not_before = clock::now() + throttled.map_or(Duration::ZERO, Fault::retry_after);
        let mut health = self.election.health.lock();
        if let Some(fault) = fault.as_ref().filter(|_| health.fault.is_none()) {
            tracing::warn!(
                lease = self.election.name,
                namespace = self.election.namespace,
                "cannot reach the Lease: {fault}"
            );
        }
        health.fault = fault;
        let retry = started + self.election.retry_period;
        self.elector.free_at(clock::now()).map_or(retry, |expiry| expiry.min(retry)).max(not_before)
    }

    async fn try_to_hold(&mut self) -> Result<(), Fault> {
        if let Some(ours) = self.ours.take() {
            match self.hold(ours).await {
                Err(fault) if matches!(fault.code(), Some(404 | 409)) => {
                    self.election.health.lock().slow_renewals += 1
                }
                held => return held,
            }
        }
        let stored = self.read().await?;
        self.elector.observe(stored.as_ref().map(holding), clock::now());
        let is_anothers = self.elector.free_at(clock::now()).is_some();
        self.election.health.lock().is_anothers = is_anothers;
        if is_anothers {
            return Ok(());
        }
        let metadata = ObjectMeta { name: Some(self.election.name.clone()), ..ObjectMeta::default() };
        self.hold(stored.unwrap_or(Lease { metadata, spec: None })).await
    }

    async fn hold(&mut self, mut lease: Lease) -> Result<(), Fault> {
        let (sent, now) = (clock::now(), Some(MicroTime(clock::timestamp())));
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(self.election.identity.clone()).as_ref()
            != Some(&self.election.identity)
        {
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(self.election.lease_seconds));
        let stored = self.write(&lease).await?;
        self.elector.renewed(holding(&stored), sent, clock::now());
        self.ours = Some(stored);
        Ok(())
    }

    /// Reads first, because a cancelled renewal may or may not have been stored.
    async fn release(&mut self) -> Result<(), Fault> {
        for _ in 0..2 {
            let Some(mut lease) =
                self.read().await?.filter(|lease| holding(lease).holder == self.election.identity)
            else {
                break;
            };
            let spec = lease.spec.get_or_insert_default();
            (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
            match self.write(&lease).await {
                Err(fault) if fault.code() == Some(409) => {}
                written => return written.map(drop),
            }
        }
        Ok(())
    }

    fn request(&self) -> Request {
        Request::new(Lease::url_path(&(), Some(&self.election.namespace)))
    }

    async fn read(&self) -> Result<Option<Lease>, Fault> {
        match self.send(self.request().get(&self.election.name, &GetParams::default())).await {
            Err(fault) if fault.is_not_found() => Ok(None),
            lease => lease.map(Some),
        }
    }

    /// An update carries the resourceVersion that was read, so of two candidates only one can win.
    async fn write(&self, lease: &Lease) -> Result<Lease, Fault> {
        let (body, params) = (serde_json::to_vec(lease).unwrap_or_default(), PostParams::default());
        self.send(match lease.metadata.resource_version {
            Some(_) => self.request().replace(&self.election.name, &params, body),
            None => self.request().create(&params, body),
        })
        .await
    }

    /// Half the renew deadline, so that one dead connection does not cost the Lease.
    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Lease, Fault> {
        let (request, limit) =
            (request.map_err(|error| Fault::broken(error.to_string()))?, self.election.renew_deadline / 2);
        let limit = limit.min(self.transport.limits.request_timeout);
        Transport::json(self.transport.fetch_as(Traffic::Lease, limit, request).await?.body())
    }
}
