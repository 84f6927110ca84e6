//! The shared queue. No I/O and no clock.
//!
//! A key is queued at most once, never runs twice at a time, and runs again if it was added while it
//! ran. Lanes, one per controller, take turns.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::Hash,
    time::{Duration, Instant},
};

use hashbrown::{HashMap, HashSet};

use crate::{pace::Backoff, state::Wait, tasks::after};

/// Low-priority work that has waited this long gets every other turn of its lane.
pub(super) const AGED: Duration = Duration::from_secs(1);
/// A parked key is tried again after this, in case it waits for a watch that will never wake it.
pub(super) const PARKED_RETRY: Duration = Duration::from_secs(60);
/// Tables are shrunk when they empty, if a burst has left them larger than this.
const KEPT_CAPACITY: usize = 256;

pub(crate) type LaneId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Initial lists, resyncs and changes of availability.
    Low,
    High,
}

/// What is to follow a run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    /// After the key's next backoff delay.
    pub retry: bool,
    pub requeue_after: Option<Duration>,
    /// When any of these watches changes.
    pub waits: Vec<Wait>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LaneOptions {
    pub concurrency: usize,
    pub backoff: (Duration, Duration),
}

#[derive(Debug, Default)]
pub(crate) struct LaneStats {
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

struct Item {
    phase: Phase,
    backoff: Option<Box<Backoff>>,
}

struct Lane<K> {
    options: LaneOptions,
    /// A key that is idle, with nothing to wait for, is not here.
    items: HashMap<K, Item>,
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
    lanes: HashMap<LaneId, Lane<K>>,
    /// Every lane that can start a key is here, once. Others drop out when their turn comes.
    turns: VecDeque<LaneId>,
    timers: BTreeMap<(Instant, u64), (LaneId, K)>,
    parked: HashMap<u64, HashSet<(LaneId, K)>>,
    epochs: HashMap<u64, u64>,
    running: usize,
    concurrency: usize,
    tickets: u64,
}

impl<K> Lane<K> {
    fn can_start(&self) -> bool {
        self.open
            && self.running < self.options.concurrency
            && self.queued.iter().any(|queue| !queue.is_empty())
    }

    fn take_turn(&mut self, id: LaneId, turns: &mut VecDeque<LaneId>) {
        if !self.in_turns && self.can_start() {
            self.in_turns = true;
            turns.push_back(id);
        }
    }
}

impl<K: Clone + Eq + Hash> Queue<K> {
    pub fn new(concurrency: usize) -> Self {
        Self {
            lanes: HashMap::new(),
            turns: VecDeque::new(),
            timers: BTreeMap::new(),
            parked: HashMap::new(),
            epochs: HashMap::new(),
            running: 0,
            concurrency,
            tickets: 0,
        }
    }

    /// The lane takes keys at once, and runs them after [`Self::open`].
    pub fn add_lane(&mut self, options: LaneOptions) -> LaneId {
        self.tickets += 1;
        let lane = Lane {
            options,
            items: HashMap::new(),
            queued: Default::default(),
            running: 0,
            open: false,
            in_turns: false,
            last_ran: Priority::Low,
            adds: 0,
            retries: 0,
        };
        self.lanes.insert(self.tickets, lane);
        self.tickets
    }

    pub fn open(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.open = true;
            lane.take_turn(id, &mut self.turns);
        }
    }

    /// Its running keys must still be finished.
    pub fn remove_lane(&mut self, id: LaneId) {
        for (key, item) in self.lanes.remove(&id).into_iter().flat_map(|lane| lane.items) {
            self.stop_waiting(id, &key, &item.phase);
        }
    }

    pub fn add(&mut self, id: LaneId, key: K, priority: Priority, now: Instant) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let mut since = now;
        let item = lane.items.get_mut(&key);
        match item.as_ref().map(|item| &item.phase) {
            Some(Phase::Queued { priority: queued, .. }) if *queued >= priority => return,
            Some(&Phase::Queued { priority, ticket, since: first }) => {
                lane.queued[priority as usize].remove(&ticket);
                since = first;
            }
            Some(&Phase::Running { again, since }) => {
                if let Some(item) = item {
                    item.phase = Phase::Running { again: again.max(Some(priority)), since };
                }
                return;
            }
            Some(Phase::Waiting { .. }) | None => lane.adds += 1,
        }
        self.tickets += 1;
        let phase = Phase::Queued { priority, ticket: self.tickets, since };
        let before = match item {
            Some(item) => Some(std::mem::replace(&mut item.phase, phase)),
            None => lane.items.insert(key.clone(), Item { phase, backoff: None }).map(|item| item.phase),
        };
        lane.queued[priority as usize].insert(self.tickets, key.clone());
        lane.take_turn(id, &mut self.turns);
        if let Some(before) = before {
            self.stop_waiting(id, &key, &before);
        }
    }

    /// Drops a key that is not running. False if it is.
    pub fn forget(&mut self, id: LaneId, key: &K) -> bool {
        let Some(lane) = self.lanes.get_mut(&id) else { return true };
        if matches!(lane.items.get(key), Some(Item { phase: Phase::Running { .. }, .. })) {
            return false;
        }
        match lane.items.remove(key).map(|item| item.phase) {
            Some(Phase::Queued { priority, ticket, .. }) => {
                _ = lane.queued[priority as usize].remove(&ticket)
            }
            Some(phase) => self.stop_waiting(id, key, &phase),
            None => {}
        }
        true
    }

    fn stop_waiting(&mut self, id: LaneId, key: &K, phase: &Phase) {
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
    pub fn start(&mut self, now: Instant) -> Option<(LaneId, K, Duration)> {
        while self.running < self.concurrency {
            let id = self.turns.pop_front()?;
            let Some(lane) = self.lanes.get_mut(&id) else { continue };
            lane.in_turns = false;
            if !lane.can_start() {
                continue;
            }
            let [low, high] = &lane.queued;
            let has_aged =
                |key| matches!(lane.items[key].phase, Phase::Queued { since, .. } if now >= since + AGED);
            let lows_turn = high.is_empty()
                || (lane.last_ran == Priority::High && low.values().next().is_some_and(has_aged));
            lane.last_ran = if lows_turn { Priority::Low } else { Priority::High };
            let (_, key) = lane.queued[lane.last_ran as usize].pop_first()?;
            let running = Phase::Running { again: None, since: now };
            let Phase::Queued { since, .. } =
                std::mem::replace(&mut lane.items.get_mut(&key)?.phase, running)
            else {
                continue;
            };
            (lane.running, self.running) = (lane.running + 1, self.running + 1);
            lane.take_turn(id, &mut self.turns);
            return Some((id, key, now.saturating_duration_since(since)));
        }
        None
    }

    pub fn finish(&mut self, id: LaneId, key: K, outcome: Outcome, now: Instant) {
        self.running -= 1;
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let Some(Item { phase: Phase::Running { again, .. }, backoff }) = lane.items.remove(&key) else {
            return;
        };
        lane.running -= 1;
        lane.retries += u64::from(outcome.retry);
        lane.take_turn(id, &mut self.turns);

        // The watch changed after the key looked. Backing off keeps a stale error from spinning.
        let missed = outcome
            .waits
            .iter()
            .any(|wait| self.epochs.get(&wait.watch).is_some_and(|&epoch| epoch > wait.epoch));
        let (first, last) = lane.options.backoff;
        let mut backoff =
            (outcome.retry || missed).then(|| backoff.unwrap_or_else(|| Backoff::new(first, last).into()));
        let parked = (!outcome.waits.is_empty()).then_some(PARKED_RETRY);
        let delays = [backoff.as_mut().map(|backoff| backoff.next()), outcome.requeue_after, parked];
        let delay = delays.into_iter().flatten().min();
        // Straight back in line, so that the same worker can go on with it.
        let again = again.max((delay == Some(Duration::ZERO)).then_some(Priority::High));
        match delay {
            Some(delay) => {
                self.tickets += 1;
                let timer = (after(now, delay), self.tickets);
                self.timers.insert(timer, (id, key.clone()));
                let watches: Box<[u64]> = outcome.waits.iter().map(|wait| wait.watch).collect();
                for &watch in &watches {
                    self.parked.entry(watch).or_default().insert((id, key.clone()));
                }
                lane.items.insert(key.clone(), Item { phase: Phase::Waiting { timer, watches }, backoff });
            }
            None if lane.items.is_empty() => lane.items.shrink_to(KEPT_CAPACITY),
            None => {}
        }
        if let Some(priority) = again {
            self.add(id, key, priority, now);
        }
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

    pub fn stats(&self, id: LaneId, now: Instant) -> LaneStats {
        let Some(lane) = self.lanes.get(&id) else { return LaneStats::default() };
        let running_for = |item: &Item| match item.phase {
            Phase::Running { since, .. } => Some(now.saturating_duration_since(since)),
            _ => None,
        };
        LaneStats {
            depth: lane.queued.each_ref().map(BTreeMap::len),
            adds: lane.adds,
            retries: lane.retries,
            running_for: lane.items.values().filter_map(running_for).collect(),
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.timers.is_empty()
            && self.parked.is_empty()
            && self.lanes.values().all(|lane| lane.items.is_empty())
    }
}
