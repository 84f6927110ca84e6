//! Walks JSON text, so that only the parts which matter are parsed.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::values::difference::{add_changed_paths, is_ignored, step};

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

/// A field's name, and its JSON in each of two maps that has it.
type Pair<'a> = (Cow<'a, str>, [Option<&'a str>; 2]);

/// The fields whose texts differ. As long as `new` goes on like `old`, it is only compared and not read.
fn unlike_fields<'a>(old: &'a str, new: &'a str) -> Option<Vec<Pair<'a>>> {
    let old_fields = fields(old)?;
    let mut unlike = Vec::new();
    let mut rest = new;
    let mut compared = 0;
    for (name, value) in &old_fields {
        let start = value.as_ptr().addr() - old.as_ptr().addr();
        let Some(from_value) = rest.strip_prefix(&old[compared..start]) else {
            return unlike_by_name(old_fields, new);
        };
        compared = start + value.len();
        rest = match from_value.strip_prefix(value).filter(|after| after.starts_with([',', '}'])) {
            Some(after) => after,
            None => {
                let mut values = serde_json::Deserializer::from_str(from_value).into_iter::<&RawValue>();
                unlike.push((name.clone(), [Some(*value), Some(values.next()?.ok()?.get())]));
                &from_value[values.byte_offset()..]
            }
        };
    }
    if rest == &old[compared..] { Some(unlike) } else { unlike_by_name(old_fields, new) }
}

fn unlike_by_name<'a>(old_fields: Vec<(Cow<'a, str>, &'a str)>, new: &'a str) -> Option<Vec<Pair<'a>>> {
    let mut pairs = BTreeMap::<_, [Option<&str>; 2]>::new();
    for (side, fields) in [old_fields, fields(new)?].into_iter().enumerate() {
        fields.into_iter().for_each(|(name, value)| pairs.entry(name).or_default()[side] = Some(value));
    }
    Some(pairs.into_iter().filter(|(_, [old, new])| old != new).collect())
}

/// `None` if one does not parse.
fn parse_both(texts: [Option<&str>; 2]) -> Option<[Option<Value>; 2]> {
    let [old, new] = texts.map(|json| json.map(serde_json::from_str).transpose().ok());
    Some([old?, new?])
}

/// Whether two maps are equal in each field that is not `excused`.
pub(super) fn is_alike_but(old: &str, new: &str, excused: impl Fn(&str, [Option<&str>; 2]) -> bool) -> bool {
    let is_alike = |(name, texts): Pair<'_>| {
        excused(&name, texts) || parse_both(texts).is_some_and(|[old, new]| old == new)
    };
    unlike_fields(old, new).is_some_and(|unlike| unlike.into_iter().all(is_alike))
}

/// The paths of the first few fields that differ. Only those fields are parsed.
pub(super) fn unlike_paths(old: &str, new: &str) -> Vec<String> {
    fn add(paths: &mut Vec<String>, path: &str, texts: [Option<&str>; 2], levels: usize) {
        if is_ignored(path) {
            return;
        }
        if let [Some(old), Some(new)] = texts
            && levels > 0
            && let Some(unlike) = unlike_fields(old, new)
        {
            let mut unlike = Vec::from_iter(
                unlike.into_iter().map(|(name, texts)| ([path, &step(&name)].concat(), texts)),
            );
            unlike.sort_unstable();
            unlike.into_iter().for_each(|(path, texts)| add(paths, &path, texts, levels - 1));
        } else if let Some([old, new]) = parse_both(texts) {
            add_changed_paths(paths, path, old.as_ref(), new.as_ref());
        }
    }
    let mut paths = Vec::new();
    add(&mut paths, "", [Some(old), Some(new)], COMPARED_LEVELS);
    paths
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        testing::{any_json, seeded},
        values::difference::changed_paths,
    };

    #[test]
    fn a_number_that_begins_like_the_old_one_differs() {
        assert_eq!(unlike_paths(r#"{"a":1,"b":2}"#, r#"{"a":10,"b":2}"#), ["a"]);
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn leaving_out_what_is_alike_hides_no_difference(old in any_json(), patch in any_json(), depth in 0..5) {
            let [old, patch] = [old, patch].map(|value| (0..depth).fold(value, |value, _| serde_json::json!({"a": value})));
            let mut new = old.clone();
            json_patch::merge(&mut new, &patch);
            for text in [format!("{new}"), format!("{new:#}")] {
                prop_assert_eq!(unlike_paths(&old.to_string(), &text), changed_paths(&old, &new));
                let are_maps = old.is_object() && new.is_object();
                prop_assert_eq!(is_alike_but(&old.to_string(), &text, |_, _| false), are_maps && old == new);
            }
        }
    }
}
