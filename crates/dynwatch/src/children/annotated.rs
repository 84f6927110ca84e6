//! Children that name their owner in annotations. The garbage collector ignores them, so a finalizer holds the owner
//! until they are deleted.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    ChildWriter,
    declared::Declared,
    fate,
    fate::{Cascade, Fate, is_our_annotated},
    holding::{missing_hold, tells_of_children},
    ownership::{OWNERSHIP_ANNOTATIONS, WITHHELD, annotated_key},
};
use crate::{
    Error, State,
    base::skips::Skipped,
    cluster::{ErasedHandle, ErasedSource},
    object::{CHILD_KEY, Record, Tripwire},
    request::{Author, DeleteOptions, Place, as_manager, metadata_patch},
    values::error::Result,
};

fn annotated_children(
    declared: &Declared,
    author: &Author,
    owner: &Record,
) -> Vec<(Arc<ErasedHandle>, Record)> {
    let mut found = Vec::new();
    for handle in declared.owned.iter().flat_map(ErasedSource::members) {
        for store in handle.view().readable_stores() {
            let ours = store
                .owned_by_uid(owner.uid())
                .into_iter()
                .filter(|child| is_our_annotated(child, author) && child.annotation(WITHHELD).is_none());
            found.extend(ours.map(|child| (handle.clone(), child)));
        }
    }
    found
}

/// Whether release 0.2 or an earlier one has adopted the child, so that a copy of it would look the same.
fn lacks_its_name(child: &Record, author: &Author) -> bool {
    // `Manager::adopt` writes under the manager's name.
    let manager = author.mark.split('/').next().unwrap_or_default();
    let adopters = [&author.field_manager, &author.mark, manager];
    author.has_marked(child).is_none()
        && child.annotation(CHILD_KEY).is_none()
        && adopters.iter().any(|name| child.appliers().has_early_adoption_by(name))
}

/// Whether [`ChildWriter::tie_up`] has anything to do, as after bulk adoption.
pub(crate) fn has_loose_ends(declared: &Declared, author: &Author, owner: &Record) -> bool {
    let children = annotated_children(declared, author, owner);
    let is_held =
        || missing_hold(declared, author, owner).is_none() && owner.appliers().tripwire() == Tripwire::Set;
    !children.is_empty() && (!is_held() || children.iter().any(|(_, child)| lacks_its_name(child, author)))
}

impl ChildWriter<'_> {
    /// Holds the owner, and gives each adopted child its own name.
    pub async fn tie_up(&self) -> Result<()> {
        self.hold_owner().await?;
        let author = &self.scope.author;
        for (handle, child) in annotated_children(self.declared, author, self.scope.object()?) {
            if lacks_its_name(&child, author) {
                let named =
                    self.annotate(&handle, &child, json!({CHILD_KEY: annotated_key(&child.key())})).await;
                self.bear_refusal(named, "a child cannot yet be told from a copy of it")?;
            }
        }
        Ok(())
    }

    /// Gives the owner its finalizer and its tripwire.
    pub(super) async fn hold_owner(&self) -> Result<()> {
        self.state.lock().holds_owner = true;
        self.scope
            .patch_metadata(true, |owner| Ok(missing_hold(self.declared, &self.scope.author, owner)))
            .await?;
        self.bear_refusal(self.set_tripwire().await, "a delete with `--cascade=orphan` may go unnoticed")
    }

    /// A role or a policy that refuses such a write must not stop the operator's work. Other failures are tried again.
    pub(super) fn bear_refusal(&self, written: Result<()>, what: &str) -> Result<()> {
        match written {
            // It comes with an event, and so with another try.
            Err(error) if error.is_conflict() => Ok(()),
            Err(error) if error.is_denied() => {
                self.scope.skips().note(Skipped::Write, 1, || format!("{what}: {error}"));
                Ok(())
            }
            written => written,
        }
    }

    async fn set_tripwire(&self) -> Result<()> {
        let primary = self.scope.primary()?;
        let needs_one = |owner: &Record| owner.appliers().tripwire() != Tripwire::Set && !owner.is_deleting();
        if !needs_one(&*primary.latest.lock().await) {
            return Ok(());
        }
        let stored = self.scope.sender.get_json(&primary.place()?).await?.unwrap_or_default();
        let change = |owner: &Record| {
            let is_due =
                needs_one(owner) && stored["metadata"]["resourceVersion"] == owner.resource_version();
            Ok(is_due.then(|| json!({"managedFields": Tripwire::set_in(&stored)})))
        };
        self.scope.patch_metadata(false, change).await
    }

    /// For an object being deleted: deletes or orphans its annotated children, and then lets it go. Where some may be
    /// unseen, it waits for their watch instead. After a delete in the foreground, it also waits until they have gone.
    /// False if the controller's own finalizers must stay for that.
    pub async fn release_owner(&self) -> Result<bool> {
        let owner = self.scope.object()?;
        if !(tells_of_children(self.declared, &self.scope.author, owner) || self.state.lock().holds_owner) {
            return Ok(true);
        }
        let finalizer = std::slice::from_ref(&self.scope.author.qualified_name);
        if !(self.detach_all_kept().await? && self.settle_children(owner).await?) {
            return Ok(owner.is_deleting_with(&finalizer[0]));
        }
        self.scope.swap_finalizers(finalizer, None).await?;
        self.note_given_up(owner);
        Ok(true)
    }

    /// False if the owner must wait. Trouble in one other cluster holds up no other.
    async fn settle_children(&self, owner: &Record) -> Result<bool> {
        let cascade = self.memory.lock().cascade(owner);
        let sources = self.owned_kinds()?;
        let mut result = Ok(self.state.lock().named.unseen.is_empty());
        let mut is_confirmed = false;
        for source in sources {
            source.check_enumerated()?;
            for handle in source.members() {
                let settled = match self.passport_of(&handle) {
                    None => Ok(self.settle_in(&handle, cascade, &mut is_confirmed).await?),
                    Some(_) => self.settle_abroad(&handle, cascade, &mut is_confirmed).await,
                };
                result = result.and_then(|is_done| Ok(settled? && is_done));
            }
        }
        result
    }

    fn fate_with_owner(&self, child: &Record, cascade: Cascade) -> Fate {
        fate::with_owner(child, cascade, &self.scope.author).within(self.declared, child)
    }

    async fn settle_in(
        &self,
        handle: &ErasedHandle,
        cascade: Cascade,
        is_confirmed: &mut bool,
    ) -> Result<bool> {
        let (children, mut is_done) = self.controlled(handle, &[State::Ready, State::Terminating])?;
        for child in &children {
            let fate = self.fate_with_owner(child, cascade);
            self.note_if_spared(child, fate);
            if matches!(fate, Fate::Delete | Fate::Disown) && !*is_confirmed {
                self.confirm_deletion(cascade).await?;
                *is_confirmed = true;
            }
            match fate {
                Fate::Stays | Fate::Kept | Fate::Undeletable | Fate::CopyOfApplied | Fate::CopyOfAdopted => {
                    continue;
                }
                Fate::Going => {}
                Fate::Delete => self.delete(handle, child, &DeleteOptions::default()).await?,
                Fate::Disown => {
                    let removals = OWNERSHIP_ANNOTATIONS.map(|name| (name, Value::Null));
                    self.annotate(handle, child, Value::from_iter(removals)).await?;
                }
            }
            // A child that lingers wakes its owner when it goes.
            let now = handle.view().find(child.namespace(), child.name());
            is_done &= cascade != Cascade::Foreground || now.is_none_or(|now| now.uid() != child.uid());
        }
        Ok(is_done)
    }

    /// The server has the last word, since a watch that is cut off in silence stays `Ready` for a while.
    async fn settle_abroad(
        &self,
        handle: &ErasedHandle,
        cascade: Cascade,
        is_confirmed: &mut bool,
    ) -> Result<bool> {
        let settling = async {
            self.take_seat_for(handle).await?;
            if !self.settle_in(handle, cascade, is_confirmed).await? {
                return Ok(false);
            }
            let is_due =
                |child: &Record| matches!(self.fate_with_owner(child, cascade), Fate::Delete | Fate::Disown);
            match self.stored_children(handle).await?.iter().find(|child| is_due(child)) {
                Some(child) => Err(Error::put_off(format!("delete {child}"), "its watch has yet to show it")),
                None => Ok(true),
            }
        };
        let settled = settling.await;
        let kind = handle.kind().name();
        match (&settled, handle.view().state()) {
            (Ok(false), state @ (State::Stale | State::Forbidden | State::Failing)) => {
                self.note_trouble(handle, format!("has a watch of {kind} that is {state}"))
            }
            (Err(error), _) if !error.is_conflict() => {
                self.note_trouble(handle, format!("fails a request about {kind}"))
            }
            _ => {}
        }
        settled
    }

    /// A restore of etcd can take a deletion back, or bring back one that was to orphan. The children's cache may have
    /// caught up before the owner's.
    async fn confirm_deletion(&self, cascade: Cascade) -> Result<()> {
        let primary = self.scope.primary()?;
        let place = primary.place()?;
        let is_alike = |stored: &Record| {
            let orphans = self.memory.lock().cascade(stored) == Cascade::Orphan;
            stored.is_deleting() && orphans == (cascade == Cascade::Orphan)
        };
        match self.scope.sender.get_record(&place).await? {
            Some(stored) if stored.uid() == primary.given.uid() && !is_alike(&stored) => {
                Err(Error::outdated(place.doing("delete the children of")))
            }
            _ => Ok(()),
        }
    }

    async fn annotate(&self, handle: &ErasedHandle, child: &Record, annotations: Value) -> Result<()> {
        let patch = metadata_patch(child, json!({"annotations": annotations}));
        let place = Place::find(handle, child.key())?;
        let answer =
            self.scope.sender.merge(&place, &as_manager(&self.scope.author.field_manager), &patch).await?;
        place.wrote(&answer).map(drop)
    }
}
