use std::fmt;

/// What a write has done to an object in a [`History`](crate::History), or would do in a [`Plan`](crate::Plan).
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Effect {
    /// There was no such object.
    Create,
    /// It changes something other than the status.
    Update,
    /// It changes the status.
    Status,
    /// The object is deleted and made anew. A history has the two writes.
    Replace,
    /// The child is deleted because no pass wants it any more.
    Prune,
    /// The object is deleted for another reason.
    Delete,
    /// In a history: nothing was sent, or nothing came of it.
    Skip,
    /// In a history: the write was refused, or got no answer.
    Fail,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
