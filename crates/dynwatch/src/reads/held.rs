//! The claims of one key, what one pass has asked for, and the limits on both.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::abroad::{HeldClusters, Itinerary};
use crate::{
    Availability, Error, Kind,
    base::clock,
    cluster::{Claim, ClaimId, Informer, MAX_KINDS, PATIENCE, Question, View},
    object::hash,
    values::error::Result,
};

/// For one pass over one key.
#[derive(Clone, Copy)]
pub(crate) struct ClaimLimits {
    pub kinds: usize,
    pub claims: usize,
}

impl ClaimLimits {
    pub const OF_OBJECT: Self = Self { kinds: 32, claims: 1000 };
    pub const OF_WORLD: Self = Self { kinds: MAX_KINDS, claims: 100_000 };
}

/// What one pass has asked for on behalf of one key.
pub(crate) struct Tally {
    limits: ClaimLimits,
    /// Hashes, as are the questions.
    kinds: BTreeSet<u64>,
    questions: BTreeSet<u64>,
    renewed: BTreeSet<ClaimId>,
    /// By id, each watch with its count of answers when it was first read.
    read: BTreeMap<u64, (Arc<Informer>, u64)>,
    /// The kinds that were not known to be installed.
    pub lacking: Vec<Availability>,
    patient_until: Option<Instant>,
    pub(super) itinerary: Option<Box<Itinerary>>,
}

impl Tally {
    pub fn new(limits: ClaimLimits) -> Self {
        Self {
            limits,
            kinds: BTreeSet::new(),
            questions: BTreeSet::new(),
            renewed: BTreeSet::new(),
            read: BTreeMap::new(),
            lacking: Vec::new(),
            patient_until: None,
            itinerary: None,
        }
    }

    /// Refuses a question past the limits. Asking again is free.
    pub fn count(&mut self, kind: &Kind, question: &Question, cluster: Option<u64>) -> Result<()> {
        for (counted, new, limit, what) in [
            (&mut self.kinds, hash(kind), self.limits.kinds, "kinds"),
            (&mut self.questions, hash(&(kind, question, cluster)), self.limits.claims, "different reads"),
        ] {
            if counted.len() >= limit && !counted.contains(&new) {
                let reason = format!("this pass has {limit} {what} already, which is the limit");
                return Err(Error::invalid("read of", &kind.to_string(), reason));
            }
            counted.insert(new);
        }
        Ok(())
    }

    /// When the pass stops waiting for new watches.
    pub fn patient_until(&mut self) -> Instant {
        *self.patient_until.get_or_insert_with(|| clock::now() + PATIENCE)
    }

    pub fn note_read(&mut self, informer: &Arc<Informer>, view: &View) {
        self.read.entry(informer.id()).or_insert_with(|| (informer.clone(), view.answers));
    }

    pub fn note_need(&mut self, availability: &Availability) {
        let is_noted = self.lacking.iter().any(|lack| lack.kind() == availability.kind());
        if !availability.state().is_readable() && !is_noted {
            self.lacking.push(availability.clone());
        }
    }

    pub fn watches(&self) -> Vec<Arc<Informer>> {
        self.read.values().map(|(informer, _)| informer.clone()).collect()
    }

    /// Whether a kind has come, gone or changed since the pass read it.
    pub fn has_new_answers(&self) -> bool {
        self.read.values().any(|(informer, answers)| informer.view().answers != *answers)
    }
}

#[derive(Default)]
pub(crate) struct Held {
    /// They last until a pass succeeds without them.
    reads: BTreeMap<ClaimId, Claim>,
    /// They last until the next pass begins: passes that meet an obstacle mostly fail, and it may be another by then.
    pub obstacles: Vec<Claim>,
    pub(super) clusters: Option<Box<HeldClusters>>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        !self.has_reads() && self.obstacles.is_empty()
    }

    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty() || self.clusters.is_some()
    }

    /// Lets go of the caches of clusters that have been removed.
    pub(super) fn drop_stopped(&mut self) {
        self.reads.retain(|_, claim| !claim.is_stopped());
    }

    pub fn add(&mut self, claim: Claim, pass: &mut Tally) {
        // Passes that fail only add, so a long run of them must not add without end.
        if pass.renewed.is_empty() && self.exceeds(2 * pass.limits.claims, 2 * pass.limits.kinds) {
            self.reads.clear();
        }
        pass.renewed.insert(claim.id());
        self.reads.insert(claim.id(), claim);
    }

    fn exceeds(&self, claims: usize, kinds: usize) -> bool {
        let count_kinds = || BTreeSet::from_iter(self.reads.values().map(|claim| hash(claim.kind()))).len();
        self.reads.len() > claims || (self.reads.len() > kinds && count_kinds() > kinds)
    }

    pub fn keep_renewed(&mut self, pass: &Tally) {
        self.reads.retain(|id, _| pass.renewed.contains(id));
        self.clusters.take_if(|clusters| !clusters.keep_renewed(pass.itinerary.as_deref()));
    }

    pub fn are_all_renewed(&self, pass: &Tally) -> bool {
        self.reads.keys().all(|id| pass.renewed.contains(id))
    }
}
