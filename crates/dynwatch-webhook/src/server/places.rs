//! Bounds the open connections. Waiting for a free place would let idle callers keep the API server out.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio_util::sync::CancellationToken;

/// Held by one connection.
#[derive(Default)]
pub(crate) struct Place {
    /// From a whole request to its answer.
    pub is_busy: AtomicBool,
    pub evicted: CancellationToken,
}

pub(super) struct Places {
    limit: usize,
    /// The oldest first.
    taken: Vec<Weak<Place>>,
}

impl Places {
    pub fn new(limit: usize) -> Self {
        Self { limit, taken: Vec::new() }
    }

    /// When all are taken, the oldest connection that is not busy loses its place. `None` if all are busy.
    pub fn take(&mut self, on_full: impl FnOnce()) -> Option<Arc<Place>> {
        self.taken.retain(|place| place.strong_count() > 0);
        if self.taken.len() >= self.limit {
            on_full();
            let is_idle =
                |place: &Weak<Place>| place.upgrade().is_none_or(|place| !place.is_busy.load(Relaxed));
            let oldest = self.taken.iter().position(is_idle)?;
            self.taken.remove(oldest).upgrade().inspect(|place| place.evicted.cancel());
        }
        let place = Arc::default();
        self.taken.push(Arc::downgrade(&place));
        Some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_idle_connection_gives_way_and_a_busy_one_never() {
        let (mut places, full) = (Places::new(3), std::cell::Cell::new(0));
        let mut take = || places.take(|| full.set(full.get() + 1));
        let [busy, older, newer] = [(); 3].map(|()| take().unwrap());
        busy.is_busy.store(true, Relaxed);
        let fourth = take().unwrap();
        assert_eq!([&busy, &older, &newer].map(|place| place.evicted.is_cancelled()), [false, true, false]);
        [&newer, &fourth]
            .map(|place| place.is_busy.swap(true, Relaxed))
            .into_iter()
            .for_each(|was| assert!(!was));
        assert!(take().is_none());
        drop(busy);
        assert!(take().is_some());
        assert_eq!(full.get(), 2);
    }
}
