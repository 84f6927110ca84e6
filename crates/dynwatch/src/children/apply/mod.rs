//! One server-side apply of a child, from the user's JSON to the stored object.
//!
//! This file looks, decides and repeats. `naming` finds the child's place, and `confirm` checks one from before this process.
//! `send` makes the write, for which `takeover` mends `managedFields`, `succession` says what of a predecessor's goes, and
//! `repair` clears what makes the server refuse it. `once`, `initial` and `replace` are the options of those names,
//! `immutable` says when to replace, and `rollout` holds back a new Pod template. `settling` spares all that for an apply
//! that the last pass has made too.

mod confirm;
mod immutable;
mod initial;
mod naming;
mod once;
mod repair;
mod replace;
mod rollout;
mod send;
mod settling;
mod succession;
mod takeover;

pub(super) use initial::Initial;
use kube::{api::PropagationPolicy, core::SelectorExt};
pub(super) use replace::Replacing;
use serde_json::{Value, json};

use self::rollout::Gate;
use super::{
    ChildWriter, Given, body,
    body::is_secret,
    decide::{ApplyStep, Look, Refusal, Terms, Wanted, decide},
    history::{ApplyHistory, ChildId},
    tie::{Relation, Tie},
};
use crate::{
    Error, OwnershipError,
    cluster::ErasedHandle,
    guards::data::{ADOPTED, MADE_ONCE, ORIGIN, has_keys},
    object::{
        Record,
        managed::{APPLIED_BY, TEMPLATE_HASH},
        orders::says_keep,
    },
    request::{Place, Sender},
    values::{error::Result, path::FieldPath},
};

const TRIES: usize = 8;
/// So many tries are conditional on the whole state that was checked. An object that changes faster than that, as by a
/// burst of status writes, is applied on condition of its UID alone, straight after a check.
const STRICT_TRIES: usize = 3;

/// What an apply did to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApplyOutcome {
    /// There was no such object.
    Created,
    /// The object was there, and has changed.
    Updated,
    /// The object was as wanted already.
    Unchanged,
}

/// [`Apply`](crate::Apply) documents each.
#[derive(Default)]
pub(crate) struct ApplyOptions {
    pub relation: Relation,
    pub adopt: bool,
    pub in_owners_namespace: bool,
    pub instance: Option<String>,
    pub once: bool,
    pub adds_keys: bool,
    pub initial: Vec<FieldPath>,
    pub nulls: Vec<FieldPath>,
    pub replace: Option<PropagationPolicy>,
}

impl ApplyOptions {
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

impl ChildWriter<'_> {
    /// Counted before it is awaited, so that an apply which never is also holds back pruning.
    pub fn expect_apply(&self) {
        self.state.lock().unfinished += 1;
    }

    pub async fn apply(
        &self,
        handle: &ErasedHandle,
        options: &ApplyOptions,
        given: Given,
    ) -> Result<(Record, ApplyOutcome)> {
        options.check()?;
        self.scope.sender.check()?;
        self.check_owned(handle)?;
        let request = self.request(handle, options, &given);
        let stored = match self.find_settled(handle, options, &given, request) {
            Some(child) => (child, ApplyOutcome::Unchanged),
            None => Box::pin(self.work_through(handle, options, given, request)).await?,
        };
        self.end_apply(&stored.0, options.relation);
        Ok(stored)
    }

    async fn work_through(
        &self,
        handle: &ErasedHandle,
        options: &ApplyOptions,
        given: Given,
        request: u64,
    ) -> Result<(Record, ApplyOutcome)> {
        let mut body = body::cleaned(given, &options.nulls)?;
        let place = &self.place_for(handle, &mut body["metadata"], options)?;
        if options.replace.is_some() {
            self.declared.check_deletable(&place.served.group, &place.served.kind)?;
        }
        if options.adds_keys && !has_keys(&place.served.group, &place.served.kind) {
            return Err(Error::invalid("option", "add_missing_keys", "it is for a Secret or a ConfigMap"));
        }
        body::address(&mut body, &place.served, handle.kind().versions(), place.key.namespace())?;
        let has_initial = !options.initial.is_empty();
        let initial =
            has_initial.then(|| Initial::new(&options.initial, &body, &place.served)).transpose()?;
        body::drop_placeholders(&mut body, &place.served);

        let reconciled = match options.relation {
            Relation::Unowned => self.scope.object().ok(),
            _ => Some(self.scope.object()?),
        };
        let home = self.home_if_abroad(handle)?;
        if home.is_some() {
            check_crosses_clusters(&body, options.relation, reconciled)?;
            Box::pin(self.take_seat_for(handle)).await?;
        }
        let mut tie =
            Tie::new(&self.scope.author, reconciled, options.relation, options.adopt, place.key.namespace())
                .across_clusters(home);
        tie.is_kept = says_keep(|name| body["metadata"]["annotations"][name].as_str())
            || place.cached().is_some_and(|child| child.is_kept());
        tie.given_controller = body::controller_in(&body);
        let tie = &tie;
        body::add_owner(&mut body, tie)?;
        body::drop_copied_records(&mut body);
        let is_named = self.has_named(handle);
        if is_named {
            let controller = tie.owner().filter(|_| tie.relation == Relation::Controlled);
            // `add_owner` has checked that the labels are a map.
            body["metadata"]["labels"][&self.scope.author.qualified_name] =
                controller.map_or("", Record::uid).into();
        }

        let application = Application {
            children: *self,
            handle,
            place,
            tie,
            options,
            initial,
            is_selected: check_selected(handle, place, &body)?,
            needs_record: is_named && tie.owner().is_some(),
            history: ApplyHistory::resume(*self, place, ChildId::at(place)),
        };
        // Also before a needless apply, since someone may have taken these off the owner.
        if application.needs_record {
            Box::pin(self.record_kind(handle, &place.served)).await?;
            if !self.scope.object()?.is_deleting() {
                Box::pin(application.hold_owner()).await?;
            }
        }
        let stored = match options.once {
            true => Box::pin(application.make_once(body)).await?,
            false => application.run(body).await?,
        };
        // It has no reference by which its events would find this owner.
        if tie.is_kept && tie.relation == Relation::Shared {
            self.reads.follow(handle, &stored.0)?;
        }
        application.note_settled(request, &stored);
        Ok(stored)
    }
}

struct Application<'a> {
    children: ChildWriter<'a>,
    handle: &'a ErasedHandle,
    place: &'a Place,
    tie: &'a Tie<'a>,
    options: &'a ApplyOptions,
    initial: Option<Initial>,
    /// False if only the server's defaults can tell whether the watch selects the object.
    is_selected: bool,
    /// The pass has named the kind, so the owner must have it on record.
    needs_record: bool,
    history: ApplyHistory<'a>,
}

impl Application<'_> {
    async fn run(&self, mut body: Value) -> Result<(Record, ApplyOutcome)> {
        let terms = self.terms();
        let mut found = self.place.cached();
        let mut look = Look::in_cache(self.place.selection());
        let mut tries = 0;
        loop {
            let existing = found.as_ref();
            body["metadata"]["annotations"][APPLIED_BY] = self.tie.mark_for(existing).into();
            self.note_origin(&mut body, existing);
            let wanted = self.wanted(&body);
            let step = decide(&wanted, &terms, existing, look, self.history.last);
            let is_needless = match (&step, existing) {
                (ApplyStep::Confirm, Some(existing)) => Box::pin(self.confirm(&wanted, existing)).await?,
                (ApplyStep::Try, Some(existing)) => {
                    Box::pin(self.confirm_by_trial(&wanted, existing)).await?
                }
                _ => step == ApplyStep::Skip,
            };
            match (step, existing) {
                (_, Some(existing)) if is_needless => {
                    self.history.note_needless();
                    return Ok((existing.clone(), ApplyOutcome::Unchanged));
                }
                (ApplyStep::Refuse(refusal), _) => return Err(Box::pin(self.refuse(refusal, existing)).await),
                (ApplyStep::Read, _) => {}
                _ => {
                    tries += 1;
                    if let Some(stored) = Box::pin(self.try_write(&wanted, existing, tries)).await? {
                        return Ok(stored);
                    }
                }
            }
            found = self.sender().get_whole(self.place).await?;
            look = Look::Server;
        }
    }

    /// Marks a Secret or ConfigMap that may have data which we could not write again.
    fn note_origin(&self, body: &mut Value, existing: Option<&Record>) {
        let served = &self.place.served;
        if !has_keys(&served.group, &served.kind) || self.tie.relation == Relation::Shared {
            return;
        }
        let is_adopted = |existing: &Record| {
            let is_new_to_us = self.tie.has_marked(existing) != Some(true)
                && !self.tie.is_one_of_several(existing)
                && !self.children.scope.author.has_applied(existing);
            is_new_to_us || existing.annotation(ORIGIN).is_some_and(|origin| origin == ADOPTED)
        };
        let is_data = |field: &FieldPath| matches!(field.0[0].as_str(), "data" | "stringData");
        let has_first_values = is_secret(served)
            && self.tie.relation == Relation::Controlled
            && self.options.initial.iter().any(is_data);
        let annotations = &mut body["metadata"]["annotations"];
        if has_first_values {
            annotations[ORIGIN] = MADE_ONCE.into();
        } else if existing.is_some_and(is_adopted) {
            annotations[ORIGIN] = ADOPTED.into();
        } else if let Some(annotations) = annotations.as_object_mut() {
            annotations.remove(ORIGIN);
        }
    }

    /// With `None`, the object is to be looked at again.
    async fn try_write(
        &self,
        wanted: &Wanted<'_>,
        existing: Option<&Record>,
        tries: usize,
    ) -> Result<Option<(Record, ApplyOutcome)>> {
        let mut body = wanted.body.clone();
        if self.options.replace.is_some() {
            self.set_body_hash(&mut body, existing);
        }
        let gate = self.gate(wanted, existing).await?;
        match gate {
            Gate::None => {}
            Gate::Open(stamp) | Gate::Turn(stamp) => {
                body["metadata"]["annotations"][TEMPLATE_HASH] = stamp.to_string().into()
            }
            Gate::Held => return Ok(existing.map(|existing| (existing.clone(), ApplyOutcome::Unchanged))),
        }
        let written = self.write(body, wanted, existing, tries).await;
        if matches!((gate, &written), (Gate::Turn(_), Ok(Some(_)) | Err(Error::Api(_)))) {
            self.children.guarding.end_turn();
        }
        written
    }

    async fn write(
        &self,
        body: Value,
        wanted: &Wanted<'_>,
        existing: Option<&Record>,
        tries: usize,
    ) -> Result<Option<(Record, ApplyOutcome)>> {
        let error = match self.send(body, wanted, existing, tries <= STRICT_TRIES).await {
            Err(error) if tries < TRIES => error,
            stored => return stored.map(Some),
        };
        match existing.filter(|_| self.options.replace.is_some()) {
            Some(old) if self.is_immutable(&error).await? => {
                Box::pin(self.keep_or_delete(wanted, old, error)).await
            }
            _ if error.is_conflict() => Ok(None),
            _ => Err(error),
        }
    }

    /// The owner runs again when an object that is in the way goes, or changes hands.
    async fn refuse(&self, refusal: Refusal, existing: Option<&Record>) -> Error {
        if let Some(obstacle) = existing {
            self.children.reads.await_removal(self.handle, obstacle).await;
        }
        let put_off = |verb, why| Error::put_off(self.place.doing(verb), why);
        match refusal {
            Refusal::NotOurs(error) => {
                self.sender().log.skip(self.place, &error.to_string());
                error.into()
            }
            Refusal::OldOneLingers => put_off("replace", "the old one is still being deleted"),
            Refusal::KindTerminating => {
                let view = self.handle.view();
                view.unavailable(&view.availability).into()
            }
            Refusal::OwnerDeleting => OwnershipError::OwnerDeleting { child: self.place.key.clone() }.into(),
            Refusal::CollectorAtWork => {
                put_off("create", "the garbage collector is still deleting its owner's children")
            }
        }
    }

    async fn check_creatable(&self) -> Result<()> {
        match self.terms().check_creatable() {
            Ok(()) => Ok(()),
            Err(refusal) => Err(self.refuse(refusal, None).await),
        }
    }

    /// Before a child gets annotations that name its owner, since the garbage collector will not delete it.
    async fn hold_owner(&self) -> Result<()> {
        if self.tie.is_annotated { self.children.hold_owner().await } else { Ok(()) }
    }

    fn wanted<'b>(&'b self, body: &'b Value) -> Wanted<'b> {
        Wanted::new(body, self.initial.as_ref(), &self.tie.field_manager, &self.place.served)
    }

    fn terms(&self) -> Terms<'_> {
        Terms {
            tie: self.tie,
            may_replace: self.options.replace.is_some(),
            is_kind_terminating: self.place.terminating,
            has_cleanup: self.children.declared.has_cleanup,
        }
    }

    fn sender(&self) -> &Sender {
        &self.children.scope.sender
    }
}

/// The other cluster's garbage collector would find no owner for a reference, and delete the child.
fn check_crosses_clusters(body: &Value, relation: Relation, reconciled: Option<&Record>) -> Result<()> {
    let mut references = body["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    let refers = references.any(|reference| reconciled.is_some_and(|owner| reference["uid"] == owner.uid()));
    match refers || relation == Relation::Shared {
        true => Err(Error::invalid(
            "child",
            body["metadata"]["name"].as_str().unwrap_or_default(),
            "one in another cluster cannot be `shared`, or have a reference to its owner",
        )),
        false => Ok(()),
    }
}

/// The watch would never deliver an object outside its selectors, so it could not be kept right. False if that hangs on
/// the server's defaults.
fn check_selected(handle: &ErasedHandle, place: &Place, body: &Value) -> Result<bool> {
    let selection = place.selection();
    let labels = serde_json::from_value(body["metadata"]["labels"].clone()).unwrap_or_default();
    if !selection.labels.matches(&labels) {
        let reason = format!("its labels do not match {}", selection.labels);
        return Err(handle.not_watched(place.key.clone(), reason));
    }
    let mut matches = selection.fields.matches(body);
    // So common that it is not worth a request to learn.
    if matches.is_none() && is_secret(&place.served) && place.cached().is_none() {
        matches = selection.fields.matches(&json!({"metadata": body["metadata"], "type": "Opaque"}));
    }
    if matches == Some(false) { Err(outside_fields(handle, place)) } else { Ok(matches.is_some()) }
}

fn outside_fields(handle: &ErasedHandle, place: &Place) -> Error {
    let fields = &place.selection().fields;
    handle.not_watched(place.key.clone(), format!("its fields do not match {fields}"))
}
