//! One installation of a kind, and how its list and watch have fared.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    CrdStamp, Input, Order, Trouble,
    proof::{Scales, weigh_standing},
    schema::Schema,
};
use crate::{State, values::served::Served};

/// Discovery lags a removal by milliseconds, which should not show as an outage.
const NOT_FOUND_GRACE: Duration = Duration::from_secs(1);
/// Renewing a watch, or a short list, should not show as one either.
const UNWATCHED_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Life {
    pub served: Arc<Served>,
    pub has_been_ready: bool,
    trouble: Option<Trouble>,
    /// For an unbroken run of 403s that is not believed yet.
    refusals: Scales,
    /// Since when no watch has been open.
    unwatched: Option<Instant>,
    /// The first and the latest of an unbroken run of 404s.
    pub not_found: Option<(Instant, Instant)>,
    /// Since the 404s began, discovery has shown the kind in another version, or has failed.
    pub contested: bool,
    pub schema: Schema,
    /// It has been listed while the CRD watch showed no CRD for it, so that watch may be behind a new installation.
    pub outlived_crd: bool,
    pub in_discovery: bool,
    /// The lookup that the last `Confirm` was about.
    pub confirmed: Option<Instant>,
    pub switching_to: Option<Arc<Served>>,
    /// Why the switch has not come about.
    switch_failure: Option<String>,
}

impl Life {
    pub fn new(served: Arc<Served>, crd: Option<CrdStamp>, now: Instant) -> Self {
        Self {
            served,
            has_been_ready: false,
            trouble: None,
            refusals: Scales::default(),
            unwatched: Some(now),
            not_found: None,
            contested: false,
            schema: Schema::new(crd, now),
            outlived_crd: false,
            in_discovery: true,
            confirmed: None,
            switching_to: None,
            switch_failure: None,
        }
    }

    /// `objection` is why its 404s are not believed.
    pub fn status(&self, objection: Option<&String>, now: Instant) -> (State, String) {
        let broken = if self.has_been_ready { State::Stale } else { State::Failing };
        let is_lost = self.not_found.is_some_and(|(first, _)| now >= first + NOT_FOUND_GRACE);
        match &self.trouble {
            Some(trouble) if trouble.forbidden => (State::Forbidden, trouble.message.clone()),
            _ if is_lost => {
                let cause = self
                    .switch_failure
                    .as_ref()
                    .or(objection)
                    .map_or(String::new(), |why| format!(": {why}"));
                (
                    broken,
                    format!("{} answers 404, but is not known to be gone{cause}", self.served.resource()),
                )
            }
            Some(trouble) => (broken, trouble.message.clone()),
            None if !self.has_been_ready => (State::Syncing, "the first list is running".into()),
            None if self.unwatched.is_some_and(|since| now >= since + UNWATCHED_GRACE) => {
                (State::Stale, "its watch has ended, and a list or the next watch is not through yet".into())
            }
            None if self.served.terminating || self.schema.is_terminating() => {
                (State::Terminating, "its CRD is being deleted".into())
            }
            None => (State::Ready, String::new()),
        }
    }

    pub fn deadlines(&self) -> [Option<Instant>; 3] {
        [
            self.not_found.map(|(first, _)| first + NOT_FOUND_GRACE),
            self.unwatched.filter(|_| self.has_been_ready).map(|since| since + UNWATCHED_GRACE),
            self.schema.deadline(),
        ]
    }

    pub fn close_watch(&mut self, now: Instant) {
        self.unwatched.get_or_insert(now);
    }

    /// Takes in news of the feed. `delay` is how long weak evidence must last.
    pub fn learn(&mut self, input: Input, now: Instant, delay: Duration) -> Option<Order> {
        if !matches!(input, Input::Lookup(_) | Input::Timer | Input::SwitchFailed(_)) {
            self.close_watch(now);
        }
        // Not for a list, which would then start over at each throttled page.
        if matches!(input, Input::WatchFailed(_)) {
            self.schema.watch_broke(now);
        }
        match input {
            Input::Listed => self.not_found = None,
            Input::Watching => self.watching(),
            Input::Switched(served) => {
                (self.served, self.switching_to, self.switch_failure) = (served, None, None);
                self.watching();
            }
            Input::SwitchFailed(why) => self.switch_failure = Some(why),
            Input::Refused(message, standing) => {
                let forbidden = self.refusals.add(weigh_standing(&standing), now, delay);
                let objection = self.refusals.objection.as_ref().filter(|_| !forbidden);
                let doubted = objection.map(|why| format!("a 403 is not believed yet ({why}): {message}"));
                self.fail(Trouble { forbidden, message: doubted.unwrap_or(message) });
            }
            Input::ListFailed(message) | Input::WatchFailed(message) => {
                self.refusals = Scales::default();
                self.fail(Trouble { forbidden: false, message });
            }
            Input::NotFound => {
                self.not_found = Some((self.not_found.map_or(now, |(first, _)| first), now));
                return Some(Order::Probe);
            }
            Input::EndedEarly => return self.schema.watch_ended_early(now).then_some(Order::Relist),
            Input::Closed | Input::Lookup(_) | Input::Timer => {}
        }
        None
    }

    fn watching(&mut self) {
        (self.has_been_ready, self.trouble, self.not_found, self.unwatched) = (true, None, None, None);
        self.refusals = Scales::default();
    }

    fn fail(&mut self, trouble: Trouble) {
        // An outage must not make a forbidden watch readable again.
        if trouble.forbidden || !self.trouble.as_ref().is_some_and(|known| known.forbidden) {
            self.trouble = Some(trouble);
        }
        self.not_found = None;
    }

    /// Gives the order, unless that is what is being done already.
    pub fn switch_to(&mut self, target: Option<&Arc<Served>>) -> Option<Order> {
        let is_same = match (&self.switching_to, target) {
            (Some(current), Some(target)) => current.same_endpoint(target),
            (current, target) => current.is_none() && target.is_none(),
        };
        (!is_same).then(|| {
            (self.switching_to, self.switch_failure) = (target.cloned(), None);
            Order::Switch(target.cloned())
        })
    }
}
