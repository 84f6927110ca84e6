//! Whether the manager is ready, and whether it leads.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Core, Manager};
use crate::{State, controller::Role, informer::Informer, watch::Group};

/// Why a manager is not ready; see [`Manager::check_ready`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct NotReady(Vec<String>);

impl Manager {
    /// Whether this replica may reconcile: it holds the Lease, or there is no election.
    pub fn is_leader(&self) -> bool {
        self.core().runtime.gate.is_open()
    }

    /// What `/readyz` answers.
    ///
    /// # Errors
    /// If the manager is not running, its first watches and sets have no verdict yet, a watch is forbidden,
    /// the Lease is forbidden or its namespace is missing, or a primary or required kind is `Stale` or `Failing`.
    /// An absent kind, a failing optional one, and being a standby are no reasons.
    pub fn check_ready(&self) -> Result<(), NotReady> {
        self.core().check_ready()
    }
}

impl Core {
    pub fn check_ready(&self) -> Result<(), NotReady> {
        if !self.runtime.registry.tasks.is_running() || self.stopping.is_cancelled() {
            return Err(NotReady(vec!["the manager is not running".into()]));
        }
        let (stations, informers) = (self.stations(), self.runtime.registry.informers());
        let essential: Vec<u64> = stations
            .iter()
            .flat_map(|station| Group::ids(station.settings.with(&[Role::Primary, Role::Required])))
            .collect();
        let unknown_sets: Vec<_> =
            self.sets().iter().filter_map(|set| set.check_enumerated().err()).collect();
        let is_synced =
            unknown_sets.is_empty() && informers.iter().all(|informer| informer.view().had_verdict);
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
        reasons.extend(unknown_sets.iter().filter(|_| !has_synced).map(ToString::to_string));
        let fault = self.election.as_ref().and_then(|election| election.trouble.lock().fault.clone());
        reasons.extend(
            fault
                .filter(|fault| matches!(fault.code(), Some(403 | 404)))
                .map(|fault| format!("cannot hold the Lease: {fault}")),
        );
        if reasons.is_empty() { Ok(()) } else { Err(NotReady(reasons)) }
    }
}
