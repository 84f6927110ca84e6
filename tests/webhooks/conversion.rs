//! Conversion, with the example's Database. Its group is fixed, so each test has a cluster of its own.

use std::time::Duration;

use dynwatch_examples::database::{Database, v1alpha1};
use dynwatch_webhook::Conversion;
use kube::CustomResourceExt;

use super::*;
use crate::examples::webapp::child;

pub fn database(version: &str, name: &str, spec: Value) -> Value {
    merged(child(&format!("demo.example.com/{version}"), "Database", "default", name), json!({"spec": spec}))
}

pub fn old_spec() -> Value {
    json!({"image": "db:1", "instances": 2, "disk": {"sizeGiB": 3}})
}

pub fn new_spec() -> Value {
    json!({"image": "db:1", "replicas": 2, "storageGiB": 3, "settings": {}})
}

struct Site {
    cluster: Cluster,
    service: WebhookService,
    config: Config,
}

/// Gives the address of its webhook, and its watch of Databases.
fn declare(
    manager: &Manager,
    port: u16,
    conversion: Conversion<Database>,
    release: &str,
) -> Result<(SocketAddr, Handle<Database>)> {
    let mut webhooks = Webhooks::new(manager, Address::service("hooks", port)?);
    manager.install_crd(webhooks.convert(conversion)?, release)?;
    let databases = manager.watch(Watch::typed())?;
    manager.add_fn(Controller::new("databases", &databases), (), |_, _, ()| async { Ok(Action::done()) })?;
    Ok((webhooks.serve(LOOPBACK.into())?, databases))
}

impl Site {
    async fn new() -> Result<Self> {
        let (cluster, offline) = (Cluster::start().await?, Manager::offline("default", "test").build()?);
        declare(&offline, 443, v1alpha1::conversion(), "1.0.0")?;
        for manifest in offline.rbac(Rbac::new("default", "test"))? {
            cluster.apply(&manifest).await?;
        }
        let service = cluster.webhook_service("default", "hooks").await?;
        Ok(Self { config: cluster.user("default", "test").await?.config(), cluster, service })
    }

    /// As a Service does, it sends nothing to the replica until that is ready.
    async fn start(
        &self,
        config: Config,
        conversion: Conversion<Database>,
        release: &str,
    ) -> Result<(Replica, Handle<Database>)> {
        let manager = builder(config).verdict_delay(Duration::from_secs(2)).build()?;
        let (address, databases) = declare(&manager, self.service.port(), conversion, release)?;
        let replica = Replica { running: run(&manager), manager, address };
        until("readiness", || replica.manager.check_ready().is_ok()).await?;
        self.service.route([address])?;
        Ok((replica, databases))
    }

    async fn until_stored(&self, versions: &[&str]) -> Result<Value> {
        Ok(self
            .cluster
            .wait_for(&Database::crd(), |crd| crd["status"]["storedVersions"] == json!(versions))
            .await?)
    }

    /// The server takes a moment to serve a new CRD, and to use its `caBundle`.
    async fn until_converted(&self) -> Result<()> {
        let probe = database("v1", "probe", new_spec());
        let is_converted = || async {
            self.cluster.apply(&probe).await.is_ok() && self.cluster.delete(&probe).await.is_ok()
        };
        Ok(eventually("a conversion", is_converted).await?)
    }
}

#[tokio::test]
async fn objects_survive_conversion_and_a_migration_with_a_crash_in_it() -> Result<()> {
    let site = Site::new().await?;
    let (cluster, stores_old) = (&site.cluster, || v1alpha1::conversion().storage_version(" V1alpha1 "));
    let (first, _) = site.start(site.config.clone(), stores_old(), "1.0.0").await?;
    site.until_converted().await?;

    // There and back, by a client of either version.
    let settings = json!({"settings": {"a": "\"quoted\"\n", "é": ""}});
    let metadata = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    let new = cluster.apply(&merged(database("v1", "new", merged(new_spec(), settings)), metadata)).await?;
    cluster.patch_status(&new, json!({"bucketId": "7"})).await?;
    let as_old =
        cluster.patch(&database("v1alpha1", "new", json!({})), json!({"spec": {"instances": 3}})).await?;
    assert_eq!(as_old["spec"], merged(old_spec(), json!({"instances": 3})));
    let back = cluster.get(&new).await?.unwrap();
    assert_eq!(back["spec"], merged(new["spec"].clone(), json!({"replicas": 3})));
    assert_eq!(
        (&back["metadata"]["labels"], &back["metadata"]["annotations"]),
        (&json!({"team": "a"}), &json!({"note": "b"}))
    );
    assert_eq!(back["status"]["bucketId"], "7");
    // An applier that moves to the new version has the server convert an object without its spec.
    cluster.apply(&database("v1alpha1", "moved", old_spec())).await?;
    let moved = cluster.apply(&database("v1", "moved", merged(new_spec(), json!({"replicas": 4})))).await?;
    assert_eq!(moved["spec"], merged(new_spec(), json!({"replicas": 4})));

    let names = Vec::from_iter((0..12).map(|number| format!("old-{number:02}")));
    for name in &names {
        cluster.apply(&database("v1alpha1", name, old_spec())).await?;
    }
    let all = async || {
        let api = kube::Api::<Database>::namespaced(cluster.client()?, "default");
        let mut list = Vec::new();
        // A list may come from the server's cache, which holds the objects converted.
        for listed in api.list(&Default::default()).await? {
            list.push(api.get(&listed.name_any()).await?);
        }
        let essence = |one: Database| {
            json!([one.metadata.uid, one.metadata.generation, one.metadata.annotations, one.spec, one.status])
        };
        anyhow::Ok(Vec::from_iter(list.into_iter().map(essence)))
    };
    let before = all().await?;
    first.running.stop().await?;
    assert!(refusal(all().await).contains("conversion webhook"), "no replica runs");

    // The next release needs its own conversion for its first list, and ends halfway through the migration.
    let proxy = Proxy::start(site.config.clone()).await?;
    let is_late = |request: &Request| request.is_write() && about("old-06")(request);
    let _held = proxy.inject(Fault::stall(), is_late);
    let (second, databases) = site.start(proxy.config(), v1alpha1::conversion(), "2.0.0").await?;
    reach(&databases, State::Ready).await?;
    until("half of the migration", || proxy.count(is_late) > 0).await?;
    second.running.crash().await;
    proxy.black_hole();
    site.until_stored(&["v1alpha1", "v1"]).await?;

    let (third, _) = site.start(site.config.clone(), v1alpha1::conversion(), "2.0.0").await?;
    site.until_stored(&["v1"]).await?;
    third.running.stop().await?;
    // With no replica, only objects that are really stored as v1 can be read.
    assert_eq!(all().await?, before);

    let last = builder(site.config.clone()).verdict_delay(Duration::from_secs(1)).build()?;
    last.install_crd(Database::crd(), "3.0.0")?;
    let _last = run(&last);
    cluster
        .wait_for(&Database::crd(), |crd| {
            crd["metadata"]["annotations"] == json!({"dynwatch/release": "3.0.0"})
        })
        .await?;
    assert_eq!(all().await?, before);
    assert_eq!(cluster.apply(&database("v1", &names[0], new_spec())).await?["spec"], new_spec());
    Ok(())
}

#[tokio::test]
async fn a_conversion_that_would_lose_something_or_panics_is_refused() -> Result<()> {
    let site = Site::new().await?;
    let to_hub = async |old: v1alpha1::Database| {
        let mut new = Database::new("probe", serde_json::from_value(new_spec())?);
        match old.spec.image.as_str() {
            "panic" => panic!("as ordered"),
            "fail" => return Err("as ordered".into()),
            "forget" => {}
            _ => new.metadata = old.metadata,
        }
        Ok(new)
    };
    let from_hub = async |new: Database| {
        Ok(v1alpha1::Database {
            metadata: new.metadata,
            spec: serde_json::from_value(old_spec())?,
            status: None,
        })
    };
    let conversion = || Conversion::new().version(to_hub, from_hub);
    let (replica, _) =
        site.start(site.config.clone(), conversion().storage_version("v1alpha1"), "1.0.0").await?;
    site.until_converted().await?;

    let read_as_new = async |name: &str, spec: Value| {
        let stored = site.cluster.apply(&database("v1alpha1", name, merged(old_spec(), spec))).await?;
        let answer = site.cluster.get(&database("v1", name, json!({}))).await;
        site.cluster.delete(&stored).await.and(answer)
    };
    for (image, cause) in [
        ("panic", "the webhook panicked"),
        ("fail", "cannot convert Database default/fail to demo.example.com/v1: as ordered"),
        ("forget", "must pass `metadata` on"),
    ] {
        let refused = refusal(read_as_new(image, json!({"image": image})).await);
        assert!(refused.contains(cause), "{refused}");
    }
    assert!(replica.count("controller_runtime_conversion_webhook_panics_total", "") >= 1.0);
    assert!(read_as_new("fine", json!({})).await?.is_some());

    // A newer release has added a field.
    let mut versions = site.cluster.get(&Database::crd()).await?.unwrap()["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["zone"] =
        json!({"type": "string"});
    site.cluster.patch(&Database::crd(), json!({"spec": {"versions": versions}})).await?;
    eventually("the refusal", || async {
        read_as_new("newer", json!({"zone": "a"}))
            .await
            .is_err_and(|why| why.to_string().contains("does not know the field spec.zone"))
    })
    .await?;

    let mut webhooks = Webhooks::new(&replica.manager, Address::service("hooks", 443)?);
    assert!(refusal(webhooks.convert(conversion().version(to_hub, from_hub))).contains("a version twice"));
    assert!(refusal(webhooks.convert(conversion().storage_version("v9"))).contains("v9 not found"));
    Ok(())
}
