//! An object as a flat list of fields, and how a report shows them.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use dynwatch::__private::may_stay_ahead;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use crate::target::Id;

/// The label that an unrelated edit adds.
pub(crate) const EDIT_LABEL: &str = "testkit.dynwatch/edited";
/// Ends the path of a field that has the names of a list's items.
pub(crate) const ORDER: &str = " in order";
pub(crate) const A_TIME: &str = "a time";
/// These follow how many writes it took, not where they led.
const BOOKKEEPING: [&str; 4] = ["resourceVersion", "managedFields", "generation", EDIT_LABEL];
/// After a comma it tells that the child has replaced another. A crash between the two loses that part.
const BODY_HASH: &str = "metadata.annotations.dynwatch/body-hash";
/// kubectl keeps a copy of the whole object there.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const HIDDEN: &str = "a secret value";
const LONGEST_VALUE: usize = 200;

/// An object's values as JSON, by paths such as `spec.ports[http].port`.
pub(crate) type Fields = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// Without what differs from run to run by its nature. Operators copy bookkeeping, so that goes at any depth.
    Outcome,
    /// Also with times outside the status, empty maps, and the order of named items.
    Write,
}

struct Flattener<'a> {
    detail: Detail,
    object: &'a Value,
    all: Fields,
}

impl Flattener<'_> {
    fn add(&mut self, path: String, value: &Value) {
        let is_outcome = self.detail == Detail::Outcome;
        let text = match value {
            Value::Object(fields) if is_outcome || !fields.is_empty() => {
                let is_kept =
                    |name: &str| !(BOOKKEEPING.contains(&name) && (is_outcome || path == "metadata"));
                for (name, field) in fields.iter().filter(|(name, _)| is_kept(name)) {
                    self.add(if path.is_empty() { name.clone() } else { format!("{path}.{name}") }, field);
                }
                return;
            }
            Value::Array(items) => return self.add_items(&path, items),
            _ if path.ends_with(".observedGeneration") => self.which_generation(value).into(),
            Value::String(text) if path == BODY_HASH => text.split(',').take(1).collect(),
            Value::String(text) if (is_outcome || path.starts_with("status.")) && is_time(text) => {
                A_TIME.into()
            }
            _ => value.to_string(),
        };
        self.all.insert(path, text);
    }

    fn which_generation(&self, observed: &Value) -> &'static str {
        match observed.as_i64().cmp(&self.object["metadata"]["generation"].as_i64()) {
            Ordering::Less => "an earlier one",
            Ordering::Greater if !may_stay_ahead(self.object) => "a later one",
            _ => "the latest",
        }
    }

    fn add_items(&mut self, path: &str, items: &[Value]) {
        // Conditions and the like come in any order.
        let keys = |key: &str| items.iter().map(|item| item[key].as_str()).collect::<Option<BTreeSet<_>>>();
        let key =
            ["type", "name"].into_iter().find(|key| keys(key).is_some_and(|keys| keys.len() == items.len()));
        let step = |(position, item): (usize, &Value)| {
            key.and_then(|key| item[key].as_str()).map_or(position.to_string(), String::from)
        };
        let steps = Vec::from_iter(items.iter().enumerate().map(step));
        for (step, item) in steps.iter().zip(items) {
            self.add(format!("{path}[{step}]"), item);
        }
        if self.detail == Detail::Write && key == Some("name") {
            self.all.insert(format!("{path}{ORDER}"), steps.join(", "));
        }
    }
}

pub(crate) fn is_time(text: &str) -> bool {
    text.parse::<Timestamp>().is_ok()
}

pub(crate) fn fields(object: &Value) -> Fields {
    flatten(object, Detail::Outcome)
}

pub(crate) fn written_fields(object: &Value) -> Fields {
    flatten(object, Detail::Write)
}

fn flatten(object: &Value, detail: Detail) -> Fields {
    let mut flattener = Flattener { detail, object, all: Fields::new() };
    flattener.add(String::new(), object);
    flattener.all
}

/// For a report. The values of a Secret are hidden.
pub(crate) fn shown(id: &Id, path: &str, value: Option<&String>) -> String {
    match value {
        None => "missing".into(),
        Some(_)
            if id.resource == "secrets"
                && (!path.starts_with("metadata.") || path.ends_with(LAST_APPLIED)) =>
        {
            HIDDEN.into()
        }
        Some(value) if value.len() > LONGEST_VALUE => {
            format!("{}…", &value[..value.floor_char_boundary(LONGEST_VALUE)])
        }
        Some(value) => value.clone(),
    }
}

/// For an error that shows a whole object.
pub(crate) fn without_secrets(mut object: Value) -> Value {
    if object["kind"] == "Secret" {
        let data = object.get_mut("data").and_then(Value::as_object_mut);
        data.into_iter().flatten().for_each(|(_, value)| *value = HIDDEN.into());
        let copy = object.pointer_mut("/metadata/annotations").and_then(|all| all.get_mut(LAST_APPLIED));
        copy.into_iter().for_each(|copy| *copy = HIDDEN.into());
    }
    object
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_later_observed_generation_is_the_latest_only_where_no_controller_mends_it() {
        for (kind, observed, expected) in [
            ("StatefulSet", 1, "an earlier one"),
            ("StatefulSet", 3, "the latest"),
            ("DaemonSet", 3, "the latest"),
            ("Deployment", 2, "the latest"),
            ("Deployment", 3, "a later one"),
        ] {
            let (metadata, status) = (json!({"generation": 2}), json!({"observedGeneration": observed}));
            let object =
                json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "status": status});
            assert_eq!(fields(&object)["status.observedGeneration"], expected, "{object}");
        }
    }
}
