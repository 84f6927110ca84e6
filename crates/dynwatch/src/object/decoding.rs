//! Decoding a record, and keeping the result: for good on request, and else while the object is read often.
//!
//! A state of an object is *hot* from its second read, so that one pass over a whole cache keeps nothing. The hot
//! objects of the whole process share one budget. When that is spent, the oldest goes unless it has been read meanwhile.

use std::{
    any::Any,
    collections::VecDeque,
    panic::catch_unwind,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::record::{Flag, Record, Stored};
use crate::{
    base::text::{cut, one_line, without_values},
    values::error::{Error, Result},
};

/// Counted as JSON. Decoded, a typed object takes about three times that, and a `DynamicObject` ten times.
const HOT_BYTES: usize = 512 << 10;

pub(crate) type Decoded = Arc<dyn Any + Send + Sync>;

static HOT: Mutex<Hot> = Mutex::new(Hot::new());

struct Hot {
    /// Oldest first, with their sizes. Weak, so that a state which has been replaced is freed at once.
    records: VecDeque<(Weak<Stored>, usize)>,
    bytes: usize,
}

impl Hot {
    const fn new() -> Self {
        Self { records: VecDeque::new(), bytes: 0 }
    }

    /// Gives the records that must make room. Those that stay go to `spared`, so that none is freed under the lock.
    fn admit(&mut self, record: &Record, spared: &mut Vec<Record>) -> Vec<Record> {
        let (size, mut cooled) = (record.json_len(), Vec::new());
        while self.bytes + size > HOT_BYTES
            && let Some((oldest, its_size)) = self.records.pop_front()
        {
            match oldest.upgrade().map(Record) {
                Some(record) if spared.len() <= self.records.len() && record.clear(Flag::ReadWhileHot) => {
                    spared.push(record);
                    self.records.push_back((oldest, its_size));
                }
                record => {
                    self.bytes -= its_size;
                    cooled.extend(record);
                }
            }
        }
        self.bytes += size;
        self.records.push_back((Arc::downgrade(&record.0), size));
        cooled
    }
}

impl Record {
    /// What a watch that keeps its objects decoded has left here.
    pub fn kept(&self) -> Option<Decoded> {
        self.has(Flag::Kept).then(|| self.0.decoded.lock().clone())?
    }

    /// Decodes as the watch's type. With `keep`, the result lasts as long as the record.
    pub fn decode<K: DeserializeOwned + Send + Sync + 'static>(&self, keep: bool) -> Result<Arc<K>> {
        let known = self.known::<K>();
        let (is_known, object) = (known.is_some(), known.map_or_else(|| self.decode_afresh(), Ok)?);
        match (keep, is_known) {
            (true, _) => self.keep(&object),
            (false, true) => _ = self.set(Flag::ReadWhileHot),
            (false, false) if self.set(Flag::Read) => self.keep_hot(object.clone()),
            (false, false) => {}
        }
        Ok(object)
    }

    /// For a read that is not repeated, such as an index's.
    pub fn decode_once<K: DeserializeOwned + Send + Sync + 'static>(&self) -> Result<Arc<K>> {
        self.known().map_or_else(|| self.decode_afresh(), Ok)
    }

    fn known<K: Send + Sync + 'static>(&self) -> Option<Arc<K>> {
        let decoded = self.0.decoded.lock().clone();
        decoded?.downcast().ok()
    }

    /// A failure is logged once, until the object decodes again.
    fn decode_afresh<K: DeserializeOwned>(&self) -> Result<Arc<K>> {
        let object = self.parse::<K>().inspect_err(|error| {
            if !self.set(Flag::FailedToDecode) {
                tracing::warn!("{error}");
            }
        })?;
        self.clear(Flag::FailedToDecode);
        Ok(Arc::new(object))
    }

    fn keep<K: Send + Sync + 'static>(&self, object: &Arc<K>) {
        if !self.has(Flag::Kept) {
            let mut slot = self.0.decoded.lock();
            let replaced = (!self.set(Flag::Kept)).then(|| slot.replace(object.clone()));
            // Users' destructors run under no lock.
            drop(slot);
            drop(replaced);
        }
    }

    fn keep_hot(&self, object: Decoded) {
        let mut slot = self.0.decoded.lock();
        if slot.is_some() || self.json_len() > HOT_BYTES / 4 {
            return drop(slot);
        }
        *slot = Some(object);
        drop(slot);
        let mut spared = Vec::new();
        let cooled = HOT.lock().admit(self, &mut spared);
        for record in cooled {
            let object = record.0.decoded.lock().take_if(|_| !record.has(Flag::Kept));
            drop(object);
        }
    }

    /// A panic in the type's `Deserialize` is an error for this object, like any other misfit.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let json = &*self.json();
        let parse = || {
            serde_json::from_str(json).map_err(|error| {
                // Tracking the path is slow, so it is done only after a failure.
                let again =
                    serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(json));
                let path = again.err().map(|error| error.path().to_string()).unwrap_or_default();
                one_line(&format!("{} at {}", without_values(&error), cut(path, 120)))
            })
        };
        catch_unwind(parse)
            .unwrap_or_else(|_| Err("the type's Deserialize panicked".into()))
            .map_err(|reason| Error::Decode { kind: self.kind().into(), key: self.key(), reason })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::record;

    fn of_size(bytes: usize) -> Record {
        record(&json!({"metadata": {"name": "a"}, "spec": "x".repeat(bytes)}))
    }

    fn read(record: &Record, keep: bool) -> Weak<Value> {
        Arc::downgrade(&record.decode(keep).unwrap())
    }

    /// In one test, since the budget is the whole process's.
    #[test]
    fn objects_stay_decoded_while_they_are_read_often_and_within_the_budget() {
        let is_held = |object: &Weak<Value>| object.strong_count() > 0;
        let (busy, kept, huge) = (of_size(1000), of_size(1000), of_size(HOT_BYTES / 2));
        assert!(!is_held(&read(&busy, false)), "one read keeps nothing");
        let (busy_object, _, _) = (read(&busy, false), read(&kept, false), read(&kept, false));
        let (kept_object, _) = (read(&kept, true), read(&huge, false));
        assert!(!is_held(&read(&huge, false)));

        let others = Vec::from_iter((0..200).map(|_| of_size(10_000)));
        let read_twice = |other| {
            let (_, _, object) = (read(&busy, false), read(other, false), read(other, false));
            object
        };
        let objects = Vec::from_iter(others.iter().map(read_twice));
        let held = objects.iter().filter(|object| is_held(object)).count();
        assert!((1..=HOT_BYTES / 10_000).contains(&held), "{held}");
        assert!(is_held(&busy_object) && is_held(&kept_object));

        drop((busy, others));
        assert!(!is_held(&busy_object) && !objects.iter().any(is_held), "they go with their records");
    }
}
