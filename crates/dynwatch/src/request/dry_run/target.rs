//! What a request's URL is about.

use crate::{Key, values::hiding::is_about_secrets};

/// These subresources take a change of their object, and answer with it.
const PARTS: [&str; 5] = ["status", "approval", "ephemeralcontainers", "finalize", "resize"];

/// What a write to a target does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sort {
    Object,
    Scale,
    Eviction,
    /// An Event, or a question such as an access review. It is no part of a plan.
    Passing,
    /// It may ignore `dryRun`, as `exec` and `proxy` do.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// As in `/apis/apps/v1`.
    api: String,
    pub namespace: String,
    pub plural: String,
    /// Empty for a collection.
    pub name: String,
    pub subresource: String,
}

impl Target {
    /// `None` for what is no resource, such as discovery.
    pub fn parse(path: &str) -> Option<Self> {
        let steps = Vec::from_iter(path.trim_matches('/').split('/'));
        // The server would read such a path as another.
        if steps.iter().any(|step| ["", ".", ".."].contains(step) || step.to_lowercase().contains("%2")) {
            return None;
        }
        let (api, rest) = match steps[0] {
            "api" => steps.split_at_checked(2)?,
            "apis" => steps.split_at_checked(3)?,
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, plural, ..] if !PARTS.contains(plural) => (*namespace, &rest[2..]),
            _ => ("", rest),
        };
        Some(Self {
            api: format!("/{}", api.join("/")),
            namespace: namespace.into(),
            plural: (*rest.first()?).into(),
            name: rest.get(1).copied().unwrap_or_default().into(),
            subresource: rest.get(2..).unwrap_or_default().join("/"),
        })
    }

    pub fn sort(&self) -> Sort {
        let group =
            self.api.strip_prefix("/apis/").and_then(|rest| rest.split('/').next()).unwrap_or_default();
        match (group, self.plural.as_str(), self.subresource.as_str()) {
            ("" | "events.k8s.io", "events", "")
            | ("authentication.k8s.io" | "authorization.k8s.io", _, "") => Sort::Passing,
            // Older servers take `/api/v1/proxy/...` for that subresource.
            (_, "proxy", _) => Sort::Unknown,
            ("", "pods", "eviction") => Sort::Eviction,
            (_, _, "scale") => Sort::Scale,
            (_, _, part) if part.is_empty() || PARTS.contains(&part) => Sort::Object,
            _ => Sort::Unknown,
        }
    }

    pub fn is_secret(&self) -> bool {
        is_about_secrets(&self.collection_path())
    }

    pub fn named(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    pub fn collection_path(&self) -> String {
        match self.namespace.as_str() {
            "" => format!("{}/{}", self.api, self.plural),
            namespace => format!("{}/namespaces/{namespace}/{}", self.api, self.plural),
        }
    }

    pub fn object_path(&self) -> String {
        format!("{}/{}", self.collection_path(), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_honours_a_dry_run_is_known() {
        for (path, sort, object) in [
            ("/api/v1/namespaces/a", Sort::Object, "/api/v1/namespaces/a"),
            ("/api/v1/namespaces/a/finalize", Sort::Object, "/api/v1/namespaces/a"),
            ("/api/v1/namespaces/a/pods/status/status", Sort::Object, "/api/v1/namespaces/a/pods/status"),
            (
                "/apis/apps/v1/namespaces/a/deployments/b/scale",
                Sort::Scale,
                "/apis/apps/v1/namespaces/a/deployments/b",
            ),
            ("/apis/x.io/v1/events/", Sort::Object, "/apis/x.io/v1/events/"),
            ("/api/v1/namespaces/a/events/b", Sort::Passing, "/api/v1/namespaces/a/events/b"),
            ("/api/v1/namespaces/a/pods/b/exec", Sort::Unknown, "/api/v1/namespaces/a/pods/b"),
            ("/api/v1/nodes/a/proxy/status", Sort::Unknown, "/api/v1/nodes/a"),
        ] {
            let target = Target::parse(path).unwrap();
            assert_eq!((target.sort(), target.object_path().as_str()), (sort, object), "{path}");
        }
        for path in ["", "/", "/readyz", "/api/v1", "/apis/a/v1", "/api/v1/nodes/a%2Fproxy", "/api/v1/a/../b"]
        {
            assert_eq!(Target::parse(path), None, "{path}");
        }
    }
}
