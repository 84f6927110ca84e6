//! An apply that only creates.

use serde_json::{Value, json};

use super::{Application, TRIES};
use crate::{
    ApplyOutcome, Error, Partial,
    children::{
        Relation,
        body::{add_owner, is_secret},
        decide::{Refusal, Wanted},
        ownership::annotated_key,
    },
    guards::data::{MADE_ONCE, ORIGIN},
    loops::LoopStep,
    object::{CHILD_KEY, Digest, OWNER_UID, Record, managed::APPLIED_BY},
    request::{as_manager, metadata_patch},
    values::{difference::merge_patch, error::Result},
};

const KEYED_FIELDS: [&str; 2] = ["data", "binaryData"];

/// Those of a Secret or a ConfigMap, each with its field and its value.
fn keys_of(object: &Value) -> impl Iterator<Item = (&'static str, &String, &Value)> {
    let keys_in = move |field| {
        object[field].as_object().into_iter().flatten().map(move |(key, value)| (field, key, value))
    };
    KEYED_FIELDS.into_iter().flat_map(keys_in)
}

/// Whether the body's author has given it this owner.
fn names(body: &Value, owner: &Record) -> bool {
    let mut references = body["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    references.any(|reference| reference["uid"] == owner.uid())
        || body["metadata"]["annotations"][OWNER_UID] == owner.uid()
}

impl Application<'_> {
    pub(super) async fn make_once(&self, mut body: Value) -> Result<(Record, ApplyOutcome)> {
        body["metadata"]["annotations"][APPLIED_BY] = self.tie.mark.into();
        if self.is_prunable_secret() {
            body["metadata"]["annotations"][ORIGIN] = MADE_ONCE.into();
        }
        let mut wanted = self.wanted(&body);
        // Their values do not tell bodies apart, so making it again is a turn even with a new password.
        let keys = self.options.adds_keys.then(|| Vec::from_iter(keys_of(&body).map(|(_, key, _)| key)));
        wanted.digest = Digest::of(&json!({"keys": keys}));
        let mut cached = self.place.cached();
        let mut retries = 1..TRIES;
        loop {
            // It looks before it creates, or each pass would send a write for an object that has left the watch.
            let existing = match cached.take() {
                None => self.sender().get_record(self.place).await?,
                cached => cached,
            };
            let made = match existing {
                Some(existing) => self.keep(existing, &wanted).await,
                None => {
                    self.check_creatable().await?;
                    self.send(body.clone(), &wanted, None, true).await
                }
            };
            match made {
                Err(error) if error.is_conflict() && retries.next().is_some() => {}
                made => return made,
            }
        }
    }

    fn is_prunable_secret(&self) -> bool {
        is_secret(&self.place.served) && self.tie.relation == Relation::Controlled
    }

    /// Gives the object as it is, but for an owner or keys that it lacks, or the note that it is made once.
    async fn keep(&self, existing: Record, wanted: &Wanted<'_>) -> Result<(Record, ApplyOutcome)> {
        if let Err(error) = self.tie.check(&existing) {
            return Err(self.refuse(Refusal::NotOurs(error), Some(&existing)).await);
        }
        let mut kept = match self.missing_ownership(&existing, wanted.body)? {
            None => (existing, ApplyOutcome::Unchanged),
            Some(patch) => {
                self.hold_owner().await?;
                let params = as_manager(&self.tie.field_manager);
                let answer = self.sender().merge(self.place, &params, &patch).await?;
                self.log_adoption(&existing);
                (self.place.wrote(&answer)?, ApplyOutcome::Updated)
            }
        };
        if self.options.adds_keys {
            kept = self.add_missing_keys(&kept.0, wanted).await?.unwrap_or(kept);
        }
        if kept.1 == ApplyOutcome::Unchanged {
            self.sender().log.skip(self.place, "it is made only once");
        }
        // The watch would not tell of its deletion.
        if self.place.cached().is_none() {
            self.children.reads.await_removal(self.handle, &kept.0).await;
        }
        Ok(kept)
    }

    /// `None` if nothing was written.
    async fn add_missing_keys(
        &self,
        existing: &Record,
        wanted: &Wanted<'_>,
    ) -> Result<Option<(Record, ApplyOutcome)>> {
        if existing.is_deleting() || wanted.is_untouched(existing, self.history.last) {
            return Ok(None);
        }
        let stored = match self.place.selection().has_whole_objects() {
            true => existing.parse()?,
            false => self
                .sender()
                .get_json(self.place)
                .await?
                .ok_or_else(|| Error::outdated(self.place.doing("apply")))?,
        };
        let is_missing = |key: &String| KEYED_FIELDS.iter().all(|field| stored[field].get(key).is_none());
        let missing = Vec::from_iter(keys_of(wanted.body).filter(|(_, key, _)| is_missing(key)));
        if missing.is_empty() {
            self.history.remember(wanted, existing, existing);
            return Ok(None);
        }
        let step = self.history.begin(wanted, Some(existing)).await?;
        if matches!(step, LoopStep::PutOff) {
            return Err(Error::put_off(self.place.doing("apply"), "its keys keep being removed"));
        }
        let mut patch = metadata_patch(existing, json!({}));
        missing.into_iter().for_each(|(field, key, value)| patch[field][key] = value.clone());
        let answer = self.sender().merge(self.place, &as_manager(wanted.manager), &patch).await?;
        self.history.end(step, wanted, Some(existing), &answer).map(Some)
    }

    /// A merge patch that gives the object its owner, unless it has that or either is being deleted.
    fn missing_ownership(&self, existing: &Record, body: &Value) -> Result<Option<Value>> {
        if existing.is_deleting() || self.tie.reconciled.is_some_and(Record::is_deleting) {
            return Ok(None);
        }
        let metadata = existing.parse::<Value>()?["metadata"].take();
        let mut owned = json!({"metadata": metadata});
        add_owner(&mut owned, self.tie)?;
        let is_former = |owner: &&Record| self.tie.relation == Relation::Unowned && !names(body, owner);
        if let Some(former) = self.tie.reconciled.filter(is_former) {
            let mut child = Partial::new(owned);
            self.tie.naming(former).release(&mut child)?;
            owned = child.0;
        }
        // The mark stays as it is, so an object that we did not make is never pruned.
        let ownership = |metadata: &Value| {
            let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
            annotations.remove(APPLIED_BY);
            json!({"ownerReferences": metadata["ownerReferences"], "annotations": annotations})
        };
        let mut wanted = ownership(&owned["metadata"]);
        let before = ownership(&metadata);
        let lacks_owner = wanted != before;
        let is_unnoted = self.is_prunable_secret()
            && existing.annotation(ORIGIN).is_none()
            && self.tie.has_marked(existing) == Some(true);
        if !lacks_owner && !is_unnoted {
            return Ok(None);
        }
        wanted["annotations"] = merge_patch(&before["annotations"], &wanted["annotations"]);
        if is_unnoted {
            wanted["annotations"][ORIGIN] = MADE_ONCE.into();
        }
        if lacks_owner && self.tie.is_annotated {
            wanted["annotations"][CHILD_KEY] = annotated_key(&existing.key()).into();
        }
        Ok(Some(metadata_patch(existing, wanted)))
    }
}
