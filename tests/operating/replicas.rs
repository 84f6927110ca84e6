//! Leader election and shards.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    examples::webapp::{OPERATOR, app, child, printed},
    support::*,
};

fn lease(namespace: &str, name: &str) -> Value {
    child("coordination.k8s.io/v1", "Lease", namespace, name)
}

async fn replica(cluster: &Cluster, config: Config, namespace: &str, more: &[&str]) -> Result<Process> {
    let args =
        [&["run", "--leader-elect", "--namespace", namespace, "--listen", "127.0.0.1:0"], more].concat();
    let process = Process::start(OPERATOR, Some(&cluster.kubeconfig(&config)?), &args)?;
    eventually("readiness", || async { process.get("/readyz").await.unwrap().0 == 200 }).await?;
    Ok(process)
}

async fn gauge(process: &Process, name: &str) -> f64 {
    metric(&process.get("/metrics").await.unwrap().1, name, &[]).unwrap()
}

async fn passes(process: &Process) -> f64 {
    gauge(process, "controller_runtime_reconcile_time_seconds_count").await
}

async fn with_web_apps() -> Result<Scene> {
    let scene = Scene::new().await?;
    scene.cluster.install(&printed(&["crd"]).await?[0]).await?;
    Ok(scene)
}

/// Creates a WebApp, and waits until some replica has reconciled it.
async fn served(cluster: &Cluster, manifest: Value) -> Result<Value> {
    Ok(cluster.wait_for(&cluster.apply(&manifest).await?, |app| exists(&app["status"])).await?)
}

#[tokio::test]
async fn sigterm_hands_over_and_kill_9_is_taken_over() -> Result<()> {
    let scene = with_web_apps().await?;
    let (cluster, operator, ns) = (scene.cluster, scene.config(), scene.ns);
    let mut first = replica(cluster, operator.clone(), &ns, &[]).await?;
    first.logs("leading").await?;
    let proxy = Proxy::start_http2(operator.clone()).await?;
    let mut second = replica(cluster, proxy.config(), &ns, &[]).await?;
    served(cluster, app(&ns, "a")).await?;
    assert_eq!((passes(&second).await, gauge(&second, "leader_election_master_status").await), (0.0, 0.0));

    let lists = proxy.count(|request| request.parameter("limit").is_some());
    first.signal("TERM").await?;
    assert!(first.exit().await?.success());
    let released = Instant::now();
    eventually("the standby's first pass", || async { passes(&second).await > 0.0 }).await?;
    println!("from exit to the next leader's first pass: {:?}", released.elapsed());
    assert_eq!(
        proxy.count(|request| request.parameter("limit").is_some()),
        lists,
        "the caches were not warm"
    );

    let third = replica(cluster, operator.clone(), &ns, &[]).await?;
    second.signal("KILL").await?;
    second.exit().await?;
    let last = cluster.get(&lease(&ns, "webapp-operator")).await?.unwrap();
    served(cluster, app(&ns, "b")).await?;
    let taken = cluster.get(&lease(&ns, "webapp-operator")).await?.unwrap();
    let time = |text: &Value| text.as_str().unwrap().parse::<k8s_openapi::jiff::Timestamp>().unwrap();
    assert!(
        time(&taken["spec"]["acquireTime"]).duration_since(time(&last["spec"]["renewTime"])).as_secs() >= 15
    );
    assert_eq!(
        (&taken["spec"]["leaseTransitions"], gauge(&third, "leader_election_master_status").await),
        (&json!(2), 1.0)
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_process_that_is_cut_off_stands_by_before_the_other_writes() -> Result<()> {
    let scene = with_web_apps().await?;
    let (cluster, operator, ns) = (scene.cluster, scene.config(), scene.ns);
    let proxies = [Proxy::start_http2(operator.clone()).await?, Proxy::start(operator.clone()).await?];
    let first = replica(cluster, proxies[0].config(), &ns, &[]).await?;
    first.logs("leading").await?;
    let mut second = replica(cluster, proxies[1].config(), &ns, &[]).await?;

    // Only the Lease is cut off, so nothing but its own restraint keeps it from writing.
    let cut = proxies[0].inject(Fault::stall(), about("leases"));
    let writes = |proxy: &Proxy| {
        Vec::from_iter(
            proxy
                .requests()
                .iter()
                .filter(|request| request.is_write() && !about("leases")(request))
                .map(Request::received),
        )
    };
    let mut replicas = 0;
    while writes(&proxies[1]).len() < 10 {
        replicas += 1;
        let changed = cluster.apply(&merged(app(&ns, "a"), json!({"spec": {"replicas": replicas}}))).await?;
        cluster
            .wait_for(&changed, |app| {
                condition(app, "Ready")["observedGeneration"] == changed["metadata"]["generation"]
            })
            .await?;
    }
    assert!(
        first.err().contains("standing by") && writes(&proxies[0]).last().unwrap() < &writes(&proxies[1])[0]
    );
    assert_eq!(first.get("/readyz").await?.0, 200);

    drop(cut);
    second.signal("TERM").await?;
    second.exit().await?;
    served(cluster, app(&ns, "b")).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_cannot_renew_cancels_its_reconciles_before_another_starts() -> Result<()> {
    struct Running(Arc<Mutex<Vec<String>>>, &'static str);

    impl Drop for Running {
        fn drop(&mut self) {
            self.0.lock().push(format!("{} ends", self.1));
        }
    }

    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let (proxy, log) = (Proxy::start_http2(scene.config()).await?, Arc::new(Mutex::new(Vec::new())));
    let start = |name: &'static str, config| {
        let timing = LeaderElection::new().namespace(&scene.ns).timing(
            Duration::from_secs(6),
            Duration::from_secs(4),
            POLL,
        );
        let (manager, log) = (builder(config).leader_election(timing).build().unwrap(), log.clone());
        add(&manager, Controller::new("widgets", &scene.watch(&manager, "Widget")), move |_, _| {
            log.lock().push(format!("{name} begins"));
            let running = Running(log.clone(), name);
            async move {
                let _running = running;
                std::future::pending().await
            }
        });
        (run(&manager), manager)
    };
    let (_first_running, first) = start("first", proxy.config());
    until("a pass", || log.lock().len() == 1).await?;
    let (_second_running, second) = start("second", scene.config());
    let _cut = proxy.inject(Fault::stall(), |_| true);
    until("the takeover", || log.lock().len() >= 3).await?;
    assert_eq!(*log.lock(), ["first begins", "first ends", "second begins"]);
    assert!(!first.is_leader() && second.is_leader());
    let (owner, maps) = (Owner::new(&scene.get("Widget", "a").await?)?, scene.config_maps(&first));
    assert!(matches!(first.adopt(&owner, &maps, Adoption::named(["m"])).await, Err(Error::NotLeader { .. })));
    Ok(())
}

#[tokio::test]
async fn a_standby_takes_a_released_lease_without_waiting_for_its_next_try() -> Result<()> {
    let scene = Scene::new().await?;
    let [slow, slower, slowest] = [600, 1200, 1800].map(Duration::from_secs);
    let start = |config| {
        let manager = builder(config)
            .leader_election(LeaderElection::new().namespace(&scene.ns).timing(slowest, slower, slow))
            .build()
            .unwrap();
        (run(&manager), manager)
    };
    let (running, first) = start(scene.config());
    until("a leader", || first.is_leader()).await?;
    let (_running, second) = start(scene.config());
    until("the standby's watch", || second.check_ready().is_ok()).await?;
    assert!(!second.is_leader());
    running.stop().await?;
    until("the handover", || second.is_leader()).await
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn a_lease_held_by_client_go_is_respected_and_client_go_respects_ours() -> Result<()> {
    let election = [
        "--leader-elect=true",
        "--leader-elect-resource-namespace=default",
        "--leader-elect-resource-name=webapp-operator",
        "--controllers=ttl",
    ];
    let (cluster, operator) = cluster_with_operator().await?;
    cluster.start_controller_manager(&election)?;
    let lease = lease("default", "webapp-operator");
    let theirs = cluster.wait_for(&lease, exists).await?;
    let mut ours = replica(&cluster, operator.clone(), "default", &[]).await?;
    let time = |lease: &Value| {
        lease["spec"]["renewTime"].as_str().unwrap().parse::<k8s_openapi::jiff::Timestamp>().unwrap()
    };
    let start = time(&cluster.get(&lease).await?.unwrap());
    let later = cluster.wait_for(&lease, |lease| time(lease).duration_since(start).as_secs() > 18).await?;
    assert_eq!(later["spec"]["holderIdentity"], theirs["spec"]["holderIdentity"]);
    assert!(!ours.err().contains("leading"));
    ours.signal("TERM").await?;
    ours.exit().await?;

    // Now the other way round: ours holds the Lease, and a second controller manager waits for it.
    let lease = self::lease("kube-public", "webapp-operator");
    let mut ours = replica(&cluster, operator.clone(), "kube-public", &[]).await?;
    let held = cluster.wait_for(&lease, exists).await?;
    cluster.start_controller_manager(
        &[&election[..], &["--leader-elect-resource-namespace=kube-public"]].concat(),
    )?;
    let later =
        cluster.wait_for(&lease, |lease| time(lease).duration_since(time(&held)).as_secs() > 22).await?;
    assert_eq!(later["spec"]["holderIdentity"], held["spec"]["holderIdentity"]);
    ours.signal("TERM").await?;
    ours.exit().await?;
    cluster
        .wait_for(&lease, |lease| {
            lease["spec"]["leaseTransitions"] == 1 && lease["spec"]["holderIdentity"] != ""
        })
        .await?;
    Ok(())
}

#[tokio::test]
async fn shards_reconcile_only_their_own_and_a_move_loses_nothing() -> Result<()> {
    let scene = with_web_apps().await?;
    let (cluster, operator, ns) = (scene.cluster, scene.config(), scene.ns);
    let proxies = [Proxy::start_http2(operator.clone()).await?, Proxy::start(operator.clone()).await?];
    let _east = replica(cluster, proxies[0].config(), &ns, &["--shard", "east"]).await?;
    let west = replica(cluster, proxies[1].config(), &ns, &["--shard", "west"]).await?;
    let in_shard = |name, shard| {
        merged(app(&ns, name), json!({"metadata": {"labels": {"demo.example.com/shard": shard}}}))
    };
    tokio::try_join!(served(cluster, in_shard("a", "east")), served(cluster, in_shard("b", "west")))?;
    let wrote = |shard: usize, name| {
        proxies[shard]
            .count(|request| request.is_write() && request.path().split('/').any(|part| part == name))
            > 0
    };
    assert_eq!([wrote(0, "a"), wrote(0, "b"), wrote(1, "a"), wrote(1, "b")], [true, false, false, true]);
    let cached =
        async |kind| metric(&west.get("/metrics").await.unwrap().1, "dynwatch_watch_objects", &[kind]);
    eventually("its share, and all children", || async {
        (cached("WebApp").await, cached("Deployment").await) == (Some(1.0), Some(2.0))
    })
    .await?;
    for shard in ["east", "west"] {
        cluster.wait_for(&lease(&ns, &format!("webapp-operator-{shard}")), exists).await?;
    }

    let deployment = child("apps/v1", "Deployment", &ns, "a");
    let before = cluster.get(&deployment).await?.unwrap();
    cluster.apply(&merged(in_shard("a", "west"), json!({"spec": {"replicas": 3}}))).await?;
    let after = cluster.wait_for(&deployment, |deployment| deployment["spec"]["replicas"] == 3).await?;
    assert!(
        ["uid", "ownerReferences"].iter().all(|field| before["metadata"][field] == after["metadata"][field])
    );
    assert!(
        wrote(1, "a") && proxies.iter().all(|proxy| proxy.count(|request| request.method() == "DELETE") == 0)
    );
    Ok(())
}

#[tokio::test]
async fn a_finalized_object_that_changes_shard_is_cleaned_up_only_by_its_new_one() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let [(east, _east), (west, _west)] = ["east", "west"].map(|shard| {
        let manager = scene.manager();
        let widgets = manager.watch(scene.describe("Widget").labels(format!("shard={shard}"))).unwrap();
        (
            Journal::of(
                &manager,
                Controller::new("widgets", &widgets).finalizer("example.com/f").concurrency(1),
            ),
            run(&manager),
        )
    });
    let assign =
        |name, shard| scene.create_with("Widget", name, json!({"metadata": {"labels": {"shard": shard}}}));
    east.again("a", assign("a", "east")).await?;
    west.again("a", assign("a", "west")).await?;
    east.again("later", assign("later", "east")).await?;
    scene.delete("Widget", "a").await?;
    west.saw(Hook::Deleted, "a").await?;
    assert_eq!(west.count(Hook::Cleanup, "a"), 1);
    assert!(east.calls().iter().all(|call| call.hook == Hook::Reconcile));
    Ok(())
}

#[tokio::test]
async fn the_example_can_be_paused_for_one_web_app_and_as_a_whole() -> Result<()> {
    let scene = with_web_apps().await?;
    let (cluster, operator, ns) = (scene.cluster, scene.config(), scene.ns);
    let process = replica(cluster, operator, &ns, &[]).await?;
    let pause = json!({"metadata": {"annotations": {"dynwatch/paused": "true"}}});
    let paused = served(cluster, merged(app(&ns, "a"), pause.clone())).await?;
    assert_eq!(condition(&paused, "Paused")["status"], "True");
    assert!(cluster.get(&child("apps/v1", "Deployment", &ns, "a")).await?.is_none());
    cluster.patch(&lease(&ns, "webapp-operator"), pause).await?;
    Ok(eventually("the pause", || async { gauge(&process, "dynwatch_lease_paused").await == 1.0 }).await?)
}
