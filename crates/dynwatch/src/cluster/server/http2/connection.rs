//! One HTTP/2 connection: dialing it, moving its data, and noticing its death.

use std::{
    error::Error,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, client::SendRequest};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::{Config, client::ConfigExt};
use tokio_rustls::{
    TlsConnector,
    rustls::{client::Resumption, pki_types::ServerName},
};
use tokio_util::sync::DropGuard;
use tower::{BoxError, ServiceExt};

use super::pool::{MOST_STREAMS, Pooled};
use crate::{
    base::{latest::Latest, tasks::Tasks},
    cluster::server::{
        Fault,
        wire::{Traffic, broken, quietly},
    },
};

const TASK: &str = "a connection";
/// The pause between pings, and the time that each has. A dead connection is closed within twice this.
const PING: Duration = Duration::from_secs(15);
const ALPN: &[u8] = b"h2";

#[derive(Clone)]
pub(super) enum DialPhase {
    Dialing,
    /// With the server's limit on streams.
    Open {
        sender: SendRequest<Bytes>,
        streams: usize,
    },
    /// The server does not speak HTTP/2.
    Declined,
    /// The server has closed it in good order: after a GOAWAY, or when it is too busy to read our settings in time.
    HungUp,
    Closed(Arc<dyn Error + Send + Sync>),
}

pub(super) fn hung_up() -> Fault {
    broken(kube::Error::Service("the server has closed the connection".into()))
}

/// It is closed when dropped.
pub(super) struct Connection {
    pub is_given_up: Arc<AtomicBool>,
    phase: Latest<DialPhase>,
    _task: DropGuard,
}

impl Pooled for Connection {
    fn takes_requests(&self) -> bool {
        !self.is_given_up.load(Relaxed)
    }
}

impl Connection {
    pub async fn dialed(&self) -> DialPhase {
        self.phase.follow().wait_for(|phase| !matches!(phase, DialPhase::Dialing)).await;
        self.phase.read().clone()
    }

    /// Once a connection is closed, all that its streams can tell is "broken pipe".
    pub fn explain(&self, error: h2::Error) -> Fault {
        broken(kube::Error::Service(match &*self.phase.read() {
            DialPhase::HungUp if error.is_io() => return hung_up(),
            DialPhase::Closed(why) if error.is_io() => why.clone().into(),
            _ => error.into(),
        }))
    }
}

#[derive(Clone)]
pub(super) struct Dialer {
    url: http::Uri,
    tcp: HttpConnector,
    tls: TlsConnector,
    name: ServerName<'static>,
    tasks: Arc<Tasks>,
    has_logged: Arc<AtomicBool>,
}

impl Dialer {
    pub fn new(config: &Config, tasks: Arc<Tasks>) -> Result<Self, kube::Error> {
        let (mut tcp, mut tls) = (HttpConnector::new(), config.rustls_client_config()?);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(config.connect_timeout);
        // Connections last for hours, and the cache of sessions would take 15 KB for each cluster.
        tls.resumption = Resumption::disabled();
        tls.alpn_protocols = vec![ALPN.into(), "http/1.1".into()];
        let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(config.tls_server_name.as_deref().unwrap_or(host).to_owned())
            .map_err(|error| kube::Error::Service(error.into()))?;
        Ok(Self {
            url: config.cluster_url.clone(),
            tcp,
            tls: Arc::new(tls).into(),
            name,
            tasks,
            has_logged: Arc::default(),
        })
    }

    pub fn dial(&self, traffic: Traffic) -> Connection {
        let (is_given_up, phase) = (Arc::<AtomicBool>::default(), Latest::new(DialPhase::Dialing));
        let (dialer, ending) =
            (self.clone(), Closer { is_given_up: is_given_up.clone(), phase: phase.clone() });
        let task = self.tasks.spawn(TASK, async move {
            if let Err(why) = dialer.run(traffic, &ending).await {
                ending.with(DialPhase::Closed(why.into()));
            }
        });
        Connection { is_given_up, phase, _task: task.drop_guard() }
    }

    async fn run(self, traffic: Traffic, ending: &Closer) -> Result<(), BoxError> {
        let tcp = self.tcp.oneshot(self.url).await?.into_inner();
        let tls = self.tls.connect(self.name, tcp).await?;
        if tls.get_ref().1.alpn_protocol() != Some(ALPN) {
            if !self.has_logged.swap(true, Relaxed) {
                tracing::info!("the API server does not offer HTTP/2, so each watch takes a connection");
            }
            ending.with(DialPhase::Declined);
            return Ok(());
        }
        // How much the server may send ahead of a stream's reader.
        let window = if traffic == Traffic::Watch { 256 << 10 } else { 1 << 20 };
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(window)
            // Enough for all streams, so that one which is not being read holds up no other.
            .initial_connection_window_size(window * MOST_STREAMS as u32)
            .handshake(tls)
            .await?;
        let mut pings = connection.ping_pong().ok_or("cannot send pings")?;
        let mut moving = pin!(quietly(connection));
        let pinging = async {
            // The server's settings come before its first answer.
            ping(&mut pings).await?;
            ending.phase.set(DialPhase::Open { streams: sender.current_max_send_streams(), sender });
            loop {
                tokio::time::sleep(PING).await;
                ping(&mut pings).await?;
            }
        };
        let ended: Result<(), BoxError> = tokio::select! {
            biased;
            moved = &mut moving => moved.map_err(Into::into),
            failed = pinging => failed,
        };
        // Before `moving` is dropped, which fails the streams.
        ending.with(ended.map_or_else(|why| DialPhase::Closed(why.into()), |()| DialPhase::HungUp));
        Ok(())
    }
}

async fn ping(pings: &mut PingPong) -> Result<(), BoxError> {
    let answer = tokio::time::timeout(PING, pings.ping(Ping::opaque())).await;
    answer.map_err(|_| format!("the connection has not answered a ping for {PING:?}"))??;
    Ok(())
}

/// Tells those who wait for a connection of its end, also when its task is cancelled.
struct Closer {
    is_given_up: Arc<AtomicBool>,
    phase: Latest<DialPhase>,
}

impl Closer {
    fn with(&self, phase: DialPhase) {
        self.is_given_up.store(true, Relaxed);
        self.phase.set(phase);
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let is_cancelled = matches!(*self.phase.read(), DialPhase::Dialing | DialPhase::Open { .. });
        if is_cancelled {
            self.with(DialPhase::Closed(BoxError::from("the manager has stopped").into()));
        }
    }
}
