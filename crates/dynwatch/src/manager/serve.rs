//! The HTTP endpoints.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinSet,
};

use super::{core::Core, history_page, watch_status::Audience};
use crate::{
    Manager, NotReady,
    base::{accept::accept, skips::Skipped},
    values::error::Result,
};

/// Past this, the oldest connection is closed.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Each connection serves one request, so a slow client cannot hold a place for longer.
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const TASK: &str = "the HTTP server";
/// The content type of plain text.
pub const TEXT: &str = "text/plain; charset=utf-8";
pub(super) const JSON: &str = "application/json";

/// With its content type.
pub type HttpPage = (StatusCode, &'static str, String);

impl Manager {
    /// Listens on `address` now, and serves plain HTTP there while the manager runs. Gives the address, which
    /// tells the port if 0 was asked for. It needs the `server` feature.
    ///
    /// | Path | Answer |
    /// |---|---|
    /// | `/healthz` | 200, or 503 with the reasons from [`Self::check_health`] |
    /// | `/readyz` | 200, or 503 with the reasons from [`Self::check_ready`] |
    /// | `/metrics` | [`Self::metrics`] |
    /// | `/debug/watches` | [`Self::watch_statuses`] as JSON |
    /// | `/debug/history` | 404, unless [`Self::serve_history`] has turned it on |
    ///
    /// Nobody is authenticated, so no page names a tenant's object, except to the callers of [`Self::serve_history`]. A
    /// connection gets one request of up to 16 KiB, and 10 s. With 64 open, a new one closes the oldest.
    ///
    /// ```
    /// # fn serve(manager: &dynwatch::Manager) -> Result<(), Box<dyn std::error::Error>> {
    /// manager.serve("0.0.0.0:8080".parse()?)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the address cannot be bound.
    pub fn serve(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, core) = (listener.local_addr()?, self.core().clone());
        self.core().runtime.tasks.spawn(TASK, async move {
            match tokio::net::TcpListener::from_std(listener) {
                Ok(listener) => supervise(&listener, &core).await,
                Err(error) => tracing::error!("cannot serve on {address}: {error}"),
            }
        });
        Ok(address)
    }
}

async fn supervise(listener: &tokio::net::TcpListener, core: &Arc<Core>) {
    let tasks = &core.runtime.tasks;
    let dropped = |why: &dyn std::fmt::Display| {
        tasks.skips.note(Skipped::Connection, 1, || format!("dropped a connection to the HTTP port: {why}"));
    };
    let serve = |stream, caller: SocketAddr, _| serve_one(stream, caller.ip(), core.clone());
    let mut restarts = tasks.panics.restarts(TASK);
    while restarts.panicked(accept(listener, MAX_CONNECTIONS, &mut JoinSet::new(), dropped, serve)).await {
        restarts.pause().await;
    }
}

async fn serve_one(stream: tokio::net::TcpStream, caller: IpAddr, core: Arc<Core>) {
    serve_one_request(stream, |request| std::future::ready(answer(&core, &request, caller))).await;
}

/// Answers one request of a bounded size, in a bounded time.
pub async fn serve_one_request<F: Future<Output = HttpPage>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Request<()>) -> F,
) {
    let service = hyper::service::service_fn(|request| {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let answering = is_read.then(|| answer(request.map(drop)));
        async {
            let (status, content_type, body) = match answering {
                Some(answering) => answering.await,
                None => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into()),
            };
            let mut response = Response::new(body);
            *response.status_mut() = status;
            response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
            Ok::<_, Infallible>(response)
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let _ =
        tokio::time::timeout(CONNECTION_TIME, server.serve_connection(TokioIo::new(stream), service)).await;
}

fn answer(core: &Core, request: &Request<()>, caller: IpAddr) -> HttpPage {
    let probe = |check: Result<(), NotReady>| match check {
        Ok(()) => (StatusCode::OK, TEXT, "ok\n".into()),
        Err(reasons) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reasons}\n")),
    };
    let is_trusted = core.history_callers.lock().as_ref().is_some_and(|callers| callers.include(caller));
    let audience = if is_trusted { Audience::Trusted } else { Audience::Anyone };
    match request.uri().path() {
        "/healthz" => probe(core.check_health()),
        "/readyz" => probe(core.check_ready(audience)),
        _ if core.has_moved_pages.load(Relaxed) => (
            StatusCode::NOT_FOUND,
            TEXT,
            "this port has /healthz and /readyz; the rest is on the port for metrics\n".into(),
        ),
        _ => page(core, request.uri(), audience),
    }
}

/// Any but the probes.
pub(super) fn page(core: &Core, uri: &Uri, audience: Audience) -> HttpPage {
    match uri.path() {
        "/metrics" => (StatusCode::OK, prometheus::TEXT_FORMAT, core.metrics()),
        "/debug/watches" => {
            (StatusCode::OK, JSON, format!("{:#}\n", serde_json::json!(core.watch_statuses(audience))))
        }
        "/debug/history" => history_page::page(core, uri.query().unwrap_or_default(), audience),
        _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz, /metrics or /debug/watches\n".into()),
    }
}
