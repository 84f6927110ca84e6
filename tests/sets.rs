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
    let by_category = manager.watch_set(Kinds::category(&scene.ns)?, Watch::dynamic)?;
    let by_label = manager.watch_set(Kinds::crd_labels(format!("scene={}", scene.ns))?, Watch::dynamic)?;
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
    let cluster = Cluster::start().await?;
    let proxy = Proxy::start(cluster.config()).await?;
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
    assert_eq!(manager.watches().len(), 200);

    let uninstall = async |kind: &String| cluster.uninstall(&crd("many.test", kind)).await;
    futures::stream::iter(&kinds).map(uninstall).buffer_unordered(4).try_collect::<Vec<_>>().await?;
    until("every deletion", || journal.deletions().len() == 200).await?;
    until("the watches to go", || {
        manager.watches().is_empty() && proxy.count(|request| request.is_watch() && request.is_open()) == 1
    })
    .await?;
    until("the tasks to go", || own_tasks() <= baseline).await?;
    assert!(!manager.metrics().contains("many.test"));
    Ok(())
}
