//! The writes of one field manager to one object: which are needless, and which are turns of a loop.

use std::borrow::Cow;

use serde_json::Value;

use super::{Scope, blanks, loops, noting, request::Place};
use crate::{
    ApplyOutcome,
    memory::{ChildId, Fight, LastApply, Receipt},
    object::{Digest, Record, managed},
    values::error::Result,
};

/// After so many passes in a row that rewrite an untouched child, each is only answering the last one's write.
const REWRITES_BEFORE_LOOP: u8 = 8;
/// Likewise for a child whose own controller answers each write. A roll-out looks like that for a while.
const ANSWERED_REWRITES_BEFORE_LOOP: u8 = 64;

/// What a write means for the pace of its owner.
pub(super) enum Turn {
    None,
    /// With the fight to report, if this is the turn that does.
    Taken(Option<Fight>),
    /// It must not be sent in this pass.
    PutOff,
}

/// The fields that a write is to keep as they are given.
pub(super) struct Wanted<'a> {
    pub fields: Cow<'a, Value>,
    pub digest: Digest,
}

impl<'a> Wanted<'a> {
    pub fn new(fields: Cow<'a, Value>) -> Self {
        Self { digest: Digest::of(&fields), fields }
    }
}

pub(super) struct Series<'a> {
    scope: &'a Scope,
    place: &'a Place,
    manager: &'a str,
    id: ChildId,
    last: Option<LastApply>,
}

impl<'a> Series<'a> {
    /// Also notes that the pass wants the series to go on.
    pub fn resume(scope: &'a Scope, place: &'a Place, manager: &'a str, id: ChildId) -> Self {
        scope.ledger.lock().wanted.insert(id.clone());
        let last = scope.memory.lock().applied.get(&id).copied();
        Self { scope, place, manager, id, last }
    }

    /// The digest of the fields that the manager holds, if that can be relied on.
    pub fn held(&self, existing: &Record) -> Option<Digest> {
        let appliers = existing.appliers();
        appliers.digest(self.manager).filter(|ours| ours.is_known() && !appliers.is_untidy())
    }

    /// Whether the object is just as our last write of this body has left it.
    pub fn is_untouched(&self, body: Digest, existing: &Record) -> bool {
        self.last.is_some_and(|last| last.body == body && last.state == Receipt::of(existing))
    }

    /// Whether only the whole object can show that this body is still applied.
    pub fn needs_whole_object(&self, body: Digest) -> bool {
        self.last.is_some_and(|last| last.body == body && last.blanks.is_some())
    }

    /// Whether applying would change nothing. `is_whole` is false for an object that is trimmed, or only metadata.
    pub fn is_applied(&self, wanted: &Wanted<'_>, existing: &Record, is_whole: bool) -> bool {
        let is_as_left = |held| {
            self.last.is_some_and(|last| {
                (last.body, last.our_fields) == (wanted.digest, Some(held))
                    && (last.blanks.is_none() || (is_whole && last.blanks == self.blanks(wanted, existing)))
            })
        };
        let held = self.held(existing);
        held == Some(wanted.digest)
            || self.is_untouched(wanted.digest, existing)
            || held.is_some_and(is_as_left)
    }

    fn blanks(&self, wanted: &Wanted<'_>, whole: &Record) -> Option<u64> {
        blanks::values_in(|| whole.parse().unwrap_or_default(), &wanted.fields, &self.place.served)
    }

    /// Whether sending this would be a turn of a loop: it repeats our last write, or only follows from it.
    fn is_turn(&self, body: Digest, existing: Option<&Record>) -> bool {
        let Some(last) = self.last else { return false };
        let limit = match existing {
            Some(existing) if last.state == Receipt::of(existing) => Some(REWRITES_BEFORE_LOOP),
            Some(existing) if last.our_fields == existing.appliers().digest(self.manager) => {
                Some(ANSWERED_REWRITES_BEFORE_LOOP)
            }
            _ => None,
        };
        self.scope.ledger.lock().has_rewritten |= limit.is_some();
        last.body == body || limit.is_some_and(|limit| self.scope.memory.lock().rewrites >= limit)
    }

    /// Before a write.
    pub async fn begin(&self, wanted: &Wanted<'_>, existing: Option<&Record>) -> Result<Turn> {
        if self.is_turn(wanted.digest, existing) { self.begin_turn(wanted).await } else { Ok(Turn::None) }
    }

    /// Before a write that is a turn unless it is the first of the series.
    pub async fn begin_turn(&self, wanted: &Wanted<'_>) -> Result<Turn> {
        let Some(last) = self.last else { return Ok(Turn::None) };
        if loops::puts_off_turn(self.scope) {
            self.scope.note_skip(self.place, noting::IN_A_LOOP);
            return Ok(Turn::PutOff);
        }
        if !loops::wants_report(self.scope) {
            return Ok(Turn::Taken(None));
        }
        let (place, ours) = (self.place, self.manager);
        let (field, rival) = match self.scope.requests().get_json(place).await? {
            Some(stored) => managed::rival(&stored, &wanted.fields, ours),
            None => ("all".into(), "whoever deletes it".into()),
        };
        let manager = if last.body == wanted.digest { rival } else { format!("{ours} itself") };
        Ok(Turn::Taken(Some(Fight {
            kind: place.served.kind.clone(),
            key: place.key.clone(),
            field,
            manager,
        })))
    }

    /// After a write that has changed something.
    pub async fn count(&self, turn: Turn) {
        if let Turn::Taken(fight) = turn {
            loops::count_turn(self.scope, fight).await;
        }
    }

    /// Notes that `cached` is as this body wants it. `whole` is the same state with its body.
    pub fn remember(&self, wanted: &Wanted<'_>, cached: &Record, whole: &Record) {
        let our_fields = whole.appliers().digest(self.manager);
        let blanks = (our_fields != Some(wanted.digest)).then(|| self.blanks(wanted, whole)).flatten();
        let last = LastApply { body: wanted.digest, our_fields, blanks, state: Receipt::of(cached) };
        self.scope.memory.lock().applied.insert(self.id.clone(), last);
    }

    /// Takes in the object as a write has left it.
    pub async fn end(
        &self,
        turn: Turn,
        wanted: &Wanted<'_>,
        before: Option<&Record>,
        answer: &[u8],
    ) -> Result<(Record, ApplyOutcome)> {
        let record = self.place.wrote(answer)?;
        let is_whole = self.place.selection().has_whole_objects();
        let whole = if is_whole { record.clone() } else { self.place.whole_record(answer)? };
        self.remember(wanted, &record, &whole);
        let outcome = match before {
            None => {
                tracing::info!("created {record:?}");
                ApplyOutcome::Created
            }
            Some(before) if before.resource_version() == record.resource_version() => ApplyOutcome::Unchanged,
            Some(_) => ApplyOutcome::Updated,
        };
        if outcome != ApplyOutcome::Unchanged {
            self.count(turn).await;
        }
        Ok((record, outcome))
    }
}
