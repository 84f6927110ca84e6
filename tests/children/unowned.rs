//! Children that lose their owner, or have another than the object being reconciled.

use crate::{
    children::apply::{Rig, add_with},
    support::*,
};

#[tokio::test]
async fn a_child_that_becomes_unowned_loses_its_owner_also_if_it_is_made_once_or_elsewhere() -> Result<()> {
    for (is_once, is_elsewhere) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::new().await?;
        let namespace =
            if is_elsewhere { rig.scene.other_namespace("far").await? } else { rig.scene.ns.clone() };
        let map = config_map(&namespace, "child");
        let watch = Watch::dynamic("v1/ConfigMap".parse()?).namespaces([&namespace]);
        let journal = rig.add_for(
            watch,
            |controller, watch| controller.owns(watch),
            move |app, cx, watch| {
                let apply = cx.apply(&watch, Partial::new(app.data["spec"]["child"].clone()));
                let apply = if is_once { apply.once() } else { apply };
                let apply = if app.data["spec"]["free"] == true { apply.unowned() } else { apply };
                async { Ok(apply.await.map(|_| Action::done().prune())?) }
            },
        );
        rig.set_spec(json!({"child": map})).await?;
        let _running = run(&rig.manager);
        let names_owner = |map: &Value| {
            let metadata = &map["metadata"];
            json!([metadata["ownerReferences"], metadata["annotations"]])
                .to_string()
                .contains(rig.app["metadata"]["uid"].as_str().unwrap())
        };
        let owned = rig.scene.cluster.wait_for(&map, names_owner).await?;
        rig.set_spec(json!({"child": map, "free": true})).await?;
        rig.scene.cluster.wait_for(&map, |map| !names_owner(map)).await?;
        rig.poke(&journal).await?;
        assert_eq!(rig.scene.cluster.get(&map).await?.unwrap()["metadata"]["uid"], owned["metadata"]["uid"]);
        assert!(journal.calls().iter().all(|call| call.error.is_none()), "{:?}", journal.calls());
    }
    Ok(())
}

#[tokio::test]
async fn a_child_can_have_another_child_as_its_owner_and_an_entry_tells_that() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"n": "1"})).await?;
    let journal = rig.add(async |app, cx, maps| {
        let parent = cx.apply(&maps, named("parent")).await?;
        let metadata =
            json!({"name": "leaf", "namespace": cx.key().namespace(), "annotations": {"unset": null}});
        let mut leaf = Partial::new(json!({"metadata": metadata, "data": app.data["spec"]}));
        Owner::from(&*parent).control(&mut leaf)?;
        let leaf = cx.apply(&maps, leaf).unowned().await?;
        assert_eq!(leaf.owner_references()[0].uid, parent.uid());
        assert_eq!(leaf.created(), leaf.object()?.metadata.creation_timestamp.as_ref().map(|time| time.0));
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.set_spec(json!({"n": "2"})).await?;
    rig.scene.until("ConfigMap", "leaf", |leaf| leaf["data"]["n"] == "2").await?;
    rig.scene.delete("ConfigMap", "parent").await?;
    let parent = rig.scene.until("ConfigMap", "parent", exists).await?;
    rig.scene
        .until("ConfigMap", "leaf", |leaf| {
            leaf["metadata"]["ownerReferences"][0]["uid"] == parent["metadata"]["uid"]
        })
        .await
        .map(drop)
}

#[tokio::test]
async fn a_child_that_was_made_once_follows_its_owners_version() -> Result<()> {
    let rig = Rig::new().await?;
    let mut owned = merged(rig.manifest("v1/Secret", "child"), owned_by(&rig.app));
    owned["metadata"]["ownerReferences"][0]["apiVersion"] = format!("{}/v1alpha1", rig.scene.group).into();
    rig.scene.cluster.apply(&owned).await?;
    rig.set_spec(json!({"child": rig.manifest("v1/Secret", "child")})).await?;
    add_with(&rig, "v1/Secret", |apply| apply.once());
    let _running = run(&rig.manager);
    let follows =
        |secret: &Value| secret["metadata"]["ownerReferences"][0]["apiVersion"] == rig.app["apiVersion"];
    Ok(rig.scene.cluster.wait_for(&owned, follows).await.map(drop)?)
}

#[tokio::test]
async fn an_unowned_child_that_is_made_once_keeps_the_owner_that_its_body_names() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |app, cx, maps| {
        let mut child =
            Partial::new(json!({"metadata": {"name": "child", "namespace": cx.key().namespace()}}));
        Owner::new(&*app)?.share(&mut child)?;
        Ok(cx.apply(&maps, child).unowned().once().await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.poke(&journal).await?;
    let child = rig.scene.get("ConfigMap", "child").await?;
    assert_eq!(child["metadata"]["ownerReferences"][0]["uid"], rig.app["metadata"]["uid"]);
    Ok(())
}
