//! Writes to an object that the plan has created or deleted, which the server therefore cannot simply try.

use http::{Method, StatusCode};
use kube::Error;
use serde_json::{Value, json};

use super::{
    rehearsal::{Rehearsal, check_preconditions, refusal, success},
    shadow::Shadow,
    target::{Sort, Target},
    write::Write,
};
use crate::{base::random, values::error::Result};

impl Rehearsal {
    pub(super) async fn write_to_planned(
        &self,
        write: &Write,
        mut shadow: Shadow,
    ) -> Result<(Shadow, StatusCode, Value), Error> {
        let target = &write.target;
        let mut code = StatusCode::OK;
        match (shadow.planned.clone(), write.removal()) {
            (None, _) if !write.can_create() => return Err(refusal(404, "NotFound", target)),
            (None, _) if write.precondition("uid").is_some() => return Err(refusal(409, "Conflict", target)),
            (None, _) => {
                shadow.take(&json!({}), &self.as_created(write).await?, write);
                code = StatusCode::CREATED;
            }
            (Some(planned), Some(how)) => {
                check_preconditions(write, &planned)?;
                shadow.remove(how);
                return Ok((shadow, code, success().1));
            }
            (Some(_), None) if write.method() == Method::POST => {
                return Err(refusal(409, "AlreadyExists", target));
            }
            (Some(planned), None) if target.sort() == Sort::Scale => {
                check_preconditions(write, &planned)?;
                let scale = shadow.scale(&write.body);
                return Ok((shadow, code, scale));
            }
            (Some(planned), None) if write.applier().is_some() => {
                check_preconditions(write, &planned)?;
                // Anyone else applies only some fields, which make no valid object.
                let answer =
                    if shadow.is_made_by(write) { self.as_created(write).await? } else { write.new_object() };
                shadow.take(&json!({}), &answer, write);
            }
            (Some(mut planned), None) => {
                check_preconditions(write, &planned)?;
                match serde_json::from_value::<json_patch::Patch>(write.body.clone()) {
                    Ok(patch) => json_patch::patch(&mut planned, &patch)
                        .map_err(|_| refusal(422, "Invalid", target))?,
                    Err(_) => json_patch::merge(&mut planned, &write.body),
                }
                shadow.has_status_write |= target.subresource == "status";
                shadow.set(planned);
            }
        }
        let answer = shadow.planned.clone().unwrap_or_default();
        Ok((shadow, code, answer))
    }

    /// What the server would make of the body if the name were free.
    async fn as_created(&self, write: &Write) -> Result<Value, Error> {
        let mut object = write.new_object();
        match self.ask(write.dry_create(&object)).await {
            // The name is checked last, so the body is valid.
            Err(Error::Api(status)) if status.is_already_exists() => {}
            Err(error) if self.is_for_planned_namespace(&error, &write.target).await => {
                return Ok(as_sent(write));
            }
            answer => return Ok(answer?.1),
        }
        // Under another name the server shows its defaults. Some kinds allow no other.
        let stand_in = format!("plan-{:016x}", random::number(..));
        json_patch::merge(&mut object, &json!({"metadata": {"name": stand_in}}));
        let answer = self.ask(write.dry_create(&object)).await.ok();
        let renamed = answer.map(|(_, answer)| answer.to_string().replace(&stand_in, &write.target.name));
        Ok(renamed.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_else(|| as_sent(write)))
    }

    pub(super) async fn is_for_planned_namespace(&self, error: &Error, target: &Target) -> bool {
        let Error::Api(status) = error else { return false };
        status.is_not_found()
            && !target.namespace.is_empty()
            && status.details.as_ref().is_some_and(|details| details.kind == "namespaces")
            && self.planned(&format!("/api/v1/namespaces/{}", target.namespace)).await.flatten().is_some()
    }
}

/// A new object that the server could not try.
pub(super) fn as_sent(write: &Write) -> Value {
    let mut object = write.new_object();
    let target = &write.target;
    let namespace = Some(&target.namespace).filter(|namespace| !namespace.is_empty());
    let uid = format!("planned-{:x}", random::number(..));
    json_patch::merge(
        &mut object,
        &json!({"metadata": {"namespace": namespace, "name": target.name, "uid": uid}}),
    );
    object
}
