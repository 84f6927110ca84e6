//! Server-side apply of a child, with ownership.
//!
//! `Apply` gathers the options, and an `Application` carries them out. `claim` says whether the object is ours,
//! `takeover` mends its `managedFields`, and `repair` clears what makes the server refuse it. `once`, `initial` and
//! `replace` are the options of those names.

mod application;
mod claim;
mod initial;
mod once;
mod repair;
mod replace;
mod takeover;

use std::{fmt, marker::PhantomData, sync::Arc};

use claim::Relation;
use futures::future::BoxFuture;
use kube::api::PropagationPolicy;
use serde_json::Value;

use super::{Scope, desired};
use crate::{
    Applied, Desired, Error, Handle,
    values::{error::Result, path::FieldPath},
    watch::ErasedHandle,
};

/// An apply that runs when it is awaited, and gives the stored object.
/// It comes from [`Context::apply`](crate::Context::apply).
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
#[must_use = "nothing is applied until this is awaited"]
pub struct Apply<K> {
    scope: Arc<Scope>,
    handle: Arc<ErasedHandle>,
    body: Result<Value>,
    options: Options,
    decodes_to: PhantomData<fn() -> K>,
}

#[derive(Default)]
struct Options {
    relation: Relation,
    adopt: bool,
    in_owners_namespace: bool,
    once: bool,
    initial: Vec<FieldPath>,
    nulls: Vec<FieldPath>,
    replace: Option<PropagationPolicy>,
}

impl Options {
    fn check(&self) -> Result<()> {
        let reason = match self.replace {
            Some(_) if self.once => "an object that is made `once` never changes",
            Some(_) if !self.initial.is_empty() => {
                "it would put the `initial` fields back to their first values"
            }
            Some(_) if self.relation == Relation::Shared => "the other owners would lose a `shared` child",
            _ => return Ok(()),
        };
        Err(Error::invalid("option", "replace", reason))
    }
}

impl<K> Apply<K> {
    pub(crate) fn new(scope: Arc<Scope>, handle: &Handle<K>, desired: impl Desired<K>) -> Self {
        // Counted from here, so that an apply which is never awaited also holds back pruning.
        scope.ledger.lock().unfinished += 1;
        let (handle, body) = (handle.erased.clone(), desired::json(desired));
        Self { scope, handle, body, options: Options::default(), decodes_to: PhantomData }
    }

    /// Takes over an existing object that has no controller; by default that is refused. The fields that
    /// you apply become yours alone, so dropping one later removes it. Other fields are left as they are.
    ///
    /// It takes whatever has the name, and pruning may later delete that. If users choose the name, pick the
    /// objects by label with [`Context::adopt`](crate::Context::adopt) instead, and apply without this.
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

    /// Gives the object no owner. It outlives the object being reconciled, and is never pruned.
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
    /// It is spared from pruning like any applied child, and made again if it is deleted. The only later write is to
    /// give it its owner, after a restore or with [`Self::adopt`]. A controller hears at once of the deletion of up to
    /// 16 that have left the selectors; the others are made again at their owners' next passes.
    pub fn once(mut self) -> Self {
        self.options.once = true;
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

    fn with_field(mut self, field: &str, list: fn(&mut Options) -> &mut Vec<FieldPath>) -> Self {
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
    /// gives a conflict, which is no failure of the pass, and the owner runs again when it has gone. It cannot be
    /// combined with [`Self::once`], [`Self::initial`] or [`Self::shared`]. An object that [`Self::adopt`] has yet to
    /// take over is never deleted. Nor is one that was made from this same body and that a webhook has rewritten.
    pub fn replace(mut self, propagation: PropagationPolicy) -> Self {
        self.options.replace = Some(propagation);
        self
    }
}

impl<K: 'static> IntoFuture for Apply<K> {
    type Output = Result<Applied<K>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { scope, handle, body, options, .. } = self;
        Box::pin(async move {
            let body = desired::body(body?, &options.nulls)?;
            options.check()?;
            let stored = application::run(&scope, &handle, options, body).await?;
            // By its UID too, since another group may serve the same object.
            scope.keep_uid(&stored.0);
            let unfinished = &mut scope.ledger.lock().unfinished;
            *unfinished = unfinished.saturating_sub(1);
            Ok(Applied::new(&scope, handle, stored))
        })
    }
}

impl<K> fmt::Debug for Apply<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Apply({}, {:?})", self.handle.kind(), self.options.relation)
    }
}
