//! A pass's way into other clusters.
//!
//! A pass that goes there gives up its worker, and takes a seat among the passes that use just the same clusters. So a
//! slow cluster holds up only the keys that use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Instant,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{Reader, Reads};
use crate::{
    Availability, Error, Key,
    base::{clock, shared::shared},
    cluster::{Cluster, ErasedHandle, PATIENCE, Passport, WakeReason},
    fleet::{ClusterClaim, ClusterTag, Fleet, Lack, LackReason, Subject},
    object::hash,
    schedule::{ControllerId, Dispatcher},
    values::error::Result,
};

/// For one pass, and for one owner's children.
pub(crate) const MAX_CLUSTERS: usize = 256;
/// For the seats of one route. Each holds a pass in memory, so further ones are put off.
const MAX_WAITING: usize = 256;

/// What a controller of the manager's own cluster needs to reach the others.
pub(crate) struct Travel {
    pub fleet: Arc<Fleet>,
    dispatcher: Weak<Dispatcher>,
    controller: ControllerId,
    concurrency: usize,
    /// By the number of the passport. Owners' memories keep them alive.
    readers: Mutex<BTreeMap<u64, Weak<Reader>>>,
    /// By a hash of the route.
    seats: Mutex<BTreeMap<u64, Weak<Semaphore>>>,
}

impl Travel {
    pub fn new(
        fleet: Arc<Fleet>,
        dispatcher: &Arc<Dispatcher>,
        controller: ControllerId,
        concurrency: usize,
    ) -> Self {
        let dispatcher = Arc::downgrade(dispatcher);
        Self {
            fleet,
            dispatcher,
            controller,
            concurrency,
            readers: Mutex::default(),
            seats: Mutex::default(),
        }
    }

    pub(super) fn readers(&self) -> Vec<Arc<Reader>> {
        self.readers.lock().values().filter_map(Weak::upgrade).collect()
    }
}

/// All calls of a pass await the same one, so none can wait behind another that is not being polled.
type Seat = Shared<BoxFuture<'static, Option<Arc<OwnedSemaphorePermit>>>>;

/// What ends with a pass.
#[derive(Default)]
pub(super) struct Itinerary {
    claimed: BTreeSet<Subject>,
    /// What the reconciler has asked for, and what it has got.
    asked: BTreeMap<Key, Result<ClusterTag, Lack>>,
    readers: BTreeMap<u64, Arc<Reader>>,
    /// By name, the calls that have given no context. The pass could not apply those children, whatever later calls give.
    unanswered: BTreeMap<Key, usize>,
    /// The clusters that the pass may be waiting for. It only grows, since nothing tells when a pass is done with one.
    route: BTreeSet<Key>,
    /// For that route.
    seat: Option<Seat>,
}

impl Itinerary {
    /// The name counts as lacking until [`Self::enter`], in case the call is refused or cancelled. False past the limit.
    fn begin_asking(&mut self, name: &Key) -> bool {
        *self.unanswered.entry(name.clone()).or_default() += 1;
        let busy =
            || Err(Lack { name: name.clone(), reason: LackReason::Unusable, trouble: "is busy".into() });
        let known = self.asked.entry(name.clone()).or_insert_with(busy);
        let was_entered = known.is_ok();
        if was_entered {
            *known = busy();
        }
        was_entered || self.asked.len() <= MAX_CLUSTERS
    }

    /// Leaves the seat of a shorter route. A pass waits only on a longer one, so no two can wait for each other.
    fn line_up(&mut self, travel: &Travel, name: &Key) -> Result<Seat> {
        if let Some(seat) = self.seat.as_ref().filter(|_| self.route.contains(name)) {
            return Ok(seat.clone());
        }
        let mut route = self.route.clone();
        route.insert(name.clone());
        let limit = travel.concurrency.min(Semaphore::MAX_PERMITS);
        let seats = shared(&travel.seats, hash(&route), || Semaphore::new(limit));
        if Arc::strong_count(&seats) > limit + MAX_WAITING {
            return Err(Error::put_off(format!("use the cluster {name}"), "too many passes wait for it"));
        }
        self.route = route;
        let seat = seats.acquire_owned().map(|seat| seat.ok().map(Arc::new));
        Ok(self.seat.insert(seat.boxed().shared()).clone())
    }

    fn enter(&mut self, cluster: ClusterTag) {
        let unanswered = self.unanswered.entry(cluster.name.clone()).or_default();
        *unanswered = unanswered.saturating_sub(1);
        if *unanswered == 0 {
            self.asked.insert(cluster.name.clone(), Ok(cluster));
        }
    }
}

/// What outlasts it: each claim, with the reader that it has last led to.
#[derive(Default)]
pub(super) struct HeldClusters(BTreeMap<Subject, (ClusterClaim, Option<Arc<Reader>>)>);

impl HeldClusters {
    /// False if none is left.
    pub fn keep_renewed(&mut self, pass: Option<&Itinerary>) -> bool {
        self.0.retain(|subject, _| pass.is_some_and(|pass| pass.claimed.contains(subject)));
        !self.0.is_empty()
    }
}

impl<'a> Reads<'a> {
    fn travel(&self) -> Result<&'a Travel> {
        let refusal =
            || Error::invalid("call", "in_cluster", "this controller runs in another cluster already");
        self.reader.travel.as_ref().ok_or_else(refusal)
    }

    /// The claim comes before the look, so that no change falls between the two.
    fn claim_cluster(&self, travel: &Travel, subject: &Subject) {
        let mut tally = self.tally.lock();
        let claimed = &mut tally.itinerary.get_or_insert_default().claimed;
        let mut held = self.held.lock();
        let held = &mut held.clusters.get_or_insert_default().0;
        // Passes that fail only add, so a long run of them must not add without end.
        if claimed.is_empty() && held.len() > 4 * MAX_CLUSTERS {
            held.clear();
        }
        claimed.insert(subject.clone());
        held.entry(subject.clone()).or_insert_with(|| {
            let (alarm, work) = (self.reader.alarm.clone(), self.scope.work.clone());
            let waker = Arc::new(move |cause: &_| alarm.wake(&work, WakeReason::Input, cause, None));
            (travel.fleet.claim(subject.clone(), waker), None)
        });
    }

    fn reader_in(
        &self,
        travel: &Travel,
        subject: &Subject,
        found: Result<Arc<Cluster>, Lack>,
    ) -> Result<Arc<Reader>, Lack> {
        let reader = found.map(|cluster| {
            let number = cluster.passport().map_or(0, |passport| passport.number);
            let reader = shared(&travel.readers, number, || self.reader.in_cluster(cluster));
            self.edit_itinerary(|itinerary| itinerary.readers.insert(number, reader.clone()));
            reader
        });
        let mut held = self.held.lock();
        held.drop_stopped();
        if let Some((_, kept)) = held.clusters.as_mut().and_then(|clusters| clusters.0.get_mut(subject)) {
            let earlier = kept
                .take()
                .filter(|earlier| earlier.passport().is_some_and(|passport| !passport.is_removed()));
            *kept = reader.as_ref().ok().cloned().or(earlier);
        }
        reader
    }

    /// For the reconciler. It waits a little for a cluster that is new.
    pub async fn visit(&self, name: &Key) -> Result<Result<Arc<Reader>, Lack>> {
        self.scope.sender.check_running()?;
        let travel = self.travel()?;
        let refusal = |reason: String| Err(Error::invalid("cluster", &name.to_string(), reason));
        if !travel.fleet.may_use(name, self.asker()) {
            return refusal("an owner can use only the Secrets of its own namespace".into());
        }
        if !self.edit_itinerary(|itinerary| itinerary.begin_asking(name)) {
            return refusal(format!("this pass has {MAX_CLUSTERS} clusters already, which is the limit"));
        }
        let subject = Subject::Name(name.clone());
        self.claim_cluster(travel, &subject);
        let mut found = travel.fleet.find(name, self.asker());
        if found.as_ref().err().is_none_or(|lack| patience(lack).is_some()) {
            self.take_seat(name).await?;
            found = self.await_verdict(travel, name).await;
        }
        let reader = self.reader_in(travel, &subject, found);
        match reader.as_ref().map(|reader| reader.passport()) {
            Ok(None) => {}
            Ok(Some(passport)) => self.edit_itinerary(|itinerary| itinerary.enter(ClusterTag::of(passport))),
            Err(lack) => self.note_lack(lack.clone()),
        }
        Ok(reader)
    }

    async fn await_verdict(&self, travel: &Travel, name: &Key) -> Result<Arc<Cluster>, Lack> {
        let changed = Arc::new(Notify::new());
        let waker = changed.clone();
        let _claim = travel.fleet.claim(Subject::Name(name.clone()), Arc::new(move |_| waker.notify_one()));
        loop {
            let found = travel.fleet.find(name, self.asker());
            let Some(deadline) = found.as_ref().err().and_then(patience) else { return found };
            let _ = tokio::time::timeout_at(deadline.into(), changed.notified()).await;
        }
    }

    /// For a cluster in which the owner has children.
    pub fn revisit(&self, tag: &ClusterTag) -> Result<Result<Arc<Reader>, Lack>> {
        let travel = self.travel()?;
        let subject = Subject::Uid(tag.uid.clone());
        self.claim_cluster(travel, &Subject::Name(tag.name.clone()));
        self.claim_cluster(travel, &subject);
        Ok(self.reader_in(travel, &subject, travel.fleet.find_again(tag, self.asker())))
    }

    /// Adds a cluster to the route, and waits for a seat on that.
    pub async fn take_seat(&self, name: &Key) -> Result<()> {
        let Some(travel) = self.reader.travel.as_ref().filter(|travel| travel.concurrency > 1) else {
            return Ok(());
        };
        // Another call may make the route longer meanwhile.
        loop {
            let seat = self.edit_itinerary(|itinerary| {
                self.scope.sender.check_running()?;
                itinerary.line_up(travel, name)
            })?;
            if seat.peek().is_some() {
                return Ok(());
            }
            if let Some(dispatcher) = travel.dispatcher.upgrade() {
                dispatcher.step_aside(travel.controller, &self.scope.work);
            }
            seat.await;
        }
    }

    /// A context may outlive its pass, and must keep no seat.
    pub fn leave_seat(&self) {
        self.tally.lock().itinerary.iter_mut().for_each(|itinerary| itinerary.seat = None);
    }

    fn edit_itinerary<T>(&self, edit: impl FnOnce(&mut Itinerary) -> T) -> T {
        edit(self.tally.lock().itinerary.get_or_insert_default())
    }

    fn itinerary<T: Default>(&self, look: impl FnOnce(&Itinerary) -> T) -> T {
        self.tally.lock().itinerary.as_deref().map(look).unwrap_or_default()
    }

    /// For `DependenciesReady`, which says where a kind is lacking if that is another cluster.
    pub(super) fn note_need(&self, availability: &Availability) {
        let mut tally = self.tally.lock();
        let is_visited = |passport: &&Passport| {
            tally.itinerary.as_ref().is_some_and(|itinerary| itinerary.readers.contains_key(&passport.number))
        };
        let Some(passport) = self.reader.passport().filter(is_visited) else {
            return tally.note_need(availability);
        };
        let message = format!("{} (in the cluster {})", availability.message(), passport.name);
        tally.note_need(&availability.then(availability.state(), None, message.trim_start().into()));
    }

    /// The reconciler has asked for this cluster in vain.
    pub fn note_lack(&self, lack: Lack) {
        self.edit_itinerary(|itinerary| itinerary.asked.insert(lack.name.clone(), Err(lack)));
    }

    pub fn lacking_clusters(&self) -> Vec<Lack> {
        self.itinerary(|itinerary| itinerary.asked.values().filter_map(|got| got.clone().err()).collect())
    }

    pub fn entered_clusters(&self) -> Vec<ClusterTag> {
        self.itinerary(|itinerary| itinerary.asked.values().flatten().cloned().collect())
    }

    pub fn has_asked_for(&self, name: &Key) -> bool {
        self.itinerary(|itinerary| itinerary.asked.contains_key(name))
    }

    /// Of the cluster that this name has last led to.
    pub fn uid_of(&self, name: &Key) -> Option<String> {
        self.reader.travel.as_ref()?.fleet.uid_of(name)
    }

    /// `None` for a watch of the controller's own cluster.
    pub(super) fn reader_of(&self, handle: &ErasedHandle) -> Option<Arc<Reader>> {
        let number = handle.transport().passport.as_ref()?.number;
        self.itinerary(|itinerary| itinerary.readers.get(&number).cloned())
    }

    /// With `None`, as it is.
    pub fn through<'b>(self, reader: Option<&'b Reader>) -> Reads<'b>
    where
        'a: 'b,
    {
        Reads { reader: reader.unwrap_or(self.reader), ..self }
    }
}

/// Until when a pass waits for a cluster of which nothing is known yet.
fn patience(lack: &Lack) -> Option<Instant> {
    let LackReason::Pending(since) = lack.reason else { return None };
    Some(since + PATIENCE).filter(|deadline| *deadline > clock::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_entered_only_if_each_call_has_given_it() {
        let tag = |number: usize| ClusterTag::parse(&format!("c{number}@u")).unwrap();
        let mut itinerary = Itinerary::default();
        for number in 0..MAX_CLUSTERS {
            assert!(itinerary.begin_asking(&tag(number).name));
            itinerary.enter(tag(number));
        }
        assert!(!itinerary.begin_asking(&tag(MAX_CLUSTERS).name));
        assert!(itinerary.begin_asking(&tag(0).name));
        itinerary.enter(tag(0));

        itinerary.begin_asking(&tag(1).name);
        itinerary.begin_asking(&tag(1).name);
        itinerary.enter(tag(1));
        assert_eq!(
            [0, 1, MAX_CLUSTERS].map(|number| itinerary.asked[&tag(number).name].is_ok()),
            [true, false, false]
        );
    }
}
