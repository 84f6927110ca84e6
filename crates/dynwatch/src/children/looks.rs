//! What users' code has looked at and done in one pass, as far as that decides which events of children matter to it.

use parking_lot::Mutex;

use super::ready::Unready;
use crate::{
    ApplyOutcome, Condition,
    object::{Record, hash},
};

/// Some kinds, in one word. It may seem to have others too, which only costs a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct KindMask(u64);

impl KindMask {
    pub const ALL: Self = Self(u64::MAX);

    pub fn add(&mut self, group: &str, kind: &str) {
        self.0 |= 1 << (hash(&(group, kind)) % 64);
    }

    pub fn has(self, object: &Record) -> bool {
        let mut with_it = self;
        with_it.add(object.group(), object.kind());
        with_it == self
    }
}

#[derive(Default)]
pub(crate) struct Noted {
    /// The kinds of which it may have read any field of any object.
    pub read: KindMask,
    /// It has asked for the tree of children.
    pub has_judged: bool,
    /// It has gone through that tree itself.
    pub has_listed: bool,
    pub has_created: bool,
    /// The pass has changed something that it had looked at, so the next may act otherwise.
    pub has_outdated_itself: bool,
    /// It has set a part of the status that is not one of `derived`.
    pub sets_own_status: bool,
    /// The conditions that dynwatch has worked out for it.
    derived: Vec<Condition>,
    /// What the last `Ready` among them was made from.
    pub ready: Option<Unready>,
    /// Hashes of the UIDs of the children that pruning has removed.
    pub pruned: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Looks(pub Mutex<Noted>);

/// Each child in a tree holds the same, and would print it again.
impl std::fmt::Debug for Looks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Looks")
    }
}

impl Looks {
    pub fn note_read(&self, object: &Record) {
        self.0.lock().read.add(object.group(), object.kind());
    }

    pub fn note_write(&self, outcome: ApplyOutcome) {
        let mut noted = self.0.lock();
        noted.has_created |= outcome == ApplyOutcome::Created;
        noted.has_outdated_itself |= noted.has_judged && outcome != ApplyOutcome::Unchanged;
    }

    pub fn derive(&self, condition: Condition) -> Condition {
        let derived = &mut self.0.lock().derived;
        derived.retain(|earlier| earlier.type_() != condition.type_());
        derived.push(condition.clone());
        condition
    }

    pub fn note_condition(&self, condition: &Condition) {
        let mut noted = self.0.lock();
        noted.sets_own_status |= !noted.derived.contains(condition);
    }
}
