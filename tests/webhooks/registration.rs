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
    assert_eq!(proxy.count(Request::is_write), writes, "a restart writes nothing");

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
    until("readiness", || replica.manager.check_ready().is_ok()).await?;
    assert_eq!(cluster.get(&stage.configuration()).await?, None);

    let [mut manifest] = declare(&Manager::offline(ns, "test").build()?)?.manifests().try_into().unwrap();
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
            json!([["validatingwebhookconfigurations"], name, verbs]),
            to_judge_scaling[0].clone(),
            to_judge_scaling[1].clone(),
            json!([["secrets"], ["test-webhook-ca"], verbs])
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
