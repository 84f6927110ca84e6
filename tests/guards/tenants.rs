//! What one namespace does costs another nothing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{children::apply::Rig, support::*};

async fn create_in(rig: &Rig, namespace: &str, name: &str) -> Result<Value> {
    Ok(rig.scene.cluster.apply(&rig.scene.crd("App").object(namespace, name)).await?)
}

#[tokio::test(start_paused = true)]
async fn passes_that_hang_in_one_namespace_hold_up_no_other_and_are_named() -> Result<()> {
    let rig = Rig::in_memory().await?;
    let hanging = Arc::new(AtomicUsize::new(0));
    let counted = hanging.clone();
    let journal = rig.add(move |app, _, _| {
        let hangs = app.name_any().starts_with("hangs");
        counted.fetch_add(hangs.into(), Relaxed);
        async move {
            if hangs {
                std::future::pending::<()>().await;
            }
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    for number in 0..12 {
        rig.scene.create("App", &format!("hangs{number}")).await?;
    }
    until("the full concurrency", || hanging.load(Relaxed) == 8).await?;

    create_in(&rig, &rig.scene.other_namespace("other").await?, "served").await?;
    within(Duration::from_secs(5), "the other namespace", || async { journal.passes("served") > 0 }).await?;
    let name = format!("App {}/hangs", rig.scene.ns);
    until("the warnings", || logged(&["WARN", &name, "has run for 10s"]).len() == 8).await?;
    assert_eq!(metric(&rig.manager.metrics(), "dynwatch_slow_passes", &[]), Some(8.0));
    assert_eq!(hanging.load(Relaxed), 8);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_namespace_that_is_past_its_limit_of_kinds_uses_up_nothing_of_anothers() -> Result<()> {
    let rig = Rig::in_memory().await?;
    let journal = rig.add(async |app, cx, _| {
        if app.name_any() == "modest" {
            cx.get(Watch::<k8s_openapi::api::core::v1::Secret>::typed(), cx.key().namespace(), "token")
                .await?;
        } else if let Some(first) = app.name_any().strip_prefix("greedy") {
            // Each list of versions counts as a kind, and all of these are served.
            for number in 0..32 {
                let kind = format!("v1,v{first}alpha{}/ServiceAccount", number + 1);
                cx.get(Watch::dynamic(kind.parse()?), cx.key().namespace(), "one").await?;
            }
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    let succeeds = async |name: &str| {
        until(name, || journal.calls().iter().any(|call| call.key.name() == name && call.error.is_none()))
            .await
    };
    for name in (1..=8).map(|number| format!("greedy{number}")) {
        rig.scene.create("App", &name).await?;
        succeeds(&name).await?;
    }
    rig.scene.create("App", "greedy9").await?;
    journal.failed("greedy9", "in this namespace have named 256 other kinds that are installed").await?;

    create_in(&rig, &rig.scene.other_namespace("other").await?, "modest").await?;
    succeeds("modest").await
}

#[tokio::test(start_paused = true)]
async fn kinds_that_do_not_exist_keep_no_other_namespace_waiting() -> Result<()> {
    let rig = Rig::in_memory().await?;
    let journal = rig.add(async |app, cx, _| {
        let namespace = cx.key().namespace();
        if app.name_any() == "modest" {
            cx.get(Watch::<ConfigMap>::typed(), namespace, "settings").await?;
        } else if app.name_any().starts_with("greedy") {
            let kind = |number| format!("g{number}.{}.test/v1/Nothing", app.name_any()).parse().unwrap();
            let reads = (0..32).map(|number| cx.get(Watch::dynamic(kind(number)), namespace, "one"));
            futures::future::try_join_all(reads).await?;
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    let other = rig.scene.other_namespace("other").await?;
    let has_succeeded =
        |name: &str| journal.calls().iter().any(|call| call.key.name() == name && call.error.is_none());
    for name in (0..9).map(|number| format!("greedy{number}")) {
        rig.scene.create("App", &name).await?;
        until("32 more kinds", || has_succeeded(&name)).await?;
    }
    create_in(&rig, &other, "modest").await?;
    until("the other namespace", || has_succeeded("modest")).await
}
