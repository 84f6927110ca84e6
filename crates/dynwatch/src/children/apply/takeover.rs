//! Makes fields ours alone before an apply. One that another manager still shared would stay for ever once we dropped
//! it.
//!
//! Each step edits `managedFields` on condition of the body's resourceVersion, and moves that on. They go before the
//! real apply, which sets the mark, so that a crash in between loses nothing.

use kube::api::PatchParams;
use serde_json::{Value, json};

use super::repair;
use crate::{
    Error,
    object::{ManagedFields, managed::extract},
    request::{IDENTITY, Place, Sender, UnseenRemovals, as_manager, forced_apply},
    values::{difference::differences, error::Result},
};

pub(super) struct Takeover<'a> {
    pub sender: &'a Sender,
    pub place: &'a Place,
    pub manager: &'a str,
}

impl Takeover<'_> {
    pub async fn apply(&self, body: &Value, dry_run: bool) -> Result<Vec<u8>> {
        let params = PatchParams { dry_run, ..forced_apply(self.manager) };
        self.sender.apply(self.place, &params, body).await
    }

    /// The whole object, if it is still the one that `body` is conditional on.
    pub async fn read(&self, body: &Value) -> Result<Value> {
        let stored = self.sender.get_json(self.place).await?;
        let is_expected = |stored: &Value| {
            IDENTITY.iter().all(|field| {
                body["metadata"].get(field).is_none_or(|expected| *expected == stored["metadata"][field])
            })
        };
        stored.filter(is_expected).ok_or_else(|| Error::outdated(self.place.doing("apply")))
    }

    fn move_on(&self, body: &mut Value, answer: &[u8]) -> Result<()> {
        body["metadata"]["resourceVersion"] = self.place.record(answer)?.resource_version().into();
        Ok(())
    }

    async fn set_entries(
        &self,
        body: &mut Value,
        object: &Value,
        entries: Vec<Value>,
        unseen: Vec<String>,
    ) -> Result<()> {
        let setting =
            self.sender.set_managed_fields(self.place, self.manager, object, entries, UnseenRemovals(unseen));
        self.move_on(body, &setting.await?)
    }

    /// Takes over what was applied on our behalf; see [`ManagedFields::with_inheritance`].
    pub async fn inherit(&self, body: &mut Value, succeeds: bool) -> Result<()> {
        let stored = self.read(body).await?;
        let Some(entries) = ManagedFields::of(&stored).with_inheritance(self.manager, succeeds) else {
            return Ok(());
        };
        let dropped = |object: &Value| {
            let held =
                ManagedFields::of(object).applied_by(self.manager, "").map(|set| extract(&stored, set));
            let fields = differences(held.as_ref(), Some(body)).into_iter();
            Vec::from_iter(fields.filter(|field| field.after.is_none()).map(|field| field.path))
        };
        // A dry run of the apply would keep the inherited fields that the real one removes.
        let seen = dropped(&stored);
        let mut unseen = dropped(&json!({"metadata": {"managedFields": entries}}));
        unseen.retain(|path| !seen.contains(path));
        self.set_entries(body, &stored, entries, unseen).await
    }

    /// Takes the fields that `body` sets from their other managers.
    pub async fn take_fields(&self, body: &mut Value) -> Result<()> {
        let trial = self.place.json(&self.apply(body, true).await?)?;
        match ManagedFields::of(&trial).with_sole_owner(self.manager) {
            Some(entries) => self.set_entries(body, &trial, entries, Vec::new()).await,
            None => Ok(()),
        }
    }

    /// After a 422: clears what the body clashes with, or gives the `refusal` back.
    pub async fn repair(&self, body: &mut Value, refusal: Error) -> Result<()> {
        let Error::Api(refused) = &refusal else { return Err(refusal) };
        let stored = self.read(body).await?;
        let mut operations = repair::operations(refused.status(), &stored, body, self.manager);
        if operations.is_empty() {
            return Err(refusal);
        }
        operations.extend(IDENTITY.map(|field| {
            json!({"op": "replace", "path": format!("/metadata/{field}"), "value": stored["metadata"][field]})
        }));
        match self.sender.json_patch(self.place, &as_manager(self.manager), &operations).await {
            Err(error) if error.has_code(422) => return Err(refusal),
            answer => self.move_on(body, &answer?)?,
        }
        tracing::info!(
            "removed from {} {} what stood against the apply: {refusal}",
            self.place.served.kind,
            self.place.key
        );
        // The patch has made a second entry, which shares the fields that it set.
        self.take_fields(body).await
    }
}
