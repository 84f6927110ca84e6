//! A status that a pass has set, and that the server is not known to have.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::Draft;
use crate::{
    base::skips::{Skipped, Skips},
    object::Record,
};

const REMEMBERED_ATTEMPTS: usize = 16;

/// Dropping it gives the status up, which is logged and counted, unless [`Self::settle`] was called.
pub(crate) struct Unsent {
    pub draft: Draft,
    /// The stored object that the draft is to change.
    pub base: Record,
    /// What was sent without a clear answer, and so may have been stored.
    attempts: Vec<Value>,
    /// The server has called the draft invalid.
    pub is_refused: bool,
    skips: Arc<Skips>,
}

/// `Null` if there is none, or only the metadata is at hand.
pub(crate) fn status_of(object: &Record) -> Value {
    #[derive(Deserialize)]
    struct WithStatus {
        #[serde(default)]
        status: Value,
    }
    object.parse::<WithStatus>().map_or(Value::Null, |object| object.status)
}

impl Unsent {
    pub fn new(base: Record, skips: Arc<Skips>) -> Self {
        Self { draft: Draft::default(), base, attempts: Vec::new(), is_refused: false, skips }
    }

    /// Takes in what a pass has set.
    pub fn extend(&mut self, later: Draft) {
        // An invalid condition that is never set again would block the status for good.
        if std::mem::take(&mut self.is_refused) {
            let is_set_again = |old: &Value| later.conditions.iter().any(|new| new["type"] == old["type"]);
            if !std::mem::take(&mut self.draft.conditions).iter().all(is_set_again) {
                self.note_loss("the server has refused it");
            }
        }
        self.draft.extend(later);
    }

    /// Moves on to a later state of the same object.
    pub fn rebase(&mut self, object: &Record) {
        if object.resource_version() == self.base.resource_version() {
            return;
        }
        let before = status_of(&std::mem::replace(&mut self.base, object.clone()));
        if self
            .draft
            .yield_to_others(&Vec::from_iter(self.attempts.iter().chain([&before])), &status_of(object))
        {
            self.note_loss("someone else has changed the same fields");
        }
    }

    pub fn attempt(&mut self) {
        let status = self.draft.alone();
        if self.attempts.len() < REMEMBERED_ATTEMPTS && !self.attempts.contains(&status) {
            self.attempts.push(status);
        }
    }

    /// The server has it.
    pub fn settle(mut self) {
        self.draft = Draft::default();
    }

    fn note_loss(&self, why: &str) {
        self.skips.note(Skipped::Status, 1, || {
            format!("giving up some of the status set for {}: {why}", self.base)
        });
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if !self.draft.is_empty() {
            self.note_loss("it can no longer be written");
        }
    }
}
