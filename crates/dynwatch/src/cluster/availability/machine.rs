//! Decides, for one kind in one namespace, what to watch and what to report. No I/O and no clock.
//!
//! Discovery and the CRD watch are hints. A kind that has been ready is suspected of having gone only after a 404 from
//! the resource itself, followed by a lookup that does not find it in another accepted version. It is absent once that
//! has been proven.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    CrdAnswer, Ending, Evidence, Gap, Input, Lookup, Order, Trouble,
    life::Life,
    proof::{Allegation, Doubt, Finding, Suspect, Weight, weigh_standing},
    schema::CRD_SETTLES,
};
use crate::{State, values::served::Served};

pub(super) const PROBING: &str = "asking the API server";
/// Discovery leaves out kinds for a moment after the server starts.
pub(crate) const BETWEEN_MISSES: Duration = Duration::from_secs(3);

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
    /// How long weak evidence must last.
    verdict_delay: Duration,
    holds_objects: bool,
    lookup: Option<Box<Lookup>>,
    /// When an unbroken run of misses began.
    first_miss: Option<Instant>,
    probe_at: Option<Instant>,
    doubt: Option<Doubt>,
    /// From when the CRD watch counts as lost. A short gap is bridged by comparing generations.
    blind_from: Option<Instant>,
    lives: u64,
}

impl Machine {
    pub fn new(verdict_delay: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::Probing,
            started: now,
            now,
            verdict_delay,
            holds_objects: false,
            lookup: None,
            first_miss: None,
            probe_at: None,
            doubt: None,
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

    /// Whether what is being watched was in the last lookup.
    pub fn is_in_discovery(&self) -> bool {
        self.life().is_some_and(|life| life.in_discovery)
    }

    /// Whether the kind is absent, and may have a CRD all the same.
    pub fn may_be_unserved(&self) -> bool {
        matches!(self.phase, Phase::Absent(_))
            && self.lookup.as_ref().is_some_and(|lookup| lookup.in_other_versions || !lookup.ruled_out)
    }

    pub fn lives(&self) -> u64 {
        self.lives
    }

    pub fn status(&self) -> (State, String) {
        let objection = self.doubt.as_ref().and_then(|doubt| doubt.scales.objection.as_ref());
        match &self.phase {
            Phase::Probing => match objection {
                Some(why) => (State::Probing, format!("discovery is not believed yet: {why}")),
                None => (State::Probing, PROBING.into()),
            },
            Phase::Absent(offer) => (State::Absent, offer.clone()),
            Phase::Undiscoverable(Trouble { forbidden, message }) => {
                (if *forbidden { State::Forbidden } else { State::Failing }, message.clone())
            }
            Phase::Running(life) => life.status(objection, self.now),
        }
    }

    /// When to send [`Input::Timer`].
    pub fn deadline(&self) -> Option<Instant> {
        let own = [self.probe_at, self.doubt.as_ref().and_then(Doubt::deadline), self.blind_from];
        own.into_iter()
            .chain(self.life().into_iter().flat_map(Life::deadlines))
            .flatten()
            .filter(|&at| at > self.now)
            .min()
    }

    /// `holds_objects` tells whether the cache does.
    pub fn step(&mut self, input: Input, holds_objects: bool, now: Instant) -> Vec<Order> {
        (self.now, self.holds_objects) = (now, holds_objects);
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
        if let Phase::Running(life) = &mut self.phase
            && orders.contains(&Order::Relist)
        {
            life.close_watch(now);
        }
        orders
    }

    fn learn(&mut self, input: Input) -> Option<Order> {
        match (input, &mut self.phase) {
            (Input::Lookup(lookup), _) => self.learn_from_discovery(lookup),
            (input, Phase::Running(life)) => {
                let crds = self.lookup.as_ref().and_then(|lookup| lookup.crds.as_ref());
                let is_deleted = life.schema.has_seen_crd()
                    && crds.is_some_and(|crds| !crds.contains_key(&life.served.plural));
                life.outlived_crd |= is_deleted && matches!(input, Input::Listed | Input::Switched(_));
                let had_404 = life.not_found.is_some();
                let order = life.learn(input, self.now, self.verdict_delay);
                self.doubt.take_if(|_| had_404 && life.not_found.is_none());
                return order;
            }
            _ => {}
        }
        None
    }

    fn learn_from_discovery(&mut self, lookup: Box<Lookup>) {
        let missed = lookup.asked >= self.started && lookup.served.is_empty() && lookup.gap.is_none();
        self.first_miss = missed.then(|| self.first_miss.unwrap_or(lookup.answered));
        let suggested = match lookup.gap {
            Some(_) => lookup.served.is_empty().then_some(Allegation::Undiscoverable),
            None => missed.then_some(Allegation::Absent),
        };
        self.doubt.take_if(|doubt| Some(doubt.claim) != suggested);
        let listed = |life: &Life| lookup.served.iter().any(|served| served.same_endpoint(&life.served));
        // A kind that discovery lacks is looked up again by timer, since no hint may come any more.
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
        self.blind_from = lookup.crds.is_none().then(|| self.blind_from.unwrap_or(self.now + CRD_SETTLES));
        self.lookup = Some(lookup);
    }

    fn follow_crd(&mut self, lookup: &Lookup) -> Option<Order> {
        let Phase::Running(life) = &mut self.phase else { return None };
        if lookup.crds.is_none() {
            life.schema.lose_crd_watch();
        }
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
        let seems_absent = missed_twice || (missed && lookup.ruled_out);
        let Phase::Running(life) = &mut self.phase else { return self.while_idle(lookup, seems_absent) };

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
                return life.switch_to(Some(best));
            }
        }
        if current.is_some() {
            return life.switch_to(None).or((returned && life.not_found.is_some()).then_some(Order::Retry));
        }

        let crd = lookup.crds.as_ref().and_then(|crds| crds.get(&life.served.plural));
        let lives_on = lookup.in_other_versions || crd.is_some_and(|crd| !crd.terminating);
        // A kind that lives on may be between two versions, so it gets a second look.
        if (gone && missed && (missed_twice || !(lives_on || life.contested)))
            || (!life.has_been_ready && seems_absent)
        {
            return self.end_life(lookup, lives_on);
        }
        let doubted = lookup.gap.is_none() && life.not_found.is_none();
        (doubted && life.confirmed.replace(lookup.asked) != Some(lookup.asked)).then_some(Order::Confirm)
    }

    /// Ends the life, once it is proven that the kind has gone.
    fn end_life(&mut self, lookup: &Lookup, lives_on: bool) -> Option<Order> {
        let life = self.life()?;
        let (served, had_crd) = (life.served.clone(), life.schema.has_seen_crd());
        // Without a list, an empty cache says nothing.
        let may_have_objects = self.holds_objects || !life.has_been_ready;
        let suspect = Suspect {
            plural: Some(&served.plural),
            had_crd,
            holds_objects: self.holds_objects,
            ruled_out: false,
        };
        // The CRD watch can be late, but it tells of no deletion that has not happened.
        let saw_deletion = had_crd
            && !life.outlived_crd
            && lookup.crds.as_ref().is_some_and(|crds| !crds.contains_key(&served.plural));
        let mut ending = if lives_on { Ending::LivesOn } else { Ending::Deleted };
        if !saw_deletion || self.holds_objects {
            let evidence = lookup.evidence.as_ref().filter(|evidence| suspect.is_covered_by(evidence));
            if let (Some(doubt), Some(anothers), None) = (&mut self.doubt, &lookup.evidence, evidence) {
                doubt.miss_answer(anothers.asked, self.now);
            }
            if let Err(order) = self.prove(Allegation::Absent, evidence, |evidence| suspect.weigh(evidence)) {
                return order;
            }
            let evidence = evidence?;
            ending = match suspect.crd(evidence) {
                Some(CrdAnswer::Gone) => Ending::Deleted,
                Some(_) => Ending::LivesOn,
                None if lives_on || evidence.in_other_versions => Ending::LivesOn,
                None if may_have_objects && !saw_deletion => Ending::Unexplained,
                None => Ending::Deleted,
            };
        }
        self.become_absent(lookup);
        Some(Order::Stop(ending))
    }

    /// Until the claim is proven, gives what is to be done about it.
    fn prove(
        &mut self,
        claim: Allegation,
        evidence: Option<&Evidence>,
        weigh: impl FnOnce(&Evidence) -> Weight,
    ) -> Result<(), Option<Order>> {
        let doubt = self.doubt.get_or_insert_with(|| Doubt::new(claim, self.now));
        match doubt.consider(evidence, weigh, self.now, self.verdict_delay) {
            Finding::Proven => self.doubt = None,
            Finding::Inquire => return Err(Some(Order::Inquire)),
            Finding::Wait => return Err(None),
        }
        Ok(())
    }

    fn become_absent(&mut self, lookup: &Lookup) {
        (self.phase, self.probe_at, self.doubt) = (Phase::Absent(lookup.offer.clone()), None, None);
    }

    fn while_idle(&mut self, lookup: &Lookup, seems_absent: bool) -> Option<Order> {
        match (lookup.served.first(), &lookup.gap) {
            (Some(best), _) => return Some(self.start(best, lookup)),
            _ if lookup.asked < self.started => {}
            (None, Some(gap)) => return self.follow_gap(lookup, gap),
            (None, None) if matches!(self.phase, Phase::Absent(_)) => self.become_absent(lookup),
            (None, None) if seems_absent => {
                let suspect = Suspect { ruled_out: lookup.ruled_out, ..Suspect::default() };
                if let Err(order) = self
                    .prove(Allegation::Absent, lookup.evidence.as_ref(), |evidence| suspect.weigh(evidence))
                {
                    return order;
                }
                self.become_absent(lookup);
            }
            (None, None) => {}
        }
        None
    }

    /// An outage alone neither ends `Absent` or `Forbidden`, nor brings `Forbidden` about.
    fn follow_gap(&mut self, lookup: &Lookup, gap: &Gap) -> Option<Order> {
        let was = self.status().0;
        let needs_proof = match was {
            State::Absent => gap.listed,
            State::Forbidden => false,
            _ => gap.trouble.forbidden,
        };
        if !needs_proof {
            // Evidence must last without a break.
            self.doubt = None;
            if matches!(was, State::Absent | State::Forbidden) {
                return None;
            }
        }
        let is_alike =
            |other: &Gap| (other.listed, other.trouble.forbidden) == (gap.listed, gap.trouble.forbidden);
        let weigh = |evidence: &Evidence| match evidence.gap.as_ref().is_some_and(is_alike) {
            true => weigh_standing(&evidence.standing),
            false => Weight::Against("no server that is well says the same".into()),
        };
        let proof = if needs_proof {
            self.prove(Allegation::Undiscoverable, lookup.evidence.as_ref(), weigh)
        } else {
            Ok(())
        };
        let is_objected = self.doubt.as_ref().is_some_and(|doubt| doubt.scales.objection.is_some());
        if proof.is_ok() || (was != State::Absent && is_objected) {
            let forbidden = gap.trouble.forbidden && proof.is_ok();
            self.phase = Phase::Undiscoverable(Trouble { forbidden, ..gap.trouble.clone() });
        }
        proof.err().flatten()
    }

    fn start(&mut self, served: &Arc<Served>, lookup: &Lookup) -> Order {
        let crd = lookup.crds.as_ref().and_then(|crds| crds.get(&served.plural)).cloned();
        (self.lives, self.doubt) = (self.lives + 1, None);
        self.phase = Phase::Running(Life::new(served.clone(), crd, self.now).into());
        Order::Start(served.clone())
    }
}
