//! One request: a deadline, a size limit, and no retries.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, Response, header};
use kube::core::Status;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{
    Fault, Passport, RequestMetrics, Traffic, Wire,
    reach::Reach,
    wire::{Body, Line, broken, quietly},
};
use crate::base::skips::Skips;

const MAX_ERROR_BYTES: usize = 1 << 20;
/// kube panics if the server's address and a path make more than 64 KiB. A server's names and tokens go into paths.
const MAX_PATH_BYTES: usize = 60_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub request_timeout: Duration,
    pub watch_timeout: Duration,
    pub message_bytes: usize,
}

pub(crate) struct Transport {
    /// Taken away at the stop, so that handles which outlive the manager keep no connection open.
    wire: RwLock<Option<Arc<Wire>>>,
    pub limits: Limits,
    pub skips: Arc<Skips>,
    pub reach: Reach,
    pub metrics: Arc<RequestMetrics>,
    /// `None` for the manager's own cluster.
    pub passport: Option<Passport>,
    /// Told of each request that has failed for its credentials.
    pub unauthenticated: Notify,
}

impl Transport {
    pub fn new(
        wire: Arc<Wire>,
        limits: Limits,
        skips: Arc<Skips>,
        metrics: Arc<RequestMetrics>,
        passport: Option<Passport>,
    ) -> Self {
        Self {
            wire: RwLock::new(Some(wire)),
            limits,
            skips,
            reach: Reach::default(),
            metrics,
            passport,
            unauthenticated: Notify::new(),
        }
    }

    /// Requests that are under way keep their connections.
    pub(super) fn replace(&self, wire: Arc<Wire>) {
        if let Some(open) = &mut *self.wire.write() {
            *open = wire;
        }
    }

    pub fn close(&self) {
        self.wire.write().take();
    }

    /// Has this traffic take a new connection, and so behind a balancer perhaps reach another server.
    pub(super) fn move_on(&self, traffic: Traffic) {
        self.wire.read().iter().for_each(|wire| wire.move_on(self.merged(traffic)));
    }

    /// Other clusters may be hundreds, so one connection to each carries all.
    fn merged(&self, traffic: Traffic) -> Traffic {
        if self.passport.is_some() { Traffic::Other } else { traffic }
    }

    /// Whether a server may have been out of reach. The poll of another cluster is too slow to tell.
    pub(super) fn was_lost_since(&self, since: Instant, now: Instant) -> bool {
        self.passport.is_some() || self.reach.was_lost_since(since, now)
    }

    /// Sends a request and reads the whole answer.
    pub async fn fetch(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Fault> {
        self.fetch_as(Traffic::Other, self.limits.request_timeout, request).await
    }

    pub async fn fetch_as(
        &self,
        traffic: Traffic,
        limit: Duration,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, Fault> {
        let answer = self.send(traffic, limit, request, |response| self.whole(response)).await;
        answer.and_then(|(response, _)| accepted(response)).inspect_err(|fault| self.note_fault(fault))
    }

    fn note_fault(&self, fault: &Fault) {
        if fault.is_unauthenticated() {
            self.unauthenticated.notify_one();
        }
        let is_doubtful =
            fault.is_unauthenticated() || matches!(fault, Fault::Broken(..)) || fault.code() >= Some(500);
        if let Some(passport) = self.passport.as_ref().filter(|_| is_doubtful) {
            passport.doubt.notify_one();
        }
    }

    /// Like [`Self::fetch`], but a refusal is an answer too.
    pub(super) async fn exchange(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<(Response<Vec<u8>>, Line), Fault> {
        self.send(Traffic::Other, self.limits.request_timeout, request, |response| self.whole(response)).await
    }

    /// Sends a request for a watch, and gives the body as a stream.
    pub(super) async fn open(&self, request: Request<Vec<u8>>) -> Result<(Body, Line), Fault> {
        let take = |response| async move {
            match is_accepted(&response) {
                true => Ok(Response::into_body(response)),
                false => Err(refusal(&self.whole(response).await?)),
            }
        };
        let answer = self.send(Traffic::Watch, self.limits.request_timeout, request, take).await;
        answer.inspect_err(|fault| self.note_fault(fault))
    }

    pub fn get(url: &str, accept: &str) -> Result<Request<Vec<u8>>, Fault> {
        Request::get(url)
            .header(header::ACCEPT, accept)
            .body(Vec::new())
            .map_err(|error| broken(kube::Error::HttpError(error)))
    }

    pub fn json<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
        serde_json::from_slice(body)
            .map_err(|error| Fault::Malformed(crate::base::text::without_values(&error)))
    }

    /// `limit` also covers `take`, which reads the answer.
    async fn send<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        traffic: Traffic,
        limit: Duration,
        request: Request<Vec<u8>>,
        take: impl FnOnce(Response<Body>) -> F,
    ) -> Result<(T, Line), Fault> {
        if request.uri().path_and_query().is_some_and(|path| path.as_str().len() > MAX_PATH_BYTES) {
            return Err(Fault::Malformed(format!(
                "a request's path would be longer than {MAX_PATH_BYTES} bytes"
            )));
        }
        let mut line = Line::Exclusive(None);
        // Boxed, or each idle watch would have room for it.
        let asking = Box::pin(async {
            if let Some(passport) = &self.passport {
                passport.until_usable().await?;
            }
            let wire =
                self.wire.read().clone().ok_or_else(|| Fault::broken("the manager has stopped".into()))?;
            let mut counted = self.metrics.begin(&request);
            let response = wire.send(request.map(Into::into), self.merged(traffic), &mut line).await?;
            counted.code = Some(response.status());
            drop(counted);
            take(response).await
        });
        match tokio::time::timeout(limit, quietly(asking)).await {
            Ok(answer) => Ok((answer?, line)),
            Err(_) => {
                line.give_up();
                Err(Fault::broken(format!("timed out after {limit:?}")))
            }
        }
    }

    async fn whole(&self, response: Response<Body>) -> Result<Response<Vec<u8>>, Fault> {
        let (is_accepted, (head, body)) = (is_accepted(&response), response.into_parts());
        let body = match is_accepted {
            true => read(body, self.limits.message_bytes).await?,
            false => read(body, MAX_ERROR_BYTES).await.unwrap_or_default(),
        };
        Ok(Response::from_parts(head, body))
    }
}

fn is_accepted<B>(response: &Response<B>) -> bool {
    response.status().is_success() || response.status() == http::StatusCode::NOT_MODIFIED
}

pub(super) fn accepted(response: Response<Vec<u8>>) -> Result<Response<Vec<u8>>, Fault> {
    if is_accepted(&response) { Ok(response) } else { Err(refusal(&response)) }
}

fn refusal(response: &Response<Vec<u8>>) -> Fault {
    let retry_after =
        response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let body = response.body();
    // A missing API and a dead aggregated one answer in plain text.
    let status = serde_json::from_slice::<Status>(body)
        .unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(&body[..body.len().min(200)]), ""));
    Fault::refused(status.with_code(response.status().as_u16()).boxed(), retry_after)
}

async fn read(mut body: Body, limit: usize) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.chunk().await.transpose()? {
        if bytes.len() + chunk.len() > limit {
            return Err(Fault::TooLarge(limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
