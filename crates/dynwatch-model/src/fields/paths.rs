//! The fields of an object that can have a manager, each named by a path.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use crate::schema::Schema;

/// The steps of `fieldsV1`, such as `f:spec` and `f:size`, each followed by [`END`]. What lies below a path begins with it.
pub type Path = String;
pub type Set = BTreeSet<Path>;

const END: char = '\0';
const MANAGED_METADATA: [&str; 5] =
    ["annotations", "finalizers", "generateName", "labels", "ownerReferences"];

pub struct Field<'a> {
    pub value: &'a Value,
    /// Its parts are fields too, and it has no value of its own.
    pub is_granular: bool,
    /// It is a field of a struct, and not a map's key or a list's item. Who holds something in it then holds it too.
    pub is_declared: bool,
}

impl Field<'_> {
    pub fn own_value(&self) -> Option<&Value> {
        (!self.is_granular).then_some(self.value)
    }

    /// Whether an apply that sends it has it in its entry.
    pub fn is_claimed_by_apply(&self) -> bool {
        !self.is_granular || !self.is_declared || self.value.as_object().is_some_and(Map::is_empty)
    }

    pub fn is_held_by(&self, path: &Path, set: &Set) -> bool {
        let first_below = set.range::<Path, _>(path..).next();
        first_below.is_some_and(|held| held == path || (self.is_declared && held.starts_with(path)))
    }
}

pub type Fields<'a> = BTreeMap<Path, Field<'a>>;

fn add<'a>(path: Path, schema: &Schema, value: &'a Value, is_declared: bool, all: &mut Fields<'a>) {
    let is_granular = schema.is_granular(value);
    match value {
        Value::Object(fields) if is_granular => {
            fields.iter().for_each(|field| add_field(&path, schema, field, all))
        }
        Value::Array(items) if is_granular => {
            for item in items {
                add(format!("{path}{}{END}", schema.item_step(item)), schema.item(), item, false, all);
            }
        }
        _ => {}
    }
    all.insert(path, Field { value, is_granular, is_declared });
}

fn add_field<'a>(path: &str, schema: &Schema, (name, field): (&String, &'a Value), all: &mut Fields<'a>) {
    add([path, "f:", name, "\0"].concat(), schema.field(name), field, schema.declares(name), all);
}

pub fn flatten<'a>(schema: &Schema, object: &'a Value) -> Fields<'a> {
    let mut all = Fields::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        match name.as_str() {
            "apiVersion" | "kind" => {}
            "metadata" => {
                let present = value.as_object().into_iter().flatten();
                for field in present.filter(|(name, _)| MANAGED_METADATA.contains(&name.as_str())) {
                    add_field("f:metadata\0", schema.field(name), field, &mut all);
                }
            }
            _ => add_field("", schema, (name, value), &mut all),
        }
    }
    all
}

/// What holds the field at `path`, with its schema and the last step.
fn parent<'a, 'p>(
    schema: &'a Schema,
    value: &'a mut Value,
    path: &'p str,
) -> Option<(&'a Schema, &'a mut Value, &'p str)> {
    let (step, rest) = path.split_once(END)?;
    match (value, step.strip_prefix("f:")) {
        (value, _) if rest.is_empty() => Some((schema, value, step)),
        (Value::Array(items), None) => {
            parent(schema.item(), items.iter_mut().find(|item| schema.item_step(item) == step)?, rest)
        }
        (Value::Object(fields), Some(name)) => parent(schema.field(name), fields.get_mut(name)?, rest),
        _ => None,
    }
}

pub fn remove(schema: &Schema, object: &mut Value, path: &str) {
    match parent(schema, object, path) {
        Some((schema, Value::Array(items), step)) => items.retain(|item| schema.item_step(item) != step),
        Some((_, Value::Object(fields), step)) => {
            drop(step.strip_prefix("f:").and_then(|name| fields.remove(name)))
        }
        _ => {}
    }
}

/// A real server leaves null where an apply has removed the last part of a map or a list.
pub fn null_emptied_parent(schema: &Schema, object: &mut Value, path: &str) {
    let emptied =
        parent(schema, object, path).filter(|(_, value, _)| **value == json!({}) || **value == json!([]));
    if let Some((_, value, _)) = emptied {
        *value = Value::Null;
    }
}

/// As in `.spec.size`.
pub fn show(path: &str) -> String {
    let step = |step: &str| match step.split_at_checked(2) {
        Some(("f:", name)) => format!(".{name}"),
        other => format!("[{}]", other.unwrap_or_default().1),
    };
    path.split_terminator(END).map(step).collect()
}

pub fn read_set(trie: &Value, path: &str, set: &mut Set) {
    for (step, below) in trie.as_object().into_iter().flatten() {
        if step == "." {
            set.insert(path.into());
        } else if below.as_object().is_some_and(Map::is_empty) {
            set.insert([path, step, "\0"].concat());
        } else {
            read_set(below, &[path, step, "\0"].concat(), set);
        }
    }
}

pub fn write_set(set: &Set) -> Value {
    let mut trie = json!({});
    let mut paths = set.iter().peekable();
    while let Some(path) = paths.next() {
        let has_more = paths.peek().is_some_and(|next| next.starts_with(path));
        *path.split_terminator(END).fold(&mut trie, |node, step| &mut node[step]) =
            if has_more { json!({".": {}}) } else { json!({}) };
    }
    trie
}
