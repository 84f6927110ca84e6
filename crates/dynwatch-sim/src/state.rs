//! All that the parts of an episode share, under one lock.

use std::{sync::Arc, time::Duration};

use dynwatch_model::{Catalog, Key, Model, Request};
use fastrand::Rng;
use http::Method;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    checks::History,
    network::{Fault, Rights, Server},
    replica::Replica,
    setup::Setup,
    trace::Trace,
};

pub struct State {
    pub setup: Setup,
    pub model: Model,
    /// The kinds as etcd has them. A server may believe otherwise.
    pub catalog: Catalog,
    pub servers: [Server; 2],
    pub rights: Rights,
    pub faults: Vec<Fault>,
    /// Every process that has been started, dead ones too. Its position is its number.
    pub replicas: Vec<Replica>,
    pub history: History,
    pub trace: Trace,
    /// For latencies and the like. The steps have their own, so a change of dynwatch leaves them as they are.
    pub rng: Rng,
    /// No more faults are made.
    pub is_healed: bool,
    changed: Arc<Notify>,
}

#[derive(Clone)]
pub struct Shared {
    state: Arc<Mutex<State>>,
    /// Tells of each change of etcd, of a server, or of the network.
    pub changed: Arc<Notify>,
}

impl Shared {
    pub fn new(setup: Setup, rng: Rng, trace: Trace) -> Self {
        let (mut model, changed) = (Model::default(), Arc::<Notify>::default());
        model.longest_page = setup.longest_page;
        let state = State {
            setup,
            catalog: Catalog::read(&model.etcd, None),
            servers: [0, 1].map(|_| Server::new(&model.etcd)),
            history: History::default(),
            model,
            rights: Rights::All,
            faults: Vec::new(),
            replicas: Vec::new(),
            trace,
            rng,
            is_healed: false,
            changed: changed.clone(),
        };
        Self { state: Arc::new(state.into()), changed }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&self.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Sleeps for a random number of milliseconds.
    pub async fn pause(&self, millis: std::ops::Range<u64>) {
        let pause = Duration::from_millis(self.lock().rng.u64(millis));
        tokio::time::sleep(pause).await;
    }
}

impl State {
    /// Every change of etcd goes through here, so that the history and the watches hear of it.
    pub fn edit<T>(&mut self, edit: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.model.etcd.revision;
        self.model.time = self.trace.elapsed().as_secs() as i64;
        let result = edit(self);
        if self.model.etcd.revision != before {
            self.take_in_events(before);
            self.announce();
        }
        result
    }

    /// A write by someone other than the operator, straight to etcd.
    pub fn write(&mut self, key: &Key, method: Method, manager: &str, body: Value) {
        self.edit(|state| state.model.act(&state.catalog, Request::about(key, method, manager, body)));
    }

    pub fn announce(&self) {
        self.changed.notify_waiters();
    }
}
