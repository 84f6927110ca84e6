//! Listens to one watch for all who have claims on it, and answers their questions.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    fetcher::Fetcher,
    question::{Question, as_obstacle},
    topics::Topics,
};
use crate::{
    Key, Kind,
    base::clock,
    cluster::{
        informer::{Event, Informer, InformerGuard, Listeners, Origin, Subscription, View},
        watch::Work,
    },
    object::Record,
    values::{
        cause::{Cause, CauseType},
        error::Result,
    },
};

/// How long a pass waits for new watches before it is told "not known". Most are ready much sooner.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

/// What a claimant is woken for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WakeReason {
    Child,
    Input,
}

/// A change of a child whose kind a pass has named.
#[derive(Clone, Copy)]
pub(crate) struct ChildChange<'a> {
    pub watch: u64,
    pub old: Option<&'a Record>,
    pub new: Option<&'a Record>,
}

pub(crate) type WakeListener = dyn Fn(&Work, WakeReason, &Cause, Option<ChildChange<'_>>) + Send + Sync;

/// Wakes the keys of one controller.
pub(crate) struct Alarm {
    pub controller: String,
    pub listeners: Listeners<WakeListener>,
    pub claims: AtomicUsize,
}

#[derive(Clone)]
struct Claimant {
    alarm: Arc<Alarm>,
    work: Work,
    reason: WakeReason,
    obstacle: Option<u64>,
}

impl Alarm {
    pub fn wake(&self, work: &Work, reason: WakeReason, cause: &Cause, child: Option<ChildChange<'_>>) {
        self.listeners.current().iter().for_each(|listener| listener(work, reason, cause, child));
    }
}

fn wake(claimants: Vec<Claimant>, change: Option<ChildChange<'_>>, cause: impl FnOnce() -> Cause) {
    let cause = LazyCell::new(cause);
    for Claimant { alarm, work, reason, .. } in claimants {
        alarm.wake(&work, reason, &cause, change.filter(|_| reason == WakeReason::Child));
    }
}

pub(crate) struct Tap {
    pub guard: Arc<InformerGuard>,
    topics: Arc<Mutex<Topics<Claimant>>>,
    began: Instant,
    fetcher: Arc<Fetcher>,
    _listening: Subscription,
}

/// While it lasts, the watch runs, and a key is woken when the answer to a question may have changed.
pub(crate) struct Claim {
    tap: Arc<Tap>,
    alarm: Arc<Alarm>,
    topic: u64,
    number: u64,
}

/// The informer and the topic.
pub(crate) type ClaimId = (u64, u64);

impl Claim {
    pub fn kind(&self) -> &Kind {
        &self.tap.informer().identity.kind
    }

    pub fn is_stopped(&self) -> bool {
        self.tap.guard.informer.transport.passport.as_ref().is_some_and(|passport| passport.is_removed())
    }

    pub fn id(&self) -> ClaimId {
        (self.tap.informer().id(), self.topic)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.alarm.claims.fetch_sub(1, Relaxed);
        self.tap.topics.lock().release(self.topic, self.number);
    }
}

/// Ends a fetch that fails or is cancelled.
struct Abandons<'a>(&'a Tap, u64);

impl Drop for Abandons<'_> {
    fn drop(&mut self) {
        self.0.topics.lock().abandon_fetch(self.1);
    }
}

impl Tap {
    pub(super) fn new(guard: InformerGuard, fetcher: Arc<Fetcher>) -> Self {
        let topics = Arc::<Mutex<Topics<Claimant>>>::default();
        let told = topics.clone();
        let informer = guard.informer.clone();
        let _listening = guard.informer.listeners.add(Arc::new(move |event| {
            let woken = match *event {
                Event::Availability { new_answer: true, .. } => told.lock().all_changed(),
                // The change of availability before a replay has woken everyone.
                Event::Availability { .. }
                | Event::Object { origin: Origin::Listed | Origin::Replayed, .. } => return,
                Event::Object { old, new, .. } => {
                    let mut woken = told.lock().changed(old.into_iter().chain(new));
                    woken.retain(|claimant| {
                        claimant.obstacle.is_none() || claimant.obstacle != new.map(as_obstacle)
                    });
                    woken
                }
            };
            let change = match *event {
                Event::Object { old, new, origin: Origin::Changed } => {
                    Some(ChildChange { watch: informer.id(), old, new })
                }
                _ => None,
            };
            wake(woken, change, || informer.cause_of(event));
        }));
        Self { guard: guard.into(), topics, began: clock::now(), fetcher, _listening }
    }

    pub fn informer(&self) -> &Arc<Informer> {
        &self.guard.informer
    }

    /// Waits for the first verdict of a watch that has only just begun.
    pub async fn settle(&self, deadline: impl FnOnce() -> Instant) {
        let informer = self.informer();
        if !informer.view().had_verdict {
            let verdict = informer.views().wait_for(|view| view.had_verdict || view.stopped);
            let _ = tokio::time::timeout_at(deadline().min(self.began + PATIENCE).into(), verdict).await;
            // A claim that was made before the listeners had heard of the verdict would cause a second pass.
            informer.in_order(|_| ());
        }
    }

    pub fn claim(self: &Arc<Self>, question: &Question, alarm: &Arc<Alarm>, work: Work) -> Claim {
        let reason = if question.owner.is_some() { WakeReason::Child } else { WakeReason::Input };
        let question = question.fitted_to(&self.informer().view());
        let claimant = Claimant { alarm: alarm.clone(), work, reason, obstacle: question.obstacle };
        let (topic, number) = self.topics.lock().claim(question, claimant);
        alarm.claims.fetch_add(1, Relaxed);
        Claim { tap: self.clone(), alarm: alarm.clone(), topic, number }
    }

    pub(super) fn is_claimed(&self, question: &Question) -> bool {
        let question = question.fitted_to(&self.informer().view());
        self.topics.lock().is_claimed(&question)
    }

    /// The objects that a claim asks for. `view` was taken after the claim was made, and can be read.
    pub async fn answer(
        &self,
        (_, topic): ClaimId,
        question: &Question,
        view: &View,
        asker: &str,
    ) -> Result<Vec<Record>> {
        if self.informer().identity.selection.changes_only {
            return Box::pin(self.fetch(topic, question, asker)).await;
        }
        let question = question.fitted_to(view);
        if let Some(name) = question.one_object_in(view) {
            let lane = view.lane(&question.namespace)?;
            return Ok(Vec::from_iter(lane.and_then(|lane| lane.store.get(&question.namespace, name))));
        }
        let only = Some(question.namespace.as_str()).filter(|name| !name.is_empty());
        let found = view.readable_stores().flat_map(|store| store.list(only));
        Ok(found.filter(|record| question.may_match(record)).collect())
    }

    /// Whether an obstacle has gone or changed hands before it was claimed, so that no event will tell.
    pub async fn has_missed_removal(
        &self,
        claim: ClaimId,
        question: &Question,
        view: &View,
        asker: &str,
    ) -> Result<bool> {
        let has_gone = |found: Vec<Record>| found.first().map(as_obstacle) != question.obstacle;
        // The watch may be behind the pass. To believe it would then wake the owner again and again.
        Ok(has_gone(self.answer(claim, question, view, asker).await?)
            && has_gone(self.fetcher.fetch(question, view, asker).await?))
    }

    async fn fetch(&self, topic: u64, question: &Question, asker: &str) -> Result<Vec<Record>> {
        let fetching = self.topics.lock().fetching(topic);
        let _one_at_a_time = fetching.lock().await;
        if let Some(answer) = self.topics.lock().answer(topic) {
            return Ok(answer);
        }
        self.topics.lock().begin_fetch(topic);
        let _abandons = Abandons(self, topic);
        // A new view, since the version may have changed while this waited for its turn.
        let answer = self.fetcher.fetch(question, &self.informer().view(), asker).await?;
        let woken = self.topics.lock().end_fetch(topic, answer.clone());
        let key = || Key::new(&question.namespace, question.only_name().unwrap_or("*"));
        wake(woken, None, || Cause::of_object(CauseType::Updated, &self.informer().identity.kind, key()));
        Ok(answer)
    }

    /// How many claims there are, and of which controllers.
    pub fn claimants(&self) -> (usize, BTreeSet<String>) {
        let topics = self.topics.lock();
        let controllers = BTreeSet::from_iter(topics.claimants().map(|claimant| &claimant.alarm.controller));
        (topics.claimants().count(), controllers.into_iter().cloned().collect())
    }

    /// How many fetched objects are kept, and the size of their JSON.
    pub fn fetched(&self) -> (usize, usize) {
        self.topics
            .lock()
            .fetched()
            .fold((0, 0), |(count, bytes), record| (count + 1, bytes + record.json_len()))
    }
}
