//! Watches that trim or compress their objects, and objects that stay decoded.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};

use crate::{examples::webapp::child, support::*};

#[tokio::test(flavor = "multi_thread")]
async fn a_compressed_watch_shrinks_and_reads_routes_and_indexes_like_a_plain_one() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let owner = scene.create("App", "a").await?;
    // Random, so that only a dictionary helps.
    let shared = String::from_iter((0..8000).map(|_| fastrand::alphanumeric()));
    let fields = |number: usize| {
        let own = json!({"metadata": {"labels": {"n": number.to_string()}}, "data": {"shared": shared, "own": (number % 7).to_string()}});
        merged(owned_by(&owner), own)
    };
    let create = async |number| scene.create_with("ConfigMap", &format!("c{number}"), fields(number)).await;
    futures::stream::iter(0..150).map(create).buffer_unordered(8).try_collect::<Vec<_>>().await?;

    let manager = scene.manager();
    let describe = || {
        Watch::<ConfigMap>::typed()
            .namespaces([&scene.ns])
            .index("own", |map| map.data.clone()?.remove("own"))
    };
    let (plain, packed) = (manager.watch(describe())?, manager.watch(describe().compress())?);
    let journal = Journal::of(&manager, Controller::new("apps", &scene.watch(&manager, "App")).owns(&packed));
    let _running = run(&manager);
    until("a pass", || journal.passes("a") > 0 && names(&plain).is_some()).await?;
    let bytes = |watch| metric(&manager.metrics(), "dynwatch_watch_bytes", &[watch]).unwrap();
    let (of_packed, of_plain) = ("stored=compressed", format!("namespaces={}\"", scene.ns));
    until("a dictionary", || bytes(of_packed) * 10.0 < bytes(&of_plain)).await?;

    let passes = journal.passes("a");
    scene.patch("ConfigMap", "c0", json!({"data": {"own": "new"}})).await?;
    until("the owner's pass", || journal.passes("a") > passes).await?;
    let owner: DynamicObject = serde_json::from_value(owner)?;
    let read = |watch: &Handle<ConfigMap>| {
        let cache = watch.installed().unwrap().unwrap();
        let found = [
            cache.owned_by(&owner),
            cache.indexed("own", "3").unwrap(),
            cache.indexed("own", "new").unwrap(),
        ];
        found.map(|entries| {
            Vec::from_iter(entries.iter().map(|entry| (entry.labels(), entry.object().unwrap())))
        })
    };
    until("both to agree", || read(&packed) == read(&plain)).await?;
    assert_eq!(read(&packed).map(|found| found.len()), [150, 21, 1]);
    Ok(())
}

fn workload(image: &str) -> Value {
    let (labels, containers) = (json!({"app": "a"}), json!([{"name": "web", "image": image}]));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    json!({"metadata": {"name": "a"}, "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}})
}

#[tokio::test]
async fn trimmed_children_are_applied_repaired_and_judged_as_whole_ones() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let (manager, proxy) = scene.proxied().await?;
    let deployments =
        manager.watch(Watch::<Deployment>::typed().namespaces([&scene.ns]).keep_only(["spec.paused"]))?;
    let (apps, children) = (scene.watch(&manager, "App"), deployments.clone());
    let journal = add(&manager, Controller::new("apps", &apps).owns(&deployments), move |_, cx| {
        let deployments = children.clone();
        async move {
            cx.apply(&deployments, Partial::new(workload("ours"))).initial("spec.replicas").await?;
            let children = cx.children()?;
            assert!(
                children.iter().all(|child| child.entry().object().is_err()),
                "it passes for a whole one"
            );
            cx.set_condition(children.ready_condition());
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    scene.create("App", "a").await?;
    let says = |part: &'static str| {
        move |app: &Value| condition(app, "Ready")["message"].as_str().is_some_and(|why| why.contains(part))
    };
    scene.until("App", "a", says("Deployment a (progressing")).await?;
    let cached = deployments.get(&scene.ns, "a")?.unwrap();
    assert_eq!(cached.kept().spec, Some(Default::default()));

    let (stored, passes) = (child("apps/v1", "Deployment", &scene.ns, "a"), journal.passes("a"));
    let stalled = json!({"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"});
    scene.cluster.patch_status(&stored, json!({"observedGeneration": 1, "conditions": [stalled]})).await?;
    scene.until("App", "a", says("Deployment a (failed")).await?;
    let requests = proxy.count(|request| request.path().ends_with("/deployments/a"));
    assert!(requests == 1 && journal.passes("a") > passes, "{requests} requests");

    scene.cluster.patch(&stored, merged(workload("theirs"), json!({"spec": {"replicas": 5}}))).await?;
    let is_repaired = |stored: &Value| stored["spec"]["template"]["spec"]["containers"][0]["image"] == "ours";
    assert_eq!(scene.cluster.wait_for(&stored, is_repaired).await?["spec"]["replicas"], 5);
    Ok(())
}

#[tokio::test]
async fn a_trimmed_primary_loses_no_status_and_answers_no_read_of_whole_objects() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let manager = scene.manager();
    let (apps, whole) = (manager.watch(scene.describe("App").keep_only(["spec.sets"]))?, scene.clone());
    manager.add_fn(Controller::new("apps", &apps), whole, |app, cx, scene| async move {
        let (kept, read) = (&app.kept().data, cx.get(scene.describe("App"), &scene.ns, "a").await?.found());
        let found =
            [&kept["spec"]["value"], &read.ok_or("not found")?.data["spec"]["value"]].map(Value::to_string);
        cx.set_condition(Condition::new(
            kept["spec"]["sets"].as_str().unwrap(),
            true,
            "Read",
            found.join(" "),
        ));
        Ok(Action::done())
    })?;
    let _running = run(&manager);
    scene.create_with("App", "a", json!({"spec": {"sets": "First", "value": 7}})).await?;
    scene.until("App", "a", |app| exists(condition(app, "First"))).await?;
    scene.patch("App", "a", json!({"spec": {"sets": "Second"}})).await?;
    let app = scene.until("App", "a", |app| exists(condition(app, "Second"))).await?;
    assert_eq!(["First", "Second"].map(|type_| &condition(&app, type_)["message"]), ["null 7"; 2]);
    Ok(())
}

#[tokio::test]
async fn trimming_that_would_mislead_is_refused() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let (manager, fields) = (scene.manager(), ["spec.nodeName"]);
    let late = manager.watch(Watch::<Pod>::typed().index("none", |_| None).keep_only(fields));
    assert!(late.unwrap_err().to_string().contains("before index"));
    let twice = manager.watch(Watch::<Pod>::typed().keep_only(fields).keep_only(fields));
    assert!(twice.unwrap_err().to_string().contains("no whole objects"));

    let journal =
        add(&manager, Controller::new("apps", &scene.watch(&manager, "App")), move |_, cx| async move {
            cx.get(Watch::<Pod>::typed().keep_only(fields), "default", "a").await?;
            Ok(Action::done())
        });
    let _running = run(&manager);
    scene.create("App", "a").await?;
    until("a pass", || journal.passes("a") > 0).await?;
    assert!(journal.calls()[0].error.as_ref().is_some_and(|why| why.contains("only a declared watch")));
    Ok(())
}

#[tokio::test]
async fn an_object_that_is_read_often_is_decoded_once_and_never_outdated() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    scene.create("ConfigMap", "a").await?;
    holds(&maps, &["a"]).await?;
    let get = || maps.get(&scene.ns, "a").unwrap().unwrap();
    // Other tests share the budget, and may push it out between two reads.
    until("two reads to share it", || Arc::ptr_eq(&get(), &get())).await?;
    scene.patch("ConfigMap", "a", json!({"data": {"k": "v"}})).await?;
    until("the change", || get().data.is_some()).await
}
