//! Tells the event of a controller's own status write from other changes.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::object::Record;

enum Write {
    /// Its event can arrive before its answer, so events are held back until that is known.
    Sent {
        after: u64,
        newest_held: u64,
    },
    Stored(u64),
}

/// By UID. An entry lasts until its event, or a later one, has come.
#[derive(Default)]
pub(crate) struct OwnWrites(Mutex<HashMap<Box<str>, Write>>);

impl OwnWrites {
    /// Whether an event for this state of an object should be dropped.
    pub fn absorbs(&self, object: &Record) -> bool {
        let (mut writes, version) = (self.0.lock(), object.version_number());
        match writes.get_mut(object.uid()) {
            Some(Write::Sent { after, newest_held }) if version > *after => {
                *newest_held = version;
                true
            }
            Some(&mut Write::Stored(own)) if version >= own => {
                writes.remove(object.uid()).is_some() && version == own
            }
            _ => false,
        }
    }

    pub fn forget(&self, object: &Record) {
        self.0.lock().remove(object.uid());
    }

    pub(super) fn begin<'a>(&'a self, object: &'a Record) -> Sending<'a> {
        self.0
            .lock()
            .insert(object.uid().into(), Write::Sent { after: object.version_number(), newest_held: 0 });
        Sending { writes: self, object }
    }
}

pub(super) struct Sending<'a> {
    writes: &'a OwnWrites,
    object: &'a Record,
}

impl Sending<'_> {
    /// True if an event was held back that was not this write's.
    pub fn end(self, stored: &Record) -> bool {
        let (mut writes, own) = (self.writes.0.lock(), stored.version_number());
        let Some(Write::Sent { after, newest_held }) = writes.remove(self.object.uid()) else { return false };
        if own > after.max(newest_held) {
            writes.insert(self.object.uid().into(), Write::Stored(own));
        }
        newest_held > own
    }
}

/// A write that fails or is cancelled is followed by another pass, which sees what was held back.
impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let mut writes = self.writes.0.lock();
        if matches!(writes.get(self.object.uid()), Some(Write::Sent { .. })) {
            writes.remove(self.object.uid());
        }
    }
}
