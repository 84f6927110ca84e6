//! Which events of an object's children can change what its next pass does. No I/O and no clock.
//!
//! A pass is a function of what it has looked at. One that has succeeded, and has changed nothing that it had looked at,
//! leaves a `Sight`. An event that alters nothing in that is ignored. In any doubt, it is not.

use std::sync::Arc;

use crate::{
    children::{KindMask, Settled},
    cluster::ErasedHandle,
    object::{Record, hash},
};

/// Each holds two states of a child. One more causes a pass.
const MAX_DEFERRED: usize = 256;

#[derive(Clone)]
pub(crate) struct ChildEvent {
    pub handle: Arc<ErasedHandle>,
    pub old: Option<Record>,
    pub new: Option<Record>,
    /// Its watch is declared for the tree of children alone.
    pub is_descendant: bool,
}

/// Why an event causes no pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ignored {
    OwnWrite,
    Unread,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sight {
    pub read: KindMask,
    pub has_judged: bool,
    /// Hashes of UIDs, sorted.
    pub pruned: Option<Arc<[u64]>>,
}

#[derive(Default)]
pub(crate) enum Attention<E = ChildEvent> {
    /// Each event causes a pass.
    #[default]
    Full,
    /// So it does in a pass that has not come to its children yet.
    Beginning,
    /// The event of a write can come before its answer, and the pass may yet look at anything.
    Deferring(Vec<E>),
    Resting(Sight),
}

pub(crate) enum Hearing {
    Wake,
    Later,
    Compare(Sight),
}

impl<E> Attention<E> {
    /// It does nothing between passes, where nobody would come for the events.
    pub fn defer(&mut self) {
        if matches!(self, Self::Beginning) {
            *self = Self::Deferring(Vec::new());
        }
    }

    pub fn hear(&mut self, event: impl FnOnce() -> E) -> Hearing {
        match self {
            Self::Deferring(events) if events.len() < MAX_DEFERRED => {
                events.push(event());
                Hearing::Later
            }
            Self::Resting(sight) => Hearing::Compare(sight.clone()),
            _ => Hearing::Wake,
        }
    }

    /// A pass is due, so comparing would be in vain.
    pub fn wake(&mut self) {
        if matches!(self, Self::Resting(_)) {
            *self = Self::Full;
        }
    }

    /// Gives the events that are to be heard again.
    pub fn end_pass(&mut self, sight: Option<Sight>) -> Vec<E> {
        let Self::Deferring(events) = std::mem::take(self) else { return Vec::new() };
        *self = sight.map_or(Self::Full, Self::Resting);
        events
    }
}

impl Sight {
    /// `settled` is from the pass's apply of this child, if it has made one.
    pub fn ignores(&self, event: &ChildEvent, settled: Option<Settled>) -> Option<Ignored> {
        let ChildEvent { handle, old, new, is_descendant } = event;
        let child = new.as_ref().or(old.as_ref()).filter(|child| !self.read.has(child))?;
        if new.is_none() {
            let is_pruned = self.pruned.as_ref()?.binary_search(&hash(child.uid())).is_ok();
            // The record of a kind that passes name is cleared by a pass that finds none of it.
            return (is_pruned && !handle.informer().identity.is_claimed).then_some(Ignored::OwnWrite);
        }
        if settled.is_some_and(|settled| settled.is_echo(child)) {
            return Some(Ignored::OwnWrite);
        }
        let old = old.as_ref()?;
        let is_known = match settled {
            Some(settled) => settled.holds_for(child),
            // The reconciler may write and read any other child with a client of its own.
            None => *is_descendant && self.has_judged && old.orders() == child.orders(),
        };
        let is_as_ready = || {
            let [before, after] = [old, child].map(|state| handle.judge(state));
            before == after && after.lasts.is_none()
        };
        (is_known && old.owners().eq(child.owners()) && is_as_ready()).then_some(Ignored::Unread)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        /// A step is an event (0), a call that comes to the children (1), a wake-up (2), or the start or the end of a pass.
        #[test]
        fn no_event_is_lost_and_none_is_compared_with_an_outdated_sight(steps in prop::collection::vec(0..5u8, 0..40)) {
            let mut attention = Attention::default();
            let mut deferred = Vec::new();
            let mut is_running = false;
            let mut may_compare = false;
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    0 => match attention.hear(|| number) {
                        Hearing::Wake => {}
                        Hearing::Later => deferred.push(number),
                        Hearing::Compare(_) => prop_assert!(may_compare),
                    },
                    1 => attention.defer(),
                    2 => attention.wake(),
                    _ if is_running => {
                        is_running = false;
                        may_compare = step == 3;
                        prop_assert_eq!(attention.end_pass(may_compare.then(Sight::default)), std::mem::take(&mut deferred));
                    }
                    _ => {
                        is_running = true;
                        may_compare = false;
                        attention = Attention::Beginning;
                    }
                }
                prop_assert!(is_running || deferred.is_empty());
            }
        }
    }
}
