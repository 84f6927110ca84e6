//! Decides, for one kind in one namespace, what to watch and what to report. No I/O and no clock.
//!
//! Discovery and the CRD watch are hints. A kind that has been ready ends only on a 404 from the
//! resource itself, followed by a lookup that does not find it in another accepted version.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::schema::{CRD_SETTLES, Schema};
use crate::{State, base::backoff::Backoff, values::served::Served};

pub(super) const PROBING: &str = "asking the API server";
/// Discovery leaves out kinds for a moment after the server starts.
pub(crate) const BETWEEN_MISSES: Duration = Duration::from_secs(3);
/// Discovery lags a removal by milliseconds, which should not show as an outage.
const NOT_FOUND_GRACE: Duration = Duration::from_secs(1);
const FIRST_SWITCH_RETRY: Duration = Duration::from_millis(250);
const LAST_SWITCH_RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CrdStamp {
    pub uid: Box<str>,
    pub generation: i64,
    pub terminating: bool,
}

/// A group's CRDs, by plural.
pub(crate) type Crds = BTreeMap<String, CrdStamp>;

#[derive(Clone, Debug)]
pub(crate) struct Trouble {
    pub forbidden: bool,
    pub message: String,
}

/// A part of discovery that could not be read.
#[derive(Clone, Debug)]
pub(crate) struct Gap {
    pub trouble: Trouble,
    /// The server lists the version but cannot describe it: a dead aggregated API, not an outage.
    pub listed: bool,
}

/// What discovery says about the kind.
#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    pub asked: Instant,
    pub answered: Instant,
    /// The accepted versions that are served, best first.
    pub served: Vec<Arc<Served>>,
    pub gap: Option<Gap>,
    /// What is served instead, for the message.
    pub offer: String,
    pub in_other_versions: bool,
    /// Every CRD of the group is known to be of another kind.
    pub ruled_out: bool,
    /// `None` while the CRD watch is down or forbidden.
    pub crds: Option<Arc<Crds>>,
}

#[derive(Debug)]
pub(crate) enum Input {
    Lookup(Lookup),
    /// A page of a list came in.
    Listed,
    Watching,
    /// The server closed the watch cleanly before its time-out.
    EndedEarly,
    NotFound,
    Failed(Trouble),
    Switched(Arc<Served>),
    SwitchFailed(Trouble),
    Timer,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Order {
    /// Begin a new life: list from scratch, and diff against whatever an earlier life left.
    Start(Arc<Served>),
    /// List another version whole, then swap.
    Switch(Arc<Served>),
    Relist,
    /// Cut the backoff short: what failed is likely to work now.
    Retry,
    /// Ask the resource itself whether it is still there, and report a 404.
    Confirm,
    /// Stop, and drop the objects. They are `deleted` unless they may live on in another version.
    Stop {
        deleted: bool,
    },
    /// Ask discovery again.
    Probe,
}

#[derive(Debug)]
struct Life {
    served: Arc<Served>,
    has_been_ready: bool,
    trouble: Option<Trouble>,
    /// The first and the latest of an unbroken run of 404s.
    not_found: Option<(Instant, Instant)>,
    /// Since the 404s began, discovery has shown the kind in another version, or has failed.
    contested: bool,
    schema: Schema,
    in_discovery: bool,
    /// The lookup that the last `Confirm` was about.
    confirmed: Option<Instant>,
    switching: bool,
    switch_after: Instant,
    switch_retry: Backoff,
}

#[derive(Debug)]
enum Phase {
    Probing,
    Absent(String),
    Undiscoverable(Trouble),
    Running(Box<Life>),
}

#[derive(Debug)]
pub(crate) struct Machine {
    phase: Phase,
    started: Instant,
    now: Instant,
    lookup: Option<Lookup>,
    /// When an unbroken run of misses began.
    first_miss: Option<Instant>,
    probe_at: Option<Instant>,
    /// From when the CRD watch counts as lost. A short gap is bridged by comparing generations.
    blind_from: Option<Instant>,
    lives: u64,
}

impl Machine {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Probing,
            started: now,
            now,
            lookup: None,
            first_miss: None,
            probe_at: None,
            blind_from: Some(now),
            lives: 0,
        }
    }

    fn life(&self) -> Option<&Life> {
        if let Phase::Running(life) = &self.phase { Some(life) } else { None }
    }

    pub fn served(&self) -> Option<&Arc<Served>> {
        Some(&self.life()?.served)
    }

    pub fn lives(&self) -> u64 {
        self.lives
    }

    pub fn status(&self) -> (State, String) {
        let life = match &self.phase {
            Phase::Probing => return (State::Probing, PROBING.into()),
            Phase::Absent(offer) => return (State::Absent, offer.clone()),
            Phase::Undiscoverable(trouble) => return troubled(trouble, State::Failing),
            Phase::Running(life) => life,
        };
        let broken = if life.has_been_ready { State::Stale } else { State::Failing };
        if let Some(trouble) = &life.trouble {
            troubled(trouble, broken)
        } else if life.not_found.is_some_and(|(first, _)| self.now >= first + NOT_FOUND_GRACE) {
            (broken, format!("{} answers 404, but is not known to be gone", life.served.resource()))
        } else if !life.has_been_ready {
            (State::Syncing, "the first list is running".into())
        } else if life.served.terminating || life.schema.is_terminating() {
            (State::Terminating, "its CRD is being deleted".into())
        } else {
            (State::Ready, String::new())
        }
    }

    /// When to send [`Input::Timer`].
    pub fn deadline(&self) -> Option<Instant> {
        let grace = self.life().and_then(|life| Some(life.not_found?.0 + NOT_FOUND_GRACE));
        let switch = self.life().map(|life| life.switch_after);
        [self.probe_at, grace, switch, self.life().and_then(|life| life.schema.deadline()), self.blind_from]
            .into_iter()
            .flatten()
            .filter(|&at| at > self.now)
            .min()
    }

    pub fn step(&mut self, input: Input, now: Instant) -> Vec<Order> {
        self.now = now;
        let mut orders = Vec::from_iter(self.learn(input));
        if let Some(lookup) = self.lookup.take() {
            orders.extend(self.follow_crd(&lookup));
            orders.extend(self.doubt_schema());
            orders.extend(self.follow_discovery(&lookup));
            self.lookup = Some(lookup);
        }
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            orders.push(Order::Probe);
        }
        orders
    }

    fn learn(&mut self, input: Input) -> Option<Order> {
        let now = self.now;
        if let Input::Lookup(lookup) = input {
            let missed = lookup.asked >= self.started && lookup.served.is_empty() && lookup.gap.is_none();
            self.first_miss = missed.then(|| self.first_miss.unwrap_or(lookup.answered));
            let listed = |life: &Life| lookup.served.iter().any(|served| served.same_endpoint(&life.served));
            // Doubt is settled by asking again; nothing else would, once the hints agree.
            self.probe_at = match self.life() {
                Some(life) if listed(life) => None,
                Some(_) => Some(lookup.answered + BETWEEN_MISSES),
                None => self.first_miss.map(|_| lookup.answered + BETWEEN_MISSES),
            };
            if let Some(second) =
                self.first_miss.map(|first| first + BETWEEN_MISSES).filter(|&at| lookup.asked < at)
            {
                self.probe_at = Some(second);
            }
            self.blind_from = lookup.crds.is_none().then(|| self.blind_from.unwrap_or(now + CRD_SETTLES));
            self.lookup = Some(lookup);
            return None;
        }
        let Phase::Running(life) = &mut self.phase else { return None };
        match input {
            Input::Listed => life.not_found = None,
            Input::Watching => (life.has_been_ready, life.trouble, life.not_found) = (true, None, None),
            Input::Failed(trouble) => {
                (life.trouble, life.not_found) = (Some(trouble), None);
                life.schema.watch_broke();
            }
            Input::NotFound => {
                life.not_found = Some((life.not_found.map_or(now, |(first, _)| first), now));
                return Some(Order::Probe);
            }
            Input::Switched(served) => {
                (life.served, life.not_found, life.switching) = (served, None, false);
                life.switch_retry.reset();
            }
            Input::SwitchFailed(trouble) => {
                (life.switching, life.switch_after) = (false, now + life.switch_retry.next());
                if life.not_found.is_some() {
                    life.trouble = Some(trouble);
                }
            }
            Input::EndedEarly => return life.schema.watch_ended_early(now).then_some(Order::Relist),
            Input::Lookup(_) | Input::Timer => {}
        }
        None
    }

    fn follow_crd(&mut self, lookup: &Lookup) -> Option<Order> {
        let Phase::Running(life) = &mut self.phase else { return None };
        let (served, crd) = (life.served.clone(), lookup.crds.as_ref()?.get(&life.served.plural)?);
        life.schema.is_replaced_by(crd, self.now).then(|| self.start(&served, lookup))
    }

    fn doubt_schema(&mut self) -> Option<Order> {
        let Phase::Running(life) = &mut self.phase else { return None };
        // A group without a dot cannot hold CRDs.
        let is_blind =
            self.blind_from.is_some_and(|from| from <= self.now) && life.served.group.contains('.');
        life.schema.take_relist(is_blind, self.now).then_some(Order::Relist)
    }

    fn follow_discovery(&mut self, lookup: &Lookup) -> Option<Order> {
        let missed = self.first_miss.is_some();
        let missed_twice = self.first_miss.is_some_and(|first| lookup.asked >= first + BETWEEN_MISSES);
        let absent = missed_twice || (missed && lookup.ruled_out);
        let Phase::Running(life) = &mut self.phase else { return self.while_idle(lookup, absent) };

        let current = lookup.served.iter().find(|served| served.same_endpoint(&life.served));
        let returned = !std::mem::replace(&mut life.in_discovery, current.is_some()) && current.is_some();
        match current {
            Some(served) if served.namespaced != life.served.namespaced => {
                return Some(self.start(served, lookup));
            }
            Some(served) => life.served = served.clone(),
            None => {}
        }
        let gone = life.not_found.is_some_and(|(_, latest)| lookup.asked >= latest);
        let elsewhere = lookup.in_other_versions || lookup.served.len() > usize::from(current.is_some());
        life.contested = life.not_found.is_some() && (life.contested || elsewhere || lookup.gap.is_some());
        let best = lookup.served.first().filter(|best| !best.same_endpoint(&life.served));
        if let Some(best) = best {
            if !life.has_been_ready || (gone && best.plural != life.served.plural) {
                return Some(self.start(best, lookup));
            }
            // While the current version is merely unlisted, discovery may be the one that is wrong.
            if gone || current.is_some() {
                let due = !life.switching && self.now >= life.switch_after;
                life.switching |= due;
                return due.then(|| Order::Switch(best.clone()));
            }
        }
        if current.is_some() {
            return (returned && life.not_found.is_some()).then_some(Order::Retry);
        }

        let crd = lookup.crds.as_ref().and_then(|crds| crds.get(&life.served.plural));
        let lives_on = lookup.in_other_versions || crd.is_some_and(|crd| !crd.terminating);
        // A kind that lives on may be between two versions, so it gets a second look.
        if (gone && missed && (missed_twice || !(lives_on || life.contested)))
            || (!life.has_been_ready && absent)
        {
            (self.phase, self.probe_at) = (Phase::Absent(lookup.offer.clone()), None);
            return Some(Order::Stop { deleted: !lives_on });
        }
        let doubted = lookup.gap.is_none() && life.not_found.is_none();
        (doubted && life.confirmed.replace(lookup.asked) != Some(lookup.asked)).then_some(Order::Confirm)
    }

    fn while_idle(&mut self, lookup: &Lookup, absent: bool) -> Option<Order> {
        let was_absent = matches!(self.phase, Phase::Absent(_));
        match (lookup.served.first(), &lookup.gap) {
            (Some(best), _) => return Some(self.start(best, lookup)),
            _ if lookup.asked < self.started => {}
            (None, Some(gap)) if gap.listed || !was_absent => {
                self.phase = Phase::Undiscoverable(gap.trouble.clone())
            }
            (None, Some(_)) => {}
            (None, None) if absent || was_absent => {
                (self.phase, self.probe_at) = (Phase::Absent(lookup.offer.clone()), None);
            }
            (None, None) => {}
        }
        None
    }

    fn start(&mut self, served: &Arc<Served>, lookup: &Lookup) -> Order {
        self.lives += 1;
        let crd = lookup.crds.as_ref().and_then(|crds| crds.get(&served.plural)).cloned();
        self.phase = Phase::Running(Box::new(Life {
            served: served.clone(),
            has_been_ready: false,
            trouble: None,
            not_found: None,
            contested: false,
            schema: Schema::new(crd, self.now),
            in_discovery: true,
            confirmed: None,
            switching: false,
            switch_after: self.now,
            switch_retry: Backoff::new(FIRST_SWITCH_RETRY, LAST_SWITCH_RETRY),
        }));
        Order::Start(served.clone())
    }
}

fn troubled(trouble: &Trouble, otherwise: State) -> (State, String) {
    (if trouble.forbidden { State::Forbidden } else { otherwise }, trouble.message.clone())
}
