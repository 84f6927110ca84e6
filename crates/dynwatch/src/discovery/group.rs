//! Keeps one group's listing current, for all the watches in that group.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::DropGuard;

use super::listing::Listing;
use crate::{
    Kind,
    availability::{Crds, Lookup},
    pace::{Backoff, Throttle},
    server::Transport,
    tasks::{Tasks, after, sleep_until},
};

/// Discovery follows a CRD event within milliseconds. These tries span 2 s; the poll does the rest.
const CHASE_TRIES: u32 = 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct GroupView {
    pub listing: Option<Arc<Listing>>,
    /// With the time since when the CRD watch has been up.
    pub crds: Option<(Instant, Arc<Crds>)>,
}

impl GroupView {
    pub fn lookup(&self, kind: &Kind) -> Option<Lookup> {
        Some(self.listing.as_ref()?.lookup(kind, self.crds.as_ref()))
    }

    /// When a listing that found nothing was asked for, unless the CRD watch bears it out.
    pub fn unconfirmed_miss(&self) -> Option<Instant> {
        let asked = self.listing.as_ref().filter(|listing| listing.resources().next().is_none())?.asked;
        let confirmed = self.crds.as_ref().is_some_and(|(since, crds)| *since <= asked && crds.is_empty());
        (!confirmed).then_some(asked)
    }

    fn lags_crds(&self) -> bool {
        let (Some(listing), Some((_, crds))) = (&self.listing, &self.crds) else { return false };
        !listing.plurals().into_iter().eq(crds.keys())
    }
}

struct Shared {
    name: String,
    wanted_versions: Mutex<BTreeSet<String>>,
    wake: Notify,
    crd_event: AtomicBool,
    view: watch::Sender<GroupView>,
}

pub(crate) struct FollowedGroup {
    shared: Arc<Shared>,
    _task: DropGuard,
}

impl FollowedGroup {
    pub(super) fn start(
        name: &str,
        transport: Arc<Transport>,
        tasks: &Tasks,
        interval: Duration,
    ) -> Arc<Self> {
        let shared = Arc::new(Shared {
            name: name.into(),
            wanted_versions: Mutex::default(),
            wake: Notify::new(),
            crd_event: AtomicBool::new(false),
            view: watch::Sender::default(),
        });
        Arc::new(Self { _task: tasks.spawn(run(shared.clone(), transport, interval)).drop_guard(), shared })
    }

    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// Also asks for a fresh listing, since an old one cannot support a verdict.
    pub fn subscribe(&self, versions: &[String]) -> watch::Receiver<GroupView> {
        self.shared.wanted_versions.lock().extend(versions.iter().cloned());
        self.refresh();
        let mut view = self.shared.view.subscribe();
        view.mark_changed();
        view
    }

    /// Asks for a listing that begins after this call.
    pub fn refresh(&self) {
        self.shared.wake.notify_one();
    }

    /// `fingerprint` is the poll's, or `None` if the poll cannot tell.
    pub(super) fn refresh_unless(&self, fingerprint: Option<u64>) {
        // A listing that failed or is still to come has its own retry.
        let outdated = |listing: &Arc<Listing>| match listing.fault() {
            None => fingerprint != Some(listing.fingerprint),
            Some(_) => false,
        };
        if self.shared.view.borrow().listing.as_ref().is_some_and(outdated) {
            self.refresh();
        }
    }

    pub(super) fn set_crds(&self, crds: Option<(Instant, Arc<Crds>)>) {
        self.shared.view.send_if_modified(|view| {
            let changed = view.crds != crds;
            view.crds = crds;
            changed
        });
    }

    /// Asks again and again until discovery has caught up with the group's CRDs.
    pub(super) fn chase(&self) {
        self.shared.crd_event.store(true, Ordering::Relaxed);
        self.refresh();
    }
}

async fn run(shared: Arc<Shared>, transport: Arc<Transport>, interval: Duration) {
    let mut throttle = Throttle::new(40, Duration::from_millis(50));
    let mut retry = Backoff::jittered(Duration::from_millis(100), interval / 2);
    let mut chase = Backoff::new(Duration::from_millis(2), Duration::from_secs(1));
    let (mut again, mut chases_left) = (None, 0);
    loop {
        tokio::select! {
            () = shared.wake.notified() => {}
            () = sleep_until(again) => {}
        }
        throttle.admit().await;
        if shared.crd_event.swap(false, Ordering::Relaxed) {
            chase.reset();
            chases_left = CHASE_TRIES;
        }
        let wanted = shared.wanted_versions.lock().clone();
        let listing = Arc::new(Listing::fetch(&transport, &shared.name, wanted).await);
        shared.view.send_modify(|view| view.listing = Some(listing.clone()));

        let delay = if let Some(fault) = listing.fault() {
            sleep_until(Some(Instant::now() + fault.retry_after())).await;
            Some(retry.next())
        } else {
            retry.reset();
            chases_left = if shared.view.borrow().lags_crds() { chases_left.saturating_sub(1) } else { 0 };
            (chases_left > 0).then(|| chase.next())
        };
        again = delay.map(|delay| after(Instant::now(), delay));
    }
}
