//! After a restore of etcd, the cache can hold an object with the name and the resourceVersion of another.

use dynwatch::{Adoption, AdoptionOutcome, Owner};

use crate::{
    children::{
        apply::Rig,
        ownership::{delete_app, near_and_far},
    },
    status::unsent::passes,
    support::*,
};

/// Answers the lists of its kind with `stored` under another UID.
async fn list_a_namesake(rig: &Rig, plural: &'static str, stored: &Value) -> Result<impl Sized + use<>> {
    let now = rig.scene.create("ConfigMap", "clock").await?["metadata"]["resourceVersion"].take();
    let namesake = merged(stored.clone(), json!({"metadata": {"uid": "an-earlier-one"}}));
    let list = json!({"metadata": {"resourceVersion": now}, "items": [namesake]});
    Ok(rig.proxy.inject(Fault::body(200, list.to_string()), lists_of(plural)))
}

/// Runs the manager until it has written to `stored` and a pass has ended, and checks that nothing has come of it.
async fn is_spared(rig: &Rig, plural: &'static str, stored: &Value) -> Result<()> {
    let (_lists, before) = (list_a_namesake(rig, plural, stored).await?, rig.writes());
    let _running = run(&rig.manager);
    until("a pass that writes", || rig.writes() > before && passes(rig) > 0.0).await?;
    rig.idle().await?;
    assert_eq!(rig.scene.cluster.get(stored).await?.as_ref(), Some(stored));
    Ok(())
}

#[tokio::test]
async fn a_status_that_has_reached_a_namesake_does_not_count_as_stored() -> Result<()> {
    let rig = Rig::new().await?;
    let _lists = list_a_namesake(&rig, "apps", &rig.app).await?;
    let journal = rig.add(async |_, cx, _| {
        cx.set_status(json!({"token": "ours"}));
        cx.write_status().await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let error = journal.calls()[0].error.clone();
    assert!(error.as_ref().is_some_and(|error| error.contains("the object has changed")), "{error:?}");
    assert_eq!(logged(&["has reached a namesake", &rig.scene.ns]).len(), 1);
    assert!(rig.skipped("status") >= 1.0);
    Ok(())
}

#[tokio::test]
async fn a_status_is_not_sent_once_a_read_has_shown_a_namesake() -> Result<()> {
    let rig = Rig::new().await?;
    // Whose field that is, only a read can tell.
    let stored = rig.scene.cluster.patch_status(&rig.app, json!({"theirs": true})).await?;
    let _lists = list_a_namesake(&rig, "apps", &stored).await?;
    rig.add(async |_, cx, _| {
        cx.set_condition(Condition::new("Good", true, "Fine", ""));
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    until("a pass", || passes(&rig) > 0.0).await?;
    assert_eq!(rig.writes(), 0);
    Ok(())
}

#[tokio::test]
async fn a_namesake_gets_no_finalizer() -> Result<()> {
    let rig = Rig::new().await?;
    Journal::of(&rig.manager, Controller::new("apps", &rig.apps).finalizer("example.com/cleanup"));
    is_spared(&rig, "apps", &rig.app).await
}

#[tokio::test]
async fn the_namesake_of_a_child_that_is_made_once_gets_no_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let stored = rig.scene.create("ConfigMap", "child").await?;
    rig.add(async |_, cx, maps| {
        cx.apply(&maps, Partial::new(json!({"metadata": {"name": "child"}}))).once().adopt().await?;
        Ok(Action::done())
    });
    is_spared(&rig, "configmaps", &stored).await
}

#[tokio::test]
async fn the_namesake_of_an_orphan_keeps_its_owner() -> Result<()> {
    let mut rig = Rig::new().await?;
    let ([_, far], _, running) = near_and_far(&rig).await?;
    running.stop().await?;
    delete_app(&rig.scene, kube::api::DeleteParams::orphan()).await?;
    rig.renew();
    let maps = rig.built_in("v1/ConfigMap").namespaces([far["metadata"]["namespace"].as_str().unwrap()]);
    rig.add_mirror(maps, |controller| controller)?;
    is_spared(&rig, "configmaps", &far).await
}

#[tokio::test]
async fn a_namesake_is_not_adopted() -> Result<()> {
    let rig = Rig::new().await?;
    let stored = rig.scene.create("ConfigMap", "prize").await?;
    let (_lists, _running) = (list_a_namesake(&rig, "configmaps", &stored).await?, run(&rig.manager));
    reach(&rig.maps, State::Ready).await?;
    let reports = rig.manager.adopt(&Owner::new(&rig.app)?, &rig.maps, Adoption::named(["prize"])).await?;
    assert!(matches!(reports[0].outcome(), AdoptionOutcome::Failed(_)), "{reports:?}");
    assert_eq!(rig.scene.get("ConfigMap", "prize").await?, stored);
    Ok(())
}

/// Reads of the ConfigMap `child` show it under another UID too, as if the restore came just before the write.
async fn with_a_namesake_everywhere(rig: &Rig, stored: &Value) -> Result<impl Sized + use<>> {
    let namesake = merged(stored.clone(), json!({"metadata": {"uid": "an-earlier-one"}}));
    let is_read = |request: &Request| request.method() == "GET" && request.path().ends_with("/child");
    let reads = rig.proxy.inject(Fault::body(200, namesake.to_string()), is_read);
    Ok((reads, list_a_namesake(rig, "configmaps", stored).await?))
}

#[tokio::test]
async fn a_namesake_keeps_its_managed_fields_when_they_would_be_inherited() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.set_spec(json!({"children": [rig.scene.object("ConfigMap", "child")]})).await?;
    rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller.field_manager("former"))?;
    let running = run(&rig.manager);
    let stored = rig.scene.until("ConfigMap", "child", exists).await?;
    running.stop().await?;
    rig.renew();
    let _faults = with_a_namesake_everywhere(&rig, &stored).await?;
    rig.add_mirror(rig.built_in("v1/ConfigMap"), |controller| controller)?;
    is_spared(&rig, "configmaps", &stored).await
}

#[tokio::test]
async fn a_namesake_keeps_what_would_be_cleared_for_an_apply() -> Result<()> {
    let rig = Rig::new().await?;
    let fields = merged(owned_by(&rig.app), json!({"data": {"theirs": "x"}}));
    let child = merged(rig.scene.object("ConfigMap", "child"), fields);
    let stored = post(rig.scene.cluster, &config_maps_in(&rig.scene.ns), &child).await?;
    let _faults = with_a_namesake_everywhere(&rig, &stored).await?;
    let cause = json!({"reason": "FieldValueForbidden", "field": "data.theirs", "message": "Forbidden"});
    let refusal = json!({"kind": "Status", "code": 422, "reason": "Invalid", "details": {"causes": [cause]}});
    let is_apply = |request: &Request| request.parameter("force").is_some();
    let _applies = rig.proxy.inject(Fault::body(422, refusal.to_string()), is_apply);
    rig.add(async |_, cx, maps| {
        cx.apply(&maps, Partial::new(json!({"metadata": {"name": "child"}, "data": {"ours": "x"}}))).await?;
        Ok(Action::done())
    });
    is_spared(&rig, "configmaps", &stored).await
}
