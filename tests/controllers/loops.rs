//! No loop is endless, and what is no loop is never slowed.

use std::time::{Duration, Instant};

use crate::{
    children::apply::Rig,
    controllers::world::{Passes, QUICK},
    support::*,
};

fn with_data(data: Value) -> Partial {
    Partial::new(json!({"metadata": {"name": "child"}, "data": data}))
}

fn warnings(rig: &Rig) -> Vec<String> {
    logged(&["keeps being changed", &format!("{}/", rig.scene.ns)])
}

fn applies(rig: &Rig) -> usize {
    rig.proxy.count(|request| request.is_write() && about("configmaps")(request))
}

/// Waits until the loop has been reported, and then counts the writes of the next few seconds.
async fn writes_once_slowed(rig: &Rig) -> Result<usize> {
    until("the warning", || !warnings(rig).is_empty()).await?;
    let before = rig.proxy.count(|request| request.is_write() && !about("events")(request));
    polls(&rig.proxy, 20).await?;
    Ok(rig.proxy.count(|request| request.is_write() && !about("events")(request)) - before)
}

async fn fight(in_a_world: bool) -> Result<()> {
    let rig = Rig::new().await?;
    let body = |app: &DynamicObject| with_data(json!({"k": format!("s3cret-{}", app.data["spec"])}));
    if in_a_world {
        let (apps, maps) = (rig.apps.clone(), rig.maps.clone());
        let controller = WorldController::new("apps").reports_on(&apps).owns(&maps).debounce(QUICK, QUICK);
        rig.manager.add_world(controller, move |world: World| {
            let app = &world.entries(&apps).unwrap()[0];
            let apply = world.context(app).unwrap().apply(&maps, body(&app.object().unwrap()));
            async { Ok(apply.await.map(drop)?) }
        })?;
    } else {
        rig.add(move |app, cx, maps| async move {
            Ok(cx.apply(&maps, body(&app)).await.map(|_| Action::done())?)
        });
    }
    let _running = run(&rig.manager);
    let is_ours =
        |child: &Value| child["data"]["k"].as_str().is_some_and(|value| value.starts_with("s3cret"));
    let undo = async || {
        rig.scene.until("ConfigMap", "child", is_ours).await?;
        rig.scene.patch("ConfigMap", "child", json!({"data": {"k": "undone"}})).await
    };
    // The last of these waits 4 s, and unslowed they would take a fraction of one.
    let began = Instant::now();
    for _ in 0..14 {
        undo().await?;
    }
    assert!(
        began.elapsed() >= Duration::from_millis(7750) && applies(&rig) == 14,
        "{} applies",
        applies(&rig)
    );

    let says = format!("data.k of ConfigMap {}/child keeps being changed by unknown", rig.scene.ns);
    assert_eq!(
        (warnings(&rig).len(), logged(&[&says]).len(), logged(&["s3cret-"]).len()),
        (1, 1, 0),
        "{:?}",
        warnings(&rig)
    );
    let notes = Vec::from_iter(events(&rig.scene).await?.into_iter().filter_map(|event| event.note));
    assert!(notes.len() == 1 && notes[0].starts_with(&says), "{notes:?}");
    let labels = ["field=\"data.k\"", "manager=\"unknown\"", "kind=\"ConfigMap\""];
    assert!(!rig.manager.metrics().contains("/child"), "anyone can read the metrics");
    assert_eq!(metric(&rig.manager.metrics(), "dynwatch_write_loop", &labels), Some(1.0));

    // The last undo is repaired late, not never. After one more, the next repair is 16 s away, and an edit ends that.
    undo().await?;
    let polled = rig.proxy.count(is_poll);
    rig.set_spec(json!(1)).await?;
    rig.scene.until("ConfigMap", "child", |child| child["data"]["k"] == "s3cret-1").await?;
    assert!(rig.proxy.count(is_poll) - polled < 50);
    Ok(())
}

#[tokio::test]
async fn a_fight_over_a_field_is_slowed_named_and_ended_by_an_edit() -> Result<()> {
    tokio::try_join!(fight(false), fight(true)).map(drop)
}

#[tokio::test]
async fn owners_that_disagree_on_a_shared_child_slow_down_and_say_why() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("App", "b").await?;
    rig.add(async |app, cx, maps| {
        Ok(cx.apply(&maps, with_data(json!({"k": app.name_any()}))).shared().await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    assert!(writes_once_slowed(&rig).await? <= 20);
    assert!(warnings(&rig)[0].contains("data.k of ConfigMap") && warnings(&rig)[0].contains("by test/apps/"));
    Ok(())
}

#[tokio::test]
async fn a_status_ping_pong_is_slowed() -> Result<()> {
    let rig = Rig::new().await?;
    for name in ["ping", "pong"] {
        add(&rig.manager, Controller::new(name, &rig.apps), move |_, cx| {
            cx.set_status(json!({name: format!("{:?}", Instant::now())}));
            async { Ok(Action::done()) }
        });
    }
    let _running = run(&rig.manager);
    assert!(writes_once_slowed(&rig).await? <= 20 && rig.writes() <= 60, "{} writes", rig.writes());
    assert!(
        warnings(&rig)[0].contains("status.p") && warnings(&rig)[0].contains("by test/p"),
        "{:?}",
        warnings(&rig)
    );
    Ok(())
}

#[tokio::test]
async fn a_child_that_differs_on_every_pass_is_slowed() -> Result<()> {
    let rig = Rig::new().await?;
    rig.add(async |_, cx, maps| {
        // Only a pass that has read its child is woken by its own write.
        let before = maps.get(cx.key().namespace(), "child")?.and_then(|child| child.resource_version());
        Ok(cx.apply(&maps, with_data(json!({"now": format!("{before:?}")}))).await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    assert!(writes_once_slowed(&rig).await? <= 10);
    assert!(
        warnings(&rig)[0].contains("data.now of ConfigMap")
            && warnings(&rig)[0].contains("by test/apps itself")
    );
    Ok(())
}

#[tokio::test]
async fn two_controllers_that_apply_different_keys_of_an_unowned_object_settle() -> Result<()> {
    let rig = Rig::new().await?;
    let journals = ["first", "second"].map(|name| {
        let maps = rig.maps.clone();
        let controller = Controller::new(name, &rig.apps)
            .owns(&maps)
            .watches(&maps, |map| [Key::new(map.namespace(), "a")]);
        add(&rig.manager, controller, move |_, cx| {
            let apply = cx.apply(&maps, with_data(json!({name: "1"}))).unowned().adopt();
            async { Ok(apply.await.map(|_| Action::done())?) }
        })
    });
    let _running = run(&rig.manager);
    rig.scene
        .until("ConfigMap", "child", |child| child["data"] == json!({"first": "1", "second": "1"}))
        .await?;
    rig.poke(&journals[0]).await?;
    rig.flush(&journals[0]).await?;
    rig.flush(&journals[1]).await?;
    assert!(rig.writes() <= 3 && warnings(&rig).is_empty(), "{} writes", rig.writes());
    Ok(())
}

#[tokio::test]
async fn many_new_children_and_a_roll_out_are_no_loop() -> Result<()> {
    let rig = Rig::new().await?;
    // Each pass makes ten more children, and reports how many there are and how many have been marked as rolled out.
    rig.add(async |_, cx, maps| {
        let children = cx.children()?;
        let count = children.iter().count();
        for number in count..(count + 10).min(500) {
            cx.apply(&maps, named(&format!("c{number}"))).await?;
        }
        let rolled = children.iter().filter(|child| child.entry().labels().contains_key("rolled")).count();
        cx.set_status(json!({"children": count, "rolled": rolled}));
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    // In steps, since a busy machine cannot make them all within one wait.
    for count in (50..=500).step_by(50) {
        rig.scene.until("App", "a", |app| app["status"]["children"].as_u64() >= Some(count)).await?;
    }
    for number in 0..20 {
        // Another controller reports on the roll-out in the same status.
        rig.scene.cluster.patch_status(&rig.app, json!({"theirs": number})).await?;
        rig.scene
            .patch("ConfigMap", &format!("c{number}"), json!({"metadata": {"labels": {"rolled": "yes"}}}))
            .await?;
        rig.scene.until("App", "a", |app| app["status"]["rolled"] == number + 1).await?;
    }
    assert_eq!((warnings(&rig).len(), applies(&rig)), (0, 500));
    Ok(())
}

#[tokio::test]
async fn a_child_that_differs_on_every_pass_and_is_answered_each_time_is_slowed_too() -> Result<()> {
    let rig = Rig::new().await?;
    let scene = rig.scene.clone();
    rig.add(move |_, cx, maps| {
        let (scene, now) = (scene.clone(), format!("{:?}", Instant::now()));
        async move {
            cx.apply(&maps, with_data(json!({"now": now}))).await?;
            // As the child's own controller would, before the next pass.
            scene.patch("ConfigMap", "child", json!({"data": {"answer": now}})).await?;
            until("the answer", || {
                maps.get(&scene.ns, "child").unwrap().unwrap().data.as_ref().unwrap().get("answer")
                    == Some(&now)
            })
            .await?;
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    assert!(writes_once_slowed(&rig).await? <= 10 && applies(&rig) > 64);
    Ok(())
}

#[tokio::test]
async fn a_world_that_follows_steady_input_is_no_loop() -> Result<()> {
    let rig = Rig::new().await?;
    let controller = WorldController::new("world").watches(&rig.apps).owns(&rig.maps).debounce(QUICK, QUICK);
    let (mut passes, _running) = (Passes::of(&rig.manager, controller), run(&rig.manager));
    for number in 0..25 {
        let pass = passes.next().await?;
        let sum = merged(config_map(&rig.scene.ns, "sum"), json!({"data": {"n": number.to_string()}}));
        pass.0.apply(&rig.maps, Partial::new(sum)).await?;
        // The next input comes during the pass, so no pass is idle.
        rig.set_spec(json!(number)).await?;
        until("the input", || rig.apps.get(&rig.scene.ns, "a").unwrap().unwrap().data["spec"] == number)
            .await?;
    }
    assert_eq!((warnings(&rig).len(), applies(&rig)), (0, 25));
    Ok(())
}
