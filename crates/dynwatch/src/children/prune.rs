//! Deleting children.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    ChildWriter, fate,
    fate::{Fate, is_same_owner},
    history::ChildId,
};
use crate::{
    Effect, Error, State,
    base::skips::Skipped,
    cluster::{ErasedHandle, ErasedSource},
    guards::{Guard, Hold},
    object::Record,
    request::{Author, DeleteOptions, Place},
    values::error::Result,
};

pub(crate) type Unwanted = (Arc<ErasedHandle>, Record);

impl ChildWriter<'_> {
    /// The declared watches that may hold children, and those of kinds that passes have named.
    pub fn owned_kinds(&self) -> Result<Vec<ErasedSource>> {
        let named = self.named_watches()?.into_iter().map(ErasedSource::One);
        Ok(self.declared.owned.iter().cloned().chain(named).collect())
    }

    /// This controller's children that the pass neither applied nor kept; none after a failed apply.
    pub fn unwanted(&self, kinds: &[ErasedSource]) -> Result<Vec<Unwanted>> {
        let owner = self.scope.object()?;
        let log = &self.scope.sender.log;
        let mut unwanted = Vec::new();
        if self.has_unfinished_applies() {
            let line = || {
                format!(
                    "not pruning the children of {owner}, because an apply has failed or was never awaited"
                )
            };
            self.scope.skips().note(Skipped::Prune, 1, line);
            log.skip_object(
                owner,
                "its children are not pruned, since an apply has failed or was never awaited",
            );
            self.guarding.note_not_pruning();
            return Ok(unwanted);
        }
        // The stored form of a child whose apply was put off may still need what the new form does not.
        if self.loops.has_put_off() || self.guarding.holds_a_rollout() {
            self.guarding.note_not_pruning();
            log.skip_object(owner, "its children are not pruned while a write is put off");
            return Ok(unwanted);
        }
        // A kind can be in several watches.
        let mut seen = BTreeSet::new();
        for handle in kinds.iter().flat_map(ErasedSource::members) {
            self.check_owned(&handle)?;
            let lack = self.passport_of(&handle).and_then(|passport| self.missed(&passport.uid));
            if lack.is_some() || self.is_unanswered(&handle) {
                if let Some(lack) = lack {
                    let why =
                        format!("some children are not pruned while the cluster {} is lacking", lack.name);
                    log.skip_object(owner, &why);
                    self.scope.skips().note(Skipped::Prune, 1, || format!("{owner}: {why}"));
                }
                self.guarding.note_not_pruning_in(&handle);
                continue;
            }
            let (children, is_complete) = self.controlled(&handle, &[State::Ready])?;
            if !is_complete {
                self.guarding.note_not_pruning_in(&handle);
            }
            for child in children {
                let id = ChildId::of(&child).within(handle.informer());
                let is_wanted = self.state.lock().wanted.has(&child, &id, self.cluster_of(&handle));
                let fate = fate::when_pruning(&child, is_wanted, &self.scope.author);
                let fate = fate.within(self.declared, &child);
                self.note_if_spared(&child, fate);
                if fate != Fate::Delete {
                    continue;
                }
                if let Some(slip) = self.slip_for(&handle) {
                    let why = format!("{slip} may be a slip for its kind");
                    log.skip_object(&child, &format!("it is not deleted, since {why}"));
                    self.scope.skips().note(Skipped::Prune, 1, || format!("not deleting {child}: {why}"));
                    self.guarding.note_not_pruning_in(&handle);
                } else if seen.insert(child.uid().to_owned()) {
                    unwanted.push((handle.clone(), child));
                }
            }
        }
        Ok(unwanted)
    }

    pub(super) fn note_if_spared(&self, child: &Record, fate: Fate) {
        let Author { mark, field_manager, .. } = &*self.scope.author;
        let why = match fate {
            Fate::CopyOfApplied => {
                self.scope
                    .sender
                    .log
                    .skip_object(child, "it is not deleted, since this controller has never applied it");
                format!("it has the mark of {mark}, but {field_manager} has never applied it")
            }
            Fate::Kept => {
                self.scope.sender.log.skip_object(child, "it is marked to be kept");
                "it is marked to be kept".into()
            }
            Fate::Undeletable => "its kind is owned without deleting".into(),
            Fate::CopyOfAdopted => "its annotations are copied from another object".into(),
            _ => return,
        };
        self.scope.skips().note(Skipped::Prune, 1, || format!("not deleting {child}: {why}"));
    }

    pub async fn prune(&self, kinds: &[ErasedSource]) -> Result<()> {
        self.prune_due(&self.due_for_pruning(kinds).await?, false).await
    }

    /// The unwanted children that the guards let go.
    pub async fn due_for_pruning(&self, kinds: &[ErasedSource]) -> Result<Vec<Unwanted>> {
        let unwanted = self.unwanted(kinds)?;
        if unwanted.is_empty() {
            return Ok(unwanted);
        }
        // Also before the guards, which would take a prune for unasked.
        self.check_answers(&unwanted)?;
        Box::pin(self.past_the_guards(unwanted, self.guarding.is_asked())).await
    }

    /// `is_owner_current` if a write has proved that since these were found.
    pub async fn prune_due(&self, due: &[Unwanted], is_owner_current: bool) -> Result<()> {
        if !due.is_empty() {
            Box::pin(self.delete_due(due, is_owner_current)).await?;
        }
        Box::pin(self.forget_unused_kinds()).await
    }

    async fn delete_due(&self, due: &[Unwanted], is_owner_current: bool) -> Result<()> {
        let is_asked = self.guarding.is_asked();
        if !is_owner_current {
            let checked = self.check_owner_is_current("prune the children of").await;
            checked
                .inspect_err(|_| self.spare(due, "it is not pruned yet, since its owner may have changed"))?;
        }
        self.check_answers(due)?;
        let mut result = Ok(());
        for (handle, child) in due {
            let removed = self.remove(handle, child, &DeleteOptions::default(), Effect::Prune).await;
            result = result.and(removed.inspect(|()| self.guarding.note_pruned(is_asked)));
        }
        result
    }

    fn spare(&self, children: &[Unwanted], reason: &str) {
        children.iter().for_each(|(_, child)| self.scope.sender.log.skip_object(child, reason));
    }

    /// After the children were found: a kind that has returned meanwhile has brought some that the pass never saw.
    fn check_answers(&self, children: &[Unwanted]) -> Result<()> {
        if self.declared.answers() == self.answers && !self.reads.has_new_answers() {
            return Ok(());
        }
        self.spare(children, "it is not pruned yet, since a kind has come, gone or changed meanwhile");
        Err(self.outdated_answers())
    }

    /// Gives the children that may go now.
    async fn past_the_guards(&self, unwanted: Vec<Unwanted>, is_asked: bool) -> Result<Vec<Unwanted>> {
        let mut due = Vec::new();
        let mut unasked = Vec::new();
        for (handle, child) in unwanted {
            let Some(place) = Place::if_installed(&handle, &child)? else { continue };
            self.take_seat_for(&handle).await?;
            let hold = Hold::of_prune(Guard::Data, handle.id(), &child);
            match self.guarding.destroys_data(&place, &hold).await? {
                true if !self.guarding.is_confirmed(&hold) => self.guarding.hold(hold),
                false if !is_asked => unasked.push((handle, child)),
                _ => due.push((handle, child)),
            }
        }
        if !unasked.is_empty() {
            let prunes =
                unasked.iter().map(|(handle, child)| Hold::of_prune(Guard::Brake, handle.id(), child));
            let may_go = self.guarding.brake(prunes.collect());
            due.extend(unasked.into_iter().zip(may_go).filter_map(|(child, may_go)| may_go.then_some(child)));
        }
        Ok(due)
    }

    pub fn outdated_answers(&self) -> Error {
        let pruning = format!("prune the children of {}", self.scope.work.key);
        Error::put_off(pruning, "a kind has come, gone or changed meanwhile")
    }

    /// The pass has judged by the cached owner. If that is out of date, another replica may have made these children for
    /// a newer spec.
    pub(super) async fn check_owner_is_current(&self, verb: &str) -> Result<()> {
        let primary = self.scope.primary()?;
        let owner = primary.latest.lock().await;
        let place = primary.place()?;
        let stored = self.scope.sender.get_record(&place).await?;
        let is_current =
            stored.is_some_and(|stored| is_same_owner(&stored, &owner)) && !primary.is_outdated();
        is_current.then_some(()).ok_or_else(|| Error::outdated(place.doing(verb)))
    }

    /// Deletes an object, unless it is kept.
    pub async fn delete(
        &self,
        handle: &ErasedHandle,
        object: &Record,
        options: &DeleteOptions,
    ) -> Result<()> {
        self.check_owned(handle)?;
        self.declared.check_deletable(object.group(), object.kind())?;
        // The change may be that it is to be kept.
        let stored = match Place::if_installed(handle, object) {
            Ok(Some(place)) if options.may_have_changed => self.scope.sender.get_record(&place).await?,
            _ => Some(object.clone()),
        };
        let Some(stored) = stored.filter(|stored| stored.uid() == object.uid()) else { return Ok(()) };
        if stored.is_kept() {
            self.note_if_spared(&stored, Fate::Kept);
            return Ok(());
        }
        self.remove(handle, &stored, options, Effect::Delete).await
    }

    async fn remove(
        &self,
        handle: &ErasedHandle,
        object: &Record,
        options: &DeleteOptions,
        effect: Effect,
    ) -> Result<()> {
        self.check_owned(handle)?;
        let Some(place) = Place::if_installed(handle, object)? else { return Ok(()) };
        Box::pin(self.take_seat_for(handle)).await?;
        self.scope.sender.delete(&place, object, options, effect).await?;
        // Making it again would be no turn of a loop.
        self.memory.lock().applied.remove(&ChildId::of(object).within(handle.informer()));
        tracing::info!("deleted {object:?}");
        Ok(())
    }
}
