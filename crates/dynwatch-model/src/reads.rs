//! Gets, lists and the events of watches.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Answer, Catalog, Etcd, Kind, Model, Request, selectors::Selection};

fn expired() -> Answer {
    Answer::refusal(410, "Expired", "")
}

impl Model {
    pub(super) fn stored(&self, kind: &Kind, request: &Request) -> Result<&Value, Answer> {
        self.etcd.get(&kind.key(request)).ok_or_else(|| kind.not_found(&request.name))
    }

    pub(super) fn get(&self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        Ok(Answer::ok(kind.show(self.stored(kind, request)?, &request.version, request.wants_metadata())))
    }

    /// A continue token is the list's revision, and how many items have been sent.
    pub(super) fn list(&self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let token = request.parameter("continue").split_once('.');
        let token = token.and_then(|(revision, sent)| revision.parse().ok().zip(sent.parse().ok()));
        let exact = request.parameter("resourceVersion").parse().ok();
        let exact = exact.filter(|_| request.parameter("resourceVersionMatch") == "Exact");
        let (revision, sent) = token.unwrap_or((exact.unwrap_or(self.etcd.revision), 0));
        let selection = Selection::of(request)?;
        if !(self.etcd.compacted..=self.etcd.revision).contains(&revision) {
            return Err(expired());
        }
        let limit = request.parameter("limit").parse().ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let objects = self.etcd.of_at(&kind.collection, revision);
        let mut rest = objects.iter().filter(|(key, object)| selection.selects(key, object)).skip(sent);
        let page = rest.by_ref().take(limit.min(self.longest_page.unwrap_or(limit)));
        let page = Vec::from_iter(
            page.map(|(_, object)| kind.show(object, &request.version, request.wants_metadata())),
        );

        let mut list = json!({
            "apiVersion": kind.api_version(&request.version), "kind": format!("{}List", kind.name),
            "metadata": {"resourceVersion": revision.to_string()},
        });
        if rest.next().is_some() {
            list["metadata"]["continue"] = format!("{revision}.{}", sent + page.len()).into();
        }
        list["items"] = page.into();
        Ok(Answer::ok(list))
    }
}

/// How far a watch has got.
pub struct Cursor {
    /// As it was when the watch began, so later events are still shown with the old schema.
    pub kind: Arc<Kind>,
    pub has_expired: bool,
    request: Request,
    selection: Selection,
    /// `None` if it is to begin with the objects that there are.
    revision: Option<u64>,
}

impl Cursor {
    /// A resourceVersion from the future is accepted, and the watch is silent until etcd gets there.
    pub fn open(catalog: &Catalog, request: &Request) -> Result<Self, Answer> {
        let revision = request.parameter("resourceVersion").parse().ok();
        let revision =
            revision.filter(|revision| *revision > 0 && request.parameter("sendInitialEvents") != "true");
        Ok(Self {
            selection: Selection::of(request)?,
            kind: catalog.find(request)?.clone(),
            has_expired: false,
            request: request.clone(),
            revision,
        })
    }

    /// The events that have not been given yet.
    pub fn advance(&mut self, etcd: &Etcd) -> Vec<Value> {
        let Some(revision) = self.revision else { return self.begin(etcd) };
        if revision < etcd.compacted.max(self.kind.cached_since) {
            self.has_expired = true;
            return vec![json!({"type": "ERROR", "object": expired().body})];
        }
        let mut events = Vec::new();
        for event in etcd.since(revision).iter().filter(|event| event.key.plural == self.kind.collection) {
            let [old, new] = [&event.old, &event.new]
                .map(|object| object.as_ref().filter(|object| self.selection.selects(&event.key, object)));
            let (type_, object) = match (old, new) {
                (None, None) => continue,
                (None, Some(new)) => ("ADDED", new),
                (Some(_), Some(new)) => ("MODIFIED", new),
                (Some(old), None) => ("DELETED", old),
            };
            let mut shown = self.event(type_, object);
            shown["object"]["metadata"]["resourceVersion"] = event.revision.to_string().into();
            events.push(shown);
        }
        self.revision = Some(revision.max(etcd.revision));
        events
    }

    fn event(&self, type_: &str, object: &Value) -> Value {
        let mut event = json!({"type": type_});
        event["object"] = self.kind.show(object, &self.request.version, self.request.wants_metadata());
        event
    }

    fn begin(&mut self, etcd: &Etcd) -> Vec<Value> {
        self.revision = Some(etcd.revision);
        let selected =
            etcd.of(&self.kind.collection).filter(|(key, object)| self.selection.selects(key, object));
        let mut events = Vec::from_iter(selected.map(|(_, object)| self.event("ADDED", object)));
        if self.request.parameter("sendInitialEvents") == "true" {
            let mut end = self.bookmark();
            end["object"]["metadata"]["annotations"] = json!({"k8s.io/initial-events-end": "true"});
            events.push(end);
        }
        events
    }

    pub fn bookmark(&self) -> Value {
        let revision = self.revision.unwrap_or_default().to_string();
        let api_version = self.kind.api_version(&self.request.version);
        let object = json!({"apiVersion": api_version, "kind": self.kind.name, "metadata": {"resourceVersion": revision}});
        json!({"type": "BOOKMARK", "object": object})
    }
}
