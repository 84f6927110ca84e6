//! A policy that targets a Gateway, and gets Certificates for its TLS listeners where there is
//! cert-manager. Neither API has to be installed.
//!
//! It runs on every replica. Each keeps the topology, and only the leader writes to the cluster.

use std::{path::PathBuf, sync::Arc};

use dynwatch::{
    Condition, Entry, Error, Failure, Handle, Key, Links, Manager, Partial, Step, StepOutcome, StepReport,
    Watch, Workflow, World, WorldController,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use kube::{CustomResource, ResourceExt, core::DynamicObject};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const NAME: &str = "gateway-policy";

/// Asks for a Certificate for each TLS listener of a Gateway.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "demo.example.com",
    version = "v1",
    kind = "TlsPolicy",
    plural = "tlspolicies",
    namespaced,
    status = "TlsPolicyStatus"
)]
pub struct TlsPolicySpec {
    /// The name of a Gateway in the policy's namespace.
    pub gateway: String,
    /// The name of a cert-manager ClusterIssuer.
    pub issuer: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct TlsPolicyStatus {
    /// The HTTPRoutes that are attached to the Gateway.
    #[serde(default)]
    pub routes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "dynwatch::conditions_schema")]
    pub conditions: Vec<meta::Condition>,
}

struct Policies {
    policies: Handle<TlsPolicy>,
    certificates: Handle<DynamicObject>,
    links: Links,
    dot_file: Option<PathBuf>,
}

impl Policies {
    async fn attach(self: Arc<Self>, world: World) -> Result<(), Failure> {
        let topology = world.topology(&self.links)?;
        for policy in world.entries(&self.policies)? {
            let (cx, gateway) =
                (world.context(&policy)?, topology.parents(&policy).into_iter().find(is_gateway));
            let attached = gateway
                .iter()
                .flat_map(|gateway| topology.children(gateway))
                .filter(|child| child.kind() == "HTTPRoute");
            cx.set_status(TlsPolicyStatus {
                routes: attached.map(|route| route.key().to_string()).collect(),
                conditions: Vec::new(),
            });
            cx.set_condition(match gateway {
                Some(_) => Condition::new("Accepted", true, "Accepted", ""),
                None => Condition::new("Accepted", false, "TargetNotFound", "there is no such Gateway"),
            });
        }
        Ok(())
    }

    async fn certify(self: Arc<Self>, world: World) -> Result<(), Failure> {
        let (topology, mut applies) = (world.topology(&self.links)?, Vec::new());
        for policy in world.entries(&self.policies)?.iter().filter(|policy| !policy.is_deleting()) {
            let (cx, Ok(object)) = (world.context(policy)?, policy.object()) else { continue };
            for gateway in topology.parents(policy).into_iter().filter(is_gateway) {
                for certificate in certificates(&object, &gateway.parse()?) {
                    applies.push(cx.apply(&self.certificates, certificate).into_future());
                }
            }
            world.prune(&self.certificates, policy)?;
        }
        // Side by side, and all to their end: one policy's trouble must not hold up the others.
        let results = futures::future::join_all(applies).await;
        results.into_iter().try_for_each(|applied| Ok(applied.map(drop)?))
    }

    async fn report(self: Arc<Self>, world: World, steps: Vec<StepReport>) -> Result<(), Failure> {
        let unfinished = steps
            .iter()
            .find(|step| !matches!(step.outcome(), StepOutcome::Succeeded | StepOutcome::Unchanged));
        for policy in world.entries(&self.policies)? {
            let cx = world.context(&policy)?;
            cx.set_condition(StepReport::dependencies_condition(&steps));
            if *steps[0].outcome() == StepOutcome::Skipped {
                cx.set_status(TlsPolicyStatus::default());
                cx.set_condition(Condition::new("Accepted", None, "NoGatewayApi", "Gateways cannot be read"));
            }
            cx.set_condition(match unfinished.map(|step| (step.name(), step.outcome())) {
                None => cx.children()?.ready_condition(),
                Some((name, StepOutcome::Failed(why))) => {
                    Condition::new("Ready", false, "StepFailed", format!("{name}: {why}"))
                }
                Some((name, _)) => {
                    Condition::new("Ready", false, "StepSkipped", format!("{name} has not run"))
                }
            });
        }
        if let Some(file) = &self.dot_file {
            std::fs::write(file, world.topology(&self.links)?.to_dot())?;
        }
        Ok(())
    }
}

fn is_gateway(node: &&Entry<DynamicObject>) -> bool {
    node.kind() == "Gateway"
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// One for each Secret that a listener names, covering the hosts of all that name it.
fn certificates(policy: &TlsPolicy, gateway: &Value) -> Vec<Partial> {
    let mut hosts = std::collections::BTreeMap::<&str, Vec<&str>>::new();
    for listener in items(&gateway["spec"]["listeners"]) {
        let is_local = |secret: &&Value| {
            secret["namespace"].is_null() || secret["namespace"] == gateway["metadata"]["namespace"]
        };
        for secret in items(&listener["tls"]["certificateRefs"]).filter(is_local) {
            if let (Some(secret), Some(host)) = (secret["name"].as_str(), listener["hostname"].as_str()) {
                hosts.entry(secret).or_default().push(host);
            }
        }
    }
    let issuer = json!({"kind": "ClusterIssuer", "name": policy.spec.issuer});
    let certificate = |(secret, hosts)| json!({"metadata": {"name": secret}, "spec": {"secretName": secret, "dnsNames": hosts, "issuerRef": issuer}});
    hosts.into_iter().map(certificate).map(Partial::new).collect()
}

fn gateways_of(route: &DynamicObject) -> Vec<Key> {
    let own_namespace = route.namespace().unwrap_or_default();
    let gateways = items(&route.data["spec"]["parentRefs"])
        .filter(|parent| parent["kind"].is_null() || parent["kind"] == "Gateway");
    gateways
        .filter_map(|parent| {
            Some(Key::new(parent["namespace"].as_str().unwrap_or(&own_namespace), parent["name"].as_str()?))
        })
        .collect()
}

/// Adds the operator to a manager. With `dot_file`, each pass writes its topology there.
pub fn add(manager: &Manager, dot_file: Option<PathBuf>) -> Result<(), Error> {
    let policies = manager.watch(Watch::<TlsPolicy>::typed())?;
    let watch = |kind: &str, plural| manager.watch(Watch::dynamic(kind.parse()?).plural(plural));
    let gateways = watch("gateway.networking.k8s.io/v1,v1beta1/Gateway", "gateways")?;
    let routes = watch("gateway.networking.k8s.io/v1,v1beta1/HTTPRoute", "httproutes")?;
    let certificates = watch("cert-manager.io/v1/Certificate", "certificates")?;
    let links = Links::new()
        .link(&routes, &gateways, gateways_of)
        .link(&policies, &gateways, |policy| {
            [Key::new(&policy.namespace().unwrap_or_default(), &policy.spec.gateway)]
        })
        .include(&certificates);

    let operator = Arc::new(Policies {
        policies: policies.clone(),
        certificates: certificates.clone(),
        links,
        dot_file,
    });
    let (attaching, certifying) = (operator.clone(), operator.clone());
    let workflow = Workflow::new()
        .together([
            Step::new("attach", move |world| attaching.clone().attach(world))
                .requires(&gateways)
                .on(&policies)
                .on(&gateways)
                .on(&routes),
            Step::new("certify", move |world| certifying.clone().certify(world))
                .requires(&certificates)
                .on(&policies)
                .on(&gateways)
                .on(&certificates),
        ])
        .finally(move |world, steps| operator.clone().report(world, steps));
    let controller = WorldController::new("policies")
        .reports_on(&policies)
        .watches(&gateways)
        .watches(&routes)
        .owns(&certificates)
        .on_every_replica();
    manager.add_world(controller, workflow).map(drop)
}
