//! A cluster is its UID, whatever its name and address.

use super::*;

/// Lets requests with no credentials do anything in the scene, so that one config fits two clusters.
async fn admit_anyone(scene: &Scene) -> Result<()> {
    let (rbac, name) = ("rbac.authorization.k8s.io", &scene.ns);
    let binding = |kind: &str, role: &str| {
        let more = json!({
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": "system:anonymous"}],
        });
        merged(json!({"apiVersion": format!("{rbac}/v1"), "kind": kind, "metadata": {"name": name}}), more)
    };
    Ok(scene.cluster.apply(&binding("ClusterRoleBinding", "cluster-admin")).await.map(drop)?)
}

#[tokio::test]
async fn nothing_is_written_or_pruned_where_an_address_leads_now() -> Result<()> {
    let rig = Rig::new().await?;
    let (other, admin) = cluster_with_operator().await?;
    let other = rig.home.moved_to(Box::leak(other.into()), &admin).await?;
    let (home, edge) = (&rig.home, &rig.edge);
    admit_anyone(edge).await?;
    admit_anyone(&other).await?;
    let stranger = Proxy::start_http2(other.config()).await?;
    let address = Balancer::start(rig.proxy.config()).await?;
    let mut config = address.config();
    config.auth_info = Default::default();
    config.root_cert.as_mut().unwrap().extend(stranger.config().root_cert.unwrap());

    let (manager, _, _running) = rig.start()?;
    manager.add_cluster("shared", ClusterConfig::from(config).namespaces([&home.ns]))?;
    let app = rig.want("app", json!({"/shared": rig.maps(&["a", "b"])})).await?;
    rig.says(&app, "DependenciesReady", "True").await?;
    // As if from a backup of the first cluster.
    let twin = copy_of(&edge.get("ConfigMap", "b").await?, "b");
    let twin = post(other.cluster, &config_maps_in(&home.ns), &twin).await?;
    rig.unregister(EDGE).await?;
    until("the removal", || manager.clusters().len() == 1).await?;

    address.route([stranger.config()])?;
    address.cut();
    let app = rig.want("app", json!({"/shared": rig.maps(&["a"])})).await?;
    let stranded = rig.says(&app, "Stranded", "now leads to another cluster").await?;
    assert_eq!(manager.clusters()[0].uid, Some(uid_of(&other).await?));
    assert_eq!(stranger.count(Request::is_write), 0);
    assert_eq!(other.get("ConfigMap", "b").await?, twin);

    rig.give_up(&stranded).await?;
    other.until("ConfigMap", "a", exists).await?;
    let app = home.until("App", "app", |app| condition(app, "Stranded")["status"] != "True").await?;
    assert_eq!(*record(&app), format!("shared@{}=ConfigMap", uid_of(&other).await?));
    assert_eq!(app["metadata"]["annotations"]["dynwatch/confirm-abandon"], Value::Null);
    assert!(exists(&edge.get("ConfigMap", "b").await?));
    Ok(other.cluster.stop_api_server(Stop::Kill).await?)
}

#[tokio::test]
async fn a_cluster_under_a_new_name_keeps_its_children() -> Result<()> {
    let rig = Rig::new().await?;
    let _running = rig.start()?;
    rig.settle(&["a", "b"]).await?;
    let before = rig.edge.get("ConfigMap", "a").await?;
    rig.register("renamed", &rig.proxy.config()).await?;
    rig.unregister(EDGE).await?;
    rig.want("app", json!({"renamed": rig.maps(&["a"])})).await?;

    let expected = format!("{}/renamed@{}=ConfigMap", rig.home.ns, uid_of(&rig.edge).await?);
    rig.home.until("App", "app", |app| *record(app) == expected).await?;
    rig.edge.until("ConfigMap", "b", Value::is_null).await?;
    assert_eq!(rig.edge.get("ConfigMap", "a").await?, before);
    Ok(())
}

#[tokio::test]
async fn owners_of_one_name_in_two_clusters_do_not_share_children() -> Result<()> {
    let rig = Rig::new().await?;
    let rival = Rig::between(rig.edge.clone(), rig.edge.clone()).await?;
    let (_running, (_, journal, _rival)) = (rig.start()?, rival.start()?);
    rig.settle(&["ours"]).await?;
    let ours = rig.edge.get("ConfigMap", "ours").await?;
    rival.settle(&["theirs"]).await?;
    for place in [EDGE, HOME] {
        journal.again("app", rival.want("app", json!({place: rig.maps(&["ours"])}))).await?;
    }
    journal.failed("app", "ours").await?;

    rival.home.delete("App", "app").await?;
    rival.home.until("App", "app", Value::is_null).await?;
    assert_eq!(rig.edge.get("ConfigMap", "ours").await?, ours);
    Ok(())
}
