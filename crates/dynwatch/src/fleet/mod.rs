//! The other clusters of a manager.
//!
//! Each has a `config`, from code or from the `kubeconfig` in one of the `secrets`. Its `member` keeps in touch with it, and
//! gives it a `status`. A pass that uses one has a claim on it, and is woken when that status changes. Owners remember it
//! by a `tag`.

mod config;
mod kubeconfig;
mod member;
mod secrets;
mod status;
mod tag;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

pub use config::ClusterConfig;
use parking_lot::{Mutex, ReentrantMutex, RwLock};
pub use secrets::ClusterSecrets;
pub use status::{ClusterState, ClusterStatus};
pub(crate) use status::{Lack, LackReason};
pub(crate) use tag::ClusterTag;
use tokio::sync::OnceCell;

use self::{config::Route, member::Member};
use crate::{
    Availability, Key, State,
    base::{scrape::Scrape, tasks::Tasks},
    cluster::{Cluster, ClusterOptions, REPLACED, RequestMetrics, Transport, Wire},
    schedule::Dispatcher,
    values::{cause::Cause, error::Result},
};

/// What each cluster is set up with.
pub(crate) struct Outfit {
    pub home: Arc<Transport>,
    pub tasks: Arc<Tasks>,
    pub dispatcher: Arc<Dispatcher>,
    pub options: ClusterOptions,
    /// One for all, since the names of clusters are tenants'.
    pub metrics: Arc<RequestMetrics>,
    #[cfg(feature = "plan")]
    pub rehearsal: Option<Arc<crate::request::Rehearsal>>,
}

impl Outfit {
    /// In a plan, no write gets through it.
    #[cfg_attr(not(feature = "plan"), expect(unused_variables, reason = "only a plan names the cluster"))]
    fn rehearsed(&self, name: &Key, wire: &Arc<Wire>) -> Arc<Wire> {
        #[cfg(feature = "plan")]
        if let Some(rehearsal) = &self.rehearsal {
            return Arc::new(rehearsal.for_cluster(name, wire.client.clone()).client().into());
        }
        wire.clone()
    }
}

struct SecretsState {
    shared: BTreeSet<String>,
    since: Instant,
    /// Of their watch, as far as its events have been taken in.
    availability: Availability,
}

type Waker = Arc<dyn Fn(&Cause) + Send + Sync>;
type Greeter = Arc<dyn Fn(&Arc<Cluster>) + Send + Sync>;

/// What a claim is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Name(Key),
    Uid(String),
}

pub(crate) struct ClusterClaim {
    fleet: Weak<Fleet>,
    id: (Subject, u64),
}

impl Drop for ClusterClaim {
    fn drop(&mut self) {
        let _dropped_outside_the_lock =
            self.fleet.upgrade().map(|fleet| fleet.claims.lock().remove(&self.id));
    }
}

pub(crate) struct Fleet {
    outfit: Outfit,
    is_used: AtomicBool,
    home_uid: OnceCell<String>,
    members: RwLock<BTreeMap<Key, Member>>,
    secrets: Mutex<Option<SecretsState>>,
    claims: Mutex<BTreeMap<(Subject, u64), Waker>>,
    claim_numbers: AtomicU64,
    greeters: Mutex<Vec<Greeter>>,
    /// Held while greeters are called, so that each meets each cluster once.
    greeting: ReentrantMutex<()>,
}

/// Changes.
impl Fleet {
    pub fn new(outfit: Outfit) -> Arc<Self> {
        Arc::new(Self {
            outfit,
            is_used: false.into(),
            home_uid: OnceCell::new(),
            members: RwLock::default(),
            secrets: Mutex::default(),
            claims: Mutex::default(),
            claim_numbers: 0.into(),
            greeters: Mutex::default(),
            greeting: ReentrantMutex::default(),
        })
    }

    fn note_use(&self) {
        self.is_used.store(true, Relaxed);
    }

    pub fn add(self: &Arc<Self>, name: Key, config: ClusterConfig) -> Result<()> {
        let route = config.into_route()?;
        self.note_use();
        self.set(name, Ok(route));
        Ok(())
    }

    fn set(self: &Arc<Self>, name: Key, wanted: Result<Route, String>) {
        let mut members = self.members.write();
        if let Some(member) = members.get(&name) {
            return member.wanted.set(wanted.into());
        }
        members.insert(name.clone(), Member::start(self, name, wanted.into()));
    }

    /// False if there is no such cluster.
    pub fn remove(&self, name: &Key) -> bool {
        let Some(member) = self.members.write().remove(name) else { return false };
        member.tasks.stop();
        tracing::info!("the cluster {name} is removed");
        let status = member.contact.read().status.clone();
        self.wake_claims(&status);
        true
    }

    /// Greeters may hold the manager, which would then never be freed.
    pub fn clear(&self) {
        let greeters = std::mem::take(&mut *self.greeters.lock());
        let members = std::mem::take(&mut *self.members.write());
        drop((greeters, members));
    }

    fn note_secrets(&self, availability: Availability) {
        let answer = |availability: &Availability| {
            (availability.state().installed(), availability.state().is_verdict())
        };
        let Some(before) = self
            .secrets
            .lock()
            .as_mut()
            .map(|state| std::mem::replace(&mut state.availability, availability.clone()))
        else {
            return;
        };
        if answer(&before) != answer(&availability) {
            let wakers = Vec::from_iter(self.claims.lock().values().cloned());
            wakers.iter().for_each(|wake| wake(&Cause::of_kind(availability.kind(), availability.state())));
        }
    }
}

/// Who hears of them.
impl Fleet {
    pub fn claim(self: &Arc<Self>, subject: Subject, waker: Waker) -> ClusterClaim {
        let id = (subject, self.claim_numbers.fetch_add(1, Relaxed));
        self.claims.lock().insert(id.clone(), waker);
        ClusterClaim { fleet: Arc::downgrade(self), id }
    }

    fn wake_claims(&self, status: &ClusterStatus) {
        let cause = Cause::of_cluster(&status.name);
        for subject in
            [Subject::Name(status.name.clone())].into_iter().chain(status.uid.clone().map(Subject::Uid))
        {
            let range = (subject.clone(), 0)..=(subject, u64::MAX);
            let wakers = Vec::from_iter(self.claims.lock().range(range).map(|(_, waker)| waker.clone()));
            wakers.iter().for_each(|wake| wake(&cause));
        }
    }

    /// `greeter` is called for each cluster that has answered, now and later.
    pub fn greet_each(&self, greeter: Greeter) {
        self.note_use();
        let _once_each = self.greeting.lock();
        self.greeters.lock().push(greeter.clone());
        self.clusters().iter().for_each(&*greeter);
    }

    /// `enter` makes the new cluster one of [`Self::clusters`].
    fn announce(&self, cluster: &Arc<Cluster>, enter: impl FnOnce()) {
        let _once_each = self.greeting.lock();
        let greeters = self.greeters.lock().clone();
        greeters.iter().for_each(|greet| greet(cluster));
        enter();
    }
}

/// Questions.
impl Fleet {
    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub fn has_greeters(&self) -> bool {
        !self.greeters.lock().is_empty()
    }

    /// The identity of the manager's own cluster, by which children elsewhere name their owner.
    pub async fn learn_home_uid(&self) -> Result<()> {
        let learned = self.home_uid.get_or_try_init(|| self.outfit.home.identity()).await;
        learned.map(drop).map_err(|fault| {
            fault.during("get the namespace kube-system, whose UID names this cluster".into())
        })
    }

    pub fn home_uid(&self) -> Option<&str> {
        self.home_uid.get().map(String::as_str)
    }

    /// `asker` is the namespace of the object being reconciled.
    pub fn may_use(&self, name: &Key, asker: &str) -> bool {
        let is_shared =
            || self.secrets.lock().as_ref().is_some_and(|state| state.shared.contains(name.namespace()));
        name.namespace().is_empty() || name.namespace() == asker || is_shared()
    }

    pub fn find(&self, name: &Key, asker: &str) -> Result<Arc<Cluster>, Lack> {
        let lack = |reason, trouble: &str| Lack { name: name.clone(), reason, trouble: trouble.into() };
        if !self.may_use(name, asker) {
            return Err(lack(LackReason::Unusable, "is another namespace's"));
        }
        // First, since a Secret's cluster is there before the watch counts as ready.
        let unlisted =
            self.secrets.lock().as_ref().filter(|_| !name.namespace().is_empty()).and_then(|secrets| {
                let state = secrets.availability.state();
                let reason = if state.is_verdict() {
                    LackReason::Unusable
                } else {
                    LackReason::Pending(secrets.since)
                };
                state
                    .installed()
                    .is_none()
                    .then(|| lack(reason, &format!("is not known, since the watch of Secrets is {state}")))
            });
        let members = self.members.read();
        let Some(member) = members.get(name) else {
            return Err(unlisted.unwrap_or_else(|| lack(LackReason::Absent, "is not there")));
        };
        let contact = member.contact.read();
        match (contact.status.trouble(), &contact.cluster) {
            (None, Some(cluster)) if cluster.passport().is_some_and(|passport| passport.check().is_ok()) => {
                Ok(cluster.clone())
            }
            (None, _) => Err(lack(LackReason::Unusable, REPLACED)),
            (Some(trouble), _) if contact.status.state == ClusterState::Connecting => {
                Err(lack(LackReason::Pending(member.since), &trouble))
            }
            (Some(trouble), _) => Err(lack(LackReason::Unusable, &trouble)),
        }
    }

    /// The cluster of a record, under the name that it had then or under another that covers it.
    pub fn find_again(&self, tag: &ClusterTag, asker: &str) -> Result<Arc<Cluster>, Lack> {
        let ClusterTag { name, uid, .. } = tag;
        let is_it = |cluster: &Arc<Cluster>| {
            cluster.passport().is_some_and(|passport| ClusterTag::of(passport).covers(tag))
        };
        let lack = match self.find(name, asker) {
            Ok(cluster) if is_it(&cluster) => return Ok(cluster),
            Ok(_) => Lack { name: name.clone(), reason: LackReason::Replaced, trouble: REPLACED.into() },
            Err(lack) => lack,
        };
        let has_uid = |member: &&Member| member.contact.read().status.uid.as_ref() == Some(uid);
        let aliases =
            Vec::from_iter(self.members.read().values().filter(has_uid).map(|member| member.name.clone()));
        aliases.iter().find_map(|alias| self.find(alias, asker).ok().filter(is_it)).ok_or(lack)
    }

    /// As of its last answer.
    pub fn uid_of(&self, name: &Key) -> Option<String> {
        self.members.read().get(name)?.contact.read().status.uid.clone()
    }

    pub fn statuses(&self) -> Vec<ClusterStatus> {
        self.members.read().values().map(|member| member.contact.read().status.clone()).collect()
    }

    /// Those that have answered at some time.
    pub fn clusters(&self) -> Vec<Arc<Cluster>> {
        self.members.read().values().filter_map(|member| member.contact.read().cluster.clone()).collect()
    }

    /// Waits until it is known which clusters there are, and each has answered or failed to.
    pub async fn first_verdicts(self: &Arc<Self>) {
        let changed = Arc::new(tokio::sync::Notify::new());
        let waker = changed.clone();
        // Every claim hears of the watch of Secrets.
        let _claim = self.claim(Subject::Uid(String::new()), Arc::new(move |_| waker.notify_one()));
        while self.secrets.lock().as_ref().is_some_and(|secrets| !secrets.availability.state().is_verdict()) {
            changed.notified().await;
        }
        let members = Vec::from_iter(self.members.read().values().cloned());
        for member in members {
            let verdict =
                member.contact.follow().wait_for(|contact| contact.status.state != ClusterState::Connecting);
            member.tasks.token().run_until_cancelled(verdict).await;
        }
    }

    /// Only in sum, since anyone can read the metrics.
    pub fn report(&self, scrape: &mut Scrape) {
        if !self.is_used() {
            return;
        }
        let statuses = self.statuses();
        for state in ClusterState::ALL {
            let count = statuses.iter().filter(|status| status.state == state).count();
            scrape.gauge(
                "dynwatch_clusters",
                "Other clusters.",
                &[("state", &format!("{state:?}"))],
                count as f64,
            );
        }
        let clusters = self.clusters();
        let informers = clusters.iter().flat_map(|cluster| cluster.registry.informers());
        let states = Vec::from_iter(informers.map(|informer| informer.view().state()));
        for state in State::ALL {
            let count = states.iter().filter(|known| **known == state).count();
            scrape.gauge(
                "dynwatch_cluster_watches",
                "Watches in other clusters.",
                &[("state", &state.to_string())],
                count as f64,
            );
        }
        self.outfit.metrics.report(scrape);
    }
}
