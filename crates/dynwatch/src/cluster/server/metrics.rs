//! Counts and times requests, with client-go's names, labels and buckets.

use std::{collections::BTreeMap, time::Instant};

use http::{Request, StatusCode};
use parking_lot::Mutex;
use prometheus::Histogram;

use crate::base::{
    clock,
    scrape::{Scrape, new_histogram},
};

const BUCKETS: [f64; 12] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];

pub(crate) struct RequestMetrics {
    host: String,
    /// By method and code. A request that got no answer has no code.
    totals: Mutex<BTreeMap<(&'static str, Option<StatusCode>), u64>>,
    durations: Mutex<BTreeMap<&'static str, Histogram>>,
}

/// Counts a request when it is dropped, so also one that has timed out.
pub(crate) struct Counted<'a> {
    metrics: &'a RequestMetrics,
    method: &'static str,
    began: Instant,
    pub code: Option<StatusCode>,
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        *self.metrics.totals.lock().entry((self.method, self.code)).or_default() += 1;
        let (took, mut durations) = (clock::since(self.began), self.metrics.durations.lock());
        durations.entry(self.method).or_insert_with(|| new_histogram(&BUCKETS)).observe(took.as_secs_f64());
    }
}

impl RequestMetrics {
    pub fn new(host: String) -> Self {
        Self { host, totals: Mutex::default(), durations: Mutex::default() }
    }

    pub fn begin<B>(&self, request: &Request<B>) -> Counted<'_> {
        let method = METHODS.into_iter().find(|known| request.method() == known).unwrap_or("other");
        Counted { metrics: self, method, began: clock::now(), code: None }
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let host = ("host", self.host.as_str());
        for (&(method, code), &total) in self.totals.lock().iter() {
            let labels =
                [("code", code.as_ref().map_or("<error>", StatusCode::as_str)), host, ("method", method)];
            scrape.counter("rest_client_requests_total", "Requests to the API server.", &labels, total);
        }
        for (&verb, durations) in self.durations.lock().iter() {
            let help = "Time until the API server began to answer.";
            scrape.histogram(
                "rest_client_request_duration_seconds",
                help,
                &[host, ("verb", verb)],
                durations,
            );
        }
    }
}
