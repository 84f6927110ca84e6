//! Conditions of dynwatch's own. They go in a write of their own, since the kind may have no place for them, and that must
//! not cost the user's status.

use serde_json::Value;

use super::{StatusWriter, draft::conditions, unsent::status_of};
use crate::{Condition, Error, object::Record, values::error::Result};

/// It parses nothing unless the object names the type.
pub(crate) fn stored_condition(object: &Record, type_: &str) -> Option<Value> {
    let status = object.json().contains(type_).then(|| status_of(object))?;
    conditions(&status).iter().find(|condition| condition["type"] == type_).cloned()
}

/// Drops what was not stored, also when the write is cancelled.
struct Discards<'a>(&'a StatusWriter<'a>);

impl Drop for Discards<'_> {
    fn drop(&mut self) {
        self.0.memory.lock().unsent.take().into_iter().for_each(|unsent| unsent.settle());
    }
}

impl StatusWriter<'_> {
    /// After the user's status.
    pub async fn write_aside(&self, set: &[Condition], removed: &[&str]) -> Result<()> {
        self.keep();
        if self.memory.lock().has_unsent() {
            return Err(Error::put_off("write a condition".into(), "the rest of the status is not stored"));
        }
        let _discards = Discards(self);
        set.iter().for_each(|condition| self.set_condition(condition));
        removed.iter().for_each(|type_| self.remove_condition(type_));
        self.write_so_far().await
    }
}
