//! A predecessor's finalizers, and what it has written into a status.

use super::*;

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
async fn a_status_that_a_predecessor_has_left_just_as_we_want_it_becomes_ours_in_one_write() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.set_spec(json!({"a": 1})).await?;
    patch_as("old-operator", &rig, &rig.app, json!({"status": {"a": 1}})).await?;
    // Each is a release of its own. Some begin to set a field that is there already.
    for (spec, theirs, writes) in [
        (json!({"a": 1}), json!({}), 1),
        (json!({"a": 1}), json!({}), 1),
        (json!({"a": 1, "b": 1}), json!({"b": 1}), 2),
        (json!({"c": {"a": 1}}), json!({}), 4),
        (json!({"c": {"a": 1, "b": 1}}), json!({"c": {"b": 1}}), 5),
    ] {
        patch_as("old-operator", &rig, &rig.app, json!({"status": theirs})).await?;
        rig.set_spec(spec.clone()).await?;
        rig.renew();
        let journal = rig.add(async |app, cx, _| {
            cx.set_status(&app.data["spec"]);
            Ok(Action::done())
        });
        let running = run(&rig.manager);
        rig.poke(&journal).await?;
        running.stop().await?;
        assert_eq!((&rig.scene.get("App", "a").await?["status"], rig.writes()), (&spec, writes));
    }
    Ok(())
}

#[tokio::test]
async fn one_finalizer_holds_an_owner_until_its_children_elsewhere_have_gone_also_once_it_is_a_former_one()
-> Result<()> {
    for is_dropped in [false, true] {
        let mut rig = Rig::new().await?;
        let far = rig.scene.other_namespace("far").await?;
        let (cluster, child) = (rig.scene.cluster, config_map(&far, "child"));
        let maps = || Watch::dynamic("v1/ConfigMap".parse().unwrap()).namespaces([&far]);
        rig.set_spec(json!({"children": [child]})).await?;
        rig.add_mirror(maps(), |controller| controller.finalizer("a.test/b"))?;
        let running = run(&rig.manager);
        cluster.wait_for(&child, exists).await?;
        running.stop().await?;
        assert_eq!(rig.scene.get("App", "a").await?["metadata"]["finalizers"], json!(["a.test/b"]));

        rig.renew();
        let forbidden = rig.proxy.inject(Fault::status(403, "forbidden"), about("configmaps"));
        let declare = if is_dropped { Controller::former_finalizer } else { Controller::finalizer };
        let journal = rig.add_mirror(maps(), |controller| declare(controller, "a.test/b"))?;
        let _running = run(&rig.manager);
        journal.reconciled("a").await?;
        rig.scene.delete("App", "a").await?;
        journal.again(MARKER, rig.scene.create("App", MARKER)).await?;
        rig.idle().await?;
        let finalizer = if is_dropped { "test.dynwatch/apps" } else { "a.test/b" };
        assert_eq!(rig.scene.get("App", "a").await?["metadata"]["finalizers"], json!([finalizer]));
        drop(forbidden);
        rig.scene.until("App", "a", Value::is_null).await?;
        assert_eq!(cluster.get(&child).await?, None);
    }
    Ok(())
}

#[tokio::test]
async fn an_owner_that_has_lost_its_annotations_takes_its_children_along_and_one_can_be_let_go_for_a_roll_back()
-> Result<()> {
    for goes_back in [false, true] {
        let mut rig = Rig::new().await?;
        let far = rig.scene.other_namespace("far").await?;
        let (cluster, child) = (rig.scene.cluster, config_map(&far, "child"));
        let maps = || Watch::dynamic("v1/ConfigMap".parse().unwrap()).namespaces([&far]);
        rig.set_spec(json!({"children": [child]})).await?;
        let journal = rig.add_mirror(maps(), |controller| controller.finalizer("a.test/b"))?;
        let running = run(&rig.manager);
        rig.poke(&journal).await?;
        running.stop().await?;
        rig.renew();
        if goes_back {
            let journal =
                Journal::of(&rig.manager, Controller::new("apps", &rig.apps).former_finalizer("a.test/b"));
            let _running = run(&rig.manager);
            journal.reconciled("a").await?;
            assert_eq!(rig.scene.get("App", "a").await?["metadata"]["finalizers"], Value::Null);
        } else {
            rig.scene.patch("App", "a", json!({"metadata": {"annotations": null}})).await?;
            rig.scene.delete("App", "a").await?;
            rig.add_mirror(maps(), |controller| controller.finalizer("a.test/b"))?;
            let _running = run(&rig.manager);
            rig.scene.until("App", "a", Value::is_null).await?;
            assert_eq!(cluster.get(&child).await?, None);
        }
    }
    Ok(())
}
