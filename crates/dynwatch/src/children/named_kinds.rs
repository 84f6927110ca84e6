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

use super::{
    ChildWriter,
    kind_record::{self, KindEntry},
};
use crate::{
    Error, Kind, State,
    base::skips::Skipped,
    cluster::{Description, ErasedHandle, Query, Question, Selection, Tap},
    fleet::{ClusterTag, Lack},
    object::{Record, group_kind},
    reads::{Reader, Reads},
    values::{error::Result, served::Served},
};

/// The UID of another cluster or `""`, the group, and the kind or plural in lower case.
type Name = [String; 3];

/// What one pass has named.
#[derive(Default)]
pub(super) struct NamedKinds {
    by_name: BTreeMap<Name, Named>,
    /// By their entry on the owner, the watches of kinds that the pass has no other use for.
    recalled: BTreeMap<KindEntry, Arc<ErasedHandle>>,
    /// The clusters whose children cannot be seen.
    pub unseen: BTreeMap<ClusterTag, Lack>,
    /// By the cluster's UID; see [`ChildWriter::note_trouble`].
    pub troubles: BTreeMap<String, String>,
}

#[derive(Default)]
struct Named {
    /// One for each version that was asked for.
    handles: Vec<Arc<ErasedHandle>>,
    /// Calls that gave no handle. The pass could not apply those children, so none of the kind may be pruned.
    unanswered: usize,
}

fn name_of(cluster: &str, group: &str, name: &str) -> Name {
    [cluster.into(), group.into(), name.to_ascii_lowercase()]
}

impl NamedKinds {
    fn handles(&self) -> impl Iterator<Item = &Arc<ErasedHandle>> {
        self.by_name.values().flat_map(|named| &named.handles).chain(self.recalled.values())
    }

    pub fn contains(&self, handle: &ErasedHandle) -> bool {
        self.handles().any(|known| known.id() == handle.id())
    }

    fn of(&self, cluster: &str, served: &Served) -> impl Iterator<Item = &Named> {
        [&served.kind, &served.plural]
            .map(|name| self.by_name.get(&name_of(cluster, &served.group, name)))
            .into_iter()
            .flatten()
    }

    /// The watches that the pass has asked for, and that show the children of this kind, or will.
    fn showing<'a>(
        &'a self,
        entry: &'a KindEntry,
        kind: &'a Kind,
    ) -> impl Iterator<Item = &'a Arc<ErasedHandle>> {
        let cluster = entry.cluster_uid().unwrap_or_default();
        let there =
            self.by_name.range(name_of(cluster, "", "")..).take_while(move |(name, _)| name[0] == cluster);
        there.flat_map(|(_, named)| &named.handles).filter(|handle| {
            handle.view().state() != State::Absent && is_of(handle, kind) && entry.is_within(handle)
        })
    }
}

fn is_of(handle: &ErasedHandle, kind: &Kind) -> bool {
    (handle.kind().group() == kind.group() && handle.kind().name().eq_ignore_ascii_case(kind.name()))
        || handle.view().served().is_some_and(|served| served.is_named_by(kind))
}

impl ChildWriter<'_> {
    pub(super) fn cluster_of<'h>(&self, handle: &'h ErasedHandle) -> &'h str {
        self.passport_of(handle).map_or("", |passport| &passport.uid)
    }

    /// Whether the children in this watch, declared or not, must be left alone.
    pub(super) fn spares(&self, handle: &ErasedHandle) -> bool {
        let is_unanswered = |served: &Arc<Served>| {
            self.state.lock().named.of(self.cluster_of(handle), served).any(|named| named.unanswered > 0)
        };
        let is_missed = self.passport_of(handle).is_some_and(|passport| self.missed(&passport.uid).is_some());
        is_missed || handle.view().served().is_some_and(is_unanswered)
    }

    /// Gives the watch of the owner's children of a kind, or `None` if the kind is not installed.
    pub async fn name_kind(
        &self,
        mut watch: Description,
        abroad: Option<&Reader>,
    ) -> Result<Option<Arc<ErasedHandle>>> {
        let kind = watch.identity.kind.clone();
        let reads = self.reads.through(abroad);
        let reader = reads.reader;
        let cluster = abroad.and_then(Reader::passport).map_or("", |passport| &passport.uid);
        let note = |edit: &dyn Fn(&mut Named)| {
            edit(
                self.state
                    .lock()
                    .named
                    .by_name
                    .entry(name_of(cluster, kind.group(), kind.name()))
                    .or_default(),
            );
        };
        note(&|named| named.unanswered += 1);

        watch.check_is_whole_kind()?;
        let owner = self.scope.object()?;
        let metadata_only = watch.identity.selection.metadata_only;
        let question = Question::children_of(owner);
        reads.count(&kind, &question)?;
        let namespaces = reader.child_namespaces(&kind, reads.home())?;
        if let Some(travel) = self.reads.reader.travel.as_ref().filter(|_| abroad.is_some()) {
            Box::pin(travel.fleet.learn_home_uid()).await?;
        }
        let tap = reader.tap_for_children(kind.clone(), metadata_only, namespaces, reads.asker())?;
        watch.readiness.iter().for_each(|rule| reader.note_readiness_rule(&tap, rule));
        let handle =
            ErasedHandle::sharing(tap.guard.clone(), reader.registry(), watch.keep_decoded, watch.readiness);
        note(&|named| {
            named.handles.retain(|known| known.id() != handle.id());
            named.handles.push(handle.clone());
        });

        if reads.claim(&tap, &question, owner.namespace()).await?.is_none() {
            return Ok(None);
        }
        note(&|named| named.unanswered = named.unanswered.saturating_sub(1));
        Ok(Some(handle))
    }

    /// The watches of the kinds that the pass has named, and of those that earlier passes have left children of.
    pub fn named_watches(&self) -> Result<Vec<Arc<ErasedHandle>>> {
        let owner = self.scope.object()?;
        for entry in self.entries(owner) {
            let Some(kind) = entry.parse_kind() else { continue };
            let is_seen = |named: &NamedKinds| {
                named.recalled.contains_key(&entry) || named.showing(&entry, &kind).next().is_some()
            };
            if is_seen(&self.state.lock().named) {
                continue;
            }
            let abroad = match entry.cluster.as_deref() {
                None => None,
                Some(tag) => match self.reads.revisit(tag)? {
                    Ok(reader) => {
                        reader
                            .passport()
                            .inspect(|passport| self.note_if_confined_anew(&ClusterTag::of(passport), tag));
                        Some(reader)
                    }
                    Err(lack) => {
                        self.state.lock().named.unseen.insert(tag.clone(), lack);
                        continue;
                    }
                },
            };
            if let Some(handle) = self.recall(self.reads.through(abroad.as_deref()), kind, owner)? {
                self.state.lock().named.recalled.insert(entry, handle);
            }
        }
        Ok(self.state.lock().named.handles().cloned().collect())
    }

    /// `None` if the controller may not own the kind.
    fn recall(&self, reads: Reads<'_>, kind: Kind, owner: &Record) -> Result<Option<Arc<ErasedHandle>>> {
        let reader = reads.reader;
        let Ok(namespaces) = reader.child_namespaces(&kind, reads.home()) else {
            let entry = group_kind(kind.group(), kind.name());
            let line = || {
                format!(
                    "leaving the children of the kind {entry} alone: {} may not own it",
                    self.scope.author.mark
                )
            };
            self.scope.skips().note(Skipped::Prune, 1, line);
            return Ok(None);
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
            None => reader.tap_for_children(kind, false, namespaces, reads.asker())?,
        };
        reads.hold(&tap, &Question::children_of(owner));
        Ok(Some(ErasedHandle::sharing(tap.guard.clone(), reader.registry(), false, None)))
    }

    /// Like [`Self::named_watches`], but only those that are running anyway.
    pub fn running_watches(&self) -> Result<Vec<Arc<ErasedHandle>>> {
        let reader = self.reads.reader;
        let entries = self.entries(self.scope.object()?);
        let is_recorded = |handle: &Arc<ErasedHandle>| {
            let mut there = entries
                .iter()
                .filter(|entry| entry.cluster_uid().unwrap_or_default() == self.cluster_of(handle));
            there.any(|entry| entry.parse_kind().is_some_and(|kind| is_of(handle, &kind)))
        };
        Ok(reader
            .child_watches()
            .into_iter()
            .chain(reader.child_watches_abroad())
            .filter(is_recorded)
            .collect())
    }

    /// What the owner has on record, or should have.
    pub(super) fn entries(&self, owner: &Record) -> BTreeSet<KindEntry> {
        // Whoever can write the owner can write a record, so it means nothing to a controller that keeps none.
        if !self.reads.reader.permits.let_own_some() {
            return BTreeSet::new();
        }
        let mut entries = self.recorded(owner);
        // Someone may have replaced the owner, annotations and all.
        entries.extend(self.memory.lock().kinds.keys().cloned());
        let abandoned = kind_record::abandoned(owner);
        let can_travel = self.reads.reader.travel.is_some();
        entries.retain(|entry| entry.cluster_uid().is_none_or(|uid| can_travel && !abandoned.contains(uid)));
        entries
    }

    fn recorded(&self, owner: &Record) -> BTreeSet<KindEntry> {
        let author = &self.scope.author.qualified_name;
        let (entries, ignored) = kind_record::read(owner, author);
        let line = || {
            format!(
                "ignoring entries of kinds.{author} or clusters.{author} on {owner} that are malformed or too many"
            )
        };
        self.scope.skips().note(Skipped::Prune, ignored, line);
        entries
    }

    fn entry_for(&self, handle: &ErasedHandle, served: &Served) -> KindEntry {
        let cluster = self.passport_of(handle).map(|passport| ClusterTag::of(passport).into());
        KindEntry { cluster, kind: group_kind(&served.group, &served.kind) }
    }

    /// Writes a kind on the owner, unless it is there.
    pub(super) async fn record_kind(&self, handle: &ErasedHandle, served: &Served) -> Result<()> {
        self.abandon().await?;
        let entry = self.entry_for(handle, served);
        let mut is_written = false;
        let add = |owner: &Record| {
            let mut entries = self.recorded(owner);
            is_written = entries.insert(entry.clone());
            if let Some(limit) = entry.limit_passed_by(&entries) {
                let reason =
                    format!("its owner has children of {limit} kinds, which is the limit; prune some first");
                return Err(Error::invalid("kind", &entry.kind, reason));
            }
            Ok(is_written.then(|| kind_record::written(owner, &self.scope.author.qualified_name, &entries)))
        };
        self.scope.patch_metadata(true, add).await?;
        *self.memory.lock().kinds.entry(entry).or_default() |= is_written;
        Ok(())
    }

    /// Before a child is created. After a failover, the cached owner may have a kind that has been taken off since. And
    /// during a pass, an edit or a restore of etcd can take off one that was confirmed.
    pub(super) async fn confirm_record(&self, handle: &ErasedHandle, served: &Served) -> Result<()> {
        let entry = self.entry_for(handle, served);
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
        // An apply that has failed may yet be carried out.
        if self.has_unfinished_applies() {
            return Ok(());
        }
        let recalled = self.state.lock().named.recalled.clone();
        let mut unused = self.superseded()?;
        for (entry, handle) in recalled {
            if !self.is_in_use(&entry, &handle).await? {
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
            let author = &self.scope.author.qualified_name;
            Ok((!entries.is_disjoint(&unused))
                .then(|| kind_record::written(owner, author, &(&entries - &unused))))
        };
        self.scope.patch_metadata(false, remove).await
    }

    /// The entries under a tag that the pass has no use for, whose kind is on record under one that covers it.
    fn superseded(&self) -> Result<BTreeSet<KindEntry>> {
        let entered = self.reads.entered_clusters();
        if entered.is_empty() {
            return Ok(BTreeSet::new());
        }
        let entries = self.entries(self.scope.object()?);
        let lacks = self.reads.lacking_clusters();
        let is_superseded = |entry: &&KindEntry| {
            let is_unused =
                |tag: &&ClusterTag| !entered.contains(tag) && lacks.iter().all(|lack| lack.name != tag.name);
            let Some(former) = entry.cluster.as_deref().filter(is_unused) else { return false };
            let has_kind = |tag: &&ClusterTag| {
                entries.contains(&KindEntry {
                    cluster: Some(ClusterTag::clone(tag).into()),
                    kind: entry.kind.clone(),
                })
            };
            let successor = entered.iter().filter(|tag| tag.covers(former)).find(has_kind);
            successor.inspect(|tag| self.note_if_confined_anew(tag, former)).is_some()
        };
        Ok(entries.iter().filter(is_superseded).cloned().collect())
    }

    async fn is_in_use(&self, entry: &KindEntry, handle: &ErasedHandle) -> Result<bool> {
        let owner = self.scope.object()?;
        let view = handle.view();
        let cluster = self.cluster_of(handle);
        if self.passport_of(handle).is_some() && self.spares(handle) {
            return Ok(true);
        }
        if view.state() == State::Absent {
            // A CRD that serves no version for the moment still has its objects, so a kind that is named stays.
            let name = name_of(cluster, handle.kind().group(), handle.kind().name());
            let is_named = self.state.lock().named.by_name.contains_key(&name);
            if is_named
                || !handle.kind().versions().is_empty()
                || view.lanes.values().any(|lane| lane.lives_on)
            {
                return Ok(true);
            }
        } else {
            let is_complete = self.controlled(handle, &[State::Ready])?.1;
            let Some(served) = view.served().filter(|_| is_complete) else { return Ok(true) };
            let has_children =
                view.readable_stores().any(|store| !store.owned_by_uid(owner.uid()).is_empty());
            let is_for_entry = |named: &Named| {
                named.unanswered > 0 || named.handles.iter().any(|handle| entry.is_within(handle))
            };
            if has_children || self.state.lock().named.of(cluster, served).any(is_for_entry) {
                return Ok(true);
            }
        }
        Ok(!self.stored_children(handle).await?.is_empty())
    }

    /// From the server, with only their metadata. The cache may lag behind a child that was made through a watch of another
    /// version, or by another replica.
    pub(super) async fn stored_children(&self, handle: &ErasedHandle) -> Result<Vec<Record>> {
        let owner = self.scope.object()?;
        let view = handle.view();
        self.take_seat_for(handle).await?;
        let Some(served) = view.served().filter(|_| view.state() != State::Absent) else {
            let confirmed = handle.transport().confirm_identity().await;
            return confirmed
                .map(|()| Vec::new())
                .map_err(|fault| fault.during(format!("look for {}", handle.kind())));
        };
        let labels = Expression::Equal(self.scope.author.qualified_name.clone(), owner.uid().into()).into();
        let selection = Selection { labels, metadata_only: true, ..Selection::default() };
        let namespaces = match self.has_children_elsewhere()? {
            true => view.lanes.keys().cloned().collect(),
            false => Vec::from_iter(view.lane(owner.namespace())?.map(|_| owner.namespace().to_owned())),
        };
        let mut stored = Vec::new();
        for namespace in namespaces {
            let query = Query { served: served.clone(), namespace, selection: selection.clone() };
            stored.extend(query.all(handle.transport()).await?);
        }
        stored.retain(|child| child.owners().any(|named| named.is(owner)));
        Ok(stored)
    }
}
