//! Replaces a child whose immutable fields have changed.
//!
//! Nothing is kept between the delete and the create, so a crash there loses nothing: the next apply finds the old
//! object going, and waits, or finds it gone, and creates.

use kube::api::PropagationPolicy;
use serde_json::Value;

use super::application::Application;
use crate::{
    Effect, Error,
    object::{Digest, Record},
    values::error::Result,
    writes::{prune, series::Turn},
};

impl Application<'_> {
    /// Deletes `old`, unless it has changed meanwhile. The caller then looks at the object again.
    pub async fn make_room(
        &self,
        body: &Value,
        digest: Digest,
        old: &Record,
        propagation: PropagationPolicy,
        refusal: Error,
    ) -> Result<()> {
        if self.claim.is_one_of_several(old) {
            return Err(refusal);
        }
        self.check_creatable()?;
        let requests = self.scope.requests();
        requests.check_new(self.place, &self.claim.field_manager, body).await?;
        if self.scope.object().is_ok() {
            prune::check_owner_is_current(self.scope, "replace a child of").await?;
        }
        let turn = self.series.begin_turn(body, digest).await?;
        if matches!(turn, Turn::PutOff) {
            return Err(Error::not_now(self.place.doing("replace"), "it keeps being replaced"));
        }
        match requests.delete(self.place, old, propagation, Effect::Delete).await {
            Err(error) if error.has_code(409) => return Ok(()),
            deleted => deleted?,
        }
        tracing::info!("deleted {old:?} to replace it: {refusal}");
        self.series.count(turn).await;
        Ok(())
    }

    /// The error for an apply that meets the old object while finalizers hold it.
    pub fn await_removal(&self, old: &Record) -> Error {
        self.check_claim(old).err().unwrap_or_else(|| {
            self.look_out_for(old);
            Error::not_now(self.place.doing("replace"), "the old one is still being deleted")
        })
    }
}
