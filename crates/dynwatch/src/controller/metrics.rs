//! A controller's metrics, with controller-runtime's names and labels.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus::Histogram;

use super::{running::SLOW, scrape::Totals};
use crate::{
    base::scrape::{Scrape, new_histogram},
    pass::{Ending, Ignored, PassReport},
    schedule::QueueStats,
    values::cause::CauseType,
};

const RECONCILE_BUCKETS: [f64; 40] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.25,
    1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 15.0, 20.0, 25.0, 30.0, 40.0,
    50.0, 60.0,
];
const QUEUE_BUCKETS: [f64; 12] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0, 1000.0];

pub(crate) struct ControllerMetrics {
    endings: [AtomicU64; Ending::Cancelled as usize],
    causes: [AtomicU64; CauseType::ALL.len()],
    more_causes: AtomicU64,
    ignored: [AtomicU64; 2],
    reconcile_time: Histogram,
    queue_duration: Histogram,
    work_duration: Histogram,
    pub(super) retired: Mutex<Totals>,
}

impl ControllerMetrics {
    pub fn new() -> Self {
        Self {
            endings: Default::default(),
            causes: Default::default(),
            more_causes: 0.into(),
            ignored: Default::default(),
            reconcile_time: new_histogram(&RECONCILE_BUCKETS),
            queue_duration: new_histogram(&QUEUE_BUCKETS),
            work_duration: new_histogram(&QUEUE_BUCKETS),
            retired: Mutex::default(),
        }
    }

    pub fn count_ignored(&self, why: Ignored) {
        self.ignored[why as usize].fetch_add(1, Relaxed);
    }

    pub fn record(&self, report: &PassReport) {
        for cause in report.causes.iter() {
            self.causes[cause.type_() as usize].fetch_add(1, Relaxed);
        }
        self.more_causes.fetch_add(report.causes.more() as u64, Relaxed);
        if report.is_cancelled {
            return;
        }
        self.endings[report.ending() as usize].fetch_add(1, Relaxed);
        self.queue_duration.observe(report.waited.as_secs_f64());
        self.reconcile_time.observe(report.ran.as_secs_f64());
        self.work_duration.observe(report.ran.as_secs_f64());
    }

    pub fn report(&self, scrape: &mut Scrape, name: &str, concurrency: usize, queue: &QueueStats) {
        let count = |ending: Ending| self.endings[ending as usize].load(Relaxed);
        let errors: u64 =
            [Ending::Error, Ending::Terminal, Ending::Panic, Ending::Timeout].map(count).iter().sum();
        let (controller, both) = (("controller", name), [("controller", name), ("name", name)]);
        for (result, total) in [
            ("success", count(Ending::Success)),
            ("error", errors),
            ("requeue", count(Ending::Requeue)),
            ("requeue_after", count(Ending::RequeueAfter)),
        ] {
            scrape.counter(
                "controller_runtime_reconcile_total",
                "Reconciles, by result.",
                &[controller, ("result", result)],
                total,
            );
        }
        for (metric, help, total) in [
            ("controller_runtime_reconcile_errors_total", "Reconciles that failed.", errors),
            (
                "controller_runtime_terminal_reconcile_errors_total",
                "Failures that are not retried.",
                count(Ending::Terminal),
            ),
            ("controller_runtime_reconcile_panics_total", "Reconciles that panicked.", count(Ending::Panic)),
            (
                "controller_runtime_reconcile_timeouts_total",
                "Reconciles that timed out.",
                count(Ending::Timeout),
            ),
        ] {
            scrape.counter(metric, help, &[controller], total);
        }
        let causes = CauseType::ALL.map(CauseType::word).into_iter().zip(&self.causes);
        for (cause, total) in causes.chain([("more", &self.more_causes)]) {
            let labels = [("cause", cause), controller];
            scrape.counter(
                "dynwatch_reconcile_causes_total",
                "Why reconciles ran.",
                &labels,
                total.load(Relaxed),
            );
        }
        for (why, word) in [(Ignored::OwnWrite, "own_write"), (Ignored::Unread, "unread")] {
            let total = self.ignored[why as usize].load(Relaxed);
            scrape.counter(
                "dynwatch_ignored_events_total",
                "Events of children that caused no reconcile.",
                &[controller, ("why", word)],
                total,
            );
        }
        scrape.histogram(
            "controller_runtime_reconcile_time_seconds",
            "Time per reconcile.",
            &[controller],
            &self.reconcile_time,
        );
        scrape.gauge(
            "controller_runtime_max_concurrent_reconciles",
            "The limit on workers.",
            &[controller],
            concurrency as f64,
        );
        scrape.gauge(
            "controller_runtime_active_workers",
            "Reconciles running.",
            &[controller],
            queue.running_for.len() as f64,
        );

        let slow = queue.running_for.iter().filter(|time| **time >= SLOW).count();
        scrape.gauge(
            "dynwatch_slow_passes",
            "Passes that have run for 10 s or more.",
            &[controller],
            slow as f64,
        );

        for (priority, depth) in ["-100", "0"].into_iter().zip(queue.depth) {
            scrape.gauge(
                "workqueue_depth",
                "Keys queued.",
                &[both[0], both[1], ("priority", priority)],
                depth as f64,
            );
        }
        scrape.counter("workqueue_adds_total", "Keys added to the queue.", &both, queue.adds);
        scrape.counter("workqueue_retries_total", "Keys retried with backoff.", &both, queue.retries);
        scrape.histogram(
            "workqueue_queue_duration_seconds",
            "Time a key was queued.",
            &both,
            &self.queue_duration,
        );
        scrape.histogram("workqueue_work_duration_seconds", "Time a key ran.", &both, &self.work_duration);
        let running = || queue.running_for.iter().map(Duration::as_secs_f64);
        scrape.gauge(
            "workqueue_unfinished_work_seconds",
            "Time spent in running reconciles.",
            &both,
            running().fold(0.0, |a, b| a + b),
        );
        scrape.gauge(
            "workqueue_longest_running_processor_seconds",
            "The longest of those.",
            &both,
            running().fold(0.0, f64::max),
        );
    }
}
