//! Keeps one group's listing current, for all the watches in that group.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use super::{
    inquiry::{Inquirer, Inquiry},
    listing::Listing,
};
use crate::{
    Kind,
    base::{
        backoff::{Backoff, Throttle},
        clock,
        clock::{after, sleep_until},
        latest::{Follower, Latest},
        panics::Panics,
        tasks::Tasks,
    },
    cluster::{
        availability::{CrdAnswer, Crds, Lookup},
        server::Transport,
    },
};

const TASK: &str = "a group's discovery";
/// Discovery follows a CRD event within milliseconds. These tries span 2 s, and after that the poll takes over.
const CHASE_TRIES: u32 = 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct GroupView {
    pub listing: Option<Arc<Listing>>,
    /// With the time since when the CRD watch has been up.
    pub crds: Option<(Instant, Arc<Crds>)>,
    pub inquiry: Option<Arc<Inquiry>>,
}

impl GroupView {
    pub fn lookup(&self, kind: &Kind) -> Option<Lookup> {
        let lookup = self.listing.as_ref()?.lookup(kind, self.crds.as_ref());
        let inquiry = self.inquiry.as_ref().filter(|_| lookup.served.is_empty());
        let evidence = inquiry.map(|inquiry| {
            let mut evidence = inquiry.evidence(kind);
            // The CRD watch has shown these since the inquiry began.
            for plural in self.unlisted_crds() {
                let unread = || CrdAnswer::Unanswered(format!("the CRD of {plural} has not been read yet"));
                evidence.crds.entry(plural.clone()).or_insert_with(unread);
            }
            evidence
        });
        Some(Lookup { evidence, ..lookup })
    }

    /// If the listing is empty and the CRD watch does not confirm that, when the listing was asked for.
    pub fn unconfirmed_miss(&self) -> Option<Instant> {
        let asked = self.listing.as_ref().filter(|listing| listing.resources().next().is_none())?.asked;
        let confirmed = self.crds.as_ref().is_some_and(|(since, crds)| *since <= asked && crds.is_empty());
        (!confirmed).then_some(asked)
    }

    /// The CRDs that the listing lacks. A watch that has never found its kind cannot tell whether one is its own.
    fn unlisted_crds(&self) -> Vec<String> {
        let (Some(listing), Some((_, crds))) = (&self.listing, &self.crds) else { return Vec::new() };
        let listed = listing.plurals();
        crds.keys().filter(|plural| !listed.contains(plural.as_str())).cloned().collect()
    }

    fn lags_crds(&self) -> bool {
        let (Some(listing), Some((_, crds))) = (&self.listing, &self.crds) else { return false };
        !listing.plurals().into_iter().eq(crds.keys())
    }
}

struct GroupState {
    name: String,
    wanted_versions: Mutex<BTreeSet<String>>,
    wake: Notify,
    crd_event: AtomicBool,
    inquiry_due: Notify,
    /// The plurals whose CRDs the next inquiry is to read.
    questioned: Mutex<BTreeSet<String>>,
    view: Latest<GroupView>,
}

pub(crate) struct FollowedGroup {
    shared: Arc<GroupState>,
    _task: DropGuard,
}

impl FollowedGroup {
    pub(super) fn start(name: &str, inquirer: Arc<Inquirer>, tasks: &Tasks, interval: Duration) -> Arc<Self> {
        let shared = Arc::new(GroupState {
            name: name.into(),
            wanted_versions: Mutex::default(),
            wake: Notify::new(),
            crd_event: AtomicBool::new(false),
            inquiry_due: Notify::new(),
            questioned: Mutex::default(),
            view: Latest::default(),
        });
        let task = tasks.spawn(TASK, supervise(shared.clone(), inquirer, interval, tasks.panics.clone()));
        Arc::new(Self { _task: task.drop_guard(), shared })
    }

    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// Also asks for a fresh listing, since an old one cannot support a verdict.
    pub fn subscribe(&self, versions: &[String]) -> Follower<GroupView> {
        self.shared.wanted_versions.lock().extend(versions.iter().cloned());
        self.refresh();
        self.shared.view.follow()
    }

    /// Asks for a listing that begins after this call.
    pub fn refresh(&self) {
        self.shared.wake.notify_one();
    }

    /// The plural of a kind that is served in any version.
    pub fn plural_of(&self, kind: &Kind) -> Option<String> {
        self.shared.view.read().listing.as_ref()?.plural_of(kind)
    }

    /// Asks for an inquiry that begins after this call, and that reads the CRD of `plural`.
    pub fn inquire(&self, plural: Option<&str>) {
        self.shared.questioned.lock().extend(plural.map(String::from));
        self.shared.inquiry_due.notify_one();
    }

    /// `fingerprint` is the poll's, or `None` if the poll cannot tell.
    pub(super) fn refresh_unless(&self, fingerprint: Option<u64>) {
        // A listing that failed or is still to come has its own retry.
        let outdated = |listing: &Arc<Listing>| match listing.fault() {
            None => fingerprint != Some(listing.fingerprint),
            Some(_) => false,
        };
        if self.shared.view.read().listing.as_ref().is_some_and(outdated) {
            self.refresh();
        }
    }

    pub(super) fn set_crds(&self, crds: Option<(Instant, Arc<Crds>)>) {
        self.shared.view.edit_if(|view| {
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

async fn supervise(
    shared: Arc<GroupState>,
    inquirer: Arc<Inquirer>,
    interval: Duration,
    panics: Arc<Panics>,
) {
    let mut restarts = panics.restarts(TASK);
    // Side by side, since an inquiry can hang on a server that is unwell.
    let both =
        || futures::future::join(run(&shared, &inquirer.transport, interval), inquire(&shared, &inquirer));
    while restarts.panicked(both().map(drop)).await {
        // What was asked for has not come.
        shared.wake.notify_one();
        shared.inquiry_due.notify_one();
        restarts.pause().await;
    }
}

async fn inquire(shared: &GroupState, inquirer: &Inquirer) {
    let mut throttle = Throttle::new(10, Duration::from_millis(500), clock::now());
    loop {
        shared.inquiry_due.notified().await;
        sleep_until(Some(throttle.free_at(clock::now()))).await;
        throttle.count_call(clock::now());
        let (versions, mut plurals) =
            (shared.wanted_versions.lock().clone(), std::mem::take(&mut *shared.questioned.lock()));
        plurals.extend(shared.view.read().unlisted_crds());
        let inquiry = Box::pin(inquirer.inquire(&shared.name, versions, plurals)).await;
        shared.view.edit(|view| view.inquiry = Some(inquiry.into()));
    }
}

async fn run(shared: &GroupState, transport: &Transport, interval: Duration) {
    let mut throttle = Throttle::new(40, Duration::from_millis(50), clock::now());
    let mut retry = Backoff::jittered(Duration::from_millis(100), interval / 2);
    let mut chase = Backoff::new(Duration::from_millis(2), Duration::from_secs(1));
    let (mut again, mut chases_left) = (None, 0);
    loop {
        tokio::select! {
            biased;
            () = shared.wake.notified() => {}
            () = sleep_until(again) => {}
        }
        sleep_until(Some(throttle.free_at(clock::now()))).await;
        throttle.count_call(clock::now());
        if shared.crd_event.swap(false, Ordering::Relaxed) {
            chase.reset();
            chases_left = CHASE_TRIES;
        }
        let wanted = shared.wanted_versions.lock().clone();
        let listing =
            Arc::new(Box::pin(Listing::fetch(transport, &transport.skips, &shared.name, wanted)).await);
        shared.view.edit(|view| view.listing = Some(listing.clone()));

        let delay = if let Some(fault) = listing.fault() {
            sleep_until(Some(clock::now() + fault.retry_after())).await;
            Some(retry.next())
        } else {
            retry.reset();
            chases_left = if shared.view.read().lags_crds() { chases_left.saturating_sub(1) } else { 0 };
            (chases_left > 0).then(|| chase.next())
        };
        again = delay.map(|delay| after(clock::now(), delay));
    }
}
