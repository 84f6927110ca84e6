//! Turns events into keys on the queue.

use std::{
    cell::LazyCell,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures::{Stream, StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    Causes, Key,
    base::{
        clock,
        clock::{after, sleep_until},
        random::HashSet,
    },
    cluster::{ChildChange, ErasedHandle, ErasedSource, Event, Index, Origin, Subscription, View, Work},
    controller::{settings::Role, state::ControllerState},
    object::{Link, NamedOwner, Record},
    pass::{ChildEvent, lacking},
    schedule::Priority,
    values::cause::{Cause, CauseType},
};

pub(super) const TASK: &str = "a controller's triggers";

pub(super) type Mapper = Box<dyn Fn(&ErasedHandle, &Record) -> Vec<Key> + Send + Sync>;
pub(super) type Filter = Box<dyn Fn(&ErasedHandle, &Record, &Record) -> bool + Send + Sync>;

/// Most events wake nothing, and need none.
type LazyCause<'a> = LazyCell<Cause, &'a dyn Fn() -> Cause>;

pub(super) struct Triggers {
    controller: Arc<ControllerState>,
    primary: ErasedSource,
    mappers: Vec<(ErasedSource, Mapper)>,
    filters: Vec<(ErasedSource, Filter)>,
    /// For each member of the primary, so that no mapper has to build one.
    indexes: Vec<Arc<Index>>,
    /// Why every object is due, as when a watch's answer has changed.
    all_due: Mutex<Causes>,
    all_became_due: Notify,
    is_open: AtomicBool,
    /// The primary's availability has changed since the start, so that is why its objects are listed.
    is_past_start: AtomicBool,
}

impl Triggers {
    pub fn new(
        controller: Arc<ControllerState>,
        primary: ErasedSource,
        mappers: Vec<(ErasedSource, Mapper)>,
        filters: Vec<(ErasedSource, Filter)>,
        indexes: Vec<Arc<Index>>,
    ) -> Self {
        Self {
            controller,
            primary,
            mappers,
            filters,
            indexes,
            all_due: Mutex::default(),
            all_became_due: Notify::new(),
            is_open: false.into(),
            is_past_start: false.into(),
        }
    }

    pub fn listen(self: &Arc<Self>) -> Vec<Subscription> {
        let triggers = self.clone();
        let mut subscriptions =
            vec![self.primary.join(Arc::new(move |handle, event| triggers.on_primary(handle, event)))];
        self.primary.members().iter().for_each(|handle| self.add_indexes(handle));
        let triggers = self.clone();
        subscriptions.push(
            self.controller
                .setup
                .reader
                .listen(Arc::new(move |work, _, cause, change| triggers.on_claim(work, cause, change))),
        );
        let secondaries = self.controller.settings.uses.iter().filter(|(role, _)| *role != Role::Primary);
        for source in ErasedSource::distinct(secondaries.map(|(_, source)| source)) {
            let triggers = self.clone();
            let sender = source.clone();
            subscriptions.push(
                source.listen(Arc::new(move |handle, event| triggers.on_secondary(&sender, handle, event))),
            );
        }
        subscriptions
    }

    pub async fn supervise(self: Arc<Self>, streams: Vec<BoxStream<'static, Key>>) {
        let promotions = self.controller.on_promotion(|| {
            let cause = &CauseType::Leader.into();
            self.make_all_due(cause);
            for work in self.controller.memories.deletions_for_leader() {
                self.controller.enqueue(work, Priority::Low, cause);
            }
        });
        futures::future::join3(self.keep_running(streams), self.controller.oversee(), promotions).await;
    }

    async fn keep_running(&self, streams: Vec<BoxStream<'static, Key>>) {
        self.controller.first_verdicts().await;
        // Joining the primary has queued every object, so the verdicts so far need no second round.
        drop(std::mem::take(&mut *self.all_due.lock()));
        self.is_open.store(true, Relaxed);
        self.controller.open();
        let panics = &self.controller.panics;
        let until_panic = |keys: BoxStream<'static, Key>| {
            let name = format!("the controller {}", self.controller.settings.name);
            AssertUnwindSafe(keys).catch_unwind().filter_map(move |key: std::thread::Result<Key>| {
                std::future::ready(key.inspect_err(|_| panics.in_user_code("a stream of keys", &name)).ok())
            })
        };
        let mut keys = futures::stream::select_all(streams.into_iter().map(until_panic)).boxed();
        let mut restarts = panics.restarts(TASK);
        while restarts.panicked(self.run(&mut keys)).await {
            // Some key may have been lost.
            self.make_all_due(&CauseType::Resync.into());
            restarts.pause().await;
        }
    }

    async fn run(&self, keys: &mut (impl Stream<Item = Key> + Unpin)) {
        let mut waiting_for = Vec::new();
        let mut resync = after(clock::now(), self.controller.settings.resync);
        loop {
            self.log_requirements(&mut waiting_for);
            loop {
                tokio::select! {
                    biased;
                    () = self.all_became_due.notified() => break,
                    () = sleep_until(Some(resync)) => {
                        resync = after(clock::now(), self.controller.settings.resync);
                        self.all_due.lock().add(&CauseType::Resync.into());
                        break;
                    }
                    Some(key) = keys.next() => self.trigger(&key, || CauseType::Trigger.into()),
                }
                tokio::task::consume_budget().await;
            }
            let causes = std::mem::take(&mut *self.all_due.lock());
            for handle in self.primary.members().iter().filter(|_| !causes.is_empty()) {
                for object in handle.view().readable() {
                    self.controller.enqueue_for(Work::object(handle, &object), Priority::Low, &causes);
                }
            }
            tokio::task::yield_now().await;
        }
    }

    fn log_requirements(&self, before: &mut Vec<String>) {
        let now: Vec<String> =
            lacking(&self.controller.setup.required).iter().map(|lack| lack.kind().to_string()).collect();
        let controller = &self.controller.settings.name;
        match (*before == now, now.is_empty()) {
            (true, _) => {}
            (false, true) => tracing::info!(controller, "the required kinds are there"),
            (false, false) => tracing::info!(controller, "waiting for {}", now.join(", ")),
        }
        *before = now;
    }

    fn make_all_due(&self, cause: &Cause) {
        self.all_due.lock().add(cause);
        self.all_became_due.notify_one();
    }

    fn on_claim(&self, work: &Work, cause: &Cause, child: Option<ChildChange<'_>>) {
        let event = child.and_then(|ChildChange { watch, old, new }| {
            let handle = self
                .controller
                .setup
                .reader
                .child_watches()
                .into_iter()
                .find(|handle| handle.id() == watch)?;
            // Each owner may give a rule of its own, and the watch has only the last.
            handle.readiness.is_none().then(|| ChildEvent {
                handle,
                old: old.cloned(),
                new: new.cloned(),
                is_descendant: false,
            })
        });
        if !event.is_some_and(|event| self.controller.puts_aside(work, || event.clone())) {
            self.controller.wake(work.clone(), cause);
        }
    }

    /// Queues a key only if its object exists, which bounds the queue by the cache. One that is not there
    /// yet is queued by its own event.
    fn trigger(&self, key: &Key, cause: impl Fn() -> Cause) {
        for handle in self.primary.members() {
            if let Some(object) = handle.view().find(key.namespace(), key.name()) {
                self.controller.wake(Work::object(&handle, &object), &cause());
            }
        }
    }

    fn is_wanted(
        &self,
        source: &ErasedSource,
        handle: &ErasedHandle,
        old: Option<&Record>,
        new: Option<&Record>,
    ) -> bool {
        let Some((old, new)) = old.zip(new).filter(|(old, new)| old.is_deleting() == new.is_deleting())
        else {
            return true;
        };
        let passes =
            self.filters.iter().filter(|(filtered, _)| filtered.is_same(source)).all(|(_, wanted)| {
                self.controller.panics.contain("a filter", new, || wanted(handle, old, new)).unwrap_or(true)
            });
        passes || old.orders() != new.orders()
    }

    fn add_indexes(&self, member: &ErasedHandle) {
        self.indexes.iter().for_each(|index| member.informer().add_index(index));
    }

    fn on_primary(&self, handle: &Arc<ErasedHandle>, event: &Event<'_>) {
        let Event::Object { old, new, origin } = *event else {
            if matches!(event, Event::Availability { new_answer: true, .. }) && self.is_open.load(Relaxed) {
                self.is_past_start.store(true, Relaxed);
            }
            return self.add_indexes(handle);
        };
        let cause = || match origin {
            Origin::Listed if !self.is_past_start.load(Relaxed) => CauseType::Start.into(),
            _ => handle.informer().cause_of(event),
        };
        let Some(work) = new.or(old).map(|object| Work::object(handle, object)) else { return };
        let Some(new) = new else { return self.on_removal(work, origin, &cause()) };
        let memories = &self.controller.memories;
        if old.is_none() && origin != Origin::Replayed {
            memories.arrived(&work);
        }
        memories.observe(&work, new);
        if origin != Origin::Changed {
            self.controller.enqueue(work, Priority::Low, &cause());
        } else if !memories.absorbs(&work, new) && self.is_wanted(&self.primary, handle, old, Some(new)) {
            self.controller.enqueue(work, Priority::High, &cause());
        }
    }

    fn on_removal(&self, work: Work, origin: Origin, cause: &Cause) {
        if origin == Origin::Left {
            self.controller.memories.left(&work);
            return self.dequeue(work, cause);
        }
        let dropped = self.controller.memories.deleted(&work);
        self.controller.enqueue(work, Priority::High, cause);
        self.controller.dropped_deletions(dropped.iter().count());
        dropped.into_iter().for_each(|work| self.dequeue(work, cause));
    }

    /// Takes a key that has no object off the queue. That needs no pass, so it also works on a standby.
    fn dequeue(&self, work: Work, cause: &Cause) {
        let was_idle = self.controller.dequeue(&work);
        // Checked afterwards, because the key may just have been queued for a namesake.
        let is_due =
            self.controller.memories.is_cached(&work) || self.controller.memories.has_deletion(&work);
        // A running key may ask for a timer. One more pass finds no object, and clears that.
        if !was_idle || is_due {
            self.controller.enqueue(work, Priority::Low, cause);
        }
    }

    fn on_secondary(&self, source: &ErasedSource, handle: &Arc<ErasedHandle>, event: &Event<'_>) {
        let describe = || handle.informer().cause_of(event);
        let cause: &LazyCause<'_> = &LazyCell::new(&describe);
        match *event {
            Event::Availability { new_answer: true, .. } => self.make_all_due(cause),
            // Replayed objects need no routing: the change of availability has queued every primary already.
            Event::Availability { .. } | Event::Object { origin: Origin::Listed | Origin::Replayed, .. } => {}
            Event::Object { old, new, .. } if !self.is_wanted(source, handle, old, new) => {}
            Event::Object { old, new, origin } => {
                let declared = &self.controller.setup.declared;
                let is_among = |sources: &[ErasedSource]| sources.iter().any(|other| other.is_same(source));
                if is_among(&declared.family) {
                    // A filter says itself what matters.
                    let must_wake = origin != Origin::Changed
                        || self.filters.iter().any(|(filtered, _)| filtered.is_same(source));
                    let event = || ChildEvent {
                        handle: handle.clone(),
                        old: old.cloned(),
                        new: new.cloned(),
                        is_descendant: !is_among(&declared.owned),
                    };
                    // Most updates leave the owners as they are, and then the old state needs no look of its own.
                    let same_owners = old.zip(new).is_some_and(|(old, new)| old.owners().eq(new.owners()));
                    self.each_root(old.filter(|_| !same_owners).into_iter().chain(new), &|root| {
                        if must_wake || !self.controller.puts_aside(&root, event) {
                            self.controller.wake(root, cause);
                        }
                    });
                }
                for (_, mapper) in self.mappers.iter().filter(|(mapped, _)| mapped.is_same(source)) {
                    old.into_iter()
                        .chain(new)
                        // Each state has a call of its own, so a panic on the old one does not lose the new one's keys.
                        .flat_map(|object| {
                            self.controller
                                .panics
                                .contain("a mapper", object, || mapper(handle, object))
                                .unwrap_or_default()
                        })
                        .for_each(|key| self.trigger(&key, || Cause::clone(cause)));
                }
            }
        }
    }

    /// Follows owners upwards, through the watched kinds, to the primaries.
    fn each_root<'a>(&self, changed: impl Iterator<Item = &'a Record>, tell: &impl Fn(Work)) {
        let mut above = Vec::new();
        let mut seen = HashSet::default();
        changed.for_each(|child| self.each_owner(child, &mut above, tell));
        while let Some(parent) = above.pop() {
            if seen.insert(parent.uid().to_owned()) {
                self.each_owner(&parent, &mut above, tell);
            }
        }
    }

    fn each_owner(&self, child: &Record, above: &mut Vec<Record>, tell: &impl Fn(Work)) {
        for owner in child.owners() {
            // By name, not UID: a deleted owner's child can block a new owner of that name, which must run when it
            // goes.
            self.primary.each_of_group(owner.group, |handle| {
                if let Some(root) = find(&handle.view(), &owner) {
                    tell(Work::object(handle, &root));
                }
            });
            for source in
                self.controller.setup.declared.family.iter().filter(|_| owner.link != Link::Annotation)
            {
                source.each_of_group(owner.group, |handle| above.extend(find(&handle.view(), &owner)));
            }
            let named = self.controller.setup.reader.child_taps(owner.group);
            above.extend(named.iter().filter_map(|tap| find(&tap.informer().view(), &owner)));
        }
    }
}

fn find(view: &View, owner: &NamedOwner<'_>) -> Option<Record> {
    view.served().filter(|served| served.kind == owner.kind)?;
    view.find(owner.namespace, owner.name)
}
