//! The claims of one key, what one pass has asked for, and the limits on both.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use super::{
    Question,
    pool::MAX_KINDS,
    tap::{Claim, ClaimId, PATIENCE},
};
use crate::{
    Availability, Error, Kind,
    base::clock,
    informer::{Informer, View},
    object::hash,
    values::error::Result,
};

pub(crate) const MAX_KINDS_PER_OBJECT: usize = 32;
const MAX_CLAIMS_PER_OBJECT: usize = 1000;
const MAX_CLAIMS_OF_WORLD: usize = 100_000;

/// What one pass has asked for on behalf of one key.
pub(crate) struct Tally {
    max_kinds: usize,
    max_claims: usize,
    /// Hashes, as are the questions.
    kinds: BTreeSet<u64>,
    questions: BTreeSet<u64>,
    renewed: BTreeSet<ClaimId>,
    /// By id, each watch with its count of answers when it was first read.
    read: BTreeMap<u64, (Arc<Informer>, u64)>,
    /// The kinds that were not known to be installed.
    pub lacking: Vec<Availability>,
    patient_until: Option<Instant>,
}

impl Tally {
    pub fn new(is_world: bool) -> Self {
        Self {
            max_kinds: if is_world { MAX_KINDS } else { MAX_KINDS_PER_OBJECT },
            max_claims: if is_world { MAX_CLAIMS_OF_WORLD } else { MAX_CLAIMS_PER_OBJECT },
            kinds: BTreeSet::new(),
            questions: BTreeSet::new(),
            renewed: BTreeSet::new(),
            read: BTreeMap::new(),
            lacking: Vec::new(),
            patient_until: None,
        }
    }

    /// Refuses a question past the limits. Asking again is free.
    pub fn count(&mut self, kind: &Kind, question: &Question) -> Result<()> {
        for (counted, new, limit, what) in [
            (&mut self.kinds, hash(kind), self.max_kinds, "kinds"),
            (&mut self.questions, hash(&(kind, question)), self.max_claims, "different reads"),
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

    /// Whether a kind has come, gone or changed since the pass read it.
    pub fn has_new_answers(&self) -> bool {
        self.read.values().any(|(informer, answers)| informer.view().answers != *answers)
    }
}

#[derive(Default)]
pub(crate) struct Held(BTreeMap<ClaimId, Claim>);

impl Held {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, claim: Claim, pass: &mut Tally) {
        // Passes that fail only add, so a long run of them must not add without end.
        if pass.renewed.is_empty() && self.exceeds(2 * pass.max_claims, 2 * pass.max_kinds) {
            self.0.clear();
        }
        pass.renewed.insert(claim.id());
        self.0.insert(claim.id(), claim);
    }

    fn exceeds(&self, claims: usize, kinds: usize) -> bool {
        let count_kinds = || BTreeSet::from_iter(self.0.values().map(|claim| hash(claim.kind()))).len();
        self.0.len() > claims || (self.0.len() > kinds && count_kinds() > kinds)
    }

    pub fn keep_renewed(&mut self, pass: Option<&Tally>) {
        self.0.retain(|id, _| pass.is_some_and(|pass| pass.renewed.contains(id)));
    }

    pub fn are_all_renewed(&self, pass: Option<&Tally>) -> bool {
        self.0.keys().all(|id| pass.is_some_and(|pass| pass.renewed.contains(id)))
    }
}
