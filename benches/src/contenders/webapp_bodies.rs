//! What the WebApp operator writes, for the contenders that do not run the example itself.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::webapp::{NAME, WebApp};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const APP: &str = "app.kubernetes.io/name";
pub const UNSEEN_CHANGE: &str = "its controller has not seen the latest change";
pub const NOT_ADMITTED: &str = "not admitted by a router";

fn labels(app: &WebApp) -> Value {
    json!({MANAGED_BY: NAME, APP: app.name_any()})
}

fn child(app: &WebApp, api_version: &str, kind: &str, spec: Value) -> Value {
    let metadata = json!({"name": app.name_any(), "labels": labels(app), "ownerReferences": [app.controller_owner_ref(&())]});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn deployment(app: &WebApp) -> Value {
    let container =
        json!({"name": "web", "image": app.spec.image, "ports": [{"name": "http", "containerPort": 8080}]});
    let template = json!({"metadata": {"labels": labels(app)}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": app.spec.replicas, "selector": {"matchLabels": labels(app)}, "template": template});
    child(app, "apps/v1", "Deployment", spec)
}

pub fn service(app: &WebApp) -> Value {
    child(
        app,
        "v1",
        "Service",
        json!({"selector": labels(app), "ports": [{"name": "http", "port": 80, "targetPort": "http"}]}),
    )
}

pub fn ingress(app: &WebApp) -> Value {
    let backend = json!({"service": {"name": app.name_any(), "port": {"name": "http"}}});
    let path = json!({"path": "/", "pathType": "Prefix", "backend": backend});
    child(
        app,
        "networking.k8s.io/v1",
        "Ingress",
        json!({"rules": [{"host": app.spec.host, "http": {"paths": [path]}}]}),
    )
}

pub fn route(app: &WebApp) -> Value {
    let spec = json!({"host": app.spec.host, "to": {"kind": "Service", "name": app.name_any()}, "port": {"targetPort": "http"}});
    child(app, "route.openshift.io/v1", "Route", spec)
}

/// A part of the message of `Ready`.
pub fn progressing(kind: &str, name: &str, why: &str) -> String {
    format!("{kind} {name} (progressing: {why})")
}

/// `unready` is the message of `Ready`.
pub fn status(generation: Option<i64>, unready: &str) -> Value {
    let (status, reason) =
        if unready.is_empty() { ("True", "ChildrenReady") } else { ("False", "ChildrenNotReady") };
    let conditions =
        [("DependenciesReady", "True", "KindsInstalled", ""), ("Ready", status, reason, unready)];
    let conditions = conditions.map(|(type_, status, reason, message)| {
        json!({
            "type": type_, "status": status, "reason": reason, "message": message,
            "observedGeneration": generation, "lastTransitionTime": Time(Timestamp::now()),
        })
    });
    json!({"status": {"conditions": conditions}})
}
