//! The HTTP endpoints.

use std::{
    convert::Infallible,
    io,
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::{Core, Manager, NotReady};

const MAX_CONNECTIONS: usize = 256;
/// Each connection serves one request, so a slow client cannot hold a place for longer.
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const TASK: &str = "the HTTP server";
const TEXT: &str = "text/plain; charset=utf-8";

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
    ///
    /// Nobody is authenticated, so keep the port inside the cluster.
    ///
    /// # Errors
    /// If the address cannot be bound.
    pub fn serve(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, core) = (listener.local_addr()?, self.core().clone());
        self.core().runtime.registry.tasks.spawn(TASK, async move {
            match tokio::net::TcpListener::from_std(listener) {
                Ok(listener) => supervise(&listener, &core).await,
                Err(error) => tracing::error!("cannot serve on {address}: {error}"),
            }
        });
        Ok(address)
    }
}

async fn supervise(listener: &tokio::net::TcpListener, core: &Core) {
    let mut restarts = core.runtime.registry.tasks.panics.restarts(TASK);
    while restarts.panicked(accept(listener, core)).await {
        restarts.pause().await;
    }
}

async fn accept(listener: &tokio::net::TcpListener, core: &Core) {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = connections.next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    let service = hyper::service::service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(core, &request))));
                    let mut server = hyper::server::conn::http1::Builder::new();
                    let serving = server.timer(TokioTimer::new()).keep_alive(false).serve_connection(TokioIo::new(stream), service);
                    connections.push(tokio::time::timeout(CONNECTION_TIME, serving));
                }
                // Out of file descriptors, most likely, which trying at once would not mend.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

fn answer<B>(core: &Core, request: &Request<B>) -> Response<String> {
    let probe = |check: Result<(), NotReady>| match check {
        Ok(()) => (StatusCode::OK, TEXT, "ok\n".into()),
        Err(reasons) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reasons}\n")),
    };
    let (status, content_type, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
        }
        "/healthz" => probe(core.check_health()),
        "/readyz" => probe(core.check_ready()),
        "/metrics" => (StatusCode::OK, prometheus::TEXT_FORMAT, core.metrics()),
        "/debug/watches" => {
            (StatusCode::OK, "application/json", format!("{:#}\n", serde_json::json!(core.watch_statuses())))
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz, /metrics or /debug/watches\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
