//! A whole roll-out over an operator on kube's runtime, or over a Helm release, and the way back.

use std::{fs, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    api::DeleteParams,
    runtime::{controller, finalizer, watcher},
};

use super::*;
use crate::shipping::helm;

const FINALIZER: &str = "apps.example.com/cleanup";
const OLD_MANAGER: &str = "old-operator";

/// A Deployment beside the App, and a ConfigMap in another namespace. Those of a predecessor each have one more field.
#[derive(Clone)]
struct Children {
    new: [Value; 2],
    old: [Value; 2],
}

impl Children {
    async fn of(rig: &Rig) -> Result<Self> {
        let env =
            json!({"env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]});
        let far = merged(
            config_map(&rig.scene.other_namespace("far").await?, "child"),
            json!({"data": {"a": "1"}}),
        );
        let new = [with_container(rig, env), far];
        let stale = json!({"metadata": {"labels": {"stale": "1"}}});
        let mut old = new.clone().map(|child| merged(child, stale.clone()));
        old[0]["spec"]["minReadySeconds"] = 5.into();
        Ok(Self { new, old })
    }

    /// What changes if a child is replaced or restarted.
    async fn identities(&self, cluster: &Cluster) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for child in &self.new {
            let stored = cluster.wait_for(child, exists).await?;
            all.push(json!([stored["metadata"]["uid"], stored["spec"]["template"]]));
        }
        Ok(all)
    }

    async fn until_stale_fields(&self, cluster: &Cluster, are_there: bool) -> Result<()> {
        for child in &self.new {
            cluster.wait_for(child, |now| exists(&now["metadata"]["labels"]["stale"]) == are_there).await?;
        }
        let workload = cluster.get(&self.new[0]).await?.unwrap();
        assert_eq!(exists(&workload["spec"]["minReadySeconds"]), are_there);
        Ok(())
    }

    /// The operator on dynwatch, by the manual's checklist.
    fn add_operator(&self, scene: &Scene, manager: &Manager, finalizer: Option<&str>) -> Result<Journal> {
        let watch = |child: &Value, plural| {
            let namespace = child["metadata"]["namespace"].as_str().unwrap();
            manager.watch(Watch::dynamic(Kind::of_manifest(child)?).plural(plural).namespaces([namespace]))
        };
        let watches = [watch(&self.new[0], "deployments")?, watch(&self.new[1], "configmaps")?];
        let apps = manager.watch(scene.describe("App").plural("apps"))?;
        let controller = Controller::new("apps", &apps).owns(&watches[0]).owns(&watches[1]);
        let controller =
            finalizer.into_iter().fold(controller.former_field_manager(OLD_MANAGER), Controller::finalizer);
        let bodies = self.new.clone();
        Ok(add(manager, controller, move |_, cx| {
            let applies = [0, 1].map(|at| cx.apply(&watches[at], Partial::new(bodies[at].clone())).adopt());
            cx.set_status(json!({"endpoint": "web"}));
            async {
                for apply in applies {
                    apply.await?;
                }
                Ok(Action::done().prune())
            }
        }))
    }
}

/// It creates and replaces its children, patches the status, and deletes the far child under a finalizer.
struct OldOperator {
    client: kube::Client,
    app: Value,
    children: [Value; 2],
}

impl OldOperator {
    /// Runs until the result is dropped.
    fn start(rig: &Rig, children: &Children) -> Result<tokio::task::JoinSet<()>> {
        let (client, [near, far]) = (rig.scene.config().try_into()?, children.old.clone());
        let operator =
            Self { client, app: rig.app.clone(), children: [merged(near, owned_by(&rig.app)), far] };
        let (apps, resource) = (operator.api(&operator.app), resource_of(&operator.app));
        let controller = kube::runtime::Controller::new_with(apps, watcher::Config::default(), resource);
        let retry = |_, _: &_, _| controller::Action::requeue(Duration::from_millis(100));
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(controller.run(Self::reconcile, retry, Arc::new(operator)).for_each(async |_| ()));
        Ok(tasks)
    }

    fn api(&self, object: &Value) -> Api<DynamicObject> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap();
        Api::namespaced_with(self.client.clone(), namespace, &resource_of(object))
    }

    async fn reconcile(
        app: Arc<DynamicObject>,
        this: Arc<Self>,
    ) -> Result<controller::Action, finalizer::Error<kube::Error>> {
        finalizer(&this.api(&this.app), FINALIZER, app, async |event| {
            match event {
                finalizer::Event::Apply(_) => this.converge().await?,
                finalizer::Event::Cleanup(_) => {
                    drop(this.api(&this.children[1]).delete("child", &DeleteParams::default()).await?)
                }
            }
            Ok(controller::Action::await_change())
        })
        .await
    }

    async fn converge(&self) -> kube::Result<()> {
        let params = PostParams { field_manager: Some(OLD_MANAGER.into()), ..PostParams::default() };
        for child in &self.children {
            let (api, mut body) =
                (self.api(child), serde_json::from_value::<DynamicObject>(child.clone()).unwrap());
            body.metadata.resource_version =
                api.get_opt("child").await?.and_then(|stored| stored.resource_version());
            match body.metadata.resource_version {
                Some(_) => api.replace("child", &params, &body).await?,
                None => api.create(&params, &body).await?,
            };
        }
        let params = PatchParams { field_manager: params.field_manager, ..PatchParams::default() };
        let status = Patch::Merge(json!({"status": {"endpoint": "web", "phase": "Running"}}));
        self.api(&self.app).patch_status("a", &params, &status).await.map(drop)
    }
}

#[tokio::test]
async fn an_operator_on_kubes_runtime_is_replaced_and_comes_back_with_nothing_restarted_stale_or_stuck()
-> Result<()> {
    for goes_back in [true, false] {
        let rig = Rig::new().await?;
        let (scene, children) = (&rig.scene, Children::of(&rig).await?);
        rig.set_spec(json!({"a": 1})).await?;
        let mut old = OldOperator::start(&rig, &children)?;
        scene.until("App", "a", |app| app["status"]["phase"] == "Running").await?;
        let before = children.identities(scene.cluster).await?;
        let role = scene
            .under_derived_role(|offline| children.add_operator(scene, offline, Some(FINALIZER)))
            .await?;

        for (finalizer, is_answered) in [(FINALIZER, true), ("example.com/renamed", false)] {
            let planner = builder(role.clone()).planning().build()?;
            children.add_operator(scene, &planner, Some(finalizer))?;
            let plan = planner.plan().await?.to_string();
            for line in ["- spec.minReadySeconds", "- metadata.labels.stale", "- status.phase", "Failures: 0"]
            {
                assert!(plan.contains(line), "{line} in {plan}");
            }
            let warning =
                format!("no controller here answers the finalizer {FINALIZER} on 1 App: {}/a", scene.ns);
            assert_eq!((plan.contains(&warning), plan.contains("estart")), (!is_answered, false), "{plan}");
        }

        old.shutdown().await;
        let manager = manager(role);
        let (_, running) = (children.add_operator(scene, &manager, Some(FINALIZER))?, run(&manager));
        scene.until("App", "a", |app| app["status"] == json!({"endpoint": "web"})).await?;
        children.until_stale_fields(scene.cluster, false).await?;
        assert_eq!(children.identities(scene.cluster).await?, before);
        assert_eq!(scene.get("App", "a").await?["metadata"]["finalizers"], json!([FINALIZER]));

        if goes_back {
            running.stop().await?;
            old = OldOperator::start(&rig, &children)?;
            scene.until("App", "a", |app| app["status"]["phase"] == "Running").await?;
            children.until_stale_fields(scene.cluster, true).await?;
            assert_eq!(children.identities(scene.cluster).await?, before);
        }
        scene.delete("App", "a").await?;
        scene.until("App", "a", Value::is_null).await?;
        assert_eq!(scene.cluster.get(&children.new[1]).await?, None);
        drop(old);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs helm and kube-controller-manager"]
async fn a_helm_release_is_taken_over_and_handed_back_with_nothing_restarted_stale_or_stuck() -> Result<()> {
    let rig = Rig::in_scene(Scene::with_controller_manager().await?).await?;
    let (scene, children, chart) = (&rig.scene, Children::of(&rig).await?, tempfile::tempdir()?);
    fs::create_dir(chart.path().join("templates"))?;
    fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: web, version: 1.0.0}")?;
    for (number, child) in children.old.iter().enumerate() {
        fs::write(chart.path().join(format!("templates/{number}.yaml")), serde_saphyr::to_string(child)?)?;
    }
    let helm = async |command: &str| {
        helm(Some(scene.cluster), chart.path(), &format!("{command} -n {}", scene.ns)).await
    };
    helm("install web CHART").await?;
    let before = children.identities(scene.cluster).await?;

    rig.set_spec(json!({"a": 1})).await?;
    let (_, running) = (children.add_operator(scene, &rig.manager, None)?, run(&rig.manager));
    children.until_stale_fields(scene.cluster, false).await?;
    scene.until("App", "a", |app| app["status"]["endpoint"] == "web").await?;
    assert_eq!(children.identities(scene.cluster).await?, before);

    api(&rig, &rig.app)?.delete("a", &DeleteParams::orphan()).await?;
    scene.until("App", "a", Value::is_null).await?;
    running.stop().await?;
    helm("rollback web 1 --force-conflicts").await?;
    children.until_stale_fields(scene.cluster, true).await?;
    assert_eq!(children.identities(scene.cluster).await?, before);
    helm("uninstall web").await?;
    for child in &children.new {
        scene.cluster.wait_for(child, Value::is_null).await?;
    }
    Ok(())
}
