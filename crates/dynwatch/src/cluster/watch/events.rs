//! A watch as a stream. It keeps the last state of each object that its reader has yet to get, so a slow reader costs no
//! more than the cache does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    task::Poll,
};

use futures::{Stream, StreamExt, future::OptionFuture, task::AtomicWaker};
use parking_lot::Mutex;

use super::Handle;
use crate::{
    Availability, Entry, Key, State,
    base::random::HashMap,
    cluster::informer::{Event, View},
    object::Record,
};

/// An item of [`Handle::events`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum WatchEvent<K> {
    /// The object is new to the reader, or has changed. It may be a namesake of the one before.
    Present(Entry<K>),
    /// An object that was present has been deleted or has left the watch, or its kind has gone.
    Gone(Key),
    /// The watch is in this state. `Ready` and `Absent` come after the objects that had come or gone by then.
    State(Availability),
}

enum News {
    Object(Key, Option<Record>),
    State(Availability),
}

/// No I/O and no clock.
#[derive(Default)]
struct Unread {
    /// Oldest first. Each object is here at most once, and so is the state.
    news: BTreeMap<u64, News>,
    /// Of the news about each object, or with `None` about the state.
    numbers: HashMap<Option<Key>, u64>,
    count: u64,
    /// What the reader takes to be present.
    given: HashMap<Key, Record>,
    is_readable: bool,
}

impl Unread {
    /// An object keeps its place, so that one which keeps changing is still read.
    fn note_object(&mut self, key: Key, now: Option<&Record>) {
        let subject = Some(key.clone());
        if self.given.get(&key).map(Record::address) == now.map(Record::address) {
            return self.withdraw(&subject);
        }
        self.count += 1;
        let number = *self.numbers.entry(subject).or_insert(self.count);
        self.news.insert(number, News::Object(key, now.cloned()));
    }

    /// A watch tells of the objects of a list after the state, and a reader must have them first.
    fn note_state(&mut self, view: &View) {
        let is_readable = view.state().is_readable();
        if is_readable && !self.is_readable {
            self.note_all(view);
        }
        // A reader that has joined just as the kind went would hear of no removal.
        if view.state() == State::Absent {
            let known = self.given.keys().chain(self.numbers.keys().flatten());
            BTreeSet::from_iter(known.cloned()).into_iter().for_each(|key| self.note_object(key, None));
        }
        self.is_readable = is_readable;
        self.withdraw(&None);
        self.count += 1;
        self.numbers.insert(None, self.count);
        self.news.insert(self.count, News::State(view.availability.clone()));
    }

    fn note_all(&mut self, view: &View) {
        for record in view.readable_stores().flat_map(|store| store.delivered()) {
            self.note_object(record.key(), Some(&record));
        }
    }

    fn withdraw(&mut self, subject: &Option<Key>) {
        if let Some(number) = self.numbers.remove(subject) {
            self.news.remove(&number);
        }
    }

    fn take(&mut self) -> Option<News> {
        let (_, news) = self.news.pop_first()?;
        let subject = match &news {
            News::Object(key, now) => {
                match now {
                    Some(record) => self.given.insert(key.clone(), record.clone()),
                    None => self.given.remove(key),
                };
                Some(key.clone())
            }
            News::State(_) => None,
        };
        self.numbers.remove(&subject);
        Some(news)
    }
}

impl<K> Handle<K> {
    /// Every object and the state, and then each change of either, until the manager stops. It needs no controller, runs on
    /// standbys too, and keeps the watch running.
    ///
    /// A reader that falls behind gets only the last state of each object and of the watch, and never holds the watch up.
    ///
    /// ```
    /// # use std::collections::BTreeMap;
    /// # use dynwatch::{Handle, WatchEvent};
    /// # use futures::StreamExt;
    /// # use k8s_openapi::api::core::v1::Pod;
    /// # async fn index(pods: Handle<Pod>) {
    /// let mut labels = BTreeMap::new();
    /// let mut events = pods.events();
    /// while let Some(event) = events.next().await {
    ///     match event {
    ///         WatchEvent::Present(pod) => drop(labels.insert(pod.key(), pod.labels())),
    ///         WatchEvent::Gone(key) => drop(labels.remove(&key)),
    ///         _ => {}
    ///     }
    /// }
    /// # }
    /// ```
    pub fn events(&self) -> impl Stream<Item = WatchEvent<K>> + Send + Unpin + 'static + use<K>
    where
        K: 'static,
    {
        let handle = self.erased.clone();
        let shared = Arc::new((Mutex::new(Unread::default()), AtomicWaker::new()));
        let sender = shared.clone();
        // Locked until what is there now is in, so that no change gets ahead of that.
        let mut unread = shared.0.lock();
        let subscription = handle.informer().listeners.add(Arc::new(move |event| {
            match *event {
                Event::Object { old, new, .. } => {
                    new.or(old).into_iter().for_each(|object| sender.0.lock().note_object(object.key(), new))
                }
                Event::Availability { view, new_state: true, .. } if !view.stopped => {
                    sender.0.lock().note_state(view)
                }
                Event::Availability { .. } => return,
            }
            sender.1.wake();
        }));
        let view = handle.view();
        // Some namespaces may be readable though the whole is not.
        if !view.state().is_readable() {
            unread.note_all(&view);
        }
        unread.note_state(&view);
        drop(unread);

        let stop = handle.registry.upgrade().map(|registry| registry.tasks.token().cancelled_owned());
        let mut stopped = Box::pin(OptionFuture::from(stop));
        let events = futures::stream::poll_fn(move |cx| {
            let _keep = &subscription;
            shared.1.register(cx.waker());
            Poll::Ready(Some(match shared.0.lock().take() {
                Some(News::Object(_, Some(record))) => {
                    WatchEvent::Present(Entry::new(record, handle.reading.keep_decoded))
                }
                Some(News::Object(key, None)) => WatchEvent::Gone(key),
                Some(News::State(availability)) => WatchEvent::State(availability),
                None => return stopped.as_mut().poll(cx).map(|_| None),
            }))
        });
        events.fuse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, widget};

    fn read(unread: &mut Unread, mirror: &mut BTreeMap<Key, u64>) -> bool {
        match unread.take() {
            Some(News::Object(key, Some(record))) => {
                assert!(mirror.insert(key, record.version_number()) < Some(record.version_number()))
            }
            Some(News::Object(key, None)) => {
                assert!(mirror.remove(&key).is_some(), "{key} was never present")
            }
            _ => return false,
        }
        true
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_reader_at_any_pace_ends_with_the_cache_and_costs_no_more(steps in prop::collection::vec((0..4u8, 0..12u8), 0..200)) {
            let mut unread = Unread::default();
            let mut cache = BTreeMap::new();
            let mut mirror = BTreeMap::new();
            let steps: Vec<(u8, u8)> = steps;
            for (version, (step, name)) in (1..).zip(steps) {
                let record = widget(&name.to_string(), "uid", version);
                match step {
                    0 => _ = read(&mut unread, &mut mirror),
                    1 => {
                        cache.remove(&record.key());
                        unread.note_object(record.key(), None);
                    }
                    _ => {
                        cache.insert(record.key(), version);
                        unread.note_object(record.key(), Some(&record));
                    }
                }
                let mut waiting = unread.numbers.keys().flatten();
                prop_assert!(waiting.all(|key| cache.contains_key(key) || mirror.contains_key(key)));
                prop_assert_eq!(unread.news.len(), unread.numbers.len());
            }
            while read(&mut unread, &mut mirror) {}
            prop_assert_eq!(mirror, cache);
        }
    }
}
