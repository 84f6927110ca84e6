//! Tells the events of a controller's own status writes from other changes, so that they cause no pass.

/// A pass can write its status several times. The events of more writes than this cause a pass.
const MAX_AWAITED: usize = 16;

/// The numbers are resourceVersions.
#[derive(Debug, Default)]
pub(crate) struct OwnWrites {
    /// The writes that were stored, and whose events are still to come.
    awaited: Vec<u64>,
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

    /// Whether the event for this version should be dropped.
    pub fn absorbs(&mut self, version: u64) -> bool {
        let is_own = self.awaited.contains(&version);
        self.awaited.retain(|own| *own > version);
        self.awaited.shrink_to_fit();
        let holding = self.sent.as_mut().filter(|sent| version > sent.after);
        holding.map(|sent| sent.newest_held = version).is_some() || is_own
    }

    pub fn begin(&mut self, after: u64) {
        // Later ones have been taken back by a restore of etcd.
        self.awaited.retain(|own| *own <= after);
        self.awaited.truncate(MAX_AWAITED - 1);
        self.sent = Some(UnderWay { after, newest_held: 0 });
    }

    /// The write was stored as `own`. True if someone else's event was held back, so that another pass is due.
    pub fn stored(&mut self, own: u64) -> bool {
        let Some(UnderWay { after, newest_held }) = self.sent.take() else { return false };
        if own > after.max(newest_held) {
            self.awaited.push(own);
        }
        newest_held > own
    }

    /// Stops holding events back for a write that has failed or was cancelled. True if it has held one back.
    pub fn abandon(&mut self) -> bool {
        self.sent.take().is_some_and(|sent| sent.newest_held > 0)
    }
}
