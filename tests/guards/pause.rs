//! Pausing an owner, or the whole operator.

use super::*;
use crate::children::apply::Rig;

const PAUSED: &str = "dynwatch/paused";

#[tokio::test]
async fn a_paused_owner_says_so_and_catches_up_though_a_filter_ignores_annotations() -> Result<()> {
    let rig = Rig::new().await?;
    let by_generation = |controller: Controller<_>| {
        controller.filter(&rig.apps, |old, new| old.generation() != new.generation())
    };
    let journal = rig.add_mirror(rig.built_in(MAP), |controller| {
        by_generation(controller).pausable().finalizer("test.dev/cleanup")
    })?;
    let pause = |value: Option<&str>| {
        rig.scene.patch("App", "a", json!({"metadata": {"annotations": {PAUSED: value}}}))
    };
    let is_paused = |app: &Value| condition(app, "Paused")["status"] == "True";
    rig.set_spec(json!({"children": [{"metadata": {"name": "old"}}]})).await?;
    let _running = run(&rig.manager);
    holds(&rig.maps, &["old"]).await?;
    pause(Some("true")).await?;
    rig.scene.until("App", "a", is_paused).await?;
    let passes = journal.passes("a");
    rig.set_spec(json!({"children": [{"metadata": {"name": "new"}}]})).await?;
    journal.again(MARKER, rig.scene.create("App", MARKER)).await?;
    rig.idle().await?;
    assert_eq!((journal.passes("a"), names(&rig.maps).unwrap()), (passes, vec!["old".into()]));
    assert_eq!(metric(&rig.manager.metrics(), "dynwatch_paused_objects", &[]), Some(1.0));

    pause(None).await?;
    holds(&rig.maps, &["new"]).await?;
    rig.scene.until("App", "a", |app| condition(app, "Paused").is_null()).await?;
    pause(Some("yes")).await?;
    rig.scene.until("App", "a", is_paused).await?;
    rig.scene.delete("App", "a").await?;
    rig.scene.until("App", "a", Value::is_null).await.map(drop)
}

#[tokio::test]
async fn by_default_the_annotation_pauses_nothing_and_the_operators_own_conditions_stay() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.patch("App", "a", json!({"metadata": {"annotations": {PAUSED: "true"}}})).await?;
    let journal = rig.add(async |_, cx, _| {
        for type_ in ["Held", "Paused"] {
            cx.set_condition(Condition::new(type_, false, "Ours", ""));
        }
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    rig.poke(&journal).await?;
    let app = rig.scene.get("App", "a").await?;
    assert_eq!(["Held", "Paused"].map(|type_| &condition(&app, type_)["reason"]), ["Ours"; 2]);
    Ok(())
}

#[tokio::test]
async fn a_paused_lease_is_kept_and_stops_every_write() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?.with_lease().await?;
    let lease = fleet.object("coordination.k8s.io/v1/Lease", "test");
    let map = fleet.object(MAP, "map");
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&[]).await?;
    let paused = fleet.annotate(&lease, PAUSED, Some("true")).await?;
    until("the pause", || metric(&manager.metrics(), "dynwatch_lease_paused", &[]) == Some(1.0)).await?;
    let writes = || fleet.proxy.count(|request| request.is_write() && !about("leases")(request));
    let before = writes();
    fleet.scene.create_with("App", "a", json!({"spec": {"children": [map]}})).await?;
    until("the queue", || metric(&manager.metrics(), "workqueue_depth", &["priority=\"0\""]) == Some(1.0))
        .await?;
    let api = kube::Api::<ConfigMap>::default_namespaced(manager.client());
    assert!(api.create(&Default::default(), &serde_json::from_value(map.clone())?).await.is_err());
    let last = fleet.get(&lease).await?;
    let renewed = fleet
        .scene
        .cluster
        .wait_for(&lease, |now| now["spec"]["renewTime"] != last["spec"]["renewTime"])
        .await?;
    assert_eq!((writes(), &renewed["spec"]["holderIdentity"]), (before, &paused["spec"]["holderIdentity"]));
    assert_eq!(metric(&manager.metrics(), "leader_election_master_status", &[]), Some(1.0));

    fleet.annotate(&lease, PAUSED, None).await?;
    fleet.scene.cluster.wait_for(&map, exists).await?;
    Ok(())
}
