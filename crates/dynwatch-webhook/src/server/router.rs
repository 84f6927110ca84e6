//! Answers one request, and counts it.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use dynwatch::__private::{Berth, Host, one_line, without_values};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use kube::core::{
    DynamicObject, Status,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    conversion::{ConversionRequest, ConversionReview},
};
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::body::{Bodies, Rejection};
use crate::{
    admission::{Reviewer, refused},
    conversion::{self, Converter},
    metrics::Metrics,
    refusal::{Reason, Refusal},
};

pub(crate) struct Router {
    host: Host,
    /// By path.
    reviewers: BTreeMap<String, Reviewer>,
    converters: Vec<Converter>,
    metrics: Metrics,
    admissions: Bodies,
    conversions: Bodies,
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
    ) -> Self {
        let paths = reviewers.keys().map(String::as_str).chain(converters.first().map(|_| conversion::PATH));
        for path in paths {
            // So that their series exist before the first request.
            metrics.requests.with_label_values(&[path, "200"]);
            metrics.in_flight.with_label_values(&[path]);
        }
        Self {
            host,
            reviewers,
            converters,
            metrics,
            admissions: Bodies::of_admissions(),
            conversions: Bodies::of_conversions(),
        }
    }

    /// `is_trusted` is false if a client certificate is required, and none was shown.
    pub async fn answer(
        &self,
        request: Request<Incoming>,
        is_trusted: bool,
        berth: &Berth,
    ) -> Response<String> {
        let path = request.uri().path().to_owned();
        let reviewer = self.reviewers.get(&path);
        if reviewer.is_none() && (path != conversion::PATH || self.converters.is_empty()) {
            // Callers choose the path, so it goes into no label and no log.
            self.host.skipped("a request to the webhooks has a path that this release does not serve".into());
            let why = one_line(&format!("this release has no webhook at {path}"));
            return respond(Err(Rejection(StatusCode::NOT_FOUND, why)));
        }
        let _timer = self.metrics.latency.with_label_values(&[&path]).start_timer();
        let in_flight = InFlight(self.metrics.in_flight.with_label_values(&[&path]));
        in_flight.0.inc();

        let answering = async {
            if request.method() != Method::POST {
                return Err(Rejection(StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
            }
            if reviewer.is_some() && !is_trusted {
                return Err(Rejection(StatusCode::UNAUTHORIZED, "a client certificate is required".into()));
            }
            let bodies = if reviewer.is_some() { &self.admissions } else { &self.conversions };
            let (body, _held) = bodies.read(request.into_body()).await?;
            berth.is_busy.store(true, Relaxed);
            let (answer, refusal) = match reviewer {
                Some(reviewer) => admit(reviewer, body).await?,
                None => self.convert(body).await?,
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
        response
    }

    /// A long list takes seconds to parse and to encode, in which the runtime may have a Lease to renew.
    async fn convert(&self, body: Vec<u8>) -> Result<(String, Option<Refusal>), Rejection> {
        let stopped = |_| Rejection(StatusCode::SERVICE_UNAVAILABLE, "the operator is stopping".into());
        let review = spawn_blocking(move || serde_json::from_slice::<ConversionReview>(&body))
            .await
            .map_err(stopped)?;
        let review = review.map_err(|why| no_review(without_values(&why)))?;
        let request = ConversionRequest::from_review(review).map_err(no_review)?;
        let on_partial = |kind: &str| {
            let line = "lacks required fields, as is usual in an apply, so their least values are converted";
            self.host.skipped(format!("an object of the kind {kind} {line}"));
        };
        let (response, refusal) = conversion::review(&self.converters, request, &on_partial).await;
        Ok((spawn_blocking(|| to_json(&response.into_review())).await.map_err(stopped)?, refusal))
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

async fn admit(reviewer: &Reviewer, body: Vec<u8>) -> Result<(String, Option<Refusal>), Rejection> {
    let (response, refusal) = match serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body) {
        Ok(review) => {
            let request: AdmissionRequest<_> = review.try_into().map_err(no_review)?;
            reviewer.review(request).await
        }
        Err(error) => refuse_unread(&body, &error)?,
    };
    Ok((to_json(&response.into_review()), refusal))
}

/// An object can be nested deeper than we parse. An HTTP error would let it through a hook that fails open.
fn refuse_unread(
    body: &[u8],
    error: &serde_json::Error,
) -> Result<(AdmissionResponse, Option<Refusal>), Rejection> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Identified,
    }
    #[derive(Deserialize)]
    struct Identified {
        uid: String,
    }

    let why = without_values(error);
    let Envelope { request } = serde_json::from_slice(body).map_err(|_| no_review(&why))?;
    let refusal = Refusal::new(Reason::Undecodable, format!("the request does not decode: {why}"));
    let mut response = refused(AdmissionResponse::invalid(""), &refusal);
    response.uid = request.uid;
    Ok((response, Some(refusal)))
}
