//! One pass over the world: the snapshot, the reconciler, and the writes that follow it.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use tracing::Instrument;

use super::{
    change::Batch,
    inbox::Inbox,
    snapshot::{Agenda, Snapshot, World},
};
use crate::{
    Causes, WorldReconciler,
    base::{clock, clock::after},
    children::{has_loose_ends, misattached},
    cluster::{ErasedHandle, ErasedSource, WakeReason, Work},
    controller::{
        departure::has_only_left,
        running::{OnDrop, Passes},
        settings::{Granularity, Role},
    },
    guards::Completion,
    object::{Link, Record},
    pass::{Coverage, GuardReport, Pass, PassReport, PassStart, Setback},
    reads::ClaimLimits,
    schedule::{Outcome, Runner},
    values::{
        cause::{Cause, CauseType},
        error::Result,
        state::Wait,
    },
};

/// A pass that leaves out steps cannot tell which claims are still wanted. One with all steps follows this much later.
const CLAIMS_REVIEW: Duration = Duration::from_secs(10);

/// What one pass leaves for the next.
#[derive(Default)]
struct Backlog {
    /// Emptied by a pass that succeeds, so neither a failure nor a cancellation loses a change.
    unhandled: Batch,
    last_succeeded: bool,
    /// False if the last pass has left a status unsent, or was cancelled.
    all_sent: bool,
    /// The owners that are being deleted, and that our finalizer still holds.
    held: BTreeSet<Work>,
}

pub(super) struct WorldRunner<R> {
    inbox: Arc<Inbox>,
    reconciler: R,
    backlog: Mutex<Backlog>,
}

impl<R: WorldReconciler> Runner for WorldRunner<R> {
    fn run<'a>(&'a self, work: &'a Work, waited: Duration, causes: &'a Causes) -> BoxFuture<'a, Outcome> {
        Box::pin(self.pass(work, waited, causes).map(|report| report.next))
    }
}

impl<R: WorldReconciler> Passes for WorldRunner<R> {
    fn pass<'a>(&'a self, work: &'a Work, waited: Duration, causes: &'a Causes) -> BoxFuture<'a, PassReport> {
        let controller = &self.inbox.controller;
        let run = async move {
            let loan = controller.memories.lend(work);
            let start = controller.pass_start(causes);
            controller.run(&loan, waited, &start, pin!(self.run_pass(&start))).await
        };
        Box::pin(
            run.instrument(tracing::info_span!("reconcile", controller = controller.settings.name, cluster = controller.cluster().map(tracing::field::display), %causes)),
        )
    }

    fn all_work(&self) -> Vec<Work> {
        vec![Work::world()]
    }

    fn catch_up<'a>(&'a self, _: &'a Work, _: bool) -> BoxFuture<'a, ()> {
        Box::pin(async { self.inbox.catch_up() })
    }
}

impl<R: WorldReconciler> WorldRunner<R> {
    pub fn new(inbox: Arc<Inbox>, reconciler: R) -> Self {
        Self { inbox, reconciler, backlog: Mutex::default() }
    }

    /// Takes the changes so far, and asks the server about each deletion that may be none. One that gets no answer
    /// waits for a later pass.
    async fn take_changes(&self) -> Vec<Setback> {
        let doubts = {
            let unhandled = &mut self.backlog.lock().unhandled;
            unhandled.absorb(self.inbox.take_changes());
            unhandled.deletions_in_doubt()
        };
        let ask = async |work: &Work| -> Result<()> {
            let Some(handle) = &work.handle else { return Ok(()) };
            let has_left = has_only_left(handle, &work.key, self.inbox.controller.transport()).await?;
            self.backlog.lock().unhandled.end_doubt(handle, &work.key, has_left);
            Ok(())
        };
        self.side_by_side(doubts.iter().map(|work| Box::pin(ask(work)) as _).collect()).await
    }

    /// After [`Self::take_changes`], so that the snapshot holds every change in the batch.
    fn begin(&self, start: &PassStart) -> World {
        let controller = self.inbox.controller.clone();
        let mut backlog = self.backlog.lock();
        let woken = self.inbox.take_woken();
        let mut changes = backlog.unhandled.changes();
        controller.dropped_deletions(std::mem::take(&mut backlog.unhandled.dropped));
        let was_due = self.inbox.take_full_pass();
        let is_full = !std::mem::take(&mut backlog.last_succeeded) || was_due || !woken.is_empty();

        let has_changed_besides = |roles: &[Role]| {
            let ids = ErasedSource::ids(controller.settings.with(roles));
            changes
                .iter()
                .filter_map(|change| change.work()?.handle)
                .any(|handle| !ids.contains(&handle.id()))
        };
        let has_outside_change = has_changed_besides(&[Role::Reported]) || !woken.is_empty();
        let has_new_input = has_changed_besides(&[Role::Owned, Role::Edited, Role::Scaled])
            || woken.values().any(|reason| *reason == WakeReason::Input);
        if !woken.is_empty() {
            let objects = woken.keys().filter(|work| controller.memories.is_cached(work));
            for (handle, key) in objects.filter_map(|work| Some((work.handle.as_ref()?, &work.key))) {
                backlog.unhandled.revisit(handle, key);
            }
            changes = backlog.unhandled.changes();
        }
        let start = controller.with_current_kinds(start.clone());
        let mut views = BTreeMap::new();
        let mut sets = Vec::new();
        for source in controller.settings.sources() {
            let known =
                if let ErasedSource::Set(set) = &source { Some(set.check_enumerated()) } else { None };
            let members = source.members();
            views
                .extend(members.iter().map(|handle| (handle.id(), (handle.clone(), handle.view().frozen()))));
            sets.extend(known.map(|known| (source, known.map(|()| members))));
        }
        World(Arc::new(Snapshot {
            controller,
            changes,
            start,
            is_full,
            has_outside_change,
            has_new_input,
            views,
            sets,
            agenda: Mutex::default(),
        }))
    }

    /// Runs `writes` side by side, and gives the failures.
    async fn side_by_side<'a, E: Into<Setback> + Send>(
        &self,
        writes: Vec<BoxFuture<'a, Result<(), E>>>,
    ) -> Vec<Setback> {
        let limit = match self.inbox.controller.settings.granularity {
            Granularity::World { writes_at_once } => writes_at_once,
            Granularity::Object => 1,
        };
        let results: Vec<_> = futures::stream::iter(writes).buffer_unordered(limit).collect().await;
        results.into_iter().filter_map(Result::err).map(Into::into).collect()
    }

    /// Sends the statuses that earlier passes have left, and gives the objects that had one.
    async fn resend_statuses(&self, start: &PassStart) -> Vec<Work> {
        let controller = &self.inbox.controller;
        let all_sent = std::mem::take(&mut self.backlog.lock().all_sent);
        let unsent = if all_sent { Vec::new() } else { controller.memories.with_unsent_status() };
        let resend = async |work: &Work| {
            let (loan, Some(handle)) = (controller.memories.lend(work), &work.handle) else { return Ok(()) };
            let Some(object) = handle.view().find(work.key.namespace(), work.key.name()) else {
                return Ok(());
            };
            let pass = Pass::new(
                start.clone(),
                work.clone(),
                Some(object),
                loan.memory.clone(),
                ClaimLimits::OF_OBJECT,
            );
            let written = self.write_status(&pass).await;
            pass.finish(Coverage::Status).await;
            written
        };
        // A failure shows at the end of the pass, which tries again.
        self.side_by_side(unsent.iter().map(|work| Box::pin(resend(work)) as _).collect()).await;
        unsent
    }

    /// Shows in the snapshot the statuses that are still unsent, and has the end of the pass send them.
    fn show_unsent(&self, world: &World, unsent: &[Work]) {
        for (work, (handle, object)) in unsent.iter().filter_map(|work| Some((work, world.find(work)?))) {
            let shown =
                self.inbox.controller.memories.lend(work).memory.status.lock().show_unsent(handle, object);
            if let Ok(Ok(Some(lane))) = world.view(handle).map(|view| view.lane(shown.namespace())) {
                lane.store.show_instead(shown.clone());
            }
            world.pass(Some((handle, &shown)));
        }
    }

    async fn run_pass(&self, start: &PassStart) -> PassReport {
        let unsent = if start.is_standby { Vec::new() } else { self.resend_statuses(start).await };
        let unanswered = self.take_changes().await;
        let world = self.begin(start);
        let _refuses_later_writes = OnDrop(|| drop(world.close()));
        self.show_unsent(&world, &unsent);
        let result = self
            .inbox
            .controller
            .guard(&Work::world(), async { self.reconciler.reconcile(world.clone()).await })
            .await;
        let succeeded = result.is_ok();
        let mut setbacks = Vec::from_iter(result.err());

        let mut prunes = std::mem::take(&mut world.0.agenda.lock().prunes);
        prunes.retain(|(pass, _)| succeeded && !pass.scope.leaves_to_leader("pruning"));
        let prunes = prunes.iter().map(|(pass, kind)| Box::pin(self.prune(&world, pass, kind.clone())) as _);
        setbacks.extend(self.side_by_side(prunes.collect()).await);
        let mut guards = GuardReport::default();
        if world.is_leader() {
            let is_good = setbacks.is_empty();
            setbacks.extend(self.write_statuses(&world).await);
            guards = self.announce(&world, is_good).await;
            setbacks.extend(self.detach_kept(&world).await);
            setbacks.extend(self.keep_children_finalizers(&world).await);
        }
        if succeeded {
            self.drop_old_claims(&world);
        }

        let agenda = world.close();
        let waits = self
            .finish(&agenda, if world.0.is_full && succeeded { Coverage::All } else { Coverage::Some })
            .await;
        let all_sent = agenda.passes.values().all(|(_, loan)| !loan.memory.status.lock().has_unsent());
        let mut backlog = self.backlog.lock();
        // One whose object could not be read in this pass is still to be sent.
        backlog.all_sent = all_sent && unsent.is_empty() && world.is_leader();
        // Work that waits for a watch was not done, so the next pass must not skip it.
        backlog.last_succeeded = setbacks.is_empty() && waits.is_empty();
        if setbacks.is_empty() {
            backlog.unhandled.handled();
        }
        setbacks.extend(unanswered);
        PassReport {
            setbacks,
            guards,
            requeue_after: self.inbox.until_full_pass(),
            waits,
            ..PassReport::default()
        }
    }

    /// Ends the pass of each object, and gives the watches that any of them waits for.
    async fn finish(&self, agenda: &Agenda, coverage: Coverage) -> Vec<Wait> {
        let mut delay = agenda.requeue_after;
        let mut waits = Vec::new();
        let reports = join_all(agenda.passes.values().map(|(pass, _)| pass.finish(coverage))).await;
        for (work, report) in agenda.passes.keys().zip(reports) {
            if report.requeue_after.is_some() || !report.waits.is_empty() {
                self.inbox.revisit(work);
            }
            delay = delay.into_iter().chain(report.requeue_after).min();
            waits.extend(report.waits);
        }
        if let Some(delay) = delay {
            self.inbox.ask_for_full_pass(after(clock::now(), delay));
        }
        waits.sort_by_key(|wait| (wait.watch, wait.epoch));
        waits.dedup_by_key(|wait| wait.watch);
        waits
    }

    /// If a step of a workflow did not run, its children would look unwanted. Pruning then waits for a pass in which
    /// it does.
    async fn prune(&self, world: &World, pass: &Pass, kind: Option<ErasedSource>) -> Result<()> {
        let children = pass.children();
        children.abandon().await?;
        let kinds = kind.map_or_else(|| children.owned_kinds(), |kind| Ok(vec![kind]))?;
        let left_out = world.0.agenda.lock().left_out.clone();
        let own = world.0.agenda.lock().passes.get(&Work::world()).map(|(own, _)| own.clone());
        if own.is_some_and(|own| own.reads().has_new_answers()) {
            return Err(children.outdated_answers());
        }
        if !left_out.unchanged && left_out.unknown.is_empty() {
            return children.prune(&kinds).await;
        }
        if !children.unwanted(&kinds)?.is_empty() {
            pass.guarding().note_not_pruning();
            self.inbox.revisit(&pass.scope.work);
            match left_out.unknown.is_empty() {
                true => self.inbox.ask_for_full_pass(clock::now()),
                false => left_out.unknown.into_iter().for_each(|wait| pass.scope.wakeups.wait_for(wait)),
            }
        }
        Ok(())
    }

    /// A reconciler may pass over the objects that have not changed, so those keep their claims.
    fn drop_old_claims(&self, world: &World) {
        let controller = &self.inbox.controller;
        if controller.setup.reader.claims() == 0
            && !controller.setup.reader.travel.as_ref().is_some_and(|travel| travel.fleet.is_used())
        {
            return;
        }
        let left_out = world.0.agenda.lock().left_out.clone();
        let mut due = std::mem::take(&mut world.0.agenda.lock().visited);
        due.extend(world.changes().iter().filter_map(|change| change.work()).chain([Work::world()]));
        for work in due.iter().filter(|work| controller.memories.has_claims(work)) {
            let object = world.find(work);
            if object.is_none() && work.handle.is_some() {
                continue;
            }
            let pass = world.pass(object.as_ref().map(|(handle, object)| (*handle, object)));
            if !left_out.unchanged && left_out.unknown.is_empty() {
                pass.reads().drop_old_claims();
            } else if pass.reads().has_old_claims() {
                pass.scope.wakeups.wake_after(CLAIMS_REVIEW);
            }
        }
    }

    async fn write_statuses(&self, world: &World) -> Vec<Setback> {
        let passes = Vec::from_iter(world.0.agenda.lock().passes.values().map(|(pass, _)| pass.clone()));
        self.side_by_side(passes.iter().map(|pass| Box::pin(self.write_status(pass)) as _).collect()).await
    }

    /// `is_good` if the reconciler and the pruning have succeeded.
    async fn announce(&self, world: &World, is_good: bool) -> GuardReport {
        let announced = Mutex::new(GuardReport::default());
        let (completion, passes) = {
            let Agenda { left_out, passes, visited, .. } = &*world.0.agenda.lock();
            let completion = match left_out {
                _ if !is_good || !left_out.unknown.is_empty() => Completion::Unfinished,
                _ if left_out.unchanged => Completion::Changes,
                _ => Completion::All,
            };
            (completion, Vec::from_iter(visited.iter().filter_map(|work| Some(passes.get(work)?.0.clone()))))
        };
        let announce = async |pass: &Pass| {
            pass.guarding().note_completion(completion);
            let has_held_event = async {
                let (report, has_held_event) = pass.announce().await;
                let all = &mut *announced.lock();
                all.is_holding |= report.is_holding;
                all.is_confirmed |= report.is_confirmed;
                Ok(has_held_event)
            };
            self.revisit_after(&pass.scope.work, has_held_event).await
        };
        self.side_by_side(passes.iter().map(|pass| Box::pin(announce(pass)) as _).collect()).await;
        let announced = announced.into_inner();
        // Only a pass with every step can tell what is still held.
        if completion == Completion::Changes && announced.is_holding {
            self.inbox.ask_for_full_pass(clock::now());
        }
        announced
    }

    async fn write_status(&self, pass: &Pass) -> Result<()> {
        self.revisit_after(&pass.scope.work, pass.status().write()).await
    }

    /// `write` gives true if it has held back an event.
    async fn revisit_after(&self, work: &Work, write: impl Future<Output = Result<bool>>) -> Result<()> {
        // An edit that arrives during the write is held back, and would be lost if the write failed or was cancelled.
        let revisits = OnDrop(|| self.inbox.revisit(work));
        if write.await? {
            drop(revisits);
            let cause = |handle: &Arc<ErasedHandle>| {
                Cause::of_object(CauseType::Updated, handle.kind(), work.key.clone())
            };
            work.handle.iter().for_each(|handle| self.inbox.wake(&cause(handle)));
        } else {
            std::mem::forget(revisits);
        }
        Ok(())
    }

    /// The objects that have changed, and the owners of changed children that are kept or name them in annotations.
    fn changed_or_owning(&self, world: &World) -> BTreeSet<Work> {
        let mut found = BTreeSet::from_iter(world.changes().iter().filter_map(|change| change.work()));
        let children = Vec::from_iter(found.iter().filter_map(|work| Some(world.find(work)?.1)));
        let owners = children.iter().flat_map(|child| {
            child.owners().filter(|owner| owner.link == Link::Annotation || child.is_kept())
        });
        for owner in owners {
            for (handle, view) in world.0.views.values() {
                let named = view.find(owner.namespace, owner.name).filter(|object| owner.names(object));
                found.extend(named.map(|object| Work::object(handle, &object)));
            }
        }
        found
    }

    async fn detach_kept(&self, world: &World) -> Vec<Setback> {
        let setup = &self.inbox.controller.setup;
        let due = if setup.owns_any() { self.changed_or_owning(world) } else { BTreeSet::new() };
        let has_any = |(_, owner): &(_, Record)| {
            !misattached(&setup.declared, &setup.reader, &setup.author, owner).is_empty()
        };
        let owners = Vec::from_iter(due.iter().filter_map(|work| world.find(work)).filter(has_any));
        let detach =
            async |handle, owner| world.pass(Some((handle, owner))).children().detach_kept().await.map(drop);
        self.side_by_side(
            owners.iter().map(|(handle, owner)| Box::pin(detach(*handle, owner)) as _).collect(),
        )
        .await
    }

    /// Puts the finalizer on owners of annotated children, and sees to those that are being deleted.
    async fn keep_children_finalizers(&self, world: &World) -> Vec<Setback> {
        let controller = &self.inbox.controller;
        let setup = &controller.setup;
        if !setup.owns_any() {
            return Vec::new();
        }
        let reported = ErasedSource::ids(controller.settings.with(&[Role::Reported]));
        let mut due = self.changed_or_owning(world);
        due.extend(self.backlog.lock().held.clone());
        let is_due = |(handle, owner): &(&Arc<ErasedHandle>, Record)| match owner.is_deleting() {
            true => owner.is_deleting_with(&setup.author.qualified_name),
            false => reported.contains(&handle.id()) && has_loose_ends(&setup.declared, &setup.author, owner),
        };
        let owners = Vec::from_iter(due.iter().filter_map(|work| world.find(work)).filter(is_due));
        let deleting = owners.iter().filter(|(_, owner)| owner.is_deleting());
        self.backlog.lock().held = deleting.map(|(handle, owner)| Work::object(handle, owner)).collect();
        let keep = async |handle, owner: &Record| {
            let pass = world.pass(Some((handle, owner)));
            match owner.is_deleting() {
                true => {
                    let released = pass.children().release_owner().await;
                    if setup.reader.permits.let_own_some() && pass.announce().await.1 {
                        self.inbox.revisit(&pass.scope.work);
                    }
                    released.map(drop)
                }
                false => pass.children().tie_up().await,
            }
        };
        self.side_by_side(owners.iter().map(|(handle, owner)| Box::pin(keep(*handle, owner)) as _).collect())
            .await
    }
}
