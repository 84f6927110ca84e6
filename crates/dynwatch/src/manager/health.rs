//! Whether the manager is healthy and ready, and whether it leads.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{core::Core, watch_status::Audience};
use crate::{
    Manager, State,
    cluster::{ErasedSource, Informer},
    controller::Role,
    values::error::Result,
};

/// Why a manager is not ready or not healthy; see [`Manager::check_ready`] and [`Manager::check_health`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct NotReady(Vec<String>);

impl Manager {
    /// Whether this replica may reconcile: it holds the Lease and that is not paused, or there is no election.
    pub fn is_leader(&self) -> bool {
        self.core().runtime.layers.authority.is_open()
    }

    /// What `/healthz` answers. An outage is no reason to fail: restarting the process would not help.
    ///
    /// # Errors
    /// If a task of dynwatch's has panicked and cannot start again, or has panicked five times with less than a
    /// minute between them. The second ends after a minute without a panic. Also while the API server has not accepted
    /// the credentials for 20 s, though they were renewed where that can be done.
    pub fn check_health(&self) -> Result<(), NotReady> {
        self.core().check_health()
    }

    /// What `/readyz` answers.
    ///
    /// # Errors
    /// If the manager is not running or not healthy, its first watches and sets have no verdict yet, a watch is
    /// forbidden, the Lease is forbidden or its namespace is missing, a primary or required kind is `Stale` or
    /// `Failing`, its [own CRD](Self::install_crd) is not established yet, API servers cannot call its webhooks, or a [check of yours](Self::add_ready_check)
    /// fails. An absent kind, a failing optional one, one that its own webhook converts, a watch that only passes have
    /// asked for, and being a standby are no reasons.
    pub fn check_ready(&self) -> Result<(), NotReady> {
        self.core().check_ready(Audience::Trusted)
    }
}

impl Core {
    pub fn check_health(&self) -> Result<(), NotReady> {
        let mut reasons = self.runtime.tasks.panics.unhealthy();
        reasons.extend(self.runtime.cluster.credentials.unhealthy());
        if reasons.is_empty() { Ok(()) } else { Err(NotReady(reasons)) }
    }

    pub fn check_ready(&self, audience: Audience) -> Result<(), NotReady> {
        if !self.runtime.tasks.is_running() || self.stopping.is_cancelled() {
            return Err(NotReady(vec!["the manager is not running".into()]));
        }
        self.check_health()?;
        let (controllers, informers) = (self.controllers(), self.runtime.cluster.registry.declared());
        let essential: Vec<u64> = controllers
            .iter()
            .flat_map(|controller| {
                ErasedSource::ids(controller.settings.with(&[Role::Primary, Role::Required]))
            })
            .collect();
        let unknown_sets: Vec<_> =
            self.sets().iter().filter_map(|set| set.check_enumerated().err()).collect();
        // Such a watch needs a conversion, and a Service sends those only to Pods that are ready.
        let converted = self.converted.lock().clone();
        let needs_us =
            |informer: &Informer| converted.iter().any(|kind| kind.is_named_by(&informer.identity.kind));
        let is_synced = unknown_sets.is_empty()
            && informers.iter().all(|informer| informer.view().had_verdict || needs_us(informer));
        let has_synced = self.has_synced.fetch_or(is_synced, Relaxed) || is_synced;
        let reason = |informer: &Arc<Informer>| {
            let view = informer.view();
            let matters = match view.state() {
                State::Forbidden => true,
                _ if needs_us(informer) => false,
                State::Stale | State::Failing => essential.contains(&informer.id()),
                _ => !has_synced && !view.had_verdict,
            };
            matters.then(|| match audience.sees_message(informer, view.state()) {
                true => view.availability.to_string(),
                false => format!("{} is {}", view.availability.kind(), view.state()),
            })
        };
        let mut reasons: Vec<String> = informers.iter().filter_map(reason).collect();
        reasons.extend(unknown_sets.iter().filter(|_| !has_synced).map(ToString::to_string));
        let fault = self.runtime.election.as_ref().and_then(|election| election.health.lock().fault.clone());
        reasons.extend(
            fault
                .filter(|fault| matches!(fault.code(), Some(403 | 404)))
                .map(|fault| format!("cannot hold the Lease: {fault}")),
        );
        #[cfg(feature = "crds")]
        reasons
            .extend(self.installations.all().iter().filter_map(|crd| crd.obstacle(self.webhook_host.get())));
        reasons.extend(self.additions.failed_checks(&self.runtime.tasks.panics));
        if reasons.is_empty() { Ok(()) } else { Err(NotReady(reasons)) }
    }
}
