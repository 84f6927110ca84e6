//! One reading of the metrics, in Prometheus's format.
//!
//! Nothing is registered globally. Each scrape gathers what exists at that moment, so the series of a
//! removed controller or watch go with it.

use prometheus::{
    Histogram, HistogramOpts, TextEncoder,
    core::Metric as _,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

/// `buckets` are sorted.
pub(crate) fn new_histogram(buckets: &[f64]) -> Histogram {
    Histogram::with_opts(HistogramOpts::new("unnamed", "named at each scrape").buckets(buckets.into()))
        .expect("the buckets are sorted")
}

#[derive(Default)]
pub(crate) struct Scrape(std::collections::BTreeMap<&'static str, MetricFamily>);

impl Scrape {
    fn push(
        &mut self,
        name: &'static str,
        help: &str,
        type_: MetricType,
        labels: &[(&str, &str)],
        mut metric: Metric,
    ) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name).or_default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(type_);
        family.mut_metric().push(metric);
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: u64) {
        let (mut metric, mut counter) = (Metric::default(), Counter::default());
        counter.set_value(value as f64);
        metric.set_counter(counter);
        self.push(name, help, MetricType::COUNTER, labels, metric);
    }

    pub fn gauge(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let (mut metric, mut gauge) = (Metric::default(), Gauge::default());
        gauge.set_value(value);
        metric.set_gauge(gauge);
        self.push(name, help, MetricType::GAUGE, labels, metric);
    }

    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        histogram: &Histogram,
    ) {
        self.push(name, help, MetricType::HISTOGRAM, labels, histogram.metric());
    }

    pub fn into_text(self) -> String {
        // Encoding fails only for a family without a name or without metrics.
        TextEncoder::new().encode_to_string(&Vec::from_iter(self.0.into_values())).unwrap_or_default()
    }
}
