//! Children that have only a `generateName`.

use crate::{children::apply::Rig, support::*};

fn generated() -> Partial {
    Partial::new(json!({"metadata": {"generateName": "run-"}}))
}

#[tokio::test]
async fn each_instance_is_made_exactly_once_though_the_operator_crashes_at_any_write() -> Result<()> {
    let (cluster, config) = cluster_with_operator().await?;
    let apps = crd("generated.test", "App");
    cluster.install(&apps).await?;
    let operator = async |config| {
        let manager = manager(config);
        let apps = manager.watch(Watch::dynamic("generated.test/v1/App".parse()?))?;
        let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces(["default"]))?;
        add(&manager, Controller::new("apps", &apps).owns(&maps), move |app, cx| {
            let apply = cx.apply(&maps, generated()).instance(&app.data["spec"]["run"]).once();
            async { Ok(apply.await.map(|_| Action::done())?) }
        });
        anyhow::Ok(manager.run(std::future::pending::<()>()).await?)
    };
    let app = |name, run| merged(apps.object("default", name), json!({"spec": {"run": run}}));
    let report = cluster
        .explore(config, operator)
        .step(async |cluster| cluster.apply(&app("a", 1)).await)
        .step(async |cluster| cluster.apply(&app("a", 2)).await.and(cluster.apply(&app("b", 2)).await))
        .check(async |cluster| {
            let maps = kube::Api::<ConfigMap>::namespaced(cluster.client().unwrap(), "default");
            let all = maps.list(&Default::default()).await.map_err(|error| error.to_string())?;
            let count = all.iter().filter(|map| map.name_any().starts_with("run-")).count();
            (count == 3).then_some(()).ok_or(format!("there are {count} children"))
        })
        .quiet(std::time::Duration::from_millis(200))
        .only("crash")
        .run()
        .await?;
    assert_eq!(report.trials() - report.unreached().count(), 6, "{report}");
    Ok(())
}

#[tokio::test]
async fn the_child_that_the_server_has_named_for_a_predecessor_is_not_made_again() -> Result<()> {
    let rig = Rig::new().await?;
    let theirs = merged(json!(generated()), owned_by(&rig.app));
    let theirs = post(rig.scene.cluster, &config_maps_in(&rig.scene.ns), &theirs).await?;
    let journal = rig
        .add(async |_, cx, maps| Ok(cx.apply(&maps, generated()).await.map(|_| Action::done().prune())?));
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    let name = theirs["metadata"]["name"].as_str().unwrap();
    assert_eq!(names(&rig.maps).unwrap(), [name]);
    rig.scene.delete("ConfigMap", name).await?;
    until("a new child", || names(&rig.maps).is_some_and(|names| names.len() == 1 && names[0] != name)).await
}

#[tokio::test]
async fn children_that_could_not_be_told_apart_are_refused() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.apply(&maps, generated()).await?;
        let twice = cx.apply(&maps, generated()).await.unwrap_err();
        let with_name = cx.apply(&maps, named("a")).instance(1).await.unwrap_err();
        Err(Terminal::new(format!("{twice} {with_name}")).into())
    });
    let _running = run(&rig.manager);
    journal.failed("a", "tell the children apart by `instance`").await?;
    journal.failed("a", "needs a generateName").await
}
