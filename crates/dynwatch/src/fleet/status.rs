use std::{fmt, time::Instant};

use crate::{Key, State, Unavailable, values::state::Wait};

/// Where another cluster stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterState {
    /// It has yet to answer for the first time.
    Connecting,
    /// It answers, and accepts the credentials.
    Connected,
    /// It gives no answer, or refuses the credentials. Its caches are kept, and it is tried again.
    Unreachable,
    /// Its Secret is malformed, or asks for what is not allowed.
    Refused,
}

impl ClusterState {
    pub(super) const ALL: [Self; 4] = [Self::Connecting, Self::Connected, Self::Unreachable, Self::Refused];
}

/// Another cluster at one moment. It comes from [`Manager::clusters`](crate::Manager::clusters).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The key of its Secret. One that was added from code has no namespace.
    pub name: Key,
    /// Its state.
    pub state: ClusterState,
    /// Why it is unreachable or refused; else empty.
    pub message: String,
    /// The UID of its namespace `kube-system`, once it has answered.
    pub uid: Option<String>,
}

impl ClusterStatus {
    /// As it follows "the cluster NAME".
    pub(super) fn trouble(&self) -> Option<String> {
        match self.state {
            ClusterState::Connecting => Some("has not answered yet".into()),
            ClusterState::Connected => None,
            ClusterState::Unreachable => Some(format!("is unreachable: {}", self.message)),
            ClusterState::Refused => Some(format!("is refused: {}", self.message)),
        }
    }
}

impl fmt::Display for ClusterStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cluster {} {}", self.name, self.trouble().as_deref().unwrap_or("is connected"))
    }
}

/// Why a pass cannot use a cluster.
#[derive(Clone, Debug)]
pub(crate) struct Lack {
    pub name: Key,
    pub reason: LackReason,
    /// As it follows "the cluster NAME".
    pub trouble: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LackReason {
    /// Since then, nothing is known either way.
    Pending(Instant),
    Absent,
    Unusable,
    /// The name no longer leads to where an owner has its children.
    Replaced,
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cluster {} {}", self.name, self.trouble)
    }
}

impl From<Lack> for Unavailable {
    fn from(lack: Lack) -> Self {
        let state =
            if matches!(lack.reason, LackReason::Pending(_)) { State::Probing } else { State::Failing };
        // No watch has this. The pass has a claim on the cluster, which wakes it.
        Self::new(lack, state, Wait { watch: u64::MAX, epoch: 0 })
    }
}
