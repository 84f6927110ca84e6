//! A shared value whose changes can be waited for.
//!
//! tokio's `watch` does the same, but wakes its receivers in an order that no seed can repeat.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::Notify;

#[derive(Default)]
struct LatestState<T> {
    value: RwLock<T>,
    changes: AtomicU64,
    changed: Notify,
}

#[derive(Default)]
pub struct Latest<T>(Arc<LatestState<T>>);

impl<T> Latest<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(LatestState { value: value.into(), changes: 0.into(), changed: Notify::new() }))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.value.read()
    }

    pub fn set(&self, mut value: T) {
        self.edit(|current| std::mem::swap(current, &mut value));
    }

    pub fn edit(&self, edit: impl FnOnce(&mut T)) {
        self.edit_if(|value| {
            edit(value);
            true
        });
    }

    /// `edit` tells whether it has changed the value. If not, nobody is woken.
    pub fn edit_if(&self, edit: impl FnOnce(&mut T) -> bool) {
        let mut value = self.0.value.write();
        if edit(&mut value) {
            self.0.changes.fetch_add(1, SeqCst);
            drop(value);
            self.0.changed.notify_waiters();
        }
    }

    /// The value as it is now counts as a change that the follower has not seen.
    pub fn follow(&self) -> Follower<T> {
        Follower { latest: self.clone(), seen: None }
    }
}

impl<T> Clone for Latest<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub struct Follower<T> {
    latest: Latest<T>,
    seen: Option<u64>,
}

impl<T> Follower<T> {
    /// Reads the value, and marks it as seen.
    pub fn take(&mut self) -> RwLockReadGuard<'_, T> {
        let value = self.latest.read();
        self.seen = Some(self.latest.0.changes.load(SeqCst));
        value
    }

    /// Reads the value without marking it as seen.
    pub fn peek(&self) -> RwLockReadGuard<'_, T> {
        self.latest.read()
    }

    /// Waits until there is a change that [`Self::take`] has not seen.
    pub async fn changed(&self) {
        // Made before the check, so that a change in between is not missed.
        let notified = self.latest.0.changed.notified();
        if self.seen == Some(self.latest.0.changes.load(SeqCst)) {
            notified.await;
        }
    }

    pub async fn wait_for(mut self, holds: impl Fn(&T) -> bool) {
        while !holds(&self.take()) {
            self.changed().await;
        }
    }
}
