//! Holds an object against the schema of its Rust type. No I/O.

use serde_json::{Value, json};

/// The path of a field that the schema lacks.
pub(super) fn unknown_field(value: &Value, schema: &Value) -> Option<String> {
    let below = |step: &dyn std::fmt::Display, path: String| format!("{step}.{path}");
    match value {
        Value::Object(fields) if schema["x-kubernetes-embedded-resource"] != true => {
            fields.iter().find_map(|(name, value)| {
                let known = schema["properties"].get(name).or(schema.get("additionalProperties"));
                let takes_any =
                    schema["properties"].is_null() || schema["x-kubernetes-preserve-unknown-fields"] == true;
                match known {
                    Some(schema) => unknown_field(value, schema).map(|path| below(name, path)),
                    None => (!takes_any).then(|| name.clone()),
                }
            })
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(at, item)| Some(below(&at, unknown_field(item, &schema["items"])?))),
        _ => None,
    }
}

pub(super) fn of_field<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"])
}

pub(super) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn variants(schema: &Value) -> &[Value] {
    schema["oneOf"].as_array().or(schema["anyOf"].as_array()).map_or(&[], Vec::as_slice)
}

/// Gives each required field that is missing the least value that its schema allows.
///
/// To see which fields an apply drops, the server takes the applier's former fields out of the object, and converts the
/// rest. Go's types read a missing field as zero, and the server counts on that. It uses only the paths of the result.
pub(super) fn complete(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            // Of an enum of objects, the variant that it has most of, and else the first.
            let has = |variant: &&Value| required(variant).filter(|name| fields.contains_key(*name)).count();
            let variant = variants(schema).iter().rev().max_by_key(has).unwrap_or(&Value::Null);
            for name in required(schema).chain(required(variant)) {
                fields.entry(name).or_insert(Value::Null);
            }
            for (name, value) in fields {
                complete(value, of_field(schema, name));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| complete(item, &schema["items"])),
        // The server leaves `null` where it has taken out all of a map or a list.
        Value::Null if schema["nullable"] != true => *value = least(schema),
        _ => {}
    }
}

/// Makes each part of `value` another that its type can hold.
pub(super) fn vary(value: &mut Value, schema: &Value) {
    let other_name = schema["enum"]
        .as_array()
        .and_then(|names| names.iter().find(|name| !name.is_null() && *name != value));
    let other_variant =
        variants(schema).iter().find(|variant| required(variant).any(|name| value.get(name).is_none()));
    *value = match value.take() {
        Value::Null => least(schema),
        same if schema["enum"].is_array() => other_name.cloned().unwrap_or(same),
        Value::Bool(flag) => (!flag).into(),
        Value::Number(number) => json!(if number.as_f64() == Some(1.0) { 2 } else { 1 }),
        Value::String(_) if schema["format"] == "date-time" => "1971-01-01T00:00:00Z".into(),
        Value::String(text) => format!("1{text}").into(),
        Value::Array(items) if items.is_empty() => json!([least(&schema["items"])]),
        Value::Array(_) => json!([]),
        Value::Object(_) if let Some(variant) = other_variant => {
            let mut object = Value::from_iter(required(variant).map(|name| (name, Value::Null)));
            complete(&mut object, schema);
            object
        }
        Value::Object(fields) if schema["properties"].is_null() => match fields.is_empty() {
            true => json!({"a": least(&schema["additionalProperties"])}),
            false => json!({}),
        },
        Value::Object(mut fields) => {
            fields.iter_mut().for_each(|(name, field)| vary(field, of_field(schema, name)));
            fields.into()
        }
    };
}

fn least(schema: &Value) -> Value {
    match schema["type"].as_str().unwrap_or_default() {
        _ if schema["enum"].is_array() => schema["enum"][0].clone(),
        "string" if schema["format"] == "date-time" => "1970-01-01T00:00:00Z".into(),
        "string" => "".into(),
        "integer" | "number" => json!(schema["minimum"].as_f64().unwrap_or_default().max(0.0).ceil() as i64),
        "boolean" => false.into(),
        "array" => json!([]),
        "object" => {
            let mut object = json!({});
            complete(&mut object, schema);
            object
        }
        _ if schema["x-kubernetes-int-or-string"] == true => "0".into(),
        _ => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_unknown_or_filled_in_at_any_depth() {
        let fields =
            json!({"n": {"type": "integer", "minimum": 1}, "mode": {"type": "string", "enum": ["a", "b"]}});
        let item = json!({"type": "object", "required": ["n", "mode"], "properties": fields});
        let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {}});
        let fields = json!({"one": item, "list": {"items": item}, "map": {"additionalProperties": item}, "open": open});
        let schema = json!({"required": ["one"], "properties": fields});

        let mut value = json!({"list": [{"n": 5}], "map": {"k": null}, "open": {"x": 1}});
        complete(&mut value, &schema);
        let least = json!({"n": 1, "mode": "a"});
        assert_eq!(
            value,
            json!({"one": least, "list": [{"n": 5, "mode": "a"}], "map": {"k": least}, "open": {"x": 1}})
        );
        assert_eq!(unknown_field(&value, &schema), None);
        for (pointer, path) in [("/list/0", "list.0.new"), ("/map/k", "map.k.new"), ("", "new")] {
            let mut newer = value.clone();
            newer.pointer_mut(pointer).unwrap()["new"] = 1.into();
            assert_eq!(unknown_field(&newer, &schema).as_deref(), Some(path));
        }
    }
}
