//! The operator's Pods, and what selects them.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    image::Image,
    install::{Install, OLM_CERT_FOLDER, Registrar},
};

const PROBE_PORT: u16 = 8080;
const METRICS_PORT: u16 = 8443;
/// The Service's too, so that the test kit needs no privilege to play it.
pub(super) const WEBHOOK_PORT: u16 = 9443;
/// In seconds, how long a Service may go on sending requests to a Pod that is told to stop.
const SHUTDOWN_DELAY: u64 = 5;
/// In seconds, for the webhooks' last answers and the release of the Lease, after the last reconcile.
const TIME_TO_LEAVE: u64 = 25;

/// There is no limit, since the caches grow with the cluster.
pub(super) fn resources() -> Value {
    json!({"requests": {"cpu": "10m", "memory": "64Mi"}})
}

impl Install<'_> {
    fn has_webhooks(&self) -> bool {
        self.assembly.webhooks.is_some()
    }

    fn args(&self) -> Vec<String> {
        let mut args = vec![
            "run".into(),
            "--leader-elect".into(),
            format!("--listen=:{PROBE_PORT}"),
            format!("--metrics-listen=:{METRICS_PORT}"),
        ];
        if self.has_webhooks() {
            let (service, port) = self.registrar.service(self.program.name);
            args.push(format!("--webhook=:{WEBHOOK_PORT}"));
            args.push(format!("--webhook-service={service}:{port}"));
            args.extend(
                (self.registrar == Registrar::Olm).then(|| format!("--webhook-cert-dir={OLM_CERT_FOLDER}")),
            );
            // A `preStop` hook would need a shell or a recent cluster, and could not ask callers to leave.
            args.push(format!("--shutdown-delay={SHUTDOWN_DELAY}"));
        }
        args.extend(self.installs_crds.then(|| "--install-crd".into()));
        args.extend(self.scope.namespace.iter().map(|name| format!("--namespace={}", name.trim())));
        // The kubelet would expand `$(NAME)`.
        args.extend(self.program.own_flags.iter().map(|word| word.replace('$', "$$")));
        args
    }

    fn container(&self, image: &Image) -> Result<Value> {
        let watched = match self.registrar {
            Registrar::Operator => {
                json!({"name": "WATCH_NAMESPACE", "value": self.scope.namespaces()?.unwrap_or_default().join(",")})
            }
            Registrar::Olm => {
                let field = json!({"fieldPath": "metadata.annotations['olm.targetNamespaces']"});
                json!({"name": "WATCH_NAMESPACE", "valueFrom": {"fieldRef": field}})
            }
        };
        let mut ports = vec![("http", PROBE_PORT), ("metrics", METRICS_PORT)];
        ports.extend(self.has_webhooks().then_some(("webhook", WEBHOOK_PORT)));
        let port = |(name, port)| json!({"name": name, "containerPort": port, "protocol": "TCP"});
        let probe = |path| json!({"httpGet": {"path": path, "port": "http"}, "timeoutSeconds": 5});
        Ok(json!({
            "name": "operator",
            "image": image.to_string(),
            "args": self.args(),
            "env": [watched],
            "ports": Vec::from_iter(ports.into_iter().map(port)),
            "livenessProbe": probe("/healthz"),
            "readinessProbe": probe("/readyz"),
            "resources": resources(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        }))
    }

    pub fn deployment(&self, image: &Image) -> Result<Value> {
        let selector = json!({"matchLabels": self.selector()});
        let mut labels = self.selector();
        // A label cannot hold `+`, or more than 63 characters.
        let version: String = self.program.version.replace('+', "_").chars().take(63).collect();
        labels["app.kubernetes.io/version"] = version.trim_end_matches(['.', '-', '_']).into();
        let apart = json!({"weight": 100, "podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}});
        let pod = json!({
            "serviceAccountName": self.program.name,
            "terminationGracePeriodSeconds": self.host.time_to_drain().as_secs().saturating_add(SHUTDOWN_DELAY + TIME_TO_LEAVE),
            "enableServiceLinks": false,
            // No user id, since OpenShift assigns one.
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}},
            "containers": [self.container(image)?],
        });
        let spec = json!({
            "replicas": 2,
            "selector": selector,
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        });
        Ok(self.object("apps/v1", "Deployment", self.program.name, json!({"spec": spec})))
    }

    pub fn service(&self) -> Value {
        let mut ports = vec![("metrics", METRICS_PORT)];
        ports.extend(
            (self.has_webhooks() && self.registrar == Registrar::Operator)
                .then_some(("webhook", WEBHOOK_PORT)),
        );
        let port = |(name, port)| json!({"name": name, "port": port, "targetPort": name, "protocol": "TCP"});
        let spec = json!({"selector": self.selector(), "ports": Vec::from_iter(ports.into_iter().map(port))});
        self.object("v1", "Service", self.program.name, json!({"spec": spec}))
    }

    pub fn disruption_budget(&self) -> Value {
        let spec = json!({
            "maxUnavailable": 1,
            "selector": {"matchLabels": self.selector()},
            // Otherwise an operator that is broken would keep its nodes from being drained.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        });
        self.object("policy/v1", "PodDisruptionBudget", self.program.name, json!({"spec": spec}))
    }
}
