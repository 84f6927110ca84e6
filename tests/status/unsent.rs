//! A status that a pass has set is never lost.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use crate::{
    children::apply::Rig,
    controllers::world::{Passes, QUICK},
    support::*,
};

/// Makes a remote resource unless `status.id` names one, and counts those that it has made. The rest of the status is
/// `spec.more`.
pub fn provision(rig: &Rig, in_a_world: bool) -> Result<Arc<AtomicU32>> {
    let made = Arc::new(AtomicU32::new(0));
    let (count, apps) = (made.clone(), rig.apps.clone());
    let pass = move |app: &DynamicObject, cx: Cx| {
        if app.data["status"]["id"].is_null() {
            cx.set_status(merged(
                json!({"id": count.fetch_add(1, SeqCst) + 1}),
                app.data["spec"].get("more").cloned().unwrap_or(json!({})),
            ));
            cx.set_condition(Condition::new("Made", true, "Made", ""));
        }
    };
    if in_a_world {
        let controller = WorldController::new("apps").reports_on(&apps).debounce(QUICK, QUICK);
        rig.manager.add_world(controller, move |world: World| {
            let run = |app: &Entry<_>| {
                pass(&*app.object()?, world.context(app)?);
                Ok(())
            };
            std::future::ready(world.entries(&apps).unwrap().iter().try_for_each(run))
        })?;
    } else {
        rig.add(move |app, cx, _| {
            pass(&app, cx);
            async { Ok(Action::done()) }
        });
    }
    Ok(made)
}

pub fn passes(rig: &Rig) -> f64 {
    metric(&rig.manager.metrics(), "controller_runtime_reconcile_time_seconds_count", &[]).unwrap()
}

#[tokio::test]
async fn an_edit_during_the_pass_loses_no_status_and_fails_nothing() -> Result<()> {
    for in_a_world in [false, true] {
        let rig = Rig::new().await?;
        let (made, held) =
            (provision(&rig, in_a_world)?, rig.proxy.inject(Fault::stall(), Request::is_write));
        let _running = run(&rig.manager);
        until("the write", || rig.writes() == 1).await?;
        rig.set_spec(json!({"edited": true})).await?;
        drop(held);
        let app = rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
        until("a pass for the edit", || passes(&rig) >= 2.0).await?;
        assert_eq!((&app["status"]["id"], made.load(SeqCst)), (&json!(1), 1));
        assert_eq!(
            (&condition(&app, "Made")["observedGeneration"], &app["metadata"]["generation"]),
            (&json!(1), &json!(2))
        );
        assert_eq!(metric(&rig.manager.metrics(), "workqueue_retries_total", &[]), Some(0.0));
    }
    Ok(())
}

#[tokio::test]
async fn a_status_that_cannot_be_written_is_shown_to_each_pass_and_sent_in_the_end() -> Result<()> {
    for in_a_world in [false, true] {
        let rig = Rig::new().await?;
        let (made, down) =
            (provision(&rig, in_a_world)?, rig.proxy.inject(Fault::status(503, "down"), Request::is_write));
        let _running = run(&rig.manager);
        until("retries", || passes(&rig) >= 3.0).await?;
        rig.scene.patch("App", "a", json!({"metadata": {"labels": {"x": "y"}}})).await?;
        until("more retries", || passes(&rig) >= 5.0).await?;
        drop(down);
        let app = rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
        assert_eq!((&app["status"]["id"], made.load(SeqCst), rig.skipped("status")), (&json!(1), 1, 0.0));
    }
    Ok(())
}

#[tokio::test]
async fn only_what_someone_else_has_changed_is_given_up_and_that_is_said() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"more": {"note": {"ours": 1, "contested": "ours"}}})).await?;
    let (_made, held) = (provision(&rig, false)?, rig.proxy.inject(Fault::stall(), Request::is_write));
    let _running = run(&rig.manager);
    until("the write", || rig.writes() == 1).await?;
    rig.scene.cluster.patch_status(&rig.app, json!({"note": {"contested": "theirs"}})).await?;
    drop(held);
    let app = rig.scene.until("App", "a", |app| exists(&app["status"]["id"])).await?;
    assert_eq!(
        (&app["status"]["id"], &app["status"]["note"]),
        (&json!(1), &json!({"ours": 1, "contested": "theirs"}))
    );
    assert_eq!(
        (rig.skipped("status"), logged(&["giving up", &format!("{}/a", rig.scene.ns)]).len()),
        (1.0, 1)
    );
    Ok(())
}

#[tokio::test]
async fn a_status_outlasts_a_lost_lease_and_goes_with_its_object() -> Result<()> {
    let mut rig = Rig::new().await?;
    let [lease, renew, retry] = [3000, 2000, 200].map(std::time::Duration::from_millis);
    let election = LeaderElection::new().namespace(&rig.scene.ns).timing(lease, renew, retry);
    rig.manager = builder(rig.proxy.config()).leader_election(election).build()?;
    rig.apps = rig.scene.watch(&rig.manager, "App");
    rig.scene.create("App", "doomed").await?;
    let made = Arc::new(AtomicU32::new(0));
    let count = made.clone();
    add(&rig.manager, Controller::new("apps", &rig.apps), move |app, cx| {
        let is_first = app.data["status"]["id"].is_null();
        if is_first {
            cx.set_status(json!({"id": count.fetch_add(1, SeqCst) + 1}));
        }
        // It is still at work when the Lease is lost.
        async move { if is_first { std::future::pending().await } else { Ok(Action::done()) } }
    });
    let _running = run(&rig.manager);
    until("both passes", || made.load(SeqCst) == 2).await?;
    let cut_off = rig.proxy.inject(Fault::status(503, "down"), about("leases"));
    until("the passes to be cancelled", || {
        metric(&rig.manager.metrics(), "controller_runtime_active_workers", &[]) == Some(0.0)
    })
    .await?;
    rig.scene.delete("App", "doomed").await?;
    until("the loss to be counted", || rig.skipped("status") == 1.0).await?;
    drop(cut_off);
    rig.scene.until("App", "a", |app| exists(&app["status"]["id"])).await?;
    assert_eq!(made.load(SeqCst), 2);
    Ok(())
}

#[tokio::test]
async fn events_with_one_reason_and_about_any_name_are_all_stored() -> Result<()> {
    let rig = Rig::new().await?;
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"namespace": rig.scene.ns, "name": "team:reader"}});
    rig.scene.cluster.apply(&role).await?;
    let roles = rig.manager.watch(rig.built_in("rbac.authorization.k8s.io/v1/Role"))?;
    let journal = add(&rig.manager, Controller::new("roles", &roles), async |_, cx| {
        for note in ["first", "second", "second"] {
            cx.publish_event("Checked", note).await;
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.reconciled("team:reader").await?;
    let mut stored = Vec::from_iter(
        events(&rig.scene)
            .await?
            .into_iter()
            .map(|event| (event.note.unwrap(), event.series.map(|series| series.count))),
    );
    stored.sort();
    assert_eq!(stored, [("first".into(), None), ("second".into(), Some(2))]);
    Ok(())
}

#[tokio::test]
async fn an_invalid_status_blocks_neither_later_ones_nor_a_deletion() -> Result<()> {
    let rig = Rig::new().await?;
    let mut crd = serde_json::to_value(rig.scene.crd("App"))?;
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"size": {"type": "integer", "maximum": 1}}});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = json!({"status": status});
    rig.scene.cluster.install(&crd).await?;
    let probe = rig.scene.create("App", "probe").await?;
    eventually("the schema", || async {
        rig.scene.cluster.patch_status(&probe, json!({"size": fastrand::u8(2..)})).await.is_err()
    })
    .await?;
    rig.scene.delete("App", "probe").await?;
    add(&rig.manager, Controller::new("apps", &rig.apps).finalizer("example.com/f"), async |app, cx| {
        match app.data["spec"].as_str() {
            Some("invalid") => cx.set_status(json!({"id": 1, "size": 2})),
            Some("valid") => cx.set_condition(Condition::new("Later", true, "Later", "")),
            _ => {}
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    let errors = || metric(&rig.manager.metrics(), "controller_runtime_reconcile_errors_total", &[]);
    let is_refused = async || {
        let before = errors();
        rig.set_spec(json!("invalid")).await?;
        until("a refusal", || errors() > before).await
    };
    is_refused().await?;
    rig.set_spec(json!("valid")).await?;
    assert_eq!(rig.scene.until("App", "a", |app| exists(condition(app, "Later"))).await?["status"]["id"], 1);
    is_refused().await?;
    rig.scene.delete("App", "a").await?;
    rig.scene.until("App", "a", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn a_status_set_for_an_object_in_a_worlds_snapshot_never_reaches_its_namesake() -> Result<()> {
    let rig = Rig::new().await?;
    let mut passes =
        Passes::of(&rig.manager, WorldController::new("world").reports_on(&rig.apps).debounce(QUICK, QUICK));
    let _running = run(&rig.manager);
    let pass = passes.next().await?;
    rig.scene.delete("App", "a").await?;
    let uid = rig.scene.create("App", "a").await?["metadata"]["uid"].take();
    until("the namesake", || {
        rig.apps.get(&rig.scene.ns, "a").unwrap().is_some_and(|app| uid == app.uid().unwrap())
    })
    .await?;
    pass.0.context(&pass.0.entries(&rig.apps)?[0])?.set_status(json!({"of": "the first"}));
    drop(pass);
    let _next = passes.next().await?;
    assert_eq!(
        (rig.scene.get("App", "a").await?["status"].take(), rig.skipped("status")),
        (Value::Null, 1.0)
    );
    Ok(())
}

#[tokio::test]
async fn an_edit_during_a_resend_that_fails_is_seen_by_that_pass() -> Result<()> {
    let rig = Rig::new().await?;
    let hour = std::time::Duration::from_secs(3600);
    let (triggers, keys) = futures::channel::mpsc::unbounded();
    let journal = add(
        &rig.manager,
        Controller::new("apps", &rig.apps).backoff(hour, hour).triggered_by(keys),
        async |_, cx| {
            cx.set_status(json!({"seen": true}));
            Ok(Action::done())
        },
    );
    let (_down, _running) =
        (rig.proxy.inject(Fault::status(503, "down"), Request::is_write), run(&rig.manager));
    until("the failure", || passes(&rig) == 1.0).await?;
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    triggers.unbounded_send(Key::new(&rig.scene.ns, "a"))?;
    until("the resend", || rig.writes() == 2).await?;
    rig.set_spec(json!("edited")).await?;
    until("its event", || rig.apps.get(&rig.scene.ns, "a").unwrap().unwrap().data["spec"] == "edited")
        .await?;
    rig.proxy.cut();
    until("the pass", || journal.passes("a") == 2).await?;
    drop(held);
    assert_eq!(journal.calls()[1].object.as_ref().unwrap().data["spec"], "edited");
    Ok(())
}
