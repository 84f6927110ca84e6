//! No value leaves through an error, and no text forges a line of the log.

use std::sync::Arc;

use dynwatch_webhook::Hook;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::{Api, Patch};

use super::*;

/// Applies the App's `spec`, and shows a refusal in every way that an operator might.
fn show_refusals(rig: &Rig, kind: &str, forms: Arc<Mutex<String>>) -> Journal {
    rig.add_for(rig.built_in(kind), Controller::owns, move |app, cx, children| {
        let forms = forms.clone();
        async move {
            let Err(error) = cx.apply(&children, Partial::new(app.data["spec"].clone())).await else {
                return Ok(Action::done());
            };
            forms.lock().push_str(&format!("{error} {error:?} {error:#?}"));
            cx.set_condition(Condition::new("Ready", false, "Refused", error.to_string()));
            cx.publish_warning("Refused", error.to_string()).await;
            Err(error.into())
        }
    })
}

/// Has the rig apply `bodies` in turn, of which the last must be refused with `cause`. Gives all that was shown.
async fn shown_of(mut rig: Rig, kind: &str, bodies: &[Value], cause: &str) -> Result<String> {
    rig.manager = builder(rig.proxy.config()).history(16, 100).build()?;
    rig.apps = rig.scene.watch(&rig.manager, "App");
    let forms = Arc::<Mutex<String>>::default();
    let journal = show_refusals(&rig, kind, forms.clone());
    let mut running = None;
    for body in bodies {
        rig.set_spec(merged(json!({"metadata": {"name": "child"}}), body.clone())).await?;
        running.get_or_insert_with(|| run(&rig.manager));
        rig.poke(&journal).await?;
    }
    journal.failed("a", cause).await?;
    let names_cause = |app: &Value| condition(app, "Ready")["message"].to_string().contains("cannot apply");
    let app = rig.scene.until("App", "a", names_cause).await?;
    until("the log line", || !logged(&[&rig.scene.ns, cause]).is_empty()).await?;
    let history = rig.manager.history(&Key::new(&rig.scene.ns, "a"))?;

    let planning = builder(rig.scene.config()).planning().build()?;
    (rig.apps, rig.manager) = (rig.scene.watch(&planning, "App"), planning.clone());
    show_refusals(&rig, kind, forms.clone());
    let plan = planning.plan().await?;
    assert!(plan.to_string().contains(cause), "{plan}");
    let (log, events) = (logged(&[&rig.scene.ns]), events(&rig.scene).await?);
    Ok(format!("{} {} {log:?} {events:?} {history:?} {plan}", forms.lock(), app["status"]))
}

#[tokio::test]
async fn a_refusal_names_the_field_and_the_cause_and_hides_the_value() -> Result<()> {
    let pod = |value: Value| json!({"spec": {"containers": [{"name": "a", "image": "a", "env": [{"name": "KEY", "value": value}]}]}});
    let policy = merged(pod(json!("")), json!({"spec": {"restartPolicy": "hunter2"}}));
    for (kind, bodies, cause) in [
        ("v1/Secret", vec![json!({"data": ["hunter2"]})], ".data: expected map"),
        ("v1/Secret", vec![json!({"data": {"pin": 918273645}})], ".data.pin: expected string"),
        ("v1/Secret", vec![json!({"data": {"key": {"a\n": "hunter2"}}})], ".data.key: expected string"),
        ("v1/Pod", vec![pod(json!(918273645))], ".value: expected string"),
        ("v1/Pod", vec![policy], "spec.restartPolicy: Unsupported value"),
        // The server adds a diff, which has the stored value.
        ("v1/Pod", vec![pod(json!("hunter2")), pod(json!("other"))], "spec: Forbidden: pod updates may not"),
    ] {
        let shown = shown_of(Rig::new().await?, kind, &bodies, cause).await?;
        assert!(!shown.contains("hunter2") && !shown.contains("918273645"), "{shown}");
    }
    Ok(())
}

#[tokio::test]
async fn what_a_webhook_quotes_of_a_secret_is_hidden_also_from_the_client() -> Result<()> {
    let rig = Rig::new().await?;
    let scene = rig.scene.clone();
    let _hooks = third_party_hooks(&scene, |webhooks| {
        webhooks.validate(Hook::<Secret>::typed().namespaces([&scene.ns]), (), async |new, admission, ()| {
            let value = |secret: Secret| secret.data.unwrap_or_default().remove("key").unwrap_or_default();
            let (new, old) = (value(new), admission.old()?.map(value).unwrap_or_default());
            let (text, before) = (String::from_utf8_lossy(&new.0), String::from_utf8_lossy(&old.0));
            match text.lines().find(|line| line.contains("weak")) {
                Some(line) => {
                    Err(format!("too short: {line} in {text:?} ({}), once {before}", json!(new)).into())
                }
                None => Ok(()),
            }
        })
    })
    .await?;
    let secret =
        |text: &str| merged(rig.manifest("v1/Secret", "child"), json!({"stringData": {"key": text}}));
    let (text, bodies) =
        ("user=a\npassword=weak-hunter2", [secret("9182"), secret("user=a\npassword=weak-hunter2")]);
    eventually("the hook", || async { scene.cluster.dry_run(&bodies[1]).await.is_err() }).await?;
    let secrets = Api::<Secret>::namespaced(scene.manager().client(), &scene.ns);

    let shown = shown_of(rig, "v1/Secret", &bodies, "denied the request: too short: ").await?;
    let encoded = json!(ByteString(text.into()));
    for hidden in ["hunter2", "once 9182", encoded.as_str().unwrap()] {
        assert!(!shown.contains(hidden), "{hidden} in {shown}");
    }
    for (patch, cause) in
        [(&bodies[1], "too short"), (&json!({"data": {"a": ["hunter2"]}}), "cannot unmarshal")]
    {
        let refusal = secrets.patch("child", &Default::default(), &Patch::Merge(patch)).await.unwrap_err();
        let shown = format!("{refusal} {refusal:?}");
        assert!(shown.contains(cause) && !shown.contains("hunter2"), "{shown}");
    }
    Ok(())
}

#[tokio::test]
async fn a_plan_hides_what_a_pass_has_copied_from_a_secret() -> Result<()> {
    let rig = Rig::new().await?;
    for name in ["watched", "claimed", "fetched"] {
        let data =
            json!({"metadata": {"labels": {"name": name}}, "stringData": {"key": format!("hunter2-{name}")}});
        rig.scene.cluster.apply(&merged(rig.manifest("v1/Secret", name), data)).await?;
    }
    let (scene, manager) = (&rig.scene, builder(rig.scene.config()).planning().build()?);
    let maps = scene.config_maps(&manager);
    let secrets = manager.watch(Watch::<Secret>::typed().namespaces([&scene.ns]).labels("name=watched"))?;
    let controller = Controller::new("apps", &scene.watch(&manager, "App")).owns(&maps).uses(&secrets);
    add(&manager, controller, move |_, cx| {
        let (maps, secrets) = (maps.clone(), secrets.clone());
        async move {
            let namespace = cx.key().namespace();
            let url = |secret: &Secret| {
                format!("https://me:{}@db", String::from_utf8_lossy(&secret.data.as_ref().unwrap()["key"].0))
            };
            let watched = url(&secrets.get(namespace, "watched")?.unwrap());
            let claimed =
                url(&cx.get(Watch::<Secret>::typed(), namespace, "claimed").await?.found().unwrap());
            let fetched = url(&Api::namespaced(cx.client(), namespace).get("fetched").await?);
            let data = json!({"a": watched, "b": claimed, "c": fetched, "d": "plain text"});
            cx.apply(&maps, Partial::new(json!({"metadata": {"name": "urls"}, "data": data}))).await?;
            Ok(Action::done())
        }
    });
    let plan = manager.plan().await?;
    let shown = format!("{plan} {plan:?} {}", json!(plan));
    assert!(shown.contains("data.a: \"https://me:(hidden)@db\"") && shown.contains("plain text"), "{plan}");
    assert!(!shown.contains("hunter2"), "{plan}");
    Ok(())
}

#[tokio::test]
async fn a_name_with_a_line_break_is_one_line_in_the_log() -> Result<()> {
    const ROLE: &str = "rbac.authorization.k8s.io/v1/Role";
    let rig = Rig::new().await?;
    let role = rig.manifest(ROLE, "a\nERROR forged");
    rig.set_spec(json!({"children": [role]})).await?;
    // As a primary, its name is in the span of each line.
    add(&rig.manager, Controller::new("roles", &rig.manager.watch(rig.built_in(ROLE))?), async |_, _| {
        Err("no good".into())
    });
    let _running = mirror(&rig, ROLE)?;
    let lines = || logged(&[&rig.scene.ns, "forged"]);
    until("the failure", || lines().iter().any(|line| line.contains("no good"))).await?;
    rig.set_spec(json!({})).await?;
    until("the deletion", || lines().iter().any(|line| line.contains("deleted Role"))).await?;
    assert!(lines().iter().all(|line| line.lines().count() == 1), "{:?}", lines());
    Ok(())
}
