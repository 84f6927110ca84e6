//! Moves a lane to another version of its kind, with no gap and no false deletion.
//!
//! The old version is watched all along. The new one is listed and then watched into a store of its own, until that has
//! caught up with all that the old watch has delivered. Only then are the two swapped, so no event is undone.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::Notify;

use super::Informer;
use crate::{
    cluster::{
        cache::{Difference, Store},
        server::{Delivery, Fault, Feed, Report},
    },
    object::version_number,
};

/// How far the old watch has got since the new version's list began, as a resourceVersion.
#[derive(Default)]
pub(super) struct Lead(AtomicU64);

impl Lead {
    const UNKNOWN: u64 = u64::MAX;

    pub fn advance(&self, version: u64) {
        // Zero stands for a resourceVersion that is no number.
        self.0.fetch_max(if version == 0 { Self::UNKNOWN } else { version }, Relaxed);
    }

    /// The new version must be listed again, as when a list of the old one has found changes.
    pub fn lose_track(&self) {
        self.advance(Self::UNKNOWN);
    }
}

pub(super) struct Switch {
    feed: Feed,
    store: Store,
    lead: Arc<Lead>,
    reached: u64,
    /// The lane's store, and how many writes it had taken when the list began.
    target: Arc<Store>,
    listed_after: u64,
}

impl Switch {
    pub fn new(feed: Feed, lead: Arc<Lead>, target: Arc<Store>) -> Box<Self> {
        Box::new(Self { feed, store: Store::default(), lead, reached: 0, target, listed_after: 0 })
    }

    pub fn feed(&self) -> &Feed {
        &self.feed
    }

    /// Ends when it is ready for [`Self::swap_into`], or at a failure. It can then be run again.
    pub async fn run(&mut self, informer: &Informer) -> Result<(), (&'static str, Fault)> {
        loop {
            match self.lead.0.load(Relaxed) {
                _ if !self.feed.is_watching() => {}
                Lead::UNKNOWN => self.feed.relist(),
                lead if self.reached >= lead => return Ok(()),
                _ => {}
            }
            let stores = !self.feed.query.selection.changes_only;
            let (Self { feed, store, lead, reached, target, listed_after }, mut changes, moved_on) =
                (&mut *self, Vec::new(), Notify::new());
            let mut take = |delivery: Delivery<'_>| {
                match &delivery {
                    // A list is consistent, so it holds all that was delivered before it began.
                    Delivery::ListStarted => {
                        lead.0.store(0, Relaxed);
                        *listed_after = target.writes();
                    }
                    Delivery::Page(_) => {}
                    Delivery::ListEnded(version) => *reached = version_number(version),
                    Delivery::Bookmark(version) => {
                        *reached = version_number(version);
                        moved_on.notify_one();
                    }
                    Delivery::Changed(record) | Delivery::Deleted(record) => {
                        *reached = record.version_number();
                        moved_on.notify_one();
                    }
                }
                if stores {
                    super::sink::fill(store, informer.pack(delivery), &mut changes);
                    changes.clear();
                }
            };
            tokio::select! {
                biased;
                () = moved_on.notified() => {}
                report = feed.step(&|_, _| None, &mut take) => if let Report::Failed { verb, fault } = report {
                    return Err((verb, fault));
                },
            }
        }
    }

    /// Gives the feed, which goes on with its open watch.
    pub fn swap_into(self, changes: &mut Vec<Difference>) -> Feed {
        self.target.swap(self.store.delivered(), &self.reached.to_string(), self.listed_after, changes);
        self.feed
    }
}
