//! Objects that are made up from a schema, and parts of them. No I/O.

use fastrand::Rng;
use serde_json::{Map, Value, json};

fn names(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Those of an enum of objects.
fn variants(schema: &Value) -> &[Value] {
    schema["oneOf"].as_array().or(schema["anyOf"].as_array()).map_or(&[], Vec::as_slice)
}

fn is_optional(schema: &Value, name: &str) -> bool {
    variants(schema)
        .iter()
        .chain([schema])
        .all(|schema| names(&schema["required"]).all(|required| required != name))
}

/// It heeds types, enums and bounds, and no pattern or rule. Half of the values are zero, false or empty, since those are
/// the ones that get lost.
pub(crate) fn sample(schema: &Value, rng: &mut Rng) -> Value {
    let bound = |name: &str| schema[name].as_f64().map(|bound| bound as i64);
    let mut size = |least: &str, most: &str| {
        let least = bound(least).unwrap_or(bound(most).unwrap_or_default().min(0));
        least.saturating_add(rng.i64(-2..=2).max(0)).min(bound(most).unwrap_or(i64::MAX))
    };
    match schema["type"].as_str().unwrap_or_default() {
        _ if let Some(all) = schema["enum"].as_array() => rng
            .choice(Vec::from_iter(all.iter().filter(|value| !value.is_null())))
            .cloned()
            .unwrap_or_default(),
        "boolean" => rng.bool().into(),
        "integer" | "number" => size("minimum", "maximum").into(),
        "string" if schema["format"] == "date-time" => format!("200{}-01-01T00:00:00Z", rng.u8(..10)).into(),
        "string" if schema["format"] == "byte" => "YQ==".into(),
        "string" => (0..size("minLength", "maxLength")).map(|_| rng.lowercase()).collect::<String>().into(),
        "array" => (0..size("minItems", "maxItems")).map(|_| sample(&schema["items"], rng)).collect(),
        "object" if schema["additionalProperties"].is_object() => {
            let keys = 0..size("minProperties", "maxProperties");
            keys.map(|key| (format!("k{key}"), sample(&schema["additionalProperties"], rng))).collect()
        }
        "object" => {
            let variant = rng.choice(variants(schema)).unwrap_or(&Value::Null);
            let mut fields = Map::new();
            for (name, field) in schema["properties"].as_object().into_iter().flatten() {
                let is_due = [schema, variant]
                    .iter()
                    .any(|schema| names(&schema["required"]).any(|required| required == name));
                if is_due || (is_optional(schema, name) && rng.u8(..3) > 0) {
                    fields.insert(name.clone(), sample(field, rng));
                }
            }
            fields.into()
        }
        _ => json!(rng.u8(..3)),
    }
}

/// Drops about half of the optional fields, outside of lists and maps.
pub(crate) fn thin_out(value: &mut Value, schema: &Value, rng: &mut Rng) {
    let Some(fields) = value.as_object_mut() else { return };
    let whole = fields.clone();
    fields.retain(|name, field| {
        let Some(below) = schema["properties"].get(name) else { return true };
        thin_out(field, below, rng);
        !is_optional(schema, name) || rng.bool()
    });
    // The server makes a null of a map that an apply empties, with or without a conversion.
    if fields.is_empty() {
        *fields = whole;
    }
}
