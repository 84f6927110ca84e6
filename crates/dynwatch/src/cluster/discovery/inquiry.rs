//! Gathers evidence about one group: its listing from a server that is well, and consistent reads of its CRDs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use serde_json::Value;

use super::{
    crds,
    listing::{DocumentSource, Listing},
    resource::{items, text},
};
use crate::{
    Kind,
    base::clock,
    cluster::{
        availability::{CrdAnswer, Evidence},
        server::{Fault, Selection, Transport, Witness},
    },
    values::{selector::Fields, standing::Standing},
};

/// Every API server answers these. A 404 for one comes from a gateway that has no backend.
const ALWAYS_SERVED: [&str; 2] = ["/version", "/api/v1"];

#[derive(Debug)]
enum Crd {
    Gone,
    Established { kind: String, served: Vec<String> },
    Unanswered(String),
    Unknowable,
}

#[derive(Debug)]
pub(crate) struct Inquiry {
    pub asked: Instant,
    standing: Standing,
    listing: Listing,
    /// By plural.
    crds: BTreeMap<String, Crd>,
}

pub(super) struct Inquirer {
    pub transport: Arc<Transport>,
    pub witness: Arc<Witness>,
    /// False if the user has turned the CRD watch off.
    pub reads_crds: bool,
}

/// Asks through the witness, and keeps the worst standing of those who have answered.
struct Hearing<'a>(&'a Witness, Mutex<Standing>);

impl Hearing<'_> {
    fn lower(&self, standing: Standing) {
        let mut worst = self.1.lock();
        *worst = standing.max(worst.clone());
    }

    async fn rule_out_gateway(&self, paths: &[&str]) {
        for path in paths {
            if self.get(path).await.is_err_and(|fault| fault.is_not_found()) {
                *self.1.lock() = Standing::Unwell(format!("{path} answers 404, so this is no API server"));
                return;
            }
        }
    }
}

impl DocumentSource for Hearing<'_> {
    async fn get(&self, path: &str) -> Result<Vec<u8>, Fault> {
        let (standing, answer) = self.0.fetch(Transport::get(path, "application/json")?).await;
        self.lower(standing);
        Ok(answer?.into_body())
    }
}

impl Inquirer {
    pub async fn inquire(
        &self,
        group: &str,
        versions: BTreeSet<String>,
        plurals: BTreeSet<String>,
    ) -> Inquiry {
        let (asked, mut crds) = (clock::now(), BTreeMap::new());
        for plural in plurals {
            // A group without a dot cannot hold CRDs.
            let crd = if self.reads_crds && group.contains('.') {
                self.read_crd(&format!("{plural}.{group}")).await
            } else {
                None
            };
            crds.insert(plural, crd.unwrap_or(Crd::Unknowable));
        }
        let hearing = Hearing(&self.witness, Standing::Well.into());
        // Before and after, because a gateway keeps its connections when it finds a backend or loses one.
        hearing.rule_out_gateway(&ALWAYS_SERVED[1..]).await;
        let listing = Listing::fetch(&hearing, &self.transport.skips, group, versions).await;
        hearing.rule_out_gateway(&ALWAYS_SERVED).await;
        Inquiry { asked, standing: hearing.1.into_inner(), listing, crds }
    }

    /// By a list, since that needs no right beyond the CRD watch's. `None` without that right, and for a CRD that is
    /// not established, which says nothing about what is served.
    async fn read_crd(&self, name: &str) -> Option<Crd> {
        let query = crds::query(Selection { fields: Fields::named(name), ..Selection::default() });
        let record = match query.page(&self.transport, 1, "").await {
            Err(fault) if fault.code() == Some(403) => return None,
            Err(fault) => return Some(Crd::Unanswered(format!("its CRD cannot be read: {fault}"))),
            Ok(page) => page.records.into_iter().find(|crd| crd.name() == name),
        };
        let Some(record) = record else { return Some(Crd::Gone) };

        // Not a whole `Value`: a schema can be nested deeper than that may be.
        #[derive(serde::Deserialize)]
        struct CrdVersion {
            name: String,
            served: bool,
        }
        #[derive(serde::Deserialize)]
        struct Spec {
            names: Value,
            versions: Vec<CrdVersion>,
        }
        #[derive(serde::Deserialize)]
        struct StoredCrd {
            spec: Spec,
            #[serde(default)]
            status: Value,
        }
        let StoredCrd { spec, status } = match record.parse() {
            Ok(stored) => stored,
            Err(error) => return Some(Crd::Unanswered(error.to_string())),
        };
        let is_established =
            |condition: &Value| condition["type"] == "Established" && condition["status"] == "True";
        let served = spec.versions.into_iter().filter(|version| version.served).map(|version| version.name);
        let crd = Crd::Established { kind: text(&spec.names["kind"]).into(), served: served.collect() };
        items(&status["conditions"]).any(is_established).then_some(crd)
    }
}

impl Inquiry {
    /// If the group serves nothing, the standing of the server that says so.
    pub fn standing_of_miss(&self) -> Option<&Standing> {
        (self.listing.fault().is_none() && self.listing.resources().next().is_none())
            .then_some(&self.standing)
    }

    pub(super) fn evidence(&self, kind: &Kind) -> Evidence {
        let is_accepted = |version: &String| kind.versions().is_empty() || kind.versions().contains(version);
        let answer = |plural: &String, crd: &Crd| match crd {
            Crd::Gone => CrdAnswer::Gone,
            Crd::Unknowable => CrdAnswer::Unknowable,
            // The plural has been given to another kind.
            Crd::Established { kind: name, .. }
                if ![name, plural].iter().any(|name| name.eq_ignore_ascii_case(kind.name())) =>
            {
                CrdAnswer::Gone
            }
            Crd::Established { served, .. } if served.iter().any(is_accepted) => CrdAnswer::ServesAccepted,
            Crd::Established { .. } => CrdAnswer::ServesNoneAccepted,
            Crd::Unanswered(why) => CrdAnswer::Unanswered(why.clone()),
        };
        let lookup = self.listing.lookup(kind, None);
        Evidence {
            asked: self.asked,
            standing: self.standing.clone(),
            is_served: !lookup.served.is_empty(),
            gap: lookup.gap,
            in_other_versions: lookup.in_other_versions,
            crds: self.crds.iter().map(|(plural, crd)| (plural.clone(), answer(plural, crd))).collect(),
        }
    }
}
