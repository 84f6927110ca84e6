//! What the brake and a roll-out need to know of all of a controller's objects, from the caches.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    brake::{Brake, Exposure},
    hold::{Guard, Hold},
    is_starting,
    rollout::{Rollout, RolloutProgress, Stamp},
};
use crate::{
    Readiness, State,
    base::random::HashSet,
    cluster::{ErasedHandle, ErasedSource},
    object::{Record, hash},
    reads::Reader,
    request::Author,
};

/// A look at more objects than this is used again for a while.
const CHEAP: usize = 1000;
const REUSED_FOR: Duration = Duration::from_secs(1);

struct LastLook<T> {
    at: Instant,
    watches: usize,
    found: T,
}

pub(super) struct Census {
    owners: Vec<ErasedSource>,
    owned: Vec<ErasedSource>,
    exposure: Option<LastLook<Exposure>>,
    progress: Option<LastLook<RolloutProgress>>,
}

/// `look` is given all objects of the `watches`.
fn reuse_or<T: Clone>(
    last: &mut Option<LastLook<T>>,
    watches: &[Arc<ErasedHandle>],
    now: Instant,
    look: impl FnOnce(Vec<(&ErasedHandle, Record)>) -> T,
) -> T {
    if let Some(last) =
        last.as_ref().filter(|last| now < last.at + REUSED_FOR && last.watches == watches.len())
    {
        return last.found.clone();
    }
    let mut objects = Vec::new();
    for handle in watches {
        objects.extend(handle.view().readable().map(|object| (&**handle, object)));
    }
    let is_costly = objects.len() > CHEAP;
    let found = look(objects);
    *last = is_costly.then(|| LastLook { at: now, watches: watches.len(), found: found.clone() });
    found
}

/// Hashes.
#[derive(Default)]
struct Owners {
    uids: HashSet<u64>,
    kinds: HashSet<u64>,
}

impl Owners {
    fn find(sources: &[ErasedSource]) -> Self {
        let mut owners = Self::default();
        for handle in sources.iter().flat_map(ErasedSource::members) {
            for owner in handle.view().readable() {
                owners.uids.insert(hash(owner.uid()));
                owners.kinds.insert(hash(&(owner.group(), owner.kind())));
            }
        }
        owners
    }

    /// The watch of a child's kind also shows those of other shards. A world's owners can be of any kind that it watches.
    fn may_have(&self, child: &Record) -> bool {
        child.controller().is_some_and(|owner| {
            self.uids.contains(&hash(owner.uid)) || !self.kinds.contains(&hash(&(owner.group, owner.kind)))
        })
    }
}

impl Census {
    pub fn new(owners: Vec<ErasedSource>, owned: Vec<ErasedSource>) -> Self {
        Self { owners, owned, exposure: None, progress: None }
    }

    fn watches(&self, reader: &Reader) -> Vec<Arc<ErasedHandle>> {
        self.owned
            .iter()
            .flat_map(ErasedSource::members)
            .chain(reader.child_watches())
            .chain(reader.child_watches_abroad())
            .collect()
    }

    /// `wanted` is how many children the owners' passes have applied or kept.
    pub fn exposure(
        &mut self,
        reader: &Reader,
        author: &Author,
        brake: &Brake,
        wanted: usize,
        now: Instant,
    ) -> Exposure {
        let watches = self.watches(reader);
        reuse_or(&mut self.exposure, &watches, now, |objects| {
            let owners = Owners::find(&self.owners);
            let is_child = |object: &&Record| {
                !object.is_deleting() && author.has_applied(object) && owners.may_have(object)
            };
            let children = objects.iter().map(|(_, object)| object).filter(is_child);
            // A kind can be in several watches.
            let ids = HashSet::from_iter(children.map(|child| Hold::of_prune(Guard::Brake, 0, child).id));
            let left = ids.into_iter().filter(|id| !brake.has_let_through(*id)).count();
            Exposure { children: left + brake.used(), unwanted: left.saturating_sub(wanted) + brake.used() }
        })
    }

    pub fn progress(
        &mut self,
        reader: &Reader,
        author: &Author,
        rollout: Rollout,
        now: Instant,
    ) -> RolloutProgress {
        let watches = self.watches(reader);
        reuse_or(&mut self.progress, &watches, now, |objects| {
            let owners = Owners::find(&self.owners);
            let is_under_way = |(handle, workload): &&(&ErasedHandle, Record)| {
                Stamp::on(workload).is_some_and(|stamp| stamp.is_rolled)
                    && author.has_applied(workload)
                    && owners.may_have(workload)
                    && !matches!(handle.judge(workload).readiness, Readiness::Ready | Readiness::Terminating)
            };
            let controllers =
                objects.iter().filter(is_under_way).filter_map(|(_, workload)| workload.controller());
            let under_way = BTreeSet::from_iter(controllers.map(|owner| hash(owner.uid)));
            // Not for a kind that one tenant has named, an unwell one that has no workloads, or another cluster.
            let is_outdated = |(handle, object): &(&ErasedHandle, Record)| {
                reader.is_for(handle) && handle.view().state() == State::Stale && Stamp::on(object).is_some()
            };
            let may_hide_some =
                self.owned.iter().flat_map(ErasedSource::members).any(|watch| is_starting(&watch))
                    || objects.iter().any(is_outdated);
            let share = if may_hide_some { 0 } else { rollout.share_of(owners.uids.len()) };
            RolloutProgress { at: now, share, under_way }
        })
    }
}
