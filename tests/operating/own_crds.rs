//! An operator that installs and upgrades its own CRD.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use crate::support::*;

/// It has these versions, and stores the first.
fn widgets(scene: &Scene, versions: &[&str]) -> CustomResourceDefinition {
    let mut crd = json!(scene.crd("Widget").versions(versions));
    crd["spec"]["versions"].as_array_mut().unwrap().truncate(versions.len());
    serde_json::from_value(crd).unwrap()
}

fn release_of(config: Config, crd: CustomResourceDefinition, release: &str) -> Result<Manager> {
    let manager = builder(config).verdict_delay(Duration::from_secs(1)).build()?;
    manager.install_crd(crd, release)?;
    Ok(manager)
}

async fn role(scene: &Scene) -> Result<Config> {
    scene
        .under_derived_role(|manager| {
            manager.install_crd(widgets(scene, &["v1"]), "1.0.0")?;
            Ok(manager.watch(scene.describe("Widget").plural("widgets"))?)
        })
        .await
}

async fn ready(manager: &Manager) -> Result<()> {
    until("readiness", || manager.check_ready().is_ok()).await
}

fn release(crd: &Value) -> &Value {
    &crd["metadata"]["annotations"]["dynwatch/release"]
}

fn in_version(scene: &Scene, version: &str, name: &str) -> Value {
    scene.crd("Widget").versions(&[version]).object(&scene.ns, name)
}

#[tokio::test]
async fn a_crd_is_installed_upgraded_and_never_undone_by_an_older_replica() -> Result<()> {
    let scene = Scene::new().await?;
    let proxy = Proxy::start(role(&scene).await?).await?;
    let start = async |versions: &[&str], release: &str| {
        let (crd, before) = (widgets(&scene, versions), proxy.count(Request::is_write));
        let manager = release_of(proxy.config(), crd.clone(), release)?;
        let running = run(&manager);
        ready(&manager).await?;
        running.stop().await?;
        let stored = scene.cluster.get(&crd).await?.unwrap();
        anyhow::Ok((stored, proxy.count(Request::is_write) - before))
    };
    let (first, writes) = start(&["v1"], "0.9.0").await?;
    assert_eq!((release(&first), writes), (&json!("0.9.0"), 1));
    scene.cluster.patch(&first, json!({"metadata": {"labels": {"someone": "else"}}})).await?;
    assert_eq!(start(&["v1"], "0.9.0").await?.1, 0, "a restart writes nothing");

    let (second, _) = start(&["v1", "v2"], "0.10.0").await?;
    assert_eq!((release(&second), &second["spec"]["versions"][1]["name"]), (&json!("0.10.0"), &json!("v2")));
    assert_eq!(second["metadata"]["labels"]["someone"], "else");
    let (third, writes) = start(&["v1"], "0.9.0").await?;
    assert_eq!((&third["spec"], release(&third), writes), (&second["spec"], &json!("0.10.0"), 0));
    assert_eq!(logged(&[&scene.group, "release 0.10.0 has installed it"]).len(), 1);

    // The role allows this one CRD, and no other.
    let other = serde_json::from_value(json!(scene.crd("Other")))?;
    let manager = release_of(proxy.config(), other, "1.0.0")?;
    let _running = run(&manager);
    until("a refusal", || manager.check_ready().is_err_and(|why| why.to_string().contains("403"))).await
}

#[tokio::test]
async fn an_older_replica_that_saw_no_crd_does_not_replace_the_one_that_came_meanwhile() -> Result<()> {
    let scene = Scene::new().await?;
    let (config, crd) = (role(&scene).await?, widgets(&scene, &["v1", "v2"]));
    let proxy = Proxy::start(config.clone()).await?;
    let held = proxy.inject(Fault::stall(), Request::is_write);
    let older = release_of(proxy.config(), widgets(&scene, &["v1"]), "1.0.0")?;
    let _older = run(&older);
    until("its create", || proxy.count(Request::is_write) == 1).await?;
    let newer = release_of(config, crd.clone(), "2.0.0")?;
    let _newer = run(&newer);
    ready(&newer).await?;
    drop(held);
    ready(&older).await?;
    assert_eq!(release(&scene.cluster.get(&crd).await?.unwrap()), "2.0.0");
    Ok(())
}

#[tokio::test]
async fn a_version_with_stored_objects_is_dropped_only_after_a_migration_and_applies_still_work() -> Result<()>
{
    let scene = Scene::new().await?;
    let (config, crd) = (role(&scene).await?, scene.install("Widget").await?);
    scene.create_with("Widget", "a", json!({"spec": {"size": 1, "colour": "red"}})).await?;

    let skipping = release_of(config.clone(), widgets(&scene, &["v2"]), "3.0.0")?;
    let any_version = Watch::dynamic(format!("widgets.{}", scene.group).parse()?);
    let watch = skipping.watch(any_version)?;
    let passes = add(&skipping, Controller::new("widgets", &watch), |_, _| async { Ok(Action::done()) });
    let _skipping = run(&skipping);
    let says_why = |why: NotReady| why.to_string().contains("may still be stored as v1");
    until("the refusal", || skipping.check_ready().is_err_and(says_why)).await?;
    holds(&watch, &["a"]).await?;
    until("more tries", || metric(&skipping.metrics(), "dynwatch_skipped_total", &["\"crd\""]) >= Some(3.0))
        .await?;
    assert_eq!(scene.cluster.get(&crd).await?.unwrap()["spec"]["versions"][0]["name"], "v1");
    assert!(passes.calls().is_empty(), "no pass runs on the old schema");

    let _between = run(&release_of(config, widgets(&scene, &["v2", "v1"]), "2.0.0")?);
    let is_done = |crd: &Value| crd["metadata"]["annotations"] == json!({"dynwatch/release": "3.0.0"});
    let stored = scene.cluster.wait_for(&crd, is_done).await?;
    assert_eq!(stored["status"]["storedVersions"], json!(["v2"]));
    until("a pass", || !passes.calls().is_empty()).await?;
    // The object was applied as v1, and its applier still owns what it set then.
    let applied =
        scene.cluster.apply(&merged(in_version(&scene, "v2", "a"), json!({"spec": {"size": 2}}))).await?;
    assert_eq!(applied["spec"], json!({"size": 2}));
    Ok(())
}

#[tokio::test]
async fn an_object_that_cannot_be_stored_anew_keeps_its_version_listed() -> Result<()> {
    let scene = Scene::new().await?;
    let (proxy, crd) = (Proxy::start(role(&scene).await?).await?, scene.install("Widget").await?);
    for name in ["a", "b", "c"] {
        scene.create("Widget", name).await?;
    }
    let patches_of = |name: &'static str| move |request: &Request| request.is_write() && about(name)(request);
    let refusal = proxy.inject(Fault::status(403, "a policy forbids it"), patches_of("a"));
    let _running = run(&release_of(proxy.config(), widgets(&scene, &["v2", "v1"]), "2.0.0")?);
    until("retries", || proxy.count(patches_of("a")) >= 3).await?;
    assert_eq!(scene.cluster.get(&crd).await?.unwrap()["status"]["storedVersions"], json!(["v1", "v2"]));
    assert_eq!([proxy.count(patches_of("b")), proxy.count(patches_of("c"))], [1, 1]);
    assert_eq!(logged(&[&scene.group, "objects not migrated: 1", "a policy forbids it"]).len(), 1);
    drop(refusal);
    scene.cluster.wait_for(&crd, |crd| crd["status"]["storedVersions"] == json!(["v2"])).await?;
    Ok(())
}

#[tokio::test]
async fn an_object_that_has_outlived_its_namespace_is_not_taken_for_gone() -> Result<()> {
    let scene = Scene::new().await?;
    let (cluster, crd, lost) =
        (scene.cluster, scene.install("Widget").await?, scene.other_namespace("lost").await?);
    let orphan = cluster.apply(&crd.object(&lost, "a")).await?;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": lost}});
    cluster.delete(&namespace).await?;
    let emptied = merged(cluster.get(&namespace).await?.unwrap(), json!({"spec": {"finalizers": []}}));
    let finalize =
        http::Request::put(format!("/api/v1/namespaces/{lost}/finalize")).body(emptied.to_string().into())?;
    cluster.client()?.request::<Value>(finalize).await?;
    eventually("the namespace's 404", || async { cluster.patch(&orphan, json!({})).await.is_err() }).await?;

    let _running = run(&release_of(role(&scene).await?, widgets(&scene, &["v2", "v1"]), "2.0.0")?);
    until("the refusal", || !logged(&["objects not migrated: 1", &lost]).is_empty()).await?;
    assert_eq!(cluster.get(&crd).await?.unwrap()["status"]["storedVersions"], json!(["v1", "v2"]));
    cluster.create_namespace(&lost).await?;
    cluster.wait_for(&crd, |crd| crd["status"]["storedVersions"] == json!(["v2"])).await?;
    Ok(())
}

#[tokio::test]
async fn a_replica_whose_upgrade_is_refused_leaves_the_lease_alone() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let election = LeaderElection::new().namespace(&scene.ns);
    let manager = builder(scene.config()).leader_election(election).build()?;
    manager.install_crd(widgets(&scene, &["v2"]), "3.0.0")?;
    let running = run(&manager);
    until("tries", || metric(&manager.metrics(), "dynwatch_skipped_total", &["\"crd\""]) >= Some(4.0))
        .await?;
    running.stop().await?;
    let lease = crate::examples::webapp::child("coordination.k8s.io/v1", "Lease", &scene.ns, "test");
    assert_eq!(scene.cluster.get(&lease).await?, None);
    Ok(())
}

#[tokio::test]
async fn a_crd_that_is_being_deleted_at_the_start_is_installed_once_it_has_gone() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    scene.create_with("Widget", "a", json!({"metadata": {"finalizers": ["a.test/hold"]}})).await?;
    let manager = release_of(role(&scene).await?, widgets(&scene, &["v1"]), "1.0.0")?;
    let before = scene.cluster.get(&crd).await?.unwrap();
    let reinstalling = async {
        scene.until("Widget", "a", |widget| exists(&widget["metadata"]["deletionTimestamp"])).await?;
        let _running = run(&manager);
        ready(&manager).await?;
        scene.patch("Widget", "a", json!({"metadata": {"finalizers": null}})).await?;
        let is_new = |crd: &Value| exists(crd) && crd["metadata"]["uid"] != before["metadata"]["uid"];
        anyhow::Ok(scene.cluster.wait_for(&crd, is_new).await?)
    };
    // The kit warms the server's cache before it deletes. It may never see the CRD gone.
    tokio::select! {
        installed = reinstalling => assert_eq!(release(&installed?), "1.0.0"),
        Err(error) = scene.cluster.uninstall(&crd) => return Err(error.into()),
    }
    Ok(())
}

#[tokio::test]
async fn a_plan_shows_the_crds_change_or_why_there_could_be_none() -> Result<()> {
    let scene = Scene::new().await?;
    let config = role(&scene).await?;
    let plan = async |versions: &[&str]| {
        let manager = builder(config.clone()).planning().build()?;
        manager.install_crd(widgets(&scene, versions), "2.0.0")?;
        anyhow::Ok(manager.plan().await?.to_string())
    };
    assert!(plan(&["v1"]).await?.starts_with("create CustomResourceDefinition"));
    assert_eq!(scene.cluster.get(&scene.crd("Widget")).await?, None);
    let crd = scene.install("Widget").await?;
    assert!(plan(&["v2", "v1"]).await?.starts_with("update CustomResourceDefinition"));
    assert!(plan(&["v2"]).await?.starts_with(&format!("failure for widgets.{}: ", scene.group)));
    assert_eq!(scene.cluster.get(&crd).await?.unwrap()["metadata"]["generation"], 1);
    Ok(())
}

#[tokio::test]
async fn a_malformed_crd_or_release_is_refused_at_once() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, crd) = (scene.manager(), widgets(&scene, &["v1"]));
    let refusal = |crd: &CustomResourceDefinition, release| {
        manager.install_crd(crd.clone(), release).unwrap_err().to_string()
    };
    assert!(refusal(&crd, "1.2").contains("like 1.2.0"));
    assert!(refusal(&widgets(&scene, &[]), "1.2.0").contains("exactly one version"));
    manager.install_crd(crd.clone(), " v1.2.0 ")?;
    assert!(refusal(&crd, "1.2.0").contains("installs it already"));
    let _running = run(&manager);
    ready(&manager).await?;
    assert!(refusal(&crd, "1.2.0").contains("running already"));
    Ok(())
}
