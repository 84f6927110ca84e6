//! Gathers a pass's status into one write.
//!
//! A manager's apply erases whatever it applied before and leaves out now. So fields and conditions
//! that the pass did not set are sent again, and `managedFields` tells which those are.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::PatchParams;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Scope,
    desired::json_object,
    fields::{applied_by, extract, is_subset},
    request::Place,
    scope::Receipt,
};
use crate::{Condition, Error, error::Result};

const CONDITIONS: &str = "conditions";

#[derive(Default)]
pub(super) struct Draft {
    fields: Option<Map<String, Value>>,
    conditions: Vec<Value>,
    /// The first malformed part. The rest is still written.
    error: Option<Error>,
}

fn conditions(status: &Value) -> &[Value] {
    status[CONDITIONS].as_array().map_or(&[], Vec::as_slice)
}

fn of_same_type<'a>(conditions: &'a [Value], like: &Value) -> Option<&'a Value> {
    conditions.iter().find(|condition| condition["type"] == like["type"])
}

fn fields(status: &Value) -> Map<String, Value> {
    status
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != CONDITIONS)
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

impl Draft {
    /// The status to apply, given the stored one and the part of it to carry on.
    fn over(&self, stored: &Value, carried: &Value) -> Value {
        let timed = |condition: &Value| {
            let unchanged = of_same_type(conditions(stored), condition)
                .filter(|before| before["status"] == condition["status"]);
            let time = unchanged
                .and_then(|before| before.get("lastTransitionTime"))
                .or(condition.get("lastTransitionTime"));
            let mut condition = condition.clone();
            condition["lastTransitionTime"] = time.cloned().unwrap_or_else(|| json!(Time(Timestamp::now())));
            condition
        };
        let kept = conditions(stored).iter().filter_map(|before| {
            of_same_type(&self.conditions, before)
                .map(timed)
                .or_else(|| of_same_type(conditions(carried), before).cloned())
        });
        let added =
            self.conditions.iter().filter(|condition| of_same_type(conditions(stored), condition).is_none());
        let all: Vec<Value> = kept.chain(added.map(timed)).collect();
        let mut status = self.fields.clone().unwrap_or_else(|| fields(carried));
        status.extend((!all.is_empty()).then(|| (CONDITIONS.into(), all.into())));
        status.into()
    }
}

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

impl Scope {
    pub fn set_condition(&self, condition: &Condition) {
        let condition = self.object().and_then(|object| condition.to_json(object.generation()));
        let draft = &mut self.ledger.lock().status;
        match condition {
            Ok(condition) => {
                draft.conditions.retain(|earlier| earlier["type"] != condition["type"]);
                draft.conditions.push(condition);
            }
            Err(error) => _ = draft.error.get_or_insert(error),
        }
    }

    pub fn set_status(&self, status: &impl Serialize) {
        let status = self.object().and_then(|_| json_object("status", status)).map(Value::Object);
        let draft = &mut self.ledger.lock().status;
        match status {
            Ok(status) => {
                for condition in conditions(&status).iter().filter(|condition| condition.is_object()) {
                    if of_same_type(&draft.conditions, condition).is_none() {
                        draft.conditions.push(condition.clone());
                    }
                }
                draft.fields = Some(fields(&status));
            }
            Err(error) => _ = draft.error.get_or_insert(error),
        }
    }

    /// Writes the status, if that would change it. True if someone else has changed the object meanwhile
    /// and the event was held back.
    pub async fn write_status(&self) -> Result<bool> {
        let mut draft = std::mem::take(&mut self.ledger.lock().status);
        let malformed = draft.error.take();
        let is_empty = draft.fields.is_none() && draft.conditions.is_empty();
        let written = if is_empty { Ok(false) } else { Box::pin(self.send_status(draft)).await };
        malformed.map_or(written, Err)
    }

    async fn send_status(&self, draft: Draft) -> Result<bool> {
        let (subject, sent) = (self.subject()?, (&draft.fields, &draft.conditions));
        let mut object = subject.latest.lock().await;
        if self.ledger.lock().memory.status == Some(Receipt::new(&sent, &object)) {
            return Ok(false);
        }
        let place = Place::find(&subject.member, object.key())?;
        if !place.served.has_status {
            return Err(Error::invalid(
                "status",
                &format!("{:?}", *object),
                "its kind has no status subresource",
            ));
        }
        let mut changed_meanwhile = false;
        if let Some(status) = self.plan_status(&draft, &place, &object).await? {
            // The server ignores a UID here; without the resourceVersion, a namesake could get this status.
            let metadata = json!({"name": object.name(), "resourceVersion": object.resource_version()});
            let body = json!({"apiVersion": place.served.api_version(), "kind": place.served.kind, "metadata": metadata, "status": status});
            let (before, params) = (object.clone(), PatchParams::apply(&self.writer.field_manager).force());
            let sending = self.writer.own_writes.begin(&before);
            match self.requests().patch_status(&place, &params, &body).await {
                Err(error) if error.is_object_gone() => {
                    return Err(Error::conflict(place.doing("write the status of")));
                }
                answer => *object = place.wrote(&answer?)?,
            }
            changed_meanwhile = sending.end(&object);
        }
        self.ledger.lock().memory.status = Some(Receipt::new(&sent, &object));
        Ok(changed_meanwhile)
    }

    /// The status to apply, or `None` if it is stored already.
    async fn plan_status(
        &self,
        draft: &Draft,
        place: &Place,
        object: &crate::object::Record,
    ) -> Result<Option<Value>> {
        #[derive(Deserialize)]
        struct WithStatus {
            #[serde(default)]
            status: Value,
        }
        // The cache has no `managedFields`, so it serves where it does not matter who owns what.
        if !place.metadata_only {
            let cached = object.parse::<WithStatus>()?.status;
            let (alone, with_all) = (draft.over(&cached, &Value::Null), draft.over(&cached, &cached));
            if with_all == cached {
                return Ok(None);
            }
            let nothing_to_carry = conditions(&alone).len() == conditions(&with_all).len()
                && fields(&alone) == fields(&with_all);
            if nothing_to_carry && !is_subset(&alone, &cached) {
                return Ok(Some(alone));
            }
        }
        let Some(body) = self.requests().get(place).await? else { return Ok(None) };
        let stored = place.json(&body)?;
        if stored["metadata"]["resourceVersion"] != object.resource_version() {
            return Err(Error::conflict(place.doing("write the status of")));
        }
        let carried = to_carry(&stored, &self.writer.field_manager);
        Ok(Some(draft.over(&stored["status"], &carried)).filter(|status| *status != carried))
    }
}
