use kube::Resource;

use crate::Kind;

/// A kind as the server serves it in one version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Served {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
    pub has_status: bool,
    pub watchable: bool,
    /// Discovery shows the verbs of a CRD that is being deleted.
    pub terminating: bool,
    pub categories: Vec<String>,
}

impl Served {
    pub fn api_version(&self) -> String {
        kube::core::api_version_from_group_version((&self.group).into(), (&self.version).into()).into()
    }

    /// `plural.group`, as RBAC messages and kubectl write it.
    pub fn resource(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }

    /// The collection's URL path; `namespace` is `""` for all.
    pub fn path(&self, namespace: &str) -> String {
        let resource = kube::core::ApiResource {
            group: self.group.clone(),
            version: self.version.clone(),
            api_version: self.api_version(),
            kind: self.kind.clone(),
            plural: self.plural.clone(),
        };
        let namespace = Some(namespace).filter(|namespace| self.namespaced && !namespace.is_empty());
        kube::core::DynamicObject::url_path(&resource, namespace)
    }

    /// By its kind or its plural, in whatever version.
    pub fn is_named_by(&self, kind: &Kind) -> bool {
        self.group == kind.group()
            && [&self.kind, &self.plural].iter().any(|name| name.eq_ignore_ascii_case(kind.name()))
    }

    /// A 404 on one of two such says nothing about the other.
    pub fn same_endpoint(&self, other: &Self) -> bool {
        (&self.version, &self.plural) == (&other.version, &other.plural)
    }
}
