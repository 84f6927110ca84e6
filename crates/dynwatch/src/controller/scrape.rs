//! Gathers the metrics of a controller. One that runs in each cluster is there many times, and is reported in sum.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::ControllerState;
use crate::{
    base::{clock, scrape::Scrape},
    guards::Guard,
    schedule::{Dispatcher, QueueStats},
};

/// Each is a series of its own, so their number is limited.
const REPORTED_FIGHTS: usize = 100;

/// The counts of a controller's removed clusters, without which its counters would fall.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    adds: u64,
    retries: u64,
    pruned: [u64; 2],
}

impl Totals {
    fn add(&mut self, controller: &ControllerState, queue: &QueueStats) {
        self.adds += queue.adds;
        self.retries += queue.retries;
        for (sum, count) in self.pruned.iter_mut().zip(&controller.setup.guards.pruned) {
            *sum += count.load(Relaxed);
        }
    }
}

impl ControllerState {
    /// Before it is removed.
    pub fn retire(&self, dispatcher: &Dispatcher) {
        self.metrics.retired.lock().add(self, &dispatcher.stats(self.id));
    }
}

/// `all` have one name.
pub(crate) fn report(scrape: &mut Scrape, all: &[Arc<ControllerState>], dispatcher: &Dispatcher) {
    let Some(first) = all.first() else { return };
    let name = first.settings.name.as_str();
    let mut totals = *first.metrics.retired.lock();
    let mut sum = QueueStats::default();
    for controller in all {
        let queue = dispatcher.stats(controller.id);
        totals.add(controller, &queue);
        sum.depth = [0, 1].map(|priority| sum.depth[priority] + queue.depth[priority]);
        sum.running_for.extend(queue.running_for);
    }
    let queue = QueueStats { adds: totals.adds, retries: totals.retries, ..sum };
    first.metrics.report(scrape, name, first.settings.concurrency.saturating_mul(all.len()), &queue);

    let controller = ("controller", name);
    let count = |count: &dyn Fn(&ControllerState) -> usize| {
        all.iter().map(|controller| count(controller)).sum::<usize>() as f64
    };
    let waiting = Vec::from_iter(all.iter().flat_map(|controller| controller.waiting()));
    for guard in Guard::ALL {
        let held: usize = waiting.iter().map(|(_, waiting)| waiting.count(guard)).sum();
        let help = "Children whose deletion or new Pod template a guard holds back.";
        scrape.gauge("dynwatch_held", help, &[controller, ("guard", guard.word())], held as f64);
    }
    for (asked, total) in ["false", "true"].into_iter().zip(totals.pruned) {
        let help = "Children pruned, by whether an edit or a kind that came or went had asked for it.";
        scrape.counter("dynwatch_pruned_total", help, &[("asked", asked), controller], total);
    }
    if first.settings.guards.is_pausable {
        let paused = count(&|controller| {
            controller.memories.scan_guards(|_, memory| memory.is_paused.then_some(())).len()
        });
        scrape.gauge("dynwatch_paused_objects", "Objects whose passes are paused.", &[controller], paused);
    }
    report_fights(scrape, name, all);
    let help = "Reads and kinds of children that a controller's objects are woken for.";
    scrape.gauge(
        "dynwatch_claims",
        help,
        &[controller],
        count(&|controller| controller.setup.reader.claims()),
    );
    let help = "Objects that a controller remembers something of between passes.";
    scrape.gauge(
        "dynwatch_remembered_objects",
        help,
        &[controller],
        count(&|controller| controller.memories.len()),
    );
}

/// Anyone can read the metrics, so no label names an object.
fn report_fights(scrape: &mut Scrape, name: &str, all: &[Arc<ControllerState>]) {
    let mut fights = BTreeMap::<_, BTreeSet<_>>::new();
    for controller in all {
        for fight in controller.memories.fights(clock::now()) {
            let manager = fight.manager_without_names();
            fights.entry([fight.field, fight.kind, manager]).or_default().insert((controller.id, fight.key));
        }
    }
    for ([field, kind, manager], objects) in fights.iter().take(REPORTED_FIGHTS) {
        let labels = [("controller", name), ("field", field), ("kind", kind), ("manager", manager)];
        let help = "Objects whose writes are slowed because this field keeps changing.";
        scrape.gauge("dynwatch_write_loop", help, &labels, objects.len() as f64);
    }
}
