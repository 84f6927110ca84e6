//! Children that are marked to be kept.

use super::*;
use crate::children::apply::Rig;

const KEEP: &str = "dynwatch/keep";
const HELM: &str = "helm.sh/resource-policy";

fn has_no_reference(child: &Value) -> bool {
    exists(child) && child["metadata"]["ownerReferences"].is_null()
}

async fn assert_settled(fleet: &Fleet) -> Result<()> {
    let writes = || fleet.proxy.count(|request| request.is_write() && about("configmaps")(request));
    fleet.poke().await?;
    let before = writes();
    fleet.poke().await?;
    assert_eq!(writes(), before);
    Ok(())
}

#[tokio::test]
async fn a_kept_child_loses_its_reference_is_repaired_and_is_not_pruned_until_the_mark_goes() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?;
    let cluster = fleet.scene.cluster;
    let map = fleet.child(MAP, "map", json!({"data": {"a": "ours"}}));
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&[&map]).await?;
    for (name, value) in [(HELM, "keep"), (KEEP, "true")] {
        fleet.annotate(&map, name, Some(value)).await?;
        cluster.wait_for(&map, has_no_reference).await?;
        assert_settled(&fleet).await?;
        cluster.patch(&map, json!({"data": {"a": "theirs"}})).await?;
        cluster.wait_for(&map, |map| map["data"]["a"] == "ours" && has_no_reference(map)).await?;
        fleet.annotate(&map, name, None).await?;
        cluster.wait_for(&map, |map| map["metadata"]["ownerReferences"][0]["controller"] == true).await?;
        assert_settled(&fleet).await?;
        assert_eq!(
            fleet.get(&map).await?["metadata"]["annotations"],
            json!({"dynwatch/applied-by": "test/apps"})
        );
    }
    fleet.annotate(&map, HELM, Some("keep")).await?;
    cluster.wait_for(&map, has_no_reference).await?;
    fleet.want(&[&with(&map, "delete")]).await?;
    let app = fleet.want(&[]).await?;
    assert_eq!((fleet.deletes(), failures(&manager), &app["metadata"]["finalizers"]), (0, 0.0, &Value::Null));
    assert_eq!(logged(&[&format!("not deleting ConfigMap {}/map: it is marked", fleet.scene.ns)]).len(), 1);
    fleet.annotate(&map, HELM, None).await?;
    cluster.wait_for(&map, is_going).await?;
    Ok(())
}

#[tokio::test]
async fn a_kept_child_is_not_replaced_until_the_mark_is_taken_off() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?;
    let map = |value| {
        let fields =
            json!({"metadata": {"annotations": {KEEP: "true"}}, "immutable": true, "data": {"a": value}});
        with(&fleet.child(MAP, "map", fields), "replace")
    };
    let _running = fleet.start(as_listed)?;
    fleet.want(&[&map("old")]).await?;

    fleet.want(&[&map("new")]).await?;
    let message = fleet.held("a", "Keep", "map").await?;
    assert_eq!(fleet.deletes(), 0);
    fleet.run_command(&message).await?;
    fleet.scene.cluster.wait_for(&map(""), |map| map["data"]["a"] == "new" && has_no_reference(map)).await?;
    fleet.is_free("a").await
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn kept_children_of_each_sort_outlive_their_owner_and_a_namesake_has_them_back() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    scene.install("App").await?;
    let fleet = Fleet::without_events(scene, &[MAP]).await?;
    let cluster = fleet.scene.cluster;
    let from_birth = fleet.child(MAP, "from-birth", json!({"metadata": {"annotations": {KEEP: "true"}}}));
    let marked = ["plain", "once", "shared"].map(|option| with(&fleet.object(MAP, option), option));
    let [unkept, late] = ["unkept", "late"].map(|name| fleet.object(MAP, name));
    let all = Vec::from_iter(marked.iter().chain([&from_birth, &unkept, &late]));
    let (_, running) = fleet.start(as_listed)?;
    fleet.want(&all).await?;
    for child in &marked {
        fleet.annotate(child, KEEP, Some("true")).await?;
        cluster.wait_for(child, has_no_reference).await?;
    }
    assert_settled(&fleet).await?;
    let uids = async || {
        anyhow::Ok(Vec::from_iter(
            fleet
                .all(MAP)
                .await?
                .iter()
                .filter(|map| exists(&map["metadata"]["annotations"][KEEP]))
                .map(|map| map["metadata"]["uid"].clone()),
        ))
    };
    running.stop().await?;
    // The manual's way while the operator is down.
    cluster
        .patch(&late, json!({"metadata": {"annotations": {KEEP: "true"}, "ownerReferences": null}}))
        .await?;
    let before = uids().await?;

    fleet.scene.delete("App", "a").await?;
    eventually("the garbage collector", || async { fleet.get(&unkept).await.unwrap().is_null() }).await?;
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&all).await?;
    assert_settled(&fleet).await?;
    assert_eq!((before.len(), uids().await?, failures(&manager)), (5, before, 0.0));
    Ok(())
}

#[tokio::test]
async fn a_kept_child_in_another_namespace_is_not_cleaned_up() -> Result<()> {
    let rig = Rig::new().await?;
    let away = rig.scene.other_namespace("away").await?;
    let [kept, unkept] = ["kept", "unkept"].map(|name| config_map(&away, name));
    rig.set_spec(json!({"children": [merged(kept.clone(), json!({"metadata": {"annotations": {HELM: "keep"}}})), unkept]})).await?;
    let journal =
        rig.add_mirror(Watch::dynamic(MAP.parse()?).namespaces([&away]), |controller| controller)?;
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.scene.delete("App", "a").await?;
    rig.scene.until("App", "a", Value::is_null).await?;
    let cluster = rig.scene.cluster;
    assert!(cluster.get(&kept).await?.is_some() && cluster.get(&unkept).await?.is_none());
    Ok(())
}

#[tokio::test]
async fn adopting_what_helm_keeps_adds_no_reference_and_settles() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create_with("ConfigMap", "helms", json!({"metadata": {"annotations": {HELM: "keep"}}})).await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.adopt(&maps, Adoption::named(["helms"])).await?;
        cx.set_status(json!({"children": cx.children()?.iter().count()}));
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| app["status"]["children"] == 1).await?;
    rig.poke(&journal).await?;
    assert!(has_no_reference(&rig.scene.get("ConfigMap", "helms").await?));
    assert_eq!(rig.proxy.count(|request| request.is_write() && about("configmaps")(request)), 1);
    Ok(())
}

#[tokio::test]
async fn a_world_takes_the_reference_off_though_its_reconciler_passes_over_the_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let map = rig.scene.create_with("ConfigMap", "map", owned_by(&rig.app)).await?;
    let controller = WorldController::new("apps").reports_on(&rig.apps).owns(&rig.maps);
    rig.manager.add_world(controller, async |_: World| Ok(()))?;
    let _running = run(&rig.manager);
    until("a pass", || {
        metric(&rig.manager.metrics(), "controller_runtime_reconcile_total", &["success"]) > Some(0.0)
    })
    .await?;
    rig.scene.cluster.patch(&map, json!({"metadata": {"annotations": {KEEP: "true"}}})).await?;
    rig.scene.cluster.wait_for(&map, has_no_reference).await?;
    Ok(())
}

#[tokio::test]
async fn a_finalizer_holds_the_owner_until_its_kept_child_has_lost_the_reference() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = Journal::of(
        &rig.manager,
        Controller::new("apps", &rig.apps).owns(&rig.maps).finalizer("test.dev/cleanup"),
    );
    let map = rig.scene.create_with("ConfigMap", "map", owned_by(&rig.app)).await?;
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let down = rig
        .proxy
        .inject(Fault::status(503, "down"), |request| request.is_write() && about("configmaps")(request));
    rig.scene.cluster.patch(&map, json!({"metadata": {"annotations": {KEEP: "true"}}})).await?;
    until("a try", || rig.proxy.count(|request| request.is_write() && about("configmaps")(request)) > 0)
        .await?;
    rig.scene.delete("App", "a").await?;
    until("a second clean-up", || journal.count(Hook::Cleanup, "a") > 1).await?;
    assert!(exists(&rig.scene.get("App", "a").await?));
    drop(down);
    rig.scene.until("App", "a", Value::is_null).await?;
    assert!(has_no_reference(&rig.scene.get("ConfigMap", "map").await?));
    Ok(())
}
