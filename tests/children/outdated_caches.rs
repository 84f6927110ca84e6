//! Writes while the cache is behind the server, or holds what a restore of etcd has taken back.

use std::sync::atomic::Ordering::SeqCst;

use crate::{
    children::{
        apply::Rig,
        ownership::near_and_far,
        pruning::{deletes, started},
    },
    status::unsent::{passes, provision},
    support::*,
};

/// Writes the status of the App `a` under the controller's own field manager.
async fn as_another_replica(rig: &Rig, status: Value) -> Result<()> {
    let apps =
        kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/apps", rig.scene.group, rig.scene.ns));
    let body = kube::api::Patch::Apply(merged(rig.scene.object("App", "a"), json!({"status": status})));
    let request =
        apps.patch_subresource("status", "a", &kube::api::PatchParams::apply("test/apps").force(), &body)?;
    Ok(rig.scene.cluster.client()?.request_text(request).await.map(drop)?)
}

fn reads_the_app(request: &Request) -> bool {
    request.path().ends_with("/apps/a") && !request.is_write()
}

#[tokio::test]
async fn what_another_replica_has_put_in_the_status_meanwhile_stays() -> Result<()> {
    for in_a_world in [false, true] {
        let rig = Rig::new().await?;
        rig.set_spec(json!({"more": {"note": {"ours": 1}}})).await?;
        let (made, held) =
            (provision(&rig, in_a_world)?, rig.proxy.inject(Fault::stall(), Request::is_write));
        let _running = run(&rig.manager);
        until("the write", || rig.writes() == 1).await?;
        as_another_replica(&rig, json!({"id": 77, "zone": "b", "note": {"theirs": 2}})).await?;
        drop(held);
        let app = rig.scene.until("App", "a", |app| exists(condition(app, "Made"))).await?;
        assert_eq!(
            (&app["status"]["id"], &app["status"]["zone"], &app["status"]["note"], made.load(SeqCst)),
            (&json!(77), &json!("b"), &json!({"ours": 1, "theirs": 2}), 1)
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_status_that_a_read_has_found_stored_is_shown_while_the_watch_lags() -> Result<()> {
    for in_a_world in [false, true] {
        let rig = Rig::new().await?;
        let (made, held) =
            (provision(&rig, in_a_world)?, rig.proxy.inject(Fault::stall(), Request::is_write));
        let _running = run(&rig.manager);
        until("the write", || rig.writes() == 1).await?;
        let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
        // As if an earlier try had been stored, and its answer lost.
        let condition = json!({
            "type": "Made", "status": "True", "reason": "Made", "message": "", "observedGeneration": 1,
            "lastTransitionTime": "2000-01-01T00:00:00Z",
        });
        as_another_replica(&rig, json!({"id": 1, "conditions": [condition]})).await?;
        drop(held);
        until("the pass that follows a conflict", || passes(&rig) >= 2.0).await?;
        assert_eq!(made.load(SeqCst), 1);
    }
    Ok(())
}

#[tokio::test]
async fn an_unsent_status_is_shown_though_the_watch_has_just_become_forbidden() -> Result<()> {
    let rig = Rig::new().await?;
    let _down = rig.proxy.inject(Fault::status(503, "down"), Request::is_write);
    let (made, _running) = (provision(&rig, false)?, run(&rig.manager));
    // By then the backoff is long, so the next write is the resend that begins a pass.
    until("retries", || passes(&rig) >= 4.0).await?;
    let (writes, before, held) =
        (rig.writes(), passes(&rig), rig.proxy.inject(Fault::throttle(10), Request::is_write));
    until("a resend", || rig.writes() > writes).await?;
    drop(held);
    let _revoked = rig.proxy.inject(Fault::status(403, "revoked"), about("apps"));
    rig.proxy.cut();
    reach(&rig.apps, State::Forbidden).await?;
    until("the pass", || passes(&rig) > before).await?;
    assert_eq!(made.load(SeqCst), 1);
    Ok(())
}

#[tokio::test]
async fn a_status_is_not_sent_again_for_an_object_that_has_left_the_selector() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.apps = rig.manager.watch(rig.scene.describe("App").labels("!left"))?;
    let (_made, held) = (provision(&rig, false)?, rig.proxy.inject(Fault::stall(), Request::is_write));
    let _running = run(&rig.manager);
    until("the write", || rig.writes() == 1).await?;
    rig.scene.patch("App", "a", json!({"metadata": {"labels": {"left": "yes"}}})).await?;
    holds(&rig.apps, &[]).await?;
    drop(held);
    until("the end of the pass", || passes(&rig) >= 1.0).await?;
    assert!(rig.scene.get("App", "a").await?["status"].is_null());
    assert_eq!(names(&rig.apps), Some(Vec::new()));
    Ok(())
}

#[tokio::test]
async fn nothing_is_pruned_for_an_owner_that_the_server_has_otherwise_at_the_same_resource_version()
-> Result<()> {
    let (rig, _journal, _running) = started(&["child"]).await?;
    let held = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    let stored = rig.set_spec(json!({"apply": []})).await?;
    let restored = merged(stored, json!({"spec": {"apply": ["child"]}}));
    let _restore = rig.proxy.inject(Fault::body(200, restored.to_string()), reads_the_app);
    drop(held);
    let is_restored = |app: Option<std::sync::Arc<DynamicObject>>| {
        app.is_some_and(|app| app.data["spec"] == restored["spec"])
    };
    until("the check of the owner", || rig.proxy.count(reads_the_app) > 0).await?;
    rig.idle().await?;
    assert_eq!(deletes(&rig), 0);
    assert!(is_restored(rig.apps.get(&rig.scene.ns, "a")?));
    Ok(())
}

#[tokio::test]
async fn a_child_elsewhere_stays_if_the_server_does_not_have_its_owner_as_deleted() -> Result<()> {
    let rig = Rig::new().await?;
    let ([_, far], _journal, _running) = near_and_far(&rig).await?;
    let alive = rig.scene.get("App", "a").await?;
    let _restore = rig.proxy.inject(Fault::body(200, alive.to_string()), reads_the_app);
    rig.scene.delete("App", "a").await?;
    until("a read or a delete", || rig.proxy.count(reads_the_app) + deletes(&rig) > 0).await?;
    rig.idle().await?;
    assert_eq!((deletes(&rig), rig.scene.cluster.get(&far).await?.is_some()), (0, true));
    Ok(())
}

#[tokio::test]
async fn a_namesake_that_comes_and_goes_unseen_does_not_hide_a_deletion() -> Result<()> {
    let rig = Rig::new().await?;
    let apps = rig.manager.watch(rig.scene.describe("App").labels("!left"))?;
    let (journal, _running) = (Journal::of(&rig.manager, Controller::new("apps", &apps)), run(&rig.manager));
    journal.reconciled("a").await?;
    let looks_for_it =
        |request: &Request| about("apps")(request) && request.parameter("fieldSelector").is_some();
    let held = rig.proxy.inject(Fault::stall(), looks_for_it);
    rig.scene.delete("App", "a").await?;
    until("the look for it", || rig.proxy.count(looks_for_it) == 1).await?;

    let (_lag, before) = (rig.proxy.inject(Fault::stall(), watches_of("apps")), passes(&rig));
    rig.scene.create("App", "a").await?;
    drop(held);
    until("the end of that pass", || passes(&rig) > before).await?;
    rig.scene.delete("App", "a").await?;
    journal.saw(Hook::Deleted, "a").await
}

#[tokio::test]
async fn a_child_that_an_apply_finds_made_is_among_the_children() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let start = |manager: &Manager| {
        let maps = scene.config_maps(manager);
        let (controller, watch) =
            (Controller::new("apps", &scene.watch(manager, "App")).owns(&maps), maps.clone());
        add(manager, controller, move |app, cx| {
            let maps = watch.clone();
            async move {
                cx.apply(&maps, named("child")).await?;
                cx.set_status(
                    json!({"children": cx.children()?.iter().count(), "round": app.data["spec"]["round"]}),
                );
                Ok(Action::done())
            }
        });
        (maps, run(manager))
    };
    let (late, proxy) = scene.proxied().await?;
    let (maps, _running) = start(&late);
    reach(&maps, State::Ready).await?;
    let _lag = proxy.inject(Fault::stall(), watches_of("configmaps"));
    let held = proxy.inject(Fault::stall(), Request::is_write);

    let (_, first) = start(&scene.manager());
    scene.create_with("App", "app", json!({"spec": {"round": 1}})).await?;
    scene.until("App", "app", |app| app["status"]["round"] == 1).await?;
    first.stop().await?;
    drop(held);
    scene.patch("App", "app", json!({"spec": {"round": 2}})).await?;
    assert_eq!(scene.until("App", "app", |app| app["status"]["round"] == 2).await?["status"]["children"], 1);
    Ok(())
}
