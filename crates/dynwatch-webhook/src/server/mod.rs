//! The HTTPS server. `router` answers a request, and `body` bounds what is read for it.
//!
//! It speaks HTTP/1.1, which API servers use for webhooks behind a Service in any case.

mod body;
mod router;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use dynwatch::__private::{Berth, Host, accept};
use http::{HeaderValue, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

pub(crate) use self::router::Router;
use crate::certificates::Identity;

/// An API server runs at most 600 requests at once by default, and each may take a connection.
const MAX_CONNECTIONS: usize = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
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
        let service = hyper::service::service_fn(|request| async {
            let mut response = self.router.answer(request, is_trusted, &berth).await;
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
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME).max_buf_size(MAX_HEAD_BYTES);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        match stop.run_until_cancelled(connection.as_mut()).await {
            Some(Err(why)) if why.is_parse() => self.dropped(why),
            Some(_) => {}
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}
