//! One process of an operator for Fleets. Each Fleet names a cluster, and the Parts to have there.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dynwatch::{
    Action, Context, Controller, Error, Failure, Handle, LeaderElection, Manager, Partial, Reconciler, Watch,
    WatchEvent,
};
use dynwatch_model::{items, text};
use fastrand::Rng;
use futures::{FutureExt, StreamExt};
use kube::core::DynamicObject;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

use super::site::{self, EAST, HUB, NAMES, Site, WEST};
use crate::{
    apps::GROUP,
    checks::settled::{Check, ensure},
    replica::NAME,
};

/// The spec of each Fleet, by its name.
type Specs = Arc<Mutex<BTreeMap<String, Value>>>;

/// It crashes when it is dropped.
pub struct Process {
    manager: Manager,
    identity: String,
    rng: Mutex<Rng>,
    /// As the passes have seen them.
    index: Specs,
    /// As a slow reader of the watch has.
    mirror: Specs,
    _tasks: JoinSet<()>,
}

struct Fleets {
    index: Specs,
    rng: Mutex<Rng>,
}

fn watch(kind: &str) -> Result<Watch<DynamicObject>, Error> {
    Ok(Watch::dynamic(format!("{GROUP}/v1/{kind}").parse()?))
}

impl Reconciler<DynamicObject> for Fleets {
    async fn reconcile(
        &self,
        fleet: Arc<DynamicObject>,
        cx: Context<DynamicObject>,
    ) -> Result<Action, Failure> {
        let spec = &fleet.data["spec"];
        self.index.lock().insert(cx.key().name().into(), spec.clone());
        let place = text(&spec["cluster"]);
        let enter =
            async { if place == NAMES[HUB] { Ok(Some(cx.clone())) } else { cx.in_cluster("", place).await } };
        // Some passes will not wait for a seat, and so miss a cluster that is well.
        let is_impatient = self.rng.lock().u8(..4) == 0;
        let Some(there) = (if is_impatient { enter.now_or_never() } else { Some(enter.await) }) else {
            return Ok(Action::requeue_after(Duration::from_millis(10)).prune());
        };
        // It prunes even where it could not apply, so only dynwatch keeps those children safe.
        if let Ok(Some(there)) = there
            && let Ok(Some(parts)) = there.owns(watch("Part")?).await
        {
            for name in items(&spec["parts"]) {
                there.apply(&parts, Partial::new(json!({"metadata": {"name": name}}))).await?;
            }
        }
        Ok(Action::done().prune())
    }

    async fn deleted(&self, cx: Context<DynamicObject>) -> Result<Action, Failure> {
        self.index.lock().remove(cx.key().name());
        Ok(Action::done())
    }
}

async fn read_slowly(fleets: Handle<DynamicObject>, mirror: Specs, mut rng: Rng) {
    let mut events = fleets.events();
    while let Some(event) = events.next().await {
        match event {
            WatchEvent::Present(fleet) => {
                let spec = fleet.parse::<Value>().unwrap_or_default()["spec"].take();
                mirror.lock().insert(fleet.name().into(), spec);
            }
            WatchEvent::Gone(key) => drop(mirror.lock().remove(key.name())),
            _ => {}
        }
        sleep(Duration::from_millis(rng.u64(..3000))).await;
    }
}

impl Process {
    pub fn start(site: &Arc<Mutex<Site>>, mut rng: Rng, has_lease: bool) -> Result<Self, Error> {
        let identity = format!("p{}", rng.u64(..));
        let builder = Manager::with_client(site::client(site, HUB, &identity, rng.fork()), NAME);
        let election = LeaderElection::new().identity(&identity);
        let manager = if has_lease { builder.leader_election(election) } else { builder }.build()?;
        let (fleets, index, mirror) = (manager.watch(watch("Fleet")?)?, Specs::default(), Specs::default());
        let controller = Controller::new("fleets", &fleets).may_own(watch("Part")?).on_every_replica();
        let controller =
            controller.concurrency(2).backoff(Duration::from_millis(50), Duration::from_secs(30));
        manager.add(controller, Fleets { index: index.clone(), rng: rng.fork().into() })?;

        let (mut tasks, running) = (JoinSet::new(), manager.clone());
        tasks.spawn(read_slowly(fleets, mirror.clone(), rng.fork()));
        tasks.spawn(async {
            running.run(std::future::pending::<()>()).await.expect("a new manager must run")
        });
        let process = Self { manager, identity, rng: rng.into(), index, mirror, _tasks: tasks };
        process.connect(site, EAST)?;
        process.connect(site, WEST)?;
        Ok(process)
    }

    /// With the newest credentials.
    pub fn connect(&self, site: &Arc<Mutex<Site>>, cluster: usize) -> Result<(), Error> {
        let client = site::client(site, cluster, &self.identity, self.rng.lock().fork());
        self.manager.add_cluster(NAMES[cluster], client)
    }

    pub fn remove(&self, cluster: usize) {
        self.manager.remove_cluster(NAMES[cluster]);
    }

    pub fn check_ready(&self) -> Check {
        self.manager.check_ready().map_err(|why| format!("a manager is not ready: {why}"))
    }

    pub fn is_leader(&self) -> bool {
        self.manager.is_leader()
    }

    pub fn check_current(&self, site: &Site) -> Check {
        let specs = site.specs();
        [("index", &self.index), ("mirror", &self.mirror)].into_iter().try_for_each(|(what, known)| {
            let known = known.lock();
            ensure(*known == specs, || format!("a replica's {what} has {known:?}, not {specs:?}"))
        })
    }
}
