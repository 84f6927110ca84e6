//! Objects that have several variants of one enum. No I/O.
//!
//! An apply that switches to another variant is merged with the stored object, and converted, before the old variant is
//! taken out. No Rust enum can hold that, so each variant is converted by itself, and the results are laid together.

use serde_json::Value;

use super::schema::{of_field, required};

/// One form for each variant, of the enum that has most. Empty if no enum has several. One that is null counts only if the
/// object `is_unreadable`.
pub(super) fn split(object: &Value, schema: &Value, is_unreadable: bool) -> Vec<Value> {
    let form = |choice| {
        let mut form = object.clone();
        (keep_one(&mut form, schema, choice), form)
    };
    let (count, first) = form(0);
    if count < 2 && !(is_unreadable && first != *object) {
        Vec::new()
    } else {
        [first].into_iter().chain((1..count).map(|choice| form(choice).1)).collect()
    }
}

/// Gives the most variants that an enum had.
fn keep_one(value: &mut Value, schema: &Value, choice: usize) -> usize {
    let below = match value {
        Value::Array(items) => items.iter_mut().map(|item| keep_one(item, &schema["items"], choice)).max(),
        Value::Object(fields) => {
            let variants = schema["oneOf"].as_array().into_iter().flatten();
            let is_set = |name: &str| fields.get(name).is_some_and(|field| !field.is_null());
            let present = Vec::from_iter(variants.clone().filter(|variant| required(variant).all(is_set)));
            if let Some(kept) = present.get(choice).or(present.last()) {
                let others =
                    variants.flat_map(required).filter(|name| required(kept).all(|own| own != *name));
                others.for_each(|name| drop(fields.remove(name)));
            }
            fields
                .iter_mut()
                .map(|(name, field)| keep_one(field, of_field(schema, name), choice))
                .chain([present.len()])
                .max()
        }
        _ => None,
    };
    below.unwrap_or_default()
}

/// False if they have different values in one field.
pub(super) fn unite(sum: &mut Value, more: &Value) -> bool {
    match (sum, more) {
        (_, Value::Null) => true,
        (sum @ Value::Null, more) => {
            sum.clone_from(more);
            true
        }
        (Value::Object(sum), Value::Object(more)) => {
            more.iter().all(|(name, field)| unite(sum.entry(name).or_insert(Value::Null), field))
        }
        (Value::Array(sum), Value::Array(more)) if sum.len() == more.len() => {
            sum.iter_mut().zip(more).all(|(sum, more)| unite(sum, more))
        }
        (sum, more) => sum == more,
    }
}
