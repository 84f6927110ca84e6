//! Turns events into keys on the queue.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{DELETION_BACKLOG, Filter, Mapper, Role, Settings, Station, deletions::Deletions, lacking};
use crate::{
    Key, Unavailable,
    informer::{Cause, Event, Subscription, View},
    object::{Link, NamedOwner, Record},
    queue::{Priority, Work},
    tasks::{after, contain, sleep_until},
    watch::{Group, Member},
    writes::Memory,
};

/// Kept from one pass over an object to the next.
#[derive(Default)]
pub(super) struct Remembered {
    pub writes: Memory,
    pub logged_failure: Option<u64>,
}

pub(super) struct Triggers {
    pub station: Arc<Station>,
    pub primary: Group,
    pub deletions: Mutex<Deletions<Work>>,
    /// Objects with nothing to remember have no entry.
    pub remembered: Mutex<HashMap<Work, Remembered>>,
    /// The watches that can lie between a primary and its descendants.
    family: Vec<Group>,
    mappers: Vec<(Group, Mapper)>,
    filters: Vec<(Group, Filter)>,
    /// A watch's answer has changed, so every object is due.
    all_due: Notify,
}

impl Triggers {
    pub fn new(
        station: Arc<Station>,
        primary: Group,
        mappers: Vec<(Group, Mapper)>,
        filters: Vec<(Group, Filter)>,
    ) -> Self {
        let family = Settings::distinct(station.settings.with(&[Role::Owned, Role::Descendant]));
        Self {
            station,
            primary,
            deletions: Deletions::new(DELETION_BACKLOG).into(),
            remembered: Mutex::default(),
            family,
            mappers,
            filters,
            all_due: Notify::new(),
        }
    }

    pub fn listen(self: &Arc<Self>) -> Vec<Subscription> {
        let triggers = self.clone();
        let mut subscriptions =
            vec![self.primary.join(Arc::new(move |member, event| triggers.on_primary(member, event)))];
        let secondaries =
            self.station.settings.with(&[Role::Owned, Role::Descendant, Role::Required, Role::Read]);
        for group in Settings::distinct(secondaries) {
            let (triggers, source) = (self.clone(), group.clone());
            subscriptions.push(
                group.listen(Arc::new(move |member, event| triggers.on_secondary(&source, member, event))),
            );
        }
        subscriptions
    }

    pub async fn run(self: Arc<Self>, streams: Vec<BoxStream<'static, Key>>) {
        self.station.first_verdicts().await;
        // Every object is queued already.
        let _ = futures::FutureExt::now_or_never(self.all_due.notified());
        self.station.open();
        let (mut keys, mut waiting_for) = (futures::stream::select_all(streams), Vec::new());
        let mut resync = after(Instant::now(), self.station.settings.resync);
        loop {
            self.log_requirements(&mut waiting_for);
            loop {
                tokio::select! {
                    Some(key) = keys.next() => self.trigger(&key),
                    () = self.all_due.notified() => break,
                    () = sleep_until(Some(resync)) => {
                        resync = after(Instant::now(), self.station.settings.resync);
                        break;
                    }
                }
                tokio::task::consume_budget().await;
            }
            for member in self.primary.members() {
                member.view().readable().for_each(|object| self.enqueue(&member, &object, Priority::Low));
            }
            tokio::task::yield_now().await;
        }
    }

    fn log_requirements(&self, before: &mut Vec<String>) {
        let now: Vec<String> = lacking(self.station.settings.with(&[Role::Required]))
            .iter()
            .map(|lack| lack.kind().to_string())
            .collect();
        let controller = &self.station.settings.name;
        match (*before == now, now.is_empty()) {
            (true, _) => {}
            (false, true) => tracing::info!(controller, "the required kinds are there"),
            (false, false) => tracing::info!(controller, "waiting for {}", now.join(", ")),
        }
        *before = now;
    }

    fn enqueue(&self, member: &Arc<Member>, object: &Record, priority: Priority) {
        self.station.enqueue(Work { member: Some(member.clone()), key: object.key() }, priority);
    }

    /// Queues a key only if its object exists, which bounds the queue by the cache. One that is not there
    /// yet is queued by its own event.
    fn trigger(&self, key: &Key) {
        for member in self.primary.members() {
            if let Some(object) = member.view().find(key.namespace(), key.name()) {
                self.enqueue(&member, &object, Priority::High);
            }
        }
    }

    fn is_wanted(&self, source: &Group, member: &Member, old: Option<&Record>, new: Option<&Record>) -> bool {
        let Some((old, new)) = old.zip(new).filter(|(old, new)| old.is_deleting() == new.is_deleting())
        else {
            return true;
        };
        self.filters
            .iter()
            .filter(|(group, _)| group.is_same(source))
            .all(|(_, wanted)| contain("a filter", || wanted(member, old, new)).unwrap_or(true))
    }

    fn on_primary(&self, member: &Arc<Member>, event: &Event<'_>) {
        let own_writes = &self.station.writer.own_writes;
        self.station.note(event);
        match *event {
            Event::Object { new: Some(new), cause: Cause::Replayed, .. } => {
                self.enqueue(member, new, Priority::Low)
            }
            Event::Object { old, new: Some(new), .. } => {
                if !own_writes.absorbs(new) && self.is_wanted(&self.primary, member, old, Some(new)) {
                    self.enqueue(member, new, Priority::High);
                }
            }
            Event::Object { old: Some(old), new: None, cause } => self.on_removal(member, old, cause),
            Event::Object { .. } | Event::Availability { .. } => {}
        }
    }

    fn on_removal(&self, member: &Arc<Member>, object: &Record, cause: Cause) {
        let work = Work { member: Some(member.clone()), key: object.key() };
        if cause == Cause::Left {
            return self.forget(work);
        }
        let dropped = self.deletions.lock().note(work.clone(), object.was_reconciled());
        self.station.enqueue(work, Priority::High);
        dropped.into_iter().for_each(|work| self.forget(work));
    }

    /// Drops a key that has no object. That takes no pass, so a standby holds on to nothing either.
    fn forget(&self, work: Work) {
        let was_idle = self.station.forget(&work);
        if was_idle {
            self.remembered.lock().remove(&work);
        }
        // Looked at afterwards, since the key may just have been queued for another reason.
        let exists =
            work.member.as_ref().is_some_and(|member| !matches!(self.look_up(member, &work), Ok(None)));
        if !was_idle || exists || self.deletions.lock().pending(&work).is_some() {
            self.station.enqueue(work, Priority::Low);
        }
    }

    pub fn look_up(&self, member: &Member, work: &Work) -> Result<Option<Record>, Unavailable> {
        if matches!(&self.primary, Group::Set(set) if !set.contains(member)) {
            return Ok(None);
        }
        let (view, key) = (member.view(), &work.key);
        // A key without a namespace is left over from a cluster-scoped life of the kind.
        let lane = match view.lane(key.namespace()) {
            Err(_) if key.namespace().is_empty() => None,
            lane => lane?,
        };
        let Some(lane) = lane else { return Ok(None) };
        Ok(view.installed(&lane.availability)?.then(|| lane.store.get(key.namespace(), key.name())).flatten())
    }

    fn on_secondary(&self, source: &Group, member: &Member, event: &Event<'_>) {
        match *event {
            Event::Availability { new_answer: true, .. } => self.all_due.notify_one(),
            // A replay comes with a new answer, which has made every object due.
            Event::Availability { .. } | Event::Object { cause: Cause::Replayed, .. } => {}
            Event::Object { old, new, .. } if !self.is_wanted(source, member, old, new) => {}
            Event::Object { old, new, .. } => {
                if self.family.iter().any(|group| group.is_same(source)) {
                    // An update seldom changes the owners, and then one look serves both states.
                    let same_owners = old.zip(new).is_some_and(|(old, new)| old.owners().eq(new.owners()));
                    self.wake_roots(old.filter(|_| !same_owners).into_iter().chain(new));
                }
                for (_, mapper) in self.mappers.iter().filter(|(group, _)| group.is_same(source)) {
                    old.into_iter()
                        .chain(new)
                        // One by one, so that a panic on the old state cannot hide the edit that mends it.
                        .flat_map(|object| contain("a mapper", || mapper(member, object)).unwrap_or_default())
                        .for_each(|key| self.trigger(&key));
                }
            }
        }
    }

    /// Follows owners upwards, through the watched kinds, to the primaries.
    fn wake_roots<'a>(&self, changed: impl Iterator<Item = &'a Record>) {
        let (mut above, mut seen) = (Vec::new(), HashSet::new());
        changed.for_each(|child| self.wake_owners(child, &mut above));
        while let Some(parent) = above.pop() {
            if seen.insert(parent.uid().to_owned()) {
                self.wake_owners(&parent, &mut above);
            }
        }
    }

    fn wake_owners(&self, child: &Record, above: &mut Vec<Record>) {
        for owner in child.owners() {
            // By name, not UID: a namesake's leftovers can stand in a new owner's way, until they go.
            self.primary.each_of_group(owner.group, |member| {
                if let Some(root) = find(&member.view(), &owner) {
                    self.enqueue(member, &root, Priority::High);
                }
            });
            for group in self.family.iter().filter(|_| owner.link != Link::Annotation) {
                group.each_of_group(owner.group, |member| above.extend(find(&member.view(), &owner)));
            }
        }
    }
}

fn find(view: &View, owner: &NamedOwner<'_>) -> Option<Record> {
    view.served().filter(|served| served.kind == owner.kind)?;
    view.find(owner.namespace, owner.name)
}
