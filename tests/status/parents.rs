//! The recipe for a list in a status that several controllers write.

use crate::{children::apply::Rig, support::*};

#[rustfmt::skip]
/// `ours` has one entry for each of the route's parents that this controller manages. With none, its entries go.
fn set_parents(cx: &Context<DynamicObject>, route: &DynamicObject, controller: &str, mut ours: Vec<Value>) {
    let mut parents = Vec::new();
    for stored in route.data["status"]["parents"].as_array().into_iter().flatten() {
        // Each entry keeps its place, or two controllers would reorder the list for ever.
        match ours.iter().position(|entry| entry["parentRef"] == stored["parentRef"]) {
            _ if stored["controllerName"] != controller => parents.push(stored.clone()),
            Some(position) => parents.push(ours.remove(position)),
            None => {}
        }
    }
    parents.extend(ours);
    cx.set_status(json!({"parents": parents}));
}

#[test]
fn the_manual_has_this_recipe() {
    let recipe = include_str!("parents.rs").split("skip]\n").nth(1).unwrap().split("\n\n").next().unwrap();
    assert!(include_str!("../../docs/recipes.md").contains(recipe), "{recipe}");
}

#[tokio::test]
async fn a_rivals_entry_is_never_lost_though_it_comes_while_ours_is_on_its_way() -> Result<()> {
    let rig = Rig::new().await?;
    let entry = |controller: &str, n: &Value| json!({"controllerName": controller, "parentRef": {"name": "web"}, "n": n});
    let journal = add(&rig.manager, Controller::new("routes", &rig.apps), move |route, cx| {
        let ours = Vec::from_iter(route.data["spec"].get("n").map(|n| entry("us", n)));
        set_parents(&cx, &route, "us", ours);
        async { Ok(Action::done()) }
    });
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    // It writes each value once, so one that we overwrote would not come back.
    let write_as_rival = async |n: &Value| {
        let route = rig.scene.get("App", "a").await?;
        let mut parents = route["status"]["parents"].as_array().cloned().unwrap_or_default();
        parents.retain(|entry| entry["controllerName"] != "rival");
        parents.insert(0, entry("rival", n));
        anyhow::Ok(rig.scene.cluster.patch_status(&route, json!({"parents": parents})).await?)
    };
    for n in [1, 2].map(Value::from) {
        let (held, writes) = (rig.proxy.inject(Fault::stall(), Request::is_write), rig.writes());
        rig.set_spec(json!({"n": n})).await?;
        until("our write", || rig.writes() > writes).await?;
        write_as_rival(&n).await?;
        drop(held);
        let both = json!([entry("rival", &n), entry("us", &n)]);
        rig.scene.until("App", "a", |route| route["status"]["parents"] == both).await?;
        rig.poke(&journal).await?;
    }
    let writes = rig.writes();
    write_as_rival(&3.into()).await?;
    rig.poke(&journal).await?;
    assert_eq!(rig.writes(), writes);
    rig.set_spec(json!({"other": 1})).await?;
    rig.scene
        .until("App", "a", |route| route["status"]["parents"] == json!([entry("rival", &3.into())]))
        .await
        .map(drop)
}
