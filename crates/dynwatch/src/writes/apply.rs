//! Server-side apply of a child, with ownership.

use std::{fmt, marker::PhantomData, sync::Arc};

use futures::future::BoxFuture;
use kube::{
    api::{Patch, PatchParams},
    core::SelectorExt,
};
use serde_json::{Value, json};

use super::{
    Scope, desired, fields, finalizer,
    request::{Place, as_manager},
    writer::{APPLIED_BY, marked_as},
};
use crate::{
    Applied, ApplyOutcome, Desired, Entry, Error, Handle, Key, Owner, OwnershipError, Partial,
    memory::{ChildId, Receipt},
    object::{Link, Record, group_of},
    values::{error::Result, served::Served},
    watch::ErasedHandle,
};

const CONFLICT_RETRIES: usize = 2;
/// The API server's limit, less a UID and a slash.
const SHARED_MANAGER_PREFIX: usize = 128 - 37;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Relation {
    Controlled,
    Shared,
    Unowned,
}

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
#[must_use = "nothing is applied until this is awaited"]
pub struct Apply<K> {
    scope: Arc<Scope>,
    handle: Arc<ErasedHandle>,
    body: Result<Value>,
    relation: Relation,
    adopt: bool,
    decodes_to: PhantomData<fn() -> K>,
}

impl<K> Apply<K> {
    pub(crate) fn new(scope: Arc<Scope>, handle: &Handle<K>, desired: impl Desired<K>) -> Self {
        // Counted from here, so that an apply which is never awaited also holds back pruning.
        scope.ledger.lock().unfinished += 1;
        let relation = Relation::Controlled;
        Self {
            scope,
            handle: handle.erased.clone(),
            body: desired::body(desired),
            relation,
            adopt: false,
            decodes_to: PhantomData,
        }
    }

    /// Takes over an existing object that has no controller; by default that is refused. The fields that
    /// you apply become yours alone, so dropping one later removes it. Other fields are left as they are.
    ///
    /// It takes whatever has the name, and pruning may later delete that. If users choose the name, pick the
    /// objects by label with [`Context::adopt`](crate::Context::adopt) instead, and apply without this.
    pub fn adopt(mut self) -> Self {
        self.adopt = true;
        self
    }

    /// Gives the object a reference that does not control it, so that several owners can apply it. It
    /// lives until the last of them is deleted, and is never pruned. They must agree on the fields that
    /// they set. An object that has a controller is refused.
    pub fn shared(mut self) -> Self {
        self.relation = Relation::Shared;
        self
    }

    /// Gives the object no owner. It outlives the object being reconciled, and is never pruned.
    pub fn unowned(mut self) -> Self {
        self.relation = Relation::Unowned;
        self
    }
}

impl<K: 'static> IntoFuture for Apply<K> {
    type Output = Result<Applied<K>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { scope, handle, body, relation, adopt, .. } = self;
        Box::pin(async move {
            let (record, outcome) =
                Application { scope: &scope, handle: &handle, relation, adopt }.run(body?).await?;
            let unfinished = &mut scope.ledger.lock().unfinished;
            *unfinished = unfinished.saturating_sub(1);
            Ok(Applied { entry: Entry::new(record, handle.reading.keep_decoded), outcome })
        })
    }
}

impl<K> fmt::Debug for Apply<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Apply({}, {:?})", self.handle.kind(), self.relation)
    }
}

struct Application<'a> {
    scope: &'a Scope,
    handle: &'a ErasedHandle,
    relation: Relation,
    adopt: bool,
}

impl Application<'_> {
    async fn run(&self, mut body: Value) -> Result<(Record, ApplyOutcome)> {
        let (scope, requests) = (self.scope, self.scope.requests());
        requests.check()?;
        scope.writer.check_owned(self.handle)?;
        let place = place_of(
            scope,
            self.handle,
            body["metadata"]["namespace"].as_str(),
            body["metadata"]["name"].as_str(),
        )?;
        self.address(&mut body, &place)?;
        let (body, annotated) = self.own(body, &place)?;
        self.check_selected(&body, &place)?;

        let child = ChildId::new(&place.served, place.key.clone());
        scope.ledger.lock().wanted.insert(child.clone());
        let last = scope.memory.lock().applied.get(&child).copied();
        let (mut cached, mut retries) = (place.cached(), 0..CONFLICT_RETRIES);
        if let Some(unchanged) = cached.take_if(|cached| last == Some(Receipt::new(&body, cached))) {
            return Ok((unchanged, ApplyOutcome::Unchanged));
        }
        let (record, before) = loop {
            let existing = match cached.take() {
                Some(cached) => Some(cached),
                // It may lie outside the selector, or the cache may lag.
                None => requests.get(&place).await?.map(|body| place.record(&body)).transpose()?,
            };
            match self.send(body.clone(), existing.as_ref(), annotated, &place).await {
                Err(error) if error.has_code(409) && retries.next().is_some() => {}
                sent => break (sent?, existing),
            }
        };
        scope.memory.lock().applied.insert(child, Receipt::new(&body, &record));
        let outcome = match before {
            None => {
                tracing::info!("created {record:?}");
                ApplyOutcome::Created
            }
            Some(before) if before.resource_version() == record.resource_version() => ApplyOutcome::Unchanged,
            Some(_) => ApplyOutcome::Updated,
        };
        Ok((record, outcome))
    }

    /// Applies on condition that the object is still `existing`, so that what was checked of it holds.
    async fn send(
        &self,
        mut body: Value,
        existing: Option<&Record>,
        annotated: bool,
        place: &Place,
    ) -> Result<Record> {
        let params = PatchParams::apply(&self.field_manager()).force();
        match existing {
            Some(existing) => {
                self.check_claim(existing)?;
                body["metadata"]["uid"] = existing.uid().into();
                body["metadata"]["resourceVersion"] = existing.resource_version().into();
            }
            // Older servers would create it, and that holds up the CRD's deletion.
            None if place.terminating => {
                let view = self.handle.view();
                return Err(view.unavailable(&view.availability).into());
            }
            None if self.would_be_deleted_again() => {
                return Err(OwnershipError::OwnerDeleting { child: place.key.clone() }.into());
            }
            // The server ignores this when it creates. If someone else has just made the object, it answers 409.
            None => body["metadata"]["resourceVersion"] = "1".into(),
        }
        if annotated {
            finalizer::set(self.scope, &self.scope.writer.children_finalizer, true).await?;
        }
        if let Some(existing) = existing.filter(|existing| self.has_marked(existing) != Some(true)) {
            self.take_fields(place, &params, &mut body, existing).await?;
        }
        place.wrote(&self.scope.requests().patch(place, &params, Patch::Apply(&body)).await?)
    }

    /// A new child of an owner that is being deleted would be collected at once. Only a `cleanup` hook has use for
    /// one, since its finalizer holds the owner.
    fn would_be_deleted_again(&self) -> bool {
        self.relation != Relation::Unowned
            && !self.scope.writer.has_cleanup
            && self.scope.object().is_ok_and(Record::is_deleting)
    }

    /// Controllers that share an object must write one mark, or each would undo the other's for ever.
    fn mark(&self) -> &str {
        if self.relation == Relation::Shared { "shared" } else { &self.scope.writer.mark }
    }

    fn has_marked(&self, object: &Record) -> Option<bool> {
        marked_as(object, self.mark())
    }

    /// Each owner of a shared child has a field manager of its own, or its apply would remove the others' references.
    fn field_manager(&self) -> String {
        let manager = &self.scope.writer.field_manager;
        match self.scope.object() {
            Ok(owner) if self.relation == Relation::Shared => {
                format!("{}/{}", &manager[..manager.floor_char_boundary(SHARED_MANAGER_PREFIX)], owner.uid())
            }
            _ => manager.clone(),
        }
    }

    /// Fills in the type and namespace.
    fn address(&self, body: &mut Value, place: &Place) -> Result<()> {
        let served: &Served = &place.served;
        let fits = |api_version: &str| {
            let version = api_version.rsplit('/').next().unwrap_or_default();
            group_of(api_version) == served.group
                && (version == served.version
                    || self.handle.kind().versions().iter().any(|accepted| accepted == version))
        };
        let (api_version, kind) = (body["apiVersion"].as_str(), body["kind"].as_str());
        if !(api_version.is_none_or(fits) && kind.is_none_or(|kind| kind.eq_ignore_ascii_case(&served.kind)))
        {
            let given = format!("{} {}", api_version.unwrap_or_default(), kind.unwrap_or_default());
            return Err(Error::invalid(
                "object type",
                given.trim(),
                format!("the watch is of {} {}", served.api_version(), served.kind),
            ));
        }
        (body["apiVersion"], body["kind"]) = (served.api_version().into(), served.kind.as_str().into());
        body["metadata"]["namespace"] = served.namespaced.then(|| place.key.namespace()).into();
        Ok(())
    }

    /// Adds the owner and the mark, and tells whether the owner went into annotations.
    fn own(&self, body: Value, place: &Place) -> Result<(Value, bool)> {
        let (mut child, mut annotated) = (Partial::new(body), false);
        if self.relation != Relation::Unowned {
            let owner = Owner::of(self.scope.object()?);
            annotated =
                self.relation == Relation::Controlled && !owner.can_be_referred_from(place.key.namespace());
            match self.relation {
                Relation::Shared => owner.share(&mut child)?,
                _ if annotated => owner.annotate(&mut child)?,
                _ => owner.control(&mut child)?,
            }
        }
        super::ownership::annotate(&mut child, APPLIED_BY, self.mark())?;
        Ok((child.0, annotated))
    }

    /// The watch would never deliver an object outside its selectors, so it could not be kept right.
    fn check_selected(&self, body: &Value, place: &Place) -> Result<()> {
        let selection = &self.handle.informer().identity.selection;
        let labels = serde_json::from_value(body["metadata"]["labels"].clone()).unwrap_or_default();
        let reason = if !selection.labels.matches(&labels) {
            format!("its labels do not match {}", selection.labels)
        } else if !selection.fields.matches(body) {
            format!("its fields do not match {}", selection.fields)
        } else {
            return Ok(());
        };
        Err(self.handle.not_watched(place.key.clone(), reason))
    }

    fn check_claim(&self, existing: &Record) -> Result<(), OwnershipError> {
        let owner = self.scope.object().ok().filter(|_| self.relation != Relation::Unowned);
        let marked = self.has_marked(existing);
        let ours = match (existing.controller(), owner) {
            (_, Some(owner)) if owner.uid() == existing.uid() => {
                return Err(OwnershipError::OwnsItself { child: existing.key() });
            }
            (Some(controller), Some(owner)) if controller.is(owner) => marked != Some(false),
            // Left by an earlier owner of the same name, and no garbage collector will come for it.
            (Some(controller), Some(owner))
                if controller.link == Link::Annotation && controller.names(owner) =>
            {
                false
            }
            (Some(controller), _) => {
                let controller = format!("{} {}", controller.kind, controller.name);
                return Err(OwnershipError::AlreadyControlled { child: existing.key(), controller });
            }
            (None, _) if self.relation == Relation::Controlled => false,
            (None, owner) => marked
                .unwrap_or_else(|| owner.is_some_and(|owner| existing.owners().any(|named| named.is(owner)))),
        };
        match ours {
            true => Ok(()),
            false if !self.adopt => {
                Err(OwnershipError::NotAdopted { child: existing.key(), kind: existing.kind().into() })
            }
            false if existing.is_deleting() => Err(OwnershipError::Deleting { child: existing.key() }),
            false => Ok(()),
        }
    }

    /// Takes the fields that we apply from their earlier managers. One that they still shared would stay for ever
    /// once we dropped it.
    ///
    /// This goes before the real apply, which sets the mark, so that a crash in between loses nothing.
    async fn take_fields(
        &self,
        place: &Place,
        params: &PatchParams,
        body: &mut Value,
        existing: &Record,
    ) -> Result<()> {
        let (requests, manager) = (self.scope.requests(), self.field_manager());
        let trial =
            place.json(&requests.patch(place, &params.clone().dry_run(), Patch::Apply(body)).await?)?;
        if let Some(entries) = fields::with_sole_owner(&trial, &manager) {
            let patch = json!({"metadata": {"resourceVersion": existing.resource_version(), "managedFields": entries}});
            let patched =
                place.record(&requests.patch(place, &as_manager(&manager), Patch::Merge(&patch)).await?)?;
            body["metadata"]["resourceVersion"] = patched.resource_version().into();
        }
        Ok(())
    }
}

/// Where a child goes. Its namespace defaults to that of the object being reconciled.
fn place_of(
    scope: &Scope,
    handle: &ErasedHandle,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Result<Place> {
    let name = name
        .filter(|name| !name.is_empty())
        .ok_or_else(|| Error::invalid("object", "", "it has no metadata.name"))?;
    let view = handle.view();
    let Some(served) = view.served() else { return Err(view.unavailable(&view.availability).into()) };
    let given = namespace.filter(|namespace| !namespace.is_empty());
    let namespace = match given.or(scope.object().ok().map(Record::namespace)) {
        _ if !served.namespaced => String::new(),
        None | Some("") => {
            return Err(Error::invalid(
                "object",
                name,
                "it has no metadata.namespace, and no owner to take one from",
            ));
        }
        Some(namespace) => crate::informer::Namespaces::check_one(namespace)?,
    };
    Place::find(handle, Key::new(&namespace, name))
}
