//! Whole managers on a paused clock, against a server in memory.

mod logs;
mod panics;
mod server;
mod time;

use std::{sync::Arc, time::Duration};

use kube::core::DynamicObject;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

use self::server::Server;
use crate::*;

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    server: Server,
    manager: Manager,
    widgets: Handle<DynamicObject>,
    gadgets: Handle<DynamicObject>,
    /// The names that `Reconciler::deleted` was called for.
    deleted: Arc<Mutex<Vec<String>>>,
}

/// Gives each Widget a Gadget with the same `size`, while Gadgets are served.
struct Copier(Handle<DynamicObject>, Arc<Mutex<Vec<String>>>);

impl Reconciler<DynamicObject> for Copier {
    async fn reconcile(
        &self,
        widget: Arc<DynamicObject>,
        cx: Context<DynamicObject>,
    ) -> Result<Action, Failure> {
        if cx.needs(&self.0)?.is_some() {
            let gadget = json!({"metadata": {"name": cx.key().name()}, "size": widget.data["size"]});
            cx.apply(&self.0, Partial::new(gadget)).await?;
        }
        cx.set_condition(cx.dependencies_condition());
        Ok(Action::requeue_after(60 * SECOND).prune())
    }

    async fn deleted(&self, cx: Context<DynamicObject>) -> Result<Action, Failure> {
        self.1.lock().push(cx.key().name().into());
        Ok(Action::done())
    }
}

fn kind(name: &str) -> Kind {
    format!("example.com/v1/{name}").parse().unwrap()
}

impl Rig {
    /// A running manager with leader election, and with both kinds installed.
    fn start() -> Self {
        Self::start_with(|options| options.leader_election(LeaderElection::new().identity("only")))
    }

    fn start_with(options: fn(ManagerBuilder) -> ManagerBuilder) -> Self {
        let server = Server::default();
        server.install("widgets");
        server.install("gadgets");

        let manager = options(Manager::with_client(server.client(), "test")).build().unwrap();
        let [widgets, gadgets] =
            ["Widget", "Gadget"].map(|name| manager.watch(Watch::dynamic(kind(name))).unwrap());
        let deleted = Arc::<Mutex<_>>::default();
        let copier = Copier(gadgets.clone(), deleted.clone());
        manager.add(Controller::new("copier", &widgets).owns(&gadgets), copier).unwrap();
        tokio::spawn(manager.clone().run(std::future::pending::<()>()));
        Self { server, manager, widgets, gadgets, deleted }
    }

    fn put(&self, name: &str, size: u64) {
        self.server.write("widgets", name, &json!({"size": size}));
    }

    fn copied(&self, name: &str) -> Value {
        self.server.get("gadgets", name)["size"].clone()
    }

    /// The value of the series whose line starts with `series`.
    fn metric(&self, series: &str) -> u64 {
        let metrics = self.manager.metrics();
        metrics
            .lines()
            .find(|line| line.starts_with(series))
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}
