//! What a test may rely on, whichever server it has.

use dynwatch_examples::webapp::{NAME, WebApp, WebApps};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, CustomResourceExt,
    api::{DeleteParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};

use crate::{
    examples::webapp::{app, child},
    support::*,
};

fn code(error: kube::Error) -> u16 {
    let kube::Error::Api(status) = error else { panic!("{error}") };
    status.code
}

async fn the_helpers_make_workloads_ready_or_failed(scene: Scene) -> Result<()> {
    let cluster = scene.cluster;
    let of = |api_version, kind, name, spec| {
        merged(child(api_version, kind, &scene.ns, name), json!({"spec": spec}))
    };
    let template =
        json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let workload = json!({"replicas": 2, "selector": {"matchLabels": {"a": "b"}}, "template": template});
    let job = json!({"template": merged(template, json!({"spec": {"restartPolicy": "Never"}}))});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    for (object, expected) in [
        (of("apps/v1", "Deployment", "a", workload.clone()), "ready"),
        (of("apps/v1", "StatefulSet", "a", workload), "ready"),
        (of("batch/v1", "Job", "good", job.clone()), "ready"),
        (of("batch/v1", "Job", "bad", job), "failed"),
        (of("v1", "PersistentVolumeClaim", "a", claim), "ready"),
    ] {
        let verdict = |object: &Value| match Readiness::of(object) {
            Readiness::Ready => "ready",
            Readiness::Failed(_) => "failed",
            _ => "progressing",
        };
        assert_eq!(verdict(&cluster.apply(&object).await?), "progressing", "{object}");
        let played = match (object["kind"].as_str().unwrap(), expected) {
            ("Job", "ready") => cluster.finish_job(&object).await?,
            ("Job", _) => cluster.fail_job(&object).await?,
            ("PersistentVolumeClaim", _) => cluster.bind_claim(&object).await?,
            _ => cluster.roll_out(&object).await?,
        };
        assert_eq!(verdict(&played), expected, "{played}");
    }
    let refusal = cluster.roll_out(&config_map(&scene.ns, "a")).await.unwrap_err().to_string();
    assert_eq!(refusal, r#"this takes a Deployment or a StatefulSet, and not a "ConfigMap""#);
    Ok(())
}

async fn kubes_own_discovery_and_watchers_work(scene: Scene) -> Result<()> {
    let client = scene.cluster.client()?;
    scene.install("Widget").await?;
    let groups = [scene.group.as_str(), "apps", ""];
    let discovery = kube::Discovery::new(client.clone()).filter(&groups).run().await?;
    let found = |group, kind| discovery.get(group).and_then(|group| group.recommended_kind(kind));
    assert_eq!(found("", "Node").unwrap().1.scope, kube::discovery::Scope::Cluster);
    assert_eq!(found("apps", "Deployment").unwrap().1.subresources.len(), 2);

    let widgets =
        Api::<DynamicObject>::namespaced_with(client, &scene.ns, &found(&scene.group, "Widget").unwrap().0);
    scene.create_with("Widget", "old", json!({"metadata": {"labels": {"shown": "yes"}}})).await?;
    let config = watcher::Config::default().labels("shown in (yes)");
    let mut names = watcher(widgets, config).touched_objects().map_ok(|widget| widget.name_any()).boxed();
    assert_eq!(names.try_next().await?.unwrap(), "old");
    scene.create("Widget", "hidden").await?;
    scene.create_with("Widget", "new", json!({"metadata": {"labels": {"shown": "yes"}}})).await?;
    scene.delete("Widget", "old").await?;
    assert_eq!(names.take(2).try_collect::<Vec<_>>().await?, ["new", "old"]);
    Ok(())
}

async fn an_object_needs_a_name_and_an_open_namespace(scene: Scene) -> Result<()> {
    let closing = scene.other_namespace("closing").await?;
    let create = async |namespace: &str, metadata: Value| {
        let map: ConfigMap = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        Api::namespaced(scene.cluster.client().unwrap(), namespace)
            .create(&PostParams::default(), &map)
            .await
            .map_err(code)
    };
    let generated = json!({"generateName": "a-"});
    let [first, second] = [
        create(&closing, generated.clone()).await.unwrap(),
        create(&closing, generated.clone()).await.unwrap(),
    ];
    assert!(first.name_any() != second.name_any() && first.name_any().len() == 7);
    assert_eq!(create(&closing, json!({})).await, Err(422));
    assert_eq!(create(&closing, json!({"name": "a", "namespace": "default"})).await, Err(400));
    assert_eq!(create("nowhere", generated.clone()).await, Err(404));

    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": closing}});
    scene.cluster.delete(&namespace).await?;
    eventually("a refusal", || async { create(&closing, generated.clone()).await == Err(403) }).await?;
    assert_eq!(scene.cluster.get(&namespace).await?.unwrap()["status"]["phase"], "Terminating");
    Ok(())
}

async fn garbage_is_collected(scene: Scene) -> Result<()> {
    let maps = Api::<ConfigMap>::namespaced(scene.cluster.client()?, &scene.ns);
    let family = async |name: &str, child_fields: Value| {
        let mut tie = owned_by(&scene.create("ConfigMap", name).await?);
        tie["metadata"]["ownerReferences"][0]["blockOwnerDeletion"] = true.into();
        scene.create_with("ConfigMap", &format!("{name}-child"), merged(tie, child_fields)).await
    };
    family("background", json!({})).await?;
    maps.delete("background", &DeleteParams::background()).await?;
    scene.until("ConfigMap", "background-child", Value::is_null).await?;

    family("orphan", json!({})).await?;
    maps.delete("orphan", &DeleteParams::orphan()).await?;
    scene.until("ConfigMap", "orphan", Value::is_null).await?;
    let orphan = scene.get("ConfigMap", "orphan-child").await?;
    assert!(exists(&orphan) && orphan["metadata"]["ownerReferences"].is_null());

    family("foreground", json!({"metadata": {"finalizers": ["a.test/hold"]}})).await?;
    maps.delete("foreground", &DeleteParams::foreground()).await?;
    scene
        .until("ConfigMap", "foreground-child", |child| exists(&child["metadata"]["deletionTimestamp"]))
        .await?;
    assert!(exists(&scene.get("ConfigMap", "foreground").await?));
    scene.patch("ConfigMap", "foreground-child", json!({"metadata": {"finalizers": null}})).await?;
    scene.until("ConfigMap", "foreground", Value::is_null).await?;

    // A cluster-scoped object cannot have a namespaced owner, and is never collected for it.
    let owner = scene.create("ConfigMap", "chain").await?;
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": scene.ns}});
    scene.cluster.apply(&merged(role.clone(), owned_by(&owner))).await?;
    // A Job orphans its children by default, but not when it is collected.
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]});
    let job = merged(
        child("batch/v1", "Job", &scene.ns, "a"),
        json!({"spec": {"suspend": true, "template": {"spec": pod}}}),
    );
    let job = scene.cluster.apply(&merged(job, owned_by(&owner))).await?;
    scene.create_with("ConfigMap", "grandchild", owned_by(&job)).await?;
    maps.delete("chain", &DeleteParams::background()).await?;
    scene.until("ConfigMap", "grandchild", Value::is_null).await?;
    assert!(scene.cluster.get(&role).await?.is_some());

    // An owner in another namespace counts as gone.
    let far = config_map(&scene.other_namespace("far").await?, "far");
    scene.cluster.apply(&merged(far.clone(), owned_by(&orphan))).await?;
    scene.cluster.wait_for(&far, Value::is_null).await?;

    // A claim has a finalizer from the start.
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = merged(child("v1", "PersistentVolumeClaim", &scene.ns, "a"), json!({"spec": spec}));
    assert_eq!(
        scene.cluster.apply(&claim).await?["metadata"]["finalizers"],
        json!(["kubernetes.io/pvc-protection"])
    );

    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.ns}});
    scene.cluster.delete(&namespace).await?;
    scene.cluster.wait_for(&namespace, Value::is_null).await?;
    assert_eq!(scene.get("ConfigMap", "orphan-child").await?, Value::Null);
    Ok(())
}

on_both_servers! {
    "current_thread", Scene::new, Scene::in_memory;
    the_helpers_make_workloads_ready_or_failed
    kubes_own_discovery_and_watchers_work
    an_object_needs_a_name_and_an_open_namespace
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn garbage_is_collected_on_a_real_server() -> Result<()> {
    garbage_is_collected(Scene::with_controller_manager().await?).await
}

#[tokio::test(start_paused = true)]
async fn garbage_is_collected_in_memory() -> Result<()> {
    let scene = Scene::in_memory().await?;
    scene.cluster.start_controller_manager(&[])?;
    garbage_is_collected(scene).await
}

#[tokio::test]
async fn a_pass_has_the_same_report_on_both_servers() -> Result<()> {
    let mut reports = Vec::new();
    for cluster in [Cluster::start().await?, Cluster::in_memory()] {
        let row = || cluster.one_pass(NAME, |manager| WebApps::add(manager, None));
        let first =
            row().given(&WebApp::crd()).given(&app("default", "shop")).run("webapp", "default/shop").await?;
        let edited = merged(app("default", "shop"), json!({"spec": {"image": "shop:2"}}));
        let second = row()
            .given(&edited)
            .given(&crd("route.openshift.io", "Route"))
            .run("webapp", "default/shop")
            .await?;
        let changes = second.to_string();
        let changes =
            Vec::from_iter(changes.lines().filter(|line| line.starts_with("  ~")).map(String::from));
        let again = merged(app("default", "shop"), json!({"spec": {"image": "shop:3"}}));
        let failed = row().given(&again).fail("PATCH deployments", 500).run("webapp", "default/shop").await?;
        assert_eq!(failed.writes()[0], "fail PATCH deployments.apps default/shop with 500");
        let stale = row().stale("Route").run("webapp", "default/shop").await?;
        assert_eq!(stale.next(), "when Route is known");
        reports.push(json!([
            first.writes(),
            second.writes(),
            changes,
            second.next(),
            failed.writes(),
            stale.writes()
        ]));
    }
    assert_eq!(reports[0], reports[1]);
    assert!(reports[0][2].to_string().contains("shop:2"), "{}", reports[0]);
    Ok(())
}
