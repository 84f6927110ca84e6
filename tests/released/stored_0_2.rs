//! `stored_0_2.yaml` is what version 0.2's `operate` left in a cluster, in the formats that 0.2 has added. Later
//! versions must go on from there.

use std::time::Duration;

use anyhow::Result;
use dynwatch::{Action, Controller, Manager, Partial, Watch, World, WorldController};
use dynwatch_testkit::{Cluster, Crd, WebhookService, eventually, read_manifests};
use dynwatch_webhook::{Address, Hook, Webhooks};
use k8s_openapi::{
    ByteString,
    api::{
        core::v1::{ConfigMap, Secret, ServiceAccount},
        rbac::v1::Role,
    },
};
use serde_json::{Value, json};

/// The fixture is from release 2.0.0 and `is_later: false`. Later, the operator names fewer kinds, withdraws its edits, has
/// other first values, and has no defaulting hook.
fn operate(cluster: &Cluster, service: &WebhookService, release: &str, is_later: bool) -> Result<Manager> {
    let delay = Duration::from_secs(if is_later { 1 } else { 60 });
    let manager = Manager::builder(cluster.config(), "released").verdict_delay(delay).build()?;
    manager.install_crd(serde_json::from_value(json!(Crd::new("released.test", "App", "apps")))?, release)?;
    let apps = manager.watch(Watch::dynamic("released.test/v1/App".parse()?))?;
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces(["default"]))?;

    let controller = Controller::new("all apps", &apps).owns(&maps).edits(&maps).may_own_any();
    manager.add_fn(controller, maps.clone(), move |_, cx, maps| async move {
        let theirs =
            maps.installed()?.ok_or("no ConfigMaps")?.entry("default", "theirs")?.ok_or("not there")?;
        let name = cx.key().name();
        if is_later {
            cx.withdraw(&maps, &theirs).await?;
        } else {
            cx.edit(&maps, &theirs, json!({"data": {name: "edited"}})).await?;
        }
        if name != "shop" {
            return Ok(Action::done());
        }
        let value = if is_later { "later" } else { "first" };
        let map = |name| Partial::new(json!({"metadata": {"name": name}, "data": {"a": value, "b": value}}));
        cx.apply(&maps, map("once")).once().await?;
        cx.apply(&maps, map("initial")).initial("data.a").await?;
        let named = || Partial::new(json!({"metadata": {"name": "named"}}));
        let accounts = cx.owns(Watch::<ServiceAccount>::typed()).await?.ok_or("no ServiceAccounts")?;
        cx.apply(&accounts, named()).shared().await?;
        if !is_later {
            let roles = cx.owns(Watch::<Role>::typed()).await?.ok_or("no Roles")?;
            cx.apply(&roles, named()).await?;
            let secrets = cx.owns(Watch::<Secret>::typed()).await?.ok_or("no Secrets")?;
            cx.apply(&secrets, named()).await?;
        }
        Ok(Action::done().prune())
    })?;
    manager.add_world(WorldController::new("world").edits(&maps), move |world: World| {
        let maps = maps.clone();
        async move {
            for theirs in world.entries(&maps)?.iter().filter(|map| map.name() == "theirs") {
                if is_later {
                    world.withdraw(&maps, theirs).await?;
                } else {
                    world.edit(&maps, theirs, json!({"data": {"world": "edited"}})).await?;
                }
            }
            Ok(())
        }
    })?;

    let address = Address::service("hooks", service.port())?;
    let mut webhooks = Webhooks::new(&manager, address);
    let hook = || Hook::<ServiceAccount>::typed().labels("hooked");
    webhooks.validate(hook(), (), |_, admission, ()| async move {
        admission.warn("seen");
        Ok(())
    })?;
    if !is_later {
        webhooks.mutate(hook(), (), |account, _, ()| async { Ok(account) })?;
    }
    service.route([webhooks.serve("127.0.0.1:0".parse()?)?])?;
    Ok(manager)
}

/// Stores the objects with their field managers. Each gets a new UID, which those after it then name.
pub(super) async fn restore(cluster: &Cluster, fixture: Vec<Value>) -> Result<Vec<Value>> {
    // An App's `managedFields` name the version that the fixture's CRD drops.
    cluster.install(&Crd::new("released.test", "App", "apps").versions(&["v1", "v1alpha1"])).await?;
    let (mut uids, mut restored) = (Vec::<[Value; 2]>::new(), Vec::new());
    for object in fixture {
        let renew = |text: String, [old, new]: &[Value; 2]| {
            text.replace(old.as_str().unwrap(), new.as_str().unwrap())
        };
        let mut object: Value = serde_json::from_str(&uids.iter().fold(object.to_string(), renew))?;
        let metadata = object["metadata"].as_object_mut().unwrap();
        let (old_uid, managers) = (metadata.remove("uid"), metadata.remove("managedFields"));
        cluster.apply(&object).await?;
        let stored = cluster.patch(&object, json!({"metadata": {"managedFields": managers}})).await?;
        uids.extend(old_uid.map(|old| [old, stored["metadata"]["uid"].clone()]));
        restored.push(stored);
    }
    Ok(restored)
}

fn decoded(base64: &Value) -> Result<String> {
    Ok(String::from_utf8(serde_json::from_value::<ByteString>(base64.clone())?.0)?)
}

#[tokio::test]
async fn named_kinds_edits_first_values_the_crd_and_the_webhooks_are_taken_over() -> Result<()> {
    let cluster = Cluster::start().await?;
    let service = cluster.webhook_service("default", "hooks").await?;
    let fixture = read_manifests(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/stored_0_2.yaml"))?;
    let [shop, long_name, theirs, once, initial, secret, role, shared, ca, validating, mutating, crd] =
        &restore(&cluster, fixture).await?[..]
    else {
        anyhow::bail!("the fixture is not whole");
    };
    let (stop, stopped) = futures::channel::oneshot::channel::<()>();
    let rolled_back = tokio::spawn(operate(&cluster, &service, "1.0.0", true)?.run(stopped));

    cluster.wait_for(theirs, |map| map["data"] == json!({"own": "kept"})).await?;
    cluster.wait_for(secret, Value::is_null).await?;
    cluster.wait_for(role, Value::is_null).await?;
    let record = json!({"kinds.released.dynwatch/all-apps": "ServiceAccount"});
    cluster.wait_for(shop, |app| app["metadata"]["annotations"] == record).await?;
    cluster.wait_for(initial, |map| map["data"] == json!({"a": "first", "b": "later"})).await?;
    for untouched in [once, shared] {
        assert_eq!(cluster.get(untouched).await?.as_ref(), Some(untouched));
    }

    cluster.wait_for(mutating, Value::is_null).await?;
    let metadata = json!({"namespace": "kube-public", "name": "a", "labels": {"hooked": ""}});
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
    let is_seen =
        || async { cluster.dry_run(&account).await.is_ok_and(|answer| answer.warnings() == ["seen"]) };
    eventually("a call of the hook", is_seen).await?;
    let now = cluster.get(validating).await?.unwrap();
    assert_eq!(now["metadata"]["uid"], validating["metadata"]["uid"]);
    let bundle = decoded(&now["webhooks"][0]["clientConfig"]["caBundle"])?;
    assert_eq!((bundle.matches("BEGIN").count(), bundle), (3, decoded(&ca["data"]["ca.crt"])?));

    let annotations = json!({"dynwatch/release": "2.0.0", "dynwatch/dropped-version": "true"});
    assert_eq!(cluster.get(crd).await?.unwrap()["metadata"]["annotations"], annotations);
    drop(stop);
    rolled_back.await??;
    tokio::spawn(operate(&cluster, &service, "2.0.0", true)?.run(std::future::pending::<()>()));
    cluster
        .wait_for(crd, |crd| crd["metadata"]["annotations"] == json!({"dynwatch/release": "2.0.0"}))
        .await?;
    let entry = |app: &Value| {
        ["apiVersion", "manager"].map(|field| app["metadata"]["managedFields"][0][field].clone())
    };
    assert_eq!(entry(long_name), ["released.test/v1alpha1", "testkit"]);
    assert_eq!(entry(&cluster.get(long_name).await?.unwrap()), ["released.test/v1", "testkit"]);
    Ok(())
}
