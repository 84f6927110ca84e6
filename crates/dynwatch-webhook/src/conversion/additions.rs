//! Takes out of a converted object what comes only from fields that its source lacked.
//!
//! A Rust type fills those in: `None` becomes a null, and a default a value. The server would then take them for fields
//! that someone has set, and keep them when their applier drops them.
//!
//! The user's function may rename or compute anything, so names tell nothing. It is called again with other values in the
//! filled fields, and what then changes in the result has come from them. That goes only if nothing is lost by it.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use json_patch::jsonptr::PointerBuf;
use serde_json::Value;

use super::{
    Converter, schema,
    version::{Reading, Version},
};

/// If the fields cannot be dealt with all at once, so many are tried one by one.
const MAX_SINGLE_TRIES: usize = 64;

pub(super) struct Route<'a> {
    pub converter: &'a Converter,
    pub from: &'a Version,
    pub to: &'a Version,
}

struct Field<'a> {
    pointer: PointerBuf,
    schema: &'a Value,
}

/// The fields that the source lacks, and its type has a value for.
fn find_filled<'a>(
    given: &Value,
    seen: &Value,
    schema: &'a Value,
    at: &PointerBuf,
    found: &mut Vec<Field<'a>>,
) {
    match (given, seen) {
        (Value::Null, Value::Null) => {}
        (Value::Null, _) => found.push(Field { pointer: at.clone(), schema }),
        (Value::Object(_), Value::Object(fields)) => {
            for (name, field) in fields
                .iter()
                .filter(|(name, field)| given[name] != **field && !(at.is_root() && *name == "metadata"))
            {
                find_filled(
                    &given[name],
                    field,
                    schema::of_field(schema, name),
                    &at.with_trailing_token(name),
                    found,
                );
            }
        }
        (Value::Array(given), Value::Array(seen)) if given.len() == seen.len() => {
            for (position, (given, seen)) in given.iter().zip(seen).enumerate() {
                find_filled(given, seen, &schema["items"], &at.with_trailing_token(position), found);
            }
        }
        _ => {}
    }
}

/// Free-form parts have no schema, and their nulls are values.
fn find_nulls<'a>(value: &Value, schema: &'a Value, at: &PointerBuf, found: &mut Vec<Field<'a>>) {
    match value {
        Value::Object(fields) => {
            for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
                found.extend(
                    fields
                        .get(name)
                        .filter(|field| field.is_null())
                        .map(|_| Field { pointer: at.with_trailing_token(name), schema }),
                );
                find_nulls(&value[name], schema, &at.with_trailing_token(name), found);
            }
            for (name, field) in fields.iter().filter(|_| schema["additionalProperties"].is_object()) {
                find_nulls(field, &schema["additionalProperties"], &at.with_trailing_token(name), found);
            }
        }
        Value::Array(items) => {
            for (position, item) in items.iter().enumerate() {
                find_nulls(item, &schema["items"], &at.with_trailing_token(position), found);
            }
        }
        _ => {}
    }
}

/// The fields of `value` that `other` has otherwise, each after those in it.
fn find_differing(value: &Value, other: &Value, at: &PointerBuf, found: &mut Vec<PointerBuf>) {
    for (name, field) in
        value.as_object().into_iter().flatten().filter(|(name, field)| other[name] != **field)
    {
        let at = at.with_trailing_token(name);
        match (field, &other[name]) {
            (Value::Array(items), Value::Array(others))
                if items.len() == others.len() && items.iter().all(Value::is_object) =>
            {
                for (position, (item, other)) in items.iter().zip(others).enumerate() {
                    find_differing(item, other, &at.with_trailing_token(position), found);
                }
            }
            (_, other) => {
                find_differing(field, other, &at, found);
                found.push(at);
            }
        }
    }
}

/// A map goes only once it is empty.
fn without(object: &Value, pointers: &[PointerBuf]) -> Value {
    let mut object = object.clone();
    for pointer in pointers {
        if pointer
            .resolve(&object)
            .is_ok_and(|field| field.as_object().is_none_or(|fields| fields.is_empty()))
        {
            pointer.delete(&mut object);
        }
    }
    object
}

/// Whether two objects are alike in all that `given` has.
fn agree_on(given: &Value, first: &Value, second: &Value) -> bool {
    match given {
        Value::Null => true,
        _ if first.is_null() != second.is_null() => false,
        Value::Object(fields) => {
            fields.iter().all(|(name, field)| agree_on(field, &first[name], &second[name]))
        }
        Value::Array(items) => {
            first.as_array().map(Vec::len) == second.as_array().map(Vec::len)
                && items.iter().enumerate().all(|(at, item)| agree_on(item, &first[at], &second[at]))
        }
        _ => first == second,
    }
}

/// What a smaller form of the result must keep.
enum Standard<'a> {
    /// It is read as this.
    Meaning(Value),
    /// Converted back, it has these fields of the source as the whole result has them.
    Source { given: &'a Value, back: Value },
}

impl Route<'_> {
    pub async fn without_additions(&self, converted: Value, given: &Value, reading: &Reading) -> Value {
        let root = PointerBuf::root();
        let (mut nulls, mut filled) = (Vec::new(), Vec::new());
        find_nulls(&converted, &self.to.schema, &root, &mut nulls);
        find_filled(given, &reading.seen, &self.from.schema, &root, &mut filled);
        if nulls.is_empty() && filled.is_empty() {
            return converted;
        }
        let mut added = self.derived_from(&filled, &reading.seen, &converted).await;
        // A map that the source has too is no addition. The server writes one that it has emptied as a null.
        let mut emptied = Vec::new();
        find_nulls(given, &self.from.schema, &root, &mut emptied);
        emptied.retain(|field| field.schema["type"] == "object");
        let from_emptied = self.derived_from(&emptied, &reading.seen, &converted).await;
        let (kept, nulls): (Vec<_>, Vec<_>) = nulls
            .into_iter()
            .partition(|null| null.schema["type"] == "object" && from_emptied.contains(&null.pointer));
        let nulls = Vec::from_iter(nulls.into_iter().map(|null| null.pointer));
        added.retain(|pointer| {
            let is_map = |object: &Value| pointer.resolve(object).is_ok_and(Value::is_object);
            !(is_map(given)
                || (is_map(&converted) && from_emptied.contains(pointer))
                || kept.iter().any(|null| null.pointer == *pointer))
        });
        // The server gives each object that it stores its defaults, so this one is part of an apply. Any other must mean the
        // same afterwards.
        let is_partial =
            reading.completed.is_some() || filled.iter().any(|field| field.schema.get("default").is_some());
        let back = if is_partial { self.convert_back(&converted).await } else { None };
        let meaning = Standard::Meaning(converted.clone());
        let converted = self.reduced(converted, &nulls, &meaning).await;
        self.reduced(converted, &added, &back.map_or(meaning, |back| Standard::Source { given, back })).await
    }

    /// A function may refuse values that we have made up, or panic on them.
    async fn try_call(&self, object: &Value, from: &Version, to: &Version) -> Option<Value> {
        AssertUnwindSafe(async { self.converter.call(object, from, to).await })
            .catch_unwind()
            .await
            .ok()?
            .ok()
    }

    async fn convert_back(&self, object: &Value) -> Option<Value> {
        self.try_call(&self.to.read(object).ok()?.seen, self.to, self.from).await
    }

    /// The fields of `converted` that change with these.
    async fn derived_from(&self, filled: &[Field<'_>], seen: &Value, converted: &Value) -> Vec<PointerBuf> {
        let mut found = Vec::new();
        let all = (!filled.is_empty()).then_some(filled);
        for (number, fields) in all.into_iter().chain(filled.chunks(1).take(MAX_SINGLE_TRIES)).enumerate() {
            let mut varied = seen.clone();
            for Field { pointer, schema } in fields {
                pointer.resolve_mut(&mut varied).into_iter().for_each(|value| schema::vary(value, schema));
            }
            let Some(other) = self.try_call(&varied, self.from, self.to).await else { continue };
            find_differing(converted, &other, &PointerBuf::root(), &mut found);
            if number == 0 {
                break;
            }
        }
        found
    }

    async fn meets(&self, object: &Value, standard: &Standard<'_>) -> bool {
        match standard {
            Standard::Meaning(whole) => self
                .to
                .read(object)
                .is_ok_and(|reading| reading.completed.is_none() && reading.seen == *whole),
            Standard::Source { given, back } => {
                self.convert_back(object).await.is_some_and(|now| agree_on(given, &now, back))
            }
        }
    }

    async fn reduced(&self, mut object: Value, pointers: &[PointerBuf], standard: &Standard<'_>) -> Value {
        let all = (!pointers.is_empty()).then_some(pointers);
        for (number, pointers) in all.into_iter().chain(pointers.chunks(1).take(MAX_SINGLE_TRIES)).enumerate()
        {
            let smaller = without(&object, pointers);
            if self.meets(&smaller, standard).await {
                object = smaller;
                if number == 0 {
                    break;
                }
            }
        }
        object
    }
}
