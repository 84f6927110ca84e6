//! A world reconciler made of steps.

use std::{fmt, sync::Arc};

use futures::future::{BoxFuture, join_all};

use super::snapshot::World;
use crate::{
    Availability, ChangeType, Condition, Failure, Handle, Source, WorldReconciler,
    cluster::{ErasedHandle, ErasedSource},
    pass::dependencies_condition,
    values::error::Result,
};

type StepFuture = BoxFuture<'static, Result<(), Failure>>;
type Conclusion = Box<dyn Fn(World, Vec<StepReport>) -> StepFuture + Send + Sync>;

/// One part of a [`Workflow`].
#[must_use]
pub struct Step {
    name: String,
    run: Box<dyn Fn(World) -> StepFuture + Send + Sync>,
    requires: Vec<Arc<ErasedHandle>>,
    on: Vec<ErasedSource>,
}

impl Step {
    /// A step that runs in every pass, until [`Self::requires`] or [`Self::on`] narrow that.
    pub fn new(name: &str, reconciler: impl WorldReconciler) -> Self {
        let reconciler = Arc::new(reconciler);
        let run = move |world| -> StepFuture {
            let reconciler = reconciler.clone();
            Box::pin(async move { reconciler.reconcile(world).await })
        };
        Self { name: name.into(), run: Box::new(run), requires: Vec::new(), on: Vec::new() }
    }

    /// Skips the step while this kind is not known to be installed, and runs it when the kind arrives.
    /// The controller must declare the watch.
    pub fn requires<K>(mut self, watch: &Handle<K>) -> Self {
        self.requires.push(watch.erased.clone());
        self
    }

    /// Runs the step only when this watch, or another given here, has changed. It still runs in the first
    /// pass, after a pass that failed, and in a pass that a timer asked for. The controller must declare
    /// the watch.
    pub fn on<K>(mut self, watch: &impl Source<K>) -> Self {
        self.on.push(ErasedSource::of(watch));
        self
    }

    fn is_due(&self, world: &World) -> bool {
        let is_required = |change: &super::Change| {
            self.requires.iter().any(|handle| change.is_from(&ErasedSource::One(handle.clone())))
        };
        let concerns = |change: &super::Change| {
            self.on.iter().any(|source| change.is_from(source))
                || (change.type_() == ChangeType::Availability && is_required(change))
        };
        world.0.is_full || self.on.is_empty() || world.changes().iter().any(concerns)
    }

    async fn take(&self, world: &World, held: bool) -> Result<(StepReport, Option<Failure>), Failure> {
        self.on.iter().try_for_each(|source| world.0.controller.settings.check_declared(source))?;
        let mut lacking = Vec::new();
        for handle in &self.requires {
            let view = world.view(handle)?;
            match view.state().installed() {
                Some(true) => continue,
                Some(false) => {}
                None => world.0.agenda.lock().left_out.unknown.push(view.wait),
            }
            lacking.push(view.availability.clone());
        }
        let (outcome, failure) = match () {
            () if !lacking.is_empty() => (StepOutcome::Skipped, None),
            () if held => (StepOutcome::NotReached, None),
            () if !self.is_due(world) => {
                world.0.agenda.lock().left_out.unchanged = true;
                (StepOutcome::Unchanged, None)
            }
            () => match (self.run)(world.clone()).await {
                Ok(()) => (StepOutcome::Succeeded, None),
                Err(failure) => (StepOutcome::Failed(failure.to_string()), Some(failure)),
            },
        };
        Ok((StepReport { name: self.name.clone(), outcome, lacking }, failure))
    }
}

/// What became of a [`Step`] in one pass.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepOutcome {
    /// It ran.
    Succeeded,
    /// Nothing that it cares about has changed since it last succeeded.
    Unchanged,
    /// A kind that it requires is not known to be installed; see [`StepReport::dependencies_condition`].
    Skipped,
    /// It ran and failed, with this error.
    Failed(String),
    /// An earlier step failed.
    NotReached,
}

/// A step's outcome, for [`Workflow::finally`].
#[derive(Clone, Debug)]
pub struct StepReport {
    name: String,
    outcome: StepOutcome,
    lacking: Vec<Availability>,
}

impl StepReport {
    /// The step's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What became of it.
    pub fn outcome(&self) -> &StepOutcome {
        &self.outcome
    }

    /// As [`Context::dependencies_condition`](crate::Context::dependencies_condition), over the kinds
    /// that these steps require.
    pub fn dependencies_condition(reports: &[Self]) -> Condition {
        let mut lacking: Vec<Availability> = Vec::new();
        for required in reports.iter().flat_map(|report| &report.lacking) {
            if lacking.iter().all(|known| known.kind() != required.kind()) {
                lacking.push(required.clone());
            }
        }
        dependencies_condition(&lacking)
    }
}

/// A [`WorldReconciler`] that runs [`Step`]s in sequence or side by side.
///
/// A step that fails stops those after it and fails the pass. One that is skipped stops nothing.
///
/// [`World::prune`] spares the children of a step that did not run, unless a kind that it requires is absent.
/// After an unchanged step, a pass in which all run comes first. While a required kind is not known, pruning waits.
///
/// ```
/// # use dynwatch::{Handle, Step, Workflow, World, kube::core::DynamicObject};
/// # fn build(gateways: Handle<DynamicObject>) -> Workflow {
/// Workflow::new()
///     .then(Step::new("listeners", |_: World| async { Ok(()) }).requires(&gateways).on(&gateways))
///     .finally(|_world, steps| async move {
///         steps.iter().for_each(|step| println!("{}: {:?}", step.name(), step.outcome()));
///         Ok(())
///     })
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Workflow {
    stages: Vec<Vec<Step>>,
    finally: Option<Conclusion>,
}

impl Workflow {
    /// A workflow without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a step that runs after those so far.
    pub fn then(self, step: Step) -> Self {
        self.together([step])
    }

    /// Adds steps that run side by side, after those so far.
    pub fn together(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.stages.push(steps.into_iter().collect());
        self
    }

    /// Sets what runs last in every pass, with a report on each step, also after a step has failed. A
    /// panic or a time-out ends the pass without it.
    pub fn finally<F>(
        mut self,
        conclude: impl Fn(World, Vec<StepReport>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.finally = Some(Box::new(move |world, reports| Box::pin(conclude(world, reports))));
        self
    }
}

impl WorldReconciler for Workflow {
    async fn reconcile(&self, world: World) -> Result<(), Failure> {
        let mut reports = Vec::new();
        let mut failures = Vec::new();
        for stage in &self.stages {
            let held = !failures.is_empty();
            for taken in join_all(stage.iter().map(|step| step.take(&world, held))).await {
                let (report, failure) = taken?;
                reports.push(report);
                failures.extend(failure);
            }
        }
        if let Some(finally) = &self.finally {
            failures.extend(finally(world.clone(), reports).await.err());
        }
        // Only one failure can be returned. It is the one that is retried soonest, and the others' waits are kept.
        failures
            .iter()
            .filter_map(Failure::wait)
            .for_each(|wait| world.pass(None).scope.wakeups.wait_for(wait));
        failures
            .into_iter()
            .min_by_key(|failure| {
                (
                    failure.is_terminal(),
                    failure.is_for_leader(),
                    failure.wait().is_some(),
                    failure.retry_after,
                )
            })
            .map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step({})", self.name)
    }
}

impl fmt::Debug for Workflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workflow").field(&self.stages).finish()
    }
}
