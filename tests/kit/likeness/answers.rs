//! Whether two objects are alike, but for the defaults that only a real server has.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

const NEVER_ALIKE: [&str; 5] =
    ["uid", "resourceVersion", "creationTimestamp", "deletionTimestamp", "managedFields"];

type Path = Vec<String>;

/// Every value by its path. A map or a list with something in it is `None`.
fn flatten(value: &Value, path: Path, all: &mut BTreeMap<Path, Option<Value>>) {
    let parts = match value {
        Value::Object(fields) => {
            Vec::from_iter(fields.iter().map(|(name, field)| (format!("f:{name}"), field)))
        }
        Value::Array(items) => {
            Vec::from_iter(items.iter().enumerate().map(|(at, item)| (format!("i:{at}"), item)))
        }
        _ => Vec::new(),
    };
    all.insert(path.clone(), parts.is_empty().then(|| value.clone()));
    parts.into_iter().for_each(|(step, part)| flatten(part, [&path[..], &[step]].concat(), all));
}

/// With the paths in each entry of `managedFields`, after a step that names the entry.
fn fields_of(object: &Value) -> BTreeMap<Path, Option<Value>> {
    fn add_held(trie: &Value, path: Path, all: &mut BTreeMap<Path, Option<Value>>) {
        let steps = trie.as_object().unwrap();
        if steps.is_empty() || steps.contains_key(".") {
            all.insert(path.clone(), Some("held".into()));
        }
        for (step, below) in steps.iter().filter(|(step, _)| *step != ".") {
            add_held(below, [&path[..], std::slice::from_ref(step)].concat(), all);
        }
    }
    let mut all = BTreeMap::new();
    // Of two entries with one head, the server reads only the later.
    let head =
        |entry: &Value| ["manager", "operation", "subresource"].map(|field| text(&entry[field])).join(" ");
    let entries = items(&object["metadata"]["managedFields"]).iter().map(|entry| (head(entry), entry));
    for (head, entry) in BTreeMap::from_iter(entries) {
        add_held(&entry["fieldsV1"], vec![head], &mut all);
    }
    // `before-first-apply` gets these too, which no client can write.
    all.retain(|path, _| !path[path.len() - 1].starts_with("f:deletion"));
    let mut object = object.clone();
    for name in NEVER_ALIKE {
        object["metadata"].get_mut(name).into_iter().for_each(|field| *field = "there".into());
    }
    flatten(&object, Vec::new(), &mut all);
    all
}

fn names(path: &Path) -> Vec<&str> {
    path.iter().filter_map(|step| step.strip_prefix("f:")).collect()
}

/// The fields that requests speak of. A real server may add others.
pub struct Sent(Option<BTreeSet<String>>);

impl Sent {
    pub fn of<'a>(bodies: impl Iterator<Item = &'a Value>) -> Self {
        let mut paths = BTreeSet::new();
        for body in bodies {
            let mut all = BTreeMap::new();
            flatten(body, Vec::new(), &mut all);
            paths.extend(
                all.iter().filter(|(_, value)| value.is_some()).map(|(path, _)| names(path).join(".")),
            );
        }
        let always = ["generation", "deletionTimestamp", "deletionGracePeriodSeconds"];
        paths.extend(always.map(|name| format!("metadata.{name}")));
        Self(Some(paths))
    }

    pub fn everything() -> Self {
        Self(None)
    }

    fn has(&self, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|paths| paths.contains(&names(path).join(".")))
    }

    pub fn differences(&self, real: &Value, in_memory: &Value) -> Vec<String> {
        let [real, in_memory] = [real, in_memory].map(fields_of);
        let differs = |path: &&Path| match (real.get(*path), in_memory.get(*path)) {
            (Some(None), Some(Some(empty))) => *empty != json!({}),
            (Some(real), None) => real.as_ref().is_some_and(|real| !real.is_null()) && self.has(path),
            (real, in_memory) => real != in_memory,
        };
        let paths = BTreeSet::from_iter(real.keys().chain(in_memory.keys()));
        let line = |path: &Path| {
            format!("{}: {:?}, and in memory {:?}", path.join(" "), real.get(path), in_memory.get(path))
        };
        paths.into_iter().filter(differs).map(line).collect()
    }
}
