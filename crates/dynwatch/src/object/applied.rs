//! What each controller has applied to an object, in 24 bytes.
//!
//! The server keeps a controller's `managedFields` entry, and moves a field out of it when anyone else changes that
//! field. So if the object, cut down to that entry's fields, equals the body of an apply, the apply would change
//! nothing. The cache drops `managedFields`, and keeps a digest of that cut for each entry that has set the mark,
//! or is that of an edit.

use std::{
    fmt::{self, Write},
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

use super::{
    Record,
    managed::{
        BODY_HASH, OUR_PREFIX, TEMPLATE_HASH, extract, is_abandoned, is_early_adoption, is_edit, is_marking,
    },
    tripwire::{self, Tripwire},
};

/// A hash of the field manager and the digest, in hexadecimal.
pub(super) const SUMMARY_BYTES: usize = 8 + 16;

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

/// Keeps the summary of an adoption apart from that of the same manager's apply.
fn as_adopter(field_manager: &str) -> String {
    format!("\n{field_manager}")
}

fn add_summary(summaries: &mut String, manager: &str, digest: Digest) {
    let _ = write!(summaries, "{:08x}{:016x}", hash(manager) as u32, digest.0);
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
    entries.retain(|entry| is_marking(entry) || is_edit(entry) || is_early_adoption(entry));
    if entries.is_empty() {
        return summaries;
    }
    // Only so many fit, and an apply's entry must not be crowded out by edits.
    entries.sort_by_key(is_edit);
    let has_status = entries.iter().any(|entry| entry["fieldsV1"].get("f:status").is_some());
    let object = parse(json, has_status).unwrap_or_default();
    for entry in entries.iter().take(usize::from(u8::MAX) - 1) {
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
        match is_early_adoption(entry) {
            true => add_summary(&mut summaries, &as_adopter(manager), digest),
            false => add_summary(&mut summaries, manager, digest),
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
        let wanted = u64::from(hash(field_manager) as u32);
        self.all().find(|(manager, _)| *manager == wanted).map(|(_, digest)| digest)
    }

    /// Whether `field_manager` has adopted the object by annotations, in a release that did not name the child in them.
    pub fn has_early_adoption_by(self, field_manager: &str) -> bool {
        self.digest(&as_adopter(field_manager)).is_some()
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
