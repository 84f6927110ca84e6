//! Tells the events of a controller's own status writes from other changes, so that they cause no pass.

use crate::object::{Receipt, Record};

/// A pass can write its status several times. The events of more writes than this cause a pass.
const MAX_AWAITED: usize = 16;

/// The numbers are resourceVersions.
#[derive(Debug, Default)]
pub(crate) struct OwnWrites {
    /// The writes that were stored, and whose events are still to come.
    awaited: Vec<(u64, Receipt)>,
    /// A write's event can arrive before its answer, so newer events are held back until the answer tells which is
    /// ours.
    sent: Option<UnderWay>,
}

#[derive(Debug)]
struct UnderWay {
    after: u64,
    newest_held: u64,
}

impl OwnWrites {
    pub fn is_idle(&self) -> bool {
        self.awaited.is_empty() && self.sent.is_none()
    }

    /// Whether the event for this state should be dropped.
    pub fn absorbs(&mut self, object: &Record) -> bool {
        let version = object.version_number();
        let is_own = self.awaited.iter().any(|(own, left)| *own == version && *left == Receipt::of(object));
        self.awaited.retain(|(own, _)| *own > version);
        self.awaited.shrink_to_fit();
        let holding = self.sent.as_mut().filter(|sent| version > sent.after);
        holding.map(|sent| sent.newest_held = version).is_some() || is_own
    }

    pub fn begin(&mut self, after: u64) {
        // Later ones have been taken back by a restore of etcd.
        self.awaited.retain(|(own, _)| *own <= after);
        self.awaited.truncate(MAX_AWAITED - 1);
        self.sent = Some(UnderWay { after, newest_held: 0 });
    }

    /// The write has left `written`. True if someone else's event was held back, so that another pass is due.
    pub fn stored(&mut self, written: &Record) -> bool {
        let own = written.version_number();
        let Some(UnderWay { after, newest_held }) = self.sent.take() else { return false };
        if own > after.max(newest_held) {
            self.awaited.push((own, Receipt::of(written)));
        }
        newest_held > own
    }

    /// Stops holding events back for a write that has failed or was cancelled. True if it has held one back.
    pub fn abandon(&mut self) -> bool {
        self.sent.take().is_some_and(|sent| sent.newest_held > 0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::record;

    #[test]
    fn an_edit_that_has_the_version_of_our_write_after_a_restore_is_not_taken_for_it() {
        let sized = |size| {
            record(&json!({"metadata": {"name": "a", "resourceVersion": "2"}, "spec": {"size": size}}))
        };
        for (event, is_own) in [(sized(1), true), (sized(2), false)] {
            let mut writes = OwnWrites::default();
            writes.begin(1);
            assert!(!writes.stored(&sized(1)));
            assert_eq!(writes.absorbs(&event), is_own);
            assert!(writes.is_idle());
        }
    }
}
