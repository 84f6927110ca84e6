//! The operator's processes.

use std::collections::BTreeMap;

use dynwatch::{Handle, LeaderElection, Manager, Trimmed};
use futures::StreamExt;
use kube::core::DynamicObject;
use tokio::{sync::oneshot, task::JoinHandle};

use crate::{
    apps::{APPS, KINDS, MANAGED, PARTS, watch_of},
    checks::{AUDITED_HISTORY, Seen},
    network::{self, Route},
    operator::Operator,
    state::{Shared, State},
};

pub const NAME: &str = "sim";
/// Passes per object, and in all.
pub const HISTORY: (usize, usize) = (3, 7);

pub type Watches = BTreeMap<&'static str, Handle<DynamicObject>>;

pub struct Process {
    pub manager: Manager,
    pub watches: Watches,
    /// With only the spec of each.
    pub trimmed_parts: Option<Handle<Trimmed<DynamicObject>>>,
    /// Taken to have it shut down.
    pub stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<()>,
}

pub struct Replica {
    /// `None` once it has ended.
    pub process: Option<Process>,
    pub route: Route,
    /// It crashes instead of sending one request more than this.
    pub requests_left: Option<u32>,
    /// How often its connections have been closed, and how often they have gone silent.
    pub cuts: usize,
    pub silences: usize,
    pub seen: Seen,
}

pub fn identity(number: usize) -> String {
    format!("r{number}")
}

/// Starts processes until there are as many as the setup asks for.
pub fn start_missing(shared: &Shared) {
    loop {
        let (setup, running) = {
            let state = shared.lock();
            (state.setup, state.running().len())
        };
        if running >= setup.replicas {
            return;
        }
        start(shared).expect("the simulator's own operator must be valid");
    }
}

fn start(shared: &Shared) -> Result<(), dynwatch::Error> {
    let state = &mut *shared.lock();
    let (number, setup) = (state.replicas.len(), state.setup);
    let mut options =
        Manager::with_client(network::client(shared, number), NAME).watch_crds(setup.watches_crds);
    if setup.replicas > 1 {
        options = options.leader_election(LeaderElection::new().identity(&identity(number)));
    }
    if setup.keeps_history {
        options = options.history(HISTORY.0, HISTORY.1);
    } else if setup.is_audited {
        options = options.history(AUDITED_HISTORY.0, AUDITED_HISTORY.1);
    }
    let (manager, mut watches) = (options.build()?, Watches::new());
    for (plural, _) in KINDS {
        let mut watch = watch_of(plural)?;
        if plural == APPS && setup.has_selector {
            watch = watch.labels(format!("{MANAGED}=yes"));
        }
        let watch = manager.watch(if setup.has_smaller_objects { watch.compress() } else { watch })?;
        let (mut changes, shared) = (watch.availability_changes(), shared.clone());
        tokio::spawn(async move {
            while let Some(availability) = changes.next().await {
                shared.lock().check_availability(number, plural, &availability);
            }
        });
        watches.insert(plural, watch);
    }
    let trimmed_parts = watch_of(PARTS)?.keep_only(["spec"]);
    let trimmed_parts = setup.has_smaller_objects.then(|| manager.watch(trimmed_parts)).transpose()?;
    Operator { shared: shared.clone(), replica: number, watches: watches.clone() }.add_to(&manager, setup)?;

    let (stop, stopped) = oneshot::channel();
    let (running, shared) = (manager.clone().run(stopped), shared.clone());
    let task = tokio::spawn(async move {
        running.await.expect("a new manager must run");
        shared.lock().end(number, "has shut down");
    });
    let started = state.trace.note(format_args!("r{number} starts"));
    state.replicas.push(Replica {
        process: Some(Process { manager, watches, trimmed_parts, stop: Some(stop), task }),
        route: Route { server: state.rng.usize(..2), wanders: false },
        requests_left: None,
        cuts: 0,
        silences: 0,
        seen: Seen::new(started),
    });
    Ok(())
}

impl State {
    pub fn running(&self) -> Vec<usize> {
        self.processes().map(|(number, _)| number).collect()
    }

    pub fn processes(&self) -> impl Iterator<Item = (usize, &Process)> {
        self.replicas
            .iter()
            .enumerate()
            .filter_map(|(number, replica)| Some((number, replica.process.as_ref()?)))
    }

    /// From now on, nothing that the process still does is seen.
    pub fn end(&mut self, number: usize, how: &str) {
        if let Some(process) = self.replicas[number].process.take() {
            self.trace.note(format_args!("r{number} {how}"));
            self.check_no_panic(number, &process.manager);
            process.task.abort();
            // Stopping a manager drops its passes, which take the lock.
            tokio::spawn(async move { drop(process) });
        }
    }

    pub fn survives_until_request(&mut self, number: usize) -> bool {
        match &mut self.replicas[number].requests_left {
            Some(0) => self.end(number, "crashes"),
            Some(left) => *left -= 1,
            None => {}
        }
        self.replicas[number].process.is_some()
    }
}
