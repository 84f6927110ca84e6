//! The fields in which two states of an object differ.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::text::{cut, one_line};

/// The server's bookkeeping, and what says which object it is.
const IGNORED: [&str; 9] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.name",
    "metadata.namespace",
    "metadata.resourceVersion",
    "metadata.uid",
];
const MAX_PATHS: usize = 16;
const MAX_PATH_BYTES: usize = 200;
/// Ends a list of paths that is past its limit.
const MORE: &str = "...";

pub(crate) struct FieldDifference<'a> {
    /// As in `spec.containers[web].image`.
    pub path: String,
    pub before: Option<&'a Value>,
    pub after: Option<&'a Value>,
}

/// A list's items with what tells them apart, if something does: their `name`, or else their `type`.
pub(crate) fn named_items(items: &[Value]) -> Option<Vec<(String, &Value)>> {
    let by = |fields: &[&str]| {
        let name = |item: &Value| {
            item[fields[0]]
                .is_string()
                .then(|| Vec::from_iter(fields.iter().filter_map(|field| item[field].as_str())).join(" "))
        };
        let named: Vec<_> = items.iter().map(|item| Some((name(item)?, item))).collect::<Option<_>>()?;
        let distinct = BTreeMap::from_iter(named.iter().map(|(name, _)| (name, ()))).len();
        (distinct == named.len()).then_some(named)
    };
    // The last is for `managedFields`.
    by(&["name"])
        .or_else(|| by(&["type"]))
        .or_else(|| by(&["manager", "operation", "subresource", "apiVersion"]))
}

/// From a map to one of its fields.
pub(crate) fn step(name: &str) -> String {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_plain { [".", name].concat() } else { ["[", name, "]"].concat() }
}

/// `path` is made of steps.
pub(crate) fn is_ignored(path: &str) -> bool {
    IGNORED.contains(&path.trim_start_matches('.'))
}

/// The parts of a map or a list, each with its step in a path. `None` for what is shown whole.
fn parts(value: &Value) -> Option<Vec<(String, &Value)>> {
    match value {
        Value::Object(fields) => Some(fields.iter().map(|(name, field)| (step(name), field)).collect()),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            let numbered = || items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect();
            let items = named_items(items).unwrap_or_else(numbered);
            Some(items.into_iter().map(|(name, item)| (format!("[{name}]"), item)).collect())
        }
        _ => None,
    }
}

fn compare<'a>(
    path: &str,
    before: Option<&'a Value>,
    after: Option<&'a Value>,
    found: &mut Vec<FieldDifference<'a>>,
) {
    if before == after || is_ignored(path) {
        return;
    }
    let parts_of = |side: Option<&'a Value>| side.map_or(Some(Vec::new()), parts);
    let is_alike = before.zip(after).is_none_or(|(before, after)| before.is_array() == after.is_array());
    if let Some((old, new)) = parts_of(before).zip(parts_of(after)).filter(|_| is_alike) {
        let mut pairs = BTreeMap::<&str, [Option<&Value>; 2]>::new();
        for (side, parts) in [&old, &new].into_iter().enumerate() {
            parts.iter().for_each(|(step, part)| pairs.entry(step).or_default()[side] = Some(part));
        }
        let common = |parts: &[(String, &Value)]| {
            let steps = parts.iter().map(|(step, _)| step.clone());
            Vec::from_iter(steps.filter(|step| pairs[step.as_str()].iter().all(Option::is_some)))
        };
        let is_reordered = before.is_some_and(Value::is_array) && common(&old) != common(&new);
        if !pairs.is_empty() && !is_reordered {
            for (step, [before, after]) in pairs {
                compare(&format!("{path}{step}"), before, after, found);
            }
            return;
        }
    }
    found.push(FieldDifference { path: one_line(path.trim_start_matches('.')), before, after });
}

/// Each innermost field that differs, sorted. A list of plain values counts as one, and so does one in another order.
pub(crate) fn differences<'a>(
    before: Option<&'a Value>,
    after: Option<&'a Value>,
) -> Vec<FieldDifference<'a>> {
    let mut found = Vec::new();
    compare("", before, after, &mut found);
    found
}

/// The merge patch that makes `after` of `before`.
pub(crate) fn merge_patch(before: &Value, after: &Value) -> Value {
    let (Some(old), Some(new)) = (before.as_object(), after.as_object()) else { return after.clone() };
    let removed = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Value::Null));
    let changed = new.iter().filter(|(name, field)| old.get(*name) != Some(field));
    Value::Object(
        removed
            .chain(changed.map(|(name, field)| (name.clone(), merge_patch(&before[name], field))))
            .collect(),
    )
}

/// Adds to a list of paths, within its limit.
pub(crate) fn add_paths(paths: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    for path in more.into_iter().map(|path| cut(path, MAX_PATH_BYTES)) {
        if paths.last().is_some_and(|last| last == MORE) {
            return;
        }
        if !paths.contains(&path) {
            paths.push(if paths.len() < MAX_PATHS { path } else { MORE.into() });
        }
    }
}

/// Adds the paths of the [`differences`] of the field at `path`, which is made of steps.
pub(crate) fn add_changed_paths(
    paths: &mut Vec<String>,
    path: &str,
    before: Option<&Value>,
    after: Option<&Value>,
) {
    let mut found = Vec::new();
    compare(path, before, after, &mut found);
    add_paths(paths, found.into_iter().map(|field| field.path));
}

#[cfg(test)]
pub(crate) fn changed_paths(before: &Value, after: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    add_changed_paths(&mut paths, "", Some(before), Some(after));
    paths
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_name_the_innermost_fields() {
        let (p, q) = (json!({"name": "p", "n": 1}), json!({"name": "q", "n": 2}));
        for (before, after, expected) in [
            (
                json!({"metadata": {"resourceVersion": "1"}}),
                json!({"metadata": {"resourceVersion": "2"}}),
                &[][..],
            ),
            (json!({}), json!({"a": {"x.io/y": 1, "z\n": {}}}), &["a[x.io/y]", "a[z ]"]),
            (json!({"a": [p]}), json!({"a": [q, p]}), &["a[q].n", "a[q].name"]),
            (json!({"a": [p, q]}), json!({"a": [q, p]}), &["a"]),
            (json!({"a": [{"type": "Ready", "n": 1}]}), json!({"a": [{"type": "Ready"}]}), &["a[Ready].n"]),
            (json!({"a": [p, p]}), json!({"a": [p, {"name": "p", "n": 3}]}), &["a[1].n"]),
            (json!({"a": ["x"]}), json!({"a": ["x", "y"]}), &["a"]),
            (json!({"a": []}), json!({"a": {}}), &["a"]),
            (json!({"a": null}), json!({}), &["a"]),
        ] {
            assert_eq!(changed_paths(&before, &after), expected, "{before} to {after}");
        }
    }

    #[test]
    fn paths_are_limited_in_number_and_length() {
        let many = Value::from_iter((0..40).map(|number| (format!("{number:02}{}", "x".repeat(900)), 1)));
        let paths = changed_paths(&json!({}), &many);
        assert_eq!((paths.len(), paths[0].len(), paths[MAX_PATHS].as_str()), (17, 200, "..."));
    }
}
