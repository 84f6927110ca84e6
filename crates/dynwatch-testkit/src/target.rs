//! Which object a request is about.

use std::fmt;

pub(crate) const CRDS: &str = "customresourcedefinitions.apiextensions.k8s.io";
pub(crate) const LEASES: &str = "leases.coordination.k8s.io";
pub(crate) const NAMESPACES: &str = "namespaces";

/// An object, whatever its version. Without a name it is a collection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id {
    /// As `deployments.apps`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

impl Id {
    /// Leases and Events differ from run to run by their nature.
    pub fn is_compared(&self) -> bool {
        !matches!(self.resource.as_str(), LEASES | "events" | "events.events.k8s.io")
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.namespace.as_str(), self.name.as_str()) {
            ("", "") => f.write_str(&self.resource),
            (namespace, "") => write!(f, "{} in {namespace}", self.resource),
            ("", name) => write!(f, "{} {name}", self.resource),
            (namespace, name) => write!(f, "{} {namespace}/{name}", self.resource),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Target {
    pub id: Id,
    /// The path of the collection.
    pub collection: String,
    pub subresource: String,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.subresource.is_empty() { "" } else { "/" };
        write!(f, "{}{slash}{}", self.id, self.subresource)
    }
}

impl Target {
    /// `None` for a path that names no resource, as in discovery.
    pub fn of(path: &str) -> Option<Self> {
        let parts = Vec::from_iter(path.split('/'));
        let (group, rest) = match &parts[..] {
            ["", "api", _, rest @ ..] => (None, rest),
            ["", "apis", group, _, rest @ ..] => (Some(group), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            [NAMESPACES, namespace, inside @ ..] if !matches!(inside, [] | ["status" | "finalize"]) => {
                (*namespace, inside)
            }
            _ => ("", rest),
        };
        let (plural, rest) = rest.split_first()?;
        let id = Id {
            resource: group.map_or(plural.to_string(), |group| format!("{plural}.{group}")),
            namespace: namespace.into(),
            name: rest.first().copied().unwrap_or_default().into(),
        };
        let (collection, subresource) = (parts[..parts.len() - rest.len()].join("/"), rest.get(1).copied());
        Some(Self { id, collection, subresource: subresource.unwrap_or_default().into() })
    }

    pub fn object_path(&self) -> String {
        format!("{}/{}", self.collection, self.id.name)
    }
}
