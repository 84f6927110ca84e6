//! The watches that a manager runs for claims, and the limits on their number.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{fetcher::Fetcher, question::Question, tap::Tap};
use crate::{
    Error, Kind,
    base::random::HashMap,
    cluster::{
        informer::{Identity, Informer, Namespaces, Registry},
        server::Selection,
    },
    values::error::Result,
};

pub(crate) const MAX_KINDS: usize = 256;
/// So many questions get a watch of their own. The others share one that tells of changes and stores nothing.
const NARROW_PER_KIND: usize = 16;
const NARROW_IN_ALL: usize = 256;

struct PooledWatch {
    identity: Identity,
    is_narrow: bool,
    informer: Weak<Informer>,
    tap: Weak<Tap>,
}

impl PooledWatch {
    /// An informer lingers after its last claim, and counts until it has stopped.
    fn is_taken(&self) -> bool {
        let lingers = || self.informer.upgrade().is_some_and(|informer| !informer.view().stopped);
        self.tap.strong_count() > 0 || (self.identity.is_claimed && lingers())
    }
}

type Kinds = HashMap<Kind, Vec<PooledWatch>>;

fn free_slots(kinds: &mut Kinds) {
    kinds.retain(|_, slots| {
        slots.retain(PooledWatch::is_taken);
        !slots.is_empty()
    });
}

pub(crate) struct ClaimedWatches {
    registry: Arc<Registry>,
    kinds: Mutex<Kinds>,
    fetcher: Arc<Fetcher>,
}

impl ClaimedWatches {
    pub fn new(registry: Arc<Registry>) -> Self {
        Self { fetcher: Fetcher::new(registry.transport.clone()).into(), registry, kinds: Mutex::default() }
    }

    /// A tap on exactly this watch.
    pub fn tap(&self, identity: Identity) -> Result<Arc<Tap>> {
        self.open(&mut self.kinds.lock(), identity, false)
    }

    /// A tap that can answer the question. If that is the shared one, it is over `namespaces`.
    pub fn tap_for(&self, kind: &Kind, question: &Question, namespaces: &Namespaces) -> Result<Arc<Tap>> {
        let identity =
            |selection, namespaces| Identity { kind: kind.clone(), selection, namespaces, is_claimed: true };
        let kinds = &mut *self.kinds.lock();
        let slots = kinds.get(kind).map_or(&[][..], Vec::as_slice);
        let first = slots.iter().find_map(|slot| slot.tap.upgrade());
        let is_cluster_scoped = first.is_some_and(|tap| !tap.informer().view().stores.namespaced);
        let own_namespace = match question.namespace.is_empty() || is_cluster_scoped {
            true => Namespaces::All,
            false => Namespaces::Fixed([question.namespace.clone()].into()),
        };
        let narrow = identity(question.selection.clone(), own_namespace);
        let changes = Selection { metadata_only: true, changes_only: true, ..Selection::default() };
        let shared = identity(changes, namespaces.clone());

        let find =
            |identity: &Identity| slots.iter().find(|slot| slot.identity == *identity && slot.is_taken());
        // A question stays with the shared watch, unless that does not work, as under a role for a few names.
        let serves = |tap: &Arc<Tap>| tap.is_claimed(question) && tap.informer().view().state().is_readable();
        let stays = || find(&shared).and_then(|slot| slot.tap.upgrade()).as_ref().is_some_and(serves);
        let count =
            |slots: &[PooledWatch]| slots.iter().filter(|slot| slot.is_narrow && slot.is_taken()).count();
        let has_room = || {
            count(slots) < NARROW_PER_KIND
                && kinds.values().map(|slots| count(slots)).sum::<usize>() < NARROW_IN_ALL
        };
        match find(&narrow).is_some() || (!stays() && has_room()) {
            true => self.open(kinds, narrow, true),
            false => self.open(kinds, shared, false),
        }
    }

    fn open(&self, kinds: &mut Kinds, identity: Identity, is_narrow: bool) -> Result<Arc<Tap>> {
        let kind = identity.kind.clone();
        let known = kinds.get(&kind).into_iter().flatten().find(|slot| slot.identity == identity);
        if let Some(tap) = known.and_then(|slot| slot.tap.upgrade()) {
            return Ok(tap);
        }
        free_slots(kinds);
        let is_claimed = |slots: &&Vec<PooledWatch>| slots.iter().any(|slot| slot.identity.is_claimed);
        let is_new = identity.is_claimed && kinds.get(&kind).filter(is_claimed).is_none();
        if is_new && kinds.values().filter(is_claimed).count() >= MAX_KINDS {
            let reason = format!("passes have named {MAX_KINDS} other kinds, which is the manager's limit");
            return Err(Error::invalid("kind", &kind.to_string(), reason));
        }
        let guard = self.registry.hold(identity.clone());
        let tap = Arc::new(Tap::new(guard, self.fetcher.clone()));
        let slots = kinds.entry(kind).or_default();
        slots.retain(|slot| slot.identity != identity);
        slots.push(PooledWatch {
            identity,
            is_narrow,
            informer: Arc::downgrade(tap.informer()),
            tap: Arc::downgrade(&tap),
        });
        Ok(tap)
    }

    /// By the informer's id.
    pub fn taps(&self) -> BTreeMap<u64, Arc<Tap>> {
        let kinds = self.kinds.lock();
        kinds
            .values()
            .flatten()
            .filter_map(|slot| slot.tap.upgrade())
            .map(|tap| (tap.informer().id(), tap))
            .collect()
    }

    /// How many answers have been fetched so far.
    pub fn fetches(&self) -> u64 {
        self.fetcher.count()
    }
}
