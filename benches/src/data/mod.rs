//! Certificates of about 2 KB, as a type and as test data; and storing such data.

mod pods;

use std::{borrow::Cow, collections::BTreeMap};

use anyhow::Result;
use dynwatch_testkit::{Cluster, Crd};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Resource,
    api::{ApiResource, Patch, PatchParams, PostParams},
    core::{GroupVersionKind, NamespaceResourceScope, ObjectMeta, Request},
};
pub use pods::pod;
use serde::Deserialize;
use serde_json::{Value, json};

/// Each Certificate has one of this many owners.
pub const OWNERS: usize = 2000;

/// The group of the cases with many objects.
pub const GROUP: &str = "load.test";

/// So many ConfigMaps each read the Secret of their own name.
pub const READERS: usize = 100;
pub const SECRETS_NAMESPACE: &str = "secrets";

pub fn secret_name(number: usize) -> String {
    format!("secret-{number}")
}

/// What kube's derive would make. `kube::core::Object` would burden kube's store with dynamic keys.
#[derive(Clone, Debug, Deserialize)]
#[expect(dead_code, reason = "decoding the fields is the work being measured")]
pub struct Certificate {
    metadata: ObjectMeta,
    spec: Spec,
    status: Option<Status>,
}

impl Resource for Certificate {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Certificate".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "certificates".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "as above")]
struct Spec {
    secret_name: String,
    common_name: Option<String>,
    dns_names: Vec<String>,
    duration: Option<String>,
    renew_before: Option<String>,
    usages: Vec<String>,
    issuer_ref: IssuerRef,
    private_key: Option<PrivateKey>,
}

#[derive(Clone, Debug, Deserialize)]
#[expect(dead_code, reason = "as above")]
struct IssuerRef {
    group: String,
    kind: String,
    name: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "as above")]
struct PrivateKey {
    algorithm: String,
    size: u32,
    rotation_policy: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "as above")]
struct Status {
    conditions: Vec<Condition>,
    not_after: String,
    not_before: String,
    renewal_time: String,
    revision: u32,
}

/// Without a status subresource, so that one request makes a whole object.
pub fn crd(group: &str, kind: &str) -> Result<Value> {
    let mut crd = serde_json::to_value(Crd::new(group, kind, &plural(kind)))?;
    crd["spec"]["versions"][0]["subresources"] = json!({});
    Ok(crd)
}

pub fn plural(kind: &str) -> String {
    format!("{}s", kind.to_lowercase())
}

pub fn resource(group: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), &plural(kind))
}

pub fn owner_uid(owner: usize) -> String {
    format!("00000000-0000-4000-8000-{owner:012}")
}

pub fn key(number: usize) -> (String, String) {
    (format!("team-{}", number % OWNERS % 20), format!("service-{number}-tls"))
}

pub fn certificate(number: usize) -> Value {
    let (mut rng, owner, (namespace, name)) =
        (fastrand::Rng::with_seed(number as u64), number % OWNERS, key(number));
    let hosts: Vec<String> = (0..rng.usize(1..5))
        .map(|host| format!("h{:x}-{host}.{namespace}.apps.example.com", rng.u32(..)))
        .collect();
    let labels = BTreeMap::from([
        ("app.kubernetes.io/name", format!("app-{owner}")),
        ("app.kubernetes.io/managed-by", "platform".into()),
    ]);
    let (algorithm, size) = if rng.bool() { ("RSA", 2048) } else { ("ECDSA", 256) };
    let day = |month: u32| format!("2026-{month:02}-{:02}T08:{:02}:00Z", number % 28 + 1, number % 60);
    json!({
        "apiVersion": format!("{GROUP}/v1"),
        "kind": "Certificate",
        "metadata": {
            "namespace": namespace, "name": name, "labels": labels,
            "ownerReferences": [{
                "apiVersion": format!("{GROUP}/v1"), "kind": "App", "name": format!("app-{owner}"), "uid": owner_uid(owner), "controller": true,
            }],
        },
        "spec": {
            "secretName": name, "commonName": rng.bool().then_some(&hosts[0]), "dnsNames": hosts, "duration": "2160h", "renewBefore": "360h",
            "usages": ["server auth", "digital signature"],
            "issuerRef": {"group": "cert-manager.io", "kind": "ClusterIssuer", "name": format!("issuer-{}", rng.u8(0..4))},
            "privateKey": {"algorithm": algorithm, "size": size, "rotationPolicy": "Always"},
        },
        "status": {
            "conditions": [{
                "type": "Ready", "status": "True", "reason": "Ready", "observedGeneration": 1, "lastTransitionTime": day(1),
                "message": "Certificate is up to date and has not expired",
            }],
            "notBefore": day(1), "renewalTime": day(3), "notAfter": day(4), "revision": rng.u8(1..9),
        },
    })
}

/// The namespaces of all test data.
pub async fn create_teams(cluster: &Cluster) -> Result<()> {
    for team in 0..20 {
        cluster.create_namespace(&format!("team-{team}")).await?;
    }
    Ok(())
}

fn collection_of(object: &Value) -> Request {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    Request::new(format!(
        "/{}/{}/namespaces/{}/{}",
        if text("/apiVersion") == "v1" { "api" } else { "apis" },
        text("/apiVersion"),
        text("/metadata/namespace"),
        plural(text("/kind"))
    ))
}

/// Gives the stored objects the statuses of these.
pub async fn set_statuses(cluster: &Cluster, objects: impl Iterator<Item = Value>) -> Result<()> {
    let (client, params) =
        (cluster.client()?, PatchParams { field_manager: Some("platform".into()), ..PatchParams::default() });
    let patch = async |object: Value| {
        let (name, status) =
            (object["metadata"]["name"].as_str().unwrap_or_default(), json!({"status": object["status"]}));
        let request =
            collection_of(&object).patch_subresource("status", name, &params, &Patch::Merge(status))?;
        anyhow::Ok(client.request_text(request).await.map(drop)?)
    };
    futures::stream::iter(objects).map(patch).buffer_unordered(16).try_collect().await
}

/// Creates namespaced objects, and gives the mean size of what the server stored.
pub async fn create(cluster: &Cluster, objects: impl ExactSizeIterator<Item = Value>) -> Result<f64> {
    let (client, count) = (cluster.client()?, objects.len());
    let post = async |object: Value| {
        let params = PostParams { field_manager: Some("platform".into()), ..PostParams::default() };
        anyhow::Ok(
            client
                .request_text(collection_of(&object).create(&params, object.to_string().into())?)
                .await?
                .len(),
        )
    };
    let bytes = futures::stream::iter(objects)
        .map(post)
        .buffer_unordered(16)
        .try_fold(0, async |sum, size| Ok(sum + size))
        .await?;
    Ok(bytes as f64 / count as f64)
}
