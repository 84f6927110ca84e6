//! The metrics. All but `dynwatch_*` have controller-runtime's names, labels and buckets.

use dynwatch::Failure;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector, exponential_buckets,
};

#[derive(Clone)]
pub(crate) struct Metrics {
    registry: Registry,
    pub latency: HistogramVec,
    pub requests: IntCounterVec,
    pub in_flight: IntGaugeVec,
    pub admission_panics: IntCounter,
    pub conversion_panics: IntCounter,
    pub certificate_reads: IntCounter,
    pub certificate_errors: IntCounter,
    pub refusals: IntCounterVec,
    pub ca_expiry: IntGauge,
}

impl Metrics {
    pub fn new() -> Self {
        Self::registered().expect("the names are valid and distinct")
    }

    fn registered() -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> prometheus::Result<C> {
            registry.register(Box::new(collector.clone())).map(|()| collector)
        }
        let registry = Registry::new();
        let counter = |name, help| add(&registry, IntCounter::new(name, help)?);
        let by = |name, help, label| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), &["webhook", label])?)
        };
        let latency =
            HistogramOpts::new("controller_runtime_webhook_latency_seconds", "How long requests took.")
                .buckets(exponential_buckets(1e-8, 10.0, 12)?);
        let in_flight = Opts::new("controller_runtime_webhook_requests_in_flight", "Requests under way.");
        let ca_expiry = IntGauge::new(
            "dynwatch_webhook_ca_expiry_timestamp_seconds",
            "When the generated CA that is in use expires, or 0 without one.",
        );
        Ok(Self {
            latency: add(&registry, HistogramVec::new(latency, &["webhook"])?)?,
            requests: by("controller_runtime_webhook_requests_total", "Requests, by HTTP status.", "code")?,
            in_flight: add(&registry, IntGaugeVec::new(in_flight, &["webhook"])?)?,
            admission_panics: counter("controller_runtime_webhook_panics_total", "Panics in admission.")?,
            conversion_panics: counter(
                "controller_runtime_conversion_webhook_panics_total",
                "Panics in conversion.",
            )?,
            certificate_reads: counter("certwatcher_read_certificate_total", "Reads of certificate files.")?,
            certificate_errors: counter("certwatcher_read_certificate_errors_total", "Reads that failed.")?,
            refusals: by(
                "dynwatch_webhook_refusals_total",
                "Reviews that were answered with a refusal.",
                "reason",
            )?,
            ca_expiry: add(&registry, ca_expiry?)?,
            registry,
        })
    }

    pub fn text(&self) -> Result<String, Failure> {
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}
