//! Wakes the owners that guards have held when their turn comes.

use std::time::Duration;

use futures::future::OptionFuture;

use super::state::ControllerState;
use crate::{
    cluster::Work,
    guards::{GuardMemory, Waiting},
    pass::PassSetup,
    values::cause::CauseType,
};

const TASK: &str = "a controller's guards";
/// Between reviews while some owner waits for its turn. A burst of new holds also ends with so long a quiet.
const TICK: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(10);

impl ControllerState {
    pub(super) async fn oversee(&self) {
        let mut restarts = self.panics.restarts(TASK);
        while restarts.panicked(self.review_holds()).await {
            restarts.pause().await;
        }
    }

    /// Nothing on a standby, whose holds are from an earlier term.
    pub(super) fn waiting(&self) -> Vec<(Work, Waiting)> {
        let is_paused =
            self.setup.guards.election.as_ref().is_some_and(|election| election.orders.read().is_paused);
        if !self.setup.layers.authority.is_open() && !is_paused {
            return Vec::new();
        }
        self.memories.scan_guards(|work, memory| memory.waiting().map(|waiting| (work.clone(), waiting)))
    }

    async fn review_holds(&self) {
        let PassSetup { guards, reader, author, .. } = &*self.setup;
        let mut orders = guards.election.as_ref().map(|election| election.orders.follow());
        loop {
            orders.iter_mut().for_each(|orders| drop(orders.take()));
            let (due, is_timed) = guards.review(reader, author, self.waiting());
            for work in due {
                self.memories.with_guards(&work, GuardMemory::note_woken);
                reader.wake(&work, &CauseType::Guard.into());
            }
            tokio::select! {
                biased;
                // So that one command in the log covers the whole burst.
                () = guards.more_is_held.notified() => {
                    let burst = async { while tokio::time::timeout(TICK, guards.more_is_held.notified()).await.is_ok() {} };
                    let _ = tokio::time::timeout(LONGEST_BURST, burst).await;
                }
                Some(()) = OptionFuture::from(orders.as_ref().map(|orders| orders.changed())) => {}
                () = tokio::time::sleep(TICK), if is_timed => {}
            }
        }
    }
}
