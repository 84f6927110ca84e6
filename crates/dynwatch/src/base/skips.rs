//! What a manager has left out. Each is counted, and logged the first time.

use parking_lot::Mutex;

use super::{
    scrape::Scrape,
    text::{LoggedLines, one_line},
};

#[derive(Clone, Copy)]
pub enum Skipped {
    DiscoveryEntry,
    ListItem,
    Deletion,
    VersionSwitch,
    Connection,
    Status,
    Prune,
    Event,
    Lookout,
    Withdrawal,
    Metrics,
    Crd,
    Webhook,
    Write,
    Credentials,
    Leftover,
    Standby,
    Cluster,
}

const LABELS: [&str; 18] = [
    "discovery_entry",
    "list_item",
    "deletion",
    "version_switch",
    "connection",
    "status",
    "prune",
    "event",
    "lookout",
    "withdrawal",
    "metrics",
    "crd",
    "webhook",
    "write",
    "credentials",
    "leftover",
    "standby",
    "cluster",
];

#[derive(Default)]
pub struct Skips(Mutex<([u64; LABELS.len()], LoggedLines)>);

impl Skips {
    /// `line` is called only if `count` is not zero.
    pub fn note(&self, what: Skipped, count: usize, line: impl FnOnce() -> String) {
        if count == 0 {
            return;
        }
        let (line, mut tally) = (one_line(&line()), self.0.lock());
        let (counts, logged) = &mut *tally;
        counts[what as usize] += count as u64;
        let is_new = logged.insert(line.clone());
        drop(tally);
        if is_new {
            tracing::warn!("{line}");
        }
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let counts = self.0.lock().0;
        for (what, total) in LABELS.into_iter().zip(counts) {
            scrape.counter(
                "dynwatch_skipped_total",
                "What was left out or dropped.",
                &[("what", what)],
                total,
            );
        }
    }
}
