//! Turns the server's JSON into records in one pass, decoding nothing but routing fields.
//!
//! Values are skipped as raw text, which serde_json does without recursion, so no depth of nesting can
//! fail a list or overflow the stack here.

use std::{borrow::Cow, collections::BTreeMap, fmt, sync::Arc};

use kube::core::Status;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    Trim, Verdict,
    applied::{APPLY, SUMMARY_BYTES, Scanned, summarise},
    managed::OUR_PREFIX,
    record::{Link, OWNER_KEY, OWNER_KIND, OWNER_UID, OwnerSpans, Record, Span, Spans, Text, group_of},
};
use crate::{base::text::without_values, values::served::Served};

const KEPT_BUFFER_BYTES: usize = 16 << 10;

/// Finds the cached state of an object, by its namespace and name.
pub(crate) type Lookup<'a> = &'a (dyn Fn(&str, &str) -> Option<Record> + Sync);

#[derive(Debug)]
pub(crate) enum WatchEvent {
    Changed(Record),
    Deleted(Record),
    Bookmark(String),
    Error(Box<Status>),
}

#[derive(Debug)]
pub(crate) struct Page {
    pub records: Vec<Record>,
    /// Items that could not be told from others, because they have no name.
    pub skipped: usize,
    /// Empty if the server gives none, as for OpenShift's Projects.
    pub resource_version: String,
    /// The continue token; empty on the last page.
    pub next: String,
}

/// Holds the object being scanned. Its buffer is reused from one object to the next.
pub(crate) struct Scanner {
    /// Starts with `apiVersion` and `kind`, which list items and metadata-only objects do not carry.
    text: String,
    head: Spans,
    metadata_only: bool,
    trim: Option<Arc<Trim>>,
    spans: Spans,
    owner_references: Span,
    status: Span,
    /// Empty unless some entry may be of one of our applies or edits.
    managed_fields: String,
    generation: i64,
    deleting: bool,
}

impl Scanner {
    pub fn new(served: &Served, metadata_only: bool) -> Self {
        let mut text = String::from(r#"{"apiVersion":""#);
        let api_version = append(&mut text, &served.api_version());
        text.push_str(r#"","kind":""#);
        let kind = append(&mut text, &served.kind);
        text.push('"');
        let head = Spans { api_version, kind, json_len: text.len() as u32, ..Spans::default() };
        Self {
            text,
            head,
            metadata_only,
            trim: None,
            spans: head,
            owner_references: Span::default(),
            status: Span::default(),
            managed_fields: String::new(),
            generation: 0,
            deleting: false,
        }
    }

    pub fn trimming(self, trim: Option<Arc<Trim>>) -> Self {
        Self { trim, ..self }
    }

    pub fn object(&mut self, bytes: &[u8]) -> Result<Record, String> {
        self.next_state(bytes, &|_, _| None)
    }

    /// Of an object that may be cached.
    pub fn next_state(&mut self, bytes: &[u8], cached: Lookup<'_>) -> Result<Record, String> {
        run(bytes, BodyVisitor(self))?;
        self.finish(cached)
    }

    pub fn event(&mut self, line: &[u8], cached: Lookup<'_>) -> Result<WatchEvent, String> {
        #[derive(Deserialize)]
        struct FailureStatus {
            object: Box<Status>,
        }
        match run(line, EventVisitor(self))? {
            "ADDED" | "MODIFIED" => self.finish(cached).map(WatchEvent::Changed),
            "DELETED" => self.finish(cached).map(WatchEvent::Deleted),
            "BOOKMARK" => {
                let version = self.plain(self.spans.resource_version)?;
                Ok(WatchEvent::Bookmark(version.of(&self.text).into()))
            }
            "ERROR" => match serde_json::from_slice::<FailureStatus>(line) {
                Ok(failure) => Ok(WatchEvent::Error(failure.object)),
                Err(error) => Err(without_values(&error)),
            },
            _ => Err("not a watch event".into()),
        }
    }

    pub fn page(&mut self, bytes: &[u8]) -> Result<Page, String> {
        run(bytes, ListVisitor(self))
    }

    fn begin(&mut self) {
        self.text.truncate(self.head.json_len as usize);
        self.text.shrink_to(KEPT_BUFFER_BYTES);
        self.managed_fields.clear();
        self.managed_fields.shrink_to(KEPT_BUFFER_BYTES);
        self.status = Span::default();
        (self.spans, self.owner_references, self.generation, self.deleting) =
            (self.head, Span::default(), 0, false);
    }

    /// Appends `"key":value` and tells where the value lies.
    fn copy(&mut self, key: &RawValue, value: &RawValue) -> Span {
        if !self.text.ends_with('{') {
            self.text.push(',');
        }
        self.text.push_str(key.get());
        self.text.push(':');
        append(&mut self.text, value.get())
    }

    fn json(&self) -> &str {
        &self.text[..self.spans.json_len as usize]
    }

    /// Scans the object again as it is to be kept, and gives the verdict on the whole of it.
    fn trim(&mut self) -> Result<String, String> {
        // One that is nested too deep to be read stays whole, so that none of its fields seems unset.
        let Some((trim, Ok(mut object))) =
            self.trim.as_ref().map(|trim| (trim, serde_json::from_str(self.json())))
        else {
            return Ok(String::new());
        };
        let verdict = Verdict::preserve(&object);
        trim.cut(&mut object);
        run(object.to_string().as_bytes(), BodyVisitor(self))?;
        Ok(verdict)
    }

    fn summarise(&self, cached: Lookup<'_>) -> String {
        let json = self.json();
        let mut passing =
            [self.spans.resource_version, self.status].map(|span| span.start as usize..span.end as usize);
        passing.sort_by_key(|range| range.start);
        let [first, second] = passing;
        let lasting = [&json[..first.start], &json[first.end..second.start], &json[second.end..]];
        let [api_version, kind, annotations, status] =
            [self.spans.api_version, self.spans.kind, self.spans.annotations, self.status]
                .map(|span| span.of(json));
        let object = Scanned {
            json,
            api_version,
            kind,
            annotations,
            lasting,
            status,
            metadata_only: self.metadata_only,
        };
        // A name with escapes finds nothing, which only costs time.
        let [namespace, name] =
            [self.spans.namespace, self.spans.name].map(|span| span.of(json).trim_matches('"'));
        summarise(&object, &self.managed_fields, || cached(namespace, name))
    }

    fn finish(&mut self, cached: Lookup<'_>) -> Result<Record, String> {
        let summaries = if self.managed_fields.is_empty() { String::new() } else { self.summarise(cached) };
        let verdict = self.trim()?;
        let mut spans = self.spans;
        for span in [&mut spans.namespace, &mut spans.name] {
            *span = self.plain(*span)?;
        }
        for span in [&mut spans.uid, &mut spans.resource_version] {
            *span = self.plain(*span).unwrap_or_default();
        }
        if spans.name.of(&self.text).is_empty() {
            return Err("an object has no name".into());
        }
        // Like the garbage collector, we can do nothing with references that lack a part.
        let mut owners = self.referenced_owners(spans.namespace).unwrap_or_default();
        // Controllers copy annotations down, as from a Deployment to its ReplicaSets.
        if owners.iter().all(|owner| owner.link != Link::Controller) {
            owners.extend(self.annotated_owner());
        }
        spans.tail = append(&mut self.text, &verdict).start;
        self.text.push_str(&summaries);
        Ok(Record::new(
            Text::Plain(self.text.as_str().into()),
            spans,
            owners,
            self.generation,
            self.deleting,
            (summaries.len() / SUMMARY_BYTES) as u8,
        ))
    }

    /// From a JSON string to its plain text: in place unless it has escapes.
    fn plain(&mut self, json: Span) -> Result<Span, String> {
        match json.of(&self.text) {
            "" | "null" => Ok(Span::default()),
            raw if raw.starts_with('"') && !raw.contains('\\') => {
                Ok(Span { start: json.start + 1, end: json.end - 1 })
            }
            raw => {
                let text: String =
                    serde_json::from_str(raw).map_err(|_| "a metadata field is not a string")?;
                Ok(append(&mut self.text, &text))
            }
        }
    }

    fn referenced_owners(&mut self, namespace: Span) -> Result<Vec<OwnerSpans>, String> {
        #[derive(Deserialize)]
        struct Reference<'a> {
            #[serde(borrow, rename = "apiVersion")]
            api_version: &'a RawValue,
            kind: &'a RawValue,
            name: &'a RawValue,
            uid: &'a RawValue,
            controller: Option<bool>,
        }
        let json = self.owner_references.of(&self.text);
        if matches!(json, "" | "null") {
            return Ok(Vec::new());
        }
        let references: Vec<Reference<'_>> =
            serde_json::from_str(json).map_err(|error| without_values(&error))?;
        let locate = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - self.text.as_ptr().addr();
            Span { start: start as u32, end: (start + raw.get().len()) as u32 }
        };
        let mut owners: Vec<OwnerSpans> = (references.iter())
            .map(|reference| OwnerSpans {
                link: if reference.controller == Some(true) { Link::Controller } else { Link::Reference },
                group: locate(reference.api_version),
                kind: locate(reference.kind),
                namespace,
                name: locate(reference.name),
                uid: locate(reference.uid),
            })
            .collect();
        for owner in &mut owners {
            for span in [&mut owner.group, &mut owner.kind, &mut owner.name, &mut owner.uid] {
                *span = self.plain(*span)?;
            }
            owner.group.end = owner.group.start + group_of(owner.group.of(&self.text)).len() as u32;
        }
        Ok(owners)
    }

    fn annotated_owner(&mut self) -> Option<OwnerSpans> {
        let json = Some(self.spans.annotations.of(&self.text)).filter(|json| json.contains(OWNER_KIND))?;
        let annotations: BTreeMap<String, String> = serde_json::from_str(json).ok()?;
        let (key, group_kind) = (annotations.get(OWNER_KEY)?, annotations.get(OWNER_KIND)?);
        let (namespace, name) = key.split_once('/').unwrap_or(("", key));
        let (kind, group) = group_kind.split_once('.').unwrap_or((group_kind, ""));
        let uid = annotations.get(OWNER_UID).map_or("", String::as_str);
        (!name.is_empty()).then(|| {
            let [group, kind, namespace, name, uid] =
                [group, kind, namespace, name, uid].map(|part| append(&mut self.text, part));
            OwnerSpans { link: Link::Annotation, group, kind, namespace, name, uid }
        })
    }
}

/// Offsets fit in 32 bits, because the limit on a message is far below that.
pub(super) fn append(text: &mut String, part: &str) -> Span {
    let start = text.len() as u32;
    text.push_str(part);
    Span { start, end: text.len() as u32 }
}

fn run<'de, V: Visitor<'de>>(bytes: &'de [u8], visitor: V) -> Result<V::Value, String> {
    let mut json = serde_json::Deserializer::from_str(str::from_utf8(bytes).map_err(|_| "not UTF-8")?);
    let value = json.deserialize_map(visitor).and_then(|value| json.end().map(|()| value));
    value.map_err(|error| without_values(&error))
}

/// Lets a visitor stand where serde takes a seed.
struct Seed<V>(V);

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for Seed<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<V::Value, D::Error> {
        deserializer.deserialize_any(self.0)
    }
}

struct BodyVisitor<'a>(&'a mut Scanner);

impl<'de> Visitor<'de> for BodyVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.0.begin();
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let scanner = self.0;
        scanner.begin();
        while let Some(key) = map.next_key::<&RawValue>()? {
            if key.get() == r#""metadata""# {
                map.next_value_seed(Seed(Metadata(scanner)))?;
            } else if scanner.metadata_only || matches!(key.get(), r#""apiVersion""# | r#""kind""#) {
                map.next_value::<IgnoredAny>()?;
            } else {
                let span = scanner.copy(key, map.next_value()?);
                if key.get() == r#""status""# {
                    scanner.status = span;
                }
            }
        }
        scanner.spans.json_len = append(&mut scanner.text, "}").end;
        Ok(())
    }
}

struct Metadata<'a>(&'a mut Scanner);

impl<'de> Visitor<'de> for Metadata<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("metadata")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let scanner = self.0;
        scanner.text.push_str(r#","metadata":{"#);
        while let Some(key) = map.next_key::<&RawValue>()? {
            if key.get() == r#""managedFields""# {
                let entries = map.next_value::<&RawValue>()?.get();
                if entries.contains(OUR_PREFIX) || entries.contains(APPLY) {
                    entries.clone_into(&mut scanner.managed_fields);
                }
                continue;
            }
            let value: &RawValue = map.next_value()?;
            let span = scanner.copy(key, value);
            match key.get().trim_matches('"') {
                "name" => scanner.spans.name = span,
                "namespace" => scanner.spans.namespace = span,
                "uid" => scanner.spans.uid = span,
                "resourceVersion" => scanner.spans.resource_version = span,
                "labels" => scanner.spans.labels = span,
                "annotations" => scanner.spans.annotations = span,
                "finalizers" => scanner.spans.finalizers = span,
                "ownerReferences" => scanner.owner_references = span,
                "generation" => scanner.generation = value.get().parse().unwrap_or_default(),
                "deletionTimestamp" => scanner.deleting = value.get() != "null",
                _ => {}
            }
        }
        scanner.text.push('}');
        Ok(())
    }
}

/// Gives the event's type, and leaves its object in the scanner.
struct EventVisitor<'a>(&'a mut Scanner);

impl<'de> Visitor<'de> for EventVisitor<'_> {
    type Value = &'de str;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a watch event")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<&'de str, A::Error> {
        let (mut event_type, mut object) = ("", None);
        while let Some(key) = map.next_key()? {
            match key {
                "type" => event_type = map.next_value()?,
                "object" => object = Some(map.next_value_seed(Seed(BodyVisitor(self.0)))?),
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        object.map(|()| event_type).ok_or_else(|| A::Error::missing_field("object"))
    }
}

struct ListVisitor<'a>(&'a mut Scanner);

impl<'de> Visitor<'de> for ListVisitor<'_> {
    type Value = Page;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut items, mut metadata) = (None, kube::core::ListMeta::default());
        while let Some(key) = map.next_key::<Cow<'_, str>>()? {
            match &*key {
                "items" => items = Some(map.next_value_seed(Seed(Items(self.0)))?),
                "metadata" => metadata = map.next_value::<Option<_>>()?.unwrap_or_default(),
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        // Any JSON object would otherwise pass for an empty list.
        let (records, skipped) = items.ok_or_else(|| A::Error::missing_field("items"))?;
        let (resource_version, next) =
            (metadata.resource_version.unwrap_or_default(), metadata.continue_.unwrap_or_default());
        Ok(Page { records, skipped, resource_version, next })
    }
}

struct Items<'a>(&'a mut Scanner);

impl<'de> Visitor<'de> for Items<'_> {
    /// The records, and how many items were skipped.
    type Value = (Vec<Record>, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of objects")
    }

    /// Go writes an empty list as `null`.
    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok((Vec::new(), 0))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut records, mut skipped) = (Vec::new(), 0);
        while items.next_element_seed(Seed(BodyVisitor(self.0)))?.is_some() {
            match self.0.finish(&|_, _| None) {
                Ok(record) => records.push(record),
                Err(_) => skipped += 1,
            }
        }
        Ok((records, skipped))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{record, widgets};

    #[test]
    fn a_record_is_the_object_with_its_type_and_without_managed_fields() {
        let metadata = json!({"name": "a\"<b>", "labels": {"x": "y"}, "generation": 3});
        let mut object = json!({"metadata": metadata, "spec": {"managedFields": 1}});
        object["metadata"]["managedFields"] = json!([{"manager": "m"}]);
        let stored = record(&object);
        assert_eq!((stored.name(), stored.namespace(), stored.generation()), ("a\"<b>", "", Some(3)));
        assert_eq!(
            stored.parse::<Value>().unwrap(),
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"managedFields": 1}})
        );
    }

    #[test]
    fn owner_annotations_are_read_in_each_form_but_not_under_a_controller() {
        for (key, namespace) in [("ns/app", "ns"), ("/app", ""), ("app", "")] {
            let mut object =
                json!({"metadata": {"name": "c", "annotations": {OWNER_KEY: key, OWNER_KIND: "App.a.b"}}});
            let child = record(&object);
            let owner = child.controller().unwrap();
            assert_eq!(
                (owner.group, owner.kind, owner.namespace, owner.name),
                ("a.b", "App", namespace, "app")
            );

            object["metadata"]["ownerReferences"] =
                json!([{"apiVersion": "apps/v1", "kind": "D", "name": "d", "uid": "u", "controller": true}]);
            let child = record(&object);
            assert_eq!(
                child.owners().map(|owner| (owner.group, owner.uid)).collect::<Vec<_>>(),
                [("apps", "u")]
            );
        }
    }

    #[test]
    fn digests_are_taken_over_only_from_a_state_that_differs_in_nothing_that_they_cover() {
        let set =
            json!({"f:metadata": {"f:annotations": {"f:dynwatch/applied-by": {}}}, "f:spec": {"f:a": {}}});
        let entry =
            json!({"manager": "m", "operation": "Apply", "apiVersion": "example.com/v1", "fieldsV1": set});
        let metadata = json!({"name": "a", "resourceVersion": "1", "managedFields": [entry, {}]});
        let plain = json!({"metadata": metadata, "spec": {"a": 1}, "status": {"b": 1}});
        let mut with_status = plain.clone();
        with_status["metadata"]["managedFields"][0]["fieldsV1"]["f:status"] = json!({});
        for (before, pointer, value, is_taken_over) in [
            (&plain, "/metadata/resourceVersion", json!("22"), true),
            (&plain, "/status/b", json!(22), true),
            (&plain, "/metadata/managedFields/1", json!({"manager": "other"}), true),
            (&plain, "/spec/a", json!(2), false),
            (&plain, "/metadata/managedFields/0/fieldsV1/f:spec", json!({"f:c": {}}), false),
            (&with_status, "/status/b", json!(2), false),
        ] {
            let mut after = before.clone();
            *after.pointer_mut(pointer).unwrap() = value;
            let line = json!({"type": "MODIFIED", "object": after}).to_string();
            let event =
                Scanner::new(&widgets("v1"), false).event(line.as_bytes(), &|_, _| Some(record(before)));
            let Ok(WatchEvent::Changed(scanned)) = event else { panic!("{event:?}") };
            assert_eq!(scanned.appliers().0, record(&after).appliers().0, "{pointer}");
            assert_eq!(scanned.appliers().0 == record(before).appliers().0, is_taken_over, "{pointer}");
        }
    }

    #[test]
    fn only_a_real_list_reads_as_empty() {
        let mut scanner = Scanner::new(&widgets("v1"), false);
        for text in ["{}", "[]", "null", "<html>", r#"{"kind":"Status","metadata":{}}"#] {
            assert!(scanner.page(text.as_bytes()).is_err(), "{text}");
        }
        assert!(
            scanner.page(br#"{"items":null,"metadata":{"resourceVersion":"1"}}"#).unwrap().records.is_empty()
        );
    }

    #[test]
    fn deep_nesting_is_stored_and_fails_only_the_decode() {
        let text =
            format!(r#"{{"metadata":{{"name":"a"}},"spec":{}{}}}"#, "[".repeat(500_000), "]".repeat(500_000));
        let stored = Scanner::new(&widgets("v1"), false).object(text.as_bytes()).unwrap();
        assert!(stored.parse::<Value>().unwrap_err().to_string().contains("recursion limit"));
    }

    #[test]
    fn a_decode_error_names_the_field_and_not_its_value() {
        #[derive(Debug, Deserialize)]
        struct Typed {
            #[serde(rename = "data")]
            _data: BTreeMap<String, u32>,
        }
        let error =
            record(&json!({"metadata": {"name": "a"}, "data": {"password": "hunter2"}})).parse::<Typed>();
        assert_eq!(error.unwrap_err().to_string(), "Widget a does not decode: expected u32 at data.password");
    }
}
