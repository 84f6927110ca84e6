//! Other clusters, on two real servers.

mod children;
mod each;
mod identity;
mod outages;
mod reads;
mod secrets;
mod worlds;

use std::sync::Arc;

use k8s_openapi::ByteString;

use crate::{examples::webapp::child, support::*};

pub const LABEL: &str = "dynwatch/cluster";
const EDGE: &str = "edge";
/// In an App's spec, the operator's own cluster.
const HOME: &str = "home";

/// Apps at home, whose `spec.children` holds manifests by the name of a cluster.
struct Rig {
    home: Scene,
    edge: Scene,
    /// The operator's way to `edge`, as a user who has rights only in the scene.
    proxy: Proxy,
}

/// Waits for no cluster, and prunes whatever it could reach. So only dynwatch keeps the others' children safe.
async fn reconcile(app: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
    for (place, manifests) in app.data["spec"]["children"].as_object().into_iter().flatten() {
        let (namespace, name) = place.split_once('/').unwrap_or((cx.key().namespace(), place));
        let there = if place == HOME { Ok(Some(cx.clone())) } else { cx.in_cluster(namespace, name).await };
        let there = match there {
            Ok(Some(there)) => there,
            Ok(None) | Err(Error::Unavailable(_)) => continue,
            Err(error) => return Err(error.into()),
        };
        for manifest in manifests.as_array().into_iter().flatten() {
            let [version, kind] = ["apiVersion", "kind"].map(|field| manifest[field].as_str().unwrap());
            if let Some(handle) = there.owns(Watch::dynamic(format!("{version}/{kind}").parse()?)).await? {
                let applied = there.apply(&handle, Partial::new(manifest.clone())).await?;
                let children = cx.children()?;
                assert!(
                    children.iter().any(|child| child.entry().uid() == applied.uid()),
                    "{applied:?} is not in {children}"
                );
            }
        }
    }
    cx.set_condition(cx.dependencies_condition());
    Ok(Action::done().prune())
}

fn controller(scene: &Scene, manager: &Manager) -> Controller<DynamicObject> {
    Controller::new("apps", &scene.watch(manager, "App")).may_own_any()
}

/// A user with rights on all kinds in the scene's namespace.
pub async fn tenant(scene: &Scene, name: &str) -> Result<User> {
    let user = scene.cluster.user(&scene.ns, name).await?;
    user.grant(None, "namespaces", &["get"]).await?;
    user.grant(Some(&scene.ns), "*.*", OPERATE).await?;
    Ok(user)
}

/// `config` must lead through a proxy.
pub fn kubeconfig(scene: &Scene, config: &Config) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(scene.cluster.kubeconfig(config)?)?)?)
}

/// It confines the watches to its own namespace.
pub fn secret(namespace: &str, name: &str, key: &str, kubeconfig: &Value) -> Value {
    let metadata = json!({"labels": {LABEL: ""}, "annotations": {"dynwatch/namespaces": namespace}});
    let data = json!({key: ByteString(kubeconfig.to_string().into())});
    merged(child("v1", "Secret", namespace, name), json!({"metadata": metadata, "data": data}))
}

async fn uid_of(scene: &Scene) -> Result<String> {
    let system = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system"}});
    Ok(scene.cluster.wait_for(&system, exists).await?["metadata"]["uid"].as_str().unwrap().into())
}

async fn reaches(manager: &Manager, name: &str, state: ClusterState, part: &str) -> Result<()> {
    let is_it = |status: &ClusterStatus| {
        status.name.name() == name && status.state == state && status.message.contains(part)
    };
    let waited = until("the state", || manager.clusters().iter().any(is_it)).await;
    waited.map_err(|_| anyhow::anyhow!("never {state:?} {part:?}: {:?}", manager.clusters()))
}

impl Rig {
    async fn new() -> Result<Self> {
        let home = Scene::new().await?;
        Self::between(home.clone(), home.abroad().await?).await
    }

    async fn between(home: Scene, edge: Scene) -> Result<Self> {
        home.install("App").await?;
        let proxy = Proxy::start_http2(tenant(&edge, "hub").await?.config()).await?;
        let rig = Self { home, edge, proxy };
        rig.register(EDGE, &rig.proxy.config()).await?;
        Ok(rig)
    }

    async fn register(&self, name: &str, config: &Config) -> Result<Value> {
        let secret = secret(&self.home.ns, name, "kubeconfig", &kubeconfig(&self.edge, config)?);
        Ok(self.home.cluster.apply(&secret).await?)
    }

    async fn unregister(&self, name: &str) -> Result<()> {
        Ok(self.home.cluster.delete(&child("v1", "Secret", &self.home.ns, name)).await?)
    }

    fn manager(&self, builder: ManagerBuilder) -> Result<Manager> {
        let manager = builder.namespaces([&self.home.ns]).build()?;
        manager.add_clusters_from(ClusterSecrets::labelled(LABEL))?;
        Ok(manager)
    }

    fn build(&self, builder: ManagerBuilder) -> Result<(Manager, Journal)> {
        let manager = self.manager(builder)?;
        let journal = add(&manager, controller(&self.home, &manager), reconcile);
        Ok((manager, journal))
    }

    fn start(&self) -> Result<(Manager, Journal, Running)> {
        let (manager, journal) = self.build(self.home.builder())?;
        let running = run(&manager);
        Ok((manager, journal, running))
    }

    fn maps(&self, names: &[&str]) -> Value {
        names.iter().map(|name| config_map(&self.home.ns, name)).collect()
    }

    async fn want(&self, app: &str, children: Value) -> Result<Value> {
        self.home.create_with("App", app, json!({"spec": {"children": children}})).await
    }

    /// Has the App `app` with these ConfigMaps in the edge cluster.
    async fn settle(&self, names: &[&str]) -> Result<Value> {
        let app = self.want("app", json!({EDGE: self.maps(names)})).await?;
        for name in names {
            self.edge.until("ConfigMap", name, exists).await?;
        }
        self.says(&app, "DependenciesReady", "True").await
    }

    /// Waits for a condition of this generation whose status, reason and message, in that order, hold `part`.
    async fn says(&self, app: &Value, type_: &str, part: &str) -> Result<Value> {
        let says = |now: &Value| {
            let found = condition(now, type_);
            let text = ["status", "reason", "message"].map(|field| found[field].as_str().unwrap_or_default());
            // `Held` and `Stranded` have none.
            found["observedGeneration"]
                .as_u64()
                .is_none_or(|seen| Some(seen) >= app["metadata"]["generation"].as_u64())
                && text.join(" ").contains(part)
        };
        Ok(self.home.cluster.wait_for(app, says).await?)
    }

    /// Does what the condition `Stranded` suggests.
    async fn give_up(&self, stranded: &Value) -> Result<Value> {
        let message = condition(stranded, "Stranded")["message"].as_str().unwrap();
        let order = message.split_whitespace().find_map(|word| word.split_once('=')).unwrap();
        let annotations = json!({"metadata": {"annotations": {order.0: order.1}}});
        Ok(self.home.cluster.patch(stranded, annotations).await?)
    }

    fn deletes(&self) -> usize {
        self.proxy.count(|request| request.method() == "DELETE")
    }
}

/// The clusters and kinds that an App has on record, less the hashes of their namespaces.
fn record(app: &Value) -> Value {
    let plain = |part: &str| match part.split_once('~') {
        Some((tag, rest)) => format!("{tag}={}", rest.split_once('=').unwrap().1),
        None => part.into(),
    };
    let text = app["metadata"]["annotations"]["clusters.test.dynwatch/apps"].as_str();
    json!(text.map(|text| Vec::from_iter(text.split(';').map(plain)).join(";")))
}
