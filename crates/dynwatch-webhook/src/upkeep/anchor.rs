//! The owner of the webhook configurations, by which they go with the operator.
//!
//! An object with several owners stays until the last has gone, and either of two deletions must be enough. So they form a
//! chain: the namespace owns the ClusterRole that has the rights on the configurations, and that owns those.

use dynwatch::{
    __private::{Host, Remote, is_denied, metadata_patch_of},
    Error, Key,
};
use k8s_openapi::api::{core::v1::Namespace, rbac::v1::ClusterRole};
use serde_json::{Value, json};

pub(crate) struct Anchor {
    host: Host,
    namespace: (Remote, Key),
    role: (Remote, Key),
}

/// Whether the object is for us to give an owner: it has none, or only an earlier anchor.
pub(super) fn is_loose(object: &Value) -> bool {
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    owners.all(|owner| owner["kind"] == "Namespace" || owner["kind"] == "ClusterRole")
}

/// Argo CD does not delete an object that has an owner with its application. Helm charts use the last label too.
fn is_tracked_by_argo(object: &Value) -> bool {
    let (annotations, labels) = (&object["metadata"]["annotations"], &object["metadata"]["labels"]);
    annotations["argocd.argoproj.io/tracking-id"].is_string()
        || labels["argocd.argoproj.io/instance"].is_string()
        || (labels["app.kubernetes.io/instance"].is_string()
            && annotations["meta.helm.sh/release-name"].is_null())
}

fn as_owners(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}])
}

impl Anchor {
    /// It adds its own rights to the derived role.
    pub fn new(host: &Host) -> Self {
        let role = format!("{}-webhooks.{}", host.name(), host.namespace());
        let anchor = Self {
            host: host.clone(),
            namespace: (host.remote::<Namespace>(), Key::new("", host.namespace())),
            role: (host.remote::<ClusterRole>(), Key::new("", &role)),
        };
        anchor.allow(&anchor.namespace.0, &anchor.namespace.1, &["get"]);
        anchor.allow(&anchor.role.0, &anchor.role.1, &["get", "patch", "delete"]);
        anchor
    }

    /// The right goes with the configurations, so that no replica makes them again as it ends.
    pub fn allow(&self, remote: &Remote, key: &Key, verbs: &[&'static str]) {
        self.host.allow_in_role(self.role.1.name(), remote, key, verbs);
    }

    /// A role that is written by hand may lack these rights, which must not stop the webhooks.
    pub(super) fn bear<T>(&self, answer: Result<T, Error>) -> Result<Option<T>, Error> {
        match answer {
            Err(error) if is_denied(&error) => {
                self.host.skipped(format!("the webhook configurations may outlive the operator: {error}"));
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// The `ownerReferences` for a configuration.
    pub(super) async fn owners(&self) -> Result<Option<Value>, Error> {
        let [(namespaces, home), (roles, name)] = [&self.namespace, &self.role];
        let namespace = self.bear(namespaces.get(home).await)?.flatten().as_ref().map(as_owners);
        let role = match self.bear(roles.get(name).await)? {
            Some(Some(role)) => role,
            Some(None) => {
                let why = format!("there is no ClusterRole {}", name.name());
                self.host.skipped(format!("the webhook configurations may outlive the operator: {why}"));
                return Ok(namespace);
            }
            None => return Ok(namespace),
        };
        let is_ours_to_tie = is_loose(&role) && !is_tracked_by_argo(&role);
        if let Some(owners) =
            namespace.filter(|owners| is_ours_to_tie && role["metadata"]["ownerReferences"] != *owners)
        {
            self.bear(
                roles
                    .merge(name, &metadata_patch_of(&role["metadata"], json!({"ownerReferences": owners})))
                    .await,
            )?;
        }
        Ok(Some(as_owners(&role)))
    }
}
