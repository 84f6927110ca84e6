//! Children of kinds that a pass names.
//!
//! They have a label, so their watch holds nothing else. `recording` keeps their kinds on the owner, so pruning and
//! finalizing find them when no pass names the kind any more, also after a restart.

mod recording;

use std::{collections::BTreeMap, sync::Arc};

use strsim::osa_distance;

use super::{ChildWriter, kind_record::KindEntry};
use crate::{
    Kind, State,
    base::skips::Skipped,
    cluster::{Description, ErasedHandle, Query, Question, Selection, Tap, View},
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

/// Whether another name, in lower case, is one keystroke from this kind's or its plural. The right name in a group without a
/// dot counts too: such a group can have no CRD, so that is no optional kind.
fn is_slip_for(served: &Served, group: &str, name: &str) -> bool {
    let names = [&served.kind.to_ascii_lowercase(), &served.plural];
    match (group == served.group, names.map(|right| osa_distance(name, right)).into_iter().min()) {
        (true, Some(1)) => true,
        (false, Some(0)) => !group.contains('.') || osa_distance(group, &served.group) == 1,
        _ => false,
    }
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

    /// Whether the pass has asked in vain for the kind of this watch, declared or not.
    pub(super) fn is_unanswered(&self, handle: &ErasedHandle) -> bool {
        let is_unanswered = |served: &Arc<Served>| {
            self.state.lock().named.of(self.cluster_of(handle), served).any(|named| named.unanswered > 0)
        };
        handle.view().served().is_some_and(is_unanswered)
    }

    /// A name that the pass has asked for in vain, and that looks like a slip for the kind of this watch.
    pub(super) fn slip_for(&self, handle: &ErasedHandle) -> Option<String> {
        let (cluster, state) = (self.cluster_of(handle), self.state.lock());
        let mut in_vain =
            state.named.by_name.iter().filter(|(name, named)| name[0] == cluster && named.unanswered > 0);
        let is_slip =
            |group, name| handle.view().served().is_some_and(|served| is_slip_for(served, group, name));
        in_vain.find_map(|([_, group, name], _)| is_slip(group, name).then(|| group_kind(group, name)))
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
}

/// From the server, whatever the watch selects.
pub(super) async fn stored_in(
    handle: &ErasedHandle,
    view: &View,
    namespaces: Vec<String>,
    selection: Selection,
) -> Result<Vec<Record>> {
    let served = view.served().ok_or_else(|| view.unavailable(&view.availability))?;
    let mut stored = Vec::new();
    for namespace in namespaces {
        let query = Query { served: served.clone(), namespace, selection: selection.clone() };
        stored.extend(query.all(handle.transport()).await?);
    }
    Ok(stored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_told_from_another_kind() {
        for (kind, asked, expected) in [
            ("StatefulSet.apps", "statefulst.apps", true),
            ("StatefulSet.apps", "statefluset.apps", true),
            ("StatefulSet.apps", "statefulset.app", true),
            ("StatefulSet.apps", "statefulset.", true),
            ("Ingress.networking.k8s.io", "ingress.networking", true),
            ("Certificate.cert-manager.io", "certificate.certmanager.io", true),
            ("StatefulSet.apps", "statefulsts.apps", true),
            ("StatefulSet.apps", "statefulsets.app", true),
            ("StatefulSet.apps", "statefulset.apps", false),
            ("StatefulSet.apps", "statefulsets.apps", false),
            ("StatefulSet.apps", "daemonset.apps", false),
            ("Service.", "service.serving.knative.dev", false),
            ("TCPRoute.gateway.networking.k8s.io", "tlsroute.gateway.networking.k8s.io", false),
        ] {
            let [(served_kind, served_group), (name, group)] =
                [kind, asked].map(|text| text.split_once('.').unwrap());
            let served = Served {
                group: served_group.into(),
                kind: served_kind.into(),
                plural: format!("{}s", served_kind.to_lowercase()),
                ..Served::default()
            };
            assert_eq!(is_slip_for(&served, group, name), expected, "{asked} for {kind}");
        }
    }
}
