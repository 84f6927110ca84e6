//! A child that someone's webhook guards.

use kube::api::PropagationPolicy;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_child_is_replaced_if_a_webhook_calls_it_immutable_and_not_for_another_refusal() -> Result<()> {
    let stage = Stage::new().await?;
    let scene = &stage.scene;
    let _vendor = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            webhooks.validate(stage.hook::<DynamicObject>(), (), |widget, admission, ()| async move {
                admission.warn("seen");
                let (old, why) = (admission.old()?, widget.data["spec"]["why"].as_str().unwrap_or_default());
                if old.is_some_and(|old| old.data["spec"] != widget.data["spec"]) {
                    Err(why.into())
                } else {
                    Ok(())
                }
            })?;
            Ok(webhooks)
        })
        .await?;
    stage.until_witnessed().await?;
    scene.install("App").await?;
    let manager = scene.manager();
    let widgets = scene.watch(&manager, "Widget");
    let journal = add(
        &manager,
        Controller::new("apps", &scene.watch(&manager, "App")).owns(&widgets),
        move |app, cx| {
            let body = Partial::new(json!({"metadata": {"name": "w"}, "spec": app.data["spec"]}));
            let apply = cx.apply(&widgets, body).replace(PropagationPolicy::Background);
            async { Ok(apply.await.map(|_| Action::done())?) }
        },
    );
    let _running = run(&manager);
    let want = |why: &str| scene.create_with("App", "a", json!({"spec": {"why": why}}));
    want("").await?;
    let first = scene.until("Widget", "w", exists).await?;
    want("not on a Friday").await?;
    journal.failed("a", "denied the request").await?;
    assert_eq!(scene.get("Widget", "w").await?, first);
    want("the spec is Immutable").await?;
    scene
        .until("Widget", "w", |now| exists(now) && now["metadata"]["uid"] != first["metadata"]["uid"])
        .await
        .map(drop)
}
