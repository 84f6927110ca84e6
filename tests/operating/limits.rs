//! Many objects, many clients and long names.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

fn made_up(scene: &Scene, number: usize) -> Value {
    json!({"metadata": {"namespace": scene.ns, "name": format!("w{number}"), "uid": format!("u{number}"), "resourceVersion": "1"}})
}

#[tokio::test]
async fn idle_clients_neither_delay_a_probe_nor_pile_up() -> Result<()> {
    let manager = Scene::new().await?.manager();
    let (address, _running, mut idle) = (manager.serve("127.0.0.1:0".parse()?)?, run(&manager), Vec::new());
    for _ in 0..256 {
        idle.push(TcpStream::connect(address).await?);
    }
    let (mut probe, mut answer) = (TcpStream::connect(address).await?, String::new());
    probe.write_all(b"GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n").await?;
    probe.read_to_string(&mut answer).await?;
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");

    // The newest idle clients are still open, so the probe has not waited for them to time out.
    let is_open = |client: &TcpStream| {
        client.try_read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert_eq!(idle[192].read(&mut [0]).await?, 0);
    assert!(idle[193..].iter().all(is_open));
    assert_eq!(metric(&manager.metrics(), "dynwatch_skipped_total", &["connection"]), Some(193.0));
    Ok(())
}

/// The events are replayed by the proxy, since the server would take minutes to make them.
#[tokio::test]
async fn deletions_do_not_pile_up_behind_a_world_that_keeps_failing() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (manager, proxy) = scene.proxied().await?;
    let (widgets, changes) = (scene.watch(&manager, "Widget"), Arc::new(AtomicUsize::new(0)));
    let (controller, counted) =
        (WorldController::new("failing").watches(&widgets).backoff(POLL, POLL), changes.clone());
    manager.add_world(controller, move |world: World| {
        counted.store(world.changes().iter().filter(|change| change.key().is_some()).count(), SeqCst);
        async { Err("always".into()) }
    })?;
    let _running = run(&manager);
    reach(&widgets, State::Ready).await?;

    for (type_, expected) in [("ADDED", 12_000), ("DELETED", 10_000)] {
        let events = String::from_iter(
            (0..12_000)
                .map(|number| format!("{}\n", json!({"type": type_, "object": made_up(&scene, number)}))),
        );
        let (is_sent, since) = (AtomicBool::new(false), std::time::Instant::now());
        let is_next = move |request: &Request| watches_of("widgets")(request) && request.received() > since;
        let _replay = proxy
            .inject(Fault::body(200, events), move |request| is_next(request) && !is_sent.swap(true, SeqCst));
        proxy.cut();
        until("a pass with these changes", || changes.load(SeqCst) == expected).await?;
    }
    assert_eq!(metric(&manager.metrics(), "dynwatch_skipped_total", &["deletion"]), Some(2000.0));
    assert_eq!(logged(&["the controller failing has 10000 unhandled deletions"]).len(), 1);
    Ok(())
}

#[tokio::test]
async fn events_and_reads_go_on_while_many_objects_are_indexed() -> Result<()> {
    const MANY: usize = 20_000;
    let scene = Scene::new().await?;
    let (manager, proxy) = scene.proxied().await?;
    let version = scene.create("ConfigMap", "first").await?["metadata"]["resourceVersion"].take();
    let list = json!({"metadata": {"resourceVersion": version}, "items": Vec::from_iter((0..MANY).map(|number| made_up(&scene, number)))});
    let _many = proxy.inject(Fault::body(200, list.to_string()), lists_of("configmaps"));
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    reach(&maps, State::Ready).await?;

    let (calls, hurries) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (counted, is_hurried) = (calls.clone(), hurries.clone());
    let indexed =
        manager.watch(Watch::<ConfigMap>::typed().namespaces([&scene.ns]).index("all", move |_| {
            counted.fetch_add(1, SeqCst);
            // Stands for ten times as many objects.
            if !is_hurried.load(SeqCst) {
                std::thread::sleep(Duration::from_micros(300));
            }
            ["all".into()]
        }))?;
    until("indexing to begin", || calls.load(SeqCst) > 0).await?;
    scene.create("ConfigMap", "late").await?;
    until("the event", || maps.get(&scene.ns, "late").is_ok_and(|map| map.is_some())).await?;
    assert!(calls.load(SeqCst) < MANY);

    hurries.store(true, SeqCst);
    assert_eq!(indexed.installed()?.unwrap().indexed("all", "all")?.len(), MANY + 1);
    Ok(())
}

#[tokio::test]
async fn a_segment_of_a_name_may_be_longer_than_63_characters() -> Result<()> {
    let scene = Scene::new().await?;
    let group = format!("{}.{}", "x".repeat(100), scene.group);
    let (widgets, label) = (crd(&group, "Widget"), format!("{group}/tier"));
    scene.cluster.install(&widgets).await?;
    scene
        .cluster
        .apply(&merged(widgets.object(&scene.ns, "a"), json!({"metadata": {"labels": {&label: "gold"}}})))
        .await?;
    let manager = builder(scene.config()).leader_election(LeaderElection::new().name(&group)).build()?;
    let watch = manager
        .watch(Watch::dynamic(format!("{group}/v1/Widget").parse()?).labels(format!("{label}=gold")))?;
    let journal =
        Journal::of(&manager, Controller::new("widgets", &watch).finalizer(&format!("{group}/cleanup")));
    let _running = run(&manager);
    journal.reconciled("a").await?;
    let too_long = format!("{}.test/v1/Widget", "x".repeat(249)).parse::<Kind>();
    assert!(too_long.unwrap_err().to_string().contains("longer than 253"));
    Ok(())
}
