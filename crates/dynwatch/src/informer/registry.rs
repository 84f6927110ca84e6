//! Shares informers between equal watches, and starts and stops their lanes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use futures::{StreamExt, future::AbortHandle, stream::FuturesUnordered};
use tokio::sync::watch;

use super::{Cause, Informer, LaneView, Members, Namespaces, lane::Lane, view::NOWHERE};
use crate::{
    Availability, Kind,
    cache::Difference,
    discovery::Discovery,
    server::{Selection, Transport},
    tasks::{Tasks, sleep_until},
};

/// Long enough to stop a controller and add its successor without a new list.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub kind: Kind,
    pub selection: Selection,
    pub namespaces: Namespaces,
}

struct Shared {
    informer: Arc<Informer>,
    claims: watch::Sender<usize>,
}

/// Keeps an informer running.
pub(crate) struct Claim {
    pub informer: Arc<Informer>,
    claims: watch::Sender<usize>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.send_modify(|claims| *claims -= 1);
    }
}

/// Told of each new informer. What it returns is dropped when the informer stops.
type Observer = Box<dyn Fn(&Informer) -> Box<dyn Send> + Send + Sync>;

pub(crate) struct Registry {
    pub transport: Arc<Transport>,
    pub tasks: Arc<Tasks>,
    pub discovery: Arc<Discovery>,
    informers: DashMap<Identity, Shared>,
    observer: Observer,
}

impl Registry {
    pub fn new(
        transport: Arc<Transport>,
        tasks: Arc<Tasks>,
        discovery: Arc<Discovery>,
        observer: Observer,
    ) -> Arc<Self> {
        Arc::new(Self { transport, tasks, discovery, informers: DashMap::new(), observer })
    }

    pub fn claim(self: &Arc<Self>, identity: Identity) -> Claim {
        let mut is_new = false;
        let shared = self.informers.entry(identity.clone()).or_insert_with(|| {
            is_new = true;
            Shared { informer: Informer::new(identity).into(), claims: watch::Sender::new(0) }
        });
        // Under the entry's lock, so that the informer cannot be retired in between.
        shared.claims.send_modify(|claims| *claims += 1);
        let claim = Claim { informer: shared.informer.clone(), claims: shared.claims.clone() };
        drop(shared);
        if is_new {
            let observed = (self.observer)(&claim.informer);
            let supervisor =
                Supervisor { registry: self.clone(), informer: claim.informer.clone(), _observed: observed };
            self.tasks.spawn(supervisor.run(claim.claims.subscribe()));
        }
        claim
    }

    /// Oldest first.
    pub fn informers(&self) -> Vec<Arc<Informer>> {
        let mut informers: Vec<_> = self.informers.iter().map(|shared| shared.informer.clone()).collect();
        informers.sort_by_key(|informer| informer.id());
        informers
    }
}

struct Supervisor {
    registry: Arc<Registry>,
    informer: Arc<Informer>,
    _observed: Box<dyn Send>,
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.informer.mark_stopped();
    }
}

impl Supervisor {
    async fn run(self, mut claims: watch::Receiver<usize>) {
        let (registry, informer) = (self.registry.clone(), self.informer.clone());
        let Identity { kind, namespaces, .. } = &informer.identity;
        let group = registry.discovery.group(kind.group());
        let (mut discovered, mut members) = (group.subscribe(kind.versions()), namespaces.subscribe());
        let (mut lanes, mut running) = (BTreeMap::<String, AbortHandle>::new(), FuturesUnordered::new());
        let (mut cluster_scoped, mut retire_at) = (false, None);
        claims.mark_changed();
        loop {
            let (wanted, unknown) = wanted_lanes(&members.borrow_and_update(), cluster_scoped);
            if !wanted.iter().eq(lanes.keys())
                || unknown.is_some()
                || informer.view().unknown_namespaces.is_some()
            {
                lanes
                    .extract_if(.., |namespace, _| !wanted.contains(namespace))
                    .for_each(|(_, lane)| lane.abort());
                set_lanes(&informer, &wanted, unknown);
                for namespace in wanted {
                    lanes.entry(namespace.clone()).or_insert_with(|| {
                        let lane =
                            Lane::new(informer.clone(), namespace, registry.transport.clone(), group.clone());
                        let (lane, abort) = futures::future::abortable(Box::pin(lane.run()));
                        running.push(lane);
                        abort
                    });
                }
            }
            tokio::select! {
                Some(_) = running.next() => {}
                Ok(()) = members.changed() => {}
                // As with kubectl, namespaces mean nothing for a cluster-scoped kind.
                Ok(()) = discovered.changed(), if *namespaces != Namespaces::All => {
                    let lookup = discovered.borrow_and_update().lookup(kind);
                    cluster_scoped = lookup.and_then(|lookup| Some(!lookup.served.first()?.namespaced)).unwrap_or(cluster_scoped);
                }
                Ok(()) = claims.changed() => {
                    retire_at = (*claims.borrow_and_update() == 0).then(|| Instant::now() + LINGER);
                }
                () = sleep_until(retire_at) => {
                    if registry.informers.remove_if(&informer.identity, |_, shared| *shared.claims.borrow() == 0).is_some() {
                        return;
                    }
                    retire_at = None;
                }
            }
        }
    }
}

fn wanted_lanes(members: &Members, cluster_scoped: bool) -> (BTreeSet<String>, Option<Availability>) {
    match members {
        _ if cluster_scoped => ([String::new()].into(), None),
        Ok(names) if !names.is_empty() => (names.clone(), None),
        members => ([NOWHERE.into()].into(), members.as_ref().err().cloned()),
    }
}

fn set_lanes(informer: &Informer, wanted: &BTreeSet<String>, unknown: Option<Availability>) {
    let mut left = Vec::new();
    informer.publish(|view| {
        let changed = !wanted.iter().eq(view.lanes.keys());
        left.extend(view.lanes.extract_if(.., |namespace, _| !wanted.contains(namespace)));
        for namespace in wanted {
            view.lanes
                .entry(namespace.clone())
                .or_insert_with(|| LaneView::probing(informer.identity.kind.clone()));
        }
        view.unknown_namespaces = unknown;
        changed.then_some(!left.is_empty())
    });
    let objects = left.iter().flat_map(|(_, lane)| lane.store.delivered());
    informer.tell(objects.map(|record| Difference { old: Some(record), new: None }), Cause::Left);
}
