//! What a WebApp is made of. Each child has the WebApp's name.

use dynwatch::Partial;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::{NAME, WebApp};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// An annotation of the Pods, so that they are replaced when it changes.
pub const ENV_DIGEST: &str = "demo.example.com/env-digest";

fn labels(app: &WebApp) -> Value {
    json!({MANAGED_BY: NAME, "app.kubernetes.io/name": app.name_any()})
}

fn child(app: &WebApp, spec: Value) -> Partial {
    Partial::new(json!({"metadata": {"name": app.name_any(), "labels": labels(app)}, "spec": spec}))
}

fn secret_name(app: &WebApp) -> String {
    format!("{}-tls", app.name_any())
}

/// With the Secret's UID in it, so that whoever can read the Deployment cannot try out passwords against it.
pub fn env_digest(secret: &Secret) -> String {
    let digest = digest(&SHA256, json!([secret.metadata.uid, secret.data]).to_string().as_bytes());
    digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn deployment(app: &WebApp, env_digest: Option<&str>) -> Partial {
    let container = json!({
        "name": "web", "image": app.spec.image, "ports": [{"name": "http", "containerPort": 8080}],
        "envFrom": app.spec.env_secret().map(|name| json!([{"secretRef": {"name": name}}])),
    });
    let metadata =
        json!({"labels": labels(app), "annotations": env_digest.map(|digest| json!({ENV_DIGEST: digest}))});
    let template = json!({"metadata": metadata, "spec": {"containers": [container]}});
    child(
        app,
        json!({"replicas": app.spec.replicas, "selector": {"matchLabels": labels(app)}, "template": template}),
    )
}

pub fn service(app: &WebApp) -> Partial {
    child(
        app,
        json!({"selector": labels(app), "ports": [{"name": "http", "port": 80, "targetPort": "http"}]}),
    )
}

pub fn route(app: &WebApp) -> Partial {
    let (to, tls) = (
        json!({"kind": "Service", "name": app.name_any()}),
        app.spec.tls.then(|| json!({"termination": "edge"})),
    );
    child(app, json!({"host": app.spec.host, "to": to, "port": {"targetPort": "http"}, "tls": tls}))
}

pub fn ingress(app: &WebApp) -> Partial {
    let backend = json!({"service": {"name": app.name_any(), "port": {"name": "http"}}});
    let rule = json!({"host": app.spec.host, "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    let tls = json!([{"hosts": app.spec.host.as_slice(), "secretName": secret_name(app)}]);
    child(app, json!({"rules": [rule], "tls": app.spec.tls.then_some(tls)}))
}

pub fn certificate(app: &WebApp) -> Partial {
    let in_cluster = || format!("{}.{}.svc", app.name_any(), app.namespace().unwrap_or_default());
    let (host, issuer) = (
        app.spec.host.clone().unwrap_or_else(in_cluster),
        json!({"kind": "ClusterIssuer", "name": "default"}),
    );
    child(app, json!({"secretName": secret_name(app), "dnsNames": [host], "issuerRef": issuer}))
}
