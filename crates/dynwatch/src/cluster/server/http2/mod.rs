//! Requests over HTTP/2, with kube's TLS settings and authentication.
//!
//! The `pool` spreads requests over a few connections. Each `connection` has a task that dials, moves its data and
//! pings.
//!
//! It uses `h2`, which hyper is built on. hyper's client cannot send a ping, and does not tell when the server's settings have
//! come. So requests would go out before the limit on streams is known, and a watch past that limit would wait unseen. A write
//! on a connection that the server has closed unread could not be told from one that it may have carried out.

mod connection;
mod pool;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use connection::{Connection, DialPhase, Dialer, hung_up};
use h2::{Reason, RecvStream, client::SendRequest};
use http::{Request, Response, header};
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use pool::{Pool, Seat};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use super::{
    Fault,
    wire::{Line, Traffic, broken},
};
use crate::base::{clock, tasks::Tasks};

/// For a request that the server has not read: it came after a GOAWAY, or its connection was closed before use.
const TRIES: usize = 8;

/// kube's layers, which give a request its full URL, its credentials and the configured headers. It comes back as the
/// body of the answer.
type Signer = BoxCloneSyncService<Request<Body>, Response<Request<Body>>, BoxError>;

pub(super) struct Http2 {
    signer: Signer,
    dialer: Dialer,
    pool: Mutex<Pool<Connection>>,
    is_declined: AtomicBool,
}

impl Http2 {
    /// `None` for settings that only kube's client can follow.
    pub fn new(config: &Config, tasks: &Arc<Tasks>) -> Result<Option<Self>, kube::Error> {
        let is_for_http1 =
            |name| [header::HOST, header::CONNECTION, header::UPGRADE, header::TE].contains(name);
        if config.cluster_url.scheme_str() != Some("https")
            || config.proxy_url.is_some()
            // Its refresh token may be good only once, and kube's client has a copy of its own.
            || config.auth_info.auth_provider.is_some()
            || config.headers.iter().any(|(name, _)| is_for_http1(name))
        {
            return Ok(None);
        }
        let signer = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(|request| std::future::ready(Ok::<_, BoxError>(Response::new(request))));
        Ok(Some(Self {
            signer: Signer::new(signer),
            dialer: Dialer::new(config, tasks.clone())?,
            pool: Pool::new().into(),
            is_declined: false.into(),
        }))
    }

    /// Whether the server has been found not to speak HTTP/2.
    pub fn is_declined(&self) -> bool {
        self.is_declined.load(Relaxed)
    }

    pub fn move_on(&self, traffic: Traffic) {
        self.pool.lock().move_on(traffic, clock::now());
    }

    /// `None` if the server does not speak HTTP/2. `line` is set as soon as the request has a connection.
    pub async fn send(
        &self,
        request: &Request<Bytes>,
        traffic: Traffic,
        line: &mut Line,
    ) -> Result<Option<Response<Incoming>>, Fault> {
        let mut retries = 1..TRIES;
        loop {
            let head = self.sign(request).await?;
            let Some((seat, sender)) = self.take_seat(traffic, line, &mut retries).await? else {
                return Ok(None);
            };
            match exchange(sender, head, request.body()).await {
                Ok(response) => return Ok(Some(response.map(|stream| Incoming { stream, seat }))),
                Err((error, was_read)) => {
                    if !was_read || !error.is_reset() {
                        line.give_up();
                    }
                    if was_read || retries.next().is_none() {
                        return Err(seat.explain(error));
                    }
                }
            }
        }
    }

    async fn sign(&self, request: &Request<Bytes>) -> Result<Request<()>, Fault> {
        let mut head = request.clone().map(|_| Body::empty());
        if !request.body().is_empty() {
            head.headers_mut().insert(header::CONTENT_LENGTH, request.body().len().into());
        }
        let signed = self.signer.clone().oneshot(head).await;
        let failed = |error: BoxError| error.downcast().map_or_else(kube::Error::Service, |error| *error);
        Ok(signed.map_err(failed).map_err(broken)?.into_body().map(drop))
    }

    /// Waits for a connection with room for one more stream.
    async fn take_seat(
        &self,
        traffic: Traffic,
        line: &mut Line,
        retries: &mut Range<usize>,
    ) -> Result<Option<(Seat<Connection>, SendRequest<Bytes>)>, Fault> {
        loop {
            let seat = self.pool.lock().take(traffic, clock::now(), || self.dialer.dial(traffic));
            *line = Line::Shared(seat.is_given_up.clone());
            match seat.dialed().await {
                DialPhase::Open { sender, streams } => {
                    // Seats are given out before the server has told how many it allows.
                    if let Some(seat) = self.pool.lock().confirm(seat, streams) {
                        return Ok(Some((seat, sender)));
                    }
                }
                DialPhase::Declined => {
                    self.is_declined.store(true, Relaxed);
                    return Ok(None);
                }
                DialPhase::HungUp if retries.next().is_some() => {}
                DialPhase::HungUp => return Err(hung_up()),
                DialPhase::Closed(why) => return Err(broken(kube::Error::Service(why.into()))),
                DialPhase::Dialing => {}
            }
        }
    }
}

/// An error comes with whether the server may have read the request.
async fn exchange(
    mut sender: SendRequest<Bytes>,
    head: Request<()>,
    body: &Bytes,
) -> Result<Response<RecvStream>, (h2::Error, bool)> {
    let (response, mut upload) =
        sender.send_request(head, body.is_empty()).map_err(|error| (error, false))?;
    if !body.is_empty() {
        // If this fails, the response tells why, or is the server's refusal.
        let _ = upload.send_data(body.clone(), true);
    }
    drop(upload);
    response.await.map_err(|error| {
        let expected = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
        let is_turned_away = error.is_remote() && error.reason() == Some(expected);
        (error, !is_turned_away)
    })
}

/// The body of an answer. It keeps its connection open.
pub(super) struct Incoming {
    stream: RecvStream,
    seat: Seat<Connection>,
}

impl Incoming {
    pub async fn chunk(&mut self) -> Option<Result<Bytes, Fault>> {
        let chunk = self.stream.data().await?.and_then(|chunk| {
            self.stream.flow_control().release_capacity(chunk.len())?;
            Ok(chunk)
        });
        Some(chunk.map_err(|error| self.seat.explain(error)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn settings_that_http2_would_ignore_leave_it_off() {
        let is_on = |edit: fn(&mut Config)| {
            let mut config = Config::new(http::Uri::from_static("https://127.0.0.1:0"));
            config.root_cert = Some(Vec::new());
            edit(&mut config);
            Http2::new(&config, &Tasks::new().into()).unwrap().is_some()
        };
        assert!(is_on(|_| {}));
        assert!(!is_on(|config| config.proxy_url = Some(http::Uri::from_static("http://127.0.0.1:0"))));
        assert!(!is_on(|config| config.headers.push((header::HOST, 0.into()))));
        assert!(!is_on(|config| config.auth_info.auth_provider = Some(Default::default())));
    }
}
