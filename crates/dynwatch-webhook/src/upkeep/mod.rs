//! Keeps the cluster's side of the webhooks right: the CAs in their `secret`, and each `target` that calls us.
//!
//! Every replica runs it, since a standby must answer too. Each write names the version that it was decided on. The
//! targets are read before the Secret, so no replica can put an older bundle over a newer one.

mod secret;
mod target;

use std::{any::Any, sync::Arc, time::Duration};

use dynwatch::{
    __private::{Backoff, Host, is_conflict},
    Error, Failure,
};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use self::target::{Registering, Wish, Write};
pub(crate) use self::{
    secret::SharedSecret,
    target::{Duty, Target},
};
use crate::{
    address::Endpoint,
    certificates::{Authority, Files, Identity},
    metrics::Metrics,
};

/// Between passes that fail or write, so that a fight over a `caBundle` is slow.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(2));
/// After this long without either, the backoff starts afresh.
const CALM: Duration = Duration::from_secs(10);
/// The wall clock may jump, and a watch may be forbidden.
const LONGEST_REST: Duration = Duration::from_secs(600);

pub(crate) struct Upkeep {
    pub host: Host,
    pub endpoint: Endpoint,
    pub identity: Arc<Identity>,
    pub metrics: Metrics,
    /// Either this or `files`.
    pub secret: Option<SharedSecret>,
    pub files: Option<Files>,
    pub ca_from_file: Mutex<Option<String>>,
    pub targets: Vec<Target>,
    pub changed: Arc<Notify>,
    pub _watches: Vec<Box<dyn Any + Send + Sync>>,
}

enum After {
    Repeat,
    /// Unless something changes first.
    Rest(Duration),
}

/// False for a conflict, which the next pass resolves.
fn wrote(answer: Result<(), Error>) -> Result<bool, Error> {
    answer.map(|()| true).or_else(|error| if is_conflict(&error) { Ok(false) } else { Err(error) })
}

#[derive(Default)]
struct Memory {
    term: Option<CancellationToken>,
    has_registered: bool,
    signer: Option<Authority>,
}

impl Upkeep {
    pub async fn run(self: Arc<Self>) {
        let Some(files) = &self.files else { return self.keep_up().await };
        let on_ca = |ca: String| {
            *self.ca_from_file.lock() = Some(ca);
            self.changed.notify_one();
        };
        // Nothing may call us before we can answer.
        let keeping = async {
            self.identity.shown().await;
            self.keep_up().await;
        };
        tokio::join!(files.follow(&self.host, &self.identity, &self.metrics, on_ca), keeping);
    }

    async fn keep_up(&self) {
        let (mut memory, mut backoff) = (Memory::default(), Backoff::jittered(BACKOFF.0, BACKOFF.1));
        let mut last_repeat = Instant::now();
        loop {
            let after = self.pass(&mut memory).await.unwrap_or_else(|failure| {
                self.host.skipped(format!("cannot keep the webhooks' CA: {failure}"));
                *self.identity.obstacle.lock() = failure.to_string();
                After::Repeat
            });
            let After::Rest(rest) = after else {
                if last_repeat.elapsed() > CALM {
                    backoff.reset();
                }
                self.pause(tokio::time::sleep(backoff.next()), &mut memory).await;
                last_repeat = Instant::now();
                continue;
            };
            self.pause(tokio::time::timeout(rest.min(LONGEST_REST), self.changed.notified()), &mut memory)
                .await;
        }
    }

    /// Ends early when this replica begins or ceases to lead.
    async fn pause(&self, pause: impl Future, memory: &mut Memory) {
        let next_term = async {
            match memory.term.clone() {
                Some(term) => {
                    term.cancelled().await;
                    None
                }
                None => Some(self.host.term().await),
            }
        };
        tokio::select! {
            term = next_term => (memory.term, memory.has_registered) = (term, false),
            _ = pause => {}
        }
    }

    async fn pass(&self, memory: &mut Memory) -> Result<After, Failure> {
        let stored = join_all(self.targets.iter().map(|target| target.remote.get(&target.key))).await;
        let Some(secret) = &self.secret else {
            // The replicas' files change at different times, so only the leader's count.
            let bundle = self.ca_from_file.lock().clone().filter(|_| memory.leads());
            let is_settled = self.write_all(stored, bundle.as_deref(), memory).await;
            return Ok(if is_settled { After::Rest(LONGEST_REST) } else { After::Repeat });
        };
        let reading = secret.read().await?;
        let mut is_settled = false;
        if let Some(authorities) = &reading.authorities {
            let current = &authorities.current;
            if memory.signer.as_ref() != Some(current) {
                current.certify(&self.endpoint.host(), &self.identity)?;
                self.metrics.ca_expiry.set(current.expires.try_into().unwrap_or(i64::MAX));
                memory.signer = Some(current.clone());
            }
            is_settled = self.write_all(stored, Some(&authorities.bundle()), memory).await;
        }
        let after = secret.advance(reading, is_settled).await?;
        Ok(if is_settled { after } else { After::Repeat })
    }

    /// True if every target was read, and needed no write.
    async fn write_all(
        &self,
        stored: Vec<Result<Option<Value>, Error>>,
        bundle: Option<&str>,
        memory: &mut Memory,
    ) -> bool {
        let registers = match (memory.leads(), memory.has_registered) {
            (false, _) => Registering::Nothing,
            (true, false) => Registering::Everything,
            (true, true) => Registering::WhatIsMissing,
        };
        let (wish, mut is_settled, mut is_written) =
            (Wish { endpoint: &self.endpoint, bundle, registers }, true, true);
        for (target, stored) in self.targets.iter().zip(stored) {
            let outcome = async { self.write(target, stored?, &wish).await }.await.unwrap_or_else(|error| {
                self.host.skipped(format!("cannot keep the webhooks registered: {error}"));
                Some(false)
            });
            is_settled &= outcome.is_none();
            is_written &= outcome != Some(false) || matches!(target.duty, Duty::KeepBundle);
        }
        memory.has_registered |= is_written && registers == Registering::Everything;
        is_settled
    }

    /// Whether the write has landed, or `None` if none was needed.
    async fn write(
        &self,
        target: &Target,
        stored: Option<Value>,
        wish: &Wish<'_>,
    ) -> Result<Option<bool>, Error> {
        let Target { remote, key, kind, .. } = target;
        let write = target.write(stored.as_ref(), wish).inspect_err(|why| self.host.skipped(why.clone()));
        let has_landed = wrote(match write.unwrap_or_default() {
            Some(Write::Create(manifest)) => remote.create(key, manifest).await,
            Some(Write::Merge(patch)) => remote.merge(key, &patch).await,
            Some(Write::Delete(stored)) => remote.delete(key, stored).await,
            None => return Ok(None),
        })?;
        if has_landed {
            tracing::info!("brought the webhooks in the {kind} {key} up to date");
        }
        Ok(Some(has_landed))
    }
}

impl Memory {
    fn leads(&self) -> bool {
        self.term.as_ref().is_some_and(|term| !term.is_cancelled())
    }
}
