//! Sets some fields of an object that is not ours, and withdraws them.
//!
//! An edit is an apply with neither owner nor mark. It names the object's UID, so it never creates. Each object being
//! reconciled edits under a field manager of its own, so that two of them can edit the same object.

use kube::api::Patch;
use serde_json::{Value, json};

use super::{
    ChildWriter, body,
    decide::{Likeness, Look, Wanted},
    history::{ApplyHistory, ChildId},
    ownership::OWNERSHIP_ANNOTATIONS,
};
use crate::{
    ApplyOutcome, Error, Key,
    base::{names::check_label, skips::Skipped},
    cluster::{ErasedHandle, ErasedSource},
    loops::LoopStep,
    object::{ManagedFields, Record, managed, stable_hash},
    request::{Place, Sender, as_manager, forced_apply, metadata_patch},
    values::error::Result,
};

/// The API server's limit.
const MAX_MANAGER_BYTES: usize = 128;

/// Who edits.
pub(crate) struct Editor<'a> {
    children: ChildWriter<'a>,
    sender: &'a Sender,
    manager: String,
    /// Tells the memory of this group's edits from that of others.
    verb: String,
    /// No later pass would mend a withdrawal that has trusted an outdated cache.
    is_last_chance: bool,
}

/// By name and not by UID, so that an owner can still withdraw after a restore, or once it has been deleted.
fn manager_for(mark: &str, owner: Option<(&str, &Key)>, group: Option<&str>) -> String {
    let owner = owner.map(|(kind, key)| format!("/{kind}/{key}")).unwrap_or_default();
    // No object has a percent sign in its name.
    let group = group.map(|group| format!("%{group}")).unwrap_or_default();
    let name = format!("{}{mark}{owner}{group}", managed::EDIT_MANAGER);
    if name.len() <= MAX_MANAGER_BYTES {
        return name;
    }
    let suffix = format!("~{:016x}", stable_hash(&name));
    format!("{}{suffix}", &name[..name.floor_char_boundary(MAX_MANAGER_BYTES - suffix.len())])
}

/// The cache may be ahead of an entry from a snapshot, or from before the pass's own writes.
fn latest(place: &Place, object: &Record) -> Record {
    place.cached().filter(|cached| cached.uid() == object.uid()).unwrap_or_else(|| object.clone())
}

fn check_fields(fields: &Value, object: &Record) -> Result<()> {
    let metadata = &fields["metadata"];
    let is_other = |field, ours: &str| metadata.get(field).is_some_and(|given| given != ours);
    let reason = if !(metadata.is_object() || metadata.is_null()) {
        "its metadata is not an object"
    } else if is_other("name", object.name()) || is_other("namespace", object.namespace()) {
        "it names another object"
    } else if metadata.get("ownerReferences").is_some()
        || OWNERSHIP_ANNOTATIONS.iter().any(|name| metadata["annotations"].get(name).is_some())
    {
        "it would change whose the object is; use `adopt` for that"
    } else if fields.get("status").is_some() {
        "it has a status, which only the object's own controller writes"
    } else {
        return Ok(());
    };
    Err(Error::invalid("edit of", &format!("{object:?}"), reason))
}

impl<'a> Editor<'a> {
    /// `owner` is the kind and key of the object being reconciled, which may be gone. A world may have none.
    pub fn new(children: ChildWriter<'a>, owner: Option<(&str, &Key)>, group: Option<&str>) -> Result<Self> {
        if let Some(group) = group {
            check_label(group).map_err(|why| Error::invalid("edit group", group, format!("it {why}")))?;
        }
        let scope = children.scope;
        Ok(Self {
            children,
            sender: &scope.sender,
            manager: manager_for(&scope.author.mark, owner, group),
            verb: format!("edit{}", group.unwrap_or_default()),
            is_last_chance: owner.is_some() && scope.object().ok().is_none_or(Record::is_deleting),
        })
    }

    fn check(&self, handle: &ErasedHandle, declared: &[ErasedSource], method: &str) -> Result<()> {
        self.sender.check()?;
        self.children.check_declared(handle, declared, method)
    }

    /// Has the pass run again when the object changes.
    fn follow<'b>(
        &'b self,
        handle: &ErasedHandle,
        place: &'b Place,
        object: &Record,
        verb: &str,
    ) -> Result<ApplyHistory<'b>> {
        if self.children.declared.claims_edited {
            self.children.reads.follow(handle, object)?;
        }
        Ok(ApplyHistory::resume(self.children, place, ChildId::of(object).for_write(verb)))
    }

    pub async fn edit(
        &self,
        handle: &ErasedHandle,
        object: &Record,
        fields: Value,
    ) -> Result<(Record, ApplyOutcome)> {
        self.check(handle, &self.children.declared.edited, "edits")?;
        check_fields(&fields, object)?;
        let place = Place::of(handle, object)?;
        let mut body = addressed(handle, &place, fields)?;
        body::drop_placeholders(&mut body, &place.served);
        let history = self.follow(handle, &place, object, &self.verb)?;
        let wanted = Wanted::new(&body, None, &self.manager, &place.served);
        let mut existing = latest(&place, object);
        let mut look = Look::in_cache(place.selection());
        let gone = || Error::put_off(place.doing("edit"), "it has been deleted");

        // A watch of metadata cannot tell what has become of the other fields that we have set.
        let is_unknown = existing.appliers().digest(&self.manager).is_some_and(|held| !held.is_known());
        let needs_more = (look == Look::CachedMetadata && is_unknown)
            || wanted.needs_whole_object(history.last)
            || wanted.is_from_an_earlier_process(&existing, history.last);
        if needs_more && !look.is_whole() && !wanted.is_applied(&existing, look, history.last) {
            let stored = self.sender.get_whole(&place).await?;
            existing = stored.filter(|stored| stored.uid() == object.uid()).ok_or_else(gone)?;
            look = Look::Server;
        }
        let is_needless = match history.last {
            None => confirm(&history, &wanted, &existing, look).await?,
            last => wanted.is_applied(&existing, look, last),
        };
        if is_needless {
            history.note_needless();
            return Ok((existing, ApplyOutcome::Unchanged));
        }
        let step = history.begin(&wanted, Some(&existing)).await?;
        if matches!(step, LoopStep::PutOff) {
            return Ok((existing, ApplyOutcome::Unchanged));
        }
        let answer = self.apply(&place, object, body.clone()).await?.ok_or_else(gone)?;
        history.end(step, &wanted, Some(&existing), &answer)
    }

    /// `None` if the object has gone.
    async fn apply(&self, place: &Place, object: &Record, mut body: Value) -> Result<Option<Vec<u8>>> {
        body["metadata"]["uid"] = object.uid().into();
        match self.sender.apply(place, &forced_apply(&self.manager), &body).await {
            // The server refuses a UID with 409 where there is no object, and with 422 where there is a namesake.
            Err(error) if error.is_conflict() || error.has_code(422) => {
                let stored = self.sender.get_record(place).await?;
                if stored.is_some_and(|stored| stored.uid() == object.uid()) { Err(error) } else { Ok(None) }
            }
            answer => answer.and_then(|answer| self.let_leave(place, &answer).map(|()| Some(answer))),
        }
    }

    /// A pass may take its own object out of the watch, as by a label that says "done", and still write its status.
    fn let_leave(&self, place: &Place, answer: &[u8]) -> Result<()> {
        let Some(tether) = &self.sender.tether else { return Ok(()) };
        tether.untie_if_unselected(&place.record(answer)?);
        Ok(())
    }

    pub async fn withdraw(&self, handle: &ErasedHandle, object: &Record) -> Result<()> {
        self.check(handle, &self.children.declared.edited, "edits")?;
        let Some(place) = Place::if_installed(handle, object)? else { return Ok(()) };
        let existing = match self.is_last_chance {
            true => self.sender.get_record(&place).await?,
            false => Some(latest(&place, object)),
        };
        if existing.is_none_or(|existing| existing.appliers().digest(&self.manager).is_none()) {
            return Ok(());
        }
        self.children.memory.lock().applied.remove(&ChildId::of(object).for_write(&self.verb));
        match self.apply(&place, object, addressed(handle, &place, json!({}))?).await {
            Err(refusal) if refusal.has_code(422) => self.leave_behind(handle, &place, object, refusal).await,
            answer => answer?.map_or(Ok(()), |answer| place.wrote(&answer).map(drop)),
        }
    }

    /// The object cannot do without some field, as a claim without its size. So only our metadata goes, and the other
    /// fields stay with no manager.
    async fn leave_behind(
        &self,
        handle: &ErasedHandle,
        place: &Place,
        object: &Record,
        refusal: Error,
    ) -> Result<()> {
        let Some(stored) = self.sender.get_json(place).await? else { return Ok(()) };
        let Some(ours) = ManagedFields::of(&stored).applied_by(&self.manager, "") else { return Ok(()) };
        let mut kept = managed::extract(&stored, ours);
        kept["metadata"] = json!({});
        let mut body = addressed(handle, place, kept)?;
        // These values are right for this state only.
        body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
        let Some(answer) = self.apply(place, object, body).await? else {
            return Ok(());
        };
        let left = place.json(&answer)?;
        let entries = ManagedFields::of(&left).entries.iter();
        let mut others = Vec::from_iter(entries.filter(|entry| entry["manager"] != self.manager).cloned());
        // The server takes an empty list for no change, and one empty entry for none.
        others.extend(others.is_empty().then(|| json!({})));
        let patch = metadata_patch(&place.record(&answer)?, json!({"managedFields": others}));
        place.wrote(&self.sender.merge(place, &as_manager(&self.manager), &patch).await?)?;
        let line = || format!("withdrawing from {object} leaves all but its metadata as it is: {refusal}");
        self.children.scope.skips().note(Skipped::Withdrawal, 1, line);
        Ok(())
    }

    /// By a plain patch, since an apply to `/scale` could only be withdrawn by scaling to zero.
    pub async fn scale(
        &self,
        handle: &ErasedHandle,
        object: &Record,
        replicas: i32,
    ) -> Result<(Record, ApplyOutcome)> {
        self.check(handle, &self.children.declared.scaled, "scales")?;
        let place = Place::of(handle, object)?;
        let history = self.follow(handle, &place, object, "scale")?;
        let manager = &self.children.scope.author.field_manager;
        let spec = json!({"spec": {"replicas": replicas}});
        let wanted = Wanted::new(&spec, None, manager, &place.served);
        let existing = latest(&place, object);
        if wanted.is_untouched(&existing, history.last) {
            history.note_needless();
            return Ok((existing, ApplyOutcome::Unchanged));
        }
        let gone = || Error::put_off(place.doing("scale"), "it has been deleted");
        let present = match self.sender.get_scale(&place).await {
            // That is the answer for a custom object that has no number yet, which a patch can still set.
            Err(error) if error.has_code(500) => None,
            scale => {
                let scale =
                    scale?.filter(|scale| scale["metadata"]["uid"] == object.uid()).ok_or_else(gone)?;
                Some(scale["spec"]["replicas"].as_i64().unwrap_or_default())
            }
        };
        if present == Some(replicas.into()) {
            history.note_needless();
            history.remember(&wanted, &existing, &existing);
            return Ok((existing, ApplyOutcome::Unchanged));
        }
        let step = history.begin(&wanted, Some(&existing)).await?;
        if matches!(step, LoopStep::PutOff) {
            return Ok((existing, ApplyOutcome::Unchanged));
        }
        let body = json!({"metadata": {"uid": object.uid()}, "spec": spec["spec"]});
        let scaled =
            self.sender.patch_subresource(&place, "scale", &as_manager(manager), Patch::Merge(&body)).await?;
        // The answer is a Scale, and the cache needs the object.
        let answer = self.sender.get(&place).await?.ok_or_else(gone)?;
        let (stored, outcome) = history.end(step, &wanted, Some(&existing), &answer)?;
        if stored.resource_version() != place.json(&scaled)?["metadata"]["resourceVersion"] {
            // Someone may have scaled it again, so the next pass must look.
            history.remember(&wanted, &existing, &existing);
        }
        Ok((stored, outcome))
    }
}

/// Whether an earlier process has made just this edit, which is then remembered.
async fn confirm(
    history: &ApplyHistory<'_>,
    wanted: &Wanted<'_>,
    existing: &Record,
    look: Look,
) -> Result<bool> {
    let is_made = wanted.is_applied(existing, look, None)
        || match wanted.likeness(existing) {
            Likeness::Unknown => {
                history.changes_nothing(wanted.body.clone(), wanted.manager, existing).await?
            }
            likeness => likeness == Likeness::Same,
        };
    if is_made {
        history.remember(wanted, existing, existing);
    }
    Ok(is_made)
}

fn addressed(handle: &ErasedHandle, place: &Place, mut fields: Value) -> Result<Value> {
    fields["metadata"]["name"] = place.key.name().into();
    let mut body = body::cleaned(super::Given::Partial(fields), &[])?;
    body::address(&mut body, &place.served, handle.kind().versions(), place.key.namespace())?;
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_field_managers_of_edits_never_change() {
        assert_eq!(manager_for("m/c", None, None), "dynwatch/edit/m/c");
        assert_eq!(manager_for("m/c", None, Some("g")), "dynwatch/edit/m/c%g");
        assert_eq!(manager_for("m/c", Some(("App", &Key::new("a", "b"))), None), "dynwatch/edit/m/c/App/a/b");
        assert_eq!(stable_hash("a"), 0xaf63_dc4c_8601_ec8c);
        let long = |last| {
            manager_for("m/c", Some(("App", &Key::new("a", &format!("{}{last}", "b".repeat(200))))), None)
        };
        assert_eq!((long(1).len(), long(1) == long(2)), (MAX_MANAGER_BYTES, false));
    }
}
