//! Writing the status in the middle of a pass, and removing conditions.

use std::sync::Arc;

use crate::{children::apply::Rig, status::unsent::passes, support::*};

type Steps = Arc<Mutex<Vec<Value>>>;

/// Takes a step that must not be repeated, after it has stored a token. Gives the stored status at each step.
fn step_once(rig: &Rig) -> (Journal, Steps) {
    let (steps, scene) = (Steps::default(), rig.scene.clone());
    let notes = steps.clone();
    let journal = rig.add(move |app, cx, _| {
        let (scene, notes) = (scene.clone(), notes.clone());
        async move {
            if app.data["status"]["id"].is_null() {
                cx.set_status(json!({"token": "ours", "phase": "starting"}));
                cx.write_status().await?;
                let stored = scene.get("App", "a").await?["status"].take();
                notes.lock().push(stored);
                cx.set_status(json!({"token": "ours", "phase": "done", "id": 1}));
            }
            Ok(Action::done())
        }
    });
    (journal, steps)
}

fn is_done(app: &Value) -> bool {
    app["status"] == json!({"token": "ours", "phase": "done", "id": 1})
}

#[tokio::test]
async fn the_step_waits_for_its_status_and_neither_write_causes_a_pass() -> Result<()> {
    let rig = Rig::new().await?;
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    let ((journal, steps), _running) = (step_once(&rig), run(&rig.manager));
    until("the write", || rig.writes() == 1).await?;
    let lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    drop(held);
    rig.scene.until("App", "a", is_done).await?;
    drop(lag);
    rig.flush(&journal).await?;
    assert_eq!(*steps.lock(), [json!({"token": "ours", "phase": "starting"})]);
    assert_eq!((journal.passes("a"), rig.writes(), rig.skipped("status")), (1, 2, 0.0));
    Ok(())
}

#[tokio::test]
async fn the_step_is_not_taken_while_the_write_fails_and_an_unrelated_edit_does_not_stop_it() -> Result<()> {
    let rig = Rig::new().await?;
    let down = rig.proxy.inject(Fault::status(503, "down"), Request::is_write);
    let ((_, steps), _running) = (step_once(&rig), run(&rig.manager));
    until("some tries", || passes(&rig) >= 3.0).await?;
    assert!(steps.lock().is_empty());
    drop(down);
    rig.scene.until("App", "a", is_done).await?;

    let rig = Rig::new().await?;
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    let ((journal, _), _running) = (step_once(&rig), run(&rig.manager));
    until("the write", || rig.writes() == 1).await?;
    rig.set_spec(json!({"edited": true})).await?;
    drop(held);
    rig.scene.until("App", "a", is_done).await?;
    until("a pass for the edit", || journal.passes("a") >= 2).await?;
    assert_eq!((journal.calls()[0].error.clone(), steps.lock().len()), (None, 1));
    Ok(())
}

/// Another replica has begun or finished the step, and the cache does not show that yet.
#[tokio::test]
async fn the_step_is_not_taken_on_an_outdated_status() -> Result<()> {
    let starting = |token| json!({"token": token, "phase": "starting"});
    for (cached, stored) in [
        (json!({}), starting("theirs")),
        (json!({}), starting("ours")),
        (starting("ours"), json!({"phase": "done"})),
    ] {
        let rig = Rig::new().await?;
        rig.scene.cluster.patch_status(&rig.app, cached).await?;
        let _running = run(&rig.manager);
        tokio::try_join!(reach(&rig.apps, State::Ready), reach(&rig.maps, State::Ready))?;
        let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
        rig.scene.cluster.patch_status(&rig.app, stored).await?;
        let (journal, _) = step_once(&rig);
        journal.reconciled("a").await?;
        assert!(
            journal.calls()[0].error.as_ref().is_some_and(|error| error.contains("someone else has changed"))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_pass_that_goes_on_after_it_was_overtaken_undoes_nothing() -> Result<()> {
    let rig = Rig::new().await?;
    let _running = run(&rig.manager);
    tokio::try_join!(reach(&rig.apps, State::Ready), reach(&rig.maps, State::Ready))?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    rig.scene.cluster.patch_status(&rig.app, json!({"token": "theirs"})).await?;
    let successes = Arc::new(Mutex::new(Vec::new()));
    let notes = successes.clone();
    rig.add(move |app, cx, _| {
        let notes = notes.clone();
        async move {
            if app.data["status"]["token"].is_null() {
                cx.set_status(json!({"token": "ours", "phase": "starting"}));
                let tries = [cx.write_status().await.is_ok(), cx.write_status().await.is_ok()];
                notes.lock().push(tries);
                cx.set_status(json!({"token": "ours", "phase": "failed"}));
            }
            Ok(Action::done())
        }
    });
    let app = rig.scene.until("App", "a", |app| app["status"]["phase"] == "failed").await?;
    assert_eq!((&app["status"]["token"], successes.lock().clone()), (&json!("theirs"), vec![[false, false]]));
    Ok(())
}

#[tokio::test]
async fn a_write_that_cannot_succeed_is_retried_with_backoff() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |_, cx, _| {
        cx.set_condition(Condition::new("Ready", false, "Not one word", ""));
        cx.write_status().await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.failed("a", "Not one word").await?;
    polls(&rig.proxy, 3).await?;
    // So many would take more than a minute.
    assert!(journal.passes("a") < 12, "{}", journal.passes("a"));
    Ok(())
}

/// Installs the kind Strict, whose conditions are required, and have no `observedGeneration`.
async fn install_strict(rig: &Rig, list_type: &str) -> Result<()> {
    let fields = ["type", "status", "reason", "message", "lastTransitionTime"];
    let properties =
        serde_json::Map::from_iter(fields.map(|field| (field.into(), json!({"type": "string"}))));
    let conditions = json!({
        "type": "array", "items": {"type": "object", "required": ["type"], "properties": properties},
        "x-kubernetes-list-type": list_type, "x-kubernetes-list-map-keys": (list_type == "map").then_some(["type"]),
    });
    let mut crd = json!(rig.scene.crd("Strict"));
    let status =
        json!({"type": "object", "properties": {"conditions": conditions}, "required": ["conditions"]});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = json!({"status": status});
    Ok(rig.scene.cluster.install(&crd).await?)
}

#[tokio::test]
async fn conditions_are_removed_whoever_has_set_them_and_fit_a_schema_without_generations() -> Result<()> {
    for list_type in ["map", "atomic"] {
        let rig = Rig::new().await?;
        install_strict(&rig, list_type).await?;
        let (object, theirs) = (rig.scene.create("Strict", "a").await?, ["Old", "Theirs"]);
        let theirs = theirs.map(|type_| json!({"type": type_, "status": "True"}));
        rig.scene.cluster.patch_status(&object, json!({"conditions": theirs})).await?;
        let objects = rig.scene.watch(&rig.manager, "Strict");
        let journal = add(&rig.manager, Controller::new("strict", &objects), async |object, cx| {
            let types = |field: &str| {
                object.data["spec"][field].as_array().into_iter().flatten().filter_map(Value::as_str)
            };
            types("set").for_each(|type_| {
                cx.set_condition(Condition::new(type_, true, "Set", "").without_generation())
            });
            types("remove").for_each(|type_| cx.remove_condition(type_));
            Ok(Action::done())
        });
        let _running = run(&rig.manager);
        for (spec, expected) in [
            (json!({"set": ["Degraded", "Ready"]}), vec!["Degraded", "Old", "Ready", "Theirs"]),
            (
                json!({"set": ["New", "Ready"], "remove": [" Degraded", "Old", "Ready", "Never"]}),
                vec!["New", "Theirs"],
            ),
            (json!({"remove": ["New", "Theirs"]}), vec![]),
        ] {
            rig.scene.create_with("Strict", "a", json!({"spec": spec})).await?;
            let has_them = |object: &Value| {
                let conditions = object["status"]["conditions"].as_array().map_or(0, Vec::len);
                conditions == expected.len() && expected.iter().all(|type_| exists(condition(object, type_)))
            };
            rig.scene.until("Strict", "a", has_them).await?;
        }
        let writes = rig.writes();
        journal
            .again("a", rig.scene.patch("Strict", "a", json!({"metadata": {"labels": {"a": "b"}}})))
            .await?;
        rig.idle().await?;
        assert_eq!((rig.writes(), rig.skipped("status")), (writes, 0.0));
    }
    Ok(())
}
