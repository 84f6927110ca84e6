//! The options of a delete, and kinds that are not to be deleted.

use std::time::Duration;

use kube::api::PropagationPolicy::{Background, Foreground, Orphan};

use crate::{
    children::{apply::Rig, readiness::pod_template},
    support::*,
};

#[tokio::test]
async fn a_delete_takes_a_propagation() -> Result<()> {
    let rig = Rig::new().await?;
    for name in ["orphan", "foreground"] {
        rig.scene.create("ConfigMap", name).await?;
    }
    rig.add(async |_, cx, maps| {
        for map in maps.installed()?.iter().flat_map(Cache::entries).filter(|map| !map.is_deleting()) {
            cx.delete(&maps, &map)
                .propagation(if map.name() == "orphan" { Orphan } else { Foreground })
                .await?;
        }
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    for (name, finalizer) in [("orphan", "orphan"), ("foreground", "foregroundDeletion")] {
        rig.scene.until("ConfigMap", name, |map| map["metadata"]["finalizers"] == json!([finalizer])).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_delete_takes_a_grace_period() -> Result<()> {
    let rig = Rig::new().await?;
    // The server deletes a Pod without a node at once.
    let pod = merged(
        merged(rig.manifest("v1/Pod", "p"), pod_template("Never")),
        json!({"spec": {"nodeName": "n"}}),
    );
    rig.scene.cluster.apply(&pod).await?;
    rig.add_for(rig.built_in("v1/Pod"), Controller::owns, async |_, cx, pods| {
        let all = pods.installed()?.unwrap().entries();
        let deletes = all.iter().map(|pod| cx.delete(&pods, pod).grace_period(Duration::from_millis(6500)));
        futures::future::try_join_all(deletes).await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    let has_period = |pod: &Value| pod["metadata"]["deletionGracePeriodSeconds"] == 7;
    Ok(rig.scene.cluster.wait_for(&pod, has_period).await.map(drop)?)
}

#[tokio::test]
async fn a_changed_object_is_deleted_only_on_request_and_never_a_namesake_or_one_that_is_now_kept()
-> Result<()> {
    let rig = Rig::new().await?;
    for name in ["changed", "kept", "namesake", "strict"] {
        rig.scene.create("ConfigMap", name).await?;
    }
    let scene = rig.scene.clone();
    let journal = rig.add(move |_, cx, maps| {
        let scene = scene.clone();
        async move {
            for map in maps.installed()?.unwrap().entries() {
                if map.name() == "namesake" {
                    scene.delete("ConfigMap", "namesake").await?;
                }
                let annotations = json!({"dynwatch/keep": (map.name() == "kept").to_string()});
                scene
                    .create_with("ConfigMap", map.name(), json!({"metadata": {"annotations": annotations}}))
                    .await?;
                let delete = cx.delete(&maps, &map);
                let deleted = if map.name() == "strict" { delete } else { delete.even_if_changed() }.await;
                assert_eq!(
                    deleted.map_err(|error| error.is_conflict()).err(),
                    (map.name() == "strict").then_some(true)
                );
            }
            Err(Terminal::new("done").into())
        }
    });
    let _running = run(&rig.manager);
    journal.failed("a", "done").await?;
    holds(&rig.maps, &["kept", "namesake", "strict"]).await
}

#[tokio::test]
async fn a_pass_prunes_some_kinds_and_keeps_all_of_another() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"name": "first"})).await?;
    let accounts = rig.manager.watch(rig.built_in("v1/ServiceAccount"))?;
    // A second watch that shows the same children must not get them pruned.
    let names_only =
        rig.manager.watch(Watch::metadata("v1/configmaps".parse()?).namespaces([&rig.scene.ns]))?;
    let controller = Controller::new("apps", &rig.apps).owns(&rig.maps).owns(&names_only).owns(&accounts);
    let (maps, watched) = (rig.maps.clone(), accounts.clone());
    let journal = add(&rig.manager, controller, move |app, cx| {
        let child = named(app.data["spec"]["name"].as_str().unwrap());
        let (map, account) = (cx.apply(&maps, child.clone()), cx.apply(&accounts, child));
        cx.keep_all(&names_only);
        async { Ok(map.await.and(account.await).map(|_| Action::done().prune())?) }
    });
    let _running = run(&rig.manager);
    holds(&watched, &["first"]).await?;
    rig.set_spec(json!({"name": "second"})).await?;
    holds(&watched, &["second"]).await?;
    rig.poke(&journal).await?;
    assert_eq!(names(&rig.maps).unwrap(), ["first", "second"]);
    Ok(())
}

#[tokio::test]
async fn a_kind_is_owned_under_a_role_that_cannot_delete_it() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let far = scene.other_namespace("far").await?;
    let describe = |manager: &Manager| {
        let apps = manager.watch(scene.describe("App").plural("apps"))?;
        let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces([&far]))?;
        let (controller, far) = (Controller::new("apps", &apps).owns_without_deleting(&maps), far.clone());
        anyhow::Ok(add(manager, controller.finalizer("a.test/b"), move |app, cx| {
            let (maps, body) =
                (maps.clone(), Partial::new(config_map(&far, app.data["spec"]["name"].as_str().unwrap())));
            async move {
                let child = cx.apply(&maps, body.clone()).await?;
                match app.data["spec"]["then"].as_str() {
                    Some("delete") => cx.delete(&maps, &child).await?,
                    Some(_) => drop(cx.apply(&maps, body).replace(Background).await?),
                    None => {}
                }
                Ok(Action::done().prune())
            }
        }))
    };
    let proxy = Proxy::start_http2(scene.under_derived_role(describe).await?).await?;
    let manager = manager(proxy.config());
    let (journal, _running) = (describe(&manager)?, run(&manager));
    assert!(!manager.rbac(Rbac::new("a", "a"))?.to_string().contains(r#""delete""#));
    for (name, then) in
        [("first", None), ("second", None), ("second", Some("delete")), ("second", Some("replace"))]
    {
        let app = scene.create_with("App", "a", json!({"spec": {"name": name}})).await?;
        let app = scene.cluster.patch(&app, json!({"spec": {"then": then}})).await?;
        let is_answer = |call: &Call| {
            let is_refused = call.error.as_ref().is_some_and(|error| error.contains("owns_without_deleting"));
            call.object.as_ref().unwrap().data["spec"] == app["spec"] && is_refused == then.is_some()
        };
        until("the pass", || journal.calls().iter().any(is_answer)).await?;
    }
    scene.delete("App", "a").await?;
    scene.until("App", "a", Value::is_null).await?;
    assert_eq!(proxy.count(|request| request.method() == "DELETE"), 0);
    assert!(!logged(&[&far, "/second", "owned without deleting"]).is_empty());
    Ok(())
}
