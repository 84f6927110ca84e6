//! Lays a defaulting function's changes over the object that was sent. No I/O.
//!
//! There are three forms: what was `sent`, and the Rust value encoded `before` and `after` the function. Only what
//! differs between the last two is changed in the first, so fields that the type does not know survive.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::refusal::{Reason, Refusal, decode, encode};

pub(super) fn merged<K: DeserializeOwned + Serialize>(
    sent: &Value,
    before: &Value,
    after: &Value,
) -> Result<Value, Refusal> {
    let unusable = |why: &str| Refusal::new(Reason::Unusable, format!("the defaults cannot be set: {why}"));
    let merged = merge(sent, before, after, "").map_err(|list| {
        unusable(&format!(
            "items of {list} have unknown fields, and it is unclear which were changed and which replaced"
        ))
    })?;
    // An alias, or a set that sorts its items, would make the forms disagree.
    let as_read = |object: &Value| encode(&decode::<K>(object)?);
    match (as_read(&merged), as_read(after)) {
        (Ok(merged), Ok(after)) if merged != after => Err(unusable("the type rearranges the object")),
        (Err(refusal), _) | (_, Err(refusal)) => Err(unusable(&refusal.message)),
        _ => Ok(merged),
    }
}

/// The error is the path of a list whose items cannot be told apart.
fn merge(sent: &Value, before: &Value, after: &Value, path: &str) -> Result<Value, String> {
    match (sent, before, after) {
        _ if before == after => Ok(sent.clone()),
        (Value::Object(sent), Value::Object(before), Value::Object(after)) => {
            let mut merged = sent.clone();
            for name in BTreeSet::from_iter(before.keys().chain(after.keys())) {
                let [sent, before, after] =
                    [sent, before, after].map(|form| form.get(name).unwrap_or(&Value::Null));
                match after {
                    _ if before == after => None,
                    Value::Null => merged.remove(name),
                    _ => merged.insert(name.clone(), merge(sent, before, after, &format!("{path}.{name}"))?),
                };
            }
            Ok(merged.into())
        }
        (Value::Array(sent), Value::Array(before), Value::Array(after))
            if sent.len() == before.len()
                && before.iter().any(|item| item.is_object() || item.is_array()) =>
        {
            let origins = origins(sent, before, after).ok_or(path)?;
            let item = |(after, origin): (&Value, Option<usize>)| match origin {
                Some(at) => merge(&sent[at], &before[at], after, &format!("{path}[{at}]")),
                None => Ok(without_nulls(after)),
            };
            after.iter().zip(origins).map(item).collect()
        }
        _ => Ok(without_nulls(after)),
    }
}

/// For each item of `after`, the item of `before` that it has come from. `None` if a wrong guess could lose a field.
fn origins(sent: &[Value], before: &[Value], after: &[Value]) -> Option<Vec<Option<usize>>> {
    let (mut origins, mut unpaired) = (vec![None; after.len()], BTreeSet::from_iter(0..before.len()));
    let mut pair_by = |identity: &dyn Fn(usize, &Value) -> Option<String>| {
        let mut candidates = BTreeMap::<String, VecDeque<usize>>::new();
        for &at in &unpaired {
            identity(at, &before[at])
                .into_iter()
                .for_each(|id| candidates.entry(id).or_default().push_back(at));
        }
        for (at, origin) in origins.iter_mut().enumerate().filter(|(_, origin)| origin.is_none()) {
            *origin = identity(at, &after[at]).and_then(|id| candidates.get_mut(&id)?.pop_front());
            origin.inspect(|at| _ = unpaired.remove(at));
        }
    };
    pair_by(&|at, item| Some(format!("{at} {item}")));
    pair_by(&|_, item| Some(item.to_string()));
    pair_by(&|_, item| item["name"].as_str().map(Into::into));

    // Those with a name were removed, or perhaps renamed.
    let is_named = |at: &usize| before[*at]["name"].is_string();
    let new = Vec::from_iter(origins.iter_mut().filter(|origin| origin.is_none()));
    if new.len() == unpaired.len() && !unpaired.iter().any(is_named) {
        new.into_iter().zip(unpaired).for_each(|(origin, at)| *origin = Some(at));
    } else if !new.is_empty() && unpaired.iter().any(|&at| has_unknown_fields(&sent[at], &before[at])) {
        return None;
    }
    Some(origins)
}

fn has_unknown_fields(sent: &Value, known: &Value) -> bool {
    match sent {
        Value::Object(fields) => fields.iter().any(|(name, value)| has_unknown_fields(value, &known[name])),
        Value::Array(items) => {
            items.iter().enumerate().any(|(at, item)| has_unknown_fields(item, &known[at]))
        }
        _ => !sent.is_null() && known.is_null(),
    }
}

/// serde writes `null` for a field that is not set.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            Value::Object(set.map(|(name, value)| (name.clone(), without_nulls(value))).collect())
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Default, Deserialize, Serialize)]
    #[serde(default)]
    struct Spec {
        #[serde(alias = "count")]
        replicas: Option<u32>,
        tls: bool,
        ports: Vec<Port>,
    }

    #[derive(Default, Deserialize, Serialize)]
    struct Port {
        name: Option<String>,
        port: u16,
    }

    fn after(sent: &Value, change: impl Fn(&mut Spec)) -> Result<Value, String> {
        let mut spec: Spec = decode(sent).unwrap();
        let before = json!(spec);
        change(&mut spec);
        merged::<Spec>(sent, &before, &json!(spec)).map_err(|refusal| refusal.message)
    }

    #[test]
    fn only_what_the_function_changed_is_changed() {
        let sent = json!({"new": {"a": 1}, "replicas": 2});
        assert_eq!(after(&sent, |spec| spec.replicas = None), Ok(json!({"new": {"a": 1}})));
        assert_eq!(
            after(&sent, |spec| spec.tls = true),
            Ok(json!({"new": {"a": 1}, "replicas": 2, "tls": true}))
        );
        let with_port = after(&json!({}), |spec| spec.ports.push(Port::default()));
        assert_eq!(with_port, Ok(json!({"ports": [{"port": 0}]})));
        assert!(
            after(&json!({"count": 1}), |spec| spec.replicas = Some(2))
                .unwrap_err()
                .contains("cannot be set")
        );
    }

    #[test]
    fn unknown_fields_stay_with_their_items() {
        let [a, b] = [json!({"name": "a", "port": 1, "x": 1}), json!({"port": 2, "x": 2})];
        let (sent, new) = (json!({"ports": [a, b]}), json!({"port": 0}));
        let ports = |change: fn(&mut Vec<Port>)| {
            after(&sent, |spec| change(&mut spec.ports)).map(|spec| spec["ports"].clone())
        };
        assert_eq!(ports(|ports| ports.insert(0, Port::default())), Ok(json!([new, a, b])));
        assert_eq!(ports(|ports| ports.reverse()), Ok(json!([b, a])));
        assert_eq!(ports(|ports| drop(ports.remove(0))), Ok(json!([b])));
        assert_eq!(ports(|ports| ports[1].port = 3), Ok(json!([a, {"port": 3, "x": 2}])));
        assert!(ports(|ports| ports[0].name = Some("c".into())).is_err());
        let changes_a_and_adds = |ports: &mut Vec<Port>| {
            ports[0].port = 3;
            ports.insert(0, Port::default());
        };
        assert_eq!(ports(changes_a_and_adds), Ok(json!([new, {"name": "a", "port": 3, "x": 1}, b])));
        let changes_b_and_adds = |ports: &mut Vec<Port>| {
            ports[1].port = 3;
            ports.push(Port::default());
        };
        assert!(ports(changes_b_and_adds).unwrap_err().contains("items of .ports have unknown fields"));
        let all_known =
            after(&json!({"ports": [a, {"port": 2}]}), |spec| changes_b_and_adds(&mut spec.ports));
        assert_eq!(all_known, Ok(json!({"ports": [a, {"port": 3}, new]})));
    }
}
