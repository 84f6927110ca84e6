//! The writes of one field manager to one object: which are needless, and which are turns of a loop.

use serde_json::Value;

use super::{Scope, loops, noting, request::Place};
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

    /// Whether applying a body with this digest would change nothing.
    pub fn is_applied(&self, body: Digest, existing: &Record) -> bool {
        let is_as_left =
            |held| self.last.is_some_and(|last| (last.body, last.our_fields) == (body, Some(held)));
        self.held(existing).is_some_and(|held| held == body || is_as_left(held))
            || self.is_untouched(body, existing)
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
    pub async fn begin(&self, body: &Value, digest: Digest, existing: Option<&Record>) -> Result<Turn> {
        if self.is_turn(digest, existing) { self.begin_turn(body, digest).await } else { Ok(Turn::None) }
    }

    /// Before a write that is a turn unless it is the first of the series.
    pub async fn begin_turn(&self, body: &Value, digest: Digest) -> Result<Turn> {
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
            Some(stored) => managed::rival(&stored, body, ours),
            None => ("all".into(), "whoever deletes it".into()),
        };
        let manager = if last.body == digest { rival } else { format!("{ours} itself") };
        Ok(Turn::Taken(Some(Fight {
            object: format!("{} {}", place.served.kind, place.key),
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
    pub fn remember(&self, body: Digest, cached: &Record, whole: &Record) {
        let last =
            LastApply { body, our_fields: whole.appliers().digest(self.manager), state: Receipt::of(cached) };
        self.scope.memory.lock().applied.insert(self.id.clone(), last);
    }

    /// Takes in the object as a write has left it.
    pub async fn end(
        &self,
        turn: Turn,
        digest: Digest,
        before: Option<&Record>,
        answer: &[u8],
    ) -> Result<(Record, ApplyOutcome)> {
        let record = self.place.wrote(answer)?;
        let whole = if self.place.metadata_only { self.place.whole_record(answer)? } else { record.clone() };
        self.remember(digest, &record, &whole);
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
