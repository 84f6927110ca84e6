//! What one pass leaves behind while it runs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::PastWrite;
use crate::{Causes, Effect};

const MAX_WRITES: usize = 32;

#[derive(Default)]
struct Writes {
    kept: Vec<PastWrite>,
    more: usize,
    has_pruned: bool,
}

/// All scopes of a world's pass share one.
#[derive(Clone, Default)]
pub(crate) struct Trail {
    pub causes: Causes,
    /// `None` unless the manager keeps a history, or plans.
    writes: Option<Arc<Mutex<Writes>>>,
}

impl Trail {
    pub fn new(causes: Causes, is_kept: bool) -> Self {
        Self { causes, writes: is_kept.then(Arc::default) }
    }

    pub fn is_kept(&self) -> bool {
        self.writes.is_some()
    }

    /// `describe` is called only if the trail is kept.
    pub fn note(&self, describe: impl FnOnce() -> PastWrite) {
        let Some(writes) = &self.writes else { return };
        let (write, Writes { kept, more, has_pruned }) = (describe(), &mut *writes.lock());
        *has_pruned |= write.effect == Effect::Prune;
        if kept.len() >= MAX_WRITES {
            *more += 1;
            // A hundred children that are as wanted must not hide the one that was written.
            let skipped = kept.iter().rposition(|known| known.effect == Effect::Skip);
            let Some(skipped) = skipped.filter(|_| write.effect != Effect::Skip) else { return };
            kept.remove(skipped);
        }
        kept.push(write);
    }

    pub fn has_pruned(&self) -> bool {
        self.writes.as_ref().is_some_and(|writes| writes.lock().has_pruned)
    }

    /// The writes, and how many more there were.
    pub fn take_writes(&self) -> (Vec<PastWrite>, usize) {
        let writes = self.writes.as_ref().map(|writes| std::mem::take(&mut *writes.lock()));
        writes.map(|writes| (writes.kept, writes.more)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    #[test]
    fn past_the_limit_a_write_takes_the_place_of_a_skip() {
        let trail = Trail::new(Causes::default(), true);
        for effect in [[Effect::Skip; 40].as_slice(), &[Effect::Update, Effect::Skip]].concat() {
            trail.note(|| PastWrite::new(effect, "Pod", Key::new("", "a")));
        }
        let (writes, more) = trail.take_writes();
        assert_eq!((writes.len(), writes[31].effect, more), (32, Effect::Update, 10));
    }
}
