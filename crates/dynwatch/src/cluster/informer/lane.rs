//! Drives the availability machine and the feed for one namespace, or for all.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::future::{BoxFuture, Fuse, FutureExt};

use super::{
    Counters, Informer, LaneView, Namespaces, Origin, Registry,
    sink::Sink,
    switch::{Lead, Switch},
    view::NOWHERE,
};
use crate::{
    State,
    base::{clock, clock::sleep_until, latest::Follower, skips::Skipped},
    cluster::{
        availability::{Ending, Input, Machine, Order},
        cache::{Difference, Store},
        discovery::{FollowedGroup, GroupView},
        server::{Fault, Feed, Query, Report, Witness},
    },
    values::{served::Served, standing::Standing},
};

/// A watch with no namespaces cannot confirm a 404 by listing. It waits this long instead, in case discovery is only
/// lagging.
const NOWHERE_DOUBT: Duration = Duration::from_secs(3);

type SwitchResult = (Box<Switch>, Result<(), (&'static str, Fault)>);

pub(super) struct Lane {
    informer: Arc<Informer>,
    namespace: String,
    registry: Arc<Registry>,
    group: Arc<FollowedGroup>,
    machine: Machine,
    published: LaneView,
    store: Arc<Store>,
    /// Kept from one life to the next, so that a kind that flaps stays under its throttle.
    feed: Option<Feed>,
    /// Both are set during a version switch.
    switching: Fuse<BoxFuture<'static, SwitchResult>>,
    lead: Option<Arc<Lead>>,
    /// The request of an [`Order::Confirm`]. It gives true on a 404.
    confirming: Fuse<BoxFuture<'static, bool>>,
    started: Instant,
    lives_on: bool,
}

/// What ends a spell of [`Lane::work`].
enum Interruption {
    Orders(Vec<Order>),
    CaughtUp(Box<Switch>),
}

impl Lane {
    pub fn new(
        informer: Arc<Informer>,
        namespace: String,
        published: LaneView,
        registry: Arc<Registry>,
        group: Arc<FollowedGroup>,
    ) -> Self {
        Self {
            store: published.store.clone(),
            published,
            machine: Machine::new(registry.verdict_delay, clock::now()),
            feed: None,
            switching: Fuse::terminated(),
            lead: None,
            confirming: Fuse::terminated(),
            started: clock::now(),
            lives_on: false,
            informer,
            namespace,
            registry,
            group,
        }
    }

    pub async fn run(mut self) {
        let mut discovered = self.group.subscribe(self.informer.identity.wanted_versions());
        loop {
            let mut feed = self.feed.take();
            let news = self.work(&mut feed, &mut discovered).await;
            self.feed = feed;
            let orders = match news {
                Interruption::Orders(orders) => orders,
                Interruption::CaughtUp(switch) => self.complete(*switch),
            };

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

    fn step(&mut self, input: Input) -> Vec<Order> {
        // A watch that stores nothing cannot tell that there is nothing.
        let may_have_objects = self.store.len(None) > 0 || self.informer.identity.selection.changes_only;
        self.machine.step(input, may_have_objects, clock::now())
    }

    fn sink(&self) -> Sink {
        Sink {
            informer: self.informer.clone(),
            store: self.store.clone(),
            announced: self.published.state().is_readable(),
            relisting: self.machine.status().0 != State::Syncing,
            lead: self.lead.clone(),
        }
    }

    /// Runs the feed until it has news, or until a hint means that it has to do something else.
    async fn work(&mut self, feed: &mut Option<Feed>, discovered: &mut Follower<GroupView>) -> Interruption {
        let (state, is_nowhere) = (self.machine.status().0, self.namespace == NOWHERE);
        let is_fed = self.machine.served().is_some() && !is_nowhere;
        let mut job = pin!(step_feed(
            feed.as_mut().filter(|_| is_fed),
            self.sink(),
            (state != State::Forbidden).then(|| self.registry.discovery.witness().clone()),
        ));
        loop {
            // A lane without namespaces has nothing to list, so it is as good as watching while its kind is served.
            if is_nowhere
                && self.machine.is_in_discovery()
                && !matches!(self.machine.status().0, State::Ready | State::Terminating)
            {
                return Interruption::Orders(self.step(Input::Watching));
            }
            let (input, job_is_over) = tokio::select! {
                biased;
                () = discovered.changed() => match self.lookup(&discovered.take()) {
                    Some(input) => (input, false),
                    None => continue,
                },
                true = &mut self.confirming => (Input::NotFound, true),
                (switch, result) = &mut self.switching => match result {
                    Ok(()) => return Interruption::CaughtUp(switch),
                    Err((verb, fault)) => (self.retry(switch, verb, &fault), false),
                },
                () = sleep_until(self.machine.deadline()) => (Input::Timer, false),
                // Last, because a busy watch is always ready.
                input = &mut job => (input, true),
            };
            let is_lost = matches!(input, Input::NotFound);
            let mut orders = self.step(input);
            if let Some(lead) = self.lead.as_ref().filter(|_| orders.contains(&Order::Relist)) {
                // The schema may have changed under the new version's list too.
                lead.lose_track();
            }
            // An open watch can outlive its resource, so a 404 from anywhere ends it.
            orders.splice(0..0, is_lost.then_some(Order::Relist));
            let leaves_feed_alone =
                |order: &Order| matches!(order, Order::Probe | Order::Confirm | Order::Inquire);
            if job_is_over || self.has_leftovers() || !orders.iter().all(leaves_feed_alone) {
                return Interruption::Orders(orders);
            }
            orders.into_iter().for_each(|order| _ = self.obey(order));
            self.publish();
        }
    }

    /// Drops any switch and confirmation that are under way, and begins a switch to `target` if there is one.
    fn switch_to(&mut self, target: Option<Arc<Served>>) {
        (self.switching, self.lead, self.confirming) = (Fuse::terminated(), None, Fuse::terminated());
        if let Some(served) = target {
            let feed = Feed::new(self.registry.transport.clone(), self.query(&served));
            let switch = Switch::new(feed, self.lead.insert(Arc::default()).clone(), self.store.clone());
            self.go_on_with(switch);
        }
    }

    fn go_on_with(&mut self, mut switch: Box<Switch>) {
        let (is_nowhere, informer) = (self.namespace == NOWHERE, self.informer.clone());
        let running = async move {
            let result = if is_nowhere { Ok(()) } else { switch.run(&informer).await };
            (switch, result)
        };
        self.switching = running.boxed().fuse();
    }

    fn retry(&mut self, switch: Box<Switch>, verb: &str, fault: &Fault) -> Input {
        let query = &switch.feed().query;
        let why = format!("{}, in version {}", explain(verb, query, fault), query.served.version);
        // A 404 is routine: discovery can be ahead of the version, or behind it.
        if !fault.is_not_found() {
            let line = || {
                format!(
                    "staying with the version being watched: {} fails in {}",
                    query.served.resource(),
                    query.served.version
                )
            };
            self.registry.tasks.skips.note(Skipped::VersionSwitch, 1, line);
        }
        self.go_on_with(switch);
        Input::SwitchFailed(why)
    }

    fn complete(&mut self, switch: Switch) -> Vec<Order> {
        self.switch_to(None);
        let (served, mut changes) = (switch.feed().query.served.clone(), Vec::new());
        self.feed = Some(switch.swap_into(&mut changes));
        self.informer.indexing_due.notify_one();
        self.sink().tell(&mut changes);
        self.step(Input::Switched(served))
    }

    /// The kind is absent, but the store still holds objects from before a panic.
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
        lookup.served.first().is_none_or(fits).then(|| Input::Lookup(lookup.into()))
    }

    fn query(&self, served: &Arc<Served>) -> Query {
        let selection = self.informer.identity.selection.clone();
        Query { served: served.clone(), namespace: self.namespace.clone(), selection }
    }

    /// After a stop, gives the old store, whose objects the caller must tell of as removed.
    fn obey(&mut self, order: Order) -> Option<(Arc<Store>, Origin)> {
        match order {
            Order::Probe => self.group.refresh(),
            Order::Inquire => {
                let watched = self.machine.served().map(|served| served.plural.clone());
                self.group.inquire(
                    watched.or_else(|| self.group.plural_of(&self.informer.identity.kind)).as_deref(),
                );
            }
            Order::Confirm => {
                let (query, transport) =
                    (self.query(self.machine.served()?), self.registry.transport.clone());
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
            Order::Switch(target) => self.switch_to(target),
            Order::Start(served) => {
                Counters::count(&self.informer.counters.starts);
                self.switch_to(None);
                self.started = clock::now();
                let query = self.query(&served);
                let feed = self
                    .feed
                    .get_or_insert_with(|| Feed::new(self.registry.transport.clone(), query.clone()));
                feed.query = query;
                feed.relist();
                feed.forgive();
            }
            Order::Stop(ending) => {
                if ending == Ending::Unexplained {
                    let kind = &self.informer.identity.kind;
                    let line = || {
                        format!(
                            "{kind} is no longer served, but nothing shows that its objects were deleted, so they are not reported as deleted"
                        )
                    };
                    self.registry.tasks.skips.note(Skipped::Deletion, self.store.len(None), line);
                }
                let deleted = ending == Ending::Deleted;
                self.lives_on = !deleted;
                self.switch_to(None);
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
            // A watch that has never found its kind has not seen it deleted either.
            lives_on: self.lives_on || (before.served.is_none() && self.machine.may_be_unserved()),
        };
        let changed = now.availability.differs_from(&before.availability) || now.life != before.life;
        if !changed
            && now.availability.message() == before.availability.message()
            && (&now.served, now.lives_on) == (&before.served, before.lives_on)
        {
            return;
        }
        if now.availability.differs_from(&before.availability) {
            self.registry.state_log.changed(&self.namespace, &before.availability, &now.availability);
        }
        let answer = |lane: &LaneView| {
            let which = lane
                .state()
                .is_readable()
                .then(|| (lane.availability.version().map(String::from), lane.life));
            (lane.state().installed(), which)
        };
        let became_readable = state.is_readable() && !before.state().is_readable();
        self.informer.publish_lane(
            &self.namespace,
            now.clone(),
            changed.then(|| answer(&now) != answer(&before)),
        );
        // From the start, so that a list is indexed page by page.
        self.informer.add_indexes_to(&self.store);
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

/// One step of the feed, if there is one to run. A 403 is put to the `witness`; without one it is believed already.
async fn step_feed(feed: Option<&mut Feed>, sink: Sink, witness: Option<Arc<Witness>>) -> Input {
    let (Some(feed), mut changes) = (feed, Vec::new()) else { return std::future::pending().await };
    let cached = |namespace: &str, name: &str| sink.store.get(namespace, name);
    match feed.step(&cached, &mut |delivery| sink.take(delivery, &mut changes)).await {
        Report::Listed => Input::Listed,
        Report::Watching => Input::Watching,
        Report::EndedEarly => Input::EndedEarly,
        Report::Nothing => Input::Closed,
        Report::Failed { fault, .. } if fault.is_not_found() => Input::NotFound,
        Report::Failed { verb, fault } if fault.code() == Some(403) => {
            let standing = match &witness {
                Some(witness) => Box::pin(feed.query.confirm_refusal(witness, verb)).await,
                None => Some(Standing::Well),
            };
            let standing = standing.unwrap_or_else(|| {
                feed.move_on(verb);
                Standing::Unwell("a second try was not refused".into())
            });
            Input::Refused(explain(verb, &feed.query, &fault), standing)
        }
        Report::Failed { verb: "list", fault } => Input::ListFailed(explain("list", &feed.query, &fault)),
        Report::Failed { verb, fault } => Input::WatchFailed(explain(verb, &feed.query, &fault)),
    }
}

fn explain(verb: &str, query: &Query, fault: &Fault) -> String {
    let resource = query.served.resource();
    let place = match query.namespace.as_str() {
        "" if query.served.namespaced => "in all namespaces".into(),
        "" => "at cluster scope".into(),
        namespace => format!("in namespace {namespace}"),
    };
    match fault.code() {
        Some(403) => {
            format!("grant the verb {verb} on {resource} {place} (a watch needs list and watch); {fault}")
        }
        _ => format!("cannot {verb} {resource} {place}: {fault}"),
    }
}
