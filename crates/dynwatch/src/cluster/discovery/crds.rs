//! The metadata-only CRD watch. It keeps a name and a [`CrdStamp`] per CRD, and no schema.

use std::{collections::BTreeMap, sync::Arc};

use super::Discovery;
use crate::{
    base::clock,
    cluster::{
        availability::{CrdStamp, Crds},
        server::{Delivery, Feed, Query, Report, Selection},
    },
    object::Record,
    values::served::Served,
};

pub(super) const TASK: &str = "the CRD watch";

pub(super) async fn supervise(discovery: Arc<Discovery>) {
    let mut restarts = discovery.tasks.panics.restarts(TASK);
    while restarts.panicked(run(&discovery)).await {
        set_complete(&discovery, false);
        restarts.pause().await;
    }
}

pub(super) fn query(selection: Selection) -> Query {
    let served = Served {
        group: "apiextensions.k8s.io".into(),
        version: "v1".into(),
        kind: "CustomResourceDefinition".into(),
        plural: "customresourcedefinitions".into(),
        ..Served::default()
    };
    Query { served: served.into(), namespace: String::new(), selection }
}

async fn run(discovery: &Discovery) {
    let selection = Selection { metadata_only: true, ..Selection::default() };
    let mut feed = Feed::new(discovery.transport.clone(), query(selection));

    let mut listed = BTreeMap::default();
    let mut deliver = |delivery: Delivery<'_>| match delivery {
        Delivery::ListStarted => listed.clear(),
        Delivery::Page(crds) => crds.iter().for_each(|crd| _ = note(&mut listed, crd, true)),
        Delivery::ListEnded(_) => {
            discovery.known.lock().crds = std::mem::take(&mut listed);
            set_complete(discovery, false);
        }
        Delivery::Changed(crd) => on_event(discovery, &crd, true),
        Delivery::Deleted(crd) => on_event(discovery, &crd, false),
        Delivery::Bookmark(_) => {}
    };
    let mut logged = false;
    loop {
        match feed.step(&|_, _| None, &mut deliver).await {
            Report::Watching => {
                logged = false;
                set_complete(discovery, true);
            }
            Report::Failed { fault, .. } => {
                if !std::mem::replace(&mut logged, true) {
                    tracing::info!("cannot watch CRDs, so changes are noticed by polling alone: {fault}");
                }
                set_complete(discovery, false);
            }
            Report::Listed | Report::EndedEarly | Report::Nothing => {}
        }
    }
}

/// Records a CRD's state, and gives its group.
fn note<'a>(groups: &mut BTreeMap<String, Arc<Crds>>, crd: &'a Record, exists: bool) -> Option<&'a str> {
    let (plural, group) = crd.name().split_once('.')?;
    let crds = Arc::make_mut(groups.entry(group.into()).or_default());
    if exists {
        let stamp = CrdStamp {
            uid: crd.uid().into(),
            generation: crd.generation().unwrap_or_default(),
            revision: crd.version_number(),
            terminating: crd.is_deleting(),
        };
        crds.insert(plural.into(), stamp);
    } else {
        crds.remove(plural);
    }
    if crds.is_empty() {
        groups.remove(group);
    }
    Some(group)
}

fn on_event(discovery: &Discovery, crd: &Record, exists: bool) {
    let mut known = discovery.known.lock();
    if let Some(group) = note(&mut known.crds, crd, exists).and_then(|name| known.groups.get(name)?.upgrade())
    {
        known.tell_crds(&group);
        // Becoming Established changes nothing in the metadata, so any event may be the one.
        if !(exists && crd.is_deleting()) {
            group.chase();
        }
    }
}

fn set_complete(discovery: &Discovery, complete: bool) {
    let mut known = discovery.known.lock();
    if known.crds_since.is_some() != complete {
        known.crds_since = complete.then(clock::now);
        if !complete {
            discovery.crd_watch_lost.notify_one();
        }
        for group in &known.groups() {
            known.tell_crds(group);
            if complete {
                group.refresh();
            }
        }
    }
}
