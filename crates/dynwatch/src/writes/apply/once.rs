//! An apply that only creates.

use kube::api::Patch;
use serde_json::{Value, json};

use super::application::{Application, TRIES};
use crate::{
    ApplyOutcome,
    object::{CHILD_KEY, Digest, Record, managed::APPLIED_BY},
    values::error::Result,
    writes::{
        ownership::annotated_key,
        request::{as_manager, metadata_patch},
        series::Wanted,
    },
};

impl Application<'_> {
    pub async fn make_once(&self, body: Value) -> Result<(Record, ApplyOutcome)> {
        let (mut cached, mut retries) = (self.place.cached(), 1..TRIES);
        loop {
            // It looks before it creates, or each pass would send a write for an object that has left the watch.
            let existing = match cached.take() {
                None => self.scope.requests().get_record(self.place).await?,
                cached => cached,
            };
            let made = match existing {
                Some(existing) => self.keep(existing).await,
                None => {
                    self.check_creatable()?;
                    // All bodies count as the same, so making it again is a turn even with a new password.
                    let wanted =
                        Wanted { fields: self.initial.without(&body), digest: Digest::of(&Value::Null) };
                    self.send(body.clone(), &wanted, None, true).await
                }
            };
            match made {
                Err(error) if error.has_code(409) && retries.next().is_some() => {}
                made => return made,
            }
        }
    }

    /// Gives the object as it is, but for an owner that it lacks.
    async fn keep(&self, existing: Record) -> Result<(Record, ApplyOutcome)> {
        self.check_claim(&existing)?;
        let kept = match self.missing_ownership(&existing)? {
            None => {
                self.scope.note_skip(self.place, "it is made only once");
                (existing, ApplyOutcome::Unchanged)
            }
            Some(patch) => {
                self.hold_owner().await?;
                let params = as_manager(&self.claim.field_manager);
                let answer = self.scope.requests().patch(self.place, &params, Patch::Merge(&patch)).await?;
                (self.place.wrote(&answer)?, ApplyOutcome::Updated)
            }
        };
        // The watch would not tell of its deletion.
        if self.place.cached().is_none() {
            self.look_out_for(&kept.0);
        }
        Ok(kept)
    }

    /// A merge patch that gives the object its owner, unless it has that or either is being deleted.
    fn missing_ownership(&self, existing: &Record) -> Result<Option<Value>> {
        if existing.is_deleting() || self.scope.object().is_ok_and(Record::is_deleting) {
            return Ok(None);
        }
        let metadata = existing.parse::<Value>()?["metadata"].take();
        let (owned, _) = self.claim.own(json!({"metadata": metadata}), existing.namespace())?;
        // The mark stays as it is, so an object that we did not make is never pruned.
        let ownership = |metadata: &Value| {
            let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
            annotations.remove(APPLIED_BY);
            json!({"ownerReferences": metadata["ownerReferences"], "annotations": annotations})
        };
        let mut wanted = ownership(&owned["metadata"]);
        if wanted == ownership(&metadata) {
            return Ok(None);
        }
        if self.annotated {
            wanted["annotations"][CHILD_KEY] = annotated_key(&existing.key()).into();
        }
        Ok(Some(metadata_patch(existing, wanted)))
    }
}
