//! Sits in the proxy of one pass. It notes each write with the object before and after, and springs the failures.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Proxy, Result,
    manifest::text,
    quiet::get_text,
    relay::{self, Body},
    target::Target,
};

/// A write, or a read that was made to fail.
pub(super) struct Exchange {
    pub method: Method,
    pub target: Target,
    pub code: StatusCode,
    /// `Null` for no object.
    pub before: Value,
    pub after: Value,
}

#[derive(Default)]
struct Notes {
    has_begun: bool,
    /// Those that have not struck yet.
    failures: Vec<(String, u16)>,
    names: Vec<String>,
    exchanges: Vec<Exchange>,
    /// Each with its resource.
    watches: Vec<(String, CancellationToken)>,
}

#[derive(Clone)]
pub(super) struct Recorder {
    admin: Client,
    notes: Arc<Mutex<Notes>>,
}

impl Recorder {
    pub fn new(admin: Client, failures: Vec<(String, u16)>) -> Self {
        Self { admin, notes: Arc::new(Mutex::new(Notes { failures, ..Notes::default() })) }
    }

    pub fn proxy(&self, upstream: Client) -> Proxy {
        let recorder = self.clone();
        Proxy::around_with(
            upstream,
            Arc::new(move |client, request| recorder.clone().forward(client, request).boxed()),
        )
    }

    pub fn end_watches(&self, resources: &[String]) {
        let notes = self.notes.lock();
        notes
            .watches
            .iter()
            .filter(|(resource, _)| resources.contains(resource))
            .for_each(|(_, end)| end.cancel());
    }

    pub fn begin(&self) {
        self.notes.lock().has_begun = true;
    }

    pub fn end(&self) -> Result<Vec<Exchange>> {
        let Notes { failures, names, exchanges, .. } = std::mem::take(&mut *self.notes.lock());
        let Some((text, _)) = failures.first() else { return Ok(exchanges) };
        let names = String::from_iter(names.iter().map(|name| format!("\n  {name}")));
        Err(Error::Setup(format!(
            "no request has {text:?} in its name, so none has failed; there were:{names}"
        )))
    }

    async fn forward(self, client: Client, request: Request<Bytes>) -> io::Result<Response<Body>> {
        let Some(target) = Target::of(request.uri().path()) else {
            return relay::pass_on(client, request).await;
        };
        let has = |pair: &str| request.uri().query().unwrap_or("").split('&').any(|found| found == pair);
        let method = request.method().clone();
        if has("watch=true") {
            let end = CancellationToken::new();
            self.notes.lock().watches.push((target.id.resource, end.clone()));
            let until_ended =
                |body: Body| relay::streamed(body.into_data_stream().take_until(end.cancelled_owned()));
            return Ok(relay::pass_on(client, request).await?.map(until_ended));
        }
        if !self.notes.lock().has_begun || has("dryRun=All") {
            return relay::pass_on(client, request).await;
        }
        if let Some(code) = self.failure_of(&method, &target) {
            let exchange = Exchange { method, target, code, before: Value::Null, after: Value::Null };
            self.notes.lock().exchanges.push(exchange);
            return Ok(refusal(code));
        }
        if method == Method::GET {
            return relay::pass_on(client, request).await;
        }
        self.write(&client, target, request).await
    }

    fn failure_of(&self, method: &Method, target: &Target) -> Option<StatusCode> {
        let notes = &mut *self.notes.lock();
        let name = format!("{method} {target}");
        let position =
            notes.failures.iter().position(|(text, _)| name.to_lowercase().contains(&text.to_lowercase()));
        notes.names.push(name);
        StatusCode::from_u16(notes.failures.remove(position?).1).ok()
    }

    async fn read(&self, target: &Target) -> Value {
        if target.id.name.is_empty() {
            return Value::Null;
        }
        let found = get_text(&self.admin, &target.object_path()).await;
        found.ok().and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
    }

    async fn write(
        &self,
        client: &Client,
        mut target: Target,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let method = request.method().clone();
        let before = self.read(&target).await;
        let (head, body) = relay::forward(client, request).await?.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let mut after: Value = serde_json::from_slice(&body).unwrap_or_default();
        if target.id.name.is_empty() {
            target.id.name = text(&after["metadata"]["name"]).into();
        }
        if after["kind"] == "Scale" || after["kind"] == "PartialObjectMetadata" {
            after = self.read(&target).await;
        }
        self.notes.lock().exchanges.push(Exchange { method, target, code: head.status, before, after });
        Ok(Response::from_parts(head, relay::whole(StatusCode::OK, body).into_body()))
    }
}

fn refusal(code: StatusCode) -> Response<Body> {
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(),
        "reason": code.canonical_reason().unwrap_or_default().replace(' ', ""), "message": "the test has made it fail",
    });
    relay::whole(code, status.to_string().into())
}
