//! Finds out once that a child from before this process is as wanted.

use super::{Application, succession::Succession};
use crate::{
    children::decide::Wanted,
    object::{
        Record,
        managed::{BODY_HASH, TEMPLATE_HASH},
    },
    values::error::Result,
};

impl Application<'_> {
    /// For a child whose fields are as wanted. False if a former field manager still holds others.
    pub(super) async fn confirm(&self, wanted: &Wanted<'_>, existing: &Record) -> Result<bool> {
        let claim = self.takeover(Some(existing)).claim;
        if claim.former_managers.is_empty() {
            self.history.remember(wanted, existing, existing);
            return Ok(true);
        }
        let Some(answer) = self.sender().get(self.place).await? else { return Ok(true) };
        let whole = self.place.whole_record(&answer)?;
        let is_ours_alone = Succession::of(&self.place.json(&answer)?, claim).is_none();
        let our_fields = |object: &Record| object.appliers().digest(wanted.manager);
        if is_ours_alone && whole.has_version_of(existing) && our_fields(&whole) == our_fields(existing) {
            self.history.remember(wanted, existing, &whole);
        }
        Ok(is_ours_alone)
    }

    pub(super) async fn confirm_by_trial(&self, wanted: &Wanted<'_>, existing: &Record) -> Result<bool> {
        let mut body = wanted.body.clone();
        // They are about the body, and no reason to write.
        for name in [BODY_HASH, TEMPLATE_HASH] {
            if let Some(hash) = existing.annotation(name) {
                body["metadata"]["annotations"][name] = hash.into();
            }
        }
        if let Some(initial) = &self.initial {
            let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
            initial.leave_as_stored(&mut body, &stored, wanted.manager);
        }
        Ok(self.history.changes_nothing(body, wanted.manager, existing).await?
            && self.confirm(wanted, existing).await?)
    }
}
