//! One pass over the world: the snapshot, the reconciler, and the writes that follow it.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, future::BoxFuture};
use parking_lot::Mutex;
use tracing::Instrument;

use super::{World, WorldReconciler, change::Batch, inbox::Inbox, snapshot::Snapshot};
use crate::{
    base::clock::{self, after},
    controller::{Attempt, OnDrop, Role, Setback, guard, run_pass},
    object::Record,
    queue::{Outcome, Runner, Work},
    values::error::Result,
    watch::ErasedSource,
    writes::{Scope, annotated, finalizer, prune, status},
};

const STATUS_WRITES_AT_ONCE: usize = 8;

/// What one pass leaves for the next.
#[derive(Default)]
struct Backlog {
    /// Emptied by a pass that succeeds, so neither a failure nor a cancellation loses a change.
    unhandled: Batch,
    last_succeeded: bool,
}

pub(super) struct WorldRunner<R> {
    inbox: Arc<Inbox>,
    reconciler: R,
    backlog: Mutex<Backlog>,
}

impl<R: WorldReconciler> Runner for WorldRunner<R> {
    fn run<'a>(&'a self, work: &'a Work, queued_for: Duration) -> BoxFuture<'a, Outcome> {
        let controller = &self.inbox.controller;
        let run = async move {
            let loan = controller.memories.lend(work);
            run_pass(controller, &loan, queued_for, pin!(self.pass())).await
        };
        Box::pin(run.instrument(tracing::info_span!("reconcile", controller = controller.settings.name)))
    }
}

impl<R: WorldReconciler> WorldRunner<R> {
    pub fn new(inbox: Arc<Inbox>, reconciler: R) -> Self {
        Self { inbox, reconciler, backlog: Mutex::default() }
    }

    /// The batch is taken first, so that the snapshot holds every change in it.
    fn begin(&self) -> World {
        let (controller, mut backlog) = (self.inbox.controller.clone(), self.backlog.lock());
        let changes = backlog.unhandled.absorb(self.inbox.take_changes());
        controller.dropped_deletions(std::mem::take(&mut backlog.unhandled.dropped));
        let was_due = self.inbox.take_full_pass();
        let is_full = !std::mem::take(&mut backlog.last_succeeded) || was_due;

        let (mut views, mut sets) = (BTreeMap::new(), Vec::new());
        for source in controller.settings.sources() {
            let known =
                if let ErasedSource::Set(set) = &source { Some(set.check_enumerated()) } else { None };
            let members = source.members();
            views
                .extend(members.iter().map(|handle| (handle.id(), (handle.clone(), handle.view().frozen()))));
            sets.extend(known.map(|known| (source, known.map(|()| members))));
        }
        World(Arc::new(Snapshot { controller, changes, is_full, views, sets, writes: Mutex::default() }))
    }

    async fn pass(&self) -> Attempt {
        let world = self.begin();
        let _refuses_later_writes = OnDrop(|| drop(world.end()));
        let result =
            guard(&self.inbox.controller, async { self.reconciler.reconcile(world.clone()).await }).await;
        let mut setbacks = Vec::from_iter(result.err());

        let prunes = std::mem::take(&mut world.0.writes.lock().prunes);
        let succeeded = setbacks.is_empty();
        for (owner, scope, kind) in prunes.into_iter().filter(|_| succeeded) {
            setbacks.extend(self.prune(&world, &owner, &scope, kind).await.err().map(Setback::from));
        }
        setbacks.extend(self.write_statuses(&world).await);
        setbacks.extend(self.keep_children_finalizers(&world).await);

        let (writes, mut waits) = (world.end(), Vec::new());
        for (work, (scope, _loan)) in writes.scopes {
            let put_off = scope.conclude(world.0.is_full && succeeded);
            if !put_off.is_empty() {
                self.inbox.revisit(&work);
            }
            waits.extend(put_off);
        }
        waits.sort_by_key(|wait| (wait.watch, wait.epoch));
        waits.dedup_by_key(|wait| wait.watch);
        if let Some(delay) = writes.requeue_after {
            self.inbox.ask_for_full_pass(after(clock::now(), delay));
        }

        let mut backlog = self.backlog.lock();
        // Work that waits for a watch was not done, so the next pass must not skip it.
        backlog.last_succeeded = setbacks.is_empty() && waits.is_empty();
        if setbacks.is_empty() {
            backlog.unhandled = Batch::default();
        }
        Attempt { setbacks, requeue_after: self.inbox.until_full_pass(), waits }
    }

    /// If a step of a workflow did not run, its children would look unwanted. Pruning then waits for a pass in which
    /// it does.
    async fn prune(&self, world: &World, owner: &Work, scope: &Scope, kind: ErasedSource) -> Result<()> {
        let (kinds, left_out) = ([kind], world.0.writes.lock().left_out.clone());
        if !left_out.unchanged && left_out.unknown.is_empty() {
            return prune::prune(scope, &kinds).await;
        }
        if !prune::unwanted(scope, &kinds)?.is_empty() {
            self.inbox.revisit(owner);
            match left_out.unknown.is_empty() {
                true => self.inbox.ask_for_full_pass(clock::now()),
                false => left_out.unknown.into_iter().for_each(|wait| scope.wait_for(wait)),
            }
        }
        Ok(())
    }

    async fn write_statuses(&self, world: &World) -> Vec<Setback> {
        let scopes: Vec<_> = world
            .0
            .writes
            .lock()
            .scopes
            .iter()
            .map(|(work, (scope, _))| (work.clone(), scope.clone()))
            .collect();
        let write = async |(work, scope): (Work, Arc<Scope>)| -> Result<(), Setback> {
            // An edit that arrives during the write is held back, and would be lost if the write failed or was cancelled.
            let revisits = OnDrop(|| self.inbox.revisit(&work));
            if status::write(&scope).await? {
                drop(revisits);
                self.inbox.wake();
            } else {
                std::mem::forget(revisits);
            }
            Ok(())
        };
        let writes: Vec<BoxFuture<'_, _>> =
            scopes.into_iter().map(|scope| Box::pin(write(scope)) as _).collect();
        let results: Vec<_> =
            futures::stream::iter(writes).buffer_unordered(STATUS_WRITES_AT_ONCE).collect().await;
        results.into_iter().filter_map(Result::err).collect()
    }

    /// Puts the finalizer on owners of annotated children, and sees to those that are being deleted.
    async fn keep_children_finalizers(&self, world: &World) -> Vec<Setback> {
        let (controller, mut setbacks) = (&self.inbox.controller, Vec::new());
        let (writer, reported) =
            (&controller.writer, ErasedSource::ids(controller.settings.with(&[Role::Reported])));
        for (handle, view) in world.0.views.values().filter(|_| !writer.owned.is_empty()) {
            let is_reported = reported.contains(&handle.id());
            let is_due = |owner: &Record| match owner.is_deleting() {
                true => owner.finalizers().contains(&writer.children_finalizer),
                false => is_reported && annotated::lacks_finalizer(writer, owner),
            };
            for owner in Vec::from_iter(view.readable().filter(is_due)) {
                let scope = world.scope(Some((handle, &owner)));
                let kept = match owner.is_deleting() {
                    true => annotated::release_children(&scope).await,
                    false => finalizer::set(&scope, &writer.children_finalizer, true).await,
                };
                setbacks.extend(kept.err().map(Setback::from));
            }
        }
        setbacks
    }
}
