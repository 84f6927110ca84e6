//! Values that last while someone uses them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// The value under `key`, unless it has been dropped. Then `make` gives the next.
pub(crate) fn shared<K: Ord, T>(
    all: &Mutex<BTreeMap<K, Weak<T>>>,
    key: K,
    make: impl FnOnce() -> T,
) -> Arc<T> {
    let mut all = all.lock();
    all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        let new = Arc::new(make());
        all.retain(|_, known| known.strong_count() > 0);
        all.insert(key, Arc::downgrade(&new));
        new
    })
}
