//! Runs one pass while the queue stays closed, for a test that wants its report.

use std::time::Duration;

use crate::{
    Causes, State,
    cluster::Work,
    controller::{Passes, Runtime},
    pass::{Ending, PassReport},
    values::cause::CauseType,
};

/// For a pass that starts watches, each of which may lead it to start another.
const TRIES: u32 = 5;

/// How a pass has ended, and what is to follow.
#[derive(Clone, Debug)]
pub struct PassEnd {
    /// The text of the error, unless it has succeeded or was put off.
    pub failure: Option<String>,
    /// Whether it runs again after a backoff.
    pub is_retried: bool,
    /// Whether it runs again after a delay.
    pub requeue_after: Option<Duration>,
    /// Whether a timer of the runtime's comes before that. Its delay goes by the clock, so it differs from run to run.
    pub has_timer: bool,
    /// The names of the kinds whose watches it waits for.
    pub waits_for: Vec<String>,
}

/// A pass that has only waited for the first list of a watch that it has started goes on when that is there.
pub(crate) async fn run_single(runtime: &Runtime, passes: &dyn Passes, work: &Work) -> PassEnd {
    let mut number = 1;
    loop {
        passes.catch_up(work, number > 1).await;
        let report = passes.pass(work, Duration::ZERO, &Causes::of(CauseType::Start)).await;
        let waits = &report.next.waits;
        let mut awaited = runtime.informers();
        awaited.retain(|informer| waits.iter().any(|wait| wait.watch == informer.id()));
        for informer in &awaited {
            let listed = informer.views().wait_for(|view| view.state() != State::Syncing || view.stopped);
            let _ = tokio::time::timeout(runtime.start_timeout, listed).await;
            informer.in_order(|_| ());
        }
        if !runtime.dispatcher.has_changed(waits) || number == TRIES {
            return end_of(
                &report,
                awaited.iter().map(|informer| informer.identity.kind.name().into()).collect(),
            );
        }
        number += 1;
    }
}

fn end_of(report: &PassReport, waits_for: Vec<String>) -> PassEnd {
    let setback = report.worst_setback().filter(|setback| setback.ending != Ending::Requeue);
    let undecoded = report.undecoded.as_ref().map(ToString::to_string);
    let delay = report.next.requeue_after;
    let has_timer =
        delay == report.requeue_after && delay != report.requested && delay != Some(Duration::ZERO);
    PassEnd {
        failure: undecoded.or(setback.map(|setback| setback.failure.to_string())),
        is_retried: report.next.retry,
        requeue_after: if has_timer { report.requested } else { delay },
        has_timer,
        waits_for,
    }
}
