//! A hash of some fields and their values, from an apply's body or from the JSON of a stored object. No I/O.
//!
//! The order of a map's fields does not count, so neither side has to be sorted, or parsed into a tree.

use std::borrow::Cow;

use serde_json::Value;

use super::{
    hash,
    managed::{BODY_HASH, TEMPLATE_HASH},
    raw::{self, MAX_DEPTH},
};

/// As a set in `managedFields`, it covers all of a value.
const WHOLE: &str = "{}";

/// Stands for the fields of an apply, and their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(pub(super) u64);

/// Where a map lies in an object.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Top,
    Metadata,
    Annotations,
    Below,
}

impl Level {
    /// `None` for a field that does not count. No entry holds what names the object.
    fn of_field(self, name: &str) -> Option<Self> {
        match (self, name) {
            (Self::Top, "apiVersion" | "kind") | (Self::Metadata, "name" | "namespace") => None,
            (Self::Annotations, BODY_HASH | TEMPLATE_HASH) => None,
            (Self::Top, "metadata") => Some(Self::Metadata),
            (Self::Metadata, "annotations") => Some(Self::Annotations),
            _ => Some(Self::Below),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Hash)]
enum Part {
    Map(u64),
    List(u64),
    Text(u64),
    Other(u64),
}

fn add_field(sum: u64, (level, below): (Level, Level), name: &str, field: Part) -> u64 {
    // The server stores no empty labels.
    let is_dropped = (level == Level::Metadata || below == Level::Metadata)
        && matches!(field, Part::Map(0) | Part::List(0));
    if is_dropped { sum } else { sum.wrapping_add(hash(&(name, field))) }
}

fn add_item(before: u64, item: Part) -> u64 {
    hash(&(before, item))
}

fn of_tree(value: &Value, level: Level) -> Part {
    match value {
        Value::Object(fields) => Part::Map(fields.iter().fold(0, |sum, (name, field)| {
            level
                .of_field(name)
                .map_or(sum, |below| add_field(sum, (level, below), name, of_tree(field, below)))
        })),
        Value::Array(items) => {
            Part::List(items.iter().map(|item| of_tree(item, Level::Below)).fold(0, add_item))
        }
        Value::String(text) => Part::Text(hash(text.as_str())),
        other => Part::Other(hash(other)),
    }
}

/// `None` if it is nested too deep.
fn of_text(json: &str, set: &str, level: Level, depth: usize) -> Option<Part> {
    if !json.starts_with(['{', '[']) {
        return match raw::plain_text(json) {
            Some(text) => Some(Part::Text(hash(text))),
            None => Some(of_tree(&serde_json::from_str(json).ok()?, level)),
        };
    }
    let deeper = Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH)?;
    let mut steps = if set == WHOLE { Vec::new() } else { raw::fields(set)? };
    let is_whole = steps.is_empty();
    if let Some(fields) = raw::fields(json) {
        steps.retain(|(step, _)| step.starts_with("f:"));
        steps.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let set_of =
            |name: &str| Some(steps[steps.binary_search_by(|(step, _)| step[2..].cmp(name)).ok()?].1);
        let mut sum = 0;
        for (name, field) in &fields {
            if let Some((below, set)) =
                level.of_field(name).zip(if is_whole { Some(WHOLE) } else { set_of(name) })
            {
                sum = add_field(sum, (level, below), name, of_text(field, set, below, deeper)?);
            }
        }
        return Some(Part::Map(sum));
    }
    let selectors =
        Vec::from_iter(steps.iter().filter_map(|(step, below)| Some((Item::new(step.get(2..)?), *below))));
    let set_of = |item| {
        let item = Item::new(item);
        selectors.iter().find(|(selector, _)| selector.selects(&item)).map(|(_, below)| *below)
    };
    let mut so_far = 0;
    for item in raw::items(json)? {
        if let Some(set) = if is_whole { Some(WHOLE) } else { set_of(item) } {
            so_far = add_item(so_far, of_text(item, set, Level::Below, deeper)?);
        }
    }
    Some(Part::List(so_far))
}

/// An item of a list, or the keys or the value by which a set names one.
struct Item<'a> {
    json: &'a str,
    fields: Option<Vec<(Cow<'a, str>, &'a str)>>,
}

impl<'a> Item<'a> {
    fn new(json: &'a str) -> Self {
        Self { json, fields: raw::fields(json) }
    }

    fn selects(&self, item: &Item<'_>) -> bool {
        let Some((keys, fields)) = self.fields.as_ref().zip(item.fields.as_ref()) else {
            return raw::is_equal(self.json, item.json);
        };
        let value_of =
            |key: &str| fields.iter().find(|(name, _)| name == key).map_or("null", |(_, value)| value);
        keys.iter().all(|(key, wanted)| raw::is_equal(wanted, value_of(key)))
    }
}

impl Digest {
    /// The values are not at hand, as in a watch of metadata, or the entry is of another version.
    pub const UNKNOWN: Self = Self(0);
    /// The entry must be mended first; see [`with_inheritance`](super::ManagedFields::with_inheritance).
    pub const UNTIDY: Self = Self(1);

    pub(super) fn known(value: &impl std::hash::Hash) -> Self {
        Self(hash(value).max(2))
    }

    pub fn of(body: &Value) -> Self {
        Self::known(&of_tree(body, Level::Top))
    }

    /// Of the part of an object that a set in its `managedFields` covers.
    pub(super) fn of_part(json: &str, set: &str) -> Self {
        of_text(json, set, Level::Top, 0).map_or(Self::UNKNOWN, |part| Self::known(&part))
    }

    pub fn is_known(self) -> bool {
        self.0 >= 2
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{
        object::managed::extract,
        testing::{any_json, seeded},
    };

    /// A set that covers some of `value`.
    fn some_of(value: &Value, choices: &mut impl Iterator<Item = u8>) -> Value {
        let key = |item: &Value| match item.get("a").filter(|key| !key.is_object()) {
            Some(key) => Some(format!("k:{}", json!({"a": key}))),
            None => (!item.is_object()).then(|| format!("v:{item}")),
        };
        let steps = match value {
            _ if choices.next() == Some(0) => return json!({}),
            Value::Object(fields) => {
                Vec::from_iter(fields.iter().map(|(name, field)| (format!("f:{name}"), field)))
            }
            Value::Array(items) => Vec::from_iter(items.iter().filter_map(|item| Some((key(item)?, item)))),
            _ => return json!({}),
        };
        let chosen = steps
            .into_iter()
            .filter_map(|(step, below)| (choices.next() != Some(0)).then(|| (step, some_of(below, choices))));
        Value::from_iter(chosen.chain([(".".into(), json!({}))]))
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn text_and_tree_agree_and_another_value_has_another_digest(
            [labels, spec, other] in [any_json(), any_json(), any_json()],
            choices in prop::collection::vec(0..6u8, 0..60),
        ) {
            let object = json!({"kind": "K", "metadata": {"name": "a", "labels": labels}, "spec": spec});
            let set = some_of(&object, &mut choices.into_iter());
            prop_assert_eq!(Digest::of_part(&format!("{object:#}"), &set.to_string()), Digest::of(&extract(&object, &set)));
            let [first, second] = [&spec, &other].map(|spec| Digest::of(&json!({"spec": spec})));
            prop_assert_eq!(first == second, spec == other);
        }
    }

    #[test]
    fn what_is_nested_too_deep_has_no_digest() {
        let json = format!(r#"{{"spec":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        assert_eq!(Digest::of_part(&json, WHOLE), Digest::UNKNOWN);
    }
}
