//! A catalog's discovery documents.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use crate::{Answer, Catalog, Kind, Request, kind::sort_versions};

const SUBRESOURCE_VERBS: [&str; 3] = ["get", "patch", "update"];

impl Catalog {
    /// Answers a request whose path names no resource.
    pub fn discover(&self, request: &Request) -> Answer {
        let is_aggregated = request.accept.contains("as=APIGroupDiscoveryList");
        let named_groups = || self.groups().into_iter().filter(|group| !group.is_empty());
        let document = match request.uri.path().trim_end_matches('/') {
            "/apis" if request.known_etag == self.etag => return Answer { code: 304, body: "".into() },
            "/apis" if is_aggregated => Some(self.aggregated(named_groups())),
            "/apis" => {
                let groups = Vec::from_iter(named_groups().filter_map(|group| self.group(group)));
                Some(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups}))
            }
            "/api" if is_aggregated => Some(self.aggregated([""].into_iter())),
            "/api" => {
                Some(json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}))
            }
            "/version" => Some(json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0+in-memory"})),
            "/api/v1" => self.resources("", "v1").or(Some(json!({"resources": []}))),
            _ if request.version.is_empty() => self.group(&request.group),
            _ => self.resources(&request.group, &request.version),
        };
        document.map_or_else(Answer::no_such_path, Answer::ok)
    }

    fn groups(&self) -> BTreeSet<&str> {
        self.kinds.iter().filter(|kind| !kind.versions.is_empty()).map(|kind| kind.group.as_str()).collect()
    }

    fn versions(&self, group: &str) -> Vec<&String> {
        let kinds = self.kinds.iter().filter(|kind| kind.group == group);
        let mut versions = Vec::from_iter(BTreeSet::from_iter(kinds.flat_map(|kind| &kind.versions)));
        sort_versions(&mut versions);
        versions
    }

    fn served<'a>(&'a self, group: &'a str, version: &'a str) -> impl Iterator<Item = &'a Arc<Kind>> {
        self.kinds.iter().filter(move |kind| kind.group == group && kind.serves(version))
    }

    fn aggregated<'a>(&self, groups: impl Iterator<Item = &'a str>) -> Value {
        let version = |group: &str, version: &str| {
            let resource = |kind: &Arc<Kind>| {
                let subresources = kind.shape(version).subresources.into_iter();
                let subresources =
                    subresources.map(|name| json!({"subresource": name, "verbs": SUBRESOURCE_VERBS}));
                json!({
                    "resource": kind.plural, "responseKind": {"group": group, "version": version, "kind": kind.name},
                    "scope": if kind.is_namespaced { "Namespaced" } else { "Cluster" },
                    "verbs": kind.verbs, "categories": kind.categories, "subresources": Value::from_iter(subresources),
                })
            };
            let mut entry = json!({"version": version, "freshness": "Current"});
            entry["resources"] = self.served(group, version).map(resource).collect();
            entry
        };
        let group = |group: &str| {
            let mut entry = json!({"metadata": {"name": group}});
            entry["versions"] = self.versions(group).into_iter().map(|name| version(group, name)).collect();
            entry
        };
        let mut list = json!({"apiVersion": "apidiscovery.k8s.io/v2", "kind": "APIGroupDiscoveryList"});
        list["items"] = groups.map(group).collect();
        list
    }

    fn group(&self, group: &str) -> Option<Value> {
        let entry = |version| json!({"groupVersion": format!("{group}/{version}"), "version": version});
        let versions = Vec::from_iter(self.versions(group).into_iter().map(entry));
        Some(json!({"name": group, "preferredVersion": versions.first()?, "versions": versions}))
    }

    fn resources(&self, group: &str, version: &str) -> Option<Value> {
        let mut resources = Vec::new();
        for kind in self.served(group, version) {
            resources.push(json!({
                "name": kind.plural, "kind": kind.name, "namespaced": kind.is_namespaced,
                "verbs": kind.verbs, "categories": kind.categories,
            }));
            for subresource in kind.shape(version).subresources {
                resources.push(json!({
                    "name": format!("{}/{subresource}", kind.plural), "namespaced": kind.is_namespaced,
                    "kind": if subresource == "scale" { "Scale" } else { &kind.name }, "verbs": SUBRESOURCE_VERBS,
                }));
            }
        }
        let mut list = json!({"groupVersion": self.served(group, version).next()?.api_version(version)});
        list["resources"] = resources.into();
        Some(list)
    }
}
