//! Puts what an apply sends over what is stored.

use serde_json::Value;

use crate::schema::Schema;

pub fn merge(schema: &Schema, stored: &mut Value, applied: &Value) {
    if !schema.is_granular(stored) {
        return applied.clone_into(stored);
    }
    match (stored, applied) {
        (_, Value::Null) => {}
        (stored @ Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(name, field)| merge(schema.field(name), &mut stored[name], field));
        }
        (Value::Array(items), Value::Array(applied)) => *items = merge_items(schema, items, applied),
        (stored, _) => applied.clone_into(stored),
    }
}

/// The applied items come in their own order. The others keep their places among them, as far as that allows.
fn merge_items(schema: &Schema, stored: &[Value], applied: &[Value]) -> Vec<Value> {
    let [stored_steps, applied_steps] =
        [stored, applied].map(|items| Vec::from_iter(items.iter().map(|item| schema.item_step(item))));
    let stored_position =
        |position: usize| stored_steps.iter().position(|step| *step == applied_steps[position]);
    let merged = |position: usize| {
        let mut item = stored_position(position).map_or(Value::Null, |known| stored[known].clone());
        merge(schema.item(), &mut item, &applied[position]);
        item
    };
    let mut all = Vec::new();
    let mut taken = 0;
    for (item, step) in stored.iter().zip(&stored_steps) {
        let next_shared = (taken..applied.len()).find(|position| stored_position(*position).is_some());
        if !applied_steps.contains(step) {
            all.push(item.clone());
        } else if let Some(shared) = next_shared.filter(|shared| applied_steps[*shared] == *step) {
            all.extend((taken..=shared).map(merged));
            taken = shared + 1;
        }
    }
    all.extend((taken..applied.len()).map(merged));
    all
}
