//! One pass over one object: which hook runs, and the writes around it.

use std::{marker::PhantomData, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;
use tracing::Instrument;

use super::hearing::Deferral;
use crate::{
    Action, Causes, Context, Decodable, Error, Key, Reconciler, Unavailable,
    base::{clock, last_use::Moment, skips::Skipped},
    children::{finalizer_for, has_loose_ends},
    cluster::{ErasedHandle, ErasedSource, View, Work},
    controller::{
        departure::has_only_left,
        running::{OnDrop, Passes},
        state::ControllerState,
    },
    guards::Completion,
    object::Record,
    pass::{Coverage, Loan, Pass, PassReport, PassStart, Setback},
    reads::ClaimLimits,
    request::{Place, Sender, WriteLog},
    schedule::{Outcome, Runner},
    values::{
        cause::{Cause, CauseType},
        error::Result,
    },
};

pub(super) struct ObjectRunner<K, R> {
    controller: Arc<ControllerState>,
    primary: ErasedSource,
    reconciler: R,
    reconciles: PhantomData<fn() -> K>,
}

/// Why a hook has given no action.
enum Halt {
    Setback(Setback),
    Undecoded(Error),
}

impl<E: Into<Setback>> From<E> for Halt {
    fn from(setback: E) -> Self {
        Self::Setback(setback.into())
    }
}

impl<K: Decodable, R: Reconciler<K>> Runner for ObjectRunner<K, R> {
    fn run<'a>(&'a self, work: &'a Work, waited: Duration, causes: &'a Causes) -> BoxFuture<'a, Outcome> {
        Box::pin(self.run_key(work, waited, causes).map(|report| report.next))
    }
}

impl<K: Decodable, R: Reconciler<K>> Passes for ObjectRunner<K, R> {
    fn pass<'a>(&'a self, work: &'a Work, waited: Duration, causes: &'a Causes) -> BoxFuture<'a, PassReport> {
        Box::pin(self.run_key(work, waited, causes))
    }

    fn all_work(&self) -> Vec<Work> {
        let mut all = Vec::new();
        self.primary
            .each(|handle| all.extend(handle.view().readable().map(|object| Work::object(handle, &object))));
        all
    }

    fn catch_up<'a>(&'a self, work: &'a Work, is_repeat: bool) -> BoxFuture<'a, ()> {
        let handle = work.handle.as_ref().filter(|_| is_repeat);
        Box::pin(async move {
            let Some(Ok(place)) = handle.map(|handle| Place::find(handle, work.key.clone())) else { return };
            let sender = Sender::new(self.controller.setup.layers.clone(), WriteLog::default());
            // That puts the object into the cache. A failure shows in the pass.
            let _ = sender.get_record(&place).await;
        })
    }
}

impl<K: Decodable, R: Reconciler<K>> ObjectRunner<K, R> {
    pub fn new(controller: Arc<ControllerState>, primary: ErasedSource, reconciler: R) -> Self {
        Self { controller, primary, reconciler, reconciles: PhantomData }
    }

    fn run_key<'a>(
        &'a self,
        work: &'a Work,
        waited: Duration,
        causes: &'a Causes,
    ) -> impl Future<Output = PassReport> + Send {
        let controller = &self.controller.settings.name;
        let kind = work.handle.as_ref().map(|handle| handle.kind().name());
        let cluster = self.controller.cluster().map(tracing::field::display);
        let span = tracing::info_span!("reconcile", controller, cluster, kind, object = %work.key, %causes);
        self.run_if_due(work, waited, causes).instrument(span)
    }

    async fn run_if_due(&self, work: &Work, waited: Duration, causes: &Causes) -> PassReport {
        let Some(handle) = &work.handle else { return PassReport::default() };
        let loan = self.controller.memories.lend(work);
        let put_off =
            |next| PassReport { next: Outcome { carried: causes.clone(), ..next }, ..PassReport::default() };
        let object = match self.look_up(handle, &work.key) {
            Ok(None) if !loan.has_deletion() => return PassReport::default(),
            Ok(object) => object,
            Err(unavailable) => {
                return put_off(Outcome { waits: vec![unavailable.wait], ..Outcome::default() });
            }
        };
        let pause =
            object.as_ref().and_then(|object| loan.memory.loops.lock().pause(Some(object), clock::now()));
        if pause.is_some() {
            return put_off(Outcome { requeue_after: pause, ..Outcome::default() });
        }
        let exists = object.is_some();
        let start = self.controller.pass_start(causes);

        let mut deferred = Deferral::new(&self.controller, &loan);
        let mut report = self
            .controller
            .run(&loan, waited, &start, pin!(self.run_pass(handle, object, &loan, &start)))
            .await;
        deferred.sight = report.sight.take();
        drop(deferred);
        let next = &report.next;
        let is_over = !next.retry && next.requeue_after.is_none() && next.waits.is_empty();
        // A pass over a namesake also settles the deletion: `deleted` is not called then.
        if !exists && report.waits_to_lead() {
            loan.leave_deletion_to_leader();
        } else if exists || is_over {
            loan.deletion_handled();
        }
        report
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

    async fn run_pass(
        &self,
        handle: &Arc<ErasedHandle>,
        mut object: Option<Record>,
        loan: &Loan,
        start: &PassStart,
    ) -> PassReport {
        if start.is_standby {
            return Box::pin(self.run_on_standby(handle, object, loan, start)).await;
        }
        let mut has_held_event = false;
        if let Some(object) = object.as_mut().filter(|_| loan.memory.status.lock().has_unsent()) {
            has_held_event = Box::pin(resend_status(handle, object, loan, start)).await;
        }
        let began = self.has_children().then(Moment::now);
        let pass = Arc::new(begin(start, loan, object.clone()));
        let _refuses_later_writes = OnDrop(|| pass.end());
        let cx = Context::new(pass.clone(), handle.clone());
        let detached = pass.children().detach_kept().await;
        let is_paused = pass.is_paused();
        // The rarer paths are boxed here and below, which keeps the future of an ordinary pass small.
        let result = match &object {
            Some(_) if is_paused => {
                Box::pin(pass.children().detach_all_kept()).await.map(|_| Action::done()).map_err(Halt::from)
            }
            Some(object) if object.is_deleting() && self.manages_deletion() => {
                Box::pin(self.finalize(handle, object, &pass, cx)).await
            }
            Some(object) => self.reconcile(handle, object, &pass, cx).await,
            None => Box::pin(self.deleted(handle, &pass, cx)).await,
        };
        // The watches of kinds that the pass has named may have begun with it.
        let detached = match self.controller.settings.permits.let_own_some() {
            true => pass.children().detach_kept().await,
            false => detached,
        };
        let written = pass.status().write().await;
        let (guards, is_event_held) = pass.announce().await;
        has_held_event |= is_event_held && written.is_ok();

        let is_complete = !is_paused && !matches!(result, Err(Halt::Setback(_)));
        if is_complete {
            pass.reads().drop_old_claims();
        }
        let has_pruned = result.as_ref().is_ok_and(|action| action.prune);
        let mut report = pass.finish(if is_complete { Coverage::All } else { Coverage::Some }).await;
        report.guards = guards;
        report.setbacks.extend(detached.err().map(Into::into));
        note_result(&mut report, result);
        match written {
            Ok(is_held) => has_held_event |= is_held,
            Err(error) => report.setbacks.push(error.into()),
        }
        let cause = || Cause::of_object(CauseType::Updated, handle.kind(), loan.work.key.clone()).into();
        report.held_back = has_held_event.then(cause);
        if let Some(began) = began.filter(|_| !is_paused) {
            report.sight = pass.sight(began, has_pruned, &report).await;
        }
        report
    }

    /// Only the hook, without the writes around it.
    async fn run_on_standby(
        &self,
        handle: &Arc<ErasedHandle>,
        object: Option<Record>,
        loan: &Loan,
        start: &PassStart,
    ) -> PassReport {
        let pass = Arc::new(begin(start, loan, object.clone()));
        let _refuses_later_reads = OnDrop(|| pass.end());
        let cx = Context::new(pass.clone(), handle.clone());
        let result = match &object {
            Some(object) if pass.is_paused() || (object.is_deleting() && self.manages_deletion()) => {
                Ok(Action::done())
            }
            Some(object) => self.reconcile(handle, object, &pass, cx).await,
            None => self.deleted(handle, &pass, cx).await,
        };
        if result.is_ok() && !pass.is_paused() {
            pass.reads().drop_old_claims();
        }
        let mut report = pass.finish(Coverage::Some).await;
        note_result(&mut report, result);
        report
    }

    fn has_children(&self) -> bool {
        self.controller.setup.owns_any() || !self.controller.setup.declared.family.is_empty()
    }

    fn manages_deletion(&self) -> bool {
        self.controller.settings.has_cleanup() || self.controller.setup.owns_any()
    }

    fn required(&self) -> impl Iterator<Item = Arc<View>> {
        self.controller.setup.required.iter().flat_map(ErasedSource::members).map(|handle| handle.view())
    }

    async fn reconcile(
        &self,
        handle: &ErasedHandle,
        record: &Record,
        pass: &Pass,
        cx: Context<K>,
    ) -> Result<Action, Halt> {
        let controller = &self.controller;

        let mut object = decode(handle, record, pass)?;
        let mut is_blocked = false;
        for view in self.required().filter(|view| !view.state().is_readable()) {
            // While a kind is probing or syncing, calling `blocked` would only make the status flicker.
            is_blocked |= view.state().is_verdict();
            pass.scope.wakeups.wait_for(view.wait);
        }
        if is_blocked {
            let action = Box::pin(
                controller.guard(&pass.scope.work, async { self.reconciler.blocked(object, cx).await }),
            )
            .await?;
            return Ok(without_pruning(action, "blocked", pass));
        }
        if let Some(view) = self.required().find(|view| !view.state().is_readable()) {
            return Err(view.unavailable(&view.availability).into());
        }
        let leads = cx.is_leader();
        if leads && controller.settings.has_cleanup() && !record.is_deleting() {
            object = Box::pin(self.add_finalizer(record, pass)).await?.unwrap_or(object);
        }
        if leads && has_loose_ends(&controller.setup.declared, &pass.scope.author, record) {
            Box::pin(pass.children().tie_up()).await?;
        }

        let action =
            controller.guard(&pass.scope.work, async { self.reconciler.reconcile(object, cx).await }).await?;
        if action.prune && !pass.scope.leaves_to_leader("pruning") {
            Box::pin(pass.prune()).await?;
        }
        pass.guarding().note_completion(Completion::All);
        Ok(action)
    }

    /// Gives the object as the pass was given it but for its finalizers, if they have changed.
    async fn add_finalizer(&self, given: &Record, pass: &Pass) -> Result<Option<Arc<K>>> {
        let setup = &self.controller.setup;
        let wanted = finalizer_for(&setup.declared, &setup.author, setup.owns_any(), given);
        pass.scope.swap_finalizers(&self.controller.settings.former_finalizers, wanted).await?;
        let primary = pass.scope.primary()?;
        let latest = primary.latest.lock().await.clone();
        if latest.resource_version() == given.resource_version() {
            return Ok(None);
        }
        let mut object: Value = given.parse()?;
        object["metadata"]["finalizers"] = latest.finalizers().into();
        if !primary.is_outdated() {
            object["metadata"]["resourceVersion"] = latest.resource_version().into();
        }
        // The record has been decoded with the finalizers that it had.
        Ok(serde_json::from_value(object).ok().map(Arc::new))
    }

    async fn finalize(
        &self,
        handle: &ErasedHandle,
        record: &Record,
        pass: &Pass,
        cx: Context<K>,
    ) -> Result<Action, Halt> {
        let present = record.finalizers();
        let finalizers = Vec::from_iter(
            self.controller.settings.finalizers().filter(|name| present.contains(name)).cloned(),
        );
        if finalizers.is_empty() {
            pass.children().release_owner().await?;
            return Ok(Action::done());
        }
        for view in self.required() {
            view.installed(&view.availability)?;
        }
        let object = decode(handle, record, pass)?;
        let action = self
            .controller
            .guard(&pass.scope.work, async { self.reconciler.cleanup(object, cx).await })
            .await?;
        let action = without_pruning(action, "cleanup", pass);
        if action.requeue_after.is_none() {
            // Written now, because the object may go with the finalizer.
            pass.status().write_last().await?;
            if pass.children().detach_all_kept().await? && pass.children().release_owner().await? {
                pass.scope.swap_finalizers(&finalizers, None).await?;
            }
        }
        Ok(action)
    }

    async fn deleted(&self, handle: &ErasedHandle, pass: &Pass, cx: Context<K>) -> Result<Action, Halt> {
        if has_only_left(handle, cx.key(), self.controller.transport()).await? {
            return Ok(Action::done());
        }
        let action =
            self.controller.guard(&pass.scope.work, async { self.reconciler.deleted(cx).await }).await?;
        Ok(without_pruning(action, "deleted", pass))
    }
}

fn begin(start: &PassStart, loan: &Loan, object: Option<Record>) -> Pass {
    Pass::new(start.clone(), loan.work.clone(), object, loan.memory.clone(), ClaimLimits::OF_OBJECT)
}

fn note_result(report: &mut PassReport, result: Result<Action, Halt>) {
    match result {
        Ok(action) => {
            report.requested = action.requeue_after;
            report.requeue_after = report.requeue_after.into_iter().chain(action.requeue_after).min();
        }
        Err(Halt::Setback(setback)) => report.setbacks.push(setback),
        Err(Halt::Undecoded(error)) => report.undecoded = Some(error.into()),
    }
}

/// The record logs a failure.
fn decode<K: Decodable>(handle: &ErasedHandle, record: &Record, pass: &Pass) -> Result<Arc<K>, Halt> {
    let decoded = record.decode(handle.reading.keep_decoded);
    decoded
        .inspect_err(|_| pass.scope.sender.log.skip_object(record, "it does not decode"))
        .map_err(Halt::Undecoded)
}

/// Sends the status that an earlier pass has left, and makes `object` what this pass is to see. True if another pass is
/// due. A failure shows at the end of the pass, which tries again.
async fn resend_status(handle: &ErasedHandle, object: &mut Record, loan: &Loan, start: &PassStart) -> bool {
    let pass = begin(start, loan, Some(object.clone()));
    let is_due = pass.status().write().await.unwrap_or(false);
    pass.finish(Coverage::Status).await;
    let Ok(primary) = pass.scope.primary() else { return is_due };
    let latest = primary.latest.lock().await.clone();
    // A write that fails has held back the events that came meanwhile, so this pass must see them.
    let cached = handle.view().find(object.namespace(), object.name());
    let newer = cached
        .filter(|cached| cached.uid() == latest.uid() && cached.version_number() > latest.version_number());
    *object = loan.memory.status.lock().show_unsent(handle, newer.unwrap_or(latest));
    is_due
}

/// Only `reconcile` says which children are wanted, so pruning after another `hook` would delete them all.
fn without_pruning(action: Action, hook: &str, pass: &Pass) -> Action {
    let key = &pass.scope.work.key;
    let line =
        || format!("not pruning the children of {key}: only `reconcile` can ask for that, not `{hook}`");
    pass.scope.skips().note(Skipped::Prune, usize::from(action.prune), line);
    Action { prune: false, ..action }
}
