//! The shared queue. No I/O and no clock.
//!
//! A key is queued at most once, never runs twice at a time, and runs again if it was added while it
//! ran. Controllers take turns.
//!
//! It knows only when keys are to run. All else about a key, its backoff too, is in `memory`.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::Hash,
    time::{Duration, Instant},
};

use crate::{
    base::{clock::after, random::HashMap},
    values::state::Wait,
};

/// Low-priority work that has waited this long gets every other turn of its controller.
pub(super) const AGED: Duration = Duration::from_secs(1);
/// A parked key is tried again after this, in case it waits for a watch that will never wake it.
pub(super) const PARKED_RETRY: Duration = Duration::from_secs(60);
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
}

#[derive(Debug, Default)]
pub(crate) struct QueueStats {
    /// Low, then high.
    pub depth: [usize; 2],
    pub adds: u64,
    pub retries: u64,
    pub running_for: Vec<Duration>,
}

enum Phase {
    Queued { priority: Priority, ticket: u64, since: Instant },
    Running { again: Option<Priority>, since: Instant },
    Waiting { timer: (Instant, u64), watches: Box<[u64]> },
}

struct ControllerQueue<K> {
    concurrency: usize,
    /// A key that is idle, with nothing to wait for, is not here.
    items: HashMap<K, Phase>,
    /// The queued keys by ticket: low, then high.
    queued: [BTreeMap<u64, K>; 2],
    running: usize,
    open: bool,
    in_turns: bool,
    last_ran: Priority,
    adds: u64,
    retries: u64,
}

pub(crate) struct Queue<K> {
    controllers: HashMap<ControllerId, ControllerQueue<K>>,
    /// Every controller that can start a key is here, once. Others drop out when their turn comes.
    turns: VecDeque<ControllerId>,
    timers: BTreeMap<(Instant, u64), (ControllerId, K)>,
    /// The keys that wait for a watch, by watch.
    parked: HashMap<u64, BTreeSet<(ControllerId, K)>>,
    /// How many changes each watch has gone through.
    epochs: HashMap<u64, u64>,
    running: usize,
    concurrency: usize,
    tickets: u64,
}

impl<K> ControllerQueue<K> {
    fn can_start(&self) -> bool {
        self.open && self.running < self.concurrency && self.queued.iter().any(|queue| !queue.is_empty())
    }

    fn take_turn(&mut self, id: ControllerId, turns: &mut VecDeque<ControllerId>) {
        if !self.in_turns && self.can_start() {
            self.in_turns = true;
            turns.push_back(id);
        }
    }
}

impl<K: Clone + Ord + Hash> Queue<K> {
    pub fn new(concurrency: usize) -> Self {
        Self {
            controllers: HashMap::default(),
            turns: VecDeque::new(),
            timers: BTreeMap::new(),
            parked: HashMap::default(),
            epochs: HashMap::default(),
            running: 0,
            concurrency,
            tickets: 0,
        }
    }

    /// The controller takes keys at once, and runs them after [`Self::open`].
    pub fn add_controller(&mut self, concurrency: usize) -> ControllerId {
        self.tickets += 1;
        let controller = ControllerQueue {
            concurrency,
            items: HashMap::default(),
            queued: Default::default(),
            running: 0,
            open: false,
            in_turns: false,
            last_ran: Priority::Low,
            adds: 0,
            retries: 0,
        };
        self.controllers.insert(self.tickets, controller);
        self.tickets
    }

    pub fn open(&mut self, id: ControllerId) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            controller.open = true;
            controller.take_turn(id, &mut self.turns);
        }
    }

    /// Its running keys must still be finished.
    pub fn remove_controller(&mut self, id: ControllerId) {
        for (key, phase) in self.controllers.remove(&id).into_iter().flat_map(|controller| controller.items) {
            self.stop_waiting(id, &key, &phase);
        }
    }

    pub fn add(&mut self, id: ControllerId, key: K, priority: Priority, now: Instant) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let mut since = now;
        match controller.items.get_mut(&key) {
            Some(Phase::Queued { priority: queued, .. }) if *queued >= priority => return,
            Some(&mut Phase::Queued { priority, ticket, since: first }) => {
                controller.queued[priority as usize].remove(&ticket);
                since = first;
            }
            Some(Phase::Running { again, .. }) => return *again = (*again).max(Some(priority)),
            Some(Phase::Waiting { .. }) | None => controller.adds += 1,
        }
        self.tickets += 1;
        let before =
            controller.items.insert(key.clone(), Phase::Queued { priority, ticket: self.tickets, since });
        controller.queued[priority as usize].insert(self.tickets, key.clone());
        controller.take_turn(id, &mut self.turns);
        if let Some(before) = before {
            self.stop_waiting(id, &key, &before);
        }
    }

    /// Drops a key that is not running. False if it is.
    pub fn forget(&mut self, id: ControllerId, key: &K) -> bool {
        let Some(controller) = self.controllers.get_mut(&id) else { return true };
        if matches!(controller.items.get(key), Some(Phase::Running { .. })) {
            return false;
        }
        match controller.items.remove(key) {
            Some(Phase::Queued { priority, ticket, .. }) => {
                _ = controller.queued[priority as usize].remove(&ticket)
            }
            Some(phase) => self.stop_waiting(id, key, &phase),
            None => {}
        }
        true
    }

    fn stop_waiting(&mut self, id: ControllerId, key: &K, phase: &Phase) {
        let Phase::Waiting { timer, watches } = phase else { return };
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

    /// Starts the next key, and tells how long it was queued.
    pub fn start(&mut self, now: Instant) -> Option<(ControllerId, K, Duration)> {
        while self.running < self.concurrency {
            let id = self.turns.pop_front()?;
            let Some(controller) = self.controllers.get_mut(&id) else { continue };
            controller.in_turns = false;
            if !controller.can_start() {
                continue;
            }
            let [low, high] = &controller.queued;
            let has_aged =
                |key| matches!(controller.items[key], Phase::Queued { since, .. } if now >= since + AGED);
            let lows_turn = high.is_empty()
                || (controller.last_ran == Priority::High && low.values().next().is_some_and(has_aged));
            controller.last_ran = if lows_turn { Priority::Low } else { Priority::High };
            let (_, key) = controller.queued[controller.last_ran as usize].pop_first()?;
            let running = Phase::Running { again: None, since: now };
            let Phase::Queued { since, .. } = std::mem::replace(controller.items.get_mut(&key)?, running)
            else {
                continue;
            };
            (controller.running, self.running) = (controller.running + 1, self.running + 1);
            controller.take_turn(id, &mut self.turns);
            return Some((id, key, now.saturating_duration_since(since)));
        }
        None
    }

    pub fn finish(&mut self, id: ControllerId, key: K, outcome: Outcome, now: Instant) {
        self.running -= 1;
        // The watch has changed during the pass, so the key runs again: at once, or after its backoff if it has one.
        let missed = outcome.backoff.is_none() && self.has_changed(&outcome.waits);
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let Some(Phase::Running { again, .. }) = controller.items.remove(&key) else {
            return;
        };
        controller.running -= 1;
        controller.retries += u64::from(outcome.retry);
        controller.take_turn(id, &mut self.turns);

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
                controller.items.insert(key.clone(), Phase::Waiting { timer, watches });
            }
            None if controller.items.is_empty() => controller.items.shrink_to(KEPT_CAPACITY),
            None => {}
        }
        if let Some(priority) = again {
            self.add(id, key, priority, now);
        }
    }

    /// Whether any of these watches has changed since it was looked at.
    pub fn has_changed(&self, waits: &[Wait]) -> bool {
        waits.iter().any(|wait| self.epochs.get(&wait.watch).is_some_and(|&epoch| epoch > wait.epoch))
    }

    /// A watch has changed, and is now at `wait.epoch`.
    pub fn wake(&mut self, wait: Wait, now: Instant) {
        self.epochs.insert(wait.watch, wait.epoch);
        for (id, key) in self.parked.remove(&wait.watch).into_iter().flatten() {
            self.add(id, key, Priority::Low, now);
        }
    }

    pub fn forget_watch(&mut self, watch: u64) {
        self.epochs.remove(&watch);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn fire_timers(&mut self, now: Instant) {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let (id, key) = timer.remove();
            self.add(id, key, Priority::High, now);
        }
    }

    pub fn stats(&self, id: ControllerId, now: Instant) -> QueueStats {
        let Some(controller) = self.controllers.get(&id) else { return QueueStats::default() };
        let running_for = |phase: &Phase| match *phase {
            Phase::Running { since, .. } => Some(now.saturating_duration_since(since)),
            _ => None,
        };
        QueueStats {
            depth: controller.queued.each_ref().map(BTreeMap::len),
            adds: controller.adds,
            retries: controller.retries,
            running_for: controller.items.values().filter_map(running_for).collect(),
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.timers.is_empty()
            && self.parked.is_empty()
            && self.controllers.values().all(|controller| controller.items.is_empty())
    }
}
