//! Answers one request, and counts it.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use dynwatch::__private::{Berth, Host, one_line, without_values};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use kube::core::{
    DynamicObject, Status,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    body::Rejection,
    memory::{RequestMemory, Weight, weigh},
};
use crate::{
    admission::{Phase, Reviewer, refused},
    conversion::{self, Converter},
    metrics::Metrics,
    refusal::{Reason, Refusal},
};

/// How many further forms of an object each sort of request has at once.
const VALIDATION_COPIES: usize = 3;
const DEFAULTING_COPIES: usize = 7;
const CONVERSION_COPIES: usize = 8;

pub(crate) struct Router {
    host: Host,
    /// By path.
    reviewers: BTreeMap<String, Reviewer>,
    converters: Vec<Converter>,
    metrics: Metrics,
    memory: RequestMemory,
}

/// Also ends the count of a request whose caller hangs up.
struct InFlight(IntGauge);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn to_json(answer: &impl Serialize) -> String {
    // Only a map whose keys are no strings could fail.
    serde_json::to_string(answer).unwrap_or_default()
}

fn no_review(why: impl std::fmt::Display) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, format!("the body is no review: {why}"))
}

impl Router {
    pub fn new(
        host: Host,
        reviewers: BTreeMap<String, Reviewer>,
        converters: Vec<Converter>,
        metrics: Metrics,
        memory: RequestMemory,
    ) -> Self {
        let paths = reviewers.keys().map(String::as_str).chain(converters.first().map(|_| conversion::PATH));
        for path in paths {
            // So that their series exist before the first request.
            metrics.requests.with_label_values(&[path, "200"]);
            metrics.in_flight.with_label_values(&[path]);
        }
        Self { host, reviewers, converters, metrics, memory }
    }

    /// `is_trusted` is false if a client certificate is required, and none was shown. The permit is the body's, and stands for the
    /// answer.
    pub async fn answer(
        &self,
        request: Request<Incoming>,
        is_trusted: bool,
        berth: &Berth,
    ) -> (Response<String>, Option<OwnedSemaphorePermit>) {
        let path = request.uri().path().to_owned();
        let reviewer = self.reviewers.get(&path);
        if reviewer.is_none() && (path != conversion::PATH || self.converters.is_empty()) {
            // Callers choose the path, so it goes into no label and no log.
            self.host.skipped("a request to the webhooks has a path that this release does not serve".into());
            let why = one_line(&format!("this release has no webhook at {path}"));
            return (respond(Err(Rejection(StatusCode::NOT_FOUND, why))), None);
        }
        let _timer = self.metrics.latency.with_label_values(&[&path]).start_timer();
        let in_flight = InFlight(self.metrics.in_flight.with_label_values(&[&path]));
        in_flight.0.inc();

        let mut held = None;
        let answering = async {
            if request.method() != Method::POST {
                return Err(Rejection(StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
            }
            if reviewer.is_some() && !is_trusted {
                return Err(Rejection(StatusCode::UNAUTHORIZED, "a client certificate is required".into()));
            }
            let bodies = if reviewer.is_some() { &self.memory.admissions } else { &self.memory.conversions };
            let (body, permit) = bodies.read(request.into_body()).await?;
            held = Some(permit);
            berth.is_busy.store(true, Relaxed);
            let (answer, refusal) = match reviewer {
                Some(reviewer) => self.admit(reviewer, &body).await?,
                None => self.convert(&body).await?,
            };
            refusal.inspect(|refusal| self.note(&path, refusal));
            Ok(answer)
        };
        let answer = answering.await;
        berth.is_busy.store(false, Relaxed);
        if let Err(Rejection(_, why)) = &answer {
            self.host.skipped(format!("rejected a request to {path}: {why}"));
        }
        let response = respond(answer);
        self.metrics.requests.with_label_values(&[&path, response.status().as_str()]).inc();
        (response, held)
    }

    async fn admit(&self, reviewer: &Reviewer, body: &[u8]) -> Result<(String, Option<Refusal>), Rejection> {
        let Weight { whole, heaviest, .. } = weigh(body, 2);
        let copies = if reviewer.phase == Phase::Validating { VALIDATION_COPIES } else { DEFAULTING_COPIES };
        let reserved = self.memory.reserve(whole.saturating_add(heaviest.saturating_mul(copies))).await;
        let parse = || {
            serde_json::from_slice::<AdmissionReview<DynamicObject>>(body).map_err(|why| without_values(&why))
        };
        let (response, refusal) = match reserved.as_ref().map_err(String::clone).and_then(|_| parse()) {
            Ok(review) => {
                let request: AdmissionRequest<_> = review.try_into().map_err(no_review)?;
                reviewer.review(request).await
            }
            Err(why) => refuse_unread(body, &why)?,
        };
        Ok((to_json(&response.into_review()), refusal))
    }

    /// The objects are parsed one at a time.
    async fn convert(&self, body: &[u8]) -> Result<(String, Option<Refusal>), Rejection> {
        let Weight { heaviest, count, .. } = weigh(body, 3);
        let for_list = 2 * (body.len() + count * size_of::<&str>());
        let reserved =
            self.memory.reserve(heaviest.saturating_mul(CONVERSION_COPIES).saturating_add(for_list)).await;
        let _reserved = reserved.map_err(|why| Rejection(StatusCode::PAYLOAD_TOO_LARGE, why))?;
        let review = serde_json::from_slice(body).map_err(|why| no_review(without_values(&why)))?;
        let on_partial = |kind: &str| {
            let line = "lacks required fields, as is usual in an apply, so their least values are converted";
            self.host.skipped(format!("an object of the kind {kind} {line}"));
        };
        Ok(conversion::answer(&self.converters, review, &on_partial).await)
    }

    fn note(&self, path: &str, refusal: &Refusal) {
        let Metrics { refusals, admission_panics, conversion_panics, .. } = &self.metrics;
        let is_conversion = path == conversion::PATH;
        refusals.with_label_values(&[path, &refusal.reason.label()]).inc();
        match refusal.reason {
            Reason::Panic => {
                if is_conversion { conversion_panics } else { admission_panics }.inc();
                self.host.panicked("a webhook", path);
            }
            // That is the hook's job, and the sender is told.
            Reason::Denied if !is_conversion => {}
            _ => self.host.skipped(format!("refused a request to {path}: {}", refusal.message)),
        }
    }
}

/// The API server passes the message of a `Status` on to its client.
fn respond(answer: Result<String, Rejection>) -> Response<String> {
    let (code, body) = answer.map_or_else(
        |Rejection(code, why)| {
            let mut status = serde_json::json!(Status::failure(&why, "").with_code(code.as_u16()));
            (status["apiVersion"], status["kind"]) = ("v1".into(), "Status".into());
            (code, status.to_string())
        },
        |review| (StatusCode::OK, review),
    );
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// An object can be deeper or heavier than we parse. An HTTP error would let it through a hook that fails open.
fn refuse_unread(body: &[u8], why: &str) -> Result<(AdmissionResponse, Option<Refusal>), Rejection> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Identified,
    }
    #[derive(Deserialize)]
    struct Identified {
        uid: String,
    }

    let Envelope { request } = serde_json::from_slice(body).map_err(|_| no_review(why))?;
    let refusal = Refusal::new(Reason::Undecodable, format!("the request does not decode: {why}"));
    let mut response = refused(AdmissionResponse::invalid(""), &refusal);
    response.uid = request.uid;
    Ok((response, Some(refusal)))
}
