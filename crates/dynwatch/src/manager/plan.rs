//! Runs each object of a planning manager once. The queue stays closed meanwhile, as on a standby.

use std::time::Duration;

use futures::StreamExt;

use super::{Core, Manager};
use crate::{
    Causes, Error, Plan, PlanFailure, PlannedChange, State,
    base::text::one_line,
    controller::ControllerState,
    informer::Informer,
    queue::{Runner, Work},
    values::{cause::CauseType, error::Result},
    watch::ErasedSource,
};

/// For a pass that prunes, or meets a conflict or a watch that is only starting.
const TRIES: u32 = 5;
/// Multiplied by the number of the try. It lets the caches catch up.
const PAUSE: Duration = Duration::from_millis(100);

impl Manager {
    /// Reconciles each object once, changes nothing, and tells what would have changed. The manager must be built with
    /// [`planning`](crate::ManagerBuilder::planning), and is stopped afterwards. It needs the feature `plan`.
    ///
    /// ```no_run
    /// # use dynwatch::Manager;
    /// # fn add_controllers(_: &Manager) {}
    /// # async fn main_() -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
    /// let manager = Manager::builder(kube::Config::infer().await?, "my-operator").planning().build()?;
    /// add_controllers(&manager);
    /// let plan = manager.plan().await?;
    /// println!("{plan}");
    /// Ok(plan.exit_code())
    /// # }
    /// ```
    ///
    /// Controllers take their turns in the order in which they were added. Requeues and the events of planned writes
    /// cause no pass. Only one that has pruned, or has met a conflict or a watch that is still starting, runs again, up
    /// to five times in all.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the manager was built for planning, and as [`Self::run`]. Failed passes and watches
    /// that cannot be read are in the plan.
    pub async fn plan(self) -> Result<Plan> {
        let core = self.core();
        let Some(rehearsal) = &core.rehearsal else {
            return Err(Error::invalid("call", "plan", "the manager must be built with `planning`"));
        };
        let mut plan = Plan { changes: Vec::new(), failures: Vec::new(), reconciled: 0 };
        let planning = async {
            #[cfg(feature = "crds")]
            core.plan_crds(&mut plan).await;
            let mut controllers = core.controllers();
            controllers.sort_by_key(|controller| controller.id);
            for controller in controllers {
                core.plan_controller(&controller, &mut plan).await;
            }
            plan.changes = rehearsal.changes().await;
        };
        core.run(planning).await?;
        plan.changes.sort_by_cached_key(|PlannedChange { key, kind, effect, .. }| {
            ([key.namespace(), key.name(), kind].map(String::from), *effect as u8)
        });
        Ok(plan)
    }
}

/// Why a plan cannot rely on a watch.
fn doubt(informer: &Informer) -> Option<String> {
    let view = informer.view();
    (!matches!(view.state(), State::Ready | State::Absent | State::Terminating))
        .then(|| view.availability.to_string())
}

impl Core {
    #[cfg(feature = "crds")]
    async fn plan_crds(&self, plan: &mut Plan) {
        for installation in self.installations.all() {
            if let Err(error) = installation.try_once().await {
                let (key, reason) = (Some(installation.key.clone()), one_line(&error.to_string()));
                plan.failures.push(PlanFailure { controller: None, key, reason });
            }
        }
    }

    async fn plan_controller(&self, controller: &ControllerState, plan: &mut Plan) {
        let Some(runner) = self.runtime.dispatcher.runner(controller.id) else { return };
        let failure = |key, reason: String| PlanFailure {
            controller: Some(controller.settings.name.clone()),
            key,
            reason: one_line(&reason),
        };
        controller.first_verdicts().await;
        let sources = controller.settings.sources();
        for member in sources.iter().flat_map(ErasedSource::members) {
            // A long list may outlast the time-out of the start.
            member.informer().views().wait_for(|view| view.state() != State::Syncing || view.stopped).await;
        }
        let doubts = || {
            let unknown =
                sources.iter().filter_map(|source| Some(source.check_enumerated().err()?.to_string()));
            let members = sources.iter().flat_map(ErasedSource::members);
            Vec::from_iter(unknown.chain(members.filter_map(|member| doubt(member.informer()))))
        };
        let (mut doubts_so_far, mut works) = (doubts(), runner.all_work());
        works.sort();
        plan.reconciled += works.len();

        let passes = futures::stream::iter(works).map(async |work| {
            let reason = self.plan_work(&*runner, &work).await?;
            Some(failure(work.handle.is_some().then_some(work.key), reason))
        });
        let at_once = controller.settings.concurrency.min(self.runtime.dispatcher.concurrency());
        let failed: Vec<_> = passes.buffered(at_once).collect().await;
        doubts_so_far.extend(doubts());
        doubts_so_far.sort();
        doubts_so_far.dedup();
        plan.failures.extend(doubts_so_far.into_iter().map(|reason| failure(None, reason)));
        plan.failures.extend(failed.into_iter().flatten());
    }

    /// Gives the reason if it has failed.
    async fn plan_work(&self, runner: &dyn Runner, work: &Work) -> Option<String> {
        let (mut causes, mut number) = (Causes::of(CauseType::Start), 1);
        loop {
            let outcome = runner.run(work, Duration::ZERO, &causes).await;
            let mut awaited =
                if outcome.waits.is_empty() { Vec::new() } else { self.runtime.registry.informers() };
            awaited.retain(|informer| outcome.waits.iter().any(|wait| wait.watch == informer.id()));
            for informer in &awaited {
                let verdict = informer.views().wait_for(|view| view.state().is_verdict() || view.stopped);
                let _ = tokio::time::timeout(self.runtime.start_timeout, verdict).await;
                informer.in_order(|_| ());
            }
            let is_outdated = outcome.is_outdated || self.runtime.dispatcher.has_changed(&outcome.waits);
            if !is_outdated || number == TRIES {
                let restless = is_outdated.then(|| "it does not come to rest".into());
                return outcome
                    .failure
                    .or_else(|| awaited.iter().find_map(|informer| doubt(informer)))
                    .or(restless);
            }
            tokio::time::sleep(PAUSE * number).await;
            (causes, number) = (Causes::of(CauseType::Retry), number + 1);
        }
    }
}
