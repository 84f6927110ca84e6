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
    // A client keeps to HTTP/1.1. On HTTP/2, a server closes each connection that has no credentials.
    let client = kube::Client::try_from(config)?;

    let (manager, _, _running) = rig.start()?;
    manager.add_cluster("shared", ClusterConfig::from(client).namespaces([&home.ns]))?;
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
    assert_eq!(record(&app), format!("shared@{}=ConfigMap", uid_of(&other).await?));
    assert_eq!(app["metadata"]["annotations"]["dynwatch/confirm-abandon"], Value::Null);
    assert!(exists(&edge.get("ConfigMap", "b").await?));
    Ok(other.cluster.stop_api_server(Stop::Kill).await?)
}

#[tokio::test]
async fn a_cluster_under_a_new_name_keeps_its_children() -> Result<()> {
    for is_spec_first in [false, true] {
        let rig = Rig::new().await?;
        let (manager, _, _running) = rig.start()?;
        let app = rig.settle(&["a", "b"]).await?;
        let before = rig.edge.get("ConfigMap", "a").await?;
        let rename_in_spec = async || rig.want("app", json!({"renamed": rig.maps(&["a"])})).await;
        if is_spec_first {
            rig.says(&rename_in_spec().await?, "DependenciesReady", "renamed is not there").await?;
            rig.register("renamed", &rig.proxy.config()).await?;
        } else {
            rig.register("renamed", &rig.proxy.config()).await?;
            reaches(&manager, "renamed", ClusterState::Connected, "").await?;
            rig.unregister(EDGE).await?;
            rig.says(&app, "DependenciesReady", "edge is not there").await?;
            let ready = || metric(&manager.metrics(), "dynwatch_cluster_watches", &["Ready"]);
            until("the watch under the new name", || ready() == Some(1.0)).await?;
            let app = rig.want("app", json!({EDGE: []})).await?;
            rig.says(&app, "DependenciesReady", "edge is not there").await?;
            assert_eq!(rig.deletes(), 0);
            rename_in_spec().await?;
        }
        let expected = format!("{}/renamed@{}=ConfigMap", rig.home.ns, uid_of(&rig.edge).await?);
        rig.home.until("App", "app", |app| record(app) == expected).await?;
        rig.edge.until("ConfigMap", "b", Value::is_null).await?;
        assert_eq!(rig.edge.get("ConfigMap", "a").await?, before);
    }
    Ok(())
}

#[tokio::test]
async fn a_name_that_is_confined_to_other_namespaces_does_not_stand_in() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    let far = edge.other_namespace("far").await?;
    let mut config = rig.proxy.config();
    config.auth_info = edge.config().auth_info;
    let confined = json!({"metadata": {"annotations": {"dynwatch/namespaces": far}}});
    home.cluster
        .apply(&merged(secret(&home.ns, "far", "value", &kubeconfig(edge, &config)?), confined))
        .await?;
    let _running = rig.start()?;
    rig.settle(&["a"]).await?;

    rig.want("app", json!({"far": [config_map(&far, "a")]})).await?;
    let expected = format!("{}/far@{}=ConfigMap", home.ns, uid_of(edge).await?);
    let app = home.until("App", "app", |app| record(app) == expected).await?;
    assert_eq!(edge.get("ConfigMap", "a").await?, Value::Null);

    rig.unregister("far").await?;
    rig.says(&app, "DependenciesReady", "far is not there").await?;
    home.delete("App", "app").await?;
    // The second child of another owner is made after this deletion has had its pass.
    for name in ["b", "c"] {
        rig.want("other", json!({EDGE: rig.maps(&[name])})).await?;
        edge.until("ConfigMap", name, exists).await?;
    }
    rig.says(&app, "Stranded", "far, which is not there").await.map(drop)
}

#[tokio::test]
async fn a_name_may_lead_to_the_operators_own_cluster() -> Result<()> {
    let home = Scene::new().await?;
    let rig = Rig::between(home.clone(), home).await?;
    let _running = rig.start()?;
    let app = rig.want("app", json!({HOME: rig.maps(&["here"]), EDGE: rig.maps(&["there"])})).await?;
    rig.says(&app, "DependenciesReady", "True").await?;
    rig.unregister(EDGE).await?;
    rig.says(&app, "DependenciesReady", "edge is not there").await?;
    rig.want("app", json!({HOME: [], EDGE: rig.maps(&["there"])})).await?;
    rig.home.until("ConfigMap", "here", Value::is_null).await?;
    rig.says(&rig.home.get("App", "app").await?, "DependenciesReady", "edge is not there").await?;
    assert!(exists(&rig.home.get("ConfigMap", "there").await?));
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

#[tokio::test]
async fn a_change_of_namespaces_while_the_operator_is_down_is_logged() -> Result<()> {
    let rig = Rig::new().await?;
    let (_, _, running) = rig.start()?;
    rig.settle(&["a"]).await?;
    running.stop().await?;
    let far = rig.edge.other_namespace("far").await?;
    let confined = json!({"metadata": {"annotations": {"dynwatch/namespaces": far}}});
    rig.home.cluster.patch(&child("v1", "Secret", &rig.home.ns, EDGE), confined).await?;
    rig.want("app", json!({})).await?;
    let _running = rig.start()?;
    let line = format!("namespaces of the cluster {}/edge have changed", rig.home.ns);
    until("the warning", || logged(&[&line]).len() == 1).await
}
