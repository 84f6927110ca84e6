//! Compresses an informer's objects, and keeps the dictionary fit for them.
//!
//! A list comes in the order of names, so its first page says little of the rest, and workloads change. So whenever
//! the compressed objects have grown by a quarter, a dictionary is learned from a sample of all. If that saves enough,
//! all are compressed again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::{
    cluster::server::Delivery,
    object::{Dictionary, Packer, Record},
};

/// Less growth than this could not pay for a dictionary.
const LEAST_GROWTH: usize = 512 << 10;
/// Bounds the time that learning takes.
const SAMPLED_BYTES: usize = 1 << 20;
/// A dictionary helps with the start of a large object only.
const LONGEST_SAMPLE: usize = 32 << 10;
const LARGEST_DICTIONARY: usize = 128 << 10;
/// A cache that is still filling is left alone for so many seconds, so that a long list is not learned many times.
const PATIENCE: usize = 30;
const REPACKED_AT_ONCE: usize = 128;

pub(super) struct Compression {
    packer: RwLock<Arc<Packer>>,
    /// The size of all frames at which to learn again.
    next_lesson: AtomicUsize,
    lesson_due: Notify,
}

impl Compression {
    pub fn new() -> Option<Self> {
        let packer = Arc::new(Packer { dictionary: Dictionary::empty()?, tally: Arc::default() });
        Some(Self { packer: packer.into(), next_lesson: LEAST_GROWTH.into(), lesson_due: Notify::new() })
    }

    /// The size of all compressed objects.
    pub fn bytes(&self) -> usize {
        self.packer.read().tally.load(Relaxed)
    }

    fn is_outgrown(&self) -> bool {
        self.bytes() >= self.next_lesson.load(Relaxed)
    }

    pub fn pack<'a>(&self, delivery: Delivery<'a>) -> Delivery<'a> {
        let packer = self.packer.read().clone();
        let packed = match delivery {
            Delivery::Page(records) => {
                Delivery::Page(records.into_iter().map(|record| record.packed(&packer)).collect())
            }
            Delivery::Changed(record) => Delivery::Changed(record.packed(&packer)),
            other => other,
        };
        if self.is_outgrown() {
            self.lesson_due.notify_one();
        }
        packed
    }

    /// It never ends.
    pub async fn keep_learning(&self, cached: impl Fn() -> Vec<Record>) {
        let mut has_learned = false;
        loop {
            while !self.is_outgrown() {
                self.lesson_due.notified().await;
            }
            if has_learned {
                self.settle().await;
            }
            has_learned |= self.learn(&cached).await;
            self.next_lesson.store(self.bytes() + LEAST_GROWTH.max(self.bytes() / 4), Relaxed);
        }
    }

    async fn settle(&self) {
        for _ in 0..PATIENCE {
            let before = self.bytes();
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.bytes() <= before + before / 64 {
                return;
            }
        }
    }

    /// False if the dictionary stays as it is.
    async fn learn(&self, cached: &impl Fn() -> Vec<Record>) -> bool {
        let (records, old) = (cached(), self.packer.read().clone());
        let learning = tokio::task::spawn_blocking(move || better_dictionary(&records));
        let dictionary = match learning.await {
            Ok(Some(dictionary)) => dictionary,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Ok(None) | Err(_) => return false,
        };
        let packer = Arc::new(Packer { dictionary, tally: old.tally.clone() });
        *self.packer.write() = packer.clone();
        for records in cached().chunks(REPACKED_AT_ONCE) {
            records.iter().for_each(|record| record.repack(&packer));
            tokio::task::yield_now().await;
        }
        true
    }
}

/// One that would save a tenth of what the records take now, and its own size too.
fn better_dictionary(records: &[Record]) -> Option<Dictionary> {
    let total: usize = records.iter().map(|record| record.json_len().min(LONGEST_SAMPLE)).sum();
    // At most every other one, so that it can be tried on objects which it has not seen.
    let stride = total.div_ceil(SAMPLED_BYTES).max(2);
    let samples = Vec::from_iter(records.iter().step_by(stride).map(|record| {
        let json = record.json();
        json.as_bytes()[..json.len().min(LONGEST_SAMPLE)].to_vec()
    }));
    let samples = Vec::from_iter(samples.iter().map(Vec::as_slice));
    let dictionary = Dictionary::learn(&samples, (total / 128).clamp(4 << 10, LARGEST_DICTIONARY))?;

    let (mut before, mut after) = (0, 0);
    for record in records.iter().skip(1).step_by(stride) {
        before += record.stored_len() * stride;
        after += dictionary.compress(&record.json())?.len() * stride;
    }
    (after + dictionary.bytes() < before - before / 10).then_some(dictionary)
}

#[cfg(all(test, feature = "compress"))]
mod tests {
    use parking_lot::Mutex;
    use serde_json::json;

    use super::*;
    use crate::{object::hash, testing::record};

    /// Objects of one family share a long text, which only a dictionary that has seen the family knows.
    fn member(family: u32, number: u32) -> Record {
        let shared = String::from_iter((0..60).map(|word| format!("{:x} ", hash(&(family, word)))));
        let owner =
            json!({"apiVersion": "a.b/v1", "kind": "K", "name": "o\"wner", "uid": "u", "controller": true});
        let metadata = json!({"name": format!("é-{number}"), "labels": {"a": "b"}, "ownerReferences": [owner], "finalizers": ["f"]});
        record(&json!({"metadata": metadata, "spec": shared}))
    }

    #[tokio::test(start_paused = true)]
    async fn the_dictionary_follows_the_objects_and_none_of_them_changes() {
        let (compression, cache) = (Compression::new().unwrap(), Mutex::new(Vec::new()));
        let fill = async {
            for family in 0..3 {
                let page = Delivery::Page(Vec::from_iter((0..1500).map(|number| member(family, number))));
                let Delivery::Page(packed) = compression.pack(page) else { panic!() };
                cache.lock().extend(packed);
                assert!(compression.bytes() > 1500 * 500, "nothing is known of a new family");
                // The paused clock stands still while a lesson is under way.
                tokio::time::sleep(Duration::from_secs(60)).await;
                assert!(compression.bytes() < cache.lock().len() * 100, "{}", compression.bytes());
            }
        };
        tokio::select! {
            () = compression.keep_learning(|| cache.lock().clone()) => {}
            () = fill => {}
        }
        for (position, packed) in (0..).zip(cache.lock().drain(..)) {
            let plain = member(position / 1500, position % 1500);
            let facts = |of: &Record| (of.json().into_owned(), of.key(), of.labels(), of.finalizers());
            assert!(facts(&packed) == facts(&plain) && packed.owners().eq(plain.owners()));
        }
        assert_eq!(compression.bytes(), 0);
    }
}
