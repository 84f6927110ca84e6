//! The write of an apply, and the requests that must go before it.

use serde_json::Value;

use super::{Application, outside_fields, takeover::Takeover};
use crate::{
    ApplyOutcome, Error, children::decide::Wanted, loops::LoopStep, object::Record, values::error::Result,
};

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
        let takeover = Takeover { sender: self.sender(), place, manager: wanted.manager };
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
            self.children.confirm_record(&place.served).await?;
        }
        self.hold_owner().await?;

        let is_about_initial =
            |refusal: &Error| self.initial.as_ref().is_some_and(|initial| initial.is_named_by(refusal));
        let answer = match self.take_over_and_apply(&takeover, &mut body, existing).await {
            Err(refusal) if existing.is_some() && refusal.has_code(422) && !is_about_initial(&refusal) => {
                takeover.repair(&mut body, refusal).await?;
                takeover.apply(&body, false).await?
            }
            answer => answer?,
        };
        existing.inspect(|existing| self.log_adoption(existing));
        self.history.end(step, wanted, existing, &answer)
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
            let is_new_to_us =
                appliers.digest(takeover.manager).is_none() && !self.tie.is_one_of_several(existing);
            // It has our mark from an apply under another name: the controller's field manager has been renamed.
            let succeeds =
                is_new_to_us && !appliers.is_empty() && self.tie.has_marked(existing) == Some(true);
            if succeeds || appliers.is_untidy() {
                takeover.inherit(body, succeeds).await?;
            }
            if is_new_to_us {
                takeover.take_fields(body).await?;
            }
        }
        takeover.apply(body, false).await
    }
}
