//! The manager's own connections. Most other tests go over HTTP/2 as well.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::try_join_all;
use kube::Api;
use tokio::{
    io::{AsyncWriteExt, copy, copy_bidirectional, sink},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig};

use crate::support::*;

/// The scene's own namespace comes last, in the order in which lanes start too.
fn many_namespaces(scene: &Scene, count: usize) -> Watch<ConfigMap> {
    Watch::typed().namespaces((1..count).map(|number| format!("a{number}")).chain([scene.ns.clone()]))
}

fn connections_of(proxy: &Proxy, matches: impl Fn(&Request) -> bool) -> BTreeSet<usize> {
    proxy.requests().iter().filter(|request| matches(request)).map(Request::connection).collect()
}

#[tokio::test]
async fn watches_share_connections_apart_from_lists_and_the_lease() -> Result<()> {
    let scene = Scene::new().await?;
    let proxy = Proxy::start_http2(scene.config()).await?;
    let manager =
        builder(proxy.config()).leader_election(LeaderElection::new().namespace(&scene.ns)).build()?;
    let maps = manager.watch(many_namespaces(&scene, 250))?;
    let running = run(&manager);
    reach(&maps, State::Ready).await?;
    scene.create("ConfigMap", "a").await?;
    holds(&maps, &["a"]).await?;
    until("the Lease", || manager.is_leader()).await?;

    let watches = connections_of(&proxy, Request::is_watch);
    let lists = connections_of(&proxy, lists_of("configmaps"));
    let renewals = connections_of(&proxy, |request| about("leases")(request) && request.is_write());
    assert_eq!((watches.len(), renewals.len()), (3, 1));
    assert!(watches.is_disjoint(&lists) && renewals.is_disjoint(&(&watches | &lists)));
    until("spare connections to close", || proxy.connections() == 6).await?;

    // Exec and port-forward take over a connection, which only HTTP/1.1 allows.
    let (api, options) = (Api::<ConfigMap>::namespaced(manager.client(), "users"), Default::default());
    let open = try_join_all([(); 3].map(|()| api.watch(&options, "0"))).await?;
    assert_eq!(connections_of(&proxy, about("users")).len(), 3);
    drop((open, api, manager));
    running.stop().await?;
    until("no connection to be left", || proxy.connections() == 0).await
}

#[tokio::test]
async fn pings_find_a_dead_connection() -> Result<()> {
    let (scene, day) = (Scene::new().await?, Duration::from_secs(86400));
    let proxy = Proxy::start_http2(scene.config()).await?;
    let manager = builder(proxy.config()).watch_timeout(day).request_timeout(day).build()?;
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    reach(&maps, State::Ready).await?;
    let seen = states(&maps);
    proxy.black_hole();
    scene.create("ConfigMap", "a").await?;
    within(Duration::from_secs(120), "the object", || async {
        names(&maps).is_some_and(|names| names == ["a"])
    })
    .await?;
    assert!(seen.so_far().contains(&State::Stale));
    Ok(())
}

/// As does a server that has lost etcd, and that a balancer no longer picks.
#[tokio::test]
async fn a_connection_that_answers_only_pings_is_left() -> Result<()> {
    let scene = Scene::new().await?;
    let proxy = Proxy::start_http2(scene.config()).await?;
    let limit = Duration::from_secs(3);
    let manager = builder(proxy.config()).watch_timeout(limit).request_timeout(limit).build()?;
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    reach(&maps, State::Ready).await?;
    let so_far = connections_of(&proxy, |_| true);
    let _stuck = proxy.inject(Fault::stall(), move |request| so_far.contains(&request.connection()));
    scene.create("ConfigMap", "a").await?;
    holds(&maps, &["a"]).await
}

/// As when only the watches' connection, or the lists', leads to a server that lags.
#[tokio::test]
async fn a_connection_that_alone_denies_a_kind_is_left() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    for (code, denies_watches) in [(404, true), (404, false), (403, true), (403, false)] {
        let (manager, proxy) = scene.proxied().await?;
        let (maps, _running) = (scene.config_maps(&manager), run(&manager));
        reach(&maps, State::Ready).await?;
        let lagging = connections_of(&proxy, |request| {
            about("configmaps")(request) && request.is_watch() == denies_watches
        });
        let _lag = proxy.inject(Fault::status(code, "unknown"), move |request| {
            about("widgets")(request) && lagging.contains(&request.connection())
        });
        reach(&scene.watch(&manager, "Widget"), State::Ready).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_low_limit_on_streams_and_goaways_cost_no_request() -> Result<()> {
    let flags = ["--http2-max-streams-per-connection=8", "--goaway-chance=0.02"];
    let cluster = Cluster::builder().api_server_args(&flags).start().await?;
    let (user, crd) = (cluster.user("default", "operator").await?, crd("goaway.test", "App"));
    user.grant(None, "*.*", OPERATE).await?;
    cluster.install(&crd).await?;
    let manager = builder(user.config()).request_timeout(Duration::from_secs(86400)).build()?;
    let namespaces = (0..30).map(|number| format!("a{number}")).chain(["default".into()]);
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces(namespaces))?;
    let (apps, children) = (manager.watch(Watch::dynamic("goaway.test/v1/App".parse()?))?, maps.clone());
    let journal = add(&manager, Controller::new("apps", &apps).owns(&maps), move |_, cx| {
        let maps = children.clone();
        async move {
            try_join_all((0..500).map(|number| cx.apply(&maps, named(&format!("c{number}"))).into_future()))
                .await?;
            Ok(Action::done())
        }
    });
    let _running = run(&manager);
    reach(&maps, State::Ready).await?;
    cluster.apply(&crd.object("default", "a")).await?;
    until("a pass", || journal.passes("a") > 0).await?;
    assert_eq!(journal.calls()[0].error, None);
    Ok(())
}

/// Leads to the server, but closes the first `count` connections as soon as TLS has agreed on HTTP/2.
async fn hanging_up(mut config: Config, count: usize) -> Result<Config> {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let key = identity.signing_key.serialize_der().try_into().map_err(anyhow::Error::msg)?;
    #[allow(deprecated, reason = "ring is the one provider that is linked")]
    let mut tls =
        ServerConfig::builder().with_no_client_auth().with_single_cert(vec![identity.cert.into()], key)?;
    tls.alpn_protocols = vec!["h2".into()];
    let (tls, listener) = (TlsAcceptor::from(Arc::new(tls)), TcpListener::bind("127.0.0.1:0").await?);
    let server = config.cluster_url.authority().unwrap().to_string();
    (config.cluster_url, config.accept_invalid_certs) =
        (format!("https://{}", listener.local_addr()?).parse()?, true);
    tokio::spawn(async move {
        for number in 0.. {
            let (Ok((mut client, _)), tls, server) = (listener.accept().await, tls.clone(), server.clone())
            else {
                return;
            };
            tokio::spawn(async move {
                if number >= count {
                    return copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?)
                        .await
                        .map(drop);
                }
                let mut client = tls.accept(client).await?;
                client.shutdown().await?;
                // Unread data would turn the close into a reset.
                copy(&mut client, &mut sink()).await.map(drop)
            });
        }
    });
    Ok(config)
}

#[tokio::test]
async fn a_connection_that_is_closed_before_its_use_costs_no_request_unless_all_are() -> Result<()> {
    let scene = Scene::new().await?;
    let manager = manager(hanging_up(scene.config(), 4).await?);
    let maps = scene.config_maps(&manager);
    let (seen, _running) = (states(&maps), run(&manager));
    reach(&maps, State::Ready).await?;
    assert!(!seen.so_far().contains(&State::Failing), "{seen:?}");

    let manager = self::manager(hanging_up(scene.config(), usize::MAX).await?);
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    let failing = reach(&maps, State::Failing).await?.to_string();
    assert!(failing.contains("the server has closed the connection"), "{failing}");
    Ok(())
}

#[tokio::test]
async fn a_server_without_http2_is_used_all_the_same() -> Result<()> {
    let (cluster, _) = cluster_with_operator().await?;
    let crd = crd("old.test", "Widget");
    // The backend of an aggregated API offers nothing by ALPN.
    let backend = cluster.aggregate(&crd).await?;
    let url = format!("https://127.0.0.1:{}", backend.api_service()["spec"]["service"]["port"]);
    let mut config = cluster.config();
    (config.cluster_url, config.accept_invalid_certs) = (url.parse()?, true);
    let manager = manager(config);
    let widgets = manager.watch(Watch::dynamic("old.test/v1/Widget".parse()?))?;
    let _running = run(&manager);
    reach(&widgets, State::Ready).await?;
    cluster.apply(&crd.object("default", "a")).await?;
    holds(&widgets, &["a"]).await?;
    assert_eq!(logged(&["does not offer HTTP/2"]).len(), 1);
    Ok(())
}

#[tokio::test]
async fn the_servers_name_and_impersonation_are_as_configured() -> Result<()> {
    let scene = Scene::new().await?;
    let named = |name: &str| {
        let mut config = scene.cluster.config();
        config.tls_server_name = Some(name.into());
        config
    };
    let mut impersonating = named("localhost");
    impersonating.auth_info.impersonate = Some("nobody".into());
    for (config, state, cause) in
        [(impersonating, State::Forbidden, "nobody"), (named("other.test"), State::Failing, "certificate")]
    {
        let manager = manager(config);
        let (maps, _running) = (scene.config_maps(&manager), run(&manager));
        says(&maps, state, cause).await?;
    }
    Ok(())
}
