//! Server-side apply and `managedFields`, for objects without a schema: maps merge by key, and lists are one value.
//! Only finalizers and owner references merge item by item.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::{items, text};

/// The steps of `fieldsV1`, such as `f:spec` and `f:size`.
type Path = Vec<String>;
type Set = BTreeSet<Path>;

const MANAGED_METADATA: [&str; 4] = ["annotations", "finalizers", "labels", "ownerReferences"];
/// This map is one value, as a selector of a built-in kind is.
const ATOMIC: &str = "selector";
/// The fields of a spec that behave as Go's `omitempty` has it in a built-in kind: they have a manager, and are not stored
/// while they hold this value.
pub fn blank_fields() -> [(&'static str, Value); 5] {
    [
        ("flag", json!(false)),
        ("count", json!(0)),
        ("text", json!("")),
        ("list", json!([])),
        (ATOMIC, json!({})),
    ]
}

pub fn drop_blank_fields(spec: &mut Value) {
    let (Some(fields), blanks) = (spec.as_object_mut(), blank_fields()) else { return };
    fields.retain(|name, field| !blanks.iter().any(|(blank, value)| name == blank && field == value));
}

fn item_step(item: &Value) -> String {
    if item.is_object() { format!("k:{}", json!({"uid": item["uid"]})) } else { format!("v:{item}") }
}

/// Every field that can have a manager. One that holds others has no value of its own.
fn flatten(object: &Value) -> BTreeMap<Path, Option<&Value>> {
    fn add<'a>(path: &mut Path, name: &str, value: &'a Value, all: &mut BTreeMap<Path, Option<&'a Value>>) {
        path.push(format!("f:{name}"));
        let mut leaf = None;
        match value {
            Value::Object(fields) if name != ATOMIC => {
                fields.iter().for_each(|(name, field)| add(path, name, field, all))
            }
            Value::Array(items) if path[0] == "f:metadata" => {
                all.extend(items.iter().map(|item| ([&path[..], &[item_step(item)]].concat(), Some(item))));
            }
            _ => leaf = Some(value),
        }
        all.insert(path.clone(), leaf);
        path.pop();
    }
    let mut all = BTreeMap::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        match name.as_str() {
            "apiVersion" | "kind" => {}
            "metadata" => {
                let present = MANAGED_METADATA.into_iter().filter_map(|name| Some((name, value.get(name)?)));
                present.for_each(|(name, field)| add(&mut vec!["f:metadata".into()], name, field, &mut all));
            }
            _ => add(&mut Vec::new(), name, value, &mut all),
        }
    }
    all
}

fn remove(value: &mut Value, path: &[String]) {
    let Some((step, rest)) = path.split_first() else { return };
    match (value, &step[2..]) {
        (Value::Array(items), _) => items.retain(|item| item_step(item) != *step),
        (Value::Object(fields), name) if rest.is_empty() => drop(fields.remove(name)),
        (Value::Object(fields), name) => {
            fields.get_mut(name).into_iter().for_each(|field| remove(field, rest))
        }
        _ => {}
    }
}

fn merge_applied(object: &mut Value, applied: &Value, in_metadata: bool) {
    match (object, applied) {
        (object @ Value::Object(_), Value::Object(fields)) => {
            for (name, field) in fields {
                if name == ATOMIC {
                    object[name] = Value::Null;
                }
                merge_applied(&mut object[name], field, in_metadata || name == "metadata");
            }
        }
        (Value::Array(items), Value::Array(applied)) if in_metadata => {
            for item in applied {
                match items.iter_mut().find(|stored| item_step(stored) == item_step(item)) {
                    Some(stored) => *stored = item.clone(),
                    None => items.push(item.clone()),
                }
            }
        }
        (object, _) => *object = applied.clone(),
    }
}

fn read_set(trie: &Value, path: &mut Path, set: &mut Set) {
    for (step, below) in trie.as_object().into_iter().flatten() {
        if step == "." {
            set.insert(path.clone());
            continue;
        }
        path.push(step.clone());
        if below.as_object().is_some_and(Map::is_empty) {
            set.insert(path.clone());
        }
        read_set(below, path, set);
        path.pop();
    }
}

fn write_set(set: &Set) -> Value {
    let (mut trie, mut paths) = (json!({}), set.iter().peekable());
    while let Some(path) = paths.next() {
        let has_more = paths.peek().is_some_and(|next| next.starts_with(path));
        *path.iter().fold(&mut trie, |node, step| &mut node[step]) =
            if has_more { json!({".": {}}) } else { json!({}) };
    }
    trie
}

/// Who writes, as the head of an entry in `managedFields`.
#[derive(Clone)]
pub struct Writer {
    pub is_update: bool,
    pub time: String,
    pub manager: String,
    pub api_version: String,
    pub subresource: String,
}

impl Writer {
    fn is(&self, other: &Self) -> bool {
        (self.is_update, &self.manager, &self.subresource)
            == (other.is_update, &other.manager, &other.subresource)
            && (!self.is_update || self.api_version == other.api_version)
    }
}

/// The entries of `managedFields`.
pub struct Managers(Vec<(Writer, Set)>);

impl Managers {
    pub fn of(object: &Value) -> Self {
        let entry = |entry: &Value| {
            let [time, manager, api_version, subresource] =
                ["time", "manager", "apiVersion", "subresource"].map(|field| text(&entry[field]).to_owned());
            let mut set = Set::new();
            read_set(&entry["fieldsV1"], &mut Vec::new(), &mut set);
            (
                Writer { is_update: entry["operation"] == "Update", time, manager, api_version, subresource },
                set,
            )
        };
        Self(items(&object["metadata"]["managedFields"]).iter().map(entry).collect())
    }

    /// Takes the writer's entry out.
    fn take(&mut self, writer: &Writer) -> Option<(Writer, Set)> {
        self.0.extract_if(.., |(other, _)| other.is(writer)).next()
    }

    /// Takes what differs between the two from its managers. Gives the fields that are new or have another value.
    fn dispossess(&mut self, old: &Value, new: &Value) -> Set {
        let (old, new) = (flatten(old), flatten(new));
        let is_changed = |path: &Path| old.get(path) != new.get(path);
        self.0.iter_mut().for_each(|(_, set)| set.retain(|path| !is_changed(path)));
        new.keys().filter(|path| is_changed(path)).cloned().collect()
    }

    /// Notes an update or a patch.
    pub fn update(&mut self, writer: Writer, old: &Value, new: &Value) {
        let changed = self.dispossess(old, new);
        if !changed.is_empty() {
            let before = self.take(&writer).into_iter().flat_map(|(_, set)| set);
            self.0.push((writer, before.chain(changed).collect()));
        }
    }

    /// Gives the object after a forced apply.
    pub fn apply(&mut self, mut writer: Writer, old: &Value, applied: &Value) -> Value {
        // The maps and lists of the metadata have a schema, so an apply holds only what is in them.
        let set = Set::from_iter(
            flatten(applied).into_keys().filter(|path| path[0] != "f:metadata" || path.len() > 2),
        );
        let (before, mut new) = (self.take(&writer), old.clone());
        merge_applied(&mut new, applied, false);
        // A map that nobody holds any more goes with all that is in it. One of the metadata is held through its items.
        let dropped = before.iter().flat_map(|(_, before)| before.difference(&set));
        for dropped in dropped.flat_map(|path| [path, &path[..path.len().min(2)]]) {
            let mut held = self.0.iter().flat_map(|(_, set)| set).chain(&set);
            if !held.any(|path| path == dropped || (path[0] == "f:metadata" && path.starts_with(dropped))) {
                remove(&mut new, dropped);
            }
        }
        self.dispossess(old, &new);
        new.get_mut("spec").into_iter().for_each(drop_blank_fields);
        if let Some((before, _)) = before.filter(|_| new == *old) {
            writer.time = before.time;
        }
        self.0.push((writer, set));
        new
    }

    pub fn store_in(mut self, object: &mut Value) {
        self.0.retain(|(_, set)| !set.is_empty());
        self.0.sort_by_cached_key(|(writer, _)| {
            let Writer { is_update, time, manager, api_version, subresource } = writer.clone();
            (is_update, time, manager, api_version, subresource)
        });
        let entry = |(writer, set): &(Writer, Set)| {
            let mut entry = json!({
                "manager": writer.manager, "operation": if writer.is_update { "Update" } else { "Apply" },
                "apiVersion": writer.api_version, "time": writer.time, "fieldsType": "FieldsV1",
            });
            entry["fieldsV1"] = write_set(set);
            if !writer.subresource.is_empty() {
                entry["subresource"] = writer.subresource.clone().into();
            }
            entry
        };
        object["metadata"]["managedFields"] = self.0.iter().map(entry).collect();
    }
}
