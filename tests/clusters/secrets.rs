//! Kubeconfigs in Secrets, which tenants write.

use super::*;

#[tokio::test]
async fn credentials_are_rotated_without_a_list_and_revoked_without_a_loss() -> Result<()> {
    let rig = Rig::new().await?;
    let (edge, ns) = (&rig.edge, &rig.home.ns);
    let log_in = async |name: &str| {
        let mut config = rig.proxy.config();
        config.auth_info = tenant(edge, name).await?.config().auth_info;
        rig.register(EDGE, &config).await
    };
    let revoke = async |name: &str| edge.cluster.delete(&child("v1", "ServiceAccount", ns, name)).await;
    let (manager, _, _running) = rig.start()?;
    rig.settle(&["a"]).await?;
    let lists = rig.proxy.count(lists_of("configmaps"));
    log_in("second").await?;

    let is_by_second = |request: &Request| request.connection() == 1;
    until("the trial", || rig.proxy.count(is_by_second) > 0).await?;
    revoke("hub").await?;
    while rig.proxy.count(|request| is_by_second(request) && request.is_write()) == 0 {
        edge.delete("ConfigMap", "a").await?;
        edge.until("ConfigMap", "a", exists).await?;
    }
    assert_eq!(rig.proxy.count(lists_of("configmaps")), lists);

    revoke("second").await?;
    // The server remembers a token for some seconds, and asks for none again on a watch that is open.
    let is_refused = || {
        rig.proxy.cut();
        manager.clusters()[0].message.contains("does not accept the credentials")
    };
    until("the refusal", is_refused).await?;
    let app = rig.want("app", json!({EDGE: rig.maps(&["b"])})).await?;
    rig.says(&app, "DependenciesReady", "does not accept the credentials").await?;
    assert_eq!(rig.deletes(), 0);

    log_in("third").await?;
    edge.until("ConfigMap", "b", exists).await?;
    edge.until("ConfigMap", "a", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn a_kubeconfig_that_reaches_for_the_operators_means_is_refused_by_name() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, ns) = (&rig.home, &rig.home.ns);
    rig.unregister(EDGE).await?;
    let (folder, good) = (tempfile::tempdir()?, kubeconfig(&rig.edge, &rig.proxy.config())?);
    let (token, file) = (good["users"][0]["user"]["token"].as_str().unwrap(), folder.path().join("token"));
    std::fs::write(&file, token)?;
    let trace = folder.path().join("trace");
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trace]});
    let rows = [
        ("/users/0/user", json!({"exec": exec}), "`exec`"),
        ("/users/0/user", json!({"auth-provider": {"name": "oidc"}}), "`auth-provider`"),
        ("/users/0/user", json!({"token": null, "tokenFile": file}), "`tokenFile`"),
        ("/users/0/user", json!({"token": null}), "has no `token`"),
        ("/clusters/0/cluster", json!({"certificate-authority": file}), "`certificate-authority`"),
        (
            "/clusters/0/cluster",
            json!({"proxy-url": rig.proxy.config().cluster_url.to_string()}),
            "`proxy-url`",
        ),
        (
            "/clusters/0/cluster",
            json!({"server": format!("https://127.0.0.1:1/{}", "x".repeat(65_500))}),
            "longer than 2 KiB",
        ),
        ("", json!({"padding": "x".repeat(300_000)}), "larger than 256 KiB"),
    ];
    let (manager, _, _running) = rig.start()?;
    let app = rig.want("app", json!({EDGE: rig.maps(&["a"])})).await?;
    for (pointer, more, expected) in rows {
        let mut bad = good.clone();
        let part = bad.pointer_mut(pointer).unwrap();
        *part = merged(part.take(), more);
        home.cluster.apply(&secret(ns, EDGE, "kubeconfig", &bad)).await?;
        reaches(&manager, EDGE, ClusterState::Refused, expected).await?;
        rig.says(&app, "DependenciesReady", expected).await?;
    }
    assert!(!trace.exists() && rig.proxy.requests().is_empty());
    assert_eq!(home.get("ConfigMap", "a").await?, Value::Null);

    home.cluster.apply(&secret(ns, EDGE, "value", &good)).await?;
    rig.edge.until("ConfigMap", "a", exists).await?;
    assert!(logged(&[token]).is_empty());
    Ok(())
}

#[tokio::test]
async fn an_owner_uses_the_secrets_of_its_own_namespace_and_the_shared_ones() -> Result<()> {
    let rig = Rig::new().await?;
    let home = &rig.home;
    let (private, shared) = (home.other_namespace("private").await?, home.other_namespace("shared").await?);
    for namespace in [&private, &shared] {
        let secret = secret(namespace, EDGE, "kubeconfig", &kubeconfig(&rig.edge, &rig.proxy.config())?);
        let confined = json!({"metadata": {"annotations": {"dynwatch/namespaces": home.ns}}});
        home.cluster.apply(&merged(secret, confined)).await?;
    }
    rig.unregister(EDGE).await?;
    let manager = home.builder().namespaces([&home.ns, &private, &shared]).build()?;
    manager.add_clusters_from(ClusterSecrets::labelled(LABEL).shared_from(&shared))?;
    let journal = add(&manager, controller(home, &manager), reconcile);
    let _running = run(&manager);

    rig.want("app", json!({format!("{private}/edge"): rig.maps(&["a"])})).await?;
    journal.failed("app", "only the Secrets of its own namespace").await?;
    assert_eq!(rig.proxy.count(Request::is_write), 0);
    rig.want("app", json!({format!("{shared}/edge"): rig.maps(&["a"])})).await?;
    rig.edge.until("ConfigMap", "a", exists).await?;

    // Nor does a record that a tenant has written lead there.
    home.cluster.delete(&child("v1", "Secret", &shared, EDGE)).await?;
    until("the removal", || manager.clusters().len() == 1).await?;
    let forged = format!("{private}/edge@{}=ConfigMap", uid_of(&rig.edge).await?);
    let patch = json!({"metadata": {"annotations": {"clusters.test.dynwatch/apps": forged}}, "spec": {"children": null}});
    rig.says(&home.patch("App", "app", patch).await?, "Stranded", "is another namespace's").await?;
    assert_eq!(rig.deletes(), 0);
    Ok(())
}

#[tokio::test]
async fn a_servers_token_that_fits_in_no_url_is_refused() -> Result<()> {
    let rig = Rig::new().await?;
    let page = json!({"metadata": {"resourceVersion": "1", "continue": "x".repeat(65_000)}, "items": []});
    let _endless = rig.proxy.inject(Fault::body(200, page.to_string()), lists_of("configmaps"));
    let _running = rig.start()?;
    rig.want("app", json!({EDGE: rig.maps(&["a"])})).await?;
    until("the refusal", || !logged(&[&rig.home.ns, "path would be longer"]).is_empty()).await
}
