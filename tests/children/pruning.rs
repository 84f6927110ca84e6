//! Pruning, and each guard on it.

use crate::{children::apply::Rig, support::*};

/// Applies the ConfigMaps that `spec.apply` names, keeps those in `spec.keep`, and goes on after errors.
fn pruner(rig: &Rig) -> Journal {
    rig.add(async |app, cx, maps| {
        let listed = |field| {
            serde_json::from_value::<Vec<String>>(app.data["spec"][field].clone()).unwrap_or_default()
        };
        for name in listed("apply") {
            let _ = cx.apply(&maps, named(&name)).await;
        }
        for name in listed("keep") {
            cx.keep(&maps.installed()?.unwrap().entry(cx.key().namespace(), &name)?.unwrap());
        }
        match app.data["spec"]["end"].as_str() {
            Some("without pruning") => Ok(Action::done()),
            Some("failing") => Err("no luck".into()),
            _ => Ok(Action::done().prune()),
        }
    })
}

pub async fn started(children: &[&str]) -> Result<(Rig, Journal, Running)> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"apply": children})).await?;
    let (journal, running) = (pruner(&rig), run(&rig.manager));
    holds(&rig.maps, children).await?;
    Ok((rig, journal, running))
}

pub fn deletes(rig: &Rig) -> usize {
    rig.proxy.count(|request| request.method() == "DELETE")
}

#[tokio::test]
async fn only_this_controllers_unwanted_children_of_this_owner_go() -> Result<()> {
    let (rig, journal, _running) = started(&["kept", "stays", "unwanted"]).await?;
    let mark = |by| json!({"metadata": {"annotations": {"dynwatch/applied-by": by}}});
    let namesake = merged(rig.app.clone(), json!({"metadata": {"uid": "an-earlier-one"}}));
    let mut not_controlling = owned_by(&rig.app);
    not_controlling["metadata"]["ownerReferences"][0]["controller"] = false.into();
    for (name, fields) in [
        ("no-mark", owned_by(&rig.app)),
        ("no-owner", mark("test/apps")),
        ("not-controlled", merged(not_controlling, mark("test/apps"))),
        ("other-mark", merged(owned_by(&rig.app), mark("test/other"))),
        ("other-uid", merged(owned_by(&namesake), mark("test/apps"))),
    ] {
        rig.scene.create_with("ConfigMap", name, fields).await?;
    }
    until("the cache", || names(&rig.maps).is_some_and(|names| names.len() == 8)).await?;
    rig.set_spec(json!({"apply": ["stays"], "keep": ["kept"]})).await?;
    rig.poke(&journal).await?;
    holds(&rig.maps, &["kept", "no-mark", "no-owner", "not-controlled", "other-mark", "other-uid", "stays"])
        .await?;
    assert_eq!(deletes(&rig), 1);
    Ok(())
}

#[tokio::test]
async fn nothing_goes_unless_the_pass_asks_and_every_apply_succeeded() -> Result<()> {
    let (rig, journal, _running) = started(&["child"]).await?;
    for spec in
        [json!({"end": "without pruning"}), json!({"end": "failing"}), json!({"apply": ["Not A Name"]})]
    {
        rig.set_spec(spec).await?;
        rig.poke(&journal).await?;
        assert_eq!(deletes(&rig), 0);
    }
    rig.set_spec(json!({})).await?;
    holds(&rig.maps, &[]).await
}

#[tokio::test]
async fn a_stale_kind_is_pruned_only_when_it_recovers() -> Result<()> {
    let (rig, journal, _running) = started(&["child"]).await?;
    let down = rig.proxy.inject(Fault::status(500, "down"), watches_of("configmaps"));
    rig.proxy.cut();
    reach(&rig.maps, State::Stale).await?;
    rig.set_spec(json!({})).await?;
    rig.poke(&journal).await?;
    assert_eq!(deletes(&rig), 0);
    drop(down);
    within(std::time::Duration::from_secs(45), "a wake-up before the fallback timer", || async {
        deletes(&rig) == 1
    })
    .await?;
    holds(&rig.maps, &[]).await
}

#[tokio::test]
async fn an_unsynced_kind_never_reads_as_empty_and_is_not_pruned() -> Result<()> {
    let (mut rig, _, running) = started(&["child"]).await?;
    running.stop().await?;
    rig.set_spec(json!({})).await?;
    rig.manager = builder(rig.proxy.config()).start_timeout(POLL).build()?;
    (rig.apps, rig.maps) = (rig.scene.watch(&rig.manager, "App"), rig.scene.config_maps(&rig.manager));
    let stall = rig.proxy.inject(Fault::stall(), lists_of("configmaps"));
    let journal = rig.add(async |_, cx, _| {
        cx.set_condition(cx.children()?.ready_condition());
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    assert!(matches!(rig.maps.installed(), Err(Error::Unavailable(why)) if why.state() == State::Syncing));
    assert_eq!(deletes(&rig), 0);
    assert_eq!(condition(&rig.scene.get("App", "a").await?, "Ready")["status"], "Unknown");
    drop(stall);
    rig.scene.until("ConfigMap", "child", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn a_child_released_behind_the_caches_back_survives() -> Result<()> {
    let (rig, journal, _running) = started(&["child"]).await?;
    rig.poke(&journal).await?;
    let lag = rig.proxy.inject(Fault::stall(), watches_of("configmaps"));
    rig.scene.patch("ConfigMap", "child", json!({"metadata": {"ownerReferences": null}})).await?;
    rig.set_spec(json!({})).await?;
    until("a refused delete and its retry", || deletes(&rig) >= 2).await?;
    drop(lag);
    rig.poke(&journal).await?;
    assert!(exists(&rig.scene.get("ConfigMap", "child").await?));
    Ok(())
}

#[tokio::test]
async fn a_version_switch_prunes_nothing_and_a_removed_kind_counts_as_clean() -> Result<()> {
    let rig = Rig::new().await?;
    let crd = rig.scene.crd("Part").versions(&["v1beta1"]);
    rig.scene.cluster.install(&crd).await?;
    let parts = rig.manager.watch(Watch::dynamic(format!("{}/v1,v1beta1/Part", rig.scene.group).parse()?))?;
    let owned = parts.clone();
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps).owns(&parts), move |_, cx| {
        let parts = owned.clone();
        async move {
            if parts.installed()?.is_some() {
                cx.apply(&parts, named("p")).await?;
            }
            Ok(Action::done().prune())
        }
    });
    let _running = run(&rig.manager);
    holds(&parts, &["p"]).await?;
    let crd = crd.versions(&["v1"]);
    rig.scene.cluster.install(&crd).await?;
    until("the switch", || parts.availability().version() == Some("v1")).await?;
    rig.poke(&journal).await?;
    rig.scene.cluster.uninstall(&crd).await?;
    reach(&parts, State::Absent).await?;
    rig.poke(&journal).await?;
    assert_eq!((deletes(&rig), journal.calls().pop().unwrap().error), (0, None));
    Ok(())
}

#[tokio::test]
async fn nothing_goes_by_the_word_of_an_owner_that_may_be_out_of_date() -> Result<()> {
    let (rig, journal, _running) = started(&["child"]).await?;
    let down = rig.proxy.inject(Fault::status(500, "down"), watches_of("apps"));
    rig.proxy.cut();
    tokio::try_join!(reach(&rig.apps, State::Stale), reach(&rig.maps, State::Stale))?;
    reach(&rig.maps, State::Ready).await?;
    // As the previous leader would have left things.
    rig.set_spec(json!({"apply": ["child", "newer"]})).await?;
    let marked = json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}});
    journal
        .again("a", rig.scene.create_with("ConfigMap", "newer", merged(owned_by(&rig.app), marked)))
        .await?;
    rig.idle().await?;
    drop(down);
    rig.poke(&journal).await?;
    assert_eq!(deletes(&rig), 0);
    Ok(())
}

#[tokio::test]
async fn a_404_for_the_version_is_not_taken_for_a_deleted_child() -> Result<()> {
    let (rig, _, _running) = started(&["child"]).await?;
    let unserved =
        rig.proxy.inject(Fault::body(404, "404 page not found"), |request| request.method() == "DELETE");
    rig.set_spec(json!({})).await?;
    until("a retry", || deletes(&rig) >= 2).await?;
    assert_eq!(names(&rig.maps).unwrap(), ["child"]);
    drop(unserved);
    rig.scene.until("ConfigMap", "child", Value::is_null).await.map(drop)
}
