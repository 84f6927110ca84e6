//! What the API server serves.
//!
//! Each watched group is described by asking the server for that group alone. The poll of all groups
//! and the CRD watch only tell when to ask again. Before a verdict, an `inquiry` asks a server that is known to be
//! well.

mod crds;
mod group;
mod inquiry;
mod listing;
mod poll;
mod resource;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

pub(crate) use group::{FollowedGroup, GroupView};
pub(crate) use listing::NOT_INSTALLED;
use parking_lot::Mutex;
use poll::Catalog;
use tokio::sync::Notify;

use self::inquiry::Inquirer;
use crate::{
    base::{
        latest::{Follower, Latest},
        tasks::Tasks,
    },
    cluster::{
        availability::Crds,
        server::{Fault, Transport, Witness},
    },
};

/// The latest good poll, or the failure if none has been good; `None` before the first.
pub(crate) type Polls = Option<Result<Arc<Catalog>, Fault>>;

#[derive(Default)]
struct Known {
    groups: BTreeMap<String, Weak<FollowedGroup>>,
    crds: BTreeMap<String, Arc<Crds>>,
    /// Since when `crds` has been complete and watched.
    crds_since: Option<Instant>,
}

impl Known {
    fn groups(&mut self) -> Vec<Arc<FollowedGroup>> {
        self.groups.retain(|_, group| group.strong_count() > 0);
        self.groups.values().filter_map(Weak::upgrade).collect()
    }

    fn tell_crds(&self, group: &FollowedGroup) {
        let crds = self.crds.get(group.name()).cloned().unwrap_or_default();
        group.set_crds(self.crds_since.map(|since| (since, crds)));
    }
}

pub(crate) struct Discovery {
    transport: Arc<Transport>,
    inquirer: Arc<Inquirer>,
    tasks: Arc<Tasks>,
    interval: Duration,
    known: Mutex<Known>,
    catalog: Latest<Polls>,
    crd_watch_lost: Notify,
}

impl Discovery {
    pub fn start(
        transport: Arc<Transport>,
        tasks: Arc<Tasks>,
        interval: Duration,
        watch_crds: bool,
    ) -> Arc<Self> {
        let witness = Witness::new(transport.clone()).into();
        let discovery = Arc::new(Self {
            inquirer: Inquirer { transport: transport.clone(), witness, reads_crds: watch_crds }.into(),
            transport,
            tasks,
            interval,
            known: Mutex::default(),
            catalog: Latest::default(),
            crd_watch_lost: Notify::new(),
        });
        let polling = discovery.clone();
        discovery.tasks.supervise("the discovery poll", move || poll::run(polling.clone()));
        if watch_crds {
            discovery.tasks.spawn(crds::TASK, crds::supervise(discovery.clone()));
        }
        discovery
    }

    /// The group is followed until the last of these is dropped.
    pub fn group(&self, name: &str) -> Arc<FollowedGroup> {
        let mut known = self.known.lock();
        if let Some(group) = known.groups.get(name).and_then(Weak::upgrade) {
            return group;
        }
        let group = FollowedGroup::start(name, self.inquirer.clone(), &self.tasks, self.interval);
        known.tell_crds(&group);
        known.groups.insert(name.into(), Arc::downgrade(&group));
        group
    }

    pub fn witness(&self) -> &Arc<Witness> {
        &self.inquirer.witness
    }

    pub fn catalog(&self) -> Follower<Polls> {
        self.catalog.follow()
    }
}
