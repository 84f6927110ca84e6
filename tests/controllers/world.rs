//! World reconcilers, topologies and workflows.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};

use crate::support::*;

pub const QUICK: Duration = Duration::from_millis(10);

type Log<T> = Arc<Mutex<Vec<T>>>;

/// Hands each pass to the test, which ends it.
pub struct Passes(
    tokio::sync::mpsc::UnboundedReceiver<(World, tokio::sync::oneshot::Sender<Result<(), Failure>>)>,
);

pub struct Pass(pub World, pub tokio::sync::oneshot::Sender<Result<(), Failure>>);

impl Passes {
    pub fn of(manager: &Manager, controller: WorldController) -> Self {
        let (sender, passes) = tokio::sync::mpsc::unbounded_channel();
        let reconciler = move |world: World| {
            let (end, ended) = tokio::sync::oneshot::channel();
            let _ = sender.send((world, end));
            async { ended.await.unwrap_or(Ok(())) }
        };
        manager.add_world(controller.debounce(QUICK, QUICK * 10), reconciler).unwrap();
        Self(passes)
    }

    /// Lets passes succeed until one is as wanted.
    pub async fn until(&mut self, wanted: impl Fn(&World) -> bool) -> Result<Pass> {
        loop {
            let (world, end) = tokio::time::timeout(Duration::from_secs(60), self.0.recv()).await?.unwrap();
            if wanted(&world) {
                return Ok(Pass(world, end));
            }
        }
    }

    pub async fn next(&mut self) -> Result<Pass> {
        self.until(|_| true).await
    }
}

pub fn changes(world: &World) -> Vec<String> {
    world
        .changes()
        .iter()
        .filter_map(|change| Some(format!("{:?} {}", change.type_(), change.key()?.name())))
        .collect()
}

#[tokio::test]
async fn the_snapshot_stands_still_and_changes_coalesce_and_survive_a_failure() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    tokio::try_join!(scene.create("Widget", "a"), scene.create("Widget", "b"))?;
    let manager = scene.manager();
    let (widgets, absent) = (scene.watch(&manager, "Widget"), scene.watch(&manager, "Gadget"));
    let (failing, undeclared) =
        (manager.watch(scene.describe("Widget").fields("no.such=field"))?, scene.config_maps(&manager));
    let mut passes = Passes::of(
        &manager,
        WorldController::new("world").watches(&widgets).watches(&absent).watches(&failing),
    );
    let _running = run(&manager);
    let first = passes.next().await?;
    assert_eq!(changes(&first.0), ["Added a", "Added b"]);
    assert!(first.0.installed(&absent)?.is_none());
    assert!(
        matches!(first.0.entries(&failing), Err(Error::Unavailable(_)))
            && matches!(first.0.entries(&undeclared), Err(Error::Invalid { .. }))
    );

    scene.delete("Widget", "b").await?;
    for (name, size) in [("a", 1), ("a", 2), ("c", 1), ("c", 2), ("last", 0)] {
        scene.create_with("Widget", name, json!({"spec": size})).await?;
    }
    holds(&widgets, &["a", "c", "last"]).await?;
    assert_eq!(Vec::from_iter(first.0.entries(&widgets)?.iter().map(Entry::name)), ["a", "b"]);
    drop(first);

    let second = passes.next().await?;
    assert_eq!(changes(&second.0), ["Updated a", "Deleted b", "Added c", "Added last"]);
    scene.delete("Widget", "last").await?;
    holds(&widgets, &["a", "c"]).await?;
    second.1.send(Err("no luck".into())).unwrap();
    assert_eq!(changes(&passes.next().await?.0), ["Updated a", "Deleted b", "Added c", "Deleted last"]);

    scene.install("Gadget").await?;
    let arrival = passes.until(|world| world.installed(&absent).is_ok_and(|cache| cache.is_some())).await?;
    assert!(arrival.0.changes().iter().all(|change| change.type_() == ChangeType::Availability
        && change.is_of(&absent)
        && !change.is_of(&widgets)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_topology_links_owners_and_users_references() -> Result<()> {
    let scene = Scene::in_memory().await?;
    tokio::try_join!(scene.install("Gate"), scene.install("Path"))?;
    let gate = scene.create("Gate", "g").await?;
    let direct = scene.create_with("Path", "direct", json!({"to": ["g", "missing"]})).await?;
    scene.create_with("Path", "both", merged(owned_by(&direct), json!({"to": ["g"]}))).await?;
    let role = format!("{}\"]; x [label=\"&lt;\\", scene.ns);
    scene.cluster.apply(&merged(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"namespace": scene.ns, "name": role}}), owned_by(&gate))).await?;

    let manager = scene.manager();
    let (gates, paths, absent) =
        (scene.watch(&manager, "Gate"), scene.watch(&manager, "Path"), scene.watch(&manager, "Absent"));
    let roles =
        manager.watch(Watch::metadata("Role.rbac.authorization.k8s.io".parse()?).namespaces([&scene.ns]))?;
    let mut passes = Passes::of(
        &manager,
        WorldController::new("world").watches(&gates).watches(&paths).watches(&roles).watches(&absent),
    );
    let _running = run(&manager);
    let targets = |path: &DynamicObject| {
        Vec::from_iter(
            path.data["to"]
                .as_array()
                .unwrap()
                .iter()
                .map(|to| Key::new(&path.namespace().unwrap(), to.as_str().unwrap())),
        )
    };
    let Pass(world, _end) = passes.next().await?;
    let topology =
        world.topology(&Links::new().link(&paths, &gates, targets).include(&roles).include(&absent))?;

    let names =
        |nodes: &Vec<&Entry<DynamicObject>>| Vec::from_iter(nodes.iter().map(|node| node.name().to_owned()));
    let (gate, both) = (&world.entries(&gates)?[0], &world.entries(&paths)?[0]);
    assert_eq!(names(&topology.roots()), ["g"]);
    assert_eq!(names(&topology.children(gate)), ["both", "direct", &role]);
    assert_eq!(names(&topology.parents(both)), ["g", "direct"]);
    assert_eq!(
        Vec::from_iter(topology.paths(gate, both)?.iter().map(names)),
        [vec!["g", "both"], vec!["g", "direct", "both"]]
    );
    let dot = topology.to_dot();
    assert!(
        dot.contains(&format!(r#"n3 [label="Role\n{0}/{0}\"]; x [label=\"&amp;lt;\\"];"#, scene.ns)),
        "{dot}"
    );
    assert_eq!(dot.matches(" -> ").count(), 4);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_workflow_skips_waits_and_reports() -> Result<()> {
    let scene = Scene::in_memory().await?;
    scene.install("Widget").await?;
    let manager = scene.manager();
    let (widgets, gadgets) = (scene.watch(&manager, "Widget"), scene.watch(&manager, "Gadget"));
    let (reports, meeting) = (Log::<String>::default(), Arc::new(tokio::sync::Barrier::new(2)));
    let (record, checked) = (reports.clone(), widgets.clone());
    let side_by_side = |name| {
        let meeting = meeting.clone();
        Step::new(name, move |_: World| {
            let meeting = meeting.clone();
            async move {
                meeting.wait().await;
                Ok(())
            }
        })
        .on(&widgets)
    };
    let check = move |world: World| {
        let is_bad = world.entries(&checked).unwrap().iter().any(|widget| widget.name() == "bad");
        async move { if is_bad { Err("bad".into()) } else { Ok(()) } }
    };
    let workflow = Workflow::new()
        .then(Step::new("gadgets", async |_: World| Ok(())).requires(&gadgets).on(&gadgets))
        .then(Step::new("check", check))
        .together([side_by_side("left"), side_by_side("right")])
        .finally(move |_, steps| {
            let outcomes = Vec::from_iter(steps.iter().map(StepReport::outcome));
            record
                .lock()
                .push(format!("{outcomes:?} {}", StepReport::dependencies_condition(&steps).reason()));
            async { Ok(()) }
        });
    manager.add_world(
        WorldController::new("flow").watches(&widgets).watches(&gadgets).debounce(QUICK, QUICK),
        workflow,
    )?;
    let _running = run(&manager);
    let reported = async |expected: &str| {
        let waited = until(expected, || reports.lock().iter().any(|report| report == expected)).await;
        let seen = std::mem::take(&mut *reports.lock());
        waited.map_err(|error| error.context(format!("{seen:?}")))
    };
    reported("[Skipped, Succeeded, Succeeded, Succeeded] KindsMissing").await?;
    scene.install("Gadget").await?;
    reported("[Succeeded, Succeeded, Unchanged, Unchanged] KindsInstalled").await?;
    scene.create("Widget", "bad").await?;
    reported("[Unchanged, Failed(\"bad\"), NotReached, NotReached] KindsInstalled").await?;
    scene.delete("Widget", "bad").await?;
    reported("[Succeeded, Succeeded, Succeeded, Succeeded] KindsInstalled").await
}

#[tokio::test(start_paused = true)]
async fn a_requested_pass_comes_and_a_set_of_kinds_is_in_the_snapshot() -> Result<()> {
    let scene = Scene::in_memory().await?;
    let manager = scene.manager();
    let set = manager.watch_set(KindSelector::group(&scene.group)?, Watch::dynamic)?;
    let mut passes = Passes::of(&manager, WorldController::new("world").watches(&set));
    let _running = run(&manager);
    passes.next().await?.0.requeue_after(QUICK);
    assert!(passes.next().await?.0.members(&set)?.is_empty());
    let crd = scene.install("Widget").await?;
    scene.create("Widget", "a").await?;
    let added = passes.until(|world| changes(world) == ["Added a"]).await?;
    assert_eq!(added.0.entries(&added.0.members(&set)?[0])?.len(), 1);
    drop(added);
    scene.cluster.uninstall(&crd).await?;
    let deleted = passes.until(|world| changes(world) == ["Deleted a"]).await?;
    assert!(deleted.0.changes().iter().all(|change| change.is_of(&set)));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_changes_give_a_handful_of_passes_and_none_is_lost() -> Result<()> {
    let (cluster, operator) = cluster_with_operator().await?;
    let proxy = Proxy::start(operator.clone()).await?;
    let manager = manager(proxy.config());
    let (maps, passes) =
        (manager.watch(Watch::<ConfigMap>::typed().namespaces(["default"]))?, Log::<usize>::default());
    let (mirror, watch, record) = (Arc::new(Mutex::new(BTreeMap::new())), maps.clone(), passes.clone());
    let copy = mirror.clone();
    manager.add_world(WorldController::new("mirror").watches(&maps), move |world: World| {
        // Built from the changes alone, so one that is lost shows.
        for key in world.changes().iter().filter_map(Change::key) {
            let entry = world.installed(&watch).unwrap().unwrap().entry(key.namespace(), key.name()).unwrap();
            copy.lock().insert(key.clone(), entry.map(|entry| entry.labels()["round"].clone()));
        }
        record.lock().push(world.changes().len());
        async { Ok(()) }
    })?;
    let _running = run(&manager);
    until("the first pass", || !passes.lock().is_empty()).await?;

    // Held back, so that they arrive as one burst however slowly the server takes them.
    let (dam, api) = (
        proxy.inject(Fault::stall(), watches_of("configmaps")),
        kube::Api::<ConfigMap>::default_namespaced(cluster.client()?),
    );
    for round in 0..2 {
        let write = async |number| {
            let (name, params) = (format!("m{number}"), kube::api::PatchParams::apply("test"));
            let body = merged(
                config_map("default", &name),
                json!({"metadata": {"labels": {"round": round.to_string()}}}),
            );
            api.patch(&name, &params, &kube::api::Patch::Apply(body)).await.map(drop)
        };
        futures::stream::iter(0..5000).map(write).buffer_unordered(16).try_collect::<()>().await?;
    }
    drop(dam);
    until("every change", || {
        mirror.lock().values().filter(|round| round.as_deref() == Some("1")).count() == 5000
    })
    .await?;
    println!("changes per pass: {:?}", passes.lock());
    assert!(passes.lock().len() <= 10, "{passes:?}");
    Ok(())
}
