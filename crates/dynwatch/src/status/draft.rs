//! The status that a pass has set and not yet written. No I/O and no clock.

use std::collections::BTreeSet;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Map, Value, json};

use crate::object::FieldNames;

pub(crate) const CONDITIONS: &str = "conditions";

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(crate) struct Draft {
    pub fields: Option<Map<String, Value>>,
    pub conditions: Vec<Value>,
    /// The types of the conditions to remove.
    pub removed: BTreeSet<String>,
    /// The paths of the fields that someone else has changed since the pass. That may be another replica, which has our
    /// field manager, so an apply that only left them out would erase them.
    yielded: BTreeSet<Vec<String>>,
}

pub(crate) fn conditions(status: &Value) -> &[Value] {
    status[CONDITIONS].as_array().map_or(&[], Vec::as_slice)
}

fn of_same_type<'a>(conditions: &'a [Value], like: &Value) -> Option<&'a Value> {
    conditions.iter().find(|condition| condition["type"] == like["type"])
}

/// What a condition says, without its times.
fn gist(condition: &Value) -> [&Value; 3] {
    ["status", "reason", "message"].map(|field| &condition[field])
}

fn gist_in<'a>(status: &'a Value, like: &Value) -> Option<[&'a Value; 3]> {
    of_same_type(conditions(status), like).map(gist)
}

/// All but the conditions.
pub(crate) fn fields(status: &Value) -> Map<String, Value> {
    status
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| *name != CONDITIONS)
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// Finds the fields that someone else has changed: those that are `now` neither as in one of the `known` states, nor as
/// we want them. They leave `ours`, and their paths go to `yielded`. True if `ours` had any.
fn yield_fields(
    ours: &mut Map<String, Value>,
    (known, now): (&[&Value], &Value),
    path: &[String],
    yielded: &mut BTreeSet<Vec<String>>,
) -> bool {
    let stored = now.as_object().into_iter().flat_map(Map::keys);
    let names = BTreeSet::from_iter(ours.keys().chain(stored).cloned());
    let mut had_any = false;
    for name in names.into_iter().filter(|name| !path.is_empty() || name != CONDITIONS) {
        let known = Vec::from_iter(known.iter().map(|state| &state[&name]));
        let now = &now[&name];
        let path = [path, std::slice::from_ref(&name)].concat();
        match ours.get_mut(&name) {
            field if known.contains(&now) || field.as_deref() == Some(now) => {}
            Some(Value::Object(fields)) if now.is_object() => {
                had_any |= yield_fields(fields, (&known, now), &path, yielded);
            }
            _ => {
                had_any |= ours.remove(&name).is_some();
                yielded.insert(path);
            }
        }
    }
    had_any
}

/// Copies the field at `path`, if `from` has it and `to` has the map that holds it.
fn copy_field(from: &Value, to: &mut Map<String, Value>, path: &[String]) {
    let Some((name, rest)) = path.split_first() else { return };
    match (from.get(name), to.get_mut(name)) {
        (Some(field), _) if rest.is_empty() => drop(to.insert(name.clone(), field.clone())),
        (Some(from), Some(Value::Object(to))) => copy_field(from, to, rest),
        _ => {}
    }
}

impl Draft {
    pub fn is_empty(&self) -> bool {
        self.fields.is_none() && self.conditions.is_empty() && self.removed.is_empty()
    }

    pub fn names(&self) -> FieldNames {
        self.fields.as_ref().map(|fields| FieldNames::of(fields, &|name, _| Some(name))).unwrap_or_default()
    }

    /// Whether a manager that has applied `held` has all of the fields. An empty list that has keys has no manager.
    pub fn is_held_by(&self, held: FieldNames) -> bool {
        self.fields.as_ref().filter(|fields| !fields.is_empty()).is_none_or(|fields| {
            held == self.names()
                || held == FieldNames::of(fields, &|name, field| (*field != json!([])).then_some(name))
        })
    }

    pub fn set_condition(&mut self, condition: Value) {
        self.conditions.retain(|earlier| earlier["type"] != condition["type"]);
        self.removed.retain(|type_| condition["type"] != *type_);
        self.conditions.push(condition);
    }

    pub fn remove_condition(&mut self, type_: String) {
        self.conditions.retain(|earlier| earlier["type"] != type_);
        self.removed.insert(type_);
    }

    pub fn removes(&self, condition: &Value) -> bool {
        condition["type"].as_str().is_some_and(|type_| self.removed.contains(type_))
    }

    /// Whether two statuses agree on all that the draft sets or removes.
    pub fn is_alike_in(&self, first: &Value, second: &Value) -> bool {
        let mut fields = self.fields.iter().flat_map(Map::keys);
        let mut conditions =
            self.conditions.iter().cloned().chain(self.removed.iter().map(|type_| json!({"type": type_})));
        fields.all(|name| first[name] == second[name])
            && conditions.all(|ours| gist_in(first, &ours) == gist_in(second, &ours))
    }

    pub fn set_fields(&mut self, status: &Value) {
        for condition in conditions(status).iter().filter(|condition| condition.is_object()) {
            if of_same_type(&self.conditions, condition).is_none() && !self.removes(condition) {
                self.conditions.push(condition.clone());
            }
        }
        self.fields = Some(fields(status));
    }

    /// Takes in what a later pass has set.
    pub fn extend(&mut self, later: Self) {
        if later.fields.is_some() {
            self.fields = later.fields;
            self.yielded = later.yielded;
        }
        later.removed.into_iter().for_each(|type_| self.remove_condition(type_));
        later.conditions.into_iter().for_each(|condition| self.set_condition(condition));
    }

    /// The draft alone as a status, without times.
    pub fn alone(&self) -> Value {
        let mut status = self.fields.clone().unwrap_or_default();
        status.insert(CONDITIONS.into(), self.conditions.clone().into());
        status.into()
    }

    /// Drops the fields and conditions that someone else has changed, so that the status is `now` what none of the
    /// `known` ones was. True if there were any.
    pub fn yield_to_others(&mut self, known: &[&Value], now: &Value) -> bool {
        let count = self.conditions.len() + self.removed.len();
        let is_known = |like: &Value| known.iter().any(|status| gist_in(status, like) == gist_in(now, like));
        self.conditions.retain(|ours| gist_in(now, ours) == Some(gist(ours)) || is_known(ours));
        self.removed.retain(|type_| {
            let like = json!({"type": type_});
            gist_in(now, &like).is_none() || is_known(&like)
        });
        let yields_fields = (self.fields.as_mut())
            .is_some_and(|fields| yield_fields(fields, (known, now), &[], &mut self.yielded));
        yields_fields || self.conditions.len() + self.removed.len() < count
    }

    /// What a reader would see once the draft is stored. It cannot tell which of the other fields the write will
    /// remove.
    pub fn shown_over(&self, stored: &Value, now: Timestamp) -> Value {
        let mut status = fields(stored);
        status.extend(self.over(stored, stored, now).as_object().cloned().unwrap_or_default());
        status.into()
    }

    /// The status to apply, given the stored one and the part of it to carry on.
    pub fn over(&self, stored: &Value, carried: &Value, now: Timestamp) -> Value {
        let timed = |condition: &Value| {
            let unchanged = of_same_type(conditions(stored), condition)
                .filter(|before| before["status"] == condition["status"]);
            let time = unchanged
                .and_then(|before| before.get("lastTransitionTime"))
                .or(condition.get("lastTransitionTime"));
            let mut condition = condition.clone();
            condition["lastTransitionTime"] = time.cloned().unwrap_or_else(|| json!(Time(now)));
            condition
        };
        let kept = conditions(stored).iter().filter(|before| !self.removes(before)).filter_map(|before| {
            of_same_type(&self.conditions, before)
                .map(timed)
                .or_else(|| of_same_type(conditions(carried), before).cloned())
        });
        let added =
            self.conditions.iter().filter(|condition| of_same_type(conditions(stored), condition).is_none());
        let all: Vec<Value> = kept.chain(added.map(timed)).collect();
        let mut status = self.fields.clone().unwrap_or_else(|| fields(carried));
        self.yielded.iter().for_each(|path| copy_field(carried, &mut status, path));
        status.extend((!all.is_empty()).then(|| (CONDITIONS.into(), all.into())));
        status.into()
    }
}
