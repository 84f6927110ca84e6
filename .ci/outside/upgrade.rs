//! One operator, built on 0.1 and on the packages. Each takes the other's place, under the role that 0.1 has derived.

use dynwatch_testkit::{Cluster, Crd, eventually};
use futures::{FutureExt, channel::oneshot, future::LocalBoxFuture};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const RELEASES: [(&str, Start); 3] = [("0.1", old::start), ("now", new::start), ("0.1", old::start)];

/// Gives the operator's task once it is ready. That runs until the receiver completes, and tells if it has ended well.
type Start = fn(kube::Config, oneshot::Receiver<()>) -> LocalBoxFuture<'static, Result<JoinHandle<bool>>>;

fn child(api_version: &str, kind: &str, namespace: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
    fields["metadata"] = json!({"namespace": namespace, "name": name});
    fields
}

fn map(namespace: &str, name: &str) -> Value {
    child("v1", "ConfigMap", namespace, name, json!({"data": {"a": "1"}}))
}

/// The server normalises the CPU, defaults the ports and turns `stringData` into `data`.
fn lasting_children() -> [Value; 6] {
    let labels = json!({"app": "shop"});
    let container = json!({"name": "web", "image": "web", "resources": {"limits": {"cpu": "2000m"}}});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let deployment = json!({"spec": {"selector": {"matchLabels": labels}, "template": template}});
    [
        child("apps/v1", "Deployment", "default", "web", deployment),
        child("v1", "Service", "default", "web", json!({"spec": {"ports": [{"port": 80}]}})),
        child("v1", "Secret", "default", "web", json!({"stringData": {"password": "secret"}})),
        child("upgrade.test/v1", "Route", "default", "web", json!({"spec": {"to": "web"}})),
        map("kube-public", "far"),
        map("default", "shared"),
    ]
}

macro_rules! operator {
    ($module:ident, $dynwatch:ident, $release:literal) => {
        mod $module {
            use $dynwatch::{Action, Controller, LeaderElection, Manager, Partial, Watch};

            use super::*;

            pub fn manager(config: kube::Config) -> Result<Manager> {
                let manager = Manager::builder(config, "upgrade").leader_election(LeaderElection::new()).build()?;
                let watch = |manifest: &Value| -> Result<_> {
                    let [api_version, kind] = ["apiVersion", "kind"].map(|field| manifest[field].as_str().unwrap());
                    let watch = Watch::dynamic(format!("{api_version}/{kind}").parse()?);
                    Ok(manager.watch(watch.plural(&format!("{}s", kind.to_lowercase())))?)
                };
                let apps = watch(&json!({"apiVersion": "upgrade.test/v1", "kind": "App"}))?;
                let watches: Vec<_> = lasting_children()[..5].iter().map(watch).collect::<Result<_>>()?;
                let controller = Controller::new("apps", &apps).finalizer("upgrade.test/cleanup");
                let controller = watches.iter().fold(controller, |controller, watch| controller.owns(watch));
                manager.add_fn(controller, watches, |_, cx, watches| async move {
                    let [own @ .., shared] = lasting_children();
                    for (watch, child) in watches.iter().zip(own) {
                        cx.apply(watch, Partial::new(child)).await?;
                    }
                    cx.apply(&watches[4], Partial::new(shared)).shared().await?;
                    cx.apply(&watches[4], Partial::new(map("default", $release))).await?;
                    cx.set_status(json!({"release": $release}));
                    cx.set_condition(cx.dependencies_condition());
                    Ok(Action::done().prune())
                })?;
                Ok(manager)
            }

            pub fn start(
                config: kube::Config,
                stop: oneshot::Receiver<()>,
            ) -> LocalBoxFuture<'static, Result<JoinHandle<bool>>> {
                Box::pin(async {
                    let manager = manager(config)?;
                    let running = tokio::spawn(manager.clone().run(stop).map(|ending| ending.is_ok()));
                    eventually("readiness", || async { manager.check_ready().is_ok() }).await?;
                    Ok(running)
                })
            }
        }
    };
}
operator!(old, dynwatch_0_1, "0.1");
operator!(new, dynwatch, "now");

/// All of each child but the server's bookkeeping: its UID, generation, spec and data too.
async fn stored_children(cluster: &Cluster) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for child in lasting_children() {
        let mut stored = cluster.get(&child).await?.ok_or("a child is missing")?;
        (stored["metadata"]["resourceVersion"], stored["metadata"]["managedFields"]) = Default::default();
        all.push(stored);
    }
    Ok(all)
}

#[tokio::test]
async fn no_child_is_replaced_or_rolled_by_an_upgrade_or_by_going_back() -> Result {
    let cluster = Cluster::start().await?;
    let apps = Crd::new("upgrade.test", "App", "apps");
    cluster.install(&apps).await?;
    cluster.install(&Crd::new("upgrade.test", "Route", "routes")).await?;
    let config = cluster.user("default", "upgrade").await?.config();
    for role in old::manager(config.clone())?.rbac(dynwatch_0_1::Rbac::new("default", "upgrade"))? {
        cluster.apply(&role).await?;
    }
    let app = cluster.apply(&apps.object("default", "shop")).await?;

    let (mut first, mut before) = (None, None);
    for (release, start) in RELEASES {
        // As in a rolling update, it starts beside the one before, and gets the Lease when that stops.
        let (stop, stopped) = oneshot::channel();
        let running = start(config.clone(), stopped).await?;
        if let Some((earlier, stop, running)) = before.replace((release, stop, running)) {
            drop(stop);
            assert!(running.await?, "{earlier} has not stopped cleanly");
            // Each prunes what only the other has wanted.
            cluster.wait_for(&map("default", earlier), Value::is_null).await?;
        }
        let app = cluster.wait_for(&app, |app| app["status"]["release"] == release).await?;
        let now = (
            stored_children(&cluster).await?,
            json!([app["metadata"]["finalizers"], app["status"]["conditions"]]),
        );
        assert_eq!(&now, first.get_or_insert_with(|| now.clone()), "under {release}");
    }

    cluster.delete(&app).await?;
    cluster.wait_for(&app, Value::is_null).await?;
    assert_eq!(cluster.get(&map("kube-public", "far")).await?, None);
    Ok(())
}
