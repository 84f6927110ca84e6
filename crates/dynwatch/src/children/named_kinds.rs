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

use super::ChildWriter;
use crate::{
    Error, Kind, State,
    base::skips::Skipped,
    cluster::{Description, ErasedHandle, Query, Question, Selection, Tap},
    object::{Record, group_kind},
    reads::ClaimLimits,
    values::{error::Result, served::Served},
};

/// Room to replace every kind in one edit.
const MAX_RECORDED: usize = 2 * ClaimLimits::OF_OBJECT.kinds;
/// Of the annotation that holds them.
pub(super) const RECORD_PREFIX: &str = "kinds.";

/// What one pass has named.
#[derive(Default)]
pub(super) struct NamedKinds {
    /// By group, and by kind or plural in lower case.
    by_name: BTreeMap<(String, String), Named>,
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
        self.by_name.values().flat_map(|named| &named.handles).chain(self.recalled.values())
    }

    pub fn contains(&self, handle: &ErasedHandle) -> bool {
        self.handles().any(|known| known.id() == handle.id())
    }

    fn of(&self, served: &Served) -> impl Iterator<Item = &Named> {
        [&served.kind, &served.plural]
            .map(|name| self.by_name.get(&name_of(&served.group, name)))
            .into_iter()
            .flatten()
    }

    /// Whether the children in this watch, declared or not, must be left alone.
    pub fn spares(&self, handle: &ErasedHandle) -> bool {
        handle.view().served().is_some_and(|served| self.of(served).any(|named| named.unanswered > 0))
    }

    /// Whether a watch that the pass has asked for shows the children of this kind, or will.
    fn shows(&self, kind: &Kind) -> bool {
        let mut handles = self.by_name.values().flat_map(|named| &named.handles);
        handles.any(|handle| handle.view().state() != State::Absent && is_of(handle, kind))
    }
}

fn is_of(handle: &ErasedHandle, kind: &Kind) -> bool {
    name_of(handle.kind().group(), handle.kind().name()) == name_of(kind.group(), kind.name())
        || handle.view().served().is_some_and(|served| served.is_named_by(kind))
}

fn parse(entry: &str) -> Option<Kind> {
    let (name, group) = entry.split_once('.').unwrap_or((entry, ""));
    Some(Kind::new(group, name, Vec::new())).filter(|kind| kind.check().is_ok())
}

impl ChildWriter<'_> {
    /// Gives the watch of the owner's children of a kind, or `None` if the kind is not installed.
    pub async fn name_kind(&self, mut watch: Description) -> Result<Option<Arc<ErasedHandle>>> {
        let kind = watch.identity.kind.clone();
        let reader = self.reads.reader;
        let note = |edit: &dyn Fn(&mut Named)| {
            edit(self.state.lock().named.by_name.entry(name_of(kind.group(), kind.name())).or_default());
        };
        note(&|named| named.unanswered += 1);
        watch.check_is_whole_kind()?;
        let owner = self.scope.object()?;
        let metadata_only = watch.identity.selection.metadata_only;
        let question = Question::children_of(owner);
        self.reads.count(&kind, &question)?;
        let tap = reader.tap_for_children(
            kind.clone(),
            metadata_only,
            reader.child_namespaces(&kind, self.reads.home())?,
            self.reads.asker(),
        )?;
        watch.readiness.iter().for_each(|rule| reader.note_readiness_rule(&tap, rule));
        let handle =
            ErasedHandle::sharing(tap.guard.clone(), reader.registry(), watch.keep_decoded, watch.readiness);
        note(&|named| {
            named.handles.retain(|known| known.id() != handle.id());
            named.handles.push(handle.clone());
        });
        if self.reads.claim(&tap, &question, owner.namespace()).await?.is_none() {
            return Ok(None);
        }
        note(&|named| named.unanswered = named.unanswered.saturating_sub(1));
        Ok(Some(handle))
    }

    /// The watches of the kinds that the pass has named, and of those that earlier passes have left children of.
    pub fn named_watches(&self) -> Result<Vec<Arc<ErasedHandle>>> {
        let owner = self.scope.object()?;
        let reader = self.reads.reader;
        // Whoever can write the owner can write a record, so it means nothing to a controller that keeps none.
        if !reader.permits.let_own_some() {
            return Ok(Vec::new());
        }
        let mut entries = self.recorded(owner);
        // Someone may have replaced the owner, annotations and all.
        entries.extend(self.memory.lock().kinds.keys().cloned());
        for (entry, kind) in entries.into_iter().filter_map(|entry| Some((entry.clone(), parse(&entry)?))) {
            let is_seen = |kinds: &NamedKinds| kinds.recalled.contains_key(&entry) || kinds.shows(&kind);
            if is_seen(&self.state.lock().named) {
                continue;
            }
            let Ok(namespaces) = reader.child_namespaces(&kind, self.reads.home()) else {
                let line = || {
                    format!(
                        "leaving the children of the kind {entry} alone: {} may not own it",
                        self.scope.author.mark
                    )
                };
                self.scope.skips().note(Skipped::Prune, 1, line);
                continue;
            };
            // One that is running anyway has the answer at once, in whatever version.
            let will_do = |tap: &Arc<Tap>| {
                let identity = &tap.informer().identity;
                let view = tap.informer().view();
                let is_of_kind = view.served().is_some_and(|served| served.is_named_by(&kind));
                is_of_kind
                    && view.state().is_readable()
                    && identity.namespaces == *namespaces
                    && !identity.selection.metadata_only
            };
            let tap = match reader.child_taps(kind.group()).into_iter().find(will_do) {
                Some(tap) => tap,
                None => reader.tap_for_children(kind, false, namespaces, self.reads.asker())?,
            };
            self.reads.hold(&tap, &Question::children_of(owner));
            let handle = ErasedHandle::sharing(tap.guard.clone(), reader.registry(), false, None);
            self.state.lock().named.recalled.insert(entry, handle);
        }
        Ok(self.state.lock().named.handles().cloned().collect())
    }

    /// Like [`Self::named_watches`], but only those that are running anyway.
    pub fn running_watches(&self) -> Result<Vec<Arc<ErasedHandle>>> {
        let reader = self.reads.reader;
        let kinds =
            Vec::from_iter(self.recorded(self.scope.object()?).iter().filter_map(|entry| parse(entry)));
        let handles = reader.child_watches().into_iter();
        Ok(handles.filter(|handle| kinds.iter().any(|kind| is_of(handle, kind))).collect())
    }

    /// Each is `Kind.group`, or `Kind` in the core group. Whoever can write the owner can write these too.
    fn recorded(&self, owner: &Record) -> BTreeSet<String> {
        let Some(text) = owner.annotation(&self.record_name()) else { return BTreeSet::new() };
        let entries = || text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let kept = Vec::from_iter(entries().filter(|entry| parse(entry).is_some()).take(MAX_RECORDED));
        let line = || {
            format!("ignoring entries of {} on {owner} that are malformed or too many", self.record_name())
        };
        self.scope.skips().note(Skipped::Prune, entries().count() - kept.len(), line);
        kept.into_iter().map(Into::into).collect()
    }

    fn metadata_with(&self, entries: BTreeSet<String>) -> Value {
        let text = (!entries.is_empty()).then(|| Vec::from_iter(entries).join(","));
        json!({"annotations": {self.record_name(): text}})
    }

    /// Writes a kind on the owner, unless it is there.
    pub(super) async fn record_kind(&self, served: &Served) -> Result<()> {
        let entry = group_kind(&served.group, &served.kind);
        let mut is_written = false;
        let add = |owner: &Record| {
            let mut entries = self.recorded(owner);
            is_written = entries.insert(entry.clone());
            if entries.len() > MAX_RECORDED {
                let reason = format!(
                    "its owner has children of {MAX_RECORDED} kinds, which is the limit; prune some first"
                );
                return Err(Error::invalid("kind", &entry, reason));
            }
            Ok(is_written.then(|| self.metadata_with(entries)))
        };
        self.scope.patch_metadata(true, add).await?;
        *self.memory.lock().kinds.entry(entry).or_default() |= is_written;
        Ok(())
    }

    /// Before a child is created. After a failover, the cached owner may have a kind that has been taken off since. And
    /// during a pass, an edit or a restore of etcd can take off one that was confirmed.
    pub(super) async fn confirm_record(&self, served: &Served) -> Result<()> {
        let entry = group_kind(&served.group, &served.kind);
        let primary = self.scope.primary()?;
        let place = primary.place()?;
        let has_entry = |owner: Record| self.recorded(&owner).contains(&entry);
        let was_confirmed = self.memory.lock().kinds.get(&entry) == Some(&true);
        let is_current = primary.handle.view().state() == State::Ready;
        if was_confirmed && is_current && place.cached().is_some_and(has_entry) {
            return Ok(());
        }
        if !self.scope.sender.get_record(&place).await?.is_some_and(has_entry) {
            return Err(Error::outdated(place.doing("create a child of")));
        }
        self.memory.lock().kinds.insert(entry, true);
        Ok(())
    }

    /// Takes the kinds that are neither named nor in use off the owner.
    pub(super) async fn forget_unused_kinds(&self) -> Result<()> {
        let recalled = self.state.lock().named.recalled.clone();
        let mut unused = BTreeSet::new();
        // An apply that has failed may yet be carried out.
        if self.has_unfinished_applies() {
            return Ok(());
        }
        for (entry, handle) in recalled {
            if !self.is_in_use(&handle).await? {
                unused.insert(entry);
            }
        }
        if unused.is_empty() {
            return Ok(());
        }
        // First, since the write may be carried out though its answer is lost.
        self.memory.lock().kinds.retain(|entry, _| !unused.contains(entry));
        let remove = |owner: &Record| {
            let entries = self.recorded(owner);
            Ok((!entries.is_disjoint(&unused)).then(|| self.metadata_with(&entries - &unused)))
        };
        self.scope.patch_metadata(false, remove).await
    }

    async fn is_in_use(&self, handle: &ErasedHandle) -> Result<bool> {
        let owner = self.scope.object()?;
        let view = handle.view();
        if view.state() == State::Absent {
            // A CRD that serves no version for the moment still has its objects, so a kind that is named stays.
            let is_named = self
                .state
                .lock()
                .named
                .by_name
                .contains_key(&name_of(handle.kind().group(), handle.kind().name()));
            return Ok(is_named
                || !handle.kind().versions().is_empty()
                || view.lanes.values().any(|lane| lane.lives_on));
        }
        let is_complete = self.controlled(handle, &[State::Ready])?.1;
        let Some(served) = view.served().filter(|_| is_complete) else { return Ok(true) };
        let has_children = view.readable_stores().any(|store| !store.owned_by_uid(owner.uid()).is_empty());
        if has_children || self.state.lock().named.of(served).next().is_some() {
            return Ok(true);
        }
        // The cache may lag behind a child that was made through a watch of another version, or by another replica.
        let labels = Expression::Equal(self.scope.author.qualified_name.clone(), owner.uid().into()).into();
        let selection = Selection { labels, metadata_only: true, ..Selection::default() };
        let namespaces = match self.has_children_elsewhere()? {
            true => view.lanes.keys().cloned().collect(),
            false => Vec::from_iter(view.lane(owner.namespace())?.map(|_| owner.namespace().to_owned())),
        };
        for namespace in namespaces {
            let query = Query { served: served.clone(), namespace, selection: selection.clone() };
            let stored = query.all(&self.scope.sender.layers.transport).await?;
            if stored.iter().any(|child| child.owners().any(|named| named.is(owner))) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn record_name(&self) -> String {
        [RECORD_PREFIX, &self.scope.author.qualified_name].concat()
    }
}
