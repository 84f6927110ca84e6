//! What one pass tells the guards, and asks them.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;

use super::{
    Fleet, Guard, GuardMemory, Guards, Hold,
    asked::{Asker, Inputs},
    data, how_served, is_starting,
};
use crate::{
    base::clock,
    cluster::ErasedHandle,
    loops::spec_mark,
    object::{Record, group_kind, hash},
    reads::Reads,
    request::{Place, Scope},
    status::{status_of, stored_condition},
    values::error::Result,
};

/// The type of the condition. Its reason lists the guards.
pub(crate) const HELD: &str = "Held";
const NEXT_LOOK: Duration = Duration::from_secs(1);

/// How far a pass has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Completion {
    #[default]
    Unfinished,
    /// It has succeeded, but has left out steps that had no reason to run.
    Changes,
    All,
}

/// What ends with a pass.
#[derive(Default)]
pub(crate) struct GuardState {
    pub(super) completion: Completion,
    pub(super) has_skipped_pruning: bool,
    pub(super) unpruned_watches: Vec<u64>,
    pub(super) holds: BTreeMap<u64, Hold>,
    /// How many children that it controls the pass has applied or kept.
    pub(super) wanted: usize,
    pub(super) pruned: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Guarding<'a> {
    pub scope: &'a Scope,
    pub reads: Reads<'a>,
    pub guards: &'a Guards,
    pub memory: &'a Mutex<GuardMemory>,
    pub state: &'a Mutex<GuardState>,
    /// From [`Guards::begin_pass`].
    pub kind_changes: u64,
}

/// What the pass tells the guards.
impl Guarding<'_> {
    pub fn note_completion(&self, completion: Completion) {
        self.state.lock().completion = completion;
    }

    pub fn note_wanted(&self) {
        self.state.lock().wanted += 1;
    }

    pub fn note_pruned(&self, is_asked: bool) {
        self.state.lock().pruned += 1;
        self.guards.pruned[usize::from(is_asked)].fetch_add(1, Relaxed);
    }

    pub fn note_not_pruning(&self) {
        self.state.lock().has_skipped_pruning = true;
    }

    /// A watch that will soon answer leaves the pruning unfinished. One that is forbidden, say, must not do so for ever.
    pub fn note_not_pruning_in(&self, watch: &ErasedHandle) {
        let mut state = self.state.lock();
        state.has_skipped_pruning |= is_starting(watch);
        state.unpruned_watches.push(watch.id());
    }

    pub fn hold(&self, hold: Hold) {
        self.scope
            .sender
            .log
            .skip_object(&hold.child, &format!("it is held by the guard `{}`", hold.guard.word()));
        self.state.lock().holds.insert(hold.id, hold);
    }
}

/// What the pass asks.
impl Guarding<'_> {
    pub(super) fn inputs(&self, owner: &Record) -> Inputs {
        let named = self.reads.watches().into_iter().filter_map(|watch| {
            let cluster = watch.transport.passport.as_ref().map(|passport| &passport.uid);
            Some((hash(&(&watch.identity.kind, cluster)), how_served(&watch.view())?))
        });
        Inputs {
            spec: Some(spec_mark(Some(owner))),
            declared_kinds: self.kind_changes,
            named_kinds: named.collect(),
        }
    }

    pub(super) fn asker(&self) -> Asker {
        let Ok(owner) = self.scope.object() else { return Asker::Nobody };
        let now = self.inputs(owner);
        let first = || now.clone().before_the_start(owner.generation(), &status_of(owner));
        self.memory.lock().inputs.get_or_insert_with(first).asker(&now)
    }

    pub fn is_edited(&self) -> bool {
        self.asker() == Asker::Edit
    }

    pub fn is_asked(&self) -> bool {
        self.asker() != Asker::Nobody
    }

    pub fn is_confirmed(&self, hold: &Hold) -> bool {
        let on_owner = self.scope.object().ok().and_then(|owner| owner.annotation(&hold.guard.annotation()));
        let by_owner = self.memory.lock().holding.as_ref().is_some_and(|holding| {
            holding.offers[hold.guard as usize].is_released(hold.id, on_owner.as_deref())
        });
        let on_lease = self.guards.confirmation_on_lease(hold.guard);
        by_owner
            || (on_lease.is_some()
                && self.guards.fleet.lock().offers[hold.guard as usize]
                    .is_released(hold.id, on_lease.as_deref()))
    }

    /// Whether the last pass has held this same write, with the child as it is now.
    pub fn was_held(&self, hold: &Hold) -> bool {
        let is_same = |known: &Hold| {
            known.guard == hold.guard && known.child.resource_version() == hold.child.resource_version()
        };
        self.memory
            .lock()
            .holding
            .as_ref()
            .is_some_and(|holding| holding.holds.get(&hold.id).is_some_and(is_same))
    }

    pub fn holds_a_rollout(&self) -> bool {
        self.state.lock().holds.values().any(|hold| hold.guard == Guard::Rollout)
    }

    /// Whether the write of `hold` would destroy data.
    pub async fn destroys_data(&self, place: &Place, hold: &Hold) -> Result<bool> {
        let child = &hold.child;
        match data::by_metadata(child, self.scope.author.has_applied(child)) {
            _ if self.guards.options.disposable.contains(&group_kind(child.group(), child.kind())) => {
                Ok(false)
            }
            Some(is_data) => Ok(is_data),
            None if self.was_held(hold) => Ok(true),
            None => {
                let author = &self.scope.author;
                let stored = self.scope.sender.get_json(place).await?;
                Ok(stored
                    .is_some_and(|stored| data::by_object(&stored, [&author.field_manager, &author.mark])))
            }
        }
    }

    /// Tells the brake if the owner shows that it was on under an earlier leader.
    pub(super) fn recall_brake(&self) {
        let Some(condition) = self.scope.object().ok().and_then(|owner| stored_condition(owner, HELD)) else {
            return;
        };
        let term = self.guards.term();
        let is_this_terms = self.memory.lock().holding.as_ref().is_some_and(|holding| holding.term == term);
        let says =
            |field: &str, part: &str| condition[field].as_str().is_some_and(|text| text.contains(part));
        if !is_this_terms && says("reason", "Brake") && says("message", &self.scope.author.mark) {
            self.guards.fleet.lock().brake.note_was_on_before();
        }
    }

    /// Tells for each prune whether it may go now, and holds the others.
    pub fn brake(&self, prunes: Vec<Hold>) -> Vec<bool> {
        self.count_wanted();
        self.recall_brake();
        let confirmed = Vec::from_iter(prunes.iter().map(|prune| self.is_confirmed(prune)));

        let now = clock::now();
        let mut fleet = self.guards.fleet.lock();
        let Fleet { brake, census, .. } = &mut *fleet;
        brake.forget_old(now);
        let mut exposure = census.exposure(
            self.reads.reader,
            &self.scope.author,
            brake,
            self.guards.wanted.load(Relaxed),
            now,
        );
        // The census may be older than this pass.
        exposure.unwanted = exposure.unwanted.max(prunes.len());
        let may_go = Vec::from_iter(
            prunes
                .iter()
                .zip(confirmed)
                .map(|(prune, is_confirmed)| is_confirmed || brake.let_through(prune.id, exposure, now)),
        );
        let is_still_looking = brake.is_still_looking(now);
        drop(fleet);

        for (prune, _) in prunes.into_iter().zip(&may_go).filter(|(_, may_go)| !**may_go) {
            if is_still_looking {
                self.scope
                    .sender
                    .log
                    .skip_object(&prune.child, "it is not pruned yet, since other owners have yet to run");
                self.scope.wakeups.wake_after(NEXT_LOOK);
                self.note_not_pruning();
            } else {
                self.hold(prune);
            }
        }
        may_go
    }

    fn owners_id(&self) -> u64 {
        hash(self.scope.object().map_or("", Record::uid))
    }

    /// Whether the owner's Pods may restart now.
    pub fn take_turn(&self) -> bool {
        let Some(rollout) = self.guards.options.rollout else { return true };
        let Fleet { turns, census, .. } = &mut *self.guards.fleet.lock();
        let now = clock::now();
        turns.take(
            self.owners_id(),
            &census.progress(self.reads.reader, &self.scope.author, rollout, now),
            now,
        )
    }

    pub fn has_turn(&self) -> bool {
        self.guards.fleet.lock().turns.is_writing(self.owners_id(), clock::now())
    }

    /// The old workload is deleted, and the new one may be long in coming.
    pub fn extend_turn(&self) {
        self.guards.fleet.lock().turns.extend(self.owners_id(), clock::now());
    }

    pub fn end_turn(&self) {
        self.guards.fleet.lock().turns.end(self.owners_id(), clock::now());
    }
}
