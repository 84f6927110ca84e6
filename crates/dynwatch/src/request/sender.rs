//! The layers that a request goes through, outermost first:
//!
//! 1. the log, which gets a line for each write
//! 2. hiding, which takes values that may be secret out of a refusal
//! 3. the limit on requests that are under way at once
//! 4. retries after `Retry-After`
//! 5. the write rate
//! 6. the authority: the pass has not ended, its object is still in this shard, and this replica holds the Lease;
//!    another cluster is usable, and still the same
//! 7. the cluster's transport, which in a plan makes a dry run of each write

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{AcqRel, Acquire},
        },
    },
    time::Duration,
};

use futures::future::OptionFuture;
use http::{Method, Request, Response};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{log::WriteLog, place::Place, tether::Tether};
use crate::{
    Error,
    base::{backoff::Throttle, clock, last_use::LastUse},
    cluster::{Passport, Transport},
    schedule::Authority,
    values::{error::Result, hiding::Private},
};

const THROTTLED_RETRIES: usize = 3;

/// What many senders share.
#[derive(Clone)]
pub(crate) struct Layers {
    pub transport: Arc<Transport>,
    pub authority: Arc<Authority>,
    pub is_dry_run: bool,
    /// When users' code has last sent something through our client.
    pub client_use: Arc<LastUse>,
    rate: Option<Arc<Mutex<Throttle>>>,
    at_once: Option<Arc<Semaphore>>,
}

impl Layers {
    /// `rate` is in writes per second, with the burst.
    pub fn new(
        transport: Arc<Transport>,
        authority: Arc<Authority>,
        rate: Option<(u32, u32)>,
        is_dry_run: bool,
    ) -> Self {
        let throttle = |(rate, burst)| Throttle::new(burst - 1, Duration::from_secs(1) / rate, clock::now());
        let rate = rate.map(|rate| Arc::new(throttle(rate).into()));
        Self { transport, authority, is_dry_run, client_use: Arc::default(), rate, at_once: None }
    }

    pub fn limited_to(&self, at_once: usize) -> Self {
        let at_once = Semaphore::new(at_once.min(Semaphore::MAX_PERMITS));
        Self { at_once: Some(at_once.into()), ..self.clone() }
    }

    pub fn for_cluster(&self, transport: &Arc<Transport>) -> Self {
        Self { transport: transport.clone(), ..self.clone() }
    }

    /// For what a standby may write too.
    pub fn without_election(&self) -> Self {
        Self { authority: Authority::NoElection.into(), ..self.clone() }
    }

    /// Callers go in the order in which they came.
    async fn wait_for_rate(&self) {
        let Some(rate) = &self.rate else { return };
        let free_at = {
            let mut rate = rate.lock();
            let now = clock::now();
            let free_at = rate.free_at(now);
            rate.count_call(now);
            free_at
        };
        clock::sleep_until(Some(free_at)).await;
    }
}

/// Sends the requests of one pass, or of one call from outside any.
pub(crate) struct Sender {
    pub layers: Arc<Layers>,
    pub log: WriteLog,
    pub tether: Option<Arc<Tether>>,
    /// The pass has begun on a standby, so it never writes.
    pub is_standby: bool,
    has_ended: AtomicBool,
}

impl Sender {
    pub fn new(layers: Arc<Layers>, log: WriteLog) -> Self {
        Self { layers, log, tether: None, is_standby: false, has_ended: false.into() }
    }

    /// Refuses all further requests. False if it did so already.
    pub fn end(&self) -> bool {
        // A client that the pass has left behind is like any other.
        self.tether.iter().for_each(|tether| tether.untie());
        !self.has_ended.swap(true, AcqRel)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Acquire)
    }

    /// For a read.
    pub fn check_running(&self) -> Result<()> {
        if self.has_ended() { Err(Error::PassEnded) } else { Ok(()) }
    }

    /// For a write.
    pub fn check(&self) -> Result<()> {
        self.check_running()?;
        (!self.is_standby && self.layers.authority.is_open()).then_some(()).ok_or_else(Error::not_leader)
    }

    /// `place` is that of a watched object, and `doing` names the request for an error.
    pub(super) async fn send(
        &self,
        mut request: Request<Vec<u8>>,
        place: Option<&Place>,
        doing: impl Fn() -> String,
    ) -> Result<Response<Vec<u8>>> {
        escape_for_yaml(request.body_mut());
        let line = place.and_then(|place| self.log.begin(place, &request));
        let transport = place.map_or(&self.layers.transport, |place| &place.informer().transport);
        let mut answer = self.send_with_retries(transport, &request, doing).await;
        if let Err(Error::Api(refusal)) = &mut answer
            && request.method() != Method::GET
        {
            // The server may quote what was sent, or what it holds.
            let sent = serde_json::from_slice(request.body()).ok();
            let stored = place.and_then(Place::cached).and_then(|stored| stored.parse().ok());
            for object in sent.iter().chain(&stored) {
                refusal.hide(&Private::of_write(request.uri().path(), object));
            }
        }
        if let Some(line) = line {
            self.log.add(|| line.end(&answer));
        }
        answer
    }

    async fn send_with_retries(
        &self,
        transport: &Transport,
        request: &Request<Vec<u8>>,
        doing: impl Fn() -> String,
    ) -> Result<Response<Vec<u8>>> {
        let layers = &*self.layers;
        let _permit = OptionFuture::from(layers.at_once.as_deref().map(Semaphore::acquire)).await;
        let check = || {
            self.check()?;
            transport.passport.as_ref().map_or(Ok(()), Passport::check)?;
            self.tether.as_ref().map_or(Ok(()), |tether| tether.check(&layers.transport.skips, &doing))
        };
        let mut retries = 0..THROTTLED_RETRIES;
        loop {
            check()?;
            let fetch = || transport.fetch(request.clone());
            let answer = if request.method() == Method::GET {
                fetch().await
            } else {
                layers.wait_for_rate().await;
                transport
                    .confirm_identity_for(request.method())
                    .await
                    .map_err(|fault| fault.during(doing()))?;
                check()?;
                layers.authority.while_open(fetch()).await.ok_or_else(Error::not_leader)?
            };
            match answer {
                Err(fault) if !fault.retry_after().is_zero() && retries.next().is_some() => {
                    tokio::time::sleep(fault.retry_after()).await;
                }
                answer => return answer.map_err(|fault| fault.during(doing())),
            }
        }
    }
}

/// The server reads an apply as YAML, which refuses some characters that JSON allows, and takes others for line breaks.
fn escape_for_yaml(json: &mut Vec<u8>) {
    let is_unsafe = |c: char| {
        matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    if let Some(text) = str::from_utf8(json).ok().filter(|text| text.contains(is_unsafe)) {
        let escape = |c: char| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        *json = String::from_iter(text.chars().map(escape)).into();
    }
}
