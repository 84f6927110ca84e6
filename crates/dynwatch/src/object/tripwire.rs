//! Tells afterwards that an object was deleted with `--cascade=orphan`. No I/O.
//!
//! Such a delete gives the object the finalizer `orphan`, which the garbage collector takes off within moments. An
//! operator that was down would find no trace of it. But when a write removes a field, the server takes that field out
//! of every entry of `managedFields`, and an entry may name a field that the object does not have yet. So we add one
//! that names that finalizer.

use serde_json::{Value, json};

use super::ManagedFields;

pub(super) const MANAGER: &str = "dynwatch/orphan-tripwire";
const ORPHAN: &str = r#"v:"orphan""#;
/// No object has it. Without it the entry would be left empty, and the server would drop it.
const ANCHOR: &str = r#"v:"dynwatch/never-set""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tripwire {
    Missing,
    Set,
    /// The object has had the finalizer `orphan`.
    Tripped,
}

impl Tripwire {
    pub(super) fn of(entry: &Value) -> Self {
        match entry["fieldsV1"]["f:metadata"]["f:finalizers"].get(ORPHAN) {
            _ if entry["manager"] != MANAGER => Self::Missing,
            Some(_) => Self::Set,
            None => Self::Tripped,
        }
    }

    /// The `managedFields` of `object`, with a new one.
    pub fn set_in(object: &Value) -> Vec<Value> {
        let entries = ManagedFields::of(object).entries.iter();
        let ours = json!({
            "manager": MANAGER, "operation": "Apply", "apiVersion": object["apiVersion"], "fieldsType": "FieldsV1",
            "fieldsV1": {"f:metadata": {"f:finalizers": {ANCHOR: {}, ORPHAN: {}}}},
        });
        entries.filter(|entry| entry["manager"] != MANAGER).cloned().chain([ours]).collect()
    }
}
