//! One apply, from the look at the cache to the stored object.

use kube::{api::PropagationPolicy, core::SelectorExt};
use serde_json::Value;

use super::{
    Options,
    claim::{Claim, Relation},
    initial::Initial,
    takeover::Takeover,
};
use crate::{
    ApplyOutcome, Error, Key, OwnershipError,
    informer::Namespaces,
    memory::{ChildId, FOREGROUND},
    object::Record,
    values::error::Result,
    watch::ErasedHandle,
    writes::{
        Scope, annotated, blanks, desired, lookout, named_kinds, noting,
        request::Place,
        series::{Series, Turn, Wanted},
    },
};

/// So many tries are conditional on the whole state that was checked. An object that changes faster than that, as by a
/// burst of status writes, is applied on condition of its UID alone, straight after a check.
const STRICT_TRIES: usize = 3;
pub(super) const TRIES: usize = 8;

pub(super) async fn run(
    scope: &Scope,
    handle: &ErasedHandle,
    options: Options,
    mut body: Value,
) -> Result<(Record, ApplyOutcome)> {
    scope.requests().check()?;
    scope.check_owned(handle)?;
    let (namespace, name) = (body["metadata"]["namespace"].as_str(), body["metadata"]["name"].as_str());
    if options.in_owners_namespace {
        check_stays_home(scope, handle, namespace)?;
    }
    let place = &place_of(scope, handle, namespace, name)?;
    // Only now is the kind's scope known.
    if options.in_owners_namespace && !place.served.namespaced {
        return Err(outside(handle, "it is cluster-scoped"));
    }
    desired::address(&mut body, &place.served, handle.kind().versions(), place.key.namespace())?;
    let initial = Initial::new(options.initial, &body, &place.served)?;
    blanks::drop_placeholders(&mut body, &place.served);
    let claim = &Claim::new(scope, options.relation, options.adopt);
    let (mut body, annotated) = claim.own(body, place.key.namespace())?;
    named_kinds::drop_copied_records(&mut body);
    let is_named = scope.has_named(handle);
    if is_named {
        let owner = if options.relation == Relation::Controlled { scope.object()?.uid() } else { "" };
        // `own` has checked that the labels are a map.
        body["metadata"]["labels"][&scope.writer.reader.child_label] = owner.into();
    }
    let is_selected = check_selected(handle, place, &body)?;
    let series =
        Series::resume(scope, place, &claim.field_manager, ChildId::new(&place.served, place.key.clone()));
    let needs_record = is_named && options.relation != Relation::Unowned;
    let application =
        Application { scope, handle, claim, place, series, initial, annotated, is_selected, needs_record };
    // Also before a needless apply, since someone may have taken these off the owner.
    if needs_record {
        Box::pin(named_kinds::record(scope, &place.served)).await?;
        if !scope.object()?.is_deleting() {
            Box::pin(application.hold_owner()).await?;
        }
    }
    match options.once {
        true => Box::pin(application.make_once(body)).await,
        false => application.apply(body, options.replace).await,
    }
}

fn check_stays_home(scope: &Scope, handle: &ErasedHandle, namespace: Option<&str>) -> Result<()> {
    match (scope.object().map_or("", Record::namespace), namespace.unwrap_or_default()) {
        ("", _) => Err(outside(handle, "it has no owner with a namespace")),
        (home, asked) if !asked.is_empty() && Namespaces::check_one(asked)? != home => {
            Err(outside(handle, "its namespace is another"))
        }
        _ => Ok(()),
    }
}

fn outside(handle: &ErasedHandle, why: &str) -> Error {
    Error::invalid(
        "child",
        &handle.kind().to_string(),
        format!("{why}, and it must be in its owner's namespace"),
    )
}

pub(super) struct Application<'a> {
    pub scope: &'a Scope,
    handle: &'a ErasedHandle,
    pub claim: &'a Claim<'a>,
    pub place: &'a Place,
    pub series: Series<'a>,
    pub initial: Initial,
    /// The owner is named in annotations.
    pub annotated: bool,
    /// False if only the server's defaults can tell whether the watch selects the object.
    is_selected: bool,
    /// The pass has named the kind, so the owner must have it on record.
    needs_record: bool,
}

impl Application<'_> {
    async fn apply(
        &self,
        mut body: Value,
        replace: Option<PropagationPolicy>,
    ) -> Result<(Record, ApplyOutcome)> {
        let (mut existing, mut tries) = (self.place.cached(), 0);
        let mut is_whole = self.place.selection().has_whole_objects();
        let mut has_read = false;
        loop {
            if let Some(old) = existing.as_ref().filter(|old| replace.is_some() && old.is_deleting()) {
                return Err(self.await_removal(old));
            }
            self.claim.settle_mark(&mut body, existing.as_ref());
            let wanted = Wanted::new(self.initial.without(&body));
            if let Some(unchanged) =
                existing.take_if(|existing| self.is_applied(&body, &wanted, existing, is_whole))
            {
                self.scope.note_skip(self.place, noting::AS_WANTED);
                return Ok((unchanged, ApplyOutcome::Unchanged));
            }
            if has_read || !self.looks_first(&wanted, existing.is_some()) {
                tries += 1;
                existing
                    .as_ref()
                    .map_or_else(|| self.check_creatable(), |existing| self.check_claim(existing))?;
                let mut sent = body.clone();
                if replace.is_some() {
                    self.set_body_hash(&mut sent);
                }
                let sent = Box::pin(self.send(sent, &wanted, existing.as_ref(), tries <= STRICT_TRIES));
                let stored = match (sent.await, existing.as_ref().zip(replace.clone())) {
                    (Err(refusal), Some((old, propagation))) if refusal.is_immutable() && tries < TRIES => {
                        Box::pin(self.keep_or_delete(&wanted, old, propagation, refusal)).await?
                    }
                    (Err(error), _) if error.has_code(409) && tries < TRIES => None,
                    (stored, _) => Some(stored?),
                };
                if let Some(stored) = stored {
                    return Ok(stored);
                }
            }
            let answer = self.scope.requests().get(self.place).await?;
            existing = answer.map(|answer| self.place.whole_record(&answer)).transpose()?;
            is_whole = true;
            has_read = true;
        }
    }

    /// Otherwise an apply is the first request: one that meets an object which the cache lacks gets a 409.
    fn looks_first(&self, wanted: &Wanted<'_>, is_cached: bool) -> bool {
        if !is_cached {
            return self.check_creatable().is_err();
        }
        // The digest of a trimmed object is that of the whole one, but initial and blank fields go by their values.
        let needs_values = !self.initial.is_empty() || self.series.needs_whole_object(wanted.digest);
        self.place.metadata_only || (needs_values && !self.place.selection().has_whole_objects())
    }

    fn is_applied(&self, body: &Value, wanted: &Wanted<'_>, existing: &Record, is_whole: bool) -> bool {
        self.series.is_applied(wanted, existing, is_whole)
            || self.series.held(existing).is_some_and(|held| self.initial.explains(held, body, existing))
    }

    /// Has the owner run again when this object goes, or changes hands.
    pub fn look_out_for(&self, object: &Record) {
        lookout::post(self.scope, self.handle, self.place, object.clone());
    }

    pub fn check_claim(&self, existing: &Record) -> Result<()> {
        Ok(self.claim.check(existing).inspect_err(|refusal| {
            self.scope.note_skip(self.place, &refusal.to_string());
            self.look_out_for(existing);
        })?)
    }

    pub fn check_creatable(&self) -> Result<()> {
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

    /// Before a child gets annotations that name its owner, since the garbage collector will not delete it.
    pub async fn hold_owner(&self) -> Result<()> {
        match self.annotated {
            true => annotated::hold_owner(self.scope).await,
            false => Ok(()),
        }
    }

    /// Applies on condition that the object is still `existing`, so that what was checked of it holds.
    pub async fn send(
        &self,
        mut body: Value,
        wanted: &Wanted<'_>,
        existing: Option<&Record>,
        is_strict: bool,
    ) -> Result<(Record, ApplyOutcome)> {
        let place = self.place;
        let turn = self.series.begin(wanted, existing).await?;
        if matches!(turn, Turn::PutOff) {
            let as_it_is = existing.map(|existing| (existing.clone(), ApplyOutcome::Unchanged));
            return as_it_is.ok_or_else(|| Error::not_now(place.doing("create"), "it keeps being deleted"));
        }

        let takeover =
            Takeover { requests: self.scope.requests(), place, manager: &self.claim.field_manager };
        // The values that are sent for initial fields are right for one state only.
        let is_strict = is_strict || !self.initial.is_empty();
        if let Some(existing) = existing {
            body["metadata"]["uid"] = existing.uid().into();
        }
        // The server ignores a resourceVersion when it creates. If someone else has made the object, it answers 409.
        if let Some(version) =
            existing.map_or(Some("1"), |existing| is_strict.then(|| existing.resource_version()))
        {
            body["metadata"]["resourceVersion"] = version.into();
        }
        if existing.is_some() && !self.initial.is_empty() {
            let stored = takeover.read(&body).await?;
            self.initial.leave_as_stored(&mut body, &stored, takeover.manager);
        }
        if !self.is_selected && place.cached().is_none() {
            let stored = place.json(&takeover.apply(&body, true).await?)?;
            if !self.handle.informer().identity.selection.fields.matches_stored(&stored) {
                return Err(outside_fields(self.handle, place));
            }
        }
        if self.needs_record && place.cached().is_none() {
            named_kinds::confirm_record(self.scope, &place.served).await?;
        }
        self.hold_owner().await?;
        let answer = match (self.take_over_and_apply(&takeover, &mut body, existing).await, existing) {
            (Err(refusal), Some(_)) if refusal.has_code(422) && !self.initial.is_named_by(&refusal) => {
                takeover.repair(&mut body, refusal).await?;
                takeover.apply(&body, false).await?
            }
            (answer, _) => answer?,
        };
        self.series.end(turn, wanted, existing, &answer).await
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
                takeover.inherit(body, succeeds, self.scope.writer.is_planning).await?;
            }
            if is_new_to_us {
                takeover.take_fields(body).await?;
            }
        }
        takeover.apply(body, false).await
    }
}

/// The watch would never deliver an object outside its selectors, so it could not be kept right. False if that hangs on
/// the server's defaults.
fn check_selected(handle: &ErasedHandle, place: &Place, body: &Value) -> Result<bool> {
    let selection = &handle.informer().identity.selection;
    let labels = serde_json::from_value(body["metadata"]["labels"].clone()).unwrap_or_default();
    if !selection.labels.matches(&labels) {
        let reason = format!("its labels do not match {}", selection.labels);
        return Err(handle.not_watched(place.key.clone(), reason));
    }
    let mut matches = selection.fields.matches(body);
    // So common that it is not worth a request to learn.
    if matches.is_none() && desired::is_secret(&place.served) && place.cached().is_none() {
        matches =
            selection.fields.matches(&serde_json::json!({"metadata": body["metadata"], "type": "Opaque"}));
    }
    if matches == Some(false) { Err(outside_fields(handle, place)) } else { Ok(matches.is_some()) }
}

fn outside_fields(handle: &ErasedHandle, place: &Place) -> Error {
    let fields = &handle.informer().identity.selection.fields;
    handle.not_watched(place.key.clone(), format!("its fields do not match {fields}"))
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
        Some(namespace) => Namespaces::check_one(namespace)?,
    };
    Place::find(handle, Key::new(&namespace, name))
}
