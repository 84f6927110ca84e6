//! Health, metrics and the state of each watch, as plain values.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use serde::Serialize;

use super::{Core, Manager};
use crate::{
    State,
    controller::{Role, Station},
    informer::{Informer, Namespaces},
    metrics::Scrape,
    watch::Group,
};

/// One watch, as [`Manager::watches`] and `/debug/watches` show it. It holds no object's contents.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WatchStatus {
    /// The kind, followed by any selectors and namespaces. It is unique in the manager, and is the `watch`
    /// label of the metrics.
    pub watch: String,
    /// The state.
    pub state: State,
    /// As [`Availability::message`](crate::Availability::message).
    pub message: String,
    /// The version being watched.
    pub version: Option<String>,
    /// How many objects are cached.
    pub objects: usize,
    /// The size of their JSON.
    pub bytes: usize,
    /// The names of the controllers that have declared it.
    pub users: Vec<String>,
}

/// Why a manager is not ready; see [`Manager::check_ready`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct NotReady(Vec<String>);

impl Manager {
    /// Whether this replica may reconcile: it holds the Lease, or there is no election.
    pub fn is_leader(&self) -> bool {
        self.core().runtime.gate.is_open()
    }

    /// Each watch, oldest first.
    pub fn watches(&self) -> Vec<WatchStatus> {
        self.core().watches()
    }

    /// What `/readyz` answers.
    ///
    /// # Errors
    /// If the manager is not running, its first watches have no verdict yet, a watch or the Lease is
    /// forbidden, or a primary or required kind is `Stale` or `Failing`. An absent kind, a failing optional
    /// one, and being a standby are no reasons.
    pub fn check_ready(&self) -> Result<(), NotReady> {
        self.core().check_ready()
    }

    /// All metrics, in Prometheus's text format. It can be appended to your own.
    pub fn metrics(&self) -> String {
        self.core().metrics()
    }
}

fn label(informer: &Informer) -> String {
    let (identity, selection) = (&informer.identity, &informer.identity.selection);
    let namespaces = match &identity.namespaces {
        Namespaces::All => String::new(),
        Namespaces::Fixed(names) => Vec::from_iter(names.iter().cloned()).join(","),
        Namespaces::Set(set) => format!("set-{}", set.number()),
    };
    let only = if selection.metadata_only { "metadata" } else { "" };
    let parts = [
        ("labels", selection.labels.to_string()),
        ("fields", selection.fields.to_string()),
        ("namespaces", namespaces),
        ("only", only.into()),
    ];
    parts
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .fold(identity.kind.to_string(), |label, (name, value)| format!("{label} {name}={value}"))
}

/// The ids of the watches that a controller uses in one of `roles`, or in any.
fn used_by(station: &Station, roles: Option<&[Role]>) -> Vec<u64> {
    let groups =
        station.settings.uses.iter().filter(|(role, _)| roles.is_none_or(|roles| roles.contains(role)));
    groups.flat_map(|(_, group)| Group::members(group)).map(|member| member.id()).collect()
}

impl Core {
    pub fn watches(&self) -> Vec<WatchStatus> {
        let stations: Vec<_> =
            self.stations().into_iter().map(|station| (used_by(&station, None), station)).collect();
        let status = |informer: Arc<Informer>| {
            let (view, users) =
                (informer.view(), stations.iter().filter(|(used, _)| used.contains(&informer.id())));
            WatchStatus {
                watch: label(&informer),
                state: view.state(),
                message: view.availability.message().into(),
                version: view.availability.version().map(Into::into),
                objects: view.lanes.values().map(|lane| lane.store.len(None)).sum(),
                bytes: view.lanes.values().map(|lane| lane.store.bytes()).sum(),
                users: users.map(|(_, station)| station.settings.name.clone()).collect(),
            }
        };
        self.runtime.registry.informers().into_iter().map(status).collect()
    }

    pub fn check_ready(&self) -> Result<(), NotReady> {
        if !self.runtime.registry.tasks.is_running() || self.stopping.is_cancelled() {
            return Err(NotReady(vec!["the manager is not running".into()]));
        }
        let (stations, informers) = (self.stations(), self.runtime.registry.informers());
        let essential: Vec<u64> = stations
            .iter()
            .flat_map(|station| used_by(station, Some(&[Role::Primary, Role::Required])))
            .collect();
        let is_synced = informers.iter().all(|informer| informer.view().had_verdict);
        let has_synced = self.has_synced.fetch_or(is_synced, Relaxed) || is_synced;
        let reason = |informer: &Arc<Informer>| {
            let view = informer.view();
            let matters = match view.state() {
                State::Forbidden => true,
                State::Stale | State::Failing => essential.contains(&informer.id()),
                _ => !has_synced && !view.had_verdict,
            };
            matters.then(|| view.availability.to_string())
        };
        let mut reasons: Vec<String> = informers.iter().filter_map(reason).collect();
        let fault = self.election.as_ref().and_then(|election| election.trouble.lock().fault.clone());
        reasons.extend(
            fault
                .filter(|fault| matches!(fault.code(), Some(403 | 404)))
                .map(|fault| format!("cannot hold the Lease: {fault}")),
        );
        if reasons.is_empty() { Ok(()) } else { Err(NotReady(reasons)) }
    }

    pub fn metrics(&self) -> String {
        let mut scrape = Scrape::default();
        for station in self.stations() {
            let (settings, queue) = (&station.settings, self.runtime.dispatcher.stats(station.lane));
            station.metrics.report(&mut scrape, &settings.name, settings.lane.concurrency, &queue);
        }
        if let Some(election) = &self.election {
            let (labels, leads) = ([("name", election.name.as_str())], self.runtime.gate.is_open());
            scrape.gauge(
                "leader_election_master_status",
                "1 on the leader, 0 on a standby.",
                &labels,
                leads.into(),
            );
            let slow = election.trouble.lock().slow_renewals;
            scrape.counter(
                "leader_election_slowpath_total",
                "Renewals that had to read the Lease first.",
                &labels,
                slow,
            );
        }
        self.runtime.registry.informers().iter().for_each(|informer| report(&mut scrape, informer));
        scrape.into_text()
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
    let sum = |count: fn(&crate::cache::Store) -> usize| {
        view.lanes.values().map(|lane| count(&lane.store)).sum::<usize>() as f64
    };
    let activation = counters.activation_micros.load(Relaxed) as f64 / 1e6;
    for (metric, help, value) in [
        ("dynwatch_watch_objects", "Objects cached.", sum(|store| store.len(None))),
        ("dynwatch_watch_bytes", "The size of their JSON.", sum(|store| store.bytes())),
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
