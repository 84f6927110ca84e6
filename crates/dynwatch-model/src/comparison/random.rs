//! Random requests about a few Widgets, often with outdated preconditions.

use super::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

impl Pair {
    /// Mostly the latest.
    pub fn some_state(&self, rng: &mut Rng, name: &str) -> Option<&Value> {
        let states = self.seen.get(name)?;
        if rng.u8(..4) > 0 {
            states.last()
        } else {
            rng.choice(states.iter().rev().take(30).collect::<Vec<_>>())
        }
    }

    fn preconditions(&self, rng: &mut Rng, name: &str) -> Value {
        let fields: &[&str] =
            rng.choice([&[][..], &[], &["uid"], &["resourceVersion"], &["uid", "resourceVersion"]]).unwrap();
        let state = self.some_state(rng, name);
        Value::Object(
            fields
                .iter()
                .filter_map(|field| Some((field.to_string(), state?["metadata"][field].clone())))
                .collect(),
        )
    }

    pub fn random_request(&self, rng: &mut Rng) -> Ask {
        let (name, roll) = (rng.choice(NAMES).unwrap(), rng.u8(..20));
        // An apply to a real server may drop fields that a manager of another version holds. The model's does not.
        let version = if roll == 0 { "v2" } else { "v1" };
        let (collection, manager) = (self.widgets(version), rng.choice(["x", "y"]).unwrap());
        let uri = |subresource: &str| format!("{collection}/{name}{subresource}?fieldManager={manager}");
        let head = json!({"apiVersion": format!("{}/{version}", self.group), "kind": "Widget", "metadata": {"name": name}});
        let conditional = json!({"metadata": self.preconditions(rng, name)});
        let whole = merged(head.clone(), conditional.clone());
        let copy = self.some_state(rng, name).map(|state| merged(state.clone(), head.clone()));
        match (roll, copy) {
            (0, _) => Ask::get(uri("")),
            (1, Some(mut copy)) => {
                // Which entries for the status survive a create depends on their version. The model keeps them all.
                if let Some(entries) = copy["metadata"]["managedFields"].as_array_mut() {
                    entries.retain(|entry| entry["subresource"].is_null());
                }
                let cleared = json!({"uid": null, "resourceVersion": null, "deletionTimestamp": null});
                let copy = merged(copy, json!({"metadata": cleared}));
                Ask::new(Method::POST, format!("{collection}?fieldManager={manager}"), copy)
            }
            (2, _) => Ask::new(
                Method::POST,
                format!("{collection}?fieldManager={manager}"),
                merged(head, fields(rng, false)),
            ),
            // The times in a state that was seen are not the real ones.
            (3, Some(copy)) if !is_deleting(&copy) => {
                let edit = json!({"metadata": {"managedFields": null}, "spec": {"a": rng.u8(..2)}});
                Ask::new(Method::PUT, uri(""), merged(copy, edit))
            }
            (4..8, _) => Ask::patch(MERGE, uri(""), merged(fields(rng, true), conditional)),
            (8, _) => Ask::patch(MERGE, uri("/status"), json!({"status": tree(rng, true)})),
            (9..12, _) => Ask::patch(
                APPLY,
                uri("/status") + "&force=true",
                merged(whole, json!({"status": tree(rng, false)})),
            ),
            (12, _) => {
                Ask::patch(APPLY, uri("") + "&force=true&dryRun=All", merged(whole, fields(rng, false)))
            }
            (13 | 14, _) => {
                let policy = rng.choice([
                    None,
                    Some("Background"),
                    Some("Background"),
                    Some("Orphan"),
                    Some("Foreground"),
                ]);
                let mut options =
                    json!({"preconditions": conditional["metadata"], "propagationPolicy": policy});
                // The server ignores the one in the URL.
                let query = if rng.u8(..3) == 0 { "?dryRun=All" } else { "" };
                if !query.is_empty() && rng.bool() {
                    options["dryRun"] = json!(["All"]);
                }
                Ask::new(Method::DELETE, format!("{collection}/{name}{query}"), options)
            }
            (15, Some(copy)) if copy["metadata"]["managedFields"][1].is_object() => {
                let entries = &copy["metadata"]["managedFields"].as_array().unwrap()[1..];
                let metadata =
                    json!({"resourceVersion": copy["metadata"]["resourceVersion"], "managedFields": entries});
                Ask::patch(MERGE, uri(""), json!({"metadata": metadata}))
            }
            _ => Ask::patch(APPLY, uri("") + "&force=true", merged(whole, fields(rng, false))),
        }
    }
}

/// A small map that is never empty, in which each field keeps its type. A merge patch may remove fields.
fn tree(rng: &mut Rng, removes: bool) -> Value {
    let mut tree = json!({"a": rng.u8(..2)});
    let nested = json!({"d": rng.u8(..2), rng.choice(["e", "f"]).unwrap(): 1});
    for (name, field) in [("b", json!(rng.u8(..2))), ("c", nested), ("list", json!([{"n": rng.u8(..2)}]))] {
        match rng.u8(..6) {
            0..3 => tree[name] = field,
            3 if removes => tree[name] = Value::Null,
            _ => {}
        }
    }
    tree
}

fn fields(rng: &mut Rng, removes: bool) -> Value {
    let owner = |uid: &str, controls: bool| json!({"apiVersion": "v1", "kind": "Pod", "name": uid, "uid": uid, "controller": controls});
    let owners = [owner("owner1", true), owner("owner2", false), owner("owner3", true)];
    let mut object = json!({"metadata": {}, "spec": tree(rng, removes)});
    for (name, field) in [
        ("labels", json!({rng.choice(["team", "tier"]).unwrap(): rng.choice(["a", "b"])})),
        ("annotations", json!({rng.choice(["one", "two"]).unwrap(): "1"})),
        ("finalizers", json!([rng.choice(["a.test/one", "a.test/two"])])),
        ("ownerReferences", json!([rng.choice(owners)])),
    ] {
        match rng.u8(..6) {
            0 | 1 => object["metadata"][name] = field,
            2 | 3 if removes => object["metadata"][name] = Value::Null,
            _ => {}
        }
    }
    object
}
