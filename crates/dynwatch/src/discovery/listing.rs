//! One group's resources, from `/apis/GROUP` and `/apis/GROUP/VERSION`.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Instant,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use serde::Deserialize;

use crate::{
    Kind,
    availability::{Crds, Gap, Lookup, Trouble},
    base::{clock, names::check_label, text::some_of},
    server::{Fault, Transport},
    values::served::Served,
};

const TERMINATING_VERBS: [&str; 5] = ["delete", "deletecollection", "get", "list", "watch"];
const MAX_VERSIONS: usize = 64;
pub(crate) const NOT_INSTALLED: &str = "not installed";

#[derive(Debug)]
struct Version {
    name: String,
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

/// One resource's share of a group's fingerprint. Shares are added, so their order does not matter.
pub(super) fn fingerprint(
    version: &str,
    plural: &str,
    kind: &str,
    namespaced: bool,
    verbs: usize,
    categories: &[String],
) -> u64 {
    let mut hasher = DefaultHasher::new();
    (version, plural, kind, namespaced, verbs, categories).hash(&mut hasher);
    hasher.finish()
}

impl Listing {
    /// `wanted` versions are asked for even if the group does not list them yet.
    pub(super) async fn fetch(transport: &Transport, group: &str, wanted: BTreeSet<String>) -> Self {
        let (asked, mut fingerprint) = (clock::now(), 0);
        let versions = match version_names(transport, group, wanted).await {
            Err(fault) => Err(fault),
            Ok(names) => {
                let answers =
                    futures::future::join_all(names.iter().map(|name| resources(transport, group, name)))
                        .await;
                let describe = |(name, answer): (String, Result<Vec<_>, _>)| {
                    let resources =
                        answer.map(|resources| describe(group, &name, &resources, &mut fingerprint));
                    Version { name, resources }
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
        let gap = match (&self.versions, accepted.iter().find_map(|version| version.resources.as_ref().err()))
        {
            (Err(fault), _) => Some(Gap { trouble: trouble(fault), listed: false }),
            (_, Some(fault)) => {
                Some(Gap { trouble: trouble(fault), listed: !matches!(fault, Fault::Broken(_)) })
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
        };
        if lookup.served.is_empty() {
            let others: Vec<&str> =
                versions.iter().filter_map(|version| Some(&*version.find(kind)?.version)).collect();
            (lookup.in_other_versions, lookup.offer) = (!others.is_empty(), self.offer(&others));
            lookup.ruled_out = crds.is_some_and(|(since, crds)| {
                // A CRD's metadata does not give its kind, so each must show in discovery as another.
                let other_kinds = self.resources().filter(|served| !names(served, kind));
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
        let mut named = self.resources.iter().flatten().filter(|served| names(served, kind));
        // One kind's name can be another's plural.
        named.clone().find(|served| served.kind.eq_ignore_ascii_case(kind.name())).or_else(|| named.next())
    }
}

fn names(served: &Served, kind: &Kind) -> bool {
    served.kind.eq_ignore_ascii_case(kind.name()) || served.plural.eq_ignore_ascii_case(kind.name())
}

fn trouble(fault: &Fault) -> Trouble {
    Trouble { forbidden: fault.code() == Some(403), message: format!("discovery failed: {fault}") }
}

async fn version_names(
    transport: &Transport,
    group: &str,
    wanted: BTreeSet<String>,
) -> Result<Vec<String>, Fault> {
    #[derive(Deserialize)]
    struct Named {
        version: String,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ApiGroup {
        preferred_version: Option<Named>,
        versions: Vec<Named>,
    }
    if group.is_empty() {
        return Ok(vec!["v1".into()]);
    }
    let listed = match transport.get_json::<ApiGroup>(&format!("/apis/{group}")).await {
        Ok(group) => group.preferred_version.into_iter().chain(group.versions).take(MAX_VERSIONS).collect(),
        Err(fault) if fault.is_not_found() => Vec::new(),
        Err(fault) => return Err(fault),
    };
    let mut seen = BTreeSet::new();
    let names = listed.into_iter().map(|named| named.version).chain(wanted);
    Ok(names.filter(|name| check_label(name).is_ok() && seen.insert(name.clone())).collect())
}

async fn resources(transport: &Transport, group: &str, version: &str) -> Result<Vec<APIResource>, Fault> {
    // Not k8s-openapi's type, which reads any JSON object as an empty list.
    #[derive(Deserialize)]
    struct ResourceList {
        #[serde(deserialize_with = "Option::deserialize")]
        resources: Option<Vec<APIResource>>,
    }
    let path = if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") };
    match transport.get_json::<ResourceList>(&path).await {
        Err(fault) if fault.is_not_found() => Ok(Vec::new()),
        list => Ok(list?.resources.unwrap_or_default()),
    }
}

fn describe(group: &str, version: &str, resources: &[APIResource], sum: &mut u64) -> Vec<Arc<Served>> {
    let with_status: BTreeSet<&str> =
        resources.iter().filter_map(|resource| resource.name.strip_suffix("/status")).collect();
    // Leaves out subresources, and names that would be unsafe in a URL or in JSON.
    let plain = |resource: &&APIResource| {
        check_label(&resource.name).is_ok() && check_label(&resource.kind.to_ascii_lowercase()).is_ok()
    };
    let describe = |resource: &APIResource| {
        let APIResource { name, kind, namespaced, verbs, .. } = resource;
        let has = |verb: &str| verbs.iter().any(|listed| listed == verb);
        let categories = resource.categories.clone().unwrap_or_default();
        *sum = sum.wrapping_add(fingerprint(version, name, kind, *namespaced, verbs.len(), &categories));
        Arc::new(Served {
            group: group.into(),
            version: version.into(),
            kind: kind.clone(),
            plural: name.clone(),
            namespaced: *namespaced,
            has_status: with_status.contains(name.as_str()),
            watchable: has("list") && has("watch"),
            terminating: verbs.len() == TERMINATING_VERBS.len() && TERMINATING_VERBS.into_iter().all(has),
            categories,
        })
    };
    resources.iter().filter(plain).map(describe).collect()
}
