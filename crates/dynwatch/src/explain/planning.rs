//! Runs each object of a controller once. The queue stays closed meanwhile, as on a standby.

use std::time::Duration;

use futures::StreamExt;

use crate::{
    Causes, Plan, PlanFailure, PlanHold, State,
    base::text::one_line,
    cluster::{ErasedSource, Informer, Work},
    controller::{ControllerState, Passes, Runtime},
    pass::{Ending, PassReport, Setback},
    values::cause::CauseType,
};

/// For a pass that prunes, or meets a conflict or a watch that is only starting.
const TRIES: u32 = 5;
/// Multiplied by the number of the try. It lets the caches catch up.
const PAUSE: Duration = Duration::from_millis(100);

/// Why a plan cannot rely on a watch.
fn doubt(informer: &Informer) -> Option<String> {
    let view = informer.view();
    (!matches!(view.state(), State::Ready | State::Absent | State::Terminating))
        .then(|| view.availability.to_string())
}

pub(crate) async fn plan_controller(
    runtime: &Runtime,
    controller: &ControllerState,
    passes: &dyn Passes,
    plan: &mut Plan,
) {
    let place = controller.cluster().map(|name| format!("in the cluster {name}, ")).unwrap_or_default();
    let failure = |key, reason: String| PlanFailure {
        controller: Some(controller.settings.name.clone()),
        key,
        reason: one_line(&format!("{place}{reason}")),
    };
    controller.first_verdicts().await;
    let sources = controller.settings.sources();
    for member in sources.iter().flat_map(ErasedSource::members) {
        // A long list may outlast the time-out of the start.
        member.informer().views().wait_for(|view| view.state() != State::Syncing || view.stopped).await;
    }
    let doubts = || {
        let unknown = sources.iter().filter_map(|source| Some(source.check_enumerated().err()?.to_string()));
        let members = sources.iter().flat_map(ErasedSource::members);
        Vec::from_iter(unknown.chain(members.filter_map(|member| doubt(member.informer()))))
    };
    let mut doubts_so_far = doubts();
    let mut works = passes.all_work();
    works.sort();
    plan.reconciled += works.len();

    let planned = futures::stream::iter(works).map(async |work| {
        let reason = plan_work(runtime, passes, &work).await?;
        Some(failure(work.handle.is_some().then_some(work.key), reason))
    });
    let at_once = controller.settings.concurrency.min(runtime.dispatcher.concurrency());
    let failed: Vec<_> = planned.buffered(at_once).collect().await;
    doubts_so_far.extend(doubts());
    doubts_so_far.sort();
    doubts_so_far.dedup();
    plan.failures.extend(doubts_so_far.into_iter().map(|reason| failure(None, reason)));
    plan.failures.extend(failed.into_iter().flatten());
    let mut notices = controller.memories.scan_guards(|_, memory| Some(memory.notices())).concat();
    notices.sort_by(|a, b| a.owner.cmp(&b.owner));
    plan.held.extend(notices.into_iter().map(|notice| PlanHold {
        controller: controller.settings.name.clone(),
        key: notice.owner,
        guard: notice.guard.word().into(),
        reason: format!("{place}{}", notice.reason),
        command: notice.command,
    }));
}

/// Whether another pass would end otherwise, since this one has met a conflict or a confirmation, or has pruned.
fn is_outdated(report: &PassReport) -> bool {
    let is_conflict =
        |setback: &Setback| setback.ending == Ending::Requeue && setback.failure.wait().is_none();
    // Pruning comes after the reconciler, which has judged with those children still there.
    report.writes.has_pruned || report.guards.is_confirmed || report.worst_setback().is_some_and(is_conflict)
}

/// Gives the reason if it has failed.
async fn plan_work(runtime: &Runtime, passes: &dyn Passes, work: &Work) -> Option<String> {
    let mut number = 1;
    loop {
        passes.catch_up(work, number > 1).await;
        let causes = Causes::of(if number > 1 { CauseType::Retry } else { CauseType::Start });
        let report = passes.pass(work, Duration::ZERO, &causes).await;
        let waits = &report.next.waits;
        let mut awaited = if waits.is_empty() { Vec::new() } else { runtime.informers() };
        awaited.retain(|informer| waits.iter().any(|wait| wait.watch == informer.id()));
        for informer in &awaited {
            let verdict = informer.views().wait_for(|view| view.state().is_verdict() || view.stopped);
            let _ = tokio::time::timeout(runtime.start_timeout, verdict).await;
            informer.in_order(|_| ());
        }
        let is_restless = is_outdated(&report) || runtime.dispatcher.has_changed(waits);
        if !is_restless || number == TRIES {
            let undecoded = report.undecoded.as_ref().map(ToString::to_string);
            return undecoded
                .or_else(|| Some(report.worst_setback()?.failure.to_string()))
                .or_else(|| report.lacking_cluster.clone())
                .or_else(|| awaited.iter().find_map(|informer| doubt(informer)))
                .or_else(|| is_restless.then(|| "it does not come to rest".into()));
        }
        tokio::time::sleep(PAUSE * number).await;
        number += 1;
    }
}
