//! One watch or a set of them, as controllers see both.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    task::Poll,
};

use futures::{Stream, StreamExt, future::OptionFuture, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{ErasedHandle, set::Set};
use crate::{
    Availability, Error, Handle, KindSet, Unavailable,
    base::{panics::Panics, sealed::Token},
    cluster::informer::{Event, Registry, Subscription},
};

const BUFFERED_CHANGES: usize = 64;
const BUFFERED_SET_CHANGES: usize = 4096;

/// What a controller can watch: a [`Handle`] or a [`KindSet`]. The trait is sealed.
pub trait Source<K>: sealed::Sealed {}

mod sealed {
    #[expect(missing_debug_implementations, reason = "no user can name it")]
    pub struct Erased(pub(super) super::ErasedSource);

    pub trait Sealed {
        fn erased(&self, _: super::Token) -> Erased;
    }
}

impl<K> Source<K> for Handle<K> {}

impl<K> sealed::Sealed for Handle<K> {
    fn erased(&self, _: Token) -> sealed::Erased {
        sealed::Erased(ErasedSource::One(self.erased.clone()))
    }
}

impl<K> Source<K> for KindSet<K> {}

impl<K> sealed::Sealed for KindSet<K> {
    fn erased(&self, _: Token) -> sealed::Erased {
        sealed::Erased(ErasedSource::Set(self.set.clone()))
    }
}

pub(crate) type SourceListener = dyn Fn(&Arc<ErasedHandle>, &Event<'_>) + Send + Sync;

/// A [`Source`] without its Rust type. One watch counts as its own only member.
#[derive(Clone)]
pub(crate) enum ErasedSource {
    One(Arc<ErasedHandle>),
    Set(Arc<Set>),
}

impl ErasedSource {
    /// Each watch once.
    pub fn distinct<'a>(sources: impl Iterator<Item = &'a Self>) -> Vec<Self> {
        let mut distinct: Vec<Self> = Vec::new();
        for source in sources {
            if !distinct.iter().any(|known| known.is_same(source)) {
                distinct.push(source.clone());
            }
        }
        distinct
    }

    pub fn of<K>(source: &impl Source<K>) -> Self {
        source.erased(Token).0
    }

    pub fn members(&self) -> Vec<Arc<ErasedHandle>> {
        match self {
            Self::One(member) => vec![member.clone()],
            Self::Set(set) => set.members(),
        }
    }

    /// The ids of the members of all `sources`.
    pub fn ids<'a>(sources: impl Iterator<Item = &'a Self>) -> Vec<u64> {
        sources.flat_map(Self::members).map(|member| member.id()).collect()
    }

    /// Fails while a set's members are not known.
    pub fn check_enumerated(&self) -> Result<(), Unavailable> {
        if let Self::Set(set) = self { set.check_enumerated() } else { Ok(()) }
    }

    /// Visits the members. It runs for every event and pass, so it allocates nothing for one watch.
    pub fn each(&self, mut visit: impl FnMut(&Arc<ErasedHandle>)) {
        match self {
            Self::One(member) => visit(member),
            Self::Set(set) => set.members().iter().for_each(visit),
        }
    }

    pub fn each_of_group(&self, api_group: &str, mut visit: impl FnMut(&Arc<ErasedHandle>)) {
        self.each(|member| {
            if member.kind().group() == api_group {
                visit(member);
            }
        });
    }

    pub fn contains(&self, member: &ErasedHandle) -> bool {
        match self {
            Self::One(only) => Arc::ptr_eq(only.informer(), member.informer()),
            Self::Set(set) => set.contains(member),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::One(_), Self::One(member)) => self.contains(member),
            (Self::Set(set), Self::Set(other)) => Arc::ptr_eq(set, other),
            _ => false,
        }
    }

    pub fn panics(&self) -> &Arc<Panics> {
        match self {
            Self::One(member) => &member.informer().panics,
            Self::Set(set) => &set.panics,
        }
    }

    fn registry(&self) -> &Weak<Registry> {
        match self {
            Self::One(member) => &member.registry,
            Self::Set(set) => &set.registry,
        }
    }

    pub fn check_belongs_to(&self, registry: &Registry) -> Result<(), Error> {
        let belongs = std::ptr::eq(self.registry().as_ptr(), registry);
        belongs
            .then_some(())
            .ok_or_else(|| Error::invalid("watch", &self.name(), "it belongs to another manager or cluster"))
    }

    pub fn name(&self) -> String {
        match self {
            Self::One(member) => member.kind().to_string(),
            Self::Set(set) => set.kinds.to_string(),
        }
    }

    /// Waits until the members are known, and each has had a first verdict.
    pub async fn first_verdict(&self) {
        if let Self::Set(set) = self {
            set.enumerated().await;
        }
        for member in self.members() {
            member.informer().views().wait_for(|view| view.had_verdict || view.stopped).await;
            // Waits until listeners have heard of the verdict. If they heard after the start, they would queue
            // every object a second time.
            member.informer().in_order(|_| ());
        }
    }

    /// Listens from now on.
    pub fn listen(&self, listener: Arc<SourceListener>) -> Subscription {
        match self {
            Self::One(member) => {
                let sender = member.clone();
                member.informer().listeners.add(Arc::new(move |event| listener(&sender, event)))
            }
            Self::Set(set) => set.listeners.add(listener),
        }
    }

    /// Wakes `notify` on every event.
    pub fn notify(&self, notify: &Arc<Notify>) -> Subscription {
        let notify = notify.clone();
        self.listen(Arc::new(move |_, _| notify.notify_one()))
    }

    /// Listens from now on, after a replay of what is there.
    pub fn join(&self, listener: Arc<SourceListener>) -> Subscription {
        let subscription = self.listen(listener.clone());
        for member in self.members() {
            member.informer().replay(&|event| listener(&member, event));
        }
        subscription
    }

    pub fn changes(self) -> impl Stream<Item = Availability> + Send + Unpin {
        let capacity = if matches!(self, Self::Set(_)) { BUFFERED_SET_CHANGES } else { BUFFERED_CHANGES };
        let shared = Arc::new((Mutex::new(VecDeque::new()), AtomicWaker::new()));
        let sender = shared.clone();
        let listener: Arc<SourceListener> = Arc::new(move |_, event| {
            if let Event::Availability { view, new_state: true, .. } = event
                && !view.stopped
            {
                let mut inbox = sender.0.lock();
                if inbox.len() >= capacity {
                    inbox.pop_front();
                }
                inbox.push_back(view.availability.clone());
                sender.1.wake();
            }
        });
        // Locked until the current states are in, so that no change gets ahead of them.
        let mut inbox = shared.0.lock();
        let subscription = self.listen(listener);
        inbox.extend(self.members().iter().map(|member| member.view().availability.clone()));
        drop(inbox);

        let stop = self.registry().upgrade().map(|registry| registry.tasks.token().cancelled_owned());
        let mut stopped = Box::pin(OptionFuture::from(stop));
        let changes = futures::stream::poll_fn(move |cx| {
            let _keep = (&subscription, &self);
            shared.1.register(cx.waker());
            let change = shared.0.lock().pop_front();
            if change.is_none() && stopped.as_mut().poll(cx).is_pending() {
                Poll::Pending
            } else {
                Poll::Ready(change)
            }
        });
        // A change that lands just as the stream is made is both a current state and an event.
        let mut last: Option<Availability> = None;
        changes.fuse().filter(move |now| {
            let before = last.replace(now.clone());
            std::future::ready(
                before.is_none_or(|before| before.kind() != now.kind() || before.differs_from(now)),
            )
        })
    }
}
