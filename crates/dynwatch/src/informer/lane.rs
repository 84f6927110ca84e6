//! Drives the availability machine and the feed for one namespace, or for all.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::future::{BoxFuture, Fuse, FutureExt};

use super::{Counters, Informer, LaneView, Namespaces, Origin, view::NOWHERE};
use crate::{
    State,
    availability::{Input, Machine, Order, Trouble},
    base::{clock, clock::sleep_until, latest::Follower},
    cache::{Difference, Store},
    discovery::{FollowedGroup, GroupView},
    server::{Delivery, Fault, Feed, Query, Report, Transport},
    values::served::Served,
};

/// A watch with no namespaces cannot confirm a 404 by listing. It waits this long instead, in case discovery is only
/// lagging.
const NOWHERE_DOUBT: Duration = Duration::from_secs(3);

pub(super) struct Lane {
    informer: Arc<Informer>,
    namespace: String,
    transport: Arc<Transport>,
    group: Arc<FollowedGroup>,
    machine: Machine,
    published: LaneView,
    store: Arc<Store>,
    /// Kept from one life to the next, so that a kind that flaps stays under its throttle.
    feed: Option<Feed>,
    switch_to: Option<Arc<Served>>,
    /// The request of an [`Order::Confirm`]. It gives true on a 404.
    confirming: Fuse<BoxFuture<'static, bool>>,
    started: Instant,
    lives_on: bool,
}

impl Lane {
    pub fn new(
        informer: Arc<Informer>,
        namespace: String,
        published: LaneView,
        transport: Arc<Transport>,
        group: Arc<FollowedGroup>,
    ) -> Self {
        Self {
            store: published.store.clone(),
            published,
            machine: Machine::new(clock::now()),
            feed: None,
            switch_to: None,
            confirming: Fuse::terminated(),
            started: clock::now(),
            lives_on: false,
            informer,
            namespace,
            transport,
            group,
        }
    }

    pub async fn run(mut self) {
        let mut discovered = self.group.subscribe(self.informer.identity.kind.versions());
        loop {
            let mut feed = self.feed.take();
            let orders = self.work(&mut feed, &mut discovered).await;
            self.feed = feed;
            let mut removed = Vec::new();
            for order in orders {
                removed.extend(self.obey(order));
            }
            if self.has_leftovers() {
                removed.push((std::mem::take(&mut self.store), Origin::Left));
            }
            // Taken before the new state is published: a set stops listening to a member once that is absent.
            let listeners = self.informer.listeners.current();
            self.publish();
            // After the new state, so that whoever hears of a removal finds the kind absent.
            for (store, origin) in removed {
                let objects = store.delivered().into_iter();
                self.informer.tell_to(
                    &listeners,
                    objects.map(|record| Difference { old: Some(record), new: None }),
                    origin,
                );
            }
        }
    }

    /// Runs the feed until it has news, or until a hint means that it has to do something else.
    async fn work(&mut self, feed: &mut Option<Feed>, discovered: &mut Follower<GroupView>) -> Vec<Order> {
        let sink = Sink {
            informer: self.informer.clone(),
            store: self.store.clone(),
            announced: self.published.state().is_readable(),
            relisting: self.machine.status().0 != State::Syncing,
        };
        let job = match self.machine.served() {
            None => Job::Idle,
            Some(_) if self.namespace == NOWHERE => match (self.switch_to.take(), self.machine.status().0) {
                (Some(served), _) => return self.machine.step(Input::Switched(served), clock::now()),
                (None, State::Ready | State::Terminating) => Job::Idle,
                (None, _) => return self.machine.step(Input::Watching, clock::now()),
            },
            Some(_) => self.switch_to.as_ref().map_or(Job::Step, |served| Job::Switch(self.query(served))),
        };
        let mut job = pin!(job.run(feed.as_mut(), sink));
        loop {
            let (input, job_is_over) = tokio::select! {
                biased;
                () = discovered.changed() => match self.lookup(&discovered.take()) {
                    Some(input) => (input, false),
                    None => continue,
                },
                true = &mut self.confirming => (Input::NotFound, true),
                () = sleep_until(self.machine.deadline()) => (Input::Timer, false),
                // Last, because a busy watch is always ready.
                input = &mut job => (input, true),
            };
            if matches!(input, Input::Switched(_) | Input::SwitchFailed(_)) {
                self.switch_to = None;
            }
            // An open watch can outlive its resource, so a 404 from anywhere ends it.
            let mut orders = Vec::from_iter(matches!(input, Input::NotFound).then_some(Order::Relist));
            orders.extend(self.machine.step(input, clock::now()));

            if job_is_over
                || self.has_leftovers()
                || orders.iter().any(|order| !matches!(order, Order::Probe | Order::Confirm))
            {
                return orders;
            }
            orders.into_iter().for_each(|order| _ = self.obey(order));
            self.publish();
        }
    }

    /// The objects were carried over a panic, and their kind has gone meanwhile.
    fn has_leftovers(&self) -> bool {
        self.machine.status().0 == State::Absent && self.store.len(None) > 0
    }

    fn lookup(&self, view: &GroupView) -> Option<Input> {
        let lookup = view.lookup(&self.informer.identity.kind)?;
        // A namespace's lane for a cluster-scoped kind, or the reverse, is about to be replaced. It must not list.
        let fits = |served: &Arc<Served>| {
            self.informer.identity.namespaces == Namespaces::All
                || served.namespaced != self.namespace.is_empty()
        };
        lookup.served.first().is_none_or(fits).then_some(Input::Lookup(lookup))
    }

    fn query(&self, served: &Arc<Served>) -> Query {
        let selection = self.informer.identity.selection.clone();
        Query { served: served.clone(), namespace: self.namespace.clone(), selection }
    }

    /// After a stop, gives the old store, whose objects the caller must tell of as removed.
    fn obey(&mut self, order: Order) -> Option<(Arc<Store>, Origin)> {
        match order {
            Order::Probe => self.group.refresh(),
            Order::Confirm => {
                let (query, transport) = (self.query(self.machine.served()?), self.transport.clone());
                let confirming = async move {
                    if query.namespace == NOWHERE {
                        tokio::time::sleep(NOWHERE_DOUBT).await;
                        return true;
                    }
                    query.sample(&transport).await.is_err_and(|fault| fault.is_not_found())
                };
                if futures::future::FusedFuture::is_terminated(&self.confirming) {
                    self.confirming = confirming.boxed().fuse();
                }
            }
            Order::Relist => self.feed.as_mut()?.relist(),
            Order::Retry => self.feed.as_mut()?.forgive(),
            Order::Switch(served) => (self.switch_to, self.confirming) = (Some(served), Fuse::terminated()),
            Order::Start(served) => {
                Counters::count(&self.informer.counters.starts);
                (self.switch_to, self.confirming, self.started) = (None, Fuse::terminated(), clock::now());
                let query = self.query(&served);
                let feed = self.feed.get_or_insert_with(|| Feed::new(self.transport.clone(), query.clone()));
                feed.query = query;
                feed.relist();
                feed.forgive();
            }
            Order::Stop { deleted } => {
                self.lives_on = !deleted;
                (self.switch_to, self.confirming) = (None, Fuse::terminated());
                self.feed.as_mut()?.relist();
                return Some((
                    std::mem::take(&mut self.store),
                    if deleted { Origin::Changed } else { Origin::Left },
                ));
            }
        }
        None
    }

    fn publish(&mut self) {
        let (state, message) = self.machine.status();
        let (before, served) = (self.published.clone(), self.machine.served());
        let was_readable = before.was_readable && Arc::ptr_eq(&before.store, &self.store);
        let now = LaneView {
            was_readable: was_readable || state.is_readable(),
            availability: before.availability.then(
                state,
                served.map(|served| served.version.as_str()),
                message,
            ),
            served: served.or(before.served.as_ref()).cloned(),
            store: self.store.clone(),
            life: self.machine.lives(),
            lives_on: self.lives_on,
        };
        let changed = now.availability.differs_from(&before.availability) || now.life != before.life;
        if !changed
            && now.availability.message() == before.availability.message()
            && now.served == before.served
        {
            return;
        }
        if now.availability.differs_from(&before.availability) {
            self.informer.log(&self.namespace, &before.availability, &now.availability);
        }
        let answer = |lane: &LaneView| {
            let which = lane
                .state()
                .is_readable()
                .then(|| (lane.availability.version().map(String::from), lane.life));
            (lane.state().installed(), which)
        };
        let became_readable = state.is_readable() && !before.state().is_readable();
        self.informer.index_stores([&now].into_iter().filter(|_| became_readable));
        self.informer.publish(|view| {
            view.lanes.insert(self.namespace.clone(), now.clone());
            changed.then(|| answer(&now) != answer(&before))
        });
        self.published = now;
        if became_readable {
            if before.state() == State::Syncing {
                let micros = clock::since(self.started).as_micros() as u64;
                self.informer.counters.activation_micros.store(micros, Ordering::Relaxed);
            }
            let objects = self.store.list(None).into_iter();
            let origin = if was_readable { Origin::Replayed } else { Origin::Listed };
            self.informer.tell(objects.map(|record| Difference { old: None, new: Some(record) }), origin);
        }
    }
}

enum Job {
    Idle,
    Step,
    Switch(Query),
}

/// Where the feed's objects go.
struct Sink {
    informer: Arc<Informer>,
    store: Arc<Store>,
    /// Until the lane can be read, only removals are told; the rest is replayed when it can.
    announced: bool,
    relisting: bool,
}

impl Sink {
    fn take(&self, delivery: Delivery<'_>, changes: &mut Vec<Difference>) {
        match delivery {
            Delivery::ListStarted => self.store.begin_list(),
            Delivery::Page(records) => self.store.page(records, changes),
            Delivery::ListEnded(version) => {
                if self.relisting {
                    Counters::count(&self.informer.counters.relists);
                }
                self.store.end_list(version, changes);
            }
            Delivery::Changed(record) => self.store.event(record, true, changes),
            Delivery::Deleted(record) => self.store.event(record, false, changes),
            Delivery::Bookmark(version) => self.store.bookmark(version),
        }
        self.tell(changes);
    }

    fn tell(&self, changes: &mut Vec<Difference>) {
        self.informer
            .tell(changes.drain(..).filter(|change| self.announced || change.new.is_none()), Origin::Changed);
    }
}

impl Job {
    async fn run(self, feed: Option<&mut Feed>, sink: Sink) -> Input {
        let mut changes = Vec::new();
        match (self, feed) {
            (Self::Step, Some(feed)) => {
                match feed.step(&mut |delivery| sink.take(delivery, &mut changes)).await {
                    Report::Listed => Input::Listed,
                    Report::Watching => Input::Watching,
                    Report::EndedEarly => Input::EndedEarly,
                    Report::Failed { fault, .. } if fault.is_not_found() => Input::NotFound,
                    Report::Failed { verb, fault } => Input::Failed(trouble(verb, &feed.query, &fault)),
                    Report::Nothing => Input::Timer,
                }
            }
            // The old watch is not read meanwhile. If it got ahead of the list, the swap would undo its events.
            (Self::Switch(query), Some(feed)) => {
                sink.store.begin_list();
                match feed.switch(query.clone()).await {
                    Ok((records, version)) => {
                        sink.store.swap(records, &version, &mut changes);
                        sink.tell(&mut changes);
                        Input::Switched(query.served)
                    }
                    Err(fault) => Input::SwitchFailed(trouble("list", &query, &fault)),
                }
            }
            _ => std::future::pending().await,
        }
    }
}

fn trouble(verb: &str, query: &Query, fault: &Fault) -> Trouble {
    let (forbidden, resource) = (fault.code() == Some(403), query.served.resource());
    let place = match query.namespace.as_str() {
        "" if query.served.namespaced => "in all namespaces".into(),
        "" => "at cluster scope".into(),
        namespace => format!("in namespace {namespace}"),
    };
    let message = match forbidden {
        true => {
            format!("grant the verb {verb} on {resource} {place} (a watch needs list and watch); {fault}")
        }
        false => format!("cannot {verb} {resource} {place}: {fault}"),
    };
    Trouble { forbidden, message }
}
