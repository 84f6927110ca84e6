//! What only the server in memory does, and single passes on it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use dynwatch_testkit::OnePass;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams},
};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn panic_of<T>(call: impl FnOnce() -> T) -> String {
    *std::panic::catch_unwind(AssertUnwindSafe(call)).err().expect("no panic").downcast().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_requeue_after_an_hour_comes_on_the_paused_clock() -> Result<()> {
    let scene = Scene::in_memory().await?;
    scene.install("App").await?;
    let created = |object: Value| {
        object["metadata"]["creationTimestamp"].as_str().unwrap().parse::<k8s_openapi::jiff::Timestamp>()
    };
    let began = created(scene.create("App", "a").await?)?;
    let manager = scene.builder().poll_interval(Duration::from_secs(2)).build()?;
    let apps = scene.watch(&manager, "App");
    let journal = add(&manager, Controller::new("apps", &apps), async |_, _| Ok(Action::requeue_after(HOUR)));
    let _running = run(&manager);
    tokio::time::sleep(HOUR - Duration::from_secs(10)).await;
    assert_eq!(journal.calls().len(), 1);
    tokio::time::sleep(Duration::from_secs(20)).await;
    assert_eq!(journal.calls().len(), 2);
    let later = created(scene.create("App", "b").await?)?;
    assert!(later.as_second() - began.as_second() >= 3600);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_is_not_modelled_fails_the_test_by_name() -> Result<()> {
    let cluster = Cluster::in_memory();
    let client = cluster.client()?;
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let options = PatchParams::default();
    let errors = [
        Api::<Node>::all(client.clone()).list(&ListParams::default()).await.err(),
        Api::<k8s_openapi::api::rbac::v1::ClusterRole>::all(client.clone()).get("view").await.err(),
        pods.logs("a", &Default::default()).await.err(),
        pods.patch("a", &options, &Patch::Strategic(json!({}))).await.err(),
        pods.list(&ListParams::default().fields("status.podIP=1")).await.err(),
        client.request_text(http::Request::get("/metrics").body(Vec::new())?).await.err(),
    ];
    assert!(
        errors.iter().all(|error| matches!(error, Some(kube::Error::Api(status)) if status.code == 501)),
        "{errors:?}"
    );
    let expected = [
        "the server in memory does not model this, so use `Cluster::start`:",
        "  GET /api/v1/namespaces/default/pods needs a field selector on status.podIP",
        "  GET /api/v1/namespaces/default/pods/a/log needs the subresource log",
        "  GET /api/v1/nodes needs the kind Node of v1",
        "  GET /apis/rbac.authorization.k8s.io/v1/clusterroles/view needs the built-in role view",
        "  GET /metrics needs that path",
        "  PATCH /api/v1/namespaces/default/pods/a needs a strategic merge patch, or a body that is not JSON",
    ];
    assert_eq!(panic_of(|| drop(cluster)), expected.join("\n"));
    assert!(panic_of(|| Cluster::in_memory().config()).contains("use `client`"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_body_of_any_shape_gets_an_answer() -> Result<()> {
    let scene = Scene::in_memory().await?;
    scene.install("App").await?;
    let client = scene.cluster.client()?;
    let ns = &scene.ns;
    let odd = [json!(null), json!(1), json!("a"), json!([1]), json!({"a": [null]})];
    for (collection, api_version, kind) in [
        (format!("/api/v1/namespaces/{ns}/secrets"), "v1", "Secret"),
        (format!("/apis/apps/v1/namespaces/{ns}/deployments"), "apps/v1", "Deployment"),
        (format!("/apis/{}/v1/namespaces/{ns}/apps", scene.group), &format!("{}/v1", scene.group), "App"),
        ("/api/v1/namespaces".into(), "v1", "Namespace"),
        (
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions".into(),
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
        ),
    ] {
        let head = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}});
        let mut bodies = Vec::from_iter([head.clone()].into_iter().chain(odd.clone()));
        for value in &odd {
            let in_metadata = ["labels", "managedFields", "ownerReferences", "name"]
                .map(|name| json!({"metadata": {name: value}}));
            let at_top =
                ["metadata", "spec", "status", "data", "stringData"].map(|name| json!({name: value}));
            let deeper = [
                json!({"metadata": {"managedFields": [{"fieldsV1": {"é": value, "f:": value}}]}}),
                json!({"spec": {"names": value}}),
            ];
            bodies.extend(
                in_metadata.into_iter().chain(at_top).chain(deeper).map(|part| merged(head.clone(), part)),
            );
        }
        for body in bodies.iter().filter(|body| !body.is_null()) {
            for (method, rest, media_type) in [
                ("POST", "", "json"),
                ("PUT", "/a", "json"),
                ("PATCH", "/a", "merge-patch+json"),
                ("PATCH", "/a", "json-patch+json"),
                ("PATCH", "/a", "apply-patch+yaml"),
                ("PATCH", "/a/status", "apply-patch+yaml"),
                ("PUT", "/a/scale", "json"),
            ] {
                let request =
                    http::Request::builder().method(method).uri(format!("{collection}{rest}?fieldManager=x"));
                let request = request.header("content-type", format!("application/{media_type}"));
                let answer = client.send(request.body(body.to_string().into_bytes().into())?).await?;
                assert_ne!(answer.status(), 501, "{method} {body}");
            }
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn it_ends_with_its_last_clone_as_a_real_server_does() -> Result<()> {
    let cluster = Cluster::in_memory();
    let client = cluster.client()?;
    drop(cluster.clone());
    client.apiserver_version().await?;
    drop(cluster);
    let error = client.apiserver_version().await.unwrap_err().to_string();
    assert!(error.contains("has been dropped"), "{error}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_times_out_shows_no_value_of_a_secret() -> Result<()> {
    let cluster = Cluster::in_memory();
    let metadata =
        json!({"name": "a", "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "aHVudGVy"}});
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"key": "aHVudGVy"}});
    cluster.apply(&secret).await?;
    let error = cluster.wait_for(&secret, Value::is_null).await.unwrap_err().to_string();
    assert!(error.contains(r#""key":"a secret value""#) && !error.contains("aHVudGVy"), "{error}");
    Ok(())
}

fn widgets() -> Crd {
    crd("rows.test", "Widget")
}

fn gadgets() -> Crd {
    crd("rows.test", "Gadget")
}

fn set_up(manager: &Manager) -> Result<ControllerHandle> {
    let watch = |kind: &str, plural| {
        manager.watch(Watch::dynamic(format!("rows.test/v1/{kind}").parse()?).plural(plural))
    };
    let (gadgets, secrets) = (watch("Gadget", "gadgets")?, manager.watch(Watch::<Secret>::typed())?);
    let controller = Controller::new("widgets", &watch("Widget", "widgets")?).owns(&gadgets).owns(&secrets);
    let pass = |widget: Arc<DynamicObject>, cx: Cx, (gadgets, secrets): (Dynamic, Handle<Secret>)| async move {
        let colour = &widget.data["spec"]["colour"];
        cx.apply(&secrets, Partial::new(json!({"metadata": {"name": "s"}, "stringData": {"key": colour}})))
            .await?;
        if gadgets.installed()?.is_some() && colour == "red" {
            cx.apply(&gadgets, Partial::new(json!({"metadata": {"name": "g"}, "spec": {"colour": colour}})))
                .await?;
        }
        if colour == "black" {
            Api::<ConfigMap>::default_namespaced(cx.client()).get_opt("secretly").await?;
        }
        if colour == "green" {
            cx.apply(&gadgets, Partial::new(json!({"metadata": {"name": "g"}}))).await?;
            cx.set_condition(cx.children()?.ready_condition());
        }
        cx.set_status(json!({"colour": colour, colour.as_str().unwrap(): true}));
        cx.publish_event("Painted", format!("it is {colour}")).await;
        Ok(Action::requeue_after(HOUR).prune())
    };
    Ok(manager.add_fn(controller, (gadgets, secrets), pass)?)
}

fn row(cluster: &Cluster, colour: &str) -> OnePass<'static> {
    let widget = merged(widgets().object("default", "a"), json!({"spec": {"colour": colour}}));
    cluster.one_pass("rows", set_up).given(&widgets()).given(&gadgets()).given(&widget)
}

#[tokio::test(start_paused = true)]
async fn a_report_prints_as_a_diff_without_secrets() -> Result<()> {
    let cluster = Cluster::in_memory();
    let first = row(&cluster, "red").run("widgets", "default/a").await?;
    let second = row(&cluster, "blue").run("widgets", "default/a").await?;
    assert_eq!(format!("{first}\n\n{second}\n"), include_str!("report.txt"));
    assert_eq!(
        (second.status(), second.requeue_after()),
        (&json!({"colour": "blue", "blue": true}), Some(HOUR))
    );
    assert_eq!(row(&cluster, "blue").run("widgets", "default/a").await?.writes(), [""; 0]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_report_names_a_timer_that_goes_by_the_clock_without_its_delay() -> Result<()> {
    let report = row(&Cluster::in_memory(), "green").run("widgets", "default/a").await?;
    assert_eq!(report.next(), "after 3600s, or at a timer of dynwatch's own");
    assert_eq!(report.requeue_after(), Some(HOUR));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_row_can_fail_a_request_or_have_a_kind_stale() -> Result<()> {
    let failed =
        row(&Cluster::in_memory(), "red").fail(" patch Gadgets", 500).run("widgets", "default/a").await?;
    assert_eq!(
        failed.writes(),
        ["create secrets default/s", "fail PATCH gadgets.rows.test default/g with 500"]
    );
    assert!(
        failed.failure().is_some_and(|failure| failure.contains("the test has made it fail")),
        "{failed}"
    );
    assert_eq!(failed.next(), "a retry");

    let cluster = Cluster::in_memory();
    row(&cluster, "red").run("widgets", "default/a").await?;
    let stale = row(&cluster, "blue").stale("Gadget").run("widgets", "default/a").await?;
    // The Gadget is not pruned.
    assert_eq!(stale.writes(), ["update secrets default/s", "update widgets.rows.test default/a/status"]);
    assert_eq!((stale.failure(), &*stale.next()), (None, "after 3600s, or when Gadget is known"));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_row_has_only_the_derived_rights_and_those_that_it_adds() -> Result<()> {
    let refused = row(&Cluster::in_memory(), "black").run("widgets", "default/a").await?;
    assert!(
        refused.failure().is_some_and(|why| why.contains(r#"cannot get resource "configmaps""#)),
        "{refused}"
    );
    let rule =
        serde_json::from_value(json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}))?;
    let allowed = row(&Cluster::in_memory(), "black").role(|role| role.rule(None, rule));
    assert_eq!(allowed.run("widgets", "default/a").await?.failure(), None);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_row_that_would_test_nothing_is_refused() -> Result<()> {
    let red = || row(&Cluster::in_memory(), "red");
    let marked = |metadata: Value| {
        merged(widgets().object("default", "a"), json!({"metadata": metadata, "spec": {"colour": "blue"}}))
    };
    for (row, controller, key, expected) in [
        (red(), "gizmos", "default/a", r#"the manager has only ["widgets"]"#),
        (red(), "widgets", "a", "the controller watches no such object"),
        (red().fail("DELETE", 500), "widgets", "default/a", "there were:\n  PATCH secrets default/s\n"),
        (red().fail("PATCH", 200), "widgets", "default/a", "take a code from 400 to 599"),
        (red().given(&marked(json!({"generation": 7}))), "widgets", "default/a", "has the generation 2"),
        (
            red().given(&marked(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}))),
            "widgets",
            "default/a",
            "needs a finalizer",
        ),
        (red().stale("Gizmo"), "widgets", "default/a", "no watch of such a kind is ready"),
    ] {
        let error = row.run(controller, key).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_given_object_can_be_in_deletion() -> Result<()> {
    let metadata = json!({"finalizers": ["a.test/hold"], "deletionTimestamp": "2026-01-01T00:00:00Z"});
    let doomed =
        merged(widgets().object("default", "a"), json!({"metadata": metadata, "spec": {"colour": "red"}}));
    let cluster = Cluster::in_memory();
    let report = row(&cluster, "red").given(&doomed).run("widgets", "default/a").await?;
    assert!(exists(&cluster.get(&doomed).await?.unwrap()["metadata"]["deletionTimestamp"]));
    assert_eq!(report.writes(), [""; 0]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_report_shows_changes_that_have_no_plain_value() -> Result<()> {
    let cluster = Cluster::in_memory();
    let pass = async |spec: Value| {
        let set_up = |manager: &Manager| {
            let watch = |kind: &str, plural| {
                manager.watch(Watch::dynamic(format!("rows.test/v1/{kind}").parse()?).plural(plural))
            };
            let gadgets = watch("Gadget", "gadgets")?;
            let controller = Controller::new("widgets", &watch("Widget", "widgets")?).owns(&gadgets);
            manager.add_fn(
                controller,
                (gadgets, spec),
                async |_, cx: Cx, (gadgets, spec): (Dynamic, Value)| {
                    cx.apply(&gadgets, Partial::new(json!({"metadata": {"name": "g"}, "spec": spec})))
                        .await?;
                    Ok(Action::done())
                },
            )
        };
        let row = cluster.one_pass("rows", set_up).given(&widgets()).given(&gadgets());
        row.given(&widgets().object("default", "a")).run("widgets", "default/a").await
    };
    let [a, b] = ["a", "b"].map(|name| json!({"name": name}));
    pass(json!({"generation": 1, "at": "2026-01-01T00:00:00Z", "steps": [a, b], "limits": {}})).await?;
    let owner = "12345678-0000-0000-0000-00000000000a";
    let spec = json!({"generation": 2, "at": "2026-01-02T00:00:00Z", "steps": [b, a], "limits": {"a": 1}, "rules": [{}], "of": owner});
    let expected = [
        "update gadgets.rows.test default/g",
        "  ~ spec.at: a time -> a time",
        "  ~ spec.generation: 1 -> 2",
        "  + spec.limits.a: 1",
        "  + spec.of: a UID",
        "  + spec.rules[0]: {}",
        "  ~ spec.steps in order: a, b -> b, a",
        "next: on a change",
    ];
    assert_eq!(pass(spec).await?.to_string(), expected.join("\n"));
    Ok(())
}
