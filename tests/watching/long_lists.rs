//! Lists that are throttled or hang.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};

use crate::support::*;

fn v2_or_v1(scene: &Scene) -> Watch<DynamicObject> {
    Watch::dynamic(format!("{}/v2,v1/Widget", scene.group).parse().unwrap())
}

fn is_page(request: &Request) -> bool {
    about("widgets")(request) && request.parameter("limit") == Some("500")
}

fn in_v2(request: &Request) -> bool {
    request.path().ends_with("/v2/widgets")
}

/// Picks every third page. The proxy asks again for each piece of an answer, so requests are told apart by their time.
fn every_third_page() -> impl Fn(&Request) -> bool + Send {
    let times = Mutex::new(std::collections::BTreeSet::<Instant>::new());
    move |request| {
        let mut times = times.lock();
        times.extend(is_page(request).then(|| request.received()));
        is_page(request) && times.range(..=request.received()).count() % 3 == 0
    }
}

#[tokio::test]
async fn a_throttled_list_goes_on_from_its_page_also_in_a_version_switch() -> Result<()> {
    let scene = Scene::new().await?;
    let (crd, client) = (scene.install("Widget").await?, scene.cluster.client()?);
    let widgets =
        kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/widgets", scene.group, scene.ns));
    let create = |number| {
        widgets
            .create(&Default::default(), scene.object("Widget", &format!("w{number}")).to_string().into())
            .unwrap()
    };
    futures::stream::iter(0..1100)
        .map(|number| client.request_text(create(number)))
        .buffer_unordered(8)
        .try_collect::<Vec<_>>()
        .await?;

    let busy = json!({"kind": "Status", "code": 503, "details": {"retryAfterSeconds": 1}});
    let mut rigs = Vec::new();
    for config in scene.with_and_without_crd_rights().await? {
        for fault in [Fault::throttle(1), Fault::body(503, busy.to_string())] {
            let proxy = Proxy::start_http2(config.clone()).await?;
            let (throttle, manager) = (proxy.inject(fault, every_third_page()), manager(proxy.config()));
            rigs.push((manager.watch(v2_or_v1(&scene))?, proxy, throttle, run(&manager)));
        }
    }
    for (widgets, proxy, ..) in &rigs {
        reach(widgets, State::Ready).await?;
        let pages = Vec::from_iter(proxy.requests().into_iter().filter(is_page));
        assert!(
            pages[2].parameter("continue").is_some()
                && pages[2].parameter("continue") == pages[3].parameter("continue")
        );
        assert!(pages[3].received() - pages[2].received() >= Duration::from_secs(1));
    }
    scene.cluster.install(&crd.versions(&["v1", "v2"])).await?;
    for (widgets, ..) in &rigs {
        until("the switch", || widgets.availability().version() == Some("v2")).await?;
        assert_eq!(widgets.installed()?.unwrap().len(), 1100);
    }
    Ok(())
}

#[tokio::test]
async fn events_go_on_while_a_better_version_hangs_and_the_swap_undoes_none() -> Result<()> {
    for way in 0..2 {
        let scene = Scene::new().await?;
        let crd = scene.install("Widget").await?;
        tokio::try_join!(scene.create("Widget", "stays"), scene.create("Widget", "goes"))?;
        let proxy = Proxy::start_http2(scene.with_and_without_crd_rights().await?[way].clone()).await?;
        let manager = manager(proxy.config());
        let widgets = manager.watch(v2_or_v1(&scene))?;
        let (journal, _running) =
            (Journal::of(&manager, Controller::new("widgets", &widgets)), run(&manager));
        holds(&widgets, &["goes", "stays"]).await?;

        let hanging_watch = proxy.inject(Fault::stall(), |request| in_v2(request) && request.is_watch());
        let hanging_list = proxy.inject(Fault::stall(), |request| in_v2(request) && !request.is_watch());
        scene.cluster.install(&crd.versions(&["v1", "v2"])).await?;
        until("the list", || proxy.count(in_v2) > 0).await?;
        journal.again("first", scene.create("Widget", "first")).await?;
        // Long enough for the old version's list after the edit of the CRD.
        polls(&proxy, 15).await?;

        // The new version's list is now older than what the old watch delivers.
        drop(hanging_list);
        until("the watch", || proxy.count(|request| in_v2(request) && request.is_watch()) > 0).await?;
        scene.delete("Widget", "goes").await?;
        journal.again("second", scene.create("Widget", "second")).await?;
        let slow = proxy.inject(Fault::delay(POLL), in_v2);
        drop(hanging_watch);
        until("the switch", || widgets.availability().version() == Some("v2")).await?;
        assert_eq!(names(&widgets).unwrap(), ["first", "second", "stays"]);
        drop(slow);
        journal.again("third", scene.create("Widget", "third")).await?;
        assert_eq!(journal.deletions(), ["goes"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_watch_whose_next_list_hangs_is_stale() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, proxy) = scene.proxied().await?;
    // A 410 inside a watch is routine, and no failure.
    let expired = in_stream(410, "too old");
    let first_watch = std::sync::Arc::new(std::sync::OnceLock::new());
    let has_watched = first_watch.clone();
    let _hangs = proxy.inject(Fault::stall(), move |request| {
        lists_of("configmaps")(request) && has_watched.get().is_some()
    });
    let _expired = proxy
        .inject(expired, move |request| watches_of("configmaps")(request) && first_watch.set(()).is_ok());
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    says(&maps, State::Stale, "its watch has ended").await
}
