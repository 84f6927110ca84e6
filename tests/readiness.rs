//! When children count as ready.

use crate::{apply::Rig, support::*};

/// Runs a controller that reports in `Ready` on the App's children of these kinds.
fn report_on(rig: &Rig, kinds: &[&str]) -> Running {
    let watches = kinds.iter().map(|kind| rig.manager.watch(rig.built_in(kind)).unwrap());
    let controller =
        watches.fold(Controller::new("apps", &rig.apps), |controller, watch| controller.owns(&watch));
    add(&rig.manager, controller, async |_, cx| {
        cx.set_condition(cx.children()?.ready_condition());
        Ok(Action::done())
    });
    run(&rig.manager)
}

async fn create(rig: &Rig, owner: &Value, kind: &str, spec: Value) -> Result<Value> {
    let (api_version, kind) = kind.rsplit_once('/').unwrap();
    let object =
        merged(crate::webapp::child(api_version, kind, &rig.scene.ns, "child"), json!({"spec": spec}));
    Ok(rig.scene.cluster.apply(&merged(object, owned_by(owner))).await?)
}

async fn until_ready_is(rig: &Rig, status: &str, message: &str) -> Result<()> {
    let says = |ready: &Value| ready["status"] == status && ready["message"].to_string().contains(message);
    rig.scene.until("App", "a", |app| says(condition(app, "Ready"))).await.map(drop)
}

fn pod_template(restart_policy: &str) -> Value {
    let spec = json!({"restartPolicy": restart_policy, "containers": [{"name": "a", "image": "a"}]});
    json!({"metadata": {"labels": {"a": "a"}}, "spec": spec})
}

#[tokio::test]
async fn a_child_is_not_ready_until_its_controller_says_so() -> Result<()> {
    let stateful_set = json!({
        "replicas": 3, "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always"),
    });
    let parent = |status| json!({"parents": [{"conditions": [{"type": "Accepted", "status": status, "reason": "NoListener"}]}]});
    for (kind, spec, [unready, ready], message) in [
        (
            "apps/v1/StatefulSet",
            stateful_set,
            [0, 3].map(|ready| json!({"observedGeneration": 1, "replicas": 3, "readyReplicas": ready})),
            "readyReplicas is 0 of 3",
        ),
        (
            "v1/Service",
            json!({"type": "LoadBalancer", "ports": [{"port": 80}]}),
            [json!({}), json!({"loadBalancer": {"ingress": [{"hostname": "lb.example.com"}]}})],
            "no address",
        ),
        ("GROUP/v1/HTTPRoute", json!({}), ["False", "True"].map(parent), "NoListener"),
    ] {
        let rig = Rig::new().await?;
        rig.scene.install("HTTPRoute").await?;
        let kind = kind.replace("GROUP", &rig.scene.group);
        let (child, _running) = (create(&rig, &rig.app, &kind, spec).await?, report_on(&rig, &[&kind]));
        rig.scene.cluster.patch_status(&child, unready).await?;
        until_ready_is(&rig, "False", message).await?;
        rig.scene.cluster.patch_status(&child, ready).await?;
        until_ready_is(&rig, "True", "").await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_runs_of_a_cron_job_do_not_count() -> Result<()> {
    let rig = Rig::new().await?;
    let job = json!({"template": pod_template("Never")});
    let schedule = json!({"schedule": "0 0 * * *", "jobTemplate": {"spec": job}});
    let cron_job = create(&rig, &rig.app, "batch/v1/CronJob", schedule).await?;
    let running = create(&rig, &cron_job, "batch/v1/Job", job.clone()).await?;
    create(&rig, &running, "v1/Pod", job["template"]["spec"].clone()).await?;
    let _running = report_on(&rig, &["batch/v1/CronJob", "batch/v1/Job", "v1/Pod"]);
    until_ready_is(&rig, "True", "").await?;

    // The same Job counts once it is the App's own.
    rig.scene.cluster.patch(&running, owned_by(&rig.app)).await?;
    until_ready_is(&rig, "False", "Job child").await
}
