//! Renews credentials, and tells when that does not help.
//!
//! kube renews a token that says when it expires. A client certificate is part of the TLS settings, and so takes a new
//! wire. So does a token that is refused before its time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{Client, Config};
use parking_lot::{Mutex, RwLock};

use super::{Transport, Wire};
use crate::{
    base::{backoff::Backoff, clock, skips::Skipped, tasks::Tasks},
    values::error::with_causes,
};

/// A server that is starting may refuse good credentials for a moment.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

pub(crate) struct Credentials {
    /// `None` if building a wire from it again would give nothing new.
    config: Option<Config>,
    /// Users' clients send through it. Unlike the transport's, it outlasts the manager.
    client: RwLock<Client>,
    /// Since when each try has been refused.
    refused_since: Mutex<Option<Instant>>,
}

impl Credentials {
    /// `config` is what `client` was built from, if that is known.
    pub fn new(config: Option<Config>, client: Client) -> Self {
        let can_change = |config: &Config| {
            let auth = &config.auth_info;
            // A provider's refresh token may be good only once.
            auth.auth_provider.is_none()
                && (auth.exec.is_some() || auth.client_certificate.is_some() || auth.token_file.is_some())
        };
        Self { config: config.filter(can_change), client: client.into(), refused_since: Mutex::default() }
    }

    pub fn client(&self) -> Client {
        self.client.read().clone()
    }

    pub fn are_renewed(&self) -> bool {
        self.config.is_some()
    }

    /// Why the process should be restarted. Anyone can read that, so the cause is only in the log.
    pub fn unhealthy(&self) -> Option<String> {
        let since = (*self.refused_since.lock())?;
        (clock::since(since) >= PATIENCE).then(|| "the credentials no longer work; the log says why".into())
    }

    /// `None` if no expiry is known.
    fn time_left(&self) -> Option<Duration> {
        let expiry = (*self.client.read().valid_until())?;
        Some(expiry.duration_since(clock::timestamp()).try_into().unwrap_or_default())
    }

    pub fn start(self: &Arc<Self>, transport: Arc<Transport>, tasks: &Arc<Tasks>) {
        let (credentials, own_tasks) = (self.clone(), tasks.clone());
        tasks.supervise("the renewal of credentials", move || {
            credentials.clone().keep_fresh(transport.clone(), own_tasks.clone())
        });
    }

    async fn keep_fresh(self: Arc<Self>, transport: Arc<Transport>, tasks: Arc<Tasks>) {
        let mut pauses = Backoff::new(PAUSES.0, PAUSES.1);
        loop {
            let is_refused = self.refused_since.lock().is_some();
            let due = self.time_left().map(|left| clock::after(clock::now(), left / 2));
            let needs_renewal = is_refused
                || tokio::select! {
                    biased;
                    () = clock::sleep_until(due) => true,
                    // It may have come from an aggregated API, or from before the last renewal.
                    () = transport.unauthenticated.notified() => self.check(&transport).await.is_some(),
                };
            if needs_renewal {
                if let Err(why) = self.renew(&transport, &tasks).await {
                    tasks
                        .skips
                        .note(Skipped::Credentials, 1, || format!("cannot renew the credentials: {why}"));
                }
                let why = self.check(&transport).await;
                let line = || format!("the credentials do not work: {}", why.as_deref().unwrap_or_default());
                tasks.skips.note(Skipped::Credentials, usize::from(why.is_some()), line);
                let mut since = self.refused_since.lock();
                *since = why.map(|_| since.unwrap_or_else(clock::now));
                if since.is_none() && self.time_left() != Some(Duration::ZERO) {
                    pauses.reset();
                }
            }
            tokio::time::sleep(pauses.next()).await;
        }
    }

    /// Why the server does not know who we are. An outage is no such reason, unless the credentials have expired: a
    /// proxy may then refuse the handshake.
    async fn check(&self, transport: &Transport) -> Option<String> {
        // Everyone who is authenticated may read it, and nobody else.
        let fault = transport.fetch(Transport::get("/api", "application/json").ok()?).await.err()?;
        (fault.is_unauthenticated() || self.time_left() == Some(Duration::ZERO)).then(|| fault.to_string())
    }

    async fn renew(&self, transport: &Transport, tasks: &Arc<Tasks>) -> Result<(), String> {
        let Some(config) = self.config.clone() else { return Ok(()) };
        let (tasks, limit) = (tasks.clone(), transport.limits.request_timeout);
        // It runs the exec plugin.
        let building = tokio::task::spawn_blocking(move || Wire::new(config, &tasks));
        let built =
            tokio::time::timeout(limit, building).await.map_err(|_| format!("timed out after {limit:?}"))?;
        let wire = built.map_err(|_| "kube has panicked")?.map_err(|error| with_causes(&error))?;
        self.replace(transport, wire.into());
        Ok(())
    }

    pub fn replace(&self, transport: &Transport, wire: Arc<Wire>) {
        *self.client.write() = wire.client.clone();
        transport.replace(wire);
    }
}
