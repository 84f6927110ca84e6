//! The watches that a manager runs for claims, and the limits on their number.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{fetcher::Fetcher, question::Question, tap::Tap};
use crate::{
    Error, Kind, State,
    base::random::HashMap,
    cluster::{
        informer::{Identity, Informer, Namespaces, Registry},
        server::Selection,
    },
    values::error::Result,
};

/// Of the kinds whose watch one namespace's passes have started: how many may be served, and how many may not be.
/// No limit is shared by namespaces.
pub(crate) const MAX_KINDS: usize = 256;
const MAX_UNSERVED_KINDS: usize = 1024;
/// So many questions get a watch of their own. The others share one that tells of changes and stores nothing.
const NARROW_PER_KIND: usize = 16;
const NARROW_IN_ALL: usize = 256;

struct PooledWatch {
    identity: Identity,
    is_narrow: bool,
    /// The namespace of the object whose pass has started it.
    asker: String,
    informer: Weak<Informer>,
    tap: Weak<Tap>,
}

impl PooledWatch {
    fn is_served(&self) -> bool {
        self.informer.upgrade().is_some_and(|informer| {
            let view = informer.view();
            view.served().is_some() && view.state() != State::Absent
        })
    }

    fn is_absent(&self) -> bool {
        self.informer.upgrade().is_some_and(|informer| informer.view().state() == State::Absent)
    }

    /// An informer lingers after its last claim, and counts until it has stopped.
    fn is_taken(&self) -> bool {
        let lingers = || self.informer.upgrade().is_some_and(|informer| !informer.view().stopped);
        self.tap.strong_count() > 0 || (self.identity.is_claimed && lingers())
    }
}

/// Why a namespace can name no further kind, given whether each of its kinds is served.
fn refusal(kinds: impl Iterator<Item = bool>) -> Option<String> {
    let (served, unserved): (Vec<_>, Vec<_>) = kinds.partition(|is_served| *is_served);
    let (limit, which) = match () {
        () if served.len() >= MAX_KINDS => (MAX_KINDS, "are installed"),
        () if unserved.len() >= MAX_UNSERVED_KINDS => (MAX_UNSERVED_KINDS, "are not installed"),
        () => return None,
    };
    Some(format!("passes in this namespace have named {limit} other kinds that {which}, which is the limit"))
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

    /// A tap on exactly this watch, for a pass in the namespace `asker`.
    pub fn tap(&self, identity: Identity, asker: &str) -> Result<Arc<Tap>> {
        self.open(&mut self.kinds.lock(), identity, false, asker)
    }

    /// A tap that can answer the question. If that is the shared one, it is over `namespaces`.
    pub fn tap_for(
        &self,
        kind: &Kind,
        question: &Question,
        namespaces: &Namespaces,
        asker: &str,
    ) -> Result<Arc<Tap>> {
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
        let is_counted = |slot: &&PooledWatch| slot.is_narrow && slot.is_taken();
        let has_room = || {
            let all = kinds.values().flatten().filter(is_counted).filter(|slot| !slot.is_absent());
            slots.iter().filter(is_counted).count() < NARROW_PER_KIND && all.count() < NARROW_IN_ALL
        };
        match find(&narrow).is_some() || (!stays() && has_room()) {
            true => self.open(kinds, narrow, true, asker),
            false => self.open(kinds, shared, false, asker),
        }
    }

    fn open(&self, kinds: &mut Kinds, identity: Identity, is_narrow: bool, asker: &str) -> Result<Arc<Tap>> {
        let kind = identity.kind.clone();
        let known = kinds.get(&kind).into_iter().flatten().find(|slot| slot.identity == identity);
        if let Some(tap) = known.and_then(|slot| slot.tap.upgrade()) {
            return Ok(tap);
        }
        free_slots(kinds);
        let is_new = kinds.get(&kind).into_iter().flatten().all(|slot| !slot.identity.is_claimed);
        let is_askers = |slot: &&PooledWatch| slot.identity.is_claimed && slot.asker == asker;
        let named = kinds.values().filter_map(|slots| slots.iter().find(is_askers));
        if identity.is_claimed
            && is_new
            && let Some(reason) = refusal(named.map(PooledWatch::is_served))
        {
            return Err(Error::invalid("kind", &kind.to_string(), reason));
        }
        let guard = self.registry.hold(identity.clone());
        let tap = Arc::new(Tap::new(guard, self.fetcher.clone()));
        let slots = kinds.entry(kind).or_default();
        slots.retain(|slot| slot.identity != identity);
        slots.push(PooledWatch {
            identity,
            is_narrow,
            asker: asker.into(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_that_are_not_served_have_a_limit_of_their_own() {
        for (served, unserved, expected) in [
            (255, 1023, None),
            (256, 0, Some("256 other kinds that are installed")),
            (0, 1024, Some("1024 other kinds that are not")),
        ] {
            let found = refusal([vec![true; served], vec![false; unserved]].concat().into_iter());
            assert_eq!(found.is_some(), expected.is_some(), "{served} {unserved}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()));
        }
    }
}
