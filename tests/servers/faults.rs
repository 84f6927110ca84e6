//! Answers and connections that go wrong.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use kube::core::Object as Typed;

use crate::support::*;

struct Rig {
    scene: Scene,
    manager: Manager,
    proxy: Proxy,
    widgets: Dynamic,
    journal: Journal,
}

/// A controller over the Widgets `a` and `b`, behind a proxy. It is not running yet.
async fn rig(options: impl FnOnce(ManagerBuilder) -> ManagerBuilder) -> Result<Rig> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    tokio::try_join!(scene.create("Widget", "a"), scene.create("Widget", "b"))?;
    let proxy = Proxy::start(scene.config()).await?;
    let manager = options(builder(proxy.config())).build()?;
    let widgets = scene.watch(&manager, "Widget");
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    Ok(Rig { scene, manager, proxy, widgets, journal })
}

impl Rig {
    async fn says(&self, state: State, part: &str) -> Result<()> {
        says(&self.widgets, state, part).await
    }

    /// The watch delivers again, and nothing was taken for deleted.
    async fn recovers(&self) -> Result<()> {
        self.journal
            .again("c", self.scene.create_with("Widget", "c", json!({"spec": fastrand::u32(..)})))
            .await?;
        reach(&self.widgets, State::Ready).await?;
        assert_eq!(
            (names(&self.widgets).unwrap(), self.journal.deletions()),
            (["a", "b", "c"].map(String::from).into(), vec![])
        );
        Ok(())
    }
}

#[tokio::test]
async fn a_crd_that_loses_a_name_conflict_is_absent_until_it_wins() -> Result<()> {
    let scene = Scene::new().await?;
    let (first, second) = (scene.install("Widget").await?, Crd::new(&scene.group, "Widget", "others"));
    scene.cluster.apply(&second).await?;
    let manager = scene.manager();
    let (by_plural, by_kind) = (scene.watch(&manager, "others"), scene.watch(&manager, "Widget"));
    let _running = run(&manager);
    tokio::try_join!(reach(&by_plural, State::Absent), reach(&by_kind, State::Ready))?;
    assert!(manager.check_ready().is_ok());

    // The same kind is now served under another plural.
    scene.cluster.uninstall(&first).await?;
    scene.cluster.install(&second).await?;
    scene.cluster.apply(&second.object(&scene.ns, "a")).await?;
    tokio::try_join!(holds(&by_plural, &["a"]), holds(&by_kind, &["a"])).map(drop)
}

#[tokio::test]
async fn a_kind_in_discovery_whose_list_is_404_is_never_available() -> Result<()> {
    let rig = rig(|options| options).await?;
    let (fault, seen) =
        (rig.proxy.inject(Fault::body(404, "404 page not found"), about("widgets")), states(&rig.widgets));
    let _running = run(&rig.manager);
    rig.says(State::Failing, "404").await?;
    assert!(
        seen.so_far().iter().all(|state| matches!(state, State::Probing | State::Syncing | State::Failing))
    );
    drop(fault);
    rig.recovers().await
}

#[tokio::test]
async fn a_watch_that_cannot_start_is_not_reported_as_watching() -> Result<()> {
    let rig = rig(|options| options).await?;
    let (fault, seen) =
        (rig.proxy.inject(Fault::status(500, "etcd is unwell"), watches_of("widgets")), states(&rig.widgets));
    let _running = run(&rig.manager);
    rig.says(State::Failing, "cannot watch").await?;
    until("retries", || rig.proxy.count(watches_of("widgets")) >= 3).await?;
    assert!(
        !seen.so_far().contains(&State::Ready)
            && rig.widgets.installed().is_err()
            && rig.journal.calls().is_empty()
    );
    assert_eq!(logged(&[&rig.scene.group, "etcd is unwell"]).len(), 1);
    drop(fault);
    rig.recovers().await
}

#[tokio::test]
async fn discovery_that_omits_a_running_kind_stops_nothing() -> Result<()> {
    let rig = rig(|options| options.watch_crds(false)).await?;
    let _running = run(&rig.manager);
    reach(&rig.widgets, State::Ready).await?;
    let seen = states(&rig.widgets);
    let _no_groups = rig.proxy.inject(Fault::body(200, r#"{"items":[]}"#), is_poll);
    let _no_group = rig.proxy.inject(Fault::body(404, "404 page not found"), |request| {
        !is_poll(request) && !about("widgets")(request)
    });
    until("checks of the resource", || {
        rig.proxy.count(|request| request.parameter("limit") == Some("1")) >= 3
    })
    .await?;
    rig.recovers().await?;
    assert_eq!(seen.so_far(), [State::Ready]);
    Ok(())
}

#[tokio::test]
async fn a_miss_in_discovery_at_the_start_is_no_verdict() -> Result<()> {
    for watch_crds in [false, true] {
        let rig = rig(|options| options.watch_crds(watch_crds)).await?;
        let (path, seen) = (format!("/apis/{}", rig.scene.group), states(&rig.widgets));
        let fault = rig
            .proxy
            .inject(Fault::body(404, "404 page not found"), move |request| request.path().starts_with(&path));
        let _running = run(&rig.manager);
        until("a miss", || rig.proxy.count(|request| request.path().ends_with(".test/v1")) >= 2).await?;
        drop(fault);
        rig.recovers().await?;
        assert!(!seen.so_far().contains(&State::Absent));
    }
    Ok(())
}

#[tokio::test]
async fn many_dropped_watches_show_the_gap_and_come_back_spread_out() -> Result<()> {
    let rig = rig(|options| options).await?;
    let watches: Vec<Dynamic> = (0..12)
        .map(|number| rig.manager.watch(rig.scene.describe("Widget").labels(format!("n!={number}"))).unwrap())
        .collect();
    let _running = run(&rig.manager);
    until("all to be ready", || {
        rig.manager.check_ready().is_ok() && open_watches(&rig.proxy, "widgets") == 13
    })
    .await?;
    let (stall, before) =
        (rig.proxy.inject(Fault::stall(), about("widgets")), rig.proxy.count(about("widgets")));
    rig.proxy.cut();
    // Only the primary's state makes the manager unready.
    let is_stale = |watch: &Dynamic| watch.availability().state() == State::Stale;
    until("the gap", || watches.iter().chain([&rig.widgets]).all(is_stale)).await?;
    assert!(rig.manager.check_ready().unwrap_err().to_string().contains("Widget is Stale"));
    assert_eq!(names(&watches[0]).unwrap(), ["a", "b"]);

    until("each to try again", || rig.proxy.count(about("widgets")) == before + 13).await?;
    let retries: Vec<_> = rig
        .proxy
        .requests()
        .into_iter()
        .filter(about("widgets"))
        .skip(before)
        .map(|request| request.received())
        .collect();
    assert!(retries[12] - retries[0] > Duration::from_millis(40), "no jitter");
    drop(stall);
    futures::future::try_join_all(watches.iter().map(|watch| reach(watch, State::Ready))).await?;
    rig.recovers().await
}

#[tokio::test]
async fn a_resource_version_that_cannot_be_served_leads_to_a_list() -> Result<()> {
    let too_large = "Timeout: Too large resource version: 99, current: 1";
    for fault in [
        in_stream(504, too_large),
        Fault::status(504, too_large),
        in_stream(410, "too old"),
        Fault::status(410, "too old"),
    ] {
        let rig = rig(|options| options).await?;
        let _running = run(&rig.manager);
        rig.recovers().await?;
        let (fault, lists) =
            (rig.proxy.inject(fault, watches_of("widgets")), rig.proxy.count(lists_of("widgets")));
        rig.proxy.cut();
        until("a list", || rig.proxy.count(lists_of("widgets")) > lists).await?;
        drop(fault);
        rig.recovers().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_is_behind_our_resource_version_is_listed_again() -> Result<()> {
    let rig = rig(|options| options).await?;
    let future = json!({"metadata": {"resourceVersion": "999999999"}, "items": []});
    let fault = rig.proxy.inject(Fault::body(200, future.to_string()), lists_of("widgets"));
    let _running = run(&rig.manager);
    reach(&rig.widgets, State::Ready).await?;
    drop(fault);
    rig.proxy.cut();
    rig.recovers().await
}

#[tokio::test]
async fn an_expired_continue_token_starts_the_list_over() -> Result<()> {
    let rig = rig(|options| options).await?;
    let first_page = json!({"metadata": {"resourceVersion": "1", "continue": "token"}, "items": []});
    let paging = rig.proxy.inject(Fault::body(200, first_page.to_string()), lists_of("widgets"));
    let _expired = rig.proxy.inject(Fault::status(410, "the token is too old"), |request| {
        request.parameter("continue") == Some("token")
    });
    let _running = run(&rig.manager);
    until("a second list", || rig.proxy.count(lists_of("widgets")) >= 2).await?;
    assert!(rig.widgets.installed().is_err());
    drop(paging);
    rig.recovers().await
}

#[tokio::test]
async fn retry_after_is_honoured_except_for_a_cold_cache() -> Result<()> {
    let rig = rig(|options| options).await?;
    let cold =
        json!({"code": 429, "message": "storage is (re)initializing", "details": {"retryAfterSeconds": 200}});
    let fault = rig.proxy.inject(Fault::body(429, cold.to_string()), about("widgets"));
    let _running = run(&rig.manager);
    until("fast retries", || rig.proxy.count(about("widgets")) >= 5).await?;
    let (throttle, before) =
        (rig.proxy.inject(Fault::throttle(2), about("widgets")), rig.proxy.count(about("widgets")));
    drop(fault);
    until("two tries", || rig.proxy.count(about("widgets")) >= before + 2).await?;
    let tries: Vec<_> = rig.proxy.requests().into_iter().filter(about("widgets")).skip(before).collect();
    assert!(tries[1].received() - tries[0].received() >= Duration::from_secs(2));
    drop(throttle);
    rig.recovers().await
}

#[tokio::test]
async fn a_silently_dead_connection_and_a_stalled_request_hit_their_deadlines() -> Result<()> {
    let rig =
        rig(|options| options.watch_timeout(Duration::from_secs(4)).request_timeout(Duration::from_secs(2)))
            .await?;
    let stall = rig.proxy.inject(Fault::stall(), lists_of("widgets"));
    let _running = run(&rig.manager);
    rig.says(State::Failing, "timed out after 2s").await?;
    drop(stall);
    rig.recovers().await?;

    // Renewing a watch is routine: no list, and no change of state.
    let (seen, lists, watches) =
        (states(&rig.widgets), rig.proxy.count(lists_of("widgets")), rig.proxy.count(watches_of("widgets")));
    until("a renewal", || rig.proxy.count(watches_of("widgets")) > watches).await?;
    rig.recovers().await?;
    assert_eq!((seen.so_far(), rig.proxy.count(lists_of("widgets"))), (vec![State::Ready], lists));

    rig.proxy.black_hole();
    reach(&rig.widgets, State::Stale).await?;
    rig.recovers().await
}

#[tokio::test]
async fn malformed_answers_give_a_clear_error_and_empty_nothing() -> Result<()> {
    let rig = rig(|options| options.max_message_bytes(1 << 20)).await?;
    let _running = run(&rig.manager);
    for (body, cause) in [
        ("<html>bad gateway</html>\n".to_owned(), "malformed"),
        ("{}\n".into(), "malformed"),
        (r#"{"type":"ADDED","object":{"metadata":{"na"#.into(), "malformed"),
        (format!("{}\n", "[".repeat(500_000)), "malformed"),
        ("x".repeat(3 << 20), "larger than the limit of 1048576 bytes"),
    ] {
        rig.recovers().await?;
        // Long enough for the backoff to start over.
        polls(&rig.proxy, 12).await?;
        // The list that follows is held, so that the message stays to be seen.
        let served = Arc::new(AtomicBool::new(false));
        let after = served.clone();
        let _slow = rig
            .proxy
            .inject(Fault::stall(), move |request| lists_of("widgets")(request) && after.load(SeqCst));
        let fault = rig.proxy.inject(Fault::body(200, body), move |request| {
            served.fetch_or(watches_of("widgets")(request), SeqCst);
            watches_of("widgets")(request)
        });
        let lists = rig.proxy.count(lists_of("widgets"));
        rig.proxy.cut();
        rig.says(State::Stale, cause).await?;
        until("a list", || rig.proxy.count(lists_of("widgets")) > lists).await?;
        drop(fault);
    }
    for body in ["", "{}", r#"{"items":[{"metadata":{}}],"metadata":{"resourceVersion":"1"}}"#] {
        let fresh = rig.manager.watch(rig.scene.describe("Widget").labels(format!("n!={}", body.len())))?;
        let _fault =
            rig.proxy.inject(Fault::body(200, body), |request| request.parameter("labelSelector").is_some());
        assert!(reach(&fresh, State::Failing).await?.message().contains("malformed"));
    }
    rig.recovers().await
}

#[tokio::test]
async fn a_list_too_large_for_one_page_is_read_in_smaller_ones() -> Result<()> {
    let rig = rig(|options| options.max_message_bytes(256 << 10)).await?;
    for name in ["a", "b", "c"] {
        rig.scene.create_with("Widget", name, json!({"padding": "x".repeat(150 << 10)})).await?;
    }
    let _running = run(&rig.manager);
    holds(&rig.widgets, &["a", "b", "c"]).await
}

#[tokio::test]
async fn an_object_that_does_not_decode_is_reported_once_and_the_rest_flow() -> Result<()> {
    #[derive(Clone, serde::Deserialize)]
    struct Spec {
        #[serde(rename = "size")]
        _size: u32,
    }
    type Widget = Typed<Spec, Value>;
    let Rig { scene, manager, journal: dynamic, proxy: _proxy, .. } = rig(|options| options).await?;
    let (widgets, seen) =
        (manager.watch(Watch::<Widget>::of(format!("Widget.{}", scene.group).parse()?))?, Journal::default());
    manager.add_fn(
        Controller::new("typed", &widgets).concurrency(1),
        seen.clone(),
        async |_, cx, notes| {
            notes.note(Hook::Reconcile, cx.key().clone(), None, None);
            Ok(Action::done())
        },
    )?;
    scene.patch("Widget", "a", json!({"spec": {"size": 1}})).await?;
    scene.patch("Widget", "b", json!({"spec": {"size": "s3cret"}})).await?;
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let request =
        kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/widgets", scene.group, scene.ns));
    let body =
        merged(scene.object("Widget", "deep"), json!({"spec": {"size": 1}, "status": deep, "extra": deep}));
    scene
        .cluster
        .client()?
        .request_text(request.create(&Default::default(), body.to_string().into())?)
        .await?;
    let _running = run(&manager);
    seen.reconciled("a").await?;
    scene.patch("Widget", "b", json!({"metadata": {"labels": {"changed": "yes"}}})).await?;
    seen.again("a", scene.patch("Widget", "a", json!({"spec": {"size": 2}}))).await?;

    assert!(matches!(widgets.get(&scene.ns, "b"), Err(Error::Decode { .. })));
    assert_eq!((names(&widgets).unwrap().len(), seen.passes("b"), dynamic.deletions().len()), (3, 0, 0));
    assert_eq!(
        logged(&[&format!("Widget {}/b does not decode", scene.ns), "expected u32 at spec.size"]).len(),
        1
    );
    assert_eq!(
        logged(&[
            "controller=\"typed\"",
            &format!("Widget {}/deep does not decode", scene.ns),
            "recursion limit"
        ])
        .len(),
        1
    );
    assert!(logged(&["s3cret"]).is_empty());
    assert_eq!(
        metric(&manager.metrics(), "dynwatch_watch_decode_failures", &[&widgets.kind().to_string()]),
        Some(2.0)
    );
    seen.again("b", scene.patch("Widget", "b", json!({"spec": {"size": 3}}))).await
}

#[tokio::test]
async fn the_backoff_starts_over_after_each_healthy_spell() -> Result<()> {
    let rig = rig(|options| options).await?;
    let _running = run(&rig.manager);
    let mut waits = Vec::new();
    for _ in 0..5 {
        reach(&rig.widgets, State::Ready).await?;
        polls(&rig.proxy, 12).await?;
        let (before, tries) = (rig.proxy.count(is_poll), rig.proxy.count(about("widgets")));
        rig.proxy.cut();
        until("the next try", || rig.proxy.count(about("widgets")) > tries).await?;
        waits.push(rig.proxy.count(is_poll) - before);
    }
    // Counted in polls. A backoff that kept growing would be at 16 or more by the fifth break.
    assert!(waits[4] < 10, "{waits:?}");
    Ok(())
}

#[tokio::test]
async fn a_flapping_kind_and_a_watch_that_keeps_ending_cause_no_storm() -> Result<()> {
    let rig = rig(|options| options).await?;
    let (_running, began) = (run(&rig.manager), std::time::Instant::now());
    for _ in 0..25 {
        rig.scene.cluster.uninstall(&rig.scene.crd("Widget")).await?;
        rig.scene.install("Widget").await?;
    }
    // An installation needs a list, and may need one more after a 410 and one that finds it gone.
    let (lists, seconds) = (rig.proxy.count(lists_of("widgets")), began.elapsed().as_secs() as usize + 1);
    assert!(lists <= (3 * 26).min(11 + 5 * seconds), "{lists} lists in {seconds} s");
    assert!(rig.proxy.count(|request| request.path().ends_with(".test")) <= 41 + 20 * seconds);

    reach(&rig.widgets, State::Ready).await?;
    let (_empty, before) =
        (rig.proxy.inject(Fault::body(200, ""), watches_of("widgets")), rig.proxy.count(about("widgets")));
    rig.proxy.cut();
    polls(&rig.proxy, 15).await?;
    assert!(rig.proxy.count(about("widgets")) - before < 20);
    Ok(())
}
