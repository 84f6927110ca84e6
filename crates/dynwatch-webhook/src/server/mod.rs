//! The HTTPS server. `router` answers a request, `body` bounds what is read for it, and `memory` what all
//! requests take together.
//!
//! It speaks HTTP/1.1, which API servers use for webhooks behind a Service in any case.

mod body;
mod memory;
mod router;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use dynwatch::__private::{Berth, Host, accept};
use http::{HeaderValue, header};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::OwnedSemaphorePermit,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) use self::{
    memory::{DEFAULT_MEMORY, RequestMemory},
    router::Router,
};
use crate::certificates::Identity;

/// An API server runs at most 200 writes at once by default, and each may take a connection. One can hold 64 KiB.
const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// For a caller to take an answer that is larger than that.
const WRITING_TIME: Duration = Duration::from_secs(30);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// API servers close an idle connection after 90 s. If we were first, we could cut off a request as it is sent.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// For the requests under way at shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Server {
    pub host: Host,
    pub listener: TcpListener,
    pub identity: Arc<Identity>,
    pub router: Router,
}

/// An answer that holds its request's share of the memory until it has been sent.
struct Outgoing {
    text: String,
    _held: Option<OwnedSemaphorePermit>,
    _sent: DropGuard,
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

/// Cancels `stalled` if the caller is too slow to take it.
fn outgoing(text: String, held: Option<OwnedSemaphorePermit>, stalled: &CancellationToken) -> Bytes {
    if text.len() <= MAX_HEAD_BYTES {
        return text.into();
    }
    let (sent, stalled) = (CancellationToken::new(), stalled.clone());
    tokio::spawn(sent.clone().run_until_cancelled_owned(async move {
        tokio::time::sleep(WRITING_TIME).await;
        stalled.cancel();
    }));
    Bytes::from_owner(Outgoing { text, _held: held, _sent: sent.drop_guard() })
}

impl Server {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        let mut connections = JoinSet::new();
        let accepting = async {
            // Early callers wait in the backlog.
            self.identity.shown().await;
            let serve = |stream, _, berth| self.clone().serve(stream, berth, stop.clone());
            accept(&self.listener, MAX_CONNECTIONS, &mut connections, |why| self.dropped(why), serve).await;
        };
        stop.run_until_cancelled(accepting).await;
        let drained = async { while connections.join_next().await.is_some() {} };
        if tokio::time::timeout(DRAIN_TIME, drained).await.is_err() {
            self.dropped(format_args!("its request has outlasted the shutdown by {DRAIN_TIME:?}"));
        }
    }

    fn dropped(&self, why: impl std::fmt::Display) {
        self.host.skipped(format!("dropped a connection to the webhooks: {why}"));
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, berth: Arc<Berth>, stop: CancellationToken) {
        let Some(config) = self.identity.config.borrow().clone() else { return };
        let _ = stream.set_nodelay(true);
        let handshake =
            tokio::time::timeout(HANDSHAKE_TIME, TlsAcceptor::from(config.clone()).accept(stream));
        let stream = match stop.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => stream,
            // A probe of the port, or a connection that the API server turned out not to need.
            Some(Ok(Err(why))) if why.kind() == std::io::ErrorKind::UnexpectedEof => return,
            Some(Ok(Err(why))) => return self.dropped(format_args!("its handshake failed: {why}")),
            Some(Err(_)) => return self.dropped(format_args!("its handshake took {HANDSHAKE_TIME:?}")),
            None => return,
        };
        let is_trusted = !self.identity.asks_clients() || stream.get_ref().1.peer_certificates().is_some();
        let stalled = CancellationToken::new();
        let service = hyper::service::service_fn(|request| async {
            let (response, held) = self.router.answer(request, is_trusted, &berth).await;
            let mut response = response.map(|text| Full::new(outgoing(text, held, &stalled)));
            let is_current =
                self.identity.config.borrow().as_ref().is_some_and(|now| Arc::ptr_eq(now, &config));
            // A new certificate should be seen to work long before the old one expires. And if we closed an idle
            // connection at shutdown, we could cut off a request as it is sent.
            if !is_current || self.host.is_leaving() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        // Without `writev`, hyper would copy an answer out of its share of the memory.
        http.writev(true)
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIME)
            .max_buf_size(MAX_HEAD_BYTES);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        match stop.run_until_cancelled(stalled.run_until_cancelled(connection.as_mut())).await {
            Some(Some(Err(why))) if why.is_parse() => self.dropped(why),
            Some(Some(_)) => {}
            Some(None) => self.dropped(format_args!("it has not taken its answer in {WRITING_TIME:?}")),
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}
