//! The stored form of an object: its JSON, and where in it the routing fields lie.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{
    Decoded,
    applied::{Appliers, SUMMARY_BYTES},
    managed::APPLIED_BY,
    packed::Packed,
    raw,
};
use crate::Key;

/// operator-sdk's annotations, for an owner that an owner reference cannot name.
pub(crate) const OWNER_KEY: &str = "operator-sdk/primary-resource";
pub(crate) const OWNER_KIND: &str = "operator-sdk/primary-resource-type";
/// In the first, it comes between the name of an owner in another cluster and that cluster's UID. So no runtime that
/// reads them takes a namesake in the child's own cluster for the owner.
pub(crate) const IN_CLUSTER: char = '@';
/// Those hold no UID, so they cannot tell an owner from an earlier namesake.
pub(crate) const OWNER_UID: &str = "dynwatch/owner-uid";
/// The `namespace/name` of the child that has been given those, which tells it from its copies.
pub(crate) const CHILD_KEY: &str = "dynwatch/child";
/// Likewise on a child that no apply could create. A server before 1.30 keeps no `managedFields` for such an object.
pub(crate) const CREATED_AS: &str = "dynwatch/created-as";

#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn of(self, text: &str) -> &str {
        &text[self.start as usize..self.end as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Spans {
    pub json_len: u32,
    /// Where the tail begins: the verdict on a trimmed object, and then the summaries of its appliers.
    pub tail: u32,
    pub api_version: Span,
    pub kind: Span,
    pub namespace: Span,
    pub name: Span,
    pub uid: Span,
    pub resource_version: Span,
    /// These three lie in the JSON, and cover JSON. The others above lie in the text, and cover plain text.
    pub labels: Span,
    pub annotations: Span,
    pub finalizers: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Link {
    Controller,
    Reference,
    Annotation,
}

pub(super) struct OwnerSpans {
    pub link: Link,
    pub group: Span,
    pub kind: Span,
    pub namespace: Span,
    pub name: Span,
    pub uid: Span,
}

/// An owner, as its child names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NamedOwner<'a> {
    pub link: Link,
    pub group: &'a str,
    pub kind: &'a str,
    /// For a reference, the child's own namespace: it does not say whether the owner has one.
    pub namespace: &'a str,
    pub name: &'a str,
    /// Empty in annotations that another runtime wrote.
    pub uid: &'a str,
}

impl NamedOwner<'_> {
    pub fn is(&self, record: &Record) -> bool {
        if self.uid.is_empty() { self.names(record) } else { self.uid == record.uid() }
    }

    /// Whether it names `record` or an earlier object of the same name.
    pub fn names(&self, record: &Record) -> bool {
        (self.name, self.kind, self.group) == (record.name(), record.kind(), record.group())
            && (record.namespace().is_empty() || self.namespace == record.namespace())
    }
}

pub(super) enum Text {
    /// The JSON, then the plain form of any routing field that it holds escaped, then the tail.
    Plain(Box<str>),
    /// Its text has only the routing fields, then the tail.
    Packed(Box<Packed>),
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// That has been logged.
    FailedToDecode = 1,
    Read = 2,
    ReadWhileHot = 4,
    /// The decoded object stays for good.
    Kept = 8,
    /// By the built-in rules.
    Ready = 16,
}

/// Shared by the cache and every reader, so it holds nothing that is particular to one controller.
pub(super) struct Stored {
    pub text: Text,
    pub spans: Spans,
    pub owners: Box<[OwnerSpans]>,
    generation: Option<std::num::NonZeroI64>,
    deleting: bool,
    /// How many summaries end the text. It fits in padding, so other objects are no larger for it.
    pub appliers: u8,
    pub flags: AtomicU8,
    /// The last list that held the object.
    listed: AtomicU32,
    pub decoded: Mutex<Option<Decoded>>,
}

#[derive(Clone)]
pub(crate) struct Record(pub(super) Arc<Stored>);

impl Record {
    pub(super) fn new(
        text: Text,
        spans: Spans,
        owners: Vec<OwnerSpans>,
        generation: i64,
        deleting: bool,
        appliers: u8,
    ) -> Self {
        Self(Arc::new(Stored {
            text,
            spans,
            owners: owners.into(),
            generation: std::num::NonZeroI64::new(generation),
            deleting,
            appliers,
            flags: 0.into(),
            listed: 0.into(),
            decoded: Mutex::default(),
        }))
    }

    pub(super) fn has(&self, flag: Flag) -> bool {
        self.0.flags.load(Relaxed) & flag as u8 != 0
    }

    /// Tells whether it was set before.
    pub(super) fn set(&self, flag: Flag) -> bool {
        self.has(flag) || self.0.flags.fetch_or(flag as u8, Relaxed) & flag as u8 != 0
    }

    /// Tells whether it was set before.
    pub(super) fn clear(&self, flag: Flag) -> bool {
        self.has(flag) && self.0.flags.fetch_and(!(flag as u8), Relaxed) & flag as u8 != 0
    }

    fn all_text(&self) -> &str {
        match &self.0.text {
            Text::Plain(text) => text,
            Text::Packed(packed) => &packed.text,
        }
    }

    fn text(&self, span: Span) -> &str {
        span.of(self.all_text())
    }

    pub fn json(&self) -> Cow<'_, str> {
        match &self.0.text {
            Text::Plain(text) => text[..self.json_len()].into(),
            Text::Packed(packed) => packed.json(self.json_len()).into(),
        }
    }

    pub fn json_len(&self) -> usize {
        self.0.spans.json_len as usize
    }

    pub fn api_version(&self) -> &str {
        self.text(self.0.spans.api_version)
    }

    pub fn group(&self) -> &str {
        group_of(self.api_version())
    }

    pub fn kind(&self) -> &str {
        self.text(self.0.spans.kind)
    }

    pub fn namespace(&self) -> &str {
        self.text(self.0.spans.namespace)
    }

    pub fn name(&self) -> &str {
        self.text(self.0.spans.name)
    }

    pub fn key(&self) -> Key {
        Key::new(self.namespace(), self.name())
    }

    pub fn uid(&self) -> &str {
        self.text(self.0.spans.uid)
    }

    pub fn resource_version(&self) -> &str {
        self.text(self.0.spans.resource_version)
    }

    pub fn version_number(&self) -> u64 {
        version_number(self.resource_version())
    }

    /// Also if one of them is trimmed. After a restore of etcd, they may still be different states.
    pub fn has_version_of(&self, other: &Self) -> bool {
        (self.uid(), self.resource_version()) == (other.uid(), other.resource_version())
    }

    /// The paths of the first few fields that differ.
    pub fn fields_unlike(&self, other: &Self) -> Vec<String> {
        raw::unlike_paths(&self.json(), &other.json())
    }

    pub fn generation(&self) -> Option<i64> {
        self.0.generation.map(i64::from)
    }

    pub fn is_deleting(&self) -> bool {
        self.0.deleting
    }

    /// Whether it is being deleted, and this finalizer holds it.
    pub fn is_deleting_with(&self, finalizer: &str) -> bool {
        self.is_deleting() && self.finalizers().iter().any(|held_by| held_by == finalizer)
    }

    /// The preserved verdict, and the summaries.
    fn tail(&self) -> (&str, &str) {
        let tail = &self.all_text()[self.0.spans.tail as usize..];
        tail.split_at(tail.len() - usize::from(self.0.appliers) * SUMMARY_BYTES)
    }

    /// Empty unless the object has been trimmed.
    pub(super) fn preserved_verdict(&self) -> &str {
        self.tail().0
    }

    pub fn appliers(&self) -> Appliers<'_> {
        Appliers(self.tail().1)
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.optional(self.0.spans.labels)
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        self.optional(self.0.spans.annotations)
    }

    /// `name` has nothing that JSON would escape.
    pub fn annotation(&self, name: &str) -> Option<String> {
        let find = |json: &str| serde_json::from_str::<BTreeMap<String, String>>(json).ok()?.remove(name);
        self.read(self.0.spans.annotations, |json| json.contains(name).then(|| find(json))?)
    }

    /// `None` if no controller has marked the object.
    pub fn has_mark(&self, mark: &str) -> Option<bool> {
        self.annotation(APPLIED_BY).map(|found| found == mark)
    }

    pub fn finalizers(&self) -> Vec<String> {
        self.optional(self.0.spans.finalizers)
    }

    fn optional<T: DeserializeOwned + Default>(&self, span: Span) -> T {
        self.read(span, |json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// Reads a part of the JSON, if the object has it.
    fn read<T>(&self, span: Span, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        (span.start < span.end).then(|| read(self.json().get(span.start as usize..span.end as usize)?))?
    }

    pub fn owners(&self) -> impl Iterator<Item = NamedOwner<'_>> {
        self.0.owners.iter().map(|owner| NamedOwner {
            link: owner.link,
            group: self.text(owner.group),
            kind: self.text(owner.kind),
            namespace: self.text(owner.namespace),
            name: self.text(owner.name),
            uid: self.text(owner.uid),
        })
    }

    /// The one owner that manages the object, by reference or by annotation.
    pub fn controller(&self) -> Option<NamedOwner<'_>> {
        self.owners().find(|owner| owner.link != Link::Reference)
    }

    /// Whether it names its owner as one in another cluster. `owners_name` is the real one, since a Role's may look so.
    pub fn is_abroad(&self, owners_name: &str) -> bool {
        self.controller().is_some_and(|owner| {
            owner.link == Link::Annotation && owner.name.contains(IN_CLUSTER) && owner.name != owners_name
        })
    }

    /// The resourceVersion does not count either.
    pub fn is_alike_but_for_status(&self, other: &Self) -> bool {
        raw::is_alike_but(&self.json(), &other.json(), |name, texts| match (name, texts) {
            ("metadata", [Some(old), Some(new)]) => {
                raw::is_alike_but(old, new, |name, _| name == "resourceVersion")
            }
            _ => name == "status",
        })
    }

    /// Unique among the records that are alive.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn listed_in(&self) -> u32 {
        self.0.listed.load(Relaxed)
    }

    pub fn mark_listed(&self, list: u32) {
        self.0.listed.store(list, Relaxed);
    }

    pub fn failed_to_decode(&self) -> bool {
        self.has(Flag::FailedToDecode)
    }

    /// Takes over from the previous state of the object, so that a failure to decode is not logged again.
    pub fn succeed(&self, previous: &Self) {
        if previous.failed_to_decode() && self.uid() == previous.uid() {
            self.set(Flag::FailedToDecode);
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.key())
    }
}

/// Never the body: it could be a Secret.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// `Kind.group`, or `Kind` for the core group.
pub(crate) fn group_kind(group: &str, kind: &str) -> String {
    if group.is_empty() { kind.into() } else { format!("{kind}.{group}") }
}

/// Kubernetes orders the resourceVersions of one resource as integers. An aggregated API that uses
/// other text gets 0, so nothing is ever taken to be newer there.
pub(crate) fn version_number(resource_version: &str) -> u64 {
    resource_version.parse().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{object::Digest, testing::record};

    #[test]
    fn a_role_whose_name_has_the_sign_of_a_cluster_is_not_taken_for_an_owner_abroad() {
        for (named, owner, expected) in
            [("a", "a", false), ("a@u", "a", true), ("a@u", "a@u", false), ("a@u@v", "a@u", true)]
        {
            let annotations =
                json!({OWNER_KEY: format!("ns/{named}"), OWNER_KIND: "Role.rbac.authorization.k8s.io"});
            let child = record(&json!({"metadata": {"name": "c", "annotations": annotations}}));
            assert_eq!(child.is_abroad(owner), expected, "{named} of {owner}");
        }
    }

    #[test]
    fn our_entry_costs_48_bytes_and_other_objects_nothing() {
        let set =
            json!({"f:metadata": {"f:annotations": {"f:dynwatch/applied-by": {}}}, "f:spec": {"f:ours": {}}});
        let metadata = json!({"name": "a", "annotations": {"dynwatch/applied-by": "m/c"}});
        let stored = |operation| {
            let mut object = json!({"metadata": metadata, "spec": {"ours": 1, "theirs": 2}});
            object["metadata"]["managedFields"] = json!([{"manager": "m/c", "operation": operation, "apiVersion": "example.com/v1", "fieldsV1": set}]);
            record(&object)
        };
        let (ours, copy) = (stored("Apply"), stored("Update"));
        assert_eq!(
            ours.appliers().digest("m/c"),
            Some(Digest::of(&json!({"metadata": metadata, "spec": {"ours": 1}})))
        );
        assert_eq!((ours.appliers().digest("other"), copy.appliers().digest("m/c")), (None, None));
        let theirs = record(
            &json!({"metadata": {"name": "a", "managedFields": [{"operation": "Apply", "fieldsV1": {"f:spec": {}}}]}}),
        );
        assert_eq!([&ours, &theirs].map(|record| record.all_text().len() - record.json_len()), [48, 0]);
        assert!(size_of::<Stored>() <= 152, "{}", size_of::<Stored>());
    }
}
