//! The client that users are given. It is counted, its writes need the Lease, and its refusals hide values.
//!
//! It streams, and can be upgraded, so it takes those layers of the sender and not its transport.

use std::sync::Arc;

use http::{Method, Request, Response, header};
use kube::{Client, client::Body, core::Status};

use super::{Scope, sender::Layers};
use crate::{
    Error,
    base::{skips::Skipped, tasks::Tasks},
    cluster::{Cluster, Credentials, without_credentials},
    values::hiding::{Private, without_quoted_values},
};

/// What is posted to these is a question, and is not stored.
const REVIEWS: [&str; 2] = ["/apis/authentication.k8s.io/", "/apis/authorization.k8s.io/"];

struct UsersSender {
    credentials: Arc<Credentials>,
    layers: Layers,
    tasks: Arc<Tasks>,
}

pub(crate) fn users_client(cluster: &Cluster, layers: &Layers) -> Client {
    let credentials = cluster.credentials.clone();
    let layers = layers.for_cluster(&cluster.transport);
    let tasks = cluster.registry.tasks.clone();
    let inner = credentials.client();
    let expiry = inner.valid_until().filter(|_| !credentials.are_renewed() && cluster.passport().is_none());
    let sender = Arc::new(UsersSender { credentials, layers, tasks });
    let service = tower::service_fn(move |request| sender.clone().exchange(request));
    Client::new(service, inner.default_namespace()).with_valid_until(expiry)
}

/// Like `client`, but while the pass of `scope` runs, its writes also need the object to be in this shard.
pub(crate) fn tethered(client: &Client, scope: &Scope) -> Client {
    let Some(tether) = scope.sender.tether.clone() else { return client.clone() };
    let inner = client.clone();
    let skips = scope.skips().clone();
    let service = tower::service_fn(move |request: Request<Body>| {
        let doing = || format!("{} {}", request.method(), request.uri().path());
        let checked = if is_write(&request) { tether.check(&skips, doing) } else { Ok(()) };
        let inner = inner.clone();
        async move {
            checked.map_err(|error| kube::Error::Service(error.into()))?;
            inner.send(request).await
        }
    });
    Client::new(service, client.default_namespace()).with_valid_until(*client.valid_until())
}

/// `exec` and port-forwards begin as a GET.
fn is_write<B>(request: &Request<B>) -> bool {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD | Method::OPTIONS)
        || REVIEWS.iter().any(|group| request.uri().path().starts_with(group));
    !is_read || request.headers().contains_key(header::UPGRADE)
}

impl UsersSender {
    async fn exchange(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        self.layers.client_use.mark();
        let transport = &self.layers.transport;
        if let Some(passport) = &transport.passport {
            passport.check().map_err(|why| kube::Error::Service(why.into()))?;
            if is_write(&request) {
                passport.confirm_through(&self.credentials.client()).await.map_err(without_credentials)?;
            }
        }
        if !is_write(&request) {
            return self.send(request).await;
        }
        let method = request.method().clone();
        let path = request.uri().path().to_owned();
        let body = request.body().try_clone();
        // Until the manager runs, the program is setting up, and there is no Lease to have lost.
        let response = match self.tasks.is_running() || self.tasks.is_stopped() {
            true => self.layers.authority.while_open(self.send(request)).await,
            false => Some(self.send(request).await),
        };
        let Some(response) = response.transpose()? else {
            let line = || format!("refusing {method} {path} through the client: {}", Error::not_leader());
            self.tasks.skips.note(Skipped::Write, 1, line);
            return Err(kube::Error::Service(Error::not_leader().into()));
        };
        if response.status().as_u16() < 400 {
            return Ok(response);
        }
        let sent = body.unwrap_or_else(Body::empty).collect_bytes().await?;
        hide_values(response, &Private::of_write(&path, &serde_json::from_slice(&sent).unwrap_or_default()))
            .await
    }

    async fn send(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let mut counted = self.layers.transport.metrics.begin(&request);
        let response = self.credentials.client().send(request).await.map_err(without_credentials)?;
        counted.code = Some(response.status());
        if response.status() == 401 {
            self.layers.transport.unauthenticated.notify_one();
        }
        Ok(response)
    }
}

/// kube's error prints the whole status, and a pass that returns it has it logged.
async fn hide_values(response: Response<Body>, private: &Private) -> kube::Result<Response<Body>> {
    let (mut head, body) = response.into_parts();
    let body = body.collect_bytes().await?;
    let Some(mut status) = serde_json::from_slice::<Status>(&body).ok().filter(Status::is_failure) else {
        return Ok(Response::from_parts(head, body.into()));
    };
    status.message = private.hide_in(&without_quoted_values(&status));
    for cause in status.details.iter_mut().flat_map(|details| &mut details.causes) {
        let first_line = Status::failure(cause.message.lines().next().unwrap_or_default(), "");
        cause.message = private.hide_in(&without_quoted_values(&first_line));
    }
    head.headers.remove(header::CONTENT_LENGTH);
    let mut status = serde_json::json!(status);
    status["apiVersion"] = "v1".into();
    status["kind"] = "Status".into();
    Ok(Response::from_parts(head, status.to_string().into_bytes().into()))
}
