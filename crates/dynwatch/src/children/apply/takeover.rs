//! Makes fields ours alone before an apply. One that another manager still shared would stay for ever once we dropped
//! it.
//!
//! Each step edits `managedFields` on condition of the body's resourceVersion, and moves that on. They go before the
//! real apply, which sets the mark, so that a crash in between loses nothing.

use kube::api::PatchParams;
use serde_json::{Value, json};

use super::{
    Initial, repair,
    succession::{Claim, Succession},
};
use crate::{
    Error,
    base::{skips::Skipped, text::some_of},
    object::{ManagedFields, managed::extract},
    request::{IDENTITY, Place, Sender, UnseenRemovals, as_manager, forced_apply, metadata_patch_of},
    values::{
        difference::{differences, merge_patch},
        error::Result,
    },
};

pub(super) struct Takeover<'a> {
    pub sender: &'a Sender,
    pub place: &'a Place,
    pub manager: &'a str,
    pub claim: Claim<'a>,
    pub initial: Option<&'a Initial>,
}

/// For each, the server may name further fields that it will not let go.
const REMOVAL_TRIES: usize = 4;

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

    /// The object with its predecessors, if it has any.
    pub async fn succession(&self, body: &Value) -> Result<Option<(Value, Succession)>> {
        if self.claim.is_void() {
            return Ok(None);
        }
        let stored = self.read(body).await?;
        Ok(Succession::of(&stored, self.claim).map(|succession| (stored, succession)))
    }

    /// Takes the fields that `body` sets from their other managers, and removes what else the predecessors have set.
    pub async fn take_fields(
        &self,
        body: &mut Value,
        mut succession: Option<(Value, Succession)>,
    ) -> Result<()> {
        let mut trial = self.place.json(&self.apply(body, true).await?)?;
        if let Some((stored, succession)) = &mut succession
            && let Some(answer) = self.remove_leftovers(stored, &trial, succession, false).await?
        {
            let after = self.place.json(&answer)?;
            let removed =
                differences(Some(stored), Some(&after)).into_iter().filter(|field| field.after.is_none());
            let removed = Vec::from_iter(removed.map(|field| field.path));
            if !removed.is_empty() {
                let (kind, key, theirs) =
                    (&self.place.served.kind, &self.place.key, succession.predecessors());
                tracing::info!(
                    "removed from {kind} {key} what only {theirs} had set: {}",
                    some_of(&removed, 16, ", ")
                );
            }
            self.move_on(body, &answer)?;
            trial = self.place.json(&self.apply(body, true).await?)?;
        }
        let fields = ManagedFields::of(&trial);
        let mut entries = fields.with_sole_owner(self.manager).unwrap_or_else(|| fields.entries.into());
        if let Some((_, succession)) = succession {
            entries = succession.released(entries);
        }
        if entries == fields.entries {
            Ok(())
        } else {
            self.set_entries(body, &trial, entries, Vec::new()).await
        }
    }

    /// One patch also makes the changes that the apply's `trial` has shown, so that a workload restarts once at most, and a
    /// plan shows it all. The metadata that say whose the object is wait for the apply. `None` if nothing is to go.
    pub async fn remove_leftovers(
        &self,
        stored: &Value,
        trial: &Value,
        succession: &mut Succession,
        dry_run: bool,
    ) -> Result<Option<Vec<u8>>> {
        let mut applied = trial.clone();
        applied["metadata"] = stored["metadata"].clone();
        for tries in 1..=REMOVAL_TRIES {
            let mut wanted = succession.without_leftovers(&applied, trial);
            self.initial.inspect(|initial| initial.restore(&mut wanted, &applied));
            if wanted == applied {
                break;
            }
            let mut patch = merge_patch(stored, &wanted);
            patch["metadata"] =
                metadata_patch_of(&stored["metadata"], patch["metadata"].take())["metadata"].take();
            let params = PatchParams { dry_run, ..as_manager(self.manager) };
            let refusal = match self.sender.merge(self.place, &params, &patch).await {
                Err(Error::Api(refusal)) if refusal.is_denied() => refusal,
                answer => return answer.map(Some),
            };
            let theirs = succession.predecessors();
            let line =
                || format!("leaving some of what {theirs} has set, since it cannot be removed: {refusal}");
            self.sender.layers.transport.skips.note(Skipped::Leftover, usize::from(!dry_run), line);
            let causes = refusal.status().details.iter().flat_map(|details| &details.causes);
            let mut fields = Vec::from_iter(causes.map(|cause| cause.field.as_str()));
            if fields.is_empty() || tries == REMOVAL_TRIES {
                fields =
                    stored.as_object().into_iter().flat_map(|all| all.keys().map(String::as_str)).collect();
            }
            fields.into_iter().for_each(|field| succession.spare(field));
        }
        Ok(None)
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
        let succession = self.succession(body).await?;
        self.take_fields(body, succession).await
    }
}
