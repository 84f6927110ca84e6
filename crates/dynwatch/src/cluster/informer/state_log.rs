//! Logs the changes of lanes' states. An outage changes them all at once, so like changes are summed up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::view::NOWHERE;
use crate::{
    Availability, State,
    base::{
        clock::{self, sleep_until},
        tasks::Tasks,
        text::{one_line, some_of},
    },
    cluster::discovery::NOT_INSTALLED,
};

/// So many changes of a burst get a line of their own.
const LOGGED_SINGLY: usize = 3;
/// A burst ends when there has been no like change for this long.
const QUIET: Duration = Duration::from_secs(10);
const LONGEST_BURST: Duration = Duration::from_secs(60);

/// The new state, and the kind. The kind is left out of going into or out of an outage, which hits all kinds alike.
type Likeness = (usize, Option<String>);

struct Burst {
    state: State,
    began: Instant,
    ends: Instant,
    changes: usize,
    /// Of the changes that got no line.
    kinds: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct StateLog {
    bursts: Mutex<BTreeMap<Likeness, Burst>>,
    began: Notify,
}

impl StateLog {
    pub fn start(tasks: &Tasks) -> Arc<Self> {
        let log = Arc::new(Self::default());
        let summing = log.clone();
        tasks.supervise("the log of states", move || summing.clone().sum_up());
        log
    }

    pub fn changed(&self, namespace: &str, before: &Availability, now: &Availability) {
        let namespace = Some(namespace).filter(|name| !matches!(*name, "" | NOWHERE));
        let (kind, version, state, was) = (now.kind(), now.version(), now.state(), before.state());
        let detail =
            if now.message().is_empty() { String::new() } else { format!(": {}", one_line(now.message())) };
        let is_outage = is_cut_off(state) || (is_cut_off(was) && state.is_readable());
        let likeness = (state as usize, (!is_outage).then(|| kind.to_string()));
        if (is_outage || namespace.is_some()) && !self.gets_a_line(likeness, now) {
            tracing::debug!(namespace, version, %was, "{kind} is {state}{detail}");
        // A kind missing from a group that is served may be a typo.
        } else if is_alarming(state) || (state == State::Absent && now.message() != NOT_INSTALLED) {
            tracing::warn!(namespace, version, %was, "{kind} is {state}{detail}");
        } else {
            tracing::info!(namespace, version, %was, "{kind} is {state}{detail}");
        }
    }

    fn gets_a_line(&self, likeness: Likeness, change: &Availability) -> bool {
        let (mut bursts, now) = (self.bursts.lock(), clock::now());
        let burst = bursts.entry(likeness).or_insert_with(|| {
            self.began.notify_one();
            Burst { state: change.state(), began: now, ends: now, changes: 0, kinds: BTreeSet::new() }
        });
        (burst.changes, burst.ends) = (burst.changes + 1, (now + QUIET).min(burst.began + LONGEST_BURST));
        burst.kinds.extend((burst.changes > LOGGED_SINGLY).then(|| change.kind().to_string()));
        burst.changes <= LOGGED_SINGLY
    }

    async fn sum_up(self: Arc<Self>) {
        loop {
            let next = self.bursts.lock().values().map(|burst| burst.ends).min();
            tokio::select! {
                biased;
                () = sleep_until(next) => {}
                () = self.began.notified() => {}
            }
            let ended =
                Vec::from_iter(self.bursts.lock().extract_if(.., |_, burst| burst.ends <= clock::now()));
            for (_, Burst { state, changes, kinds, .. }) in
                ended.into_iter().filter(|(_, burst)| !burst.kinds.is_empty())
            {
                let (more, kinds) = (changes - LOGGED_SINGLY, some_of(&Vec::from_iter(kinds), 5, ", "));
                match is_alarming(state) {
                    true => tracing::warn!("{more} more watches or namespaces became {state}, of {kinds}"),
                    false => tracing::info!("{more} more watches or namespaces became {state}, of {kinds}"),
                }
            }
        }
    }
}

fn is_cut_off(state: State) -> bool {
    matches!(state, State::Stale | State::Failing)
}

fn is_alarming(state: State) -> bool {
    is_cut_off(state) || state == State::Forbidden
}
