//! What the proxy and the aggregated API share: passing HTTP on to the API server.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use kube::{Client, Config};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{self, crypto::CryptoProvider},
};

use crate::{Result, error::Doing, quiet::quietly};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

#[allow(deprecated, reason = "ring is what kube links by default, and a second provider makes it panic")]
pub(crate) fn crypto() -> Arc<CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}

/// For a server on loopback, with its certificate. `protocols` are offered by ALPN.
pub(crate) fn acceptor(protocols: &[&str]) -> Result<(TlsAcceptor, Vec<u8>)> {
    let make = || {
        let identity = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])?;
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let mut config = rustls::ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        Ok::<_, Box<dyn std::error::Error>>((Arc::new(config).into(), identity.cert.der().to_vec()))
    };
    make().doing("set up TLS")
}

pub(crate) fn upstream(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

pub(crate) fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

pub(crate) fn whole(code: StatusCode, body: Bytes) -> Response<Body> {
    let mut response = Response::new(streamed(futures::stream::iter([Ok(body)])));
    *response.status_mut() = code;
    response
}

/// Sends a request on. Framing headers go both ways, since the body may be rewritten.
pub(crate) async fn forward(
    client: &Client,
    mut request: Request<Bytes>,
) -> io::Result<Response<kube::client::Body>> {
    let framing = [header::HOST, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::ACCEPT_ENCODING];
    for name in &framing {
        request.headers_mut().remove(name);
    }
    let mut response = quietly(client.send(request.map(Into::into))).await.map_err(io::Error::other)?;
    for name in &framing {
        response.headers_mut().remove(name);
    }
    Ok(response)
}

/// [`forward`], with a body that can be served.
pub(crate) async fn pass_on(client: Client, request: Request<Bytes>) -> io::Result<Response<Body>> {
    Ok(forward(&client, request).await?.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

/// Serves one connection. A handler's error drops the connection, as a dead server would.
pub(crate) async fn serve<F: Future<Output = io::Result<Response<Body>>>>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Request<Bytes>) -> F,
) {
    let service = hyper::service::service_fn(|request| async { handle(received(request).await?).await });
    let _ =
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(connection), service).await;
}

/// With its whole body, and as HTTP/1.1 would have it.
pub(crate) async fn received(request: Request<Incoming>) -> io::Result<Request<Bytes>> {
    let (mut head, body) = request.into_parts();
    head.version = http::Version::HTTP_11;
    head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    Ok(Request::from_parts(head, body.collect().await.map_err(io::Error::other)?.to_bytes()))
}
