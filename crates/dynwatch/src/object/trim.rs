//! Cutting an object down to the fields that a watch has named.

use std::{borrow::Cow, fmt};

use kube::{Resource, core::ObjectMeta};
use serde::Deserialize;
use serde_json::Value;

use crate::values::{
    error::{Error, Result},
    path::FieldPath,
};

const MAX_FIELDS: usize = 100;
const ALWAYS_KEPT: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// An object of which only the metadata and some fields are there; see [`Watch::keep_only`](crate::Watch::keep_only).
///
/// It cannot be serialized and does not pass for a `K`, because writing it back would erase all the other fields.
///
/// ```compile_fail,E0308
/// # use {dynwatch::Trimmed, k8s_openapi::api::core::v1::Pod};
/// # async fn save(api: kube::Api<Pod>, pod: &Trimmed<Pod>) {
/// api.replace("web", &Default::default(), pod).await;
/// # }
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Trimmed<K>(K);

impl<K> Trimmed<K> {
    /// The object, in which all that was not kept reads as unset.
    pub fn kept(&self) -> &K {
        &self.0
    }
}

impl<K: Resource> Resource for Trimmed<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

/// Paths in lower case and in order, so that two spellings make equal watches.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Trim(Vec<Vec<String>>);

impl Trim {
    pub fn new(fields: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let parse = |text: &str| {
            FieldPath::parse(text).and_then(|path| match path.0.iter().any(|step| step == "*") {
                true => Err(Error::invalid(
                    "field",
                    text,
                    "leave [*] out: spec.containers.image is of every item",
                )),
                false => Ok(Vec::from_iter(path.0.iter().map(|step| step.to_ascii_lowercase()))),
            })
        };
        let fields = fields.into_iter().take(MAX_FIELDS + 1);
        let mut paths = fields.map(|field| parse(field.as_ref())).collect::<Result<Vec<_>>>()?;
        if !(1..=MAX_FIELDS).contains(&paths.len()) {
            let reason = format!("it must name from 1 to {MAX_FIELDS}; for none, watch the metadata");
            return Err(Error::invalid("list of fields", "", reason));
        }
        // A status that was sent is later compared with the stored one, field by field.
        paths.iter_mut().filter(|path| path[0] == "status").for_each(|path| path.truncate(2));
        paths.sort();
        paths.dedup();
        Ok(Self(paths))
    }

    pub fn keeps_status(&self) -> bool {
        self.0.iter().any(|path| *path == ["status"])
    }

    pub(super) fn cut(&self, object: &mut Value) {
        let paths = Vec::from_iter(self.0.iter().map(Vec::as_slice));
        if let Some(fields) = object.as_object_mut() {
            fields.retain(|name, field| {
                ALWAYS_KEPT.contains(&name.as_str()) || cut(field, &below(&paths, name))
            });
        }
    }
}

fn below<'a>(paths: &[&'a [String]], step: &str) -> Vec<&'a [String]> {
    let steps = paths.iter().filter_map(|path| path.split_first());
    steps.filter(|(first, _)| first.eq_ignore_ascii_case(step)).map(|(_, rest)| rest).collect()
}

/// False if no path leads to `value`.
fn cut(value: &mut Value, paths: &[&[String]]) -> bool {
    match value {
        _ if paths.is_empty() => return false,
        _ if paths.iter().any(|path| path.is_empty()) => {}
        Value::Object(fields) => fields.retain(|name, field| cut(field, &below(paths, name))),
        Value::Array(items) => {
            // Each item stays, with its name, so that it can be told from the others.
            let name = ["name".to_owned()];
            for item in items {
                let of_this_item = item["name"].as_str().map(|name| below(paths, name)).unwrap_or_default();
                cut(item, &[paths, &of_this_item, &[&name]].concat());
            }
        }
        _ => {}
    }
    true
}

impl fmt::Display for Trim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|path| path.join("."))).join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn named_fields_stay_in_maps_and_lists_whatever_their_case() {
        let containers =
            json!([{"name": "a", "image": "i", "args": [1]}, {"name": "b", "image": "j", "args": [2]}]);
        let spec = json!({"nodeName": "n", "priority": 1, "containers": containers});
        let mut pod =
            json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": spec, "status": {"phase": "x"}});
        let fields = [" .Spec.nodename ", "spec.containers.image", "spec.containers[b].args", "spec.none.x"];
        Trim::new(fields).unwrap().cut(&mut pod);
        let containers = json!([{"name": "a", "image": "i"}, {"name": "b", "image": "j", "args": [2]}]);
        let spec = json!({"nodeName": "n", "containers": containers});
        assert_eq!(pod, json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": spec}));
    }

    #[test]
    fn a_field_of_the_status_is_kept_whole_or_not_at_all() {
        let conditions = json!([{"type": "Ready", "reason": "Why"}]);
        let mut object = json!({"status": {"conditions": conditions, "id": 1}});
        Trim::new(["status.conditions.type"]).unwrap().cut(&mut object);
        assert_eq!(object, json!({"status": {"conditions": conditions}}));
    }

    #[test]
    fn a_list_that_cannot_be_meant_is_refused() {
        let error = |fields: &[&str]| Trim::new(fields).unwrap_err().to_string();
        assert!(error(&[]).contains("watch the metadata") && error(&["a"; 101]).contains("1 to 100"));
        assert!(error(&["a..b"]).contains("a..b") && error(&["a[*].b"]).contains("leave [*] out"));
    }
}
