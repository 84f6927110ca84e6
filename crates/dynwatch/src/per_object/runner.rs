//! One pass over one object: which hook runs, and the writes around it.

use std::{marker::PhantomData, pin::pin, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tracing::Instrument;

use crate::{
    Action, Causes, Context, Decodable, Error, Key, Reconciler, Unavailable,
    base::{clock, skips::Skipped},
    controller::{Attempt, ControllerState, OnDrop, Role, Setback, guard, has_only_left, run_pass},
    history::Trail,
    informer::View,
    memory::{Loan, spec_mark},
    object::Record,
    queue::{Outcome, Runner, Work},
    values::cause::{Cause, CauseType},
    watch::{ErasedHandle, ErasedSource},
    writes::{Scope, annotated, finalizer, prune, refresh, status},
};

/// An object that is due again this soon stays decoded, if there is room.
const SOON: Duration = Duration::from_secs(1);

pub(super) struct ObjectRunner<K, R> {
    controller: Arc<ControllerState>,
    primary: ErasedSource,
    reconciler: R,
    reconciles: PhantomData<fn() -> K>,
}

impl<K: Decodable, R: Reconciler<K>> Runner for ObjectRunner<K, R> {
    fn run<'a>(&'a self, work: &'a Work, queued_for: Duration, causes: &'a Causes) -> BoxFuture<'a, Outcome> {
        let Some(handle) = &work.handle else { return Box::pin(std::future::ready(Outcome::default())) };
        let controller = &self.controller.settings.name;
        let kind = handle.kind().name();
        let span = tracing::info_span!("reconcile", controller, kind, object = %work.key, %causes);
        Box::pin(self.run_key(handle, work, queued_for, causes).instrument(span))
    }

    fn all_work(&self) -> Vec<Work> {
        let mut all = Vec::new();
        self.primary
            .each(|handle| all.extend(handle.view().readable().map(|object| Work::object(handle, &object))));
        all
    }
}

impl<K: Decodable, R: Reconciler<K>> ObjectRunner<K, R> {
    pub fn new(controller: Arc<ControllerState>, primary: ErasedSource, reconciler: R) -> Self {
        Self { controller, primary, reconciler, reconciles: PhantomData }
    }

    async fn run_key(
        &self,
        handle: &Arc<ErasedHandle>,
        work: &Work,
        queued_for: Duration,
        causes: &Causes,
    ) -> Outcome {
        let loan = self.controller.memories.lend(work);
        if self.controller.writer.is_planning && causes.iter().any(|cause| cause.type_() == CauseType::Retry)
        {
            // No event tells of what the plan has written by another way than this watch. A failure shows in the pass.
            let _ =
                Box::pin(refresh(&self.scope(None, &loan, 0, &Trail::default()), handle, &work.key)).await;
        }
        let put_off = || Outcome { carried: causes.clone(), ..Outcome::default() };
        let object = match self.look_up(handle, &work.key) {
            Ok(None) if !loan.has_deletion() => return Outcome::default(),
            Ok(object) => object,
            Err(unavailable) => return Outcome { waits: vec![unavailable.wait], ..put_off() },
        };
        if let Some(pause) = object.as_ref().and_then(|object| pause(&loan, object)) {
            return Outcome { requeue_after: Some(pause), ..put_off() };
        }
        let trail = self.controller.trail(causes);
        let pass = pin!(self.pass(handle, &work.key, object.clone(), &loan, &trail));
        let outcome = run_pass(&self.controller, &loan, queued_for, &trail, pass).await;
        let is_over = !outcome.retry && outcome.requeue_after.is_none() && outcome.waits.is_empty();
        // A pass over a namesake also settles the deletion: `deleted` is not called then.
        if object.is_some() || is_over {
            loan.deletion_handled();
        }
        outcome
    }

    fn look_up(&self, handle: &ErasedHandle, key: &Key) -> Result<Option<Record>, Unavailable> {
        if !self.primary.contains(handle) {
            return Ok(None);
        }
        let view = handle.view();
        let lane = match view.lane(key.namespace()) {
            // A key without a namespace is left over from when the kind was cluster-scoped.
            Err(_) if key.namespace().is_empty() => None,
            lane => lane?,
        };
        let Some(lane) = lane else { return Ok(None) };
        Ok(view.installed(&lane.availability)?.then(|| lane.store.get(key.namespace(), key.name())).flatten())
    }

    async fn pass(
        &self,
        handle: &Arc<ErasedHandle>,
        key: &Key,
        mut object: Option<Record>,
        loan: &Loan,
        trail: &Trail,
    ) -> Attempt {
        let held_back = || Cause::of_object(CauseType::Updated, handle.kind(), key.clone()).into();
        let (mut attempt, answers) = (Attempt::default(), self.controller.writer.answers());
        if let Some(object) = object.as_mut().filter(|_| loan.memory.lock().unsent.is_some()) {
            attempt.held_back =
                Box::pin(self.resend_status(handle, object, loan, trail)).await.then(held_back);
        }
        let object = object.as_ref();
        let scope = Arc::new(self.scope(object.cloned(), loan, answers, trail));
        let _refuses_later_writes = OnDrop(|| scope.end());
        let cx = Context::new(self.controller.clone(), scope.clone(), handle.clone(), key.clone());
        // The rarer paths are boxed here and below, which keeps the future of an ordinary pass small.
        let result = match object {
            Some(object) if object.is_deleting() && self.manages_deletion() => {
                Box::pin(self.finalize(handle, object, &scope, cx)).await
            }
            Some(object) => self.reconcile(handle, object, &scope, cx).await,
            None => Box::pin(self.deleted(handle, cx))
                .await
                .map(|action| without_pruning(action, "deleted", &scope)),
        };
        let complete = result.is_ok();
        match result {
            Ok(action) => attempt.requeue_after = action.requeue_after,
            Err(setback) => attempt.setbacks.push(setback),
        }
        match status::write(&scope).await {
            Ok(true) => attempt.held_back = Some(held_back()),
            Ok(false) => {}
            Err(error) => attempt.setbacks.push(error.into()),
        }
        let until_woken = scope.wakes_at().map(|at| at.saturating_duration_since(clock::now()));
        attempt.requeue_after = attempt.requeue_after.into_iter().chain(until_woken).min();
        if complete {
            scope.drop_old_claims();
        }
        attempt.waits = scope.conclude(complete);
        attempt
    }

    /// Sends the status that an earlier pass has left, and makes `object` what this pass is to see. True if another
    /// pass is due. A failure shows at the end of the pass, which tries again.
    async fn resend_status(
        &self,
        handle: &Arc<ErasedHandle>,
        object: &mut Record,
        loan: &Loan,
        trail: &Trail,
    ) -> bool {
        let scope = self.scope(Some(object.clone()), loan, 0, trail);
        let is_due = status::write(&scope).await.unwrap_or(false);
        let latest = status::latest(&scope).await.unwrap_or(object.clone());
        // A write that fails has held back the events that came meanwhile, so this pass must see them.
        let cached = handle.view().find(object.namespace(), object.name());
        let newer = cached.filter(|cached| {
            cached.uid() == latest.uid() && cached.version_number() > latest.version_number()
        });
        let latest = newer.unwrap_or(latest);
        *object = status::with_unsent(&loan.memory, handle, latest);
        is_due
    }

    fn scope(&self, object: Option<Record>, loan: &Loan, answers: u64, trail: &Trail) -> Scope {
        Scope::new(
            self.controller.writer.clone(),
            loan.work.clone(),
            object,
            loan.memory.clone(),
            answers,
            trail.clone(),
        )
    }

    fn manages_deletion(&self) -> bool {
        self.controller.settings.finalizer.is_some() || self.controller.writer.owns_any()
    }

    fn required(&self) -> impl Iterator<Item = Arc<View>> {
        self.controller
            .settings
            .with(&[Role::Required])
            .flat_map(ErasedSource::members)
            .map(|handle| handle.view())
    }

    /// For an object that does not decode. The record has logged that, and retrying cannot help until it changes.
    fn pass_over(&self, record: &Record, scope: &Scope, error: Error) -> Result<Action, Setback> {
        scope.note_skip_of(record, "it does not decode");
        if self.controller.writer.is_planning { Err(error.into()) } else { Ok(Action::done()) }
    }

    async fn reconcile(
        &self,
        handle: &ErasedHandle,
        record: &Record,
        scope: &Scope,
        cx: Context<K>,
    ) -> Result<Action, Setback> {
        let (controller, is_repeat) = (&self.controller, record.was_read());
        let object = match record.decode(handle.reading.keep_decoded) {
            Ok(object) => object,
            Err(error) => return self.pass_over(record, scope, error),
        };
        let mut blocked = false;
        for view in self.required().filter(|view| !view.state().is_readable()) {
            // While a kind is probing or syncing, calling `blocked` would only make the status flicker.
            blocked |= view.state().is_verdict();
            scope.wait_for(view.wait);
        }
        if blocked {
            let action =
                Box::pin(guard(controller, async { self.reconciler.blocked(object, cx).await })).await?;
            return Ok(without_pruning(action, "blocked", scope));
        }
        if let Some(view) = self.required().find(|view| !view.state().is_readable()) {
            return Err(view.unavailable(&view.availability).into());
        }

        if let Some(finalizer) = controller.settings.finalizer.as_ref().filter(|_| !record.is_deleting()) {
            Box::pin(finalizer::set(scope, finalizer, true)).await?;
        }
        if annotated::has_loose_ends(&controller.writer, record) {
            Box::pin(annotated::tie_up(scope)).await?;
        }
        let shared = is_repeat.then(|| object.clone());
        let action = guard(controller, async { self.reconciler.reconcile(object, cx).await }).await?;
        if let Some(object) = shared.filter(|_| action.requeue_after.is_some_and(|delay| delay <= SOON)) {
            record.keep_for_next_read(object);
        }
        if action.prune {
            Box::pin(prune::prune(scope, &prune::owned_kinds(scope)?)).await?;
        }
        Ok(action)
    }

    async fn finalize(
        &self,
        handle: &ErasedHandle,
        record: &Record,
        scope: &Scope,
        cx: Context<K>,
    ) -> Result<Action, Setback> {
        let (controller, held_by) = (&self.controller, record.finalizers());
        if let Some(finalizer) = controller.settings.finalizer.as_ref().filter(|name| held_by.contains(name))
        {
            for view in self.required() {
                view.installed(&view.availability)?;
            }
            let object = match record.decode::<K>(handle.reading.keep_decoded) {
                Ok(object) => object,
                Err(error) => return self.pass_over(record, scope, error),
            };
            let action = guard(controller, async { self.reconciler.cleanup(object, cx).await }).await?;
            let action = without_pruning(action, "cleanup", scope);
            if action.requeue_after.is_some() {
                return Ok(action);
            }
            // Written now, because the object may go with the finalizer.
            status::write_last(scope).await?;
            annotated::release_children(scope).await?;
            finalizer::set(scope, finalizer, false).await?;
        } else {
            annotated::release_children(scope).await?;
        }
        Ok(Action::done())
    }

    async fn deleted(&self, handle: &ErasedHandle, cx: Context<K>) -> Result<Action, Setback> {
        if has_only_left(handle, cx.key(), &self.controller.writer.transport).await? {
            return Ok(Action::done());
        }
        guard(&self.controller, async { self.reconciler.deleted(cx).await }).await
    }
}

/// Only `reconcile` says which children are wanted, so pruning after another `hook` would delete them all.
fn without_pruning(action: Action, hook: &str, scope: &Scope) -> Action {
    let line = || {
        format!(
            "not pruning the children of {}: only `reconcile` can ask for that, not `{hook}`",
            scope.work.key
        )
    };
    scope.writer.tasks.skips.note(Skipped::Prune, usize::from(action.prune), line);
    Action { prune: false, ..action }
}

/// How long the object's next pass must wait, because its writes go round in a loop.
fn pause(loan: &Loan, object: &Record) -> Option<Duration> {
    let (mut memory, now) = (loan.memory.lock(), clock::now());
    memory
        .pace(|| spec_mark(object), now)?
        .resumes_at()
        .checked_duration_since(now)
        .filter(|pause| !pause.is_zero())
}
