//! What the guards remember of one owner.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{
    asked::Inputs,
    confirm::Offers,
    hold::{Guard, Hold, Notice},
};
use crate::object::{Record, hash};

#[derive(Default)]
pub(crate) struct GuardMemory {
    /// Of the last good pass, if the owner has children.
    pub(super) inputs: Option<Inputs>,
    pub(super) wanted: Option<WantedCount>,
    pub(super) holding: Option<Box<OwnerHolds>>,
    pub is_paused: bool,
    /// A hash of the conditions that the server has refused, and until when they are not sent again.
    pub refused: Option<(u64, Instant)>,
}

/// While it lasts, so many children count as wanted in their controller's sum.
pub(super) struct WantedCount {
    sum: Arc<AtomicUsize>,
    count: usize,
}

impl WantedCount {
    pub fn new(sum: &Arc<AtomicUsize>, count: usize) -> Self {
        sum.fetch_add(count, Relaxed);
        Self { sum: sum.clone(), count }
    }
}

impl Drop for WantedCount {
    fn drop(&mut self) {
        self.sum.fetch_sub(self.count, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct OwnerHolds {
    pub holds: BTreeMap<u64, Hold>,
    /// By guard.
    pub offers: [Offers; Guard::ALL.len()],
    pub notices: Vec<Notice>,
    /// By guard, when a pass last found something held. `None` once the owner is woken, so that one whose passes fail keeps its
    /// backoff.
    pub waits_since: [Option<Instant>; Guard::ALL.len()],
    /// The term in which the holds were found.
    pub term: u64,
    pub owner: u64,
}

/// The holds of one owner, as its controller's review sees them.
pub(crate) struct Waiting {
    pub(super) since: [Option<Instant>; Guard::ALL.len()],
    /// A hash of its UID.
    pub(super) owner: u64,
    pub(super) holds: Vec<(Guard, u64)>,
}

impl Waiting {
    pub fn count(&self, guard: Guard) -> usize {
        self.holds.iter().filter(|(holder, _)| *holder == guard).count()
    }
}

impl OwnerHolds {
    pub fn renew_notices(&mut self, owner: &Record) {
        self.owner = hash(owner.uid());
        self.notices.clear();
        for guard in Guard::ALL {
            let holds = Vec::from_iter(self.holds.values().filter(|hold| hold.guard == guard));
            if holds.is_empty() {
                self.offers[guard as usize] = Offers::default();
            } else {
                let (digest, is_new) =
                    self.offers[guard as usize].make(BTreeSet::from_iter(holds.iter().map(|hold| hold.id)));
                self.notices.push(Notice::new(guard, owner, &holds, &digest, is_new));
            }
        }
    }
}

impl GuardMemory {
    pub fn is_empty(&self) -> bool {
        self.inputs.is_none()
            && self.wanted.is_none()
            && self.holding.is_none()
            && !self.is_paused
            && self.refused.is_none()
    }

    pub fn waiting(&self) -> Option<Waiting> {
        let OwnerHolds { holds, waits_since, owner, .. } = self.holding.as_deref()?;
        Some(Waiting {
            since: *waits_since,
            owner: *owner,
            holds: holds.values().map(|hold| (hold.guard, hold.id)).collect(),
        })
    }

    pub fn note_woken(&mut self) {
        self.holding.iter_mut().for_each(|holding| holding.waits_since = Default::default());
    }

    pub fn notices(&self) -> Vec<Notice> {
        self.holding.as_ref().map(|holding| holding.notices.clone()).unwrap_or_default()
    }
}
