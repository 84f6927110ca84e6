//! Whether API servers can find this replica and trust it. It is ready only while they can.

use dynwatch::Failure;
use parking_lot::Mutex;

/// What stands against a call, by one target.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Obstacle {
    pub why: String,
    /// It does not count for a replica that cannot lead yet, which may take its being ready: the leader may be of a release
    /// without the hook, or an older hook may stand before its CRD.
    pub is_for_the_leader: bool,
}

/// By the position of the target.
pub(crate) struct Obstacles(Mutex<Vec<Option<Obstacle>>>);

impl Obstacle {
    pub fn new(why: String) -> Self {
        Self { why, is_for_the_leader: false }
    }
}

impl Obstacles {
    pub fn new(at_first: impl Iterator<Item = Option<Obstacle>>) -> Self {
        Self(Mutex::new(at_first.collect()))
    }

    pub(super) fn set(&self, position: usize, obstacle: Option<Obstacle>) {
        self.0.lock()[position] = obstacle;
    }

    pub fn check(&self, may_lead: bool) -> Result<(), Failure> {
        let all = self.0.lock();
        let first = all.iter().flatten().find(|obstacle| may_lead || !obstacle.is_for_the_leader);
        first.map_or(Ok(()), |obstacle| Err(obstacle.why.as_str().into()))
    }
}
