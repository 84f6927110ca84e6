//! Stands in for the Deployment controller, the kubelet and a Service's proxy, for one Deployment.
//!
//! The `driver` takes each step of a `rollout`, and keeps the `services` pointed at the ready replicas. Each `replica` is a
//! task that runs a `process` of its `image`, with the Pod's `environment`, `volumes` and `token`, and calls its `actions`.

mod actions;
mod driver;
mod environment;
mod image;
mod process;
mod replica;
mod rollout;
mod services;
mod token;
mod volumes;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use dynwatch_model::items;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use self::{driver::Driver, replica::Pod};
pub use self::{image::Image, replica::Replica};
use crate::{Cluster, Error, Result, within};

/// A rolling update stops the replicas in turn, and each may take its grace period.
const PATIENCE: Duration = Duration::from_secs(180);

/// A Deployment whose replicas run as processes on loopback; see [`Cluster::run_deployment`]. Dropping it kills them,
/// and leaves their Pods and the status as they are.
#[must_use = "the replicas are killed when this is dropped"]
pub struct RunningDeployment {
    shared: Arc<Shared>,
    _driver: AbortOnDropHandle<()>,
}

struct Shared {
    cluster: Cluster,
    /// It only names the Deployment.
    manifest: Value,
    images: BTreeMap<String, Image>,
    /// All that there have been, oldest first.
    pods: Mutex<Vec<Arc<Pod>>>,
    /// The generation that is rolled out, with its Deployment's UID.
    complete: Mutex<Option<Value>>,
    /// Why the driver's last step has failed.
    obstacle: Mutex<Option<Error>>,
}

fn generation(deployment: &Value) -> Value {
    json!([deployment["metadata"]["uid"], deployment["metadata"]["generation"]])
}

fn unsupported(what: impl fmt::Display) -> Error {
    Error::Manifest(format!("the test kit cannot play {what}"))
}

impl Cluster {
    /// Runs the Pods of a Deployment as a cluster would, each as a process with a loopback address of its own. `images`
    /// says what stands for each image that it will name. The Deployment need not exist yet. It runs on the current runtime.
    ///
    /// It follows the Deployment through rolling updates to its deletion, and writes its status. Each replica gets its
    /// container's command, environment and mounted files, and a token that lasts ten minutes and is renewed. It is
    /// probed, restarted when it ends or is not live, and stopped with `preStop`, SIGTERM and the grace period. Services
    /// that select the ready ones lead to them. Do not also run the controller manager's `deployment` controller.
    ///
    /// ```no_run
    /// # use dynwatch_testkit::Image;
    /// # async fn test(cluster: dynwatch_testkit::Cluster, binary: &str) -> dynwatch_testkit::Result<()> {
    /// // Install your chart or manifests, with the image `my-operator:1`.
    /// let operator = cluster.run_deployment("operators", "my-operator", [("my-operator:1", Image::binary(binary))]);
    /// for replica in operator.rolled_out().await? {
    ///     println!("{}", replica.log());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    /// Outside a tokio runtime.
    ///
    #[doc = include_str!("../../reference/deployment.md")]
    pub fn run_deployment<'a>(
        &self,
        namespace: &str,
        name: &str,
        images: impl IntoIterator<Item = (&'a str, Image)>,
    ) -> RunningDeployment {
        let metadata = json!({"namespace": namespace, "name": name});
        let shared = Arc::new(Shared {
            cluster: self.clone(),
            manifest: json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}),
            images: images.into_iter().map(|(name, image)| (name.into(), image)).collect(),
            pods: Mutex::default(),
            complete: Mutex::default(),
            obstacle: Mutex::default(),
        });
        let driver = tokio::spawn(Driver::new(shared.clone()).run());
        RunningDeployment { shared, _driver: AbortOnDropHandle::new(driver) }
    }
}

impl RunningDeployment {
    /// Every replica that there has been, oldest first.
    pub fn replicas(&self) -> Vec<Replica> {
        self.shared.pods.lock().iter().map(|pod| pod.replica()).collect()
    }

    /// Waits until the Deployment, as it is now, has all its replicas ready and no others left. Gives them.
    ///
    /// # Errors
    /// [`Error::Manifest`] at once for an image that was not given, a Pod that the kit cannot play or the server refuses, or a
    /// Service's port that takes a privilege.
    /// [`Error::TimedOut`] after three minutes, with what holds each replica up and the end of its log.
    pub async fn rolled_out(&self) -> Result<Vec<Replica>> {
        let outcome = Mutex::new(None);
        self.wait("the roll-out", || async {
            let stored = self.shared.cluster.get(&self.shared.manifest).await.ok().flatten();
            // Typed, as the Pods have their template. That drops the `creationTimestamp: null` of servers before 1.34.
            let stored = stored.and_then(|stored| {
                serde_json::from_value::<k8s_openapi::api::apps::v1::Deployment>(stored).ok()
            });
            *outcome.lock() = stored.and_then(|stored| self.outcome(&serde_json::json!(stored)));
            outcome.lock().is_some()
        })
        .await?;
        outcome.into_inner().transpose()?;
        Ok(self.running().iter().map(|pod| pod.replica()).collect())
    }

    /// `None` while the roll-out goes on.
    fn outcome(&self, deployment: &Value) -> Option<Result<()>> {
        let of_services = match &*self.shared.obstacle.lock() {
            Some(Error::Manifest(why)) => Some(why.clone()),
            _ => None,
        };
        let of_pods = self
            .running()
            .iter()
            .filter(|pod| pod.standing(deployment).is_current)
            .find_map(|pod| pod.refusal());
        let is_complete = *self.shared.complete.lock() == Some(generation(deployment));
        of_pods.or(of_services).map(|why| Err(Error::Manifest(why))).or(is_complete.then_some(Ok(())))
    }

    /// Waits until no replica is left, as after an uninstall.
    ///
    /// # Errors
    /// [`Error::TimedOut`] after three minutes.
    pub async fn stopped(&self) -> Result<()> {
        self.wait("the last replica's end", || async { self.running().is_empty() }).await
    }

    /// Puts a new token into each replica's file, and revokes the old ones. Waits until the server refuses those.
    ///
    /// # Errors
    /// [`Error::Api`] if no token is issued; [`Error::TimedOut`] if an old one is still accepted after a minute.
    pub async fn replace_tokens(&self) -> Result<()> {
        let pods = self.running();
        futures::future::try_join_all(pods.iter().map(|pod| pod.token.replace_and_revoke())).await.map(drop)
    }

    fn running(&self) -> Vec<Arc<Pod>> {
        self.shared.pods.lock().iter().filter(|pod| !pod.has_ended()).cloned().collect()
    }

    async fn wait<F: Future<Output = bool>>(&self, what: &str, check: impl FnMut() -> F) -> Result<()> {
        within(PATIENCE, what, check).await.map_err(|_| {
            let mut lines = vec![format!("{what} of {}", self.shared.manifest["metadata"])];
            lines.extend(self.shared.obstacle.lock().as_ref().map(Error::to_string));
            lines.extend(self.running().iter().map(|pod| pod.describe()));
            Error::TimedOut(lines.join("\n"))
        })
    }
}

impl fmt::Debug for RunningDeployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RunningDeployment({})", self.shared.manifest["metadata"])
    }
}
