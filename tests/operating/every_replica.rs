//! Controllers that also run on standbys, and a watch as a stream.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt};

use crate::support::*;

const FINALIZER: &str = "test.example.com/cleanup";

struct Replica {
    manager: Manager,
    proxy: Proxy,
    running: Running,
    /// What its passes have seen: the size of each Widget.
    index: Arc<Mutex<BTreeMap<String, Value>>>,
    journal: Journal,
}

#[derive(Clone)]
struct Indexer {
    maps: Handle<ConfigMap>,
    index: Arc<Mutex<BTreeMap<String, Value>>>,
    journal: Journal,
}

impl Reconciler<DynamicObject> for Indexer {
    async fn reconcile(&self, widget: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        let input = cx.get(Watch::<ConfigMap>::typed(), cx.key().namespace(), "input").await?.found();
        self.index.lock().insert(widget.name_any(), json!([widget.data["spec"]["size"], input.is_some()]));
        cx.set_status(json!({"size": widget.data["spec"]["size"]}));
        if widget.data["spec"]["size"] != 0 {
            // As most operators would, it hides the error in one of its own.
            cx.apply(&self.maps, named(cx.key().name())).await.map_err(anyhow::Error::from)?;
        }
        Ok(Action::done().prune())
    }

    async fn cleanup(&self, _: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        self.journal.note(Hook::Cleanup, cx.key().clone(), None, None);
        Ok(Action::done())
    }

    async fn deleted(&self, cx: Cx) -> Result<Action, Failure> {
        self.index.lock().remove(cx.key().name());
        let farewell = json!({"metadata": {"namespace": cx.key().namespace(), "name": format!("{}-gone", cx.key().name())}});
        cx.apply(&self.maps, Partial::new(farewell)).unowned().await?;
        Ok(Action::done())
    }
}

async fn replica(scene: &Scene, name: &str, is_world: bool) -> Result<Replica> {
    let proxy = Proxy::start_http2(scene.config()).await?;
    let election = LeaderElection::new().namespace(&scene.ns).identity(name);
    let manager = builder(proxy.config()).leader_election(election).build()?;
    let widgets = scene.watch(&manager, "Widget");
    let indexer =
        Indexer { maps: scene.config_maps(&manager), index: Arc::default(), journal: Journal::default() };
    let Indexer { maps, index, journal } = indexer.clone();
    if is_world {
        let controller = WorldController::new("index").reports_on(&widgets).owns(&maps).on_every_replica();
        manager.add_world(controller.debounce(Duration::ZERO, Duration::ZERO), move |world: World| {
            let (indexer, widgets) = (indexer.clone(), widgets.clone());
            async move {
                let mut result = Ok(());
                for widget in world.entries(&widgets)? {
                    let action = indexer.reconcile(widget.object()?, world.context(&widget)?).await;
                    result = result.and(action.map(drop));
                    world.prune_all(&widget)?;
                }
                result
            }
        })?;
    } else {
        let controller = Controller::new("index", &widgets).owns(&maps).finalizer(FINALIZER);
        manager.add(controller.on_every_replica(), indexer)?;
        manager.add(Controller::new("leader", &widgets), journal.clone())?;
    }
    Ok(Replica { running: run(&manager), manager, proxy, index, journal })
}

impl Replica {
    async fn knows(&self, name: &str, entry: Value) -> Result<()> {
        until("the index", || self.index.lock().get(name).unwrap_or(&Value::Null) == &entry).await
    }

    fn assert_has_only_read(&self) {
        assert_eq!(self.proxy.count(Request::is_write), 0);
        assert!(self.journal.calls().is_empty(), "{:?}", self.journal.calls());
        let metrics = self.manager.metrics();
        assert_eq!(metric(&metrics, "controller_runtime_reconcile_errors_total", &["\"index\""]), Some(0.0));
        assert_eq!(metric(&metrics, "workqueue_retries_total", &["\"index\""]), Some(0.0));
        assert!(metric(&metrics, "dynwatch_skipped_total", &["standby"]) > Some(0.0));
    }
}

/// Holds the Lease, and does nothing else.
async fn idle_leader(scene: &Scene) -> Result<Running> {
    let manager = scene.builder().leader_election(LeaderElection::new().namespace(&scene.ns)).build()?;
    let running = run(&manager);
    until("a leader", || manager.is_leader()).await?;
    Ok(running)
}

#[tokio::test]
async fn a_standby_keeps_its_index_writes_nothing_and_catches_up_when_it_leads() -> Result<()> {
    for is_world in [false, true] {
        let scene = Scene::new().await?;
        scene.install("Widget").await?;
        let size = |size: u8| json!({"spec": {"size": size}});
        let first = replica(&scene, "first", is_world).await?;
        scene.create_with("Widget", "emptied", size(1)).await?;
        scene.until("ConfigMap", "emptied", exists).await?;
        first.running.stop().await?;

        let leader = idle_leader(&scene).await?;
        let standby = replica(&scene, "second", is_world).await?;
        scene.patch("Widget", "emptied", size(0)).await?;
        standby.knows("emptied", json!([0, false])).await?;
        scene.create_with("Widget", "new", size(2)).await?;
        standby.knows("new", json!([2, false])).await?;
        scene.create("ConfigMap", "input").await?;
        standby.knows("new", json!([2, true])).await?;
        standby.assert_has_only_read();

        leader.stop().await?;
        scene.until("ConfigMap", "new", exists).await?;
        scene.until("ConfigMap", "emptied", Value::is_null).await?;
        scene.until("Widget", "new", |widget| widget["status"]["size"] == 2).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_standby_leaves_cleanup_and_the_writes_of_a_deletion_to_its_own_term() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let leader = idle_leader(&scene).await?;
    let standby = replica(&scene, "second", false).await?;
    scene.create_with("Widget", "held", json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
    scene.create("Widget", "free").await?;
    standby.knows("free", json!([null, false])).await?;
    scene.delete("Widget", "held").await?;
    scene.delete("Widget", "free").await?;
    standby.knows("free", Value::Null).await?;
    standby.assert_has_only_read();

    leader.stop().await?;
    scene.until("Widget", "held", Value::is_null).await?;
    assert_eq!(standby.journal.count(Hook::Cleanup, "held"), 1);
    scene.until("ConfigMap", "free-gone", exists).await?;
    Ok(())
}

#[tokio::test]
async fn a_leader_that_loses_the_lease_goes_on_reading() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let (_, proxy) = scene.proxied().await?;
    let seconds = Duration::from_secs;
    let election = LeaderElection::new().namespace(&scene.ns).timing(seconds(3), seconds(2), POLL);
    let manager = builder(proxy.config()).leader_election(election).build()?;
    let roles = Arc::new(Mutex::new(BTreeMap::new()));
    let controller = Controller::new("roles", &scene.watch(&manager, "Widget")).on_every_replica();
    manager.add_fn(controller, roles.clone(), |widget, cx, roles| async move {
        roles.lock().insert(widget.name_any(), cx.is_leader());
        Ok(Action::done())
    })?;
    let _running = run(&manager);
    scene.create("Widget", "early").await?;
    until("a pass as the leader", || roles.lock().get("early") == Some(&true)).await?;

    let outage = proxy.inject(Fault::status(500, "down"), about("leases"));
    until("the loss", || !logged(&["lost the Lease"]).is_empty() && !manager.is_leader()).await?;
    scene.create("Widget", "late").await?;
    until("a pass on the standby", || roles.lock().get("late") == Some(&false)).await?;
    drop(outage);
    until("another as the leader", || roles.lock().get("late") == Some(&true)).await
}

fn in_words(event: WatchEvent<DynamicObject>) -> String {
    match event {
        WatchEvent::Present(widget) => {
            format!("{} {}", widget.name(), widget.object().unwrap().data["spec"]["size"])
        }
        WatchEvent::Gone(key) => format!("{} gone", key.name()),
        WatchEvent::State(availability) => availability.state().to_string(),
        other => panic!("{other:?}"),
    }
}

/// Up to and with `last`.
async fn read_until(
    events: &mut (impl Stream<Item = WatchEvent<DynamicObject>> + Unpin),
    last: &str,
) -> Result<Vec<String>> {
    let mut read = Vec::new();
    while read.last().is_none_or(|line| line != last) {
        let event = tokio::time::timeout(Duration::from_secs(60), events.next()).await;
        read.push(in_words(event.ok().flatten().ok_or_else(|| anyhow::anyhow!("no {last} after {read:?}"))?));
    }
    Ok(read)
}

#[tokio::test]
async fn a_slow_reader_gets_the_last_states_and_a_kind_that_goes_as_deletions() -> Result<()> {
    let scene = Scene::new().await?;
    let crd = scene.install("Widget").await?;
    let size = |size: u8| json!({"spec": {"size": size}});
    for name in ["a", "b"] {
        scene.create_with("Widget", name, size(0)).await?;
    }
    let manager = scene.manager();
    let widgets = scene.watch(&manager, "Widget");
    let mut events = widgets.events();
    let running = run(&manager);
    let mut first = read_until(&mut events, "Ready").await?;
    first.retain(|line| line.ends_with(" 0"));
    first.sort();
    assert_eq!(first, ["a 0", "b 0"]);

    for number in 1..=20 {
        scene.patch("Widget", "a", size(number)).await?;
        scene.create("Widget", "brief").await?;
        scene.delete("Widget", "brief").await?;
    }
    scene.delete("Widget", "b").await?;
    scene.create_with("Widget", "c", size(1)).await?;
    holds(&widgets, &["a", "c"]).await?;
    assert_eq!(read_until(&mut events, "c 1").await?, ["a 20", "b gone", "c 1"]);
    assert!(events.next().now_or_never().is_none());
    assert_eq!(read_until(&mut widgets.events(), "Ready").await?.len(), 3);

    scene.cluster.uninstall(&crd).await?;
    let mut last = read_until(&mut events, "Absent").await?;
    last.retain(|line| line.ends_with(" gone"));
    last.sort();
    assert_eq!(last, ["a gone", "c gone"]);
    running.stop().await?;
    assert!(events.next().await.is_none());
    Ok(())
}
