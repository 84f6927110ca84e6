//! Shares informers between equal watches.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;

use super::{
    Informer, Namespaces,
    driver::{self, Driver},
    state_log::StateLog,
};
use crate::{
    Kind,
    base::{latest::Latest, tasks::Tasks},
    cluster::{
        ClusterOptions,
        discovery::Discovery,
        server::{Selection, Transport},
    },
};

/// What makes two watches equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub kind: Kind,
    pub selection: Selection,
    pub namespaces: Namespaces,
    /// Passes have asked for it, and no declaration.
    pub is_claimed: bool,
}

impl Identity {
    /// Those that discovery is to ask for even if the group does not list them. Each costs a request whenever the group
    /// is read, so none comes from users' objects.
    pub(super) fn wanted_versions(&self) -> &[String] {
        if self.is_claimed { &[] } else { self.kind.versions() }
    }
}

struct Registered {
    informer: Arc<Informer>,
    holders: Latest<usize>,
}

/// Keeps an informer running.
pub(crate) struct InformerGuard {
    pub informer: Arc<Informer>,
    holders: Latest<usize>,
}

impl Drop for InformerGuard {
    fn drop(&mut self) {
        self.holders.edit(|holders| *holders -= 1);
    }
}

/// Told of each new informer. What it returns is dropped when the informer stops.
pub(crate) type InformerObserver = Box<dyn Fn(&Informer) -> Box<dyn Send + Sync> + Send + Sync>;

pub(crate) struct Registry {
    pub transport: Arc<Transport>,
    pub tasks: Arc<Tasks>,
    pub discovery: Arc<Discovery>,
    /// How long evidence that is no proof must last.
    pub verdict_delay: Duration,
    /// For each watch that names none.
    pub namespaces: Namespaces,
    names_fields: bool,
    pub(super) state_log: Arc<StateLog>,
    informers: DashMap<Identity, Registered>,
    observer: InformerObserver,
}

impl Registry {
    pub fn new(
        transport: Arc<Transport>,
        tasks: Arc<Tasks>,
        discovery: Arc<Discovery>,
        options: ClusterOptions,
        observer: InformerObserver,
    ) -> Arc<Self> {
        let state_log = StateLog::start(&tasks);
        Arc::new(Self {
            transport,
            tasks,
            discovery,
            verdict_delay: options.verdict_delay,
            namespaces: options.namespaces,
            names_fields: options.names_fields,
            state_log,
            informers: DashMap::new(),
            observer,
        })
    }

    pub fn hold(self: &Arc<Self>, identity: Identity) -> InformerGuard {
        let mut is_new = false;
        let shared = self.informers.entry(identity.clone()).or_insert_with(|| {
            is_new = true;
            Registered {
                informer: Informer::new(
                    identity,
                    self.transport.clone(),
                    self.tasks.panics.clone(),
                    self.names_fields,
                )
                .into(),
                holders: Latest::new(0),
            }
        });
        // Under the entry's lock, so that the informer cannot be retired in between.
        shared.holders.edit(|holders| *holders += 1);
        let guard = InformerGuard { informer: shared.informer.clone(), holders: shared.holders.clone() };
        drop(shared);
        if is_new {
            let observed = (self.observer)(&guard.informer);
            let driver = Driver::new(self.clone(), guard.informer.clone(), guard.holders.clone(), observed);
            self.tasks.spawn(driver::TASK, driver.supervise());
        }
        guard
    }

    /// Removes an informer, unless somebody holds it again.
    pub(super) fn retire(&self, identity: &Identity) -> bool {
        self.informers.remove_if(identity, |_, shared| *shared.holders.read() == 0).is_some()
    }

    /// Those that do not depend on what users' objects say.
    pub fn declared(&self) -> Vec<Arc<Informer>> {
        self.informers().into_iter().filter(|informer| !informer.identity.is_claimed).collect()
    }

    /// Oldest first.
    pub fn informers(&self) -> Vec<Arc<Informer>> {
        let mut informers: Vec<_> = self.informers.iter().map(|shared| shared.informer.clone()).collect();
        informers.sort_by_key(|informer| informer.id());
        informers
    }
}
