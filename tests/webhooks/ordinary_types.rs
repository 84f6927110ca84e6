//! A conversion adds nothing, with Rust types as people write them.

use dynwatch_webhook::Conversion;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;
use crate::examples::webapp::child;

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Backend {
    Bucket { name: String, region: Option<String> },
    Disk { size: i32 },
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct Limits {
    cpu: Option<String>,
    #[serde(default)]
    burst: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Port {
    number: i32,
    #[serde(default)]
    secure: bool,
}

fn three() -> i32 {
    3
}

mod old {
    use super::*;

    #[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
    #[kube(group = "types.test", version = "v1alpha1", kind = "Site", namespaced)]
    pub struct SiteSpec {
        pub size: i32,
        pub host: Option<String>,
        #[serde(default)]
        pub public: bool,
        #[serde(default = "three")]
        pub copies: i32,
        #[serde(default)]
        pub tags: Vec<String>,
        #[serde(default)]
        pub ports: Vec<Port>,
        pub limits: Option<Limits>,
        #[serde(flatten)]
        pub backend: Backend,
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Visibility {
    #[default]
    Private,
    Public,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct Network {
    host: Option<String>,
    #[serde(default)]
    visibility: Visibility,
}

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "types.test", version = "v1", kind = "Site", namespaced)]
pub struct SiteSpec {
    replicas: i32,
    #[serde(default)]
    network: Network,
    #[serde(default = "three")]
    backups: i32,
    #[serde(default)]
    labels: Vec<String>,
    #[serde(default)]
    ports: Vec<Port>,
    limits: Option<Limits>,
    storage: Backend,
}

fn conversion(loses_hosts: bool) -> Conversion<Site> {
    let to_hub = move |site: old::Site| async move {
        let old::SiteSpec { size, host, public, copies, tags, ports, limits, backend } = site.spec;
        let visibility = if public { Visibility::Public } else { Visibility::Private };
        let network = Network { host: host.filter(|_| !loses_hosts), visibility };
        let spec = SiteSpec {
            replicas: size,
            network,
            backups: copies,
            labels: tags,
            ports,
            limits,
            storage: backend,
        };
        Ok(Site { metadata: site.metadata, spec })
    };
    let from_hub = async |site: Site| {
        let SiteSpec { replicas, network, backups, labels, ports, limits, storage } = site.spec;
        let (host, public) = (network.host, network.visibility == Visibility::Public);
        let spec = old::SiteSpec {
            size: replicas,
            host,
            public,
            copies: backups,
            tags: labels,
            ports,
            limits,
            backend: storage,
        };
        Ok(old::Site { metadata: site.metadata, spec })
    };
    Conversion::new().version(to_hub, from_hub)
}

/// `CONVERSION_SEED` replaces the seed.
#[tokio::test]
async fn fields_that_an_applier_drops_go_and_made_up_objects_come_back_as_they_were() -> Result<()> {
    let (cluster, config) = cluster_with_operator().await?;
    if !is_at_least(&cluster, 30, "dropping fields across versions, which an older server does only at times")
        .await?
    {
        return Ok(());
    }
    let service = cluster.webhook_service("default", "hooks").await?;
    let site = |version: &str, spec: Value| {
        merged(child(&format!("types.test/{version}"), "Site", "default", "a"), json!({"spec": spec}))
    };
    let least = site("v1alpha1", json!({"size": 1, "disk": {"size": 1}}));
    let start = async |loses_hosts| {
        let replica = Replica::start(manager(config.clone()), |manager| {
            let mut webhooks = Webhooks::new(manager, Address::service("hooks", service.port())?);
            manager.install_crd(webhooks.convert(conversion(loses_hosts))?, "1.0.0")?;
            Ok(webhooks)
        })?;
        service.route([replica.address])?;
        eventually("a conversion", || async { cluster.apply(&least).await.is_ok() }).await?;
        anyhow::Ok(replica)
    };
    let replica = start(false).await?;
    let alone = cluster.get(&least).await?.unwrap()["spec"].take();
    cluster
        .apply(&merged(least.clone(), json!({"spec": {"host": "h", "public": true, "copies": 5}})))
        .await?;
    // As an operator does, in the version that it watches.
    cluster.patch(&site("v1", json!({})), json!({"metadata": {"labels": {"a": "b"}}})).await?;
    assert_eq!(cluster.apply(&least).await?["spec"], alone);
    let limited = merged(least.clone(), json!({"spec": {"limits": {}}}));
    for _ in 0..2 {
        assert_eq!(cluster.apply(&limited).await?["spec"]["limits"], json!({"burst": false}));
    }
    let switched = cluster.apply(&site("v1alpha1", json!({"size": 1, "bucket": {"name": "a"}}))).await?;
    assert_eq!(
        [&switched["spec"]["bucket"], &switched["spec"]["disk"]],
        [&json!({"name": "a"}), &Value::Null]
    );
    assert_eq!(cluster.apply(&least).await?["spec"], alone);
    let moved =
        cluster.apply(&site("v1", json!({"replicas": 2, "storage": {"bucket": {"name": "b"}}}))).await?;
    assert_eq!(moved["spec"]["storage"], json!({"bucket": {"name": "b"}}));

    let (crd, seed) = (
        <Site as kube::CustomResourceExt>::crd(),
        std::env::var("CONVERSION_SEED").map_or(Ok(1), |seed| seed.parse())?,
    );
    assert_eq!(cluster.round_trip(&crd, seed, 12).await?, 24);
    replica.running.stop().await?;
    let _faulty = start(true).await?;
    assert!(matches!(cluster.round_trip(&crd, seed, 12).await, Err(dynwatch_testkit::Error::RoundTrip(_))));
    Ok(())
}
