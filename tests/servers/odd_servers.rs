//! What aggregated servers really put in discovery, lists and watches. A proxy plays them.

use kube::core::Object;

use crate::support::*;

/// Answers requests for exactly `path` with `body`.
fn answer(proxy: &Proxy, path: String, body: &Value) -> dynwatch_testkit::FaultGuard {
    proxy.inject(Fault::body(200, body.to_string()), move |request| request.path() == path)
}

/// Runs `test` with rights on CRDs and without, on a scene that has the Widget `a`.
async fn both_ways(test: impl AsyncFn(&Scene, Proxy, Manager) -> Result<()>) -> Result<()> {
    for way in 0..2 {
        let scene = Scene::new().await?;
        scene.install("Widget").await?;
        scene.create("Widget", "a").await?;
        let proxy = Proxy::start(scene.with_and_without_crd_rights().await?[way].clone()).await?;
        let manager = manager(proxy.config());
        test(&scene, proxy, manager).await?;
    }
    Ok(())
}

#[tokio::test]
async fn odd_entries_in_discovery_spoil_nothing_and_cause_no_extra_requests() -> Result<()> {
    both_ways(async |scene, proxy, manager| {
        let (group, verbs) = (&scene.group, ["list", "watch"]);
        let aggregated = json!([
            // KubeVirt's subresources, and a metric of an adapter.
            {"resource": "virtualmachines", "responseKind": null, "verbs": null, "subresources": [{"subresource": "vnc", "verbs": null}]},
            {"resource": "queue|depth", "responseKind": {"kind": "ExternalMetricValueList"}, "scope": "Namespaced", "verbs": ["get"]},
            null,
            {"resource": "widgets", "responseKind": {"kind": "Widget"}, "scope": "Namespaced", "verbs": verbs, "categories": ["odd"]},
        ]);
        let legacy = json!([
            {"name": "virtualmachines/vnc", "kind": "", "namespaced": true, "verbs": null},
            {"name": "queue|depth", "kind": "ExternalMetricValueList", "namespaced": true, "verbs": ["get"]},
            {"name": 7, "verbs": "all"},
            {"name": "widgets", "kind": "Widget", "namespaced": true, "verbs": verbs, "categories": ["odd"], "shortNames": null},
        ]);
        let versions = json!([{"version": "v1", "resources": aggregated}, {"version": "v0", "resources": null}]);
        let groups = json!([{"metadata": {"name": "empty.test"}, "versions": null}, 7, {"metadata": {"name": group}, "versions": versions}]);
        let _odd = [
            answer(&proxy, "/apis".into(), &json!({"items": groups})),
            answer(&proxy, format!("/apis/{group}"), &json!({"versions": [null, {"version": "v1"}], "preferredVersion": {}})),
            answer(&proxy, format!("/apis/{group}/v1"), &json!({"resources": legacy})),
        ];
        let (set, _running) = (manager.watch_set(KindSelector::category("odd")?, Watch::dynamic)?, run(&manager));
        until("the member", || set.members().is_ok_and(|members| members.len() == 1)).await?;
        holds(&set.members()?[0], &["a"]).await?;

        polls(&proxy, 15).await?;
        let listings = || proxy.count(|request| request.path().ends_with(".test/v1"));
        let before = listings();
        polls(&proxy, 5).await?;
        assert_eq!((listings(), logged(&["without a usable name", group]).len()), (before, 1));
        assert!(metric(&manager.metrics(), "dynwatch_skipped_total", &["discovery_entry"]) > Some(0.0));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn of_two_resources_for_one_kind_the_one_that_can_be_watched_is_taken() -> Result<()> {
    both_ways(async |scene, proxy, manager| {
        let resource = |name, verbs: &[&str]| json!({"name": name, "kind": "Widget", "namespaced": true, "verbs": verbs});
        let resources = [resource("processedwidgets", &["create"]), resource("widgets", &["list", "watch"])];
        let _odd = answer(&proxy, format!("/apis/{}/v1", scene.group), &json!({"resources": resources}));
        let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
        holds(&widgets, &["a"]).await
    })
    .await
}

#[tokio::test]
async fn a_list_without_a_resource_version_is_watched_and_never_resumed() -> Result<()> {
    both_ways(async |scene, proxy, manager| {
        let stored = [scene.get("Widget", "a").await?, scene.create("Widget", "b").await?];
        let list = json!({"metadata": {}, "items": [stored[0]]});
        let events = String::from_iter(
            stored.map(|object| format!("{}\n", json!({"type": "ADDED", "object": object}))),
        );
        let _projects = [
            proxy.inject(Fault::body(200, list.to_string()), lists_of("widgets")),
            proxy.inject(Fault::body(200, events), watches_of("widgets")),
        ];
        let widgets = scene.watch(&manager, "Widget");
        let (journal, _running) =
            (Journal::of(&manager, Controller::new("widgets", &widgets)), run(&manager));
        journal.reconciled("b").await?;
        until("more watches", || proxy.count(watches_of("widgets")) >= 3).await?;
        let resumes = |request: &Request| {
            watches_of("widgets")(request) && request.parameter("resourceVersion") != Some("0")
        };
        assert_eq!((proxy.count(resumes), journal.passes("a")), (0, 1));
        assert!(proxy.count(lists_of("widgets")) >= 3);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn odd_items_spoil_no_list() -> Result<()> {
    both_ways(async |scene, proxy, manager| {
        let stored = scene.get("Widget", "a").await?;
        let badly_owned = merged(
            scene.object("Widget", "b"),
            json!({"metadata": {"uid": 7, "ownerReferences": [{"name": "x"}]}}),
        );
        let metadata = json!({"resourceVersion": stored["metadata"]["resourceVersion"]});
        let list = json!({"metadata": metadata, "items": [null, {"metadata": null}, stored, badly_owned]});
        let _odd = proxy.inject(Fault::body(200, list.to_string()), lists_of("widgets"));
        let (widgets, _running) = (scene.watch(&manager, "Widget"), run(&manager));
        holds(&widgets, &["a", "b"]).await?;
        assert_eq!(logged(&["have no name", &scene.group]).len(), 1);
        assert!(metric(&manager.metrics(), "dynwatch_skipped_total", &["list_item"]) >= Some(2.0));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_500_inside_a_watch_leads_to_a_list() -> Result<()> {
    let scene = Scene::new().await?;
    for config in scene.with_and_without_crd_rights().await? {
        // A built-in kind, since a custom one is also listed again in case its schema has changed.
        let proxy = Proxy::start(config).await?;
        let manager = manager(proxy.config());
        let _failing = proxy.inject(in_stream(500, "an internal error"), watches_of("configmaps"));
        let (_maps, _running) = (scene.config_maps(&manager), run(&manager));
        until("a second watch", || proxy.count(watches_of("configmaps")) >= 2).await?;
        assert!(proxy.count(lists_of("configmaps")) >= 2);
    }
    Ok(())
}

#[tokio::test]
async fn an_indexed_object_whose_deserialize_panics_affects_only_itself() -> Result<()> {
    #[derive(Clone)]
    struct Touchy;
    impl<'de> serde::Deserialize<'de> for Touchy {
        fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
            assert!(bool::deserialize(input)?, "a user's bug");
            Ok(Self)
        }
    }
    both_ways(async |scene, _proxy, manager| {
        scene.patch("Widget", "a", json!({"spec": false})).await?;
        let watch = Watch::<Object<Touchy, Value>>::of(format!("Widget.{}", scene.group).parse()?);
        let (widgets, _running) = (manager.watch(watch.index("all", |_| ["all".into()]))?, run(&manager));
        holds(&widgets, &["a"]).await?;
        scene.create_with("Widget", "b", json!({"spec": true})).await?;
        holds(&widgets, &["a", "b"]).await?;
        let indexed = widgets.installed()?.unwrap().indexed("all", "all")?;
        assert_eq!(Vec::from_iter(indexed.iter().map(Entry::name)), ["b"]);
        Ok(())
    })
    .await
}
