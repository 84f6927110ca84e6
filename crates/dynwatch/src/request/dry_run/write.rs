//! A request to change something, and the dry run that is sent in its place. No I/O.

use http::{HeaderValue, Method, Request, header, request::Parts};
use kube::core::Status;
use serde_json::{Value, json};

use super::target::Target;
use crate::{Effect, base::text::some_of, request::objects::UnseenRemovals, values::error::Result};

const JSON: &str = "application/json";
/// Where a body names the state that it is meant for: in an object or a patch, and in the options of a delete.
const PRECONDITIONS: [&str; 2] = ["/metadata", "/preconditions"];

pub(super) struct Write {
    head: Parts,
    pub target: Target,
    /// `Null` if there is none.
    pub body: Value,
}

impl Write {
    pub fn new(head: Parts, target: Target, body: &[u8]) -> Result<Self, Box<Status>> {
        if let Some(UnseenRemovals(paths)) =
            head.extensions.get().filter(|UnseenRemovals(paths)| !paths.is_empty())
        {
            let paths = some_of(paths, 8, ", ");
            return Err(cannot_plan(&format!(
                "a real run would also remove {paths}, which no dry run shows"
            )));
        }
        let body = if body.is_empty() { Ok(Value::Null) } else { serde_json::from_slice(body) };
        let body =
            body.ok().filter(|body| body.is_null() || body.is_object() || head.method == Method::PATCH);
        Ok(Self { body: body.ok_or_else(|| cannot_plan("its body is not a JSON object"))?, head, target })
    }

    pub fn method(&self) -> &Method {
        &self.head.method
    }

    fn parameters(&self) -> form_urlencoded::Parse<'_> {
        form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes())
    }

    fn parameter(&self, name: &str) -> Option<String> {
        self.parameters().find(|(found, _)| found == name).map(|(_, value)| value.into())
    }

    /// The server reads the options of a delete from the URL only if there is no body.
    fn has_options_in_body(&self) -> bool {
        self.method() == Method::DELETE && self.body.is_object()
    }

    /// Whether its sender has asked for a dry run anyway.
    pub fn is_trial(&self) -> bool {
        match self.has_options_in_body() {
            true => self.body["dryRun"][0].is_string(),
            false => {
                self.parameter("dryRun").is_some() || self.body["deleteOptions"]["dryRun"][0].is_string()
            }
        }
    }

    /// The field manager, if it is an apply.
    pub fn applier(&self) -> Option<String> {
        let type_ = self.head.headers.get(header::CONTENT_TYPE)?;
        type_.as_bytes().starts_with(b"application/apply-patch").then(|| self.parameter("fieldManager"))?
    }

    pub fn can_create(&self) -> bool {
        self.target.subresource.is_empty() && (self.method() == Method::POST || self.applier().is_some())
    }

    /// How it removes its object, if it does.
    pub fn removal(&self) -> Option<Effect> {
        let removes = self.method() == Method::DELETE || self.target.subresource == "eviction";
        removes.then(|| self.head.extensions.get().copied().unwrap_or(Effect::Delete))
    }

    /// The `uid` or `resourceVersion` that the object must have.
    pub fn precondition(&self, field: &str) -> Option<&Value> {
        let found = PRECONDITIONS.iter().find_map(|place| self.body.pointer(place)?.get(field));
        found.filter(|value| value.as_str().is_some_and(|text| !text.is_empty()))
    }

    /// The body, with any mention of one resourceVersion made one of another.
    pub fn body_for_version(&self, planned: &Value, stored: &Value) -> Value {
        let mut body = self.body.clone();
        for place in PRECONDITIONS {
            if let Some(version) = body.pointer_mut(&format!("{place}/resourceVersion")) {
                version.clone_from(stored);
            }
        }
        let operations =
            body.as_array_mut().into_iter().flatten().filter_map(|operation| operation.get_mut("value"));
        operations.filter(|value| *value == planned).for_each(|value| value.clone_from(stored));
        body
    }

    /// The body, as that of a new object.
    pub fn new_object(&self) -> Value {
        let mut body = self.body.clone();
        if let Some(metadata) = body.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.retain(|field, _| field != "uid" && field != "resourceVersion");
        }
        body
    }

    /// This request as a dry run, with another body.
    pub fn dry_run(&self, mut body: Value) -> http::Result<Request<Vec<u8>>> {
        let others = self.parameters().filter(|(name, _)| name != "dryRun");
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(others)
            .append_pair("dryRun", "All")
            .finish();
        let mut head = self.head.clone();
        head.uri = format!("{}?{query}", head.uri.path()).parse()?;
        // The whole object, also where only its metadata was asked for.
        head.headers.insert(header::ACCEPT, HeaderValue::from_static(JSON));
        head.headers.remove(header::CONTENT_LENGTH);
        if self.has_options_in_body() {
            body["dryRun"] = json!(["All"]);
        }
        Ok(Request::from_parts(head, if body.is_null() { Vec::new() } else { body.to_string().into() }))
    }

    /// A dry run of creating `object` in this request's collection.
    pub fn dry_create(&self, object: &Value) -> http::Result<Request<Vec<u8>>> {
        let url = format!("{}?dryRun=All", self.target.collection_path());
        Request::post(url).header(header::CONTENT_TYPE, JSON).body(object.to_string().into())
    }
}

pub(super) fn cannot_plan(why: &str) -> Box<Status> {
    Status::failure(&format!("a plan does not send this request, because {why}"), "BadRequest")
        .with_code(400)
        .boxed()
}
