//! Tells the event of a controller's own status write from other changes, so that it causes no pass.

/// The numbers are resourceVersions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OwnWrite {
    #[default]
    None,
    /// The write's event can arrive before its answer, so newer events are held back until the answer tells which is
    /// ours.
    Sent { after: u64, newest_held: u64 },
    /// The write was stored, and its event is still to come.
    Stored(u64),
}

impl OwnWrite {
    /// Whether the event for this version should be dropped.
    pub fn absorbs(&mut self, version: u64) -> bool {
        match self {
            Self::Sent { after, newest_held } if version > *after => {
                *newest_held = version;
                true
            }
            &mut Self::Stored(own) if version >= own => {
                *self = Self::None;
                version == own
            }
            _ => false,
        }
    }

    pub fn begin(&mut self, after: u64) {
        *self = Self::Sent { after, newest_held: 0 };
    }

    /// The write was stored as `own`. True if someone else's event was held back, so that another pass is due.
    pub fn stored(&mut self, own: u64) -> bool {
        let Self::Sent { after, newest_held } = std::mem::take(self) else { return false };
        if own > after.max(newest_held) {
            *self = Self::Stored(own);
        }
        newest_held > own
    }

    /// Stops holding events back for a write that has failed or was cancelled. In both cases another pass follows, and
    /// sees them.
    pub fn abandon(&mut self) {
        if matches!(self, Self::Sent { .. }) {
            *self = Self::None;
        }
    }
}
