//! Running Pods of 40 workloads, each with a sidecar, as a kubelet would report them.

use fastrand::Rng;
use serde_json::{Value, json};

const WORKLOADS: usize = 40;
const WORDS: [&str; 16] = [
    "cart", "search", "billing", "gateway", "orders", "media", "ledger", "notify", "profile", "stock",
    "export", "auth", "report", "queue", "pricing", "review",
];

fn word(rng: &mut Rng) -> &'static str {
    WORDS[rng.usize(..WORDS.len())]
}

fn hex(rng: &mut Rng, digits: usize) -> String {
    (0..digits).map(|_| rng.digit(16)).collect()
}

fn time(rng: &mut Rng) -> String {
    format!("2026-{:02}-{:02}T{:02}:{:02}:", rng.u8(1..13), rng.u8(1..29), rng.u8(..24), rng.u8(..60))
}

/// The same for all Pods of a workload, but for the name of the token's volume.
fn container(rng: &mut Rng, name: &str, token: &str) -> Value {
    let variable = |rng: &mut Rng| {
        let name = format!("{}_{}_URL", word(rng), word(rng)).to_uppercase();
        json!({"name": name, "value": format!("http://{}.{}.svc:{}", word(rng), word(rng), rng.u16(8000..9000))})
    };
    let (port, cpu, memory) = (rng.u16(8000..9000), rng.u8(1..20), rng.u8(1..16));
    let probe = |path| json!({"httpGet": {"path": path, "port": port}, "periodSeconds": 10, "initialDelaySeconds": 5});
    json!({
        "name": name, "image": format!("registry.example.com/{}/{name}:1.{}.{}", word(rng), rng.u8(..40), rng.u8(..9)),
        "args": [format!("--listen=:{port}"), format!("--config=/etc/{name}/config.yaml")],
        "env": Vec::from_iter((0..rng.usize(2..9)).map(|_| variable(rng))),
        "ports": [{"name": &name[..4], "containerPort": port}],
        "resources": {
            "requests": {"cpu": format!("{cpu}50m"), "memory": format!("{memory}28Mi")},
            "limits": {"memory": format!("{memory}56Mi")},
        },
        "livenessProbe": probe("/healthz"), "readinessProbe": probe("/readyz"),
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "config", "mountPath": format!("/etc/{name}")},
            {"name": token, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true},
        ],
    })
}

/// With a status, which takes a request of its own.
pub fn pod(number: usize) -> Value {
    let workload = number % WORKLOADS;
    let (mut shared, mut own) =
        (Rng::with_seed(workload as u64), Rng::with_seed((WORKLOADS + number) as u64));
    let (app, template) = (format!("{}-{workload}", word(&mut shared)), hex(&mut shared, 10));
    let token = format!("kube-api-access-{}", hex(&mut own, 5));
    let containers = [word(&mut shared), "proxy"].map(|name| container(&mut shared, name, &token));
    let (node, minute) = (own.u8(..200), time(&mut own));
    let at = |second: u8| format!("{minute}{second:02}Z");
    let (host, address) = (format!("10.0.1.{node}"), format!("10.244.{node}.{}", own.u8(2..250)));
    let statuses = containers.each_ref().map(|container| {
        let image = container["image"].as_str().unwrap_or_default();
        json!({
            "name": container["name"], "image": image, "imageID": format!("{image}@sha256:{}", hex(&mut shared, 64)),
            "containerID": format!("containerd://{}", hex(&mut own, 64)), "ready": true, "started": true,
            "restartCount": own.u8(..8).saturating_sub(5), "state": {"running": {"startedAt": at(own.u8(5..20))}},
        })
    });
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|type_| json!({"type": type_, "status": "True", "lastTransitionTime": at(own.u8(..40))}));
    let sources = json!([
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]);
    let uid = [8, 4, 4, 4, 12].map(|digits| hex(&mut shared, digits)).join("-");
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{template}"), "controller": true,
        "uid": uid, "blockOwnerDeletion": true,
    });
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "namespace": format!("team-{}", workload % 20), "generateName": format!("{app}-{template}-"),
            "name": format!("{app}-{template}-{:05x}", number * 40_503 % (1 << 20)), "ownerReferences": [owner],
            "labels": {"app.kubernetes.io/name": app, "pod-template-hash": template, "tier": word(&mut shared)},
            "annotations": {"checksum/config": hex(&mut shared, 64), "prometheus.io/scrape": "true"},
        },
        "spec": {
            "nodeName": format!("worker-{node}"), "serviceAccountName": app, "containers": containers,
            "volumes": [{"name": "config", "configMap": {"name": app}}, {"name": token, "projected": {"sources": sources}}],
        },
        "status": {
            "phase": "Running", "conditions": conditions, "containerStatuses": statuses, "startTime": at(0),
            "hostIP": host, "hostIPs": [{"ip": host}], "podIP": address, "podIPs": [{"ip": address}],
        },
    })
}
