//! Finalizers, annotated children and the garbage collector.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::rbac::v1::ClusterRole;

use crate::support::*;

const FINALIZER: &str = "example.com/cleanup";

fn is_held(app: &Value) -> bool {
    exists(&app["metadata"]["finalizers"])
}

#[tokio::test]
async fn cleanup_runs_while_a_dependency_is_absent_and_waits_while_it_is_forbidden() -> Result<()> {
    let scene = Scene::new().await?;
    let (_, dependency) = (scene.install("App").await?, scene.install("Cert").await?);
    tokio::try_join!(scene.create("App", "a"), scene.create("App", "witness"))?;
    let (manager, proxy) = scene.proxied().await?;
    let (apps, certs) = (scene.watch(&manager, "App"), scene.watch(&manager, "Cert"));
    let journal = Journal::of(
        &manager,
        Controller::new("apps", &apps).requires(&certs).finalizer(FINALIZER).concurrency(1),
    );
    let _running = run(&manager);
    assert_eq!(scene.until("App", "a", is_held).await?["metadata"]["finalizers"], json!([FINALIZER]));

    let forbidden = proxy.inject(Fault::status(403, "no"), about("certs"));
    proxy.cut();
    reach(&certs, State::Forbidden).await?;
    scene.delete("App", "a").await?;
    scene.create("App", "later").await?;
    journal.saw(Hook::Blocked, "later").await?;
    assert_eq!(journal.count(Hook::Cleanup, "a"), 0);

    scene.cluster.uninstall(&dependency).await?;
    drop(forbidden);
    scene.until("App", "a", Value::is_null).await?;
    assert_eq!((journal.count(Hook::Cleanup, "a"), certs.availability().state()), (1, State::Absent));
    Ok(())
}

#[tokio::test]
async fn a_terminating_crd_stays_watched_until_cleanup_lets_it_go() -> Result<()> {
    struct Slow(Journal, std::sync::Arc<Mutex<bool>>);

    impl Reconciler<DynamicObject> for Slow {
        async fn reconcile(&self, _: std::sync::Arc<DynamicObject>, _: Cx) -> Result<Action, Failure> {
            Ok(Action::done())
        }

        async fn cleanup(&self, _: std::sync::Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
            self.0.note(Hook::Cleanup, cx.key().clone(), None, None);
            Ok(if *self.1.lock() { Action::done() } else { Action::requeue_after(Duration::from_millis(20)) })
        }
    }

    for watch_crds in [true, false] {
        let scene = Scene::new().await?;
        let (crd, _) = (scene.install("App").await?, scene.install("Parent").await?);
        scene.create("App", "a").await?;
        let manager = builder(scene.config()).watch_crds(watch_crds).build()?;
        let (apps, journal, finished) =
            (scene.watch(&manager, "App"), Journal::default(), std::sync::Arc::default());
        manager.add(
            Controller::new("apps", &apps).finalizer(FINALIZER),
            Slow(journal.clone(), std::sync::Arc::clone(&finished)),
        )?;
        let owned = apps.clone();
        let parents = add(
            &manager,
            Controller::new("parents", &scene.watch(&manager, "Parent")).owns(&apps),
            move |_, cx| {
                let apply = cx.apply(&owned, named("late"));
                async { Ok(apply.await.map(|_| Action::done())?) }
            },
        );
        let _running = run(&manager);
        scene.until("App", "a", is_held).await?;
        scene.cluster.delete(&crd).await?;
        reach(&apps, State::Terminating).await?;
        scene.create("Parent", "p").await?;
        parents.failed("p", "is Terminating").await?;
        until("repeated clean-up", || journal.count(Hook::Cleanup, "a") > 2).await?;
        *finished.lock() = true;
        reach(&apps, State::Absent).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_removed_last_finalizer_hides_the_object_while_the_watch_lags() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create_with("App", "a", json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
    scene.delete("App", "a").await?;
    let (manager, proxy) = scene.proxied().await?;
    let apps = scene.watch(&manager, "App");
    let _running = run(&manager);
    holds(&apps, &["a"]).await?;
    let lag = proxy.inject(Fault::stall(), watches_of("apps"));
    let journal = Journal::of(&manager, Controller::new("apps", &apps).finalizer(FINALIZER));
    holds(&apps, &[]).await?;
    drop(lag);
    journal.saw(Hook::Deleted, "a").await?;
    assert_eq!((journal.count(Hook::Cleanup, "a"), journal.passes("a")), (1, 0));
    Ok(())
}

#[tokio::test]
async fn a_finalizer_patch_keeps_one_that_was_added_meanwhile() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let (manager, proxy) = scene.proxied().await?;
    let journal =
        Journal::of(&manager, Controller::new("apps", &scene.watch(&manager, "App")).finalizer(FINALIZER));
    let (stall, _running) = (proxy.inject(Fault::stall(), Request::is_write), run(&manager));
    until("the patch", || proxy.count(Request::is_write) == 1).await?;
    scene.patch("App", "a", json!({"metadata": {"finalizers": ["example.com/theirs"]}})).await?;
    drop(stall);
    journal.reconciled("a").await?;
    assert_eq!(
        scene.get("App", "a").await?["metadata"]["finalizers"],
        json!(["example.com/theirs", FINALIZER])
    );
    Ok(())
}

/// The App `a` with a child beside it, one in another namespace, one without a namespace, and a `Part`
/// in the other namespace. Gives the first three.
async fn far_flung_children(scene: &Scene) -> Result<([Value; 3], Running)> {
    let elsewhere = scene.other_namespace("elsewhere").await?;
    tokio::try_join!(scene.install("App"), scene.install("Part"))?;
    let manager = scene.manager();
    let (apps, parts) = (scene.watch(&manager, "App"), scene.watch(&manager, "Part"));
    let (maps, roles) =
        (manager.watch(Watch::<ConfigMap>::typed())?, manager.watch(Watch::<ClusterRole>::typed())?);
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": scene.ns}});
    let children = [
        config_map(&scene.ns, "near"),
        merged(config_map(&elsewhere, "far"), json!({"data": {"k": "v"}})),
        role,
    ];
    let (bodies, part) =
        (children.clone().map(Partial::new), Partial::new(scene.crd("Part").object(&elsewhere, "p")));
    add(&manager, Controller::new("apps", &apps).owns(&maps).owns(&roles).owns(&parts), move |_, cx| {
        let [near, far, role] = bodies.clone();
        let part = parts.installed().map(|installed| installed.map(|_| cx.apply(&parts, part.clone())));
        let applies = (cx.apply(&maps, near), cx.apply(&maps, far), cx.apply(&roles, role));
        async {
            tokio::try_join!(applies.0, applies.1, applies.2)?;
            futures::future::OptionFuture::from(part?.map(IntoFuture::into_future)).await.transpose()?;
            Ok(Action::done().prune())
        }
    });
    let running = run(&manager);
    scene.create("App", "a").await?;
    for child in &children[1..] {
        let metadata = &scene.cluster.wait_for(child, exists).await?["metadata"];
        assert_eq!(metadata["ownerReferences"], Value::Null);
        assert_eq!(metadata["annotations"]["operator-sdk/primary-resource"], format!("{}/a", scene.ns));
        assert_eq!(
            metadata["annotations"]["operator-sdk/primary-resource-type"],
            format!("App.{}", scene.group)
        );
    }
    assert_eq!(scene.get("App", "a").await?["metadata"]["finalizers"], json!(["test.dynwatch/apps"]));
    Ok((children, running))
}

#[tokio::test]
async fn annotated_children_are_repaired_and_go_with_their_owner_though_a_kind_is_missing() -> Result<()> {
    let scene = Scene::new().await?;
    let ([_, far, role], _running) = far_flung_children(&scene).await?;
    scene.cluster.patch(&far, json!({"data": {"k": "drift"}})).await?;
    scene.cluster.wait_for(&far, |far| far["data"]["k"] == "v").await?;
    scene.cluster.delete(&role).await?;
    scene.cluster.wait_for(&role, exists).await?;

    scene.cluster.uninstall(&scene.crd("Part")).await?;
    scene.delete("App", "a").await?;
    scene.until("App", "a", Value::is_null).await?;
    assert_eq!((scene.cluster.get(&far).await?, scene.cluster.get(&role).await?), (None, None));
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_garbage_collector_spares_children_until_their_owner_goes() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    let (children, _running) = far_flung_children(&scene).await?;
    let uids = async || {
        futures::future::try_join_all(children.iter().map(|child| scene.cluster.wait_for(child, exists)))
            .await
    };
    let before = uids().await?;
    // Once this orphan is collected, the collector knows Apps and has looked at our children.
    let never_was = merged(scene.object("App", "never-was"), json!({"metadata": {"uid": "0"}}));
    scene.create_with("ConfigMap", "orphan", owned_by(&never_was)).await?;
    scene.until("ConfigMap", "orphan", Value::is_null).await?;
    assert_eq!(uids().await?, before);

    scene.delete("App", "a").await?;
    futures::future::try_join_all(children.iter().map(|child| scene.cluster.wait_for(child, Value::is_null)))
        .await?;
    Ok(())
}

#[tokio::test]
async fn an_orphaning_delete_spares_annotated_children() -> Result<()> {
    let scene = Scene::new().await?;
    let ([_, far, _], _running) = far_flung_children(&scene).await?;
    let apps = kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/apps", scene.group, scene.ns));
    scene.cluster.client()?.request_text(apps.delete("a", &kube::api::DeleteParams::orphan())?).await?;
    scene.until("App", "a", |app| app["metadata"]["finalizers"] == json!(["orphan"])).await?;
    assert_eq!(scene.cluster.get(&far).await?.unwrap()["metadata"]["annotations"], Value::Null);
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn children_are_spared_though_the_orphan_finalizer_is_gone_before_the_pass() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    let (manager, far) = (scene.manager(), config_map(&scene.other_namespace("elsewhere").await?, "far"));
    let owners = manager.watch(Watch::dynamic("v1/Secret".parse()?).namespaces([&scene.ns]))?;
    let (maps, body) = (manager.watch(Watch::<ConfigMap>::typed())?, Partial::new(far.clone()));
    let (go_on, held) = tokio::sync::watch::channel(false);
    add(&manager, Controller::new("owners", &owners).owns(&maps).concurrency(1), move |_, cx| {
        let (apply, mut held) =
            ((cx.key().name() == "owner").then(|| cx.apply(&maps, body.clone())), held.clone());
        async move {
            match apply {
                Some(apply) => drop(apply.await?),
                None => drop(held.wait_for(|go_on| *go_on).await?),
            }
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    let secret = |name| merged(config_map(&scene.ns, name), json!({"kind": "Secret"}));
    scene.cluster.apply(&secret("owner")).await?;
    scene.cluster.wait_for(&far, exists).await?;
    // It takes the only worker, so that no pass sees the owner while the garbage collector is at it.
    scene.cluster.apply(&secret("busy")).await?;
    let is_busy = || {
        let metrics = manager.metrics();
        metric(&metrics, "workqueue_longest_running_processor_seconds", &[]) > Some(0.5)
            && metric(&metrics, "workqueue_depth", &["priority=\"0\""]) == Some(0.0)
            && names(&owners).is_some_and(|names| names == ["busy", "owner"])
    };
    until("the worker to be held", is_busy).await?;

    delete_orphaning(&scene).await?;
    let is_ours_alone = |owner: Arc<DynamicObject>| {
        owner.metadata.deletion_timestamp.is_some() && owner.finalizers() == ["test.dynwatch/owners"]
    };
    until("the collector", || {
        owners.get(&scene.ns, "owner").is_ok_and(|owner| owner.is_some_and(is_ours_alone))
    })
    .await?;
    go_on.send(true)?;
    scene.cluster.wait_for(&secret("owner"), Value::is_null).await?;
    assert_eq!(
        scene.cluster.get(&far).await?.map(|far| far["metadata"]["annotations"].clone()),
        Some(Value::Null)
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn children_are_spared_though_the_collector_has_come_and_gone_while_the_operator_was_down() -> Result<()>
{
    let scene = Scene::with_controller_manager().await?;
    let far = config_map(&scene.other_namespace("elsewhere").await?, "far");
    let start = || -> Result<Running> {
        let manager = scene.manager();
        let owners = manager.watch(Watch::dynamic("v1/Secret".parse()?).namespaces([&scene.ns]))?;
        let (maps, body) = (manager.watch(Watch::<ConfigMap>::typed())?, Partial::new(far.clone()));
        add(&manager, Controller::new("owners", &owners).owns(&maps), move |_, cx| {
            let apply = cx.apply(&maps, body.clone());
            async move { Ok(apply.await.map(|_| Action::done())?) }
        });
        Ok(run(&manager))
    };
    let (owner, running) = (merged(config_map(&scene.ns, "owner"), json!({"kind": "Secret"})), start()?);
    scene.cluster.apply(&owner).await?;
    scene.cluster.wait_for(&far, exists).await?;
    running.stop().await?;

    delete_orphaning(&scene).await?;
    scene
        .cluster
        .wait_for(&owner, |owner| owner["metadata"]["finalizers"] == json!(["test.dynwatch/owners"]))
        .await?;
    let _running = start()?;
    scene.cluster.wait_for(&owner, Value::is_null).await?;
    assert!(scene.cluster.get(&far).await?.is_some());
    Ok(())
}

/// Deletes the Secret `owner` as `--cascade=orphan` does.
async fn delete_orphaning(scene: &Scene) -> Result<()> {
    let secrets = kube::core::Request::new(format!("/api/v1/namespaces/{}/secrets", scene.ns));
    scene
        .cluster
        .client()?
        .request_text(secrets.delete("owner", &kube::api::DeleteParams::orphan())?)
        .await?;
    Ok(())
}
