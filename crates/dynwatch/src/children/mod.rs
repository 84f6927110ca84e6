//! The objects that a pass writes besides its own: children, and others' objects that it edits.
//!
//! | Write | Decided by | Sent by |
//! |---|---|---|
//! | apply | `decide`, on a `body`, its `stored_form` and its `tie` to the owner | `apply` |
//! | edit, scale | `decide` | `edit` |
//! | prune | `fate` | `prune` |
//! | clean up after an owner | `fate` | `annotated`, while `holding` keeps it |
//! | let a child outlive its owner | `keep` | `keep` |
//! | adopt, release | `ownership` | `adopt` |
//!
//! `history` has what was last applied to each object. `named_kinds` finds the children of kinds that no declaration has,
//! also `abroad`, by the owner's `kind_record`. `tree` judges their readiness, which `ready` sums up. `settled` and `looks` have what a pass has gone by.

mod abroad;
mod adopt;
mod annotated;
mod apply;
mod blanks;
mod body;
mod decide;
mod declared;
mod edit;
mod fate;
mod history;
mod holding;
mod keep;
mod kind_record;
mod looks;
mod named_kinds;
mod ownership;
mod prune;
mod quantity;
mod ready;
#[cfg(test)]
mod samples;
mod settled;
mod stored_form;
mod tie;
mod tree;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use adopt::{Adopter, Direction};
pub use adopt::{Adoption, AdoptionOutcome, AdoptionReport};
pub(crate) use annotated::has_loose_ends;
pub(crate) use apply::ApplyOptions;
pub use apply::ApplyOutcome;
pub use body::{Desired, Partial};
pub(crate) use body::{Given, json_object};
pub(crate) use declared::Declared;
#[cfg(feature = "plan")]
pub(crate) use declared::has_kind;
pub(crate) use edit::Editor;
pub(crate) use holding::finalizer_for;
pub(crate) use keep::misattached;
pub(crate) use looks::{KindMask, Looks};
pub use ownership::{Ownable, Owner};
use parking_lot::Mutex;
pub(crate) use prune::Unwanted;
pub(crate) use settled::Settled;
pub(crate) use tie::Relation;
pub use tree::{Child, Children};

use self::{
    apply::Replacing,
    decide::LastApply,
    fate::Cascade,
    history::{ChildId, WantedChildren},
    kind_record::KindEntry,
    named_kinds::NamedKinds,
    settled::SettledChildren,
};
use crate::{
    Error, State,
    base::random::HashMap,
    cluster::{ErasedHandle, ErasedSource, LaneView, View},
    guards::Guarding,
    loops::Loops,
    object::Record,
    reads::Reads,
    request::Scope,
    values::error::Result,
};

/// What outlasts a pass.
#[derive(Default)]
pub(crate) struct ChildMemory {
    /// The last apply of each child, and edit of each object, that this process has sent.
    applied: HashMap<ChildId, LastApply>,
    settled: SettledChildren,
    replaced: BTreeMap<ChildId, Replacing>,
    /// The kinds that passes have named and applied children of, and whether the owner is known to have each on record.
    kinds: BTreeMap<KindEntry, bool>,
    /// What people have last been told of children in clusters that cannot be used.
    pub stranded: Option<Box<str>>,
    /// The owner's UID, and how it was deleted. The garbage collector takes that off within moments, so a pass may come
    /// too late to see it.
    cascade: Option<Box<(String, Cascade)>>,
}

impl ChildMemory {
    pub fn is_empty(&self) -> bool {
        self.applied.is_empty()
            && self.settled.is_empty()
            && self.replaced.is_empty()
            && self.kinds.is_empty()
            && self.stranded.is_none()
            && self.cascade.is_none()
    }

    /// Whether [`Self::observe`] would keep anything.
    pub fn is_notable(owner: &Record) -> bool {
        Cascade::shown_by(owner).is_some()
    }

    pub fn observe(&mut self, owner: &Record) {
        if let Some(cascade) = Cascade::shown_by(owner) {
            self.cascade = Some((owner.uid().into(), cascade).into());
        }
    }

    fn cascade(&self, owner: &Record) -> Cascade {
        let seen = self.cascade.as_ref().filter(|seen| seen.0 == owner.uid());
        Cascade::of(owner, seen.map(|seen| seen.1))
    }

    /// The next pass will not take a write for done because this process has sent it.
    pub fn forget_writes(&mut self) {
        self.applied.clear();
        self.settled = SettledChildren::default();
    }

    pub fn settled(&self, watch: u64, child: &Record) -> Option<Settled> {
        self.settled.of(watch, child)
    }
}

/// What ends with a pass.
#[derive(Default)]
pub(crate) struct ChildState {
    wanted: WantedChildren,
    settled: Vec<Settled>,
    /// The children that were named by their `generateName` alone.
    generated: BTreeSet<ChildId>,
    /// Applies that failed, were cancelled or are still running.
    unfinished: usize,
    /// The pass has asked that the owner be held for its annotated children.
    holds_owner: bool,
    named: NamedKinds,
}

#[derive(Clone, Copy)]
pub(crate) struct ChildWriter<'a> {
    pub scope: &'a Scope,
    pub loops: Loops<'a>,
    pub reads: Reads<'a>,
    pub guarding: Guarding<'a>,
    pub declared: &'a Declared,
    pub memory: &'a Mutex<ChildMemory>,
    pub state: &'a Mutex<ChildState>,
    /// [`Declared::answers`], from before the pass read anything.
    pub answers: u64,
}

impl ChildWriter<'_> {
    /// Whether the pass has the watch from [`Context::owns`](crate::Context::owns).
    fn has_named(&self, handle: &ErasedHandle) -> bool {
        handle.informer().identity.is_claimed && self.state.lock().named.contains(handle)
    }

    pub fn check_owned(&self, handle: &ErasedHandle) -> Result<()> {
        let foreign = || {
            Error::invalid(
                "write to",
                &handle.kind().to_string(),
                "the handle is from another object or pass",
            )
        };
        match handle.informer().identity.is_claimed {
            false => self.check_declared(handle, &self.declared.owned, "owns"),
            true => self.has_named(handle).then_some(()).ok_or_else(foreign),
        }
    }

    fn check_declared(&self, handle: &ErasedHandle, sources: &[ErasedSource], method: &str) -> Result<()> {
        if sources.iter().any(|source| source.contains(handle)) {
            return Ok(());
        }
        let reason =
            format!("the controller {} must declare that watch with `{method}`", self.scope.author.mark);
        Err(Error::invalid("write to", &handle.kind().to_string(), reason))
    }

    /// Only annotated children lie outside the namespace of an object that has one.
    fn has_children_elsewhere(&self) -> Result<bool> {
        let owner = self.scope.object()?;
        Ok(owner.namespace().is_empty()
            || self.state.lock().holds_owner
            || holding::tells_of_children(self.declared, &self.scope.author, owner))
    }

    /// The lanes that can hold children of the object. Trouble in the others does not count.
    fn lanes_with_children<'v>(&self, view: &'v View) -> Result<Vec<&'v LaneView>> {
        if self.has_children_elsewhere()? {
            view.check_namespaces_known()?;
            return Ok(view.lanes.values().collect());
        }
        Ok(Vec::from_iter(view.lane(self.scope.object()?.namespace())?))
    }

    /// The object's children in the lanes whose state is `trusted`, and whether every lane was. If not, the pass is run
    /// again when the watch changes.
    fn controlled(&self, handle: &ErasedHandle, trusted: &[State]) -> Result<(Vec<Record>, bool)> {
        let view = handle.view();
        let owner = self.scope.object()?;
        let uid = owner.uid();
        let lanes = self.lanes_with_children(&view);
        let mut is_complete = lanes.is_ok();
        let mut children = Vec::new();
        for lane in lanes.unwrap_or_default() {
            match lane.state() {
                State::Absent => {}
                state if trusted.contains(&state) => children.extend(lane.store.owned_by_uid(uid)),
                _ => is_complete = false,
            }
        }
        if !is_complete {
            self.scope.wakeups.wait_for(view.wait);
        }
        children.retain(|child| child.controller().is_some_and(|owner| owner.uid == uid));
        // The other cluster may be the owner's own, under a name.
        children.retain(|child| child.is_abroad(owner.name()) == self.passport_of(handle).is_some());
        Ok((children, is_complete))
    }

    /// Spares a child from pruning in this pass.
    pub fn keep(&self, child: &Record) {
        let is_new = self.state.lock().wanted.keep(child, self.scope.work.key.name());
        if is_new && child.controller().is_some() && self.scope.author.has_applied(child) {
            self.guarding.note_wanted();
        }
    }

    pub fn keep_all(&self, watch: ErasedSource) {
        let cluster = match &watch {
            ErasedSource::One(handle) => self.cluster_of(handle).into(),
            _ => String::new(),
        };
        self.state.lock().wanted.watches.push((cluster, watch));
    }

    pub fn has_unfinished_applies(&self) -> bool {
        self.state.lock().unfinished > 0
    }

    /// After a pass that has applied all that it wants.
    pub fn forget_unwanted(&self) {
        let mut state = self.state.lock();
        let mut memory = self.memory.lock();
        memory.settled = SettledChildren::new(std::mem::take(&mut state.settled));
        memory.applied.retain(|child, _| state.wanted.ids.contains(child));
        memory.replaced.retain(|child, _| state.wanted.ids.contains(child));
    }

    /// A context may outlive its pass, and must not keep the watches of named kinds running.
    pub fn release_watches(&self) {
        let _dropped_outside_the_lock = {
            let state = &mut *self.state.lock();
            (std::mem::take(&mut state.named), std::mem::take(&mut state.wanted.watches))
        };
    }
}
