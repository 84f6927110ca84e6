//! What each controller has applied to an object, in 24 bytes for each and 24 for all.
//!
//! The server keeps a controller's `managedFields` entry, and moves a field out of it when anyone else changes that
//! field. So if the object, cut down to that entry's fields, equals the body of an apply, the apply would change
//! nothing. The cache drops `managedFields`, and keeps a digest of that cut for each entry that has set the mark,
//! or is that of an edit. Of an applied status it keeps only the names of the fields.
//!
//! To put a digest off until an apply asks for it, the cache would have to keep the entry. Instead it keeps a hash of
//! what the digests were made from. An event that leaves that as it was, such as the echo of a write or a new status,
//! takes them over from the cached state.

use std::{
    borrow::Cow,
    fmt::Write,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

use super::{
    Digest, Record,
    managed::{EDIT_MANAGER, MARK_STEP, OUR_PREFIX, SHARED_MARK, is_abandoned},
    raw::{self, MAX_DEPTH},
    tripwire::{self, Tripwire},
};

/// A hash of the field manager and the digest, in hexadecimal.
pub(super) const SUMMARY_BYTES: usize = 8 + 16;

pub(super) const APPLY: &str = r#""Apply""#;
/// With those of the tripwire and the source, they are as many summaries as a record can hold.
const MAX_STATUSES: usize = 8;
const MAX_ENTRIES: usize = u8::MAX as usize - MAX_STATUSES - 2;

/// A hash of the paths of a status's fields, down to its lists, and without its conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FieldNames(u64);

impl FieldNames {
    /// `name_of` gives the name for a field of `status` or of a map in it, if that counts.
    pub fn of(
        status: &Map<String, Value>,
        name_of: &impl for<'a> Fn(&'a str, &Value) -> Option<&'a str>,
    ) -> Self {
        fn sum<'m>(
            fields: impl Iterator<Item = (&'m String, &'m Value)>,
            name_of: &impl for<'a> Fn(&'a str, &Value) -> Option<&'a str>,
        ) -> u64 {
            let below = |field: &Value| field.as_object().map_or(0, |fields| sum(fields.iter(), name_of));
            fields
                .filter_map(|(key, field)| Some(hash(&(name_of(key, field)?, below(field)))))
                .fold(0, u64::wrapping_add)
        }
        Self(
            sum(status.iter().filter(|(key, field)| name_of(key, field) != Some("conditions")), name_of)
                .max(2),
        )
    }

    /// The same, from the JSON of a set in `managedFields`.
    fn in_set(status: &str) -> Self {
        fn sum(set: &str, depth: usize) -> u64 {
            let steps = raw::fields(set).filter(|_| depth < MAX_DEPTH).unwrap_or_default();
            let names = steps.iter().filter_map(|(step, below)| Some((step.strip_prefix("f:")?, *below)));
            names
                .filter(|(name, _)| depth > 0 || *name != "conditions")
                .map(|(name, below)| hash(&(name, sum(below, depth + 1))))
                .fold(0, u64::wrapping_add)
        }
        Self(sum(status, 0).max(2))
    }
}

pub(crate) fn hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// For what is stored in the cluster. It must never change, as the standard hasher may. This is FNV-1a.
pub(crate) fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The summaries that are not of a manager's apply of the object.
#[derive(Hash)]
enum OtherEntry {
    EarlyAdoption,
    Status,
    /// What the summaries after it were made from.
    Source,
}

/// An entry of `managedFields`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawEntry<'a> {
    #[serde(borrow, default)]
    manager: Cow<'a, str>,
    operation: &'a str,
    #[serde(borrow, default)]
    api_version: Cow<'a, str>,
    #[serde(default)]
    subresource: &'a str,
    fields_v1: &'a RawValue,
}

/// What an entry of ours is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// An apply that has set the mark.
    Marking,
    /// A patch that has named the owner in annotations, and not the child, as adoptions did up to 0.2.
    EarlyAdoption,
    Edit,
}

impl RawEntry<'_> {
    fn role(&self) -> Option<Role> {
        let annotations =
            ["f:metadata", "f:annotations"].into_iter().try_fold(self.fields_v1.get(), raw::field);
        let annotations = annotations.and_then(raw::fields).unwrap_or_default();
        let holds = |wanted| annotations.iter().any(|(step, _)| step == wanted);
        match self.operation {
            "Apply" if self.manager.starts_with(EDIT_MANAGER) => Some(Role::Edit),
            "Apply" if holds(MARK_STEP) => Some(Role::Marking),
            // A copy of a child, which has all its annotations.
            "Update" if holds(MARK_STEP) => None,
            "Update" if holds("f:dynwatch/owner-uid") && !holds("f:dynwatch/child") => {
                Some(Role::EarlyAdoption)
            }
            _ => None,
        }
    }

    /// `json` is the entry's own.
    fn digest(&self, json: &str, object: &Scanned<'_>) -> Digest {
        let set = self.fields_v1.get();
        let is_abandoned = || {
            let entry = serde_json::from_str(json).unwrap_or_default();
            is_abandoned(&entry, &raw::parse_some(object.json, &["metadata"]).unwrap_or_default())
        };
        let has_only_metadata = || {
            raw::fields(set).is_some_and(|steps| matches!(&steps[..], [(step, _)] if step == "f:metadata"))
        };
        if (object.annotations.contains(SHARED_MARK) && is_abandoned())
            || (object.kind == "Secret" && raw::field(set, "f:stringData").is_some())
        {
            Digest::UNTIDY
        } else if self.api_version != object.api_version || (object.metadata_only && !has_only_metadata()) {
            Digest::UNKNOWN
        } else {
            Digest::of_part(object.json, set)
        }
    }
}

/// The manager of an entry that is an apply of the status, and its fields.
fn status_fields(entry: &str) -> Option<(Cow<'_, str>, FieldNames)> {
    let RawEntry { manager, operation, subresource, fields_v1, .. } = serde_json::from_str(entry).ok()?;
    let status = ((operation, subresource) == ("Apply", "status"))
        .then(|| raw::field(fields_v1.get(), "f:status"))??;
    Some((manager, FieldNames::in_set(status)))
}

fn add_summary(summaries: &mut String, manager: impl Hash, digest: Digest) {
    let _ = write!(summaries, "{:08x}{:016x}", hash(&manager) as u32, digest.0);
}

/// An object without its `managedFields`.
pub(super) struct Scanned<'a> {
    pub json: &'a str,
    pub api_version: &'a str,
    pub kind: &'a str,
    pub annotations: &'a str,
    /// The JSON less the resourceVersion and the status.
    pub lasting: [&'a str; 3],
    pub status: &'a str,
    pub metadata_only: bool,
}

/// The summaries of our entries in `managed_fields`, one after the other. `earlier` is the cached state of the object.
pub(super) fn summarise(
    object: &Scanned<'_>,
    managed_fields: &str,
    earlier: impl FnOnce() -> Option<Record>,
) -> String {
    let all: Vec<&RawValue> = serde_json::from_str(managed_fields).unwrap_or_default();
    let all = || all.iter().map(|entry| entry.get());
    let mut summaries = String::new();
    let statuses = all().filter(|entry| entry.contains(APPLY) && entry.contains(r#""subresource""#));
    for (manager, names) in statuses.filter_map(status_fields).take(MAX_STATUSES) {
        add_summary(&mut summaries, (OtherEntry::Status, manager), Digest(names.0));
    }
    let may_be_ours = Vec::from_iter(all().filter(|entry| entry.contains(OUR_PREFIX)));
    if may_be_ours.is_empty() {
        return summaries;
    }
    let status = may_be_ours.iter().any(|entry| entry.contains(r#""f:status""#)).then_some(object.status);
    let source = Digest::known(&(&may_be_ours, object.lasting, status));
    let earlier = earlier();
    if let Some(known) = earlier.as_ref().and_then(|earlier| earlier.appliers().made_from(source)) {
        return summaries + known;
    }
    let digests = digests(object, &may_be_ours);
    if !digests.is_empty() {
        add_summary(&mut summaries, OtherEntry::Source, source);
    }
    summaries + &digests
}

fn digests(object: &Scanned<'_>, entries: &[&str]) -> String {
    let entries = Vec::from_iter(
        entries.iter().filter_map(|json| Some((serde_json::from_str::<RawEntry<'_>>(json).ok()?, *json))),
    );
    let mut summaries = String::new();
    if let Some((_, json)) = entries.iter().find(|(entry, _)| entry.manager == tripwire::MANAGER) {
        let is_tripped = Tripwire::of(&serde_json::from_str(json).unwrap_or_default()) == Tripwire::Tripped;
        // In place of a digest, it has the state.
        add_summary(&mut summaries, tripwire::MANAGER, Digest(hash(&is_tripped)));
    }
    let mut ours =
        Vec::from_iter(entries.iter().filter_map(|(entry, json)| Some((entry.role()?, entry, json))));
    // Only so many fit, and an apply's entry must not be crowded out by edits.
    ours.sort_by_key(|(role, ..)| *role);
    for (role, entry, json) in ours.into_iter().take(MAX_ENTRIES) {
        let manager = &*entry.manager;
        match role {
            Role::Marking | Role::Edit => add_summary(&mut summaries, manager, entry.digest(json, object)),
            Role::EarlyAdoption => {
                add_summary(&mut summaries, (OtherEntry::EarlyAdoption, manager), Digest::UNKNOWN)
            }
        }
    }
    summaries
}

/// A hash of what was sent, and of the object that resulted. While it stays the same, sending again would change nothing.
///
/// The resourceVersion alone would not do: after a restore of etcd, another state can have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt(u64);

impl Receipt {
    pub fn new(sent: &impl Hash, result: &Record) -> Self {
        Self(hash(&(sent, result.json(), result.appliers())))
    }

    /// Of the object alone.
    pub fn of(result: &Record) -> Self {
        Self::new(&(), result)
    }

    /// Reads no JSON if the object has an entry of ours, whose source covers all but the status.
    pub fn ignoring_status(result: &Record) -> Self {
        match result.appliers().source() {
            Some(_) => Self(hash(&(result.appliers(), result.uid(), result.resource_version()))),
            None => Self::of(result),
        }
    }
}

/// The controllers that have applied an object.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Appliers<'a>(pub(super) &'a str);

impl<'a> Appliers<'a> {
    fn all(self) -> impl Iterator<Item = (u64, Digest)> {
        let number =
            move |start: usize, end: usize| u64::from_str_radix(&self.0[start..end], 16).unwrap_or_default();
        (0..self.0.len())
            .step_by(SUMMARY_BYTES)
            .map(move |at| (number(at, at + 8), Digest(number(at + 8, at + SUMMARY_BYTES))))
    }

    /// `None` if `field_manager` has not applied the object, as for a copy of a child.
    pub fn digest(self, field_manager: &str) -> Option<Digest> {
        self.find(field_manager)
    }

    fn find(self, manager: impl Hash) -> Option<Digest> {
        let wanted = u64::from(hash(&manager) as u32);
        self.all().find(|(manager, _)| *manager == wanted).map(|(_, digest)| digest)
    }

    /// Whether some controller's fields have this digest.
    pub fn has(self, digest: Digest) -> bool {
        self.all().any(|(_, found)| found == digest)
    }

    /// The same for two states that differ only in their status, and in others' entries.
    pub fn source(self) -> Option<Digest> {
        self.find(OtherEntry::Source)
    }

    /// The summaries from that of the source on, if that is this one.
    fn made_from(self, source: Digest) -> Option<&'a str> {
        let position = self.all().position(|(_, digest)| digest == source)?;
        self.0.get(position * SUMMARY_BYTES..)
    }

    /// Whether `field_manager` has adopted the object by annotations, in a release that did not name the child in them.
    pub fn has_early_adoption_by(self, field_manager: &str) -> bool {
        self.find((OtherEntry::EarlyAdoption, field_manager)).is_some()
    }

    /// The fields that `field_manager` has applied to the status.
    pub fn status_fields(self, field_manager: &str) -> FieldNames {
        FieldNames(self.find((OtherEntry::Status, field_manager)).map_or(0, |digest| digest.0))
    }

    pub fn tripwire(self) -> Tripwire {
        match self.digest(tripwire::MANAGER) {
            None => Tripwire::Missing,
            Some(state) if state == Digest(hash(&true)) => Tripwire::Tripped,
            Some(_) => Tripwire::Set,
        }
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn is_untidy(self) -> bool {
        self.all().any(|(_, digest)| digest == Digest::UNTIDY)
    }
}
