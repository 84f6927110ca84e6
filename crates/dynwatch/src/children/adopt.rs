//! Giving existing objects an owner, and taking it away.

use kube::{
    api::PatchParams,
    core::{ObjectMeta, PartialObjectMeta, Selector, SelectorExt},
};
use serde_json::{Map, Value, json};

use super::{ChildWriter, named_kinds::stored_in, ownership::names_another_child};
use crate::{
    Error, IntoSelector, Key, Owner, OwnershipError,
    base::sealed::Token,
    cluster::{ErasedHandle, Namespaces, Selection, View},
    object::{Record, managed::APPLIED_BY},
    request::{Place, Sender, as_manager, metadata_patch},
    values::error::Result,
};

const CONFLICT_RETRIES: usize = 4;

#[derive(Debug)]
enum Choice {
    Named(Vec<String>),
    Labelled(Selector),
}

/// Chooses objects to adopt or release; see [`Context::adopt`](crate::Context::adopt).
///
/// ```
/// # use dynwatch::{Adoption, Context, Failure, Handle, kube::core::DynamicObject};
/// # async fn reconcile(cx: Context<DynamicObject>, routes: Handle<DynamicObject>) -> Result<(), Failure> {
/// for report in cx.adopt(&routes, Adoption::labelled("managed-by=old-operator")).await? {
///     println!("{}: {:?}", report.key(), report.outcome());
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Adoption {
    choice: Result<Choice>,
    namespace: Option<String>,
    shared: bool,
    dry_run: bool,
}

impl Adoption {
    fn new(choice: Result<Choice>) -> Self {
        Self { choice, namespace: None, shared: false, dry_run: false }
    }

    /// The objects with these names.
    pub fn named(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::new(Ok(Choice::Named(names.into_iter().map(|name| name.as_ref().trim().into()).collect())))
    }

    /// The cached objects whose labels match. For a kind that a [pass has named](crate::Context::owns), each call lists them
    /// on the server. An empty selector is refused, as it would take them all.
    pub fn labelled(selector: impl IntoSelector) -> Self {
        Self::new(selector.into_selector(Token).and_then(|selector| match selector.selects_all() {
            true => Err(Error::invalid("label selector", "", "it is empty, and would choose every object")),
            false => Ok(Choice::Labelled(selector)),
        }))
    }

    /// Looks in this namespace. The default is the owner's; for an owner without one, a selector looks in
    /// all that are watched.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Where to look. It is empty for all namespaces, and for a kind that has none.
    fn namespace_in(&self, view: &View, owner: &Owner) -> Result<String> {
        let given = self.namespace.as_deref().map(Namespaces::check_one).transpose()?;
        let namespace = given.unwrap_or_else(|| owner.namespace().into());
        Ok(if view.stores.namespaced { namespace } else { String::new() })
    }

    /// Adds a reference that does not control the object, which another owner may go on doing.
    pub fn shared(mut self) -> Self {
        self.shared = true;
        self
    }

    /// Has the server check each change, and store none.
    pub fn dry_run(mut self) -> Self {
        self.dry_run = true;
        self
    }
}

/// What adopting or releasing did to one object, or would do in a dry run.
#[derive(Debug)]
#[non_exhaustive]
pub enum AdoptionOutcome {
    /// It was adopted, or released.
    Changed,
    /// It was that way already.
    Unchanged,
    /// There is no such object.
    NotFound,
    /// It cannot be owned that way.
    Refused(OwnershipError),
    /// A request failed.
    Failed(Error),
}

/// One line of the report on an [`Adoption`].
#[derive(Debug)]
pub struct AdoptionReport {
    key: Key,
    outcome: AdoptionOutcome,
}

impl AdoptionReport {
    /// The object.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// What happened to it.
    pub fn outcome(&self) -> &AdoptionOutcome {
        &self.outcome
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Adopt,
    Release,
}

/// Who changes the owner of objects: a controller, or the manager.
pub(crate) struct Adopter<'a> {
    pub sender: &'a Sender,
    pub field_manager: &'a str,
    /// Tells the marks of its controllers.
    pub is_our_mark: &'a (dyn Fn(&str) -> bool + Sync),
    /// For a kind that a pass has named, the label without which its watch shows no object.
    pub label: Option<&'a str>,
}

impl Adopter<'_> {
    pub async fn run(
        &self,
        owner: &Owner,
        handle: &ErasedHandle,
        adoption: Adoption,
        direction: Direction,
    ) -> Result<Vec<AdoptionReport>> {
        self.sender.check()?;
        let view = handle.view();
        let namespace = adoption.namespace_in(&view, owner)?;
        let choice = adoption.choice?;
        let keys = self.choose(handle, &view, &choice, &namespace).await?;
        let params = PatchParams { dry_run: adoption.dry_run, ..as_manager(self.field_manager) };
        let transfer = Transfer { adopter: self, params, owner, direction, shared: adoption.shared, choice };
        let mut reports = Vec::new();
        for key in keys {
            let outcome = transfer.make(handle, key.clone()).await.unwrap_or_else(|error| match error {
                Error::Ownership(refusal) => AdoptionOutcome::Refused(refusal),
                error => AdoptionOutcome::Failed(error),
            });
            reports.push(AdoptionReport { key, outcome });
        }
        Ok(reports)
    }

    async fn choose(
        &self,
        handle: &ErasedHandle,
        view: &View,
        choice: &Choice,
        namespace: &str,
    ) -> Result<Vec<Key>> {
        let cache = if namespace.is_empty() {
            handle.installed::<()>(view)?
        } else {
            handle.installed_in(view, namespace)?
        };
        let cache = cache.ok_or_else(|| view.unavailable(&view.availability))?;
        let mut keys: Vec<Key> = match choice {
            Choice::Named(_) if namespace.is_empty() && view.stores.namespaced => {
                return Err(Error::invalid("adoption", "", "names need a namespace, and the owner has none"));
            }
            Choice::Named(names) => names.iter().map(|name| Key::new(namespace, name)).collect(),
            Choice::Labelled(selector) if self.label.is_some() => {
                let selection =
                    Selection { labels: selector.clone(), metadata_only: true, ..Selection::default() };
                let namespaces = match namespace {
                    "" => view.lanes.keys().cloned().collect(),
                    one => vec![one.to_owned()],
                };
                stored_in(handle, view, namespaces, selection).await?.iter().map(Record::key).collect()
            }
            Choice::Labelled(selector) => cache
                .entries()
                .iter()
                .filter(|entry| selector.matches(&entry.labels()))
                .map(|entry| entry.key())
                .collect(),
        };
        keys.sort();
        keys.dedup();
        Ok(keys)
    }
}

impl ChildWriter<'_> {
    pub async fn change_ownership(
        &self,
        handle: &ErasedHandle,
        adoption: Adoption,
        direction: Direction,
    ) -> Result<Vec<AdoptionReport>> {
        self.check_owned(handle)?;
        let home = self.home_if_abroad(handle)?;
        let adopts = direction == Direction::Adopt;
        if home.is_some() && adopts && adoption.shared {
            return Err(Error::invalid(
                "adoption",
                "shared",
                "no object in another cluster can have a reference",
            ));
        }
        let author = &self.scope.author;
        let owner = Owner::seen_from(self.scope.object()?, home);
        let label = self.has_named(handle).then_some(author.qualified_name.as_str());
        let view = handle.view();
        if let Some(served) = view.served().filter(|_| label.is_some() && adopts && !adoption.dry_run) {
            self.record_kind(handle, served).await?;
            self.confirm_record(handle, served).await?;
            let namespace = adoption.namespace_in(&view, &owner)?;
            if !adoption.shared && !owner.can_be_referred_from(&namespace) {
                self.hold_owner().await?;
            }
        }
        let is_our_mark = &|mark: &str| mark == author.mark;
        let adopter =
            Adopter { sender: &self.scope.sender, field_manager: &author.field_manager, is_our_mark, label };
        adopter.run(&owner, handle, adoption, direction).await
    }
}

struct Transfer<'a> {
    adopter: &'a Adopter<'a>,
    params: PatchParams,
    owner: &'a Owner,
    direction: Direction,
    shared: bool,
    choice: Choice,
}

impl Transfer<'_> {
    async fn make(&self, handle: &ErasedHandle, key: Key) -> Result<AdoptionOutcome> {
        let place = Place::find(handle, key)?;
        let mut cached = place.cached();
        let mut retries = 0..CONFLICT_RETRIES;
        loop {
            let object = match cached.take() {
                Some(cached) => cached,
                None => match self.adopter.sender.get_record(&place).await? {
                    Some(stored) => stored,
                    None => return Ok(AdoptionOutcome::NotFound),
                },
            };
            let Some(patch) = self.patch_for(&object)? else { return Ok(AdoptionOutcome::Unchanged) };
            match self.adopter.sender.merge(&place, &self.params, &patch).await {
                Err(error) if (error.is_conflict() || error.has_code(404)) && retries.next().is_some() => {
                    continue;
                }
                Ok(body) if !self.params.dry_run && (place.cached().is_some() || self.label().is_some()) => {
                    _ = place.wrote(&body)?
                }
                answer => _ = answer?,
            }
            if !self.params.dry_run {
                tracing::info!(
                    "{} {object:?}",
                    if self.direction == Direction::Adopt { "adopted" } else { "released" }
                );
            }
            return Ok(AdoptionOutcome::Changed);
        }
    }

    /// The one that each object is to get.
    fn label(&self) -> Option<&str> {
        self.adopter.label.filter(|_| self.direction == Direction::Adopt)
    }

    fn patch_for(&self, object: &Record) -> Result<Option<Value>> {
        // Checked on each try: after a conflict, the object may no longer match the selector.
        if matches!(&self.choice, Choice::Labelled(selector) if !selector.matches(&object.labels())) {
            return Ok(None);
        }
        let before: PartialObjectMeta = object.parse()?;
        let mut after = before.clone();
        match self.direction {
            Direction::Release => {
                self.owner.release(&mut after)?;
                // One that has lost its reference would be owned again by the next apply.
                if let Some(annotations) =
                    after.metadata.annotations.as_mut().filter(|_| object.controller().is_none())
                {
                    annotations.retain(|name, mark| name != APPLIED_BY || !(self.adopter.is_our_mark)(mark));
                }
            }
            Direction::Adopt if object.is_kept() && self.owner.can_be_referred_from(object.namespace()) => {
                self.owner.withhold(&mut after, !self.shared)?
            }
            Direction::Adopt if self.shared => self.owner.share(&mut after)?,
            Direction::Adopt if self.owner.can_be_referred_from(object.namespace()) => {
                self.owner.control(&mut after)?
            }
            Direction::Adopt => {
                self.owner.name_in_annotations(&mut after)?;
                // A copy of a child has its labels too, so only its name can choose it.
                let is_chosen_copy = matches!(self.choice, Choice::Named(_)) && names_another_child(object);
                if after.metadata != before.metadata || is_chosen_copy {
                    self.owner.annotate(&mut after)?;
                }
            }
        }
        let before = before.metadata;
        let mut after = after.metadata;
        let changes_owner = before != after;
        let is_anothers =
            object.annotation(APPLIED_BY).is_some_and(|mark| !(self.adopter.is_our_mark)(&mark));
        if let Some(label) = self.label().filter(|_| changes_owner || !is_anothers) {
            let value = after.labels.get_or_insert_default().entry(label.into()).or_default();
            if !self.shared {
                *value = self.owner.uid().into();
            }
        }
        if before == after {
            return Ok(None);
        }
        if self.direction == Direction::Adopt && object.is_deleting() {
            return Err(OwnershipError::Deleting { child: object.key() }.into());
        }
        // A mark left from an earlier owner would get it pruned before it was ever applied.
        if self.direction == Direction::Adopt && !self.shared && changes_owner {
            after.annotations.iter_mut().for_each(|annotations| _ = annotations.remove(APPLIED_BY));
        }
        Ok(Some(ownership_patch(object, before, after)))
    }
}

/// A merge patch that changes the references, annotations and labels of this state of `object`.
pub(super) fn ownership_patch(object: &Record, before: ObjectMeta, after: ObjectMeta) -> Value {
    let mut annotations: Map<String, Value> =
        before.annotations.into_iter().flatten().map(|(name, _)| (name, Value::Null)).collect();
    annotations.extend(after.annotations.into_iter().flatten().map(|(name, value)| (name, value.into())));
    let mut metadata = json!({"ownerReferences": after.owner_references, "annotations": annotations});
    if after.labels != before.labels {
        metadata["labels"] = json!(after.labels);
    }
    metadata_patch(object, metadata)
}
