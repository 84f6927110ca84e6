//! Both sides of a proxied HTTP/2 connection. They end together, so that one connection stays with one server.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{Request, Response};
use hyper::{client::conn::http2::SendRequest, server::conn::http2::Builder};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::{Client, Config, client::ConfigExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OnceCell,
};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};
use tokio_util::sync::CancellationToken;
use tower::{BoxError, ServiceBuilder};

use crate::relay::{Body, received};

pub(crate) const ALPN: &str = "h2";
/// As kube-apiserver allows.
const STREAMS: u32 = 100;

/// Serves one connection until it ends, or `ended` is cancelled. A handler's error drops it, as a dead server would.
pub(crate) async fn serve<F: Future<Output = io::Result<Response<Body>>> + Send>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    ended: &CancellationToken,
    handle: impl Fn(Request<Bytes>) -> F + Clone + Send + 'static,
) {
    let service = hyper::service::service_fn(|request| {
        let (handle, ended) = (handle.clone(), ended.clone());
        async move {
            let request = received(request).await?;
            handle(request).await.inspect_err(|_| ended.cancel())
        }
    });
    let mut server = Builder::new(TokioExecutor::new());
    let serving = server.max_concurrent_streams(STREAMS).serve_connection(TokioIo::new(connection), service);
    ended.run_until_cancelled(serving).await;
}

/// A client with a single connection, which its first request opens. `ended` is cancelled when that ends.
pub(crate) fn upstream(config: Config, ended: CancellationToken) -> kube::Result<Client> {
    let layers = ServiceBuilder::new().layer(config.base_uri_layer()).layer(config.extra_headers_layer()?);
    let shared = Arc::new((config, ended, OnceCell::new()));
    let send = move |request| {
        let shared = shared.clone();
        async move {
            let (config, ended, sender) = &*shared;
            let mut sender = sender.get_or_try_init(|| connect(config, ended.clone())).await?.clone();
            Ok::<_, BoxError>(sender.send_request(request).await?)
        }
    };
    Ok(Client::new(layers.service_fn(send), "default"))
}

async fn connect(
    config: &Config,
    ended: CancellationToken,
) -> Result<SendRequest<kube::client::Body>, BoxError> {
    let (url, mut tls) = (&config.cluster_url, config.rustls_client_config()?);
    tls.alpn_protocols = vec![ALPN.into()];
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let tcp = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await?;
    tcp.set_nodelay(true)?;
    let name = ServerName::try_from(config.tls_server_name.as_deref().unwrap_or(host).to_owned())?;
    let stream = TlsConnector::from(Arc::new(tls)).connect(name, tcp).await?;
    let mut options = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    // Room for all streams, so that a stalled one holds up no other.
    options.initial_stream_window_size(1 << 20).initial_connection_window_size(STREAMS << 20);
    let (sender, connection) = options.handshake(TokioIo::new(stream)).await?;
    tokio::spawn(async move {
        let _ends_the_other_side = ended.drop_guard();
        connection.await
    });
    Ok(sender)
}
