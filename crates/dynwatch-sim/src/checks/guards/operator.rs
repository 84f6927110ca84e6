//! An operator for Shops, which may have a bug.

use std::{sync::Arc, time::Duration};

use dynwatch::{
    Action, Context, Controller, Failure, Handle, Manager, Partial, Readiness, Reconciler, Rollout, Watch,
    World, WorldController, WorldReconciler,
};
use kube::core::DynamicObject;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::apps::{GROUP, MANAGED, PARTS};

pub const SHOPS: &str = "shops";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const SERVERS: &str = "servers";
/// Each group, plural and kind. The first is the primary.
pub const KINDS: [(&str, &str, &str); 4] = [
    (GROUP, SHOPS, "Shop"),
    ("", CLAIMS, "PersistentVolumeClaim"),
    (GROUP, PARTS, "Part"),
    (GROUP, SERVERS, "Server"),
];
pub const BROKEN_IMAGE: &str = "broken";
pub const SHARE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    WantsNothing,
    RenamesAll,
    BreaksTemplate,
}

/// Each child's plural, name and spec.
pub fn children(shop: &Value, bug: Option<Bug>) -> Vec<(&'static str, String, Value)> {
    let shop_name = shop["metadata"]["name"].as_str().unwrap_or_default();
    let name =
        |suffix| format!("{shop_name}-{}{suffix}", if bug == Some(Bug::RenamesAll) { "new-" } else { "" });
    let image = if bug == Some(Bug::BreaksTemplate) { BROKEN_IMAGE } else { "good" };
    let container = json!({"name": "shop", "image": image, "args": [shop["spec"]["n"]]});
    let all = [
        (CLAIMS, name("data"), json!({"size": 1})),
        (PARTS, name("a"), json!({"size": 1})),
        (PARTS, name("b"), json!({"size": 1})),
        (SERVERS, name("server"), json!({"template": {"spec": {"containers": [container]}}})),
    ];
    all.into_iter().filter(|_| bug != Some(Bug::WantsNothing)).collect()
}

pub struct Shops {
    bug: Arc<Mutex<Option<Bug>>>,
    watches: Vec<Handle<DynamicObject>>,
}

impl Shops {
    pub fn add(
        manager: &Manager,
        bug: Arc<Mutex<Option<Bug>>>,
        is_world: bool,
    ) -> Result<(), dynwatch::Error> {
        let mut watches = Vec::new();
        for (group, plural, kind) in KINDS {
            let watch = Watch::dynamic(format!("{group}/v1/{kind}").trim_start_matches('/').parse()?);
            let watch = if plural == SHOPS { watch.labels(format!("{MANAGED}=yes")) } else { watch };
            let watch = if plural == SERVERS {
                watch.readiness(|server| Readiness::by_condition(server, "Ready"))
            } else {
                watch
            };
            watches.push(manager.watch(watch)?);
        }
        let [first, longest] = [Duration::from_millis(50), Duration::from_secs(30)];
        if is_world {
            let controller = WorldController::new("shops").reports_on(&watches[0]);
            let controller = watches[1..].iter().fold(controller, WorldController::owns);
            manager
                .add_world(
                    controller.rollout(Rollout::count(SHARE)).backoff(first, longest),
                    Self { bug, watches },
                )
                .map(drop)
        } else {
            let controller =
                watches[1..].iter().fold(Controller::new("shops", &watches[0]).pausable(), Controller::owns);
            manager
                .add(controller.rollout(Rollout::count(SHARE)).backoff(first, longest), Self { bug, watches })
                .map(drop)
        }
    }

    async fn apply(&self, shop: &Value, cx: &Context<DynamicObject>) -> Result<(), Failure> {
        if let Some(seconds) = shop["spec"]["takes"].as_u64() {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
        }
        let bug = *self.bug.lock();
        for (plural, name, spec) in children(shop, bug) {
            let position = KINDS.iter().position(|kind| kind.1 == plural).ok_or("no such kind")?;
            cx.apply(
                &self.watches[position],
                Partial::new(json!({"metadata": {"name": name}, "spec": spec})),
            )
            .await?;
        }
        cx.set_condition(cx.children()?.ready_condition());
        Ok(())
    }
}

impl Reconciler<DynamicObject> for Shops {
    async fn reconcile(
        &self,
        shop: Arc<DynamicObject>,
        cx: Context<DynamicObject>,
    ) -> Result<Action, Failure> {
        self.apply(&json!(*shop), &cx).await?;
        Ok(Action::done().prune())
    }
}

impl WorldReconciler for Shops {
    async fn reconcile(&self, world: World) -> Result<(), Failure> {
        let converge = async |shop: dynwatch::Entry<DynamicObject>| {
            self.apply(&shop.parse()?, &world.context(&shop)?).await?;
            Ok(world.prune_all(&shop)?)
        };
        futures::future::join_all(world.entries(&self.watches[0])?.into_iter().map(converge))
            .await
            .into_iter()
            .collect()
    }
}
