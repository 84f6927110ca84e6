//! A plan changes nothing, and tells what a real run then does.

mod examples;
mod stored;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, Pod, Secret},
};
use kube::{
    Api,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use stored::Stored;

use crate::{examples::webapp::child, support::*};

/// Fails unless each write that has reached the proxy was a dry run.
fn assert_only_dry_runs(proxy: &Proxy) {
    let is_real = |request: &Request| request.is_write() && request.parameter("dryRun") != Some("All");
    let wrong = Vec::from_iter(
        proxy.requests().into_iter().filter(|request| is_real(request) || about("leases")(request)),
    );
    assert!(wrong.is_empty(), "{wrong:?}");
}

/// As in `create ConfigMap a`.
fn outline(plan: &Plan) -> Vec<String> {
    plan.changes
        .iter()
        .map(|change| format!("{} {} {}", change.effect, change.kind, change.key.name()))
        .collect()
}

/// The collections that tests with an App write to.
fn collections(scene: &Scene) -> Vec<String> {
    let of = |api: &str, plural| format!("{api}/namespaces/{}/{plural}", scene.ns);
    let core = ["configmaps", "secrets", "pods"].map(|plural| of("/api/v1", plural));
    [of(&format!("/apis/{}/v1", scene.group), "apps"), of("/apis/apps/v1", "deployments")]
        .into_iter()
        .chain(core)
        .collect()
}

/// Plans through a proxy, and fails if anything has changed by that.
async fn plan(scene: &Scene, describe: impl Fn(&Manager)) -> Result<Plan> {
    let (proxy, before) =
        (Proxy::start(scene.config()).await?, Stored::read(scene.cluster, &collections(scene)).await?);
    let manager = builder(proxy.config()).leader_election(LeaderElection::new()).planning().build()?;
    describe(&manager);
    manager.add_leader_task("task", || async { panic!("a plan has started a task") })?;
    let plan = manager.clone().plan().await?;
    println!("{plan}");
    assert_only_dry_runs(&proxy);
    assert_eq!(metric(&manager.metrics(), "dynwatch_leader_task_failures_total", &[]), Some(0.0));
    assert_eq!(metric(&manager.metrics(), "dynwatch_panics_total", &["user"]), Some(0.0));
    assert_eq!(Stored::read(scene.cluster, &collections(scene)).await?, before);
    Ok(plan)
}

/// Also runs for real, and fails unless the cluster ends as planned.
async fn plan_and_run(scene: &Scene, describe: impl Fn(&Manager)) -> Result<Plan> {
    let (planned, manager) = (plan(scene, &describe).await?, scene.manager());
    assert!(planned.failures.is_empty());
    let before = Stored::read(scene.cluster, &collections(scene)).await?;
    describe(&manager);
    let running = run(&manager);
    before.comes_to(scene.cluster, &json!(planned)).await?;
    running.stop().await?;
    before.comes_to(scene.cluster, &json!(planned)).await?;
    Ok(planned)
}

fn deployment(name: &str) -> Value {
    let (labels, container) = (json!({"app": name}), json!({"name": "web", "image": "web:1"}));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    json!({"metadata": {"name": name}, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

#[tokio::test]
async fn a_pass_sees_its_planned_writes_and_several_to_one_object_add_up() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create_with("App", "a", json!({"spec": {"word": "first"}})).await?;
    let theirs = merged(deployment("theirs"), child("apps/v1", "Deployment", &scene.ns, "theirs"));
    scene.cluster.apply(&theirs).await?;
    scene
        .create_with("ConfigMap", "adopted", json!({"data": {"kept": "1", "set": "1", "same": "1"}}))
        .await?;
    let describe = |manager: &Manager| {
        let (apps, maps) = (scene.watch(manager, "App"), scene.config_maps(manager));
        let deployments = manager.watch(Watch::<Deployment>::typed().namespaces([&scene.ns])).unwrap();
        let controller = Controller::new("apps", &apps)
            .finalizer("example.com/x")
            .owns(&maps)
            .edits(&deployments)
            .scales(&deployments);
        let added =
            manager.add_fn(controller, (maps, deployments), |app, cx, (maps, deployments)| async move {
                let ns = cx.key().namespace();
                cx.set_condition(Condition::new("Begun", true, "Yes", ""));
                cx.write_status().await?;
                let fixed =
                    json!({"metadata": {"name": "fixed"}, "immutable": true, "data": app.data["spec"]});
                cx.apply(&maps, Partial::new(fixed))
                    .replace(kube::api::PropagationPolicy::Background)
                    .await?;
                cx.apply(
                    &maps,
                    Partial::new(json!({"metadata": {"name": "adopted"}, "data": {"set": "2", "same": "1"}})),
                )
                .adopt()
                .await?;
                let theirs = deployments.installed()?.unwrap().entry(ns, "theirs")?.unwrap();
                cx.edit(&deployments, &theirs, json!({"metadata": {"labels": {"edited": "yes"}}})).await?;
                cx.scale(&deployments, &theirs, 3).await?;

                let from_client = Api::<ConfigMap>::namespaced(cx.client(), ns).get("fixed").await?;
                let replicas = deployments.get(ns, "theirs")?.unwrap().spec.as_ref().unwrap().replicas;
                let seen = json!([
                    maps.get(ns, "fixed")?.unwrap().data,
                    from_client.data,
                    replicas,
                    cx.children()?.iter().count()
                ]);
                cx.set_status(json!({"seen": seen.to_string()}));
                cx.publish_event("Done", "").await;
                Ok(Action::done().prune())
            });
        added.unwrap();
    };

    let first = plan(&scene, describe).await?;
    assert!(events(&scene).await?.is_empty());
    let expected = [
        "update App a",
        "status App a",
        "update ConfigMap adopted",
        "create ConfigMap fixed",
        "update Deployment theirs",
    ];
    assert_eq!(outline(&first), expected);
    assert!(
        first.to_string().contains(r#"+ status.seen: "[{\"word\":\"first\"},{\"word\":\"first\"},3,2]""#)
    );
    assert!(
        first.to_string().ends_with("Reconciled: 1. Failures: 0. Changes: 1 create, 3 update, 1 status.")
    );
    plan_and_run(&scene, describe).await?;
    assert_eq!(plan(&scene, describe).await?.to_string(), "Reconciled: 1. Failures: 0. Changes: none.");

    scene.patch("App", "a", json!({"spec": {"word": "second"}})).await?;
    let second = plan_and_run(&scene, describe).await?;
    assert_eq!(outline(&second), ["status App a", "replace ConfigMap fixed"]);
    let replacement = second.changes[1].to_string();
    let (hash, rest): (Vec<_>, Vec<_>) =
        replacement.lines().skip(1).partition(|line| line.contains("dynwatch/body-hash"));
    assert_eq!(rest, [r#"  - data.word: "first""#, r#"  + data.word: "second""#]);
    assert_eq!(hash.len(), 2, "{replacement}");
    Ok(())
}

#[tokio::test]
async fn writes_through_the_client_are_dry_runs_too_and_secrets_stay_hidden() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    for (name, label) in [("deleted", "a"), ("patched", "a"), ("put", "a"), ("swept", "b")] {
        scene.create_with("ConfigMap", name, json!({"metadata": {"labels": {"batch": label}}})).await?;
    }
    let pod = json!({"spec": {"containers": [{"name": "web", "image": "web:1"}]}});
    scene.cluster.apply(&child("v1", "ServiceAccount", &scene.ns, "default")).await?;
    scene.cluster.apply(&merged(child("v1", "Pod", &scene.ns, "evicted"), pod)).await?;
    let secret =
        |word| json!({"metadata": {"annotations": {"copy": word}}, "stringData": {"password": word}});
    scene.cluster.apply(&merged(child("v1", "Secret", &scene.ns, "changed"), secret("hush-old"))).await?;
    let user = scene.user().await?;
    user.grant(None, "*.*", &[OPERATE, &["deletecollection"]].concat()).await?;
    let scene = scene.with_user(&user);

    let plan = plan(&scene, |manager| {
        add(manager, Controller::new("apps", &scene.watch(manager, "App")), move |_, cx| async move {
            assert!(cx.is_planning());
            let (ns, post, params) = (cx.key().namespace(), &Default::default(), &PatchParams::default());
            let (maps, pods) =
                (Api::<ConfigMap>::namespaced(cx.client(), ns), Api::<Pod>::namespaced(cx.client(), ns));
            let data = |key: &str| Patch::Merge(json!({"data": {key: "1"}}));
            maps.delete("deleted", &DeleteParams::foreground()).await?;
            assert!(maps.get_opt("deleted").await?.is_none());
            maps.patch("patched", params, &data("a")).await?;
            maps.patch_metadata(
                "patched",
                params,
                &Patch::Merge(json!({"metadata": {"labels": {"b": "1"}}})),
            )
            .await?;
            maps.patch("put", &params.clone().dry_run(), &data("trial")).await?;
            maps.replace("put", post, &ConfigMap { immutable: Some(true), ..maps.get("put").await? }).await?;
            maps.delete_collection(&DeleteParams::default(), &ListParams::default().labels("batch=b"))
                .await?;
            let new = serde_json::from_value(json!({"metadata": {"name": "new"}}))?;
            maps.create(post, &new).await?;
            assert!(maps.create(post, &new).await.is_err());
            maps.patch("new", params, &data("later")).await?;
            pods.evict("evicted", &Default::default()).await?;
            Api::<Secret>::namespaced(cx.client(), ns)
                .patch("changed", params, &Patch::Merge(secret("hush-new")))
                .await?;

            let malformed = Patch::Merge(json!({"data": {"other": "hush, not base64"}}));
            let refusal =
                Api::<Secret>::namespaced(cx.client(), ns).patch("changed", params, &malformed).await;
            assert!(!format!("{:?}", refusal.unwrap_err()).contains("hush"));

            let away = format!("{ns}-planned");
            let namespace = serde_json::from_value(json!({"metadata": {"name": away}}))?;
            Api::<Namespace>::all(cx.client()).create(post, &namespace).await?;
            let made =
                serde_json::from_value(merged(json!({"metadata": {"name": "made"}}), secret("hush-made")))?;
            Api::<Secret>::namespaced(cx.client(), &away).create(post, &made).await?;

            let proxied =
                http::Request::post(format!("/api/v1/namespaces/{ns}/pods/evicted/proxy/x")).body(vec![])?;
            assert!(
                cx.client().request_text(proxied).await.unwrap_err().to_string().contains("has no dry run")
            );
            Ok(Action::done())
        });
    })
    .await?;

    let mut expected = vec![format!("create Namespace {}-planned", scene.ns)];
    let in_scene = "update Secret changed, delete ConfigMap deleted, delete Pod evicted, create ConfigMap new, \
        update ConfigMap patched, update ConfigMap put, delete ConfigMap swept, create Secret made";
    expected.extend(in_scene.split(", ").map(String::from));
    assert_eq!((outline(&plan), plan.failures.len()), (expected, 0));
    let paths = |at: usize| Vec::from_iter(plan.changes[at].fields.iter().map(|field| field.path.as_str()));
    assert_eq!(
        [1, 4, 5, 6].map(paths),
        [
            &["data.password", "metadata.annotations.copy"][..],
            &["data.later"],
            &["data.a", "metadata.labels.b"],
            &["immutable"]
        ]
    );
    // The second is the first in base64.
    let all = format!("{plan} {plan:?} {}", json!(plan));
    assert!(!all.contains("hush") && !all.contains("aHVzaC"), "{all}");
    assert!(
        scene.cluster.get(&child("v1", "Namespace", "", &format!("{}-planned", scene.ns))).await?.is_none()
    );
    Ok(())
}

#[tokio::test]
async fn a_later_controller_edits_and_scales_what_an_earlier_one_would_create() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let describe = |manager: &Manager| {
        let apps = scene.watch(manager, "App");
        let deployments = manager.watch(Watch::<Deployment>::typed().namespaces([&scene.ns])).unwrap();
        let maker = Controller::new("maker", &apps).owns(&deployments);
        let made = manager.add_fn(maker, deployments.clone(), |_, cx, deployments| async move {
            cx.apply(&deployments, Partial::new(deployment("web"))).await?;
            Ok(Action::done())
        });
        let editor = Controller::new("editor", &apps)
            .descendants(&deployments)
            .edits(&deployments)
            .scales(&deployments);
        let edited = manager.add_fn(editor, deployments, |_, cx, deployments| async move {
            for web in deployments.installed()?.unwrap().entries() {
                cx.edit(&deployments, &web, json!({"metadata": {"labels": {"edited": "yes"}}})).await?;
                cx.scale(&deployments, &web, 3).await?;
            }
            Ok(Action::done())
        });
        made.and(edited).unwrap();
    };
    let plan = plan_and_run(&scene, describe).await?;
    assert_eq!(outline(&plan), ["create Deployment web"]);
    assert!(
        ["+ spec.replicas: 3", "+ metadata.labels.edited"].iter().all(|line| plan.to_string().contains(line))
    );
    Ok(())
}

#[tokio::test]
async fn a_removal_that_no_dry_run_shows_is_a_failure_and_triggers_are_left_unread() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let version = |field_manager: &'static str, data: Value| {
        let scene = &scene;
        move |manager: &Manager| {
            let (maps, data) = (scene.config_maps(manager), data.clone());
            let is_read = futures::stream::once(async move {
                assert_eq!(field_manager, "old", "a plan has read a trigger");
                Key::new("", "")
            });
            let controller = Controller::new("apps", &scene.watch(manager, "App"))
                .owns(&maps)
                .field_manager(field_manager);
            add(manager, controller.triggered_by(futures::StreamExt::skip(is_read, 1)), move |_, cx| {
                let applying =
                    cx.apply(&maps, Partial::new(json!({"metadata": {"name": "m"}, "data": data})));
                async move { Ok(applying.await.map(|_| Action::done())?) }
            });
        }
    };
    let manager = scene.manager();
    version("old", json!({"a": "1", "b": "1"}))(&manager);
    let running = run(&manager);
    scene.until("ConfigMap", "m", exists).await?;
    running.stop().await?;
    let renamed = plan(&scene, version("new", json!({"a": "2", "b": "1"}))).await?;
    assert_eq!((outline(&renamed), renamed.failures.len()), (vec!["update ConfigMap m".into()], 0));
    let dropped = plan(&scene, version("new", json!({"a": "1"}))).await?;
    assert!(dropped.failures[0].reason.contains("would also remove data.b,"));
    Ok(())
}

#[tokio::test]
async fn a_cleanup_that_patches_its_own_object_through_the_client_is_planned_to_its_end() -> Result<()> {
    struct Farewell;
    impl Reconciler<ConfigMap> for Farewell {
        async fn reconcile(
            &self,
            _: std::sync::Arc<ConfigMap>,
            _: Context<ConfigMap>,
        ) -> Result<Action, Failure> {
            Ok(Action::done())
        }

        async fn cleanup(
            &self,
            _: std::sync::Arc<ConfigMap>,
            cx: Context<ConfigMap>,
        ) -> Result<Action, Failure> {
            let (maps, patch) = (
                Api::<ConfigMap>::namespaced(cx.client(), cx.key().namespace()),
                json!({"data": {"bye": "1"}}),
            );
            maps.patch(cx.key().name(), &PatchParams::default(), &Patch::Merge(patch)).await?;
            Ok(Action::done())
        }
    }
    let scene = Scene::new().await?;
    scene.create_with("ConfigMap", "m", json!({"metadata": {"finalizers": ["example.com/x"]}})).await?;
    scene.delete("ConfigMap", "m").await?;
    let plan = plan(&scene, |manager| {
        manager
            .add(Controller::new("maps", &scene.config_maps(manager)).finalizer("example.com/x"), Farewell)
            .unwrap();
    })
    .await?;
    let paths = Vec::from_iter(plan.changes[0].fields.iter().map(|field| field.path.as_str()));
    assert_eq!((paths, plan.failures.len()), (vec!["data.bye", "metadata.finalizers"], 0));
    Ok(())
}

#[tokio::test]
async fn a_world_is_planned_with_the_children_of_a_kind_that_no_pass_names_any_more() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create_with("App", "a", json!({"spec": {"wants": true}})).await?;
    let describe = |manager: &Manager| {
        let apps = scene.watch(manager, "App");
        let controller = WorldController::new("apps").reports_on(&apps).may_own_any();
        let reconcile = move |world: World| {
            let apps = apps.clone();
            async move {
                for app in world.entries(&apps)? {
                    let cx = world.context(&app)?;
                    if app.object()?.data["spec"]["wants"] == true {
                        cx.apply(&cx.owns(Watch::<ConfigMap>::typed()).await?.unwrap(), named("part"))
                            .await?;
                    }
                    world.prune_all(&app)?;
                }
                Ok(())
            }
        };
        manager.add_world(controller, reconcile).unwrap();
    };
    assert_eq!(outline(&plan_and_run(&scene, describe).await?), ["update App a", "create ConfigMap part"]);
    scene.patch("App", "a", json!({"spec": {"wants": false}})).await?;
    assert!(outline(&plan(&scene, describe).await?).contains(&"prune ConfigMap part".into()));
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_planned_is_a_failure_and_never_passes_for_no_change() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    for name in ["failing", "fine"] {
        scene.create("App", name).await?;
    }
    scene.install("Widget").await?;
    scene.create_with("Widget", "odd", json!({"data": 7})).await?;
    let user = scene.user().await?;
    user.grant(None, &format!("*.{}", scene.group), OPERATE).await?;
    let scene = scene.with_user(&user);
    let plan = plan(&scene, |manager| {
        let controller =
            Controller::new("apps", &scene.watch(manager, "App")).uses(&scene.config_maps(manager));
        add(manager, controller, |_, cx| async move {
            if cx.key().name() == "fine" { Ok(Action::done()) } else { Err("the cloud is down".into()) }
        });
        let widgets = Watch::<Strict>::of(format!("{}/v1/Widget", scene.group).parse().unwrap());
        let controller = Controller::new("widgets", &manager.watch(widgets).unwrap());
        manager.add_fn(controller, (), |_, _, ()| async { Ok(Action::done()) }).unwrap();
    })
    .await?;
    let failures = Vec::from_iter(plan.failures.iter().map(ToString::to_string));
    for (failure, part) in
        failures.iter().zip(["ConfigMap is Forbidden", "failing: the cloud is down", "odd does not decode"])
    {
        assert!(failure.contains(part), "{failure}");
    }
    assert_eq!((failures.len(), plan.reconciled, plan.exit_code()), (3, 3, std::process::ExitCode::FAILURE));

    assert!(scene.manager().plan().await.unwrap_err().to_string().contains("built with `planning`"));
    let planning = builder(scene.config()).planning().build()?;
    assert!(planning.run(async {}).await.unwrap_err().to_string().contains("call `plan`"));
    Ok(())
}

/// No Widget fits it.
type Strict = kube::core::Object<String, ()>;
