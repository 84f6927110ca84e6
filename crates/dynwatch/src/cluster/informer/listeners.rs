//! Callbacks that are called in place, so that no event waits in a buffer.

use std::sync::Arc;

use parking_lot::RwLock;

type ListenerList<F> = Arc<Vec<Arc<F>>>;

pub(crate) struct Listeners<F: ?Sized>(Arc<RwLock<ListenerList<F>>>);

impl<F: ?Sized> Default for Listeners<F> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<F: ?Sized + Send + Sync + 'static> Listeners<F> {
    pub fn add(&self, listener: Arc<F>) -> Subscription {
        Arc::make_mut(&mut self.0.write()).push(listener.clone());
        let list = self.0.clone();
        Subscription(Some(Box::new(move || {
            Arc::make_mut(&mut list.write()).retain(|other| !Arc::ptr_eq(other, &listener));
        })))
    }

    /// No lock is held while they are called.
    pub fn current(&self) -> ListenerList<F> {
        self.0.read().clone()
    }
}

/// Removes a listener when dropped.
#[must_use]
pub(crate) struct Subscription(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(remove) = self.0.take() {
            remove();
        }
    }
}
