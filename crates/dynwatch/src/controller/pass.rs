//! One pass over one object: which hook runs, and the writes around it.

use std::{
    marker::PhantomData,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use tracing::Instrument;

use super::{
    Role, Setback, Station,
    triggers::{Remembered, Triggers},
};
use crate::{
    Action, Context, Decodable, Error, Reconciler, State,
    informer::View,
    object::{LastDecoded, Record},
    queue::{Outcome, Runner, Work},
    selector::Fields,
    server::{Query, Selection},
    watch::{Group, Member},
    writes::Scope,
};

pub(super) struct Passes<K, R> {
    triggers: Arc<Triggers>,
    reconciler: R,
    reconciles: PhantomData<fn() -> K>,
}

/// Refuses further writes, also when the pass is cancelled.
struct EndsScope<'a>(&'a Scope);

impl Drop for EndsScope<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl<K: Decodable, R: Reconciler<K>> Runner for Passes<K, R> {
    fn run<'a>(
        &'a self,
        work: &'a Work,
        queued_for: Duration,
        decoded: &'a mut LastDecoded,
    ) -> BoxFuture<'a, Outcome> {
        let Some(member) = &work.member else { return Box::pin(std::future::ready(Outcome::default())) };
        let controller = &self.station().settings.name;
        let span =
            tracing::info_span!("reconcile", controller, kind = member.kind().name(), object = %work.key);
        Box::pin(self.pass(member, work, queued_for, decoded).instrument(span))
    }
}

impl<K: Decodable, R: Reconciler<K>> Passes<K, R> {
    pub fn new(triggers: Arc<Triggers>, reconciler: R) -> Self {
        Self { triggers, reconciler, reconciles: PhantomData }
    }

    fn station(&self) -> &Arc<Station> {
        &self.triggers.station
    }

    async fn pass(
        &self,
        member: &Arc<Member>,
        work: &Work,
        queued_for: Duration,
        decoded: &mut LastDecoded,
    ) -> Outcome {
        let (station, started) = (self.station(), Instant::now());
        // Read before the cache: a deletion is noted after the cache shows it.
        let deletion = self.triggers.deletions.lock().pending(work);
        let object = match self.triggers.look_up(member, work) {
            Ok(object) => object,
            Err(unavailable) => return Outcome { waits: vec![unavailable.wait], ..Outcome::default() },
        };
        let Remembered { writes, mut logged_failure } =
            self.triggers.remembered.lock().remove(work).unwrap_or_default();
        if object.is_none() && deletion.is_none() {
            return Outcome::default();
        }

        let subject = object.clone().map(|object| (member.clone(), object));
        let scope = Arc::new(Scope::new(station.writer.clone(), subject, writes));
        let _ends = EndsScope(&scope);
        let cx = Context::new(station.clone(), scope.clone(), member.clone(), work.key.clone());
        let result = match &object {
            Some(object) if object.is_deleting() && self.manages_deletion() => {
                Box::pin(self.finalize(member, object, &scope, cx)).await
            }
            Some(object) => self.reconcile(member, object, &scope, cx, decoded).await,
            None => Box::pin(self.deleted(member, cx)).await,
        };
        let (mut outcome, mut setbacks, complete) = (Outcome::default(), Vec::new(), result.is_ok());
        match result {
            Ok(action) => outcome.requeue_after = action.requeue_after,
            Err(setback) => setbacks.push(setback),
        }
        match scope.write_status().await {
            Ok(true) => outcome.requeue_after = Some(Duration::ZERO),
            Ok(false) => {}
            Err(error) => setbacks.push(error.into()),
        }

        let writes;
        (writes, outcome.waits) = scope.conclude(complete);
        let (outcome, ending) = station.judge(&setbacks, outcome, &mut logged_failure);
        station.metrics.record(ending, queued_for, started.elapsed());
        let is_over = !outcome.retry && outcome.requeue_after.is_none() && outcome.waits.is_empty();
        if let Some(deletion) = deletion.filter(|_| object.is_some() || is_over) {
            self.triggers.deletions.lock().handled(work, deletion);
        }
        if (object.is_some() || !is_over) && (!writes.is_empty() || logged_failure.is_some()) {
            self.triggers.remembered.lock().insert(work.clone(), Remembered { writes, logged_failure });
        }
        outcome
    }

    fn manages_deletion(&self) -> bool {
        self.station().settings.finalizer.is_some() || !self.station().writer.owned.is_empty()
    }

    fn required(&self) -> impl Iterator<Item = Arc<View>> {
        self.station().settings.with(&[Role::Required]).flat_map(Group::members).map(|member| member.view())
    }

    async fn reconcile(
        &self,
        member: &Member,
        record: &Record,
        scope: &Scope,
        cx: Context<K>,
        decoded: &mut LastDecoded,
    ) -> Result<Action, Setback> {
        let station = self.station();
        record.mark_reconciled();
        // Logged once by the record. Retrying cannot help until the object changes.
        let Ok(object) = decoded.decode(record, member.reading.keep_decoded) else {
            return Ok(Action::done());
        };
        let mut blocked = false;
        for view in self.required().filter(|view| !view.state().is_readable()) {
            // Where a verdict is moments away, `blocked` would only make the status flicker.
            blocked |= view.state().is_verdict();
            scope.wait_for(view.wait);
        }
        if blocked {
            return Box::pin(station.guard(async { self.reconciler.blocked(object, cx).await })).await;
        }
        if let Some(view) = self.required().find(|view| !view.state().is_readable()) {
            return Err(view.unavailable(&view.availability).into());
        }

        if let Some(finalizer) = station.settings.finalizer.as_ref().filter(|_| !record.is_deleting()) {
            Box::pin(scope.set_finalizer(finalizer, true)).await?;
        }
        if station.writer.lacks_children_finalizer(record) {
            Box::pin(scope.set_finalizer(&station.writer.children_finalizer, true)).await?;
        }
        let action = station.guard(async { self.reconciler.reconcile(object, cx).await }).await?;
        if action.prune {
            Box::pin(scope.prune(&station.writer.owned)).await?;
        }
        Ok(action)
    }

    async fn finalize(
        &self,
        member: &Member,
        record: &Record,
        scope: &Scope,
        cx: Context<K>,
    ) -> Result<Action, Setback> {
        let (station, held_by) = (self.station(), record.finalizers());
        if let Some(finalizer) = station.settings.finalizer.as_ref().filter(|name| held_by.contains(name)) {
            for view in self.required() {
                view.installed(&view.availability)?;
            }
            let Ok(object) = record.decode::<K>(member.reading.keep_decoded) else {
                return Ok(Action::done());
            };
            let action = station.guard(async { self.reconciler.cleanup(object, cx).await }).await?;
            if action.requeue_after.is_some() {
                return Ok(action);
            }
            // While the object is still there to take it.
            scope.write_status().await?;
            scope.release_children().await?;
            scope.set_finalizer(finalizer, false).await?;
        } else {
            scope.release_children().await?;
        }
        Ok(Action::done())
    }

    async fn deleted(&self, member: &Member, cx: Context<K>) -> Result<Action, Setback> {
        if self.has_only_left(member, &cx).await? {
            return Ok(Action::done());
        }
        self.station().guard(async { self.reconciler.deleted(cx).await }).await
    }

    /// A watch tells of an object that leaves its selector as if it were deleted.
    async fn has_only_left(&self, member: &Member, cx: &Context<K>) -> Result<bool, Error> {
        let (view, identity) = (member.view(), &member.informer().identity);
        let Some(served) = view.served().filter(|_| !identity.selection.is_everything()) else {
            return Ok(false);
        };
        if view.state() == State::Absent {
            return Ok(view.lanes.values().any(|lane| lane.lives_on));
        }
        let selection = Selection { fields: Fields::named(cx.key().name()), ..Selection::default() };
        let query = Query { served: served.clone(), namespace: cx.key().namespace().into(), selection };
        match query.sample(&self.station().writer.transport).await {
            // The kind has gone, or this version of it; its watch will soon tell which.
            Err(fault) if fault.is_not_found() => Err(view.unavailable(&view.availability).into()),
            Err(fault) => Err(fault.during(format!("look for {} {}", served.kind, cx.key()))),
            Ok(page) => Ok(!page.records.is_empty()),
        }
    }
}
