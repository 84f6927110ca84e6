//! `explore`, on the example operator and on operators with planted faults.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use dynwatch_examples::webapp::{NAME, WebApp, WebApps};
use dynwatch_testkit::{Error as KitError, Exploration, ExplorationReport};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::CustomResourceExt;

use crate::{
    examples::webapp::{app, certificates, child, routes},
    support::*,
};

const GROUP: &str = "explore.test";
/// Longer than the default, since other tests keep the machine busy.
const QUIET: Duration = Duration::from_secs(1);

fn widget(fields: Value) -> Value {
    merged(crd(GROUP, "Widget").object("default", "a"), fields)
}

/// Runs a controller of Widgets that owns the objects of one other watch.
async fn operate<K: Decodable, F: Future<Output = Result<Action, Failure>> + Send>(
    config: impl Reach,
    owned: Watch<K>,
    pass: impl Fn(Arc<DynamicObject>, Cx, Handle<K>) -> F + Send + Sync + 'static,
) -> Result<()> {
    let manager = builder(config).build()?;
    let widgets = manager.watch(Watch::dynamic(format!("{GROUP}/v1/Widget").parse()?))?;
    let owned = manager.watch(owned.namespaces(["default"]))?;
    manager.add_fn(Controller::new("widgets", &widgets).owns(&owned), owned, pass)?;
    Ok(manager.run(std::future::pending::<()>()).await?)
}

/// The report of an exploration that must find something.
async fn findings(exploration: Exploration<'_>) -> Result<ExplorationReport> {
    match exploration.quiet(QUIET).patience(Duration::from_secs(5)).run().await {
        Err(KitError::Differs(report)) => Ok(report),
        other => anyhow::bail!("no difference: {other:?}"),
    }
}

fn lines(report: &ExplorationReport) -> Vec<String> {
    let of_trial = |(trial, lines): (&str, &[String])| {
        Vec::from_iter(lines.iter().map(|line| format!("{trial}: {line}")))
    };
    report.differences().flat_map(of_trial).collect()
}

/// With its CRD and both optional ones installed, and its derived role.
async fn webapp_account(cluster: &Cluster) -> Result<User> {
    for crd in [json!(routes()), json!(certificates()), json!(WebApp::crd())] {
        cluster.install(&crd).await?;
    }
    let offline = Manager::offline("default", NAME).leader_election(LeaderElection::new()).build()?;
    WebApps::add(&offline, None)?;
    for manifest in offline.rbac(Rbac::new("default", NAME))? {
        cluster.apply(&manifest).await?;
    }
    Ok(cluster.user("default", NAME).await?)
}

fn explore_webapp<C: Reach>(cluster: &Cluster, connection: C) -> Exploration<'static> {
    let operator = |connection: C| async {
        let manager = connection.builder(NAME).leader_election(LeaderElection::new()).build()?;
        WebApps::add(&manager, None)?;
        manager.run(std::future::pending::<()>()).await
    };
    cluster
        .explore(connection, operator)
        .step(async |cluster| cluster.apply(&app("default", "shop")).await)
        .step(async |cluster| {
            let admitted = json!({"ingress": [{"conditions": [{"type": "Admitted", "status": "True"}]}]});
            cluster
                .patch_status(&child("route.openshift.io/v1", "Route", "default", "shop"), admitted)
                .await?;
            cluster.patch(&app("default", "shop"), json!({"spec": {"tls": false}})).await
        })
        .optional(&routes())
        .optional(&certificates())
        .patience(Duration::from_secs(60))
}

async fn the_webapp_operator_ends_alike(cluster: &Cluster, connection: impl Reach) -> Result<()> {
    let report = explore_webapp(cluster, connection).run().await?;
    println!("{report}");
    // Four children are made, one is changed and one is pruned; and each step has a status and some watches.
    assert!(report.trials() - report.unreached().count() >= 4 * 8 + 6 + 4, "{report}");
    assert_eq!(cluster.get(&app("default", "shop")).await?, None);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_webapp_operator_ends_alike_under_every_trial() -> Result<()> {
    let cluster = Cluster::start().await?;
    the_webapp_operator_ends_alike(&cluster, webapp_account(&cluster).await?.config()).await
}

#[tokio::test(start_paused = true)]
async fn the_webapp_operator_ends_alike_under_every_trial_in_memory() -> Result<()> {
    let cluster = Cluster::in_memory();
    the_webapp_operator_ends_alike(&cluster, webapp_account(&cluster).await?.client()?).await
}

#[tokio::test(start_paused = true)]
async fn a_fault_that_takes_two_mishaps_is_caught_by_pairs_in_memory() -> Result<()> {
    let (cluster, client) = cluster_in_memory().await?;
    cluster.install(&crd(GROUP, "Widget")).await?;
    // It puts up with one failed apply, and after a second it makes do without the rest.
    let pass = |widget: Arc<DynamicObject>, cx: Cx, maps: Handle<ConfigMap>| async move {
        if widget.data["status"].is_null() {
            if cx.apply(&maps, named("a")).await.is_ok() | cx.apply(&maps, named("b")).await.is_ok() {
                cx.apply(&maps, named("c")).await?;
            }
            cx.set_status(json!({"done": true}));
        }
        Ok(Action::done())
    };
    let operator = move |client: kube::Client| operate(client, Watch::typed(), pass);
    let explore = || {
        cluster
            .explore(client.clone(), operator)
            .step(async |cluster| cluster.apply(&widget(json!({}))).await)
    };
    let singles = explore().run().await?.trials();
    let report = findings(explore().pairs()).await?;
    let expected = "lose the answer to PATCH configmaps default/a (#1), and lose the answer to PATCH configmaps default/b (#1): \
        configmaps default/c: is missing";
    assert_eq!(lines(&report), [expected]);
    // The four mishaps of each of the four writes exclude each other.
    assert_eq!(report.trials(), singles + singles * (singles - 1) / 2 - 4 * 6);
    Ok(())
}

async fn a_password_that_is_made_again_after_a_crash_is_caught<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    let explore = |trusts_status: bool| {
        let pass = move |widget: Arc<DynamicObject>, cx: Cx, secrets: Handle<Secret>| async move {
            let has_password = match trusts_status {
                true => widget.data["status"]["hasPassword"] == true,
                false => secrets.get("default", "password")?.is_some(),
            };
            if !has_password {
                let password = format!("hunter{}", fastrand::u64(..));
                let secret = json!({"metadata": {"name": "password"}, "stringData": {"password": password}});
                cx.apply(&secrets, Partial::new(secret)).await?;
            }
            cx.set_status(json!({"hasPassword": true}));
            Ok(Action::done())
        };
        cluster
            .explore(config.clone(), move |config| operate(config, Watch::typed(), pass))
            .step(async |cluster| cluster.apply(&widget(json!({}))).await)
            .only(" Crash after ")
    };
    let report = findings(explore(true)).await?;
    let expected = "crash after PATCH secrets default/password (#1): \
        secrets default/password: data.password was given 2 values, and 1 in a clean run";
    assert_eq!((report.trials(), lines(&report)), (2, vec![expected.into()]));
    assert_eq!(explore(false).quiet(QUIET).run().await?.trials(), 2);
    Ok(())
}

async fn an_external_resource_that_is_made_twice_is_caught<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    let buckets: &AtomicU32 = Box::leak(Box::default());
    // It uses kube's own runtime, and replaces the status on condition of the state that it has seen.
    let operator = move |config: C| async move {
        let kind = kube::core::GroupVersionKind::gvk(GROUP, "v1", "Widget");
        let resource = kube::core::ApiResource::from_gvk(&kind);
        let widgets = kube::Api::<DynamicObject>::namespaced_with(config.client()?, "default", &resource);
        let reconcile = move |widget: Arc<DynamicObject>, widgets: Arc<kube::Api<DynamicObject>>| async move {
            if widget.data["status"]["bucket"].is_null() {
                buckets.fetch_add(1, SeqCst);
                let mut widget = (*widget).clone();
                widget.data["status"] = json!({"bucket": fastrand::u32(..)});
                widgets.replace_status("a", &Default::default(), &widget).await?;
            }
            Ok::<_, kube::Error>(kube::runtime::controller::Action::await_change())
        };
        kube::runtime::Controller::new_with(widgets.clone(), Default::default(), resource)
            .run(reconcile, |_, _, _| kube::runtime::controller::Action::requeue(POLL), Arc::new(widgets))
            .for_each(async |_| ())
            .await;
        anyhow::Ok(())
    };
    let exploration = cluster
        .explore(config, operator)
        .step(async |cluster| {
            buckets.store(0, SeqCst);
            cluster.apply(&widget(json!({}))).await
        })
        .check(async |_| match buckets.load(SeqCst) {
            1 => Ok(()),
            count => Err(format!("there are {count} buckets")),
        })
        .only("edit before");
    let expected = "edit before PUT widgets.explore.test default/a/status (#1): a check fails: there are ";
    let lines = lines(&findings(exploration).await?);
    assert!(lines.len() == 1 && lines[0].starts_with(expected), "{lines:?}");
    Ok(())
}

async fn an_external_resource_that_is_made_before_it_is_recorded_is_caught<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    let buckets: &AtomicU32 = Box::leak(Box::default());
    let pass = move |widget: Arc<DynamicObject>, cx: Cx, _: Handle<Secret>| async move {
        if widget.data["status"]["hasBucket"] != true {
            buckets.fetch_add(1, SeqCst);
            cx.set_status(json!({"hasBucket": true}));
        }
        Ok(Action::done())
    };
    let exploration = cluster
        .explore(config, move |config| operate(config, Watch::typed(), pass))
        .step(async |cluster| {
            buckets.store(0, SeqCst);
            cluster.apply(&widget(json!({}))).await
        })
        .check(async |_| if buckets.load(SeqCst) == 1 { Ok(()) } else { Err("not one bucket".into()) })
        .only("crash");
    let expected = "1 of 2 trials differ from the clean runs\n\n\
        crash before PATCH widgets.explore.test default/a/status (#1), which changes status.hasBucket\n  \
        a check fails: not one bucket\n";
    let report = findings(exploration).await?.to_string();
    assert!(report.starts_with(expected), "{report}");
    Ok(())
}

async fn a_delete_that_is_decided_on_a_stale_cache_is_caught<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    // It throws a Widget's data away unless the ConfigMap that the Widget names as its claim is there.
    let pass = |widget: Arc<DynamicObject>, cx: Cx, maps: Handle<ConfigMap>| async move {
        let claim = widget.data["spec"]["claim"].as_str().unwrap_or_default();
        // Its author hopes that the claim's event will have come by then.
        tokio::time::sleep(QUIET / 3).await;
        if maps.get("default", claim)?.is_some() {
            cx.apply(&maps, named("data")).await?;
        }
        Ok(Action::requeue_after(POLL).prune())
    };
    let claim = async |cluster: Cluster, name: &str| {
        cluster.apply(&config_map("default", name)).await?;
        cluster.apply(&widget(json!({"spec": {"claim": name}}))).await
    };
    let exploration = cluster
        .explore(config, move |config| operate(config, Watch::typed(), pass))
        .step(async |cluster| claim(cluster, "first").await)
        .step(async |cluster| claim(cluster, "second").await)
        .only("hold the watch of configmaps (step 2)");
    let expected =
        "hold the watch of configmaps (step 2): configmaps default/data: was deleted, but not in a clean run";
    assert_eq!(lines(&findings(exploration).await?), [expected]);
    Ok(())
}

async fn a_report_shows_each_difference_and_the_cluster_is_put_back<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    let gadgets = crd(GROUP, "Gadget");
    cluster.install(&gadgets).await?;
    let old = merged(config_map("default", "old"), json!({"data": {"a": "1"}}));
    let (doomed, bystander) = (config_map("default", "doomed"), gadgets.object("default", "bystander"));
    tokio::try_join!(cluster.apply(&old), cluster.apply(&doomed), cluster.apply(&bystander))?;
    let frozen = merged(config_map("default", "frozen"), json!({"immutable": true, "data": {"a": "1"}}));
    let patched = gadgets.object("default", "patched");
    tokio::try_join!(cluster.apply(&frozen), cluster.apply(&patched))?;
    // After a failure it gives up for good, and it leaves a Secret with a generated name for each pass.
    let pass = |widget: Arc<DynamicObject>, cx: Cx, secrets: Handle<Secret>| async move {
        if widget.data["status"].is_null() {
            let secret = |name: &str, token: &str| {
                Partial::new(json!({"metadata": {"name": name}, "stringData": {"token": token}}))
            };
            let generated = cx.apply(&secrets, secret(&format!("s{}", fastrand::u64(..)), "")).await;
            cx.apply(&secrets, secret("token", if generated.is_ok() { "hunter1" } else { "hunter2" }))
                .await?;
            if generated.is_err() {
                cx.apply(&secrets, secret("sorry", "")).await?;
            }
            cx.set_status(json!({"made": generated.is_ok(), "noise": {"failed": generated.is_err()}}));
        }
        Ok(Action::done())
    };
    let explore = |only: &str| {
        cluster
            .explore(config.clone(), move |config| operate(config, Watch::typed(), pass))
            .step(async |cluster| {
                cluster.create_namespace("scratch").await?;
                cluster.patch(&old, json!({"data": {"a": "2"}})).await?;
                let maps = kube::Api::<ConfigMap>::namespaced(cluster.client()?, "default");
                maps.delete_collection(
                    &Default::default(),
                    &kube::api::ListParams::default().fields("metadata.name=doomed"),
                )
                .await?;
                cluster.delete(&frozen).await?;
                cluster.apply(&merged(frozen.clone(), json!({"data": {"a": "2"}}))).await?;
                cluster.patch(&patched, json!({"spec": 2})).await?;
                cluster.apply(&widget(json!({"metadata": {"finalizers": ["a.test/hold"]}}))).await
            })
            // It would hide what has gone wrong with the Widget.
            .step(async |cluster| cluster.patch_status(&widget(json!({})), json!({"made": true})).await)
            .optional(&gadgets)
            .ignore("status.noise")
            .only(only)
    };
    let trial = "lose the answer to PATCH secrets default/* (#1)";
    let expected = [
        "1 of 1 trials differ from the clean runs",
        "",
        trial,
        "  after step 1, secrets default/*: there are 2, and 1 in a clean run",
        "  after step 1, secrets default/token: data.token is a secret value, and a secret value in a clean run",
        "  after step 1, widgets.explore.test default/a: status.made is false, and true in a clean run",
        "",
        &format!("To run one again, add .only({trial:?})"),
    ];
    assert_eq!(format!("{:?}", findings(explore(trial)).await?), expected.join("\n"));
    assert_eq!(
        explore("remove and install gadgets.explore.test (step 1)").quiet(QUIET).run().await?.trials(),
        1
    );

    let scratch = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "scratch"}});
    for map in [&old, &frozen] {
        assert_eq!(cluster.get(map).await?.unwrap()["data"]["a"], "1");
    }
    assert_eq!(cluster.get(&patched).await?.unwrap()["spec"], Value::Null);
    assert!(cluster.get(&doomed).await?.is_some() && cluster.get(&bystander).await?.is_some());
    assert_eq!((cluster.get(&widget(json!({}))).await?, cluster.get(&scratch).await?), (None, None));
    let secrets =
        kube::Api::<Secret>::namespaced(cluster.client()?, "default").list(&Default::default()).await?;
    assert_eq!(secrets.items.len(), 0);
    Ok(())
}

async fn an_exploration_that_would_test_nothing_is_refused<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    cluster.install(&crd(GROUP, "Widget")).await?;
    let explore = |writes: bool| {
        let pass = move |_, cx: Cx, maps: Handle<ConfigMap>| async move {
            if writes {
                cx.apply(&maps, named("data")).await?;
            }
            Ok(Action::done())
        };
        let apply = async move |cluster: Cluster| {
            cluster.apply(&widget(json!({}))).await?;
            cluster.wait_for(&config_map("default", "data"), |map| exists(map) == writes).await
        };
        cluster
            .explore(config.clone(), move |config| operate(config, Watch::typed(), pass))
            .quiet(POLL)
            .step(apply)
    };
    let exits = || cluster.explore(config.clone(), async |_| "no licence");
    for (exploration, expected) in [
        (exits(), "the scenario has no step"),
        (exits().step(async |_| Ok(())), "the operator has ended in a clean run, with \"no licence\""),
        (explore(true).quiet(Duration::ZERO), "`quiet` must be more than zero"),
        (explore(true).patience(Duration::MAX), "`patience` must be at most an hour"),
        (explore(false), "the operator wrote nothing"),
        (explore(true).only("earthquake"), "there are:\n  crash before PATCH configmaps default/data (#1)"),
        (explore(true).optional(&crd(GROUP, "Gadget")), "\"gadgets.explore.test\" is never installed"),
        (explore(true).patience(POLL).check(async |_| Err("no".into())), "in a clean run, a check fails: no"),
    ] {
        let error = exploration.run().await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

async fn a_step_waits_for_the_crd_that_the_operator_installs<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    // The operator is so slow that the step always comes first.
    let step_begins: &tokio::sync::Notify = Box::leak(Box::default());
    let operator = move |config: C| async move {
        let manager = builder(config).build()?;
        manager.install_crd(serde_json::from_value(json!(crd(GROUP, "Widget")))?, "1.0.0")?;
        kube::Api::<ConfigMap>::default_namespaced(manager.client()).get_opt("first-request").await?;
        step_begins.notified().await;
        anyhow::Ok(manager.run(std::future::pending::<()>()).await?)
    };
    let exploration = cluster.explore(config, operator).step(async |cluster| {
        step_begins.notify_one();
        cluster.apply(&widget(json!({}))).await
    });
    assert_eq!(exploration.only("lose the answer").quiet(QUIET).run().await?.trials(), 1);
    Ok(())
}

async fn a_tier_that_waits_for_a_stand_in_without_a_controller_is_explored<C: Reach>(
    (cluster, config): (Cluster, C),
) -> Result<()> {
    for kind in ["Widget", "Gadget"] {
        cluster.install(&crd(GROUP, kind)).await?;
    }
    let operator = |config: C| async move {
        let gadgets = Watch::dynamic(format!("{GROUP}/v1/Gadget").parse()?);
        operate(config, gadgets, async |_, cx, gadgets| {
            for tier in ["first", "second"] {
                let gadget = Partial::new(json!({"metadata": {"name": tier}}));
                if cx.apply(&gadgets, gadget).await?.readiness() != Readiness::Ready {
                    break;
                }
            }
            Ok(Action::done())
        })
        .await
    };
    let exploration =
        cluster.explore(config, operator).step(async |cluster| cluster.apply(&widget(json!({}))).await);
    let of_second = exploration.only("crash before PATCH gadgets.explore.test default/second");
    assert_eq!(of_second.quiet(QUIET).run().await?.trials(), 1);
    Ok(())
}

on_both_servers! {
    "multi_thread", cluster_with_operator, cluster_in_memory;
    a_password_that_is_made_again_after_a_crash_is_caught
    an_external_resource_that_is_made_twice_is_caught
    an_external_resource_that_is_made_before_it_is_recorded_is_caught
    a_delete_that_is_decided_on_a_stale_cache_is_caught
    a_report_shows_each_difference_and_the_cluster_is_put_back
    an_exploration_that_would_test_nothing_is_refused
    a_step_waits_for_the_crd_that_the_operator_installs
    a_tier_that_waits_for_a_stand_in_without_a_controller_is_explored
}
