//! Reading and editing `managedFields`, whose sets are tries: `f:name` is a field, `k:{...}` a list item
//! by its keys, `v:...` a list item by value, and `.` the node itself.

use serde_json::{Map, Value};

/// The set that `manager` has applied to an object, or to its `subresource`.
pub(super) fn applied_by<'a>(object: &'a Value, manager: &str, subresource: &str) -> Option<&'a Value> {
    let entries = object["metadata"]["managedFields"].as_array()?;
    entries.iter().find(|entry| is_apply(entry, manager, subresource)).map(|entry| &entry["fieldsV1"])
}

fn is_apply(entry: &Value, manager: &str, subresource: &str) -> bool {
    entry["manager"] == manager
        && entry["operation"] == "Apply"
        && entry["subresource"].as_str().unwrap_or_default() == subresource
}

/// An object's `managedFields`, with `manager` as the only owner of what it has applied. Other fields
/// keep their owners, so nothing that the manager never set can be lost. `None` if that is so already.
pub(super) fn with_sole_owner(object: &Value, manager: &str) -> Option<Vec<Value>> {
    let (ours, before) = (applied_by(object, manager, "")?, object["metadata"]["managedFields"].as_array()?);
    let mut entries = before.clone();
    entries.retain_mut(|entry| {
        is_apply(entry, manager, "") || entry.get_mut("fieldsV1").is_some_and(|theirs| subtract(theirs, ours))
    });
    (entries != *before).then_some(entries)
}

/// False if nothing is left of `theirs`.
fn subtract(theirs: &mut Value, ours: &Value) -> bool {
    let (Some(theirs), Some(ours)) = (theirs.as_object_mut(), ours.as_object()) else { return true };
    let we_own_the_node = ours.is_empty() || ours.contains_key(".");
    if theirs.is_empty() {
        return !we_own_the_node;
    }
    theirs.retain(|step, below| match ours.get(step) {
        _ if step == "." => !we_own_the_node,
        Some(ours) => subtract(below, ours),
        None => true,
    });
    !theirs.is_empty()
}

/// The part of `value` that `set` covers.
pub(super) fn extract(value: &Value, set: &Value) -> Value {
    let steps = || set.as_object().into_iter().flatten().filter(|(step, _)| *step != ".");
    match value {
        _ if set.as_object().is_some_and(Map::is_empty) => value.clone(),
        Value::Object(fields) => {
            let owned = |(step, below): (&String, _)| {
                let (name, field) = fields.get_key_value(step.strip_prefix("f:")?)?;
                Some((name.clone(), extract(field, below)))
            };
            steps().filter_map(owned).collect::<Map<_, _>>().into()
        }
        Value::Array(items) => {
            let selectors: Vec<(Value, &Value)> = steps()
                .filter_map(|(step, below)| Some((serde_json::from_str(step.get(2..)?).ok()?, below)))
                .collect();
            let owned = |item| {
                Some(extract(item, selectors.iter().find(|(selector, _)| is_subset(selector, item))?.1))
            };
            items.iter().filter_map(owned).collect()
        }
        _ => value.clone(),
    }
}

/// Whether every field of `part` is the same in `whole`.
pub(super) fn is_subset(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().all(|(name, field)| is_subset(field, &whole[name]))
        }
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn others_keep_only_what_we_do_not_apply() {
        let entry = |manager, operation, fields| json!({"manager": manager, "operation": operation, "fieldsV1": fields});
        let ours = entry("us", "Apply", json!({"f:data": {"f:a": {}}}));
        let object = json!({"metadata": {"managedFields": [
            entry("kubectl", "Update", json!({"f:data": {".": {}, "f:a": {}, "f:b": {}}})),
            entry("helm", "Apply", json!({"f:data": {"f:a": {}}})),
            ours,
        ]}});
        let kubectl = entry("kubectl", "Update", json!({"f:data": {".": {}, "f:b": {}}}));
        assert_eq!(with_sole_owner(&object, "us"), Some(vec![kubectl, ours]));
    }

    #[test]
    fn extraction_follows_fields_and_list_keys() {
        let status =
            json!({"a": {"x": 1, "y": 2}, "list": [{"type": "A", "n": 1}, {"type": "B", "n": 2}], "z": [3]});
        let set = json!({"f:a": {"f:y": {}}, "f:z": {}, "f:list": {r#"k:{"type":"B"}"#: {".": {}, "f:type": {}, "f:n": {}}}});
        assert_eq!(extract(&status, &set), json!({"a": {"y": 2}, "list": [{"type": "B", "n": 2}], "z": [3]}));
    }
}
