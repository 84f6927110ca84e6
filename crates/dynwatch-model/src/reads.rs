//! Gets, lists and the events of watches.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Answer, Catalog, Etcd, Key, Kind, Model, Request};

/// Selectors have one term at most: `label` or `label=value`, and `metadata.name=name`.
fn selects(request: &Request, key: &Key, object: &Value) -> bool {
    let has_label = match request.parameter("labelSelector") {
        "" => true,
        term => match term.split_once('=') {
            Some((label, value)) => object["metadata"]["labels"][label] == value,
            None => !object["metadata"]["labels"][term].is_null(),
        },
    };
    let name = request.parameter("fieldSelector").strip_prefix("metadata.name=");
    (request.namespace.is_empty() || request.namespace == key.namespace)
        && has_label
        && name.is_none_or(|name| name == key.name)
}

fn expired() -> Answer {
    Answer::refusal(410, "Expired", "")
}

impl Model {
    pub(super) fn stored(&self, request: &Request) -> Result<&Value, Answer> {
        self.etcd.get(&request.key()).ok_or_else(|| Answer::refusal(404, "NotFound", &request.name))
    }

    pub(super) fn get(&self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        Ok(Answer::ok(kind.show(self.stored(request)?, &request.version, request.wants_metadata)))
    }

    /// A continue token is the list's revision, and how many items have been sent.
    pub(super) fn list(&self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let token = request.parameter("continue").split_once('.');
        let token = token.and_then(|(revision, sent)| revision.parse().ok().zip(sent.parse().ok()));
        let (revision, sent) = token.unwrap_or((self.etcd.revision, 0));
        if !(self.etcd.compacted..=self.etcd.revision).contains(&revision) {
            return Err(expired());
        }
        let limit = request.parameter("limit").parse().unwrap_or(usize::MAX);
        let objects = self.etcd.of_at(&kind.plural, revision);
        let mut rest = objects.iter().filter(|(key, object)| selects(request, key, object)).skip(sent);
        let page = rest.by_ref().take(limit.min(self.longest_page.unwrap_or(limit)));
        let page = Vec::from_iter(
            page.map(|(_, object)| kind.show(object, &request.version, request.wants_metadata)),
        );

        let mut list = json!({"metadata": {"resourceVersion": revision.to_string()}});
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
    revision: u64,
}

impl Cursor {
    /// A resourceVersion from the future is accepted, and the watch is silent until etcd gets there.
    pub fn open(catalog: &Catalog, request: &Request) -> Result<Self, Answer> {
        let revision = request.parameter("resourceVersion").parse().unwrap_or_default();
        Ok(Self {
            kind: catalog.find(request)?.clone(),
            has_expired: false,
            request: request.clone(),
            revision,
        })
    }

    /// The events that have not been given yet.
    pub fn advance(&mut self, etcd: &Etcd) -> Vec<Value> {
        if self.revision < etcd.compacted.max(self.kind.cached_since) {
            self.has_expired = true;
            return vec![json!({"type": "ERROR", "object": expired().body})];
        }
        let mut events = Vec::new();
        for event in etcd.since(self.revision).iter().filter(|event| event.key.plural == self.kind.plural) {
            let [old, new] = [&event.old, &event.new]
                .map(|object| object.as_ref().filter(|object| selects(&self.request, &event.key, object)));
            let (type_, object) = match (old, new) {
                (None, None) => continue,
                (None, Some(new)) => ("ADDED", new),
                (Some(_), Some(new)) => ("MODIFIED", new),
                (Some(old), None) => ("DELETED", old),
            };
            let mut shown = json!({"type": type_});
            shown["object"] = self.kind.show(object, &self.request.version, self.request.wants_metadata);
            shown["object"]["metadata"]["resourceVersion"] = event.revision.to_string().into();
            events.push(shown);
        }
        self.revision = self.revision.max(etcd.revision);
        events
    }

    pub fn bookmark(&self) -> Value {
        json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": self.revision.to_string()}}})
    }
}
