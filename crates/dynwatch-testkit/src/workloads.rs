//! Plays the part of the controllers and kubelets that a test's cluster lacks.

use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Cluster, Error, Result,
    manifest::{text, to_value},
};

fn condition(type_: &str, reason: &str) -> Value {
    json!({"type": type_, "status": "True", "reason": reason, "lastTransitionTime": time()})
}

fn time() -> String {
    format!("{:.0}", dynwatch_model::now())
}

impl Cluster {
    /// Waits for the object, which the operator may be about to create.
    async fn existing(&self, manifest: &impl Serialize, kinds: &[&str]) -> Result<Value> {
        let manifest = to_value(manifest)?;
        if !kinds.contains(&text(&manifest["kind"])) {
            return Err(Error::Manifest(format!(
                "this takes a {}, and not a {}",
                kinds.join(" or a "),
                manifest["kind"]
            )));
        }
        self.wait_for(&manifest, Value::is_object).await
    }

    /// Gives a Deployment or a StatefulSet the status of a finished roll-out of its present spec. It makes no Pods.
    ///
    /// Like the three calls below, it first waits for the object, and gives what is stored afterwards.
    ///
    /// # Errors
    /// [`Error::Manifest`] for another kind, and as [`Self::wait_for`].
    pub async fn roll_out(&self, workload: &impl Serialize) -> Result<Value> {
        let stored = self.existing(workload, &["Deployment", "StatefulSet"]).await?;
        let (generation, replicas) = (&stored["metadata"]["generation"], &stored["spec"]["replicas"]);
        let mut status = json!({
            "observedGeneration": generation, "replicas": replicas, "updatedReplicas": replicas,
            "readyReplicas": replicas, "availableReplicas": replicas,
        });
        if stored["kind"] == "Deployment" {
            let conditions =
                [("Available", "MinimumReplicasAvailable"), ("Progressing", "NewReplicaSetAvailable")];
            status["conditions"] = conditions.map(|(type_, reason)| condition(type_, reason)).into();
            status["unavailableReplicas"] = Value::Null;
        } else {
            let revision = format!("{}-{generation}", text(&stored["metadata"]["name"]));
            status["currentReplicas"] = replicas.clone();
            status["currentRevision"] = revision.clone().into();
            status["updateRevision"] = revision.into();
        }
        self.patch_status(&stored, status).await
    }

    /// Has a Job succeed.
    ///
    /// # Errors
    /// As [`Self::roll_out`].
    pub async fn finish_job(&self, job: &impl Serialize) -> Result<Value> {
        let stored = self.existing(job, &["Job"]).await?;
        let mut status = ended(&stored, ["SuccessCriteriaMet", "Complete"], "CompletionsReached");
        status["succeeded"] = stored["spec"]["completions"].as_u64().unwrap_or(1).into();
        status["completionTime"] = time().into();
        self.patch_status(&stored, status).await
    }

    /// Has a Job fail for good, as when it has used up its retries.
    ///
    /// # Errors
    /// As [`Self::roll_out`].
    pub async fn fail_job(&self, job: &impl Serialize) -> Result<Value> {
        let stored = self.existing(job, &["Job"]).await?;
        let mut status = ended(&stored, ["FailureTarget", "Failed"], "BackoffLimitExceeded");
        status["failed"] = (stored["spec"]["backoffLimit"].as_u64().unwrap_or(6) + 1).into();
        self.patch_status(&stored, status).await
    }

    /// Binds a PersistentVolumeClaim, with all the capacity that it asks for. It makes no PersistentVolume.
    ///
    /// # Errors
    /// As [`Self::roll_out`].
    pub async fn bind_claim(&self, claim: &impl Serialize) -> Result<Value> {
        let stored = self.existing(claim, &["PersistentVolumeClaim"]).await?;
        let spec = &stored["spec"];
        if spec["volumeName"].is_null() {
            let volume = format!("pvc-{}", text(&stored["metadata"]["uid"]));
            self.patch(&stored, json!({"spec": {"volumeName": volume}})).await?;
        }
        let status = json!({"phase": "Bound", "accessModes": spec["accessModes"], "capacity": spec["resources"]["requests"]});
        self.patch_status(&stored, status).await
    }
}

/// The server wants a condition that announces the end before the one that states it.
fn ended(job: &Value, conditions: [&str; 2], reason: &str) -> Value {
    let started = job["status"]["startTime"].as_str().map_or_else(time, String::from);
    json!({"startTime": started, "active": null, "ready": 0, "conditions": conditions.map(|type_| condition(type_, reason))})
}
