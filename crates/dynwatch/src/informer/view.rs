//! What readers see of an informer at one moment.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Availability, Key, Kind, State, Unavailable,
    cache::{Store, Stores},
    object::Record,
    values::{served::Served, state::Wait},
};

/// Names the one lane of a watch that has no namespaces. It finds out whether the kind is served, and lists nothing.
pub(super) const NOWHERE: &str = "-";

#[derive(Clone)]
pub(crate) struct LaneView {
    pub availability: Availability,
    /// The latest that was served, also after the kind has gone.
    pub served: Option<Arc<Served>>,
    pub store: Arc<Store>,
    /// Counts installations.
    pub life: u64,
    /// The kind is absent for this watch, but its objects may exist in another version.
    pub lives_on: bool,
    /// Listeners have been told of the objects in this store before.
    pub(super) was_readable: bool,
}

impl LaneView {
    pub(super) fn probing(kind: Kind) -> Self {
        Self {
            availability: Availability::probing(kind),
            served: None,
            store: Arc::default(),
            life: 0,
            lives_on: false,
            was_readable: false,
        }
    }

    pub fn state(&self) -> State {
        self.availability.state()
    }
}

#[derive(Clone)]
pub(crate) struct View {
    /// The worst of the lanes'.
    pub availability: Availability,
    /// Moves on with each change of state, so that a pass can wait for the next.
    pub wait: Wait,
    /// By namespace, or one under `""` for all.
    pub lanes: BTreeMap<String, LaneView>,
    pub stores: Arc<Stores>,
    /// Why it is not known which namespaces to watch.
    pub unknown_namespaces: Option<Availability>,
    /// Counts the changes after which a pass might decide otherwise.
    pub answers: u64,
    pub had_verdict: bool,
    pub stopped: bool,
}

fn severity(state: State) -> u8 {
    match state {
        State::Absent | State::Ready => 0,
        State::Terminating => 1,
        State::Stale => 2,
        State::Probing => 3,
        State::Syncing => 4,
        State::Failing => 5,
        State::Forbidden => 6,
    }
}

impl View {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            stores: Stores { kind: kind.clone(), namespaced: true, by_namespace: BTreeMap::new() }.into(),
            availability: Availability::probing(kind),
            wait: Wait::new(),
            lanes: BTreeMap::new(),
            unknown_namespaces: None,
            answers: 0,
            had_verdict: false,
            stopped: false,
        }
    }

    pub fn state(&self) -> State {
        self.availability.state()
    }

    pub fn served(&self) -> Option<&Arc<Served>> {
        self.lanes.values().find_map(|lane| lane.served.as_ref())
    }

    pub(super) fn summarise(&mut self) {
        for lane in self.lanes.values_mut().filter(|lane| self.stopped && lane.state().is_readable()) {
            lane.availability = lane.availability.then(
                State::Stale,
                lane.availability.version(),
                "the manager has stopped".into(),
            );
        }
        self.stores = Arc::new(Stores {
            kind: self.availability.kind().clone(),
            namespaced: self.served().is_none_or(|served| served.namespaced),
            by_namespace: self
                .lanes
                .iter()
                .map(|(namespace, lane)| (namespace.clone(), lane.store.clone()))
                .collect(),
        });
        let Some((namespace, worst)) = self.lanes.iter().max_by_key(|(_, lane)| severity(lane.state()))
        else {
            return;
        };
        let absent = self.lanes.values().filter(|lane| lane.state() == State::Absent).count();
        let (version, message) = (worst.availability.version(), worst.availability.message());
        let (state, message) = match &self.unknown_namespaces {
            _ if absent == self.lanes.len() => (State::Absent, message.into()),
            Some(why) => (why.state(), format!("the namespaces to watch are not known: {why}")),
            None if absent > 0 && worst.state().installed().is_some() => {
                (State::Probing, "the kind is coming or going".into())
            }
            None if self.lanes.len() > 1 && !message.is_empty() => {
                (worst.state(), format!("in {namespace}: {message}"))
            }
            None => (worst.state(), message.into()),
        };
        self.availability = self.availability.then(state, version, message);
    }

    /// The lane that covers a namespace; `None` if that namespace is not watched.
    ///
    /// # Errors
    /// While it is not known which namespaces are.
    pub fn lane(&self, namespace: &str) -> Result<Option<&LaneView>, Unavailable> {
        let lane = self.lanes.get("").or_else(|| self.lanes.get(namespace).filter(|_| namespace != NOWHERE));
        if lane.is_none() {
            self.check_namespaces_known()?;
            // Until the kind is served, a watch over some namespaces may yet turn out cluster-scoped.
            if namespace.is_empty() && self.served().is_none() && self.state() != State::Absent {
                return Err(self.unavailable(&self.availability));
            }
        }
        Ok(lane)
    }

    pub fn check_namespaces_known(&self) -> Result<(), Unavailable> {
        let unknown =
            self.lanes.is_empty() || (self.unknown_namespaces.is_some() && self.state() != State::Absent);
        if unknown { Err(self.unavailable(&self.availability)) } else { Ok(()) }
    }

    pub fn unavailable(&self, availability: &Availability) -> Unavailable {
        Unavailable::new(availability, availability.state(), self.wait)
    }

    /// Whether the kind is installed. `availability` is that of the whole watch, or of one lane.
    pub fn installed(&self, availability: &Availability) -> Result<bool, Unavailable> {
        availability.state().installed().ok_or_else(|| self.unavailable(availability))
    }

    pub fn readable_stores(&self) -> impl Iterator<Item = &Arc<Store>> {
        self.lanes.values().filter(|lane| lane.state().is_readable()).map(|lane| &lane.store)
    }

    /// The objects of the lanes that can be read.
    pub fn readable(&self) -> impl Iterator<Item = Record> {
        self.readable_stores().flat_map(|store| store.list(None))
    }

    /// An object, if its lane can be read. `namespace` is ignored for a cluster-scoped kind.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Record> {
        let namespace = if self.stores.namespaced { namespace } else { "" };
        self.lane(namespace).ok()?.filter(|lane| lane.state().is_readable())?.store.get(namespace, name)
    }

    /// Whether an object is cached, also in a lane that cannot be read right now.
    pub fn holds(&self, key: &Key) -> bool {
        let lane = self.lane(key.namespace()).ok().flatten();
        lane.is_some_and(|lane| lane.store.get(key.namespace(), key.name()).is_some())
    }

    /// A view whose objects no longer change.
    pub fn frozen(&self) -> Self {
        let mut view = Self { stores: self.stores.frozen().into(), ..self.clone() };
        for (lane, store) in view.lanes.values_mut().zip(view.stores.by_namespace.values()) {
            lane.store = store.clone();
        }
        view
    }
}
