//! Keeps the cluster's side of the webhooks right: the CAs in their `secret`, and each `target` that calls us, with
//! its `bundle` and its `anchor`. What it finds says whether this replica is `callable`.
//!
//! Every replica runs it, since a standby must answer too. Each write names the version that it was decided on. The
//! targets are read before the Secret, so no replica can put an older bundle over a newer one.

mod anchor;
mod bundle;
mod callable;
mod secret;
mod target;

use std::{any::Any, collections::BTreeMap, sync::Arc, time::Duration};

use dynwatch::{
    __private::{Backoff, Host, is_conflict, is_denied, is_failed_call},
    Error, Failure,
};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    anchor::Anchor,
    callable::Obstacles,
    secret::SharedSecret,
    target::{CRD, Duty, Target},
};
use self::{
    bundle::Bundle,
    callable::Obstacle,
    target::{Registering, Wish, Write, bundles_in},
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

/// For so long after the bundles last changed, the leader leaves other replicas' CAs in them.
const OVERLAP: Duration = Duration::from_secs(3600);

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
    /// If a target is registered.
    pub anchor: Option<Anchor>,
    pub obstacles: Arc<Obstacles>,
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
    /// The stored bundles with the CA from our file, and since when they are so.
    bundles: Option<(Vec<String>, Instant)>,
    /// By the position of the target, why its last write has failed.
    failures: BTreeMap<usize, Error>,
}

impl Upkeep {
    pub async fn run(self: Arc<Self>) {
        let Some(files) = &self.files else { return self.keep_up().await };
        let on_change = |ca: Option<&String>| {
            *self.ca_from_file.lock() = ca.cloned();
            self.changed.notify_one();
        };
        // Nothing may call us before we can answer.
        let keeping = async {
            self.identity.shown().await;
            self.keep_up().await;
        };
        let name = self.endpoint.host();
        tokio::join!(files.follow(&self.host, &name, &self.identity, &self.metrics, on_change), keeping);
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
            let ca = self.ca_from_file.lock().clone();
            let bundles =
                stored.iter().flatten().flatten().flat_map(|stored| bundles_in(stored, &self.endpoint));
            // The replicas' files change at different times.
            let bundle = match (
                &ca,
                memory.age_of(bundles.chain(ca.clone()).collect()) >= OVERLAP && memory.leads(),
            ) {
                (None, _) => Bundle::Theirs,
                (Some(ca), true) => Bundle::Exactly(ca),
                (Some(ca), false) => Bundle::Including(ca),
            };
            let is_settled = self.write_all(stored, bundle, memory).await;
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
            is_settled = self.write_all(stored, Bundle::Exactly(&authorities.bundle()), memory).await;
        }
        let after = secret.advance(reading, is_settled).await?;
        Ok(if is_settled { after } else { After::Repeat })
    }

    /// True if every target was read, and needed no write.
    async fn write_all(
        &self,
        stored: Vec<Result<Option<Value>, Error>>,
        bundle: Bundle<'_>,
        memory: &mut Memory,
    ) -> bool {
        let registers = match (memory.leads(), memory.has_registered) {
            (false, _) => Registering::Nothing,
            (true, false) => Registering::Everything,
            (true, true) => Registering::WhatIsMissing,
        };
        // Before any write, which may hang.
        for (position, stored) in stored.iter().enumerate() {
            stored.iter().for_each(|stored| self.judge(position, stored.as_ref(), memory));
        }
        let owners = match self.anchor.as_ref().filter(|_| memory.leads()) {
            Some(anchor) => anchor.owners().await,
            None => Ok(None),
        };
        let mut is_settled = owners.as_ref().inspect_err(|error| self.note(error)).is_ok();
        let owners = owners.unwrap_or_default();
        let wish = Wish { endpoint: &self.endpoint, bundle, owners: owners.as_ref(), registers };
        let mut is_written = true;
        for (position, (target, stored)) in self.targets.iter().zip(stored).enumerate() {
            let outcome = match stored {
                Ok(stored) => self.mend(position, stored, &wish, memory).await,
                // An outage must not empty the Service, so the last verdict stands.
                Err(error) => {
                    self.note(&error);
                    Some(false)
                }
            };
            is_settled &= outcome.is_none();
            is_written &= outcome != Some(false) || matches!(target.duty, Duty::KeepBundle);
        }
        memory.has_registered |= is_written && registers == Registering::Everything;
        is_settled
    }

    fn note(&self, error: &Error) {
        if !is_conflict(error) {
            self.host.skipped(format!("cannot keep the webhooks registered: {error}"));
        }
    }

    fn judge(&self, position: usize, stored: Option<&Value>, memory: &Memory) {
        let (target, stored) = (&self.targets[position], stored.unwrap_or(&Value::Null));
        let obstacle =
            match (target.obstacle(stored, &self.endpoint, &self.identity), memory.failures.get(&position)) {
                // Our own hook stands before the write that would mend it, and only a ready replica is called.
                (_, Some(failure)) if is_failed_call(failure, &self.endpoint.host()) => None,
                (Some(obstacle), Some(failure)) => {
                    Some(Obstacle { why: format!("{}; {failure}", obstacle.why), ..obstacle })
                }
                (obstacle, _) => obstacle,
            };
        self.obstacles.set(position, obstacle);
    }

    /// As [`Self::write`], where a failure counts as not landed.
    async fn mend(
        &self,
        position: usize,
        stored: Option<Value>,
        wish: &Wish<'_>,
        memory: &mut Memory,
    ) -> Option<bool> {
        let target = &self.targets[position];
        if let Some(complaint) = target.complaint(stored.as_ref().unwrap_or(&Value::Null), &self.endpoint) {
            self.host.skipped(complaint);
        }
        let mut written = self.write(target, stored.as_ref(), wish).await;
        // It may be only the owner that is refused.
        if let Some(anchor) =
            self.anchor.as_ref().filter(|_| wish.owners.is_some() && written.as_ref().is_err_and(is_denied))
        {
            let without_owner = self.write(target, stored.as_ref(), &Wish { owners: None, ..*wish }).await;
            let refusal = std::mem::replace(&mut written, without_owner);
            let _logged = written.is_ok().then(|| anchor.bear(refusal));
        }
        memory.failures.remove(&position);
        written.unwrap_or_else(|error| {
            self.note(&error);
            memory.failures.insert(position, error);
            self.judge(position, stored.as_ref(), memory);
            Some(false)
        })
    }

    /// Whether the write has landed, or `None` if none was needed.
    async fn write(
        &self,
        target: &Target,
        stored: Option<&Value>,
        wish: &Wish<'_>,
    ) -> Result<Option<bool>, Error> {
        let Target { remote, key, kind, .. } = target;
        let has_landed = wrote(match target.write(stored, wish) {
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
    /// For how long the bundles have been these.
    fn age_of(&mut self, bundles: Vec<String>) -> Duration {
        self.bundles.take_if(|(before, _)| *before != bundles);
        self.bundles.get_or_insert_with(|| (bundles, Instant::now())).1.elapsed()
    }

    fn leads(&self) -> bool {
        self.term.as_ref().is_some_and(|term| !term.is_cancelled())
    }
}
