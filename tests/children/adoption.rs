//! Adopting and releasing existing objects.

use crate::{children::apply::Rig, support::*};

fn summary(reports: Vec<AdoptionReport>) -> Vec<String> {
    let word = |outcome: &AdoptionOutcome| format!("{outcome:?}").split('(').next().unwrap().to_owned();
    reports.iter().map(|report| format!("{} {}", report.key().name(), word(report.outcome()))).collect()
}

#[tokio::test]
async fn adoption_reports_each_object_is_idempotent_and_can_be_undone() -> Result<()> {
    let Rig { scene, manager, maps, app, proxy: _proxy, .. } = Rig::new().await?;
    let labelled = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "kept"}}});
    let other = scene.create("ConfigMap", "other").await?;
    let free = scene.create_with("ConfigMap", "free", labelled.clone()).await?;
    let taken = scene.create_with("ConfigMap", "taken", merged(owned_by(&other), labelled)).await?;
    let (_running, owner) = (run(&manager), Owner::new(&app)?);
    reach(&maps, State::Ready).await?;
    let adopt = async |adoption| anyhow::Ok(summary(manager.adopt(&owner, &maps, adoption).await?));

    assert_eq!(adopt(Adoption::labelled("team=a").dry_run()).await?, ["free Changed", "taken Refused"]);
    assert_eq!(scene.get("ConfigMap", "free").await?, free);
    assert_eq!(
        adopt(Adoption::named(["missing", " free", "taken"])).await?,
        ["free Changed", "missing NotFound", "taken Refused"]
    );
    assert_eq!(adopt(Adoption::labelled("team=a")).await?, ["free Unchanged", "taken Refused"]);
    assert_eq!(scene.get("ConfigMap", "taken").await?, taken);
    assert_eq!(adopt(Adoption::named(["taken"]).shared()).await?, ["taken Changed"]);
    assert!(adopt(Adoption::labelled("")).await.is_err());

    assert_eq!(
        summary(manager.release(&owner, &maps, Adoption::labelled("team=a")).await?),
        ["free Changed", "taken Changed"]
    );
    for (name, before) in [("free", free), ("taken", taken)] {
        let after = scene.get("ConfigMap", name).await?;
        assert!(
            ["ownerReferences", "annotations"]
                .iter()
                .all(|field| after["metadata"][field] == before["metadata"][field]),
            "{after}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn adoption_from_a_stale_cache_does_not_take_what_was_just_claimed() -> Result<()> {
    let rig = Rig::new().await?;
    let (other, _) =
        (rig.scene.create("ConfigMap", "other").await?, rig.scene.create("ConfigMap", "prize").await?);
    let _running = run(&rig.manager);
    reach(&rig.maps, State::Ready).await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("configmaps"));
    rig.scene.patch("ConfigMap", "prize", owned_by(&other)).await?;
    assert_eq!(
        summary(rig.manager.adopt(&Owner::new(&rig.app)?, &rig.maps, Adoption::named(["prize"])).await?),
        ["prize Refused"]
    );
    Ok(())
}

#[tokio::test]
async fn an_object_adopted_in_another_namespace_is_not_pruned_and_goes_with_its_owner() -> Result<()> {
    let mut rig = Rig::new().await?;
    let elsewhere = rig.scene.other_namespace("elsewhere").await?;
    let earlier_mark = json!({"metadata": {"annotations": {"dynwatch/applied-by": "test/apps"}}});
    let far = rig.scene.cluster.apply(&merged(config_map(&elsewhere, "far"), earlier_mark)).await?;
    rig.maps = rig.manager.watch(Watch::typed().namespaces([&rig.scene.ns, &elsewhere]))?;
    let journal = rig.add(move |_, cx, maps| {
        let adoption = Adoption::named(["far"]).namespace(&elsewhere);
        async move { Ok(cx.adopt(&maps, adoption).await.map(|_| Action::done().prune())?) }
    });
    let _running = run(&rig.manager);
    rig.scene.until("App", "a", |app| exists(&app["metadata"]["finalizers"])).await?;
    rig.poke(&journal).await?;
    assert!(rig.scene.cluster.get(&far).await?.is_some());
    rig.scene.delete("App", "a").await?;
    rig.scene.cluster.wait_for(&far, Value::is_null).await?;
    Ok(())
}
