//! An apply leaves exactly what its body says, whatever was there before.

use crate::{children::apply::Rig, support::*};

fn child(rig: &Rig, api_version: &str, kind: &str, fields: Value) -> Value {
    merged(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": rig.scene.ns, "name": "child"}}),
        fields,
    )
}

pub fn deployment(rig: &Rig, spec: Value) -> Value {
    let container =
        json!({"name": "web", "image": "web:1", "ports": [{"name": "web", "containerPort": 7000}]});
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}});
    child(
        rig,
        "apps/v1",
        "Deployment",
        json!({"spec": merged(json!({"selector": {"matchLabels": {"a": "b"}}, "template": template}), spec)}),
    )
}

/// Has the App want `child`, and waits until that is as `holds` says.
pub async fn want(rig: &Rig, child: &Value, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    rig.set_spec(json!({"children": [child]})).await?;
    Ok(rig.scene.cluster.wait_for(child, holds).await?)
}

#[tokio::test]
async fn a_key_dropped_from_string_data_goes_also_if_an_earlier_release_wrote_it() -> Result<()> {
    for is_legacy in [false, true] {
        let rig = Rig::new().await?;
        let secret = |data| child(&rig, "v1", "Secret", json!({"stringData": data}));
        let both = secret(json!({"kept": "1", "revoked": "2"}));
        if is_legacy {
            let marked = merged(
                merged(both.clone(), owned_by(&rig.app)),
                json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}}),
            );
            let secrets = kube::core::Request::new(format!("/api/v1/namespaces/{}/secrets", rig.scene.ns));
            let request = secrets.patch(
                "child",
                &kube::api::PatchParams::apply("test/apps"),
                &kube::api::Patch::Apply(marked),
            )?;
            rig.scene.cluster.client()?.request_text(request).await?;
        }
        // The body has no `type`, which the server gives a default.
        rig.add_mirror(rig.built_in("v1/Secret").fields("type=Opaque"), |controller| controller)?;
        let _running = run(&rig.manager);
        if !is_legacy {
            want(&rig, &both, |secret| secret["data"]["revoked"] == "Mg==").await?;
            assert_eq!(rig.writes(), 1);
        }
        want(&rig, &secret(json!({"kept": "1"})), |secret| secret["data"] == json!({"kept": "MQ=="})).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_field_selector_is_checked_against_the_servers_defaults() -> Result<()> {
    let rig = Rig::new().await?;
    let pod = child(&rig, "v1", "Pod", json!({"spec": {"containers": [{"name": "c", "image": "i"}]}}));
    rig.set_spec(json!({"children": [pod]})).await?;
    let watch = |policy| rig.built_in("v1/Pod").fields(&format!("spec.restartPolicy={policy}"));
    let (never, running) = (rig.add_mirror(watch("Never"), |controller| controller)?, run(&rig.manager));
    never.failed("a", "fields do not match").await?;
    assert_eq!(rig.scene.cluster.get(&pod).await?, None);
    running.stop().await?;

    let (always, mut rig) = (watch("Always"), rig);
    rig.renew();
    let (_journal, _running) = (rig.add_mirror(always, |controller| controller)?, run(&rig.manager));
    Ok(rig.scene.cluster.wait_for(&pod, exists).await.map(drop)?)
}

#[tokio::test]
async fn a_field_goes_though_it_was_applied_under_another_field_manager() -> Result<()> {
    let mut rig = Rig::new().await?;
    for (manager, data) in [("first", json!({"a": "1", "b": "2"})), ("second", json!({"a": "1"}))] {
        let map = child(&rig, "v1", "ConfigMap", json!({"data": data}));
        rig.set_spec(json!({"children": [map]})).await?;
        rig.renew();
        rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller.field_manager(manager))?;
        let running = run(&rig.manager);
        assert_eq!(managers(&rig.scene.cluster.wait_for(&map, |map| map["data"] == data).await?), [manager]);
        running.stop().await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn what_only_a_deleted_owner_set_in_a_shared_child_goes_with_its_manager() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    let manager = scene.manager();
    let (owners, maps) = (
        manager.watch(Watch::dynamic("v1/Secret".parse()?).namespaces([&scene.ns]))?,
        scene.config_maps(&manager),
    );
    add(&manager, Controller::new("owners", &owners).owns(&maps), move |owner, cx| {
        let apply = cx
            .apply(&maps, Partial::new(json!({"metadata": {"name": "common"}, "data": owner.labels()})))
            .shared();
        async { Ok(apply.await.map(|_| Action::done())?) }
    });
    let _running = run(&manager);
    let owner = |name, labels| {
        merged(config_map(&scene.ns, name), json!({"kind": "Secret", "metadata": {"labels": labels}}))
    };
    for name in ["goes", "stays"] {
        scene.cluster.apply(&owner(name, json!({"x": "1", "y": "1"}))).await?;
    }
    scene.until("ConfigMap", "common", |common| managers(common).len() == 2).await?;
    scene.cluster.delete(&owner("goes", json!({}))).await?;
    scene.cluster.apply(&owner("stays", json!({"x": "1"}))).await?;
    scene
        .until("ConfigMap", "common", |common| {
            common["data"] == json!({"x": "1"}) && managers(common).len() == 1
        })
        .await
        .map(drop)
}

#[tokio::test]
async fn what_clashes_with_a_valid_body_is_cleared_and_nothing_else() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?;
    let (cluster, _running) = (rig.scene.cluster, run(&rig.manager));
    let mut stored = want(&rig, &deployment(&rig, json!({})), exists).await?;

    let container = &mut stored["spec"]["template"]["spec"]["containers"][0];
    container["ports"] =
        json!([{"name": "web", "containerPort": 7001}, {"name": "theirs", "containerPort": 9000}]);
    cluster
        .patch(&stored, json!({"spec": {"template": stored["spec"]["template"], "minReadySeconds": 5}}))
        .await?;
    let ports = |deployment: &Value| {
        let ports =
            deployment["spec"]["template"]["spec"]["containers"][0]["ports"].as_array().unwrap().iter();
        Vec::from_iter(ports.map(|port| port["containerPort"].as_u64().unwrap()))
    };
    cluster.wait_for(&stored, |deployment| ports(deployment) == [7000, 9000]).await?;

    let recreate = json!({"type": "Recreate"});
    let stored = want(&rig, &deployment(&rig, json!({"strategy": recreate})), |now| {
        now["spec"]["strategy"] == recreate
    })
    .await?;
    assert_eq!(stored["spec"]["minReadySeconds"], 5);
    // The field is ours alone, so it goes back to its default when we drop it.
    want(&rig, &deployment(&rig, json!({})), |now| now["spec"]["strategy"]["type"] == "RollingUpdate")
        .await?;
    assert!(journal.calls().iter().all(|call| call.error.is_none()));

    // A port that another manager applies is not ours to replace.
    let with_port = |number: u16| {
        let mut body = deployment(&rig, json!({}));
        let ports = &mut body["spec"]["template"]["spec"]["containers"][0]["ports"];
        ports.as_array_mut().unwrap().push(json!({"name": "contested", "containerPort": number}));
        body
    };
    cluster.apply(&with_port(8000)).await?;
    rig.set_spec(json!({"children": [with_port(8001)]})).await?;
    journal.failed("a", "Duplicate value").await
}

#[tokio::test]
async fn text_that_yaml_cannot_hold_is_stored_as_given() -> Result<()> {
    const TEXT: &str = "a\u{7f} \u{85} \u{92} \u{2028} \u{feff} \u{fffe} \u{1f600} z";
    let rig = Rig::new().await?;
    rig.add(async |_, cx, maps| {
        cx.set_condition(Condition::new("Odd", true, "Odd", TEXT));
        Ok(cx
            .apply(&maps, Partial::new(json!({"metadata": {"name": "child"}, "data": {"k": TEXT}})))
            .await
            .map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    rig.scene.until("ConfigMap", "child", |child| child["data"]["k"] == TEXT).await?;
    rig.scene.until("App", "a", |app| condition(app, "Odd")["message"] == TEXT).await.map(drop)
}

#[tokio::test]
async fn a_long_refusal_is_whole_for_code_and_keeps_its_cause_for_people() -> Result<()> {
    let rig = Rig::new().await?;
    let (jobs, refusals) =
        (rig.manager.watch(rig.built_in("batch/v1/Job"))?, std::sync::Arc::new(Mutex::new(Vec::new())));
    let record = refusals.clone();
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps).owns(&jobs), move |app, cx| {
        let container = json!({"name": "c", "image": format!("i:{:?}", app.metadata.generation), "args": ["s3cr3t-arg".repeat(200)]});
        let spec = json!({"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}});
        let (apply, record) = (
            cx.apply(&jobs, Partial::new(json!({"metadata": {"name": "job"}, "spec": spec}))),
            record.clone(),
        );
        async move {
            let applied = apply.await;
            if let Err(Error::Api(refusal)) = &applied {
                record.lock().push(refusal.status().message.clone());
            }
            Ok(applied.map(|_| Action::done())?)
        }
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.set_spec(json!(1)).await?;
    journal.failed("a", "spec.template: Invalid value: field is immutable").await?;
    assert!(refusals.lock()[0].len() > 2000 && refusals.lock()[0].ends_with("field is immutable"));
    until("the log line", || logged(&[&rig.scene.ns, "field is immutable"]).len() == 1).await?;
    assert!(logged(&["s3cr3t-arg"]).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_failed_connection_keeps_kubes_error_as_its_source() -> Result<()> {
    let (rig, has_source) = (Rig::new().await?, std::sync::Arc::new(Mutex::new(None)));
    let record = has_source.clone();
    rig.add(move |_, cx, maps| {
        let record = record.clone();
        async move {
            if let Err(error) = cx.apply(&maps, named("child")).await {
                *record.lock() =
                    Some(std::error::Error::source(&error).is_some_and(|source| source.is::<kube::Error>()));
            }
            Ok(Action::done())
        }
    });
    let (_held, _running) = (rig.proxy.inject(Fault::stall(), Request::is_write), run(&rig.manager));
    until("the apply", || rig.writes() == 1).await?;
    rig.proxy.cut();
    until("its failure", || has_source.lock().is_some()).await?;
    assert_eq!(*has_source.lock(), Some(true));
    Ok(())
}

#[tokio::test]
async fn nulls_are_stored_inside_the_fields_that_keep_them_and_nowhere_else() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.scene.install("Release").await?;
    let values = json!({"limits": null, "list": [null, {"a": null}]});
    for _process in 0..2 {
        let body =
            json!({"metadata": {"name": "child"}, "spec": {"values": values, "unset": null, "none": null}});
        let journal = rig.add_for(rig.scene.describe("Release"), Controller::owns, move |_, cx, releases| {
            let apply = cx
                .apply(&releases, Partial::new(body.clone()))
                .keep_nulls("spec.values")
                .keep_nulls("spec.none");
            async { Ok(apply.await.map(|_| Action::done())?) }
        });
        let running = run(&rig.manager);
        rig.poke(&journal).await?;
        assert_eq!(
            (rig.scene.get("Release", "child").await?["spec"].take(), rig.writes()),
            (json!({"values": values}), 1)
        );
        running.stop().await?;
        rig.renew();
    }
    Ok(())
}
