//! The write of an apply, and the requests that must go before it.

use serde_json::Value;

use super::{Application, outside_fields, succession::Claim, takeover::Takeover};
use crate::{
    ApplyOutcome, Error,
    children::{
        Relation,
        blanks::{has_empty_map, has_lost_a_map},
        decide::Wanted,
        ownership::annotated_key,
    },
    loops::LoopStep,
    object::{CREATED_AS, Record},
    values::error::Result,
};

fn has_duplicates(error: &Error) -> bool {
    matches!(error, Error::Api(refusal) if refusal.status().message.contains("duplicate entries for key"))
}

impl Application<'_> {
    /// Applies on condition that the object is still `existing`, so that what was checked of it holds.
    pub(super) async fn send(
        &self,
        mut body: Value,
        wanted: &Wanted<'_>,
        existing: Option<&Record>,
        is_strict: bool,
    ) -> Result<(Record, ApplyOutcome)> {
        let place = self.place;
        let step = self.history.begin(wanted, existing).await?;
        if matches!(step, LoopStep::PutOff) {
            let as_it_is = existing.map(|existing| (existing.clone(), ApplyOutcome::Unchanged));
            return as_it_is.ok_or_else(|| Error::put_off(place.doing("create"), "it keeps being deleted"));
        }
        let takeover = self.takeover(existing);
        if let Some(existing) = existing {
            body["metadata"]["uid"] = existing.uid().into();
            // The values that are sent for initial fields are right for one state only.
            if is_strict || self.initial.is_some() {
                body["metadata"]["resourceVersion"] = existing.resource_version().into();
            }
            if let Some(initial) = &self.initial {
                let stored = takeover.read(&body).await?;
                initial.leave_as_stored(&mut body, &stored, wanted.manager);
            }
        } else {
            // The server ignores it when it creates. If someone else has made the object, it answers 409.
            body["metadata"]["resourceVersion"] = "1".into();
        }
        if !self.is_selected && place.cached().is_none() {
            let stored = place.json(&takeover.apply(&body, true).await?)?;
            if !place.selection().fields.matches_stored(&stored) {
                return Err(outside_fields(self.handle, place));
            }
        }
        if self.needs_record && place.cached().is_none() {
            self.children.confirm_record(self.handle, &place.served).await?;
        }
        self.hold_owner().await?;

        let is_about_initial =
            |refusal: &Error| self.initial.as_ref().is_some_and(|initial| initial.is_named_by(refusal));
        let mut answer = match self.take_over_and_apply(&takeover, &mut body, existing).await {
            Err(refusal) if existing.is_some() && refusal.has_code(422) && !is_about_initial(&refusal) => {
                takeover.repair(&mut body, refusal).await?;
                takeover.apply(&body, false).await?
            }
            // An apply cannot have two items with one key, as in `env`. That is no matter if none is to follow.
            Err(refusal) if self.options.once && has_duplicates(&refusal) => {
                body["metadata"]["resourceVersion"].take();
                body["metadata"]["annotations"][CREATED_AS] = annotated_key(&place.key).into();
                self.sender().create(place, wanted.manager, &body).await?
            }
            answer => answer?,
        };
        if let Some(before) = existing.filter(|_| has_empty_map(&body)) {
            let after = place.json(&answer)?;
            if has_lost_a_map(&body, &before.parse().unwrap_or_default(), &after) {
                body["metadata"]["resourceVersion"] = after["metadata"]["resourceVersion"].clone();
                answer = takeover.apply(&body, false).await?;
            }
        }
        existing.inspect(|existing| self.log_adoption(existing));
        let (stored, outcome) = self.history.end(step, wanted, existing, &answer)?;
        if outcome == ApplyOutcome::Created {
            self.note_if_replacement(wanted.body, &stored);
        }
        Ok((stored, outcome))
    }

    fn is_new_to_us(&self, existing: &Record) -> bool {
        existing.appliers().digest(&self.tie.field_manager).is_none() && !self.tie.is_one_of_several(existing)
    }

    pub(super) fn takeover(&self, existing: Option<&Record>) -> Takeover<'_> {
        let manager = self.tie.field_manager.as_str();
        let mut claim = Claim::default();
        // The other owners of a shared child may rely on what it has.
        if let Some(existing) = existing.filter(|_| self.tie.relation != Relation::Shared) {
            claim.former_managers = &self.children.scope.author.former_managers;
            // One with a mark is a copy or a restore of a child, whose one entry holds everybody's fields.
            if self.is_new_to_us(existing) && self.tie.has_marked(existing).is_none() {
                claim.owner = self.tie.owner().map(Record::uid);
                claim.adopts = self.options.adopt && self.tie.is_ours(existing) == Ok(false);
            }
        }
        Takeover { sender: self.sender(), place: self.place, manager, claim, initial: self.initial.as_ref() }
    }

    /// After a write to `existing`.
    pub(super) fn log_adoption(&self, existing: &Record) {
        if self.tie.is_ours(existing) == Ok(false) {
            tracing::info!("adopted {existing:?}");
        }
    }

    async fn take_over_and_apply(
        &self,
        takeover: &Takeover<'_>,
        body: &mut Value,
        existing: Option<&Record>,
    ) -> Result<Vec<u8>> {
        if let Some(existing) = existing {
            let appliers = existing.appliers();
            let is_new_to_us = self.is_new_to_us(existing);
            // It has our mark from an apply under another name: the controller's field manager has been renamed.
            let succeeds =
                is_new_to_us && !appliers.is_empty() && self.tie.has_marked(existing) == Some(true);
            if succeeds || appliers.is_untidy() {
                takeover.inherit(body, succeeds).await?;
            }
            let succession = takeover.succession(body).await?;
            if is_new_to_us || succession.is_some() {
                takeover.take_fields(body, succession).await?;
            }
        }
        takeover.apply(body, false).await
    }
}
