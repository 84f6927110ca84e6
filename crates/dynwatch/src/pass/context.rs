use std::{fmt, marker::PhantomData, sync::Arc};

use kube::Client;
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    Pass,
    dependencies::{clusters_condition, dependencies_condition, lacking, still_missing},
};
#[cfg(doc)]
use crate::Error;
use crate::{
    Adoption, AdoptionReport, Applied, Cache, Causes, Children, Condition, Decodable, EditGroup, Entry,
    Handle, Key, Kind, Presence, Source, Watch,
    base::skips::Skipped,
    children::{Direction, KindMask, json_object},
    cluster::{ErasedHandle, ErasedSource},
    object::Record,
    reads::Reader,
    request::{tethered, users_client},
    values::error::Result,
};

/// Writes on behalf of one object, during one pass.
///
/// It is cheap to clone. Each write but an Event can fail with *the request's errors*: [`Error::Api`],
/// [`Error::Connection`], [`Error::NotLeader`] once the Lease is lost, [`Error::PutOff`] once the object has left
/// its watch's label selector or set of namespaces, and [`Error::PassEnded`]. A status set
/// after the pass has ended is dropped, logged and counted.
///
/// ```
/// # use dynwatch::{Action, Context, Failure, Handle, Partial, kube::core::DynamicObject};
/// # async fn reconcile(cx: Context<DynamicObject>, routes: Handle<DynamicObject>, route: Partial) -> Result<Action, Failure> {
/// if cx.needs(&routes)?.is_some() {
///     cx.apply(&routes, route).await?;
/// }
/// cx.set_condition(cx.dependencies_condition());
/// cx.set_condition(cx.children()?.ready_condition());
/// Ok(Action::done().prune())
/// # }
/// ```
pub struct Context<K> {
    pub(super) pass: Arc<Pass>,
    handle: Arc<ErasedHandle>,
    /// What was given to [`Self::needs`].
    needed: Arc<Mutex<Vec<Arc<ErasedHandle>>>>,
    /// Set in a context from [`Self::in_cluster`].
    pub(super) abroad: Option<Arc<Reader>>,
    reconciles: PhantomData<fn() -> K>,
}

impl<K> Context<K> {
    pub(crate) fn new(pass: Arc<Pass>, handle: Arc<ErasedHandle>) -> Self {
        Self { pass, handle, needed: Arc::default(), abroad: None, reconciles: PhantomData }
    }

    /// The object's namespace and name.
    pub fn key(&self) -> &Key {
        &self.pass.scope.work.key
    }

    /// The object's kind, as its watch names it. For a set of kinds, that is the server's spelling.
    pub fn kind(&self) -> &Kind {
        self.handle.kind()
    }

    /// Why this pass runs. In a world, it is why the world's pass does.
    pub fn causes(&self) -> &Causes {
        &self.pass.causes
    }

    /// Whether this pass is part of a [plan](crate::Manager::plan). Its writes to the cluster are then dry runs, but
    /// dynwatch knows nothing of your other systems, so ask this before you change one.
    pub fn is_planning(&self) -> bool {
        self.pass.setup.layers.is_dry_run
    }

    /// Whether this pass may write. It is false only for a controller that runs
    /// [on every replica](crate::Controller::on_every_replica), and stays the same through the pass.
    pub fn is_leader(&self) -> bool {
        !self.pass.scope.sender.is_standby
    }

    /// The [manager's client](crate::Manager::client), for anything else. Its writes need the Lease and the object's
    /// shard, but have none of this context's other guards, and reach the caches only with their events. In a plan they are dry runs too.
    pub fn client(&self) -> Client {
        let setup = &self.pass.setup;
        let abroad = self.abroad.as_ref().map(|reader| users_client(&reader.cluster, &setup.layers));
        tethered(abroad.as_ref().unwrap_or(&setup.client), &self.pass.scope)
    }

    /// Reads one object, and has this one reconciled again when that changes, appears or goes, or when its kind does.
    /// Nothing need be declared, and no other object of the kind is held. `watch` names the kind and the Rust type.
    /// `namespace` is ignored for a cluster-scoped kind.
    ///
    /// That lasts until a pass succeeds without this read. The answer comes from a cache, so an own write shows only
    /// with its event, unless a declared watch covers the read. A kind that is not installed, or not known to be, shows
    /// in [`Self::dependencies_condition`].
    ///
    /// ```
    /// # use dynwatch::{Context, Failure, Presence, Watch, kube::core::DynamicObject};
    /// # use k8s_openapi::api::core::v1::Secret;
    /// # async fn reconcile(cx: Context<DynamicObject>) -> Result<(), Failure> {
    /// let password = cx.get(Watch::<Secret>::typed(), cx.key().namespace(), "password").await?.found();
    ///
    /// match cx.get(Watch::dynamic("cert-manager.io/v1/ClusterIssuer".parse()?), "", "default").await? {
    ///     Presence::Found(issuer) => println!("{}", issuer.data["status"]),
    ///     Presence::NotInstalled => println!("install cert-manager"),
    ///     _ => println!("create the ClusterIssuer"),
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Unavailable`] when it is not known, as for a forbidden kind; a pass waits up to 2 s for new watches
    /// first. [`Error::Invalid`] for a malformed name, a watch with selectors, namespaces or indexes, a kind that the
    /// controller [may not read](crate::Controller::may_read), and past 1,000 reads or 32 kinds in one pass, or the
    /// limit of kinds in its namespace: 256 that are installed, and 1,024 that are not. [`Error::NotWatched`] without a namespace for a kind that has them, [`Error::Decode`], and
    /// the request's errors.
    ///
    #[doc = include_str!("../../reference/claims.md")]
    pub async fn get<C: Decodable>(
        &self,
        watch: Watch<C>,
        namespace: &str,
        name: &str,
    ) -> Result<Presence<C>> {
        self.pass.reads().through(self.abroad.as_deref()).get(watch, namespace, name).await
    }

    /// Like [`Self::get`], for all that `watch` selects, sorted by namespace and name. It gives `None` if the kind is
    /// not installed. As always, a watch covers all the manager's namespaces unless it names some.
    ///
    /// ```
    /// # use dynwatch::{Context, Failure, Watch, kube::core::DynamicObject};
    /// # use k8s_openapi::api::core::v1::Pod;
    /// # async fn reconcile(cx: Context<DynamicObject>) -> Result<(), Failure> {
    /// let pods = Watch::<Pod>::typed().labels("app=web").namespaces([cx.key().namespace()]);
    /// println!("{} Pods", cx.list(pods).await?.unwrap_or_default().len());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Self::get`], but selectors and a fixed list of namespaces are allowed. Each namespace counts as a read.
    pub async fn list<C>(&self, watch: Watch<C>) -> Result<Option<Vec<Entry<C>>>> {
        self.pass.reads().through(self.abroad.as_deref()).list(watch).await
    }

    /// Lets this pass apply children of a kind that the controller [may own](crate::Controller::may_own), which can be
    /// [any](crate::Controller::may_own_any). It gives their watch, or `None` if the kind is not installed.
    ///
    /// They are repaired, judged, pruned and finalized like any others, also when no pass names the
    /// kind any more. Call it in each pass, before [`Self::children`].
    ///
    /// The children get a label, and the watch holds only those that have it, in the namespaces where this object's
    /// kind is watched. Their kinds are kept in an annotation on this object. If the call gives no watch, nothing of
    /// that kind is pruned in this pass.
    ///
    /// ```
    /// # use dynwatch::{Action, Context, Failure, Partial, Watch, kube::core::DynamicObject};
    /// # async fn reconcile(cx: Context<DynamicObject>, kind: &str, child: Partial) -> Result<Action, Failure> {
    /// if let Some(children) = cx.owns(Watch::dynamic(kind.parse()?)).await? {
    ///     cx.apply(&children, child).await?;
    /// }
    /// cx.set_condition(cx.dependencies_condition());
    /// Ok(Action::done().prune())
    /// # }
    /// ```
    ///
    /// # Errors
    /// As [`Self::get`], and [`Error::Invalid`] for a kind that the controller may not own.
    ///
    #[doc = include_str!("../../reference/named_kinds.md")]
    pub async fn owns<C>(&self, watch: Watch<C>) -> Result<Option<Handle<C>>> {
        Ok(self
            .pass
            .children()
            .name_kind(watch.into_description(), self.abroad.as_deref())
            .await?
            .map(Handle::new))
    }

    /// Spares a child from [pruning](crate::Action::prune) in this pass, without applying it.
    pub fn keep<C>(&self, child: &Entry<C>) {
        self.pass.children().keep(&child.record);
    }

    /// Spares all children of this watch's kind from [pruning](crate::Action::prune) in this pass.
    pub fn keep_all<C>(&self, watch: &impl Source<C>) {
        self.pass.children().keep_all(ErasedSource::of(watch));
    }

    /// Sets some fields of an object that is not ours, forcing them. The controller must declare the watch with
    /// [`edits`](crate::Controller::edits). The object is never created, marked or pruned by this.
    ///
    /// Give all your fields in one call, or use [groups](Self::edit_group): those that an earlier one has set and this one leaves
    /// out are removed. Each
    /// object being reconciled has fields of its own. They stay until it [withdraws](Self::withdraw) them, also after
    /// it is deleted. As with [`Self::apply`], no needless request is sent, and the next read sees the write.
    ///
    /// ```
    /// # use dynwatch::{Context, Failure, Handle, kube::core::DynamicObject};
    /// # async fn reconcile(cx: Context<DynamicObject>, pods: Handle<DynamicObject>) -> Result<(), Failure> {
    /// for pod in pods.installed_in(cx.key().namespace())?.iter().flat_map(|pods| pods.entries()) {
    ///     cx.edit(&pods, &pod, serde_json::json!({"metadata": {"labels": {"role": "replica"}}})).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::PutOff`] if the object has gone, [`Error::Invalid`] for a watch that is not declared or
    /// fields with a status or an owner, and the request's errors.
    pub async fn edit<C>(
        &self,
        watch: &Handle<C>,
        entry: &Entry<C>,
        fields: impl Serialize,
    ) -> Result<Applied<C>> {
        self.edits(None).edit(watch, entry, fields).await
    }

    /// Removes the fields that this object has set by [`Self::edit`]. It also works in `cleanup` and `deleted`, and is
    /// no error if there are none.
    ///
    /// An earlier value does not come back: a field goes, or gets its default, unless someone else sets it too. If the
    /// server refuses that, as for a claim's size, only your metadata goes, which is logged.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a watch that is not declared, and the request's errors.
    pub async fn withdraw<C>(&self, watch: &Handle<C>, entry: &Entry<C>) -> Result<()> {
        self.edits(None).withdraw(watch, entry).await
    }

    /// For a second edit of one object, which leaves the fields of the first alone. `name` is a DNS label. It is stored on
    /// the edited objects, so keep it, and withdraw each group by itself.
    pub fn edit_group(&self, name: &str) -> EditGroup {
        self.edits(Some(name))
    }

    /// Sets the replicas of an object through its `scale` subresource, unless they are that already. The controller
    /// must declare the watch with [`scales`](crate::Controller::scales). To let go, stop calling it: the number stays.
    ///
    /// # Errors
    /// [`Error::PutOff`] if the object has gone, [`Error::Invalid`] for a watch that is not declared or a
    /// kind without a scale, and the request's errors.
    pub async fn scale<C>(&self, watch: &Handle<C>, entry: &Entry<C>, replicas: i32) -> Result<Applied<C>> {
        self.edits(None).scale(watch, entry, replicas).await
    }

    fn edits(&self, group: Option<&str>) -> EditGroup {
        // The watch may spell the kind in any way. After a deletion, there is no object to take it from.
        let view = self.handle.view();
        let served = || view.served().map_or(self.kind().name(), |served| &served.kind);
        let kind = self.pass.scope.object().map_or_else(|_| served(), Record::kind);
        EditGroup::new(self.pass.clone(), Some((kind.into(), self.key().clone())), group)
    }

    /// Makes this object the owner of existing ones, changing nothing else but the label of a [named kind](Self::owns). It
    /// never takes one from another controller, and can be repeated. Adopted objects are not pruned until they have been
    /// applied.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed choice or a watch that is not owned, and [`Error::Unavailable`] unless
    /// its kind is installed. Each object's own fate is in the report.
    pub async fn adopt<C>(&self, watch: &Handle<C>, adoption: Adoption) -> Result<Vec<AdoptionReport>> {
        self.change_ownership(watch, adoption, Direction::Adopt).await
    }

    /// The reverse of [`Self::adopt`]: the objects stay, and outlive this one.
    ///
    /// # Errors
    /// As [`Self::adopt`].
    pub async fn release<C>(&self, watch: &Handle<C>, adoption: Adoption) -> Result<Vec<AdoptionReport>> {
        self.change_ownership(watch, adoption, Direction::Release).await
    }

    async fn change_ownership<C>(
        &self,
        watch: &Handle<C>,
        adoption: Adoption,
        direction: Direction,
    ) -> Result<Vec<AdoptionReport>> {
        // Which objects it picks goes by their labels.
        self.pass.looks.0.lock().read = KindMask::ALL;
        self.pass.children().change_ownership(&watch.erased, adoption, direction).await
    }

    /// All that the object owns, from the caches, this pass's applies included.
    ///
    /// # Errors
    /// [`Error::Invalid`] in [`Reconciler::deleted`](crate::Reconciler::deleted), where there is no object, or if the
    /// kind of a child is past its namespace's [limit](Self::get).
    pub fn children(&self) -> Result<Children> {
        let children = self.pass.children();
        Children::find(children, &children.named_watches()?, self.pass.attend())
    }

    /// Like [`Handle::installed`], and notes for [`Self::dependencies_condition`] that this object needs
    /// the kind.
    ///
    /// ```
    /// # use dynwatch::{Context, Error, Handle, kube::core::DynamicObject};
    /// # fn scheme(cx: &Context<DynamicObject>, certificates: &Handle<DynamicObject>) -> Result<&'static str, Error> {
    /// let scheme = if cx.needs(certificates)?.is_some() { "https" } else { "http" };
    /// cx.set_condition(cx.dependencies_condition());
    /// # Ok(scheme) }
    /// ```
    ///
    /// # Errors
    /// As [`Handle::installed`].
    pub fn needs<C>(&self, watch: &Handle<C>) -> Result<Option<Cache<C>>> {
        self.needed.lock().push(watch.erased.clone());
        watch.installed()
    }

    /// The `DependenciesReady` condition, over the kinds that the controller requires, and those given so far to
    /// [`Self::needs`], [`Self::get`], [`Self::list`] and [`Self::owns`].
    ///
    /// It is False (`KindsMissing`) if one is absent, Unknown (`KindsUnknown`) if one is not known, and
    /// else True (`KindsInstalled`). The message names them. It stays False while a missing kind is probed
    /// again after a restart. The reason is `ClustersMissing` or `ClustersUnknown` if [`Self::in_cluster`] has given no context.
    pub fn dependencies_condition(&self) -> Condition {
        let needed = Vec::from_iter(self.needed.lock().iter().cloned().map(ErasedSource::One));
        let mut declared = lacking(&ErasedSource::distinct(self.pass.setup.required.iter().chain(&needed)));
        let mut named = self.pass.reads().lacking();
        named.retain(|lack| declared.iter().all(|known| known.kind() != lack.kind()));
        // Reads that run side by side end in any order.
        named.sort_by_cached_key(|lack| lack.kind().to_string());
        declared.extend(named);
        let stored = self.pass.scope.object().ok().and_then(|object| still_missing(&declared, object));
        let of_kinds = stored.unwrap_or_else(|| dependencies_condition(&declared));
        self.pass
            .looks
            .derive(clusters_condition(&self.pass.reads().lacking_clusters(), &declared).unwrap_or(of_kinds))
    }

    /// Sets a condition in the object's status.
    ///
    /// The status is written once, when the pass ends, also if it fails, and not at all if nothing has
    /// changed. Conditions that a pass does not set stay as they are. That write does not cause another
    /// reconcile. If it fails, the status is kept: it is sent before the next pass, and that pass sees it. The kind
    /// needs a status subresource.
    pub fn set_condition(&self, condition: Condition) {
        self.pass.looks.note_condition(&condition);
        self.pass.status().set_condition(&condition);
    }

    /// Removes the condition of this type from the status, whoever has set it. That takes a write of its own, just
    /// before that of the rest.
    pub fn remove_condition(&self, type_: &str) {
        self.pass.looks.0.lock().sets_own_status = true;
        self.pass.status().remove_condition(type_.trim());
    }

    /// Writes the status that has been set so far, before a step that must not be repeated. Once it succeeds, the
    /// server has that status, and nobody had changed the same fields since the pass was given its object.
    ///
    /// After a failure the status is kept and shown to the next pass, like any other. So store what lets that pass find
    /// out whether the step was taken, such as a request token, and call this again before the step.
    ///
    /// # Errors
    /// [`Error::PutOff`] if the pass has judged by an outdated status, [`Error::Invalid`] for a malformed
    /// one or a kind that has none, and the request's errors.
    pub async fn write_status(&self) -> Result<()> {
        self.pass.status().write_now().await
    }

    /// Sets the other fields of the status, in the same write as [`Self::set_condition`].
    ///
    /// Fields that an earlier call set and this one leaves out are removed. A pass that does not call it
    /// leaves them as they are. A `conditions` list in it is merged by type. A value that does not serialize to
    /// a JSON object fails the pass.
    ///
    /// ```
    /// # fn report<K>(cx: &dynwatch::Context<K>) {
    /// cx.set_status(serde_json::json!({"url": "https://shop.example.com"}));
    /// # }
    /// ```
    ///
    #[doc = include_str!("../../reference/status.md")]
    pub fn set_status(&self, status: impl Serialize) {
        self.pass.looks.0.lock().sets_own_status = true;
        self.pass.status().set_fields(json_object("status", &status));
    }

    /// Publishes a `Normal` Kubernetes Event about the object. `reason` is one CamelCase word, and the note
    /// is cut to 1,024 bytes.
    ///
    /// It needs [`Rbac::events`](crate::Rbac::events). A failure is logged and does not fail the pass.
    pub async fn publish_event(&self, reason: &str, note: impl Into<String>) {
        self.publish("Normal", reason, note.into()).await;
    }

    /// Like [`Self::publish_event`], for a `Warning`.
    pub async fn publish_warning(&self, reason: &str, note: impl Into<String>) {
        self.publish("Warning", reason, note.into()).await;
    }

    async fn publish(&self, type_: &str, reason: &str, note: String) {
        let scope = &self.pass.scope;
        if scope.leaves_to_leader("Events") {
            return;
        }
        if let Err(error) = scope.publish_event(type_, reason.trim(), note).await {
            scope.skips().note(Skipped::Event, 1, || format!("an Event is lost: {error}"));
        }
    }
}

impl<K> Clone for Context<K> {
    fn clone(&self) -> Self {
        Self {
            pass: self.pass.clone(),
            handle: self.handle.clone(),
            needed: self.needed.clone(),
            abroad: self.abroad.clone(),
            reconciles: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Context<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} {})", self.kind(), self.key())
    }
}
