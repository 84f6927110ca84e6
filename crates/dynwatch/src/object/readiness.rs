//! Whether an object is running, by the rules of kstatus, made stricter where those would mislead.

use std::{fmt, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::{
    base::{clock, text::one_line},
    object::group_of,
};

/// The scheduler gets this long before an unschedulable Pod counts as failed.
const SCHEDULING_GRACE: Duration = Duration::from_secs(15);
/// A custom object's controller gets this long to write a first status. Some kinds that can have one never get any.
const FIRST_STATUS_GRACE: Duration = Duration::from_secs(15);

/// All that the rules read of an object besides its type and its status. The rest is not parsed for them.
pub(super) const JUDGED_METADATA: [&str; 3] = ["creationTimestamp", "deletionTimestamp", "generation"];
pub(super) const JUDGED_SPEC: [&str; 6] =
    ["parentRefs", "progressDeadlineSeconds", "replicas", "suspend", "type", "updateStrategy"];

/// What kinds without a `Ready` condition sum their state up in.
const SUMMARIES: [&str; 9] = [
    "Accepted",
    "Admitted",
    "Available",
    "Established",
    "Healthy",
    "Programmed",
    "Reconciled",
    "Succeeded",
    "Synced",
];
const GATEWAY_API: [&str; 2] = ["gateway.networking.k8s.io", "gateway.networking.x-k8s.io"];
const UNSEEN_CHANGE: &str = "its controller has not seen the latest change";

/// Whether one object is doing its job. The text says why not.
///
#[doc = include_str!("../../reference/readiness.md")]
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
    /// These are kstatus's, made stricter. None of these is ready: a failed Pod, a running Job, a
    /// StatefulSet whose Pods are not, a load balancer without an address, a route that has not been
    /// admitted or accepted, a cert-manager object or Gateway without its condition, and an object whose
    /// summary condition, such as `Ready` or `Available`, says no or is about an earlier generation.
    pub fn of(object: &impl Serialize) -> Self {
        Self::by(object, judge)
    }

    /// Judges an object by one condition, for [`Watch::readiness`](crate::Watch::readiness). It is ready once that is
    /// True and is not about an earlier generation. Case does not matter in `type_`.
    ///
    /// ```
    /// # use dynwatch::{Readiness, Watch};
    /// let buckets = Watch::dynamic("Bucket.s3.example.com".parse()?)
    ///     .readiness(|bucket| Readiness::by_condition(bucket, "Provisioned"));
    /// # Ok::<(), dynwatch::Error>(())
    /// ```
    pub fn by_condition(object: &impl Serialize, type_: &str) -> Self {
        let (type_, missing) = (type_.trim(), || expect(false, &format!("it has no condition {type_}")));
        Self::by(object, |object| {
            let judged =
                is_current(object).and_then(|()| by_condition(object, type_).unwrap_or_else(missing));
            judged.err().unwrap_or(Ready)
        })
    }

    pub(crate) fn word(&self) -> &'static str {
        match self {
            Ready => "ready",
            Progressing(_) => "progressing",
            Failed(_) => "failed",
            Self::Terminating => "terminating",
            Self::Unknown(_) => "unknown",
        }
    }

    fn by(object: &impl Serialize, rule: impl FnOnce(&Value) -> Self) -> Self {
        serde_json::to_value(object)
            .map_or_else(|_| Self::Unknown("it is not JSON".into()), |object| rule(&object))
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ready | Self::Terminating => f.write_str(self.word()),
            Progressing(why) | Failed(why) | Self::Unknown(why) => {
                write!(f, "{}: {}", self.word(), one_line(why))
            }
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
    if let Err(readiness) = is_current(object) {
        return readiness;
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
        ("", "Pod") => pod(object, status),
        ("batch", "Job") => job(spec, status),
        ("", "PersistentVolumeClaim") => expect(status["phase"] == "Bound", "not bound"),
        ("", "Service") => {
            let has_address = items(&status["loadBalancer"]["ingress"]).next().is_some();
            expect(spec["type"] != "LoadBalancer" || has_address, "its load balancer has no address")
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => crd(status),
        ("route.openshift.io", "Route") => route(status),
        ("cert-manager.io", _) => by_condition(object, "Ready").unwrap_or(expect(false, "not issued yet")),
        ("gateway.networking.k8s.io", "Gateway") => {
            by_condition(object, "Programmed").unwrap_or(expect(false, "not programmed yet"))
        }
        ("gateway.networking.k8s.io", "GatewayClass") => {
            by_condition(object, "Accepted").unwrap_or(expect(false, "not accepted yet"))
        }
        (group, _) if GATEWAY_API.contains(&group) && items(&spec["parentRefs"]).next().is_some() => {
            expect(items(&status["parents"]).next().is_some(), "not accepted yet")
                .and_then(|()| by_parents(object))
        }
        _ => by_condition(object, "Ready")
            .unwrap_or_else(|| by_summaries(object).and_then(|()| by_parents(object))),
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

/// Their controllers can put the `observedGeneration` of a replaced namesake on the new object, and then leave it there.
pub fn may_stay_ahead(object: &Value) -> bool {
    object["apiVersion"] == "apps/v1" && matches!(text(&object["kind"]), "StatefulSet" | "DaemonSet")
}

fn is_outdated(observer: &Value, object: &Value) -> bool {
    observer["observedGeneration"]
        .as_i64()
        .zip(object["metadata"]["generation"].as_i64())
        .is_some_and(|(seen, latest)| seen < latest || (seen > latest && !may_stay_ahead(object)))
}

/// Whether the status speaks of the object as it is.
fn is_current(object: &Value) -> Judged {
    if !object["metadata"]["deletionTimestamp"].is_null() {
        return Err(Readiness::Terminating);
    }
    expect(!is_outdated(&object["status"], object), UNSEEN_CHANGE)
}

fn by_condition(object: &Value, type_: &str) -> Option<Judged> {
    let is_it = |condition: &&Value| text(&condition["type"]).eq_ignore_ascii_case(type_);
    let condition = items(&object["status"]["conditions"]).find(is_it)?;
    let current = expect(!is_outdated(condition, object), UNSEEN_CHANGE);
    Some(current.and(expect(condition["status"] == "True", &why(condition))))
}

fn by_summaries(object: &Value) -> Judged {
    SUMMARIES.into_iter().filter_map(|type_| by_condition(object, type_)).collect()
}

/// Gateway API's routes have conditions for each parent, and policies for each ancestor.
fn by_parents(object: &Value) -> Judged {
    let entries = ["parents", "ancestors"].into_iter().flat_map(|field| items(&object["status"][field]));
    let verdicts = entries
        .flat_map(|entry| items(&entry["conditions"]))
        .filter(|condition| matches!(text(&condition["type"]), "Accepted" | "ResolvedRefs" | "Programmed"));
    // The entry of a former parent stays for as long as its controller leaves it, so outdated ones count only alone.
    let (outdated, current): (Vec<_>, Vec<_>) =
        verdicts.partition(|condition| is_outdated(condition, object));
    expect(outdated.is_empty() || !current.is_empty(), UNSEEN_CHANGE)?;
    current.into_iter().try_for_each(|condition| expect(condition["status"] == "True", &why(condition)))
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
    let wanted = replicas(spec, status, &["replicas", "readyReplicas"])?;
    // No roll-out will come by itself.
    if spec["updateStrategy"]["type"] == "OnDelete" {
        return Ok(());
    }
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

/// The condition that says so, and the time that the scheduler has left.
fn unschedulable(pod: &Value) -> Option<(&Value, Duration)> {
    let condition = is(&pod["status"], "PodScheduled", "False")
        .filter(|condition| condition["reason"] == "Unschedulable")?;
    Some((condition, left_of(SCHEDULING_GRACE, pod)?))
}

/// What is left of a time that began when the object was created.
fn left_of(grace: Duration, object: &Value) -> Option<Duration> {
    let created: Timestamp = text(&object["metadata"]["creationTimestamp"]).parse().ok()?;
    let left = created.checked_add(grace).ok()?.duration_since(clock::timestamp());
    Some(left.try_into().unwrap_or_default())
}

/// For how long the lack of a status may still mean that no controller has seen the object yet. A built-in object that
/// can have a status has one from the start.
pub(crate) fn first_status_due(object: &Value) -> Option<Duration> {
    let may_be_custom = group_of(text(&object["apiVersion"])).contains('.');
    (may_be_custom && object["status"].is_null())
        .then(|| left_of(FIRST_STATUS_GRACE, object))?
        .filter(|left| !left.is_zero())
}

/// How long until [`judge`] says something else of the same object, if it ever does.
pub(crate) fn lasts(object: &Value) -> Option<Duration> {
    unschedulable(object).map(|(_, left)| left).filter(|left| !left.is_zero())
}

fn pod(object: &Value, status: &Value) -> Judged {
    let crashing = items(&status["containerStatuses"])
        .find(|container| container["state"]["waiting"]["reason"] == "CrashLoopBackOff");
    match (text(&status["phase"]), crashing, unschedulable(object)) {
        ("Succeeded", ..) => Ok(()),
        ("Running", ..) if is(status, "Ready", "True").is_some() => Ok(()),
        ("Failed", ..) => Err(Failed(status["reason"].as_str().unwrap_or("the Pod has failed").into())),
        ("Running", Some(container), _) => {
            Err(Failed(format!("container {} is in CrashLoopBackOff", text(&container["name"]))))
        }
        ("Running", ..) => expect(false, "not ready"),
        ("Pending", _, Some((condition, Duration::ZERO))) => Err(Failed(why(condition))),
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
mod tests;
