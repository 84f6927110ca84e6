//! `get`, `list` and the client, turned to another cluster.

use kube::Api;

use super::*;

#[tokio::test]
async fn reads_and_the_client_go_to_that_cluster_and_its_changes_wake_the_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    let setting = |value| json!({"metadata": {"labels": {"role": "setting"}}, "data": {"value": value}});
    home.create_with("ConfigMap", "a", setting("home")).await?;
    home.create_with("ConfigMap", "only-home", setting("home")).await?;
    home.install("Part").await?;
    let manager = rig.manager(home.builder())?;
    let parts = home.clone();
    let controller = Controller::new("apps", &home.watch(&manager, "App"));
    add(&manager, controller, move |_, cx| {
        let parts = parts.describe("Part");
        async move {
            let ns = cx.key().namespace();
            let there = cx.in_cluster(ns, EDGE).await?.ok_or("no cluster")?;
            let value = |map: Arc<ConfigMap>| Some(map.data.as_ref()?["value"].clone());
            let got = there.get(Watch::<ConfigMap>::typed(), ns, "a").await?.found().and_then(value);
            let at_home = cx.get(Watch::<ConfigMap>::typed(), ns, "a").await?.found().and_then(value);
            let listed = there.list(Watch::<ConfigMap>::typed().labels("role=setting")).await?;
            let listed = Vec::from_iter(listed.iter().flatten().map(|entry| entry.name())).join(",");
            let has_parts = there.list(parts).await?.is_some();
            let maps = Api::<ConfigMap>::namespaced(there.client(), ns);
            let note = kube::api::Patch::Apply(config_map(ns, "by-client"));
            maps.patch("by-client", &kube::api::PatchParams::apply("test"), &note).await?;
            cx.set_status(json!({"seen": [got, at_home, listed, has_parts]}));
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    home.create("App", "app").await?;
    let sees = |seen: Value| home.until("App", "app", move |app| app["status"]["seen"] == seen);
    sees(json!([null, "home", "", false])).await?;
    assert!(exists(&edge.get("ConfigMap", "by-client").await?));
    assert_eq!(home.get("ConfigMap", "by-client").await?, Value::Null);

    edge.create_with("ConfigMap", "a", json!({"data": {"value": "edge"}})).await?;
    sees(json!(["edge", "home", "", false])).await?;
    edge.create_with("ConfigMap", "b", setting("edge")).await?;
    sees(json!(["edge", "home", "b", false])).await?;
    edge.install("Part").await?;
    sees(json!(["edge", "home", "b", true])).await.map(drop)
}
