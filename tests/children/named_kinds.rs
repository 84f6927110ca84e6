//! Children of kinds that a pass names.

use std::sync::Arc;

use crate::support::*;

const RECORD: &str = "kinds.test.dynwatch/apps";

/// Applies `spec.children`, and goes on past a kind that is not known.
async fn converge(spec: &Value, cx: &Cx) -> Result<(), Error> {
    for child in spec["children"].as_array().into_iter().flatten() {
        let kind = format!("{}/{}", child["apiVersion"].as_str().unwrap(), child["kind"].as_str().unwrap());
        match cx.owns(Watch::dynamic(kind.parse()?)).await {
            Ok(Some(watch)) => drop(cx.apply(&watch, Partial::new(child.clone())).await?),
            Ok(None) | Err(Error::Unavailable(_)) => {}
            Err(error) => return Err(error),
        }
    }
    cx.set_condition(cx.children()?.ready_condition());
    cx.set_status(json!({"seen": spec["step"]}));
    Ok(())
}

fn start(scene: &Scene, config: Config, in_a_world: bool) -> Result<(Manager, Running)> {
    let manager = manager(config);
    let apps = scene.watch(&manager, "App");
    if in_a_world {
        manager.add_world(
            WorldController::new("apps").reports_on(&apps).may_own_any(),
            move |world: World| {
                let apps = apps.clone();
                async move {
                    for app in world.entries(&apps)?.iter().filter(|app| !app.is_deleting()) {
                        converge(&app.parse::<Value>()?["spec"], &world.context(app)?).await?;
                        world.prune_all(app)?;
                    }
                    Ok(())
                }
            },
        )?;
    } else {
        add(&manager, Controller::new("apps", &apps).may_own_any(), async |app, cx| {
            converge(&app.data["spec"], &cx).await?;
            Ok(Action::done().prune())
        });
    }
    let running = run(&manager);
    Ok((manager, running))
}

async fn scene() -> Result<Scene> {
    let scene = Scene::new().await?;
    tokio::try_join!(scene.install("App"), scene.install("Part"))?;
    Ok(scene)
}

async fn want(scene: &Scene, children: &[&Value]) -> Result<Value> {
    scene.create_with("App", "a", json!({"spec": {"children": children}})).await
}

async fn has_record(scene: &Scene, kinds: Value) -> Result<Value> {
    scene.until("App", "a", |app| app["metadata"]["annotations"][RECORD] == kinds).await
}

#[tokio::test]
async fn they_are_applied_repaired_judged_and_pruned_also_after_a_restart() -> Result<()> {
    for in_a_world in [false, true] {
        let scene = scene().await?;
        let proxy = Proxy::start(scene.config()).await?;
        let (part, map) =
            (merged(scene.object("Part", "p"), json!({"spec": {"size": 1}})), scene.object("ConfigMap", "m"));
        scene.create("Part", "strangers").await?;
        let (manager, running) = start(&scene, proxy.config(), in_a_world)?;
        let app = want(&scene, &[&part, &map]).await?;
        let stored = scene.until("Part", "p", exists).await?;
        assert_eq!(stored["metadata"]["labels"], json!({"test.dynwatch/apps": app["metadata"]["uid"]}));
        let writes = Vec::from_iter(proxy.requests().into_iter().filter(Request::is_write));
        assert!(writes[0].path().ends_with("/apps/a"), "the record must come first: {writes:?}");
        has_record(&scene, format!("ConfigMap,Part.{}", scene.group).into()).await?;

        scene.patch("Part", "p", json!({"spec": {"size": 2}, "metadata": {"labels": null}})).await?;
        scene
            .until("Part", "p", |part| part["spec"]["size"] == 1 && exists(&part["metadata"]["labels"]))
            .await?;
        for status in ["False", "True"] {
            scene
                .cluster
                .patch_status(&part, json!({"conditions": [{"type": "Ready", "status": status}]}))
                .await?;
            scene.until("App", "a", |app| condition(app, "Ready")["status"] == status).await?;
        }
        let of_parts = manager.watch_statuses().into_iter().filter(|watch| watch.watch().contains("Part"));
        assert_eq!(Vec::from_iter(of_parts.map(|watch| watch.objects())), [1]);

        running.stop().await?;
        let before = proxy.count(Request::is_write);
        let (manager, running) = start(&scene, proxy.config(), in_a_world)?;
        until("both kinds", || metric(&manager.metrics(), "dynwatch_claims", &[]) == Some(2.0)).await?;
        polls(&proxy, 3).await?;
        assert_eq!(proxy.count(Request::is_write), before);

        running.stop().await?;
        want(&scene, &[&map]).await?;
        let (manager, _running) = start(&scene, proxy.config(), in_a_world)?;
        scene.until("Part", "p", Value::is_null).await?;
        has_record(&scene, "ConfigMap".into()).await?;
        assert!(exists(&scene.get("Part", "strangers").await?));
        want(&scene, &[]).await?;
        has_record(&scene, Value::Null).await?;
        assert!(scene.get("ConfigMap", "m").await?.is_null());
        until("no claims", || metric(&manager.metrics(), "dynwatch_claims", &[]) == Some(0.0)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn one_in_another_namespace_goes_with_an_owner_that_was_deleted_while_the_operator_was_down()
-> Result<()> {
    for in_a_world in [false, true] {
        let scene = scene().await?;
        let far = scene.crd("Part").object(&scene.other_namespace("far").await?, "p");
        let (_, running) = start(&scene, scene.config(), in_a_world)?;
        want(&scene, &[&far]).await?;
        scene.cluster.wait_for(&far, exists).await?;
        running.stop().await?;
        scene.delete("App", "a").await?;
        let _running = start(&scene, scene.config(), in_a_world)?;
        scene.until("App", "a", Value::is_null).await?;
        assert_eq!(scene.cluster.get(&far).await?, None);
    }
    Ok(())
}

#[tokio::test]
async fn a_kind_that_is_dropped_while_it_has_no_served_version_is_pruned_when_it_is_back() -> Result<()> {
    let scene = scene().await?;
    let (_, running) = start(&scene, scene.config(), false)?;
    want(&scene, &[&scene.object("Part", "p")]).await?;
    scene.until("Part", "p", exists).await?;
    running.stop().await?;
    let (served, mut unserved) = (scene.crd("Part"), json!(scene.crd("Part")));
    unserved["spec"]["versions"][0]["served"] = false.into();
    scene.cluster.install(&unserved).await?;
    want(&scene, &[]).await?;

    let (manager, _running) = start(&scene, scene.config(), false)?;
    let is_absent = |watch: &WatchStatus| watch.watch().contains("Part") && watch.state() == State::Absent;
    until("the verdict", || manager.watch_statuses().iter().any(is_absent)).await?;
    // The second pass shows that the first, which has had the verdict, is over.
    for step in [1, 2] {
        scene.patch("App", "a", json!({"spec": {"step": step}})).await?;
        scene.until("App", "a", |app| app["status"]["seen"] == step).await?;
    }
    assert!(exists(&scene.get("App", "a").await?["metadata"]["annotations"][RECORD]));
    scene.cluster.install(&served).await?;
    has_record(&scene, Value::Null).await?;
    assert!(scene.get("Part", "p").await?.is_null());
    Ok(())
}

#[tokio::test]
async fn a_child_whose_version_kind_or_group_is_mistyped_is_spared() -> Result<()> {
    let play = async |field: &str, slip: &str, has_sibling: bool| {
        let scene = scene().await?;
        let (old, dropped) = (scene.object("Part", "old"), scene.object("ConfigMap", "m"));
        let sibling = has_sibling.then(|| scene.object("Part", "kept"));
        let _running = start(&scene, scene.config(), false)?;
        want(&scene, &Vec::from_iter(sibling.iter().chain([&old, &dropped]))).await?;
        scene.until("ConfigMap", "m", exists).await?;
        let mistyped = merged(old, json!({field: slip.replace("GROUP", &scene.group)}));
        want(&scene, &Vec::from_iter(sibling.iter().chain([&mistyped]))).await?;
        has_record(&scene, format!("Part.{}", scene.group).into()).await?;
        assert!(exists(&scene.get("Part", "old").await?), "{slip}");

        let another = merged(mistyped, json!({"kind": "Unrelated"}));
        want(&scene, &Vec::from_iter(sibling.iter().chain([&another]))).await?;
        scene.until("Part", "old", Value::is_null).await
    };
    tokio::try_join!(
        play("apiVersion", "GROUP/v9", true),
        play("apiVersion", "GROUPs/v1", false),
        play("apiVersion", "v1", false),
        play("kind", "Prat", true),
    )
    .map(drop)
}

#[tokio::test]
async fn a_declared_watch_does_not_prune_what_a_named_one_could_not_apply() -> Result<()> {
    let scene = scene().await?;
    let (_, running) = start(&scene, scene.config(), false)?;
    want(&scene, &[&scene.object("Part", "p")]).await?;
    scene.until("Part", "p", exists).await?;
    running.stop().await?;

    let (manager, proxy) = scene.proxied().await?;
    let _held = proxy.inject(Fault::stall(), |request| request.parameter("labelSelector").is_some());
    let controller =
        Controller::new("apps", &scene.watch(&manager, "App")).owns(&scene.watch(&manager, "Part"));
    add(&manager, controller.may_own_any(), async |app, cx| {
        converge(&app.data["spec"], &cx).await?;
        Ok(Action::done().prune())
    });
    let _running = run(&manager);
    scene.patch("App", "a", json!({"spec": {"step": 1}})).await?;
    scene.until("App", "a", |app| app["status"]["seen"] == 1).await?;
    assert_eq!(proxy.count(|request| request.method() == "DELETE"), 0);
    Ok(())
}

#[tokio::test]
async fn a_record_that_someone_has_replaced_loses_no_child_and_fails_no_pass() -> Result<()> {
    let scene = scene().await?;
    let (part, map) = (scene.object("Part", "p"), scene.object("ConfigMap", "m"));
    let _running = start(&scene, scene.config(), false)?;
    want(&scene, &[&part, &map]).await?;
    scene.until("ConfigMap", "m", exists).await?;
    let replaced = json!({"metadata": {"annotations": {RECORD: "../x, ,Nothing.no.where"}}, "spec": {"children": [map]}});
    scene.patch("App", "a", replaced).await?;
    scene.until("Part", "p", Value::is_null).await?;
    has_record(&scene, "ConfigMap".into()).await?;
    assert_eq!(logged(&["malformed or too many", &scene.ns]).len(), 1);
    Ok(())
}

#[tokio::test]
async fn no_child_is_created_once_the_record_has_gone_during_the_pass() -> Result<()> {
    let scene = scene().await?;
    let manager = manager(scene.config());
    let apps = scene.watch(&manager, "App");
    let [first, second] = ["p", "q"].map(|name| scene.object("Part", name));
    let (go_on, may_go_on) = tokio::sync::watch::channel(false);
    let outcomes = Arc::new(Mutex::new(Vec::new()));
    let given = (first, second, may_go_on, outcomes.clone());
    add(&manager, Controller::new("apps", &apps).may_own_any(), move |_, cx| {
        let (first, second, mut may_go_on, outcomes) = given.clone();
        async move {
            let parts = cx
                .owns(Watch::dynamic(Kind::of_manifest(&first)?))
                .await?
                .ok_or("Parts are not installed")?;
            cx.apply(&parts, Partial::new(first)).await?;
            may_go_on.wait_for(|may| *may).await?;
            let applied = cx.apply(&parts, Partial::new(second)).await;
            outcomes.lock().push(applied.as_ref().map(drop).map_err(ToString::to_string));
            applied?;
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    want(&scene, &[]).await?;
    scene.until("Part", "p", exists).await?;

    scene.patch("App", "a", json!({"metadata": {"annotations": {RECORD: null}}})).await?;
    let cached = || apps.installed().ok()??.entry(&scene.ns, "a").ok()?;
    eventually("the cache", || async { cached().is_some_and(|app| !app.annotations().contains_key(RECORD)) })
        .await?;
    go_on.send(true)?;

    scene.until("Part", "q", exists).await?;
    assert!(scene.get("App", "a").await?["metadata"]["annotations"][RECORD].is_string());
    let refusal = outcomes.lock().first().cloned().and_then(Result::err).unwrap_or_default();
    assert!(refusal.contains("the object has changed"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn a_descendant_below_one_wakes_the_root() -> Result<()> {
    let scene = scene().await?;
    scene.install("Leaf").await?;
    let manager = scene.manager();
    let controller = Controller::new("apps", &scene.watch(&manager, "App"))
        .descendants(&scene.watch(&manager, "Leaf"))
        .may_own_any();
    add(&manager, controller, async |app, cx| {
        Ok(converge(&app.data["spec"], &cx).await.map(|()| Action::done())?)
    });
    let _running = run(&manager);
    want(&scene, &[&scene.object("Part", "p")]).await?;
    scene.until("App", "a", |app| condition(app, "Ready")["status"] == "True").await?;
    let leaf = scene.create_with("Leaf", "l", owned_by(&scene.get("Part", "p").await?)).await?;
    scene.cluster.patch_status(&leaf, json!({"conditions": [{"type": "Ready", "status": "False"}]})).await?;
    scene
        .until("App", "a", |app| condition(app, "Ready")["message"].to_string().contains("Leaf l"))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_controller_owns_only_what_it_may_and_its_derived_role_is_enough() -> Result<()> {
    let scene = scene().await?;
    let (manager, ns) = (manager(scene.user().await?.config()), [&scene.ns]);
    let apps = manager.watch(scene.describe("App").plural("apps").namespaces(ns))?;
    let controller =
        Controller::new("apps", &apps).may_own(scene.describe("Part").plural("parts").namespaces(ns));
    let journal = add(&manager, controller, async |app, cx| {
        converge(&app.data["spec"], &cx).await?;
        Ok(Action::done().prune())
    });
    for manifest in manager.rbac(Rbac::new(&scene.ns, "operator"))? {
        scene.cluster.apply(&manifest).await?;
    }
    let _running = run(&manager);
    want(&scene, &[&scene.object("Part", "p"), &scene.object("ConfigMap", "m")]).await?;
    journal.failed("a", "has no `may_own`").await?;
    assert!(exists(&scene.get("Part", "p").await?));
    want(&scene, &[]).await?;
    has_record(&scene, Value::Null).await?;
    assert!(scene.get("Part", "p").await?.is_null());
    Ok(())
}

#[tokio::test]
async fn a_record_means_nothing_to_a_controller_that_may_own_no_kind() -> Result<()> {
    let scene = scene().await?;
    let (manager, proxy) = scene.proxied().await?;
    let journal = add(&manager, Controller::new("apps", &scene.watch(&manager, "App")), async |app, cx| {
        converge(&app.data["spec"], &cx).await?;
        Ok(Action::done().prune())
    });
    let _running = run(&manager);
    scene.create_with("App", "a", json!({"metadata": {"annotations": {RECORD: "Secret"}}})).await?;
    scene.until("App", "a", |app| condition(app, "Ready")["status"] == "True").await?;
    assert_eq!((manager.watch_statuses().len(), proxy.count(about("secrets"))), (1, 0));
    want(&scene, &[&scene.object("Part", "p")]).await?;
    journal.failed("a", "no `may_own_any`").await
}

#[tokio::test]
async fn a_history_shows_no_doubt_about_a_kind_that_only_another_owner_names() -> Result<()> {
    let scene = scene().await?;
    let user = scene.user().await?;
    user.grant(None, &format!("*.{}", scene.group), OPERATE).await?;
    let manager = builder(user.config()).history(1, 10).build()?;
    add(&manager, Controller::new("apps", &scene.watch(&manager, "App")).may_own_any(), async |app, cx| {
        Ok(converge(&app.data["spec"], &cx).await.map(|()| Action::done())?)
    });
    let _running = run(&manager);
    want(&scene, &[&scene.object("Part", "p")]).await?;
    scene.create_with("App", "b", json!({"spec": {"children": [scene.object("ConfigMap", "m")]}})).await?;
    scene.until("App", "a", |app| condition(app, "Ready")["status"] == "True").await?;
    scene.until("App", "b", |app| condition(app, "Ready")["status"] == "Unknown").await?;
    assert_eq!(manager.history(&Key::new(&scene.ns, "a"))?[0].children[1..], ["└─ Part p (ready)"]);
    Ok(())
}
