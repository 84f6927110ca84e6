//! Setting fields of objects that are not ours.

use std::sync::Arc;

use kube::core::PartialObjectMeta;

use crate::{
    children::{apply::Rig, readiness::pod_template},
    controllers::world::QUICK,
    support::*,
};

fn edits<K>(controller: Controller<DynamicObject>, watch: &Handle<K>) -> Controller<DynamicObject> {
    controller.edits(watch).watches(watch, |object| [Key::new(object.namespace(), "a")])
}

/// Sets the App's `spec.fields` on the object `theirs`, and withdraws them if there are none.
async fn edit_or_withdraw<K>(app: Arc<DynamicObject>, cx: Cx, watch: Handle<K>) -> Result<Action, Failure> {
    let cache = watch.installed()?.ok_or("not installed")?;
    match (cache.entry(cx.key().namespace(), "theirs")?, app.data["spec"].get("fields")) {
        (Some(theirs), Some(fields)) => drop(cx.edit(&watch, &theirs, fields).await?),
        (Some(theirs), None) => cx.withdraw(&watch, &theirs).await?,
        (None, _) => {}
    }
    Ok(Action::done().prune())
}

fn label(name: &str) -> Value {
    json!({"metadata": {"labels": {name: "yes"}}})
}

async fn set_label_and_data<K: Decodable>(watch: fn(&Rig) -> Watch<K>) -> Result<()> {
    let mut rig = Rig::new().await?;
    let theirs = rig
        .scene
        .create_with("ConfigMap", "theirs", merged(label("own"), json!({"data": {"own": "1"}})))
        .await?;
    let fields = merged(label("ours"), json!({"data": {"ours": "1"}}));
    rig.set_spec(json!({"fields": fields})).await?;
    let (_, running) = (rig.add_for(watch(&rig), edits, edit_or_withdraw), run(&rig.manager));
    let is_edited = |map: &Value| map["data"] == json!({"own": "1", "ours": "1"});
    let edited = rig.scene.until("ConfigMap", "theirs", is_edited).await?;
    assert_eq!(edited["metadata"]["labels"], json!({"own": "yes", "ours": "yes"}));
    assert!(["annotations", "ownerReferences"].iter().all(|field| edited["metadata"][field].is_null()));
    assert!(managers(&edited).contains(&format!("dynwatch/edit/test/apps/App/{}/a", rig.scene.ns).as_str()));
    running.stop().await?;

    rig.renew();
    let (journal, _running) = (rig.add_for(watch(&rig), edits, edit_or_withdraw), run(&rig.manager));
    rig.poke(&journal).await?;
    journal.again("a", rig.scene.patch("ConfigMap", "theirs", label("unrelated"))).await?;
    assert_eq!(rig.writes(), 1);
    rig.scene
        .patch(
            "ConfigMap",
            "theirs",
            json!({"metadata": {"labels": {"unrelated": null}}, "data": {"ours": "2"}}),
        )
        .await?;
    rig.scene.until("ConfigMap", "theirs", is_edited).await?;

    rig.set_spec(json!({})).await?;
    let left = rig.scene.until("ConfigMap", "theirs", |map| map["data"] == theirs["data"]).await?;
    rig.poke(&journal).await?;
    assert_eq!(
        (&left["metadata"]["labels"], managers(&left)),
        (&theirs["metadata"]["labels"], managers(&theirs))
    );
    assert_eq!(rig.writes(), 3);
    Ok(())
}

#[tokio::test]
async fn fields_are_set_repaired_and_withdrawn_with_no_mark_and_no_needless_write() -> Result<()> {
    set_label_and_data(|rig| rig.built_in("v1/ConfigMap")).await?;
    set_label_and_data(|rig| Watch::<PartialObjectMeta<ConfigMap>>::typed().namespaces([&rig.scene.ns])).await
}

#[tokio::test]
async fn an_edit_neither_creates_an_object_nor_reaches_a_namesake() -> Result<()> {
    for has_namesake in [false, true] {
        let rig = Rig::new().await?;
        rig.scene.create("ConfigMap", "theirs").await?;
        rig.set_spec(json!({"fields": label("ours")})).await?;
        let held = rig.proxy.inject(Fault::stall(), Request::is_write);
        let maps = rig.built_in("v1/ConfigMap").labels("!namesake");
        let (journal, _running) = (rig.add_for(maps, edits, edit_or_withdraw), run(&rig.manager));
        until("the edit", || rig.writes() == 1).await?;
        rig.scene.delete("ConfigMap", "theirs").await?;
        let expected = match has_namesake {
            true => rig.scene.create_with("ConfigMap", "theirs", label("namesake")).await?,
            false => Value::Null,
        };
        drop(held);
        journal.failed("a", "theirs, so that is put off: it has been deleted").await?;
        rig.idle().await?;
        assert_eq!(
            metric(&rig.manager.metrics(), "controller_runtime_reconcile_errors_total", &[]),
            Some(0.0)
        );
        assert!(journal.calls().iter().flat_map(|call| &call.error).all(|error| !error.contains("answered")));
        assert_eq!(rig.scene.get("ConfigMap", "theirs").await?, expected);
    }
    Ok(())
}

/// Labels `theirs` with the App's name, and withdraws that once the App has been deleted.
struct Labeller(Handle<ConfigMap>);

impl Labeller {
    fn theirs(&self, cx: &Cx) -> Result<Entry<ConfigMap>, Failure> {
        Ok(self.0.installed()?.ok_or("no kind")?.entry(cx.key().namespace(), "theirs")?.ok_or("no object")?)
    }
}

impl Reconciler<DynamicObject> for Labeller {
    async fn reconcile(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        cx.edit(&self.0, &self.theirs(&cx)?, label(&cx.key().name()[..1])).await?;
        Ok(Action::done())
    }

    async fn deleted(&self, cx: Cx) -> Result<Action, Failure> {
        cx.withdraw(&self.0, &self.theirs(&cx)?).await?;
        Ok(Action::done())
    }
}

#[tokio::test]
async fn each_owner_has_fields_of_its_own_and_withdraws_them_after_its_deletion() -> Result<()> {
    let (rig, long) = (Rig::new().await?, "b".repeat(200));
    tokio::try_join!(rig.scene.create("ConfigMap", "theirs"), rig.scene.create("App", &long))?;
    let apps = rig.manager.watch(Watch::dynamic(format!("APPS.{}", rig.scene.group).parse()?))?;
    rig.manager.add(Controller::new("apps", &apps).edits(&rig.maps), Labeller(rig.maps.clone()))?;
    let _running = run(&rig.manager);
    let has = |labels: Value| {
        rig.scene.until("ConfigMap", "theirs", move |map| map["metadata"]["labels"] == labels)
    };
    has(json!({"a": "yes", "b": "yes"})).await?;
    rig.scene.delete("App", &long).await?;
    has(json!({"a": "yes"})).await.map(drop)
}

#[tokio::test]
async fn an_edit_does_not_spare_a_child_from_pruning() -> Result<()> {
    let rig = Rig::new().await?;
    let declare = |controller: Controller<_>, maps: &Dynamic| controller.owns(maps).edits(maps);
    rig.add_for(rig.built_in("v1/ConfigMap"), declare, async |app, cx, maps| {
        if app.data["spec"].is_null() {
            cx.apply(&maps, named("theirs")).await?;
        }
        edit_or_withdraw(app, cx, maps).await
    });
    let _running = run(&rig.manager);
    rig.scene.until("ConfigMap", "theirs", exists).await?;
    rig.set_spec(json!({"fields": label("ours")})).await?;
    rig.scene.until("ConfigMap", "theirs", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn a_field_that_the_object_needs_stays_when_the_rest_is_withdrawn() -> Result<()> {
    let rig = Rig::new().await?;
    let spec = |image| json!({"spec": {"containers": [{"name": "a", "image": image}]}});
    let (cluster, pod) = (rig.scene.cluster, merged(rig.manifest("v1/Pod", "theirs"), spec("one")));
    cluster.apply(&pod).await?;
    rig.set_spec(json!({"fields": merged(label("ours"), spec("two"))})).await?;
    let (journal, _running) =
        (rig.add_for(rig.built_in("v1/Pod"), edits, edit_or_withdraw), run(&rig.manager));
    cluster.wait_for(&pod, |pod| pod["spec"]["containers"][0]["image"] == "two").await?;
    rig.set_spec(json!({})).await?;
    let left = cluster.wait_for(&pod, |pod| managers(pod) == ["testkit"]).await?;
    rig.poke(&journal).await?;
    assert_eq!(
        (&left["spec"]["containers"][0]["image"], &left["metadata"]["labels"]),
        (&json!("two"), &Value::Null)
    );
    assert_eq!(rig.skipped("withdrawal"), 1.0);
    Ok(())
}

#[tokio::test]
async fn an_edit_that_would_do_more_than_set_fields_is_refused() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("ConfigMap", "theirs").await?;
    let (journal, _running) =
        (rig.add_for(rig.built_in("v1/ConfigMap"), edits, edit_or_withdraw), run(&rig.manager));
    for (fields, cause) in [
        (json!({"metadata": {"name": "other"}}), "names another object"),
        (json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}}), "whose the object is"),
        (json!({"status": {}}), "has a status"),
        (json!({"metadata": 3}), "metadata is not an object"),
        (json!({"kind": "Secret"}), "the watch is of v1 ConfigMap"),
        (json!([]), "not a JSON object"),
    ] {
        rig.set_spec(json!({"fields": fields})).await?;
        journal.failed("a", cause).await?;
    }
    let undeclared = Controller::new("undeclared", &rig.apps).owns(&rig.maps);
    let maps = rig.maps.clone();
    rig.set_spec(json!({})).await?;
    add(&rig.manager, undeclared, move |app, cx| edit_or_withdraw(app, cx, maps.clone()))
        .failed("a", "with `edits`")
        .await?;
    assert_eq!(rig.writes(), 0);
    Ok(())
}

#[tokio::test]
async fn a_fight_over_an_edit_is_slowed_and_named() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("ConfigMap", "theirs").await?;
    rig.set_spec(json!({"fields": {"data": {"key": "ours"}}})).await?;
    let (_, _running) =
        (rig.add_for(rig.built_in("v1/ConfigMap"), edits, edit_or_withdraw), run(&rig.manager));
    for _ in 0..10 {
        rig.scene.until("ConfigMap", "theirs", |map| map["data"]["key"] == "ours").await?;
        rig.scene.create_with("ConfigMap", "theirs", json!({"data": {"key": "theirs"}})).await?;
    }
    assert_eq!(logged(&[&rig.scene.ns, "data.key of ConfigMap", "by testkit"]).len(), 1);
    Ok(())
}

fn deployment(rig: &Rig) -> Value {
    let spec =
        json!({"replicas": 2, "selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always")});
    merged(rig.manifest("apps/v1/Deployment", "theirs"), json!({"spec": spec}))
}

fn scale_to_spec(rig: &Rig, kind: Watch<DynamicObject>) -> Journal {
    let declare = |controller: Controller<_>, watch: &Dynamic| {
        controller.scales(watch).watches(watch, |object| [Key::new(object.namespace(), "a")])
    };
    rig.add_for(kind, declare, async |app, cx, watch| {
        let replicas = app.data["spec"].as_i64().unwrap_or_default();
        for theirs in watch.installed()?.iter().flat_map(Cache::entries) {
            cx.scale(&watch, &theirs, replicas.try_into()?).await?;
            let seen = watch.get(theirs.namespace(), "theirs")?.ok_or("gone")?;
            cx.set_status(json!({"seen": seen.data["spec"]["replicas"]}));
        }
        Ok(Action::done())
    })
}

#[tokio::test]
async fn a_workload_is_scaled_once_and_again_after_drift_but_its_namesake_is_not() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, theirs) = (rig.scene.cluster, deployment(&rig));
    let scalings = || rig.proxy.count(|request| request.is_write() && about("scale")(request));
    cluster.apply(&theirs).await?;
    let deployments = rig.built_in("apps/v1/Deployment").labels("!namesake");
    let (journal, _running) = (scale_to_spec(&rig, deployments), run(&rig.manager));
    let app = rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
    rig.poke(&journal).await?;
    journal.again("a", cluster.patch(&theirs, label("unrelated"))).await?;
    assert_eq!((&app["status"]["seen"], scalings()), (&json!(0), 1));
    cluster.patch(&theirs, json!({"spec": {"replicas": 5}})).await?;
    cluster.wait_for(&theirs, |theirs| theirs["spec"]["replicas"] == 0).await?;
    rig.idle().await?;

    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    rig.set_spec(json!(9)).await?;
    until("the scaling", || scalings() == 3).await?;
    cluster.delete(&theirs).await?;
    let namesake = cluster.apply(&merged(theirs, label("namesake"))).await?;
    drop(held);
    rig.poke(&journal).await?;
    assert_eq!(cluster.get(&namesake).await?, Some(namesake));
    Ok(())
}

#[tokio::test]
async fn a_kind_without_a_scale_is_refused_clearly() -> Result<()> {
    for kind in ["ConfigMap", "Part"] {
        let rig = Rig::new().await?;
        rig.scene.install("Part").await?;
        rig.scene.create(kind, "theirs").await?;
        let watch = if kind == "Part" { rig.scene.describe(kind) } else { rig.built_in("v1/ConfigMap") };
        let (journal, _running) = (scale_to_spec(&rig, watch), run(&rig.manager));
        journal.failed("a", "no scale subresource").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_world_edits_scales_and_withdraws_with_no_owner() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, theirs) = (rig.scene.cluster, deployment(&rig));
    cluster.apply(&theirs).await?;
    let (apps, deployments) = (rig.apps.clone(), rig.manager.watch(rig.built_in("apps/v1/Deployment"))?);
    let controller = WorldController::new("all").watches(&apps).edits(&deployments).scales(&deployments);
    rig.manager.add_world(controller.debounce(QUICK, QUICK), move |world: World| {
        let (apps, deployments) = (apps.clone(), deployments.clone());
        async move {
            let theirs = &world.entries(&deployments)?[0];
            if world.entries(&apps)?.is_empty() {
                return Ok(world.withdraw(&deployments, theirs).await?);
            }
            world.edit(&deployments, theirs, label("ours")).await?;
            Ok(world.scale(&deployments, theirs, 4).await.map(drop)?)
        }
    })?;
    let _running = run(&rig.manager);
    let is =
        |theirs: &Value, labels| theirs["spec"]["replicas"] == 4 && theirs["metadata"]["labels"] == labels;
    cluster.wait_for(&theirs, |theirs| is(theirs, json!({"ours": "yes"}))).await?;
    rig.scene.delete("App", "a").await?;
    cluster.wait_for(&theirs, |theirs| is(theirs, Value::Null)).await?;
    assert_eq!(rig.writes(), 3);
    Ok(())
}

#[tokio::test]
async fn a_custom_object_without_a_number_of_replicas_is_scaled() -> Result<()> {
    let rig = Rig::new().await?;
    let mut crd = json!(rig.scene.crd("Pool"));
    crd["spec"]["versions"][0]["subresources"]["scale"] =
        json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
    rig.scene.cluster.install(&crd).await?;
    rig.scene.create("Pool", "p").await?;
    let journal = rig.add_for(
        rig.scene.describe("Pool"),
        |controller, watch| controller.scales(watch),
        async |_, cx, pools| {
            let pool = pools.installed()?.unwrap().entry(cx.key().namespace(), "p")?.unwrap();
            assert_eq!(cx.scale(&pools, &pool, 0).await?.object()?.data["spec"]["replicas"], 0);
            Ok(Action::done())
        },
    );
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    assert_eq!(journal.calls()[0].error, None);
    Ok(())
}

#[tokio::test]
async fn groups_of_edits_on_one_object_come_and_go_by_themselves() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("ConfigMap", "theirs").await?;
    let journal = rig.add_for(rig.built_in("v1/ConfigMap"), Controller::edits, async |app, cx, maps| {
        let theirs = maps.installed()?.unwrap().entry(cx.key().namespace(), "theirs")?.unwrap();
        cx.edit(&maps, &theirs, json!({"data": {"plain": "1"}})).await?;
        for name in ["role", "backup"] {
            match app.data["spec"].get(name) {
                Some(value) => {
                    drop(cx.edit_group(name).edit(&maps, &theirs, json!({"data": {name: value}})).await?)
                }
                None => cx.edit_group(name).withdraw(&maps, &theirs).await?,
            }
        }
        let refusal = cx.edit_group("a/b").withdraw(&maps, &theirs).await.unwrap_err();
        assert!(refusal.to_string().starts_with("invalid edit group"), "{refusal}");
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    for (spec, writes) in
        [(json!({"role": "a", "backup": "b"}), 3), (json!({"role": "a"}), 4), (json!({"backup": "c"}), 6)]
    {
        rig.set_spec(spec.clone()).await?;
        rig.poke(&journal).await?;
        rig.poke(&journal).await?;
        let data = rig.scene.get("ConfigMap", "theirs").await?["data"].take();
        assert_eq!((data, rig.writes()), (merged(spec, json!({"plain": "1"})), writes));
    }
    Ok(())
}
