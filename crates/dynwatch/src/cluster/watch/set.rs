//! A set of watches whose members come and go with their kinds.

use std::{
    collections::BTreeMap,
    fmt,
    marker::PhantomData,
    sync::{Arc, Weak},
};

use futures::Stream;
use parking_lot::RwLock;
use tokio_util::sync::DropGuard;

use super::{
    ErasedHandle, ErasedSource, SourceListener,
    membership::{self, SetMembership},
};
use crate::{
    Availability, Error, Handle, Kind, KindSelector, State, Unavailable, Watch,
    base::{latest::Latest, panics::Panics},
    cluster::informer::{Event, Listeners, Namespaces, Registry},
    values::{error::Result, state::Wait},
};

/// The watches of a set of kinds. It is cheap to clone, and stops when the last clone is dropped.
///
/// A controller takes it wherever it takes a [`Source`](crate::Source); reads and writes go through the
/// [members](Self::members). A member is watched in the server's preferred version, and leaves once its kind
/// is absent or no longer qualifies.
pub struct KindSet<K> {
    pub(crate) set: Arc<Set>,
    decodes_to: PhantomData<fn() -> K>,
}

pub(crate) struct Set {
    pub kinds: KindSelector,
    pub namespaces: Namespaces,
    pub registry: Weak<Registry>,
    pub panics: Arc<Panics>,
    pub listeners: Listeners<SourceListener>,
    /// By informer.
    pub(super) members: RwLock<BTreeMap<u64, Arc<ErasedHandle>>>,
    /// Why the members are not known yet.
    pub(super) pending: Latest<Option<String>>,
    pub(super) wait: Wait,
    task: std::sync::OnceLock<DropGuard>,
}

impl Set {
    pub fn members(&self) -> Vec<Arc<ErasedHandle>> {
        self.members.read().values().cloned().collect()
    }

    pub fn contains(&self, member: &ErasedHandle) -> bool {
        self.members.read().contains_key(&member.id())
    }

    pub async fn enumerated(&self) {
        self.pending.follow().wait_for(Option::is_none).await;
    }

    pub fn check_enumerated(&self) -> Result<(), Unavailable> {
        let unknown = |why| {
            Unavailable::new(
                format!("the kinds of {} are not known: {why}", self.kinds),
                State::Probing,
                self.wait,
            )
        };
        self.pending.read().as_ref().map(unknown).map_or(Ok(()), Err)
    }

    pub(super) fn tell(&self, member: &Arc<ErasedHandle>, event: &Event<'_>) {
        for listener in self.listeners.current().iter() {
            crate::cluster::informer::call(&self.panics, || listener(member, event));
        }
    }
}

impl<K: 'static> KindSet<K> {
    pub(crate) fn start(
        registry: &Arc<Registry>,
        kinds: KindSelector,
        describe: impl Fn(Kind) -> Watch<K> + Send + 'static,
        on_enumerated: impl FnOnce(Wait) + Send + 'static,
    ) -> Result<Self> {
        // A malformed selector is the same for every member, so it can be reported now.
        let kind = Kind::new("example.com", "Sample", Vec::new());
        let sample = registry.tasks.panics.contain(membership::DESCRIBE, &kind, || describe(kind.clone()));
        let sample = sample.ok_or_else(|| {
            Error::invalid("set of kinds", &kinds.to_string(), format!("its description panicked on {kind}"))
        })?;
        let sample = sample.confined(registry);
        sample.error.map_or(Ok(()), Err)?;
        let set = Arc::new(Set {
            kinds,
            namespaces: sample.identity.namespaces,
            registry: Arc::downgrade(registry),
            panics: registry.tasks.panics.clone(),
            listeners: Listeners::default(),
            members: RwLock::default(),
            pending: Latest::new(Some("asking the API server".into())),
            wait: Wait::new(),
            task: std::sync::OnceLock::new(),
        });
        let membership = SetMembership::new(&set, registry, describe, on_enumerated)?;
        let _ = set.task.set(registry.tasks.spawn(membership::TASK, membership.supervise()).drop_guard());
        Ok(Self { set, decodes_to: PhantomData })
    }
}

impl<K> KindSet<K> {
    /// The watch of each kind that is in the set now.
    ///
    /// # Errors
    /// [`Error::Unavailable`](crate::Error::Unavailable) until the set has been looked up once.
    pub fn members(&self) -> Result<Vec<Handle<K>>> {
        self.set.check_enumerated()?;
        Ok(self.set.members().into_iter().map(Handle::new).collect())
    }

    /// As [`Handle::availability_changes`], for all members, with room for 4,096 changes.
    pub fn availability_changes(&self) -> impl Stream<Item = Availability> + Send + Unpin + 'static + use<K> {
        ErasedSource::Set(self.set.clone()).changes()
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
