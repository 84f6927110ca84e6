//! Children in another cluster have the promises of those at home.

use std::collections::BTreeSet;

use super::*;

#[tokio::test]
async fn children_are_made_repaired_pruned_moved_and_finalized() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge, ns) = (&rig.home, &rig.edge, &rig.home.ns);
    let (_, _, running) = rig.start()?;
    let app = rig.settle(&["a", "b"]).await?;
    assert_eq!(record(&app), format!("{ns}/edge@{}=ConfigMap", uid_of(edge).await?));
    let made = edge.get("ConfigMap", "a").await?;
    // The garbage collector there would take it for an orphan.
    assert_eq!(made["metadata"]["ownerReferences"], Value::Null);
    let owner = &made["metadata"]["annotations"]["operator-sdk/primary-resource"];
    assert_eq!(*owner, format!("{ns}/app@{}", uid_of(home).await?));
    assert_eq!(home.get("ConfigMap", "a").await?, Value::Null);

    edge.delete("ConfigMap", "a").await?;
    edge.until("ConfigMap", "a", exists).await?;
    rig.settle(&["a"]).await?;
    edge.until("ConfigMap", "b", Value::is_null).await?;

    running.stop().await?;
    let writes = rig.proxy.count(Request::is_write);
    let (_, journal, running) = rig.start()?;
    until("a whole pass", || journal.calls().iter().any(|call| call.error.is_none())).await?;
    rig.settle(&["a", "c"]).await?;
    assert_eq!(rig.proxy.count(Request::is_write), writes + 1);

    // No pass of the next process names the cluster.
    running.stop().await?;
    rig.want("app", json!({HOME: rig.maps(&["a"])})).await?;
    let _running = rig.start()?;
    home.until("App", "app", |app| record(app).is_null()).await?;
    assert_eq!(
        [edge.get("ConfigMap", "a").await?, edge.get("ConfigMap", "c").await?],
        [Value::Null, Value::Null]
    );
    assert!(exists(&home.get("ConfigMap", "a").await?));

    rig.settle(&["d"]).await?;
    home.delete("App", "app").await?;
    home.until("App", "app", Value::is_null).await?;
    assert_eq!(edge.get("ConfigMap", "d").await?, Value::Null);
    Ok(())
}

#[tokio::test]
async fn a_kind_comes_and_goes_in_one_cluster_alone() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    home.install("Part").await?;
    // Without its word, a Part that is made again while its CRD goes would delay the verdict by a minute.
    let hub = edge.cluster.user(&edge.ns, "hub").await?;
    hub.grant(None, "customresourcedefinitions.apiextensions.k8s.io", &["list", "watch"]).await?;
    let _running = rig.start()?;
    let parts = json!([home.object("Part", "p")]);
    let app = rig.want("app", json!({HOME: parts, EDGE: parts})).await?;
    rig.says(&app, "DependenciesReady", "False").await?;
    home.until("Part", "p", exists).await?;

    let crd = edge.install("Part").await?;
    edge.until("Part", "p", exists).await?;
    rig.says(&app, "DependenciesReady", "True").await?;
    edge.cluster.uninstall(&crd).await?;
    rig.says(&app, "DependenciesReady", "edge").await?;
    assert!(exists(&home.get("Part", "p").await?));
    Ok(())
}

#[tokio::test]
async fn guards_hold_there_too() -> Result<()> {
    let rig = Rig::new().await?;
    let (edge, ns) = (&rig.edge, &rig.home.ns);
    let spec =
        json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    let volume = merged(child("v1", "PersistentVolumeClaim", ns, "data"), spec);
    let kept =
        merged(config_map(ns, "kept"), json!({"metadata": {"annotations": {"dynwatch/keep": "true"}}}));
    let _running = rig.start()?;
    let app = rig.want("app", json!({EDGE: [volume, kept, config_map(ns, "plain")]})).await?;
    rig.says(&app, "DependenciesReady", "True").await?;

    let app = rig.want("app", json!({EDGE: []})).await?;
    edge.until("ConfigMap", "plain", Value::is_null).await?;
    rig.says(&app, "Held", "PersistentVolumeClaim").await?;
    assert_eq!(rig.deletes(), 1);
    Ok(())
}

#[tokio::test]
async fn plans_and_histories_name_the_cluster() -> Result<()> {
    let rig = Rig::new().await?;
    let ns = &rig.home.ns;
    let (manager, _) = rig.build(rig.home.builder().history(10, 100))?;
    let running = run(&manager);
    rig.settle(&["old"]).await?;
    let write = format!("{ns}/old in the cluster {ns}/edge");
    let history = || {
        Vec::from_iter(manager.history(&Key::new(ns, "app")).unwrap().iter().map(ToString::to_string))
            .concat()
    };
    until("the history", || history().contains(&write)).await.map_err(|error| error.context(history()))?;
    running.stop().await?;

    rig.want("app", json!({EDGE: rig.maps(&["new"]), HOME: rig.maps(&["new"])})).await?;
    let is_real = |request: &Request| request.is_write() && request.parameter("dryRun").is_none();
    let before = rig.proxy.count(is_real);
    let plan = rig.build(rig.home.builder().planning())?.0.plan().await?;
    let changes = plan.changes.iter().filter(|change| change.kind == "ConfigMap");
    let mut changes = Vec::from_iter(changes.map(|change| {
        format!("{:?} {} {:?}", change.effect, change.key.name(), change.cluster.as_ref().map(Key::name))
    }));
    changes.sort();
    assert_eq!(
        changes,
        ["Create new None", "Create new Some(\"edge\")", "Prune old Some(\"edge\")"],
        "{plan}"
    );
    assert!(plan.failures.is_empty(), "{plan}");
    assert_eq!(rig.proxy.count(|request| is_real(request) && request.method() != "DELETE"), before);
    assert!(exists(&rig.edge.get("ConfigMap", "old").await?));
    Ok(())
}

#[tokio::test]
async fn the_derived_role_is_enough_at_home() -> Result<()> {
    let rig = Rig::new().await?;
    let declare = |manager: &Manager| {
        manager.add_clusters_from(ClusterSecrets::labelled(LABEL))?;
        let controller = Controller::new("apps", &manager.watch(rig.home.describe("App").plural("apps"))?);
        Ok(add(manager, controller.may_own(Watch::<ConfigMap>::typed()), reconcile))
    };
    let manager = builder(rig.home.under_derived_role(declare).await?).namespaces([&rig.home.ns]).build()?;
    declare(&manager)?;
    let _running = run(&manager);
    rig.settle(&["a"]).await?;
    rig.home.delete("App", "app").await?;
    rig.home.until("App", "app", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn an_operator_with_one_cluster_asks_and_reports_nothing_of_others() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let (manager, proxy) = scene.proxied().await?;
    add(&manager, controller(&scene, &manager), reconcile);
    let _running = run(&manager);
    scene
        .create_with("App", "app", json!({"spec": {"children": {HOME: [config_map(&scene.ns, "a")]}}}))
        .await?;
    scene.until("ConfigMap", "a", exists).await?;
    assert_eq!(proxy.count(about("kube-system")) + proxy.count(about("secrets")), 0);
    assert!(!manager.metrics().contains("cluster_watches"));
    Ok(())
}

#[tokio::test]
async fn keeping_children_in_one_cluster_spares_no_namesake_in_another() -> Result<()> {
    let rig = Rig::new().await?;
    let manager = rig.manager(rig.home.builder())?;
    add(&manager, controller(&rig.home, &manager), |app, cx| async move {
        if let Some(edge) = cx.in_cluster(cx.key().namespace(), EDGE).await?
            && let Some(maps) = edge.owns(Watch::<ConfigMap>::typed()).await?
        {
            edge.keep_all(&maps);
            maps.installed()?.iter().flat_map(|cache| cache.entries()).for_each(|map| edge.keep(&map));
        }
        reconcile(app, cx).await
    });
    let _running = run(&manager);
    let app = rig.want("app", json!({HOME: rig.maps(&["a"]), EDGE: rig.maps(&["a"])})).await?;
    rig.says(&app, "DependenciesReady", "True").await?;
    rig.says(&rig.want("app", json!({HOME: []})).await?, "DependenciesReady", "True").await?;
    rig.home.until("ConfigMap", "a", Value::is_null).await?;
    assert_eq!(rig.deletes(), 0);
    Ok(())
}

#[tokio::test]
async fn adopted_objects_of_a_named_kind_are_children_at_once_and_go_with_their_owner() -> Result<()> {
    for is_abroad in [true, false] {
        let rig = Rig::new().await?;
        let home = &rig.home;
        // No reference is legal there either.
        let away = home.other_namespace("away").await?;
        let (cluster, ns) =
            if is_abroad { (rig.edge.cluster, home.ns.clone()) } else { (home.cluster, away.clone()) };
        let old = |name| merged(config_map(&ns, name), json!({"metadata": {"labels": {"made-by": "helm"}}}));
        let objects = [old("labelled"), old("released"), config_map(&ns, "named"), config_map(&ns, "other")];
        for object in &objects {
            cluster.apply(object).await?;
        }
        let manager = home.builder().namespaces([&home.ns, &away]).build()?;
        manager.add_clusters_from(ClusterSecrets::labelled(LABEL))?;
        let apps = manager.watch(home.describe("App"))?;
        add(&manager, Controller::new("apps", &apps).may_own_any(), move |app, cx| async move {
            let edge = cx.in_cluster(cx.key().namespace(), EDGE).await?.ok_or("no cluster")?;
            let there = if is_abroad { &edge } else { &cx };
            let maps = there.owns(Watch::<ConfigMap>::typed()).await?.ok_or("no ConfigMaps")?;
            let ns = app.data["spec"]["namespace"].as_str().unwrap();
            if app.data["spec"]["releases"] == true {
                there.release(&maps, Adoption::named(["released"]).namespace(ns)).await?;
            } else {
                there.adopt(&maps, Adoption::labelled("made-by=helm").namespace(ns)).await?;
                there.adopt(&maps, Adoption::named(["named"]).namespace(ns)).await?;
            }
            let children = cx.children()?;
            let names = BTreeSet::from_iter(children.iter().map(|child| child.entry().name()));
            cx.set_status(json!({"children": names}));
            Ok(Action::done().prune())
        });
        let _running = run(&manager);
        home.create_with("App", "app", json!({"spec": {"namespace": ns}})).await?;
        let app = home.until("App", "app", |app| exists(&app["status"]["children"])).await?;
        assert_eq!(app["status"]["children"], json!(["labelled", "named", "released"]), "{is_abroad}");
        home.patch("App", "app", json!({"spec": {"releases": true}})).await?;
        home.until("App", "app", |app| app["status"]["children"] == json!(["labelled", "named"])).await?;

        home.delete("App", "app").await?;
        home.until("App", "app", Value::is_null).await?;
        for (object, stays) in objects.iter().zip([false, true, false, true]) {
            assert_eq!(cluster.get(object).await?.is_some(), stays, "{object}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn adopting_by_label_leaves_another_controllers_child_of_the_same_owner_as_it_is() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let app = scene.create("App", "app").await?;
    let metadata = json!({"labels": {"team": "a"}, "annotations": {"dynwatch/applied-by": "test/other"}});
    let theirs = merged(owned_by(&app), json!({"metadata": metadata}));
    let theirs = scene.create_with("ConfigMap", "theirs", theirs).await?;
    let manager = scene.manager();
    let journal = add(&manager, controller(&scene, &manager), async |_, cx| {
        let maps = cx.owns(Watch::<ConfigMap>::typed()).await?.ok_or("no ConfigMaps")?;
        let reports = cx.adopt(&maps, Adoption::labelled("team=a")).await?;
        cx.set_status(json!({"outcome": format!("{:?}", reports[0].outcome())}));
        Ok(Action::done().prune())
    });
    let _running = run(&manager);
    journal.reconciled("app").await?;
    assert_eq!(scene.get("ConfigMap", "theirs").await?, theirs);
    scene.until("App", "app", |app| app["status"]["outcome"] == "Unchanged").await.map(drop)
}
