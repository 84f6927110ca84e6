//! Runs a web application: a Deployment, a Service, a Route where there are Routes and else an Ingress,
//! and a Certificate where there is cert-manager.

#[path = "children.rs"]
mod children;

use std::sync::Arc;

use dynwatch::{
    Action, Condition, Context, Controller, Decodable, Error, Failure, Handle, Manager, Reconciler, Watch,
};
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet},
        core::v1::{Pod, Secret, Service},
        networking::v1::Ingress,
    },
    apimachinery::pkg::apis::meta::v1 as meta,
};
use kube::{CustomResource, core::DynamicObject};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const NAME: &str = "webapp-operator";
/// The label that assigns a WebApp to a shard.
pub const SHARD: &str = "demo.example.com/shard";

/// A web application.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "demo.example.com", version = "v1", kind = "WebApp", namespaced, status = "WebAppStatus")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"DependenciesReady","type":"string","jsonPath":".status.conditions[?(@.type==\"DependenciesReady\")].status"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct WebAppSpec {
    /// A container image that serves HTTP on port 8080.
    pub image: String,
    /// How many Pods to run. The default is 1.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// The host name to serve.
    pub host: Option<String>,
    /// Whether to ask cert-manager's ClusterIssuer `default` for a certificate.
    #[serde(default)]
    pub tls: bool,
    /// A Secret whose keys are the container's environment. The Pods are replaced when it changes.
    pub env_secret: Option<String>,
}

impl WebAppSpec {
    /// A Secret's name is always lower case.
    fn env_secret(&self) -> Option<String> {
        self.env_secret.as_ref().map(|name| name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty())
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct WebAppStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "dynwatch::conditions_schema")]
    pub conditions: Vec<meta::Condition>,
}

#[derive(Clone)]
pub struct WebApps {
    pub apps: Handle<WebApp>,
    pub deployments: Handle<Deployment>,
    pub replica_sets: Handle<ReplicaSet>,
    pub pods: Handle<Pod>,
    pub services: Handle<Service>,
    pub ingresses: Handle<Ingress>,
    pub routes: Handle<DynamicObject>,
    pub certificates: Handle<DynamicObject>,
}

impl Reconciler<WebApp> for WebApps {
    async fn reconcile(&self, app: Arc<WebApp>, cx: Context<WebApp>) -> Result<Action, Failure> {
        let applied = self.apply_children(&app, &cx).await;
        cx.set_condition(cx.dependencies_condition());
        cx.set_condition(match &applied {
            Ok(None) => cx.children()?.ready_condition(),
            Ok(Some(name)) => {
                Condition::new("Ready", false, "SecretMissing", format!("there is no Secret {name}"))
            }
            Err(Error::Unavailable(why)) => Condition::new("Ready", None, "Waiting", why.to_string()),
            Err(error) => Condition::new("Ready", false, "ApplyFailed", error.to_string()),
        });
        applied?;
        Ok(Action::done().prune())
    }
}

impl WebApps {
    /// Gives the name of the environment's Secret if that is missing.
    async fn apply_children(&self, app: &WebApp, cx: &Context<WebApp>) -> Result<Option<String>, Error> {
        let (digest, missing) = match app.spec.env_secret() {
            Some(name) => {
                match cx.get(Watch::<Secret>::typed(), cx.key().namespace(), &name).await?.found() {
                    Some(secret) => (Some(children::env_digest(&secret)), None),
                    // No new Pod could start, so those that run are left alone.
                    None => (self.deployed_digest(cx)?, Some(name)),
                }
            }
            None => (None, None),
        };
        let certified = if app.spec.tls { cx.needs(&self.certificates) } else { Ok(None) };
        cx.apply(&self.deployments, children::deployment(app, digest.as_deref())).await?;
        cx.apply(&self.services, children::service(app)).await?;
        match self.routes.installed()? {
            Some(_) => drop(cx.apply(&self.routes, children::route(app)).await?),
            None => drop(cx.apply(&self.ingresses, children::ingress(app)).await?),
        }
        if certified?.is_some() {
            cx.apply(&self.certificates, children::certificate(app)).await?;
        }
        Ok(missing)
    }

    fn deployed_digest(&self, cx: &Context<WebApp>) -> Result<Option<String>, Error> {
        let deployment = self.deployments.get(cx.key().namespace(), cx.key().name())?;
        let deployment = serde_json::json!(deployment.as_deref());
        Ok(deployment["spec"]["template"]["metadata"]["annotations"][children::ENV_DIGEST]
            .as_str()
            .map(Into::into))
    }

    /// Adds the operator to a manager. Without a shard, it takes the WebApps that have no shard label.
    pub fn add(manager: &Manager, shard: Option<&str>) -> Result<Self, Error> {
        let (operator, controller) = Self::describe(manager, shard)?;
        manager.add(controller, operator.clone())?;
        Ok(operator)
    }

    /// Starts the watches, and gives the reconciler and its controller.
    pub fn describe(manager: &Manager, shard: Option<&str>) -> Result<(Self, Controller<WebApp>), Error> {
        fn child<K: Decodable>(manager: &Manager, watch: Watch<K>) -> Result<Handle<K>, Error> {
            manager.watch(watch.labels(format!("{}={NAME}", children::MANAGED_BY)))
        }
        let share = match shard {
            Some(shard) => kube::core::Expression::Equal(SHARD.into(), shard.into()),
            None => kube::core::Expression::DoesNotExist(SHARD.into()),
        };
        let routes = Watch::dynamic("route.openshift.io/v1/Route".parse()?).plural("routes");
        let certificates = Watch::dynamic("cert-manager.io/v1/Certificate".parse()?).plural("certificates");
        let operator = Self {
            apps: manager.watch(Watch::typed().labels(share))?,
            deployments: child(manager, Watch::typed())?,
            replica_sets: child(manager, Watch::typed())?,
            pods: child(manager, Watch::typed())?,
            services: child(manager, Watch::typed())?,
            ingresses: child(manager, Watch::typed())?,
            routes: child(manager, routes)?,
            certificates: child(manager, certificates)?,
        };
        let controller = Controller::new("webapp", &operator.apps)
            .pausable()
            .owns(&operator.deployments)
            .descendants(&operator.replica_sets)
            .descendants(&operator.pods)
            .owns(&operator.services)
            .owns(&operator.ingresses)
            .owns(&operator.routes)
            .owns(&operator.certificates)
            .may_read(Watch::<Secret>::typed());
        Ok((operator, controller))
    }
}
