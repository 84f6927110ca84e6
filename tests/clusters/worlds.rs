//! Worlds that reach into other clusters, and worlds that run in each.

use kube::Api;

use super::*;

#[tokio::test]
async fn a_worlds_children_there_are_made_repaired_pruned_and_finalized() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    let manager = rig.manager(home.builder())?;
    let apps = home.watch(&manager, "App");
    let controller = WorldController::new("apps").reports_on(&apps).may_own_any();
    manager.add_world(controller, move |world: World| {
        let apps = apps.clone();
        async move {
            for app in world.entries(&apps)?.iter().filter(|app| !app.is_deleting()) {
                let _ = reconcile(app.object()?, world.context(app)?).await?;
                world.prune_all(app)?;
            }
            Ok(())
        }
    })?;
    let _running = run(&manager);
    rig.settle(&["a", "b"]).await?;
    edge.delete("ConfigMap", "a").await?;
    edge.until("ConfigMap", "a", exists).await?;
    let app = rig.settle(&["a"]).await?;
    edge.until("ConfigMap", "b", Value::is_null).await?;

    rig.unregister(EDGE).await?;
    rig.says(&app, "DependenciesReady", "False ClustersMissing").await?;
    home.delete("App", "app").await?;
    rig.says(&app, "Stranded", "edge, which is not there").await?;
    assert!(exists(&edge.get("ConfigMap", "a").await?));
    rig.register(EDGE, &rig.proxy.config()).await?;
    home.until("App", "app", Value::is_null).await?;
    assert_eq!(edge.get("ConfigMap", "a").await?, Value::Null);
    Ok(())
}

#[tokio::test]
async fn a_world_in_each_cluster_sees_that_cluster_and_its_client_writes_there() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    for (scene, name) in [(home, "at-home"), (edge, "first")] {
        scene.install("Widget").await?;
        scene.create("Widget", name).await?;
    }
    let manager = rig.manager(home.builder())?;
    let scene = home.clone();
    manager.in_each_cluster(move |cluster| {
        let widgets = cluster.watch(scene.describe("Widget"))?;
        let (maps, ns) = (Api::<ConfigMap>::namespaced(cluster.client(), &scene.ns), scene.ns.clone());
        cluster.add_world(WorldController::new("census").watches(&widgets), move |world: World| {
            let (widgets, maps, census) = (widgets.clone(), maps.clone(), config_map(&ns, "census"));
            async move {
                let names =
                    Vec::from_iter(world.entries(&widgets)?.iter().map(|entry| entry.name())).join(",");
                let data = json!({"data": {"cluster": world.cluster().map(Key::name), "widgets": names}});
                let patch = kube::api::Patch::Apply(merged(census, data));
                maps.patch("census", &kube::api::PatchParams::apply("test"), &patch).await?;
                Ok(())
            }
        })?;
        Ok(())
    })?;
    let _running = run(&manager);
    let counts = |widgets: &'static str| {
        edge.until("ConfigMap", "census", move |map| {
            map["data"] == json!({"cluster": EDGE, "widgets": widgets})
        })
    };
    counts("first").await?;
    edge.create("Widget", "second").await?;
    counts("first,second").await?;
    assert_eq!(home.get("ConfigMap", "census").await?, Value::Null);

    rig.unregister(EDGE).await?;
    until("the world's end", || metric(&manager.metrics(), "workqueue_adds_total", &["census"]).is_none())
        .await
}
