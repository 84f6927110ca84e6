//! Describing watches, and reading their caches.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::Deployment, rbac::v1::ClusterRole};
use kube::core::PartialObjectMeta;

use crate::support::*;

#[tokio::test]
async fn every_way_to_name_a_kind_finds_it_even_with_an_irregular_plural() -> Result<()> {
    let scene = Scene::new().await?;
    let mice = Crd::new(&scene.group, "Mouse", "mice");
    scene.cluster.install(&mice).await?;
    scene.cluster.apply(&mice.object(&scene.ns, "a")).await?;
    let manager = scene.manager();
    let _running = run(&manager);
    for form in ["G/v1/Mouse", " G/v2,V1/mouse ", "Mouse.G", "MICE.G", "mouse.v1.G"] {
        let watch = manager.watch(Watch::dynamic(form.replace('G', &scene.group.to_uppercase()).parse()?))?;
        assert_eq!(reach(&watch, State::Ready).await?.version(), Some("v1"));
        assert_eq!(watch.get(&scene.ns, "a")?.unwrap().types.as_ref().unwrap().kind, "Mouse");
    }
    Ok(())
}

#[tokio::test]
async fn a_typo_in_a_served_group_names_the_kinds_on_offer() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let manager = scene.manager();
    let _running = run(&manager);
    for (typo, offered) in [
        (format!("{}/v1/Widgte", scene.group), "Widget"),
        ("v1/ConfgMap".into(), "ConfigMap"),
        ("Deploymnt.apps".into(), "Deployment"),
    ] {
        let watch = manager.watch(Watch::dynamic(typo.parse()?))?;
        let absent = reach(&watch, State::Absent).await?;
        assert!(absent.message().contains(offered), "{absent}");
        assert_eq!(logged(&["WARN", &watch.kind().to_string(), offered]).len(), 1);
    }
    let unlistable = manager.watch(Watch::dynamic("v1/Binding".parse()?))?;
    assert!(reach(&unlistable, State::Failing).await?.message().contains("cannot list and watch"));
    Ok(())
}

#[tokio::test]
async fn typed_dynamic_and_metadata_watches_read_the_same_object() -> Result<()> {
    let scene = Scene::new().await?;
    scene
        .create_with("ConfigMap", "a", json!({"data": {"k": "v"}, "metadata": {"labels": {"l": "1"}}}))
        .await?;
    let manager = scene.manager();
    let typed = scene.config_maps(&manager);
    let dynamic = manager.watch(Watch::dynamic("v1/ConfigMap".parse()?).namespaces([&scene.ns]))?;
    let metadata = manager.watch(Watch::<PartialObjectMeta<ConfigMap>>::typed().namespaces([&scene.ns]))?;
    assert!(matches!(typed.installed(), Err(Error::Unavailable(why)) if why.state() == State::Probing));
    let _running = run(&manager);
    tokio::try_join!(holds(&typed, &["a"]), holds(&metadata, &["a"]))?;

    let object = typed.get(&scene.ns, "a")?.unwrap();
    assert_eq!((&object.data.as_ref().unwrap()["k"][..], object.managed_fields()), ("v", &[][..]));
    assert_eq!(dynamic.get(&scene.ns, "a")?.unwrap().data["data"]["k"], "v");
    let entry = metadata.installed()?.unwrap().entry(&scene.ns, "a")?.unwrap();
    assert_eq!(
        (entry.kind(), &entry.labels()["l"][..], entry.parse::<Value>()?.get("data")),
        ("ConfigMap", "1", None)
    );
    assert_eq!(manager.watch_statuses().len(), 2);
    assert!(matches!(typed.get("default", "a"), Err(Error::NotWatched { .. })));
    assert!(matches!(typed.installed()?.unwrap().get("", "a"), Err(Error::NotWatched { .. })));
    Ok(())
}

#[tokio::test]
async fn selectors_narrow_a_watch_and_leaving_one_is_no_deletion() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    for (name, tier) in [("a", "web"), ("b", "web"), ("c", "db")] {
        scene.create_with("Widget", name, json!({"metadata": {"labels": {"tier": tier}}})).await?;
    }
    let manager = scene.manager();
    let labelled = manager.watch(scene.describe("Widget").labels(" tier in ( web , edge ) "))?;
    let by_field = manager.watch(scene.describe("Widget").fields("metadata.name != a"))?;
    let unsupported = manager.watch(scene.describe("Widget").fields("spec.size=3"))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &labelled).concurrency(1));
    let _running = run(&manager);
    tokio::try_join!(holds(&labelled, &["a", "b"]), holds(&by_field, &["b", "c"]))?;
    assert!(reach(&unsupported, State::Failing).await?.message().contains("spec.size"));

    scene.patch("Widget", "a", json!({"metadata": {"labels": {"tier": "db"}}})).await?;
    scene.delete("Widget", "b").await?;
    journal.saw(Hook::Deleted, "b").await?;
    assert_eq!((journal.deletions(), names(&labelled)), (vec!["b".into()], Some(vec![])));
    Ok(())
}

#[tokio::test]
async fn an_index_follows_changes_also_when_added_to_a_running_watch() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    scene.create_with("Widget", "a", json!({"spec": {"colour": "red"}})).await?;
    let manager = scene.manager();
    let plain = scene.watch(&manager, "Widget");
    let _running = run(&manager);
    holds(&plain, &["a"]).await?;
    let colour = |widget: &DynamicObject| match widget.data["spec"]["colour"].as_str() {
        Some("explosive") => panic!("a user's bug"),
        colour => colour.map(String::from),
    };
    let indexed = manager.watch(scene.describe("Widget").index("colour", colour).keep_decoded())?;
    let cache = indexed.installed()?.unwrap();
    let with = |colour| cache.indexed("colour", colour).unwrap().len();
    assert_eq!((with("red"), with("re"), manager.watch_statuses().len()), (1, 0, 1));
    assert!(Arc::ptr_eq(&cache.get(&scene.ns, "a")?.unwrap(), &cache.get(&scene.ns, "a")?.unwrap()));

    scene.create_with("Widget", "b", json!({"spec": {"colour": "explosive"}})).await?;
    scene.patch("Widget", "a", json!({"spec": {"colour": "blue"}})).await?;
    until("the index", || (with("red"), with("blue"), cache.len()) == (0, 1, 2)).await?;
    assert!(cache.indexed("size", "1").is_err());
    let colours = || {
        let mut colours = Vec::from_iter(
            cache.objects().unwrap().iter().map(|widget| widget.data["spec"]["colour"].clone()),
        );
        colours.sort_by_key(Value::to_string);
        colours
    };
    assert_eq!([colours(), colours()], [["blue", "explosive"]; 2]);
    scene.patch("Widget", "a", json!({"spec": {"colour": "green"}})).await?;
    scene.delete("Widget", "b").await?;
    holds(&indexed, &["a"]).await?;
    assert_eq!([colours(), colours()], [["green"]; 2]);
    Ok(())
}

#[tokio::test]
async fn a_cluster_scoped_kind_ignores_namespaces_and_odd_names_stay_text() -> Result<()> {
    let scene = Scene::new().await?;
    let name = format!("{}: <a>,\"b\"=c?d#e&f", scene.ns);
    scene.cluster.apply(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": name}})).await?;
    let (manager, proxy) = scene.proxied().await?;
    let selector = format!("metadata.name={}", name.replace(',', r"\,").replace('=', r"\="));
    let roles = manager.watch(Watch::<ClusterRole>::typed().namespaces(["a", "b"]).fields(&selector))?;
    let _running = run(&manager);
    holds(&roles, &[&name]).await?;
    assert!(roles.get("whatever", &name)?.is_some() && roles.get("", &name)?.is_some());
    assert_eq!(open_watches(&proxy, "clusterroles"), 1);
    Ok(())
}

#[tokio::test]
async fn idle_watches_of_built_in_and_custom_kinds_cost_only_the_poll() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (manager, proxy) = scene.proxied().await?;
    let (widgets, deployments) =
        (scene.watch(&manager, "Widget"), manager.watch(Watch::<Deployment>::typed())?);
    let maps = scene.config_maps(&manager);
    let _running = run(&manager);
    tokio::try_join!(
        reach(&widgets, State::Ready),
        reach(&deployments, State::Ready),
        reach(&maps, State::Ready)
    )?;
    polls(&proxy, 5).await?;
    let others = || proxy.count(|request| !is_poll(request) && !about("customresourcedefinitions")(request));
    let before = others();
    polls(&proxy, 10).await?;
    let sent = others() - before;
    assert!(sent <= 12 * requests_beside_a_poll(scene.cluster, 2).await?, "{sent} requests");
    Ok(())
}
