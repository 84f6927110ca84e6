//! What each controller has applied to an object, in 24 bytes.
//!
//! The server keeps a controller's `managedFields` entry, and moves a field out of it when anyone else changes that
//! field. So if the object, cut down to that entry's fields, equals the body of an apply, the apply would change
//! nothing. The cache drops `managedFields`, and keeps a digest of that cut for each entry that has set the mark,
//! or is that of an edit. Of an applied status it keeps only the names of the fields.

use std::{
    fmt::{self, Write},
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

use super::{
    Record,
    managed::{
        BODY_HASH, OUR_PREFIX, TEMPLATE_HASH, extract, is_abandoned, is_creation, is_early_adoption, is_edit,
        is_marking,
    },
    tripwire::{self, Tripwire},
};

/// A hash of the field manager and the digest, in hexadecimal.
pub(super) const SUMMARY_BYTES: usize = 8 + 16;

pub(super) const APPLY: &str = r#""Apply""#;
/// With the tripwire's, they are as many summaries as a record can hold.
const MAX_STATUSES: usize = 8;
const MAX_ENTRIES: usize = u8::MAX as usize - MAX_STATUSES - 1;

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
}

/// Stands for the fields of an apply, and their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Digest(u64);

impl Digest {
    /// The values are not at hand, as in a watch of metadata, or the entry is of another version.
    pub const UNKNOWN: Self = Self(0);
    /// The entry must be mended first; see [`with_inheritance`](super::ManagedFields::with_inheritance).
    pub const UNTIDY: Self = Self(1);

    pub fn of(body: &Value) -> Self {
        // No entry holds what names the object, and the server stores no empty labels.
        let metadata = fields_of(&body["metadata"], |name, value| {
            let is_empty =
                value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty);
            !is_empty && !matches!(name, "name" | "namespace")
        });
        let rest = fields_of(body, |name, _| !matches!(name, "apiVersion" | "kind" | "metadata"));
        Self(hash(&(metadata, rest)).max(2))
    }

    pub fn is_known(self) -> bool {
        self.0 >= 2
    }
}

/// By name, since serde_json keeps the order of insertion if any crate in the program asks for that.
fn fields_of(object: &Value, counts: impl Fn(&str, &Value) -> bool) -> Vec<(&String, &Value)> {
    let mut fields =
        Vec::from_iter(object.as_object().into_iter().flatten().filter(|(name, value)| counts(name, value)));
    fields.sort_unstable_by_key(|(name, _)| *name);
    fields
}

/// The status is often most of an object, and is hardly ever applied with it.
fn parse(json: &str, with_status: bool) -> serde_json::Result<Value> {
    struct FieldsVisitor(bool);

    impl<'de> Visitor<'de> for FieldsVisitor {
        type Value = Value;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
            let mut fields = Map::new();
            while let Some(name) = map.next_key::<String>()? {
                match self.0 || name != "status" {
                    true => drop(fields.insert(name, map.next_value()?)),
                    false => _ = map.next_value::<IgnoredAny>()?,
                }
            }
            Ok(fields.into())
        }
    }
    serde_json::Deserializer::from_str(json).deserialize_map(FieldsVisitor(with_status))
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

/// A manager's entries that are not its apply of the object.
#[derive(Hash)]
enum OtherEntry {
    EarlyAdoption,
    Creation,
    Status,
}

/// The manager of an entry that is an apply of the status, and its fields.
fn status_fields(entry: &str) -> Option<(String, FieldNames)> {
    let entry: Value = serde_json::from_str(entry).ok()?;
    let names =
        FieldNames::of(entry["fieldsV1"]["f:status"].as_object()?, &|step, _| step.strip_prefix("f:"));
    (entry["operation"] == "Apply" && entry["subresource"] == "status")
        .then_some((entry["manager"].as_str()?.into(), names))
}

fn add_summary(summaries: &mut String, manager: impl Hash, digest: Digest) {
    let _ = write!(summaries, "{:08x}{:016x}", hash(&manager) as u32, digest.0);
}

/// The summaries of our entries in `managed_fields`, one after the other.
pub(super) fn summarise(json: &str, managed_fields: &str, metadata_only: bool) -> String {
    let all: Vec<&RawValue> = serde_json::from_str(managed_fields).unwrap_or_default();
    let may_be_ours = all.iter().map(|entry| entry.get()).filter(|entry| entry.contains(OUR_PREFIX));
    let mut entries = Vec::from_iter(may_be_ours.filter_map(|entry| serde_json::from_str(entry).ok()));
    let mut summaries = String::new();
    if let Some(found) = entries.iter().map(Tripwire::of).find(|found| *found != Tripwire::Missing) {
        // In place of a digest, it has the state.
        add_summary(&mut summaries, tripwire::MANAGER, Digest(hash(&(found == Tripwire::Tripped))));
    }
    let statuses = all
        .iter()
        .map(|entry| entry.get())
        .filter(|entry| entry.contains(APPLY) && entry.contains(r#""subresource""#));
    for (manager, names) in statuses.filter_map(status_fields).take(MAX_STATUSES) {
        add_summary(&mut summaries, (OtherEntry::Status, manager), Digest(names.0));
    }
    entries.retain(|entry| {
        is_marking(entry) || is_edit(entry) || is_early_adoption(entry) || is_creation(entry)
    });
    if entries.is_empty() {
        return summaries;
    }
    // Only so many fit, and an apply's entry must not be crowded out by edits.
    entries.sort_by_key(is_edit);
    let has_status = entries.iter().any(|entry| entry["fieldsV1"].get("f:status").is_some());
    let object = parse(json, has_status).unwrap_or_default();
    for entry in entries.iter().take(MAX_ENTRIES) {
        let set = &entry["fieldsV1"];
        let is_at_hand =
            !metadata_only || set.as_object().is_some_and(|steps| steps.keys().eq(["f:metadata"]));
        let digest = if is_abandoned(entry, &object)
            || (object["kind"] == "Secret" && set.get("f:stringData").is_some())
        {
            Digest::UNTIDY
        } else if !is_at_hand || entry["apiVersion"] != object["apiVersion"] {
            Digest::UNKNOWN
        } else {
            let mut ours = extract(&object, set);
            let annotations = ours.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
            annotations.into_iter().for_each(|annotations| {
                annotations.retain(|name, _| name != BODY_HASH && name != TEMPLATE_HASH)
            });
            Digest::of(&ours)
        };
        let manager = entry["manager"].as_str().unwrap_or_default();
        match entry {
            _ if is_early_adoption(entry) => {
                add_summary(&mut summaries, (OtherEntry::EarlyAdoption, manager), digest)
            }
            _ if is_creation(entry) => {
                add_summary(&mut summaries, (OtherEntry::Creation, manager), Digest::UNKNOWN)
            }
            _ => add_summary(&mut summaries, manager, digest),
        }
    }
    summaries
}

/// A hash of what was sent, and of the UID and resourceVersion that resulted. While it stays the same, sending again
/// would change nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt(u64);

impl Receipt {
    pub fn new(sent: &impl Hash, result: &Record) -> Self {
        Self(hash(&(sent, result.uid(), result.resource_version())))
    }

    /// Of the object alone.
    pub fn of(result: &Record) -> Self {
        Self::new(&(), result)
    }
}

/// The controllers that have applied an object.
#[derive(Clone, Copy)]
pub(crate) struct Appliers<'a>(pub(super) &'a str);

impl Appliers<'_> {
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

    /// Whether `field_manager` has adopted the object by annotations, in a release that did not name the child in them.
    pub fn has_early_adoption_by(self, field_manager: &str) -> bool {
        self.find((OtherEntry::EarlyAdoption, field_manager)).is_some()
    }

    /// Whether `field_manager` has made the object with its mark, and not by an apply.
    pub fn has_creation_by(self, field_manager: &str) -> bool {
        self.find((OtherEntry::Creation, field_manager)).is_some()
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
