//! A field of an object, as users name it.

use std::fmt;

use serde_json::Value;

use super::error::{Error, Result};

const MAX_BYTES: usize = 1024;

/// As in `spec.containers[web].image` or `metadata.labels[example.com/tier]`. In a list, a step is an item's `name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FieldPath(pub Vec<String>);

/// Where in a list the item called `name` is.
fn position(items: &[Value], name: &str) -> Option<usize> {
    items.iter().position(|item| item["name"] == name)
}

/// One step down.
pub(crate) fn below<'a>(value: &'a Value, step: &str) -> Option<&'a Value> {
    match value {
        Value::Array(items) => items.get(position(items, step)?),
        fields => fields.get(step),
    }
}

fn below_mut<'a>(value: &'a mut Value, step: &String) -> Option<&'a mut Value> {
    match value {
        Value::Array(items) => position(items, step).map(|at| &mut items[at]),
        fields => fields.get_mut(step),
    }
}

impl FieldPath {
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = || Error::invalid("field", text, "write it as in spec.containers[web].image");
        if text.len() > MAX_BYTES {
            return Err(Error::invalid("field", text, format!("it is longer than {MAX_BYTES} bytes")));
        }
        // kubectl and the server's messages put a dot in front.
        let (whole, mut steps) = (format!(".{}", text.trim().trim_start_matches('.')), Vec::new());
        let mut rest = whole.as_str();
        while !rest.is_empty() {
            let step;
            (step, rest) = match rest.split_at_checked(1).ok_or_else(malformed)? {
                (".", name) => name.split_at(name.find(['.', '[', ']']).unwrap_or(name.len())),
                ("[", key) => key.split_once(']').ok_or_else(malformed)?,
                _ => return Err(malformed()),
            };
            steps.push(Some(step.trim()).filter(|step| !step.is_empty()).ok_or_else(malformed)?.to_owned());
        }
        Ok(Self(steps))
    }

    pub fn get<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(object, |value, step| below(value, step))
    }

    /// Replaces the field, or with `None` removes it. It does nothing if `object` lacks the field.
    pub fn replace(&self, object: &mut Value, new: Option<&Value>) {
        let Some((last, parents)) = self.0.split_last() else { return };
        match (parents.iter().try_fold(object, below_mut), new) {
            (Some(parent), Some(new)) => {
                below_mut(parent, last).into_iter().for_each(|old| old.clone_from(new))
            }
            (Some(Value::Array(items)), None) => items.retain(|item| item["name"] != *last),
            (Some(Value::Object(fields)), None) => drop(fields.remove(last)),
            _ => {}
        }
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_follow_fields_keys_and_named_items() {
        let object = json!({"a": {"x.io/y": 1, "list": [{"name": "p"}, {"name": "q", "n": 2}]}});
        for (text, found) in [(" .a[x.io/y] ", Some(1)), ("a.list[ q ].n", Some(2)), ("a.list[p].n", None)] {
            assert_eq!(FieldPath::parse(text).unwrap().get(&object).and_then(Value::as_i64), found);
        }
        for text in ["", ".", "a..b", "a.", "a[b", "a[]", "a]b", "a[b]c", "a[b]é", &"a.".repeat(600)] {
            assert!(FieldPath::parse(text).is_err(), "{text}");
        }
    }
}
