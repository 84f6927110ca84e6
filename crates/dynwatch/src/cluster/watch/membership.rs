//! Adds and removes the members of a set of kinds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Instant,
};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::PartialObjectMeta;
use tokio::sync::Notify;

use super::{ErasedHandle, ErasedSource, Rule, Set};
use crate::{
    Kind, State, Watch,
    base::{clock, clock::sleep_until, latest::Follower, random::HashMap},
    cluster::{
        availability::BETWEEN_MISSES,
        discovery::{self, GroupView},
        informer::{Event, Informer, Origin, Registry, Subscription},
    },
    values::{error::Result, served::Served, standing::Standing, state::Wait},
};

pub(super) const TASK: &str = "a set of kinds";
pub(super) const DESCRIBE: &str = "the description of a set's member";

struct Joined {
    member: Arc<ErasedHandle>,
    plural: String,
    _forwarding: Subscription,
}

pub(super) struct SetMembership {
    set: Weak<Set>,
    rule: Rule,
    registry: Arc<Registry>,
    start: Box<dyn Fn(Kind) -> Result<Arc<ErasedHandle>> + Send>,
    on_enumerated: Option<Box<dyn FnOnce(Wait) + Send>>,
    /// The CRDs that match the selector, if the rule has one.
    crds: Option<Arc<ErasedHandle>>,
    wake: Arc<Notify>,
    groups: BTreeMap<String, (Arc<discovery::FollowedGroup>, Follower<GroupView>)>,
    members: HashMap<Kind, Joined>,
    /// By group, from when an empty listing is believed. Discovery leaves groups out just after a server starts.
    misses_count_from: HashMap<String, Instant>,
    second_look: Option<Instant>,
}

impl SetMembership {
    pub fn new<K>(
        set: &Arc<Set>,
        registry: &Arc<Registry>,
        describe: impl Fn(Kind) -> Watch<K> + Send + 'static,
        on_enumerated: impl FnOnce(Wait) + Send + 'static,
    ) -> Result<Self> {
        let crds = match &set.kinds.0 {
            Rule::CrdLabels(labels) => Some(
                Watch::<PartialObjectMeta<CustomResourceDefinition>>::typed()
                    .labels(labels.clone())
                    .start(registry)?
                    .erased,
            ),
            _ => None,
        };
        let starter = registry.clone();
        Ok(Self {
            set: Arc::downgrade(set),
            rule: set.kinds.0.clone(),
            registry: registry.clone(),
            start: Box::new(move |kind| Ok(describe(kind).start(&starter)?.erased)),
            on_enumerated: Some(Box::new(on_enumerated)),
            crds,
            wake: Arc::default(),
            groups: BTreeMap::new(),
            members: HashMap::default(),
            misses_count_from: HashMap::default(),
            second_look: None,
        })
    }

    pub async fn supervise(mut self) {
        let panics = self.registry.tasks.panics.clone();
        let mut restarts = panics.restarts(TASK);
        while restarts.panicked(self.run()).await {
            // The members stay, since their watches are sound. All that was concluded from discovery goes.
            self.groups.clear();
            self.misses_count_from.clear();
            restarts.pause().await;
        }
    }

    async fn run(&mut self) {
        let mut polls = self.registry.discovery.catalog();
        let _listening = self.crds.clone().map(|crds| ErasedSource::One(crds).notify(&self.wake));
        loop {
            // Also when the candidates are not known and no view is read, or a change would end each wait at once.
            self.groups.values_mut().for_each(|(_, view)| drop(view.take()));
            let groups = self.candidate_groups(&polls.take());
            self.update(groups);
            let mut views: FuturesUnordered<_> =
                self.groups.values().map(|(_, view)| view.changed()).collect();
            tokio::select! {
                biased;
                Some(_) = views.next() => {}
                () = polls.changed(), if matches!(self.rule, Rule::Category(_)) => {}
                () = self.wake.notified() => {}
                () = sleep_until(self.second_look) => {}
            }
            drop(views);
            if self.second_look.take_if(|at| *at <= clock::now()).is_some() {
                for (group, _) in self
                    .groups
                    .values()
                    .filter(|(group, _)| self.misses_count_from.contains_key(group.name()))
                {
                    group.refresh();
                    group.inquire(None);
                }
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
        // Once the members have been known, they stay known through a failure of discovery.
        if pending.is_none() || self.on_enumerated.is_some() {
            set.pending.set(pending.clone());
        }
        if let Some(on_enumerated) = self.on_enumerated.take_if(|_| pending.is_none()) {
            on_enumerated(Wait { epoch: 1, ..set.wait });
        }
    }

    fn follow(&mut self, set: &Arc<Set>, mut groups: BTreeSet<String>) -> Result<(), String> {
        groups.extend(self.members.keys().map(|kind| kind.group().to_owned()));
        self.groups.retain(|name, _| groups.contains(name));
        let (mut listed, mut unknown) = (HashMap::default(), None);
        for name in groups {
            let (_, view) = self.groups.entry(name.clone()).or_insert_with_key(|name| {
                let group = self.registry.discovery.group(name);
                (group.clone(), group.subscribe(&[]))
            });
            let view = view.take().clone();
            let Some(listing) = &view.listing else {
                unknown = Some("asking the API server".to_owned());
                continue;
            };
            // One dead aggregated API must not hold up a whole category.
            if !matches!(self.rule, Rule::Category(_)) {
                unknown = self.doubt(name, &view).or(unknown);
            }
            for served in listing.resources().filter(|served| served.watchable) {
                listed
                    .entry(Kind::new(&served.group, &served.kind, Vec::new()))
                    .or_insert_with(|| served.clone());
            }
        }
        let leaving: Vec<Kind> = (self.members.iter())
            .filter(|(kind, joined)| match listed.get(*kind) {
                Some(served) => !self.qualifies(served) && !self.may_be_deleted(joined),
                // Discovery alone is no proof, so a member leaves only once its own watch is absent.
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

    /// Why a group's listing cannot be taken for all that it serves.
    fn doubt(&mut self, group: String, view: &GroupView) -> Option<String> {
        let listing = view.listing.as_ref()?;
        if let Some(fault) = listing.fault() {
            self.misses_count_from.remove(&group);
            return Some(fault.to_string());
        }
        if self.on_enumerated.is_none() || listing.resources().next().is_some() {
            return None;
        }
        let (followed, now) = (self.groups.get(&group)?.0.clone(), clock::now());
        let settles = *self.misses_count_from.entry(group).or_insert_with(|| {
            followed.inquire(None);
            *self.second_look.insert(now + BETWEEN_MISSES)
        });
        let has_lasted =
            |asked| view.unconfirmed_miss().is_none() || asked >= settles + self.registry.verdict_delay;
        let is_vouched_for = view.inquiry.as_ref().is_some_and(|inquiry| match inquiry.standing_of_miss() {
            _ if inquiry.asked + BETWEEN_MISSES < settles => false,
            Some(Standing::Well) => true,
            Some(Standing::Unknowable) => has_lasted(inquiry.asked),
            Some(Standing::Unwell(_)) | None => false,
        });
        if is_vouched_for && view.unconfirmed_miss().is_none_or(|asked| asked >= settles) {
            return None;
        }
        self.second_look.get_or_insert(now + BETWEEN_MISSES);
        Some("asking the API server again".into())
    }

    /// A deleted CRD stops matching the selector too. Its member must stay until its objects' deletions have been told.
    fn may_be_deleted(&self, joined: &Joined) -> bool {
        let Some((_, view)) = self.groups.get(joined.member.kind().group()).filter(|_| self.crds.is_some())
        else {
            return false;
        };
        let gone = |(_, crds): &(_, Arc<crate::cluster::availability::Crds>)| {
            crds.get(&joined.plural).is_none_or(|crd| crd.terminating)
        };
        view.peek().crds.as_ref().is_some_and(gone)
    }

    fn join(&mut self, set: &Arc<Set>, kind: Kind, served: &Served) {
        let member = match set.panics.contain(DESCRIBE, &kind, || (self.start)(kind.clone())) {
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

/// Tells of a new member and its objects. Its informer may be shared, and so have been running for long.
fn announce(set: &Set, member: &Arc<ErasedHandle>, informer: &Informer) {
    informer
        .in_order(|view| set.tell(member, &Event::Availability { view, new_answer: true, new_state: true }));
    informer.replay(&|event| set.tell(member, event));
}

fn leave(set: &Set, member: &Arc<ErasedHandle>) {
    set.members.write().remove(&member.id());
    let view = member.view();
    // A lane that cannot be read now may have told of its objects earlier.
    for record in view.lanes.values().flat_map(|lane| lane.store.list(None)) {
        set.tell(member, &Event::Object { old: Some(&record), new: None, origin: Origin::Left });
    }
    set.tell(member, &Event::Availability { view: &view, new_answer: true, new_state: false });
}
