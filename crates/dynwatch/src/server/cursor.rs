//! Decides what a feed asks for next, and when. No I/O and no clock.
//!
//! ```text
//!            ┌───────── 404, 410, a bad answer, or the server is behind us ─────────┐
//!            ▼                                                                      │
//!  List (page by page) ──► Open ──► Read ──► a broken connection ──► Check ─────────┤
//!                           ▲        │                                 │
//!                           └────────┴─ the watch ends ────────────────┘
//! ```

use std::time::{Duration, Instant};

use super::Fault;
use crate::base::backoff::{Backoff, Throttle};

const PAGE_SIZE: u32 = 500;
/// Even doubled by jitter, the longest delay notices a granted role within 30 seconds.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));
/// A watch that lasted this long starts the backoff over.
const HEALTHY_SPELL: Duration = Duration::from_secs(2);
/// A watch that ends this little before its time-out has simply timed out.
const TIMEOUT_SLACK: Duration = Duration::from_millis(100);

/// What came of one step of a feed.
#[derive(Debug)]
pub(crate) enum Report {
    Listed,
    Watching,
    /// The server closed the watch cleanly before its time-out.
    EndedEarly,
    Failed {
        verb: &'static str,
        fault: Fault,
    },
    /// Routine: a watch timed out, or a list is due.
    Nothing,
}

/// What a feed does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ask {
    /// One page; the continue token is empty for the first. Pages take effect as they come, so no watch may
    /// resume until the list is whole.
    List {
        token: String,
    },
    /// Ask for the server's resourceVersion. A server restored from a backup is behind ours, and would accept our
    /// watch and then send nothing.
    Check,
    Open,
    Read {
        opened: Instant,
        times_out: Instant,
    },
}

#[derive(Debug)]
pub(super) struct Cursor {
    ask: Ask,
    resource_version: String,
    page_size: u32,
    backoff: Backoff,
    retry_at: Instant,
    /// Set by `Retry-After`. Unlike the backoff, nothing cuts it short.
    throttled_until: Instant,
    lists: Throttle,
}

impl Cursor {
    pub fn new(now: Instant) -> Self {
        Self {
            ask: Ask::List { token: String::new() },
            resource_version: String::new(),
            page_size: PAGE_SIZE,
            backoff: Backoff::jittered(BACKOFF.0, BACKOFF.1),
            retry_at: now,
            throttled_until: now,
            lists: Throttle::new(10, Duration::from_millis(200), now),
        }
    }

    /// The earliest time for [`Self::begin`].
    pub fn due(&self, now: Instant) -> Instant {
        let admitted = if self.starts_list() { self.lists.free_at(now) } else { now };
        admitted.max(self.retry_at).max(self.throttled_until)
    }

    /// What to do now. Until its result is taken in, the next call gives the same.
    pub fn begin(&mut self, now: Instant) -> Ask {
        if self.starts_list() {
            self.lists.count_call(now);
        }
        self.ask.clone()
    }

    fn starts_list(&self) -> bool {
        matches!(&self.ask, Ask::List { token } if token.is_empty())
    }

    pub fn is_listing(&self) -> bool {
        matches!(self.ask, Ask::List { .. })
    }

    pub fn resource_version(&self) -> &str {
        &self.resource_version
    }

    pub fn page_size(&self) -> u32 {
        self.page_size
    }

    pub fn relist(&mut self) {
        self.ask = Ask::List { token: String::new() };
    }

    /// Something has changed, so earlier failures say nothing about the next try.
    pub fn forgive(&mut self, now: Instant) {
        self.backoff.reset();
        self.retry_at = now;
    }

    /// `next` is the page's continue token, which is empty on the last.
    pub fn listed(&mut self, next: String, resource_version: String) -> Report {
        if next.is_empty() {
            (self.ask, self.resource_version, self.page_size) = (Ask::Open, resource_version, PAGE_SIZE);
        } else {
            self.ask = Ask::List { token: next };
        }
        Report::Listed
    }

    pub fn checked(&mut self, servers_version: &str) -> Report {
        match (servers_version.parse::<u64>(), self.resource_version.parse::<u64>()) {
            (Ok(servers), Ok(ours)) if servers < ours => self.relist(),
            _ => self.ask = Ask::Open,
        }
        Report::Listed
    }

    /// The watch was asked for at `asked`, and the server is to end it after `timeout`.
    pub fn opened(&mut self, asked: Instant, timeout: Duration, now: Instant) -> Report {
        self.ask = Ask::Read { opened: now, times_out: asked + timeout.saturating_sub(TIMEOUT_SLACK) };
        Report::Watching
    }

    /// An event or a bookmark has come.
    pub fn advance(&mut self, resource_version: &str) {
        if !resource_version.is_empty() {
            resource_version.clone_into(&mut self.resource_version);
        }
    }

    pub fn watch_ended(&mut self, how: Result<(), Fault>, now: Instant) -> Report {
        let Ask::Read { opened, times_out } = std::mem::replace(&mut self.ask, Ask::Open) else {
            return Report::Nothing;
        };
        if now >= opened + HEALTHY_SPELL || now >= times_out {
            self.backoff.reset();
        }
        match how {
            Err(fault) => self.failed(fault, now),
            Ok(()) if now >= times_out => Report::Nothing,
            Ok(()) => {
                self.retry_at = now + self.backoff.next();
                Report::EndedEarly
            }
        }
    }

    pub fn failed(&mut self, fault: Fault, now: Instant) -> Report {
        if self.is_listing() && matches!(fault, Fault::TooLarge(_)) && self.page_size > 1 {
            self.page_size = self.page_size.div_ceil(8);
            return Report::Nothing;
        }
        let verb = if matches!(self.ask, Ask::List { .. } | Ask::Check) { "list" } else { "watch" };
        let is_first_failure = self.backoff.is_fresh();
        (self.retry_at, self.throttled_until) = (now + self.backoff.next(), now + fault.retry_after());
        // Resuming would meet the same bad event again.
        let poisoned = matches!(fault, Fault::Malformed(_) | Fault::TooLarge(_));
        if self.is_listing() || poisoned || fault.is_expired() || fault.is_not_found() {
            self.relist();
        } else if matches!(fault, Fault::Broken(_)) {
            self.ask = Ask::Check;
        }
        // One 410 is routine, and a list mends it.
        if is_first_failure && fault.is_expired() {
            self.retry_at = now;
            return Report::Nothing;
        }
        Report::Failed { verb, fault }
    }

    /// A cursor for listing another version. It goes on under this one's throttle and `Retry-After`.
    pub fn for_another_version(&self, now: Instant) -> Self {
        Self { throttled_until: self.throttled_until, lists: self.lists.clone(), ..Self::new(now) }
    }

    /// Takes back the limits that [`Self::for_another_version`] has lent.
    pub fn keep_limits_of(&mut self, other: Self) {
        (self.throttled_until, self.lists) = (other.throttled_until, other.lists);
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;
    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    fn fault() -> impl Strategy<Value = Fault> {
        let refused =
            |(code, seconds)| Fault::refused(Status::failure("", "").with_code(code).boxed(), seconds);
        prop_oneof![
            4 => (prop::sample::select(vec![403, 404, 410, 429, 500]), prop::option::of(1..30u64)).prop_map(refused),
            1 => Just(Fault::Broken(String::new())),
            1 => Just(Fault::Malformed(String::new())),
            1 => Just(Fault::TooLarge(0)),
        ]
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        /// Each step is a fault or a success, whether a page is the last, and whether a hint forgives the backoff.
        #[test]
        fn a_watch_follows_only_a_whole_list_and_every_limit_holds(
            steps in prop::collection::vec((prop::option::weighted(0.4, fault()), any::<bool>(), any::<bool>()), 0..120),
        ) {
            let mut now = clock::now();
            let (mut cursor, mut lists, mut not_before) = (Cursor::new(now), Vec::new(), now);
            // Where a watch may resume, and whether the server must be checked first.
            let (mut resumable, mut unchecked) = (None, false);
            for (version, (fault, is_last, hint)) in (1..).map(|version: u32| version.to_string()).zip(steps) {
                if hint {
                    cursor.forgive(now);
                }
                let due = cursor.due(now);
                prop_assert!(due >= not_before && due <= not_before.max(now + BACKOFF.1 * 2));
                now = due;
                let ask = cursor.begin(now);
                match &ask {
                    Ask::List { token } => {
                        (resumable, unchecked) = (None, false);
                        lists.extend(token.is_empty().then_some(now));
                    }
                    Ask::Check => {}
                    Ask::Open | Ask::Read { .. } => {
                        prop_assert_eq!((Some(cursor.resource_version()), unchecked), (resumable.as_deref(), false));
                    }
                }
                if let Some(fault) = &fault {
                    not_before = now + fault.retry_after();
                    unchecked |= matches!(fault, Fault::Broken(_));
                    resumable.take_if(|_| matches!(fault.code(), Some(404 | 410)) || matches!(fault, Fault::Malformed(_)));
                }
                match (ask, fault) {
                    (Ask::Read { .. }, fault) => {
                        cursor.advance(&version);
                        resumable = resumable.and(Some(version));
                        cursor.watch_ended(fault.map_or(Ok(()), Err), now)
                    }
                    (_, Some(fault)) => cursor.failed(fault, now),
                    (Ask::List { .. }, None) => {
                        resumable = is_last.then(|| version.clone());
                        cursor.listed(if is_last { "" } else { "token" }.into(), version)
                    }
                    (Ask::Check, None) => {
                        unchecked = false;
                        cursor.checked(&version)
                    }
                    (Ask::Open, None) => cursor.opened(now, Duration::from_secs(60), now),
                };
            }
            for window in lists.windows(16) {
                prop_assert!(window[15] - window[0] >= Duration::from_secs(1));
            }
        }
    }
}
