//! The kinds that an owner has children of, as its annotations hold them. No I/O.
//!
//! Those of its own cluster are `Kind.group,Kind`. Those of others are `TAG=Kind.group,Kind`, with a
//! semicolon between clusters. Whoever can write the owner can write these too.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use crate::{
    Kind,
    cluster::ErasedHandle,
    fleet::ClusterTag,
    object::{Record, orders::ABANDON},
    reads::{ClaimLimits, MAX_CLUSTERS},
};

pub(super) const KINDS_PREFIX: &str = "kinds.";
pub(super) const CLUSTERS_PREFIX: &str = "clusters.";
/// Room to replace every kind in one edit.
const MAX_AT_HOME: usize = 2 * ClaimLimits::OF_OBJECT.kinds;
const MAX_ABROAD: usize = 4 * MAX_CLUSTERS;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KindEntry {
    /// `None` for the owner's own.
    pub cluster: Option<Box<ClusterTag>>,
    /// `Kind.group`, or `Kind` in the core group.
    pub kind: String,
}

impl KindEntry {
    pub fn parse_kind(&self) -> Option<Kind> {
        let (name, group) = self.kind.split_once('.').unwrap_or((&self.kind, ""));
        Some(Kind::new(group, name, Vec::new())).filter(|kind| kind.check().is_ok())
    }

    pub fn cluster_uid(&self) -> Option<&str> {
        Some(&self.cluster.as_ref()?.uid)
    }

    /// Whether a watch of the same cluster has the namespaces that these children may be in.
    pub fn is_within(&self, handle: &ErasedHandle) -> bool {
        let present = || handle.transport().passport.as_ref().map(ClusterTag::of);
        self.cluster.as_ref().is_none_or(|tag| present().is_some_and(|present| present.covers(tag)))
    }

    /// The limit that `all` have passed in the place of this one, if they have.
    pub fn limit_passed_by(&self, all: &BTreeSet<Self>) -> Option<usize> {
        let limit = if self.cluster.is_some() { MAX_ABROAD } else { MAX_AT_HOME };
        (all.iter().filter(|other| other.cluster.is_some() == self.cluster.is_some()).count() > limit)
            .then_some(limit)
    }
}

fn parts(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).map(str::trim).filter(|part| !part.is_empty())
}

/// The UIDs of the clusters that someone has said to give up.
pub(super) fn abandoned(owner: &Record) -> BTreeSet<String> {
    parts(&owner.annotation(ABANDON).unwrap_or_default(), ',').map(Into::into).collect()
}

/// Gives the entries, and how many more are malformed or too many. `author` is the controller's qualified name.
pub(super) fn read(owner: &Record, author: &str) -> (BTreeSet<KindEntry>, usize) {
    let [at_home, abroad] = [KINDS_PREFIX, CLUSTERS_PREFIX]
        .map(|prefix| owner.annotation(&[prefix, author].concat()).unwrap_or_default());
    let entry = |cluster, kind: &str| {
        Some(KindEntry { cluster, kind: kind.into() }).filter(|entry| entry.parse_kind().is_some())
    };
    let at_home = Vec::from_iter(parts(&at_home, ',').map(|kind| entry(None, kind)));
    let abroad = Vec::from_iter(parts(&abroad, ';').flat_map(|part| {
        let (cluster, kinds) = part.split_once('=').unwrap_or(("", part));
        let cluster = ClusterTag::parse(cluster);
        parts(kinds, ',').map(move |kind| entry(Some(cluster.clone()?.into()), kind))
    }));
    let count = at_home.len() + abroad.len();
    let kept = Vec::from_iter(
        at_home.into_iter().flatten().take(MAX_AT_HOME).chain(abroad.into_iter().flatten().take(MAX_ABROAD)),
    );
    let ignored = count - kept.len();
    (kept.into_iter().collect(), ignored)
}

/// The metadata that makes `owner` hold `entries`. A word to give a cluster up goes once no controller has that on record,
/// so that it releases nothing later. An owner that is being deleted keeps it.
pub(super) fn written(owner: &Record, author: &str, entries: &BTreeSet<KindEntry>) -> Value {
    let mut by_cluster = BTreeMap::<_, Vec<&str>>::new();
    entries
        .iter()
        .for_each(|entry| by_cluster.entry(entry.cluster.as_deref()).or_default().push(&entry.kind));
    let at_home = by_cluster.remove(&None).unwrap_or_default().join(",");
    let abroad =
        by_cluster.iter().filter_map(|(cluster, kinds)| Some(format!("{}={}", (*cluster)?, kinds.join(","))));
    let [kinds_name, clusters_name] = [KINDS_PREFIX, CLUSTERS_PREFIX].map(|prefix| [prefix, author].concat());

    let before = owner.annotations();
    let is_on_anothers_record = |uid: &String| {
        let mut others =
            before.iter().filter(|(name, _)| name.starts_with(CLUSTERS_PREFIX) && **name != clusters_name);
        others.any(|(_, text)| text.contains(uid))
    };
    let still_abandoned = Vec::from_iter(
        abandoned(owner).into_iter().filter(|uid| owner.is_deleting() || is_on_anothers_record(uid)),
    )
    .join(",");
    let texts = [
        (kinds_name, at_home),
        (clusters_name, Vec::from_iter(abroad).join(";")),
        (ABANDON.into(), still_abandoned),
    ];
    let changes =
        texts.into_iter().filter(|(name, text)| before.get(name).map_or("", String::as_str) != text);
    json!({"annotations": Map::from_iter(changes.map(|(name, text)| (name, json!((!text.is_empty()).then_some(text)))))})
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        Key,
        testing::{record, seeded},
    };

    const AUTHOR: &str = "op.dynwatch/apps";

    fn owner(mut metadata: Value) -> Record {
        metadata["name"] = "a".into();
        metadata["annotations"]
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|_, text| !text.is_null()));
        record(&json!({"metadata": metadata}))
    }

    fn any_entry() -> impl Strategy<Value = KindEntry> {
        let tag = ("(ns)?", "[ab](\\.c)?", "[1f]", any::<Option<u64>>()).prop_map(
            |(namespace, name, uid, confinement)| {
                Box::new(ClusterTag { name: Key::new(&namespace, &name), uid, confinement })
            },
        );
        (prop::option::of(tag), "[AB](\\.apps)?").prop_map(|(cluster, kind)| KindEntry { cluster, kind })
    }

    #[test]
    fn the_stored_form_is_fixed_and_what_is_malformed_is_counted() {
        let text =
            "shop/edge@u-1~1f=ConfigMap, Deployment.apps;lab@u-2=Secret;x@$(id)=Secret;Secret;lab@u-2=a b";
        let (entries, ignored) =
            read(&owner(json!({"annotations": {"clusters.op.dynwatch/apps": text}})), AUTHOR);
        assert_eq!(ignored, 3);
        assert_eq!(
            written(&owner(json!({})), AUTHOR, &entries),
            json!({"annotations": {"clusters.op.dynwatch/apps": "lab@u-2=Secret;shop/edge@u-1~1f=ConfigMap,Deployment.apps"}})
        );
    }

    #[test]
    fn the_word_to_give_up_stays_for_another_controller() {
        let owner = owner(
            json!({"annotations": {ABANDON: "u-1, u-2", "clusters.op.dynwatch/other": "lab@u-2=Secret"}}),
        );
        assert_eq!(written(&owner, AUTHOR, &BTreeSet::new()), json!({"annotations": {ABANDON: "u-2"}}));
    }

    #[test]
    fn the_word_to_give_up_stays_during_a_deletion() {
        let owner =
            owner(json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "annotations": {ABANDON: "u-1"}}));
        assert_eq!(written(&owner, AUTHOR, &BTreeSet::new()), json!({"annotations": {}}));
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn what_is_written_is_read(entries in prop::collection::btree_set(any_entry(), 0..8)) {
            let stored = owner(written(&owner(json!({})), AUTHOR, &entries));
            prop_assert_eq!(read(&stored, AUTHOR), (entries, 0));
        }
    }
}
