//! `stored_0_3.yaml` is what version 0.3's `operate` left in a cluster, in the formats that 0.3 has added. Later
//! versions must go on from there.

use anyhow::Result;
use dynwatch::{Action, ClusterConfig, Controller, Manager, Partial, Rollout, Watch};
use dynwatch_testkit::{Cluster, read_manifests};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PodTemplate, Secret, ServiceAccount},
};
use kube::api::PropagationPolicy::Background;
use serde_json::{Value, json};

use super::stored_0_2::restore;
use crate::support::post;

/// Stands in the fixture for the UID of `kube-system`.
const CLUSTER_UID: &str = "the-clusters-uid";

/// The cluster `edge` is the operator's own, under a name. With `spec.empty`, the App wants nothing.
fn operate(cluster: &Cluster) -> Result<Manager> {
    let manager = Manager::builder(cluster.config(), "released").build()?;
    manager
        .add_cluster("edge", ClusterConfig::from(cluster.config()).namespaces(["kube-public", "default"]))?;
    let apps = manager.watch(Watch::dynamic("released.test/v1/App".parse()?))?;
    let maps = manager.watch(Watch::<ConfigMap>::typed())?;
    let secrets = manager.watch(Watch::<Secret>::typed())?;
    let deployments = manager.watch(Watch::<Deployment>::typed())?;
    let controller =
        Controller::new("apps", &apps).owns(&maps).owns(&secrets).owns(&deployments).edits(&maps);
    let controller = controller.may_own_any().finalizer("released.test/cleanup").rollout(Rollout::count(1));

    manager.add_fn(controller, (maps, secrets, deployments), |app, cx, (maps, secrets, deployments)| async move {
        let theirs = maps.installed()?.ok_or("no ConfigMaps")?.entry("default", "theirs")?.ok_or("not there")?;
        if app.data["spec"]["empty"] == true {
            cx.edit_group("late").withdraw(&maps, &theirs).await?;
            return Ok(Action::done().prune());
        }
        cx.edit_group("late").edit(&maps, &theirs, json!({"data": {"late": "edited"}})).await?;
        let map = |metadata| Partial::new(json!({"metadata": metadata, "data": {"a": "b"}}));
        cx.apply(&maps, map(json!({"name": "kept", "annotations": {"dynwatch/keep": "true"}}))).await?;
        cx.apply(&maps, map(json!({"name": "far", "namespace": "kube-public"}))).await?;
        cx.apply(&maps, map(json!({"name": "replaceable"}))).replace(Background).await?;
        cx.apply(&maps, map(json!({"generateName": "run-"}))).instance(7).await?;
        let password = json!({"metadata": {"name": "password"}, "stringData": {"password": "made up"}});
        cx.apply(&secrets, Partial::new(password)).once().await?;

        let labels = json!({"app": "shop"});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "shop:1"}]}});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        cx.apply(&deployments, Partial::new(json!({"metadata": {"name": "web"}, "spec": spec}))).await?;

        let env = json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
        let template = json!({"spec": {"containers": [{"name": "web", "image": "shop:1", "env": env}]}});
        let templates = cx.owns(Watch::<PodTemplate>::typed()).await?.ok_or("no PodTemplates")?;
        cx.apply(&templates, Partial::new(json!({"metadata": {"name": "twice"}, "template": template}))).once().await?;

        let edge = cx.in_cluster("", "edge").await?.ok_or("no cluster")?;
        let accounts = edge.owns(Watch::<ServiceAccount>::typed()).await?.ok_or("no ServiceAccounts")?;
        edge.apply(&accounts, Partial::new(json!({"metadata": {"name": "abroad"}}))).await?;
        cx.set_status(json!({"seen": true}));
        Ok(Action::done().prune())
    })?;
    Ok(manager)
}

#[tokio::test]
async fn guarded_generated_and_remote_children_are_taken_over() -> Result<()> {
    let cluster = Cluster::start().await?;
    let system = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system"}});
    let system = cluster.wait_for(&system, Value::is_object).await?;
    let fixture = read_manifests(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/stored_0_3.yaml"))?;
    let fixture =
        json!(fixture).to_string().replace(CLUSTER_UID, system["metadata"]["uid"].as_str().unwrap());
    let mut fixture: Vec<Value> = serde_json::from_str(&fixture)?;
    let (old_uid, unappliable) = (fixture[0]["metadata"]["uid"].to_string(), fixture.pop().unwrap());
    let mut restored = restore(&cluster, fixture).await?;
    let unappliable = unappliable.to_string().replace(&old_uid, &restored[0]["metadata"]["uid"].to_string());
    let templates = "/api/v1/namespaces/default/podtemplates";
    restored.push(post(&cluster, templates, &serde_json::from_str(&unappliable)?).await?);
    let [app, theirs, kept, password, pruned @ ..] = &restored[..] else {
        anyhow::bail!("the fixture is not whole")
    };
    assert_eq!(pruned.len(), 6);

    tokio::spawn(operate(&cluster)?.run(std::future::pending::<()>()));
    let seen = cluster.wait_for(app, |app| app["status"]["seen"] == true).await?;
    for field in ["annotations", "finalizers"] {
        assert_eq!(seen["metadata"][field], app["metadata"][field]);
    }
    for untouched in &restored[1..] {
        assert_eq!(cluster.get(untouched).await?.as_ref(), Some(untouched));
    }

    cluster.patch(app, json!({"spec": {"empty": true}})).await?;
    for child in pruned {
        cluster.wait_for(child, Value::is_null).await?;
    }
    cluster.wait_for(theirs, |map| map["data"] == json!({"own": "kept"})).await?;
    cluster
        .wait_for(app, |app| app["status"]["conditions"].to_string().contains("Secret default/password"))
        .await?;
    for spared in [kept, password] {
        assert_eq!(cluster.get(spared).await?.as_ref(), Some(spared));
    }
    Ok(())
}
