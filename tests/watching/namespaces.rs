//! Sets of namespaces.

use crate::support::*;

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

async fn select(scene: &Scene, name: &str, selected: bool) -> Result<Value> {
    Ok(scene
        .cluster
        .patch(&namespace(name), json!({"metadata": {"labels": {"scene": selected.then_some(&scene.ns)}}}))
        .await?)
}

#[tokio::test]
async fn a_list_changes_at_run_time_and_leaving_it_is_no_deletion() -> Result<()> {
    let scene = Scene::new().await?;
    let (crd, second) = (scene.crd("Widget"), scene.other_namespace("second").await?);
    let ((manager, proxy), set) = (scene.proxied().await?, NamespaceSet::new([""; 0])?);
    let widgets = manager.watch(scene.describe("Widget").namespace_set(&set))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets).finalizer("example.com/f"));
    let _running = run(&manager);
    reach(&widgets, State::Absent).await?;
    scene.cluster.install(&crd).await?;
    scene.create("Widget", "a").await?;
    scene.cluster.apply(&crd.object(&second, "b")).await?;
    holds(&widgets, &[]).await?;
    assert_eq!(proxy.count(about("widgets")), 0);

    set.replace([&scene.ns])?;
    holds(&widgets, &["a"]).await?;
    set.replace([&scene.ns, &second])?;
    tokio::try_join!(journal.reconciled("a"), journal.reconciled("b"))?;
    let lists = proxy.count(lists_of("widgets"));
    set.replace([&second])?;
    holds(&widgets, &["b"]).await?;
    until("one watch", || open_watches(&proxy, "widgets") == 1).await?;
    polls(&proxy, 2).await?;
    assert_eq!(proxy.count(lists_of("widgets")), lists);
    assert!(journal.calls().iter().all(|call| call.hook == Hook::Reconcile));
    Ok(())
}

#[tokio::test]
async fn a_selector_is_followed_and_unknown_namespaces_are_not_an_empty_set() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let (manager, proxy) = scene.proxied().await?;
    let set = manager.namespaces_matching(format!("scene={}", scene.ns))?;
    let widgets = manager.watch(scene.describe("Widget").namespace_set(&set))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let forbidden = proxy.inject(Fault::status(403, "no"), |request| request.path() == "/api/v1/namespaces");
    let _running = run(&manager);
    assert!(reach(&widgets, State::Forbidden).await?.message().contains("list on namespaces"));
    assert!(matches!(widgets.get(&scene.ns, "a"), Err(Error::Unavailable(_))));
    drop(forbidden);
    holds(&widgets, &[]).await?;

    journal.again("a", select(&scene, &scene.ns, true)).await?;
    select(&scene, &scene.ns, false).await?;
    holds(&widgets, &[]).await?;
    journal.again("a", select(&scene, &scene.ns, true)).await?;
    assert!(journal.deletions().is_empty());
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_selected_namespace_stays_watched_until_its_finalized_objects_are_gone() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    scene.install("Widget").await?;
    tokio::try_join!(scene.create("Widget", "a"), select(&scene, &scene.ns, true))?;
    let (manager, proxy) = scene.proxied().await?;
    let set = manager.namespaces_matching(format!("scene={}", scene.ns))?;
    let widgets = manager.watch(scene.describe("Widget").namespace_set(&set))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets).finalizer("example.com/f"));
    let _running = run(&manager);
    journal.reconciled("a").await?;
    scene.cluster.delete(&namespace(&scene.ns)).await?;
    scene.cluster.wait_for(&namespace(&scene.ns), Value::is_null).await?;
    assert_eq!(journal.count(Hook::Cleanup, "a"), 1);
    until("the watch to close", || open_watches(&proxy, "widgets") == 0).await
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn deleting_a_namespace_with_our_role_binding_forbids_only_that_one() -> Result<()> {
    let scene = Scene::with_controller_manager().await?;
    let (user, doomed, _) =
        tokio::try_join!(scene.user(), scene.other_namespace("doomed"), scene.install("Widget"))?;
    for namespace in [&scene.ns, &doomed] {
        user.grant(Some(namespace), &format!("widgets.{}", scene.group), READ).await?;
    }
    let proxy = Proxy::start_http2(user.config()).await?;
    let manager = manager(proxy.config());
    let widgets = manager.watch(scene.describe("Widget").namespaces([&scene.ns, &doomed]))?;
    let journal = Journal::of(&manager, Controller::new("widgets", &widgets));
    let _running = run(&manager);
    reach(&widgets, State::Ready).await?;
    scene.cluster.delete(&namespace(&doomed)).await?;
    scene.cluster.wait_for(&namespace(&doomed), Value::is_null).await?;
    proxy.cut();
    assert!(reach(&widgets, State::Forbidden).await?.message().contains(&doomed));

    let tries = || proxy.count(|request| request.path().contains(&doomed));
    let before = tries();
    journal.again("a", scene.create("Widget", "a")).await?;
    polls(&proxy, 20).await?;
    assert!(tries() - before < 8 && logged(&[&doomed, "is Forbidden"]).len() == 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_confined_manager_needs_only_roles_but_for_what_is_cluster_wide() -> Result<()> {
    use k8s_openapi::api::core::v1::{Namespace, Secret};
    let scene = Scene::new().await?;
    let (ns, outside) = (scene.ns.as_str(), scene.other_namespace("outside").await?);
    scene.install("Widget").await?;
    let zones = crd(&format!("zones.{}", scene.group), "Zone").cluster_scoped();
    scene.cluster.install(&zones).await?;
    for namespace in [ns, &outside] {
        scene.cluster.apply(&scene.crd("Widget").object(namespace, "w")).await?;
        scene.cluster.apply(&config_map(namespace, "map")).await?;
    }
    let listed = std::sync::Arc::new(Mutex::new(Vec::new()));
    let declare = |builder: ManagerBuilder| {
        let manager = builder.namespaces([ns.to_uppercase()]).build()?;
        let zones = Watch::dynamic(format!("zones.{}/v1/Zone", scene.group).parse()?).plural("zones");
        let controller =
            Controller::new("widgets", &manager.watch(scene.describe("Widget").plural("widgets"))?)
                .requires(&manager.watch(Watch::<Namespace>::typed())?)
                .requires(&manager.watch(zones.all_namespaces())?)
                .requires(&manager.watch(Watch::<Secret>::typed().namespaces([&outside]))?)
                .uses(&manager.watch_set(format!("*.{}", scene.group).parse()?, Watch::metadata)?)
                .may_read(Watch::<ConfigMap>::typed());
        manager.add_fn(controller, listed.clone(), |_, cx, listed| async move {
            let maps = cx.list(Watch::<ConfigMap>::typed()).await?.unwrap_or_default();
            listed.lock().extend(maps.iter().map(|map| format!("{} {}", cx.key(), map.key())));
            Ok(Action::done())
        })?;
        anyhow::Ok(manager)
    };

    let mut cluster_wide = Vec::new();
    for role in declare(Manager::offline(ns, "test"))?.rbac(Rbac::new(ns, ns))? {
        let role = scene.cluster.apply(&role).await?;
        let rules = role["rules"].as_array().into_iter().flatten().filter(|_| role["kind"] == "ClusterRole");
        cluster_wide.extend(rules.map(|rule| rule["resources"][0].clone()));
    }
    assert_eq!(cluster_wide, ["namespaces", "zones"]);
    let manager = declare(builder(scene.cluster.user(ns, ns).await?.config()))?;
    let _running = run(&manager);
    until("a pass, with no watch forbidden", || !listed.lock().is_empty() && manager.check_ready().is_ok())
        .await?;
    assert!(listed.lock().iter().all(|line| *line == format!("{ns}/w {ns}/map")), "{listed:?}");
    assert!(Manager::offline(ns, "test").namespaces([""; 0]).build().is_err());
    Ok(())
}
