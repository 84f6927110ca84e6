//! Missing and changing rights.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn a_forbidden_child_kind_fails_reads_at_once_and_heals() -> Result<()> {
    let scene = Scene::new().await?;
    let (user, _) = tokio::try_join!(scene.user(), scene.install("App"))?;
    user.grant(None, &format!("apps.{}", scene.group), READ).await?;
    tokio::try_join!(scene.create("App", "needy"), scene.create("App", "modest"))?;
    let manager = manager(user.config());
    let (apps, maps) = (scene.watch(&manager, "App"), scene.config_maps(&manager));
    let reader = maps.clone();
    let journal = add(&manager, Controller::new("apps", &apps).owns(&maps).concurrency(1), move |app, _| {
        let read = if app.name_any() == "needy" { reader.installed().map(drop) } else { Ok(()) };
        async { Ok(read.map(|()| Action::done())?) }
    });
    let _running = run(&manager);
    tokio::try_join!(journal.failed("needy", "Forbidden"), journal.reconciled("modest"))?;
    let wanted = |verb| format!("grant the verb {verb} on configmaps in namespace {}", scene.ns);
    assert!(maps.availability().message().contains(&wanted("list")), "{}", maps.availability());
    assert!(manager.check_ready().unwrap_err().to_string().contains(&wanted("list")));

    user.grant(Some(&scene.ns), "configmaps", &["list"]).await?;
    until("the next verb", || maps.availability().message().contains(&wanted("watch"))).await?;
    assert!(maps.installed().is_err());
    user.grant(Some(&scene.ns), "configmaps", &["watch"]).await?;
    within(Duration::from_secs(30), "the grant to be noticed", || async { maps.installed().is_ok() }).await?;
    until("a pass that works", || {
        journal.calls().iter().any(|call| call.key.name() == "needy" && call.error.is_none())
    })
    .await
}

#[tokio::test]
async fn with_rights_in_one_namespace_and_none_on_crds_every_change_is_noticed() -> Result<()> {
    let scene = Scene::new().await?;
    let user = scene.user().await?;
    user.grant(Some(&scene.ns), &format!("widgets.{}", scene.group), READ).await?;
    // The server ends the first CRD's watch a moment after the reinstall. If that hides the last deletion, there is no proof.
    let manager = builder(user.config()).verdict_delay(Duration::from_secs(10)).build()?;
    let widgets = manager.watch(scene.describe("Widget").namespaces([&scene.ns]))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let _running = run(&manager);
    reach(&widgets, State::Absent).await?;
    let crd = scene.install("Widget").await?;
    journal.again("a", scene.create("Widget", "a")).await?;

    // A new default changes how objects read, with no event.
    let mut upgraded = serde_json::to_value(&crd)?;
    upgraded["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"size": {"type": "integer", "default": 7}});
    scene.cluster.install(&upgraded).await?;
    until("the default", || {
        widgets.get(&scene.ns, "a").is_ok_and(|widget| widget.unwrap().data["size"] == 7)
    })
    .await?;

    // A quick reinstall leaves discovery as it was.
    scene.cluster.uninstall(&crd).await?;
    scene.install("Widget").await?;
    scene.create("Widget", "b").await?;
    holds(&widgets, &["b"]).await?;

    scene.cluster.uninstall(&crd).await?;
    reach(&widgets, State::Absent).await?;
    until("both deletions", || journal.deletions().len() == 2).await
}

#[tokio::test]
async fn a_revoked_role_is_forbidden_not_absent_and_comes_back() -> Result<()> {
    let scene = Scene::new().await?;
    let (user, _) = tokio::try_join!(scene.user(), scene.install("Widget"))?;
    let resource = format!("widgets.{}", scene.group);
    user.grant(None, &resource, READ).await?;
    tokio::try_join!(scene.create("Widget", "stays"), scene.create("Widget", "goes"))?;
    let proxy = Proxy::start(user.config()).await?;
    let manager = manager(proxy.config());
    let widgets = scene.watch(&manager, "Widget");
    let (journal, seen) = (Journal::of(&manager, Controller::new("widgets", &widgets)), states(&widgets));
    let _running = run(&manager);
    journal.reconciled("stays").await?;

    user.revoke_all().await?;
    proxy.cut();
    assert!(
        reach(&widgets, State::Forbidden).await?.message().contains(&format!("{resource} in all namespaces"))
    );
    assert!(widgets.installed().is_err());
    scene.delete("Widget", "goes").await?;
    user.grant(None, &resource, READ).await?;
    journal.saw(Hook::Deleted, "goes").await?;
    assert_eq!((journal.deletions().len(), seen.so_far().contains(&State::Absent)), (1, false));
    Ok(())
}

#[tokio::test]
async fn each_namespace_has_its_own_state() -> Result<()> {
    let scene = Scene::new().await?;
    let (user, closed, _) =
        tokio::try_join!(scene.user(), scene.other_namespace("closed"), scene.install("Widget"))?;
    user.grant(Some(&scene.ns), &format!("widgets.{}", scene.group), READ).await?;
    scene.create("Widget", "a").await?;

    let (limited, admin) = (manager(user.config()), scene.manager());
    let widgets = limited.watch(scene.describe("Widget").namespaces([&scene.ns, &closed]))?;
    let with_missing = admin.watch(scene.describe("Widget").namespaces([&scene.ns, "no-such-namespace"]))?;
    let journals = [(&limited, &widgets), (&admin, &with_missing)]
        .map(|(manager, watch)| Journal::of(manager, Controller::new("widgets", watch)));
    let _running = (run(&limited), run(&admin));
    tokio::try_join!(journals[0].reconciled("a"), journals[1].reconciled("a"), holds(&with_missing, &["a"]))?;
    assert!(reach(&widgets, State::Forbidden).await?.message().contains(&closed));
    assert!(widgets.installed().is_err() && widgets.get(&scene.ns, "a")?.is_some());
    assert!(matches!(widgets.installed_in(&closed), Err(Error::Unavailable(_))));
    Ok(())
}

#[tokio::test]
async fn a_schema_change_is_noticed_without_the_crd_watch_though_the_end_of_the_watch_is_lost() -> Result<()>
{
    let scene = Scene::new().await?;
    let mut crd = serde_json::to_value(scene.install("Widget").await?)?;
    scene.create("Widget", "a").await?;
    let proxy = Proxy::start(scene.config()).await?;
    let manager = builder(proxy.config()).watch_crds(false).build()?;
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    reach(&widgets, State::Ready).await?;

    let lists = proxy.count(lists_of("widgets"));
    // A resumed watch that never answers with the 410 that would force a list.
    let _resumed = proxy.inject(Fault::stall(), watches_of("widgets"));
    let down =
        proxy.inject(Fault::status(503, "down"), |request| about("widgets")(request) && !request.is_watch());
    proxy.cut();
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"size": {"type": "integer", "default": 7}});
    scene.cluster.install(&crd).await?;
    scene.until("Widget", "a", |widget| widget["size"] == 7).await?;
    drop(down);
    until("the default", || {
        widgets.get(&scene.ns, "a").is_ok_and(|widget| widget.unwrap().data["size"] == 7)
    })
    .await?;
    assert!(proxy.count(lists_of("widgets")) > lists);
    Ok(())
}

#[tokio::test]
async fn a_kind_that_was_terminating_when_the_crd_watch_was_lost_is_ready_once_it_is_back() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    scene.create_with("Widget", "a", json!({"metadata": {"finalizers": ["a.test/hold"]}})).await?;
    let (manager, proxy) = scene.proxied().await?;
    let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
    until("the CRD watch", || open_watches(&proxy, "customresourcedefinitions") == 1).await?;
    reach(&widgets, State::Ready).await?;
    scene.cluster.delete(&crd).await?;
    reach(&widgets, State::Terminating).await?;
    polls(&proxy, 2).await?;

    let _revoked = proxy.inject(Fault::status(403, "revoked"), about("customresourcedefinitions"));
    let outage = proxy.inject(Fault::status(503, "down"), |_| true);
    proxy.cut();
    scene.patch("Widget", "a", json!({"metadata": {"finalizers": null}})).await?;
    scene.cluster.wait_for(&crd, Value::is_null).await?;
    scene.install("Widget").await?;
    drop(outage);
    reach(&widgets, State::Ready).await.map(drop)
}
