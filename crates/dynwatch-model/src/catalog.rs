//! The kinds that one server holds in memory, and its discovery documents.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde_json::{Value, json};

use super::{Answer, Etcd, Request, is_deleting, items, text, uid};

pub const CRDS: &str = "customresourcedefinitions";
pub const LEASES: &str = "leases";
const VERBS: [&str; 8] = ["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"];
const TERMINATING_VERBS: [&str; 5] = ["delete", "deletecollection", "get", "list", "watch"];

#[derive(Clone, Debug, Default)]
pub struct Kind {
    pub group: String,
    pub plural: String,
    pub name: String,
    /// The served ones, best first.
    pub versions: Vec<String>,
    pub is_custom: bool,
    pub is_terminating: bool,
    /// The CRD's UID and generation. A server ends the kind's watches when they change.
    pub definition: (String, u64),
    /// The value of `defaulted` in the schema. Objects are read with it, and no event tells when it changes.
    pub default: Value,
    /// The revision at which the server built its cache of the kind. No watch can begin earlier.
    pub cached_since: u64,
}

impl Kind {
    fn built_in(group: &str, plural: &str, name: &str) -> Self {
        let versions = vec!["v1".into()];
        Self { group: group.into(), plural: plural.into(), name: name.into(), versions, ..Self::default() }
    }

    fn of(crd: &Value) -> Self {
        let (spec, versions) = (&crd["spec"], items(&crd["spec"]["versions"]));
        let served = versions.iter().filter(|version| version["served"] == true);
        let served = BTreeSet::from_iter(served.map(|version| text(&version["name"]).to_owned()));
        Self {
            group: text(&spec["group"]).into(),
            plural: text(&spec["names"]["plural"]).into(),
            name: text(&spec["names"]["kind"]).into(),
            versions: served.into_iter().rev().collect(),
            is_custom: true,
            is_terminating: is_deleting(crd),
            definition: (uid(crd).into(), crd["metadata"]["generation"].as_u64().unwrap_or_default()),
            default: spec["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["defaulted"]["default"]
                .clone(),
            cached_since: 0,
        }
    }

    pub fn serves(&self, version: &str) -> bool {
        self.versions.iter().any(|served| served == version)
    }

    pub fn api_version(&self, version: &str) -> String {
        if self.group.is_empty() { version.into() } else { format!("{}/{version}", self.group) }
    }

    /// A stored object as a client of `version` gets it.
    pub fn show(&self, stored: &Value, version: &str, metadata_only: bool) -> Value {
        if metadata_only {
            let metadata = &stored["metadata"];
            return json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata});
        }
        let mut object = stored.clone();
        (object["apiVersion"], object["kind"]) = (self.api_version(version).into(), self.name.clone().into());
        if !self.default.is_null() {
            object["defaulted"] = self.default.clone();
        }
        object
    }

    fn verbs(&self) -> &[&str] {
        if self.is_terminating { &TERMINATING_VERBS } else { &VERBS }
    }
}

pub struct Catalog {
    kinds: Vec<Arc<Kind>>,
    /// Like a real one, it is the same again when discovery is.
    pub etag: String,
}

impl Catalog {
    /// Kinds that are as in the catalog `before` keep their caches. Without one, the caches reach back to the start.
    pub fn read(etcd: &Etcd, before: Option<&Self>) -> Self {
        let built_in = [
            Kind::built_in("apiextensions.k8s.io", CRDS, "CustomResourceDefinition"),
            Kind::built_in("coordination.k8s.io", LEASES, "Lease"),
            Kind::built_in("events.k8s.io", "events", "Event"),
        ];
        let with_cache = |mut kind: Kind| {
            if let Some(before) = before {
                let same = before.kind(&kind.plural).filter(|same| same.definition == kind.definition);
                kind.cached_since = same.map_or(etcd.revision, |same| same.cached_since);
            }
            Arc::new(kind)
        };
        Self::new(
            built_in.into_iter().chain(etcd.of(CRDS).map(|(_, crd)| Kind::of(crd))).map(with_cache).collect(),
        )
    }

    pub fn new(kinds: Vec<Arc<Kind>>) -> Self {
        let mut hasher = DefaultHasher::new();
        kinds.iter().for_each(|kind| (&kind.plural, &kind.versions, kind.is_terminating).hash(&mut hasher));
        Self { kinds, etag: format!("\"{:x}\"", hasher.finish()) }
    }

    pub fn without_custom_kinds(&self) -> Self {
        Self::new(self.kinds.iter().filter(|kind| !kind.is_custom).cloned().collect())
    }

    pub fn kind(&self, plural: &str) -> Option<&Arc<Kind>> {
        self.kinds.iter().find(|kind| kind.plural == plural)
    }

    pub fn find(&self, request: &Request) -> Result<&Arc<Kind>, Answer> {
        let kind = self.kind(&request.plural);
        kind.filter(|kind| kind.group == request.group && kind.serves(&request.version))
            .ok_or_else(Answer::no_such_path)
    }

    fn versions(&self, group: &str) -> Vec<&String> {
        let kinds = self.kinds.iter().filter(|kind| kind.group == group);
        BTreeSet::from_iter(kinds.flat_map(|kind| &kind.versions)).into_iter().rev().collect()
    }

    fn served<'a>(&'a self, group: &'a str, version: &'a str) -> impl Iterator<Item = &'a Arc<Kind>> {
        self.kinds.iter().filter(move |kind| kind.group == group && kind.serves(version))
    }

    /// Answers a request whose path names no resource.
    pub fn discover(&self, request: &Request) -> Answer {
        let document = match request.uri.path() {
            "/apis" if request.known_etag == self.etag => return Answer { code: 304, body: "".into() },
            "/apis" => Some(self.all_groups()),
            "/version" => Some(json!({})),
            "/api/v1" => self.resources("", "v1").or(Some(json!({"resources": []}))),
            _ if request.version.is_empty() => self.group(&request.group),
            _ => self.resources(&request.group, &request.version),
        };
        document.map_or_else(Answer::no_such_path, Answer::ok)
    }

    fn all_groups(&self) -> Value {
        let resource = |kind: &Arc<Kind>| {
            let scope = if kind.plural == CRDS { "Cluster" } else { "Namespaced" };
            json!({"resource": kind.plural, "responseKind": {"kind": kind.name}, "scope": scope, "verbs": kind.verbs()})
        };
        let group = |group: &String| {
            let version = |version: &String| {
                let resources = Vec::from_iter(self.served(group, version).map(resource));
                json!({"version": version, "freshness": "Current", "resources": resources})
            };
            json!({"metadata": {"name": group}, "versions": Vec::from_iter(self.versions(group).into_iter().map(version))})
        };
        let groups = self
            .kinds
            .iter()
            .filter(|kind| !kind.versions.is_empty() && !kind.group.is_empty())
            .map(|kind| &kind.group);
        json!({"items": Vec::from_iter(BTreeSet::from_iter(groups).into_iter().map(group))})
    }

    fn group(&self, group: &str) -> Option<Value> {
        let versions =
            Vec::from_iter(self.versions(group).into_iter().map(|version| json!({"version": version})));
        Some(json!({"preferredVersion": versions.first()?, "versions": versions}))
    }

    fn resources(&self, group: &str, version: &str) -> Option<Value> {
        let mut resources = Vec::new();
        for kind in self.served(group, version) {
            let entry = |name: &str, verbs: &[&str]| json!({"name": name, "kind": kind.name, "namespaced": kind.plural != CRDS, "verbs": verbs});
            resources.push(entry(&kind.plural, kind.verbs()));
            if kind.is_custom {
                resources.push(entry(&format!("{}/status", kind.plural), &["get", "patch", "update"]));
            }
        }
        (!resources.is_empty()).then(|| json!({"resources": resources}))
    }
}
