//! A loopback proxy in front of the API server that counts requests and injects faults.

mod in_process;

use std::{
    io,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::{Client, Config};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Result,
    connection::Access,
    error::Doing,
    http2,
    relay::{self, Body},
};

/// A request that reached a [`Proxy`].
#[derive(Clone, Debug)]
pub struct Request {
    method: http::Method,
    uri: http::Uri,
    received: Instant,
    connection: usize,
    open: Weak<()>,
}

impl Request {
    /// The HTTP method, in capitals.
    pub fn method(&self) -> &str {
        self.method.as_str()
    }

    /// The URL's path.
    pub fn path(&self) -> &str {
        self.uri.path()
    }

    /// A query parameter, as it was sent.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Whether it asks for a watch.
    pub fn is_watch(&self) -> bool {
        matches!(self.parameter("watch"), Some("true" | "1"))
    }

    /// Whether it is anything but a GET.
    pub fn is_write(&self) -> bool {
        self.method != http::Method::GET
    }

    /// Whether the answer is still being sent.
    pub fn is_open(&self) -> bool {
        self.open.strong_count() > 0
    }

    /// When it arrived.
    pub fn received(&self) -> Instant {
        self.received
    }

    /// Which connection it came on. They are numbered from 0, as they were accepted.
    pub fn connection(&self) -> usize {
        self.connection
    }
}

/// What a [`Proxy`] does to chosen requests.
#[derive(Clone, Debug)]
pub struct Fault(Effect);

#[derive(Clone, Debug)]
enum Effect {
    Answer { code: u16, body: Bytes, retry_after: Option<u32> },
    Stall,
    Delay(Duration),
}

impl Fault {
    /// Answers with a Kubernetes `Status` of this code and message.
    pub fn status(code: u16, message: &str) -> Self {
        let status = serde_json::json!({
            "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": message,
        });
        Self::body(code, status.to_string())
    }

    /// Answers with exactly these bytes.
    pub fn body(code: u16, body: impl Into<Vec<u8>>) -> Self {
        Self(Effect::Answer { code, body: body.into().into(), retry_after: None })
    }

    /// Answers 429 with a `Retry-After` header.
    pub fn throttle(seconds: u32) -> Self {
        Self(Effect::Answer { code: 429, body: "too many requests".into(), retry_after: Some(seconds) })
    }

    /// Holds requests, and further data of open answers, until the fault is lifted.
    pub fn stall() -> Self {
        Self(Effect::Stall)
    }

    /// Delays each piece of an answer, open watches included.
    pub fn delay(by: Duration) -> Self {
        Self(Effect::Delay(by))
    }
}

/// Keeps a [`Fault`] in force until it is dropped.
#[derive(Debug)]
#[must_use = "the fault is lifted when this is dropped"]
pub struct FaultGuard {
    _lift: DropGuard,
}

struct Rule {
    applies: Box<dyn Fn(&Request) -> bool + Send>,
    effect: Effect,
    lifted: CancellationToken,
}

#[derive(Default)]
struct Shared {
    rules: Vec<Rule>,
    requests: Vec<Request>,
    /// These two act on the connections accepted since they last fired.
    cut: CancellationToken,
    silence: CancellationToken,
    alive: Arc<()>,
}

type State = Arc<Mutex<Shared>>;
/// Takes a request that no fault has answered to the server.
pub(crate) type Forward =
    Arc<dyn Fn(Client, http::Request<Bytes>) -> BoxFuture<'static, io::Result<Response<Body>>> + Send + Sync>;

fn passing_on() -> Forward {
    Arc::new(|client, request| relay::pass_on(client, request).boxed())
}

/// A proxy on loopback, or [around a client](Self::around). It passes on each caller's own credentials, and stops when dropped.
///
/// ```no_run
/// # use dynwatch_testkit::{Fault, Proxy, eventually};
/// # async fn test(cluster: dynwatch_testkit::Cluster) -> dynwatch_testkit::Result<()> {
/// let proxy = Proxy::start(cluster.config()).await?;
/// // Run your operator with `proxy.config()`.
/// let outage = proxy.inject(Fault::status(503, "down"), |request| request.is_write());
/// eventually("a retry", || async { proxy.count(|request| request.is_write()) >= 2 }).await?;
/// drop(outage);
/// # Ok(()) }
/// ```
pub struct Proxy {
    access: Access,
    state: State,
    _stop: DropGuard,
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Proxy({:?})", self.access)
    }
}

impl Proxy {
    /// Starts a proxy, on the current runtime, to the server that `config` names. It speaks plain HTTP/1.1.
    ///
    /// # Errors
    /// [`Error::Setup`](crate::Error::Setup) if it cannot listen; [`Error::Api`](crate::Error::Api) if kube
    /// cannot use `config`.
    pub async fn start(config: Config) -> Result<Self> {
        Self::listen(config, passing_on(), None).await
    }

    /// Like [`Self::start`], with TLS and HTTP/2, which is how a manager reaches a real server. A client that does not
    /// ask for HTTP/2 gets HTTP/1.1. The server behind it must speak HTTP/2 too.
    ///
    /// # Errors
    /// As [`Self::start`].
    pub async fn start_http2(config: Config) -> Result<Self> {
        Self::listen(config, passing_on(), Some(relay::acceptor(&[http2::ALPN, "http/1.1"])?)).await
    }

    /// It is reached in the same way as `upstream`.
    pub(crate) async fn start_with(upstream: Access, forward: Forward) -> Result<Self> {
        match upstream {
            Access::Config(config) => Self::listen(*config, forward, None).await,
            Access::Client(client) => Ok(Self::around_with(client, forward)),
        }
    }

    async fn listen(
        mut config: Config,
        forward: Forward,
        tls: Option<(TlsAcceptor, Vec<u8>)>,
    ) -> Result<Self> {
        let mut anonymous = config.clone();
        anonymous.auth_info = Default::default();
        relay::upstream(anonymous.clone())?;
        let listener = TcpListener::bind("127.0.0.1:0").await.doing("listen")?;
        let (scheme, (acceptor, certificate)) = (if tls.is_some() { "https" } else { "http" }, tls.unzip());
        config.cluster_url =
            format!("{scheme}://{}", listener.local_addr().doing("listen")?).parse().doing("listen")?;
        if let Some(certificate) = certificate {
            (config.root_cert, config.root_cert_file, config.tls_server_name) =
                (Some(vec![certificate]), None, None);
        }

        let (state, stop) = (State::default(), CancellationToken::new());
        let (shared, stopped) = (state.clone(), stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            for number in 0.. {
                let Ok((stream, _)) = listener.accept().await else { return };
                let connection = Connection { number, forward: forward.clone(), state: shared.clone() };
                let serving = connection.serve(stream, acceptor.clone(), anonymous.clone());
                tokio::spawn(stopped.clone().run_until_cancelled_owned(serving));
            }
        }));
        Ok(Self { access: config.into(), state, _stop: stop.drop_guard() })
    }

    /// The settings that the proxy was started with, pointed at the proxy.
    ///
    /// # Panics
    /// For a proxy [around a client](Self::around), which has no address.
    #[track_caller]
    pub fn config(&self) -> Config {
        self.access().config()
    }

    /// A client whose requests go through the proxy.
    ///
    /// # Errors
    /// [`Error::Api`](crate::Error::Api) if kube cannot build it.
    pub fn client(&self) -> Result<Client> {
        self.access().try_into()
    }

    pub(crate) fn access(&self) -> Access {
        self.access.clone()
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// How many requests so far match.
    pub fn count(&self, matches: impl Fn(&Request) -> bool) -> usize {
        self.state.lock().requests.iter().filter(|request| matches(request)).count()
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        Arc::strong_count(&self.state.lock().alive) - 1
    }

    /// Applies `fault` to matching requests. Where several faults match, the newest wins.
    pub fn inject(&self, fault: Fault, applies: impl Fn(&Request) -> bool + Send + 'static) -> FaultGuard {
        let lifted = CancellationToken::new();
        let mut state = self.state.lock();
        state.rules.retain(|rule| !rule.lifted.is_cancelled());
        state.rules.push(Rule { applies: Box::new(applies), effect: fault.0, lifted: lifted.clone() });
        FaultGuard { _lift: lifted.drop_guard() }
    }

    /// Closes every open connection. New ones are accepted.
    pub fn cut(&self) {
        std::mem::take(&mut self.state.lock().cut).cancel();
    }

    /// Makes every open connection silent for good without closing it, like a firewall that has lost its
    /// state. New ones are accepted.
    pub fn black_hole(&self) {
        std::mem::take(&mut self.state.lock().silence).cancel();
    }
}

#[derive(Clone)]
struct Connection {
    number: usize,
    forward: Forward,
    state: State,
}

impl Connection {
    async fn serve(self, mut stream: TcpStream, acceptor: Option<TlsAcceptor>, upstream: Config) {
        let (cut, silence, _alive) = {
            let state = self.state.lock();
            (state.cut.clone(), state.silence.clone(), state.alive.clone())
        };
        let _ = stream.set_nodelay(true);
        let serving = async {
            if silence.run_until_cancelled(self.relay(&mut stream, acceptor, upstream)).await.is_none() {
                let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            }
        };
        cut.run_until_cancelled(serving).await;
    }

    /// With a client of its own, so that behind a balancer one connection stays with one server.
    async fn relay(
        self,
        stream: &mut TcpStream,
        acceptor: Option<TlsAcceptor>,
        upstream: Config,
    ) -> Result<()> {
        let through = |client: Client| move |request| handle(request, client.clone(), self.clone());
        let Some(acceptor) = acceptor else {
            relay::serve(stream, through(relay::upstream(upstream)?)).await;
            return Ok(());
        };
        let (tls, ended) = (acceptor.accept(stream).await.doing("accept")?, CancellationToken::new());
        match tls.get_ref().1.alpn_protocol() == Some(http2::ALPN.as_bytes()) {
            true => http2::serve(tls, &ended, through(http2::upstream(upstream, ended.clone())?)).await,
            false => relay::serve(tls, through(relay::upstream(upstream)?)).await,
        }
        Ok(())
    }
}

fn effect_on(request: &Request, state: &State) -> Option<(Effect, CancellationToken)> {
    let state = state.lock();
    let rule =
        state.rules.iter().rev().find(|rule| !rule.lifted.is_cancelled() && (rule.applies)(request))?;
    Some((rule.effect.clone(), rule.lifted.clone()))
}

async fn handle(
    request: http::Request<Bytes>,
    client: Client,
    connection: Connection,
) -> io::Result<Response<Body>> {
    let Connection { number, forward, state } = &connection;
    let open = Arc::new(());
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let seen =
        Request { method, uri, received: Instant::now(), connection: *number, open: Arc::downgrade(&open) };
    state.lock().requests.push(seen.clone());
    match effect_on(&seen, state) {
        Some((Effect::Answer { code, body, retry_after }, _)) => {
            let mut response = relay::whole(StatusCode::from_u16(code).map_err(io::Error::other)?, body);
            response.headers_mut().extend(retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
            return Ok(response);
        }
        Some((Effect::Stall, lifted)) => lifted.cancelled().await,
        Some((Effect::Delay(_), _)) | None => {}
    }
    let state = state.clone();
    Ok(forward(client, request).await?.map(|body| {
        relay::streamed(body.into_data_stream().then(move |chunk| {
            let (effect, _open) = (effect_on(&seen, &state), &open);
            async move {
                match effect {
                    Some((Effect::Stall, lifted)) => lifted.cancelled().await,
                    Some((Effect::Delay(by), lifted)) => {
                        drop(tokio::time::timeout(by, lifted.cancelled()).await)
                    }
                    Some((Effect::Answer { .. }, _)) | None => {}
                }
                chunk
            }
        }))
    }))
}
