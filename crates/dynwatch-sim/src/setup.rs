//! What stays the same through an episode. It is drawn anew for each, so that rare mixes get their turn.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Two share a Lease. One runs without.
    pub replicas: usize,
    pub is_world: bool,
    pub has_selector: bool,
    pub has_cleanup: bool,
    /// It also makes once, replaces, edits, and writes its status in the middle of a pass.
    pub is_stateful: bool,
    /// Its passes also read and own kinds that it has not declared.
    pub has_claims: bool,
    /// Its watches compress, and one more watch trims the Parts.
    pub has_smaller_objects: bool,
    pub keeps_history: bool,
    /// Each pass that dynwatch skips is run aside.
    pub is_audited: bool,
    pub watches_crds: bool,
    pub apps: u8,
    pub longest_page: Option<usize>,
    /// Of a hundred waits inside a pass, how many take seconds.
    pub slow_passes: u8,
    /// Of a hundred pauses between steps, how many take seconds.
    pub long_pauses: u8,
}

impl Setup {
    pub fn draw(rng: &mut Rng) -> Self {
        let is_world = rng.u8(..4) == 0;
        let is_audited = !is_world && rng.bool();
        Self {
            replicas: if rng.u8(..3) == 0 { 2 } else { 1 },
            is_world,
            has_selector: rng.u8(..3) == 0,
            has_cleanup: !is_world && rng.bool(),
            is_stateful: rng.bool(),
            has_claims: rng.u8(..3) == 0,
            has_smaller_objects: rng.u8(..4) == 0,
            watches_crds: rng.u8(..5) > 0,
            apps: rng.u8(1..=4),
            longest_page: rng.bool().then(|| rng.usize(1..5)),
            slow_passes: [0, 3, 20][rng.usize(..3)],
            long_pauses: [2, 10, 30][rng.usize(..3)],
            keeps_history: !is_audited && rng.u8(..3) == 0,
            is_audited,
        }
    }
}
