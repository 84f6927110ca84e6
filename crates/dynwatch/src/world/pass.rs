//! Gathers changes, and runs one pass over the world at a time.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Instrument;

use super::{
    ChangeType, World, WorldReconciler,
    change::Batch,
    snapshot::{Snapshot, Subject, Writes},
};
use crate::{
    Key,
    controller::{Role, Setback, Station},
    error::Result,
    informer::{Cause, Event, Subscription},
    object::{LastDecoded, Record},
    queue::{Outcome, Priority, Runner, Work},
    tasks::{after, sleep_until},
    watch::{Group, Member},
    writes::{Memory, Scope},
};

const STATUS_WRITES_AT_ONCE: usize = 8;

pub(super) struct Inbox {
    pub station: Arc<Station>,
    /// The quiet that ends a burst, and the longest that a change is held.
    debounce: (Duration, Duration),
    fresh: Mutex<Batch>,
    changed: Notify,
    /// When a pass was asked for, changes or not. Passes before then do not answer it.
    due: Mutex<Option<Instant>>,
}

impl Inbox {
    pub fn new(station: Arc<Station>, debounce: (Duration, Duration)) -> Self {
        Self { station, debounce, fresh: Mutex::default(), changed: Notify::new(), due: Mutex::default() }
    }

    pub fn listen(self: &Arc<Self>) -> Vec<Subscription> {
        let join = |group: Group| {
            let (inbox, source) = (self.clone(), group.clone());
            group.join(Arc::new(move |member, event| inbox.on_event(&source, member, event)))
        };
        self.station.settings.groups().into_iter().map(join).collect()
    }

    fn on_event(&self, source: &Group, member: &Arc<Member>, event: &Event<'_>) {
        let own_writes = &self.station.writer.own_writes;
        self.station.note(event);
        let (object, type_, created) = match *event {
            Event::Availability { new_answer: true, .. } => (None, ChangeType::Availability, false),
            Event::Object { new: Some(new), cause: Cause::Changed, .. } if own_writes.absorbs(new) => return,
            Event::Object { old: None, new: Some(new), cause } => {
                (Some(new), ChangeType::Added, cause == Cause::Changed)
            }
            Event::Object { new: Some(new), .. } => (Some(new), ChangeType::Updated, false),
            Event::Object { old: Some(old), cause, .. } => {
                (Some(old), if cause == Cause::Left { ChangeType::Left } else { ChangeType::Deleted }, false)
            }
            Event::Object { .. } | Event::Availability { .. } => return,
        };
        self.fresh.lock().note(source, member, object.map(|object| object.key()), type_, created);
        self.changed.notify_one();
    }

    /// Puts an object among the next pass's changes, without asking for that pass.
    fn revisit(&self, world: &World, subject: &Subject) {
        if let Some((watch, key)) = subject
            && let Some((member, _)) = world.0.views.get(watch)
        {
            self.fresh.lock().revisit(member, key);
        }
    }

    fn ask_for_pass(&self, at: Instant) {
        let mut due = self.due.lock();
        *due = Some(due.map_or(at, |earlier| earlier.min(at)));
    }

    pub async fn run(self: Arc<Self>) {
        let (station, (quiet, longest)) = (&self.station, self.debounce);
        station.first_verdicts().await;
        station.open();
        let mut resync = after(Instant::now(), station.settings.resync);
        loop {
            // The pass about to be queued covers what has been noted so far.
            let _ = futures::FutureExt::now_or_never(self.changed.notified());
            station.enqueue(Work { member: None, key: Key::new("", "") }, Priority::High);
            tokio::select! {
                () = self.changed.notified() => {
                    let burst = async { while tokio::time::timeout(quiet, self.changed.notified()).await.is_ok() {} };
                    let _ = tokio::time::timeout(longest, burst).await;
                }
                () = sleep_until(Some(resync)) => {
                    self.ask_for_pass(resync);
                    resync = after(Instant::now(), station.settings.resync);
                }
            }
        }
    }
}

#[derive(Default)]
struct Carried {
    /// Emptied by a pass that succeeds, so neither a failure nor a cancellation loses a change.
    unhandled: Batch,
    last_succeeded: bool,
    memory: HashMap<Subject, Memory>,
    logged_failure: Option<u64>,
}

pub(super) struct Passes<R> {
    inbox: Arc<Inbox>,
    reconciler: R,
    carried: Mutex<Carried>,
}

/// Refuses further writes, also when the pass is cancelled.
struct EndsWorld<'a>(&'a World);

impl Drop for EndsWorld<'_> {
    fn drop(&mut self) {
        let mut writes = self.0.0.writes.lock();
        writes.ended = true;
        writes.scopes.values().for_each(|scope| scope.end());
    }
}

/// An edit that arrives during a status write is held back, and would be lost if the write failed or was
/// cancelled.
struct Revisits<'a>(&'a Inbox, &'a World, &'a Subject);

impl Drop for Revisits<'_> {
    fn drop(&mut self) {
        self.0.revisit(self.1, self.2);
    }
}

impl<R: WorldReconciler> Runner for Passes<R> {
    fn run<'a>(
        &'a self,
        _: &'a Work,
        queued_for: Duration,
        _: &'a mut LastDecoded,
    ) -> BoxFuture<'a, Outcome> {
        let span = tracing::info_span!("reconcile", controller = self.inbox.station.settings.name);
        Box::pin(self.pass(queued_for).instrument(span))
    }
}

impl<R: WorldReconciler> Passes<R> {
    pub fn new(inbox: Arc<Inbox>, reconciler: R) -> Self {
        Self { inbox, reconciler, carried: Mutex::default() }
    }

    /// The batch is taken first, so that the snapshot holds every change in it.
    fn begin(&self) -> World {
        let (station, mut carried) = (self.inbox.station.clone(), self.carried.lock());
        let fresh = std::mem::take(&mut *self.inbox.fresh.lock());
        let changes = carried.unhandled.absorb(fresh);
        let was_due = self.inbox.due.lock().take_if(|due| *due <= Instant::now()).is_some();
        let is_full = !std::mem::take(&mut carried.last_succeeded) || was_due;

        let (mut views, mut sets) = (BTreeMap::new(), Vec::new());
        for group in station.settings.groups() {
            let known = if let Group::Set(set) = &group { Some(set.check_enumerated()) } else { None };
            let members = group.members();
            views
                .extend(members.iter().map(|member| (member.id(), (member.clone(), member.view().frozen()))));
            sets.extend(known.map(|known| (group, known.map(|()| members))));
        }
        let writes = Writes { memory: std::mem::take(&mut carried.memory), ..Writes::default() };
        World(Arc::new(Snapshot { station, changes, is_full, views, sets, writes: writes.into() }))
    }

    async fn pass(&self, queued_for: Duration) -> Outcome {
        let (station, started, world) = (&self.inbox.station, Instant::now(), self.begin());
        let _ends = EndsWorld(&world);
        let result = station.guard(async { self.reconciler.reconcile(world.clone()).await }).await;
        let mut setbacks = Vec::from_iter(result.err());

        let prunes = std::mem::take(&mut world.0.writes.lock().prunes);
        let succeeded = setbacks.is_empty();
        for (owner, scope, kind) in prunes.into_iter().filter(|_| succeeded) {
            setbacks.extend(self.prune(&world, &owner, &scope, kind).await.err().map(Setback::from));
        }
        setbacks.extend(self.write_statuses(&world).await);
        setbacks.extend(self.keep_children_finalizers(&world).await);

        let Writes { scopes, mut memory, requeue_after, .. } =
            std::mem::replace(&mut *world.0.writes.lock(), Writes { ended: true, ..Writes::default() });
        let mut outcome = Outcome::default();
        for (subject, scope) in scopes {
            let (remembered, waits) = scope.conclude(world.0.is_full && succeeded);
            if !waits.is_empty() {
                self.inbox.revisit(&world, &subject);
            }
            memory.insert(subject, remembered);
            outcome.waits.extend(waits);
        }
        let exists = |(watch, key): &(u64, Key)| {
            world.0.views.get(watch).is_some_and(|(_, view)| view.find(key.namespace(), key.name()).is_some())
        };
        memory.retain(|subject, memory| !memory.is_empty() && subject.as_ref().is_none_or(exists));
        outcome.waits.sort_by_key(|wait| (wait.watch, wait.epoch));
        outcome.waits.dedup_by_key(|wait| wait.watch);
        if let Some(delay) = requeue_after {
            self.inbox.ask_for_pass(after(Instant::now(), delay));
        }
        outcome.requeue_after =
            self.inbox.due.lock().map(|due| due.saturating_duration_since(Instant::now()));

        let mut carried = self.carried.lock();
        carried.memory = memory;
        // Work that waits for a watch was not done, so the next pass must not skip it.
        carried.last_succeeded = setbacks.is_empty() && outcome.waits.is_empty();
        if setbacks.is_empty() {
            carried.unhandled = Batch::default();
        }
        let (outcome, ending) = station.judge(&setbacks, outcome, &mut carried.logged_failure);
        station.metrics.record(ending, queued_for, started.elapsed());
        outcome
    }

    /// The children of a workflow's step that did not run would look unwanted.
    async fn prune(&self, world: &World, owner: &Subject, scope: &Scope, kind: Group) -> Result<()> {
        let (kinds, left_out) = ([kind], world.0.writes.lock().left_out.clone());
        if !left_out.unchanged && left_out.unknown.is_empty() {
            return scope.prune(&kinds).await;
        }
        if !scope.unwanted(&kinds)?.is_empty() {
            self.inbox.revisit(world, owner);
            match left_out.unknown.is_empty() {
                true => self.inbox.ask_for_pass(Instant::now()),
                false => left_out.unknown.into_iter().for_each(|wait| scope.wait_for(wait)),
            }
        }
        Ok(())
    }

    async fn write_statuses(&self, world: &World) -> Vec<Setback> {
        let scopes: Vec<_> = world
            .0
            .writes
            .lock()
            .scopes
            .iter()
            .map(|(subject, scope)| (subject.clone(), scope.clone()))
            .collect();
        let write = async |(subject, scope): (Subject, Arc<Scope>)| -> Result<(), Setback> {
            let revisits = Revisits(&self.inbox, world, &subject);
            if scope.write_status().await? {
                drop(revisits);
                self.inbox.changed.notify_one();
            } else {
                std::mem::forget(revisits);
            }
            Ok(())
        };
        let writes: Vec<BoxFuture<'_, _>> =
            scopes.into_iter().map(|scope| Box::pin(write(scope)) as _).collect();
        let results: Vec<_> =
            futures::stream::iter(writes).buffer_unordered(STATUS_WRITES_AT_ONCE).collect().await;
        results.into_iter().filter_map(Result::err).collect()
    }

    /// Puts the finalizer on owners of annotated children, and sees to those that are being deleted.
    async fn keep_children_finalizers(&self, world: &World) -> Vec<Setback> {
        let (station, mut setbacks) = (&self.inbox.station, Vec::new());
        let (writer, reported) = (&station.writer, Group::ids(station.settings.with(&[Role::Reported])));
        for (member, view) in world.0.views.values().filter(|_| !writer.owned.is_empty()) {
            let is_reported = reported.contains(&member.id());
            let is_due = |owner: &Record| match owner.is_deleting() {
                true => owner.finalizers().contains(&writer.children_finalizer),
                false => is_reported && writer.lacks_children_finalizer(owner),
            };
            for owner in Vec::from_iter(view.readable().filter(is_due)) {
                let scope = world.scope(Some((member, &owner)));
                let kept = match owner.is_deleting() {
                    true => scope.release_children().await,
                    false => scope.set_finalizer(&writer.children_finalizer, true).await,
                };
                setbacks.extend(kept.err().map(Setback::from));
            }
        }
        setbacks
    }
}
