//! Decides what a feed asks for next, and when. No I/O and no clock.
//!
//! ```text
//!            ┌──── any failure but a 429, a long gap, or the server is behind us ───┐
//!            ▼                                                                      │
//!  List (page by page) ──► Open ──► Read ──► a broken connection ──► Check ─────────┤
//!                           ▲        │                                 │
//!                           └────────┴─ the watch ends ────────────────┘
//! ```
//!
//! A watch is resumed only if a server was in reach all along. Otherwise etcd may have been restored from a backup
//! meanwhile, and a watch would resume in another history without any error.

use std::time::{Duration, Instant};

use super::Fault;
use crate::base::backoff::{Backoff, Throttle};

pub(super) const PAGE_SIZE: u32 = 500;
/// With jitter, tries are at most 20 s apart, so a role that has been granted is noticed that soon.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));
/// A watch that lasted this long starts the backoff over.
const HEALTHY_SPELL: Duration = Duration::from_secs(2);
/// A watch that ends this little before its time-out has simply timed out.
const TIMEOUT_SLACK: Duration = Duration::from_millis(100);

/// Out of touch for longer than this, we go on with neither a watch nor a list. No server restarts so fast.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(5);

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
    /// False after a list without a resourceVersion. Such a server sends no events from the past.
    can_resume: bool,
    /// A watch has been open since the last list.
    is_resuming: bool,
    /// Until when a server is known to have been there, or has asked to be left alone.
    in_touch: Instant,
    page_size: u32,
    backoff: Backoff,
    /// For asking for the same page again. Each page that comes starts it over.
    page_backoff: Backoff,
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
            can_resume: true,
            is_resuming: false,
            in_touch: now,
            page_backoff: Backoff::jittered(BACKOFF.0, BACKOFF.1),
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

    fn is_listing(&self) -> bool {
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
    pub fn listed(&mut self, next: String, resource_version: String, now: Instant) -> Report {
        self.in_touch = now;
        self.page_backoff.reset();
        if next.is_empty() {
            (self.can_resume, self.is_resuming) = (!resource_version.is_empty(), false);
            // From 0, a watch begins with every object, so none that has come since the list is missed.
            let from = if self.can_resume { resource_version } else { "0".into() };
            (self.ask, self.resource_version, self.page_size) = (Ask::Open, from, PAGE_SIZE);
        } else {
            self.ask = Ask::List { token: next };
        }
        Report::Listed
    }

    pub fn checked(&mut self, servers_version: &str, now: Instant) -> Report {
        match (servers_version.parse::<u64>(), self.resource_version.parse::<u64>()) {
            (Ok(servers), Ok(ours)) if servers < ours => self.relist(),
            _ if now > self.in_touch + LONGEST_GAP => self.relist(),
            _ => (self.ask, self.in_touch) = (Ask::Open, now),
        }
        Report::Listed
    }

    /// The watch was asked for at `asked`, and the server is to end it after `timeout`.
    pub fn opened(&mut self, asked: Instant, timeout: Duration, now: Instant) -> Report {
        // A list that is followed by a slow watch is not repeated, or a slow server would be listed for ever.
        if std::mem::replace(&mut self.is_resuming, true) && now > self.in_touch + LONGEST_GAP {
            self.relist();
            return Report::Nothing;
        }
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
        let Ask::Read { opened, times_out } = self.ask else { return Report::Nothing };
        self.in_touch = now;
        if now >= opened + HEALTHY_SPELL || now >= times_out {
            self.backoff.reset();
        }
        let report = match how {
            Err(fault) => self.failed(fault, now),
            Ok(()) if now >= times_out => Report::Nothing,
            Ok(()) => {
                self.retry_at = now + self.backoff.next();
                Report::EndedEarly
            }
        };
        if !self.can_resume {
            self.relist();
        } else if matches!(self.ask, Ask::Read { .. }) {
            self.ask = Ask::Open;
        }
        report
    }

    pub fn failed(&mut self, fault: Fault, now: Instant) -> Report {
        if self.is_listing() && matches!(fault, Fault::TooLarge(_)) && self.page_size > 1 {
            self.page_size = self.page_size.div_ceil(8);
            return Report::Nothing;
        }
        let verb = if matches!(self.ask, Ask::List { .. } | Ask::Check) { "list" } else { "watch" };
        let (is_first_failure, repeats_page) = (self.backoff.is_fresh(), self.repeats_page(&fault, now));
        let delay = if repeats_page { self.page_backoff.next() } else { self.backoff.next() };
        (self.retry_at, self.throttled_until) = (now + delay, now + fault.retry_after());
        if fault.is_throttling() || (repeats_page && !fault.retry_after().is_zero()) {
            if self.is_resuming && !self.is_listing() && now > self.in_touch + LONGEST_GAP {
                self.relist();
            }
            self.in_touch = self.retry_at.max(self.throttled_until);
        } else if matches!((&self.ask, &fault), (Ask::Read { .. }, Fault::Broken(..))) {
            self.ask = Ask::Check;
        } else if !repeats_page {
            self.relist();
        }
        // One 410 is routine, and a list mends it.
        if is_first_failure && fault.is_expired() {
            self.retry_at = now;
            return Report::Nothing;
        }
        Report::Failed { verb, fault }
    }

    /// Whether a list goes on after `fault`. If it started over, a long one might never end under throttling.
    fn repeats_page(&self, fault: &Fault, now: Instant) -> bool {
        let may_pass = fault.code().is_some_and(|code| code >= 500)
            && !fault.is_expired()
            && now <= self.in_touch + LONGEST_GAP;
        self.is_listing() && !self.starts_list() && (may_pass || fault.is_throttling())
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
            1 => Just(Fault::broken(String::new())),
            1 => Just(Fault::Malformed(String::new())),
            1 => Just(Fault::TooLarge(0)),
        ]
    }

    #[test]
    fn a_429_after_a_long_gap_does_not_let_the_watch_resume() {
        for (gap, is_listing) in [(LONGEST_GAP / 2, false), (LONGEST_GAP * 2, true)] {
            let now = clock::now();
            let mut cursor = Cursor::new(now);
            cursor.listed(String::new(), "1".into(), now);
            cursor.opened(now, Duration::from_secs(60), now);
            cursor.watch_ended(Ok(()), now);
            cursor.failed(Fault::refused(Status::failure("", "").with_code(429).boxed(), None), now + gap);
            assert_eq!(cursor.is_listing(), is_listing);
        }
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
                let (mut resumable, mut unchecked, mut repeated) = (None, false, None::<Ask>);
                for (version, (fault, is_last, hint)) in (1..).map(|version: u32| version.to_string()).zip(steps) {
                    if hint {
                        cursor.forgive(now);
                    }
                    let due = cursor.due(now);
                    prop_assert!(due >= not_before && due <= not_before.max(now + BACKOFF.1 * 2));
                    now = due;
                    let ask = cursor.begin(now);
                    prop_assert!(repeated.take().is_none_or(|page| page == ask), "a throttled page was not asked for again");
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
                        unchecked |= matches!(fault, Fault::Broken(..));
    let is_mere_break = matches!((&ask, fault), (Ask::Read { .. }, Fault::Broken(..)));
    resumable.take_if(|_| !fault.is_throttling() && !is_mere_break);
    if let (Ask::List { .. }, Some(429)) = (&ask, fault.code()) { repeated = Some(ask.clone()); }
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
                            cursor.listed(if is_last { "" } else { "token" }.into(), version, now)
                        }
                        (Ask::Check, None) => {
                            unchecked = false;
                            cursor.checked(&version, now)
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
