//! What world reconcilers write.

use crate::{
    children::apply::Rig,
    controllers::world::{Passes, QUICK, changes},
    support::*,
};

fn controller(rig: &Rig) -> WorldController {
    WorldController::new("world").reports_on(&rig.apps).owns(&rig.maps).debounce(QUICK, QUICK)
}

#[tokio::test]
async fn a_world_applies_prunes_writes_status_and_cleans_up_after_far_children() -> Result<()> {
    let scene = Scene::new().await?;
    let (elsewhere, _) = (scene.other_namespace("elsewhere").await?, scene.install("App").await?);
    scene.create("App", "a").await?;
    let manager = scene.manager();
    let (apps, maps) = (
        scene.watch(&manager, "App"),
        manager.watch(Watch::<ConfigMap>::typed().namespaces([&scene.ns, &elsewhere]))?,
    );
    let mut passes = Passes::of(&manager, WorldController::new("world").reports_on(&apps).owns(&maps));
    let _running = run(&manager);
    let (far, summary) = (config_map(&elsewhere, "far"), config_map(&scene.ns, "summary"));
    for children in [&["one", "two"][..], &["one"]] {
        let pass = passes
            .until(|world| {
                world.entries(&maps).is_ok_and(|maps| maps.len() == if children.len() == 2 { 0 } else { 4 })
            })
            .await?;
        let app = &pass.0.entries(&apps)?[0];
        let cx = pass.0.context(app)?;
        for child in children.iter().map(|name| named(name)).chain([Partial::new(far.clone())]) {
            cx.apply(&maps, child).await?;
        }
        pass.0.apply(&maps, Partial::new(summary.clone())).await?;
        cx.set_status(json!({"children": children.len()}));
        pass.0.prune(&maps, app)?;
        let world = pass.0.clone();
        drop(pass);
        scene.until("App", "a", |app| app["status"]["children"] == children.len()).await?;
        eventually("the pass to end", || async {
            matches!(world.apply(&maps, Partial::new(summary.clone())).await, Err(Error::PassEnded { .. }))
        })
        .await?;
    }
    holds(&maps, &["far", "one", "summary"]).await?;

    scene.delete("App", "a").await?;
    passes.until(|world| world.entries(&apps).is_ok_and(|apps| apps.is_empty())).await?;
    assert_eq!(scene.cluster.get(&far).await?, None);
    Ok(())
}

#[tokio::test]
async fn an_edit_that_beats_a_status_write_is_among_the_next_changes() -> Result<()> {
    let rig = Rig::new().await?;
    let mut passes = Passes::of(&rig.manager, controller(&rig));
    let _running = run(&rig.manager);
    passes.next().await?;
    rig.scene.create("ConfigMap", "unrelated").await?;
    let pass = passes.until(|world| changes(world) == ["Added unrelated"]).await?;
    pass.0.context(&pass.0.entries(&rig.apps)?[0])?.set_status(json!({"seen": true}));
    let held = rig.proxy.inject(Fault::stall(), Request::is_write);
    drop(pass);
    until("the status write", || rig.writes() == 1).await?;
    rig.set_spec(json!(1)).await?;
    until("its event", || rig.apps.get(&rig.scene.ns, "a").unwrap().unwrap().data["spec"] == 1).await?;
    drop(held);
    assert_eq!(changes(&passes.next().await?.0), ["Updated a"]);
    assert_eq!(rig.scene.get("App", "a").await?["status"]["seen"], true);
    Ok(())
}

#[tokio::test]
async fn an_owner_whose_pruning_had_to_wait_is_among_the_changes_when_it_can_go_ahead() -> Result<()> {
    let rig = Rig::new().await?;
    let mut passes = Passes::of(&rig.manager, controller(&rig));
    let _running = run(&rig.manager);
    passes.next().await?;
    let outage = rig.proxy.inject(Fault::status(503, "down"), about("configmaps"));
    rig.proxy.cut();
    reach(&rig.maps, State::Stale).await?;
    rig.set_spec(json!(1)).await?;
    let pass = passes.until(|world| changes(world) == ["Updated a"]).await?;
    pass.0.prune(&rig.maps, &pass.0.entries(&rig.apps)?[0])?;
    drop((pass, outage));
    assert_eq!(changes(&passes.next().await?.0), ["Updated a"]);
    Ok(())
}

#[tokio::test]
async fn a_step_that_does_not_run_keeps_its_children() -> Result<()> {
    let (rig, passes) = (Rig::new().await?, std::sync::Arc::new(Mutex::new(Vec::new())));
    rig.scene.install("Gadget").await?;
    let (gadgets, record) = (rig.scene.watch(&rig.manager, "Gadget"), passes.clone());
    let (apps, maps) = (rig.apps.clone(), rig.maps.clone());
    let apply = move |world: World| {
        let applying = world.context(&world.entries(&apps).unwrap()[0]).unwrap().apply(&maps, named("child"));
        async { Ok(applying.await.map(drop)?) }
    };
    let (apps, maps) = (rig.apps.clone(), rig.maps.clone());
    let workflow = Workflow::new().then(Step::new("apply", apply).on(&rig.apps).requires(&gadgets)).finally(
        move |world, steps| {
            record.lock().push(steps[0].outcome().clone());
            world.prune(&maps, &world.entries(&apps).unwrap()[0]).unwrap();
            async { Ok(()) }
        },
    );
    rig.manager.add_world(controller(&rig).watches(&gadgets), workflow)?;
    let _running = run(&rig.manager);
    until("a full pass after the child's event", || {
        passes.lock().ends_with(&[StepOutcome::Unchanged, StepOutcome::Succeeded])
    })
    .await?;

    let _forbidden = rig.proxy.inject(Fault::status(403, "no"), about("gadgets"));
    rig.proxy.cut();
    reach(&gadgets, State::Forbidden).await?;
    reach(&rig.maps, State::Ready).await?;
    passes.lock().clear();
    for round in 1..=2 {
        rig.set_spec(json!(round)).await?;
        until("a pass", || passes.lock().len() >= round).await?;
    }
    assert_eq!(
        (passes.lock().last(), rig.proxy.count(|request| request.method() == "DELETE")),
        (Some(&StepOutcome::Skipped), 0)
    );
    Ok(())
}

#[tokio::test]
async fn an_owner_is_among_the_changes_of_the_full_pass_that_its_pruning_waits_for() -> Result<()> {
    let rig = Rig::new().await?;
    let (apps, maps) = (rig.apps.clone(), rig.maps.clone());
    let changed_only = move |world: World| {
        let (apps, maps) = (apps.clone(), maps.clone());
        async move {
            if world.changes().iter().any(|change| change.is_of(&apps)) {
                let app = &world.entries(&apps)?[0];
                if app.generation() == Some(1) {
                    world.context(app)?.apply(&maps, named("child")).await?;
                }
                world.prune(&maps, app)?;
            }
            Ok(())
        }
    };
    let idle = Step::new("idle", async |_: World| Ok(())).on(&rig.scene.watch(&rig.manager, "Gadget"));
    let controller = controller(&rig).watches(&rig.scene.watch(&rig.manager, "Gadget"));
    rig.manager.add_world(controller, Workflow::new().then(idle).then(Step::new("apps", changed_only)))?;
    let _running = run(&rig.manager);
    rig.scene.until("ConfigMap", "child", exists).await?;
    rig.set_spec(json!(1)).await?;
    rig.scene.until("ConfigMap", "child", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn one_steps_long_delay_does_not_hold_up_anothers_retry() -> Result<()> {
    let rig = Rig::new().await?;
    let patient =
        async |_: World| Err(Failure::from("later").retry_after(std::time::Duration::from_secs(3600)));
    let steps = [Step::new("patient", patient), Step::new("plain", async |_: World| Err("now".into()))];
    rig.manager.add_world(controller(&rig), Workflow::new().together(steps))?;
    let _running = run(&rig.manager);
    until("retries", || metric(&rig.manager.metrics(), "workqueue_retries_total", &[]) > Some(2.0)).await
}

#[tokio::test]
async fn a_step_on_an_undeclared_watch_fails_the_pass() -> Result<()> {
    let rig = Rig::new().await?;
    let step = Step::new("step", async |_: World| Ok(())).on(&rig.scene.watch(&rig.manager, "Gadget"));
    rig.manager.add_world(controller(&rig), Workflow::new().then(step))?;
    let _running = run(&rig.manager);
    until("the error", || !logged(&[&rig.scene.group, "Gadget", "has not declared it"]).is_empty()).await
}

#[tokio::test]
async fn far_children_that_were_adopted_go_with_their_owner_which_gets_no_new_ones() -> Result<()> {
    let rig = Rig::new().await?;
    let elsewhere = rig.scene.other_namespace("elsewhere").await?;
    let far = rig.scene.cluster.apply(&config_map(&elsewhere, "far")).await?;
    let maps = rig.manager.watch(Watch::<ConfigMap>::typed().namespaces([&elsewhere]))?;
    let mut passes = Passes::of(&rig.manager, controller(&rig).owns(&maps));
    let _running = run(&rig.manager);
    let pass = passes.next().await?;
    pass.0
        .context(&pass.0.entries(&rig.apps)?[0])?
        .adopt(&maps, Adoption::named(["far"]).namespace(&elsewhere))
        .await?;
    drop(pass);
    rig.scene.until("App", "a", |app| exists(&app["metadata"]["finalizers"])).await?;

    rig.scene.delete("App", "a").await?;
    let pass = passes.until(|world| world.entries(&rig.apps).unwrap()[0].is_deleting()).await?;
    let late = pass.0.context(&pass.0.entries(&rig.apps)?[0])?.apply(&rig.maps, named("late")).await;
    assert!(matches!(late, Err(Error::Ownership(OwnershipError::OwnerDeleting { .. }))), "{late:?}");
    drop(pass);
    rig.scene.cluster.wait_for(&far, Value::is_null).await?;
    Ok(())
}
