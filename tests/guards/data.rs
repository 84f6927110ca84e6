//! What cannot be made again is deleted only when someone confirms.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::*;
use crate::children::apply::Rig;

#[tokio::test]
async fn a_claim_that_is_left_out_is_held_and_shown_until_its_command_is_run() -> Result<()> {
    let fleet = Fleet::new(&[CLAIM]).await?;
    let [first, second] = ["first", "second"].map(|name| fleet.child(CLAIM, name, claim_spec("fast")));
    let (manager, running) = fleet.start(as_listed)?;
    fleet.want(&[&first, &second]).await?;
    fleet.want(&[&second]).await?;

    let message = fleet.held("a", "Data", "first").await?;
    let command = &message[message.find("kubectl").unwrap()..];
    fleet.warned("Held", command).await?;
    assert_eq!((held_count(&manager, "data"), failures(&manager)), (1.0, 0.0));
    let history = manager.history(&Key::new(&fleet.scene.ns, "a"))?[0].to_string();
    assert!(history.contains(command), "{history}");
    let plan = fleet.plan(as_listed).await?;
    assert!(
        plan.changes.is_empty() && plan.held[0].command == command && plan.to_string().contains(command),
        "{plan}"
    );
    assert_eq!(plan.exit_code(), 3.into());

    // It is confirmed while the operator is down.
    running.crash().await;
    let (_, running) = fleet.start(as_listed)?;
    fleet.poke().await?;
    assert_eq!((fleet.deletes(), fleet.held("a", "Data", "first").await?), (0, message.clone()));
    running.crash().await;
    fleet.run_command(&message).await?;
    let plan = fleet.plan(as_listed).await?;
    assert!(
        plan.held.is_empty() && plan.changes.iter().any(|change| change.effect == Effect::Prune),
        "{plan}"
    );
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.scene.cluster.wait_for(&first, is_going).await?;
    fleet.is_free("a").await?;
    assert_eq!(held_count(&manager, "data"), 0.0);

    fleet.want(&[]).await?;
    fleet.held("a", "Data", "second").await?;
    fleet.poke().await?;
    assert!(!is_going(&fleet.get(&second).await?), "the old confirmation has released it");
    Ok(())
}

#[tokio::test]
async fn replace_does_not_delete_a_claim_for_a_typo_in_its_class() -> Result<()> {
    let fleet = Fleet::new(&[CLAIM]).await?;
    let claim = |class| with(&fleet.child(CLAIM, "data", claim_spec(class)), "replace");
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&[&claim("fast")]).await?;
    fleet.want(&[&claim("fsat")]).await?;
    fleet.held("a", "Data", "data").await?;
    fleet.want(&[&claim("fast")]).await?;
    fleet.is_free("a").await?;
    assert_eq!((fleet.deletes(), failures(&manager)), (0, 0.0));

    fleet.want(&[&claim("slow")]).await?;
    fleet.run_command(&fleet.held("a", "Data", "data").await?).await?;
    fleet.scene.cluster.wait_for(&claim("slow"), is_going).await?;
    Ok(())
}

#[tokio::test]
async fn a_namespace_and_a_crd_are_held_but_go_with_their_owner() -> Result<()> {
    let kinds = ["v1/Namespace", "apiextensions.k8s.io/v1/CustomResourceDefinition"];
    let fleet = Fleet::new(&kinds).await?;
    let Scene { cluster, ns, group, .. } = &fleet.scene;
    // For the finalizer that holds the owner of cluster-scoped children.
    cluster.user(ns, ns).await?.grant(Some(ns), &format!("apps.{group}"), &["patch"]).await?;
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": format!("{ns}-child")}});
    let crd = json!(fleet.scene.crd("Thing"));
    let _running = fleet.start(as_listed)?;
    fleet.want(&[&namespace, &crd]).await?;
    fleet.want(&[]).await?;
    fleet
        .held("a", "Data", &format!("CustomResourceDefinition things.{group}, Namespace {ns}-child"))
        .await?;
    assert_eq!(fleet.deletes(), 0);
    fleet.scene.delete("App", "a").await?;
    tokio::try_join!(cluster.wait_for(&namespace, is_going), cluster.wait_for(&crd, is_going))?;
    Ok(())
}

#[tokio::test]
async fn a_claim_goes_if_the_pass_deletes_it_or_its_kind_is_disposable() -> Result<()> {
    let mut fleet = Fleet::new(&[CLAIM]).await?;
    let [deleted, pruned] = ["deleted", "pruned"].map(|name| fleet.child(CLAIM, name, claim_spec("fast")));
    let (_, running) = fleet.start(as_listed)?;
    fleet.want(&[&deleted, &pruned]).await?;
    fleet.want(&[&with(&deleted, "delete")]).await?;
    fleet.held("a", "Data", "pruned").await?;
    assert!(is_going(&fleet.get(&deleted).await?));
    running.stop().await?;
    fleet.options = |controller| controller.disposable::<PersistentVolumeClaim>();
    let _running = fleet.start(as_listed)?;
    fleet.scene.cluster.wait_for(&pruned, is_going).await?;
    fleet.is_free("a").await
}

#[tokio::test]
async fn a_password_that_was_made_once_outlasts_a_pass_that_leaves_it_out() -> Result<()> {
    let fleet = Fleet::new(&[SECRET]).await?;
    let secret =
        |name, password: &str| fleet.child(SECRET, name, json!({"stringData": {"password": password}}));
    let once = |name, password| with(&secret(name, password), "once");
    let _running = fleet.start(as_listed)?;
    // As one that release 0.2 has made once, it has no annotation that says so.
    fleet.want(&[&secret("old", "first")]).await?;
    let empty = with(&fleet.object(SECRET, "empty"), "once");
    fleet.want(&[&once("old", "first"), &once("new", "first"), &secret("plain", "first"), &empty]).await?;
    fleet.want(&[]).await?;
    fleet.held("a", "Data", "/new, Secret").await?;
    fleet.want(&[&once("old", "second"), &once("new", "second")]).await?;
    fleet.is_free("a").await?;
    let left = Vec::from_iter(
        fleet
            .all(SECRET)
            .await?
            .iter()
            .map(|secret| json!([secret["metadata"]["name"], secret["data"]["password"]])),
    );
    assert_eq!(left, [json!(["new", "Zmlyc3Q="]), json!(["old", "Zmlyc3Q="])]);
    Ok(())
}

#[tokio::test]
async fn a_secret_that_was_adopted_by_a_slip_is_held_with_its_keys() -> Result<()> {
    let fleet = Fleet::new(&[SECRET]).await?;
    let secret = |name, key: &str| fleet.child(SECRET, name, json!({"stringData": {key: "value"}}));
    let adopting = |name| with(&secret(name, "ours"), "adopt");
    let cluster = fleet.scene.cluster;
    cluster.apply(&secret("theirs", "theirs")).await?;
    cluster.apply(&fleet.child(SECRET, "taken-whole", json!({"data": {"ours": "eA=="}}))).await?;
    let _running = fleet.start(as_listed)?;
    fleet.want(&[&adopting("theirs"), &adopting("taken-whole"), &adopting("injected")]).await?;
    assert_eq!(logged(&[&format!("adopted Secret {}/theirs", fleet.scene.ns)]).len(), 1);
    cluster.patch(&secret("injected", ""), json!({"stringData": {"ca": "injected"}})).await?;
    fleet.poke().await?;

    fleet.want(&[&adopting("mended")]).await?;
    fleet.held("a", "Data", "theirs").await?;
    let left = fleet.all(SECRET).await?;
    assert_eq!(Vec::from_iter(left.iter().map(|secret| &secret["metadata"]["name"])), ["mended", "theirs"]);
    assert_eq!(left[1]["data"]["theirs"], "dmFsdWU=");
    Ok(())
}

#[tokio::test]
async fn with_no_place_for_the_condition_and_no_right_to_events_the_log_has_it() -> Result<()> {
    let scene = Scene::new().await?;
    let mut crd = json!(scene.crd("App"));
    let status =
        json!({"type": "object", "properties": {"seen": {"type": "integer"}, "poke": {"type": "string"}}});
    let spec = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"spec": spec, "status": status}});
    scene.cluster.install(&crd).await?;
    let fleet = Fleet::without_events(scene, &[CLAIM]).await?;
    let (manager, _running) = fleet.start(as_listed)?;
    fleet.want(&[&fleet.child(CLAIM, "data", claim_spec("fast"))]).await?;
    fleet.want(&[]).await?;
    fleet.poke().await?;
    let before = fleet.proxy.count(Request::is_write);
    fleet.poke().await?;
    assert_eq!(fleet.proxy.count(Request::is_write) - before, 2, "only the operator's own status is due");
    let app = format!("App {}/a", fleet.scene.ns);
    assert_eq!(logged(&["WARN", "the status cannot say what is held", &app]).len(), 1);
    assert_eq!(logged(&["WARN", "kubectl annotate", &format!("-n {} ", fleet.scene.ns)]).len(), 1);
    assert_eq!((fleet.deletes(), failures(&manager)), (0, 0.0));
    Ok(())
}

#[tokio::test]
async fn a_world_holds_a_claim_until_it_is_confirmed() -> Result<()> {
    let fleet = Fleet::new(&[CLAIM]).await?;
    let manager = builder(fleet.proxy.config()).history(4, 100).build()?;
    let apps = manager.watch(fleet.scene.describe("App").namespaces([&fleet.scene.ns]))?;
    let claims = manager.watch(Watch::dynamic(CLAIM.parse()?).namespaces([&fleet.scene.ns]))?;
    let controller = WorldController::new("apps").reports_on(&apps).owns(&claims);
    manager.add_world(controller, move |world: World| {
        let (apps, claims) = (apps.clone(), claims.clone());
        async move {
            for app in world.entries(&apps)? {
                let cx = world.context(&app)?;
                for body in as_listed(&*app.object()?) {
                    cx.apply(&claims, Partial::new(body)).await?;
                }
                cx.set_status(json!({"seen": app.generation()}));
                world.prune_all(&app)?;
            }
            Ok(())
        }
    })?;
    let _running = run(&manager);
    let claim = fleet.child(CLAIM, "data", claim_spec("fast"));
    fleet.want(&[&claim]).await?;
    fleet.want(&[]).await?;
    let message = fleet.held("a", "Data", "data").await?;
    assert!(
        manager.history(&Key::new("", "apps"))?[0].to_string().contains(&message) && fleet.deletes() == 0
    );
    fleet.run_command(&message).await?;
    fleet.scene.cluster.wait_for(&claim, is_going).await?;
    fleet.is_free("a").await
}

#[tokio::test]
async fn replace_spares_the_keys_of_an_adopted_secret_however_it_was_adopted() -> Result<()> {
    for is_unowned in [false, true] {
        let rig = Rig::new().await?;
        let theirs = merged(rig.manifest(SECRET, "theirs"), json!({"stringData": {"theirs": "value"}}));
        rig.scene.cluster.apply(&theirs).await?;
        rig.add_for(rig.built_in(SECRET), Controller::owns, move |_, cx, secrets| async move {
            if is_unowned {
                cx.apply(&secrets, named("theirs")).unowned().adopt().await?;
            } else {
                cx.adopt(&secrets, Adoption::named(["theirs"])).await?;
            }
            let body = Partial::new(json!({"metadata": {"name": "theirs"}, "type": "example.com/other"}));
            let apply = cx.apply(&secrets, body).replace(PropagationPolicy::Background);
            if is_unowned { apply.unowned() } else { apply }.await?;
            cx.set_status(json!({"done": true}));
            Ok(Action::done())
        });
        let _running = run(&rig.manager);
        rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
        assert_eq!(
            rig.scene.cluster.get(&theirs).await?.unwrap()["data"]["theirs"],
            "dmFsdWU=",
            "{is_unowned}"
        );
        rig.scene.until("App", "a", |app| condition(app, "Held")["reason"] == "Data").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_password_that_is_an_initial_field_is_held_too() -> Result<()> {
    let fleet = Fleet::new(&[SECRET]).await?;
    let secret =
        fleet.child(SECRET, "secret", json!({"stringData": {"password": "first"}, "options": "initial"}));
    let _running = fleet.start(as_listed)?;
    fleet.want(&[&secret]).await?;
    fleet.want(&[]).await?;
    assert_eq!(fleet.deletes(), 0);
    fleet.held("a", "Data", "secret").await.map(drop)
}
