//! The fields that a body sets to `false`, `0`, `""`, `[]`, `{}` or null. No I/O.
//!
//! The server often stores no such value, so the digest of our fields is the same whether one of them is as we want it
//! or someone has taken it. Only the object's values tell.

use serde_json::Value;

use super::body::is_blank;
use crate::{
    object::{hash, managed::counterpart},
    values::served::Served,
};

fn has_blank(value: &Value) -> bool {
    match value {
        _ if is_blank(value) => true,
        Value::Array(items) => items.iter().any(has_blank),
        Value::Object(fields) => fields.values().any(has_blank),
        _ => false,
    }
}

/// A hash of what the object holds wherever `body` is blank. `None` if it is so nowhere, and `object` is then not called.
pub(super) fn values_in(object: impl FnOnce() -> Value, body: &Value, served: &Served) -> Option<u64> {
    // The server stores blank labels and annotations, and ignores a status that has a subresource.
    let counts = |name: &str| name != "metadata" && !(name == "status" && served.has_status);
    let parts =
        Vec::from_iter(body.as_object()?.iter().filter(|(name, part)| counts(name) && has_blank(part)));
    let object = (!parts.is_empty()).then(object)?;
    Some(sum(parts.into_iter().map(|(name, part)| hash(&(name, hash_below(part, &object[name]))))))
}

/// Whether `after` lacks a map that `body` has emptied. The server then removes it, and sets it only at a second apply.
pub(super) fn has_lost_a_map(body: &Value, before: &Value, after: &Value) -> bool {
    match body {
        Value::Object(fields) if fields.is_empty() => {
            before.as_object().is_some_and(|old| !old.is_empty()) && after.is_null()
        }
        Value::Object(fields) => {
            fields.iter().any(|(name, field)| has_lost_a_map(field, &before[name], &after[name]))
        }
        Value::Array(items) => items.iter().enumerate().any(|(position, item)| {
            let [before, after] =
                [before, after].map(|list| counterpart(list, item).unwrap_or(&list[position]));
            has_lost_a_map(item, before, after)
        }),
        _ => false,
    }
}

pub(super) fn has_empty_map(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty() || fields.values().any(has_empty_map),
        Value::Array(items) => items.iter().any(has_empty_map),
        _ => false,
    }
}

/// The order of a body's fields is chance.
fn sum(hashes: impl Iterator<Item = u64>) -> u64 {
    hashes.fold(0, u64::wrapping_add)
}

fn hash_below(wanted: &Value, stored: &Value) -> u64 {
    match wanted {
        _ if is_blank(wanted) => hash(stored),
        Value::Object(fields) => sum(fields
            .iter()
            .filter(|(_, field)| has_blank(field))
            .map(|(name, field)| hash(&(name, hash_below(field, &stored[name]))))),
        // We do not know a list's keys, so each stored item that could be ours counts.
        Value::Array(items) => sum(items.iter().filter(|item| has_blank(item)).map(|item| {
            let name = item.get("name").filter(|name| !is_blank(name));
            let all = stored.as_array().into_iter().flatten();
            let candidates = all.filter(|other| name.is_none_or(|name| other["name"] == *name));
            hash(&(name, Vec::from_iter(candidates.map(|other| hash_below(item, other)))))
        })),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_change_where_the_body_is_blank_shows() {
        let served = Served { has_status: true, ..Served::default() };
        let body = json!({
            "metadata": {"labels": {}}, "status": {},
            "spec": {"on": false, "size": 1, "named": [{"name": "a", "n": 0}], "ports": [{"port": 1, "host": ""}]},
        });
        let left = json!({"size": 1, "named": [{"name": "a"}], "ports": [{"port": 2}, {"port": 1}]});
        let after = |field: &str, value: Value| {
            let mut object = json!({"spec": left});
            *field.split('.').fold(&mut object, |parent, name| &mut parent[name]) = value;
            values_in(|| object, &body, &served)
        };
        for (field, value, shows) in [
            ("spec.on", json!(true), true),
            ("spec.named", json!([{"name": "a", "n": 1}]), true),
            ("spec.named", json!([{"name": "sidecar", "n": 1}, {"name": "a"}]), false),
            ("spec.ports", json!([{"port": 2}, {"port": 1, "host": "h"}]), true),
            ("spec.size", json!(2), false),
            ("spec.theirs", json!(true), false),
            ("metadata.labels", json!({"a": "b"}), false),
            ("status", json!({"ready": true}), false),
        ] {
            assert_eq!(after(field, value.clone()) != after("spec", left.clone()), shows, "{field}: {value}");
        }
        assert_eq!(values_in(|| unreachable!(), &json!({"spec": {"size": 1}, "status": {}}), &served), None);
    }
}
