//! Controllers whose primaries are in every cluster.

use std::collections::BTreeSet;

use super::*;

/// Gives each Widget a ConfigMap that names its cluster.
fn in_each(manager: &Manager, scene: &Scene) -> Result<()> {
    let scene = scene.clone();
    Ok(manager.in_each_cluster(move |cluster| {
        let (widgets, maps) =
            (cluster.watch(scene.describe("Widget"))?, cluster.watch(Watch::<ConfigMap>::typed())?);
        let controller = Controller::new("widgets", &widgets).owns(&maps);
        cluster.add_fn(controller, maps, |_, cx, maps| async move {
            let data = json!({"cluster": cx.cluster().map(Key::name)});
            cx.apply(&maps, Partial::new(json!({"metadata": {"name": cx.key().name()}, "data": data})))
                .await?;
            cx.set_status(data);
            Ok(Action::done().prune())
        })?;
        Ok(())
    })?)
}

fn passes(manager: &Manager) -> Option<f64> {
    metric(&manager.metrics(), "workqueue_adds_total", &["widgets"])
}

#[tokio::test]
async fn one_key_in_two_clusters_is_two_objects() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, edge) = (&rig.home, &rig.edge);
    home.install("Widget").await?;
    let manager = home.builder().namespaces([&home.ns]).build()?;
    manager.add_cluster("own", ClusterConfig::from(home.config()).namespaces([&home.ns]))?;
    in_each(&manager, home)?;
    let (ends, mut ended) = tokio::sync::mpsc::unbounded_channel();
    manager.in_each_cluster(move |cluster| {
        let (ends, cluster) = (ends.clone(), cluster.clone());
        tokio::spawn(async move {
            cluster.ended().await;
            ends.send(cluster.name().name().to_owned())
        });
        Ok(())
    })?;
    manager.add_clusters_from(ClusterSecrets::labelled(LABEL))?;
    let _running = run(&manager);
    reaches(&manager, EDGE, ClusterState::Connected, "").await?;

    edge.install("Widget").await?;
    for (scene, name) in [(home, "own"), (edge, EDGE)] {
        let widget = scene.create("Widget", "w").await?;
        scene.until("Widget", "w", |widget| widget["status"]["cluster"] == name).await?;
        let map = scene.until("ConfigMap", "w", |map| map["data"]["cluster"] == name).await?;
        assert_eq!(map["metadata"]["ownerReferences"][0]["uid"], widget["metadata"]["uid"]);
    }

    let before = passes(&manager);
    assert!(ended.is_empty());
    rig.unregister(EDGE).await?;
    assert_eq!(ended.recv().await.as_deref(), Some(EDGE));
    until("the connection's end", || rig.proxy.connections() == 0).await?;
    assert!(passes(&manager) >= before && before >= Some(2.0));
    home.delete("ConfigMap", "w").await?;
    home.until("ConfigMap", "w", exists).await?;
    assert!(exists(&edge.get("ConfigMap", "w").await?));
    Ok(())
}

#[tokio::test]
async fn a_cluster_that_never_answers_or_cannot_be_set_up_leaves_the_manager_ready() -> Result<()> {
    let rig = Rig::new().await?;
    let (manager, silent) = (rig.home.manager(), Proxy::start_http2(rig.edge.config()).await?);
    let _stall = silent.inject(Fault::stall(), |_| true);
    manager.add_cluster("silent", silent.config())?;
    // Its user may not list in all namespaces.
    manager.add_cluster("narrow", rig.proxy.config())?;
    in_each(&manager, &rig.home)?;
    manager.in_each_cluster(|_| Err("no licence".into()))?;
    let _running = run(&manager);

    let count = |name, label| metric(&manager.metrics(), name, &[label]);
    until("a refused watch", || count("dynwatch_cluster_watches", "Forbidden") == Some(1.0)).await?;
    until("readiness", || manager.check_ready().is_ok()).await?;
    assert_eq!(count("dynwatch_skipped_total", "\"cluster\""), Some(1.0));
    assert_eq!(logged(&["cannot set up the cluster narrow: no licence"]).len(), 1);
    assert!(
        manager.add_cluster("no/name", silent.config()).unwrap_err().to_string().contains("cluster name")
    );
    Ok(())
}

#[tokio::test]
async fn removed_clusters_leave_no_task_connection_or_metric() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, runtime) = (&rig.home, Isolated::new());
    rig.edge.install("Widget").await?;
    let home_proxy = Proxy::start_http2(home.config()).await?;
    let (manager, _running) = runtime.enter(|| {
        let manager = manager(home_proxy.config());
        let running = run(&manager);
        (manager, running)
    });
    in_each(&manager, home)?;
    let series = || {
        BTreeSet::from_iter(
            // Which codes have been answered depends on timing.
            manager
                .metrics()
                .lines()
                .filter(|line| !line.contains("code="))
                .filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned())),
        )
    };
    let round = async |round: u8| {
        let names = Vec::from_iter((0..10).map(|number| format!("edge-{round}-{number}")));
        for name in &names {
            runtime.enter(|| {
                manager.add_cluster(name, ClusterConfig::from(rig.proxy.config()).namespaces([&home.ns]))
            })?;
        }
        let ready = || metric(&manager.metrics(), "dynwatch_cluster_watches", &["Ready"]);
        until("the watches", || ready() == Some(20.0)).await?;
        assert_eq!(rig.proxy.connections(), 10);
        assert!(names.iter().all(|name| manager.remove_cluster(name)));
        until("the connections' end", || rig.proxy.connections() == 0).await?;
        until("the controllers' end", || passes(&manager).is_none()).await
    };
    until("readiness", || manager.check_ready().is_ok()).await?;
    let tasks = runtime.own_tasks(&home_proxy);
    round(0).await?;
    let before = series();
    for number in 1..4 {
        round(number).await?;
    }
    until("the tasks' end", || runtime.own_tasks(&home_proxy) <= tasks).await?;
    assert_eq!(series(), before);
    assert!(!manager.metrics().contains("edge"));
    Ok(())
}
