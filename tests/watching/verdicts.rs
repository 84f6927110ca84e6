//! 404s and 403s that prove nothing, and those that do.

use std::time::{Duration, Instant};

use crate::support::*;

const DELAY: Duration = Duration::from_secs(4);

fn not_found() -> Fault {
    Fault::body(404, "404 page not found")
}

fn is_readyz(request: &Request) -> bool {
    request.path() == "/readyz"
}

/// A running manager behind a proxy, whose watch of the scene's Widgets is ready.
async fn follow(
    scene: &Scene,
    config: Config,
    delay: Duration,
) -> Result<(Proxy, Manager, Dynamic, Running)> {
    let proxy = Proxy::start_http2(config).await?;
    let manager = builder(proxy.config()).verdict_delay(delay).build()?;
    let (widgets, running) = (scene.watch(&manager, "Widget"), run(&manager));
    reach(&widgets, State::Ready).await?;
    Ok((proxy, manager, widgets, running))
}

#[tokio::test]
async fn a_gateway_without_a_backend_makes_nothing_absent() -> Result<()> {
    let scene = Scene::new().await?;
    tokio::try_join!(scene.install("Widget"), scene.create("ConfigMap", "a"))?;
    let other_group = format!("other.{}", scene.group);
    scene.cluster.install(&crd(&other_group, "Gadget")).await?;
    let [with, without] = scene.with_and_without_crd_rights().await?;
    let outage = async |config, watch_crds, passes_readyz: bool| {
        let proxy = Proxy::start_http2(config).await?;
        let manager = builder(proxy.config()).watch_crds(watch_crds).verdict_delay(Duration::ZERO).build()?;
        let maps = manager.watch(Watch::dynamic("v1/ConfigMap".parse()?).namespaces([&scene.ns]))?;
        let (journal, widgets) =
            (Journal::of(&manager, Controller::new("maps", &maps)), scene.watch(&manager, "Widget"));
        let _running = run(&manager);
        tokio::try_join!(journal.reconciled("a"), reach(&widgets, State::Ready))?;
        let seen = [states(&maps), states(&widgets)];

        let gateway = proxy.inject(not_found(), move |request| !(passes_readyz && is_readyz(request)));
        proxy.cut();
        let set = manager.watch_set(KindSelector::group(&other_group)?, Watch::metadata)?;
        polls(&proxy, 40).await?;
        assert!(set.members().is_err());
        drop(gateway);
        tokio::try_join!(reach(&maps, State::Ready), reach(&widgets, State::Ready))?;
        until("the set", || set.members().is_ok_and(|members| members.len() == 1)).await?;
        assert_eq!(seen.map(|seen| seen.so_far()), [[State::Ready, State::Stale, State::Ready]; 2]);
        assert_eq!(journal.calls().len(), 1);
        anyhow::Ok(())
    };
    tokio::try_join!(
        outage(with.clone(), false, false),
        outage(with, true, false),
        outage(without.clone(), true, false),
        outage(without, true, true)
    )
    .map(drop)
}

#[tokio::test]
async fn a_crd_that_exists_refutes_any_404_and_cached_objects_delay_one() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let [with, without] = scene.with_and_without_crd_rights().await?;
    let (with, without) = tokio::try_join!(follow(&scene, with, DELAY), follow(&scene, without, DELAY))?;
    // As from a proxy that spreads one connection's requests over a well server and a lagging one.
    let (began, seen) = (Instant::now(), states(&with.2));
    let _lies = [&with.0, &without.0].map(|proxy| {
        let group = format!("/apis/{}", scene.group);
        (proxy.inject(not_found(), move |request| request.path().starts_with(&group)), proxy.cut())
    });
    says(&without.2, State::Stale, "its objects were not deleted").await?;
    reach(&without.2, State::Absent).await?;
    assert!(began.elapsed() >= DELAY);
    says(&with.2, State::Stale, "its CRD still serves it").await?;
    polls(&with.0, 40).await?;
    assert_eq!(seen.so_far(), [State::Ready, State::Stale]);
    Ok(())
}

#[tokio::test]
async fn where_readyz_is_closed_a_removal_needs_the_crd_or_the_delay() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    let [with, without] = scene.with_and_without_crd_rights().await?;
    let (with, without) =
        tokio::try_join!(follow(&scene, with, DELAY * 100), follow(&scene, without, DELAY))?;
    until("the CRD watch", || open_watches(&with.0, "customresourcedefinitions") == 1).await?;
    let _closed = [&with.0, &without.0].map(|proxy| proxy.inject(Fault::status(403, "closed"), is_readyz));
    let began = Instant::now();
    scene.cluster.uninstall(&crd).await?;
    says(&without.2, State::Stale, "/readyz cannot vouch").await?;
    tokio::try_join!(reach(&with.2, State::Absent), reach(&without.2, State::Absent))?;
    assert!(began.elapsed() >= DELAY);
    reach(&scene.watch(&with.1, "Gadget"), State::Absent).await.map(drop)
}

#[tokio::test]
async fn with_rights_on_crds_a_removal_whose_events_were_missed_needs_no_delay() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let (proxy, manager, widgets, _running) = follow(&scene, scene.config(), DELAY * 100).await?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    until("the CRD watch", || open_watches(&proxy, "customresourcedefinitions") == 1).await?;
    let _deaf = proxy.inject(Fault::stall(), watches_of("widgets"));
    scene.cluster.uninstall(&crd).await?;
    journal.saw(Hook::Deleted, "a").await
}

#[tokio::test]
async fn without_rights_on_crds_objects_that_are_only_out_of_reach_are_not_reported_as_deleted() -> Result<()>
{
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    tokio::try_join!(scene.create("Widget", "a"), scene.create("Widget", "b"))?;
    let [_, without] = scene.with_and_without_crd_rights().await?;
    let (_proxy, manager, widgets, _running) = follow(&scene, without, Duration::ZERO).await?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    tokio::try_join!(journal.reconciled("a"), journal.reconciled("b"))?;

    let mut unserved = json!(scene.crd("Widget"));
    unserved["spec"]["versions"][0]["served"] = false.into();
    scene.cluster.install(&unserved).await?;
    reach(&widgets, State::Absent).await?;
    journal.again("a", scene.install("Widget")).await?;
    assert_eq!(journal.deletions(), [""; 0]);
    assert_eq!(metric(&manager.metrics(), "dynwatch_skipped_total", &["\"deletion\""]), Some(2.0));

    scene.cluster.uninstall(&scene.crd("Widget")).await?;
    tokio::try_join!(journal.saw(Hook::Deleted, "a"), journal.saw(Hook::Deleted, "b")).map(drop)
}

#[tokio::test]
async fn a_403_counts_only_from_a_well_server_and_an_outage_does_not_lift_it() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let refused = async |config| {
        let (proxy, manager, widgets, _running) = follow(&scene, config, DELAY).await?;
        let absent = scene.watch(&manager, "Gadget");
        reach(&absent, State::Absent).await?;
        let seen = [states(&widgets), states(&absent)];
        let forbidden = proxy.inject(Fault::status(403, "RBAC has not synced"), |_| true);
        let starting = proxy.inject(Fault::body(500, "[-]informer-sync failed"), is_readyz);
        proxy.cut();
        says(&widgets, State::Stale, "/readyz answers 500").await?;
        polls(&proxy, 5).await?;

        // Now `/readyz` is forbidden too, so the refusals have to last.
        let began = Instant::now();
        drop(starting);
        reach(&widgets, State::Forbidden).await?;
        assert!(began.elapsed() >= DELAY);
        let (outage, tries) =
            (proxy.inject(Fault::status(503, "down"), |_| true), proxy.count(about("widgets")));
        until("another try", || proxy.count(about("widgets")) > tries).await?;
        polls(&proxy, 2).await?;
        assert_eq!(
            seen.map(|seen| seen.so_far()),
            [vec![State::Ready, State::Stale, State::Forbidden], vec![State::Absent]]
        );
        drop((forbidden, outage));
        anyhow::Ok(())
    };
    futures::future::try_join_all(scene.with_and_without_crd_rights().await?.map(refused)).await.map(drop)
}

#[tokio::test]
async fn a_starting_servers_503_for_a_version_leaves_an_absent_kind_absent() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    for config in scene.with_and_without_crd_rights().await? {
        let (proxy, manager, _widgets, _running) = follow(&scene, config, DELAY).await?;
        let absent = scene.watch(&manager, "Gadget");
        reach(&absent, State::Absent).await?;
        // An answer of `/readyz` stands for a second.
        polls(&proxy, 7).await?;
        let (seen, checks) = (states(&absent), proxy.count(is_readyz));
        let starting = proxy.inject(Fault::body(500, "[-]informer-sync failed"), is_readyz);
        let _failing = proxy.inject(Fault::status(503, "not yet"), |request| {
            is_poll(request) || request.path().ends_with(".test/v1")
        });
        until("checks", || proxy.count(is_readyz) >= checks + 2 || seen.so_far().len() > 1).await?;
        assert_eq!(seen.so_far(), [State::Absent]);
        drop(starting);
        says(&absent, State::Failing, "503").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_crd_also_speaks_for_a_kind_that_was_never_found() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (proxy, group) = (Proxy::start_http2(scene.config()).await?, format!("/apis/{}", scene.group));
    let _lie = proxy.inject(not_found(), move |request| request.path().starts_with(&group));
    let manager = builder(proxy.config()).verdict_delay(Duration::ZERO).build()?;
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    let gadgets = scene.watch(&manager, "Gadget");
    reach(&gadgets, State::Absent).await?;
    says(&widgets, State::Probing, "its CRD still serves it").await
}

#[tokio::test]
async fn a_crd_that_shows_only_during_an_inquiry_is_read_before_any_verdict() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (proxy, group) = (Proxy::start_http2(scene.config()).await?, format!("/apis/{}", scene.group));
    let _lie = proxy.inject(not_found(), move |request| request.path().starts_with(&group));
    let ends_inquiry = |request: &Request| request.path() == "/version";
    let (crds, inquiry) = (
        proxy.inject(Fault::stall(), about("customresourcedefinitions")),
        proxy.inject(Fault::stall(), ends_inquiry),
    );
    let manager = manager(proxy.config());
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    until("an inquiry", || proxy.count(ends_inquiry) > 0).await?;
    drop(crds);
    until("the CRD watch", || open_watches(&proxy, "customresourcedefinitions") == 1).await?;
    polls(&proxy, 5).await?;
    drop(inquiry);
    says(&widgets, State::Probing, "its CRD still serves it").await
}

#[tokio::test]
async fn a_crd_also_speaks_for_a_version_that_was_never_found() -> Result<()> {
    let scene = Scene::new().await?;
    scene.cluster.install(&scene.crd("Widget").versions(&["v1", "v2"])).await?;
    let (proxy, version) = (Proxy::start_http2(scene.config()).await?, format!("/apis/{}/v1", scene.group));
    let _lie = proxy.inject(not_found(), move |request| request.path().starts_with(&version));
    let manager = manager(proxy.config());
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    says(&widgets, State::Probing, "its CRD still serves it").await
}

#[tokio::test]
async fn a_watch_that_was_silent_through_an_outage_is_not_resumed() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, proxy) = scene.proxied().await?;
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    reach(&maps, State::Ready).await?;
    let lists = proxy.count(lists_of("configmaps"));
    // Only the poll finds that no server is there. The watch's connection breaks once one is back.
    let silent = proxy.inject(Fault::stall(), watches_of("configmaps"));
    let outage = proxy.inject(Fault::status(502, "no backend"), is_poll);
    polls(&proxy, 2).await?;
    drop(outage);
    polls(&proxy, 2).await?;
    proxy.cut();
    until("the next watch", || proxy.count(watches_of("configmaps")) > 1).await?;
    drop(silent);
    assert!(proxy.count(lists_of("configmaps")) > lists);
    Ok(())
}

/// On a runtime of its own, so that a task which never yields cannot hold up the test.
#[tokio::test]
async fn a_set_by_crd_labels_survives_losing_its_rights() -> Result<()> {
    let scene = Scene::new().await?;
    scene
        .cluster
        .install(&merged(
            serde_json::to_value(scene.crd("Widget"))?,
            json!({"metadata": {"labels": {"set": scene.ns}}}),
        ))
        .await?;
    let (runtime, proxy) = (Isolated::new(), Proxy::start_http2(scene.config()).await?);
    let manager = runtime.enter(|| manager(proxy.config()));
    let set = manager.watch_set(KindSelector::crd_labels(format!("set={}", scene.ns))?, Watch::dynamic)?;
    let running = runtime.enter(|| run(&manager));
    until("the member", || set.members().is_ok_and(|members| members.len() == 1)).await?;
    let _revoked = proxy.inject(Fault::status(403, "no"), about("customresourcedefinitions"));
    proxy.cut();
    until("the 403", || manager.watch_statuses().iter().any(|status| status.state() == State::Forbidden))
        .await?;
    scene.install("Gadget").await?;
    reach(&scene.watch(&manager, "Gadget"), State::Ready).await?;
    tokio::time::timeout(Duration::from_secs(60), running.stop()).await?
}

#[tokio::test]
async fn a_gateway_that_finds_its_backend_during_an_inquiry_makes_nothing_absent() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let proxy = Proxy::start_http2(scene.config()).await?;
    let manager = builder(proxy.config()).watch_crds(false).build()?;
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    reach(&widgets, State::Ready).await?;
    // The backend is back from the request that ends an inquiry's reading of discovery.
    let (seen, is_back) = (states(&widgets), std::sync::Arc::new(Mutex::new((false, false))));
    let progress = is_back.clone();
    let _gateway = proxy.inject(not_found(), move |request| {
        let (is_inquiring, is_back) = &mut *progress.lock();
        *is_inquiring |= is_readyz(request);
        *is_back |= *is_inquiring && request.path() == "/version";
        !*is_back && !is_readyz(request)
    });
    proxy.cut();
    until("an inquiry", || is_back.lock().1).await?;
    reach(&widgets, State::Ready).await?;
    polls(&proxy, 5).await?;
    assert!(!seen.so_far().contains(&State::Absent), "{seen:?}");
    Ok(())
}
