//! A cluster that is cut off, slow, restored or removed.

use std::time::Duration;

use tokio::sync::Semaphore;

use super::*;

#[tokio::test]
async fn a_partition_costs_no_child_and_holds_only_the_owners_that_use_it() -> Result<()> {
    for is_silent in [false, true] {
        let rig = Rig::new().await?;
        let (home, edge) = (&rig.home, &rig.edge);
        let (manager, _) = rig.build(home.builder().request_timeout(Duration::from_secs(5)))?;
        let _running = run(&manager);
        rig.settle(&["a", "b"]).await?;
        let leaving = rig.want("leaving", json!({EDGE: rig.maps(&["c"])})).await?;
        rig.says(&leaving, "DependenciesReady", "True").await?;

        let partition =
            rig.proxy.inject(if is_silent { Fault::stall() } else { Fault::status(503, "down") }, |_| true);
        if !is_silent {
            rig.proxy.cut();
        }
        home.delete("App", "leaving").await?;
        reaches(&manager, EDGE, ClusterState::Unreachable, "").await?;
        let app = rig.want("app", json!({EDGE: rig.maps(&["a"])})).await?;
        let app = rig.says(&app, "DependenciesReady", "Unknown ClustersUnknown").await?;
        assert!(record(&app).is_string() && condition(&app, "Stranded").is_null(), "{app}");
        rig.says(&leaving, "Stranded", "edge, which is unreachable").await?;
        rig.want("local", json!({HOME: rig.maps(&["local"])})).await?;
        home.until("ConfigMap", "local", exists).await?;
        manager.check_ready()?;
        assert_eq!(metric(&manager.metrics(), "dynwatch_clusters", &["Unreachable"]), Some(1.0));
        assert_eq!(logged(&[&format!("cluster {}/edge is unreachable", home.ns), "WARN", "fleet"]).len(), 1);

        drop(partition);
        edge.until("ConfigMap", "b", Value::is_null).await?;
        home.until("App", "leaving", Value::is_null).await?;
        assert_eq!(edge.get("ConfigMap", "c").await?, Value::Null);
        assert!(exists(&edge.get("ConfigMap", "a").await?));
    }
    Ok(())
}

#[tokio::test]
async fn a_deletion_waits_for_a_cluster_that_has_gone_until_it_is_told_to_give_up() -> Result<()> {
    let rig = Rig::new().await?;
    let (manager, _, running) = rig.start()?;
    let app = rig.settle(&["a"]).await?;
    rig.unregister(EDGE).await?;
    rig.says(&app, "DependenciesReady", "False ClustersMissing").await?;
    assert!(manager.clusters().is_empty());
    until("the connection's end", || rig.proxy.connections() == 0).await?;

    running.stop().await?;
    rig.home.delete("App", "app").await?;
    let (manager, _, _running) = rig.start()?;
    let app = rig.home.get("App", "app").await?;
    rig.give_up(&rig.says(&app, "Stranded", "edge, which is not there").await?).await?;
    rig.home.until("App", "app", Value::is_null).await?;
    assert!(exists(&rig.edge.get("ConfigMap", "a").await?));
    until("the count", || metric(&manager.metrics(), "dynwatch_skipped_total", &["\"cluster\""]) == Some(1.0))
        .await
}

struct CleansUpThere;

impl Reconciler<DynamicObject> for CleansUpThere {
    async fn reconcile(&self, app: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        reconcile(app, cx).await
    }

    async fn cleanup(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        cx.in_cluster(cx.key().namespace(), EDGE).await?;
        Ok(Action::done())
    }
}

#[tokio::test]
async fn a_cleanup_that_needs_an_unreachable_cluster_can_be_told_to_give_up() -> Result<()> {
    let rig = Rig::new().await?;
    let manager = rig.manager(rig.home.builder())?;
    manager.add(controller(&rig.home, &manager).finalizer("example.com/there"), CleansUpThere)?;
    let _running = run(&manager);
    let app = rig.settle(&["a"]).await?;
    let _outage = rig.proxy.inject(Fault::status(503, "down"), |_| true);
    rig.proxy.cut();
    reaches(&manager, EDGE, ClusterState::Unreachable, "").await?;
    rig.home.delete("App", "app").await?;
    rig.give_up(&rig.says(&app, "Stranded", "edge, which is unreachable").await?).await?;
    rig.home.until("App", "app", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn a_slow_cluster_takes_no_worker_from_other_keys() -> Result<()> {
    let rig = Rig::new().await?;
    let manager = rig.manager(rig.home.builder().concurrency(2))?;
    add(&manager, controller(&rig.home, &manager).concurrency(2), reconcile);
    let _running = run(&manager);
    rig.settle(&["first"]).await?;

    let (stall, before) =
        (rig.proxy.inject(Fault::stall(), Request::is_write), rig.proxy.count(Request::is_write));
    let names = ["a", "b", "c", "d", "e"];
    for name in names {
        rig.want(name, json!({EDGE: rig.maps(&[name])})).await?;
    }
    until("two writes", || rig.proxy.count(Request::is_write) >= before + 2).await?;
    rig.want("local", json!({HOME: rig.maps(&["local"])})).await?;
    rig.home.until("ConfigMap", "local", exists).await?;
    // No write has timed out, and the cluster gets no more at once than the controller's concurrency.
    assert_eq!(rig.proxy.count(Request::is_write), before + 2);
    drop(stall);
    for name in names {
        rig.edge.until("ConfigMap", name, exists).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_cluster_that_is_removed_during_a_pass_gets_no_further_write() -> Result<()> {
    let rig = Rig::new().await?;
    let (manager, ns) = (rig.home.manager(), &rig.home.ns);
    let connect = || manager.add_cluster(EDGE, ClusterConfig::from(rig.proxy.config()).namespaces([ns]));
    connect()?;
    let (arrived, gate) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
    let signals = (arrived.clone(), gate.clone());
    let journal = add(&manager, controller(&rig.home, &manager), move |app, cx| {
        let (arrived, gate) = signals.clone();
        async move {
            let Some(edge) = cx.in_cluster("", EDGE).await? else { return Ok(Action::done().prune()) };
            let maps = edge.owns(Watch::<ConfigMap>::typed()).await?.unwrap();
            let name = app.data["spec"]["name"].as_str().unwrap();
            if name == "second" {
                arrived.add_permits(1);
                let _ = gate.acquire().await;
            }
            edge.apply(&maps, named(name)).await?;
            Ok(Action::done().prune())
        }
    });
    let _running = run(&manager);
    rig.home.create_with("App", "app", json!({"spec": {"name": "first"}})).await?;
    rig.edge.until("ConfigMap", "first", exists).await?;

    let app = rig.home.patch("App", "app", json!({"spec": {"name": "second"}})).await?;
    arrived.acquire().await?.forget();
    let writes = rig.proxy.count(Request::is_write);
    assert!(manager.remove_cluster(EDGE) && !manager.remove_cluster(EDGE));
    gate.close();
    journal.failed("app", "removed").await?;
    rig.says(&app, "Stranded", "edge, which is not there").await?;
    assert_eq!(rig.proxy.count(Request::is_write), writes);
    assert_eq!(metric(&manager.metrics(), "controller_runtime_reconcile_errors_total", &[]), Some(0.0));

    connect()?;
    rig.edge.until("ConfigMap", "second", exists).await?;
    rig.edge.until("ConfigMap", "first", Value::is_null).await?;
    rig.home.until("App", "app", |app| condition(app, "Stranded")["status"] != "True").await.map(drop)
}

#[tokio::test]
async fn a_restore_of_either_side_is_caught_up_with() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    let restored: &Cluster = Box::leak(cluster.into());
    let (first, second) = (Scene::new().await?, Scene::new().await?);
    let to_restored = Rig::between(first.clone(), first.moved_to(restored, &operator).await?).await?;
    let from_restored = Rig::between(second.moved_to(restored, &operator).await?, second).await?;
    let rigs = [&to_restored, &from_restored];
    let _running = [to_restored.start()?, from_restored.start()?];
    for rig in rigs {
        rig.settle(&["kept", "old"]).await?;
    }
    let copy = restored.save_etcd()?;
    let mut kept = Vec::new();
    for rig in rigs {
        rig.settle(&["kept", "new"]).await?;
        rig.edge.until("ConfigMap", "old", Value::is_null).await?;
        kept.push(rig.edge.get("ConfigMap", "kept").await?);
    }

    restored.restore_etcd(&copy).await?;
    for ((rig, [wanted, unwanted]), kept) in rigs.into_iter().zip([["new", "old"], ["old", "new"]]).zip(kept)
    {
        rig.edge.until("ConfigMap", wanted, exists).await?;
        rig.edge.until("ConfigMap", unwanted, Value::is_null).await?;
        assert_eq!(rig.edge.get("ConfigMap", "kept").await?, kept);
    }
    Ok(restored.stop_api_server(Stop::Kill).await?)
}

#[tokio::test]
async fn owners_that_move_away_from_a_slow_cluster_keep_no_seat_in_the_next() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, ns) = (&rig.home, &rig.home.ns);
    let manager = rig.manager(home.builder())?;
    manager.add_cluster("next", ClusterConfig::from(home.config()).namespaces([ns]))?;
    add(&manager, controller(home, &manager).concurrency(2), reconcile);
    let _running = run(&manager);
    for name in ["a", "b"] {
        rig.says(&rig.want(name, json!({EDGE: rig.maps(&[name])})).await?, "DependenciesReady", "True")
            .await?;
    }
    let _stall = rig.proxy.inject(Fault::stall(), Request::is_write);
    for name in ["a", "b"] {
        rig.want(name, json!({"/next": rig.maps(&[name])})).await?;
    }
    until("both prunes", || rig.deletes() == 2).await?;
    rig.want("c", json!({"/next": rig.maps(&["c"])})).await?;
    home.until("ConfigMap", "c", exists).await?;
    // Neither has timed out.
    assert_eq!(rig.proxy.count(|request| request.method() == "DELETE" && request.is_open()), 2);
    assert_eq!(rig.deletes(), 2);
    Ok(())
}

#[tokio::test]
async fn passes_that_wait_for_a_slow_cluster_beside_another_keep_no_seat_in_that() -> Result<()> {
    let rig = Rig::new().await?;
    let (home, ns) = (&rig.home, &rig.home.ns);
    let manager = rig.manager(home.builder())?;
    manager.add_cluster("next", ClusterConfig::from(home.config()).namespaces([ns]))?;
    add(&manager, controller(home, &manager).concurrency(2), async |app, cx| {
        let write = async |there: &Cx| {
            let maps = there.owns(Watch::<ConfigMap>::typed()).await?.ok_or("no ConfigMaps")?;
            there.apply(&maps, named(cx.key().name())).await?;
            Ok::<_, Failure>(())
        };
        let next = cx.in_cluster("", "next").await?.ok_or("no cluster")?;
        if app.data["spec"]["both"] != true {
            return write(&next).await.map(|()| Action::done());
        }
        let edge = cx.in_cluster(cx.key().namespace(), EDGE).await?.ok_or("no cluster")?;
        let is_stalled = tokio::sync::Notify::new();
        let after_the_stall = async {
            is_stalled.notified().await;
            write(&next).await
        };
        let stalling = async {
            let maps = edge.owns(Watch::<ConfigMap>::typed()).await?.ok_or("no ConfigMaps")?;
            is_stalled.notify_one();
            Ok(edge.apply(&maps, named(cx.key().name())).await?)
        };
        tokio::try_join!(stalling, after_the_stall)?;
        Ok(Action::done())
    });
    let _stall = rig.proxy.inject(Fault::stall(), Request::is_write);
    let _running = run(&manager);
    for name in ["a", "b"] {
        home.create_with("App", name, json!({"spec": {"both": true}})).await?;
        home.until("ConfigMap", name, exists).await?;
    }
    until("both writes", || rig.proxy.count(Request::is_write) == 2).await?;
    home.create("App", "c").await?;
    home.until("ConfigMap", "c", exists).await?;
    // Neither has timed out.
    assert_eq!(rig.proxy.count(|request| request.is_write() && request.is_open()), 2);
    assert_eq!(rig.proxy.count(Request::is_write), 2);
    Ok(())
}

#[tokio::test]
async fn a_call_that_is_not_polled_keeps_no_other_of_its_pass_from_a_seat() -> Result<()> {
    let rig = Rig::new().await?;
    let home = &rig.home;
    let manager = rig.manager(home.builder())?;
    let (gate, arrived) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
    let signals = (gate.clone(), arrived.clone());
    let journal = add(&manager, controller(home, &manager).concurrency(2), move |_, cx| {
        let (gate, arrived) = signals.clone();
        async move {
            let enter = || cx.in_cluster(cx.key().namespace(), EDGE);
            // As one of a stream's futures is, while the body of the loop over it runs.
            let mut aside = Box::pin(enter());
            let _ = futures::poll!(&mut aside);
            arrived.add_permits(1);
            enter().await?;
            let _ = gate.acquire().await;
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    reaches(&manager, EDGE, ClusterState::Connected, "").await?;
    let names = ["a", "b", "c", "d"];
    for name in names {
        home.create("App", name).await?;
        arrived.acquire().await?.forget();
    }
    gate.close();
    for name in names {
        journal.reconciled(name).await?;
    }
    Ok(())
}
