//! Wakes the keys that wait for a watch.

use std::sync::Arc;

use super::Dispatcher;
use crate::{
    cluster::{Event, Informer, InformerObserver},
    values::cause::Cause,
};

struct Forgets(Arc<Dispatcher>, u64);

impl Drop for Forgets {
    fn drop(&mut self) {
        self.0.forget_watch(self.1);
    }
}

impl Dispatcher {
    pub fn waking_parked(self: &Arc<Self>) -> InformerObserver {
        let dispatcher = self.clone();
        Box::new(move |informer: &Informer| {
            let waker = dispatcher.clone();
            let cluster = informer.transport.passport.as_ref().map(|passport| passport.name.clone());
            let listening = informer.listeners.add(Arc::new(move |event| {
                if let Event::Availability { view, .. } = event {
                    let cause = Cause::of_kind(view.availability.kind(), view.state());
                    waker.wake(view.wait, &cause.in_cluster(cluster.as_ref()));
                }
            }));
            Box::new((listening, Forgets(dispatcher.clone(), informer.id())))
        })
    }
}
