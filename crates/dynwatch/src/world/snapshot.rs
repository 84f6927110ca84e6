//! What a world reconciler is given: the changes, a snapshot, and ways to write.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use kube::api::PropagationPolicy;
use parking_lot::Mutex;
use serde::Serialize;

use super::Change;
use crate::{
    Applied, Apply, Cache, Causes, Context, Decodable, Desired, Entry, Error, Handle, KindSet, Presence,
    Unavailable, Watch,
    controller::{ControllerState, reads, undeclared},
    history::Trail,
    informer::View,
    memory::Loan,
    object::Record,
    queue::Work,
    values::{error::Result, state::Wait},
    watch::{ErasedHandle, ErasedSource},
    writes::{Editor, Scope, desired::json_object, prune},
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
pub(super) struct Writes {
    pub left_out: LeftOut,
    /// By the object that they write for. The world's own key stands for the objects without an owner.
    pub scopes: BTreeMap<Work, (Arc<Scope>, Loan)>,
    /// The objects that the reconciler has asked a context for.
    pub visited: BTreeSet<Work>,
    /// The owner, its scope, and the watch to prune, or `None` for all.
    pub prunes: Vec<(Work, Arc<Scope>, Option<ErasedSource>)>,
    pub requeue_after: Option<Duration>,
    ended: bool,
}

pub(super) struct Snapshot {
    pub controller: Arc<ControllerState>,
    pub changes: Vec<Change>,
    pub trail: Trail,
    /// Every step is to run, whatever has changed: this is the first pass, a retry, or one that a timer asked for.
    pub is_full: bool,
    /// `Writer::answers`, from before the snapshot was taken.
    pub answers: u64,
    /// Something has changed besides the objects that are reported on.
    pub is_stirred: bool,
    /// Something has changed besides the objects that are written, so a new body does not follow from the last write.
    pub has_new_input: bool,
    pub views: BTreeMap<u64, (Arc<ErasedHandle>, View)>,
    pub sets: Vec<(ErasedSource, SetMembers)>,
    pub writes: Mutex<Writes>,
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
        &self.0.trail.causes
    }

    /// As [`Context::is_planning`].
    pub fn is_planning(&self) -> bool {
        self.0.controller.writer.is_planning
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
    /// As [`Context::get`], but a world can make 100,000 reads of as many kinds as the manager allows.
    pub async fn get<K: Decodable>(
        &self,
        watch: Watch<K>,
        namespace: &str,
        name: &str,
    ) -> Result<Presence<K>> {
        reads::get(&self.scope(None), watch, namespace, name).await
    }

    /// As [`Context::list`], on behalf of the whole world.
    ///
    /// # Errors
    /// As [`Context::list`], with the limits of [`Self::get`].
    pub async fn list<K>(&self, watch: Watch<K>) -> Result<Option<Vec<Entry<K>>>> {
        reads::list(&self.scope(None), watch).await
    }

    pub(super) fn scope(&self, subject: Option<(&Arc<ErasedHandle>, &Record)>) -> Arc<Scope> {
        let work = subject.map_or_else(Work::world, |(handle, object)| Work::object(handle, object));
        let (controller, mut writes) = (&self.0.controller, self.0.writes.lock());
        let open = |memory| {
            let subject = subject.map(|(_, object)| object.clone());
            Arc::new(Scope::new(
                controller.writer.clone(),
                work.clone(),
                subject,
                memory,
                self.0.answers,
                self.0.trail.clone(),
            ))
        };
        if writes.ended {
            let scope = open(Arc::default());
            scope.end();
            return scope;
        }
        let (scope, _) = writes.scopes.entry(work.clone()).or_insert_with_key(|work| {
            let loan = controller.memories.lend(work);
            let mut memory = loan.memory.lock();
            memory.is_stirred = self.0.is_stirred;
            if self.0.has_new_input {
                memory.rewrites = 0;
            }
            drop(memory);
            (open(loan.memory.clone()), loan)
        });
        scope.clone()
    }

    /// An object in the snapshot, with its watch.
    pub(super) fn find(&self, work: &Work) -> Option<(&Arc<ErasedHandle>, Record)> {
        let (handle, view) = self.0.views.get(&work.handle.as_ref()?.id())?;
        Some((handle, view.find(work.key.namespace(), work.key.name())?))
    }

    /// Refuses further writes, and gives what the pass has asked for.
    pub(super) fn end(&self) -> Writes {
        let writes =
            std::mem::replace(&mut *self.0.writes.lock(), Writes { ended: true, ..Writes::default() });
        writes.scopes.values().for_each(|(scope, _)| scope.end());
        writes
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
        let (handle, scope) = self.scope_of(&object.record)?;
        self.0.writes.lock().visited.insert(Work::object(handle, &object.record));
        Ok(Context::new(self.0.controller.clone(), scope, handle.clone(), object.key()))
    }

    fn scope_of(&self, object: &Record) -> Result<(&Arc<ErasedHandle>, Arc<Scope>)> {
        let holds = |view: &View| {
            view.find(object.namespace(), object.name())
                .is_some_and(|held| held.address() == object.address())
        };
        let (handle, _) = (self.0.views.values().find(|(_, view)| holds(view))).ok_or_else(|| {
            Error::invalid("entry", &format!("{object:?}"), "it is not from this pass's snapshot")
        })?;
        Ok((handle, self.scope(Some((handle, object)))))
    }

    /// As [`Context::apply`], for an object without an owner. It needs a namespace if its kind has one.
    pub fn apply<K>(&self, watch: &Handle<K>, desired: impl Desired<K>) -> Apply<K> {
        Apply::new(self.scope(None), watch, desired).unowned()
    }

    /// As [`Context::delete`].
    ///
    /// # Errors
    /// As [`Context::delete`].
    pub async fn delete<K>(&self, watch: &Handle<K>, entry: &Entry<K>) -> Result<()> {
        self.delete_with(watch, entry, PropagationPolicy::Background).await
    }

    /// As [`Context::delete_with`].
    ///
    /// # Errors
    /// As [`Context::delete`].
    pub async fn delete_with<K>(
        &self,
        watch: &Handle<K>,
        entry: &Entry<K>,
        propagation: PropagationPolicy,
    ) -> Result<()> {
        prune::delete(&self.scope(None), &watch.erased, &entry.record, propagation).await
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
        let (scope, fields) = (self.scope(None), json_object("edit", &fields)?.into());
        let stored = Editor::new(&scope, None).edit(&watch.erased, &entry.record, fields).await?;
        Ok(Applied::new(&scope, watch.erased.clone(), stored))
    }

    /// As [`Context::withdraw`], for [`Self::edit`].
    ///
    /// # Errors
    /// As [`Context::withdraw`].
    pub async fn withdraw<K>(&self, watch: &Handle<K>, entry: &Entry<K>) -> Result<()> {
        Editor::new(&self.scope(None), None).withdraw(&watch.erased, &entry.record).await
    }

    /// As [`Context::scale`].
    ///
    /// # Errors
    /// As [`Context::scale`].
    pub async fn scale<K>(&self, watch: &Handle<K>, entry: &Entry<K>, replicas: i32) -> Result<()> {
        Editor::new(&self.scope(None), None).scale(&watch.erased, &entry.record, replicas).await
    }

    /// Prunes `owner`'s children in one watch if the pass succeeds, with the guards of
    /// [`Action::prune`](crate::Action::prune).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the controller does not own the watch, or `owner` is not from this snapshot.
    pub fn prune<K, O>(&self, watch: &Handle<K>, owner: &Entry<O>) -> Result<()> {
        let (handle, scope) = self.scope_of(&owner.record)?;
        scope.check_owned(&watch.erased)?;
        self.0.writes.lock().prunes.push((
            Work::object(handle, &owner.record),
            scope,
            Some(ErasedSource::of(watch)),
        ));
        Ok(())
    }

    /// Like [`Self::prune`], in every watch that the controller owns, and in every kind that a pass has ever
    /// [named](Context::owns) for `owner`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `owner` is not from this snapshot.
    pub fn prune_all<O>(&self, owner: &Entry<O>) -> Result<()> {
        let (handle, scope) = self.scope_of(&owner.record)?;
        self.0.writes.lock().prunes.push((Work::object(handle, &owner.record), scope, None));
        Ok(())
    }

    /// Asks for a pass after `delay`, even if nothing changes. The earliest request counts.
    pub fn requeue_after(&self, delay: Duration) {
        let requested = &mut self.0.writes.lock().requeue_after;
        *requested = Some(requested.map_or(delay, |earlier| earlier.min(delay)));
    }

    /// The manager's client; see [`Context::client`].
    pub fn client(&self) -> kube::Client {
        self.0.controller.client.clone()
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World({} changes)", self.changes().len())
    }
}
