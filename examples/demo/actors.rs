//! Writes what a cluster's controllers, kubelet, router and certificate issuer would.

use anyhow::{Context, Result};
use dynwatch::{Owner, Partial};
use dynwatch_examples::webapp::WebApps;
use dynwatch_testkit::Cluster;
use serde_json::{Value, json};

use crate::{APP, NAMESPACE};

fn holds(type_: &str, reason: &str) -> Value {
    json!({"type": type_, "status": "True", "reason": reason})
}

async fn create(cluster: &Cluster, owner: &Value, manifest: Value) -> Result<Value> {
    let mut child = Partial::new(manifest);
    Owner::new(owner)?.control(&mut child)?;
    Ok(cluster.apply(&child).await?)
}

pub async fn play(cluster: &Cluster, operator: &WebApps) -> Result<()> {
    let deployment =
        serde_json::to_value(&*operator.deployments.get(NAMESPACE, APP)?.context("no Deployment")?)?;
    let (spec, template) = (&deployment["spec"], &deployment["spec"]["template"]);
    let metadata = |name| json!({"namespace": NAMESPACE, "name": format!("{APP}-{name}"), "labels": template["metadata"]["labels"]});
    let replica_set = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata("1"),
        "spec": {"selector": spec["selector"], "template": template},
    });
    let replica_set = create(cluster, &deployment, replica_set).await?;
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata("1-a"), "spec": template["spec"]});
    let pod = create(cluster, &replica_set, pod).await?;

    cluster
        .patch_status(&pod, json!({"phase": "Running", "conditions": [holds("Ready", "Running")]}))
        .await?;
    let counts = json!({"observedGeneration": 1, "replicas": 1, "readyReplicas": 1, "availableReplicas": 1});
    let (mut of_replica_set, mut of_deployment) = (counts.clone(), counts);
    of_replica_set["fullyLabeledReplicas"] = 1.into();
    of_deployment["updatedReplicas"] = 1.into();
    of_deployment["conditions"] = json!([
        holds("Available", "MinimumReplicasAvailable"),
        holds("Progressing", "NewReplicaSetAvailable")
    ]);
    cluster.patch_status(&replica_set, of_replica_set).await?;
    cluster.patch_status(&deployment, of_deployment).await?;

    let route = operator.routes.get(NAMESPACE, APP)?.context("no Route")?;
    let admission = json!({"routerName": "default", "conditions": [holds("Admitted", "Admitted")]});
    cluster.patch_status(&*route, json!({"ingress": [admission]})).await?;
    let certificate = operator.certificates.get(NAMESPACE, APP)?.context("no Certificate")?;
    cluster.patch_status(&*certificate, json!({"conditions": [holds("Ready", "Issued")]})).await?;
    Ok(())
}
