//! A set of watches whose members come and go with their kinds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    marker::PhantomData,
    sync::{Arc, Weak},
};

use futures::{Stream, StreamExt, stream::FuturesUnordered};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::PartialObjectMeta;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use tokio_util::sync::DropGuard;

use super::{Group, Member, SourceListener, kinds::Rule};
use crate::{
    Availability, Handle, Kind, Kinds, State, Unavailable, Watch,
    availability::Wait,
    discovery::{self, GroupView},
    error::Result,
    informer::{Cause, Event, Informer, Listeners, Namespaces, Registry, Subscription},
    kind::Served,
    tasks::contain,
};

/// The watches of a set of kinds. It is cheap to clone, and stops when the last clone is dropped.
///
/// Give it to a controller wherever a [`Handle`] would go. A member is watched in the server's preferred
/// version, and leaves once its kind is absent or no longer qualifies.
pub struct KindSet<K> {
    pub(crate) set: Arc<Set>,
    decodes_to: PhantomData<fn() -> K>,
}

pub(crate) struct Set {
    pub kinds: Kinds,
    pub namespaces: Namespaces,
    pub registry: Weak<Registry>,
    pub listeners: Listeners<SourceListener>,
    /// By informer.
    members: RwLock<BTreeMap<u64, Arc<Member>>>,
    /// Why the members are not known yet.
    pending: watch::Sender<Option<String>>,
    wait: Wait,
    task: std::sync::OnceLock<DropGuard>,
}

impl Set {
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.read().values().cloned().collect()
    }

    pub fn contains(&self, member: &Member) -> bool {
        self.members.read().contains_key(&member.id())
    }

    pub async fn enumerated(&self) {
        let _ = self.pending.subscribe().wait_for(Option::is_none).await;
    }

    pub fn check_enumerated(&self) -> Result<(), Unavailable> {
        let unknown = |why| {
            Unavailable::new(
                format!("the kinds of {} are not known: {why}", self.kinds),
                State::Probing,
                self.wait,
            )
        };
        self.pending.borrow().as_ref().map(unknown).map_or(Ok(()), Err)
    }

    fn tell(&self, member: &Arc<Member>, event: &Event<'_>) {
        for listener in self.listeners.current().iter() {
            contain("a mapper or filter", || listener(member, event));
        }
    }
}

impl<K: 'static> KindSet<K> {
    pub(crate) fn start(
        registry: &Arc<Registry>,
        kinds: Kinds,
        describe: impl Fn(Kind) -> Watch<K> + Send + 'static,
        on_enumerated: impl FnOnce(Wait) + Send + 'static,
    ) -> Result<Self> {
        // A malformed selector is the same for every member, so it can be reported now.
        let sample = describe(Kind::new("example.com", "Sample", Vec::new()));
        sample.error.map_or(Ok(()), Err)?;
        let crds = match &kinds.0 {
            Rule::CrdLabels(labels) => Some(
                Watch::<PartialObjectMeta<CustomResourceDefinition>>::typed()
                    .labels(labels.clone())
                    .start(registry)?
                    .member,
            ),
            _ => None,
        };
        let set = Arc::new(Set {
            kinds,
            namespaces: sample.identity.namespaces,
            registry: Arc::downgrade(registry),
            listeners: Listeners::default(),
            members: RwLock::default(),
            pending: watch::Sender::new(Some("asking the API server".into())),
            wait: Wait::new(),
            task: std::sync::OnceLock::new(),
        });
        let starter = registry.clone();
        let keeper = Keeper {
            set: Arc::downgrade(&set),
            rule: set.kinds.0.clone(),
            registry: registry.clone(),
            start: Box::new(move |kind| Ok(describe(kind).start(&starter)?.member)),
            on_enumerated: Some(Box::new(on_enumerated)),
            crds,
            wake: Arc::default(),
            groups: BTreeMap::new(),
            members: HashMap::new(),
        };
        let _ = set.task.set(registry.tasks.spawn(keeper.run()).drop_guard());
        Ok(Self { set, decodes_to: PhantomData })
    }
}

impl<K> KindSet<K> {
    /// The watch of each kind that is in the set now.
    ///
    /// # Errors
    /// Until the set has been looked up once.
    pub fn members(&self) -> Result<Vec<Handle<K>>, Unavailable> {
        self.set.check_enumerated()?;
        Ok(self.set.members().into_iter().map(Handle::new).collect())
    }

    /// As [`Handle::changes`], for all members, with room for 4,096 changes.
    pub fn changes(&self) -> impl Stream<Item = Availability> + Send + Unpin + 'static + use<K> {
        Group::Set(self.set.clone()).changes()
    }
}

impl<K> Clone for KindSet<K> {
    fn clone(&self) -> Self {
        Self { set: self.set.clone(), decodes_to: PhantomData }
    }
}

impl<K> fmt::Debug for KindSet<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KindSet({})", self.set.kinds)
    }
}

struct Joined {
    member: Arc<Member>,
    plural: String,
    _forwarding: Subscription,
}

/// Adds and removes a set's members.
struct Keeper {
    set: Weak<Set>,
    rule: Rule,
    registry: Arc<Registry>,
    start: Box<dyn Fn(Kind) -> Result<Arc<Member>> + Send>,
    on_enumerated: Option<Box<dyn FnOnce(Wait) + Send>>,
    /// The CRDs that match the selector, if the rule has one.
    crds: Option<Arc<Member>>,
    wake: Arc<Notify>,
    groups: BTreeMap<String, (Arc<discovery::Group>, watch::Receiver<GroupView>)>,
    members: HashMap<Kind, Joined>,
}

impl Keeper {
    async fn run(mut self) {
        let mut polls = self.registry.discovery.catalog();
        let wake = self.wake.clone();
        let _listening = self
            .crds
            .as_ref()
            .map(|crds| crds.informer().listeners.add(Arc::new(move |_| wake.notify_one())));
        loop {
            let groups = self.candidate_groups(&polls.borrow_and_update());
            self.update(groups);
            let mut views: FuturesUnordered<_> =
                self.groups.values_mut().map(|(_, view)| view.changed()).collect();
            tokio::select! {
                Some(_) = views.next() => {}
                Ok(()) = polls.changed(), if matches!(self.rule, Rule::Category(_)) => {}
                () = self.wake.notified() => {}
            }
        }
    }

    /// The groups that may hold members, or why that is not known.
    fn candidate_groups(&self, polls: &discovery::Polls) -> Result<BTreeSet<String>, String> {
        match (&self.rule, polls, self.crds.as_ref().map(|crds| crds.view())) {
            (Rule::Group(group), ..) => Ok([group.clone()].into()),
            (Rule::Category(category), Some(Ok(catalog)), _) => {
                Ok(catalog.groups_with(category).chain([""]).map(Into::into).collect())
            }
            (Rule::Category(_), Some(Err(fault)), _) => Err(fault.to_string()),
            (_, _, Some(crds)) if crds.state().is_readable() => {
                Ok(crds.readable().filter_map(|crd| Some(crd.name().split_once('.')?.1.into())).collect())
            }
            (_, _, Some(crds)) => Err(crds.availability.to_string()),
            _ => Err("asking the API server".into()),
        }
    }

    fn qualifies(&self, served: &Served) -> bool {
        match &self.rule {
            Rule::Group(_) => true,
            Rule::Category(category) => served.categories.contains(category),
            Rule::CrdLabels(_) => {
                self.crds.as_ref().is_some_and(|crds| crds.view().find("", &served.resource()).is_some())
            }
        }
    }

    fn update(&mut self, groups: Result<BTreeSet<String>, String>) {
        let Some(set) = self.set.upgrade() else { return };
        let pending = groups.and_then(|groups| self.follow(&set, groups)).err();
        if pending.is_none() || self.on_enumerated.is_some() {
            set.pending.send_replace(pending.clone());
        }
        if let Some(on_enumerated) = self.on_enumerated.take_if(|_| pending.is_none()) {
            on_enumerated(Wait { epoch: 1, ..set.wait });
        }
    }

    fn follow(&mut self, set: &Arc<Set>, mut groups: BTreeSet<String>) -> Result<(), String> {
        groups.extend(self.members.keys().map(|kind| kind.group().to_owned()));
        self.groups.retain(|name, _| groups.contains(name));
        let (mut listed, mut unknown) = (HashMap::new(), None);
        for name in groups {
            let (_, view) = self.groups.entry(name).or_insert_with_key(|name| {
                let group = self.registry.discovery.group(name);
                (group.clone(), group.subscribe(&[]))
            });
            let Some(listing) = view.borrow_and_update().listing.clone() else {
                unknown = Some("asking the API server".to_owned());
                continue;
            };
            // One dead aggregated API must not hold up a whole category.
            if let Some(fault) = listing.fault().filter(|_| matches!(self.rule, Rule::Group(_))) {
                unknown = Some(fault.to_string());
            }
            for served in listing.resources().filter(|served| served.watchable) {
                listed
                    .entry(Kind::new(&served.group, &served.kind, Vec::new()))
                    .or_insert_with(|| served.clone());
            }
        }
        let leaving: Vec<Kind> = (self.members.iter())
            .filter(|(kind, joined)| match listed.get(kind) {
                Some(served) => !self.qualifies(served) && !self.may_be_deleted(joined),
                // Discovery alone is no proof, so the member's own watch has the last word.
                None => joined.member.view().state() == State::Absent,
            })
            .map(|(kind, _)| kind.clone())
            .collect();
        for joined in leaving.iter().filter_map(|kind| self.members.remove(kind)) {
            leave(set, &joined.member);
        }
        for (kind, served) in listed {
            if !self.members.contains_key(&kind) && self.qualifies(&served) {
                self.join(set, kind, &served);
            }
        }
        unknown.map_or(Ok(()), Err)
    }

    /// A deleted CRD stops matching a selector too, and then its objects' deletions are still to be told.
    fn may_be_deleted(&self, joined: &Joined) -> bool {
        let Some((_, view)) = self.groups.get(joined.member.kind().group()).filter(|_| self.crds.is_some())
        else {
            return false;
        };
        let gone = |(_, crds): &(_, Arc<crate::availability::Crds>)| {
            crds.get(&joined.plural).is_none_or(|crd| crd.terminating)
        };
        view.borrow().crds.as_ref().is_some_and(gone)
    }

    fn join(&mut self, set: &Arc<Set>, kind: Kind, served: &Served) {
        let member = match contain("the description of a set's member", || (self.start)(kind.clone())) {
            Some(Ok(member)) => member,
            Some(Err(error)) => return tracing::warn!("cannot watch {kind}: {error}"),
            None => return,
        };
        set.members.write().insert(member.id(), member.clone());
        let (weak, sender, wake) = (self.set.clone(), member.clone(), self.wake.clone());
        let forwarding = member.informer().listeners.add(Arc::new(move |event| {
            if let Some(set) = weak.upgrade() {
                set.tell(&sender, event);
            }
            if matches!(event, Event::Availability { view, .. } if view.state() == State::Absent) {
                wake.notify_one();
            }
        }));
        announce(set, &member, member.informer());
        self.members.insert(kind, Joined { member, plural: served.plural.clone(), _forwarding: forwarding });
    }
}

/// The informer may be shared, and running already.
fn announce(set: &Set, member: &Arc<Member>, informer: &Informer) {
    informer
        .in_order(|view| set.tell(member, &Event::Availability { view, new_answer: true, new_state: true }));
    informer.replay(&|event| set.tell(member, event));
}

fn leave(set: &Set, member: &Arc<Member>) {
    set.members.write().remove(&member.id());
    let view = member.view();
    for record in view.readable() {
        set.tell(member, &Event::Object { old: Some(&record), new: None, cause: Cause::Left });
    }
    set.tell(member, &Event::Availability { view: &view, new_answer: true, new_state: false });
}
