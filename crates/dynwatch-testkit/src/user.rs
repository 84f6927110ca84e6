//! Users with chosen rights.

use dynwatch_model::Account;
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{Api, Client, Config, api::PostParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Cluster, Error, Result, cluster::Backend, connection::Access, eventually};

const RBAC: &str = "rbac.authorization.k8s.io";

/// A service account, with no rights but discovery until some are granted.
///
/// ```no_run
/// # async fn test(cluster: dynwatch_testkit::Cluster) -> dynwatch_testkit::Result<()> {
/// let user = cluster.user("default", "operator").await?;
/// user.grant(None, "deployments.apps", &["list", "watch"]).await?;
/// // Run your operator with `user.config()`.
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct User {
    cluster: Cluster,
    namespace: String,
    name: String,
    access: Access,
    grants: Mutex<Vec<Grant>>,
}

#[derive(Debug)]
struct Grant {
    binding: Value,
    /// One request that the grant allows, to see when it has taken effect.
    sample: Value,
}

impl Cluster {
    /// Creates a service account in an existing namespace, unless it exists, and logs in as it.
    ///
    /// # Errors
    /// [`Error::Api`] if the account or its token is refused.
    pub async fn user(&self, namespace: &str, name: &str) -> Result<User> {
        let metadata = json!({"namespace": namespace, "name": name});
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
        let access = match &self.backend {
            Backend::Real(_) => self.log_in(namespace, name).await?.into(),
            Backend::InMemory(memory) => {
                memory.0.client(Some(Account { namespace: namespace.into(), name: name.into() })).into()
            }
        };
        Ok(User {
            cluster: self.clone(),
            namespace: namespace.into(),
            name: name.into(),
            access,
            grants: Mutex::default(),
        })
    }

    async fn log_in(&self, namespace: &str, name: &str) -> Result<Config> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client()?, namespace);
        let request = json!({"spec": {"expirationSeconds": 86400}});
        let issued: TokenRequest =
            accounts.create_subresource("token", name, &PostParams::default(), &request).await?;
        let issued = crate::manifest::to_value(&issued)?;
        let token =
            issued["status"]["token"].as_str().ok_or_else(|| Error::Setup("no token issued".into()))?;
        let mut config = self.config();
        config.auth_info.token = Some(token.into());
        config.default_namespace = namespace.into();
        Ok(config)
    }
}

impl User {
    /// Connection settings for this user. The default namespace is the account's.
    ///
    /// # Panics
    /// For a cluster in memory, where a user has only a [client](Self::client).
    #[track_caller]
    pub fn config(&self) -> Config {
        self.access.clone().config()
    }

    /// A client for this user. The default namespace is the account's.
    ///
    /// # Errors
    /// [`Error::Api`] if kube cannot build it.
    pub fn client(&self) -> Result<Client> {
        self.access.clone().try_into()
    }

    /// Allows `verbs` on one resource, in one namespace or (with `None`) in all, and waits until that
    /// has taken effect. `resource` is written `plural.group`, or `plural` for the core group.
    ///
    /// # Errors
    /// [`Error::Api`] if the role is refused; [`Error::TimedOut`] if it does not take effect.
    pub async fn grant(&self, namespace: Option<&str>, resource: &str, verbs: &[&str]) -> Result<()> {
        let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let name = format!("testkit:{}:{}:{:x}", self.namespace, self.name, fastrand::u64(..));
        let head =
            json!({"apiVersion": format!("{RBAC}/v1"), "metadata": {"name": name, "namespace": namespace}});
        let (mut role, mut binding) = (head.clone(), head);
        role["kind"] = kind.into();
        role["rules"] = json!([{"apiGroups": [group], "resources": [plural], "verbs": verbs}]);
        binding["kind"] = format!("{kind}Binding").into();
        binding["roleRef"] = json!({"apiGroup": RBAC, "kind": kind, "name": name});
        binding["subjects"] =
            json!([{"kind": "ServiceAccount", "namespace": self.namespace, "name": self.name}]);
        self.cluster.apply(&role).await?;
        self.cluster.apply(&binding).await?;
        let sample =
            json!({"namespace": namespace, "group": group, "resource": plural, "verb": verbs.last()});
        self.until_allowed(&sample, true).await?;
        self.grants.lock().push(Grant { binding, sample });
        Ok(())
    }

    /// Takes back every grant, and waits until that has taken effect. Open watches go on, as they do in
    /// any cluster; [`Proxy::cut`](crate::Proxy::cut) ends them.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if another role still allows the same.
    pub async fn revoke_all(&self) -> Result<()> {
        let grants = std::mem::take(&mut *self.grants.lock());
        for grant in &grants {
            self.cluster.delete(&grant.binding).await?;
        }
        for grant in &grants {
            self.until_allowed(&grant.sample, false).await?;
        }
        Ok(())
    }

    async fn until_allowed(&self, attributes: &Value, expected: bool) -> Result<()> {
        let client = self.client()?;
        let reviews = kube::core::Request::new("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
        let review = json!({"spec": {"resourceAttributes": attributes}}).to_string();
        eventually(&format!("allowed={expected} for {attributes}"), || async {
            let Ok(request) = reviews.create(&PostParams::default(), review.clone().into()) else {
                return false;
            };
            client.request::<Value>(request).await.is_ok_and(|answer| answer["status"]["allowed"] == expected)
        })
        .await
    }
}
