//! Gathers the metrics of a manager's controllers, Lease and watches.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    core::Core,
    watch_status::{Audience, label},
};
use crate::{Manager, State, WatchStatus, base::scrape::Scrape, cluster::Informer};

impl Manager {
    /// All metrics, in Prometheus's text format, with those from [`Self::add_metrics`].
    ///
    #[doc = include_str!("../../reference/metrics.md")]
    pub fn metrics(&self) -> String {
        self.core().metrics()
    }
}

impl Core {
    pub fn metrics(&self) -> String {
        let (own, mut scrape) = (self.additions.metrics(&self.runtime.tasks), Scrape::default());
        self.additions.report(&mut scrape);
        for namesakes in self.all_controllers().chunk_by(|a, b| a.settings.name == b.settings.name) {
            crate::controller::report(&mut scrape, namesakes, &self.runtime.dispatcher);
        }
        self.runtime.fleet.report(&mut scrape);
        if let Some(election) = &self.runtime.election {
            let labels = [("name", election.name.as_str())];
            let is_paused = election.orders.read().is_paused;
            let leads = is_paused || self.runtime.layers.authority.is_open();
            scrape.gauge(
                "dynwatch_lease_paused",
                "1 on a leader whose Lease is paused.",
                &labels,
                is_paused.into(),
            );
            scrape.gauge(
                "leader_election_master_status",
                "1 on the leader, 0 on a standby.",
                &labels,
                leads.into(),
            );
            let slow = election.health.lock().slow_renewals;
            scrape.counter(
                "leader_election_slowpath_total",
                "Renewals that had to read the Lease first.",
                &labels,
                slow,
            );
        }
        self.runtime.cluster.registry.declared().iter().for_each(|informer| report(&mut scrape, informer));
        self.report_claimed(&mut scrape);
        self.runtime.cluster.transport.metrics.report(&mut scrape);
        self.runtime.tasks.panics.report(&mut scrape);
        self.runtime.tasks.skips.report(&mut scrape);
        scrape.into_text() + &own
    }

    /// Only in sum, since users' objects decide what these watches are called.
    fn report_claimed(&self, scrape: &mut Scrape) {
        let claimed =
            Vec::from_iter(self.watch_statuses(Audience::Anyone).into_iter().filter(WatchStatus::is_claimed));
        for state in State::ALL {
            let count = claimed.iter().filter(|watch| watch.state() == state).count();
            let help = "Watches that only passes have asked for.";
            scrape.gauge("dynwatch_claimed_watches", help, &[("state", &state.to_string())], count as f64);
        }
        let sum = |count: fn(&WatchStatus) -> usize| claimed.iter().map(count).sum::<usize>() as f64;
        scrape.gauge(
            "dynwatch_claimed_objects",
            "Objects that those watches hold.",
            &[],
            sum(WatchStatus::objects),
        );
        scrape.gauge("dynwatch_claimed_bytes", "The size of their JSON.", &[], sum(WatchStatus::bytes));
        let help = "Reads in a pass that had to ask the server.";
        scrape.counter("dynwatch_claim_fetches_total", help, &[], self.runtime.cluster.claimed.fetches());
    }
}

fn report(scrape: &mut Scrape, informer: &Informer) {
    let (name, view, counters) = (label(informer), informer.view(), &informer.counters);
    let watch = ("watch", name.as_str());
    for state in State::ALL {
        let labels = [("state", &*state.to_string()), watch];
        scrape.gauge(
            "dynwatch_watch_state",
            "1 for the state that a watch is in.",
            &labels,
            (state == view.state()).into(),
        );
    }
    let sum = |count: fn(&crate::cluster::Store) -> usize| {
        view.lanes.values().map(|lane| count(&lane.store)).sum::<usize>() as f64
    };
    let activation = counters.activation_micros.load(Relaxed) as f64 / 1e6;
    for (metric, help, value) in [
        ("dynwatch_watch_objects", "Objects cached.", sum(|store| store.len(None))),
        (
            "dynwatch_watch_bytes",
            "The size of their JSON, after any compression.",
            informer.stored_bytes() as f64,
        ),
        (
            "dynwatch_watch_decode_failures",
            "Cached objects that have failed to decode.",
            sum(|store| store.decode_failures()),
        ),
        (
            "dynwatch_watch_activation_seconds",
            "From finding the kind served to Ready, the last time.",
            activation,
        ),
    ] {
        scrape.gauge(metric, help, &[watch], value);
    }
    scrape.counter(
        "dynwatch_watch_starts_total",
        "Starts, one per installation and namespace.",
        &[watch],
        counters.starts.load(Relaxed),
    );
    scrape.counter(
        "dynwatch_watch_relists_total",
        "Lists after the first of an installation.",
        &[watch],
        counters.relists.load(Relaxed),
    );
}
