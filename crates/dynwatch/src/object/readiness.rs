//! Whether an object is running, by the rules of kstatus, made stricter where those would mislead.

use std::fmt;

use k8s_openapi::jiff::SignedDuration;
use serde::Serialize;
use serde_json::Value;

use crate::{
    base::{clock, text::one_line},
    object::group_of,
};

/// The scheduler gets this long before an unschedulable Pod counts as failed.
const SCHEDULING_GRACE: SignedDuration = SignedDuration::from_secs(15);

/// Whether one object is doing its job. The text says why not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// It is running, or has nothing to run.
    Ready,
    /// It is not there yet.
    Progressing(String),
    /// It will not get there without help.
    Failed(String),
    /// It is being deleted.
    Terminating,
    /// It cannot be judged.
    Unknown(String),
}

use Readiness::{Failed, Progressing, Ready};

impl Readiness {
    /// Judges a typed object, a `DynamicObject` or JSON by the built-in rules.
    ///
    /// These are kstatus's, except that none of these is ready: a failed Pod, a running Job, a Route
    /// that no router has admitted, a cert-manager object or Gateway without its condition, and an
    /// object whose `Ready` condition is about an earlier generation.
    pub fn of(object: &impl Serialize) -> Self {
        serde_json::to_value(object)
            .map_or_else(|_| Self::Unknown("it is not JSON".into()), |object| judge(&object))
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ready => f.write_str("ready"),
            Progressing(why) => write!(f, "progressing: {}", one_line(why)),
            Failed(why) => write!(f, "failed: {}", one_line(why)),
            Self::Terminating => f.write_str("terminating"),
            Self::Unknown(why) => write!(f, "unknown: {}", one_line(why)),
        }
    }
}

/// These are ready by existing, so their metadata is enough to judge them.
pub(crate) fn is_inert(group: &str, kind: &str) -> bool {
    matches!(
        (group, kind),
        ("", "Secret" | "ConfigMap" | "ServiceAccount")
            | ("batch", "CronJob")
            | ("policy", "PodDisruptionBudget")
            | ("rbac.authorization.k8s.io", _)
    )
}

/// A Pod or Job that has failed for good. Its owner keeps it as history.
pub(crate) fn is_history(object: &Value) -> bool {
    match object["kind"].as_str() {
        Some("Pod") => object["status"]["phase"] == "Failed",
        Some("Job") => is(&object["status"], "Failed", "True").is_some(),
        _ => false,
    }
}

pub(crate) fn judge(object: &Value) -> Readiness {
    let (metadata, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
    if !metadata["deletionTimestamp"].is_null() {
        return Readiness::Terminating;
    }
    if is_outdated(status, metadata) {
        return Progressing("its controller has not seen the latest change".into());
    }
    for condition in items(&status["conditions"]).filter(|condition| condition["status"] == "True") {
        match text(&condition["type"]) {
            "Reconciling" => return Progressing(why(condition)),
            "Stalled" => return Failed(why(condition)),
            _ => {}
        }
    }
    let judged = match (group_of(text(&object["apiVersion"])), text(&object["kind"])) {
        (group, kind) if is_inert(group, kind) => Ok(()),
        ("apps" | "extensions", "Deployment") => deployment(spec, status),
        ("apps", "StatefulSet") => stateful_set(spec, status),
        ("apps" | "extensions", "DaemonSet") => daemon_set(metadata, status),
        ("apps" | "extensions", "ReplicaSet") => replica_set(spec, status),
        ("", "Pod") => pod(metadata, status),
        ("batch", "Job") => job(spec, status),
        ("", "PersistentVolumeClaim") => expect(status["phase"] == "Bound", "not bound"),
        ("", "Service") => {
            expect(spec["type"] != "LoadBalancer" || !text(&spec["clusterIP"]).is_empty(), "no cluster IP")
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => crd(status),
        ("route.openshift.io", "Route") => route(status),
        ("cert-manager.io", _) => by_condition(object, "Ready").unwrap_or(expect(false, "not issued yet")),
        ("gateway.networking.k8s.io", "Gateway") => {
            by_condition(object, "Programmed").unwrap_or(expect(false, "not programmed yet"))
        }
        _ => by_condition(object, "Ready").unwrap_or(Ok(())),
    };
    judged.err().unwrap_or(Ready)
}

/// `Err` holds what the object is instead of ready.
type Judged = Result<(), Readiness>;

fn expect(holds: bool, otherwise: &str) -> Judged {
    holds.then_some(()).ok_or_else(|| Progressing(otherwise.into()))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn is<'a>(status: &'a Value, type_: &str, value: &str) -> Option<&'a Value> {
    items(&status["conditions"]).find(|condition| condition["type"] == type_ && condition["status"] == value)
}

fn why(condition: &Value) -> String {
    let said =
        ["message", "reason"].into_iter().map(|field| text(&condition[field])).find(|text| !text.is_empty());
    said.map_or_else(|| format!("{} is {}", text(&condition["type"]), text(&condition["status"])), Into::into)
}

fn is_outdated(observer: &Value, metadata: &Value) -> bool {
    observer["observedGeneration"]
        .as_i64()
        .zip(metadata["generation"].as_i64())
        .is_some_and(|(seen, latest)| seen != latest)
}

fn by_condition(object: &Value, type_: &str) -> Option<Judged> {
    let condition = items(&object["status"]["conditions"]).find(|condition| condition["type"] == type_)?;
    let current =
        expect(!is_outdated(condition, &object["metadata"]), "its controller has not seen the latest change");
    Some(current.and(expect(condition["status"] == "True", &why(condition))))
}

fn at_least(wanted: i64, status: &Value, counters: &[&str]) -> Judged {
    counters.iter().try_for_each(|counter| {
        let have = count(&status[counter]);
        expect(have >= wanted, &format!("{counter} is {have} of {wanted}"))
    })
}

/// Checks the counters against `spec.replicas`, and gives that.
fn replicas(spec: &Value, status: &Value, counters: &[&str]) -> Result<i64, Readiness> {
    let wanted = spec["replicas"].as_i64().unwrap_or(1);
    at_least(wanted, status, counters)?;
    expect(count(&status["replicas"]) <= wanted, "old replicas are still running").map(|()| wanted)
}

fn deployment(spec: &Value, status: &Value) -> Judged {
    let progressing = items(&status["conditions"]).find(|condition| condition["type"] == "Progressing");
    if let Some(condition) = progressing.filter(|condition| condition["reason"] == "ProgressDeadlineExceeded")
    {
        return Err(Failed(why(condition)));
    }
    let wanted = replicas(spec, status, &["replicas", "updatedReplicas"])?;
    at_least(count(&status["updatedReplicas"]), status, &["availableReplicas"])?;
    at_least(wanted, status, &["readyReplicas"])?;
    let has_deadline =
        spec["progressDeadlineSeconds"].as_i64().is_some_and(|seconds| seconds != i64::from(i32::MAX));
    let rolled_out = is(status, "Progressing", "True")
        .is_some_and(|condition| condition["reason"] == "NewReplicaSetAvailable");
    expect(rolled_out || !has_deadline, "the rollout has not finished")?;
    expect(is(status, "Available", "True").is_some(), "not available")
}

fn stateful_set(spec: &Value, status: &Value) -> Judged {
    if spec["updateStrategy"]["type"] == "OnDelete" {
        return Ok(());
    }
    let wanted = replicas(spec, status, &["replicas", "readyReplicas"])?;
    if let Some(partition) = spec["updateStrategy"]["rollingUpdate"]["partition"].as_i64() {
        return at_least(wanted.saturating_sub(partition), status, &["updatedReplicas"]);
    }
    at_least(wanted, status, &["currentReplicas"])?;
    expect(status["currentRevision"] == status["updateRevision"], "the rollout has not finished")
}

fn daemon_set(metadata: &Value, status: &Value) -> Judged {
    let known = [&metadata["generation"], &status["observedGeneration"], &status["desiredNumberScheduled"]];
    expect(known.iter().all(|field| field.is_i64()), "its controller has not seen it")?;
    let counters = ["currentNumberScheduled", "updatedNumberScheduled", "numberAvailable", "numberReady"];
    at_least(count(&status["desiredNumberScheduled"]), status, &counters)
}

fn replica_set(spec: &Value, status: &Value) -> Judged {
    if let Some(condition) = is(status, "ReplicaFailure", "True") {
        return Err(Progressing(why(condition)));
    }
    replicas(spec, status, &["fullyLabeledReplicas", "availableReplicas", "readyReplicas"]).map(drop)
}

fn pod(metadata: &Value, status: &Value) -> Judged {
    let crashing = items(&status["containerStatuses"])
        .find(|container| container["state"]["waiting"]["reason"] == "CrashLoopBackOff");
    let unschedulable =
        is(status, "PodScheduled", "False").filter(|condition| condition["reason"] == "Unschedulable");
    let age = text(&metadata["creationTimestamp"])
        .parse()
        .map(|created| clock::timestamp().duration_since(created));
    match (text(&status["phase"]), crashing, unschedulable) {
        ("Succeeded", ..) => Ok(()),
        ("Running", ..) if is(status, "Ready", "True").is_some() => Ok(()),
        ("Failed", ..) => Err(Failed(status["reason"].as_str().unwrap_or("the Pod has failed").into())),
        ("Running", Some(container), _) => {
            Err(Failed(format!("container {} is in CrashLoopBackOff", text(&container["name"]))))
        }
        ("Running", ..) => expect(false, "not ready"),
        ("Pending", _, Some(condition)) if age.is_ok_and(|age| age >= SCHEDULING_GRACE) => {
            Err(Failed(why(condition)))
        }
        ("Pending" | "", ..) => expect(false, "pending"),
        (phase, ..) => Err(Readiness::Unknown(format!("its phase is {phase}"))),
    }
}

fn job(spec: &Value, status: &Value) -> Judged {
    for condition in items(&status["conditions"]).filter(|condition| condition["status"] == "True") {
        match text(&condition["type"]) {
            "Complete" => return Ok(()),
            "Suspended" if spec["suspend"] == true => return Ok(()),
            "Failed" => return Err(Failed(why(condition))),
            _ => {}
        }
    }
    expect(false, if status["startTime"].is_null() { "not started" } else { "still running" })
}

fn crd(status: &Value) -> Judged {
    for condition in items(&status["conditions"]) {
        match (text(&condition["type"]), text(&condition["status"])) {
            ("Established", "True") => return Ok(()),
            ("Established", "False") if condition["reason"] == "Installing" => {}
            ("NamesAccepted" | "Established", "False") => return Err(Failed(why(condition))),
            _ => {}
        }
    }
    expect(false, "not established")
}

fn route(status: &Value) -> Judged {
    let verdict = |value| items(&status["ingress"]).find_map(|router| is(router, "Admitted", value));
    match (verdict("True"), verdict("False")) {
        (Some(_), _) => Ok(()),
        (None, Some(rejection)) => Err(Failed(why(rejection))),
        (None, None) => expect(false, "not admitted by a router"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn condition(type_: &str, status: &str, reason: &str) -> Value {
        json!({"type": type_, "status": status, "reason": reason})
    }

    #[test]
    fn each_kind_follows_its_rule() {
        let only = |type_, status, reason| json!({"conditions": [condition(type_, status, reason)]});
        let with = |mut status: Value, field: &str, value: Value| {
            status[field] = value;
            status
        };
        let up = json!({
            "observedGeneration": 2, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1, "readyReplicas": 1,
            "currentReplicas": 1, "fullyLabeledReplicas": 1, "conditions": [condition("Available", "True", "")],
        });
        let nodes = json!({
            "observedGeneration": 2, "desiredNumberScheduled": 2, "currentNumberScheduled": 2,
            "updatedNumberScheduled": 2, "numberAvailable": 2, "numberReady": 2,
        });
        let partition = json!({"updateStrategy": {"rollingUpdate": {"partition": 0}}});
        let crashing = json!({"phase": "Running", "containerStatuses": [{"name": "a", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]});
        let none = Value::Null;
        for (kind, spec, status, expected) in [
            ("apps/v1/Deployment", &none, up.clone(), "ready"),
            ("apps/v1/Deployment", &none, none.clone(), "progressing: replicas is 0 of 1"),
            (
                "apps/v1/Deployment",
                &none,
                with(up.clone(), "observedGeneration", json!(1)),
                "progressing: its controller",
            ),
            (
                "apps/v1/Deployment",
                &none,
                with(up.clone(), "replicas", json!(2)),
                "progressing: old replicas",
            ),
            (
                "apps/v1/Deployment",
                &none,
                with(up.clone(), "readyReplicas", json!(0)),
                "progressing: readyReplicas",
            ),
            (
                "apps/v1/Deployment",
                &json!({"progressDeadlineSeconds": 600}),
                up.clone(),
                "progressing: the rollout",
            ),
            ("apps/v1/Deployment", &none, only("Progressing", "False", "ProgressDeadlineExceeded"), "failed"),
            ("apps/v1/StatefulSet", &none, up.clone(), "ready"),
            (
                "apps/v1/StatefulSet",
                &none,
                with(up.clone(), "updateRevision", json!("b")),
                "progressing: the rollout",
            ),
            ("apps/v1/StatefulSet", &partition, with(up.clone(), "updateRevision", json!("b")), "ready"),
            ("apps/v1/StatefulSet", &partition, with(up.clone(), "updatedReplicas", json!(0)), "progressing"),
            ("apps/v1/StatefulSet", &json!({"updateStrategy": {"type": "OnDelete"}}), none.clone(), "ready"),
            ("apps/v1/DaemonSet", &none, nodes.clone(), "ready"),
            (
                "apps/v1/DaemonSet",
                &none,
                with(nodes, "numberReady", json!(1)),
                "progressing: numberReady is 1 of 2",
            ),
            ("apps/v1/DaemonSet", &none, none.clone(), "progressing"),
            ("apps/v1/ReplicaSet", &none, up, "ready"),
            (
                "apps/v1/ReplicaSet",
                &json!({"replicas": 0}),
                only("ReplicaFailure", "True", "Quota"),
                "progressing: Quota",
            ),
            ("v1/Pod", &none, json!({"phase": "Succeeded"}), "ready"),
            ("v1/Pod", &none, json!({"phase": "Failed"}), "failed"),
            ("v1/Pod", &none, with(only("Ready", "True", ""), "phase", json!("Running")), "ready"),
            ("v1/Pod", &none, crashing, "failed: container a"),
            (
                "v1/Pod",
                &none,
                with(only("PodScheduled", "False", "Unschedulable"), "phase", json!("Pending")),
                "failed",
            ),
            ("v1/Pod", &none, json!({"phase": "Pending"}), "progressing"),
            ("v1/Pod", &none, json!({"phase": "Lost"}), "unknown"),
            (
                "batch/v1/Job",
                &none,
                json!({"startTime": "2020-01-01T00:00:00Z"}),
                "progressing: still running",
            ),
            ("batch/v1/Job", &none, only("Complete", "True", ""), "ready"),
            ("batch/v1/Job", &none, only("Failed", "True", "Limit"), "failed: Limit"),
            ("batch/v1/Job", &json!({"suspend": true}), only("Suspended", "True", ""), "ready"),
            ("v1/PersistentVolumeClaim", &none, json!({"phase": "Pending"}), "progressing"),
            ("v1/Service", &json!({"type": "LoadBalancer"}), none.clone(), "progressing"),
            ("v1/Service", &none, none.clone(), "ready"),
            (
                "apiextensions.k8s.io/v1/CustomResourceDefinition",
                &none,
                only("Established", "False", "Installing"),
                "progressing",
            ),
            (
                "apiextensions.k8s.io/v1/CustomResourceDefinition",
                &none,
                only("NamesAccepted", "False", ""),
                "failed",
            ),
            ("route.openshift.io/v1/Route", &none, none.clone(), "progressing: not admitted"),
            (
                "route.openshift.io/v1/Route",
                &none,
                json!({"ingress": [only("Admitted", "False", "Taken")]}),
                "failed: Taken",
            ),
            (
                "route.openshift.io/v1/Route",
                &none,
                json!({"ingress": [only("Admitted", "True", "")]}),
                "ready",
            ),
            ("cert-manager.io/v1/Certificate", &none, none.clone(), "progressing"),
            ("cert-manager.io/v1/Certificate", &none, only("Ready", "True", ""), "ready"),
            ("example.com/v1/Widget", &none, none.clone(), "ready"),
            ("example.com/v1/Widget", &none, json!("nonsense"), "ready"),
            ("example.com/v1/Widget", &none, only("Ready", "Unknown", ""), "progressing: Ready is Unknown"),
            ("example.com/v1/Widget", &none, only("Stalled", "True", ""), "failed"),
            ("example.com/v1/Widget", &none, only("Reconciling", "True", ""), "progressing"),
            (
                "example.com/v1/Widget",
                &none,
                json!({"conditions": [with(condition("Ready", "True", ""), "observedGeneration", json!(1))]}),
                "progressing",
            ),
        ] {
            let (api_version, kind) = kind.rsplit_once('/').unwrap();
            let metadata = json!({"generation": 2, "creationTimestamp": "2020-01-01T00:00:00Z"});
            let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec, "status": status});
            let judged = Readiness::of(&object).to_string();
            assert!(judged.starts_with(expected), "{object}: {judged}");
            object["metadata"]["deletionTimestamp"] = metadata["creationTimestamp"].clone();
            assert_eq!(Readiness::of(&object), Readiness::Terminating);
        }
    }
}
