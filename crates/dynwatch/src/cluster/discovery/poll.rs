//! Polls all named groups with one conditional request.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, StatusCode, header};
use kube::core::discovery::v2::ACCEPT_AGGREGATED_DISCOVERY_V2;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::time::MissedTickBehavior;

use super::{
    Discovery,
    resource::{Resource, items, text},
};
use crate::{
    base::{clock, names::check_subdomain, text::without_values},
    cluster::server::{Fault, Transport},
};

/// Between polls of another cluster while its CRDs are watched. They are then only for aggregated APIs.
const RESTING: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
struct Summary {
    /// `None` when the poll does not describe the group: an old server, or a dead aggregated API.
    fingerprint: Option<u64>,
    categories: BTreeSet<String>,
}

/// The named groups that the server lists.
#[derive(Debug, PartialEq)]
pub(crate) struct Catalog(BTreeMap<String, Summary>);

impl Catalog {
    /// The groups that have, or may have, a kind in `category`.
    pub fn groups_with<'a>(&'a self, category: &'a str) -> impl Iterator<Item = &'a str> {
        let may_have =
            move |summary: &Summary| summary.fingerprint.is_none() || summary.categories.contains(category);
        self.0.iter().filter(move |(_, summary)| may_have(summary)).map(|(name, _)| name.as_str())
    }

    fn fingerprint(&self, group: &str) -> Option<u64> {
        self.0.get(group).map_or(Some(0), |summary| summary.fingerprint)
    }

    fn parse(body: &[u8]) -> Result<Self, Fault> {
        // Group by group, so that a large document is never in memory as a whole `Value`.
        #[derive(Deserialize)]
        struct Document<'a> {
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
            groups: Option<Vec<&'a RawValue>>,
        }
        let malformed = |why: String| Fault::Malformed(format!("not a list of API groups: {why}"));
        let Document { items, groups } =
            serde_json::from_slice(body).map_err(|error| malformed(without_values(&error)))?;
        let summarise = if items.is_some() { summarise } else { name_alone };
        let groups = items.or(groups).ok_or_else(|| malformed("it has no items".into()))?.into_iter();
        let groups = groups.map(|group| summarise(&serde_json::from_str(group.get()).unwrap_or_default()));
        Ok(Self(groups.filter(|(name, _)| check_subdomain(name).is_ok()).collect()))
    }
}

/// From a server without aggregated discovery.
fn name_alone(group: &Value) -> (String, Summary) {
    (text(&group["name"]).into(), Summary { fingerprint: None, categories: BTreeSet::new() })
}

fn summarise(group: &Value) -> (String, Summary) {
    let mut summary = Summary { fingerprint: Some(0), categories: BTreeSet::new() };
    for version in items(&group["versions"]) {
        summary.fingerprint.take_if(|_| version["freshness"] == "Stale");
        for resource in items(&version["resources"]).map(Resource::of_poll).filter(Resource::is_plain) {
            let share = resource.fingerprint(text(&version["version"]));
            summary.fingerprint = summary.fingerprint.map(|sum| sum.wrapping_add(share));
            summary.categories.extend(resource.categories.into_iter().map(String::from));
        }
    }
    (text(&group["metadata"]["name"]).into(), summary)
}

struct Polled {
    etag: Option<HeaderValue>,
    catalog: Arc<Catalog>,
}

async fn poll(transport: &Transport, last: Option<Polled>) -> Result<Polled, Fault> {
    let mut request = Transport::get("/apis", ACCEPT_AGGREGATED_DISCOVERY_V2)?;
    request
        .headers_mut()
        .extend(last.as_ref().and_then(|last| Some((header::IF_NONE_MATCH, last.etag.clone()?))));
    let response = transport.fetch(request).await?;
    match last {
        Some(last) if response.status() == StatusCode::NOT_MODIFIED => Ok(last),
        _ => Ok(Polled {
            etag: response.headers().get(header::ETAG).cloned(),
            catalog: Catalog::parse(response.body())?.into(),
        }),
    }
}

pub(super) async fn run(discovery: Arc<Discovery>) {
    let mut ticks = tokio::time::interval(discovery.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last = None;
    loop {
        ticks.tick().await;
        discovery.transport.reach.asking(clock::now());
        let polled = Box::pin(poll(&discovery.transport, last.take())).await;
        let is_outage = polled.as_ref().is_err_and(|fault| {
            matches!(fault, Fault::Broken(..)) || fault.code() >= Some(500) || fault.is_not_found()
        });
        discovery.transport.reach.answered(!is_outage, clock::now());
        let catalog = polled.as_ref().map(|polled| polled.catalog.clone()).map_err(Clone::clone);
        // After a failed poll each group is asked by itself, unless that would only add to an outage or an overload.
        if !matches!(&catalog, Err(fault) if matches!(fault, Fault::Broken(..)) || fault.is_throttling()) {
            // Compared on every poll, changed or not: behind a load balancer, the last answer about a
            // group may have come from a server that lagged.
            let groups = discovery.known.lock().groups();
            for group in groups.iter().filter(|group| !group.name().is_empty()) {
                group.refresh_unless(
                    catalog.as_ref().ok().and_then(|catalog| catalog.fingerprint(group.name())),
                );
            }
        }
        discovery.catalog.edit_if(|published| {
            let stands = match (&*published, &catalog) {
                (Some(Ok(old)), Ok(new)) => Arc::ptr_eq(old, new) || old == new,
                (Some(Ok(_)), Err(_)) => true,
                _ => false,
            };
            if !stands {
                *published = Some(catalog);
            }
            !stands
        });
        match polled {
            Ok(polled) => last = Some(polled),
            Err(fault) => tokio::time::sleep(fault.retry_after()).await,
        }
        let may_rest = discovery.transport.passport.is_some() && discovery.known.lock().crds_since.is_some();
        if may_rest && last.is_some() {
            let _ = tokio::time::timeout(RESTING, discovery.crd_watch_lost.notified()).await;
        }
    }
}
