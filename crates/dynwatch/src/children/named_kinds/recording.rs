//! Writes a kind on the owner before its first child is made, and takes it off once the server has no such child.

use std::collections::BTreeSet;

use kube::core::Expression;

use super::{Named, name_of, stored_in};
use crate::{
    Error, State,
    base::skips::Skipped,
    children::{
        ChildWriter,
        kind_record::{self, KindEntry},
    },
    cluster::{ErasedHandle, Selection},
    fleet::ClusterTag,
    object::{Record, group_kind},
    values::{error::Result, served::Served},
};

impl ChildWriter<'_> {
    /// What the owner has on record, or should have.
    pub(in crate::children) fn entries(&self, owner: &Record) -> BTreeSet<KindEntry> {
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
    pub(in crate::children) async fn record_kind(
        &self,
        handle: &ErasedHandle,
        served: &Served,
    ) -> Result<()> {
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
    pub(in crate::children) async fn confirm_record(
        &self,
        handle: &ErasedHandle,
        served: &Served,
    ) -> Result<()> {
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
    pub(in crate::children) async fn forget_unused_kinds(&self) -> Result<()> {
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
        if self.passport_of(handle).is_some()
            && (self.missed(cluster).is_some() || self.is_unanswered(handle))
        {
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
    pub(in crate::children) async fn stored_children(&self, handle: &ErasedHandle) -> Result<Vec<Record>> {
        let owner = self.scope.object()?;
        let view = handle.view();
        self.take_seat_for(handle).await?;
        if view.served().is_none() || view.state() == State::Absent {
            let confirmed = handle.transport().confirm_identity().await;
            return confirmed
                .map(|()| Vec::new())
                .map_err(|fault| fault.during(format!("look for {}", handle.kind())));
        }
        let labels = Expression::Equal(self.scope.author.qualified_name.clone(), owner.uid().into()).into();
        let selection = Selection { labels, metadata_only: true, ..Selection::default() };
        let namespaces = match self.has_children_elsewhere()? {
            true => view.lanes.keys().cloned().collect(),
            false => Vec::from_iter(view.lane(owner.namespace())?.map(|_| owner.namespace().to_owned())),
        };
        let mut stored = stored_in(handle, &view, namespaces, selection).await?;
        stored.retain(|child| child.owners().any(|named| named.is(owner)));
        Ok(stored)
    }
}
