//! What an apply does next, given what is wanted, what is found, and what was sent last. No I/O and no clock.

use std::borrow::Cow;

use serde_json::Value;

use super::{apply::Initial, blanks, fate::FOREGROUND, stored_form, tie::Tie};
use crate::{
    OwnershipError,
    cluster::Selection,
    loops::Rewrite,
    object::{Digest, Receipt, Record},
    values::{error::Result, served::Served},
};

/// What one field manager is to keep on one object.
pub(super) struct Wanted<'a> {
    pub body: &'a Value,
    /// The body less its initial fields.
    pub fields: Cow<'a, Value>,
    /// Of `fields`.
    pub digest: Digest,
    pub manager: &'a str,
    pub initial: Option<&'a Initial>,
    served: &'a Served,
}

/// What was sent, and what came of it. The two differ where the server normalises a value, such as `2000m`.
#[derive(Clone, Copy)]
pub(super) struct LastApply {
    pub body: Digest,
    our_fields: Option<Digest>,
    /// A hash of what the object has held where the body is blank, if `our_fields` does not cover that.
    blanks: Option<u64>,
    /// As the cache holds it, and as a read gives it.
    states: [Receipt; 2],
}

/// Where an object was looked for, and so how much of it is at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Look {
    CachedMetadata,
    CachedTrimmed,
    CachedWhole,
    Server,
}

/// What else an apply goes by.
pub(super) struct Terms<'a> {
    pub tie: &'a Tie<'a>,
    pub may_replace: bool,
    pub is_kind_terminating: bool,
    /// The controller has a `cleanup` hook.
    pub has_cleanup: bool,
}

/// Whether an object is what the server has made of a body.
#[derive(Debug, PartialEq)]
pub(super) enum Likeness {
    Same,
    /// Only the server knows.
    Unknown,
    Different,
}

#[derive(Debug, PartialEq)]
pub(super) enum ApplyStep {
    Skip,
    /// Ask the server for the object, and decide again.
    Read,
    /// The first look at a child that is as wanted. Skip unless a former manager has fields in it, and remember that.
    Confirm,
    /// Like `Confirm` if a dry run changes nothing, and else like `Patch`.
    Try,
    Create,
    Patch,
    Refuse(Refusal),
}

#[derive(Debug, PartialEq)]
pub(super) enum Refusal {
    NotOurs(OwnershipError),
    /// It is to be replaced, and finalizers still hold the old one.
    OldOneLingers,
    KindTerminating,
    OwnerDeleting,
    /// The garbage collector is deleting the owner's children, and would take this one too.
    CollectorAtWork,
}

pub(super) fn decide(
    wanted: &Wanted<'_>,
    terms: &Terms<'_>,
    found: Option<&Record>,
    look: Look,
    last: Option<LastApply>,
) -> ApplyStep {
    let Some(existing) = found else {
        return match terms.check_creatable() {
            // No read comes first: a create that meets an object which the cache lacks gets a 409.
            Ok(()) => ApplyStep::Create,
            Err(refusal) if look == Look::Server => ApplyStep::Refuse(refusal),
            Err(_) => ApplyStep::Read,
        };
    };
    let not_ours = || terms.tie.check(existing).err().map(Refusal::NotOurs);
    if terms.may_replace && existing.is_deleting() {
        return ApplyStep::Refuse(not_ours().unwrap_or(Refusal::OldOneLingers));
    }
    if wanted.is_applied(existing, look, last) {
        return if last.is_none() { ApplyStep::Confirm } else { ApplyStep::Skip };
    }
    let is_from_before = wanted.is_from_an_earlier_process(existing, last);
    // The digest of a trimmed object is that of the whole one, but these go by values.
    let needs_values = is_from_before || wanted.initial.is_some() || wanted.needs_whole_object(last);
    if look == Look::CachedMetadata || (look == Look::CachedTrimmed && needs_values) {
        return ApplyStep::Read;
    }
    if let Some(refusal) = not_ours() {
        return ApplyStep::Refuse(refusal);
    }
    match is_from_before.then(|| wanted.likeness(existing)) {
        Some(Likeness::Same) => ApplyStep::Confirm,
        Some(Likeness::Unknown) => ApplyStep::Try,
        Some(Likeness::Different) | None => ApplyStep::Patch,
    }
}

impl Look {
    pub fn in_cache(selection: &Selection) -> Self {
        match selection {
            _ if selection.has_whole_objects() => Self::CachedWhole,
            Selection { metadata_only: true, .. } => Self::CachedMetadata,
            _ => Self::CachedTrimmed,
        }
    }

    pub fn is_whole(self) -> bool {
        matches!(self, Self::CachedWhole | Self::Server)
    }
}

impl Terms<'_> {
    pub fn check_creatable(&self) -> Result<(), Refusal> {
        match self.tie.owner().filter(|owner| owner.is_deleting()) {
            // Older servers would create it, and that holds up the CRD's deletion.
            _ if self.is_kind_terminating => Err(Refusal::KindTerminating),
            // It would be collected at once. Only a `cleanup` hook has use for one, since its finalizer holds the owner.
            Some(_) if !self.has_cleanup => Err(Refusal::OwnerDeleting),
            Some(owner) if !self.tie.is_annotated && owner.is_deleting_with(FOREGROUND) => {
                Err(Refusal::CollectorAtWork)
            }
            _ => Ok(()),
        }
    }
}

impl<'a> Wanted<'a> {
    pub fn new(body: &'a Value, initial: Option<&'a Initial>, manager: &'a str, served: &'a Served) -> Self {
        let fields = initial.map_or(Cow::Borrowed(body), |initial| Cow::Owned(initial.without(body)));
        Self { body, digest: Digest::of(&fields), fields, manager, initial, served }
    }

    /// Whether applying would change nothing.
    pub fn is_applied(&self, existing: &Record, look: Look, last: Option<LastApply>) -> bool {
        if self.is_untouched(existing, last) {
            return true;
        }
        let Some(held) = self.held_in(existing) else { return false };
        let is_as_left = |last: LastApply| {
            (last.body, last.our_fields) == (self.digest, Some(held))
                && (last.blanks.is_none() || (look.is_whole() && last.blanks == self.blanks(existing)))
        };
        held == self.digest
            || last.is_some_and(is_as_left)
            || self.initial.is_some_and(|initial| {
                initial.explains(held, self.body, &existing.parse().unwrap_or_default(), Digest::of)
            })
    }

    /// The digest of the fields that we have applied, if that can be relied on.
    fn held_in(&self, existing: &Record) -> Option<Digest> {
        let appliers = existing.appliers();
        appliers.digest(self.manager).filter(|held| held.is_known() && !appliers.is_untidy())
    }

    /// Whether we have applied the object, and do not remember what came of which body.
    pub fn is_from_an_earlier_process(&self, existing: &Record, last: Option<LastApply>) -> bool {
        last.is_none() && existing.appliers().digest(self.manager).is_some()
    }

    pub fn likeness(&self, whole: &Record) -> Likeness {
        let Some(held) = self.held_in(whole) else { return Likeness::Different };
        let stored = whole.parse().unwrap_or_default();
        let predict = |body: &Value| stored_form::predict(body, &stored, self.served);
        let predicted = predict(&self.fields);
        let explains =
            |initial: &Initial| initial.explains(held, self.body, &stored, |body| Digest::of(&predict(body)));
        if Digest::of(&predicted) == held || self.initial.is_some_and(explains) {
            Likeness::Same
        } else if stored_form::may_be_in(&predicted, &stored) {
            Likeness::Unknown
        } else {
            Likeness::Different
        }
    }

    /// Whether the object is just as our last write of this body has left it.
    pub fn is_untouched(&self, existing: &Record, last: Option<LastApply>) -> bool {
        last.is_some_and(|last| last.body == self.digest && last.has_left(existing))
    }

    /// Whether only the whole object can show that this body is still applied.
    pub fn needs_whole_object(&self, last: Option<LastApply>) -> bool {
        last.is_some_and(|last| last.body == self.digest && last.blanks.is_some())
    }

    fn blanks(&self, whole: &Record) -> Option<u64> {
        blanks::values_in(|| whole.parse().unwrap_or_default(), &self.fields, self.served)
    }
}

impl LastApply {
    /// `cached` is as `wanted`, and `whole` is the same state with its body.
    pub fn new(wanted: &Wanted<'_>, cached: &Record, whole: &Record) -> Self {
        let our_fields = whole.appliers().digest(wanted.manager);
        let blanks = (our_fields != Some(wanted.digest)).then(|| wanted.blanks(whole)).flatten();
        Self { body: wanted.digest, our_fields, blanks, states: [cached, whole].map(Receipt::of) }
    }

    fn has_left(self, existing: &Record) -> bool {
        self.states.contains(&Receipt::of(existing))
    }

    pub fn has_blanks(self) -> bool {
        self.blanks.is_some()
    }

    /// `None` if someone else has changed our fields since.
    pub fn rewrite_of(self, existing: &Record, manager: &str) -> Option<Rewrite> {
        if self.has_left(existing) {
            return Some(Rewrite::Untouched);
        }
        (self.our_fields == existing.appliers().digest(manager)).then_some(Rewrite::Answered)
    }
}

#[cfg(test)]
mod tests;
