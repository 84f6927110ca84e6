//! How a request travels: over HTTP/2 where that can be had, and else through kube's client.

use std::{
    net::SocketAddr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::future::Either;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::connect::HttpInfo;
use kube::{Client, Config, client::AuthError};
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use super::Fault;
#[cfg(feature = "rustls-tls")]
use super::http2::{Http2, Incoming};
use crate::{base::tasks::Tasks, values::error::with_causes};

/// Over HTTP/2, each has connections of its own, so that a long list holds up no event and no Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    Watch,
    List,
    Lease,
    Other,
}

/// The connection that a request has gone on. Two are equal if they are the same connection.
#[derive(Clone)]
pub(super) enum Line {
    /// By our end of it. A client without TCP connections of its own counts as having one.
    Exclusive(Option<SocketAddr>),
    /// True once it is to take no more requests.
    #[cfg_attr(not(feature = "rustls-tls"), expect(dead_code, reason = "only HTTP/2 shares connections"))]
    Shared(Arc<AtomicBool>),
}

impl Line {
    /// Later requests go on another connection, and so behind a balancer perhaps to another server. Over HTTP/1.1,
    /// dropping a request has that effect.
    pub fn give_up(&self) {
        if let Self::Shared(is_given_up) = self {
            is_given_up.store(true, Relaxed);
        }
    }
}

impl PartialEq for Line {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exclusive(a), Self::Exclusive(b)) => a == b,
            (Self::Shared(a), Self::Shared(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

pub(super) enum Body {
    Kube(kube::client::Body),
    #[cfg(feature = "rustls-tls")]
    Http2(Incoming),
}

impl Body {
    /// Safe to cancel.
    pub async fn chunk(&mut self) -> Option<Result<Bytes, Fault>> {
        match self {
            Self::Kube(body) => {
                Some(body.frame().await?.map(|frame| frame.into_data().unwrap_or_default()).map_err(broken))
            }
            #[cfg(feature = "rustls-tls")]
            Self::Http2(body) => body.chunk().await,
        }
    }
}

pub(crate) struct Wire {
    pub client: Client,
    #[cfg(feature = "rustls-tls")]
    http2: Option<Http2>,
}

impl From<Client> for Wire {
    fn from(client: Client) -> Self {
        Self {
            client,
            #[cfg(feature = "rustls-tls")]
            http2: None,
        }
    }
}

impl Wire {
    #[cfg_attr(not(feature = "rustls-tls"), expect(unused_variables, reason = "only HTTP/2 has tasks"))]
    pub fn new(mut config: Config, tasks: &Arc<Tasks>) -> Result<Self, kube::Error> {
        // kube's retries would hide a 429, 503 or 504 for minutes.
        config.default_retry = false;
        Ok(Self {
            // First, because it may install the provider of cryptography.
            client: Client::try_from(config.clone()).map_err(without_credentials)?,
            #[cfg(feature = "rustls-tls")]
            http2: Http2::new(&config, tasks).map_err(without_credentials)?,
        })
    }

    #[cfg_attr(
        not(feature = "rustls-tls"),
        expect(unused_variables, reason = "only HTTP/2 tells traffic apart")
    )]
    pub(super) fn move_on(&self, traffic: Traffic) {
        #[cfg(feature = "rustls-tls")]
        self.http2.iter().for_each(|http2| http2.move_on(traffic));
    }

    /// `line` is set as soon as it is known.
    #[cfg_attr(
        not(feature = "rustls-tls"),
        expect(unused_variables, reason = "only HTTP/2 tells traffic apart")
    )]
    pub(super) async fn send(
        &self,
        request: Request<Bytes>,
        traffic: Traffic,
        line: &mut Line,
    ) -> Result<Response<Body>, Fault> {
        #[cfg(feature = "rustls-tls")]
        if let Some(http2) = self.http2.as_ref().filter(|http2| !http2.is_declined())
            && let Some(response) = http2.send(&request, traffic, line).await?
        {
            return Ok(response.map(Body::Http2));
        }
        let response = self.client.send(request.map(Into::into)).await.map_err(broken)?;
        *line = Line::Exclusive(response.extensions().get::<HttpInfo>().map(HttpInfo::local_addr));
        Ok(response.map(Body::Kube))
    }
}

/// kube logs an error for every failed attempt. We log each change of state instead, so its lines are muted.
pub(super) fn quietly<F: Future>(request: F) -> impl Future<Output = F::Output> {
    // Not `Dispatch::none()`, which tracing does not register: a log line that is first reached under that one is
    // cached as unwanted, for the whole process.
    static MUTED: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    // A program without a subscriber gets all lines through `log`, and setting any would end that for good.
    if tracing::dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        Either::Left(request)
    } else {
        Either::Right(request.with_subscriber(MUTED.clone()))
    }
}

/// kube's errors quote what an exec plugin has printed. This also makes each failure of authentication an `Auth`.
pub(crate) fn without_credentials(error: kube::Error) -> kube::Error {
    let error = match error {
        kube::Error::Auth(error) => error,
        kube::Error::Service(error) => match error.downcast() {
            Ok(error) => *error,
            Err(error) => return kube::Error::Service(error),
        },
        error => return error,
    };
    kube::Error::Auth(match error {
        AuthError::AuthExecRun { cmd, out } => AuthError::AuthExec(format!(
            "{cmd} ended with {}: {}",
            out.status,
            String::from_utf8_lossy(&out.stderr)
        )),
        AuthError::AuthExecParse(_) => {
            AuthError::AuthExec("what the plugin has printed is no ExecCredential".into())
        }
        error => error,
    })
}

pub(super) fn broken(error: kube::Error) -> Fault {
    let error = without_credentials(error);
    Fault::Broken(crate::base::text::one_line(&with_causes(&error)), Some(error.into()))
}
