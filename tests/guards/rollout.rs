//! A new Pod template reaches a share of the owners at a time.

use super::*;

/// The children of a release: a Deployment that runs `image`, and a ConfigMap that only that image needs.
fn release(image: &'static str) -> impl Fn(&DynamicObject) -> Vec<Value> + Send + Sync + 'static {
    move |app| {
        let namespace = app.namespace().unwrap();
        let labels = json!({"app": app.name_any()});
        let container = json!({"name": "app", "image": image, "command": app.data["spec"]["command"]});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
        let fields = json!({"spec": {"selector": {"matchLabels": labels}, "template": template}});
        vec![
            config_map(&namespace, &format!("{}-{image}", app.name_any())),
            merged(child("apps/v1", "Deployment", &namespace, &app.name_any()), fields),
        ]
    }
}

impl Fleet {
    async fn running(&self, image: &str) -> Result<Vec<String>> {
        let all = self.all(DEPLOYMENT).await?;
        let found = all
            .iter()
            .filter(|deployment| deployment["spec"]["template"]["spec"]["containers"][0]["image"] == image);
        Ok(found.map(|deployment| deployment["metadata"]["name"].as_str().unwrap().into()).collect())
    }

    async fn make_ready(&self, name: &str) -> Result<()> {
        let deployment = self.get(&self.object(DEPLOYMENT, name)).await?;
        let conditions = json!([{"type": "Available", "status": "True"}, {"type": "Progressing", "status": "True", "reason": "NewReplicaSetAvailable"}]);
        let status = json!({
            "observedGeneration": deployment["metadata"]["generation"], "conditions": conditions,
            "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1,
        });
        self.scene.cluster.patch_status(&deployment, status).await?;
        Ok(())
    }

    /// Waits until so many run `image` and all others are held, and gives those.
    async fn halts_at(&self, manager: &Manager, image: &str, count: usize) -> Result<Vec<String>> {
        let is_there = || async {
            held_count(manager, "rollout") == (APPS - count) as f64
                && self.running(image).await.unwrap().len() >= count
        };
        eventually("the roll-out", is_there).await?;
        let running = self.running(image).await?;
        assert_eq!(running.len(), count);
        Ok(running)
    }
}

const APPS: usize = 8;

/// The first release has no roll-out, and so leaves no stamps.
async fn fleet_on_first_release() -> Result<Fleet> {
    let mut fleet = Fleet::new(&[MAP, DEPLOYMENT]).await?;
    fleet.create_apps(APPS).await?;
    let (_, running) = fleet.start(release("one"))?;
    fleet.until_all(DEPLOYMENT, |all| all.len() == APPS).await?;
    running.stop().await?;
    fleet.options = |controller| controller.rollout(Rollout::percent(25));
    Ok(fleet)
}

#[tokio::test]
async fn a_release_goes_on_only_as_its_workloads_become_ready_also_after_a_restart() -> Result<()> {
    let fleet = fleet_on_first_release().await?;
    let (manager, running) = fleet.start(release("two"))?;
    let first = fleet.halts_at(&manager, "two", 2).await?;
    running.crash().await;
    let (manager, _running) = fleet.start(release("two"))?;
    assert_eq!(fleet.halts_at(&manager, "two", 2).await?, first);
    let waiting = fleet.running("one").await?;
    fleet.held(&waiting[0], "Rollout", "Deployment").await?;
    assert!(
        exists(&fleet.get(&fleet.object(MAP, &format!("{}-one", waiting[0]))).await?),
        "its Pods still need that"
    );

    fleet.make_ready(&first[0]).await?;
    fleet.halts_at(&manager, "two", 3).await?;
    let edited = &fleet.running("one").await?[0];
    fleet.scene.patch("App", edited, json!({"spec": {"command": ["edited"]}})).await?;
    fleet.halts_at(&manager, "two", 4).await?;
    let confirmed = &fleet.running("one").await?[0];
    fleet.run_command(&fleet.held(confirmed, "Rollout", "Deployment").await?).await?;
    fleet.halts_at(&manager, "two", 5).await?;

    for count in [7, 8] {
        for name in fleet.running("two").await? {
            fleet.make_ready(&name).await?;
        }
        fleet.halts_at(&manager, "two", count).await?;
    }
    fleet
        .until_all(&fleet.app_kind(), |apps| apps.iter().all(|app| condition(app, "Held").is_null()))
        .await?;
    fleet.until_all(MAP, |maps| maps.len() == APPS).await?;
    assert_eq!(failures(&manager), 0.0);
    Ok(())
}

#[tokio::test]
async fn a_roll_back_reaches_the_broken_workloads_at_once_and_repairs_do_not_wait() -> Result<()> {
    let fleet = fleet_on_first_release().await?;
    let (manager, running) = fleet.start(release("broken"))?;
    let broken = fleet.halts_at(&manager, "broken", 2).await?;
    running.stop().await?;
    let (manager, _running) = fleet.start(release("one"))?;
    fleet.halts_at(&manager, "one", APPS).await?;

    // The two still fill the share. One that has since been edited has a stamp, so a change by hand is known as such.
    let other = (0..APPS).map(|number| format!("a{number}")).find(|name| !broken.contains(name)).unwrap();
    let deployment = fleet.object(DEPLOYMENT, &other);
    let command = |deployment: &Value| {
        deployment["spec"]["template"]["spec"]["containers"][0]["command"][0] == "edited"
    };
    fleet.scene.patch("App", &other, json!({"spec": {"command": ["edited"]}})).await?;
    fleet.scene.until("App", &other, |app| app["status"]["seen"] == 2).await?;
    let by_hand =
        json!({"spec": {"template": {"spec": {"containers": [{"name": "app", "image": "by-hand"}]}}}});
    assert!(!command(&fleet.scene.cluster.patch(&deployment, by_hand).await?));
    fleet.scene.cluster.wait_for(&deployment, command).await?;
    Ok(())
}

#[tokio::test]
async fn a_share_of_none_is_refused() -> Result<()> {
    let manager = Manager::offline("default", "test").build()?;
    let maps = manager.watch(Watch::<ConfigMap>::typed())?;
    let refusal = manager.add_world(
        WorldController::new("maps").owns(&maps).rollout(Rollout::percent(0)),
        async |_: World| Ok(()),
    );
    assert!(refusal.unwrap_err().to_string().contains("1 to 100 percent"));
    Ok(())
}

#[tokio::test]
async fn pods_that_must_be_replaced_go_in_turns_too() -> Result<()> {
    let mut fleet = Fleet::new(&["v1/Pod"]).await?;
    fleet.options = |controller| controller.rollout(Rollout::count(1));
    fleet.scene.cluster.apply(&fleet.object("v1/ServiceAccount", "default")).await?;
    fleet.create_apps(3).await?;
    let pod = |command: &'static str| {
        move |app: &DynamicObject| {
            let spec = json!({"containers": [{"name": "app", "image": "app", "command": [command]}]});
            let pod = child("v1", "Pod", &app.namespace().unwrap(), &app.name_any());
            vec![merged(pod, json!({"spec": spec, "options": "replace"}))]
        }
    };
    let (_, running) = fleet.start(pod("old"))?;
    fleet.until_all("v1/Pod", |pods| pods.len() == 3).await?;
    running.stop().await?;
    let is_new = |pod: &&Value| pod["spec"]["containers"][0]["command"][0] == "new";
    // The second process has only the stamp of the new Pod to go by.
    for _ in 0..2 {
        let (manager, running) = fleet.start(pod("new"))?;
        fleet.until_all("v1/Pod", |pods| pods.iter().filter(is_new).count() == 1).await?;
        until("the others to wait", || held_count(&manager, "rollout") == 2.0).await?;
        running.stop().await?;
    }
    assert_eq!(fleet.deletes(), 1);
    Ok(())
}

#[tokio::test]
async fn a_workload_whose_readiness_cannot_be_known_is_refused() -> Result<()> {
    let rig = crate::children::apply::Rig::new().await?;
    let watch = Watch::<kube::core::PartialObjectMeta<k8s_openapi::api::apps::v1::Deployment>>::typed();
    let journal = rig.add_for(
        watch.namespaces([&rig.scene.ns]),
        |controller, deployments| controller.owns(deployments).rollout(Rollout::count(1)),
        async |app, cx, deployments| {
            cx.apply(&deployments, Partial::new(release("one")(&app).remove(1))).await?;
            Ok(Action::done())
        },
    );
    let _running = run(&rig.manager);
    journal.failed("a", "a roll-out must know when it is ready").await
}
