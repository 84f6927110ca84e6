//! An object as a flat list of fields, without what differs from run to run by its nature.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use crate::target::Id;

/// The label that an unrelated edit adds.
pub(crate) const EDIT_LABEL: &str = "testkit.dynwatch/edited";
/// These follow how many writes it took, not where they led. Operators copy them, so they go at any depth.
const BOOKKEEPING: [&str; 4] = ["resourceVersion", "managedFields", "generation", EDIT_LABEL];
/// After a comma it tells that the child has replaced another. A crash between the two loses that part.
const BODY_HASH: &str = "metadata.annotations.dynwatch/body-hash";
const LONGEST_VALUE: usize = 200;

/// An object's values as JSON, by paths such as `spec.ports[http].port`.
pub(crate) type Fields = BTreeMap<String, String>;

pub(crate) fn fields(object: &Value) -> Fields {
    fn add(path: String, value: &Value, generation: &Value, all: &mut Fields) {
        match value {
            Value::Object(fields) => {
                for (name, field) in fields.iter().filter(|(name, _)| !BOOKKEEPING.contains(&name.as_str())) {
                    add(
                        if path.is_empty() { name.clone() } else { format!("{path}.{name}") },
                        field,
                        generation,
                        all,
                    );
                }
            }
            Value::Array(items) => {
                // Conditions and the like come in any order.
                let keys =
                    |key: &str| items.iter().map(|item| item[key].as_str()).collect::<Option<BTreeSet<_>>>();
                let key = ["type", "name"]
                    .into_iter()
                    .find(|key| keys(key).is_some_and(|keys| keys.len() == items.len()));
                for (position, item) in items.iter().enumerate() {
                    let step =
                        key.and_then(|key| item[key].as_str()).map_or(position.to_string(), String::from);
                    add(format!("{path}[{step}]"), item, generation, all);
                }
            }
            _ if path.ends_with(".observedGeneration") => {
                all.insert(path, if value == generation { "the latest" } else { "an earlier one" }.into());
            }
            Value::String(text) if path == BODY_HASH => {
                all.insert(path, text.split(',').take(1).collect());
            }
            Value::String(text) if text.parse::<Timestamp>().is_ok() => _ = all.insert(path, "a time".into()),
            _ => _ = all.insert(path, value.to_string()),
        }
    }
    let mut all = Fields::new();
    add(String::new(), object, &object["metadata"]["generation"], &mut all);
    all
}

/// For a report. The values of a Secret are hidden.
pub(crate) fn shown(id: &Id, path: &str, value: Option<&String>) -> String {
    match value {
        None => "missing".into(),
        Some(_) if id.resource == "secrets" && !path.starts_with("metadata.") => "a secret value".into(),
        Some(value) if value.len() > LONGEST_VALUE => {
            format!("{}…", &value[..value.floor_char_boundary(LONGEST_VALUE)])
        }
        Some(value) => value.clone(),
    }
}
