//! Counts the turns of a loop, and says who is at the other end. `memory::pace` has the rules.

use super::{Scope, events};
use crate::{
    base::{clock, text::one_line},
    memory::{Fight, spec_mark},
};

fn spec(scope: &Scope) -> u64 {
    scope.object().map_or(0, spec_mark)
}

/// Whether a write that would be a turn has to wait. An object's controller spaces out whole passes. A world's cannot,
/// or one fight would hold up every object, so it puts off these writes alone.
pub(super) fn puts_off_turn(scope: &Scope) -> bool {
    if scope.writer.world_limit.is_none() || scope.ledger.lock().has_taken_turn {
        return false;
    }
    let now = clock::now();
    let resumes_at =
        scope.memory.lock().pace(|| spec(scope), now).map(|pace| pace.resumes_at()).filter(|at| *at > now);
    let mut ledger = scope.ledger.lock();
    ledger.resume_at = ledger.resume_at.or(resumes_at);
    resumes_at.is_some()
}

/// Whether the turn that is about to be taken needs a [`Fight`] to report.
pub(super) fn wants_report(scope: &Scope) -> bool {
    !scope.ledger.lock().has_taken_turn
        && scope.memory.lock().pace(|| spec(scope), clock::now()).is_some_and(|pace| pace.wants_report())
}

/// A pass counts once, however many of its writes are part of the loop.
pub(super) async fn count_turn(scope: &Scope, fight: Option<Fight>) {
    let is_first = !std::mem::replace(&mut scope.ledger.lock().has_taken_turn, true);
    let fight = {
        let (mut memory, now) = (scope.memory.lock(), clock::now());
        let pace = memory.pace_or_new(spec(scope), now);
        if is_first {
            pace.count_turn(now);
        }
        fight.filter(|_| pace.fight.is_none()).inspect(|fight| pace.fight = Some(fight.clone()))
    };
    let Some(fight) = fight else { return };
    let note = one_line(&format!("{fight}, so writes are slowed down"));
    tracing::warn!("{note}");
    // The operator need not have the right to publish Events, and a world's write need not have an owner.
    if let Err(error) = events::publish(scope, "Warning", "WriteLoop", note).await {
        tracing::debug!("{error}");
    }
}
