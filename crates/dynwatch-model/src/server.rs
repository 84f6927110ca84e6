//! The model behind a kube client.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use http::{Response, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use super::{Answer, CRDS, Catalog, Cursor, Model, Request};

pub type Body = StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>;

/// Like [`client_in_process`], with each request parsed.
pub fn client_from<F>(
    namespace: &str,
    exchange: impl Fn(Request) -> F + Clone + Send + 'static,
) -> kube::Client
where
    F: Future<Output = io::Result<Response<Body>>> + Send + 'static,
{
    client_in_process(namespace, move |request| exchange(Request::parse(&request)))
}

/// A client whose requests go to `exchange`.
pub fn client_in_process<F, B>(
    namespace: &str,
    exchange: impl Fn(http::Request<Bytes>) -> F + Clone + Send + 'static,
) -> kube::Client
where
    F: Future<Output = io::Result<Response<B>>> + Send + 'static,
    B: hyper::body::Body<Data = Bytes, Error = io::Error> + Send + 'static,
{
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let exchange = exchange.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await.map_err(io::Error::other)?;
            exchange(http::Request::from_parts(head, body)).await
        }
    });
    kube::Client::new(service, namespace)
}

/// With nothing going wrong. `None` is a watch that stays silent.
pub fn plain_response(answer: Option<Answer>) -> io::Result<Response<Body>> {
    let Some(Answer { code, body }) = answer else {
        return response(200, futures::stream::pending().boxed());
    };
    let text = if let Value::String(text) = body { text } else { body.to_string() };
    response(code, futures::stream::iter([text]).boxed())
}

fn response(code: u16, chunks: BoxStream<'static, String>) -> io::Result<Response<Body>> {
    let frames = chunks.map(|chunk| Ok(Frame::data(chunk.into()))).boxed();
    Response::builder().status(code).body(StreamBody::new(frames)).map_err(io::Error::other)
}

/// A server that is always well and up to date. Its watches end on tokio's clock, which may be paused.
#[derive(Clone, Default)]
pub struct Server {
    state: Arc<Mutex<State>>,
    changed: Arc<Notify>,
}

struct State {
    model: Model,
    catalog: Catalog,
}

impl From<Model> for State {
    fn from(model: Model) -> Self {
        Self { catalog: Catalog::read(&model.etcd, None), model }
    }
}

impl Default for State {
    fn default() -> Self {
        Model::default().into()
    }
}

impl Server {
    pub(crate) fn of(model: Model) -> Self {
        Self { state: Arc::new(Mutex::new(model.into())), changed: Arc::default() }
    }

    /// Reads or changes the data, with no request.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Model, &Catalog) -> T) -> T {
        let State { model, catalog } = &mut *self.state.lock();
        let before = model.etcd.revision;
        let result = edit(model, catalog);
        if model.etcd.since(before).iter().any(|event| event.key.plural == CRDS) {
            *catalog = Catalog::read(&model.etcd, Some(catalog));
        }
        if model.etcd.revision != before {
            self.changed.notify_waiters();
        }
        result
    }

    /// For [`client_from`].
    pub fn respond(&self, request: &Request) -> io::Result<Response<Body>> {
        self.edit(|model, catalog| {
            let answer = match request.uri.path() {
                "/healthz" | "/livez" | "/readyz" => Answer::ok("ok".into()),
                _ if !request.is_watch() => model.answer_with(catalog, request),
                _ => match Cursor::open(catalog, request) {
                    Ok(cursor) => return response(200, self.events(cursor, request)),
                    Err(refusal) => refusal,
                },
            };
            let mut response = plain_response(Some(answer))?;
            response.headers_mut().insert(header::ETAG, catalog.etag.parse().map_err(io::Error::other)?);
            Ok(response)
        })
    }

    fn events(&self, cursor: Cursor, request: &Request) -> BoxStream<'static, String> {
        let next = async |(server, mut cursor): (Self, Cursor)| loop {
            let changed = server.changed.clone().notified_owned();
            let (events, is_current) = {
                let State { model, catalog } = &*server.state.lock();
                let kind = catalog.kind(&cursor.kind.collection);
                let is_current = kind.is_some_and(|kind| kind.definition == cursor.kind.definition);
                (if cursor.has_expired { Vec::new() } else { cursor.advance(&model.etcd) }, is_current)
            };
            if !events.is_empty() {
                return Some((events.iter().map(|event| format!("{event}\n")).collect(), (server, cursor)));
            }
            if cursor.has_expired || !is_current {
                return None;
            }
            changed.await;
        };
        let time = Duration::from_secs(request.parameter("timeoutSeconds").parse().unwrap_or(1800));
        futures::stream::unfold((self.clone(), cursor), next).take_until(tokio::time::sleep(time)).boxed()
    }
}
