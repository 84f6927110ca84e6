//! Prunes that nobody has asked for are slow and loud.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::*;
use crate::children::apply::Rig;

fn maps(app: &DynamicObject, count: usize) -> Vec<Value> {
    Vec::from_iter(
        (0..count)
            .map(|number| config_map(&app.namespace().unwrap(), &format!("{}-{number}", app.name_any()))),
    )
}

fn pruned(manager: &Manager, asked: &str) -> f64 {
    metric(&manager.metrics(), "dynwatch_pruned_total", &[asked]).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_minute_of_a_release_that_wants_nothing_loses_no_claim_or_password_of_200_databases() -> Result<()>
{
    let database = |app: &DynamicObject| {
        let object = |kind| child("v1", kind, &app.namespace().unwrap(), &app.name_any());
        let password = json!({"stringData": {"password": fastrand::u64(..).to_string()}, "options": "once"});
        [
            maps(app, 1),
            vec![
                merged(object("PersistentVolumeClaim"), claim_spec("fast")),
                merged(object("Secret"), password),
            ],
        ]
        .concat()
    };
    let fleet = Fleet::new(&[CLAIM, SECRET, MAP]).await?;
    let data = async || {
        let all = [fleet.all(CLAIM).await?, fleet.all(SECRET).await?].concat();
        anyhow::Ok(Vec::from_iter(
            all.iter().map(|object| json!([object["metadata"]["uid"], object["data"], is_going(object)])),
        ))
    };
    fleet.create_apps(200).await?;
    let (_, running) = fleet.start(database)?;
    fleet.until_all(SECRET, |secrets| secrets.len() == 200).await?;
    running.stop().await?;
    let before = data().await?;

    let began = Instant::now();
    let (manager, running) = fleet.start(nothing)?;
    let says_so =
        |app: &Value| condition(app, "Held")["message"].to_string().contains("dynwatch/confirm-data=");
    fleet.until_all(&fleet.app_kind(), |apps| apps.iter().all(says_so)).await?;
    tokio::time::sleep_until((began + Duration::from_secs(60)).into()).await;
    until("the metrics", || held_count(&manager, "brake") + pruned(&manager, "false") == 200.0).await?;
    assert_eq!((held_count(&manager, "data"), failures(&manager)), (400.0, 0.0));
    running.stop().await?;
    // A tenth of the 600 children in five minutes, which a new process earns bit by bit.
    let allowed = began.elapsed().as_secs() as usize * 60 / 300;
    println!("{} of the 200 other children were pruned in {:?}", fleet.deletes(), began.elapsed());
    assert!((1..=allowed).contains(&fleet.deletes()), "{} of {allowed}", fleet.deletes());
    assert_eq!(logged(&["WARN", "would destroy data", &format!("-n {} ", fleet.scene.ns)]).len(), 200);
    fleet.warned("Held", "waits to prune").await?;

    let (manager, _running) = fleet.start(database)?;
    fleet
        .until_all(&fleet.app_kind(), |apps| apps.iter().all(|app| condition(app, "Held").is_null()))
        .await?;
    assert_eq!((fleet.all(MAP).await?.len(), held_count(&manager, "data")), (200, 0.0));
    assert!(before.len() == 400 && data().await? == before);
    Ok(())
}

#[tokio::test]
async fn an_edit_prunes_at_full_speed_but_aloud() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?;
    let children = Vec::from_iter((0..50).map(|number| fleet.object(MAP, &format!("m{number}"))));
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&Vec::from_iter(&children)).await?;
    fleet.want(&[]).await?;
    assert_eq!((fleet.deletes(), pruned(&manager, "true"), pruned(&manager, "false")), (50, 50.0, 0.0));
    fleet.warned("Pruned", "has pruned 50 children").await
}

#[tokio::test]
async fn a_kind_that_comes_prunes_at_full_speed() -> Result<()> {
    let fleet = Fleet::new(&[MAP, "GROUP/v1/Route"]).await?;
    fleet.create_apps(5).await?;
    let (manager, _running) =
        fleet.start(|app| maps(app, 10).iter().map(|map| with(map, "fallback")).collect())?;
    fleet.until_all(MAP, |maps| maps.len() == 50).await?;
    fleet.scene.install("Route").await?;
    until("the prunes", || pruned(&manager, "true") == 50.0).await
}

#[tokio::test]
async fn a_release_that_drops_a_few_children_is_not_held() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?;
    fleet.create_apps(15).await?;
    let (_, running) = fleet.start(|app| maps(app, 4))?;
    fleet.until_all(MAP, |maps| maps.len() == 60).await?;
    running.stop().await?;
    let (manager, _running) = fleet.start(|app| maps(app, 3))?;
    // An allowance that is earned bit by bit would take four minutes.
    until("the prunes", || pruned(&manager, "false") == 15.0).await
}

#[tokio::test]
async fn what_is_braked_stays_so_under_new_leaders_until_it_is_confirmed_on_the_lease() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?.with_lease().await?;
    fleet.create_apps(3).await?;
    let has_bug = Arc::new(AtomicBool::new(false));
    let wants = move |has_bug: Arc<AtomicBool>| {
        move |app: &DynamicObject| maps(app, if has_bug.load(Relaxed) { 0 } else { 15 })
    };
    let (mut manager, mut running) = fleet.start(wants(has_bug.clone()))?;
    fleet.until_all(&fleet.app_kind(), |apps| apps.iter().all(|app| exists(&app["status"]))).await?;
    // The pass that the events of the children cause must be over too.
    for app in ["a0", "a1", "a2"] {
        fleet.poke_app(app).await?;
    }
    has_bug.store(true, Relaxed);
    for app in ["a0", "a1", "a2"] {
        fleet.poke_app(app).await?;
    }
    // Some are gone, and once an App's own are confirmed, the rest would fit in a new allowance.
    fleet.run_command(&fleet.held("a2", "Brake", "a2-0").await?).await?;
    fleet.is_free("a2").await?;
    fleet.held("a1", "Brake", "a1-").await?;

    for _ in 0..3 {
        running.stop().await?;
        let left = fleet.all(MAP).await?.len();
        (manager, running) = fleet.start(wants(has_bug.clone()))?;
        until("the holds", || held_count(&manager, "brake") == left as f64).await?;
    }
    assert!(fleet.all(MAP).await?.len() >= 10);

    let offered = || logged(&["WARN", "To go ahead with all", &format!("-n {} lease/test", fleet.scene.ns)]);
    let key = Key::new(&fleet.scene.ns, "a1");
    let command = || {
        manager.history(&key).unwrap()[0].waits_for.iter().find(|line| line.contains("lease/test")).cloned()
    };
    until("the command for all", || {
        command().is_some_and(|line| {
            offered().last().is_some_and(|logged| logged.contains(&line[line.find("kubectl").unwrap()..]))
        })
    })
    .await?;
    fleet.run_command(&command().unwrap()).await?;
    fleet.until_all(MAP, <[Value]>::is_empty).await?;
    fleet.is_free("a1").await
}

#[tokio::test]
async fn crashes_do_not_refill_the_brake_where_no_status_can_be_written() -> Result<()> {
    let fleet = Fleet::new(&[MAP]).await?;
    fleet.create_apps(6).await?;
    let (_, running) = fleet.start(|app| maps(app, 10))?;
    fleet.until_all(MAP, |maps| maps.len() == 60).await?;
    running.stop().await?;
    let _refused = fleet.proxy.inject(Fault::status(403, "no"), about("status"));
    let began = Instant::now();
    for _ in 0..3 {
        let (manager, running) = fleet.start(nothing)?;
        until("the holds", || held_count(&manager, "brake") as usize + fleet.deletes() == 60).await?;
        running.crash().await;
    }
    assert!(fleet.deletes() as u64 <= began.elapsed().as_secs() / 15);
    Ok(())
}

#[tokio::test]
async fn children_of_kinds_that_passes_name_stay_braked_after_a_restart() -> Result<()> {
    let mut rig = Rig::new().await?;
    let start = |rig: &Rig, count: usize| {
        add(&rig.manager, Controller::new("apps", &rig.apps).may_own_any(), move |app, cx| async move {
            for map in maps(&app, count) {
                let watch = cx.owns(Watch::<ConfigMap>::typed()).await?.unwrap();
                cx.apply(&watch, Partial::new(map)).await?;
            }
            Ok(Action::done().prune())
        });
        run(&rig.manager)
    };
    let mut running = start(&rig, 30);
    until("the children", || names(&rig.maps).is_some_and(|names| names.len() == 30)).await?;
    let mut conditions = Vec::new();
    for _ in 0..2 {
        running.stop().await?;
        rig.renew();
        running = start(&rig, 0);
        until("the holds", || held_count(&rig.manager, "brake") > 20.0).await?;
        rig.idle().await?;
        conditions.push(condition(&rig.scene.get("App", "a").await?, "Held")["lastTransitionTime"].clone());
    }
    assert!(exists(&conditions[0]) && conditions[0] == conditions[1], "{conditions:?}");
    Ok(())
}
