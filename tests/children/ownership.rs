//! What is ours stays ours, and what only looks so is left alone.

use std::{sync::Arc, time::Duration};

use kube::api::DeleteParams;

use crate::{children::apply::Rig, support::*};

const HOUR: Duration = Duration::from_secs(3600);

/// A rig whose App `a` wants a child beside it and one in another namespace. Gives those two as stored.
pub async fn near_and_far(rig: &Rig) -> Result<([Value; 2], Journal, Running)> {
    let elsewhere = rig.scene.other_namespace("elsewhere").await?;
    let children = [config_map(&rig.scene.ns, "near"), config_map(&elsewhere, "far")];
    rig.set_spec(json!({"children": children})).await?;
    let maps = rig.built_in("v1/ConfigMap").namespaces([&rig.scene.ns, &elsewhere]);
    let (journal, running) = (rig.add_mirror(maps, |controller| controller)?, run(&rig.manager));
    let [near, far] = children.each_ref().map(|child| rig.scene.cluster.wait_for(child, exists));
    Ok((tokio::try_join!(near, far)?.into(), journal, running))
}

fn collection(child: &Value) -> String {
    config_maps_in(child["metadata"]["namespace"].as_str().unwrap())
}

pub async fn delete_app(scene: &Scene, how: DeleteParams) -> Result<()> {
    let apps = kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/apps", scene.group, scene.ns));
    Ok(scene.cluster.client()?.request_text(apps.delete("a", &how)?).await.map(drop)?)
}

#[tokio::test]
async fn a_copy_of_a_child_is_neither_pruned_nor_deleted_with_the_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, (children, journal, _running)) = (rig.scene.cluster, near_and_far(&rig).await?);
    let mut copies = Vec::new();
    for child in &children {
        copies.push(post(cluster, &collection(child), &copy_of(child, "created")).await?);
        copies.push(
            cluster
                .apply(&merged(copy_of(child, "applied"), json!({"metadata": {"managedFields": null}})))
                .await?,
        );
    }
    until("each to be spared", || logged(&["not deleting", &rig.scene.ns]).len() == 4).await?;
    rig.set_spec(
        json!({"children": [config_map(children[1]["metadata"]["namespace"].as_str().unwrap(), "far")]}),
    )
    .await?;
    cluster.wait_for(&children[0], Value::is_null).await?;
    rig.poke(&journal).await?;
    rig.scene.delete("App", "a").await?;
    tokio::try_join!(
        cluster.wait_for(&children[1], Value::is_null),
        cluster.wait_for(&rig.app, Value::is_null)
    )?;
    for copy in copies {
        assert_eq!(cluster.get(&copy).await?, Some(copy));
    }
    Ok(())
}

#[tokio::test]
async fn a_kind_that_returns_during_a_pass_is_not_pruned_by_it() -> Result<()> {
    for in_a_world in [false, true] {
        let rig = Rig::new().await?;
        let mut crd = rig.scene.install("Part").await?;
        let (parts, gate) = (rig.scene.watch(&rig.manager, "Part"), Arc::new(tokio::sync::Barrier::new(2)));
        let (watch, in_pass) = (parts.clone(), gate.clone());
        let pass = move |cx: Cx| {
            let (parts, gate) = (watch.clone(), in_pass.clone());
            async move {
                match parts.installed()? {
                    Some(_) => drop(cx.apply(&parts, named("p")).await?),
                    None => {
                        gate.wait().await;
                        gate.wait().await;
                    }
                }
                Ok::<_, Failure>(Action::done().prune())
            }
        };
        if in_a_world {
            let (apps, parts) = (rig.apps.clone(), parts.clone());
            rig.manager.add_world(
                WorldController::new("apps").reports_on(&apps).owns(&parts),
                move |world: World| {
                    let app = &world.entries(&apps).unwrap()[0];
                    world.prune(&parts, app).unwrap();
                    let passing = pass(world.context(app).unwrap());
                    async { passing.await.map(drop) }
                },
            )?;
        } else {
            add(&rig.manager, Controller::new("apps", &rig.apps).owns(&parts), move |_, cx| pass(cx));
        }
        let _running = run(&rig.manager);
        holds(&parts, &["p"]).await?;
        // Its objects stay while only another version is served.
        crd = crd.versions(&["v2"]);
        rig.scene.cluster.install(&crd).await?;
        gate.wait().await;
        rig.scene.cluster.install(&crd.versions(&["v1"])).await?;
        holds(&parts, &["p"]).await?;
        gate.wait().await;
        polls(&rig.proxy, 5).await?;
        assert_eq!(rig.proxy.count(|request| request.method() == "DELETE"), 0);
    }
    Ok(())
}

#[tokio::test]
async fn pruning_that_a_handled_error_holds_back_is_logged_once() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.apply(&maps, named("Not A Name")).await.unwrap_err();
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    rig.poke(&journal).await?;
    assert_eq!(logged(&["not pruning the children", &format!("{}/a", rig.scene.ns)]).len(), 1);
    assert!(rig.skipped("prune") >= 2.0);
    Ok(())
}

#[tokio::test]
async fn children_are_managed_again_after_a_restore_and_after_losing_their_reference() -> Result<()> {
    let mut rig = Rig::new().await?;
    let (cluster, (children, _, running)) = (rig.scene.cluster, near_and_far(&rig).await?);
    running.stop().await?;
    let spec = rig.scene.patch("App", "a", json!({"metadata": {"finalizers": null}})).await?["spec"].take();
    rig.scene.delete("App", "a").await?;
    let uid = rig.set_spec(spec).await?["metadata"]["uid"].take();
    for child in &children {
        cluster.delete(child).await?;
        let restored = copy_of(child, child["metadata"]["name"].as_str().unwrap());
        post(cluster, &collection(child), &merged(restored, json!({"metadata": {"ownerReferences": null}})))
            .await?;
    }

    rig.renew();
    let namespaces = children.each_ref().map(|child| child["metadata"]["namespace"].as_str().unwrap());
    let journal =
        rig.add_mirror(rig.built_in("v1/ConfigMap").namespaces(namespaces), |controller| controller)?;
    let _running = run(&rig.manager);
    let is_owned = |child: &Value| child["metadata"]["ownerReferences"][0]["uid"] == uid;
    cluster.wait_for(&children[0], is_owned).await?;
    cluster.wait_for(&children[1], |far| far["metadata"]["annotations"]["dynwatch/owner-uid"] == uid).await?;
    cluster.patch(&children[0], json!({"metadata": {"ownerReferences": null}})).await?;
    cluster.wait_for(&children[0], is_owned).await?;
    assert!(journal.calls().iter().all(|call| call.error.is_none()));

    // An owner in another namespace has no right to what names no owner.
    let unnamed = json!({"operator-sdk/primary-resource": null, "operator-sdk/primary-resource-type": null});
    cluster.patch(&children[1], json!({"metadata": {"annotations": unnamed}})).await?;
    journal.failed("a", "adopt it").await
}

#[tokio::test]
async fn a_released_child_is_not_owned_again_though_it_had_lost_its_reference() -> Result<()> {
    let rig = Rig::new().await?;
    let marked = json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}});
    rig.scene.create_with("ConfigMap", "child", marked).await?;
    let anothers = json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/other"}}});
    let anothers = rig.scene.create_with("ConfigMap", "anothers", anothers).await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.release(&maps, Adoption::named(["child", "anothers"])).await?;
        Ok(cx.apply(&maps, named("child")).await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    journal.failed("a", "adopt it").await?;
    assert_eq!(rig.scene.get("ConfigMap", "anothers").await?, anothers);
    Ok(())
}

#[tokio::test]
async fn annotations_copied_from_an_owner_do_not_make_the_child_its_owners() -> Result<()> {
    let rig = Rig::new().await?;
    let annotations = json!({
        "operator-sdk/primary-resource": "far/away", "operator-sdk/primary-resource-type": "Root.example.com",
        "dynwatch/owner-uid": "1", "dynwatch/applied-by": "other/roots", "team": "shop",
    });
    rig.scene.patch("App", "a", json!({"metadata": {"annotations": annotations}})).await?;
    rig.add(async |app, cx, maps| {
        let child = Partial::new(json!({"metadata": {"name": "child", "annotations": app.annotations()}}));
        Ok(cx.apply(&maps, child).await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    let child = rig.scene.until("ConfigMap", "child", exists).await?;
    assert_eq!(child["metadata"]["annotations"], json!({"dynwatch/applied-by": "test/apps", "team": "shop"}));
    Ok(())
}

#[tokio::test]
async fn an_owner_runs_at_once_when_an_object_in_its_childs_way_goes_watched_or_not() -> Result<()> {
    for selector in ["", "ours=yes"] {
        let rig = Rig::new().await?;
        rig.scene.create("ConfigMap", "child").await?;
        rig.set_spec(json!({"children": [{"metadata": {"name": "child", "labels": {"ours": "yes"}}}]}))
            .await?;
        let journal = rig.add_mirror(rig.built_in("v1/ConfigMap").labels(selector), |controller| {
            controller.backoff(HOUR, HOUR)
        })?;
        let _running = run(&rig.manager);
        journal.failed("a", "adopt it").await?;
        rig.scene.delete("ConfigMap", "child").await?;
        rig.scene.until("ConfigMap", "child", exists).await?;
        let declared = if selector.is_empty() { 1 } else { 2 };
        until("the extra watch to end", || open_watches(&rig.proxy, "configmaps") == declared).await?;
    }
    Ok(())
}

#[tokio::test]
async fn any_number_of_unwatched_objects_in_the_way_wake_their_owners_and_only_by_going() -> Result<()> {
    let mut rig = Rig::new().await?;
    let declare = |manager: &Manager| {
        let apps = manager.watch(rig.scene.describe("App").plural("apps"))?;
        let maps =
            manager.watch(Watch::<ConfigMap>::typed().namespaces([&rig.scene.ns]).labels("ours=yes"))?;
        let controller = Controller::new("apps", &apps).owns(&maps).backoff(HOUR, HOUR);
        Ok(add(manager, controller, move |_, cx| {
            let child = json!({"metadata": {"name": cx.key().name(), "labels": {"ours": "yes"}}});
            let apply = cx.apply(&maps, Partial::new(child));
            async { Ok(apply.await.map(|_| Action::done())?) }
        }))
    };
    let under_role = manager(rig.scene.under_derived_role(declare).await?);
    let journal = declare(&under_role)?;
    rig.manager = under_role;
    let names = Vec::from_iter((0..24).map(|number| format!("n{number}")));
    for name in &names {
        tokio::try_join!(rig.scene.create("App", name), rig.scene.create("ConfigMap", name))?;
    }
    let _running = run(&rig.manager);
    for name in &names {
        journal.failed(name, "adopt it").await?;
    }
    // They take none of the watches that reads have for themselves.
    assert_eq!(rig.manager.watch_statuses().iter().filter(|watch| watch.is_claimed()).count(), 1);
    for name in &names {
        let passes = journal.passes(name);
        rig.scene.patch("ConfigMap", name, json!({"data": {"still": "in the way"}})).await?;
        rig.scene.delete("ConfigMap", name).await?;
        rig.scene.until("ConfigMap", name, exists).await?;
        let failures =
            journal.calls().iter().filter(|call| call.key.name() == name && call.error.is_some()).count();
        assert_eq!(failures, passes, "{name}");
    }
    assert_eq!(rig.skipped("lookout"), 0.0);
    until("the claims to go", || metric(&rig.manager.metrics(), "dynwatch_claims", &[]) == Some(0.0)).await
}

#[tokio::test]
async fn an_object_in_the_way_that_has_changed_hands_wakes_its_owner_once() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("ConfigMap", "child").await?;
    rig.set_spec(json!({"children": [{"metadata": {"name": "child"}}]})).await?;
    let journal =
        rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller.backoff(HOUR, HOUR))?;
    let _running = run(&rig.manager);
    journal.failed("a", "adopt it").await?;
    let other = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other", "uid": "1"}});
    rig.scene.patch("ConfigMap", "child", owned_by(&other)).await?;
    journal.failed("a", "controlled by Pod other").await?;
    rig.flush(&journal).await?;
    let passes = journal.passes("a");
    rig.scene.patch("ConfigMap", "child", json!({"data": {"still": "theirs"}})).await?;
    rig.flush(&journal).await?;
    assert_eq!(journal.passes("a"), passes);
    Ok(())
}

#[tokio::test]
async fn a_child_in_a_terminating_namespace_gets_one_try_and_no_error() -> Result<()> {
    let rig = Rig::new().await?;
    let ([near, _], _, _running) = near_and_far(&rig).await?;
    // Without a controller manager, it stays terminating.
    rig.scene
        .cluster
        .delete(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": rig.scene.ns}}))
        .await?;
    eventually("creates to be refused", || async {
        rig.scene.create("ConfigMap", &format!("p{}", fastrand::u32(..))).await.is_err()
    })
    .await?;
    polls(&rig.proxy, 2).await?;
    let before = rig.writes();
    rig.scene.cluster.delete(&near).await?;
    until("the try", || rig.writes() > before).await?;
    polls(&rig.proxy, 10).await?;
    let errors = metric(&rig.manager.metrics(), "controller_runtime_reconcile_errors_total", &[]);
    assert_eq!(
        (rig.writes() - before, errors, logged(&["reconcile failed", &rig.scene.ns]).len()),
        (1, Some(0.0), 0)
    );
    Ok(())
}

/// Deletes the App in the foreground, and plays the garbage collector, which lets go once no child refers to it.
async fn delete_in_foreground(rig: &Rig, meanwhile: impl Future<Output = Result<()>>) -> Result<()> {
    delete_app(&rig.scene, DeleteParams::foreground()).await?;
    meanwhile.await?;
    let mut finalizers = rig.scene.get("App", "a").await?["metadata"]["finalizers"].take();
    finalizers.as_array_mut().unwrap().retain(|finalizer| finalizer != "foregroundDeletion");
    rig.scene.patch("App", "a", json!({"metadata": {"finalizers": finalizers}})).await.map(drop)
}

#[tokio::test]
async fn an_owner_deleted_in_the_foreground_waits_for_a_lingering_child_elsewhere() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, ([_, far], _, _running)) = (rig.scene.cluster, near_and_far(&rig).await?);
    cluster.patch(&far, json!({"metadata": {"finalizers": ["example.com/slow"]}})).await?;
    let is_deleting = |child: &Value| exists(&child["metadata"]["deletionTimestamp"]);
    delete_in_foreground(&rig, async { Ok(cluster.wait_for(&far, is_deleting).await.map(drop)?) }).await?;
    polls(&rig.proxy, 5).await?;
    assert!(exists(&rig.scene.get("App", "a").await?));
    cluster.patch(&far, json!({"metadata": {"finalizers": null}})).await?;
    rig.scene.until("App", "a", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn what_cleanup_applies_is_made_only_once_the_garbage_collector_has_let_go() -> Result<()> {
    struct Farewell(Handle<ConfigMap>, Journal);
    impl Reconciler<DynamicObject> for Farewell {
        async fn reconcile(&self, _: Arc<DynamicObject>, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done())
        }
        async fn cleanup(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
            self.1.note(Hook::Cleanup, cx.key().clone(), None, None);
            Ok(cx.apply(&self.0, named("job")).await.map(|_| Action::requeue_after(HOUR))?)
        }
    }
    let (rig, journal) = (Rig::new().await?, Journal::default());
    let controller = Controller::new("apps", &rig.apps).owns(&rig.maps).finalizer("example.com/farewell");
    rig.manager.add(controller, Farewell(rig.maps.clone(), journal.clone()))?;
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| exists(&app["metadata"]["finalizers"])).await?;
    delete_in_foreground(&rig, async {
        until("tries", || journal.count(Hook::Cleanup, "a") >= 2).await?;
        anyhow::ensure!(!exists(&rig.scene.get("ConfigMap", "job").await?), "it would have been collected");
        Ok(())
    })
    .await?;
    rig.scene.until("ConfigMap", "job", exists).await?;
    assert_eq!(metric(&rig.manager.metrics(), "controller_runtime_reconcile_errors_total", &[]), Some(0.0));
    Ok(())
}

#[tokio::test]
async fn an_object_in_the_way_that_cannot_be_watched_is_logged_once_and_counted() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("ConfigMap", "child").await?;
    rig.set_spec(json!({"children": [{"metadata": {"name": "child", "labels": {"ours": "yes"}}}]})).await?;
    let journal = rig.add_mirror(rig.built_in("v1/ConfigMap").labels("ours=yes"), |controller| {
        controller.backoff(HOUR, HOUR)
    })?;
    let _down = rig.proxy.inject(Fault::status(500, "down"), |request| {
        about("configmaps")(request) && request.parameter("limit").is_some_and(|limit| limit == "1")
    });
    let _running = run(&rig.manager);
    journal.failed("a", "adopt it").await?;
    rig.poke(&journal).await?;
    until("two failures", || rig.skipped("lookout") >= 2.0).await?;
    assert_eq!(logged(&["cannot look out for", &format!("{}/child", rig.scene.ns)]).len(), 1);
    Ok(())
}

#[tokio::test]
async fn an_owner_with_an_at_sign_in_its_name_takes_its_annotated_children_along() -> Result<()> {
    let scene = Scene::new().await?;
    let far = scene.other_namespace("far").await?;
    let manager = scene.manager();
    let roles = manager
        .watch(Watch::dynamic("rbac.authorization.k8s.io/v1/Role".parse()?).namespaces([&scene.ns]))?;
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces([&far]))?;
    let (controller, map) = (Controller::new("roles", &roles).owns(&maps), config_map(&far, "child"));
    manager.add_fn(controller, (maps, map.clone()), |_, cx, (maps, map)| async move {
        cx.apply(&maps, Partial::new(map)).await?;
        Ok(Action::done())
    })?;
    let _running = run(&manager);
    let role = crate::examples::webapp::child(
        "rbac.authorization.k8s.io/v1",
        "Role",
        &scene.ns,
        "alice@example.com",
    );
    scene.cluster.apply(&role).await?;
    scene.cluster.wait_for(&map, exists).await?;
    scene.cluster.delete(&role).await?;
    scene.cluster.wait_for(&role, Value::is_null).await?;
    assert_eq!(scene.cluster.get(&map).await?, None);
    Ok(())
}
