//! The shared queue. No I/O and no clock.
//!
//! A key is queued at most once, never runs twice at a time, and runs again if it was added while it
//! ran. Controllers take turns, and so do the namespaces in each.
//!
//! It knows only when keys are to run, and why. All else about a key, its backoff too, is in its `Memory`.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::Hash,
    time::{Duration, Instant},
};

use super::{
    line::{KeyLine, Tenanted},
    workers::Workers,
};
use crate::{
    Causes,
    base::{clock::after, random::HashMap},
    values::{
        cause::{Cause, CauseType},
        state::Wait,
    },
};

/// Low-priority work that has waited this long gets every other turn of its controller.
pub(super) const AGED: Duration = Duration::from_secs(1);
/// A parked key is tried again after this, in case it waits for a watch that will never wake it.
pub(super) const PARKED_RETRY: Duration = Duration::from_secs(60);
/// While keys wait for a worker, the queue looks this often whether running passes have become long.
pub(super) const REVIEW: Duration = Duration::from_secs(1);
/// Tables are shrunk when they empty, if a burst has left them larger than this.
const KEPT_CAPACITY: usize = 256;

pub(crate) type ControllerId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Initial lists, resyncs and changes of availability.
    Low,
    High,
}

/// What is to follow a run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    /// The run has failed, and counts as retried.
    pub retry: bool,
    /// The key's next backoff delay, if it is backing off.
    pub backoff: Option<Duration>,
    pub requeue_after: Option<Duration>,
    /// When any of these watches changes.
    pub waits: Vec<Wait>,
    /// Causes of the next run, whatever queues it. With any, `requeue_after` is no cause of its own.
    pub carried: Causes,
}

/// A key that begins to run.
pub(crate) struct Started<K> {
    pub controller: ControllerId,
    pub key: K,
    pub queued_for: Duration,
    pub causes: Causes,
}

/// Where a key stands.
pub(crate) enum Position {
    Idle,
    Queued(Causes),
    Running(Duration),
    Waiting { left: Duration, causes: Causes, watches: Box<[u64]> },
}

#[derive(Debug, Default)]
pub(crate) struct QueueStats {
    /// Low, then high.
    pub depth: [usize; 2],
    pub adds: u64,
    pub retries: u64,
    pub running_for: Vec<Duration>,
}

enum KeyPhase {
    Queued { priority: Priority, ticket: u64, since: Instant },
    Running { again: Option<Priority>, since: Instant, ticket: u64 },
    Waiting { timer: (Instant, u64), watches: Box<[u64]>, is_requeue: bool },
}

struct Item {
    phase: KeyPhase,
    /// Of its next run.
    causes: Causes,
}

struct ControllerQueue<K> {
    workers: Workers,
    /// A key that is idle, with nothing to wait for, is not here.
    items: HashMap<K, Item>,
    /// Low, then high.
    queued: [KeyLine<K>; 2],
    open: bool,
    in_turns: bool,
    last_ran: Priority,
    adds: u64,
    retries: u64,
}

#[derive(Default)]
struct ControllerTurns {
    /// Every controller that can start a key is here, once. Others drop out when their turn comes.
    next: VecDeque<ControllerId>,
    /// When to look again at those whose workers are all busy.
    review: Option<Instant>,
}

pub(crate) struct Queue<K> {
    controllers: BTreeMap<ControllerId, ControllerQueue<K>>,
    turns: ControllerTurns,
    timers: BTreeMap<(Instant, u64), (ControllerId, K)>,
    /// The keys that wait for a watch, by watch.
    parked: HashMap<u64, BTreeSet<(ControllerId, K)>>,
    /// How many changes each watch has gone through, and the last.
    epochs: HashMap<u64, (u64, Cause)>,
    running: usize,
    /// Running keys that do not count for `concurrency`.
    aside: BTreeSet<(ControllerId, K)>,
    concurrency: usize,
    tickets: u64,
}

impl Item {
    fn cause_of_timer(&self) -> Option<CauseType> {
        match self.phase {
            KeyPhase::Waiting { is_requeue: true, .. } => self.causes.is_empty().then_some(CauseType::Timer),
            _ => Some(CauseType::Retry),
        }
    }
}

impl<K: Eq + Hash + Tenanted> ControllerQueue<K> {
    /// The priority, tenant and ticket of the key that is to start next, if one can.
    fn next(&self, now: Instant) -> Option<(Priority, u64, u64)> {
        let vacancy = self.workers.vacancy(now).filter(|_| self.open)?;
        let [low, high] = self.queued.each_ref().map(|line| line.next(|tenant| vacancy.is_for(tenant)));
        let has_aged = |(_, key): (u64, &K)| matches!(self.items[key].phase, KeyPhase::Queued { since, .. } if now >= since + AGED);
        let is_lows_turn = high.is_none() || (self.last_ran == Priority::High && low.is_some_and(has_aged));
        let (priority, (ticket, key)) =
            if is_lows_turn { (Priority::Low, low?) } else { (Priority::High, high?) };
        Some((priority, key.tenant(), ticket))
    }

    fn take_turn(&mut self, id: ControllerId, turns: &mut ControllerTurns, now: Instant) {
        if self.in_turns || !self.open || self.queued.iter().all(|line| line.len() == 0) {
            return;
        }
        if self.next(now).is_some() {
            self.in_turns = true;
            turns.next.push_back(id);
        } else {
            turns.review.get_or_insert(now + REVIEW);
        }
    }
}

impl<K: Clone + Ord + Hash + Tenanted> Queue<K> {
    pub fn new(concurrency: usize) -> Self {
        Self {
            controllers: BTreeMap::new(),
            turns: ControllerTurns::default(),
            timers: BTreeMap::new(),
            parked: HashMap::default(),
            epochs: HashMap::default(),
            running: 0,
            aside: BTreeSet::new(),
            concurrency,
            tickets: 0,
        }
    }

    /// The controller takes keys at once, and runs them after [`Self::open`].
    pub fn add_controller(&mut self, concurrency: usize) -> ControllerId {
        self.tickets += 1;
        let controller = ControllerQueue {
            workers: Workers::new(concurrency),
            items: HashMap::default(),
            queued: Default::default(),
            open: false,
            in_turns: false,
            last_ran: Priority::Low,
            adds: 0,
            retries: 0,
        };
        self.controllers.insert(self.tickets, controller);
        self.tickets
    }

    pub fn open(&mut self, id: ControllerId, now: Instant) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            controller.open = true;
            controller.take_turn(id, &mut self.turns, now);
        }
    }

    /// No further key of the controller starts until it is opened again.
    pub fn close(&mut self, id: ControllerId) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            controller.open = false;
        }
    }

    /// Its running keys must still be finished.
    pub fn remove_controller(&mut self, id: ControllerId) {
        for (key, item) in self.controllers.remove(&id).into_iter().flat_map(|controller| controller.items) {
            self.stop_waiting(id, &key, &item.phase);
        }
    }

    pub fn add(&mut self, id: ControllerId, key: K, priority: Priority, cause: &Cause, now: Instant) {
        self.add_with(id, key, priority, now, |causes| causes.add(cause));
    }

    /// `note` must leave the key with some cause.
    pub fn add_with(
        &mut self,
        id: ControllerId,
        key: K,
        priority: Priority,
        now: Instant,
        note: impl FnOnce(&mut Causes),
    ) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let (mut since, mut first_causes) = (now, Causes::default());
        let (phase, causes) = match controller.items.get_mut(&key) {
            Some(Item { phase, causes }) => (Some(phase), causes),
            None => (None, &mut first_causes),
        };
        note(causes);
        match phase {
            Some(KeyPhase::Queued { priority: queued, .. }) if *queued >= priority => return,
            Some(&mut KeyPhase::Queued { priority, ticket, since: first }) => {
                controller.queued[priority as usize].remove(key.tenant(), ticket);
                since = first;
            }
            Some(KeyPhase::Running { again, .. }) => return *again = (*again).max(Some(priority)),
            Some(KeyPhase::Waiting { .. }) | None => controller.adds += 1,
        }
        self.tickets += 1;
        let (phase, causes) =
            (KeyPhase::Queued { priority, ticket: self.tickets, since }, std::mem::take(causes));
        let before = controller.items.insert(key.clone(), Item { phase, causes });
        controller.queued[priority as usize].push(self.tickets, key.clone());
        controller.take_turn(id, &mut self.turns, now);
        if let Some(before) = before {
            self.stop_waiting(id, &key, &before.phase);
        }
    }

    /// Drops a key that is not running. False if it is.
    pub fn forget(&mut self, id: ControllerId, key: &K) -> bool {
        let Some(controller) = self.controllers.get_mut(&id) else { return true };
        if matches!(controller.items.get(key), Some(Item { phase: KeyPhase::Running { .. }, .. })) {
            return false;
        }
        match controller.items.remove(key).map(|item| item.phase) {
            Some(KeyPhase::Queued { priority, ticket, .. }) => {
                _ = controller.queued[priority as usize].remove(key.tenant(), ticket)
            }
            Some(phase) => self.stop_waiting(id, key, &phase),
            None => {}
        }
        true
    }

    fn stop_waiting(&mut self, id: ControllerId, key: &K, phase: &KeyPhase) {
        let KeyPhase::Waiting { timer, watches, .. } = phase else { return };
        self.timers.remove(timer);
        for watch in watches {
            if let Some(keys) = self.parked.get_mut(watch) {
                keys.remove(&(id, key.clone()));
                if keys.is_empty() {
                    self.parked.remove(watch);
                }
            }
        }
    }

    pub fn start(&mut self, now: Instant) -> Option<Started<K>> {
        while self.running < self.concurrency {
            let id = self.turns.next.pop_front()?;
            let Some(controller) = self.controllers.get_mut(&id) else { continue };
            controller.in_turns = false;
            let Some((priority, tenant, ticket)) = controller.next(now) else {
                controller.take_turn(id, &mut self.turns, now);
                continue;
            };
            controller.last_ran = priority;
            let key = controller.queued[priority as usize].take(tenant, ticket)?;
            self.tickets += 1;
            let phase = KeyPhase::Running { again: None, since: now, ticket: self.tickets };
            let running = Item { phase, causes: Causes::default() };
            let Item { phase: KeyPhase::Queued { since, .. }, causes } =
                std::mem::replace(controller.items.get_mut(&key)?, running)
            else {
                continue;
            };
            controller.workers.begin(self.tickets, tenant, now);
            self.running += 1;
            controller.take_turn(id, &mut self.turns, now);
            return Some(Started {
                controller: id,
                key,
                queued_for: now.saturating_duration_since(since),
                causes,
            });
        }
        None
    }

    pub fn finish(&mut self, id: ControllerId, key: K, outcome: Outcome, now: Instant) {
        if self.aside.is_empty() || !self.aside.remove(&(id, key.clone())) {
            self.running -= 1;
        }
        // The watch has changed during the pass, so the key runs again: at once, or after its backoff if it has one.
        let (mut causes, missed) = (outcome.carried, self.missed(&outcome.waits).cloned());
        if causes.is_empty() && outcome.requeue_after == Some(Duration::ZERO) {
            causes.add(&CauseType::Timer.into());
        }
        missed.iter().for_each(|cause| causes.add(cause));
        let missed = outcome.backoff.is_none() && missed.is_some();
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let Some(Item { phase: KeyPhase::Running { again, ticket, .. }, causes: meanwhile }) =
            controller.items.remove(&key)
        else {
            return;
        };
        causes.merge(&meanwhile);
        controller.workers.end(ticket);
        controller.retries += u64::from(outcome.retry);
        controller.take_turn(id, &mut self.turns, now);

        let parked = (!outcome.waits.is_empty()).then_some(PARKED_RETRY);
        let delays = [outcome.backoff, outcome.requeue_after, parked];
        let delay = delays.into_iter().flatten().min();
        // Without a delay it needs no timer.
        let again = again.max((missed || delay == Some(Duration::ZERO)).then_some(Priority::High));
        match delay {
            Some(delay) => {
                self.tickets += 1;
                let timer = (after(now, delay), self.tickets);
                self.timers.insert(timer, (id, key.clone()));
                let watches: Box<[u64]> = outcome.waits.iter().map(|wait| wait.watch).collect();
                for &watch in &watches {
                    self.parked.entry(watch).or_default().insert((id, key.clone()));
                }
                let phase =
                    KeyPhase::Waiting { timer, watches, is_requeue: Some(delay) == outcome.requeue_after };
                controller.items.insert(key.clone(), Item { phase, causes: std::mem::take(&mut causes) });
            }
            None if controller.items.is_empty() => controller.items.shrink_to(KEPT_CAPACITY),
            None => {}
        }
        if let Some(priority) = again {
            self.add_with(id, key, priority, now, |noted| noted.merge(&causes));
        }
    }

    /// A running key gives up its worker. A limit of one for all controllers is never passed.
    pub fn step_aside(&mut self, id: ControllerId, key: &K, now: Instant) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        if let Some(Item { phase: KeyPhase::Running { ticket, .. }, .. }) = controller.items.get(key) {
            controller.workers.set_aside(*ticket);
            if self.concurrency > 1 && self.aside.insert((id, key.clone())) {
                self.running -= 1;
            }
            controller.take_turn(id, &mut self.turns, now);
        }
    }

    /// Whether any of these watches has changed since it was looked at.
    pub fn has_changed(&self, waits: &[Wait]) -> bool {
        self.missed(waits).is_some()
    }

    fn missed(&self, waits: &[Wait]) -> Option<&Cause> {
        let later = |wait: &Wait| self.epochs.get(&wait.watch).filter(|(epoch, _)| *epoch > wait.epoch);
        waits.iter().find_map(later).map(|(_, cause)| cause)
    }

    /// A watch has changed, and is now at `wait.epoch`.
    pub fn wake(&mut self, wait: Wait, cause: &Cause, now: Instant) {
        self.epochs.insert(wait.watch, (wait.epoch, cause.clone()));
        for (id, key) in self.parked.remove(&wait.watch).into_iter().flatten() {
            self.add(id, key, Priority::Low, cause, now);
        }
    }

    pub fn forget_watch(&mut self, watch: u64) {
        self.epochs.remove(&watch);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((at, _), _)| *at).into_iter().chain(self.turns.review).min()
    }

    pub fn fire_timers(&mut self, now: Instant) {
        if self.turns.review.take_if(|review| *review <= now).is_some() {
            for (&id, controller) in &mut self.controllers {
                controller.take_turn(id, &mut self.turns, now);
            }
        }
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let (id, key) = timer.remove();
            let cause = self.item(id, &key).and_then(Item::cause_of_timer);
            self.add_with(id, key, Priority::High, now, |causes| {
                cause.iter().for_each(|&cause| causes.add(&cause.into()))
            });
        }
    }

    fn item(&self, id: ControllerId, key: &K) -> Option<&Item> {
        self.controllers.get(&id)?.items.get(key)
    }

    pub fn position(&self, id: ControllerId, key: &K, now: Instant) -> Position {
        let Some(item) = self.item(id, key) else { return Position::Idle };
        match &item.phase {
            KeyPhase::Queued { .. } => Position::Queued(item.causes.clone()),
            KeyPhase::Running { since, .. } => Position::Running(now.saturating_duration_since(*since)),
            KeyPhase::Waiting { timer, watches, .. } => {
                let mut causes = item.causes.clone();
                item.cause_of_timer().into_iter().for_each(|cause| causes.add(&cause.into()));
                Position::Waiting {
                    left: timer.0.saturating_duration_since(now),
                    causes,
                    watches: watches.clone(),
                }
            }
        }
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    pub fn stats(&self, id: ControllerId, now: Instant) -> QueueStats {
        let Some(controller) = self.controllers.get(&id) else { return QueueStats::default() };
        QueueStats {
            depth: controller.queued.each_ref().map(KeyLine::len),
            adds: controller.adds,
            retries: controller.retries,
            running_for: controller.workers.running_for(now),
        }
    }

    #[cfg(test)]
    pub(super) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.timers.is_empty()
            && self.parked.is_empty()
            && self.controllers.values().all(|controller| controller.items.is_empty())
    }
}
