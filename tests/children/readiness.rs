//! When children count as ready.

use crate::{children::apply::Rig, controllers::world::QUICK, support::*};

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
    let object = merged(rig.manifest(kind, "child"), json!({"spec": spec}));
    Ok(rig.scene.cluster.apply(&merged(object, owned_by(owner))).await?)
}

async fn until_ready_is(rig: &Rig, status: &str, message: &str) -> Result<()> {
    let says = |ready: &Value| ready["status"] == status && ready["message"].to_string().contains(message);
    rig.scene.until("App", "a", |app| says(condition(app, "Ready"))).await.map(drop)
}

pub fn pod_template(restart_policy: &str) -> Value {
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
async fn a_new_custom_object_is_not_ready_until_it_has_a_status_or_has_had_time_to_get_one() -> Result<()> {
    let play = async |is_answered: bool| {
        let rig = Rig::new().await?;
        rig.scene.install("Database").await?;
        let kind = format!("{}/v1/Database", rig.scene.group);
        let _running = report_on(&rig, &[&kind]);
        until_ready_is(&rig, "True", "").await?;
        let child = create(&rig, &rig.app, &kind, json!({})).await?;
        until_ready_is(&rig, "False", "no status yet").await?;
        if is_answered {
            rig.scene.cluster.patch_status(&child, json!({"endpoint": "db:5432"})).await?;
        }
        until_ready_is(&rig, "True", "").await
    };
    tokio::try_join!(play(false), play(true)).map(drop)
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

#[tokio::test]
async fn a_roll_out_goes_step_by_step_by_the_readiness_of_each_apply() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.install("Part").await?;
    let parts = rig.scene.describe("Part").readiness(|part| Readiness::by_condition(part, " migrated "));
    let journal = rig.add_for(parts, Controller::owns, async |app, cx, parts| {
        let first = json!({"metadata": {"name": "first"}, "spec": app.data["spec"]});
        if cx.apply(&parts, Partial::new(first)).await?.readiness() == Readiness::Ready {
            let second = json!({"metadata": {"name": "second"}, "spec": app.data["spec"]});
            cx.apply(&parts, Partial::new(second)).await?;
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    for generation in [1, 2] {
        let first =
            rig.scene.until("Part", "first", |part| part["metadata"]["generation"] == generation).await?;
        rig.poke(&journal).await?;
        assert_ne!(rig.scene.get("Part", "second").await?["metadata"]["generation"], generation);
        let migrated = json!({"type": "Migrated", "status": "True", "observedGeneration": generation});
        rig.scene.cluster.patch_status(&first, json!({"conditions": [migrated]})).await?;
        rig.scene.until("Part", "second", |part| part["metadata"]["generation"] == generation).await?;
        rig.set_spec(json!({"version": 2})).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_child_that_is_left_out_does_not_count_and_nor_does_what_it_owns() -> Result<()> {
    let rig = Rig::new().await?;
    let job = create(&rig, &rig.app, "batch/v1/Job", json!({"template": pod_template("Never")})).await?;
    create(&rig, &job, "v1/Pod", pod_template("Never")["spec"].take()).await?;
    let balancer = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    let service = create(&rig, &rig.app, "v1/Service", balancer).await?;
    let [pods, services] =
        ["v1/Pod", "v1/Service"].map(|kind| rig.manager.watch(rig.built_in(kind)).unwrap());
    let declare =
        |controller: Controller<_>, jobs: &Dynamic| controller.owns(jobs).descendants(&pods).owns(&services);
    rig.add_for(rig.built_in("batch/v1/Job"), declare, async |_, cx, _| {
        cx.set_condition(cx.children()?.leave_out(|child| child.entry().kind() == "Job").ready_condition());
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    until_ready_is(&rig, "False", "\"Service child").await?;
    rig.scene.cluster.delete(&service).await?;
    until_ready_is(&rig, "True", "").await
}

#[tokio::test]
async fn an_unschedulable_pod_turns_failed_with_no_event() -> Result<()> {
    let play = async |in_a_world: bool| {
        let rig = Rig::new().await?;
        let pod = create(&rig, &rig.app, "v1/Pod", pod_template("Never")["spec"].take()).await?;
        let unschedulable = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        rig.scene.cluster.patch_status(&pod, json!({"conditions": [unschedulable]})).await?;
        let _running = if in_a_world {
            let (apps, pods) =
                (rig.apps.clone(), rig.manager.watch(rig.built_in("v1/Pod").readiness(Readiness::of))?);
            let controller =
                WorldController::new("apps").reports_on(&apps).owns(&pods).debounce(QUICK, QUICK);
            rig.manager.add_world(controller, move |world: World| {
                let apps = apps.clone();
                async move {
                    let cx = world.context(&world.entries(&apps)?[0])?;
                    cx.set_condition(cx.children()?.ready_condition());
                    Ok(())
                }
            })?;
            run(&rig.manager)
        } else {
            report_on(&rig, &["v1/Pod"])
        };
        until_ready_is(&rig, "False", "failed: Unschedulable").await
    };
    tokio::try_join!(play(false), play(true)).map(drop)
}
