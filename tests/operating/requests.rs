//! No needless request, and limits on those that are needed.

use std::time::Duration;

use dynwatch_examples::webapp::{WebApp, WebApps};
use futures::{StreamExt, TryStreamExt};
use kube::CustomResourceExt;

use crate::{
    children::{
        apply::Rig,
        fields::{deployment, want},
    },
    examples::webapp::{app, child},
    support::*,
};

fn passes(manager: &Manager) -> f64 {
    metric(&manager.metrics(), "controller_runtime_reconcile_time_seconds_count", &[]).unwrap()
}

async fn idle(manager: &Manager, proxy: &Proxy) -> Result<()> {
    loop {
        let before = passes(manager);
        polls(proxy, 3).await?;
        if passes(manager) == before
            && metric(&manager.metrics(), "controller_runtime_active_workers", &[]) == Some(0.0)
        {
            return Ok(());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn three_hundred_web_apps_cost_a_request_per_child_and_then_nothing() -> Result<()> {
    const APPS: usize = 300;
    let (cluster, operator) = cluster_with_operator().await?;
    cluster.install(&WebApp::crd()).await?;
    let apps = Vec::from_iter((0..APPS).map(|number| app("default", &format!("a{number}"))));
    futures::stream::iter(&apps)
        .map(|app| cluster.apply(app))
        .buffer_unordered(8)
        .try_collect::<Vec<_>>()
        .await?;
    let proxy = Proxy::start_http2(operator).await?;
    let start = |identity: &str| {
        let manager =
            builder(proxy.config()).leader_election(LeaderElection::new().identity(identity)).build()?;
        WebApps::add(&manager, None)?;
        anyhow::Ok((run(&manager), manager))
    };
    let settles = async |manager: &Manager| {
        within(Duration::from_secs(180), "a pass over each", || async { passes(manager) >= APPS as f64 })
            .await?;
        idle(manager, &proxy).await
    };
    // Requests about single objects: those for children, and the others.
    let counts = || {
        let is_single =
            |request: &Request| request.path().contains("/namespaces/default/") && !about("leases")(request);
        [false, true]
            .map(|for_app| proxy.count(|request| is_single(request) && about("webapps")(request) == for_app))
    };

    let (first, manager) = start("first")?;
    settles(&manager).await?;
    let created = counts();
    assert_eq!(created, [3 * APPS, APPS]);

    let (second, standby) = start("second")?;
    until("the standby", || standby.check_ready().is_ok()).await?;
    first.stop().await?;
    settles(&standby).await?;
    second.stop().await?;
    let (_third, manager) = start("third")?;
    settles(&manager).await?;
    assert_eq!(counts(), created, "after a failover and a restart");

    let before = passes(&manager);
    for number in 0..10 {
        let deployment = child("apps/v1", "Deployment", "default", &format!("a{number}"));
        for count in 1..=8 {
            cluster.patch_status(&deployment, json!({"collisionCount": count})).await?;
        }
        cluster.patch(&deployment, json!({"metadata": {"labels": {"theirs": "x"}}})).await?;
    }
    until("their events", || {
        metric(&manager.metrics(), "dynwatch_ignored_events_total", &["unread"]) == Some(90.0)
    })
    .await?;
    idle(&manager, &proxy).await?;
    assert_eq!((counts(), passes(&manager)), (created, before), "after changes that leave our fields alone");

    // The selector is one value for the server, so this is drift inside an atomic map.
    let service = child("v1", "Service", "default", "a0");
    cluster.patch(&service, json!({"spec": {"selector": {"drift": "x"}}})).await?;
    cluster.wait_for(&service, |service| service["spec"]["selector"]["drift"].is_null()).await?;
    idle(&manager, &proxy).await?;
    assert_eq!(counts(), [created[0] + 1, created[1]]);
    Ok(())
}

#[tokio::test]
async fn a_value_that_the_server_normalises_is_applied_once_also_through_a_watch_of_metadata() -> Result<()> {
    for metadata_only in [false, true] {
        let mut rig = Rig::new().await?;
        let mut body = deployment(&rig, json!({}));
        body["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "2000m"}});
        for start in [1, 2] {
            rig.renew();
            let (metadata, wanted) = (
                Watch::metadata("apps/v1/Deployment".parse()?).namespaces([&rig.scene.ns]),
                Partial::new(body.clone()),
            );
            rig.set_spec(json!({"children": [body]})).await?;
            let journal = if metadata_only {
                let deployments = rig.manager.watch(metadata)?;
                add(&rig.manager, Controller::new("apps", &rig.apps).owns(&deployments), move |_, cx| {
                    let apply = cx.apply(&deployments, wanted.clone());
                    async { Ok(apply.await.map(|_| Action::done())?) }
                })
            } else {
                rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?
            };
            let running = run(&rig.manager);
            rig.poke(&journal).await?;
            rig.heard(&journal, rig.scene.cluster.patch_status(&body, json!({"collisionCount": start})))
                .await?;
            rig.poke(&journal).await?;
            assert_eq!(rig.writes(), 1);
            running.stop().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn an_apply_that_keeps_meeting_status_writes_fails_no_pass() -> Result<()> {
    let rig = Rig::new().await?;
    let (journal, _running) =
        (rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?, run(&rig.manager));
    let stored = want(&rig, &deployment(&rig, json!({})), exists).await?;
    rig.idle().await?;
    let (scaled, held) =
        (deployment(&rig, json!({"replicas": 3})), rig.proxy.inject(Fault::stall(), Request::is_write));
    rig.set_spec(json!({"children": [scaled]})).await?;
    until("the first try", || rig.writes() == 2).await?;
    rig.scene.cluster.patch_status(&stored, json!({"collisionCount": 1})).await?;
    // Each later answer is late, so the status has changed again by the next request.
    let _slow = rig.proxy.inject(Fault::delay(POLL * 2), about("deployments"));
    drop(held);
    let churn = async {
        for count in 2.. {
            rig.scene.cluster.patch_status(&stored, json!({"collisionCount": count})).await?;
        }
        anyhow::Ok(Value::Null)
    };
    tokio::select! {
        failed = churn => failed?,
        scaled = rig.scene.cluster.wait_for(&scaled, |now| now["spec"]["replicas"] == 3) => scaled?,
    };
    assert!(
        rig.writes() > 2 && journal.calls().iter().all(|call| call.error.is_none()),
        "{:?}",
        journal.calls()
    );
    Ok(())
}

#[tokio::test]
async fn a_worlds_writes_go_side_by_side_within_its_concurrency() -> Result<()> {
    let rig = Rig::new().await?;
    let names = ["b", "c", "d", "e", "f"];
    futures::future::try_join_all(names.map(|name| rig.scene.create("App", name))).await?;
    let (apps, maps) = (rig.apps.clone(), rig.maps.clone());
    rig.manager.add_world(
        WorldController::new("apps").reports_on(&apps).owns(&maps).concurrency(4),
        move |world: World| {
            let mut applies = Vec::new();
            for app in world.entries(&apps).unwrap() {
                let cx = world.context(&app).unwrap();
                applies.extend(
                    app.labels().is_empty().then(|| cx.apply(&maps, named(app.name())).into_future()),
                );
                cx.set_status(json!({"seen": true}));
                world.prune(&maps, &app).unwrap();
            }
            async { Ok(futures::future::try_join_all(applies).await.map(drop)?) }
        },
    )?;
    let sorts: [fn(&Request) -> bool; 3] = [
        |request| request.method() == "PATCH" && about("configmaps")(request),
        |request| request.method() == "PATCH" && about("status")(request),
        |request| request.method() == "DELETE",
    ];
    let (holds_back, _running) =
        (sorts.map(|sort| rig.proxy.inject(Fault::stall(), sort)), run(&rig.manager));
    for (number, (sort, held)) in sorts.into_iter().zip(holds_back).enumerate() {
        if number == 2 {
            // Their events come together, so that one pass sees all of these edits.
            let busy = rig.proxy.inject(Fault::stall(), watches_of("apps"));
            rig.scene.until("App", "f", |app| exists(&app["status"])).await?;
            for name in names {
                rig.scene.patch("App", name, json!({"metadata": {"labels": {"childless": "yes"}}})).await?;
            }
            drop(busy);
        }
        until("four at once", || rig.proxy.count(sort) >= 4).await?;
        polls(&rig.proxy, 2).await?;
        assert_eq!(rig.proxy.count(sort), 4);
        drop(held);
    }
    holds(&rig.maps, &["a"]).await
}

#[tokio::test]
async fn the_write_rate_holds_and_the_lease_never_waits_for_it() -> Result<()> {
    let mut rig = Rig::new().await?;
    let [lease, renew, retry] = [3000, 2000, 200].map(Duration::from_millis);
    let election = LeaderElection::new().namespace(&rig.scene.ns).timing(lease, renew, retry);
    rig.manager = builder(rig.proxy.config()).leader_election(election).write_rate(2, 3).build()?;
    (rig.apps, rig.maps) = (rig.scene.watch(&rig.manager, "App"), rig.scene.config_maps(&rig.manager));
    let began = std::time::Instant::now();
    let journal = rig.add(async |_, cx, maps| {
        futures::future::try_join_all(
            (0..11).map(|number| cx.apply(&maps, named(&format!("c{number}"))).into_future()),
        )
        .await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let applies = Vec::from_iter(
        rig.proxy.requests().into_iter().filter(|request| request.is_write() && about("configmaps")(request)),
    );
    for (number, apply) in (0u32..).zip(&applies) {
        assert!(apply.received() - began >= Duration::from_millis(500) * number.saturating_sub(2));
    }
    assert_eq!((applies.len(), journal.calls()[0].error.clone()), (11, None));
    let is_meanwhile =
        |request: &Request| (applies[3].received()..applies[10].received()).contains(&request.received());
    assert!(rig.proxy.count(|request| request.method() == "PUT" && is_meanwhile(request)) > 7);
    assert!(
        builder(rig.proxy.config())
            .write_rate(0, 1)
            .build()
            .unwrap_err()
            .to_string()
            .contains("more than zero")
    );
    Ok(())
}
