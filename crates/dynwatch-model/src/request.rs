//! Requests and answers, without HTTP around them.

use std::{collections::BTreeMap, fmt};

use http::{Method, header};
use serde_json::{Value, json};

use super::Key;

/// A request, with its path taken apart. What the path lacks is empty.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: Method,
    pub uri: http::Uri,
    pub group: String,
    pub version: String,
    pub namespace: String,
    pub plural: String,
    pub name: String,
    pub subresource: String,
    pub is_apply: bool,
    pub wants_metadata: bool,
    pub known_etag: String,
    pub body: Value,
    query: BTreeMap<String, String>,
}

impl Request {
    /// A body that is not JSON counts as none.
    pub fn parse(request: &http::Request<impl AsRef<[u8]>>) -> Self {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
        let mut parts = Vec::from_iter(request.uri().path().split('/').skip(2));
        if request.uri().path().starts_with("/api/") {
            parts.insert(0, "");
        }
        let namespace = match parts[..] {
            [_, _, "namespaces", namespace, _, ..] => {
                parts.drain(2..4);
                namespace
            }
            _ => "",
        };
        let part = |position: usize| parts.get(position).copied().unwrap_or_default().to_owned();
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        Self {
            method: request.method().clone(),
            uri: request.uri().clone(),
            group: part(0),
            version: part(1),
            namespace: namespace.into(),
            plural: part(2),
            name: part(3),
            subresource: part(4),
            is_apply: header(header::CONTENT_TYPE) == "application/apply-patch+yaml",
            wants_metadata: header(header::ACCEPT).contains("as=PartialObjectMetadata"),
            known_etag: header(header::IF_NONE_MATCH).into(),
            body: serde_json::from_slice(request.body().as_ref()).unwrap_or_default(),
            query: query.into_owned().collect(),
        }
    }

    /// A request about one object, from a client that is part of the simulation.
    pub fn about(key: &Key, method: Method, manager: &str, body: Value) -> Self {
        Self {
            method,
            namespace: key.namespace.clone(),
            plural: key.plural.clone(),
            name: key.name.clone(),
            body,
            query: [("fieldManager".into(), manager.into())].into(),
            ..Self::default()
        }
    }

    pub fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn is_watch(&self) -> bool {
        self.parameter("watch") == "true"
    }

    /// As opposed to a sample of one item.
    pub fn is_whole_list(&self) -> bool {
        !matches!(self.parameter("limit"), "" | "1")
    }

    pub fn is_write(&self) -> bool {
        self.method != Method::GET
    }

    pub fn key(&self) -> Key {
        let name =
            if self.name.is_empty() { super::text(&self.body["metadata"]["name"]) } else { &self.name };
        Key::new(&self.plural, &self.namespace, name)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.uri)?;
        if self.body.is_null() { Ok(()) } else { write!(f, " {}", self.body) }
    }
}

/// An answer. A body that is a string is sent as plain text.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The HTTP status code.
    pub code: u16,
    /// The body.
    pub body: Value,
}

impl Answer {
    pub fn ok(body: Value) -> Self {
        Self { code: 200, body }
    }

    /// `name` is that of the object, if the refusal is about one.
    pub fn refusal(code: u16, reason: &str, name: &str) -> Self {
        let mut body = json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason});
        if !name.is_empty() {
            body["details"] = json!({"name": name});
        }
        Self { code, body }
    }

    pub fn no_such_path() -> Self {
        Self { code: 404, body: "404 page not found\n".into() }
    }

    /// Has the client come back after so many seconds.
    pub fn retry_after(mut self, seconds: u32) -> Self {
        self.body["details"] = json!({"retryAfterSeconds": seconds});
        self
    }
}
