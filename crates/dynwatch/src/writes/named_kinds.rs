//! Children of kinds that a pass names.
//!
//! They have a label, so their watch holds nothing else. Their kinds are written on the owner before the first child is
//! made, so pruning and finalizing find them when no pass names the kind any more, also after a restart. A kind is
//! taken off again once the server has no such child.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::core::Expression;
use serde_json::{Value, json};

use super::{Scope, Writer, prune::controlled_children, request::Place, subject::patch_metadata};
use crate::{
    Error, Kind, State,
    base::skips::Skipped,
    claims::{MAX_KINDS_PER_OBJECT, Question, Tap},
    object::{Record, group_kind},
    server::{Query, Selection},
    values::{error::Result, served::Served},
    watch::{Description, ErasedHandle},
};

/// Room to replace every kind in one edit.
const MAX_RECORDED: usize = 2 * MAX_KINDS_PER_OBJECT;
const ANNOTATION_PREFIX: &str = "kinds.";

/// What one pass has named.
#[derive(Default)]
pub(super) struct NamedKinds {
    /// By group, and by kind or plural in lower case.
    named: BTreeMap<(String, String), Named>,
    /// By their entry on the owner, the watches of kinds that the pass has no other use for.
    recalled: BTreeMap<String, Arc<ErasedHandle>>,
}

#[derive(Default)]
struct Named {
    /// One for each version that was asked for.
    handles: Vec<Arc<ErasedHandle>>,
    /// Calls that gave no handle. The pass could not apply those children, so none of the kind may be pruned.
    unanswered: usize,
}

fn name_of(group: &str, name: &str) -> (String, String) {
    (group.into(), name.to_ascii_lowercase())
}

impl NamedKinds {
    fn handles(&self) -> impl Iterator<Item = &Arc<ErasedHandle>> {
        self.named.values().flat_map(|named| &named.handles).chain(self.recalled.values())
    }

    pub fn contains(&self, handle: &ErasedHandle) -> bool {
        self.handles().any(|known| known.id() == handle.id())
    }

    fn of(&self, served: &Served) -> impl Iterator<Item = &Named> {
        [&served.kind, &served.plural]
            .map(|name| self.named.get(&name_of(&served.group, name)))
            .into_iter()
            .flatten()
    }

    /// Whether the children in this watch, declared or not, must be left alone.
    pub fn spares(&self, handle: &ErasedHandle) -> bool {
        handle.view().served().is_some_and(|served| self.of(served).any(|named| named.unanswered > 0))
    }

    /// Whether a watch that the pass has asked for shows the children of this kind, or will.
    fn shows(&self, kind: &Kind) -> bool {
        let mut handles = self.named.values().flat_map(|named| &named.handles);
        handles.any(|handle| handle.view().state() != State::Absent && is_of(handle, kind))
    }
}

/// Gives the watch of the owner's children of a kind, or `None` if the kind is not installed.
pub async fn name(scope: &Scope, mut watch: Description) -> Result<Option<Arc<ErasedHandle>>> {
    let (kind, reader) = (watch.identity.kind.clone(), &scope.writer.reader);
    let note = |edit: &dyn Fn(&mut Named)| {
        edit(scope.ledger.lock().kinds.named.entry(name_of(kind.group(), kind.name())).or_default());
    };
    note(&|named| named.unanswered += 1);
    watch.check_is_whole_kind()?;
    let (owner, metadata_only) = (scope.object()?, watch.identity.selection.metadata_only);
    let question = Question::children_of(owner);
    scope.count_question(&kind, &question)?;
    let tap = reader.tap_for_children(
        kind.clone(),
        metadata_only,
        reader.child_namespaces(&kind, scope.home())?,
    )?;
    let handle =
        ErasedHandle::sharing(tap.guard.clone(), reader.registry(), watch.keep_decoded, watch.readiness);
    note(&|named| {
        named.handles.retain(|known| known.id() != handle.id());
        named.handles.push(handle.clone());
    });
    if scope.claim(&tap, &question, owner.namespace()).await?.is_none() {
        return Ok(None);
    }
    note(&|named| named.unanswered = named.unanswered.saturating_sub(1));
    Ok(Some(handle))
}

/// The watches of the kinds that the pass has named, and of those that earlier passes have left children of.
pub fn watches(scope: &Scope) -> Result<Vec<Arc<ErasedHandle>>> {
    let (owner, reader) = (scope.object()?, &scope.writer.reader);
    // Whoever can write the owner can write a record, so it means nothing to a controller that keeps none.
    if !reader.permits.let_own_some() {
        return Ok(Vec::new());
    }
    let mut entries = recorded(scope, owner);
    // Someone may have replaced the owner, annotations and all.
    entries.extend(scope.memory.lock().child_kinds.keys().cloned());
    for (entry, kind) in entries.into_iter().filter_map(|entry| Some((entry.clone(), parse(&entry)?))) {
        let is_seen = |kinds: &NamedKinds| kinds.recalled.contains_key(&entry) || kinds.shows(&kind);
        if is_seen(&scope.ledger.lock().kinds) {
            continue;
        }
        let Ok(namespaces) = reader.child_namespaces(&kind, scope.home()) else {
            let line = || {
                format!(
                    "leaving the children of the kind {entry} alone: {} may not own it",
                    scope.writer.mark
                )
            };
            scope.writer.tasks.skips.note(Skipped::Prune, 1, line);
            continue;
        };
        // One that is running anyway has the answer at once, in whatever version.
        let will_do = |tap: &Arc<Tap>| {
            let (identity, view) = (&tap.informer().identity, tap.informer().view());
            let is_of_kind = view.served().is_some_and(|served| served.is_named_by(&kind));
            is_of_kind
                && view.state().is_readable()
                && identity.namespaces == *namespaces
                && !identity.selection.metadata_only
        };
        let tap = match reader.child_taps(kind.group()).into_iter().find(will_do) {
            Some(tap) => tap,
            None => reader.tap_for_children(kind, false, namespaces)?,
        };
        scope.hold(&tap, &Question::children_of(owner));
        let handle = ErasedHandle::sharing(tap.guard.clone(), reader.registry(), false, None);
        scope.ledger.lock().kinds.recalled.insert(entry, handle);
    }
    Ok(scope.ledger.lock().kinds.handles().cloned().collect())
}

/// Whether the owner has this watch's kind on record.
pub fn is_recorded(scope: &Scope, owner: &Record, handle: &ErasedHandle) -> bool {
    recorded(scope, owner).iter().filter_map(|entry| parse(entry)).any(|kind| is_of(handle, &kind))
}

fn is_of(handle: &ErasedHandle, kind: &Kind) -> bool {
    name_of(handle.kind().group(), handle.kind().name()) == name_of(kind.group(), kind.name())
        || handle.view().served().is_some_and(|served| served.is_named_by(kind))
}

fn annotation(writer: &Writer) -> String {
    [ANNOTATION_PREFIX, &writer.reader.child_label].concat()
}

/// Operators often copy an object's annotations to its children. A record is only about the object that has it.
pub(super) fn drop_copied_records(body: &mut Value) {
    if let Some(annotations) = body.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        annotations.retain(|name, _| !(name.starts_with(ANNOTATION_PREFIX) && name.contains(".dynwatch/")));
    }
}

fn parse(entry: &str) -> Option<Kind> {
    let (name, group) = entry.split_once('.').unwrap_or((entry, ""));
    Some(Kind::new(group, name, Vec::new())).filter(|kind| kind.check().is_ok())
}

/// Each is `Kind.group`, or `Kind` in the core group. Whoever can write the owner can write these too.
fn recorded(scope: &Scope, owner: &Record) -> BTreeSet<String> {
    let Some(text) = owner.annotation(&annotation(&scope.writer)) else { return BTreeSet::new() };
    let entries = || text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let kept = Vec::from_iter(entries().filter(|entry| parse(entry).is_some()).take(MAX_RECORDED));
    let line = || {
        format!("ignoring entries of {} on {owner} that are malformed or too many", annotation(&scope.writer))
    };
    scope.writer.tasks.skips.note(Skipped::Prune, entries().count() - kept.len(), line);
    kept.into_iter().map(Into::into).collect()
}

fn metadata_with(scope: &Scope, entries: BTreeSet<String>) -> Value {
    let text = (!entries.is_empty()).then(|| Vec::from_iter(entries).join(","));
    json!({"annotations": {annotation(&scope.writer): text}})
}

/// Writes a kind on the owner, unless it is there.
pub async fn record(scope: &Scope, served: &Served) -> Result<()> {
    let (entry, mut is_written) = (group_kind(&served.group, &served.kind), false);
    let add = |owner: &Record| {
        let mut entries = recorded(scope, owner);
        is_written = entries.insert(entry.clone());
        if entries.len() > MAX_RECORDED {
            let reason = format!(
                "its owner has children of {MAX_RECORDED} kinds, which is the limit; prune some first"
            );
            return Err(Error::invalid("kind", &entry, reason));
        }
        Ok(is_written.then(|| metadata_with(scope, entries)))
    };
    patch_metadata(scope, true, add).await?;
    *scope.memory.lock().child_kinds.entry(entry).or_default() |= is_written;
    Ok(())
}

/// Before a child is created. After a failover, the cached owner may have a kind that has been taken off since. And
/// during a pass, an edit or a restore of etcd can take off one that was confirmed.
pub(super) async fn confirm_record(scope: &Scope, served: &Served) -> Result<()> {
    let (entry, subject) = (group_kind(&served.group, &served.kind), scope.subject()?);
    let place = Place::find(&subject.handle, subject.given.key())?;
    let has_entry = |owner: Record| recorded(scope, &owner).contains(&entry);
    let was_confirmed = scope.memory.lock().child_kinds.get(&entry) == Some(&true);
    let is_current = subject.handle.view().state() == State::Ready;
    if was_confirmed && is_current && place.cached().is_some_and(has_entry) {
        return Ok(());
    }
    if !scope.requests().get_record(&place).await?.is_some_and(has_entry) {
        return Err(Error::conflict(place.doing("create a child of")));
    }
    scope.memory.lock().child_kinds.insert(entry, true);
    Ok(())
}

/// Takes the kinds that are neither named nor in use off the owner.
pub(super) async fn forget_unused(scope: &Scope) -> Result<()> {
    let (recalled, mut unused) = (scope.ledger.lock().kinds.recalled.clone(), BTreeSet::new());
    // An apply that has failed may yet be carried out.
    if scope.has_unfinished_applies() {
        return Ok(());
    }
    for (entry, handle) in recalled {
        if !is_in_use(scope, &handle).await? {
            unused.insert(entry);
        }
    }
    if unused.is_empty() {
        return Ok(());
    }
    // First, since the write may be carried out though its answer is lost.
    scope.memory.lock().child_kinds.retain(|entry, _| !unused.contains(entry));
    let remove = |owner: &Record| {
        let entries = recorded(scope, owner);
        Ok((!entries.is_disjoint(&unused)).then(|| metadata_with(scope, &entries - &unused)))
    };
    patch_metadata(scope, false, remove).await
}

async fn is_in_use(scope: &Scope, handle: &ErasedHandle) -> Result<bool> {
    let (owner, view) = (scope.object()?, handle.view());
    if view.state() == State::Absent {
        // A CRD that serves no version for the moment still has its objects, so a kind that is named stays.
        let is_named = scope
            .ledger
            .lock()
            .kinds
            .named
            .contains_key(&name_of(handle.kind().group(), handle.kind().name()));
        return Ok(is_named
            || !handle.kind().versions().is_empty()
            || view.lanes.values().any(|lane| lane.lives_on));
    }
    let is_complete = controlled_children(scope, handle, &[State::Ready])?.1;
    let Some(served) = view.served().filter(|_| is_complete) else { return Ok(true) };
    let has_children = view.readable_stores().any(|store| !store.owned_by_uid(owner.uid()).is_empty());
    if has_children || scope.ledger.lock().kinds.of(served).next().is_some() {
        return Ok(true);
    }
    // The cache may lag behind a child that was made through a watch of another version, or by another replica.
    let labels = Expression::Equal(scope.writer.reader.child_label.clone(), owner.uid().into()).into();
    let selection = Selection { labels, metadata_only: true, ..Selection::default() };
    let namespaces = match scope.has_children_elsewhere()? {
        true => view.lanes.keys().cloned().collect(),
        false => Vec::from_iter(view.lane(owner.namespace())?.map(|_| owner.namespace().to_owned())),
    };
    for namespace in namespaces {
        let query = Query { served: served.clone(), namespace, selection: selection.clone() };
        let stored = query.all(&scope.writer.transport).await?;
        if stored.iter().any(|child| child.owners().any(|named| named.is(owner))) {
            return Ok(true);
        }
    }
    Ok(false)
}
