//! Follows the Deployment.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{
    Shared, generation,
    replica::Pod,
    rollout::{Goal, Standing, Step},
    services::Services,
};
use crate::{Result, manifest::text};

const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    shared: Arc<Shared>,
    services: Services,
    replicas: JoinSet<()>,
}

impl Driver {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, services: Services::default(), replicas: JoinSet::new() }
    }

    pub async fn run(mut self) {
        let mut client = None;
        loop {
            let stepping = async {
                let client = match &client {
                    Some(client) => client,
                    None => client.insert(self.shared.cluster.impatient_client()?),
                };
                self.step(client).await
            };
            let obstacle = stepping.await.err();
            let line = obstacle.as_ref().map(ToString::to_string);
            let before = std::mem::replace(&mut *self.shared.obstacle.lock(), obstacle);
            if let Some(why) = line.filter(|why| before.is_none_or(|before| before.to_string() != *why)) {
                tracing::warn!("cannot follow the Deployment: {why}");
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn step(&mut self, client: &Client) -> Result<()> {
        let shared = self.shared.clone();
        let [namespace, name] = ["namespace", "name"].map(|field| text(&shared.manifest["metadata"][field]));
        let api = Api::<Deployment>::namespaced(client.clone(), namespace);
        let stored = api.get_opt(name).await?.filter(|stored| stored.metadata.deletion_timestamp.is_none());
        let deployment = json!(stored);
        let goal = Goal::of(&deployment["spec"]);

        let pods = Vec::from_iter(shared.pods.lock().iter().filter(|pod| !pod.has_ended()).cloned());
        let standings = Vec::from_iter(pods.iter().map(|pod| pod.standing(&deployment)));
        let step = goal.next(&standings);
        match step {
            Step::Start => {
                let pod = Arc::new(Pod::new(&shared, client, &deployment));
                shared.pods.lock().push(pod.clone());
                self.replicas.spawn(pod.run());
            }
            Step::Stop(position) => pods[position].stop(),
            Step::Wait | Step::Complete => {}
        }
        let routed = self.services.route(client, namespace, &pods).await;
        let is_complete = step == Step::Complete && stored.is_some() && routed.is_ok();
        let status = status(&deployment, &goal, &standings, is_complete);
        if stored.is_some() && deployment["status"] != status {
            api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await?;
        }
        *shared.complete.lock() = is_complete.then(|| generation(&deployment));
        routed
    }
}

/// Enough for `helm --wait` and `kubectl rollout status`.
fn status(deployment: &Value, goal: &Goal, pods: &[Standing], is_complete: bool) -> Value {
    let count =
        |counts: fn(&Standing) -> bool| pods.iter().filter(|pod| !pod.is_stopping && counts(pod)).count();
    let ready = count(|pod| pod.is_ready);
    let mut status = deployment["status"].clone();
    status["observedGeneration"] = deployment["metadata"]["generation"].clone();
    status["conditions"] = json!([
        {"type": "Available", "status": if ready >= goal.replicas { "True" } else { "False" }},
        {"type": "Progressing", "status": "True", "reason": if is_complete { "NewReplicaSetAvailable" } else { "ReplicaSetUpdated" }},
    ]);
    for (field, number) in [
        ("replicas", count(|_| true)),
        ("updatedReplicas", count(|pod| pod.is_current)),
        ("readyReplicas", ready),
        ("availableReplicas", ready),
    ] {
        // The server leaves a zero out.
        if status[field].as_u64().unwrap_or_default() != number as u64 {
            status[field] = number.into();
        }
    }
    status
}
