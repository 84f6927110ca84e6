//! Checks the queue against a model made of plain sets.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use proptest::prelude::*;

use super::{line::Tenanted, machine::*, workers::LONG};
use crate::{
    Causes,
    base::clock,
    testing::seeded,
    values::{cause::CauseType, state::Wait},
};

const EACH: usize = 2;
const OVERALL: usize = 3;

impl Tenanted for u8 {
    fn tenant(&self) -> u64 {
        u64::from(self / 100)
    }
}

type ModelKey = (ControllerId, u8);

#[derive(Clone, Debug)]
enum ModelStep {
    Add(usize, u8, bool),
    Forget(usize, u8),
    Start,
    Finish { which: prop::sample::Index, backoff: Option<u64>, after: Option<u64>, park: bool },
    Wake,
    Wait(u64),
    StepAside(usize, u8),
    SetOpen(usize, bool),
}

fn step() -> impl Strategy<Value = ModelStep> {
    let finish = (
        any::<prop::sample::Index>(),
        prop::option::of(1..900u64),
        prop::option::of(0..900u64),
        prop::bool::weighted(0.3),
    );
    prop_oneof![
        4 => (0..2usize, 0..4u8, any::<bool>()).prop_map(|(controller, key, high)| ModelStep::Add(controller, key, high)),
        1 => (0..2usize, 0..4u8).prop_map(|(controller, key)| ModelStep::Forget(controller, key)),
        5 => Just(ModelStep::Start),
        4 => finish.prop_map(|(which, backoff, after, park)| ModelStep::Finish { which, backoff, after, park }),
        1 => Just(ModelStep::Wake),
        2 => (0..700u64).prop_map(ModelStep::Wait),
        2 => (0..2usize, 0..4u8).prop_map(|(controller, key)| ModelStep::StepAside(controller, key)),
        1 => (0..2usize, prop::bool::weighted(0.7)).prop_map(|(controller, is_open)| ModelStep::SetOpen(controller, is_open)),
    ]
}

#[derive(Default)]
struct Model {
    dirty: BTreeSet<ModelKey>,
    /// Of each key's next run.
    causes: BTreeMap<ModelKey, BTreeSet<&'static str>>,
    /// With the watch's epoch when the run began.
    running: BTreeMap<ModelKey, u64>,
    /// With whether the run has asked for that time.
    due: BTreeMap<ModelKey, (Instant, bool)>,
    parked: BTreeSet<ModelKey>,
    /// Running, with no worker.
    aside: BTreeSet<ModelKey>,
    closed: BTreeSet<ControllerId>,
    epoch: u64,
}

impl Model {
    fn note(&mut self, key: ModelKey, cause: CauseType) {
        self.causes.entry(key).or_default().insert(cause.word());
    }

    fn add(&mut self, key: ModelKey) {
        self.due.remove(&key);
        self.parked.remove(&key);
        self.dirty.insert(key);
    }

    fn may_start(&self, key: &ModelKey) -> bool {
        let in_controller =
            self.running.keys().filter(|running| running.0 == key.0 && !self.aside.contains(running)).count();
        self.dirty.contains(key)
            && !self.closed.contains(&key.0)
            && !self.running.contains_key(key)
            && in_controller < EACH
            && self.running.len() - self.aside.len() < OVERALL
    }
}

fn open_queue(overall: usize) -> (Queue<u8>, [ControllerId; 2]) {
    let mut queue = Queue::new(overall);
    let controllers = [queue.add_controller(EACH), queue.add_controller(EACH)];
    controllers.into_iter().for_each(|controller| queue.open(controller, clock::now()));
    (queue, controllers)
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn the_queue_starts_exactly_what_the_model_allows(steps in prop::collection::vec(step(), 0..120)) {
        let ((mut queue, controllers), mut model, mut now) = (open_queue(OVERALL), Model::default(), clock::now());
        for step in steps {
            match step {
                ModelStep::Add(controller, key, high) => {
                    let (priority, cause) =
                        if high { (Priority::High, CauseType::Trigger) } else { (Priority::Low, CauseType::Resync) };
                    queue.add(controllers[controller], key, priority, &cause.into(), now);
                    model.note((controllers[controller], key), cause);
                    model.add((controllers[controller], key));
                }
                ModelStep::Forget(controller, key) => {
                    let key = (controllers[controller], key);
                    prop_assert_eq!(queue.forget(key.0, &key.1), !model.running.contains_key(&key));
                    if !model.running.contains_key(&key) {
                        model.add(key);
                        model.dirty.remove(&key);
                        model.causes.remove(&key);
                    }
                }
                ModelStep::Start => match queue.start(now) {
                    Some(Started { controller, key, causes, .. }) => {
                        let causes = BTreeSet::from_iter(causes.iter().map(|cause| cause.type_().word()));
                        prop_assert_eq!(Some(causes), model.causes.remove(&(controller, key)));
                        prop_assert!(model.may_start(&(controller, key)));
                        model.dirty.remove(&(controller, key));
                        model.running.insert((controller, key), model.epoch);
                    }
                    None => prop_assert!(!model.dirty.iter().any(|key| model.may_start(key)), "a key is stuck"),
                },
                ModelStep::Finish { which, backoff, after, park } if !model.running.is_empty() => {
                    let key = *model.running.keys().nth(which.index(model.running.len())).unwrap();
                    let epoch = model.running.remove(&key).unwrap();
                    model.aside.remove(&key);
                    let (requeue_after, waits) = (after.map(Duration::from_millis), Vec::from_iter(park.then_some(Wait { watch: 7, epoch })));
                    let backoff = backoff.map(Duration::from_millis);
                    let carried = backoff.map(|_| Causes::of(CauseType::Retry)).unwrap_or_default();
                    let outcome = Outcome { backoff, requeue_after, waits, carried, ..Outcome::default() };
                    queue.finish(key.0, key.1, outcome, now);
                    match backoff {
                        Some(_) => model.note(key, CauseType::Retry),
                        None if after == Some(0) => model.note(key, CauseType::Timer),
                        None => {}
                    }
                    if park && epoch < model.epoch {
                        model.note(key, CauseType::Availability);
                    }

                    let missed = park && epoch < model.epoch && backoff.is_none();
                    if !model.dirty.contains(&key) {
                        let delay = [backoff, requeue_after, park.then_some(PARKED_RETRY)].into_iter().flatten().min();
                        model.due.extend(delay.map(|delay| (key, (now + delay, Some(delay) == requeue_after))));
                        model.parked.extend(park.then_some(key));
                        if missed || delay == Some(Duration::ZERO) {
                            model.add(key);
                        }
                    }
                }
                ModelStep::Finish { .. } => {}
                ModelStep::StepAside(controller, key) => {
                    let key = (controllers[controller], key);
                    queue.step_aside(key.0, &key.1, now);
                    model.aside.extend(model.running.contains_key(&key).then_some(key));
                }
                ModelStep::SetOpen(controller, true) => {
                    queue.open(controllers[controller], now);
                    model.closed.remove(&controllers[controller]);
                }
                ModelStep::SetOpen(controller, false) => {
                    queue.close(controllers[controller]);
                    model.closed.insert(controllers[controller]);
                }
                ModelStep::Wake => {
                    model.epoch += 1;
                    queue.wake(Wait { watch: 7, epoch: model.epoch }, &CauseType::Availability.into(), now);
                    for key in model.parked.clone() {
                        model.add(key);
                        model.note(key, CauseType::Availability);
                    }
                }
                ModelStep::Wait(millis) => {
                    now += Duration::from_millis(millis);
                    queue.fire_timers(now);
                    for (key, (_, is_requeue)) in model.due.clone().into_iter().filter(|(_, due)| due.0 <= now) {
                        model.add(key);
                        if !model.causes.contains_key(&key) {
                            model.note(key, if is_requeue { CauseType::Timer } else { CauseType::Retry });
                        }
                    }
                }
            }
            prop_assert_eq!(queue.has_timers(), !model.due.is_empty());
        }
        controllers.into_iter().for_each(|controller| queue.remove_controller(controller));
        prop_assert!(queue.is_empty());
    }
}

fn run_next(queue: &mut Queue<u8>, now: Instant) -> u8 {
    let Started { controller, key, .. } = queue.start(now).unwrap();
    queue.finish(controller, key, Outcome::default(), now);
    key
}

#[test]
fn changes_go_first_until_the_backlog_has_aged() {
    let ((mut queue, [controller, _]), now) = (open_queue(1), clock::now());
    (0..3).for_each(|key| queue.add(controller, key, Priority::Low, &CauseType::Start.into(), now));
    (10..16).for_each(|key| queue.add(controller, key, Priority::High, &CauseType::Start.into(), now));
    assert_eq!([(); 2].map(|()| run_next(&mut queue, now)), [10, 11]);
    assert_eq!([(); 7].map(|()| run_next(&mut queue, now + AGED)), [0, 12, 1, 13, 2, 14, 15]);
    assert!(queue.is_empty());
}

#[test]
fn controllers_take_turns() {
    let ((mut queue, [busy, quiet]), now) = (open_queue(1), clock::now());
    (0..4).for_each(|key| queue.add(busy, key, Priority::High, &CauseType::Start.into(), now));
    (10..12).for_each(|key| queue.add(quiet, key, Priority::High, &CauseType::Start.into(), now));
    assert_eq!([(); 6].map(|()| run_next(&mut queue, now)), [0, 10, 1, 11, 2, 3]);
}

#[test]
fn namespaces_take_turns() {
    let (mut queue, [controller, _]) = open_queue(1);
    let now = clock::now();
    for key in [0, 1, 2, 3, 100, 101, 200] {
        queue.add(controller, key, Priority::High, &CauseType::Retry.into(), now);
    }
    assert_eq!([(); 7].map(|()| run_next(&mut queue, now)), [0, 100, 200, 1, 101, 2, 3]);
}

#[test]
fn a_timer_lets_another_namespace_past_passes_that_hang() {
    let (mut queue, [controller, _]) = open_queue(usize::MAX);
    let start = clock::now();
    let add = |queue: &mut Queue<u8>, key| {
        queue.add(controller, key, Priority::High, &CauseType::Start.into(), start)
    };
    (0..3).for_each(|key| add(&mut queue, key));
    assert_eq!([(); 3].map(|()| queue.start(start).map(|started| started.key)), [Some(0), Some(1), None]);
    add(&mut queue, 100);
    let (key, now) = loop {
        let now = queue.next_timer().expect("nothing would wake the queue");
        assert!(now <= start + LONG + REVIEW);
        queue.fire_timers(now);
        if let Some(started) = queue.start(now) {
            break (started.key, now);
        }
    };
    assert!(key == 100 && now >= start + LONG && queue.start(now).is_none());
}
