//! The task of one informer. It keeps a lane running for each namespace to be watched.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::AbortHandle, stream::FuturesUnordered};

use super::{Informer, LaneView, NamespaceNames, Namespaces, Origin, Registry, lane::Lane, view::NOWHERE};
use crate::{
    Availability, State,
    base::{
        clock::{self, sleep_until},
        latest::Latest,
    },
    cluster::cache::Difference,
};

pub(super) const TASK: &str = "a watch";
/// How long an informer outlives its last handle. That is enough to stop a controller and add its successor without
/// a new list.
const LINGER: Duration = Duration::from_secs(1);
/// The same after its last claim, which the next pass or another object may well make again.
const LINGER_AFTER_CLAIMS: Duration = Duration::from_secs(10);

pub(super) struct Driver {
    registry: Arc<Registry>,
    informer: Arc<Informer>,
    holders: Latest<usize>,
    _observed: Box<dyn Send + Sync>,
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.informer.mark_stopped();
    }
}

impl Driver {
    pub fn new(
        registry: Arc<Registry>,
        informer: Arc<Informer>,
        holders: Latest<usize>,
        observed: Box<dyn Send + Sync>,
    ) -> Self {
        Self { registry, informer, holders, _observed: observed }
    }

    pub async fn supervise(self) {
        let mut restarts = self.informer.panics.restarts(TASK);
        while restarts.panicked(self.run()).await {
            self.distrust_lanes();
            restarts.pause().await;
        }
    }

    /// After a panic, nothing is known until the next list. The objects are carried over to new stores, unreadable,
    /// so that this list can tell which of them have been deleted meanwhile.
    fn distrust_lanes(&self) {
        self.informer.publish(|view| {
            for lane in view.lanes.values_mut() {
                lane.availability =
                    lane.availability.then(State::Failing, None, "dynwatch has panicked".into());
                lane.store = lane.store.rebuilt().into();
            }
            Some(true)
        });
    }

    async fn run(&self) {
        let (registry, informer) = (&self.registry, &self.informer);
        let (kind, namespaces) = (&informer.identity.kind, &informer.identity.namespaces);
        let group = registry.discovery.group(kind.group());
        let (mut discovered, mut names) =
            (group.subscribe(informer.identity.wanted_versions()), namespaces.follow());
        let (mut lanes, mut running) = (BTreeMap::<String, AbortHandle>::new(), FuturesUnordered::new());
        let (mut holders, mut retire_at) = (self.holders.follow(), None);
        let linger = if informer.identity.is_claimed { LINGER_AFTER_CLAIMS } else { LINGER };
        let mut upkeep =
            std::pin::pin!(futures::future::join(informer.keep_indexing(), informer.keep_compressing()));
        let mut cluster_scoped = !informer.view().stores.namespaced && *namespaces != Namespaces::All;
        loop {
            let (wanted, unknown) = wanted_lanes(&names.take(), cluster_scoped);
            if !wanted.iter().eq(lanes.keys())
                || unknown.is_some()
                || informer.view().unknown_namespaces.is_some()
            {
                lanes
                    .extract_if(.., |namespace, _| !wanted.contains(namespace))
                    .for_each(|(_, lane)| lane.abort());
                set_lanes(informer, &wanted, unknown);
                for (namespace, published) in &informer.view().lanes {
                    lanes.entry(namespace.clone()).or_insert_with(|| {
                        let lane = Lane::new(
                            informer.clone(),
                            namespace.clone(),
                            published.clone(),
                            registry.clone(),
                            group.clone(),
                        );
                        let (lane, abort) = futures::future::abortable(Box::pin(lane.run()));
                        running.push(lane);
                        abort
                    });
                }
            }
            tokio::select! {
                biased;
                () = names.changed() => {}
                // As with kubectl, namespaces mean nothing for a cluster-scoped kind.
                () = discovered.changed(), if *namespaces != Namespaces::All => {
                    let lookup = discovered.take().lookup(kind);
                    let served = lookup.as_ref().and_then(|lookup| lookup.served.first());
                    cluster_scoped = served.map_or(cluster_scoped, |served| !served.namespaced);
                }
                () = holders.changed() => retire_at = (*holders.take() == 0).then(|| clock::now() + linger),
                () = sleep_until(retire_at) => {
                    if registry.retire(&informer.identity) {
                        return;
                    }
                    retire_at = None;
                }
                Some(_) = running.next() => {}
                _ = &mut upkeep => {}
            }
        }
    }
}

/// The lanes to run, and why the namespaces are not known, if they are not.
fn wanted_lanes(names: &NamespaceNames, cluster_scoped: bool) -> (BTreeSet<String>, Option<Availability>) {
    match names {
        _ if cluster_scoped => ([String::new()].into(), None),
        Ok(names) if !names.is_empty() => (names.clone(), None),
        names => ([NOWHERE.into()].into(), names.as_ref().err().cloned()),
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
    informer.tell(objects.map(|record| Difference { old: Some(record), new: None }), Origin::Left);
}
