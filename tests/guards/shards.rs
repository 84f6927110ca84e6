//! A pass whose owner has moved to another shard.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::{children::apply::Rig, support::*};

async fn rig_of_shard() -> Result<Rig> {
    let mut rig = Rig::new().await?;
    rig.scene.patch("App", "a", json!({"metadata": {"labels": {"shard": "one"}}})).await?;
    rig.apps = rig.manager.watch(rig.scene.describe("App").labels("shard=one"))?;
    Ok(rig)
}

#[tokio::test]
async fn a_pass_whose_owner_has_left_the_shard_writes_no_more() -> Result<()> {
    let rig = rig_of_shard().await?;
    let gate = Arc::new(Semaphore::new(0));
    let waits = gate.clone();
    let journal = rig.add(move |_, cx, maps| {
        let gate = waits.clone();
        async move {
            let api = kube::Api::<ConfigMap>::namespaced(cx.client(), cx.key().namespace());
            let create = async |name: &str| {
                let map = serde_json::from_value(config_map(cx.key().namespace(), name)).unwrap();
                api.create(&Default::default(), &map).await
            };
            cx.apply(&maps, named("before")).await?;
            create("by-client").await?;
            let _permit = gate.acquire().await;
            cx.set_status(json!({"by": "the old shard"}));
            let refusals = [
                create("late-by-client").await.err().map(|error| error.to_string()),
                cx.apply(&maps, named("after")).await.err().map(|error| error.to_string()),
            ];
            Err(format!(
                "{} refused",
                refusals.iter().flatten().filter(|text| text.contains("has left")).count()
            )
            .into())
        }
    });
    let _running = run(&rig.manager);
    holds(&rig.maps, &["before", "by-client"]).await?;
    rig.scene.patch("App", "a", json!({"metadata": {"labels": {"shard": "two"}}})).await?;
    holds(&rig.apps, &[]).await?;

    let writes = rig.writes();
    gate.add_permits(1);
    journal.reconciled("a").await?;
    rig.idle().await?;
    assert_eq!(rig.writes(), writes);
    journal.failed("a", "2 refused").await?;
    assert_eq!(logged(&[&format!("App {}/a writes no more", rig.scene.ns)]).len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_pass_that_takes_its_own_object_out_of_the_watch_still_writes_its_status() -> Result<()> {
    let rig = rig_of_shard().await?;
    let apps = rig.apps.clone();
    add(&rig.manager, Controller::new("apps", &apps).edits(&apps), move |_, cx| {
        let apps = apps.clone();
        async move {
            let app = apps.installed()?.unwrap().entry(cx.key().namespace(), "a")?.unwrap();
            cx.edit(&apps, &app, json!({"metadata": {"labels": {"shard": "done"}}})).await?;
            cx.publish_event("Done", "it is done").await;
            cx.set_status(json!({"done": true}));
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| app["status"]["done"] == true).await?;
    assert_eq!(events(&rig.scene).await?.len(), 1);
    rig.idle().await?;
    assert_eq!(names(&rig.apps), Some(Vec::new()), "the answer has brought it back");
    Ok(())
}
