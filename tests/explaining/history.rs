//! An object's last passes, as a value and as a page.

use std::{net::SocketAddr, time::Duration};

use dynwatch_examples::webapp::{WebApp, WebApps};
use kube::CustomResourceExt;

use crate::{examples::webapp::app, support::*};

fn history(manager: &Manager, key: &Key) -> History {
    let mut histories = manager.history(key).unwrap();
    assert_eq!(histories.len(), 1, "{histories:?}");
    histories.remove(0)
}

/// Waits until the history holds each of `parts`.
async fn shows(manager: &Manager, key: &Key, parts: &[&str]) -> Result<History> {
    let found = Mutex::new(None);
    let holds = |history: &History| parts.iter().all(|part| history.to_string().contains(part));
    let look = || {
        *found.lock() = manager.history(key).unwrap().into_iter().find(holds);
        found.lock().is_some()
    };
    until(&parts.join(", "), look).await.map_err(|error| error.context(history(manager, key)))?;
    Ok(found.into_inner().unwrap())
}

async fn get(from: &str, address: SocketAddr, query: &str) -> Result<(u16, String)> {
    fetch(from, address, &format!("/debug/history{query}")).await
}

#[tokio::test]
async fn a_history_tells_what_was_written_pruned_skipped_and_refused_and_holds_no_value() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, ns) = (builder(scene.config()).history(100, 100).build()?, &scene.ns);
    scene.install("App").await?;
    scene.create_with("App", "a", json!({"spec": {"word": "hush1", "children": ["one", "two"]}})).await?;
    let (apps, maps) = (scene.watch(&manager, "App"), scene.config_maps(&manager));
    let controller =
        Controller::new("apps", &apps).owns(&maps).backoff(Duration::from_secs(60), Duration::from_secs(60));
    manager.add_fn(controller, maps, |app, cx, maps| async move {
        let word = &app.data["spec"]["word"];
        cx.set_status(json!({"echo": word}));
        for name in app.data["spec"]["children"].as_array().unwrap() {
            let map = Partial::new(json!({"metadata": {"name": name, "labels": {"word": word}}}));
            cx.apply(&maps, map).await.map_err(|error| format!("for {word}: {error}"))?;
        }
        Ok(Action::done().prune())
    })?;
    let (_running, key) = (run(&manager), Key::new(ns, "a"));

    let created = format!("create  ConfigMap {ns}/two");
    let skipped = format!("skip    ConfigMap {ns}/two: it is as wanted");
    let first = shows(&manager, &key, &[&created, &skipped, "Waits for a change"]).await?;
    let effects = Vec::from_iter(first.passes[0].writes.iter().map(|write| write.effect));
    assert_eq!(
        (effects, &*first.passes[0].ending),
        (vec![Effect::Create, Effect::Create, Effect::Status], "succeeded")
    );
    assert_eq!(first.passes[0].writes[2].fields, ["status.echo"]);
    assert!(
        first.passes[0].ran > Duration::ZERO && first.passes[0].began.elapsed()? < Duration::from_secs(600)
    );
    assert_eq!(first.children[1..], ["├─ ConfigMap one (ready)", "└─ ConfigMap two (ready)"]);

    scene.patch("App", "a", json!({"spec": {"word": "hush2", "children": ["one"]}})).await?;
    let because = format!("because App {ns}/a updated (spec.children, spec.word)");
    let (updated, pruned) =
        (format!("update  ConfigMap {ns}/one (metadata.labels.word)"), format!("prune   ConfigMap {ns}/two"));
    shows(&manager, &key, &[&because, &updated, &pruned]).await?;

    scene.patch("App", "a", json!({"spec": {"word": "hush 3"}})).await?;
    let refused = format!("fail    ConfigMap {ns}/one (metadata.labels): the server answered 422 Invalid");
    let last = shows(&manager, &key, &[&refused, ", failed\n", "s, to run for: retry"]).await?;
    assert!(!logged(&[ns, "hush 3"]).is_empty());
    let all = format!("{last} {last:?} {}", json!(last));
    assert!(!all.contains("hush"), "{all}");

    scene.delete("App", "a").await?;
    shows(&manager, &key, &[&format!("App {ns}/a deleted"), "Waits for a new object"]).await?;
    assert!(manager.history(&Key::new(ns, "other"))?.is_empty());
    Ok(())
}

#[tokio::test]
async fn it_tells_of_an_awaited_watch_a_running_pass_and_a_world() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = builder(scene.config()).history(2, 100).build()?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let (apps, widgets, maps) =
        (scene.watch(&manager, "App"), scene.watch(&manager, "Widget"), scene.config_maps(&manager));
    add(&manager, Controller::new("apps", &apps).requires(&widgets), |_, _| std::future::pending());
    let (ns, owned) = (scene.ns.clone(), maps.clone());
    manager.add_world(WorldController::new("census").owns(&maps), move |world: World| {
        let applying = world.apply(&owned, Partial::new(config_map(&ns, "count")));
        async move { Ok(applying.await.map(drop)?) }
    })?;
    let (_running, key) = (run(&manager), Key::new(&scene.ns, "a"));
    shows(&manager, &key, &[&format!("Waits for a change of {}, which is Absent", widgets.kind())]).await?;
    scene.install("Widget").await?;
    shows(&manager, &key, &["Waits for the end of a pass"]).await?;

    let world = Key::new("", "census");
    shows(&manager, &world, &["The world of the controller census", "create  ConfigMap"]).await?;
    for number in 0..2 {
        scene.patch("ConfigMap", "count", json!({"data": {format!("n{number}"): ""}})).await?;
        shows(&manager, &world, &[&format!("count updated (data.n{number})")]).await?;
    }
    let latest = history(&manager, &world);
    assert!(latest.passes.len() == 2 && !latest.to_string().contains("create"), "{latest}");
    Ok(())
}

#[tokio::test]
async fn the_page_is_off_until_it_is_asked_for_and_then_answers_only_loopback() -> Result<()> {
    let scene = Scene::new().await?;
    let plain = scene.manager();
    for refusal in [plain.serve_history(Callers::Loopback), plain.history(&Key::new("a", "b")).map(drop)] {
        assert!(refusal.unwrap_err().to_string().contains("built with `history`"));
    }
    assert!(
        builder(scene.config())
            .history(0, 1)
            .build()
            .unwrap_err()
            .to_string()
            .contains("size of the history")
    );

    let manager = builder(scene.config()).history(4, 100).build()?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    add(&manager, Controller::new("apps", &scene.watch(&manager, "App")), |_, _| async {
        Ok(Action::done())
    });
    let (address, _running, ns) = (manager.serve("127.0.0.1:0".parse()?)?, run(&manager), &scene.ns);
    let text =
        shows(&manager, &Key::new(ns, "a"), &["because start", "Waits for a change"]).await?.to_string();
    assert_eq!(get("127.0.0.1", address, "").await?.0, 404);

    manager.serve_history(Callers::Loopback)?;
    assert!(get("127.0.0.1", address, "").await?.1.contains(&format!("{ns}/a under apps: 1 on record")));
    for query in [format!("?object={ns}/a"), format!("?Object=+{}%2FA+&format=TEXT", ns.to_uppercase())] {
        assert_eq!(get("127.0.0.1", address, &query).await?, (200, format!("{text}\n")));
    }
    for (query, code) in [("?object=a", 404), ("?format=yaml", 400), ("?name=a", 400)] {
        assert_eq!(get("127.0.0.1", address, query).await?.0, code);
    }
    // A service mesh passes on others' requests from this address.
    let (code, body) = get("127.0.0.6", address, &format!("?object={ns}/a")).await?;
    assert!(code == 403 && !body.contains(ns), "{body}");
    manager.serve_history(Callers::Anyone)?;
    assert_eq!(get("127.0.0.6", address, "").await?.0, 200);
    Ok(())
}

/// The diagnosis uses only the page, and knows nothing of the fault.
#[tokio::test(flavor = "multi_thread")]
async fn a_hot_loop_in_the_webapp_operator_is_diagnosed_from_its_history_alone() -> Result<()> {
    let scene = Scene::new().await?;
    scene.cluster.install(&WebApp::crd()).await?;
    let manager = builder(scene.config()).namespaces([&scene.ns]).history(16, 100).build()?;
    let (operator, controller) = WebApps::describe(&manager, None)?;
    manager.add_fn(controller, operator, |app, cx, operator| async move {
        let mut app = WebApp::clone(&app);
        if cx.key().name() == "hot" {
            let deployment = operator.deployments.get(cx.key().namespace(), "hot")?;
            app.spec.image = format!(
                "shop:{}",
                deployment.and_then(|found| found.metadata.generation).unwrap_or_default()
            );
        }
        operator.reconcile(app.into(), cx).await
    })?;
    manager.serve_history(Callers::Loopback)?;
    let (address, _running) = (manager.serve("127.0.0.1:0".parse()?)?, run(&manager));
    for name in ["calm", "hot", "quiet"] {
        scene.cluster.apply(&app(&scene.ns, name)).await?;
    }

    let page = async |query: &str| -> Vec<Value> {
        serde_json::from_str(&get("127.0.0.1", address, &format!("?format=json{query}")).await.unwrap().1)
            .unwrap()
    };
    let busiest = async || page("").await.into_iter().find(|object| object["passes"].as_u64() >= Some(10));
    eventually("a busy object", || async { busiest().await.is_some() }).await?;
    let query = format!("&object={}", busiest().await.unwrap()["key"].as_str().unwrap());
    let is_slowed = async || page(&query).await[0]["waitsFor"].to_string().contains("webapp itself");
    eventually("the loop to be named", is_slowed).await?;

    let history = page(&query).await.remove(0);
    let [.., earlier, later] = &history["passes"].as_array().unwrap()[..] else { panic!("{history}") };
    let about = |one: &Value| json!([one["kind"], one["key"], one["fields"]]);
    let causes = Vec::from_iter(later["causes"]["first"].as_array().unwrap().iter().map(about));
    let own_echoes = Vec::from_iter(
        earlier["writes"].as_array().unwrap().iter().map(about).filter(|write| causes.contains(write)),
    );
    let image = "spec.template.spec.containers[web].image";
    println!("{}", get("127.0.0.1", address, &format!("?{query}")).await?.1);
    assert_eq!(own_echoes, [json!(["Deployment", format!("{}/hot", scene.ns), [image]])], "{history:#}");
    Ok(())
}

#[tokio::test]
async fn a_pass_over_an_object_that_does_not_decode_is_no_success() -> Result<()> {
    let scene = Scene::in_memory().await?;
    scene.install("Widget").await?;
    scene.create_with("Widget", "odd", json!({"data": 1})).await?;
    let manager = scene.builder().history(1, 1).build()?;
    let widgets = manager.watch(Watch::<ConfigMap>::of(format!("{}/v1/Widget", scene.group).parse()?))?;
    manager.add_fn(Controller::new("widgets", &widgets), (), |_, _, ()| async { Ok(Action::done()) })?;
    let _running = run(&manager);
    shows(&manager, &Key::new(&scene.ns, "odd"), &["did not reach the reconciler", "does not decode"])
        .await
        .map(drop)
}
