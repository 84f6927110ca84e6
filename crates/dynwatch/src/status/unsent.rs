//! A status that a pass has set, and that the server is not known to have.

use std::sync::Arc;

use kube::core::Status;
use serde::Deserialize;
use serde_json::Value;

use super::draft::{CONDITIONS, Draft};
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
    /// The fields of the status that the server has called invalid, or the largest of one that is too large.
    invalid: Vec<String>,
    skips: Arc<Skips>,
}

/// `Null` if there is none, or only the metadata is at hand.
pub(crate) fn status_of(object: &Record) -> Value {
    status_in(object.json().as_bytes())
}

pub(crate) fn status_in(object: &[u8]) -> Value {
    #[derive(Deserialize)]
    struct WithStatus {
        #[serde(default)]
        status: Value,
    }
    serde_json::from_slice::<WithStatus>(object).map_or(Value::Null, |object| object.status)
}

/// Past the limit of etcd, or of the server's client for it, the answer is a 500.
fn is_too_large(refusal: &Status) -> bool {
    let says_so =
        ["request is too large", "larger than max"].iter().any(|words| refusal.message.contains(words));
    refusal.code == 413 || (refusal.code == 500 && says_so)
}

impl Unsent {
    pub fn new(base: Record, skips: Arc<Skips>) -> Self {
        Self { draft: Draft::default(), base, attempts: Vec::new(), invalid: Vec::new(), skips }
    }

    /// Whether the server would refuse the same status again, for what it holds.
    pub fn is_hopeless(refusal: &Status) -> bool {
        matches!(refusal.code, 400 | 422) || is_too_large(refusal)
    }

    pub fn refused(&mut self, refusal: &Status) {
        if !Self::is_hopeless(refusal) {
            return;
        }
        if is_too_large(refusal) {
            let status = self.draft.alone();
            let largest =
                status.as_object().into_iter().flatten().max_by_key(|(_, field)| field.to_string().len());
            self.invalid = Vec::from_iter(largest.map(|(name, _)| name.clone()));
            return;
        }
        let causes = refusal.details.iter().flat_map(|details| &details.causes);
        let field = |path: &str| {
            Some(path.strip_prefix("status.").unwrap_or(path).split(['.', '[']).next()?.to_owned())
        };
        self.invalid = causes.filter_map(|cause| field(&cause.field)).collect();
        // Conditions are worked out again by each pass, so they are the ones to go if the server names nothing.
        if self.invalid.is_empty() {
            self.invalid.push(CONDITIONS.into());
        }
    }

    /// Takes in what a pass has set. What is invalid and is not set again goes, or it would block the status for good.
    pub fn extend(&mut self, later: Draft) {
        let invalid = std::mem::take(&mut self.invalid);
        let mut is_lost = false;
        if invalid.iter().any(|field| field == CONDITIONS) {
            let is_set_again = |old: &Value| later.conditions.iter().any(|new| new["type"] == old["type"]);
            is_lost = !std::mem::take(&mut self.draft.conditions).iter().all(is_set_again);
            is_lost |= !std::mem::take(&mut self.draft.removed).is_subset(&later.removed);
        }
        if let Some(fields) = self.draft.fields.as_mut().filter(|_| later.fields.is_none()) {
            invalid.iter().for_each(|field| is_lost |= fields.remove(field).is_some());
        }
        if is_lost {
            self.note_loss("the server has refused it");
        }
        self.draft.extend(later);
    }

    /// Gives up what the server has called invalid. False if that leaves the draft as it is, or empty.
    pub fn drop_invalid(&mut self) -> bool {
        let before = self.draft.clone();
        self.extend(Draft::default());
        self.draft != before && !self.draft.is_empty()
    }

    /// Gives up what would undo a change that the base has, and that is in none of the `known` statuses.
    pub fn yield_to_unseen(&mut self, known: &[Value]) {
        let known = Vec::from_iter(known.iter().chain(&self.attempts));
        if self.draft.yield_to_others(&known, &status_of(&self.base)) {
            self.note_loss("someone else has changed the same fields");
        }
    }

    /// Moves on to a later state of the same object.
    pub fn rebase(&mut self, object: &Record) {
        if object.resource_version() == self.base.resource_version() {
            return;
        }
        let before = status_of(&std::mem::replace(&mut self.base, object.clone()));
        self.yield_to_unseen(&[before]);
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
