//! Whose fields in a child become ours, and which of them go. No I/O.
//!
//! A predecessor is the manager that has made the child for this owner, one that the controller has named, or for an
//! adoption the tool that has created the object. What it has set goes if the body lacks it and nobody else holds it.

use serde_json::{Map, Value, json};

use crate::object::{
    ManagedFields, OWNER_KEY,
    managed::{EDIT_MANAGER, is_marking, item_set, subtract, unite},
};

const HELM: &str = "helm";
const KUBECTL_CREATING: [&str; 3] = ["kubectl-create", "kubectl-client-side-apply", "kubectl"];
/// The server puts the fields of several writers into these.
const MIXED: [&str; 2] = ["before-first-apply", "ancient-changes"];
/// People put these on an object to protect it.
const PROTECTIONS: [&str; 3] = ["helm.sh/resource-policy", "dynwatch/keep", "dynwatch/paused"];

/// What an apply knows of its predecessors.
#[derive(Clone, Copy, Default)]
pub(super) struct Claim<'a> {
    pub former_managers: &'a [String],
    /// The UID of the controlling owner, in the first apply to an object that no controller has marked.
    pub owner: Option<&'a str>,
    /// It is such an apply, and has `adopt`.
    pub adopts: bool,
}

pub(super) struct Succession {
    predecessors: Vec<String>,
    /// The set of fields that stay theirs. A leaf in it stands for all below.
    spared: Value,
}

fn name_of(entry: &Value) -> &str {
    entry["manager"].as_str().unwrap_or_default()
}

fn names_owner(entry: &Value, uid: &str) -> bool {
    let metadata = &entry["fieldsV1"]["f:metadata"];
    item_set(&metadata["f:ownerReferences"], &json!({"uid": uid})).is_some()
        || metadata["f:annotations"][format!("f:{OWNER_KEY}")].is_object()
}

/// Whether the entry has only handed the object over, as `adopt` does, or a person with kubectl.
fn is_handover(entry: &Value) -> bool {
    let has_only = |set: &Value, steps: &[&str]| {
        set.as_object().is_some_and(|set| set.keys().all(|step| steps.contains(&step.as_str())))
    };
    let set = &entry["fieldsV1"];
    name_of(entry).starts_with("kubectl")
        || (has_only(set, &["f:metadata"])
            && has_only(&set["f:metadata"], &["f:ownerReferences", "f:annotations"]))
}

/// An entry's time is that of its last write, so only kubectl's can be doubted by it.
fn creator<'a>(entries: &[&'a Value]) -> Option<&'a Value> {
    let first = entries.iter().map(|entry| entry["time"].as_str()).min()?;
    let is_kubectls =
        |entry: &&&Value| KUBECTL_CREATING.contains(&name_of(entry)) && entry["time"].as_str() == first;
    entries.iter().find(|entry| name_of(entry) == HELM).or(entries.iter().find(is_kubectls)).copied()
}

/// Neither a dynwatch controller's, nor a subresource's.
fn may_be_predecessors(entry: &Value) -> bool {
    entry["subresource"].is_null() && !is_marking(entry) && !name_of(entry).starts_with(EDIT_MANAGER)
}

impl Claim<'_> {
    pub fn is_void(&self) -> bool {
        self.former_managers.is_empty() && self.owner.is_none() && !self.adopts
    }
}

impl Succession {
    /// `None` if no predecessor holds anything that could become ours.
    pub fn of(stored: &Value, claim: Claim<'_>) -> Option<Self> {
        let entries = Vec::from_iter(
            ManagedFields::of(stored).entries.iter().filter(|entry| may_be_predecessors(entry)),
        );
        let has_owner = |entry: &Value| claim.owner.is_some_and(|uid| names_owner(entry, uid));
        let is_declared = |entry: &Value| claim.former_managers.iter().any(|name| name == name_of(entry));
        let is_maker =
            |entry: &Value| has_owner(entry) && !is_handover(entry) && !MIXED.contains(&name_of(entry));
        let mut predecessors = entries.clone();
        predecessors.retain(|entry| is_declared(entry) || is_maker(entry));
        let has_maker = entries.iter().any(|entry| is_maker(entry));
        if !has_maker && (claim.adopts || entries.iter().any(|entry| has_owner(entry) && is_handover(entry)))
        {
            predecessors.extend(creator(&entries));
        }

        let protections = Map::from_iter(PROTECTIONS.map(|name| (format!("f:{name}"), json!({}))));
        // An autoscaler that has never had to change the number does not hold it.
        let mut spared = json!({"f:metadata": {"f:annotations": protections, "f:ownerReferences": {}, "f:finalizers": {}}, "f:spec": {"f:replicas": {}}, "f:status": {}});
        // An adoption may be a slip, and a generated password cannot be made again.
        let are_all_declared = predecessors.iter().all(|entry| is_declared(entry));
        if !are_all_declared && (stored["kind"] == "Secret" || (stored["kind"] == "ConfigMap" && !has_maker))
        {
            ["f:data", "f:binaryData", "f:stringData"].into_iter().for_each(|keys| spared[keys] = json!({}));
        }
        let succession = Self {
            predecessors: predecessors.into_iter().map(|entry| name_of(entry).into()).collect(),
            spared,
        };
        entries.iter().any(|entry| succession.share_of(entry).is_some()).then_some(succession)
    }

    pub fn predecessors(&self) -> String {
        self.predecessors.join(", ")
    }

    /// The fields of this entry that are no longer to be its own.
    fn share_of(&self, entry: &Value) -> Option<Value> {
        let is_predecessors =
            may_be_predecessors(entry) && self.predecessors.iter().any(|name| name == name_of(entry));
        let mut share = is_predecessors.then(|| entry["fieldsV1"].clone())?;
        drop_subtrees(&mut share, &self.spared).then_some(share)
    }

    /// Leaves a field, as the server names it in a refusal, and all below it. A list counts as one field.
    pub fn spare(&mut self, field: &str) {
        let steps = field.split('[').next().unwrap_or_default().split('.');
        let mut set = &mut self.spared;
        for step in steps {
            // It is below something that is spared whole.
            if set.as_object().is_some_and(Map::is_empty) {
                return;
            }
            set = &mut set[format!("f:{step}")];
        }
        *set = json!({});
    }

    /// `object` without what only the predecessors hold, by the `managedFields` of the dry run of our apply.
    pub fn without_leftovers(&self, object: &Value, trial: &Value) -> Value {
        let (mut theirs, mut held) = (json!({}), Vec::new());
        for entry in ManagedFields::of(trial).entries {
            let mut rest = entry["fieldsV1"].clone();
            let share = self.share_of(entry);
            share.iter().for_each(|share| unite(&mut theirs, share));
            if share.is_none_or(|share| subtract(&mut rest, &share)) {
                held.push(rest);
            }
        }
        let mut object = object.clone();
        remove(&mut object, &theirs, &Vec::from_iter(held.iter()));
        object
    }

    /// The entries, less the predecessors' shares. What is left of those, such as defaults, then goes with the field that
    /// it is in.
    pub fn released(&self, mut entries: Vec<Value>) -> Vec<Value> {
        entries.retain_mut(|entry| {
            self.share_of(entry).is_none_or(|share| subtract(&mut entry["fieldsV1"], &share))
        });
        entries
    }
}

/// False if nothing is left of `set`.
fn drop_subtrees(set: &mut Value, spared: &Value) -> bool {
    let (Some(steps), Some(spared)) = (set.as_object_mut(), spared.as_object()) else { return true };
    if spared.is_empty() {
        return false;
    }
    let is_leaf = steps.is_empty();
    steps.retain(|step, below| spared.get(step).is_none_or(|spared| drop_subtrees(below, spared)));
    is_leaf || !steps.is_empty()
}

/// Removes each field and item that `theirs` has and no set in `held` reaches into.
///
/// What a webhook has added at the creation has no manager. True if such items, labels or annotations are left, so that what
/// holds them must stay. Other fields without a manager are taken for defaults.
fn remove(value: &mut Value, theirs: &Value, held: &[&Value]) -> bool {
    let mut has_injected = false;
    match value {
        Value::Object(fields) => fields.retain(|name, field| {
            let step = format!("f:{name}");
            let Some(theirs) = theirs.get(&step) else { return true };
            let held = Vec::from_iter(held.iter().filter_map(|set| set.get(&step)));
            let mut is_injected = remove(field, theirs, &held);
            is_injected |= matches!(name.as_str(), "labels" | "annotations")
                && field.as_object().is_some_and(|left| !left.is_empty());
            has_injected |= is_injected;
            is_injected || !held.is_empty()
        }),
        // With no steps, the list is one value.
        Value::Array(items) if theirs.as_object().is_some_and(|steps| !steps.is_empty()) => {
            items.retain_mut(|item| {
                let Some(theirs) = item_set(theirs, item) else { return true };
                let held = Vec::from_iter(held.iter().filter_map(|set| item_set(set, item)));
                remove(item, theirs, &held);
                !held.is_empty()
            });
            has_injected = !items.is_empty();
        }
        _ => {}
    }
    has_injected
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, second: u8, fields: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "time": format!("00:00:0{second}"), "fieldsV1": fields})
    }

    fn key(name: &str) -> Value {
        json!({"f:data": {format!("f:{name}"): {}}, "f:spec": {format!("f:{name}"): {}}})
    }

    fn with_owner(mut fields: Value) -> Value {
        fields["f:metadata"] = json!({"f:ownerReferences": {r#"k:{"uid":"1"}"#: {}}});
        fields
    }

    #[test]
    fn only_a_predecessors_fields_go_and_data_only_where_that_is_safe() {
        let (former, first) = (["old".to_owned()], Claim { owner: Some("1"), ..Claim::default() });
        let adopting = Claim { adopts: true, ..first };
        let declaring = Claim { former_managers: &former, ..Claim::default() };
        // With the first entry's manager, whether it has our owner, and whether its field and its key go.
        for (kind, manager, has_owner, claim, expected) in [
            ("App", "old", true, first, [true, true]),
            ("ConfigMap", "old", true, first, [true, true]),
            ("Secret", "old", true, first, [true, false]),
            ("Secret", "old", true, declaring, [true, true]),
            ("App", "old", false, declaring, [true, true]),
            ("App", "old", true, Claim { owner: Some("2"), ..first }, [false, false]),
            ("App", "kubectl-edit", true, first, [false, false]),
            ("App", "before-first-apply", true, first, [false, false]),
            ("ConfigMap", "kubectl-client-side-apply", true, first, [true, false]),
            ("App", "helm", false, first, [false, false]),
            ("App", "helm", false, adopting, [true, true]),
            ("ConfigMap", "kubectl-create", false, adopting, [true, false]),
            ("App", "injector", false, adopting, [false, false]),
        ] {
            let fields = if has_owner { with_owner(key("a")) } else { key("a") };
            let entries = [entry(manager, 1, fields), entry("kubectl", 2, key("b"))];
            let part = json!({"a": 1, "b": 1, "unheld": 1});
            let stored =
                json!({"kind": kind, "metadata": {"managedFields": entries}, "spec": part, "data": part});
            let left = Succession::of(&stored, claim)
                .map_or(stored.clone(), |it| it.without_leftovers(&stored, &stored));
            assert_eq!(
                ["spec", "data"].map(|part| left[part]["a"].is_null()),
                expected,
                "{kind} of {manager}"
            );
            assert!(["spec", "data"].iter().all(|part| left[part]["b"] == 1 && left[part]["unheld"] == 1));
        }
    }

    #[test]
    fn finalizers_and_what_a_webhook_has_added_stay() {
        let one = |step: &str| json!({".": {}, step: {}});
        let template = json!({"f:metadata": {"f:labels": one("f:old")}, "f:env": one(r#"k:{"name":"old"}"#), "f:probe": one("f:port")});
        let mut theirs = with_owner(json!({"f:spec": {"f:template": template}}));
        theirs["f:metadata"]["f:finalizers"] = one(r#"v:"old""#);
        let template = json!({
            "metadata": {"labels": {"old": "1", "injected": "1"}}, "env": [{"name": "old"}, {"name": "injected"}],
            "probe": {"port": 1, "default": 1},
        });
        let stored = json!({"metadata": {"managedFields": [entry("old", 1, theirs)], "finalizers": ["old"]}, "spec": {"template": template}});
        let left = Succession::of(&stored, Claim { owner: Some("1"), ..Claim::default() })
            .unwrap()
            .without_leftovers(&stored, &stored);
        assert_eq!(
            left["spec"]["template"],
            json!({"metadata": {"labels": {"injected": "1"}}, "env": [{"name": "injected"}]})
        );
        assert_eq!(left["metadata"], stored["metadata"]);
    }

    #[test]
    fn what_is_shared_spared_or_in_an_item_of_ours_stays() {
        let item = |name: &str| format!(r#"k:{{"name":"{name}"}}"#);
        let whole = json!({".": {}, "f:name": {}, "f:x": {}});
        let theirs = json!({"f:spec": {"f:replicas": {}, "f:shared": {}, "f:fixed": {"f:a": {}}, "f:list": {item("ours"): whole, item("theirs"): whole}}});
        let ours = json!({"f:spec": {"f:shared": {}, "f:list": {item("ours"): {".": {}, "f:name": {}}}}});
        let list = json!([{"name": "ours", "x": 1}, {"name": "theirs", "x": 1}]);
        let entries = [entry("old", 1, with_owner(theirs)), entry("us", 2, ours)];
        let stored = json!({"metadata": {"managedFields": entries}, "spec": {"replicas": 3, "shared": 1, "fixed": {"a": 1}, "list": list}});
        let mut succession = Succession::of(&stored, Claim { owner: Some("1"), ..Claim::default() }).unwrap();
        succession.spare("spec.fixed");
        succession.spare("spec.replicas.below[0]");
        let left = succession.without_leftovers(&stored, &stored)["spec"].take();
        assert_eq!(left, json!({"replicas": 3, "shared": 1, "fixed": {"a": 1}, "list": [{"name": "ours"}]}));
        assert_eq!(
            succession.released(entries.into())[0]["fieldsV1"]["f:spec"],
            json!({"f:replicas": {}, "f:fixed": {"f:a": {}}})
        );
    }
}
