//! `stored_0_1.yaml` is what version 0.1's `operate` left in a cluster. Later versions must go on from there.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use dynwatch::{Action, Condition, Controller, LeaderElection, Manager, Partial, Watch};
use dynwatch_testkit::{Cluster, Crd, read_manifests};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

/// With `spec.trimmed`, it drops a field and a child, and sets only a new condition.
fn operate(cluster: &Cluster) -> Result<Manager> {
    let [lease, renew, retry] = [4, 3, 1].map(Duration::from_secs);
    let election = LeaderElection::new().timing(lease, renew, retry);
    let manager = Manager::builder(cluster.config(), "released").leader_election(election).build()?;
    let apps = manager.watch(Watch::dynamic("released.test/v1/App".parse()?))?;
    let maps = manager.watch(Watch::<ConfigMap>::typed())?;
    let controller = Controller::new("all apps", &apps).owns(&maps).finalizer("released.test/cleanup");
    manager.add_fn(controller, Arc::new(maps), |app, cx, maps| async move {
        let trimmed = app.data["spec"]["trimmed"] == true;
        let map = |namespace: &str, name: &str| {
            let data = json!({"kept": "1", "dropped": (!trimmed).then_some("1")});
            Partial::new(json!({"metadata": {"namespace": namespace, "name": name}, "data": data}))
        };
        cx.apply(&maps, map("default", "near")).await?;
        cx.apply(&maps, map("kube-public", "far")).await?;
        cx.apply(&maps, map("default", "shared")).shared().await?;
        cx.apply(&maps, map("default", "unowned")).unowned().await?;
        if trimmed {
            cx.set_condition(Condition::new("Trimmed", true, "Trimmed", ""));
        } else {
            cx.apply(&maps, map("default", "pruned")).await?;
            cx.set_status(json!({"phase": "Running"}));
            cx.set_condition(cx.dependencies_condition());
            cx.set_condition(cx.children()?.ready_condition());
        }
        Ok(Action::done().prune())
    })?;
    Ok(manager)
}

/// Stores the objects with their field managers. The first is the App, which gets a new UID.
async fn restore(cluster: &Cluster, fixture: Vec<Value>) -> Result<Vec<Value>> {
    let (old_uid, mut restored) = (fixture[0]["metadata"]["uid"].clone(), Vec::<Value>::new());
    for object in fixture {
        let new_uid = restored.first().map_or(&old_uid, |app| &app["metadata"]["uid"]);
        let text = object.to_string().replace(old_uid.as_str().unwrap(), new_uid.as_str().unwrap());
        let mut object: Value = serde_json::from_str(&text)?;
        let metadata = object["metadata"].as_object_mut().unwrap();
        let (_, managers) = (metadata.remove("uid"), metadata.remove("managedFields"));
        cluster.apply(&object).await?;
        if let Some(status) = object.get("status") {
            cluster.patch_status(&object, status.clone()).await?;
        }
        restored.push(cluster.patch(&object, json!({"metadata": {"managedFields": managers}})).await?);
    }
    Ok(restored)
}

fn managers(object: &Value) -> BTreeSet<String> {
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries.map(|entry| entry["manager"].to_string()).collect()
}

#[tokio::test]
async fn children_status_finalizers_and_the_lease_are_taken_over() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.install(&Crd::new("released.test", "App", "apps")).await?;
    let fixture = read_manifests(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/stored_0_1.yaml"))?;
    let [app, near, far, shared, unowned, pruned, lease] = &restore(&cluster, fixture).await?[..] else {
        anyhow::bail!("the fixture is not whole");
    };
    cluster.patch(app, json!({"spec": {"trimmed": true}})).await?;
    let began = std::time::Instant::now();
    tokio::spawn(operate(&cluster)?.run(std::future::pending::<()>()));

    let now = cluster.wait_for(app, |app| app["status"]["conditions"][2]["type"] == "Trimmed").await?;
    assert!(began.elapsed() >= Duration::from_secs(4), "the earlier holder's Lease was not waited out");
    assert_eq!(cluster.get(lease).await?.unwrap()["spec"]["leaseTransitions"], 1);
    for carried in ["/status/phase", "/status/conditions/0", "/status/conditions/1", "/metadata/finalizers"] {
        assert!(app.pointer(carried).is_some() && now.pointer(carried) == app.pointer(carried), "{carried}");
    }
    for before in [near, far, shared, unowned] {
        let now = cluster.get(before).await?.unwrap();
        assert_eq!(now["data"], json!({"kept": "1"}));
        assert_eq!(managers(&now), managers(before));
        for field in ["uid", "ownerReferences", "annotations"] {
            assert_eq!(now["metadata"][field], before["metadata"][field]);
        }
    }
    assert_eq!(cluster.get(pruned).await?, None);

    cluster.delete(app).await?;
    cluster.wait_for(app, Value::is_null).await?;
    assert_eq!(cluster.get(far).await?, None);
    Ok(())
}
