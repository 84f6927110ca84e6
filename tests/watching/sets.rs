//! Sets of kinds.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt};

use crate::support::*;

async fn has_members(set: &KindSet<DynamicObject>, expected: &[&str]) -> Result<()> {
    let now = || {
        Some(BTreeSet::from_iter(set.members().ok()?.iter().map(|member| member.kind().name().to_owned())))
    };
    until(&format!("{expected:?}"), || now().is_some_and(|names| names.iter().eq(expected))).await
}

#[tokio::test]
async fn a_category_and_a_crd_label_gain_and_lose_members_without_deletions() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let by_category = manager.watch_set(KindSelector::category(&scene.ns)?, Watch::dynamic)?;
    let by_label =
        manager.watch_set(KindSelector::crd_labels(format!("scene={}", scene.ns))?, Watch::dynamic)?;
    assert!(by_category.members().is_err());
    let journals = [("category", &by_category), ("label", &by_label)]
        .map(|(name, set)| Journal::of(&manager, Controller::new(name, set)));
    let _running = run(&manager);
    let (widgets, gadgets) = (scene.install("Widget").await?, scene.install("Gadget").await?);
    tokio::try_join!(
        scene.create("Widget", "w"),
        scene.create("Gadget", "g"),
        has_members(&by_category, &[]),
        has_members(&by_label, &[])
    )?;

    let qualify = |crd, yes: bool| {
        let patch = json!({"metadata": {"labels": {"scene": yes.then_some(&scene.ns)}}, "spec": {"names": {"categories": yes.then_some([&scene.ns])}}});
        scene.cluster.patch(crd, patch)
    };
    tokio::try_join!(qualify(&widgets, true), qualify(&gadgets, true))?;
    for (set, journal) in [&by_category, &by_label].into_iter().zip(&journals) {
        tokio::try_join!(
            has_members(set, &["Gadget", "Widget"]),
            journal.reconciled("w"),
            journal.reconciled("g")
        )?;
    }
    qualify(&widgets, false).await?;
    scene.cluster.uninstall(&gadgets).await?;
    for (set, journal) in [&by_category, &by_label].into_iter().zip(&journals) {
        tokio::try_join!(has_members(set, &[]), journal.saw(Hook::Deleted, "g"))?;
        assert_eq!(journal.deletions(), ["g"]);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_kinds_of_one_wildcard_come_and_go_and_leak_nothing() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    let proxy = Proxy::start_http2(operator.clone()).await?;
    // On a runtime of its own, so that its tasks can be counted.
    let runtime = Isolated::new();
    let manager = runtime.enter(|| manager(proxy.config()));
    let (set, seen) =
        (manager.watch_set("*.many.test".parse()?, Watch::dynamic)?, Arc::new(Mutex::new(BTreeSet::new())));
    let record = seen.clone();
    let journal = Journal::of(&manager, Controller::new("journal", &set));
    add(&manager, Controller::new("kinds", &set), move |object, cx| {
        record.lock().insert((cx.kind().name().to_owned(), object.name_any()));
        async { Ok(Action::done()) }
    });
    let _running = runtime.enter(|| run(&manager));
    has_members(&set, &[]).await?;
    let own_tasks = || runtime.own_tasks(&proxy);
    polls(&proxy, 3).await?;
    let baseline = own_tasks();

    let kinds: Vec<String> = (0..200).map(|number| format!("Kind{number}x")).collect();
    let install = async |kind: &String| {
        cluster.install(&crd("many.test", kind)).await?;
        cluster.apply(&crd("many.test", kind).object("default", &kind.to_lowercase())).await
    };
    futures::stream::iter(&kinds).map(install).buffer_unordered(8).try_collect::<Vec<_>>().await?;
    let expected = BTreeSet::from_iter(kinds.iter().map(|kind| (kind.clone(), kind.to_lowercase())));
    until("every object, with its kind", || *seen.lock() == expected).await?;
    assert_eq!(manager.watch_statuses().len(), 200);

    let uninstall = async |kind: &String| cluster.uninstall(&crd("many.test", kind)).await;
    futures::stream::iter(&kinds).map(uninstall).buffer_unordered(4).try_collect::<Vec<_>>().await?;
    until("every deletion", || journal.deletions().len() == 200).await?;
    until("the watches to go", || {
        manager.watch_statuses().is_empty()
            && proxy.count(|request| request.is_watch() && request.is_open()) == 1
    })
    .await?;
    until("the tasks to go", || own_tasks() <= baseline).await?;
    assert!(!manager.metrics().contains("many.test"));
    Ok(())
}

#[tokio::test]
async fn a_kind_that_leaves_a_set_while_forbidden_is_no_longer_watched() -> Result<()> {
    let scene = Scene::new().await?;
    let (crd, (manager, proxy)) = (scene.install("Widget").await?, scene.proxied().await?);
    let label =
        |value: Option<&str>| scene.cluster.patch(&crd, json!({"metadata": {"labels": {"scene": value}}}));
    tokio::try_join!(async { Ok(label(Some(&scene.ns)).await?) }, scene.create("Widget", "w"))?;
    let set = manager.watch_set(KindSelector::crd_labels(format!("scene={}", scene.ns))?, Watch::dynamic)?;
    // What is remembered of a status write refers to the watch.
    add(&manager, Controller::new("widgets", &set), async |_, cx| {
        cx.set_status(json!({"seen": true}));
        Ok(Action::done())
    });
    let _running = run(&manager);
    scene.until("Widget", "w", |widget| widget["status"]["seen"] == true).await?;
    let _forbidden = proxy.inject(Fault::status(403, "no"), about("widgets"));
    proxy.cut();
    until("a 403", || manager.watch_statuses().iter().any(|watch| watch.state() == State::Forbidden)).await?;
    label(None).await?;
    until("only the CRDs to be watched", || {
        manager.watch_statuses().len() == 1 && manager.check_ready().is_ok()
    })
    .await
}

#[tokio::test]
async fn a_set_whose_members_are_not_known_is_never_taken_for_empty() -> Result<()> {
    let (scene, parts) = (Scene::new().await?, Scene::new().await?);
    tokio::try_join!(scene.install("App"), parts.install("Part"))?;
    scene.create("App", "a").await?;
    let proxy = Proxy::start_http2(scene.config()).await?;
    let manager = builder(proxy.config()).start_timeout(POLL).build()?;
    let set = manager.watch_set(KindSelector::group(&parts.group)?, Watch::dynamic)?;
    add(&manager, Controller::new("apps", &scene.watch(&manager, "App")).owns(&set), async |_, cx| {
        cx.set_condition(cx.children()?.ready_condition());
        Ok(Action::done())
    });
    let discovery = format!("/apis/{}", parts.group);
    let outage = proxy.inject(Fault::status(503, "down"), move |request| request.path() == discovery);
    let _running = run(&manager);
    let app = scene.until("App", "a", |app| exists(condition(app, "Ready"))).await?;
    assert_eq!(condition(&app, "Ready")["status"], "Unknown");
    assert!(manager.check_ready().is_err_and(|why| why.to_string().contains(&parts.group)));
    drop(outage);
    scene.until("App", "a", |app| condition(app, "Ready")["status"] == "True").await?;
    until("readiness", || manager.check_ready().is_ok()).await
}

#[tokio::test]
async fn one_miss_in_discovery_does_not_make_a_set_empty() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (manager, proxy) = scene.proxied().await?;
    let set = manager.watch_set(KindSelector::group(&scene.group)?, Watch::dynamic)?;
    let (discovery, first) = (format!("/apis/{}", scene.group), std::sync::OnceLock::new());
    let _miss = proxy.inject(Fault::status(404, "starting"), move |request| {
        request.path() == discovery && request.received() < *first.get_or_init(|| request.received()) + POLL
    });
    let _running = run(&manager);
    until("the members", || set.members().is_ok()).await?;
    assert_eq!(set.members()?.len(), 1);
    Ok(())
}
