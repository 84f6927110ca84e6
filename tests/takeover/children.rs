//! What becomes of the fields that a predecessor has set in a child.

use super::*;

#[tokio::test]
async fn what_helm_has_set_restarts_nothing_at_the_adoption_and_goes_when_it_is_dropped() -> Result<()> {
    let rig = Rig::new().await?;
    let probed = with_container(&rig, json!({"livenessProbe": {"httpGet": {"port": 7000}}}));
    let metadata = json!({"labels": {"chart": "web-1"}, "annotations": {"helm.sh/resource-policy": "keep"}});
    let before = create_as(
        "helm",
        &rig,
        &merged(probed.clone(), json!({"metadata": metadata, "spec": {"replicas": 3}})),
    )
    .await?;
    rig.set_spec(json!({"child": probed})).await?;
    add_with(&rig, "apps/v1/Deployment", |apply| apply.adopt());
    let _running = run(&rig.manager);
    let adopted = rig.scene.cluster.wait_for(&probed, is_marked).await?;
    assert_eq!(adopted["spec"], before["spec"]);
    assert_eq!(
        (&adopted["metadata"]["labels"], &adopted["metadata"]["annotations"]["helm.sh/resource-policy"]),
        (&Value::Null, &json!("keep"))
    );

    rig.set_spec(json!({"child": deployment(&rig, json!({}))})).await?;
    let after = rig.scene.cluster.wait_for(&probed, |now| container(now)["livenessProbe"].is_null()).await?;
    assert_eq!(after["spec"]["replicas"], 3);
    Ok(())
}

#[tokio::test]
async fn a_predecessors_fields_go_in_one_restart_as_a_plan_has_shown_and_others_stay() -> Result<()> {
    let mut rig = Rig::new().await?;
    let old = with_container(&rig, json!({"env": [{"name": "OLD", "value": "1"}], "workingDir": "/old"}));
    let old = merged(merged(old, owned_by(&rig.app)), json!({"spec": {"minReadySeconds": 5}}));
    let before = create_as("old-operator", &rig, &old).await?;
    patch_as("autoscaler", &rig, &old, json!({"spec": {"replicas": 7}})).await?;
    patch_as(
        "kubectl-edit",
        &rig,
        &old,
        json!({"spec": {"template": {"metadata": {"annotations": {"mine": "1"}}}}}),
    )
    .await?;
    let new = with_container(&rig, json!({"image": "web:2"}));
    rig.set_spec(json!({"children": [new]})).await?;

    rig.manager = builder(rig.scene.config()).planning().build()?;
    rig.apps = rig.scene.watch(&rig.manager, "App");
    rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?;
    let plan = rig.manager.clone().plan().await?.to_string();
    for line in [
        "- spec.minReadySeconds: 5",
        "- spec.template.spec.containers[web].env[OLD].value",
        "+ spec.template.spec.containers[web].image",
        "! its Pods restart",
        "Restarts: 1.",
        "Failures: 0",
    ] {
        assert!(plan.contains(line), "{line} in {plan}");
    }

    rig.renew();
    let journal = rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?;
    let _running = run(&rig.manager);
    let after = rig.scene.cluster.wait_for(&new, is_marked).await?;
    let (spec, web) = (&after["spec"], container(&after));
    assert_eq!([&web["env"], &web["workingDir"], &spec["minReadySeconds"]], [&Value::Null; 3]);
    assert_eq!(
        json!([web["image"], spec["replicas"], spec["template"]["metadata"]["annotations"]["mine"]]),
        json!(["web:2", 7, "1"])
    );
    // One each for the autoscaler, the person and the template. A Deployment's annotations count too.
    assert_eq!(after["metadata"]["generation"], before["metadata"]["generation"].as_u64().unwrap() + 4);
    assert_eq!(managers(&after).iter().filter(|name| **name == "test/apps").count(), 1);
    rig.poke(&journal).await?;
    let writes = rig.writes();
    rig.poke(&journal).await?;
    assert_eq!(rig.writes(), writes);
    Ok(())
}

#[tokio::test]
async fn a_leftover_that_cannot_change_stays_and_is_counted_while_the_rest_goes() -> Result<()> {
    let rig = Rig::new().await?;
    let spec = |fields| {
        merged(
            rig.manifest("v1/Service", "child"),
            json!({"spec": merged(json!({"ports": [{"port": 80}]}), fields)}),
        )
    };
    let (new, old) = (spec(json!({})), spec(json!({"clusterIP": "None", "publishNotReadyAddresses": true})));
    let secret = merged(rig.manifest("v1/Secret", "child"), json!({"stringData": {"a": "1"}}));
    let old_secret = merged(
        secret.clone(),
        json!({"type": "example.com/own", "stringData": {"password": "2"}, "metadata": {"labels": {"old": "1"}}}),
    );
    for (kind, old, new) in [("v1/Service", &old, &new), ("v1/Secret", &old_secret, &secret)] {
        create_as("old-operator", &rig, &merged(old.clone(), owned_by(&rig.app))).await?;
        let (watch, new) = (rig.manager.watch(rig.built_in(kind))?, new.clone());
        add(&rig.manager, Controller::new(kind, &rig.apps).owns(&watch), move |_, cx| {
            let apply = cx.apply(&watch, Partial::new(new.clone())).replace(PropagationPolicy::Background);
            async { Ok(apply.await.map(|_| Action::done())?) }
        });
    }
    let _running = run(&rig.manager);
    let service = rig.scene.cluster.wait_for(&new, is_marked).await?;
    assert_eq!(
        json!([service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]]),
        json!(["None", null])
    );
    let secret = rig.scene.cluster.wait_for(&secret, is_marked).await?;
    assert_eq!(
        json!([secret["type"], secret["data"]["password"], secret["metadata"]["labels"]]),
        json!(["example.com/own", "Mg==", null])
    );
    assert!(rig.skipped("leftover") >= 1.0);
    assert_eq!(rig.proxy.count(|request| request.method() == "DELETE"), 0);
    Ok(())
}

#[tokio::test]
async fn a_former_field_manager_loses_what_it_has_added_to_a_child_that_is_ours_already() -> Result<()> {
    let mut rig = Rig::new().await?;
    let map = merged(rig.manifest("v1/ConfigMap", "child"), json!({"data": {"a": "1"}}));
    rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller)?;
    let running = run(&rig.manager);
    want(&rig, &map, exists).await?;
    running.stop().await?;
    patch_as("old-operator", &rig, &map, json!({"data": {"old": "1"}})).await?;
    patch_as("someone", &rig, &map, json!({"data": {"theirs": "1"}})).await?;

    for is_restart in [false, true] {
        rig.renew();
        let journal = rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| {
            controller.former_field_manager(" old-operator")
        })?;
        let requests = || rig.proxy.count(|request| request.path().ends_with("configmaps/child"));
        let (before, running) = (requests(), run(&rig.manager));
        rig.scene.cluster.wait_for(&map, |map| map["data"] == json!({"a": "1", "theirs": "1"})).await?;
        rig.poke(&journal).await?;
        rig.poke(&journal).await?;
        assert!(!is_restart || requests() == before + 1);
        running.stop().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_child_that_was_restored_with_everybodys_fields_in_one_entry_keeps_them() -> Result<()> {
    let rig = Rig::new().await?;
    let map = |data| merged(rig.manifest("v1/ConfigMap", "child"), json!({"data": data}));
    let mark = json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}});
    create_as(
        "backup",
        &rig,
        &merged(merged(map(json!({"a": "1", "theirs": "1"})), owned_by(&rig.app)), mark),
    )
    .await?;
    rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller)?;
    let _running = run(&rig.manager);
    let applied = want(&rig, &map(json!({"a": "2"})), |map| map["data"]["a"] == "2").await?;
    assert_eq!(applied["data"]["theirs"], "1");
    Ok(())
}
