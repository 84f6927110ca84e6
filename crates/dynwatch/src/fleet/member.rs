//! Keeps in touch with one cluster.
//!
//! Credentials are tried aside, by asking the cluster who it is. They go to the watches only if it is the same, so new
//! ones cost no cache, and no cache is ever filled from two clusters.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::OptionFuture;

use super::{
    ClusterState, ClusterStatus, Fleet,
    config::{Route, Way},
};
use crate::{
    Key,
    base::{backoff::Backoff, clock, latest::Latest, skips::Skipped, tasks::Tasks},
    cluster::{Access, Cluster, ClusterOptions, Fault, Limits, Namespaces, Passport, Transport, Wire},
    object::stable_hash,
    schedule::Dispatcher,
    values::cause::Cause,
};

/// Between questions to a cluster that gives no cause for doubt.
const HEARTBEAT: Duration = Duration::from_secs(60);
const BETWEEN_DOUBTS: Duration = Duration::from_secs(1);
const LONGEST_PROBE: Duration = Duration::from_secs(10);
/// With jitter, tries are at most 20 s apart.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));

/// `Err` says why a Secret is refused.
pub(super) type Wanted = Arc<Result<Route, String>>;

#[derive(Clone)]
pub(super) struct Contact {
    pub status: ClusterStatus,
    /// It stays while the cluster is unreachable.
    pub cluster: Option<Arc<Cluster>>,
}

#[derive(Clone)]
pub(super) struct Member {
    pub name: Key,
    pub since: Instant,
    pub wanted: Latest<Wanted>,
    pub contact: Latest<Contact>,
    pub tasks: Arc<Tasks>,
}

/// Runs the watches of a cluster until it is dropped.
struct Link {
    cluster: Arc<Cluster>,
    wire: Arc<Wire>,
    dispatcher: Arc<Dispatcher>,
}

impl Link {
    fn set_trouble(&self, trouble: Option<String>) {
        if let Some(passport) = self.cluster.passport()
            && let Some(wait) = passport.set_trouble(trouble)
        {
            self.dispatcher.wake(wait, &Cause::of_cluster(&passport.name));
        }
    }

    fn is_for(&self, uid: &str, namespaces: &Namespaces) -> bool {
        self.cluster.passport().is_some_and(|passport| passport.uid == uid)
            && self.cluster.registry.namespaces == *namespaces
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cluster.registry.tasks.stop();
        self.cluster.transport.close();
        self.cluster.passport().iter().for_each(|passport| self.dispatcher.forget_watch(passport.number));
    }
}

/// Whoever has written the Secret may read this, and may have aimed it at any server. So no answer is quoted.
fn explain(fault: &Fault) -> String {
    match fault {
        _ if fault.is_unauthenticated() => "it does not accept the credentials".into(),
        _ if fault.code() == Some(403) => {
            "grant the verb get on the namespace kube-system there, whose UID tells clusters apart".into()
        }
        Fault::Refused { status, .. } => format!("it answers {}", status.code),
        Fault::Malformed(_) | Fault::TooLarge(_) => "it does not answer as an API server does".into(),
        Fault::Broken(..) | Fault::Silent(_) => fault.to_string(),
    }
}

fn confinement(namespaces: &Namespaces) -> Option<u64> {
    let Namespaces::Fixed(names) = namespaces else { return None };
    Some(stable_hash(&Vec::from_iter(names.iter().map(String::as_str)).join(",")))
}

/// What one question has come to.
enum Finding {
    Answered { uid: String, wire: Arc<Wire> },
    Throttled(Duration),
    Failed(ClusterState, String),
}

impl Member {
    pub fn start(fleet: &Arc<Fleet>, name: Key, wanted: Wanted) -> Self {
        let status = ClusterStatus {
            name: name.clone(),
            state: ClusterState::Connecting,
            message: String::new(),
            uid: None,
        };
        let member = Self {
            tasks: fleet.outfit.tasks.part(tracing::info_span!(parent: None, "cluster", %name)),
            name,
            since: clock::now(),
            wanted: Latest::new(wanted),
            contact: Latest::new(Contact { status, cluster: None }),
        };
        let (tender, fleet) = (member.clone(), fleet.clone());
        member.tasks.supervise("a cluster's connection", move || tender.clone().tend(fleet.clone()));
        member
    }

    async fn tend(self, fleet: Arc<Fleet>) {
        let mut routes = self.wanted.follow();
        let mut link = None;
        loop {
            let wanted = routes.take().clone();
            tokio::select! {
                biased;
                () = routes.changed() => {}
                () = self.follow(&fleet, &wanted, &mut link) => {}
            }
        }
    }

    /// It never ends.
    async fn follow(&self, fleet: &Fleet, wanted: &Wanted, link: &mut Option<Link>) {
        let route = match &**wanted {
            Ok(route) => route,
            Err(why) => {
                self.publish(fleet, link.as_ref(), ClusterState::Refused, why.clone());
                return std::future::pending().await;
            }
        };
        let mut backoff = Backoff::jittered(BACKOFF.0, BACKOFF.1);
        let mut wire = None;
        loop {
            match Box::pin(self.probe(fleet, &route.way, &mut wire)).await {
                Finding::Answered { uid, wire } => {
                    backoff.reset();
                    self.connect(fleet, link, wire, uid, &route.namespaces);
                    tokio::time::sleep(BETWEEN_DOUBTS).await;
                    let passport = link.as_ref().and_then(|link| link.cluster.passport());
                    let doubt = OptionFuture::from(passport.map(|passport| passport.doubt.notified()));
                    let _ = tokio::time::timeout(HEARTBEAT, doubt).await;
                }
                Finding::Throttled(pause) => tokio::time::sleep(pause.max(backoff.next())).await,
                Finding::Failed(state, why) => {
                    self.publish(fleet, link.as_ref(), state, why);
                    tokio::time::sleep(backoff.next()).await;
                }
            }
        }
    }

    /// Credentials that have worked and no longer do are renewed first.
    async fn probe(&self, fleet: &Fleet, way: &Way, kept: &mut Option<Arc<Wire>>) -> Finding {
        let limits = fleet.outfit.options.limits;
        let limits = Limits {
            request_timeout: limits.request_timeout.min(LONGEST_PROBE),
            message_bytes: 1 << 20,
            ..limits
        };
        loop {
            let is_new = kept.is_none();
            let wire = match kept {
                Some(wire) => wire.clone(),
                None => match tokio::time::timeout(limits.request_timeout, way.wire(&self.tasks)).await {
                    Ok(Ok(wire)) => kept.insert(wire.into()).clone(),
                    Ok(Err(why)) if matches!(way, Way::FromSecret(_)) => {
                        return Finding::Failed(ClusterState::Refused, why);
                    }
                    Ok(Err(why)) => return Finding::Failed(ClusterState::Unreachable, why),
                    Err(_) => {
                        return Finding::Failed(
                            ClusterState::Unreachable,
                            "getting its credentials has timed out".into(),
                        );
                    }
                },
            };
            let aside = Transport::new(
                wire.clone(),
                limits,
                self.tasks.skips.clone(),
                fleet.outfit.metrics.clone(),
                None,
            );
            let fault = match aside.identity().await {
                Ok(uid) => return Finding::Answered { uid, wire },
                Err(fault) => fault,
            };
            if fault.is_throttling() && self.contact.read().status.state == ClusterState::Connected && !is_new
            {
                return Finding::Throttled(fault.retry_after());
            }
            kept.take_if(|_| way.can_be_renewed());
            if is_new || kept.is_some() || !fault.is_unauthenticated() {
                return Finding::Failed(ClusterState::Unreachable, explain(&fault));
            }
        }
    }

    fn connect(
        &self,
        fleet: &Fleet,
        link: &mut Option<Link>,
        wire: Arc<Wire>,
        uid: String,
        namespaces: &Namespaces,
    ) {
        let outfit = &fleet.outfit;
        match link.as_mut().filter(|link| link.is_for(&uid, namespaces)) {
            Some(link) if Arc::ptr_eq(&link.wire, &wire) => {}
            Some(link) => {
                link.cluster
                    .credentials
                    .replace(&link.cluster.transport, outfit.rehearsed(&self.name, &wire));
                link.wire = wire;
            }
            None => {
                let before = self.contact.read().status.uid.clone();
                if let Some(before) = before.filter(|before| *before != uid) {
                    let line = || format!("the cluster {} was {before}, and now leads to {uid}", self.name);
                    self.tasks.skips.note(Skipped::Cluster, 1, line);
                }
                *link = None;
                let tasks = self.tasks.part(tracing::Span::none());
                let access = Access {
                    wire: outfit.rehearsed(&self.name, &wire),
                    config: None,
                    metrics: outfit.metrics.clone(),
                    passport: Some(Passport::new(
                        self.name.clone(),
                        uid,
                        confinement(namespaces),
                        tasks.token(),
                    )),
                };
                let options = ClusterOptions { namespaces: namespaces.clone(), ..outfit.options.clone() };
                let cluster =
                    Arc::new(Cluster::new(access, options, &tasks, outfit.dispatcher.waking_parked()));
                *link = Some(Link { cluster: cluster.clone(), wire, dispatcher: outfit.dispatcher.clone() });
                fleet.announce(&cluster, || {
                    self.contact.edit(|contact| contact.cluster = Some(cluster.clone()))
                });
                self.publish(fleet, link.as_ref(), ClusterState::Connected, String::new());
                // The state may be as it was.
                let status = self.contact.read().status.clone();
                return fleet.wake_claims(&status);
            }
        }
        self.publish(fleet, link.as_ref(), ClusterState::Connected, String::new());
    }

    fn publish(&self, fleet: &Fleet, link: Option<&Link>, state: ClusterState, message: String) {
        let uid = link.and_then(|link| link.cluster.passport()).map(|passport| passport.uid.clone());
        let status = ClusterStatus { name: self.name.clone(), state, message, uid };
        // A request may have closed the passport by itself, and passes have then waited.
        let was_closed =
            link.and_then(|link| link.cluster.passport()).is_some_and(|passport| passport.check().is_err());
        link.inspect(|link| link.set_trouble(status.trouble()));
        let mut before = status.clone();
        self.contact.edit(|contact| std::mem::swap(&mut contact.status, &mut before));

        // The words for one outage vary from try to try.
        let is_news =
            before.state != state || (state == ClusterState::Refused && before.message != status.message);
        match state {
            _ if !is_news => {}
            ClusterState::Connected => tracing::info!("{status}"),
            _ => tracing::warn!("{status}"),
        }
        if is_news || (was_closed && state == ClusterState::Connected) {
            fleet.wake_claims(&status);
        }
    }
}
