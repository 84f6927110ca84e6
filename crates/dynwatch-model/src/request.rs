//! Requests and answers, without HTTP around them.

use std::{collections::BTreeMap, fmt};

use http::{Method, header};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::Key;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BodyType {
    /// An object, or in a PATCH a merge patch.
    #[default]
    Json,
    Apply,
    JsonPatch,
    /// A strategic merge patch, protobuf, or YAML that is no JSON.
    Other,
}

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
    pub body_type: BodyType,
    pub accept: String,
    pub impersonates: bool,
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
            ["", _, "namespaces", _, "status" | "finalize"] => "",
            [_, _, "namespaces", namespace, _, ..] => {
                parts.drain(2..4);
                namespace
            }
            _ => "",
        };
        let part = |position: usize| {
            percent_decode_str(parts.get(position).copied().unwrap_or_default())
                .decode_utf8_lossy()
                .into_owned()
        };
        let body: Value = serde_json::from_slice(request.body().as_ref()).unwrap_or_default();
        let body_type = match header(header::CONTENT_TYPE).split(';').next().unwrap_or_default() {
            "" | "application/json" | "application/merge-patch+json" => BodyType::Json,
            "application/apply-patch+yaml" if !body.is_null() => BodyType::Apply,
            "application/json-patch+json" => BodyType::JsonPatch,
            _ => BodyType::Other,
        };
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
            body_type,
            accept: header(header::ACCEPT).into(),
            impersonates: request.headers().contains_key("impersonate-user"),
            known_etag: header(header::IF_NONE_MATCH).into(),
            body,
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
        matches!(self.parameter("watch"), "true" | "1")
    }

    pub(crate) fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.query.keys().map(String::as_str)
    }

    pub(crate) fn as_dry_run(&self) -> Self {
        let mut request = self.clone();
        request.query.insert("dryRun".into(), "All".into());
        request
    }

    /// A real server names an unnamed one after its user agent, and kube sends none.
    pub(crate) fn manager(&self) -> &str {
        self.query.get("fieldManager").map_or("unknown", String::as_str)
    }

    pub fn is_apply(&self) -> bool {
        self.body_type == BodyType::Apply
    }

    pub(crate) fn wants_metadata(&self) -> bool {
        self.accept.contains("as=PartialObjectMetadata")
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

    pub(crate) fn bad_request(message: impl fmt::Display) -> Self {
        Self::refusal(400, "BadRequest", "").saying(message)
    }

    pub(crate) fn saying(mut self, message: impl fmt::Display) -> Self {
        self.body["message"] = message.to_string().into();
        self
    }

    pub(crate) fn caused_by(mut self, reason: &str, field: &str, message: &str) -> Self {
        let mut causes = super::items(&self.body["details"]["causes"]).to_vec();
        causes.push(json!({"reason": reason, "field": field, "message": message}));
        self.body["details"]["causes"] = causes.into();
        self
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
