//! What a pass leaves in its owner's memory when it ends.

use super::{Completion, Guard, GuardState, Guarding, Hold, Notice, memory::WantedCount};
use crate::{base::clock, object::Record};

/// What a pass has come to.
#[derive(Default)]
pub(crate) struct Settled {
    pub notices: Vec<Notice>,
    /// Nothing else is held, though an earlier process may have held more.
    pub is_all: bool,
    /// A confirmation was there before the pass knew what it stood for, so another pass is due.
    pub is_confirmed: bool,
    pub pruned: usize,
    pub wanted: usize,
}

impl Guarding<'_> {
    pub(super) fn count_wanted(&self) {
        let count = self.state.lock().wanted;
        let mut memory = self.memory.lock();
        // First, so that the sum never has this owner twice.
        memory.wanted = None;
        memory.wanted = (count > 0).then(|| WantedCount::new(&self.guards.wanted, count));
    }

    /// Moves what the pass has found into the memory.
    pub fn settle(&self) -> Settled {
        let Some(owner) = self.scope.object().ok().filter(|owner| !owner.is_deleting()) else {
            self.memory.lock().holding = None;
            return Settled::default();
        };
        self.recall_brake();
        if self.state.lock().completion == Completion::All {
            self.count_wanted();
        }
        let state = std::mem::take(&mut *self.state.lock());
        self.remember_inputs(owner, &state);
        let is_all = state.completion == Completion::All && !state.has_skipped_pruning;
        let mut settled =
            Settled { is_all, pruned: state.pruned, wanted: state.wanted, ..Settled::default() };
        settled.is_confirmed = self
            .remember_holds(owner, state)
            .iter()
            .any(|hold| hold.guard != Guard::Keep && self.is_confirmed(hold));
        settled.notices = self.memory.lock().notices();
        settled
    }

    fn remember_inputs(&self, owner: &Record, state: &GuardState) {
        if state.completion == Completion::Unfinished || state.has_skipped_pruning {
            // An edit that mends the failure must be told from the spec as it is now.
            self.asker();
            return;
        }
        let has_children =
            state.wanted > 0 || !state.holds.is_empty() || state.completion == Completion::Changes;
        let inputs = has_children.then(|| self.inputs(owner));
        self.memory.lock().inputs = inputs;
    }

    /// Gives the holds that this pass has found.
    fn remember_holds(&self, owner: &Record, state: GuardState) -> Vec<Hold> {
        let mut memory = self.memory.lock();
        if state.holds.is_empty() && memory.holding.is_none() {
            return Vec::new();
        }
        let holding = memory.holding.get_or_insert_default();
        let is_unseen = |hold: &Hold| {
            let is_unpruned = |watch| state.has_skipped_pruning || state.unpruned_watches.contains(&watch);
            state.completion != Completion::All || hold.pruned_from.is_some_and(is_unpruned)
        };
        holding.holds.retain(|_, hold| is_unseen(hold));
        holding.holds.extend(state.holds.clone());
        for hold in state.holds.values() {
            holding.waits_since[hold.guard as usize] = Some(clock::now());
            holding.term = self.guards.term();
        }
        holding.renew_notices(owner);
        if holding.notices.iter().any(|notice| notice.is_new) {
            self.guards.more_is_held.notify_one();
        }
        memory.holding.take_if(|holding| holding.holds.is_empty());
        state.holds.into_values().collect()
    }
}
