//! Triggers, retries and limits.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Context as _;

use crate::support::*;

const SOON: Duration = Duration::from_millis(5);

async fn widgets(names: &[&str]) -> Result<Scene> {
    with_widgets(Scene::in_memory().await?, names).await
}

async fn with_widgets(scene: Scene, names: &[&str]) -> Result<Scene> {
    scene.install("Widget").await?;
    futures::future::try_join_all(names.iter().map(|name| scene.create("Widget", name))).await?;
    Ok(scene)
}

#[tokio::test(start_paused = true)]
async fn a_mapper_sees_both_states_and_its_panic_stops_nothing() -> Result<()> {
    let scene = widgets(&["a", "b"]).await?;
    let manager = scene.manager();
    let controller = Controller::new("widgets", &scene.watch(&manager, "Widget"))
        .watches(&scene.config_maps(&manager), |map| [Key::new(map.namespace(), &map.labels()["for"])]);
    let journal = Journal::of(&manager, controller);
    let _running = run(&manager);
    tokio::try_join!(journal.reconciled("a"), journal.reconciled("b"))?;
    let labelled = |name| scene.create_with("ConfigMap", "m", json!({"metadata": {"labels": {"for": name}}}));
    scene.create("ConfigMap", "unlabelled").await?;
    journal.again("a", labelled("a")).await?;
    journal.again("a", journal.again("b", labelled("b"))).await?;
    let queued = || metric(&manager.metrics(), "workqueue_adds_total", &[]).unwrap();
    let before = queued();
    journal.again("b", labelled("missing")).await?;
    assert_eq!(queued() - before, 1.0, "a key without an object was queued");
    let mended = scene.patch("ConfigMap", "unlabelled", json!({"metadata": {"labels": {"for": "a"}}}));
    journal.again("a", mended).await
}

#[tokio::test(start_paused = true)]
async fn a_referenced_object_wakes_only_those_that_name_it() -> Result<()> {
    let scene = widgets(&["b"]).await?;
    scene.create_with("Widget", "a", json!({"uses": "first"})).await?;
    let manager = scene.manager();
    let controller = Controller::new("widgets", &scene.watch(&manager, "Widget"))
        .references(&scene.config_maps(&manager), |widget| {
            Some(Key::new(&widget.namespace()?, widget.data["uses"].as_str()?))
        });
    let journal = Journal::of(&manager, controller);
    let _running = run(&manager);
    tokio::try_join!(journal.reconciled("a"), journal.reconciled("b"))?;
    journal.again("a", scene.create("ConfigMap", "first")).await?;
    journal.again("a", scene.patch("Widget", "a", json!({"uses": "second"}))).await?;
    scene.delete("ConfigMap", "first").await?;
    journal.again("a", scene.create("ConfigMap", "second")).await?;
    journal.again("a", scene.delete("ConfigMap", "second")).await?;
    assert_eq!(journal.passes("b"), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_stream_or_a_filter_stops_nothing() -> Result<()> {
    let scene = widgets(&["a"]).await?;
    let manager = scene.manager();
    let (watch, bug) = (scene.watch(&manager, "Widget"), format!("a bug in {}", scene.ns));
    let controller = Controller::new("widgets", &watch)
        .uses(&scene.watch(&manager, "Gadget"))
        .triggered_by(futures::stream::once(async move { panic!("{bug}") }))
        .filter(&watch, |_, _| panic!("another bug"));
    let journal = Journal::of(&manager, controller);
    let _running = run(&manager);
    journal.reconciled("a").await?;
    journal.again("a", scene.install("Gadget")).await?;
    journal.again("a", scene.patch("Widget", "a", json!({"spec": 1}))).await
}

#[tokio::test(start_paused = true)]
async fn a_failure_can_choose_its_delay_but_cannot_spin() -> Result<()> {
    let scene = widgets(&["a"]).await?;
    let (manager, hour, starts) =
        (scene.manager(), Duration::from_secs(3600), Arc::new(Mutex::new(Vec::new())));
    let (controller, record) =
        (Controller::new("widgets", &scene.watch(&manager, "Widget")).backoff(hour, hour), starts.clone());
    add(&manager, controller, move |_, _| {
        record.lock().push(tokio::time::Instant::now());
        async { Err(Failure::from("not yet").retry_after(Duration::ZERO)) }
    });
    let _running = run(&manager);
    until("retries", || starts.lock().len() > 10).await?;
    let shortest = starts.lock().windows(2).map(|pair| pair[1] - pair[0]).min();
    assert!(shortest >= Some(Duration::from_millis(50)), "{shortest:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_filter_drops_updates_but_not_the_start_of_a_deletion() -> Result<()> {
    let scene = widgets(&["a"]).await?;
    let manager = scene.manager();
    let watch = scene.watch(&manager, "Widget");
    let resized = |old: &Entry<DynamicObject>, new: &Entry<DynamicObject>| {
        old.labels().get("size") != new.labels().get("size")
    };
    let journal = Journal::of(
        &manager,
        Controller::new("widgets", &watch).filter(&watch, resized).finalizer("test.io/f").concurrency(1),
    );
    let _running = run(&manager);
    journal.reconciled("a").await?;
    scene.patch("Widget", "a", json!({"spec": 1})).await?;
    journal.again("b", scene.create("Widget", "b")).await?;
    assert_eq!(journal.passes("a"), 1);
    journal.again("a", scene.patch("Widget", "a", json!({"metadata": {"labels": {"size": "2"}}}))).await?;
    scene.delete("Widget", "a").await?;
    journal.saw(Hook::Cleanup, "a").await
}

#[tokio::test(start_paused = true)]
async fn requeues_resyncs_and_streams_reconcile_an_unchanged_object() -> Result<()> {
    let scene = widgets(&["a"]).await?;
    let (manager, (triggers, keys)) = (scene.manager(), futures::channel::mpsc::unbounded());
    let watch = scene.watch(&manager, "Widget");
    let requeued =
        add(&manager, Controller::new("requeue", &watch), |_, _| async { Ok(Action::requeue_after(SOON)) });
    let resynced = Journal::of(&manager, Controller::new("resync", &watch).resync(SOON));
    let triggered = Journal::of(&manager, Controller::new("stream", &watch).triggered_by(keys));
    let _running = run(&manager);
    until("repeats", || requeued.passes("a") > 5 && resynced.passes("a") > 5).await?;
    assert_eq!(triggered.passes("a"), 1);
    triggered.again("a", async { triggers.unbounded_send(Key::new(&scene.ns, "a")) }).await
}

#[tokio::test]
async fn each_kind_of_failure_affects_only_its_key_and_is_logged_once() -> Result<()> {
    let scene =
        with_widgets(Scene::new().await?, &["fails", "panics", "hangs", "terminal", "waits", "fine"]).await?;
    let (manager, attempts) = (scene.manager(), Arc::new(Mutex::new(Vec::new())));
    let (watch, never, record) = (
        scene.watch(&manager, "Widget"),
        manager.watch(scene.describe("Widget").fields("no.such=field"))?,
        attempts.clone(),
    );
    let controller =
        Controller::new("widgets", &watch).uses(&never).backoff(SOON, SOON * 4).timeout(SOON * 10);
    add(&manager, controller, move |widget, _| {
        record.lock().push(widget.name_any());
        let never = never.clone();
        async move {
            match widget.name_any().as_str() {
                "fails" => Err("no luck".into()),
                "panics" => panic!("a user's bug"),
                "hangs" => std::future::pending().await,
                "terminal" => Err(anyhow::Error::from(Terminal::new("bad spec")).context("checking").into()),
                "waits" => Ok(never.installed().context("looking").map(|_| Action::done())?),
                _ => Ok(Action::done()),
            }
        }
    });
    let _running = run(&manager);
    let tries = |name| attempts.lock().iter().filter(|tried| *tried == name).count();
    until("retries", || ["fails", "panics", "hangs"].map(tries).iter().all(|&tries| tries > 5)).await?;
    assert_eq!(["terminal", "waits", "fine"].map(tries), [1, 1, 1]);
    let lines =
        |name| logged(&["reconcile{controller=\"widgets\"", &format!("object={}/{name}", scene.ns)]).len();
    assert_eq!(["fails", "panics", "hangs", "terminal", "waits", "fine"].map(lines), [1, 1, 1, 1, 0, 0]);

    let metrics = manager.metrics();
    let count = |name| metric(&metrics, &format!("controller_runtime_{name}"), &[]).unwrap();
    assert!(
        count("reconcile_panics_total") >= 5.0
            && count("reconcile_timeouts_total") >= 5.0
            && count("reconcile_errors_total") >= 16.0
    );
    assert_eq!(count("terminal_reconcile_errors_total"), 1.0);
    assert_eq!(metric(&metrics, "controller_runtime_reconcile_total", &["result=\"success\""]), Some(1.0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_limited_per_controller_and_overall() -> Result<()> {
    let scene = widgets(&["a", "b", "c", "d", "e", "f"]).await?;
    let manager = scene.builder().concurrency(3).build()?;
    let watch = scene.watch(&manager, "Widget");
    // Running now and most at once: overall, then each controller.
    let counts = Arc::new([(); 3].map(|()| (AtomicUsize::new(0), AtomicUsize::new(0))));
    let journals = [1, 2].map(|number| {
        let counts = counts.clone();
        add(&manager, Controller::new(&number.to_string(), &watch).concurrency(2), move |_, _| {
            let counts = counts.clone();
            async move {
                let mine = [&counts[0], &counts[number]];
                mine.iter().for_each(|(now, most)| _ = most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst));
                tokio::time::sleep(SOON).await;
                mine.iter().for_each(|(now, _)| _ = now.fetch_sub(1, SeqCst));
                Ok(Action::requeue_after(Duration::ZERO))
            }
        })
    });
    let _running = run(&manager);
    until("many passes", || journals.iter().all(|journal| journal.calls().len() > 40)).await?;
    assert_eq!(counts.each_ref().map(|(_, most)| most.load(SeqCst)), [3, 2, 2]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_reconciler_gets_only_the_latest_of_many_changes() -> Result<()> {
    let scene = widgets(&["a"]).await?;
    let (manager, permits) = (scene.manager(), Arc::new(tokio::sync::Semaphore::new(0)));
    let (watch, gate) = (scene.watch(&manager, "Widget"), permits.clone());
    let journal = add(&manager, Controller::new("widgets", &watch), move |_, _| {
        let gate = gate.clone();
        async move { Ok(gate.acquire().await.map(|_| Action::done())?) }
    });
    let _running = run(&manager);
    until("the first pass", || {
        metric(&manager.metrics(), "controller_runtime_active_workers", &[]) == Some(1.0)
    })
    .await?;
    for size in 1..=30 {
        scene.patch("Widget", "a", json!({"spec": size})).await?;
    }
    until("the cache", || watch.get(&scene.ns, "a").is_ok_and(|widget| widget.unwrap().data["spec"] == 30))
        .await?;
    permits.add_permits(1);
    until("two passes", || journal.passes("a") == 2).await?;
    assert_eq!(journal.calls()[1].object.as_ref().unwrap().data["spec"], 30);
    Ok(())
}

/// The events are replayed by the proxy, since the server would take a minute to make them.
#[tokio::test(start_paused = true)]
async fn objects_that_come_and_go_behind_a_stuck_reconciler_do_not_pile_up() -> Result<()> {
    let scene = widgets(&["stuck"]).await?;
    let (manager, proxy) = scene.proxied().await?;
    let watch = scene.watch(&manager, "Widget");
    add(&manager, Controller::new("widgets", &watch).concurrency(1), |_, _| std::future::pending());
    let _running = run(&manager);
    until("the first pass", || {
        metric(&manager.metrics(), "controller_runtime_active_workers", &[]) == Some(1.0)
    })
    .await?;
    let event = |(number, type_)| {
        let metadata = json!({"namespace": scene.ns, "name": format!("w{number}"), "uid": format!("u{number}"), "resourceVersion": "1"});
        format!("{}\n", json!({"type": type_, "object": {"metadata": metadata}}))
    };
    let events: String = (0..15_000)
        .flat_map(|number| [(number, "ADDED"), (number, "DELETED")])
        .chain([(-1, "ADDED")])
        .map(event)
        .collect();
    let _rest = proxy.inject(Fault::stall(), |request| {
        watches_of("widgets")(request) && request.parameter("resourceVersion") == Some("1")
    });
    let _replay = proxy.inject(Fault::body(200, events), |request| {
        watches_of("widgets")(request) && request.parameter("resourceVersion") != Some("1")
    });
    proxy.cut();
    until("the last event", || watch.get(&scene.ns, "w-1").is_ok_and(|widget| widget.is_some())).await?;
    assert_eq!(metric(&manager.metrics(), "workqueue_depth", &["priority=\"0\""]), Some(10_001.0));
    Ok(())
}
