//! Walks JSON text, so that only the parts which matter are parsed.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value, value::RawValue};

/// serde_json parses no deeper.
pub(super) const MAX_DEPTH: usize = 128;
/// So deep are `status.conditions` and `spec.template.spec`. Each level reads its text again.
const COMPARED_LEVELS: usize = 3;

/// Borrowed unless it has escapes.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

struct EachField<F>(F);

impl<'a, F: FnMut(Cow<'a, str>, &'a str)> Visitor<'a> for EachField<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((Name(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0(name, value.get());
        }
        Ok(())
    }
}

/// The name and the JSON of each field. `None` if it is no map.
pub(super) fn fields(json: &str) -> Option<Vec<(Cow<'_, str>, &str)>> {
    let mut fields = Vec::with_capacity(if json.starts_with('{') { 12 } else { return None });
    let each = EachField(|name, value| fields.push((name, value)));
    serde_json::Deserializer::from_str(json).deserialize_map(each).ok()?;
    Some(fields)
}

pub(super) fn field<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    fields(json)?.into_iter().find(|(found, _)| found == name).map(|(_, value)| value)
}

pub(super) fn items(json: &str) -> Option<impl Iterator<Item = &str>> {
    Some(serde_json::from_str::<Vec<&RawValue>>(json).ok()?.into_iter().map(RawValue::get))
}

/// What a string without escapes says.
pub(super) fn plain_text(json: &str) -> Option<&str> {
    json.strip_prefix('"')?.strip_suffix('"').filter(|text| !text.contains('\\'))
}

pub(super) fn is_equal(first: &str, second: &str) -> bool {
    let parse = |json| serde_json::from_str::<Value>(json).ok();
    first == second || (plain_text(first).zip(plain_text(second)).is_none() && parse(first) == parse(second))
}

/// A map with only the named fields.
pub(super) fn parse_some(json: &str, names: &[&str]) -> serde_json::Result<Value> {
    let chosen = fields(json).into_iter().flatten().filter(|(name, _)| names.contains(&&**name));
    chosen.map(|(name, field)| Ok((name, serde_json::from_str::<Value>(field)?))).collect()
}

/// Both texts, parsed, less the fields that are alike in them.
pub(crate) fn unlike_parts(old: &str, new: &str) -> Option<[Value; 2]> {
    fn within(old: &str, new: &str, levels: usize) -> Option<[Value; 2]> {
        let Some((mut old_fields, new_fields)) = (levels > 0).then(|| fields(old).zip(fields(new))).flatten()
        else {
            return Some([serde_json::from_str(old).ok()?, serde_json::from_str(new).ok()?]);
        };
        old_fields.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let mut is_matched = vec![false; old_fields.len()];
        let mut maps = [Map::new(), Map::new()];
        for (name, new) in new_fields {
            let Ok(position) = old_fields.binary_search_by(|(known, _)| known.cmp(&name)) else {
                maps[1].insert(name.into(), serde_json::from_str(new).ok()?);
                continue;
            };
            is_matched[position] = true;
            if old_fields[position].1 != new {
                let parts = within(old_fields[position].1, new, levels - 1)?;
                maps.iter_mut().zip(parts).for_each(|(map, part)| drop(map.insert(name.to_string(), part)));
            }
        }
        for ((name, old), _) in old_fields.into_iter().zip(is_matched).filter(|(_, is_matched)| !is_matched) {
            maps[0].insert(name.into(), serde_json::from_str(old).ok()?);
        }
        Some(maps.map(Value::from))
    }
    within(old, new, COMPARED_LEVELS)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        testing::{any_json, seeded},
        values::difference::changed_paths,
    };

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn leaving_out_what_is_alike_hides_no_difference(old in any_json(), patch in any_json(), depth in 0..5) {
            let [old, patch] = [old, patch].map(|value| (0..depth).fold(value, |value, _| serde_json::json!({"a": value})));
            let mut new = old.clone();
            json_patch::merge(&mut new, &patch);
            let [old_part, new_part] = unlike_parts(&old.to_string(), &format!("{new:#}")).unwrap();
            prop_assert_eq!(changed_paths(&old_part, &new_part), changed_paths(&old, &new));
        }
    }
}
