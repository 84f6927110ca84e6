use super::*;

#[tokio::test]
async fn the_leader_registers_once_mends_what_is_missing_and_leaves_edits_alone() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, configuration) = (stage.scene.cluster, stage.configuration());
    let declare =
        |manager: &Manager| stage.with_witness(Webhooks::new(manager, Address::url(&stage.service.url())?));
    let proxy = Proxy::start(stage.role(declare).await?).await?;
    let start = async || {
        let replica = Replica::start(manager(proxy.config()), declare)?;
        stage.service.route([replica.address])?;
        stage.until_witnessed().await?;
        anyhow::Ok(replica)
    };
    start().await?.running.stop().await?;
    let writes = proxy.count(Request::is_write);
    let replica = start().await?;
    polls(&proxy, 3).await?;
    // An older server drops the conditions, so each new leader offers them once.
    let offers = usize::from(!is_at_least(cluster, 28, "a restart without a write").await?);
    assert_eq!(proxy.count(Request::is_write), writes + offers, "a restart writes nothing");

    let mut hook = cluster.get(&configuration).await?.unwrap()["webhooks"][0].take();
    let bundle = std::mem::replace(&mut hook["clientConfig"]["caBundle"], Value::Null);
    hook["failurePolicy"] = "Ignore".into();
    cluster.patch(&configuration, json!({"webhooks": [hook]})).await?;
    let mended = cluster.wait_for(&configuration, |now| *ca_bundle(now) == bundle).await?;
    assert_eq!(mended["webhooks"][0]["failurePolicy"], "Ignore");
    replica.running.stop().await?;
    let _replica = start().await?;
    cluster.wait_for(&configuration, |now| now["webhooks"][0]["failurePolicy"] == "Fail").await?;

    // As another release would, while both run without an election.
    cluster
        .patch(&configuration, json!({"webhooks": [merged(hook, json!({"name": "other.hook.test"}))]}))
        .await?;
    let both = cluster.wait_for(&configuration, |now| exists(&now["webhooks"][1])).await?;
    assert_eq!(both["webhooks"][0]["name"], "other.hook.test");
    cluster.delete(&configuration).await?;
    cluster.wait_for(&configuration, |now| *ca_bundle(now) == bundle).await?;
    Ok(())
}

#[tokio::test]
async fn a_release_without_a_hook_removes_the_configuration_of_the_one_before() -> Result<()> {
    let stage = Stage::new().await?;
    let newer = stage.start(|manager| stage.with_witness(stage.webhooks(manager))).await?;
    stage.until_witnessed().await?;
    newer.running.stop().await?;
    let _older = stage.start(|manager| Ok(stage.webhooks(manager))).await?;
    stage.scene.cluster.wait_for(&stage.configuration(), Value::is_null).await?;
    Ok(())
}

#[tokio::test]
async fn printed_manifests_get_their_bundle_and_nothing_else_is_written() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, ns) = (stage.scene.cluster, &stage.scene.ns);
    let declare = |manager: &Manager| stage.with_witness(stage.webhooks(manager).register(false));
    let replica = stage.start(declare).await?;
    replica.until_unready(&["there is no ValidatingWebhookConfiguration"]).await?;
    assert_eq!(cluster.get(&stage.configuration()).await?, None);

    let [manifest] = declare(&Manager::offline(ns, "test").build()?)?.manifests().try_into().unwrap();
    let mut manifest = fitted(cluster, manifest).await?;
    let elsewhere =
        json!({"name": "other.hook.test", "clientConfig": {"service": {"name": "other"}}, "rules": []});
    let elsewhere = merged(manifest["webhooks"][0].clone(), elsewhere);
    manifest["webhooks"].as_array_mut().unwrap().push(elsewhere);
    cluster.apply(&manifest).await?;
    stage.until_witnessed().await?;
    assert_eq!(
        cluster.get(&manifest).await?.unwrap()["webhooks"][1]["clientConfig"]["caBundle"],
        Value::Null
    );

    replica.running.stop().await?;
    let refused = refusal(cluster.apply(&stage.widget(json!({}))).await);
    assert!(refused.contains("failed calling webhook"), "{refused}");
    Ok(())
}

#[tokio::test]
async fn every_right_to_write_is_limited_to_a_name() -> Result<()> {
    let stage = Stage::new().await?;
    let (ns, declare) = (&stage.scene.ns, |manager: &Manager| stage.with_witness(stage.webhooks(manager)));
    let offline = Manager::offline(ns, "test").build()?;
    declare(&offline)?.serve(LOOPBACK.into())?;
    let rights = |manager: &Manager| {
        let roles = manager.rbac(Rbac::new(ns, ns))?;
        let rules = roles.iter().flat_map(|role| role.data["rules"].as_array()).flatten();
        anyhow::Ok(Vec::from_iter(
            rules.map(|rule| json!([rule["resources"], rule["resourceNames"], rule["verbs"]])),
        ))
    };
    let (verbs, name) = (["create", "get", "list", "patch", "watch"], [format!("test.{ns}")]);
    let to_judge_scaling = [
        json!([["customresourcedefinitions"], [format!("widgets.{}", stage.scene.group)], ["get"]]),
        json!([["widgets"], null, ["get"]]),
    ];
    assert_eq!(
        rights(&offline)?,
        [
            json!([["mutatingwebhookconfigurations"], name, ["delete", "get"]]),
            json!([["validatingwebhookconfigurations"], name, ["list", "watch"]]),
            to_judge_scaling[0].clone(),
            to_judge_scaling[1].clone(),
            json!([["secrets"], ["test-webhook-ca"], verbs]),
            json!([["namespaces"], [ns], ["get"]]),
            json!([["validatingwebhookconfigurations"], name, ["create", "delete", "get", "patch"]]),
            json!([["clusterroles"], [format!("test-webhooks.{ns}")], ["delete", "get", "patch"]]),
        ]
    );

    let offline = Manager::offline(ns, "test").build()?;
    declare(&offline)?
        .register(false)
        .certificates(Certificates::files("tls.crt", "tls.key"))
        .serve(LOOPBACK.into())?;
    assert_eq!(rights(&offline)?, to_judge_scaling);

    // A kind without a scale needs nothing.
    let offline = Manager::offline(ns, "test").build()?;
    let mut webhooks =
        stage.webhooks(&offline).register(false).certificates(Certificates::files("tls.crt", "tls.key"));
    webhooks.validate(Hook::<ConfigMap>::typed(), (), async |_, _, ()| Ok(()))?;
    webhooks.serve(LOOPBACK.into())?;
    assert_eq!(offline.rbac(Rbac::new(ns, ns))?.iter().count(), 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_configuration_outlasts_a_restart_and_goes_with_the_namespace_or_the_roles() -> Result<()> {
    for (deletes_namespace, is_running) in [(true, false), (true, true), (false, false), (false, true)] {
        let stage = Stage::in_scene(Scene::with_controller_manager().await?).await?;
        let (cluster, ns) = (stage.scene.cluster, &stage.scene.ns);
        let declare = |manager: &Manager| stage.with_witness(stage.webhooks(manager));
        let first = stage.start(declare).await?;
        first.until_ready().await?;
        let uid = cluster.get(&stage.configuration()).await?.unwrap()["metadata"]["uid"].take();
        first.running.stop().await?;
        let second = stage.start(declare).await?;
        second.until_ready().await?;
        assert_eq!(cluster.get(&stage.configuration()).await?.unwrap()["metadata"]["uid"], uid);
        let _running = is_running.then_some(second.running);

        let offline = Manager::offline(ns, "test").build()?;
        declare(&offline)?.serve(LOOPBACK.into())?;
        let doomed = match deletes_namespace {
            true => vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": ns}})],
            false => offline.rbac(Rbac::new(ns, ns))?.iter().map(|role| json!(role)).collect(),
        };
        for object in doomed {
            cluster.delete(&object).await?;
        }
        cluster.wait_for(&stage.configuration(), Value::is_null).await?;
        assert!(cluster.get(&stage.scene.crd("Widget")).await?.is_some());
    }
    Ok(())
}

#[tokio::test]
async fn under_the_role_of_an_earlier_release_it_registers_all_the_same_and_says_what_is_missing()
-> Result<()> {
    let stage = Stage::new().await?;
    let user = stage.scene.user().await?;
    user.grant(Some(&stage.scene.ns), "secrets", OPERATE).await?;
    user.grant(None, "*.admissionregistration.k8s.io", OPERATE).await?;
    let replica =
        Replica::start(manager(user.config()), |manager| stage.with_witness(stage.webhooks(manager)))?;
    replica.until_ready().await?;
    assert!(!logged(&["may outlive the operator", &stage.scene.ns]).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_role_that_argo_cd_tracks_gets_no_owner_and_hooks_that_lead_elsewhere_are_not_ours() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, declare) =
        (stage.scene.cluster, |manager: &Manager| stage.with_witness(stage.webhooks(manager)));
    let config = stage.role(declare).await?;
    let role = crate::examples::webapp::child(
        "rbac.authorization.k8s.io/v1",
        "ClusterRole",
        "",
        &format!("test-webhooks.{}", stage.scene.ns),
    );
    let role = cluster
        .patch(&role, json!({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "a"}}}))
        .await?;
    let replica = Replica::start(manager(config), declare)?;
    replica.until_ready().await?;
    let mut stored = cluster.get(&stage.configuration()).await?.unwrap();
    assert_eq!(stored["metadata"]["ownerReferences"][0]["uid"], role["metadata"]["uid"]);
    assert_eq!(cluster.get(&role).await?, Some(role));

    stored["webhooks"][0]["clientConfig"]["service"]["name"] = "other".into();
    cluster.patch(&stage.configuration(), json!({"webhooks": stored["webhooks"]})).await?;
    replica.until_unready(&["its hooks are not all in"]).await
}
