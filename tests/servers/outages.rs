//! API server restarts and aggregated APIs. Each test has a cluster of its own.

use crate::support::*;

fn route(name: &str) -> Value {
    routes().object("default", name)
}

fn routes() -> Crd {
    Crd::new("route.openshift.io", "Route", "routes")
}

fn watch(manager: &Manager, kind: &str) -> Dynamic {
    manager.watch(Watch::dynamic(kind.parse().unwrap())).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn restarts_give_no_false_verdict_to_running_or_starting_managers() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    // Many CRDs widen the window in which discovery is incomplete.
    let filler: Vec<Crd> = (0..40).map(|number| crd(&format!("g{number}.test"), "Filler")).collect();
    futures::future::try_join_all(filler.iter().map(|crd| cluster.apply(crd))).await?;
    let widgets = crd("z.test", "Widget");
    cluster.install(&widgets).await?;
    let _backend = cluster.aggregate(&routes()).await?;
    let user = cluster.user("default", "operator").await?;
    for resource in ["widgets.z.test", "routes.route.openshift.io", "deployments.apps"] {
        user.grant(None, resource, READ).await?;
    }
    cluster.apply(&widgets.object("default", "a")).await?;
    cluster.apply(&route("a")).await?;

    let mut followed = Vec::new();
    let mut start_managers = || {
        [operator.clone(), user.config()].map(|config| {
            let manager =
                builder(config).poll_interval(std::time::Duration::from_millis(20)).build().unwrap();
            for kind in ["z.test/v1/Widget", "Route.route.openshift.io", "apps/v1/Deployment"] {
                let watch = watch(&manager, kind);
                followed.push((states(&watch), Journal::of(&manager, Controller::new(kind, &watch)), watch));
            }
            run(&manager)
        })
    };
    let mut running = vec![start_managers()];
    for how in [Stop::Kill, Stop::Graceful, Stop::Kill] {
        cluster.stop_api_server(how).await?;
        running.push(start_managers());
        cluster.start_api_server().await?;
    }
    cluster.apply(&widgets.object("default", "b")).await?;
    for (seen, journal, watch) in &followed {
        let expected: &[&str] = match watch.kind().name() {
            "Widget" => &["a", "b"],
            "Route" => &["a"],
            _ => &[],
        };
        tokio::try_join!(holds(watch, expected), reach(watch, State::Ready))?;
        assert!(
            !seen.so_far().contains(&State::Absent) && journal.deletions().is_empty(),
            "{watch:?}: {seen:?}"
        );
    }
    assert!(followed.iter().any(|(seen, ..)| seen.so_far().contains(&State::Stale)));
    Ok(())
}

#[tokio::test]
async fn an_aggregated_api_comes_fails_recovers_and_goes() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    let delay = std::time::Duration::from_secs(4);
    let manager = builder(operator.clone()).verdict_delay(delay).build()?;
    let routes_watch = watch(&manager, "route.openshift.io/v1/Route");
    let journal = Journal::of(&manager, Controller::new("routes", &routes_watch));
    let _running = run(&manager);
    reach(&routes_watch, State::Absent).await?;
    let mut backend = cluster.aggregate(&routes()).await?;
    journal.again("a", cluster.apply(&route("a"))).await?;

    let seen = states(&routes_watch);
    backend.stop().await;
    reach(&routes_watch, State::Stale).await?;
    let is_down = |service: &Value| condition(service, "Available")["status"] == "False";
    cluster.patch(&backend.api_service(), json!({"metadata": {"labels": {"checked": "now"}}})).await?;
    cluster.wait_for(&backend.api_service(), is_down).await?;
    let late = crate::support::manager(operator.clone());
    let (late_watch, _late_running) = (watch(&late, "route.openshift.io/v1/Route"), run(&late));
    assert!(reach(&late_watch, State::Failing).await?.message().contains("503"));
    assert_eq!(names(&routes_watch).unwrap(), ["a"]);

    backend.start().await?;
    journal.again("b", cluster.apply(&route("b"))).await?;
    holds(&late_watch, &["a", "b"]).await?;
    assert!(!seen.so_far().contains(&State::Absent) && journal.deletions().is_empty());

    // The server leaves the watch open, so it has to be ended from our side.
    let began = std::time::Instant::now();
    cluster.delete(&backend.api_service()).await?;
    says(&routes_watch, State::Stale, "its objects were not deleted").await?;
    reach(&routes_watch, State::Absent).await?;
    assert!(began.elapsed() >= delay);
    Ok(eventually("the backend's watches to end", || async {
        cluster
            .open_watches(&Crd::new("route-openshift-io.aggregated.test", "Route", "routes"))
            .await
            .unwrap()
            == 0
    })
    .await?)
}

#[tokio::test]
async fn an_api_service_without_a_backend_affects_only_its_own_kinds() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    let service = json!({"namespace": "default", "name": "missing"});
    let spec = json!({"group": "dead.test", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 10, "service": service});
    cluster.apply(&json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.dead.test"}, "spec": spec})).await?;
    let manager = manager(operator.clone());
    let (dead, widgets) = (watch(&manager, "dead.test/v1/Thing"), watch(&manager, "live.test/v1/Widget"));
    let all = manager.watch_set(KindSelector::category("all")?, Watch::metadata)?;
    let _running = run(&manager);
    assert!(reach(&dead, State::Failing).await?.message().contains("503"));
    reach(&widgets, State::Absent).await?;
    cluster.install(&crd("live.test", "Widget")).await?;
    reach(&widgets, State::Ready).await?;
    until("the category", || {
        all.members().is_ok_and(|members| members.iter().any(|member| member.kind().name() == "Pod"))
    })
    .await
}
