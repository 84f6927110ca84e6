use serde_json::json;

use super::*;
use crate::object::verdict::judged_parts;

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
    let seen =
        |status: &Value, generation: i64| with(status.clone(), "observedGeneration", json!(generation));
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
    let on_delete = json!({"updateStrategy": {"type": "OnDelete"}});
    let (http_route, attached) =
        ("gateway.networking.k8s.io/v1/HTTPRoute", json!({"parentRefs": [{"name": "a"}]}));
    let earlier = |status| json!({"conditions": [with(condition("Accepted", status, ""), "observedGeneration", json!(1))]});
    let accepted = only("Accepted", "True", "");
    for (kind, spec, status, expected) in [
        ("apps/v1/Deployment", &none, up.clone(), "ready"),
        ("apps/v1/Deployment", &none, none.clone(), "progressing: replicas is 0 of 1"),
        (
            "apps/v1/Deployment",
            &none,
            with(up.clone(), "observedGeneration", json!(1)),
            "progressing: its controller",
        ),
        ("apps/v1/Deployment", &none, with(up.clone(), "replicas", json!(2)), "progressing: old replicas"),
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
        ("apps/v1/Deployment", &none, seen(&up, 3), "progressing: its controller"),
        ("apps/v1/StatefulSet", &none, up.clone(), "ready"),
        ("apps/v1/StatefulSet", &none, seen(&up, 1), "progressing: its controller"),
        ("apps/v1/StatefulSet", &none, seen(&up, 3), "ready"),
        ("example.com/v1/StatefulSet", &none, seen(&up, 3), "progressing: its controller"),
        (
            "apps/v1/StatefulSet",
            &none,
            with(up.clone(), "updateRevision", json!("b")),
            "progressing: the rollout",
        ),
        ("apps/v1/StatefulSet", &partition, with(up.clone(), "updateRevision", json!("b")), "ready"),
        ("apps/v1/StatefulSet", &partition, with(up.clone(), "updatedReplicas", json!(0)), "progressing"),
        ("apps/v1/StatefulSet", &on_delete, none.clone(), "progressing: replicas is 0 of 1"),
        ("apps/v1/StatefulSet", &on_delete, with(up.clone(), "updateRevision", json!("b")), "ready"),
        ("apps/v1/DaemonSet", &none, nodes.clone(), "ready"),
        ("apps/v1/DaemonSet", &none, seen(&nodes, 1), "progressing: its controller"),
        ("apps/v1/DaemonSet", &none, seen(&nodes, 3), "ready"),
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
        ("batch/v1/Job", &none, json!({"startTime": "2020-01-01T00:00:00Z"}), "progressing: still running"),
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
        ("route.openshift.io/v1/Route", &none, json!({"ingress": [only("Admitted", "True", "")]}), "ready"),
        (http_route, &none, none.clone(), "ready"),
        (http_route, &attached, none.clone(), "progressing: not accepted"),
        (http_route, &attached, json!({"parents": [accepted, earlier("False")]}), "ready"),
        (http_route, &attached, json!({"parents": [earlier("True")]}), "progressing: its controller"),
        (
            http_route,
            &attached,
            json!({"parents": [accepted, only("ResolvedRefs", "False", "NoBackend")]}),
            "progressing: NoBackend",
        ),
        (
            "example.com/v1/Policy",
            &none,
            json!({"ancestors": [only("Accepted", "False", "Conflicted")]}),
            "progressing: Conflicted",
        ),
        ("gateway.networking.k8s.io/v1/GatewayClass", &none, none.clone(), "progressing: not accepted"),
        (
            "monitoring.coreos.com/v1/Prometheus",
            &none,
            only("Available", "Degraded", "SomePods"),
            "progressing: SomePods",
        ),
        (
            "example.com/v1/Widget",
            &none,
            json!({"conditions": [condition("Ready", "True", ""), condition("Synced", "False", "")]}),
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
        let as_cached = |object: &Value| judge(&judged_parts(&object.to_string()).unwrap());
        assert_eq!(as_cached(&object).to_string(), judged);
        object["metadata"]["deletionTimestamp"] = metadata["creationTimestamp"].clone();
        assert_eq!(
            [Readiness::of(&object), as_cached(&object)],
            [Readiness::Terminating, Readiness::Terminating]
        );
    }
}
