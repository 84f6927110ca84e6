//! Children in other clusters.
//!
//! They are of kinds that a pass names, so the owner has each cluster on record before it has a child there. One that
//! cannot be used leaves its children stranded: they are neither pruned nor forgotten, until someone gives them up.

use std::{collections::BTreeSet, sync::Arc};

use super::{ChildWriter, kind_record};
use crate::{
    Error, Key, Unavailable,
    base::skips::Skipped,
    cluster::{ErasedHandle, Passport, REPLACED},
    fleet::{ClusterTag, Lack, LackReason},
    guards::annotate,
    object::{Record, group_kind, orders::ABANDON},
    reads::Reader,
    values::error::Result,
};

/// With these, the text fits in an Event.
const NAMED_CLUSTERS: usize = 2;

impl<'a> ChildWriter<'a> {
    /// `None` for a watch of the controller's own cluster.
    pub(super) fn passport_of<'h>(&self, handle: &'h ErasedHandle) -> Option<&'h Passport> {
        handle.transport().passport.as_ref().filter(|_| !self.reads.reader.is_for(handle))
    }

    /// The UID of the owner's cluster, if the watch is of another.
    pub(super) fn home_if_abroad(&self, handle: &ErasedHandle) -> Result<Option<&'a str>> {
        let home = || self.reads.reader.travel.as_ref()?.fleet.home_uid();
        let unknown =
            || Error::invalid("write to", &handle.kind().to_string(), "the handle is not from `owns`");
        self.passport_of(handle).map(|_| home().ok_or_else(unknown)).transpose()
    }

    pub(super) async fn take_seat_for(&self, handle: &ErasedHandle) -> Result<()> {
        let Some(passport) = self.passport_of(handle) else { return Ok(()) };
        self.reads.take_seat(&passport.name).await
    }

    /// For the reconciler. `None` if there is no such cluster, or a deletion has been told to go on without it.
    pub async fn enter(&self, name: &Key) -> Result<Option<Arc<Reader>>> {
        if self.scope.object().is_ok_and(|owner| self.is_given_up(owner, name)) {
            return Ok(None);
        }
        let reader = match self.reads.visit(name).await? {
            Ok(reader) => reader,
            Err(lack) if lack.reason == LackReason::Absent => return Ok(None),
            Err(lack) => return Err(Unavailable::from(lack).into()),
        };
        let is_other = |tag: &ClusterTag| {
            tag.name == *name && reader.passport().is_some_and(|passport| passport.uid != tag.uid)
        };
        if self.scope.object().is_ok_and(|owner| self.clusters_of(owner).iter().any(is_other)) {
            let lack = Lack { name: name.clone(), reason: LackReason::Replaced, trouble: REPLACED.into() };
            self.reads.note_lack(lack.clone());
            return Err(Unavailable::from(lack).into());
        }
        Ok(Some(reader))
    }

    fn clusters_of(&self, owner: &Record) -> BTreeSet<ClusterTag> {
        self.entries(owner).into_iter().filter_map(|entry| Some(*entry.cluster?)).collect()
    }

    fn is_given_up(&self, owner: &Record, name: &Key) -> bool {
        let may_give_up = owner.is_deleting() && owner.annotation(ABANDON).is_some();
        may_give_up && {
            let is_abandoned = |uid: String| kind_record::abandoned(owner).contains(&uid);
            self.given_up(owner).contains(name) || self.reads.uid_of(name).is_some_and(is_abandoned)
        }
    }

    /// The names of the clusters on the owner's record that someone has said to leave.
    fn given_up(&self, owner: &Record) -> BTreeSet<Key> {
        let abandoned = kind_record::abandoned(owner);
        if abandoned.is_empty() || !self.reads.reader.permits.let_own_some() {
            return BTreeSet::new();
        }
        let entries = kind_record::read(owner, &self.scope.author.qualified_name).0;
        let tags = entries.into_iter().filter_map(|entry| entry.cluster);
        tags.filter(|tag| abandoned.contains(&tag.uid)).map(|tag| tag.name).collect()
    }

    pub(super) fn note_given_up(&self, owner: &Record) {
        for name in self.given_up(owner) {
            let line = || format!("leaving the children of {owner} in the cluster {name}, as {ABANDON} says");
            self.scope.skips().note(Skipped::Cluster, 1, line);
        }
    }

    /// Takes the clusters that someone has given up off the owner. One that is being deleted keeps the word until it goes,
    /// since its `cleanup` may run again.
    pub async fn abandon(&self) -> Result<()> {
        let is_asked = |owner: &Record| owner.annotation(ABANDON).is_some() && !owner.is_deleting();
        if !(self.scope.object().is_ok_and(is_asked) && self.reads.reader.permits.let_own_some()) {
            return Ok(());
        }
        let author = &self.scope.author.qualified_name;
        let mut before = None;
        // By the latest state, in which an earlier call of this pass has left no word.
        let remove = |owner: &Record| {
            let abandoned = kind_record::abandoned(owner);
            let stays = |entry: &kind_record::KindEntry| {
                entry.cluster_uid().is_none_or(|uid| !abandoned.contains(uid))
            };
            self.memory.lock().kinds.retain(|entry, _| stays(entry));
            let mut entries = kind_record::read(owner, author).0;
            entries.retain(stays);
            before = Some(owner.clone());
            let change = kind_record::written(owner, author, &entries);
            Ok((change["annotations"] != serde_json::json!({})).then_some(change))
        };
        Box::pin(self.scope.patch_metadata(false, remove)).await?;
        before.inspect(|owner| self.note_given_up(owner));
        Ok(())
    }

    /// Why the reconciler could not get to the cluster with this UID, under any name. A name of which nothing is known
    /// may be that of any cluster which the pass has not entered.
    pub(super) fn missed(&self, uid: &str) -> Option<Lack> {
        let lacks = Some(self.reads.lacking_clusters()).filter(|lacks| !lacks.is_empty())?;
        let recorded = self.clusters_of(self.scope.object().ok()?);
        let is_entered = self.reads.entered_clusters().iter().any(|tag| tag.uid == uid);
        lacks.into_iter().find(|lack| {
            let on_record = recorded.iter().filter(|tag| tag.name == lack.name).map(|tag| tag.uid.clone());
            let uids = Vec::from_iter(on_record.chain(self.reads.uid_of(&lack.name)));
            if uids.is_empty() { !is_entered } else { uids.iter().any(|known| known == uid) }
        })
    }

    /// `present` stands in for `recorded`, and may show less. Only a hash of the old namespaces is known.
    pub(super) fn note_if_confined_anew(&self, present: &ClusterTag, recorded: &ClusterTag) {
        let may_hide_some = present.confinement.is_some() && present.confinement != recorded.confinement;
        let line = || {
            format!(
                "the namespaces of the cluster {} have changed; children in any that were dropped are left there",
                present.name
            )
        };
        self.scope.skips().note(Skipped::Cluster, usize::from(may_hide_some), line);
    }

    pub fn unseen_cluster(&self) -> Option<String> {
        self.state.lock().named.unseen.values().next().map(ToString::to_string)
    }

    /// The cluster answers, and yet the owner's deletion waits for it.
    pub(super) fn note_trouble(&self, handle: &ErasedHandle, trouble: String) {
        if let Some(passport) = self.passport_of(handle) {
            self.state.lock().named.troubles.entry(passport.uid.clone()).or_insert(trouble);
        }
    }

    /// What to tell people of the clusters that `owner` waits for, or `None` while that is not known. A mere outage of one
    /// that is in use is no reason to give it up.
    pub fn stranded(&self, owner: &Record) -> Option<Option<String>> {
        let author = &self.scope.author;
        let mut ours = [Some(&author.qualified_name), self.declared.finalizer.as_ref()].into_iter().flatten();
        if owner.is_deleting() && !ours.any(|finalizer| owner.is_deleting_with(finalizer)) {
            return Some(None);
        }
        let mut stranded = Vec::new();
        for tag in self.clusters_of(owner) {
            let is_in_use = !owner.is_deleting() && self.reads.has_asked_for(&tag.name);
            let trouble = match self.reads.revisit(&tag).ok()? {
                Err(lack) if matches!(lack.reason, LackReason::Pending(_)) => return None,
                Err(lack) if is_in_use && lack.reason == LackReason::Unusable => None,
                Err(lack) => Some(lack.trouble),
                Ok(_) => {
                    let replaced = self.missed(&tag.uid).filter(|lack| lack.reason == LackReason::Replaced);
                    replaced
                        .map(|lack| lack.trouble)
                        .or_else(|| self.state.lock().named.troubles.get(&tag.uid).cloned())
                }
            };
            stranded.extend(trouble.map(|trouble| (tag, trouble)));
        }
        if stranded.is_empty() {
            return Some(None);
        }
        stranded.sort_by(|(a, _), (b, _)| a.uid.cmp(&b.uid));
        stranded.dedup_by(|(a, _), (b, _)| a.uid == b.uid);
        stranded.truncate(NAMED_CLUSTERS);
        let places = Vec::from_iter(
            stranded.iter().map(|(tag, trouble)| format!("the cluster {}, which {trouble}", tag.name)),
        );
        let uids = Vec::from_iter(stranded.iter().map(|(tag, _)| tag.uid.as_str())).join(",");
        let command =
            annotate(&group_kind(owner.group(), owner.kind()), &owner.key(), &format!("{ABANDON}={uids}"));
        Some(Some(format!(
            "{} waits for its children in {}. To leave them there and go on, run: {command}",
            author.mark,
            places.join(", and in ")
        )))
    }
}
