//! Clears what makes the server refuse an apply, though the body is valid.
//!
//! An apply is merged with the stored object, and the result can be invalid: a port that was renumbered by hand now
//! shares its name with ours, or a default no longer fits what we set. Only what the refusal names, and the body does
//! not hold, is removed. So is the rest of a part that the body has dropped, as a probe that someone has tuned. It is replaced in the same step, since the server would refuse the gap or fill it again.

use json_patch::jsonptr::PointerBuf;
use kube::core::Status;
use serde_json::{Value, json};

use crate::object::{
    ManagedFields,
    managed::{counterpart, extract, is_subset},
};

/// One place in the stored object, and the same in the body.
struct Spot<'a> {
    pointer: PointerBuf,
    stored: &'a Value,
    wanted: &'a Value,
}

impl Spot<'_> {
    fn below(&self, step: &str) -> PointerBuf {
        self.pointer.with_trailing_token(step)
    }

    fn step(self, step: &str) -> Option<Self> {
        let (stored, wanted) = match self.stored {
            Value::Array(items) => {
                // The refusal counts in the merged list. That is surely the same item only if both lists agree on it.
                let position = step.parse::<usize>().ok()?;
                let item = items.get(position)?;
                let ours = self.wanted.get(position)?;
                (item, counterpart(self.wanted, item).filter(|found| *found == ours)?)
            }
            fields => (fields.get(step)?, self.wanted.get(step)?),
        };
        Some(Self { pointer: self.below(step), stored, wanted })
    }
}

/// The operations of a JSON Patch; none if the refusal is not of that sort.
pub(super) fn operations(refusal: &Status, stored: &Value, body: &Value, manager: &str) -> Vec<Value> {
    // What another manager applies is left alone, since it would only be put back.
    let entries = ManagedFields::of(stored).entries.iter();
    let others = entries.filter(|entry| entry["operation"] == "Apply" && entry["manager"] != manager);
    let others = Vec::from_iter(others.map(|entry| extract(stored, &entry["fieldsV1"])));
    let ours =
        ManagedFields::of(stored).applied_by(manager, "").map(|set| extract(stored, set)).unwrap_or_default();
    let mut operations = Vec::new();
    for cause in refusal.details.iter().flat_map(|details| &details.causes) {
        // As in `spec.containers[0].ports[1].name`.
        let path = Vec::from_iter(cause.field.split(['.', '[', ']']).filter(|step| !step.is_empty()));
        let find = |path: &[&str]| {
            path.iter().try_fold(Spot { pointer: PointerBuf::root(), stored, wanted: body }, |spot, step| {
                spot.step(step)
            })
        };
        let fields = Vec::from_iter(path.iter().copied().filter(|step| step.parse::<usize>().is_err()));
        let is_anothers =
            |value: Option<&Value>| others.iter().any(|applied| has_at(applied, &fields, value));
        let found = match (cause.reason.as_str(), &path[..]) {
            ("FieldValueDuplicate", [list @ .., _, key]) => {
                let is_named =
                    |value: &Value| cause.message.contains(&value.to_string()) && !is_anothers(Some(value));
                find(list).map(|list| replace_twins(&list, key, is_named))
            }
            ("FieldValueForbidden" | "FieldValueInvalid", [parent @ .., field]) if !is_anothers(None) => {
                find(parent).map(|parent| drop_field(&parent, field))
            }
            _ => None,
        };
        // Never a whole top-level field, such as `data`.
        let remains = || {
            let (depth, parent) =
                (1..path.len()).rev().find_map(|depth| Some((depth, find(&path[..depth])?)))?;
            // The server calls this field of a CRD what its own code does.
            let name = if path[depth] == "webhookClientConfig" { "webhook" } else { path[depth] };
            let above = &fields[..path[..depth].iter().filter(|step| step.parse::<usize>().is_err()).count()];
            let is_ours = parent.stored[name].is_object() && has_at(&ours, &[above, &[name]].concat(), None);
            is_ours.then(|| drop_field(&parent, name))
        };
        for operation in found.filter(|found| !found.is_empty()).or_else(remains).into_iter().flatten() {
            operations.extend((!operations.contains(&operation)).then_some(operation));
        }
    }
    operations
}

/// Whether there is a field at `path`, in any item of the lists on the way, and with `value` if that is given.
fn has_at(object: &Value, path: &[&str], value: Option<&Value>) -> bool {
    match (object, path) {
        (_, []) => value.is_none_or(|value| object == value),
        (Value::Array(items), _) => items.iter().any(|item| has_at(item, path, value)),
        (_, [name, rest @ ..]) => object.get(name).is_some_and(|field| has_at(field, rest, value)),
    }
}

fn replace_twins(list: &Spot<'_>, key: &str, is_named: impl Fn(&Value) -> bool) -> Vec<Value> {
    let replace = |(position, item): (usize, &Value)| {
        let ours = list
            .wanted
            .as_array()?
            .iter()
            .find(|ours| ours.get(key).is_some_and(|value| *value == item[key]))?;
        let is_twin = is_named(&item[key]) && !is_subset(ours, item);
        is_twin.then(|| json!({"op": "replace", "path": list.below(&position.to_string()), "value": ours}))
    };
    list.stored.as_array().into_iter().flatten().enumerate().filter_map(replace).collect()
}

fn drop_field(parent: &Spot<'_>, field: &str) -> Vec<Value> {
    let Some(wanted) = parent
        .wanted
        .as_object()
        .filter(|wanted| !wanted.contains_key(field) && parent.stored.get(field).is_some())
    else {
        return Vec::new();
    };
    // What we set beside it is what it does not fit. A sibling with fields of its own is left to the apply to merge.
    let is_new = |(name, value): &(&String, &Value)| match parent.stored.get(name) {
        Some(stored) => !stored.is_object() && !stored.is_array() && stored != *value,
        None => true,
    };
    let add =
        |(name, value): (&String, &Value)| json!({"op": "add", "path": parent.below(name), "value": value});
    wanted
        .iter()
        .filter(is_new)
        .map(add)
        .chain([json!({"op": "remove", "path": parent.below(field)})])
        .collect()
}
