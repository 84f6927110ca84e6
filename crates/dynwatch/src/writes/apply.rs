//! Server-side apply of a child, with ownership.

use std::{fmt, marker::PhantomData, sync::Arc};

use futures::future::BoxFuture;
use kube::core::SelectorExt;
use serde_json::Value;

use super::{
    Scope,
    claim::{Claim, Relation},
    desired, finalizer, lookout, loops,
    request::Place,
    takeover::Takeover,
};
use crate::{
    Applied, ApplyOutcome, Desired, Entry, Error, Handle, Key, OwnershipError,
    memory::{ChildId, FOREGROUND, Fight, LastApply, Receipt},
    object::{Digest, Record, managed},
    values::error::Result,
    watch::ErasedHandle,
};

/// So many tries are conditional on the whole state that was checked. An object that changes faster than that, as by a
/// burst of status writes, is applied on condition of its UID alone, straight after a check.
const STRICT_TRIES: usize = 3;
const TRIES: usize = 8;
/// After so many passes in a row that rewrite an untouched child, each is only answering the last one's write.
const REWRITES_BEFORE_LOOP: u8 = 8;
/// Likewise for a child whose own controller answers each write. A roll-out looks like that for a while.
const ANSWERED_REWRITES_BEFORE_LOOP: u8 = 64;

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
    /// they set; those that only a deleted owner set are removed. An object that has a controller is refused.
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
            let (record, outcome) = run(&scope, &handle, Claim::new(&scope, relation, adopt), body?).await?;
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

async fn run(
    scope: &Scope,
    handle: &ErasedHandle,
    claim: Claim<'_>,
    mut body: Value,
) -> Result<(Record, ApplyOutcome)> {
    scope.requests().check()?;
    scope.writer.check_owned(handle)?;
    let place =
        place_of(scope, handle, body["metadata"]["namespace"].as_str(), body["metadata"]["name"].as_str())?;
    desired::address(&mut body, &place.served, handle.kind().versions(), place.key.namespace())?;
    let (body, annotated) = claim.own(body, place.key.namespace())?;
    let child = ChildId::new(&place.served, place.key.clone());
    let last = scope.memory.lock().applied.get(&child).copied();
    Application { scope, handle, claim, place, child, annotated, last }.run(body).await
}

struct Application<'a> {
    scope: &'a Scope,
    handle: &'a ErasedHandle,
    claim: Claim<'a>,
    place: Place,
    child: ChildId,
    /// The owner is named in annotations.
    annotated: bool,
    last: Option<LastApply>,
}

impl Application<'_> {
    async fn run(&self, mut body: Value) -> Result<(Record, ApplyOutcome)> {
        let is_selected = self.check_selected(&body)?;
        self.scope.ledger.lock().wanted.insert(self.child.clone());
        let (mut existing, mut tries) = (self.place.cached(), 0);
        // Otherwise an apply is the first request: one that meets an object which the cache lacks gets a 409.
        let mut looks_first =
            if existing.is_some() { self.place.metadata_only } else { self.check_creatable().is_err() };
        loop {
            self.claim.settle_mark(&mut body, existing.as_ref());
            let digest = Digest::of(body.clone());
            if let Some(unchanged) = existing.take_if(|existing| self.is_applied(digest, existing)) {
                return Ok((unchanged, ApplyOutcome::Unchanged));
            }
            if !std::mem::take(&mut looks_first) {
                tries += 1;
                if let Some(existing) = &existing {
                    self.claim.check(existing).inspect_err(|_| {
                        lookout::post(self.scope, self.handle, &self.place, existing.clone())
                    })?;
                } else {
                    self.check_creatable()?;
                }
                match Box::pin(self.send(
                    body.clone(),
                    digest,
                    existing.as_ref(),
                    is_selected,
                    tries <= STRICT_TRIES,
                ))
                .await
                {
                    Err(error) if error.has_code(409) && tries < TRIES => {}
                    sent => return sent,
                }
            }
            existing = self
                .scope
                .requests()
                .get(&self.place)
                .await?
                .map(|answer| self.place.whole_record(&answer))
                .transpose()?;
        }
    }

    /// Whether applying a body with this digest would change nothing.
    fn is_applied(&self, body: Digest, existing: &Record) -> bool {
        let (appliers, last) = (existing.appliers(), self.last.filter(|last| last.body == body));
        let ours = appliers
            .digest(&self.claim.field_manager)
            .filter(|ours| ours.is_known() && !appliers.is_untidy());
        ours == Some(body)
            || last.is_some_and(|last| {
                (ours.is_some() && last.our_fields == ours) || last.state == Receipt::of(existing)
            })
    }

    fn check_creatable(&self) -> Result<()> {
        let owner = self
            .scope
            .object()
            .ok()
            .filter(|owner| owner.is_deleting() && self.claim.relation != Relation::Unowned);
        match owner {
            // Older servers would create it, and that holds up the CRD's deletion.
            _ if self.place.terminating => {
                let view = self.handle.view();
                Err(view.unavailable(&view.availability).into())
            }
            // It would be collected at once. Only a `cleanup` hook has use for one, since its finalizer holds the
            // owner.
            Some(_) if !self.scope.writer.has_cleanup => {
                Err(OwnershipError::OwnerDeleting { child: self.place.key.clone() }.into())
            }
            Some(owner) if !self.annotated && owner.is_deleting_with(FOREGROUND) => Err(Error::not_now(
                self.place.doing("create"),
                "the garbage collector is still deleting its owner's children",
            )),
            _ => Ok(()),
        }
    }

    /// Whether sending this would be a turn of a loop: it repeats our last apply, or only follows from it.
    fn is_turn(&self, body: Digest, existing: Option<&Record>) -> bool {
        let Some(last) = self.last else { return false };
        let limit = match existing {
            Some(existing) if last.state == Receipt::of(existing) => Some(REWRITES_BEFORE_LOOP),
            Some(existing) if last.our_fields == existing.appliers().digest(&self.claim.field_manager) => {
                Some(ANSWERED_REWRITES_BEFORE_LOOP)
            }
            _ => None,
        };
        self.scope.ledger.lock().has_rewritten |= limit.is_some();
        last.body == body || limit.is_some_and(|limit| self.scope.memory.lock().rewrites >= limit)
    }

    async fn name_fight(&self, body: &Value, digest: Digest) -> Result<Fight> {
        let (place, ours) = (&self.place, &self.claim.field_manager);
        let (field, manager) = match self.scope.requests().get_json(place).await? {
            Some(stored) => managed::rival(&stored, body, ours),
            None => ("all".into(), "whoever deletes it".into()),
        };
        let manager = if self.last.is_some_and(|last| last.body == digest) {
            manager
        } else {
            format!("{ours} itself")
        };
        Ok(Fight { object: format!("{} {}", place.served.kind, place.key), field, manager })
    }

    /// Applies on condition that the object is still `existing`, so that what was checked of it holds.
    async fn send(
        &self,
        mut body: Value,
        digest: Digest,
        existing: Option<&Record>,
        is_selected: bool,
        is_strict: bool,
    ) -> Result<(Record, ApplyOutcome)> {
        let (scope, place, is_turn) = (self.scope, &self.place, self.is_turn(digest, existing));
        if is_turn && loops::puts_off_turn(scope) {
            let as_it_is = existing.map(|existing| (existing.clone(), ApplyOutcome::Unchanged));
            return as_it_is.ok_or_else(|| Error::not_now(place.doing("create"), "it keeps being deleted"));
        }
        let fight = if is_turn && loops::wants_report(scope) {
            Some(self.name_fight(&body, digest).await?)
        } else {
            None
        };

        let takeover = Takeover { requests: scope.requests(), place, manager: &self.claim.field_manager };
        if let Some(existing) = existing {
            body["metadata"]["uid"] = existing.uid().into();
        }
        // The server ignores a resourceVersion when it creates. If someone else has made the object, it answers 409.
        if let Some(version) =
            existing.map_or(Some("1"), |existing| is_strict.then(|| existing.resource_version()))
        {
            body["metadata"]["resourceVersion"] = version.into();
        }
        if !is_selected && place.cached().is_none() {
            self.check_selected_with_defaults(&place.json(&takeover.apply(&body, true).await?)?)?;
        }
        if self.annotated {
            finalizer::set(scope, &scope.writer.children_finalizer, true).await?;
        }
        let answer = match (self.take_over_and_apply(&takeover, &mut body, existing).await, existing) {
            (Err(refusal), Some(_)) if refusal.has_code(422) => {
                takeover.repair(&mut body, refusal).await?;
                takeover.apply(&body, false).await?
            }
            (answer, _) => answer?,
        };

        let record = place.wrote(&answer)?;
        let whole = if place.metadata_only { place.whole_record(&answer)? } else { record.clone() };
        let last = LastApply {
            body: digest,
            our_fields: whole.appliers().digest(takeover.manager),
            state: Receipt::of(&record),
        };
        scope.memory.lock().applied.insert(self.child.clone(), last);
        let outcome = match existing {
            None => {
                tracing::info!("created {record:?}");
                ApplyOutcome::Created
            }
            Some(before) if before.resource_version() == record.resource_version() => ApplyOutcome::Unchanged,
            Some(_) => ApplyOutcome::Updated,
        };
        if is_turn && outcome != ApplyOutcome::Unchanged {
            loops::count_turn(scope, fight).await;
        }
        Ok((record, outcome))
    }

    async fn take_over_and_apply(
        &self,
        takeover: &Takeover<'_>,
        body: &mut Value,
        existing: Option<&Record>,
    ) -> Result<Vec<u8>> {
        if let Some(existing) = existing {
            let appliers = existing.appliers();
            let is_new_to_us =
                appliers.digest(takeover.manager).is_none() && !self.claim.is_one_of_several(existing);
            // It has our mark from an apply under another name: the controller's field manager has been renamed.
            let succeeds =
                is_new_to_us && !appliers.is_empty() && self.claim.has_marked(existing) == Some(true);
            if succeeds || appliers.is_untidy() {
                takeover.inherit(body, succeeds).await?;
            }
            if is_new_to_us {
                takeover.take_fields(body).await?;
            }
        }
        takeover.apply(body, false).await
    }

    /// The watch would never deliver an object outside its selectors, so it could not be kept right. False if that
    /// hangs on the server's defaults.
    fn check_selected(&self, body: &Value) -> Result<bool> {
        let selection = &self.handle.informer().identity.selection;
        let labels = serde_json::from_value(body["metadata"]["labels"].clone()).unwrap_or_default();
        if !selection.labels.matches(&labels) {
            return Err(self.handle.not_watched(
                self.place.key.clone(),
                format!("its labels do not match {}", selection.labels),
            ));
        }
        let mut matches = selection.fields.matches(body);
        // So common that it is not worth a request to learn.
        if matches.is_none() && desired::is_secret(&self.place.served) && self.place.cached().is_none() {
            matches = selection
                .fields
                .matches(&serde_json::json!({"metadata": body["metadata"], "type": "Opaque"}));
        }
        if matches == Some(false) { Err(self.outside_fields()) } else { Ok(matches.is_some()) }
    }

    fn check_selected_with_defaults(&self, stored: &Value) -> Result<()> {
        let fields = &self.handle.informer().identity.selection.fields;
        fields.matches_stored(stored).then_some(()).ok_or_else(|| self.outside_fields())
    }

    fn outside_fields(&self) -> Error {
        let fields = &self.handle.informer().identity.selection.fields;
        self.handle.not_watched(self.place.key.clone(), format!("its fields do not match {fields}"))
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
