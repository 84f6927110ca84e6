//! Writes the status that a pass has drafted, in one request.
//!
//! A manager's apply erases whatever it applied before and leaves out now. So fields and conditions
//! that the pass did not set are sent again, and `managedFields` tells which those are.

use kube::api::PatchParams;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Scope,
    desired::json_object,
    draft::{CONDITIONS, Draft, conditions, fields},
    fields::{applied_by, extract, is_subset},
    request::Place,
};
use crate::{
    Condition, Error,
    memory::{Receipt, SharedMemory},
    values::error::Result,
};

/// What this manager has to send again so that nothing is lost.
fn to_carry(object: &Value, manager: &str) -> Value {
    let mut ours =
        applied_by(object, manager, "status").map_or(json!({}), |set| extract(object, set)["status"].take());
    // Without `x-kubernetes-list-type: map`, the list is one value, and holds the others' conditions too.
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    let mut sets = entries.filter_map(|entry| entry["fieldsV1"]["f:status"]["f:conditions"].as_object());
    if !sets.any(|set| set.keys().any(|step| step.starts_with("k:")))
        && !conditions(&object["status"]).is_empty()
    {
        ours = Value::Object(fields(&ours));
        ours[CONDITIONS] = object["status"][CONDITIONS].clone();
    }
    ours
}

pub fn set_condition(scope: &Scope, condition: &Condition) {
    let condition = scope.object().and_then(|object| condition.to_json(object.generation()));
    scope.ledger.lock().status.set_condition(condition);
}

pub fn set_fields(scope: &Scope, status: &impl Serialize) {
    let status = scope.object().and_then(|_| json_object("status", status)).map(Value::Object);
    scope.ledger.lock().status.set_fields(status);
}

/// Ends the holding back of events, also when the write is cancelled.
struct Sending<'a>(&'a SharedMemory);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.0.lock().own_write.abandon();
    }
}

/// Writes the status, if that would change it. True if someone else has changed the object meanwhile
/// and the event was held back.
pub async fn write(scope: &Scope) -> Result<bool> {
    let mut draft = std::mem::take(&mut scope.ledger.lock().status);
    let malformed = draft.error.take();
    let is_empty = draft.fields.is_none() && draft.conditions.is_empty();
    let written = if is_empty { Ok(false) } else { Box::pin(send(scope, draft)).await };
    malformed.map_or(written, Err)
}

async fn send(scope: &Scope, draft: Draft) -> Result<bool> {
    let (subject, sent) = (scope.subject()?, (&draft.fields, &draft.conditions));
    let mut object = subject.latest.lock().await;
    if scope.memory.lock().status == Some(Receipt::new(&sent, &object)) {
        return Ok(false);
    }
    let place = Place::find(&subject.handle, object.key())?;
    if !place.served.has_status {
        return Err(Error::invalid(
            "status",
            &format!("{:?}", *object),
            "its kind has no status subresource",
        ));
    }
    let mut changed_meanwhile = false;
    if let Some(status) = plan(scope, &draft, &place, &object).await? {
        // The server ignores a UID here; without the resourceVersion, a namesake could get this status.
        let metadata = json!({"name": object.name(), "resourceVersion": object.resource_version()});
        let body = json!({"apiVersion": place.served.api_version(), "kind": place.served.kind, "metadata": metadata, "status": status});
        let params = PatchParams::apply(&scope.writer.field_manager).force();
        scope.memory.lock().own_write.begin(object.version_number());
        let _sending = Sending(&scope.memory);
        match scope.requests().patch_status(&place, &params, &body).await {
            Err(error) if error.is_object_gone() => {
                return Err(Error::conflict(place.doing("write the status of")));
            }
            answer => *object = place.wrote(&answer?)?,
        }
        changed_meanwhile = scope.memory.lock().own_write.stored(object.version_number());
    }
    scope.memory.lock().status = Some(Receipt::new(&sent, &object));
    Ok(changed_meanwhile)
}

/// The status to apply, or `None` if it is stored already.
async fn plan(
    scope: &Scope,
    draft: &Draft,
    place: &Place,
    object: &crate::object::Record,
) -> Result<Option<Value>> {
    #[derive(Deserialize)]
    struct WithStatus {
        #[serde(default)]
        status: Value,
    }
    // The cache has no `managedFields`. It is enough when nothing changes, or when the draft covers the whole status.
    if !place.metadata_only {
        let cached = object.parse::<WithStatus>()?.status;
        let (alone, with_all) = (draft.over(&cached, &Value::Null), draft.over(&cached, &cached));
        if with_all == cached {
            return Ok(None);
        }
        let nothing_to_carry =
            conditions(&alone).len() == conditions(&with_all).len() && fields(&alone) == fields(&with_all);
        if nothing_to_carry && !is_subset(&alone, &cached) {
            return Ok(Some(alone));
        }
    }
    let Some(body) = scope.requests().get(place).await? else { return Ok(None) };
    let stored = place.json(&body)?;
    if stored["metadata"]["resourceVersion"] != object.resource_version() {
        return Err(Error::conflict(place.doing("write the status of")));
    }
    let carried = to_carry(&stored, &scope.writer.field_manager);
    Ok(Some(draft.over(&stored["status"], &carried)).filter(|status| *status != carried))
}
