//! An apply as users write it: its options, and its result.

use std::{
    fmt,
    marker::PhantomData,
    ops::Deref,
    sync::{Arc, Weak},
};

use futures::future::BoxFuture;
use kube::api::PropagationPolicy;

use super::Pass;
#[cfg(doc)]
use crate::Error;
use crate::{
    ApplyOutcome, Context, Desired, Entry, Handle, Readiness,
    children::{ApplyOptions, Given, Relation},
    cluster::ErasedHandle,
    object::Record,
    values::{error::Result, path::FieldPath},
};

impl<K> Context<K> {
    /// Server-side applies a child, forcing its fields. The controller must [own](crate::Controller::owns)
    /// the watch, or [this pass](Self::owns). The namespace defaults to the object's, and `apiVersion` and `kind` to
    /// the watch's.
    ///
    /// The child gets a controller reference. Where that is not legal (another namespace, or a
    /// cluster-scoped child of a namespaced owner) it gets annotations instead, and the owner gets a
    /// finalizer that deletes it. No request is sent if the child's fields that we apply are as the body has them,
    /// also after a restart. The next read of the watch sees the write.
    ///
    /// # Errors
    /// When awaited: [`Error::Ownership`] if the child exists and is not this controller's,
    /// [`Error::NotWatched`] if the watch would not see it, [`Error::Unavailable`] if its kind is not
    /// installed or not known to be, [`Error::Invalid`] for a malformed body or a watch that is not
    /// owned, and the request's errors.
    pub fn apply<C>(&self, watch: &Handle<C>, desired: impl Desired<C>) -> Apply<C> {
        Apply::new(self.pass.clone(), watch, desired)
    }
}

/// An apply that runs when it is awaited, and gives the stored object.
/// It comes from [`Context::apply`].
///
/// ```
/// # use dynwatch::{ApplyOutcome, Context, Failure, Handle, Partial, kube::core::DynamicObject};
/// # async fn reconcile(cx: Context<DynamicObject>, routes: Handle<DynamicObject>, route: Partial) -> Result<(), Failure> {
/// let applied = cx.apply(&routes, route).await?;
/// if applied.outcome() == ApplyOutcome::Created {
///     cx.publish_event("RouteCreated", format!("created Route {}", applied.name())).await;
/// }
/// # Ok(()) }
/// ```
///
/// Some options name a field, as in `spec.replicas`. Brackets hold the name of a list's item, or a key with dots:
/// `spec.containers[web].resources`, `metadata.labels[example.com/tier]`.
///
#[doc = include_str!("../../reference/apply.md")]
#[must_use = "nothing is applied until this is awaited"]
pub struct Apply<K> {
    pass: Arc<Pass>,
    handle: Arc<ErasedHandle>,
    body: Result<Given>,
    options: ApplyOptions,
    decodes_to: PhantomData<fn() -> K>,
}

impl<K> Apply<K> {
    pub(crate) fn new(pass: Arc<Pass>, handle: &Handle<K>, desired: impl Desired<K>) -> Self {
        pass.attend();
        pass.children().expect_apply();
        let handle = handle.erased.clone();
        Self {
            pass,
            handle,
            body: Given::of(desired),
            options: ApplyOptions::default(),
            decodes_to: PhantomData,
        }
    }

    /// Takes over an existing object that has no controller; by default that is refused. The fields that
    /// you apply become yours alone, so dropping one later removes it. Those that only its creator has set go, if that was Helm or
    /// kubectl. `spec.replicas`, the keys of a Secret or ConfigMap, and others' fields stay.
    ///
    /// It takes whatever has the name, and pruning may later delete that. If users choose the name, pick the
    /// objects by label with [`Context::adopt`] instead, and apply without this.
    pub fn adopt(mut self) -> Self {
        self.options.adopt = true;
        self
    }

    /// Gives the object a reference that does not control it, so that several owners can apply it. It
    /// lives until the last of them is deleted, and is never pruned. They must agree on the fields that
    /// they set; those that only a deleted owner set are removed. An object that has a controller is refused.
    pub fn shared(mut self) -> Self {
        self.options.relation = Relation::Shared;
        self
    }

    /// Gives the object no owner. It outlives the object being reconciled, also if it was its child before, and is never
    /// pruned. The body may name an owner of its own, such as [another child](crate::Owner::control).
    pub fn unowned(mut self) -> Self {
        self.options.relation = Relation::Unowned;
        self
    }

    /// Refuses a body for another namespace than the owner's, and one of a cluster-scoped kind. Add this where users write
    /// the body. Without it, they reach wherever the operator's role does.
    pub fn in_owners_namespace(mut self) -> Self {
        self.options.in_owners_namespace = true;
        self
    }

    /// Only creates, as for a generated password or a one-off Job. If the object exists, the result is the stored one
    /// and the body is ignored, also if the cache lacks it or it has left the watch's selectors.
    ///
    /// It is spared from pruning like any applied child, and made again if it is deleted. Later writes touch only its
    /// metadata, as to give it its owner after a restore or with [`Self::adopt`]. A Secret that is made so counts as
    /// [data](crate::Controller::disposable).
    pub fn once(mut self) -> Self {
        self.options.once = true;
        self
    }

    /// Like [`Self::once`], for a Secret or a ConfigMap that gains keys over time. Those of the body's keys that the object
    /// lacks are added, and the others keep their values. So no value may be derived from another in the same body.
    pub fn add_missing_keys(mut self) -> Self {
        self.options.adds_keys = true;
        self.once()
    }

    /// For a body with a `generateName`: makes one child for each token, such as a generation or a date.
    ///
    /// The name ends in a hash of the owner and the token, so no crash makes a second child. Those of earlier tokens are
    /// pruned unless you [keep](Context::keep) them. Without this, an owner has one child for each `generateName`.
    pub fn instance(mut self, token: impl fmt::Display) -> Self {
        self.options.instance = Some(token.to_string());
        self
    }

    /// Sets this field of the body only when the object is created. From then on it keeps whatever value it has, so an
    /// autoscaler or a user can have it. Add this to a later apply to hand over a field that was yours.
    ///
    /// The body must have the field. An apply can name up to eight.
    pub fn initial(self, field: &str) -> Self {
        self.with_field(field, |options| &mut options.initial)
    }

    /// Sends the nulls inside this field, as for free-form Helm values. Elsewhere, a null means "not set".
    pub fn keep_nulls(self, field: &str) -> Self {
        self.with_field(field, |options| &mut options.nulls)
    }

    fn with_field(mut self, field: &str, list: fn(&mut ApplyOptions) -> &mut Vec<FieldPath>) -> Self {
        match FieldPath::parse(field) {
            Ok(path) => list(&mut self.options).push(path),
            Err(error) => self.body = self.body.and(Err(error)),
        }
        self
    }

    /// Deletes the object and creates it anew if the server says that the body changes an
    /// [immutable](Error::is_immutable) field. `Orphan` keeps a StatefulSet's Pods, and `Foreground` ends a Job's Pods
    /// before the new ones start.
    ///
    /// Nothing is deleted unless a dry run shows that the body can be created. While the old object is going, the apply
    /// is [put off](Error::PutOff), and the owner runs again when it has gone. It cannot be
    /// combined with [`Self::once`], [`Self::initial`] or [`Self::shared`]. An object that [`Self::adopt`] has yet to
    /// take over is never deleted. Nor is one that was made from this same body and that a webhook has rewritten, or
    /// that is itself a replacement for this body.
    ///
    /// One that is marked to be kept, or that holds [data](crate::Controller::disposable), is held: the apply gives it as it
    /// is, and the owner's condition `Held` says how to go ahead.
    pub fn replace(mut self, propagation: PropagationPolicy) -> Self {
        self.options.replace = Some(propagation);
        self
    }
}

impl<K: 'static> IntoFuture for Apply<K> {
    type Output = Result<Applied<K>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { pass, handle, body, options, .. } = self;
        Box::pin(async move {
            let stored = pass.children().apply(&handle, &options, body?).await?;
            Ok(Applied::new(&pass, handle, stored))
        })
    }
}

impl<K> fmt::Debug for Apply<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Apply({}, {:?})", self.handle.kind(), self.options.relation)
    }
}

/// The result of an [`Apply`], an [edit](Context::edit) or a [scaling](Context::scale). It dereferences to the [`Entry`] of the
/// stored object.
pub struct Applied<K> {
    entry: Entry<K>,
    outcome: ApplyOutcome,
    handle: Arc<ErasedHandle>,
    pass: Weak<Pass>,
}

impl<K> Applied<K> {
    pub(crate) fn new(
        pass: &Arc<Pass>,
        handle: Arc<ErasedHandle>,
        (record, outcome): (Record, ApplyOutcome),
    ) -> Self {
        pass.looks.note_write(outcome);
        Self {
            entry: Entry::new(record, handle.reading.keep_decoded),
            outcome,
            handle,
            pass: Arc::downgrade(pass),
        }
    }

    /// The stored object's own readiness, by its [watch's rule](crate::Watch::readiness). Use it to hold back the next
    /// step of a roll-out, and then [keep](Context::keep) that step's children, or do not prune.
    pub fn readiness(&self) -> Readiness {
        let verdict = self.handle.judge(&self.entry.record);
        if let Some((pass, time)) = self.pass.upgrade().zip(verdict.lasts) {
            pass.scope.wakeups.wake_after(time);
        }
        verdict.readiness
    }

    /// What the apply did.
    pub fn outcome(&self) -> ApplyOutcome {
        if let Some(pass) = self.pass.upgrade() {
            pass.looks.0.lock().has_outdated_itself |= self.outcome != ApplyOutcome::Unchanged;
        }
        self.outcome
    }
}

impl<K> Clone for Applied<K> {
    fn clone(&self) -> Self {
        Self {
            entry: self.entry.clone(),
            outcome: self.outcome,
            handle: self.handle.clone(),
            pass: self.pass.clone(),
        }
    }
}

impl<K> Deref for Applied<K> {
    type Target = Entry<K>;

    fn deref(&self) -> &Entry<K> {
        if let Some(pass) = self.pass.upgrade() {
            pass.looks.note_read(&self.entry.record);
        }
        &self.entry
    }
}

impl<K> fmt::Debug for Applied<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?}", self.outcome, self.entry)
    }
}
