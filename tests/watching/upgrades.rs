//! CRDs that change while they are watched.

use futures::{StreamExt, TryStreamExt};

use crate::support::*;

fn versioned(scene: &Scene, versions: &str) -> Watch<DynamicObject> {
    Watch::dynamic(format!("{}/{versions}/Widget", scene.group).parse().unwrap())
}

#[tokio::test]
async fn editing_a_crd_with_thousands_of_objects_costs_one_paged_list() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    let (client, request) = (
        scene.cluster.client()?,
        kube::core::Request::new(format!("/apis/{}/v1/namespaces/{}/widgets", scene.group, scene.ns)),
    );
    let create = |number| {
        request
            .create(&Default::default(), scene.object("Widget", &format!("w{number}")).to_string().into())
            .unwrap()
    };
    futures::stream::iter(0..2100)
        .map(|number| client.request_text(create(number)))
        .buffer_unordered(8)
        .try_collect::<Vec<_>>()
        .await?;
    let (manager, proxy) = scene.proxied().await?;
    let widgets = scene.watch(&manager, "Widget");
    let _running = run(&manager);
    reach(&widgets, State::Ready).await?;
    until("the CRD watch", || open_watches(&proxy, "customresourcedefinitions") == 1).await?;
    polls(&proxy, 30).await?;
    let (seen, before) = (states(&widgets), proxy.count(lists_of("widgets")));

    let mut upgraded = serde_json::to_value(&crd)?;
    upgraded["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"size": {"type": "integer", "default": 7}});
    scene.cluster.install(&upgraded).await?;
    until("the default", || {
        widgets.get(&scene.ns, "w999").is_ok_and(|widget| widget.unwrap().data["size"] == 7)
    })
    .await?;
    polls(&proxy, 15).await?;
    until("the new watch", || open_watches(&proxy, "widgets") == 1).await?;
    // A second one only if the old schema's watch ended before the CRD's event came, or served the first.
    let lists = proxy.count(lists_of("widgets")) - before;
    // And one more if the server's new cache has begun after the list, as it can when others write, and so answers 410.
    let is_too_old = !logged(&[&scene.group, "answered 410"]).is_empty();
    let has_cause = (lists == 2 || (lists == 3 && is_too_old)) && proxy.count(watches_of("widgets")) > 2;
    assert!(lists == 1 || has_cause, "{lists} lists");
    assert!(proxy.count(|request| request.parameter("continue").is_some()) >= 8);
    assert_eq!(widgets.installed()?.unwrap().len(), 2100);
    assert!(seen.so_far().iter().all(|state| matches!(state, State::Ready | State::Stale)), "{seen:?}");
    Ok(())
}

#[tokio::test]
async fn a_version_list_switches_both_ways_without_a_false_delete() -> Result<()> {
    for watch_crds in [true, false] {
        let scene = Scene::new().await?;
        let mut crd = scene.crd("Widget").versions(&["v1alpha1"]);
        scene.cluster.install(&crd).await?;
        scene.cluster.apply(&crd.object(&scene.ns, "a")).await?;
        let manager = builder(scene.config()).watch_crds(watch_crds).build()?;
        let widgets = manager.watch(versioned(&scene, "v1,v1alpha1"))?;
        let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
        let _running = run(&manager);
        journal.reconciled("a").await?;
        let seen = states(&widgets);
        for (served, expected) in [
            (&["v1alpha1", "v1"][..], "v1"),
            (&["v1alpha1"], "v1alpha1"),
            (&["v1"], "v1"),
            (&["v1alpha1"], "v1alpha1"),
        ] {
            crd = crd.versions(served);
            journal.again("a", scene.cluster.install(&crd)).await?;
            let api_version = format!("{}/{expected}", scene.group);
            let is_switched = |call: &_| matches!(call, Call { object: Some(widget), .. } if widget.types.as_ref().unwrap().api_version == api_version);
            until(expected, || {
                journal.calls().last().is_some_and(is_switched)
                    && widgets.availability().version() == Some(expected)
            })
            .await?;
        }
        assert!(journal.deletions().is_empty());
        assert!(seen.so_far().iter().all(|state| matches!(state, State::Ready | State::Stale)), "{seen:?}");
    }
    Ok(())
}

#[tokio::test]
async fn only_unaccepted_versions_are_a_mismatch_and_no_deletion() -> Result<()> {
    let scene = Scene::new().await?;
    let old = scene.crd("Widget").versions(&["v1alpha1"]);
    scene.cluster.install(&old).await?;
    scene.cluster.apply(&old.object(&scene.ns, "a")).await?;
    let (manager, proxy) = scene.proxied().await?;
    let (too_new, too_old) =
        (manager.watch(versioned(&scene, "v1"))?, manager.watch(versioned(&scene, "v1alpha1"))?);
    let journal = Journal::of(&manager, Controller::new("widgets", &too_old));
    let _running = run(&manager);
    assert_eq!(
        reach(&too_new, State::Absent).await?.message(),
        "version mismatch: it is served only as v1alpha1"
    );
    polls(&proxy, 10).await?;
    assert_eq!(proxy.count(|request| request.path().ends_with("/v1/widgets")), 0);

    journal.reconciled("a").await?;
    scene.cluster.install(&old.versions(&["v1"])).await?;
    assert_eq!(reach(&too_old, State::Absent).await?.message(), "version mismatch: it is served only as v1");
    holds(&too_new, &["a"]).await?;
    polls(&proxy, 3).await?;
    assert!(journal.deletions().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_kind_that_returns_with_another_scope_is_followed() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = scene.manager();
    let widgets = manager.watch(scene.describe("Widget").namespaces([&scene.ns, "default"]))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let _running = run(&manager);
    for (crd, name) in
        [(scene.crd("Widget"), "a"), (scene.crd("Widget").cluster_scoped(), "b"), (scene.crd("Widget"), "c")]
    {
        scene.cluster.uninstall(&crd).await?;
        scene.cluster.install(&crd).await?;
        scene.cluster.apply(&crd.object(if name == "b" { "" } else { &scene.ns }, name)).await?;
        holds(&widgets, &[name]).await?;
        journal.reconciled(name).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_dead_conversion_webhook_degrades_that_kind_alone() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.crd("Widget").versions(&["v1", "v2"]);
    scene.install("Gadget").await?;
    scene.cluster.install(&crd).await?;
    scene.create("Widget", "a").await?;
    let webhook =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1/convert"}});
    scene
        .cluster
        .patch(&crd, json!({"spec": {"conversion": {"strategy": "Webhook", "webhook": webhook}}}))
        .await?;
    let in_v2 = merged(scene.object("Widget", "a"), json!({"apiVersion": format!("{}/v2", scene.group)}));
    eventually("conversion to fail", || async { scene.cluster.get(&in_v2).await.is_err() }).await?;

    let manager = scene.manager();
    let (widgets, gadgets) = (manager.watch(versioned(&scene, "v2"))?, scene.watch(&manager, "Gadget"));
    let journal = Journal::of(&manager, Controller::new("gadgets", &gadgets).uses(&widgets));
    let _running = run(&manager);
    assert!(reach(&widgets, State::Failing).await?.message().contains("conversion webhook"));
    journal.again("g", scene.create("Gadget", "g")).await?;
    assert!(manager.check_ready().is_ok());
    scene.cluster.patch(&crd, json!({"spec": {"conversion": {"strategy": "None", "webhook": null}}})).await?;
    holds(&widgets, &["a"]).await
}
