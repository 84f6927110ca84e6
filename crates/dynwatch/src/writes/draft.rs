//! The status that a pass has set and not yet written.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value, json};

use crate::{Error, base::clock, values::error::Result};

pub(super) const CONDITIONS: &str = "conditions";

#[derive(Default)]
pub(super) struct Draft {
    pub fields: Option<Map<String, Value>>,
    pub conditions: Vec<Value>,
    /// The first malformed part. The rest is still written.
    pub error: Option<Error>,
}

pub(super) fn conditions(status: &Value) -> &[Value] {
    status[CONDITIONS].as_array().map_or(&[], Vec::as_slice)
}

fn of_same_type<'a>(conditions: &'a [Value], like: &Value) -> Option<&'a Value> {
    conditions.iter().find(|condition| condition["type"] == like["type"])
}

/// All but the conditions.
pub(super) fn fields(status: &Value) -> Map<String, Value> {
    status
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != CONDITIONS)
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

impl Draft {
    pub fn set_condition(&mut self, condition: Result<Value>) {
        match condition {
            Ok(condition) => {
                self.conditions.retain(|earlier| earlier["type"] != condition["type"]);
                self.conditions.push(condition);
            }
            Err(error) => _ = self.error.get_or_insert(error),
        }
    }

    pub fn set_fields(&mut self, status: Result<Value>) {
        match status {
            Ok(status) => {
                for condition in conditions(&status).iter().filter(|condition| condition.is_object()) {
                    if of_same_type(&self.conditions, condition).is_none() {
                        self.conditions.push(condition.clone());
                    }
                }
                self.fields = Some(fields(&status));
            }
            Err(error) => _ = self.error.get_or_insert(error),
        }
    }

    /// The status to apply, given the stored one and the part of it to carry on.
    pub fn over(&self, stored: &Value, carried: &Value) -> Value {
        let timed = |condition: &Value| {
            let unchanged = of_same_type(conditions(stored), condition)
                .filter(|before| before["status"] == condition["status"]);
            let time = unchanged
                .and_then(|before| before.get("lastTransitionTime"))
                .or(condition.get("lastTransitionTime"));
            let mut condition = condition.clone();
            condition["lastTransitionTime"] =
                time.cloned().unwrap_or_else(|| json!(Time(clock::timestamp())));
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
