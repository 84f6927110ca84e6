//! One group's resources, from `/apis/GROUP` and `/apis/GROUP/VERSION`.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use serde_json::Value;

use super::resource::{Resource, items, text};
use crate::{
    Kind,
    base::{
        clock,
        names::check_label,
        skips::{Skipped, Skips},
        text::some_of,
    },
    cluster::{
        availability::{Crds, Gap, Lookup, Trouble},
        server::{Fault, Transport},
    },
    values::served::Served,
};

const MAX_VERSIONS: usize = 64;
pub(crate) const NOT_INSTALLED: &str = "not installed";

/// Gets a discovery document, from any server or from one that is well.
pub(super) trait DocumentSource: Sync {
    fn get(&self, path: &str) -> impl Future<Output = Result<Vec<u8>, Fault>> + Send;
}

impl DocumentSource for Transport {
    async fn get(&self, path: &str) -> Result<Vec<u8>, Fault> {
        Ok(self.fetch(Transport::get(path, "application/json")?).await?.into_body())
    }
}

#[derive(Debug)]
struct Version {
    name: String,
    /// The group's document names it. Otherwise it was asked for only because a watch wants it.
    is_listed: bool,
    /// Empty after a 404.
    resources: Result<Vec<Arc<Served>>, Fault>,
}

#[derive(Debug)]
pub(crate) struct Listing {
    pub(super) asked: Instant,
    answered: Instant,
    /// The server's preferred version first.
    versions: Result<Vec<Version>, Fault>,
    /// Comparable with the poll's, to tell when this is out of date.
    pub(super) fingerprint: u64,
}

impl Listing {
    /// `wanted` versions are asked for even if the group does not list them yet.
    pub(super) async fn fetch(
        server: &impl DocumentSource,
        skips: &Skips,
        group: &str,
        wanted: BTreeSet<String>,
    ) -> Self {
        let (asked, mut fingerprint) = (clock::now(), 0);
        let versions = match version_names(server, group, wanted).await {
            Err(fault) => Err(fault),
            Ok(names) => {
                let answers =
                    futures::future::join_all(names.iter().map(|(name, _)| resources(server, group, name)))
                        .await;
                let describe = |((name, is_listed), answer): ((String, bool), Result<Value, _>)| {
                    let resources =
                        answer.map(|entries| describe(group, &name, &entries, skips, &mut fingerprint));
                    Version { name, is_listed, resources }
                };
                Ok(names.into_iter().zip(answers).map(describe).collect())
            }
        };
        Self { asked, answered: clock::now(), versions, fingerprint }
    }

    pub fn fault(&self) -> Option<&Fault> {
        match &self.versions {
            Ok(versions) => versions.iter().find_map(|version| version.resources.as_ref().err()),
            Err(fault) => Some(fault),
        }
    }

    pub fn resources(&self) -> impl Iterator<Item = &Arc<Served>> {
        self.versions.iter().flatten().flat_map(|version| version.resources.iter().flatten())
    }

    pub(super) fn plurals(&self) -> BTreeSet<&str> {
        self.resources().map(|served| served.plural.as_str()).collect()
    }

    /// In whatever version.
    pub(super) fn plural_of(&self, kind: &Kind) -> Option<String> {
        self.versions.iter().flatten().find_map(|version| Some(version.find(kind)?.plural.clone()))
    }

    pub(super) fn lookup(&self, kind: &Kind, crds: Option<&(Instant, Arc<Crds>)>) -> Lookup {
        let versions = self.versions.as_deref().unwrap_or_default();
        let accepted: Vec<&Version> = match kind.versions() {
            [] => versions.iter().collect(),
            names => names
                .iter()
                .filter_map(|name| versions.iter().find(|version| version.name == *name))
                .collect(),
        };
        let (served, unwatchable): (Vec<_>, Vec<_>) = accepted
            .iter()
            .filter_map(|version| version.find(kind))
            .cloned()
            .partition(|served| served.watchable);
        let failed =
            accepted.iter().find_map(|version| Some((version.is_listed, version.resources.as_ref().err()?)));
        let gap = match (&self.versions, failed) {
            (Err(fault), _) => Some(Gap { trouble: trouble(fault), listed: false }),
            (_, Some((is_listed, fault))) => {
                let listed = is_listed && !matches!(fault, Fault::Broken(..)) && !fault.is_throttling();
                Some(Gap { trouble: trouble(fault), listed })
            }
            _ => unwatchable.first().map(|served| {
                let message = format!("the API server cannot list and watch {}", served.resource());
                Gap { trouble: Trouble { forbidden: false, message }, listed: true }
            }),
        };
        let mut lookup = Lookup {
            asked: self.asked,
            answered: self.answered,
            served,
            gap,
            offer: String::new(),
            in_other_versions: false,
            ruled_out: false,
            crds: crds.map(|(_, crds)| crds.clone()),
            evidence: None,
        };
        if lookup.served.is_empty() {
            let others: Vec<&str> =
                versions.iter().filter_map(|version| Some(&*version.find(kind)?.version)).collect();
            (lookup.in_other_versions, lookup.offer) = (!others.is_empty(), self.offer(&others));
            lookup.ruled_out = crds.is_some_and(|(since, crds)| {
                // A CRD's metadata does not give its kind, so each must show in discovery as another.
                let other_kinds = self.resources().filter(|served| !served.is_named_by(kind));
                let other_kinds: BTreeSet<&String> = other_kinds.map(|served| &served.plural).collect();
                *since <= self.asked && crds.keys().all(|plural| other_kinds.contains(plural))
            });
        }
        lookup
    }

    fn offer(&self, other_versions: &[&str]) -> String {
        let kinds: BTreeSet<String> = self.resources().map(|served| served.kind.clone()).collect();
        if !other_versions.is_empty() {
            format!("version mismatch: it is served only as {}", other_versions.join(", "))
        } else if kinds.is_empty() {
            NOT_INSTALLED.into()
        } else {
            let kinds = some_of(&Vec::from_iter(kinds), 30, ", ");
            format!("{NOT_INSTALLED}, or misspelled: the group serves only {kinds}")
        }
    }
}

impl Version {
    fn find(&self, kind: &Kind) -> Option<&Arc<Served>> {
        let named = self.resources.iter().flatten().filter(|served| served.is_named_by(kind));
        // OpenShift serves Templates by two resources, and the first can only be created. And one kind's name can be
        // another's plural.
        named.min_by_key(|served| (!served.watchable, !served.kind.eq_ignore_ascii_case(kind.name())))
    }
}

fn trouble(fault: &Fault) -> Trouble {
    Trouble { forbidden: fault.code() == Some(403), message: format!("discovery failed: {fault}") }
}

/// Any JSON object would otherwise pass for an empty document.
async fn document(server: &impl DocumentSource, path: &str, field: &str) -> Result<Value, Fault> {
    let document: Value = Transport::json(&server.get(path).await?)?;
    match document.get(field) {
        Some(Value::Array(_) | Value::Null) => Ok(document),
        _ => Err(Fault::Malformed(format!("{path} has no list of {field}"))),
    }
}

/// Each name, with whether the group lists it.
async fn version_names(
    server: &impl DocumentSource,
    group: &str,
    wanted: BTreeSet<String>,
) -> Result<Vec<(String, bool)>, Fault> {
    if group.is_empty() {
        return Ok(vec![("v1".into(), false)]);
    }
    let group = match document(server, &format!("/apis/{group}"), "versions").await {
        Err(fault) if fault.is_not_found() => Value::Null,
        group => group?,
    };
    let listed = [&group["preferredVersion"]].into_iter().chain(items(&group["versions"])).take(MAX_VERSIONS);
    let names = listed
        .map(|entry| (text(&entry["version"]).to_owned(), true))
        .chain(wanted.into_iter().map(|name| (name, false)));
    let mut seen = BTreeSet::new();
    Ok(names.filter(|(name, _)| check_label(name).is_ok() && seen.insert(name.clone())).collect())
}

async fn resources(server: &impl DocumentSource, group: &str, version: &str) -> Result<Value, Fault> {
    let path = if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") };
    match document(server, &path, "resources").await {
        // Every API server has the core group, so a 404 for that comes from something else.
        Err(fault) if fault.is_not_found() && !group.is_empty() => Ok(Value::Null),
        list => Ok(list?["resources"].take()),
    }
}

fn describe(group: &str, version: &str, entries: &Value, skips: &Skips, sum: &mut u64) -> Vec<Arc<Served>> {
    let resources = Vec::from_iter(items(entries).map(Resource::of_group));
    let odd = resources.iter().filter(|resource| resource.is_odd()).count();
    skips.note(Skipped::DiscoveryEntry, odd, || {
        format!("leaving out entries without a usable name or kind in {group}/{version}")
    });
    let with_status: BTreeSet<&str> =
        resources.iter().filter_map(|resource| resource.plural.strip_suffix("/status")).collect();
    let describe = |resource: &Resource<'_>| {
        *sum = sum.wrapping_add(resource.fingerprint(version));
        Arc::new(Served {
            group: group.into(),
            version: version.into(),
            kind: resource.kind.into(),
            plural: resource.plural.into(),
            namespaced: resource.namespaced,
            has_status: with_status.contains(resource.plural),
            watchable: resource.is_watchable(),
            terminating: resource.is_terminating(),
            categories: resource.categories.iter().map(ToString::to_string).collect(),
        })
    };
    resources.iter().filter(|resource| resource.is_plain()).map(describe).collect()
}
