//! An aggregated API server: a kind that is served with no CRD in its group, as Routes are on OpenShift.
//!
//! It keeps its objects in a CRD of another group and renames the group in passing, so watches,
//! selectors and apply behave as the real server's do.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::Client;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Cluster, Crd, Result,
    cluster::free_port,
    error::Doing,
    manifest::text,
    quiet::get_text,
    relay::{self, Body},
    webhooks::loopback_service,
    within,
};

/// An APIService and its backend on loopback, behind an ExternalName Service.
///
/// The backend authenticates nobody. It stops when this is dropped; the APIService stays.
#[derive(Debug)]
pub struct AggregatedApi {
    cluster: Cluster,
    names: Arc<Names>,
    port: u16,
    running: Option<(DropGuard, TaskTracker)>,
}

#[derive(Debug)]
struct Names {
    group: String,
    backing_group: String,
    version: String,
}

impl Cluster {
    /// Serves the kind that `crd` describes, in its stored version, as an aggregated API, and waits
    /// until it answers.
    ///
    /// # Errors
    /// As [`Self::install`].
    pub async fn aggregate(&self, crd: &Crd) -> Result<AggregatedApi> {
        let mut backing = crd.0.clone();
        let group = text(&backing["spec"]["group"]).to_owned();
        let version = text(&backing["spec"]["versions"][0]["name"]).to_owned();
        let backing_group = format!("{}.aggregated.test", group.replace('.', "-"));
        backing["metadata"]["name"] =
            format!("{}.{backing_group}", text(&backing["spec"]["names"]["plural"])).into();
        backing["spec"]["group"] = backing_group.as_str().into();
        self.install(&backing).await?;

        let names = Arc::new(Names { group, backing_group, version });
        let mut api = AggregatedApi { cluster: self.clone(), names, port: free_port()?, running: None };
        api.listen().await?;
        self.apply(&loopback_service("default", &format!("aggregated-{}", api.port))).await?;
        self.apply(&api.api_service()).await?;
        api.start().await?;
        Ok(api)
    }
}

impl AggregatedApi {
    /// The APIService's manifest. Delete it to take the kind out of the cluster, and apply it to bring
    /// the kind back.
    pub fn api_service(&self) -> Value {
        let Names { group, version, .. } = &*self.names;
        json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": format!("{version}.{group}")},
            "spec": {
                "group": group,
                "version": version,
                "groupPriorityMinimum": 1000,
                "versionPriority": 10,
                "insecureSkipTLSVerify": true,
                "service": {"namespace": "default", "name": format!("aggregated-{}", self.port), "port": self.port},
            },
        })
    }

    /// Takes the backend down. Its objects are kept.
    pub async fn stop(&mut self) {
        if let Some((stop, tasks)) = self.running.take() {
            drop(stop);
            tasks.close();
            tasks.wait().await;
        }
    }

    /// Brings the backend up, unless it runs, and waits until the API server passes requests to it.
    ///
    /// # Errors
    /// [`Error::TimedOut`](crate::Error::TimedOut) if that does not happen.
    pub async fn start(&mut self) -> Result<()> {
        if self.running.is_none() {
            self.listen().await?;
        }
        let client = self.cluster.impatient_client()?;
        let path = format!("/apis/{}/{}", self.names.group, self.names.version);
        within(Duration::from_secs(120), &path, || async { get_text(&client, &path).await.is_ok() }).await
    }

    async fn listen(&mut self) -> Result<()> {
        let listener = TcpListener::bind(("127.0.0.1", self.port)).await.doing("listen")?;
        let (acceptor, client) = (relay::acceptor(&[])?.0, relay::upstream(self.cluster.config())?);
        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (names, stopped, spawner) = (self.names.clone(), stop.clone(), tasks.clone());
        tasks.spawn(stop.clone().run_until_cancelled_owned(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, client, names) = (acceptor.accept(stream), client.clone(), names.clone());
                spawner.spawn(stopped.clone().run_until_cancelled_owned(async move {
                    if let Ok(stream) = handshake.await {
                        relay::serve(stream, |request| handle(request, &client, names.clone())).await;
                    }
                }));
            }
        }));
        self.running = Some((stop.drop_guard(), tasks));
        Ok(())
    }
}

async fn handle(request: Request<Bytes>, client: &Client, names: Arc<Names>) -> io::Result<Response<Body>> {
    let Names { group, backing_group, version } = &*names;
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let Some(rest) = target.strip_prefix(&format!("/apis/{group}/{version}")) else {
        return Ok(relay::whole(StatusCode::NOT_FOUND, "404 page not found".into()));
    };
    let mut inner =
        Request::builder().method(request.method()).uri(format!("/apis/{backing_group}/{version}{rest}"));
    if let Some(content_type) = request.headers().get(header::CONTENT_TYPE) {
        inner = inner.header(header::CONTENT_TYPE, content_type);
    }
    let body = String::from_utf8_lossy(request.body())
        .replace(&format!("\"{group}/{version}\""), &format!("\"{backing_group}/{version}\""));
    Ok(relay::forward(client, inner.body(body.into()).map_err(io::Error::other)?).await?.map(|body| {
        let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        relay::streamed(FramedRead::new(bytes, LinesCodec::new()).map(move |line| {
            Ok((line.map_err(io::Error::other)?.replace(&names.backing_group, &names.group) + "\n").into())
        }))
    }))
}
