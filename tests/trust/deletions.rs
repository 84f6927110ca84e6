//! Only what is ours is deleted, and nothing keeps an owner from going.

use std::sync::Arc;

use dynwatch_webhook::{Hook, Operation};
use k8s_openapi::api::{batch::v1::Job, core::v1::Secret};
use kube::api::PropagationPolicy::Background;

use super::*;
use crate::children::{
    ownership::{delete_app, near_and_far},
    readiness::pod_template,
};

#[tokio::test]
async fn a_child_that_moves_to_another_group_of_the_same_object_is_not_pruned() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps).may_own_any(), async |app, cx| {
        let manifest = &app.data["spec"];
        let events = cx.owns(Watch::dynamic(Kind::of_manifest(manifest)?)).await?.unwrap();
        cx.apply(&events, Partial::new(manifest.clone())).await?;
        Ok(Action::done().prune())
    });
    let about = json!({"kind": "App", "namespace": rig.scene.ns, "name": "a"});
    let common = json!({
        "eventTime": "2026-01-01T00:00:00.000000Z", "action": "A", "reason": "A", "type": "Normal",
        "reportingInstance": "a",
    });
    let event = |kind, fields| merged(merged(rig.manifest(kind, "child"), common.clone()), fields);
    let old = event("v1/Event", json!({"involvedObject": about, "reportingComponent": "a.test/a"}));
    let new = event("events.k8s.io/v1/Event", json!({"regarding": about, "reportingController": "a.test/a"}));
    rig.set_spec(old.clone()).await?;
    let _running = run(&rig.manager);
    let before = rig.scene.cluster.wait_for(&old, exists).await?;
    rig.set_spec(new).await?;
    assert_settled(&rig, &journal).await?;
    let after = rig.scene.cluster.get(&old).await?.unwrap_or_default();
    assert_eq!((deletes(&rig), &after["metadata"]["uid"]), (0, &before["metadata"]["uid"]));
    assert!(journal.calls().last().unwrap().error.is_none());
    Ok(())
}

#[tokio::test]
async fn a_dry_run_of_an_adoption_writes_nothing_on_the_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let prize = rig.scene.create("ConfigMap", "prize").await?;
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps).may_own_any(), async |_, cx| {
        let maps = cx.owns(Watch::<ConfigMap>::typed()).await?.unwrap();
        let reports = cx.adopt(&maps, Adoption::named(["prize"]).dry_run()).await?;
        assert!(matches!(reports[0].outcome(), AdoptionOutcome::Changed));
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    until("a pass that succeeds", || journal.calls().iter().any(|call| call.error.is_none())).await?;
    assert_eq!(
        [rig.scene.get("App", "a").await?, rig.scene.get("ConfigMap", "prize").await?],
        [rig.app, prize]
    );
    Ok(())
}

#[tokio::test]
async fn children_elsewhere_count_while_a_status_is_being_written() -> Result<()> {
    let mut rig = Rig::new().await?;
    let ([_, far], _, running) = near_and_far(&rig).await?;
    running.stop().await?;
    rig.renew();
    let maps = rig
        .built_in("v1/ConfigMap")
        .namespaces([&rig.scene.ns, far["metadata"]["namespace"].as_str().unwrap()]);
    let journal = rig.add_for(maps, Controller::owns, async |_, cx, _| {
        cx.set_status(json!({"step": 1}));
        let mut writing = Box::pin(cx.write_status());
        let _ = futures::poll!(&mut writing);
        let counted = cx.children()?.iter().count();
        writing.await?;
        Err(Terminal::new(anyhow::anyhow!("{counted} children")).into())
    });
    let _running = run(&rig.manager);
    until("the first pass", || !journal.calls().is_empty()).await?;
    let error = journal.calls()[0].error.clone().unwrap();
    assert!(error.contains("2 children"), "{error}");
    Ok(())
}

#[tokio::test]
async fn pruning_that_only_a_reconcile_can_ask_for_is_logged_and_counted() -> Result<()> {
    struct Prunes;

    impl Reconciler<DynamicObject> for Prunes {
        async fn reconcile(&self, _: Arc<DynamicObject>, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done())
        }

        async fn blocked(&self, _: Arc<DynamicObject>, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done().prune())
        }

        async fn cleanup(&self, _: Arc<DynamicObject>, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done().prune())
        }

        async fn deleted(&self, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done().prune())
        }
    }

    let rig = Rig::new().await?;
    rig.scene.patch("App", "a", json!({"metadata": {"finalizers": ["a.test/hold"]}})).await?;
    let controller = Controller::new("apps", &rig.apps).requires(&rig.scene.watch(&rig.manager, "Missing"));
    rig.manager.add(controller.finalizer("a.test/hold"), Prunes)?;
    let _running = run(&rig.manager);
    let is_logged = |hook| logged(&[&rig.scene.ns, "not pruning", hook]).len() == 1;
    until("the line about `blocked`", || is_logged("`blocked`")).await?;
    rig.scene.delete("App", "a").await?;
    until("the other lines", || is_logged("`cleanup`") && is_logged("`deleted`")).await?;
    assert!(rig.skipped("prune") >= 3.0);
    Ok(())
}

#[tokio::test]
async fn a_copy_of_an_adopted_child_outlives_the_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, elsewhere) = (rig.scene.cluster, rig.scene.other_namespace("elsewhere").await?);
    let [adopted, once, by_hand, by_0_2] =
        ["adopted", "once", "by-hand", "by-0-2"].map(|name| config_map(&elsewhere, name));
    for map in [&adopted, &once, &by_0_2] {
        cluster.apply(&merged(map.clone(), json!({"data": {"key": "theirs"}}))).await?;
    }
    let mut annotated = Partial::new(by_hand.clone());
    Owner::new(&rig.app)?.annotate(&mut annotated)?;
    cluster.apply(&annotated).await?;
    let annotations = json!({
        "operator-sdk/primary-resource": format!("{}/a", rig.scene.ns),
        "operator-sdk/primary-resource-type": format!("App.{}", rig.scene.group),
        "dynwatch/owner-uid": rig.app["metadata"]["uid"],
    });
    let as_0_2 = kube::api::PatchParams { field_manager: Some("test/apps".into()), ..Default::default() };
    let patch = kube::api::Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    kube::Api::<ConfigMap>::namespaced(cluster.client()?, &elsewhere)
        .patch("by-0-2", &as_0_2, &patch)
        .await?;
    // It cannot be told from a copy, and has always gone with its owner.
    let by_hand_in_0_2 =
        merged(config_map(&elsewhere, "by-hand-0-2"), json!({"metadata": {"annotations": annotations}}));
    cluster.apply(&by_hand_in_0_2).await?;

    let (maps, namespace) = (rig.built_in("v1/ConfigMap").namespaces([&elsewhere]), elsewhere.clone());
    let journal = rig.add_for(maps, Controller::owns, move |_, cx, maps| {
        let namespace = namespace.clone();
        async move {
            cx.adopt(&maps, Adoption::named(["adopted"]).namespace(&namespace)).await?;
            cx.apply(&maps, Partial::new(config_map(&namespace, "once"))).once().adopt().await?;
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    assert_settled(&rig, &journal).await?;
    let (originals, mut copies) = ([adopted, once, by_hand, by_0_2], Vec::new());
    for original in &originals {
        let stored = cluster.get(original).await?.unwrap();
        let name = format!("copy-of-{}", stored["metadata"]["name"].as_str().unwrap());
        let (collection, copy) = (config_maps_in(&elsewhere), copy_of(&stored, &name));
        journal.again("a", post(cluster, &collection, &copy)).await?;
        copies.push(cluster.get(&copy).await?);
    }
    rig.poke(&journal).await?;
    rig.scene.delete("App", "a").await?;
    for gone in originals.iter().chain([&by_hand_in_0_2, &rig.app]) {
        cluster.wait_for(gone, Value::is_null).await?;
    }
    for copy in copies {
        assert_eq!(cluster.get(copy.as_ref().unwrap()).await?, copy);
    }
    assert_eq!(logged(&["not deleting", &elsewhere, "copy-of-"]).len(), 4);
    Ok(())
}

/// Adopts and replaces the App's `spec` as the object `child`.
fn replace_spec(rig: &Rig, kind: &str) -> (Journal, Running) {
    let journal = rig.add_for(rig.built_in(kind), Controller::owns, async |app, cx, children| {
        let body = merged(json!({"metadata": {"name": "child"}}), app.data["spec"].clone());
        cx.apply(&children, Partial::new(body)).adopt().replace(Background).await?;
        Ok(Action::done())
    });
    (journal, run(&rig.manager))
}

#[tokio::test]
async fn an_object_that_was_never_ours_is_not_replaced() -> Result<()> {
    let rig = Rig::new().await?;
    let theirs = json!({"type": "example.com/theirs", "stringData": {"key": "theirs"}});
    let theirs = rig.scene.cluster.apply(&merged(rig.manifest("v1/Secret", "child"), theirs)).await?;
    rig.set_spec(json!({"type": "Opaque"})).await?;
    let (journal, _running) = replace_spec(&rig, "v1/Secret");
    journal.reconciled("a").await?;
    assert_eq!(rig.scene.cluster.get(&theirs).await?, Some(theirs));
    journal.failed("a", "this controller did not make it").await
}

#[tokio::test]
async fn a_job_that_a_webhook_rewrites_runs_once_for_each_body() -> Result<()> {
    let mut rig = Rig::new().await?;
    let scene = rig.scene.clone();
    let _hooks = third_party_hooks(&scene, |webhooks| {
        let hook = Hook::<Job>::typed().namespaces([&scene.ns]).operations([Operation::Create]);
        webhooks.mutate(hook, (), async |mut job, _, ()| {
            let container = &mut job.spec.as_mut().unwrap().template.spec.as_mut().unwrap().containers[0];
            container.image = container.image.take().map(|image| format!("{image}:{}", fastrand::u32(..)));
            container.env.iter_mut().for_each(|env| env.retain(|variable| variable.name != "BANNED"));
            Ok(job)
        })
    })
    .await?;
    let job = |image: &str| {
        let pod = json!({"spec": {"containers": [{"name": "a", "image": image, "env": [{"name": "BANNED"}, {"name": "FINE"}]}]}});
        json!({"spec": {"parallelism": 2, "template": merged(pod_template("Never"), pod)}})
    };
    let image = |job: &Value| job["spec"]["template"]["spec"]["containers"][0]["image"].to_string();
    let child = merged(rig.manifest("batch/v1/Job", "child"), job("one"));
    eventually("the hook", || async {
        scene.cluster.dry_run(&child).await.is_ok_and(|answer| image(answer.object()).contains(':'))
    })
    .await?;
    rig.set_spec(job("one")).await?;
    let (journal, running) = replace_spec(&rig, "batch/v1/Job");
    assert_settled(&rig, &journal).await?;

    running.stop().await?;
    rig.renew();
    let (journal, _running) = replace_spec(&rig, "batch/v1/Job");
    assert_settled(&rig, &journal).await?;
    // What can be changed is still repaired, and new labels are still set.
    scene.cluster.patch(&child, json!({"spec": {"parallelism": 9}})).await?;
    scene.cluster.wait_for(&child, |job| job["spec"]["parallelism"] == 2).await?;
    rig.set_spec(merged(job("one"), json!({"metadata": {"labels": {"new": "label"}}}))).await?;
    scene.cluster.wait_for(&child, |job| job["metadata"]["labels"]["new"] == "label").await?;
    assert_eq!(deletes(&rig), 0);
    assert!(journal.calls().iter().all(|call| call.error.is_none()));

    rig.set_spec(job("two")).await?;
    scene.cluster.wait_for(&child, |job| image(job).contains("two:")).await?;
    assert_settled(&rig, &journal).await?;
    assert_eq!(deletes(&rig), 1);
    Ok(())
}

#[tokio::test]
async fn a_rewritten_child_without_a_hash_of_its_body_is_not_replaced_by_its_like() -> Result<()> {
    let scene = Scene::new().await?;
    let secret = |text: &str| json!({"immutable": true, "stringData": {"key": text}});
    let job = |image: &str| {
        let pod = json!({"spec": {"containers": [{"name": "a", "image": image}]}});
        json!({"spec": {"template": merged(pod_template("Never"), pod)}})
    };
    let rigs = [Rig::new().await?, Rig::new().await?];
    let _hooks = third_party_hooks(&scene, |webhooks| {
        let hook = Hook::<Secret>::typed().namespaces([&rigs[0].scene.ns]).operations([Operation::Create]);
        webhooks.mutate(hook, (), async |mut secret, admission, ()| {
            admission.warn("rewritten");
            secret.data.iter_mut().flatten().for_each(|(_, value)| value.0.reverse());
            Ok(secret)
        })?;
        let hook = Hook::<Job>::typed().namespaces([&rigs[1].scene.ns]).operations([Operation::Create]);
        webhooks.mutate(hook, (), async |mut job, admission, ()| {
            admission.warn("rewritten");
            let container = &mut job.spec.as_mut().unwrap().template.spec.as_mut().unwrap().containers[0];
            container.image = container.image.take().map(|image| format!("mirror/{image}"));
            Ok(job)
        })
    })
    .await?;
    let cases = [("v1/Secret", ["one", "two"].map(secret)), ("batch/v1/Job", ["one", "two"].map(job))];
    for (mut rig, (kind, [first, second])) in rigs.into_iter().zip(cases) {
        let child = merged(rig.manifest(kind, "child"), first.clone());
        eventually("the hook", || async {
            scene.cluster.dry_run(&child).await.is_ok_and(|answer| answer.warnings() == ["rewritten"])
        })
        .await?;
        rig.set_spec(first).await?;
        let (journal, running) = replace_spec(&rig, kind);
        rig.poke(&journal).await?;
        running.stop().await?;
        // A Secret never has one, and nor has a child of release 0.2.
        let stored = scene.cluster.get(&child).await?.unwrap();
        assert_eq!(exists(&stored["metadata"]["annotations"]["dynwatch/body-hash"]), kind != "v1/Secret");
        scene
            .cluster
            .patch(&child, json!({"metadata": {"annotations": {"dynwatch/body-hash": null}}}))
            .await?;
        rig.renew();
        let (journal, _running) = replace_spec(&rig, kind);
        assert_settled(&rig, &journal).await?;
        assert_eq!((kind, deletes(&rig)), (kind, 0));
        rig.set_spec(second).await?;
        assert_settled(&rig, &journal).await?;
        assert_eq!((kind, deletes(&rig)), (kind, 1));
    }
    Ok(())
}

#[tokio::test]
async fn children_elsewhere_outlive_an_orphaning_delete_while_the_operator_is_down() -> Result<()> {
    let (orphan, foreground) = (kube::api::DeleteParams::orphan, kube::api::DeleteParams::foreground);
    for (how, is_repeated, stays) in
        [(orphan(), false, true), (orphan(), true, true), (foreground(), false, false)]
    {
        let mut rig = Rig::new().await?;
        let ([_, far], _, running) = near_and_far(&rig).await?;
        // Before the child is, so that a crash leaves no gap.
        let app = rig.scene.get("App", "a").await?;
        assert!(app["metadata"]["managedFields"].to_string().contains("dynwatch/orphan-tripwire"));
        running.stop().await?;
        delete_app(&rig.scene, how).await?;
        // As the garbage collector would.
        rig.scene.patch("App", "a", json!({"metadata": {"finalizers": ["test.dynwatch/apps"]}})).await?;
        if is_repeated {
            delete_app(&rig.scene, foreground()).await?;
        }
        rig.renew();
        let maps = rig.built_in("v1/ConfigMap").namespaces([far["metadata"]["namespace"].as_str().unwrap()]);
        rig.add_mirror(maps, |controller| controller)?;
        let _running = run(&rig.manager);
        rig.scene
            .until("App", "a", |app| !app["metadata"]["finalizers"].to_string().contains("dynwatch"))
            .await?;
        assert_eq!(rig.scene.cluster.get(&far).await?.is_some(), stays);
    }
    Ok(())
}

#[tokio::test]
async fn an_owner_is_not_ready_while_a_child_cannot_be_applied() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"not a key": "a"})).await?;
    rig.add(async |app, cx, maps| {
        let body = json!({"metadata": {"name": "child"}, "data": app.data["spec"]});
        let applied = cx.apply(&maps, Partial::new(body)).await;
        cx.set_condition(cx.children()?.ready_condition());
        Ok(applied.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    let app = rig.scene.until("App", "a", |app| exists(condition(app, "Ready"))).await?;
    assert_eq!(condition(&app, "Ready")["status"], "Unknown");
    rig.set_spec(json!({"key": "a"})).await?;
    rig.scene.until("App", "a", |app| condition(app, "Ready")["status"] == "True").await.map(drop)
}

#[tokio::test]
async fn a_world_tells_an_object_that_leaves_its_selector_from_one_that_is_deleted() -> Result<()> {
    let scene = Scene::new().await?;
    for name in ["deleted", "relabelled"] {
        scene.create_with("ConfigMap", name, json!({"metadata": {"labels": {"shard": "a"}}})).await?;
    }
    let (manager, told) = (scene.manager(), Arc::new(Mutex::new(Vec::new())));
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces([&scene.ns]).labels("shard=a"))?;
    let notes = told.clone();
    manager.add_world(WorldController::new("maps").watches(&maps), move |world: World| {
        let changes = world.changes().iter();
        notes
            .lock()
            .extend(changes.filter_map(|change| Some((change.key()?.name().to_owned(), change.type_()))));
        async { Ok(()) }
    })?;
    let _running = run(&manager);
    until("the first pass", || told.lock().len() == 2).await?;
    scene.delete("ConfigMap", "deleted").await?;
    scene.patch("ConfigMap", "relabelled", json!({"metadata": {"labels": {"shard": "b"}}})).await?;
    until("both changes", || told.lock().len() == 4).await?;
    assert_eq!(
        told.lock()[2..],
        [("deleted".into(), ChangeType::Deleted), ("relabelled".into(), ChangeType::Left)]
    );
    Ok(())
}

#[tokio::test]
async fn a_change_that_someone_has_frozen_is_undone_by_replacing() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"data": {"key": "ours"}})).await?;
    let (journal, _running) = replace_spec(&rig, "v1/ConfigMap");
    rig.poke(&journal).await?;
    rig.scene.patch("ConfigMap", "child", json!({"immutable": true, "data": {"key": "theirs"}})).await?;
    rig.scene.until("ConfigMap", "child", |child| child["data"]["key"] == "ours").await.map(drop)
}

#[tokio::test]
async fn a_status_that_can_never_be_stored_keeps_no_owner_from_going() -> Result<()> {
    /// Sets a status that is too large for etcd, or is malformed, in the hook that the App's name says.
    struct Bloats;

    impl Reconciler<DynamicObject> for Bloats {
        async fn reconcile(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
            if cx.key().name().starts_with("reconcile") {
                cx.set_status(json!({"id": 1, "log": "x".repeat(1_800_000)}));
            } else if cx.key().name() == "forbidden" {
                cx.set_status(json!({"id": 1}));
            }
            Ok(Action::done())
        }

        async fn cleanup(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
            match cx.key().name() {
                "reconcile-then-write" | "forbidden" => cx.write_status().await?,
                "cleanup" => cx.set_status(json!({"log": "x".repeat(1_800_000)})),
                "malformed" => cx.set_condition(Condition::new("Gone", true, "two words", "")),
                "refused" => cx.set_status(json!({"gone": true})),
                _ => {}
            }
            Ok(Action::done())
        }
    }

    let rig = Rig::new().await?;
    // As from a webhook that is down for good.
    let _refuses =
        rig.proxy.inject(Fault::status(500, "down"), |request| request.path().ends_with("refused/status"));
    let _forbids =
        rig.proxy.inject(Fault::status(403, "no"), |request| request.path().ends_with("forbidden/status"));
    rig.manager.add(Controller::new("apps", &rig.apps).finalizer("a.test/hold"), Bloats)?;
    let _running = run(&rig.manager);
    for name in ["reconcile", "reconcile-then-write", "cleanup", "malformed", "refused", "forbidden"] {
        let key = format!("{}/{name}", rig.scene.ns);
        rig.scene.create("App", name).await?;
        rig.scene.until("App", name, |app| exists(&app["metadata"]["finalizers"])).await?;
        if name.starts_with("reconcile") || name == "forbidden" {
            until("the refusal", || !logged(&[&format!("{key}:"), "cannot write the status"]).is_empty())
                .await?;
        }
        rig.scene.delete("App", name).await?;
        rig.scene.until("App", name, Value::is_null).await?;
        assert!(!logged(&["giving up", &format!("{key}:")]).is_empty(), "{name}");
    }
    Ok(())
}
