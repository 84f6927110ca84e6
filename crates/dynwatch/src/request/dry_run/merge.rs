//! Puts one dry run on top of another.
//!
//! The server answers each from the stored object, so its answer lacks what earlier dry runs would have changed.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::values::difference::named_items;

/// One place in the states of an object.
#[derive(Clone, Copy)]
pub(super) struct States<'a> {
    /// What the server has answered from.
    pub stored: Option<&'a Value>,
    /// After the earlier dry runs.
    pub planned: Option<&'a Value>,
    pub answer: Option<&'a Value>,
    /// What this write has asked for, and what the same writer's last apply has. The answer decides those fields even
    /// where it leaves them as they are stored.
    pub asked: [Option<&'a Value>; 2],
}

fn parts(value: Option<&Value>) -> Option<Vec<(String, &Value)>> {
    match value {
        None => Some(Vec::new()),
        Some(Value::Object(fields)) => {
            Some(fields.iter().map(|(name, field)| (name.clone(), field)).collect())
        }
        Some(Value::Array(items)) => named_items(items),
        Some(_) => None,
    }
}

pub(super) fn merge(States { stored, planned, answer, asked }: States<'_>) -> Option<Value> {
    if planned == stored {
        return answer.cloned();
    }
    if answer == stored && asked == [None; 2] {
        return planned.cloned();
    }
    let is_list = answer.or(planned).is_some_and(Value::is_array);
    let all = [stored, planned, answer, asked[0], asked[1]];
    let is_alike = all.iter().flatten().all(|value| value.is_array() == is_list);
    let Some(all) = all.map(parts).into_iter().collect::<Option<Vec<_>>>().filter(|_| is_alike) else {
        return answer.cloned();
    };
    let by_name = Vec::from_iter(all.iter().map(|parts| BTreeMap::from_iter(parts.iter().cloned())));
    let only_planned = all[1].iter().filter(|(name, _)| !by_name[2].contains_key(name));
    let merged = Vec::from_iter(all[2].iter().chain(only_planned).filter_map(|(name, _)| {
        let [stored, planned, answer, now, earlier] =
            [0, 1, 2, 3, 4].map(|state| by_name[state].get(name).copied());
        Some((name.clone(), merge(States { stored, planned, answer, asked: [now, earlier] })?))
    }));
    match is_list {
        _ if merged.is_empty() && answer.is_none() => None,
        true => Some(merged.into_iter().map(|(_, item)| item).collect()),
        false => Some(Value::from_iter(merged)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    fn patch() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![Just(Value::Null), (0..3).prop_map(Value::from)];
        let inner = prop::collection::btree_map("[xyz]", leaf, 1..3).prop_map(Value::from_iter);
        prop::collection::btree_map("[ab]", inner, 0..3).prop_map(Value::from_iter)
    }

    proptest! {
            #![proptest_config(seeded(512))]

            #[test]
            fn dry_patches_end_where_stored_ones_would(first in patch(), patches in prop::collection::vec(patch(), 1..5)) {
                let patched = |object: &Value, patch: &Value| {
                    let mut object = object.clone();
                    json_patch::merge(&mut object, patch);
                    object
                };
                let stored = patched(&json!({}), &first);
                let mut planned = stored.clone();
    let mut real = stored.clone();
                for patch in &patches {
                    let answer = patched(&stored, patch);
                    let asked = [Some(patch), None];
                    planned = merge(States { stored: Some(&stored), planned: Some(&planned), answer: Some(&answer), asked })
                        .unwrap();
                    real = patched(&real, patch);
                    prop_assert_eq!(&planned, &real);
                }
            }
        }

    #[test]
    fn items_merge_by_name_and_a_second_apply_drops_what_the_first_has_added() {
        let list = |names: &str| Value::from_iter(names.chars().map(|name| json!({"name": name})));
        let stored = list("a");
        let planned = list("abc");
        let answer = list("ad");
        let first = list("b");
        let asked = [None, Some(&first)];
        let states = States { stored: Some(&stored), planned: Some(&planned), answer: Some(&answer), asked };
        assert_eq!(merge(states), Some(list("adc")));
    }
}
