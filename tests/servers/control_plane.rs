//! Servers that lag, start or are restored. Each test has a cluster of its own, and an operator with rights on CRDs
//! beside one without.

use std::time::Duration;

use hyper_util::client::legacy::connect::HttpInfo;

use crate::support::*;

const GROUP: &str = "plane.test";

/// Each has a namespace of its own, named as here.
const OPERATORS: [&str; 2] = ["with-crds", "without-crds"];

async fn operators(cluster: &Cluster) -> Result<Vec<(&'static str, Config)>> {
    let mut configs = Vec::new();
    for name in OPERATORS {
        cluster.create_namespace(name).await?;
        let user = cluster.user(name, "operator").await?;
        user.grant(None, &format!("*.{GROUP}"), OPERATE).await?;
        user.grant(None, "configmaps", OPERATE).await?;
        if name == OPERATORS[0] {
            user.grant(None, CRDS, READ).await?;
        }
        configs.push((name, user.config()));
    }
    Ok(configs)
}

fn describe(kind: &str, namespace: &str) -> Watch<DynamicObject> {
    Watch::dynamic(format!("{GROUP}/v1/{kind}").parse().unwrap()).namespaces([namespace])
}

/// Gives each App a ConfigMap for each Gateway, and prunes the others.
fn mirror_gateways(manager: &Manager, namespace: &str, gateways: &Dynamic) -> Result<Journal> {
    let (apps, maps) = (
        manager.watch(describe("App", namespace))?,
        manager.watch(Watch::<ConfigMap>::typed().namespaces([namespace]))?,
    );
    let (controller, gateways) = (Controller::new("apps", &apps).owns(&maps), gateways.clone());
    let controller = controller.watches(&gateways, |gateway| [Key::new(gateway.namespace(), "app")]);
    Ok(add(manager, controller, move |_, cx| {
        let (maps, gateways) = (maps.clone(), gateways.clone());
        async move {
            for gateway in cx.needs(&gateways)?.iter().flat_map(Cache::entries) {
                cx.apply(&maps, named(&format!("{}-{}", cx.key().name(), gateway.name()))).await?;
            }
            cx.set_condition(cx.dependencies_condition());
            cx.set_condition(cx.children()?.ready_condition());
            Ok(Action::done().prune())
        }
    }))
}

/// `LAG_ROUNDS` repeats it. Even rounds move all connections to the lagging server, and odd ones share them.
#[tokio::test(flavor = "multi_thread")]
async fn a_lagging_server_makes_watches_stale_and_gets_nothing_deleted() -> Result<()> {
    let rounds = std::env::var("LAG_ROUNDS").map_or(Ok(2), |text| text.trim().parse())?;
    let cluster = Cluster::start().await?;
    let (second, configs) = (cluster.add_api_server().await?, operators(&cluster).await?);
    cluster.install(&crd(GROUP, "App")).await?;
    // Without the delay, proof alone protects the objects.
    let start = |config| {
        builder(config).verdict_delay(Duration::ZERO).request_timeout(Duration::from_secs(5)).build()
    };
    let mut rigs = Vec::new();
    for (namespace, config) in configs {
        cluster.apply(&crd(GROUP, "App").object(namespace, "app")).await?;
        let balancer = Balancer::start(config).await?;
        let manager = start(balancer.config())?;
        let watches =
            [manager.watch(describe("Gateway", namespace))?, manager.watch(describe("Empty", namespace))?];
        mirror_gateways(&manager, namespace, &watches[0])?;
        let journal = Journal::of(&manager, Controller::new("gateways", &watches[0]));
        rigs.push((namespace, balancer, watches, journal, run(&manager)));
    }
    let all_watches = || rigs.iter().flat_map(|rig| &rig.2);
    let all_reach =
        |state| futures::future::try_join_all(all_watches().map(move |watch| reach(watch, state)));
    let send_to = |servers: &[Config]| {
        rigs.iter().try_for_each(|rig| rig.1.route(servers.to_vec()).map(|()| rig.1.cut()))
    };
    let is_doubted = |watch: &Dynamic| watch.availability().message().contains("is not known to be gone: ");

    for round in 0..rounds {
        send_to(&[cluster.config()])?;
        all_reach(State::Absent).await?;
        let has_caught_up = || async {
            let listed = kube::Client::try_from(second.config())
                .unwrap()
                .list_api_group_resources(&format!("{GROUP}/v1"))
                .await;
            listed.is_ok_and(|listed| listed.resources.iter().all(|resource| resource.kind == "App"))
        };
        eventually("the second server", has_caught_up).await?;
        let (lag, mut children) = (second.hold_etcd(), Vec::new());
        cluster.install(&crd(GROUP, "Gateway")).await?;
        cluster.install(&crd(GROUP, "Empty")).await?;
        for namespace in OPERATORS {
            cluster.apply(&crd(GROUP, "Gateway").object(namespace, "web")).await?;
            children.push(cluster.wait_for(&config_map(namespace, "app-web"), exists).await?);
        }
        all_reach(State::Ready).await?;
        let seen = Vec::from_iter(all_watches().map(states));

        if round % 2 == 0 {
            send_to(&[second.config()])?;
            let is_over = |watch| is_doubted(watch) || watch.availability().state() == State::Absent;
            until("the evidence", || all_watches().all(is_over)).await?;
            for (namespace, balancer, ..) in &rigs {
                let late = start(balancer.config())?;
                let (gateways, _running) = (late.watch(describe("Gateway", namespace))?, run(&late));
                says(&gateways, State::Probing, "not believed yet: /readyz").await?;
            }
        } else {
            for _ in 0..4 {
                let before = Vec::from_iter(seen.iter().map(|seen| seen.so_far().len()));
                send_to(&[second.config(), cluster.config()])?;
                let is_over = |(number, watch): (usize, &Dynamic)| {
                    is_doubted(watch)
                        || seen[number].so_far()[before[number]..].iter().any(|state| *state != State::Stale)
                };
                until("each watch to meet a server", || all_watches().enumerate().all(is_over)).await?;
            }
        }
        drop(lag);
        all_reach(State::Ready).await?;
        for seen in &seen {
            assert!(
                seen.so_far().iter().all(|state| matches!(state, State::Ready | State::Stale)),
                "{seen:?}"
            );
        }
        for (rig, child) in rigs.iter().zip(children) {
            assert_eq!((rig.3.deletions().len(), cluster.get(&child).await?), (round, Some(child)));
        }
        println!("round {round} passed");

        cluster.uninstall(&crd(GROUP, "Gateway")).await?;
        cluster.uninstall(&crd(GROUP, "Empty")).await?;
        for rig in &rigs {
            cluster.wait_for(&config_map(rig.0, "app-web"), Value::is_null).await?;
            until("the real deletion", || rig.3.deletions().len() == round + 1).await?;
        }
    }
    Ok(())
}

/// Without this, `/readyz` from one server would vouch for another.
#[tokio::test]
async fn kubes_client_tells_which_connection_an_answer_came_on() -> Result<()> {
    let config = Scene::new().await?.config();
    let connection = async || {
        let answer = kube::Client::try_from(config.clone())?
            .send(http::Request::get("/readyz").body(vec![].into())?)
            .await?;
        anyhow::Ok((answer.extensions().get::<HttpInfo>().map(HttpInfo::local_addr), answer))
    };
    let (first, second) = (connection().await?, connection().await?);
    assert!(first.0.is_some() && first.0 != second.0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_causes_no_pass_no_write_and_few_log_lines() -> Result<()> {
    let (cluster, mut rigs) = (Cluster::start().await?, Vec::new());
    for kind in ["App", "Gateway", "Spread"] {
        cluster.install(&crd(GROUP, kind)).await?;
    }
    for (namespace, config) in operators(&cluster).await? {
        cluster.apply(&crd(GROUP, "Gateway").object(namespace, "web")).await?;
        let apps =
            Vec::from_iter((0..50).map(|number| crd(GROUP, "App").object(namespace, &format!("a{number}"))));
        futures::future::try_join_all(apps.iter().map(|app| cluster.apply(app))).await?;
        let proxy = Proxy::start_http2(config).await?;
        let manager = manager(proxy.config());
        let gateways = manager.watch(describe("Gateway", namespace))?;
        let journal = mirror_gateways(&manager, namespace, &gateways)?;
        // With so many lanes, some are sure to ask in the moment in which a starting server forbids everything.
        let spread = manager
            .watch(describe("Spread", namespace).namespaces((0..100).map(|number| format!("n{number}"))))?;
        let absent = manager.watch(describe("Absent", namespace))?;
        let bystander =
            Journal::of(&manager, Controller::new("bystander", &gateways).uses(&spread).uses(&absent));
        let running = run(&manager);
        for app in &apps {
            cluster.wait_for(app, |app| condition(app, "Ready")["status"] == "True").await?;
        }
        tokio::try_join!(reach(&spread, State::Ready), reach(&absent, State::Absent))?;
        rigs.push((manager, proxy, [journal, bystander], [gateways, spread, absent], running));
    }
    let done = || {
        let of = |rig: &(_, Proxy, [Journal; 2], _, _)| {
            (rig.1.count(Request::is_write), rig.2.each_ref().map(|journal| journal.calls().len()))
        };
        Vec::from_iter(rigs.iter().map(of))
    };
    polls(&rigs[1].1, 5).await?;
    let (before, seen) = (done(), Vec::from_iter(rigs.iter().flat_map(|rig| &rig.3).map(states)));

    cluster.restart_api_server(Stop::Kill).await?;
    let is_back = |status: &WatchStatus| matches!(status.state(), State::Ready | State::Absent);
    until("all to be back", || rigs.iter().all(|rig| rig.0.watch_statuses().iter().all(is_back))).await?;
    polls(&rigs[0].1, 5).await?;
    assert_eq!(done(), before);
    let (outage, none) = (vec![State::Ready, State::Stale, State::Ready], vec![State::Absent]);
    for (seen, expected) in seen.iter().zip([&outage, &outage, &none].repeat(2)) {
        assert!(
            seen.so_far().starts_with(expected) && seen.so_far().iter().all(|state| expected.contains(state)),
            "{seen:?}"
        );
    }
    until("the summary", || {
        logged(&["more watches or namespaces became Stale", "plane.test/v1/Spread"]).len() >= 2
    })
    .await?;
    let lines = logged(&["plane.test/v1/Spread", "Stale"]).len();
    assert!(lines <= 2 * 12, "{lines} lines");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_restore_the_caches_equal_the_server() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (configs, widgets) = (operators(&cluster).await?, crd(GROUP, "Widget"));
    cluster.install(&widgets).await?;
    let both = |name: &str, value: &str| {
        [config_map("default", name), widgets.object("default", name)]
            .map(|object| merged(object, json!({"data": {"v": value}})))
    };
    for object in [both("changed", "old"), both("lost-1", ""), both("lost-2", "")].concat() {
        cluster.apply(&object).await?;
    }
    let revision = async |number: u32| {
        let stored = cluster
            .apply(&merged(config_map("kube-public", "filler"), json!({"data": {"n": number.to_string()}})))
            .await?;
        anyhow::Ok(stored["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>()?)
    };
    let copy = cluster.save_etcd()?;
    // The restored server must start below the watches' revision, or it would refuse them by itself.
    for number in 0..100 {
        revision(number).await?;
    }
    for object in [both("changed", "new"), both("ghost", "")].concat() {
        cluster.apply(&object).await?;
    }
    for object in [both("lost-1", ""), both("lost-2", "")].concat() {
        cluster.delete(&object).await?;
    }

    let (mut rigs, mut outages) = (Vec::new(), Vec::new());
    for (_, config) in configs {
        for fault in [Fault::status(503, "no backend"), Fault::stall()] {
            let proxy = Proxy::start_http2(config.clone()).await?;
            let manager = manager(proxy.config());
            let maps = manager.watch(Watch::dynamic("v1/ConfigMap".parse()?).namespaces(["default"]))?;
            let (watches, running) = ([maps, manager.watch(describe("Widget", "default"))?], run(&manager));
            futures::future::try_join_all(watches.iter().map(|watch| holds(watch, &["changed", "ghost"])))
                .await?;
            rigs.push((proxy, watches, running, fault));
        }
    }
    for (proxy, .., fault) in &rigs {
        outages.push(proxy.inject(fault.clone(), |_| true));
        proxy.cut();
    }
    let reached = revision(0).await?;
    cluster.restore_etcd(&copy).await?;
    for number in 1.. {
        if revision(number).await? > reached {
            break;
        }
    }
    drop(outages);

    for watch in rigs.iter().flat_map(|rig| &rig.1) {
        holds(watch, &["changed", "lost-1", "lost-2"]).await?;
        assert_eq!(watch.get("default", "changed")?.unwrap().data["data"]["v"], "old");
    }
    Ok(())
}
