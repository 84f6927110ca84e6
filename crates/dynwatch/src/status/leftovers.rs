//! The fields that a draft drops and an apply would leave. No I/O.
//!
//! Those are a former manager's, and those of ours that someone has also written by a plain patch, as a predecessor does.
//! Another controller that shares a field applies it, and so keeps it.

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::draft::{Draft, fields};
use crate::{object::ManagedFields, request::Author, values::difference::merge_patch};

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    We,
    Former,
    Patcher,
    Applier,
}

/// The merge patch of the status that removes them, if there are any.
pub(super) fn patch(draft: &Draft, object: &Value, author: &Author) -> Option<Value> {
    draft.fields.as_ref()?;
    let holder = |entry: &Value| match entry["operation"] == "Apply" {
        true if entry["manager"] == author.field_manager => Holder::We,
        _ if author.former_managers.iter().any(|name| entry["manager"] == **name) => Holder::Former,
        true => Holder::Applier,
        false => Holder::Patcher,
    };
    let entries = ManagedFields::of(object).entries.iter().filter(|entry| entry["subresource"] == "status");
    let sets = Vec::from_iter(entries.map(|entry| (holder(entry), &entry["fieldsV1"]["f:status"])));
    let stored = Value::Object(fields(&object["status"]));
    let mut left = stored.clone();
    drop_unwanted(&mut left, &draft.over(&object["status"], &object["status"], Timestamp::UNIX_EPOCH), &sets);
    (left != stored).then(|| merge_patch(&stored, &left))
}

fn drop_unwanted(stored: &mut Value, wanted: &Value, sets: &[(Holder, &Value)]) {
    let Some(fields) = stored.as_object_mut() else { return };
    fields.retain(|name, field| {
        let step = format!("f:{name}");
        let sets = Vec::from_iter(sets.iter().filter_map(|(holder, set)| Some((*holder, set.get(&step)?))));
        let has = |holder| sets.iter().any(|(found, _)| *found == holder);
        let is_leftover = match has(Holder::Patcher) {
            true => has(Holder::We),
            false => has(Holder::Former),
        };
        drop_unwanted(field, &wanted[name], &sets);
        // Each part of a map has holders of its own.
        let has_parts = sets.iter().any(|(_, set)| set.as_object().is_some_and(|steps| !steps.is_empty()));
        let is_in_use = has_parts && field.as_object().is_some_and(|left| !left.is_empty());
        wanted.get(name).is_some() || !is_leftover || has(Holder::Applier) || is_in_use
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_dropped_field_goes_only_if_no_other_controller_has_it() {
        let mut author = Author::new("m", "c", "c", Some("us".into()));
        author.former_managers.push("old".into());
        let mut draft = Draft::default();
        draft.set_fields(&json!({"wanted": 1}));
        // Each manager that ends in an exclamation mark has applied.
        for (holders, goes) in [
            ("old", true),
            ("old!", true),
            ("us! other", true),
            ("us!", false),
            ("other", false),
            ("old other", false),
            ("old other!", false),
            ("us! other!", false),
        ] {
            let entry = |holder: &str| {
                let operation = if holder.ends_with('!') { "Apply" } else { "Update" };
                let set = json!({"f:status": {"f:wanted": {}, "f:map": {"f:a": {}}}});
                json!({"manager": holder.trim_end_matches('!'), "operation": operation, "subresource": "status", "fieldsV1": set})
            };
            let metadata = json!({"managedFields": Vec::from_iter(holders.split(' ').map(entry))});
            let object = json!({"metadata": metadata, "status": {"wanted": 1, "map": {"a": 1, "unheld": 1}}});
            assert_eq!(
                patch(&draft, &object, &author),
                goes.then(|| json!({"map": {"a": null}})),
                "{holders}"
            );
        }
    }
}
