//! The stored form of an object: its JSON, and where in it the routing fields lie.

use std::{
    any::Any,
    collections::BTreeMap,
    fmt,
    panic::catch_unwind,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use serde::de::DeserializeOwned;

use super::applied::{Appliers, SUMMARY_BYTES};
use crate::{
    Key,
    base::text::{cut, one_line, without_values},
    values::error::{Error, Result},
};

/// operator-sdk's annotations, for an owner that an owner reference cannot name.
pub(crate) const OWNER_KEY: &str = "operator-sdk/primary-resource";
pub(crate) const OWNER_KIND: &str = "operator-sdk/primary-resource-type";
/// Those hold no UID, so they cannot tell an owner from an earlier namesake.
pub(crate) const OWNER_UID: &str = "dynwatch/owner-uid";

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
    pub json: Span,
    pub api_version: Span,
    pub kind: Span,
    pub namespace: Span,
    pub name: Span,
    pub uid: Span,
    pub resource_version: Span,
    /// These three cover JSON; the others above cover plain text.
    pub labels: Span,
    pub annotations: Span,
    pub finalizers: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Shared by the cache and every reader, so it holds nothing that is particular to one controller.
struct Stored {
    /// The JSON, then the plain form of any routing field that it holds escaped, then the summaries of its appliers.
    text: Box<str>,
    spans: Spans,
    owners: Box<[OwnerSpans]>,
    generation: Option<std::num::NonZeroI64>,
    deleting: bool,
    /// How many summaries end the text. It fits in padding, so other objects are no larger for it.
    appliers: u8,
    /// A failure to decode has been logged.
    reported: AtomicBool,
    /// The last list that held the object.
    listed: AtomicU32,
    decoded: OnceLock<Decoded>,
}

pub(crate) type Decoded = Arc<dyn Any + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Record(Arc<Stored>);

impl Record {
    pub(super) fn new(
        text: &str,
        spans: Spans,
        owners: Vec<OwnerSpans>,
        generation: i64,
        deleting: bool,
        appliers: u8,
    ) -> Self {
        Self(Arc::new(Stored {
            text: text.into(),
            spans,
            owners: owners.into(),
            generation: std::num::NonZeroI64::new(generation),
            deleting,
            appliers,
            reported: false.into(),

            listed: 0.into(),
            decoded: OnceLock::new(),
        }))
    }

    fn text(&self, span: Span) -> &str {
        span.of(&self.0.text)
    }

    pub fn json(&self) -> &str {
        self.text(self.0.spans.json)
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

    pub fn appliers(&self) -> Appliers<'_> {
        Appliers(&self.0.text[self.0.text.len() - usize::from(self.0.appliers) * SUMMARY_BYTES..])
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.optional(self.0.spans.labels)
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        self.optional(self.0.spans.annotations)
    }

    /// `name` has nothing that JSON would escape.
    pub fn annotation(&self, name: &str) -> Option<String> {
        self.text(self.0.spans.annotations).contains(name).then(|| self.annotations().remove(name))?
    }

    pub fn finalizers(&self) -> Vec<String> {
        self.optional(self.0.spans.finalizers)
    }

    fn optional<T: DeserializeOwned + Default>(&self, span: Span) -> T {
        match self.text(span) {
            "" => T::default(),
            json => serde_json::from_str(json).unwrap_or_default(),
        }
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
        self.0.reported.load(Relaxed)
    }

    /// Takes over from the previous state of the object, so that a failure to decode is not logged again.
    pub fn succeed(&self, previous: &Self) {
        if self.uid() == previous.uid() {
            self.0.reported.fetch_or(previous.0.reported.load(Relaxed), Relaxed);
        }
    }

    pub fn kept(&self) -> Option<&Decoded> {
        self.0.decoded.get()
    }

    /// Decodes as the watch's type. A failure is logged once, until the object decodes again.
    pub fn decode<K: DeserializeOwned + Send + Sync + 'static>(&self, keep: bool) -> Result<Arc<K>> {
        if let Some(kept) = self.kept().and_then(|kept| kept.clone().downcast().ok()) {
            return Ok(kept);
        }
        let object = Arc::new(self.parse::<K>().inspect_err(|error| {
            if !self.0.reported.swap(true, Relaxed) {
                tracing::warn!("{error}");
            }
        })?);
        if self.0.reported.load(Relaxed) {
            self.0.reported.store(false, Relaxed);
        }
        if keep {
            let _ = self.0.decoded.set(object.clone());
        }
        Ok(object)
    }

    /// A panic in the type's `Deserialize` is an error for this object, like any other misfit.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let json = self.json();
        let parse = || {
            serde_json::from_str(json).map_err(|error| {
                // Tracking the path is slow, so it is done only after a failure.
                let again =
                    serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(json));
                let path = again.err().map(|error| error.path().to_string()).unwrap_or_default();
                one_line(&format!("{} at {}", without_values(&error), cut(path, 120)))
            })
        };
        catch_unwind(parse)
            .unwrap_or_else(|_| Err("the type's Deserialize panicked".into()))
            .map_err(|reason| Error::Decode { kind: self.kind().into(), key: self.key(), reason })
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
    fn our_entry_costs_24_bytes_and_other_objects_nothing() {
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
            Some(Digest::of(json!({"metadata": metadata, "spec": {"ours": 1}})))
        );
        assert_eq!((ours.appliers().digest("other"), copy.appliers().digest("m/c")), (None, None));
        assert_eq!([&ours, &copy].map(|record| record.0.text.len() - record.json().len()), [24, 0]);
        assert!(size_of::<Stored>() <= 152, "{}", size_of::<Stored>());
    }
}
