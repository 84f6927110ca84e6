//! Reading and editing `managedFields`, whose sets are tries: `f:name` is a field, `k:{...}` a list item
//! by its keys, `v:...` a list item by value, and `.` the node itself.

use serde_json::{Map, Value, json};

use super::orders::says_keep;
use crate::values::path::{FieldPath, below};

/// The annotation that names the controller which applied an object.
pub(crate) const APPLIED_BY: &str = "dynwatch/applied-by";
/// Its value on a child that several owners share.
pub(crate) const SHARED_MARK: &str = "shared";
/// The step for that annotation in a set.
pub(super) const MARK_STEP: &str = "f:dynwatch/applied-by";
/// On a child that may be replaced, a hash of the body that it was last given. It is in no digest.
pub(crate) const BODY_HASH: &str = "dynwatch/body-hash";
/// On a workload under a roll-out, a hash of the Pod template that it was last given. It is in no digest.
pub(crate) const TEMPLATE_HASH: &str = "dynwatch/template-hash";
/// How the field manager of an edit begins.
pub(crate) const EDIT_MANAGER: &str = "dynwatch/edit/";
/// Each entry of ours holds it, but for those of a status.
pub(super) const OUR_PREFIX: &str = "dynwatch/";

/// Whether an entry is an apply that has set the mark, and so is some dynwatch controller's.
pub(crate) fn is_marking(entry: &Value) -> bool {
    entry["operation"] == "Apply" && entry["fieldsV1"]["f:metadata"]["f:annotations"][MARK_STEP].is_object()
}

/// Whether an entry is that of an owner of a shared child, whose reference the garbage collector has taken away.
pub(super) fn is_abandoned(entry: &Value, object: &Value) -> bool {
    let owner = entry["manager"].as_str().and_then(|manager| manager.rsplit_once('/')).map(|(_, uid)| uid);
    let mut references = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    is_marking(entry)
        && object["metadata"]["annotations"][APPLIED_BY] == SHARED_MARK
        // One that is kept has no references to go by.
        && !says_keep(|name| object["metadata"]["annotations"][name].as_str())
        && owner.is_some_and(|uid| uid.len() == 36 && !references.any(|reference| reference["uid"] == uid))
}

/// The `managedFields` of a whole object.
#[derive(Clone, Copy)]
pub(crate) struct ManagedFields<'a> {
    object: &'a Value,
    pub entries: &'a [Value],
}

impl<'a> ManagedFields<'a> {
    pub fn of(object: &'a Value) -> Self {
        Self { object, entries: object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice) }
    }

    pub fn sets(self) -> impl Iterator<Item = &'a Value> {
        self.entries.iter().map(|entry| &entry["fieldsV1"])
    }

    /// The set that `manager` has applied to the object, or to its `subresource`.
    pub fn applied_by(self, manager: &str, subresource: &str) -> Option<&'a Value> {
        let entry = self.entries.iter().find(|entry| is_apply(entry, manager, subresource))?;
        Some(&entry["fieldsV1"])
    }

    /// The entries, with all that was applied on our behalf in `manager`'s own, so that its next apply removes what it
    /// no longer sets. `None` if that is so already.
    ///
    /// That is what owners of a shared child have left behind, and the keys of a Secret's `stringData`, which the server
    /// stores as `data`. With `succeeds`, it is also the one entry that has set the mark under another name.
    pub fn with_inheritance(self, manager: &str, succeeds: bool) -> Option<Vec<Value>> {
        let succeeds = succeeds && self.entries.iter().filter(|entry| is_marking(entry)).count() == 1;
        let is_ours = |entry: &Value| is_apply(entry, manager, "");
        let is_inherited =
            |entry: &Value| is_marking(entry) && (succeeds || is_abandoned(entry, self.object));
        let (mut merged, mut entries): (Vec<_>, Vec<_>) =
            self.entries.iter().cloned().partition(|entry| is_ours(entry) || is_inherited(entry));
        let mut ours = merged.pop()?;
        let mut is_changed = !merged.is_empty() || !is_ours(&ours);
        ours["manager"] = manager.into();
        merged.iter().for_each(|entry| unite(&mut ours["fieldsV1"], &entry["fieldsV1"]));
        if let Some(keys) = ours["fieldsV1"].as_object_mut().and_then(|set| set.remove("f:stringData")) {
            unite(&mut ours["fieldsV1"], &json!({"f:data": keys}));
            is_changed = true;
        }
        entries.push(ours);
        is_changed.then_some(entries)
    }

    /// The entries, with `manager` as the only owner of what it has applied. Other fields keep their owners, so nothing
    /// that the manager never set can be lost. `None` if that is so already.
    pub fn with_sole_owner(self, manager: &str) -> Option<Vec<Value>> {
        let ours = self.applied_by(manager, "")?;
        let mut entries = self.entries.to_vec();
        entries.retain_mut(|entry| {
            is_apply(entry, manager, "")
                || entry.get_mut("fieldsV1").is_some_and(|theirs| subtract(theirs, ours))
        });
        (entries != self.entries).then_some(entries)
    }

    /// The first field of `body` that the object has otherwise, and the manager that holds it. A field that has been
    /// removed is put down to whoever wrote last.
    pub fn rival(self, body: &Value, manager: &str) -> (String, String) {
        let mut path = Vec::new();
        first_difference(self.object, body, &mut path);
        let rival = self.entries.iter().filter(|entry| entry["manager"] != manager).max_by_key(|entry| {
            (holds(&entry["fieldsV1"], &path), entry["subresource"].is_null(), entry["time"].as_str())
        });
        (path.join("."), rival.and_then(|entry| entry["manager"].as_str()).unwrap_or("unknown").into())
    }

    /// Whether another manager holds a field by itself, not as part of an atomic list or map, and `manager` has applied
    /// none of it. It then stays if `manager` leaves it out.
    pub fn is_only_anothers(self, field: &FieldPath, manager: &str) -> bool {
        let reaches = |entry: &&Value| {
            let top = (self.object, &entry["fieldsV1"]);
            let down = field.0.iter().try_fold(top, |(value, set), step| {
                let found = below(value, step)?;
                let set =
                    if value.is_array() { item_set(set, found)? } else { set.get(format!("f:{step}"))? };
                Some((found, set))
            });
            down.is_some()
        };
        let holders = self.entries.iter().filter(reaches);
        let (ours, others): (Vec<_>, Vec<_>) =
            holders.partition(|entry| is_marking(entry) || is_apply(entry, manager, ""));
        ours.is_empty() && !others.is_empty()
    }
}

pub(crate) fn unite(set: &mut Value, other: &Value) {
    let (Some(set), Some(other)) = (set.as_object_mut(), other.as_object()) else { return };
    // An empty set stands for the node itself.
    if set.is_empty() != other.is_empty() {
        set.insert(".".into(), json!({}));
    }
    for (step, below) in other {
        set.entry(step).and_modify(|known| unite(known, below)).or_insert_with(|| below.clone());
    }
}

/// Items of a list are not told apart in the path, since their keys are values.
fn first_difference<'a>(stored: &Value, wanted: &'a Value, path: &mut Vec<&'a str>) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            path.push(name);
            let differs = first_difference(&stored[name], field, path);
            path.truncate(path.len() - usize::from(!differs));
            differs
        }),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            items.iter().enumerate().any(|(position, item)| {
                first_difference(counterpart(stored, item).unwrap_or(&stored[position]), item, path)
            })
        }
        _ => stored != wanted,
    }
}

/// The item of `list` with the same name or UID.
pub(crate) fn counterpart<'a>(list: &'a Value, item: &Value) -> Option<&'a Value> {
    let key = ["uid", "name", "type"].into_iter().find(|key| !item[key].is_null())?;
    list.as_array()?.iter().find(|other| other[key] == item[key])
}

/// Whether a set covers the field at `path`, in any item of the lists on the way.
fn holds(set: &Value, path: &[&str]) -> bool {
    let (Some(steps), Some((name, rest))) = (set.as_object(), path.split_first()) else {
        return set.is_object();
    };
    steps.is_empty()
        || steps.iter().any(|(step, below)| match step.split_at_checked(2) {
            Some(("f:", field)) => field == *name && holds(below, rest),
            Some(("k:", _)) => holds(below, path),
            _ => false,
        })
}

/// The part of a list's set that is about `item`.
pub(crate) fn item_set<'a>(set: &'a Value, item: &Value) -> Option<&'a Value> {
    let selects = |step: &str| {
        step.get(2..).and_then(|key| serde_json::from_str(key).ok()).is_some_and(|key| is_subset(&key, item))
    };
    set.as_object()?.iter().find(|(step, _)| selects(step)).map(|(_, below)| below)
}

fn is_apply(entry: &Value, manager: &str, subresource: &str) -> bool {
    entry["manager"] == manager
        && entry["operation"] == "Apply"
        && entry["subresource"].as_str().unwrap_or_default() == subresource
}

/// False if nothing is left of `theirs`.
pub(crate) fn subtract(theirs: &mut Value, ours: &Value) -> bool {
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
pub(crate) fn extract(value: &Value, set: &Value) -> Value {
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

/// Gives each field and item of `body` that `set` covers the value that it has in `stored`, or removes it if it has none.
pub(crate) fn take_stored_values(body: &mut Value, stored: &Value, set: &Value) {
    match body {
        _ if set.as_object().is_none_or(Map::is_empty) => body.clone_from(stored),
        Value::Object(fields) => fields.retain(|name, field| {
            let Some(below) = set.get(format!("f:{name}")) else { return true };
            stored.get(name).inspect(|stored| take_stored_values(field, stored, below)).is_some()
        }),
        Value::Array(items) => {
            items.retain_mut(|item| {
                let Some(below) = item_set(set, item) else { return true };
                let is_same =
                    |other: &&Value| item_set(set, other).is_some_and(|found| std::ptr::eq(found, below));
                let found = stored.as_array().into_iter().flatten().find(is_same);
                found.inspect(|stored| take_stored_values(item, stored, below)).is_some()
            });
        }
        _ => {}
    }
}

/// Whether every field of `part` is the same in `whole`.
pub(crate) fn is_subset(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().all(|(name, field)| is_subset(field, &whole[name]))
        }
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {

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
        assert_eq!(ManagedFields::of(&object).with_sole_owner("us"), Some(vec![kubectl, ours]));
    }

    #[test]
    fn a_body_takes_the_stored_values_of_only_the_fields_in_the_set() {
        let item = |name, n| json!({"name": name, "n": n});
        let mut body =
            json!({"held": 1, "taken": 1, "removed": 1, "whole": [1], "list": [item("a", 1), item("b", 1)]});
        let stored =
            json!({"held": 2, "taken": 2, "whole": [2], "list": [item("b", 2), item("a", 3)], "theirs": 2});
        let items =
            json!({r#"k:{"name":"a"}"#: {"f:name": {}, "f:n": {}}, r#"k:{"name":"b"}"#: {"f:name": {}}});
        take_stored_values(
            &mut body,
            &stored,
            &json!({"f:held": {}, "f:removed": {}, "f:whole": {}, "f:list": items}),
        );
        assert_eq!(body, json!({"held": 2, "taken": 1, "whole": [2], "list": [item("a", 3), item("b", 1)]}));
    }

    #[test]
    fn extraction_follows_fields_and_list_keys() {
        let status =
            json!({"a": {"x": 1, "y": 2}, "list": [{"type": "A", "n": 1}, {"type": "B", "n": 2}], "z": [3]});
        let set = json!({"f:a": {"f:y": {}}, "f:z": {}, "f:list": {r#"k:{"type":"B"}"#: {".": {}, "f:type": {}, "f:n": {}}}});
        assert_eq!(extract(&status, &set), json!({"a": {"y": 2}, "list": [{"type": "B", "n": 2}], "z": [3]}));
    }
}
