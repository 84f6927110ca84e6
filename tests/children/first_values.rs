//! What an apply sets only at creation: a whole object with `once`, and some fields with `initial`.

use std::sync::Arc;

use crate::{
    children::{apply::Rig, readiness::pod_template},
    support::*,
};

/// Makes the Secret `password` once, through a watch with a selector, and gives the passwords that passes were told.
fn make_password(
    rig: &Rig,
    options: fn(Apply<DynamicObject>) -> Apply<DynamicObject>,
) -> (Journal, Arc<Mutex<Vec<Value>>>) {
    let told = Arc::<Mutex<Vec<Value>>>::default();
    let (notes, secrets) = (told.clone(), rig.built_in("v1/Secret").labels("ours"));
    let journal = rig.add_for(secrets, Controller::owns, move |_, cx, secrets| {
        let (notes, metadata) = (notes.clone(), json!({"name": "password", "labels": {"ours": ""}}));
        let secret = json!({"metadata": metadata, "stringData": {"password": fastrand::u64(..).to_string()}});
        let apply = options(cx.apply(&secrets, Partial::new(secret)).once());
        async move {
            let stored = apply.await?.object()?;
            notes.lock().push(stored.data["data"]["password"].clone());
            Ok(Action::done().prune())
        }
    });
    (journal, told)
}

#[tokio::test]
async fn a_password_stays_through_restarts_cache_misses_and_a_lost_label() -> Result<()> {
    let mut rig = Rig::new().await?;
    let (cluster, secret) = (rig.scene.cluster, rig.manifest("v1/Secret", "password"));
    let ((journal, told), running) = (make_password(&rig, |apply| apply), run(&rig.manager));
    let password = cluster.wait_for(&secret, exists).await?["data"]["password"].take();
    rig.poke(&journal).await?;
    journal.again("a", cluster.patch(&secret, json!({"metadata": {"labels": null}}))).await?;
    running.stop().await?;

    rig.renew();
    let ((journal, told_again), _running) = (make_password(&rig, |apply| apply), run(&rig.manager));
    rig.poke(&journal).await?;
    assert!(told.lock().len() >= 3 && !told_again.lock().is_empty());
    assert!(told.lock().iter().chain(told_again.lock().iter()).all(|told| *told == password));
    assert_eq!((rig.writes(), &cluster.wait_for(&secret, exists).await?["data"]["password"]), (1, &password));

    // Outside the watch, its deletion is still noticed.
    cluster.delete(&secret).await?;
    cluster.wait_for(&secret, |secret| exists(secret) && secret["data"]["password"] != password).await?;
    Ok(())
}

#[tokio::test]
async fn an_object_that_appears_just_before_the_create_is_not_overwritten() -> Result<()> {
    let (rig, theirs) = (Rig::new().await?, json!({"data": {"password": "dGhlaXJz"}}));
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    let ((journal, told), _running) = (make_password(&rig, |apply| apply), run(&rig.manager));
    until("the create", || rig.writes() == 1).await?;
    let secret = merged(merged(rig.manifest("v1/Secret", "password"), theirs), owned_by(&rig.app));
    let secret = rig.scene.cluster.apply(&secret).await?;
    drop(held);
    journal.reconciled("a").await?;
    assert_eq!(told.lock()[0], "dGhlaXJz");
    assert_eq!(rig.scene.cluster.get(&secret).await?, Some(secret));
    Ok(())
}

#[tokio::test]
async fn an_object_that_is_made_once_gets_an_owner_and_nothing_else() -> Result<()> {
    let mut rig = Rig::new().await?;
    let theirs = json!({"metadata": {"labels": {"ours": ""}}, "data": {"password": "dGhlaXJz"}});
    let cluster = rig.scene.cluster;
    let secret = cluster.apply(&merged(rig.manifest("v1/Secret", "password"), theirs)).await?;
    let ((journal, _), running) = (make_password(&rig, |apply| apply), run(&rig.manager));
    journal.failed("a", "not made by this controller").await?;
    running.stop().await?;

    let is_owned = |secret: &Value| secret["metadata"]["ownerReferences"][0]["name"] == "a";
    rig.renew();
    let (_, running) = (make_password(&rig, Apply::adopt), run(&rig.manager));
    let adopted = cluster.wait_for(&secret, is_owned).await?;
    assert_eq!((&adopted["data"], &adopted["metadata"]["annotations"]), (&secret["data"], &Value::Null));
    running.stop().await?;

    // One of our own that has lost its reference, as after a restore, needs no `adopt`.
    cluster.delete(&secret).await?;
    rig.renew();
    let (_, _running) = (make_password(&rig, |apply| apply), run(&rig.manager));
    let made = cluster.wait_for(&secret, exists).await?;
    cluster.patch(&secret, json!({"metadata": {"ownerReferences": null}})).await?;
    assert_eq!(cluster.wait_for(&secret, is_owned).await?["data"], made["data"]);
    Ok(())
}

/// Applies the App's `spec.child`, with each of `spec.initial` as an initial field.
fn apply_with_initial(rig: &Rig, kind: Watch<DynamicObject>) -> Journal {
    rig.add_for(kind, Controller::owns, |app, cx, children| {
        let (spec, body) = (&app.data["spec"], json!({"metadata": {"name": "child"}}));
        let fields = spec["initial"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let apply = fields
            .fold(cx.apply(&children, Partial::new(merged(body, spec["child"].clone()))), Apply::initial);
        async { Ok(apply.await.map(|_| Action::done())?) }
    })
}

#[tokio::test]
async fn replicas_are_handed_to_an_autoscaler_with_no_drop_and_no_fight() -> Result<()> {
    for is_initial_from_the_start in [true, false] {
        let mut rig = Rig::new().await?;
        let (cluster, deployment) = (rig.scene.cluster, rig.manifest("apps/v1/Deployment", "child"));
        let spec = |replicas: u32, seconds: u32, is_initial: bool| {
            let spec = json!({
                "replicas": replicas, "minReadySeconds": seconds,
                "selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always"),
            });
            json!({"child": {"spec": spec}, "initial": Vec::from_iter(is_initial.then_some(" .spec.replicas"))})
        };
        let after = async |seconds: u32| {
            cluster.wait_for(&deployment, |child| child["spec"]["minReadySeconds"] == seconds).await
        };
        rig.set_spec(spec(3, 1, is_initial_from_the_start)).await?;
        let (journal, running) =
            (apply_with_initial(&rig, rig.built_in("apps/v1/Deployment")), run(&rig.manager));
        assert_eq!(after(1).await?["spec"]["replicas"], 3);
        rig.set_spec(spec(2, 1, true)).await?;
        rig.poke(&journal).await?;
        assert_eq!(rig.writes(), 1);
        rig.set_spec(spec(2, 2, true)).await?;
        assert_eq!(after(2).await?["spec"]["replicas"], 3);
        rig.idle().await?;

        // The autoscaler comes between the read and the apply.
        let held = rig.proxy.inject(Fault::stall(), Request::is_write);
        rig.set_spec(spec(2, 3, true)).await?;
        until("the apply", || rig.writes() == 3).await?;
        cluster.patch(&deployment, json!({"spec": {"replicas": 7}})).await?;
        drop(held);
        let scaled = after(3).await?;
        let entries = scaled["metadata"]["managedFields"].as_array().unwrap();
        let holders = entries.iter().filter(|entry| exists(&entry["fieldsV1"]["f:spec"]["f:replicas"]));
        assert_eq!(scaled["spec"]["replicas"], 7);
        assert!(holders.map(|entry| &entry["operation"]).eq(["Update"]));
        running.stop().await?;

        let writes = rig.writes();
        rig.renew();
        let (journal, _running) =
            (apply_with_initial(&rig, rig.built_in("apps/v1/Deployment")), run(&rig.manager));
        cluster.patch(&deployment, json!({"spec": {"replicas": 8}})).await?;
        rig.poke(&journal).await?;
        assert_eq!(rig.writes(), writes);
    }
    Ok(())
}

#[tokio::test]
async fn initial_fields_keep_their_values_in_atomic_lists_and_stay_away_once_removed() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.install("Part").await?;
    let spec = |image: &str| {
        let child =
            json!({"spec": {"paused": true, "containers": [{"name": "web", "cpu": 1, "image": image}]}});
        json!({"child": child, "initial": ["spec.paused", "spec.containers[web].cpu"]})
    };
    rig.set_spec(spec("one")).await?;
    let (_, _running) = (apply_with_initial(&rig, rig.scene.describe("Part")), run(&rig.manager));
    rig.scene.until("Part", "child", |part| part["spec"]["paused"] == true).await?;
    let containers = |image| json!([{"name": "web", "cpu": 4, "image": image}]);
    rig.scene
        .patch("Part", "child", json!({"spec": {"paused": null, "containers": containers("one")}}))
        .await?;
    rig.set_spec(spec("two")).await?;
    let part =
        rig.scene.until("Part", "child", |part| part["spec"]["containers"][0]["image"] == "two").await?;
    assert_eq!(part["spec"], json!({"containers": containers("two")}));
    Ok(())
}

#[tokio::test]
async fn an_initial_field_that_cannot_be_meant_is_refused() -> Result<()> {
    let rig = Rig::new().await?;
    let set = |initial| rig.set_spec(json!({"child": {"stringData": {"a": "1"}}, "initial": initial}));
    set(json!(["stringData.typo"])).await?;
    let (journal, _running) = (apply_with_initial(&rig, rig.built_in("v1/Secret")), run(&rig.manager));
    journal.failed("a", r#""stringData.typo": the body does not have it"#).await?;
    for (initial, cause) in [
        (json!(["data[a"]), "write it as in"),
        (json!(["metadata.name"]), "which object"),
        (json!(vec!["data.a"; 9]), "at most 8"),
    ] {
        set(initial).await?;
        journal.failed("a", cause).await?;
    }
    assert_eq!(rig.writes(), 0);
    set(json!(["stringData.a"])).await?;
    rig.scene.cluster.wait_for(&rig.manifest("v1/Secret", "child"), exists).await?;
    Ok(())
}

#[tokio::test]
async fn a_secret_that_was_made_once_gains_keys_and_keeps_its_values() -> Result<()> {
    let mut rig = Rig::new().await?;
    let (cluster, secret) = (rig.scene.cluster, rig.manifest("v1/Secret", "child"));
    let mut before = json!({});
    // Each is a release of its own, and the last watches only the metadata.
    for (keys, adds_keys) in
        [(&["a"][..], false), (&["a", "b"], false), (&["a", "b"], true), (&["b", "c"], true)]
    {
        async fn pass<K>(
            cx: Cx,
            secrets: Handle<K>,
            keys: &[&str],
            adds_keys: bool,
        ) -> Result<Action, Failure>
        where
            K: 'static,
        {
            let data = Value::from_iter(keys.iter().map(|key| (*key, fastrand::u64(..).to_string())));
            let apply =
                cx.apply(&secrets, Partial::new(json!({"metadata": {"name": "child"}, "stringData": data})));
            if adds_keys { apply.add_missing_keys() } else { apply.once() }.await?;
            Ok(Action::done())
        }
        rig.renew();
        let journal = match keys.contains(&"c") {
            true => {
                let watch = Watch::metadata("v1/Secret".parse()?).namespaces([&rig.scene.ns]);
                rig.add_for(watch, Controller::owns, move |_, cx, watch| pass(cx, watch, keys, adds_keys))
            }
            false => rig.add_for(rig.built_in("v1/Secret"), Controller::owns, move |_, cx, watch| {
                pass(cx, watch, keys, adds_keys)
            }),
        };
        let running = run(&rig.manager);
        rig.poke(&journal).await?;
        let requests = || rig.proxy.count(|request| request.path().ends_with("secrets/child"));
        let settled = requests();
        rig.poke(&journal).await?;
        assert_eq!(requests(), settled);
        running.stop().await?;
        let data = cluster.get(&secret).await?.unwrap()["data"].take();
        assert_eq!(merged(data.clone(), before), data);
        assert_eq!(keys.iter().all(|key| exists(&data[key])), adds_keys || keys.len() == 1, "{keys:?}");
        before = data;
    }
    rig.renew();
    let journal = rig.add_for(rig.built_in("v1/Service"), Controller::owns, async |_, cx, services| {
        Ok(cx.apply(&services, named("a")).add_missing_keys().await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    journal.failed("a", "it is for a Secret or a ConfigMap").await
}
