//! Shows a write to `/scale` as the update of the whole object that it is. The server sends only the number.

use dynwatch::{
    __private::{Host, Remote, namespace},
    Key,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::ApiResource;
use serde_json::Value;

use super::Rule;
use crate::refusal::{Reason, Refusal};

/// Kubernetes' own groups of this form have no kind with a scale. Others can belong to CRDs, as Gateway API's does.
const BUILT_IN: [&str; 17] = [
    "admissionregistration.k8s.io",
    "apiextensions.k8s.io",
    "apiregistration.k8s.io",
    "authentication.k8s.io",
    "authorization.k8s.io",
    "certificates.k8s.io",
    "coordination.k8s.io",
    "discovery.k8s.io",
    "events.k8s.io",
    "flowcontrol.apiserver.k8s.io",
    "internal.apiserver.k8s.io",
    "networking.k8s.io",
    "node.k8s.io",
    "rbac.authorization.k8s.io",
    "resource.k8s.io",
    "scheduling.k8s.io",
    "storage.k8s.io",
];
/// Where built-in kinds have the number.
const REPLICAS: &str = ".spec.replicas";

pub(super) fn is_custom(resource: &ApiResource) -> bool {
    resource.group.contains('.') && !BUILT_IN.contains(&resource.group.as_str())
}

/// For a custom kind, that cannot be known without its CRD, which may also get a scale later.
pub(super) fn may_have_scale(resource: &ApiResource) -> bool {
    let built_in = matches!(
        (resource.group.as_str(), resource.plural.as_str()),
        ("apps", "deployments" | "replicasets" | "statefulsets") | ("", "replicationcontrollers")
    );
    built_in || is_custom(resource)
}

pub(crate) struct Scaler {
    host: Host,
    objects: Remote,
    version: String,
    crd: Option<(Remote, Key)>,
}

/// An object that is being scaled.
pub(super) struct Scaled {
    pub stored: Value,
    /// As in `.spec.replicas`.
    path: String,
}

impl Scaler {
    /// `None` if the hook gets no such requests.
    pub fn new(host: &Host, rule: &Rule) -> Option<Self> {
        let resource = rule.judges_scaling().then_some(&rule.resource)?;
        let crd = || {
            let name = format!("{}.{}", resource.plural, resource.group);
            (host.remote::<CustomResourceDefinition>(), Key::new("", &name))
        };
        Some(Self {
            host: host.clone(),
            objects: host.remote_of(resource),
            version: resource.version.clone(),
            crd: is_custom(resource).then(crd),
        })
    }

    /// Adds what it reads to the derived role.
    pub fn allow(&self, rule: &Rule) {
        let host = &self.host;
        for namespace in rule.namespaces.as_deref().unwrap_or(&[String::new()]) {
            host.allow(&self.objects, &Key::new(namespace, ""), &["get"]);
        }
        self.crd.iter().for_each(|(crds, key)| host.allow(crds, key, &["get"]));
    }

    /// `None` if it cannot be read, and the hook lets requests through while it has no answer.
    pub(super) async fn find(&self, scale: &Value, rule: &Rule) -> Result<Option<Scaled>, Refusal> {
        match self.read(&scale["metadata"]).await {
            Err(refusal) if rule.fails_open => {
                self.host.skipped(format!("allowed a request to {}: {}", rule.name(), refusal.message));
                Ok(None)
            }
            scaled => scaled.map(Some),
        }
    }

    /// If the object changes before the server stores the number, the server asks again.
    async fn read(&self, metadata: &Value) -> Result<Scaled, Refusal> {
        let cannot = |why: &dyn std::fmt::Display| {
            Refusal::new(Reason::Unavailable, format!("the webhook cannot judge this scaling: {why}"))
        };
        let home =
            metadata["namespace"].as_str().map(namespace).transpose().map_err(|error| cannot(&error))?;
        let key = Key::new(&home.unwrap_or_default(), metadata["name"].as_str().unwrap_or_default());
        let stored = self.objects.get(&key).await.map_err(|error| cannot(&error))?;
        // Anyone may be calling. Without the UID, they learn nothing of the object.
        let stored = stored.filter(|stored| stored["metadata"]["uid"] == metadata["uid"]);
        let stored = stored.ok_or_else(|| cannot(&"the object has gone"))?;
        let crd = match &self.crd {
            Some((crds, key)) => crds.get(key).await.map_err(|error| cannot(&error))?,
            None => None,
        };
        // Without a CRD, the kind is built in or aggregated.
        let Some(crd) = crd else { return Ok(Scaled { stored, path: REPLICAS.into() }) };
        let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
        let ours = versions.find(|version| version["name"] == *self.version);
        let path = ours.and_then(|version| version["subresources"]["scale"]["specReplicasPath"].as_str());
        let path = path.ok_or_else(|| cannot(&format!("its version, {}, has no scale", self.version)))?;
        Ok(Scaled { stored, path: path.into() })
    }
}

impl Scaled {
    fn steps(&self) -> impl Iterator<Item = &str> {
        self.path.trim_start_matches('.').split('.')
    }

    /// The object as it would be stored.
    pub fn with_replicas(&self, replicas: Value) -> Value {
        let mut object = self.stored.clone();
        let steps = Vec::from_iter(self.steps());
        let patch = steps.into_iter().rfold(replicas, |value, step| Value::from_iter([(step, value)]));
        json_patch::merge(&mut object, &patch);
        object
    }

    pub fn replicas_of<'a>(&self, object: &'a Value) -> &'a Value {
        self.steps().fold(object, |value, step| &value[step])
    }
}
