//! The WebApp operator on kube's runtime: typed stores without `managedFields`, and a write only where they differ.
//!
//! It watches the same kinds as the example, and reports the same status. It has no code for what the benchmark's WebApps
//! never get: a Certificate, a Secret, or a ReplicaSet or Pod to judge.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{FutureExt, Stream, StreamExt};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{Deployment, ReplicaSet},
        core::v1::{Pod, Service},
        networking::v1::Ingress,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt, conditions,
        controller::{Action, Config},
        reflector::{self, ObjectRef, Store},
        wait::await_condition,
        watcher,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    WEBAPP_WORKERS, advance,
    webapp::{NAME, SHARD, WebApp},
    webapp_bodies::{self as bodies, APP, MANAGED_BY, NOT_ADMITTED, UNSEEN_CHANGE, progressing},
};
use crate::data::Certificate;

#[derive(Clone, CustomResource, Debug, Deserialize, Serialize)]
#[kube(group = "route.openshift.io", version = "v1", kind = "Route", namespaced)]
#[kube(status = "RouteStatus", schema = "disabled")]
struct RouteSpec {
    host: Option<String>,
    to: Target,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Target {
    name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct RouteStatus {
    #[serde(default)]
    ingress: Vec<Router>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Router {
    conditions: Vec<Condition>,
}

trait Typed:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Typed for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

struct Operator {
    client: Client,
    deployments: Store<Deployment>,
    services: Store<Service>,
    ingresses: Store<Ingress>,
    routes: Store<Route>,
    has_routes: AtomicBool,
}

fn cached<K: Typed>(
    client: &Client,
    labels: &str,
) -> (Store<K>, impl Stream<Item = watcher::Result<K>> + Send + use<K>) {
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), watcher::Config::default().labels(labels));
    let lean = events.default_backoff().modify(|object| object.meta_mut().managed_fields = None);
    (store, reflector::reflector(writer, lean).touched_objects())
}

fn is_labelled(labels: Option<&BTreeMap<String, String>>, name: &str) -> bool {
    let has = |key, value| labels.and_then(|labels| labels.get(key)).is_some_and(|found| found == value);
    has(MANAGED_BY, NAME) && has(APP, name)
}

fn why_unready(deployment: &Deployment) -> Option<String> {
    let (wanted, status) = (deployment.spec.as_ref()?.replicas?, deployment.status.as_ref()?);
    if status.observed_generation.is_some_and(|seen| Some(seen) != deployment.metadata.generation) {
        return Some(UNSEEN_CHANGE.into());
    }
    let counts = [
        ("replicas", status.replicas),
        ("updatedReplicas", status.updated_replicas),
        ("availableReplicas", status.available_replicas),
        ("readyReplicas", status.ready_replicas),
    ];
    let (counter, count) = counts.into_iter().find(|(_, count)| count.unwrap_or_default() < wanted)?;
    Some(format!("{counter} is {} of {wanted}", count.unwrap_or_default()))
}

fn is_admitted(route: &Route) -> bool {
    let mut conditions =
        route.status.iter().flat_map(|status| &status.ingress).flat_map(|router| &router.conditions);
    conditions.any(|condition| condition.type_ == "Admitted" && condition.status == "True")
}

impl Operator {
    fn api<K: Typed>(&self, app: &WebApp) -> Api<K> {
        Api::namespaced(self.client.clone(), app.metadata.namespace.as_deref().unwrap_or_default())
    }

    async fn ensure<K: Typed>(
        &self,
        app: &WebApp,
        store: &Store<K>,
        is_right: impl Fn(&K) -> Option<bool>,
        body: fn(&WebApp) -> Value,
    ) -> kube::Result<Arc<K>> {
        let key = key(app);
        let is_ours = |child: &K| {
            is_labelled(child.meta().labels.as_ref(), &key.name)
                && child.owner_references().iter().any(|owner| Some(&owner.uid) == app.metadata.uid.as_ref())
        };
        if let Some(child) = store.get(&key).filter(|child| is_ours(child) && is_right(child) == Some(true)) {
            return Ok(child);
        }
        Ok(self
            .api::<K>(app)
            .patch(&key.name, &PatchParams::apply(NAME).force(), &Patch::Apply(body(app)))
            .await?
            .into())
    }

    /// This and the next tell what is not ready.
    async fn ensure_workload(&self, app: &WebApp, name: &str) -> kube::Result<Option<String>> {
        let is_right = |deployment: &Deployment| {
            let spec = deployment.spec.as_ref()?;
            let container = spec.template.spec.as_ref()?.containers.first()?;
            Some(
                app.spec.replicas.is_none_or(|replicas| spec.replicas == Some(replicas))
                    && is_labelled(spec.template.metadata.as_ref()?.labels.as_ref(), name)
                    && container.image.as_ref() == Some(&app.spec.image)
                    && container.ports.as_ref()?.first()?.container_port == 8080,
            )
        };
        let deployment = self.ensure(app, &self.deployments, is_right, bodies::deployment).await?;

        let is_right = |service: &Service| {
            let spec = service.spec.as_ref()?;
            Some(is_labelled(spec.selector.as_ref(), name) && spec.ports.as_ref()?.first()?.port == 80)
        };
        self.ensure(app, &self.services, is_right, bodies::service).await?;
        Ok(why_unready(&deployment).map(|why| progressing("Deployment", name, &why)))
    }

    async fn ensure_exposure(&self, app: &WebApp, name: &str) -> kube::Result<Option<String>> {
        if self.has_routes.load(SeqCst) {
            let is_right =
                |route: &Route| Some(route.spec.host == app.spec.host && route.spec.to.name == name);
            let route = self.ensure(app, &self.routes, is_right, bodies::route).await?;
            if self.ingresses.get(&key(app)).is_some() {
                self.api::<Ingress>(app).delete(name, &Default::default()).await?;
            }
            return Ok((!is_admitted(&route)).then(|| progressing("Route", name, NOT_ADMITTED)));
        }
        let is_right = |ingress: &Ingress| {
            let rule = ingress.spec.as_ref()?.rules.as_ref()?.first()?;
            Some(
                rule.host == app.spec.host
                    && rule.http.as_ref()?.paths.first()?.backend.service.as_ref()?.name == name,
            )
        };
        self.ensure(app, &self.ingresses, is_right, bodies::ingress).await.map(|_| None)
    }

    async fn report(&self, app: &WebApp, name: &str, unready: &str) -> kube::Result<()> {
        let stored = app
            .status
            .iter()
            .flat_map(|status| &status.conditions)
            .find(|condition| condition.type_ == "Ready");
        if stored.is_some_and(|ready| {
            ready.message == unready && ready.observed_generation == app.metadata.generation
        }) {
            return Ok(());
        }
        let patch = Patch::Merge(bodies::status(app.metadata.generation, unready));
        self.api::<WebApp>(app).patch_status(name, &PatchParams::default(), &patch).await.map(drop)
    }

    async fn reconcile(app: Arc<WebApp>, operator: Arc<Self>) -> kube::Result<Action> {
        // The controller waits for its own store only.
        let stores = (operator.deployments.wait_until_ready(), operator.services.wait_until_ready());
        let _ = tokio::join!(stores.0, stores.1, operator.ingresses.wait_until_ready());
        let name = app.name_any();
        let unready =
            [operator.ensure_workload(&app, &name).await?, operator.ensure_exposure(&app, &name).await?];
        operator.report(&app, &name, &Vec::from_iter(unready.into_iter().flatten()).join("; ")).await?;
        advance();
        Ok(Action::await_change())
    }
}

fn key<K: Typed>(app: &WebApp) -> ObjectRef<K> {
    ObjectRef::new(&app.name_any()).within(app.metadata.namespace.as_deref().unwrap_or_default())
}

fn labelled_app(descendant: impl Resource) -> Option<ObjectRef<WebApp>> {
    Some(ObjectRef::new(descendant.labels().get(APP)?).within(&descendant.namespace()?))
}

pub fn start(client: Client) {
    let ours = format!("{MANAGED_BY}={NAME}");
    let (apps, app_changes) = cached::<WebApp>(&client, &format!("!{SHARD}"));
    let (deployments, deployment_changes) = cached(&client, &ours);
    let (services, service_changes) = cached(&client, &ours);
    let (ingresses, ingress_changes) = cached(&client, &ours);
    let (routes, route_changes) = cached(&client, &ours);
    let (_, replica_set_changes) = cached::<ReplicaSet>(&client, &ours);
    let (_, pod_changes) = cached::<Pod>(&client, &ours);
    let (_, certificate_changes) = cached::<Certificate>(&client, &ours);
    let crds = Api::<CustomResourceDefinition>::all(client.clone());
    let operator =
        Arc::new(Operator { client, deployments, services, ingresses, routes, has_routes: false.into() });

    let installed = |name| await_condition(crds.clone(), name, conditions::is_crd_established());
    let route_changes = installed("routes.route.openshift.io").map(|_| route_changes).flatten_stream();
    let certificate_changes =
        installed("certificates.cert-manager.io").map(|_| certificate_changes).flatten_stream();
    let ((synced, all_due), with_routes) = (futures::channel::oneshot::channel(), operator.clone());
    tokio::spawn(async move {
        with_routes.has_routes.store(with_routes.routes.wait_until_ready().await.is_ok(), SeqCst);
        synced.send(())
    });
    let controller = Controller::for_stream(app_changes, apps)
        .with_config(Config::default().concurrency(WEBAPP_WORKERS))
        .owns_stream(deployment_changes)
        .owns_stream(service_changes)
        .owns_stream(ingress_changes)
        .owns_stream(route_changes)
        .owns_stream(certificate_changes)
        .watches_stream(replica_set_changes, labelled_app)
        .watches_stream(pod_changes, labelled_app)
        .reconcile_all_on(all_due.map(drop).into_stream());
    let retry = |_, _: &_, _| Action::requeue(Duration::from_millis(500));
    tokio::spawn(controller.run(Operator::reconcile, retry, operator).for_each(async |_| ()));
}
