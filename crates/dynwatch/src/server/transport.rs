//! One request: a deadline, a size limit, and no retries.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::future::Either;
use http::{Request, Response, header};
use http_body_util::BodyExt;
use kube::{Client, client::Body, core::Status};
use parking_lot::{Mutex, RwLock};
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use super::{Fault, reach::Reach};
use crate::{
    base::{backoff::Throttle, clock, skips::Skips},
    values::error::with_causes,
};

const MAX_ERROR_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub request_timeout: Duration,
    pub watch_timeout: Duration,
    pub message_bytes: usize,
    /// Writes per second, and the burst.
    pub write_rate: Option<(u32, u32)>,
}

pub(crate) struct Transport {
    /// Taken away at the stop, so that handles which outlive the manager keep no connection open.
    client: RwLock<Option<Client>>,
    pub limits: Limits,
    pub skips: Arc<Skips>,
    pub reach: Reach,
    writes: Option<Mutex<Throttle>>,
}

impl Transport {
    pub fn new(client: Client, limits: Limits, skips: Arc<Skips>) -> Self {
        let throttle = |(rate, burst): (u32, u32)| {
            Throttle::new(burst - 1, Duration::from_secs(1) / rate, clock::now()).into()
        };
        Self {
            client: RwLock::new(Some(client)),
            limits,
            skips,
            reach: Reach::default(),
            writes: limits.write_rate.map(throttle),
        }
    }

    /// Callers go in the order in which they came.
    pub async fn wait_for_write_rate(&self) {
        let Some(writes) = &self.writes else { return };
        let turn = {
            let (mut writes, now) = (writes.lock(), clock::now());
            let turn = writes.free_at(now);
            writes.count_call(now);
            turn
        };
        clock::sleep_until(Some(turn)).await;
    }

    pub fn close(&self) {
        self.client.write().take();
    }

    /// Sends a request and reads the whole answer.
    pub async fn fetch(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Fault> {
        accepted(self.exchange(request).await?)
    }

    /// Like [`Self::fetch`], but a refusal is an answer too.
    pub(super) async fn exchange(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Fault> {
        self.in_time(async { self.whole(self.send(request).await?).await }).await
    }

    /// Sends a request and gives the body as a stream.
    pub async fn open(&self, request: Request<Vec<u8>>) -> Result<Body, Fault> {
        self.in_time(async {
            let response = self.send(request).await?;
            if is_accepted(&response) {
                Ok(response.into_body())
            } else {
                Err(refusal(&self.whole(response).await?))
            }
        })
        .await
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

    async fn in_time<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let limit = self.limits.request_timeout;
        tokio::time::timeout(limit, quietly(request))
            .await
            .map_err(|_| Fault::broken(format!("timed out after {limit:?}")))?
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, Fault> {
        let client =
            self.client.read().clone().ok_or_else(|| Fault::broken("the manager has stopped".into()))?;
        client.send(request.map(Body::from)).await.map_err(broken)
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

/// kube logs an error for every failed attempt. We log each change of state instead, so its lines are muted.
fn quietly<F: Future>(request: F) -> impl Future<Output = F::Output> {
    // Not `Dispatch::none()`, which tracing does not register: a log line that is first reached under that one is
    // cached as unwanted, for the whole process.
    static MUTED: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    // A program without a subscriber gets all lines through `log`, and setting any would end that for good.
    if tracing::dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        Either::Left(request)
    } else {
        Either::Right(request.with_subscriber(MUTED.clone()))
    }
}

async fn read(mut body: Body, limit: usize) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(broken)?.into_data().unwrap_or_default();
        if bytes.len() + data.len() > limit {
            return Err(Fault::TooLarge(limit));
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

pub(super) fn broken(error: kube::Error) -> Fault {
    Fault::Broken(crate::base::text::one_line(&with_causes(&error)), Some(error.into()))
}
