//! What a world reconciler is given: the changes, a snapshot, and ways to write.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;

use crate::{
    Applied, Apply, Cache, Causes, Change, Context, Decodable, Delete, Desired, EditGroup, Entry, Error,
    Handle, KindSet, Presence, Unavailable, Watch,
    cluster::{ErasedHandle, ErasedSource, View, Work},
    controller::{settings::undeclared, state::ControllerState},
    object::Record,
    pass::{Loan, Pass, PassStart},
    reads::ClaimLimits,
    values::{error::Result, state::Wait},
};

type SetMembers = Result<Vec<Arc<ErasedHandle>>, Unavailable>;

/// Why steps of a workflow did not run.
#[derive(Clone, Default)]
pub(super) struct LeftOut {
    pub unchanged: bool,
    /// The required kinds that are not known to be installed or absent.
    pub unknown: Vec<Wait>,
}

#[derive(Default)]
pub(super) struct Agenda {
    pub left_out: LeftOut,
    /// By the object that they write for. The world's own key stands for the objects without an owner.
    pub passes: BTreeMap<Work, (Arc<Pass>, Loan)>,
    /// The objects that the reconciler has asked a context for, or has pruned for.
    pub visited: BTreeSet<Work>,
    /// The pass of the owner, and the watch to prune, or `None` for all.
    pub prunes: Vec<(Arc<Pass>, Option<ErasedSource>)>,
    pub requeue_after: Option<Duration>,
    ended: bool,
}

impl Drop for Agenda {
    fn drop(&mut self) {
        self.passes.values().for_each(|(pass, _)| pass.end());
    }
}

pub(super) struct Snapshot {
    pub controller: Arc<ControllerState>,
    pub changes: Vec<Change>,
    pub start: PassStart,
    /// Every step is to run, whatever has changed: this is the first pass, a retry, or one that a timer asked for.
    pub is_full: bool,
    /// Something has changed besides the objects that are reported on.
    pub has_outside_change: bool,
    /// Something has changed besides the objects that are written, so a new body does not follow from the last write.
    pub has_new_input: bool,
    pub views: BTreeMap<u64, (Arc<ErasedHandle>, View)>,
    pub sets: Vec<(ErasedSource, SetMembers)>,
    pub agenda: Mutex<Agenda>,
}

/// One pass of a [`WorldReconciler`](crate::WorldReconciler). It is cheap to clone.
///
/// Its reads come from a snapshot of the controller's watches, which stays the same for the whole pass
/// and so does not show the pass's own writes. Taking it decodes nothing and copies no bodies.
#[derive(Clone)]
pub struct World(pub(super) Arc<Snapshot>);

impl World {
    /// What has changed since the last pass that succeeded, one entry per object. The snapshot is at
    /// least as new. In the first pass, every object is `Added`.
    pub fn changes(&self) -> &[Change] {
        &self.0.changes
    }

    /// Why this pass runs. Unlike [`Self::changes`], they are not complete, and are only for people.
    pub fn causes(&self) -> &Causes {
        &self.0.start.causes
    }

    /// As [`Context::is_planning`].
    pub fn is_planning(&self) -> bool {
        self.0.start.setup.layers.is_dry_run
    }

    /// As [`Context::is_leader`].
    pub fn is_leader(&self) -> bool {
        !self.0.start.is_standby
    }

    /// As [`Context::cluster`].
    pub fn cluster(&self) -> Option<&crate::Key> {
        self.0.controller.cluster()
    }

    pub(super) fn view(&self, handle: &ErasedHandle) -> Result<&View> {
        Ok(&self.0.views.get(&handle.id()).ok_or_else(|| undeclared(&handle.kind().to_string()))?.1)
    }

    /// As [`Handle::installed`], at the time of the snapshot.
    ///
    /// # Errors
    /// [`Error::Unavailable`] when it is not known; [`Error::Invalid`] for a watch that the controller has
    /// not declared.
    pub fn installed<K>(&self, watch: &Handle<K>) -> Result<Option<Cache<K>>> {
        watch.erased.installed(self.view(&watch.erased)?)
    }

    /// As [`Handle::installed_in`], at the time of the snapshot.
    ///
    /// # Errors
    /// As [`Self::installed`] and [`Handle::installed_in`].
    pub fn installed_in<K>(&self, watch: &Handle<K>, namespace: &str) -> Result<Option<Cache<K>>> {
        watch.erased.installed_in(self.view(&watch.erased)?, namespace)
    }

    /// Every object of a watch, sorted by namespace and name; none if the kind is not installed.
    ///
    /// # Errors
    /// As [`Self::installed`].
    #[doc(alias = "list")]
    pub fn entries<K>(&self, watch: &Handle<K>) -> Result<Vec<Entry<K>>> {
        let mut entries = self.installed(watch)?.map(|cache| cache.entries()).unwrap_or_default();
        entries.sort_by(|a, b| (a.namespace(), a.name()).cmp(&(b.namespace(), b.name())));
        Ok(entries)
    }

    /// As [`KindSet::members`], at the time of the snapshot.
    ///
    /// # Errors
    /// As [`Self::installed`].
    pub fn members<K>(&self, set: &KindSet<K>) -> Result<Vec<Handle<K>>> {
        let source = ErasedSource::of(set);
        let (_, members) = (self.0.sets.iter().find(|(known, _)| known.is_same(&source)))
            .ok_or_else(|| undeclared(&source.name()))?;
        Ok(members.clone()?.into_iter().map(Handle::new).collect())
    }

    /// As [`Context::get`], on behalf of the whole world. It is not part of the snapshot. A change causes a pass in
    /// which every step runs, until a pass succeeds without this read.
    ///
    /// # Errors
    /// As [`Context::get`], but a world can make 100,000 reads of 256 kinds.
    pub async fn get<K: Decodable>(
        &self,
        watch: Watch<K>,
        namespace: &str,
        name: &str,
    ) -> Result<Presence<K>> {
        self.pass(None).reads().get(watch, namespace, name).await
    }

    /// As [`Context::list`], on behalf of the whole world.
    ///
    /// # Errors
    /// As [`Context::list`], with the limits of [`Self::get`].
    pub async fn list<K>(&self, watch: Watch<K>) -> Result<Option<Vec<Entry<K>>>> {
        self.pass(None).reads().list(watch).await
    }

    /// The pass on behalf of one object, or with `None` of the world itself.
    pub(super) fn pass(&self, object: Option<(&Arc<ErasedHandle>, &Record)>) -> Arc<Pass> {
        let (work, limits) = match object {
            Some((handle, object)) => (Work::object(handle, object), ClaimLimits::OF_OBJECT),
            None => (Work::world(), ClaimLimits::OF_WORLD),
        };
        let object = object.map(|(_, object)| object.clone());
        let begin = |memory| Arc::new(Pass::new(self.0.start.clone(), work.clone(), object, memory, limits));
        let mut agenda = self.0.agenda.lock();
        if agenda.ended {
            let pass = begin(Arc::default());
            pass.end();
            return pass;
        }
        let (pass, _) = agenda.passes.entry(work.clone()).or_insert_with_key(|work| {
            let loan = self.0.controller.memories.lend(work);
            let mut loops = loan.memory.loops.lock();
            loops.has_outside_change = self.0.has_outside_change;
            if self.0.has_new_input {
                loops.note_new_input();
            }
            drop(loops);
            (begin(loan.memory.clone()), loan)
        });
        pass.clone()
    }

    /// An object in the snapshot, with its watch.
    pub(super) fn find(&self, work: &Work) -> Option<(&Arc<ErasedHandle>, Record)> {
        let (handle, view) = self.0.views.get(&work.handle.as_ref()?.id())?;
        Some((handle, view.find(work.key.namespace(), work.key.name())?))
    }

    /// Begins no more passes, and gives what this one has asked for. Dropping that refuses all further writes.
    pub(super) fn close(&self) -> Agenda {
        let mut closed = Agenda::default();
        closed.ended = true;
        std::mem::replace(&mut *self.0.agenda.lock(), closed)
    }

    /// Writes on behalf of an object in the snapshot: its status, and children that it owns. Each
    /// object's status is written once, when the pass ends. The context reads the live caches, not the
    /// snapshot. It creates no child for an object that is being deleted, so skip those.
    ///
    /// When something changes that it has [read](Context::get), or a child of a kind that it has
    /// [named](Context::owns), the object is among the changes of a pass in which every step runs. That lasts until a
    /// pass succeeds without the read, though it had the object among its changes or asked for its context.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the entry is not from this snapshot.
    pub fn context<K>(&self, object: &Entry<K>) -> Result<Context<K>> {
        let (handle, pass) = self.pass_of(&object.record)?;
        self.0.agenda.lock().visited.insert(Work::object(handle, &object.record));
        Ok(Context::new(pass, handle.clone()))
    }

    fn pass_of(&self, object: &Record) -> Result<(&Arc<ErasedHandle>, Arc<Pass>)> {
        let holds = |view: &View| {
            view.find(object.namespace(), object.name())
                .is_some_and(|held| held.address() == object.address())
        };
        let (handle, _) = (self.0.views.values().find(|(_, view)| holds(view))).ok_or_else(|| {
            Error::invalid("entry", &format!("{object:?}"), "it is not from this pass's snapshot")
        })?;
        Ok((handle, self.pass(Some((handle, object)))))
    }

    /// As [`Context::apply`], for an object without an owner. It needs a namespace if its kind has one.
    pub fn apply<K>(&self, watch: &Handle<K>, desired: impl Desired<K>) -> Apply<K> {
        Apply::new(self.pass(None), watch, desired).unowned()
    }

    /// As [`Context::delete`].
    pub fn delete<K>(&self, watch: &Handle<K>, entry: &Entry<K>) -> Delete {
        Delete::new(self.pass(None), watch, entry)
    }

    /// As [`Context::edit`], on behalf of the whole world.
    ///
    /// # Errors
    /// As [`Context::edit`].
    pub async fn edit<K>(
        &self,
        watch: &Handle<K>,
        entry: &Entry<K>,
        fields: impl Serialize,
    ) -> Result<Applied<K>> {
        EditGroup::new(self.pass(None), None, None).edit(watch, entry, fields).await
    }

    /// As [`Context::withdraw`], for [`Self::edit`].
    ///
    /// # Errors
    /// As [`Context::withdraw`].
    pub async fn withdraw<K>(&self, watch: &Handle<K>, entry: &Entry<K>) -> Result<()> {
        EditGroup::new(self.pass(None), None, None).withdraw(watch, entry).await
    }

    /// As [`Context::edit_group`], on behalf of the whole world.
    pub fn edit_group(&self, name: &str) -> EditGroup {
        EditGroup::new(self.pass(None), None, Some(name))
    }

    /// As [`Context::scale`].
    ///
    /// # Errors
    /// As [`Context::scale`].
    pub async fn scale<K>(&self, watch: &Handle<K>, entry: &Entry<K>, replicas: i32) -> Result<Applied<K>> {
        EditGroup::new(self.pass(None), None, None).scale(watch, entry, replicas).await
    }

    /// Prunes `owner`'s children in one watch if the pass succeeds, with the guards of
    /// [`Action::prune`](crate::Action::prune).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the controller does not own the watch, or `owner` is not from this snapshot.
    pub fn prune<K, O>(&self, watch: &Handle<K>, owner: &Entry<O>) -> Result<()> {
        let (_, pass) = self.pass_of(&owner.record)?;
        pass.children().check_owned(&watch.erased)?;
        self.plan_pruning(pass, Some(ErasedSource::of(watch)));
        Ok(())
    }

    /// Like [`Self::prune`], in every watch that the controller owns, and in every kind that a pass has ever
    /// [named](Context::owns) for `owner`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `owner` is not from this snapshot.
    pub fn prune_all<O>(&self, owner: &Entry<O>) -> Result<()> {
        let (_, pass) = self.pass_of(&owner.record)?;
        self.plan_pruning(pass, None);
        Ok(())
    }

    fn plan_pruning(&self, pass: Arc<Pass>, watch: Option<ErasedSource>) {
        let mut agenda = self.0.agenda.lock();
        agenda.visited.insert(pass.scope.work.clone());
        agenda.prunes.push((pass, watch));
    }

    /// Asks for a pass after `delay`, even if nothing changes. The earliest request counts.
    pub fn requeue_after(&self, delay: Duration) {
        let requested = &mut self.0.agenda.lock().requeue_after;
        *requested = Some(requested.map_or(delay, |earlier| earlier.min(delay)));
    }

    /// The manager's client; see [`Context::client`].
    pub fn client(&self) -> kube::Client {
        self.0.start.setup.client.clone()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World({} changes)", self.changes().len())
    }
}
