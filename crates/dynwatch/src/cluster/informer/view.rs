//! What readers see of an informer at one moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    Availability, Key, Kind, State, Unavailable,
    cluster::cache::{Store, Stores},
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
    /// The kind is absent for this watch, but its objects may exist, in another version or in none that is served.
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

    fn go_stale_if(&mut self, has_stopped: bool) {
        if has_stopped && self.state().is_readable() {
            let version = self.availability.version();
            self.availability =
                self.availability.then(State::Stale, version, "the manager has stopped".into());
        }
    }
}

/// What a view needs to know of all its lanes. It is kept up lane by lane, since there may be thousands.
#[derive(Clone, Default)]
struct LaneTotals {
    by_severity: BTreeSet<(u8, String)>,
    absent: usize,
    /// The first lane whose kind has been served. A lane never forgets that.
    first_served: Option<String>,
}

impl LaneTotals {
    fn add(&mut self, namespace: &str, lane: &LaneView) {
        self.by_severity.insert((severity(lane.state()), namespace.into()));
        self.absent += usize::from(lane.state() == State::Absent);
        if lane.served.is_some() && self.first_served.as_deref().is_none_or(|first| namespace < first) {
            self.first_served = Some(namespace.into());
        }
    }

    fn remove(&mut self, namespace: &str, lane: &LaneView) {
        self.by_severity.remove(&(severity(lane.state()), namespace.into()));
        self.absent -= usize::from(lane.state() == State::Absent);
    }
}

/// The fields of an [`Event::Availability`](super::Event::Availability).
pub(super) struct News {
    pub new_answer: bool,
    pub new_state: bool,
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
    tally: LaneTotals,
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
            stores: Stores {
                kind: kind.clone(),
                namespaced: true,
                by_namespace: BTreeMap::new(),
                last_read: Arc::default(),
            }
            .into(),
            availability: Availability::probing(kind),
            wait: Wait::new(),
            lanes: BTreeMap::new(),
            unknown_namespaces: None,
            answers: 0,
            had_verdict: false,
            stopped: false,
            tally: LaneTotals::default(),
        }
    }

    pub fn state(&self) -> State {
        self.availability.state()
    }

    pub fn served(&self) -> Option<&Arc<Served>> {
        self.lanes.get(self.tally.first_served.as_ref()?)?.served.as_ref()
    }

    /// After any change of `lanes`, or of `stopped`.
    pub(super) fn recount(&mut self) {
        self.tally = LaneTotals::default();
        for (namespace, lane) in &mut self.lanes {
            lane.go_stale_if(self.stopped);
            self.tally.add(namespace, lane);
        }
        let by_namespace = self.lanes.iter().map(|(namespace, lane)| (namespace.clone(), lane.store.clone()));
        self.stores = Arc::new(Stores {
            kind: self.availability.kind().clone(),
            namespaced: self.is_namespaced(),
            by_namespace: by_namespace.collect(),
            last_read: self.stores.last_read.clone(),
        });
    }

    fn is_namespaced(&self) -> bool {
        self.served().is_none_or(|served| served.namespaced)
    }

    /// Does what [`Self::recount`] would, without a look at the other lanes.
    pub(super) fn set_lane(&mut self, namespace: &str, mut lane: LaneView) {
        lane.go_stale_if(self.stopped);
        let store = lane.store.clone();
        if let Some(old) = self.lanes.remove(namespace) {
            self.tally.remove(namespace, &old);
        }
        self.tally.add(namespace, &lane);
        self.lanes.insert(namespace.into(), lane);
        let namespaced = self.is_namespaced();
        let has_store =
            self.stores.by_namespace.get(namespace).is_some_and(|known| Arc::ptr_eq(known, &store));
        if !has_store || self.stores.namespaced != namespaced {
            let stores = Arc::make_mut(&mut self.stores);
            stores.namespaced = namespaced;
            stores.by_namespace.insert(namespace.into(), store);
        }
    }

    /// Sums the lanes up. `lane_change` is as for [`Informer::publish`](super::Informer::publish).
    pub(super) fn conclude(&mut self, lane_change: Option<bool>) -> Option<News> {
        let before = self.availability.clone();
        self.summarise();
        let new_state = self.availability.differs_from(&before);
        let new_answer = lane_change == Some(true) || self.state().installed() != before.state().installed();
        let changed = new_state || lane_change.is_some();
        self.had_verdict |= self.state().is_verdict();
        self.wait.epoch += u64::from(changed);
        self.answers += u64::from(new_answer);
        changed.then_some(News { new_answer, new_state })
    }

    fn summarise(&mut self) {
        let worst =
            self.tally.by_severity.last().and_then(|(_, namespace)| self.lanes.get_key_value(namespace));
        let (Some((namespace, worst)), absent) = (worst, self.tally.absent) else { return };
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
