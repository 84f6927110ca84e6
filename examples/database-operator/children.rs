//! What a Database is made of.

use dynwatch::Partial;
use kube::ResourceExt;
use ring::{digest, rand};
use serde_json::{Value, json};

use super::{Database, NAME};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const INSTANCE: &str = "app.kubernetes.io/instance";
const COMPONENT: &str = "app.kubernetes.io/component";
pub const ROLE: &str = "demo.example.com/role";
pub const VOLUME: &str = "data";

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// 128 bits from the operating system.
pub fn random_text() -> String {
    let bytes = rand::generate::<[u8; 16]>(&rand::SystemRandom::new()).expect("the system has randomness");
    hex(&bytes.expose())
}

fn labels(database: &Database, component: &str) -> Value {
    json!({MANAGED_BY: NAME, INSTANCE: database.name_any(), COMPONENT: component})
}

fn child(database: &Database, name: String, component: &str, mut fields: Value) -> Partial {
    fields["metadata"] = json!({"name": name, "labels": labels(database, component)});
    Partial::new(fields)
}

fn peers_name(database: &Database) -> String {
    format!("{}-peers", database.name_any())
}

pub fn init_name(database: &Database) -> String {
    format!("{}-init", database.name_any())
}

pub fn password(database: &Database) -> Partial {
    child(database, database.name_any(), "server", json!({"stringData": {"password": random_text()}}))
}

fn password_variable(database: &Database) -> Value {
    json!({"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": database.name_any(), "key": "password"}}})
}

pub fn settings(database: &Database) -> Partial {
    let settings = Some(&database.spec.settings).filter(|settings| !settings.is_empty());
    child(database, database.name_any(), "server", json!({"data": settings}))
}

/// Gives each Pod a name in DNS.
pub fn peers_service(database: &Database) -> Partial {
    let ports = json!([{"name": "metrics", "port": 9187}]);
    let spec = json!({"clusterIP": "None", "selector": labels(database, "server"), "ports": ports});
    child(database, peers_name(database), "peers", json!({"spec": spec}))
}

pub fn primary_service(database: &Database) -> Partial {
    let mut selector = labels(database, "server");
    selector[ROLE] = "primary".into();
    let spec = json!({"selector": selector, "ports": [{"name": "sql", "port": 5432}]});
    child(database, database.name_any(), "server", json!({"spec": spec}))
}

pub fn storage(gib: i32) -> Value {
    json!({"requests": {"storage": format!("{gib}Gi")}})
}

pub fn stateful_set(database: &Database) -> Partial {
    let container = json!({
        "name": "server", "image": database.spec.image, "env": [password_variable(database)],
        "volumeMounts": [
            {"name": VOLUME, "mountPath": "/var/lib/database"},
            {"name": "settings", "mountPath": "/etc/database"},
        ],
    });
    // A new digest is a new template, which rolls the Pods.
    let settings = digest::digest(&digest::SHA256, json!(database.spec.settings).to_string().as_bytes());
    let template = json!({
        "metadata": {
            "labels": labels(database, "server"),
            "annotations": {"demo.example.com/settings": hex(settings.as_ref())},
        },
        "spec": {"containers": [container], "volumes": [{"name": "settings", "configMap": {"name": database.name_any()}}]},
    });
    // The list is one value to the server, so it is written with the defaults that the server would add. Otherwise each
    // start of the operator would apply it once more.
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": VOLUME},
        "spec": {"accessModes": ["ReadWriteOnce"], "volumeMode": "Filesystem", "resources": storage(database.spec.storage_gib)},
        "status": {"phase": "Pending"},
    });
    let spec = json!({
        "replicas": database.spec.replicas, "serviceName": peers_name(database),
        "selector": {"matchLabels": labels(database, "server")}, "template": template, "volumeClaimTemplates": [claim],
    });
    child(database, database.name_any(), "server", json!({"spec": spec}))
}

pub fn init_job(database: &Database) -> Partial {
    let host = json!({"name": "HOST", "value": database.name_any()});
    let container = json!({"name": "init", "image": database.spec.image, "args": ["init"], "env": [host, password_variable(database)]});
    let template = json!({
        "metadata": {"labels": labels(database, "init")},
        "spec": {"restartPolicy": "OnFailure", "containers": [container]},
    });
    child(database, init_name(database), "init", json!({"spec": {"template": template}}))
}

pub fn monitor(database: &Database) -> Partial {
    let spec =
        json!({"selector": {"matchLabels": labels(database, "peers")}, "endpoints": [{"port": "metrics"}]});
    child(database, database.name_any(), "server", json!({"spec": spec}))
}
