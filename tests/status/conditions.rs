//! Status, conditions, readiness and Events.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::Pod,
    events::v1::Event as StoredEvent,
};

use crate::{children::apply::Rig, support::*};

/// Sets `spec.fields` as the status and each of `spec.conditions`, then fails if `spec.fail`.
fn from_spec(rig: &Rig) -> Journal {
    rig.add(async |app, cx, _| {
        let spec = &app.data["spec"];
        spec.get("fields").inspect(|fields| cx.set_status(fields));
        for (type_, holds) in spec["conditions"].as_object().into_iter().flatten() {
            cx.set_condition(Condition::new(
                type_,
                holds.as_bool(),
                "Because",
                spec["message"].as_str().unwrap_or_default(),
            ));
        }
        if spec["fail"] == true { Err(Terminal::new("no luck").into()) } else { Ok(Action::done()) }
    })
}

fn types(app: &Value) -> Vec<&str> {
    let mut types: Vec<_> = app["status"]["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|condition| condition["type"].as_str().unwrap())
        .collect();
    types.sort();
    types
}

#[tokio::test]
async fn one_write_per_pass_none_when_unchanged_and_nothing_lost_on_failure() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.set_spec(json!({"fields": {"x": 1, "y": 2}, "conditions": {"A": true, "B": null}, "message": "é".repeat(20_000)})).await?;
    let journal = from_spec(&rig);
    let running = run(&rig.manager);
    let first = rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
    assert_eq!(
        (&condition(&first, "A")["observedGeneration"], &condition(&first, "B")["status"]),
        (&json!(2), &json!("Unknown"))
    );
    assert!((32_760..=32_768).contains(&condition(&first, "A")["message"].as_str().unwrap().len()));
    rig.poke(&journal).await?;
    assert_eq!((rig.writes(), journal.passes("a")), (1, 2));

    // A new process knows nothing of what the last one wrote.
    running.stop().await?;
    rig.manager = manager(rig.proxy.config());
    (rig.apps, rig.maps) = (rig.scene.watch(&rig.manager, "App"), rig.scene.config_maps(&rig.manager));
    let (journal, _running) = (from_spec(&rig), run(&rig.manager));
    rig.poke(&journal).await?;
    assert_eq!(rig.writes(), 1);

    let old = json!("2020-01-01T00:00:00Z");
    let aged = |type_| merged(condition(&first, type_).clone(), json!({"lastTransitionTime": old}));
    rig.scene.cluster.patch_status(&rig.app, json!({"conditions": [aged("A"), aged("B")]})).await?;
    rig.set_spec(json!({"conditions": {"B": false}, "fail": true})).await?;
    let failed = rig.scene.until("App", "a", |app| condition(app, "B")["status"] == "False").await?;
    assert_eq!((&failed["status"]["x"], condition(&failed, "A")), (&json!(1), &aged("A")));
    assert_ne!(condition(&failed, "B")["lastTransitionTime"], old);

    rig.set_spec(json!({"fields": {"x": 1}, "conditions": {"A": true}, "message": "new"})).await?;
    let last = rig.scene.until("App", "a", |app| condition(app, "A")["message"] == "new").await?;
    assert_eq!(
        (&condition(&last, "A")["lastTransitionTime"], &last["status"]["y"], types(&last)),
        (&old, &Value::Null, vec!["A", "B"])
    );
    Ok(())
}

#[tokio::test]
async fn another_managers_status_survives_with_or_without_a_list_map() -> Result<()> {
    for is_map in [true, false] {
        let rig = Rig::new().await?;
        let open =
            |schema| merged(json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}), schema);
        let item = open(json!({"required": ["type"], "properties": {"type": {"type": "string"}}}));
        let list = json!({"type": "array", "items": item, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]});
        let mut crd = serde_json::to_value(rig.scene.crd("App"))?;
        if is_map {
            let status = open(
                json!({"properties": {"conditions": list, "marker": {"type": "integer", "default": 1}}}),
            );
            crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
                open(json!({"properties": {"status": status}}));
            rig.scene.cluster.install(&crd).await?;
            rig.scene.cluster.patch_status(&rig.app, json!({})).await?;
            rig.scene.until("App", "a", |app| app["status"]["marker"] == 1).await?;
        }
        let request = kube::core::Request::new(format!(
            "/apis/{}/v1/namespaces/{}/apps",
            rig.scene.group, rig.scene.ns
        ));
        let theirs = async |status: &str| {
            let body = merged(
                rig.scene.object("App", "a"),
                json!({"status": {"theirs": 1, "conditions": [{"type": "Theirs", "status": status}]}}),
            );
            let patch = request.patch_subresource(
                "status",
                "a",
                &kube::api::PatchParams::apply("other"),
                &kube::api::Patch::Apply(body),
            )?;
            anyhow::Ok(rig.scene.cluster.client()?.request::<Value>(patch).await?)
        };
        theirs("True").await?;
        rig.set_spec(json!({"fields": {"ours": 1}, "conditions": {"Ours": true}})).await?;
        let (journal, _running) = (from_spec(&rig), run(&rig.manager));
        let app = rig.scene.until("App", "a", |app| exists(condition(app, "Ours"))).await?;
        assert_eq!((types(&app), &app["status"]["theirs"]), (vec!["Ours", "Theirs"], &json!(1)));
        if is_map {
            // We did not come to share their condition, or this would conflict.
            assert_eq!(types(&theirs("False").await?), ["Ours", "Theirs"]);
        }
        rig.poke(&journal).await?;
        assert_eq!(rig.writes(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_status_that_differs_on_every_pass_settles() -> Result<()> {
    let (rig, passes) = (Rig::new().await?, AtomicU32::new(0));
    let journal = rig.add(move |_, cx, _| {
        cx.set_status(json!({"pass": passes.fetch_add(1, SeqCst)}));
        async { Ok(Action::done()) }
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
    // The event comes after the write's answer the first time, and before it the second.
    for slow in [false, true] {
        let _delay = rig
            .proxy
            .inject(Fault::delay(POLL), move |request| about("apps")(request) && request.is_write() == slow);
        rig.poke(&journal).await?;
        rig.flush(&journal).await?;
    }
    assert_eq!((journal.passes("a"), rig.writes()), (3, 3));
    Ok(())
}

#[tokio::test]
async fn each_pass_sees_the_last_ones_status_while_the_watch_lags() -> Result<()> {
    let rig = Rig::new().await?;
    let (triggers, keys) = futures::channel::mpsc::unbounded();
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps).triggered_by(keys), |app, cx| {
        cx.set_status(json!({"count": app.data["status"]["count"].as_u64().unwrap_or(0) + 1}));
        async { Ok(Action::done()) }
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| app["status"]["count"] == 1).await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    for count in [2, 3] {
        triggers.unbounded_send(Key::new(&rig.scene.ns, "a"))?;
        rig.scene.until("App", "a", |app| app["status"]["count"] == count).await?;
    }
    assert_eq!((journal.passes("a"), rig.writes()), (3, 3));
    Ok(())
}

/// A list that replaces the watch shows only the status write, which causes no pass.
#[tokio::test]
async fn an_edit_that_a_finalizers_write_has_met_is_reconciled_without_its_event() -> Result<()> {
    let rig = Rig::new().await?;
    add(&rig.manager, Controller::new("apps", &rig.apps).finalizer("test.io/cleanup"), |app, cx| {
        cx.set_status(json!({"step": app.data["spec"]["step"].as_u64().unwrap_or(0)}));
        async { Ok(Action::done()) }
    });
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    let _running = run(&rig.manager);
    until("the finalizer's write", || rig.proxy.count(Request::is_write) > 0).await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    rig.set_spec(json!({"step": 1})).await?;
    drop(held);
    rig.scene.until("App", "a", |app| app["status"]["step"] == 1).await?;
    Ok(())
}

#[tokio::test]
async fn a_status_never_lands_on_a_namesake() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"fields": {"of": "the first"}})).await?;
    let (journal, stall) = (from_spec(&rig), rig.proxy.inject(Fault::stall(), Request::is_write));
    let _running = run(&rig.manager);
    until("the write", || rig.writes() == 1).await?;
    rig.scene.delete("App", "a").await?;
    rig.scene.create("App", "a").await?;
    drop(stall);
    rig.poke(&journal).await?;
    assert_eq!(rig.scene.get("App", "a").await?["status"], Value::Null);
    Ok(())
}

#[tokio::test]
async fn a_status_is_written_after_a_panic_and_a_bad_one_is_named() -> Result<()> {
    let rig = Rig::new().await?;
    rig.add(async |_, cx, _| {
        cx.set_condition(Condition::new("Good", true, "Fine", ""));
        panic!("a user's bug")
    });
    add(&rig.manager, Controller::new("bad", &rig.apps), async |_, cx| {
        cx.set_condition(Condition::new("Bad", true, "not a word", ""));
        Ok(Action::done())
    });
    rig.manager.add_fn(Controller::new("maps", &rig.maps), (), async |_, cx, ()| {
        cx.set_status(json!({"x": 1}));
        Ok(Action::done())
    })?;
    rig.scene.create("ConfigMap", "m").await?;
    let _running = run(&rig.manager);
    assert_eq!(types(&rig.scene.until("App", "a", |app| exists(&app["status"])).await?), ["Good"]);
    until("both errors", || {
        ["write one CamelCase word", "no status subresource"]
            .iter()
            .all(|cause| logged(&[&rig.scene.ns, cause]).len() == 1)
    })
    .await
}

#[tokio::test]
async fn events_are_published_about_the_object() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |_, cx, _| {
        // The server refuses the first, which must not stop the pass.
        cx.publish_event("", "no reason").await;
        cx.publish_warning("Tested", "x".repeat(5000)).await;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let events = kube::Api::<StoredEvent>::namespaced(rig.scene.cluster.client()?, &rig.scene.ns)
        .list(&Default::default())
        .await?;
    let event = serde_json::to_value(
        events.items.first().ok_or_else(|| anyhow::anyhow!("{:?}", journal.calls()[0].error))?,
    )?;
    assert_eq!(
        (&event["regarding"]["uid"], &event["reportingController"]),
        (&rig.app["metadata"]["uid"], &json!("test/apps"))
    );
    Ok(())
}

#[tokio::test]
async fn a_grandchild_wakes_the_root_and_a_stale_cache_is_never_ready() -> Result<()> {
    let rig = Rig::new().await?;
    let (scene, namespace) = (&rig.scene, [&rig.scene.ns]);
    let deployments = rig
        .manager
        .watch(Watch::<Deployment>::typed().namespaces(namespace).readiness(|_| Readiness::Ready))?;
    let replica_sets = rig.manager.watch(Watch::<ReplicaSet>::typed().namespaces(namespace))?;
    let pods = rig.manager.watch(Watch::<Pod>::typed().namespaces(namespace))?;
    let (controller, tree) = (
        Controller::new("apps", &rig.apps).owns(&deployments).descendants(&replica_sets).descendants(&pods),
        Arc::new(Mutex::new(String::new())),
    );
    let shown = tree.clone();
    add(&rig.manager, controller, move |_, cx| {
        let children = cx.children().unwrap();
        *shown.lock() = children.to_string();
        cx.set_condition(children.ready_condition());
        async { Ok(Action::done()) }
    });
    let pod_spec = json!({"containers": [{"name": "c", "image": "i"}]});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod_spec}});
    let mut owner = rig.app.clone();
    for (api_version, kind, spec) in
        [("apps/v1", "Deployment", &spec), ("apps/v1", "ReplicaSet", &spec), ("v1", "Pod", &pod_spec)]
    {
        let manifest = json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": scene.ns, "name": "x"}, "spec": spec});
        owner = scene.cluster.apply(&merged(manifest, owned_by(&owner))).await?;
    }
    let (pod, _running) = (owner, run(&rig.manager));
    let ready_is = |status: &'static str, message: &'static str| {
        scene.until("App", "a", move |app| {
            (&condition(app, "Ready")["status"], &condition(app, "Ready")["message"])
                == (&json!(status), &json!(message))
        })
    };
    ready_is("False", "Pod x (progressing: pending)").await?;
    let expected = format!(
        "App {}/a\n└─ Deployment x (ready)\n   └─ ReplicaSet x (ready)\n      └─ Pod x (progressing: pending)",
        scene.ns
    );
    assert_eq!(*tree.lock(), expected);
    scene
        .cluster
        .patch_status(&pod, json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}))
        .await?;
    ready_is("True", "").await?;

    let down = rig.proxy.inject(Fault::status(500, "down"), watches_of("pods"));
    rig.proxy.cut();
    tokio::try_join!(reach(&pods, State::Stale), reach(&deployments, State::Stale))?;
    rig.set_spec(json!(1)).await?;
    ready_is("Unknown", "v1/Pod is Stale").await?;
    drop(down);
    ready_is("True", "").await?;

    // A failed Pod under a ReplicaSet that has all it wants is history.
    scene.cluster.patch_status(&pod, json!({"phase": "Failed"})).await?;
    until("the failure", || tree.lock().contains("failed")).await?;
    ready_is("True", "").await.map(drop)
}

#[tokio::test]
async fn a_cycle_of_owners_ends() -> Result<()> {
    let rig = Rig::new().await?;
    let one = rig.scene.create_with("ConfigMap", "one", owned_by(&rig.app)).await?;
    let two = rig.scene.create_with("ConfigMap", "two", owned_by(&one)).await?;
    let mut both = owned_by(&rig.app);
    let back = merged(owned_by(&two)["metadata"]["ownerReferences"][0].take(), json!({"controller": false}));
    both["metadata"]["ownerReferences"].as_array_mut().unwrap().push(back);
    rig.scene.create_with("ConfigMap", "one", both).await?;
    let journal = rig.add(async |_, cx, _| {
        cx.set_status(json!({"depths": Vec::from_iter(cx.children()?.iter().map(Child::depth))}));
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| app["status"]["depths"] == json!([1, 2])).await?;
    journal.again("a", rig.scene.patch("ConfigMap", "two", json!({"data": {"k": "v"}}))).await
}

#[tokio::test]
async fn a_status_write_for_an_object_that_has_gone_backs_off() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"fields": {"x": 1}})).await?;
    let (_journal, held) = (from_spec(&rig), rig.proxy.inject(Fault::stall(), Request::is_write));
    let _running = run(&rig.manager);
    until("the write", || rig.writes() == 1).await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("apps"));
    rig.scene.delete("App", "a").await?;
    drop(held);
    polls(&rig.proxy, 10).await?;
    // Each pass tries twice: before it begins, and at its end.
    assert!(rig.writes() < 24, "{} writes", rig.writes());
    Ok(())
}
