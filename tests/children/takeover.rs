//! Taking over from another operator, or from Helm.

use kube::{
    Api,
    api::{ApiResource, GroupVersionKind, Patch, PatchParams, PostParams, PropagationPolicy},
};

use crate::{
    children::{
        apply::Rig,
        fields::{deployment, want},
    },
    support::*,
};

fn api(rig: &Rig, object: &Value) -> Result<Api<DynamicObject>> {
    let types: kube::core::TypeMeta = serde_json::from_value(object.clone())?;
    let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(types)?);
    Ok(Api::namespaced_with(rig.scene.cluster.client()?, &rig.scene.ns, &resource))
}

/// As an operator that does not apply would.
async fn create_as(manager: &str, rig: &Rig, object: &Value) -> Result<Value> {
    let params = PostParams { field_manager: Some(manager.into()), ..PostParams::default() };
    Ok(json!(api(rig, object)?.create(&params, &serde_json::from_value(object.clone())?).await?))
}

async fn patch_as(manager: &str, rig: &Rig, object: &Value, patch: Value) -> Result<()> {
    let (api, name) = (api(rig, object)?, object["metadata"]["name"].as_str().unwrap());
    let params = PatchParams { field_manager: Some(manager.into()), ..PatchParams::default() };
    match patch.get("status") {
        Some(_) => api.patch_status(name, &params, &Patch::Merge(patch)).await?,
        None => api.patch(name, &params, &Patch::Merge(patch)).await?,
    };
    Ok(())
}

/// Adds a controller that applies the App's `spec.child` with `options`.
fn add_with(
    rig: &Rig,
    kind: &str,
    options: impl Fn(Apply<DynamicObject>) -> Apply<DynamicObject> + Send + Sync + 'static,
) -> Journal {
    rig.add_for(
        rig.built_in(kind),
        |controller, watch| controller.owns(watch),
        move |app, cx, watch| {
            let apply = options(cx.apply(&watch, Partial::new(app.data["spec"]["child"].clone())));
            async { Ok(apply.await.map(|_| Action::done())?) }
        },
    )
}

fn with_container(rig: &Rig, fields: Value) -> Value {
    let mut object = deployment(rig, json!({}));
    let container = &mut object["spec"]["template"]["spec"]["containers"][0];
    *container = merged(container.take(), fields);
    object
}

fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

fn is_marked(child: &Value) -> bool {
    exists(&child["metadata"]["annotations"]["dynwatch/applied-by"])
}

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
async fn a_status_field_that_a_predecessor_has_patched_goes_when_it_is_dropped() -> Result<()> {
    for is_declared in [false, true] {
        let rig = Rig::new().await?;
        // First, since the server keeps no record of managers for an object that has no field.
        rig.set_spec(json!({"endpoint": "a", "ours": 1})).await?;
        patch_as("old-operator", &rig, &rig.app, json!({"status": {"endpoint": "a", "old": {"a": 1}}}))
            .await?;
        patch_as("someone", &rig, &rig.app, json!({"status": {"theirs": 1}})).await?;
        let controller = Controller::new("apps", &rig.apps);
        let controller =
            if is_declared { controller.former_field_manager("old-operator") } else { controller };
        add(&rig.manager, controller, async |app, cx| {
            cx.set_status(&app.data["spec"]);
            Ok(Action::done())
        });
        let _running = run(&rig.manager);
        rig.scene.until("App", "a", |app| app["status"]["ours"] == 1).await?;
        rig.set_spec(json!({"ours": 2})).await?;
        let status = rig.scene.until("App", "a", |app| app["status"]["ours"] == 2).await?["status"].take();
        let old = if is_declared { json!({}) } else { json!({"old": {"a": 1}}) };
        assert_eq!(status, merged(json!({"ours": 2, "theirs": 1}), old));
    }
    Ok(())
}

#[tokio::test]
async fn former_finalizers_are_answered_or_swapped_and_the_pass_sees_the_one_that_it_has_added() -> Result<()>
{
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let held =
        json!({"metadata": {"finalizers": ["old.example.com", "other.example.com/x", "example.com/older"]}});
    for name in ["living", "going"] {
        scene.create_with("App", name, held.clone()).await?;
    }
    scene.delete("App", "going").await?;
    let describe = |manager: &Manager| {
        let apps = manager.watch(scene.describe("App").plural("apps"))?;
        let controller = Controller::new("apps", &apps).finalizer("apps.example.com");
        anyhow::Ok(Journal::of(
            manager,
            controller.former_finalizer("old.example.com").former_finalizer("example.com/older"),
        ))
    };
    let manager = manager(scene.under_derived_role(describe).await?);
    let (journal, _running) = (describe(&manager)?, run(&manager));
    scene
        .until("App", "going", |app| app["metadata"]["finalizers"] == json!(["other.example.com/x"]))
        .await?;
    journal.saw(Hook::Cleanup, "going").await?;
    journal.reconciled("living").await?;
    let first = journal.calls().into_iter().find(|call| call.key.name() == "living").unwrap().object.unwrap();
    assert_eq!(first.finalizers(), ["other.example.com/x", "apps.example.com"]);
    assert_eq!(scene.get("App", "living").await?["metadata"]["finalizers"], json!(first.finalizers()));

    let apps = scene.watch(&manager, "App");
    for controller in [
        Controller::new("a", &apps).former_finalizer("orphan"),
        Controller::new("a", &apps).finalizer("a/b").former_finalizer("a/b"),
    ] {
        assert!(matches!(manager.add(controller, Journal::default()), Err(Error::Invalid { .. })));
    }
    Ok(())
}

#[tokio::test]
async fn a_child_that_becomes_unowned_loses_its_owner_also_if_it_is_made_once_or_elsewhere() -> Result<()> {
    for (is_once, is_elsewhere) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::new().await?;
        let namespace =
            if is_elsewhere { rig.scene.other_namespace("far").await? } else { rig.scene.ns.clone() };
        let map = config_map(&namespace, "child");
        let watch = Watch::dynamic("v1/ConfigMap".parse()?).namespaces([&namespace]);
        let journal = rig.add_for(
            watch,
            |controller, watch| controller.owns(watch),
            move |app, cx, watch| {
                let apply = cx.apply(&watch, Partial::new(app.data["spec"]["child"].clone()));
                let apply = if is_once { apply.once() } else { apply };
                let apply = if app.data["spec"]["free"] == true { apply.unowned() } else { apply };
                async { Ok(apply.await.map(|_| Action::done().prune())?) }
            },
        );
        rig.set_spec(json!({"child": map})).await?;
        let _running = run(&rig.manager);
        let names_owner = |map: &Value| {
            let metadata = &map["metadata"];
            json!([metadata["ownerReferences"], metadata["annotations"]])
                .to_string()
                .contains(rig.app["metadata"]["uid"].as_str().unwrap())
        };
        let owned = rig.scene.cluster.wait_for(&map, names_owner).await?;
        rig.set_spec(json!({"child": map, "free": true})).await?;
        rig.scene.cluster.wait_for(&map, |map| !names_owner(map)).await?;
        rig.poke(&journal).await?;
        assert_eq!(rig.scene.cluster.get(&map).await?.unwrap()["metadata"]["uid"], owned["metadata"]["uid"]);
        assert!(journal.calls().iter().all(|call| call.error.is_none()), "{:?}", journal.calls());
    }
    Ok(())
}

#[tokio::test]
async fn a_child_can_have_another_child_as_its_owner_and_an_entry_tells_that() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"n": "1"})).await?;
    let journal = rig.add(async |app, cx, maps| {
        let parent = cx.apply(&maps, named("parent")).await?;
        let metadata =
            json!({"name": "leaf", "namespace": cx.key().namespace(), "annotations": {"unset": null}});
        let mut leaf = Partial::new(json!({"metadata": metadata, "data": app.data["spec"]}));
        Owner::from(&*parent).control(&mut leaf)?;
        let leaf = cx.apply(&maps, leaf).unowned().await?;
        assert_eq!(leaf.owner_references()[0].uid, parent.uid());
        assert_eq!(leaf.created(), leaf.object()?.metadata.creation_timestamp.as_ref().map(|time| time.0));
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.set_spec(json!({"n": "2"})).await?;
    rig.scene.until("ConfigMap", "leaf", |leaf| leaf["data"]["n"] == "2").await?;
    rig.scene.delete("ConfigMap", "parent").await?;
    let parent = rig.scene.until("ConfigMap", "parent", exists).await?;
    rig.scene
        .until("ConfigMap", "leaf", |leaf| {
            leaf["metadata"]["ownerReferences"][0]["uid"] == parent["metadata"]["uid"]
        })
        .await
        .map(drop)
}

#[tokio::test]
async fn a_child_that_was_made_once_follows_its_owners_version() -> Result<()> {
    let rig = Rig::new().await?;
    let mut owned = merged(rig.manifest("v1/Secret", "child"), owned_by(&rig.app));
    owned["metadata"]["ownerReferences"][0]["apiVersion"] = format!("{}/v1alpha1", rig.scene.group).into();
    rig.scene.cluster.apply(&owned).await?;
    rig.set_spec(json!({"child": rig.manifest("v1/Secret", "child")})).await?;
    add_with(&rig, "v1/Secret", |apply| apply.once());
    let _running = run(&rig.manager);
    let follows =
        |secret: &Value| secret["metadata"]["ownerReferences"][0]["apiVersion"] == rig.app["apiVersion"];
    Ok(rig.scene.cluster.wait_for(&owned, follows).await.map(drop)?)
}

#[tokio::test]
async fn a_custom_object_without_a_number_of_replicas_is_scaled() -> Result<()> {
    let rig = Rig::new().await?;
    let mut crd = json!(rig.scene.crd("Pool"));
    crd["spec"]["versions"][0]["subresources"]["scale"] =
        json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
    rig.scene.cluster.install(&crd).await?;
    rig.scene.create("Pool", "p").await?;
    let journal = rig.add_for(
        rig.scene.describe("Pool"),
        |controller, watch| controller.scales(watch),
        async |_, cx, pools| {
            let pool = pools.installed()?.unwrap().entry(cx.key().namespace(), "p")?.unwrap();
            assert_eq!(cx.scale(&pools, &pool, 0).await?.object()?.data["spec"]["replicas"], 0);
            Ok(Action::done())
        },
    );
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    assert_eq!(journal.calls()[0].error, None);
    Ok(())
}

#[tokio::test]
async fn a_pod_that_gains_a_container_and_a_service_with_a_fixed_port_are_replaced() -> Result<()> {
    let container = |name| json!({"name": name, "image": "i"});
    // In the part of the range that the server gives out last.
    let service = |address, port| json!({"type": "NodePort", "clusterIP": address, "ports": [{"port": 80, "nodePort": port}]});
    for (kind, before, after) in [
        (
            "v1/Pod",
            json!({"containers": [container("a")]}),
            json!({"containers": [container("a"), container("b")]}),
        ),
        ("v1/Service", service("127.10.0.201", 30041), service("127.10.0.202", 30041)),
    ] {
        let rig = Rig::new().await?;
        let child = |spec| merged(rig.manifest(kind, "child"), json!({"spec": spec}));
        rig.set_spec(json!({"child": child(before)})).await?;
        let journal = add_with(&rig, kind, |apply| apply.replace(PropagationPolicy::Background));
        let _running = run(&rig.manager);
        let first = rig.scene.cluster.wait_for(&child(json!({})), exists).await?;
        rig.set_spec(json!({"child": child(after)})).await?;
        let second = rig
            .scene
            .cluster
            .wait_for(&first, |now| exists(now) && now["metadata"]["uid"] != first["metadata"]["uid"])
            .await?;
        if kind == "v1/Service" {
            let theirs =
                merged(rig.manifest(kind, "theirs"), json!({"spec": service("127.10.0.203", 30042)}));
            rig.scene.cluster.apply(&theirs).await?;
            let ports = json!([{"name": "own", "port": 80, "nodePort": 30041}, {"name": "theirs", "port": 81, "nodePort": 30042}]);
            rig.set_spec(
                json!({"child": child(merged(service("127.10.0.204", 0), json!({"ports": ports})))}),
            )
            .await?;
            journal.failed("a", "already allocated").await?;
            assert_eq!(
                rig.scene.cluster.get(&second).await?.unwrap()["metadata"]["uid"],
                second["metadata"]["uid"]
            );
        }
    }
    Ok(())
}

#[test]
fn a_list_of_manifests_is_refused_by_name() {
    for (api_version, kind) in [("v1", "List"), ("v1", "ConfigMapList"), ("apps/v1", "DeploymentList")] {
        let refusal =
            Kind::of_manifest(&json!({"apiVersion": api_version, "kind": kind, "items": []})).unwrap_err();
        assert!(refusal.to_string().contains(&format!("it is a {kind};")), "{refusal}");
    }
    assert!(
        Kind::of_manifest(
            &json!({"apiVersion": "a.test/v1", "kind": "AllowList", "metadata": {"name": "a"}, "items": []})
        )
        .is_ok()
    );
}

#[tokio::test]
async fn a_former_managers_status_field_that_must_stay_does_not_hold_up_the_rest() -> Result<()> {
    for rule in [
        json!({"properties": {"phase": {"type": "string", "default": "Old"}}}),
        json!({"required": ["phase"]}),
    ] {
        let scene = Scene::new().await?;
        let status = json!({"type": "object", "properties": {"phase": {"type": "string"}, "ours": {"type": "integer"}}});
        let mut crd = json!(scene.crd("Pool"));
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
            json!({"status": merged(status, rule)});
        scene.cluster.install(&crd).await?;
        let pool = scene.create_with("Pool", "p", json!({"spec": {"a": 1}})).await?;
        let pools = Api::<DynamicObject>::namespaced_with(
            scene.cluster.client()?,
            &scene.ns,
            &ApiResource::from_gvk(&GroupVersionKind::gvk(&scene.group, "v1", "Pool")),
        );
        let params = PatchParams { field_manager: Some("old".into()), ..PatchParams::default() };
        pools.patch_status("p", &params, &Patch::Merge(json!({"status": {"phase": "Old"}}))).await?;
        let (manager, proxy) = scene.proxied().await?;
        add(
            &manager,
            Controller::new("pools", &scene.watch(&manager, "Pool")).former_field_manager("old"),
            async |_, cx| {
                cx.set_status(json!({"ours": 1}));
                Ok(Action::done())
            },
        );
        let _running = run(&manager);
        scene.cluster.wait_for(&pool, |pool| pool["status"] == json!({"phase": "Old", "ours": 1})).await?;
        assert_eq!(proxy.count(Request::is_write), 2);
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

#[tokio::test]
async fn an_unowned_child_that_is_made_once_keeps_the_owner_that_its_body_names() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |app, cx, maps| {
        let mut child =
            Partial::new(json!({"metadata": {"name": "child", "namespace": cx.key().namespace()}}));
        Owner::new(&*app)?.share(&mut child)?;
        Ok(cx.apply(&maps, child).unowned().once().await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.poke(&journal).await?;
    let child = rig.scene.get("ConfigMap", "child").await?;
    assert_eq!(child["metadata"]["ownerReferences"][0]["uid"], rig.app["metadata"]["uid"]);
    Ok(())
}
