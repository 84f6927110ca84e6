//! Replaces a child whose immutable fields have changed.
//!
//! Nothing is kept between the delete and the create, so a crash there loses nothing: the next apply finds the old
//! object going, and waits, or finds it gone, and creates.
//!
//! A webhook can rewrite an immutable field when a child is created, so that the server refuses the very body that the
//! child was made from. Replacing it would end the same. So each child has the hash of its body. Where that is
//! missing, a dry run tells whether a new child would be like the old one.
//!
//! If a replacement cannot take its own body either, something keeps changing it. It is not deleted again.

use serde_json::{Value, json};

use super::Application;
use crate::{
    ApplyOutcome, Effect, Error, OwnershipError,
    children::{body::is_secret, decide::Wanted},
    guards::{Guard, Hold},
    loops::LoopStep,
    object::{ManagedFields, Record, hash, managed, managed::BODY_HASH, stable_hash},
    request::DeleteOptions,
    values::error::Result,
};

/// Without the metadata, which can always be changed, and the version.
fn content(object: &Value) -> Value {
    let mut fields = object.as_object().cloned().unwrap_or_default();
    fields.retain(|name, _| !matches!(name.as_str(), "apiVersion" | "kind" | "metadata"));
    fields.into()
}

/// The last delete of a child by this process.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::children) struct Replacing {
    /// Hashes of the body, and of the new child's UID once that is made.
    body: u64,
    new_child: Option<u64>,
}

fn body_hash(body: &Value) -> String {
    let mut content = content(body);
    content.sort_all_objects();
    format!("{:016x}", stable_hash(&content.to_string()))
}

/// The annotation of a child that has taken the place of another. A webhook can also call a label immutable.
fn replacement_hash(body: &Value) -> String {
    let mut annotations = body["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|name, _| !name.starts_with("dynwatch/"));
    format!(
        "{},{}",
        body_hash(body),
        body_hash(&json!({"labels": body["metadata"]["labels"], "annotations": annotations}))
    )
}

/// Whether they are equal in `ours`, which we have applied to `stored`, and in all that `trial` was given.
fn is_alike(trial: &Value, stored: &Value, ours: &Value) -> bool {
    let mut sets = ManagedFields::of(trial).sets().chain([ours]);
    sets.all(|set| content(&managed::extract(trial, set)) == content(&managed::extract(stored, set)))
}

/// The trial of a new Service would be refused for the addresses and node ports that the old one still holds.
fn leave_out_allocated(spec: &mut Value, old: &Value) {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut held = Vec::from_iter(items(&old["ports"]).iter().map(|port| port["nodePort"].clone()));
    held.push(old["healthCheckNodePort"].clone());
    held.extend(items(&old["clusterIPs"]).into_iter().filter(|address| address != "None"));
    let Some(fields) = spec.as_object_mut() else { return };
    let is_held = |name: &str, value: &Value| match name {
        "clusterIP" | "healthCheckNodePort" | "nodePort" => held.contains(value),
        "clusterIPs" => items(value).iter().all(|address| held.contains(address)),
        _ => false,
    };
    fields.retain(|name, value| !is_held(name, value));
    let ports = fields.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
    ports.filter_map(Value::as_object_mut).for_each(|port| port.retain(|name, value| !is_held(name, value)));
}

impl Replacing {
    fn new(body: &Value, new_child: Option<&Record>) -> Self {
        Self { body: hash(&replacement_hash(body)), new_child: new_child.map(|child| hash(child.uid())) }
    }
}

impl Application<'_> {
    /// Not on a Secret: its annotations are shown where its data is not, and a short value could be guessed.
    pub(super) fn set_body_hash(&self, body: &mut Value, existing: Option<&Record>) {
        if !is_secret(&self.place.served) {
            let hash =
                if self.is_replacement(body, existing) { replacement_hash(body) } else { body_hash(body) };
            body["metadata"]["annotations"][BODY_HASH] = hash.into();
        }
    }

    /// Whether an earlier child was deleted for this body, to make room for `child` or for the one to be created.
    fn is_replacement(&self, body: &Value, child: Option<&Record>) -> bool {
        let noted = child.and_then(|child| child.annotation(BODY_HASH));
        noted.is_some_and(|noted| noted == replacement_hash(body))
            || self.history.replacing() == Some(Replacing::new(body, child))
    }

    /// After a child was created.
    pub(super) fn note_if_replacement(&self, body: &Value, child: &Record) {
        if self.options.replace.is_some() && self.is_replacement(body, None) {
            self.history.note_replacing(Replacing::new(body, Some(child)));
        }
    }

    /// After the `refusal` of an immutable field. With `None`, the caller looks at the object again.
    pub(super) async fn keep_or_delete(
        &self,
        wanted: &Wanted<'_>,
        old: &Record,
        refusal: Error,
    ) -> Result<Option<(Record, ApplyOutcome)>> {
        if self.tie.is_one_of_several(old) {
            return Err(refusal);
        }
        if !self.tie.is_ours(old)? {
            self.children.reads.await_removal(self.handle, old).await;
            let child = old.key();
            let kind = old.kind().into();
            let refusal = refusal.to_string();
            return Err(OwnershipError::NotReplaced { child, kind, refusal }.into());
        }
        if let Some(body) = self.as_created(wanted, old).await? {
            match self.send(body, wanted, Some(old), true).await {
                // Someone has changed a field, and it cannot be changed back.
                Err(error) if self.is_immutable(&error).await? => {}
                Err(error) if error.is_conflict() => return Ok(None),
                stored => return stored.map(Some),
            }
        }
        if self.is_replacement(wanted.body, Some(old)) {
            let reason =
                format!("it has been replaced for this body once already, so delete it yourself: {refusal}");
            return Err(Error::invalid("object to replace", &old.to_string(), reason));
        }
        self.check_replaceable(wanted).await?;
        if self.is_held(old).await? {
            return Ok(Some((old.clone(), ApplyOutcome::Unchanged)));
        }
        self.make_room(wanted, old, refusal).await.map(|()| None)
    }

    /// If `old` was made from this same body: one that puts back only what others have changed. A field that we still
    /// hold has the value that the server has made of ours.
    async fn as_created(&self, wanted: &Wanted<'_>, old: &Record) -> Result<Option<Value>> {
        let hash = old.annotation(BODY_HASH);
        if hash.as_ref().is_some_and(|hash| !hash.starts_with(&body_hash(&wanted.fields))) {
            return Ok(None);
        }
        let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
        let Some(ours) = ManagedFields::of(&stored).applied_by(wanted.manager, "") else { return Ok(None) };
        let trial = self.try_create(wanted).await?;
        if hash.is_none() && !trial.as_ref().is_some_and(|trial| is_alike(trial, &stored, ours)) {
            return Ok(None);
        }
        let mut body = wanted.fields.clone().into_owned();
        self.set_body_hash(&mut body, Some(old));
        let metadata = body["metadata"].clone();
        // Only the trial tells an item that a webhook has removed from one that someone has removed since.
        if let Some(trial) = &trial {
            ManagedFields::of(trial)
                .sets()
                .for_each(|set| managed::take_stored_values(&mut body, trial, set));
        }
        managed::take_stored_values(&mut body, &stored, ours);
        body["metadata"] = metadata;
        Ok(Some(body))
    }

    /// What a new child would be like. `None` if it is refused, which may be only for the other name that it has.
    async fn try_create(&self, wanted: &Wanted<'_>) -> Result<Option<Value>> {
        let mut body = wanted.fields.clone().into_owned();
        body["metadata"]["generateName"] = body["metadata"]["name"].take();
        match self.sender().try_create(self.place, wanted.manager, &body).await {
            Err(error) if error.is_denied() => Ok(None),
            trial => trial.map(Some),
        }
    }

    async fn check_replaceable(&self, wanted: &Wanted<'_>) -> Result<()> {
        self.check_creatable().await?;
        let mut body = wanted.fields.clone().into_owned();
        if self.place.served.group.is_empty() && self.place.served.kind == "Service" {
            let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
            body.get_mut("spec").into_iter().for_each(|spec| leave_out_allocated(spec, &stored["spec"]));
        }
        match self.sender().try_create(self.place, wanted.manager, &body).await {
            // The server tries the name last, so it would create the object if that were free.
            Err(Error::Api(refusal)) if refusal.status().is_already_exists() => Ok(()),
            trial => trial.map(drop),
        }
    }

    async fn is_held(&self, old: &Record) -> Result<bool> {
        let guarding = self.children.guarding;
        let is_kept = old.is_kept();
        let hold = Hold::new(if is_kept { Guard::Keep } else { Guard::Data }, "replace", old);
        if !is_kept && (guarding.is_confirmed(&hold) || !guarding.destroys_data(self.place, &hold).await?) {
            return Ok(false);
        }
        if self.tie.reconciled.is_none_or(Record::is_deleting) {
            // There is no owner to report on, or to confirm on.
            let why = if is_kept {
                "it is marked to be kept"
            } else {
                "that would destroy data, so delete it yourself"
            };
            return Err(Error::invalid("object to replace", &old.to_string(), why));
        }
        guarding.hold(hold);
        Ok(true)
    }

    /// Deletes `old`, unless it has changed meanwhile.
    async fn make_room(&self, wanted: &Wanted<'_>, old: &Record, refusal: Error) -> Result<()> {
        let Some(propagation) = self.options.replace.clone() else { return Err(refusal) };
        if self.tie.reconciled.is_some() {
            self.children.check_owner_is_current("replace a child of").await?;
        }
        let step = self.history.begin_turn(wanted).await?;
        if matches!(step, LoopStep::PutOff) {
            return Err(Error::put_off(self.place.doing("replace"), "it keeps being replaced"));
        }
        // First, since the answer may be lost.
        self.history.note_replacing(Replacing::new(wanted.body, None));
        let options = DeleteOptions { propagation, ..DeleteOptions::default() };
        match self.sender().delete(self.place, old, &options, Effect::Delete).await {
            Err(error) if error.is_conflict() => return Ok(()),
            deleted => deleted?,
        }
        tracing::info!("deleted {old:?} to replace it: {refusal}");
        self.children.guarding.extend_turn();
        self.children.loops.count(step);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_of_a_body_never_changes() {
        let body = json!({"kind": "Job", "metadata": {"name": "a"}, "spec": {"b": [1], "a": "x"}});
        assert_eq!(body_hash(&body), "328ba42ca3885e46");
    }
}
