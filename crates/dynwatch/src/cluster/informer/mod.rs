//! Keeps the cache of one watch in step with the server, as its kind comes and goes.
//!
//! The `registry` gives equal watches one informer. An informer has a `lane` per namespace, or one for all, each
//! with its own state and backoff. The `driver` is the task that runs those lanes. A lane's feed fills its store
//! through a `sink`, and a `switch` moves it to another version. Lanes publish a `View` for readers, and tell listeners
//! of each `event`. On request, objects go through `compression` first.

mod cause;
mod compression;
mod driver;
mod event;
mod lane;
mod listeners;
mod namespaces;
mod registry;
mod sink;
mod state_log;
mod switch;
mod view;

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicU64, Ordering},
};

use compression::Compression;
pub(crate) use event::{Event, Listener, Origin};
pub(crate) use listeners::{Listeners, Subscription};
pub use namespaces::NamespaceSet;
pub(crate) use namespaces::{NamespaceNames, Namespaces};
use parking_lot::Mutex;
pub(crate) use registry::{Identity, InformerGuard, InformerObserver, Registry};
use tokio::sync::Notify;
use view::News;
pub(crate) use view::{LaneView, View};

use crate::{
    base::{
        latest::{Follower, Latest},
        panics::Panics,
    },
    cluster::{
        cache::{Difference, Index, Store},
        server::{Delivery, Transport},
    },
};

/// What the metrics report.
#[derive(Default)]
pub(crate) struct Counters {
    pub starts: AtomicU64,
    pub relists: AtomicU64,
    /// From the latest start to ready.
    pub activation_micros: AtomicU64,
}

pub(crate) struct Informer {
    id: u64,
    pub identity: Identity,
    pub counters: Counters,
    pub panics: Arc<Panics>,
    pub transport: Arc<Transport>,
    /// For RBAC rules only.
    pub stated_plural: OnceLock<String>,
    pub listeners: Listeners<Listener>,
    view: Latest<Arc<View>>,
    /// Held while the view changes and listeners are told, so that they hear changes in order.
    publishing: Mutex<()>,
    indexes: Mutex<Vec<Weak<Index>>>,
    /// Some store may have objects that are still to be indexed.
    indexing_due: Notify,
    compression: Option<Compression>,
    /// The cause that an update gives has the paths of its fields.
    names_fields: bool,
}

impl Informer {
    fn new(identity: Identity, transport: Arc<Transport>, panics: Arc<Panics>, names_fields: bool) -> Self {
        let view = View::new(identity.kind.clone());
        Self {
            id: view.wait.watch,
            view: Latest::new(view.into()),
            compression: identity.selection.compress.then(Compression::new).flatten(),
            identity,
            transport,
            panics,
            names_fields,
            counters: Counters::default(),
            stated_plural: OnceLock::new(),
            listeners: Listeners::default(),
            publishing: Mutex::default(),
            indexes: Mutex::default(),
            indexing_due: Notify::new(),
        }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    pub fn views(&self) -> Follower<Arc<View>> {
        self.view.follow()
    }

    /// Objects that are cached already are indexed in the background.
    pub fn add_index(&self, index: &Arc<Index>) {
        let mut indexes = self.indexes.lock();
        indexes.retain(|known| known.strong_count() > 0);
        // Each lane adds the known ones to its next store.
        if indexes.iter().any(|known| std::ptr::eq(known.as_ptr(), &**index)) {
            return;
        }
        indexes.push(Arc::downgrade(index));
        drop(indexes);
        self.view().lanes.values().for_each(|lane| self.add_indexes_to(&lane.store));
    }

    fn add_indexes_to(&self, store: &Store) {
        let indexes = Vec::from_iter(self.indexes.lock().iter().filter_map(Weak::upgrade));
        for index in &indexes {
            store.add_index(index);
            self.indexing_due.notify_one();
        }
    }

    /// Works a little at a time, so that events and reads go on. It never ends.
    async fn keep_indexing(&self) {
        loop {
            self.indexing_due.notified().await;
            for lane in self.view().lanes.values() {
                while lane.store.index_some() {
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    /// Puts what a feed delivers in the form in which it is stored.
    fn pack<'a>(&self, delivery: Delivery<'a>) -> Delivery<'a> {
        match &self.compression {
            Some(compression) => compression.pack(delivery),
            None => delivery,
        }
    }

    /// It never ends.
    async fn keep_compressing(&self) {
        let Some(compression) = &self.compression else { return std::future::pending().await };
        let cached = || Vec::from_iter(self.view().lanes.values().flat_map(|lane| lane.store.delivered()));
        Box::pin(compression.keep_learning(cached)).await;
    }

    /// The size of the objects' JSON, after any compression.
    pub fn stored_bytes(&self) -> usize {
        let as_json = || self.view().lanes.values().map(|lane| lane.store.bytes()).sum();
        self.compression.as_ref().map_or_else(as_json, Compression::bytes)
    }

    /// Tells a new listener of every readable object.
    pub fn replay(&self, listener: &dyn Fn(&Event<'_>)) {
        for record in self.view().readable() {
            call(&self.panics, || {
                listener(&Event::Object { old: None, new: Some(&record), origin: Origin::Listed })
            });
        }
    }

    fn tell(&self, changes: impl IntoIterator<Item = Difference>, origin: Origin) {
        self.tell_to(&self.listeners.current(), changes, origin);
    }

    fn tell_to(
        &self,
        listeners: &[Arc<Listener>],
        changes: impl IntoIterator<Item = Difference>,
        origin: Origin,
    ) {
        for Difference { old, new } in changes {
            let retold = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| {
                old.api_version() != new.api_version() && old.resource_version() == new.resource_version()
            });
            let event = Event::Object {
                old: old.as_ref(),
                new: new.as_ref(),
                origin: if retold { Origin::Replayed } else { origin },
            };
            for listener in listeners {
                call(&self.panics, || listener(&event));
            }
        }
    }

    /// Changes the view. `edit` gives `None` if no lane's state has changed, and else whether some lane gives a new
    /// answer; see [`Event::Availability`].
    fn publish(&self, edit: impl FnOnce(&mut View) -> Option<bool>) {
        let _in_order = self.publishing.lock();
        let mut view = View::clone(&self.view());
        let lane_change = edit(&mut view);
        view.recount();
        let news = view.conclude(lane_change);
        self.view.set(view.into());
        self.announce(news);
    }

    /// Like [`Self::publish`], for one lane. The others are copied only if a reader holds the view just now.
    fn publish_lane(&self, namespace: &str, lane: LaneView, change: Option<bool>) {
        let (_in_order, mut news) = (self.publishing.lock(), None);
        self.view.edit(|view| {
            let view = Arc::make_mut(view);
            view.set_lane(namespace, lane);
            news = view.conclude(change);
        });
        self.announce(news);
    }

    fn announce(&self, news: Option<News>) {
        let (Some(News { new_answer, new_state }), view) = (news, self.view()) else { return };
        let event = Event::Availability { view: &view, new_answer, new_state };
        self.listeners.current().iter().for_each(|listener| call(&self.panics, || listener(&event)));
    }

    /// Reads the view once listeners have heard of it, and before they hear of the next.
    pub fn in_order(&self, read: impl FnOnce(&View)) {
        let _in_order = self.publishing.lock();
        read(&self.view());
    }

    /// Handles may outlive the manager; they must not go on saying `Ready`.
    fn mark_stopped(&self) {
        self.publish(|view| {
            view.stopped = true;
            Some(false)
        });
    }
}

/// Calls a listener. Users' callbacks are contained inside it, so a panic here is ours. The other listeners go on,
/// but this one has lost an event.
pub(crate) fn call(panics: &Panics, listener: impl FnOnce()) {
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(listener)).is_err() {
        panics.give_up("the handling of an event");
    }
}

impl Counters {
    fn count(counter: &AtomicU64) {
        counter.fetch_add(1, Ordering::Relaxed);
    }
}
