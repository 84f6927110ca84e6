//! Kinds that come and go.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn one_installed_primary_works_while_the_others_wait() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let watches = ["Widget", "Gadget", "Gizmo"].map(|kind| scene.watch(&manager, kind));
    let journals =
        watches.each_ref().map(|watch| Journal::of(&manager, Controller::new(watch.kind().name(), watch)));
    let _running = run(&manager);
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    journals[0].reconciled("a").await?;
    reach(&watches[1], State::Absent).await?;
    reach(&watches[2], State::Absent).await?;
    assert!(manager.check_ready().is_ok());

    scene.install("Gizmo").await?;
    scene.create("Gizmo", "b").await?;
    journals[2].reconciled("b").await
}

#[tokio::test]
async fn a_required_kind_is_named_while_missing_and_releases_the_controller() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let manager = scene.manager();
    let [apps, certs, issuers] = ["App", "Cert", "Issuer"].map(|kind| scene.watch(&manager, kind));
    let journal = Journal::of(&manager, Controller::new("apps", &apps).requires(&certs).requires(&issuers));
    let _running = run(&manager);
    let missing =
        |app: &Value| condition(app, "DependenciesReady")["message"].as_str().unwrap_or_default().to_owned();
    let app = scene
        .until("App", "a", |app| {
            missing(app).contains("Cert is Absent") && missing(app).contains("Issuer is Absent")
        })
        .await?;
    assert_eq!(condition(&app, "DependenciesReady")["status"], "False");
    assert_eq!(logged(&["waiting for", &certs.kind().to_string()]).len(), 1);

    // Only some kinds of the group: an all-of feature stays off.
    scene.install("Cert").await?;
    scene.until("App", "a", |app| !missing(app).contains("Cert is")).await?;
    assert_eq!((journal.passes("a"), issuers.availability().state()), (0, State::Absent));
    scene.install("Issuer").await?;
    journal.reconciled("a").await
}

#[tokio::test]
async fn a_crd_that_the_reconciler_installs_is_watched_without_another_reconcile() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let manager = scene.manager();
    let (apps, extras, installer) =
        (scene.watch(&manager, "App"), scene.watch(&manager, "Extra"), scene.clone());
    let journal = add(&manager, Controller::new("apps", &apps), move |_, _| {
        let scene = installer.clone();
        async move { Ok(scene.cluster.apply(&scene.crd("Extra")).await.map(|_| Action::done())?) }
    });
    let _running = run(&manager);
    reach(&extras, State::Ready).await?;
    journal.reconciled("a").await?;
    assert_eq!(journal.passes("a"), 1);
    Ok(())
}

#[tokio::test]
async fn a_primary_made_before_its_dependency_converges() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let manager = scene.manager();
    let (apps, routes) = (scene.watch(&manager, "App"), scene.watch(&manager, "Route"));
    let journal = add(&manager, Controller::new("apps", &apps).owns(&routes), move |_, cx| {
        let routes = routes.clone();
        async move {
            let installed = cx.needs(&routes)?.is_some();
            cx.set_condition(cx.dependencies_condition());
            if installed {
                cx.apply(&routes, named("a")).await?;
            }
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    scene.create("App", "a").await?;
    journal.reconciled("a").await?;
    scene.until("App", "a", |app| condition(app, "DependenciesReady")["status"] == "False").await?;
    scene.install("Route").await?;
    scene.until("Route", "a", exists).await?;
    let app = scene.until("App", "a", |app| condition(app, "DependenciesReady")["status"] == "True").await?;
    assert_eq!(app["metadata"]["generation"], 1);
    Ok(())
}

/// 300 polls are ten minutes at the default interval, and far outlast the start time-out.
#[tokio::test]
async fn a_long_absence_costs_only_the_poll_and_does_not_delay_the_install() -> Result<()> {
    let scene = Scene::new().await?;
    let proxy = Proxy::start(scene.config()).await?;
    let quick = Duration::from_millis(30);
    let manager =
        builder(proxy.config()).poll_interval(quick).start_timeout(quick).watch_crds(false).build()?;
    let monitors = scene.watch(&manager, "Monitor");
    let journal = Journal::of(&manager, Controller::new("monitors", &monitors));
    let _running = run(&manager);
    reach(&monitors, State::Absent).await?;
    let (others, lines) = (proxy.count(|request| !is_poll(request)), logged(&[&scene.group]).len());
    polls(&proxy, 300).await?;
    assert_eq!(
        (proxy.count(|request| !is_poll(request)), logged(&[&scene.group]).len(), lines),
        (others, 1, 1)
    );

    scene.install("Monitor").await?;
    let installed = proxy.count(is_poll);
    reach(&monitors, State::Ready).await?;
    let requests = proxy.requests();
    let polls_before_list = requests
        .iter()
        .take_while(|request| !about("monitors")(request))
        .filter(|request| is_poll(request))
        .count();
    assert!(polls_before_list <= installed + 30, "{polls_before_list} polls, installed at {installed}");
    scene.create("Monitor", "a").await?;
    journal.reconciled("a").await
}

#[tokio::test]
async fn objects_made_right_after_their_crd_are_all_cached() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let widgets = scene.watch(&manager, "Widget");
    let _running = run(&manager);
    reach(&widgets, State::Absent).await?;
    scene.install("Widget").await?;
    let names: Vec<String> = (10..40).map(|number| format!("w{number}")).collect();
    futures::future::try_join_all(names.iter().map(|name| scene.create("Widget", name))).await?;
    holds(&widgets, &names.iter().map(String::as_str).collect::<Vec<_>>()).await
}

#[tokio::test]
async fn a_removed_kind_is_no_longer_asked_for_and_its_cache_is_freed() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let (manager, proxy) = scene.proxied().await?;
    let widgets = scene.watch(&manager, "Widget");
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let _running = run(&manager);
    journal.reconciled("a").await?;
    scene.cluster.uninstall(&crd).await?;
    reach(&widgets, State::Absent).await?;
    journal.saw(Hook::Deleted, "a").await?;

    let requests = proxy.count(about("widgets"));
    polls(&proxy, 30).await?;
    assert_eq!((proxy.count(about("widgets")), open_watches(&proxy, "widgets")), (requests, 0));
    assert_eq!((manager.watch_statuses()[0].objects(), manager.watch_statuses()[0].bytes()), (0, 0));
    assert!(widgets.installed()?.is_none());
    Ok(())
}

#[tokio::test]
async fn each_reinstall_is_reconciled_and_one_watch_remains() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let widgets = scene.watch(&manager, "Widget");
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let _running = run(&manager);
    for name in ["a", "b", "c", "d", "e"] {
        scene.cluster.uninstall(&scene.crd("Widget")).await?;
        scene.install("Widget").await?;
        scene.create("Widget", name).await?;
        journal.reconciled(name).await?;
        holds(&widgets, &[name]).await?;
    }
    until("the deletions", || journal.deletions().len() == 4).await?;
    let crd = scene.crd("Widget");
    Ok(eventually("one watch", || async { scene.cluster.open_watches(&crd).await.unwrap() == 1 }).await?)
}

#[tokio::test]
async fn stopping_a_controller_needs_no_request_and_silences_it() -> Result<()> {
    let scene = Scene::new().await?;
    let (_, children) = (scene.install("App").await?, scene.install("Child").await?);
    let (manager, proxy) = scene.proxied().await?;
    let (apps, owned) = (scene.watch(&manager, "App"), scene.watch(&manager, "Child"));
    let (stopped, witness) = (Journal::default(), Journal::of(&manager, Controller::new("witness", &apps)));
    let controller = manager.add(Controller::new("apps", &apps).owns(&owned), stopped.clone())?;
    let _running = run(&manager);
    scene.create("App", "a").await?;
    stopped.reconciled("a").await?;

    let stall = proxy.inject(Fault::stall(), |_| true);
    scene.cluster.delete(&children).await?;
    controller.stop().await;
    drop(stall);
    let calls = stopped.calls().len();
    scene.create("App", "b").await?;
    scene.delete("App", "a").await?;
    witness.saw(Hook::Deleted, "a").await?;
    assert_eq!(stopped.calls().len(), calls);

    // The name is free again, and the newcomer gets a replay.
    Journal::of(&manager, Controller::new("apps", &apps)).reconciled("b").await
}

#[tokio::test]
async fn equal_watches_share_one_connection_until_the_last_is_dropped() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (manager, proxy) = scene.proxied().await?;
    let first = scene.watch(&manager, "Widget");
    let _running = run(&manager);
    reach(&first, State::Ready).await?;
    // The server's cache of a new kind can begin after our list. The first watch then meets a 410, and a list follows.
    scene.create("Widget", "a").await?;
    holds(&first, &["a"]).await?;
    reach(&first, State::Ready).await?;
    let lists = proxy.count(lists_of("widgets"));
    let second = scene.watch(&manager, "WIDGET");
    assert_eq!((second.availability().state(), manager.watch_statuses().len()), (State::Ready, 1));

    drop(first);
    polls(&proxy, 8).await?;
    scene.create("Widget", "b").await?;
    holds(&second, &["a", "b"]).await?;
    assert_eq!((proxy.count(lists_of("widgets")), open_watches(&proxy, "widgets")), (lists, 1));
    assert!(manager.metrics().contains("Widget"));

    drop(second);
    until("the watch to close", || {
        open_watches(&proxy, "widgets") == 0 && manager.watch_statuses().is_empty()
    })
    .await?;
    assert!(!manager.metrics().contains("Widget"));
    Ok(())
}

#[tokio::test]
async fn a_deleted_child_wakes_its_owner_in_each_controller_that_shares_the_watch() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create_with("ConfigMap", "child", owned_by(&scene.create("App", "a").await?)).await?;
    let manager = scene.manager();
    let apps = scene.watch(&manager, "App");
    let [one, two] = ["one", "two"]
        .map(|name| Journal::of(&manager, Controller::new(name, &apps).owns(&scene.config_maps(&manager))));
    let _running = run(&manager);
    tokio::try_join!(one.reconciled("a"), two.reconciled("a"))?;
    one.again("a", two.again("a", scene.delete("ConfigMap", "child"))).await
}

#[tokio::test]
async fn an_object_deleted_while_the_watch_is_down_leaves_every_index_and_wakes_its_owner() -> Result<()> {
    let scene = Scene::new().await?;
    tokio::try_join!(scene.install("App"), scene.install("Part"))?;
    let app = scene.create("App", "a").await?;
    scene.create_with("Part", "p", owned_by(&app)).await?;
    let (manager, proxy) = scene.proxied().await?;
    let (apps, parts) =
        (scene.watch(&manager, "App"), manager.watch(scene.describe("Part").index("all", |_| ["x".into()]))?);
    let (owners, journal) = (
        Journal::of(&manager, Controller::new("apps", &apps).owns(&parts)),
        Journal::of(&manager, Controller::new("parts", &parts)),
    );
    let _running = run(&manager);
    owners.reconciled("a").await?;
    let (app, cache) = (serde_json::from_value::<DynamicObject>(app)?, parts.installed()?.unwrap());
    assert_eq!((cache.owned_by(&app).len(), cache.indexed("all", "x")?.len()), (1, 1));

    let _expired = proxy.inject(Fault::status(410, "too old resource version"), watches_of("parts"));
    let down = proxy.inject(Fault::status(503, "down"), about("parts"));
    proxy.cut();
    reach(&parts, State::Stale).await?;
    scene.delete("Part", "p").await?;
    owners.again("a", lift(down)).await?;
    journal.saw(Hook::Deleted, "p").await?;
    assert_eq!((cache.len(), cache.owned_by(&app).len(), cache.indexed("all", "x")?.len()), (0, 0, 0));
    Ok(())
}

#[tokio::test]
async fn a_backlog_is_reconciled_while_fresh_triggers_saturate_the_worker() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let names: Vec<String> = (0..40).map(|number| format!("w{number}")).collect();
    futures::future::try_join_all(names.iter().map(|name| scene.create("Widget", name))).await?;
    let (manager, (triggers, keys)) = (scene.manager(), futures::channel::mpsc::unbounded());
    let controller =
        Controller::new("widgets", &scene.watch(&manager, "Widget")).concurrency(1).triggered_by(keys);
    let hot = ["w0", "w1", "w2"].map(|name| Key::new(&scene.ns, name));
    let journal = add(&manager, controller, move |_, _| {
        hot.iter().for_each(|key| triggers.unbounded_send(key.clone()).unwrap());
        async {
            tokio::time::sleep(Duration::from_millis(2)).await;
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    until("the backlog", || names.iter().all(|name| journal.passes(name) > 0)).await?;
    assert!(journal.passes("w0") > 5, "the triggers did not compete");
    Ok(())
}

#[tokio::test]
async fn shutdown_lets_a_reconcile_finish_and_leaves_no_task() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    until("the set-up's connections to close", || alive_tasks() == 0).await?;

    let (manager, gate) = (scene.manager(), std::sync::Arc::new(tokio::sync::Barrier::new(2)));
    let (widgets, in_pass) = (scene.watch(&manager, "Widget"), gate.clone());
    let journal = add(&manager, Controller::new("widgets", &widgets), move |_, cx| {
        let gate = in_pass.clone();
        async move {
            gate.wait().await;
            gate.wait().await;
            cx.set_status(json!({"finished": true}));
            Ok(Action::done())
        }
    });
    let running = run(&manager);
    gate.wait().await;
    let stopping = until("the stop to begin", || manager.check_ready().is_err());
    tokio::try_join!(running.stop(), async {
        stopping.await?;
        gate.wait().await;
        Ok(())
    })?;
    assert_eq!((journal.passes("a"), std::sync::Arc::strong_count(&gate)), (1, 1));
    assert_eq!(scene.get("Widget", "a").await?["status"]["finished"], true);
    assert!(matches!(manager.watch(scene.describe("Gadget")), Err(Error::Stopped { .. })));
    assert!(matches!(widgets.wait_for(State::Ready).await, Err(Error::Stopped { .. })));

    drop(manager);
    until("no task to be left, though a handle is", || alive_tasks() == 0).await?;
    assert_eq!(widgets.availability().state(), State::Stale);
    Ok(())
}

#[tokio::test]
async fn nothing_is_sent_before_run_and_a_stuck_reconcile_is_cancelled_after_the_grace() -> Result<()> {
    let scene = Scene::new().await?;
    let proxy = Proxy::start(scene.config()).await?;
    let manager = builder(proxy.config()).shutdown_grace(Duration::from_millis(50)).build()?;
    let (entered, mut inside) = tokio::sync::mpsc::unbounded_channel();
    add(&manager, Controller::new("widgets", &scene.watch(&manager, "Widget")), move |_, _| {
        entered.send(()).unwrap();
        std::future::pending()
    });
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    assert_eq!(proxy.requests().len(), 0);
    let running = run(&manager);
    inside.recv().await;
    assert!(manager.clone().run(async {}).await.is_err());
    running.stop().await?;
    assert_eq!(inside.recv().await, None);
    Ok(())
}
