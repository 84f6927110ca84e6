//! What a test cluster lacks: the bucket service, a kubelet and a volume provisioner.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use http::{Method, Response};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use tokio::{net::TcpListener, task::JoinSet};

use crate::support::*;

#[derive(Default)]
pub struct BucketState {
    /// The tags, by ID.
    pub buckets: BTreeMap<String, String>,
    pub made: usize,
    pub is_down: bool,
    /// A bucket is made, and the answer is an error.
    pub loses_answers: bool,
}

impl BucketState {
    fn answer(&mut self, method: &Method, value: &str) -> (u16, String) {
        let found = match *method {
            _ if self.is_down => return (503, String::new()),
            Method::POST => {
                let id = format!("bucket-{:x}", fastrand::u64(..));
                self.buckets.insert(id.clone(), value.into());
                self.made += 1;
                if self.loses_answers {
                    self.is_down = true;
                    return (504, String::new());
                }
                Some(id)
            }
            Method::DELETE => self.buckets.remove(value),
            _ => self.buckets.iter().find(|(_, tag)| *tag == value).map(|(id, _)| id.clone()),
        };
        found.map_or((404, String::new()), |text| (200, text))
    }
}

pub struct Fakes {
    pub buckets_url: String,
    pub buckets: Arc<Mutex<BucketState>>,
    _tasks: JoinSet<()>,
}

impl Fakes {
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let (listener, buckets) = (TcpListener::bind("127.0.0.1:0").await?, Arc::default());
        let (buckets_url, mut tasks) = (format!("http://{}", listener.local_addr()?), JoinSet::new());
        tasks.spawn(serve_buckets(listener, Arc::clone(&buckets)));
        let client = cluster.client()?;
        tasks.spawn(async move {
            loop {
                // It fails for an object that has just gone.
                let _ = play_node(&client).await;
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        Ok(Self { buckets_url, buckets, _tasks: tasks })
    }
}

async fn serve_buckets(listener: TcpListener, state: Arc<Mutex<BucketState>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            let value = request.uri().query().and_then(|query| query.split('=').nth(1)).unwrap_or_default();
            let (code, text) = state.lock().answer(request.method(), value);
            std::future::ready(Ok::<_, Infallible>(Response::builder().status(code).body(text).unwrap()))
        });
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
        );
    }
}

/// Binds each claim, starts each server, and lets each Job's Pod succeed.
async fn play_node(client: &kube::Client) -> Result<()> {
    let (all, params) = (Default::default(), PatchParams::default());
    let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
    for claim in claims.list(&all).await?.iter().filter(|claim| json!(claim)["status"]["phase"] == "Pending")
    {
        claims
            .patch_status(&claim.name_any(), &params, &Patch::Merge(json!({"status": {"phase": "Bound"}})))
            .await?;
    }
    let pods = Api::<Pod>::default_namespaced(client.clone());
    for pod in pods.list(&all).await?.iter().filter(|pod| json!(pod)["status"]["phase"] == "Pending") {
        let status = match pod.labels().contains_key("job-name") {
            true => json!({"phase": "Succeeded"}),
            false => {
                let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": pod.creation_timestamp()});
                json!({"phase": "Running", "conditions": [ready]})
            }
        };
        pods.patch_status(&pod.name_any(), &params, &Patch::Merge(json!({"status": status}))).await?;
    }
    Ok(())
}
