//! One bad pass cannot destroy data, and one tenant cannot stop another.

mod brake;
mod data;
mod keep;
mod pause;
mod rollout;
mod shards;
mod tenants;

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use kube::api::PropagationPolicy;

use crate::{examples::webapp::child, support::*};

const CLAIM: &str = "v1/PersistentVolumeClaim";
const SECRET: &str = "v1/Secret";
const MAP: &str = "v1/ConfigMap";
const DEPLOYMENT: &str = "apps/v1/Deployment";

/// What a release of the operator wants for an App.
type Wants = Arc<dyn Fn(&DynamicObject) -> Vec<Value> + Send + Sync>;
type Options = fn(Controller<DynamicObject>) -> Controller<DynamicObject>;

/// Apps, and releases of an operator for them that has only its derived role.
struct Fleet {
    scene: Scene,
    proxy: Proxy,
    kinds: Vec<String>,
    has_lease: bool,
    options: Options,
}

/// The children in the App's `spec.children`.
fn as_listed(app: &DynamicObject) -> Vec<Value> {
    app.data["spec"]["children"].as_array().cloned().unwrap_or_default()
}

fn nothing(_: &DynamicObject) -> Vec<Value> {
    Vec::new()
}

impl Fleet {
    /// The operator owns `kinds`, and may publish Events.
    async fn new(kinds: &[&str]) -> Result<Self> {
        let scene = Scene::new().await?;
        scene.install("App").await?;
        let fleet = Self::without_events(scene, kinds).await?;
        let user = fleet.scene.cluster.user(&fleet.scene.ns, &fleet.scene.ns).await?;
        user.grant(Some(&fleet.scene.ns), "events.events.k8s.io", &["create", "patch"]).await?;
        Ok(fleet)
    }

    /// The scene has the CRD of Apps.
    async fn without_events(scene: Scene, kinds: &[&str]) -> Result<Self> {
        let kinds = Vec::from_iter(kinds.iter().map(|kind| kind.replace("GROUP", &scene.group)));
        let mut config = scene
            .under_derived_role(|manager| declare(&scene, &kinds, manager, |it| it, Arc::new(nothing)))
            .await?;
        config.default_namespace = scene.ns.clone();
        Ok(Self {
            proxy: Proxy::start_http2(config).await?,
            scene,
            kinds,
            has_lease: false,
            options: |it| it,
        })
    }

    async fn with_lease(self) -> Result<Self> {
        let user = self.scene.cluster.user(&self.scene.ns, &self.scene.ns).await?;
        user.grant(
            Some(&self.scene.ns),
            "leases.coordination.k8s.io",
            &["get", "list", "watch", "create", "update"],
        )
        .await?;
        Ok(Self { has_lease: true, ..self })
    }

    fn build(
        &self,
        builder: ManagerBuilder,
        wants: impl Fn(&DynamicObject) -> Vec<Value> + Send + Sync + 'static,
    ) -> Result<Manager> {
        let election = LeaderElection::new().namespace(&self.scene.ns).pausable();
        let manager = if self.has_lease { builder.leader_election(election) } else { builder }.build()?;
        declare(&self.scene, &self.kinds, &manager, self.options, Arc::new(wants))?;
        Ok(manager)
    }

    fn start(
        &self,
        wants: impl Fn(&DynamicObject) -> Vec<Value> + Send + Sync + 'static,
    ) -> Result<(Manager, Running)> {
        let manager = self.build(builder(self.proxy.config()).history(16, 1000), wants)?;
        let running = run(&manager);
        Ok((manager, running))
    }

    async fn plan(&self, wants: fn(&DynamicObject) -> Vec<Value>) -> Result<Plan> {
        Ok(self.build(builder(self.proxy.config()).planning(), wants)?.plan().await?)
    }

    fn object(&self, kind: &str, name: &str) -> Value {
        let (api_version, kind) = kind.rsplit_once('/').unwrap();
        child(api_version, kind, &self.scene.ns, name)
    }

    fn child(&self, kind: &str, name: &str, fields: Value) -> Value {
        merged(self.object(kind, name), fields)
    }

    /// `Null` if there is no such object.
    async fn get(&self, object: &Value) -> Result<Value> {
        Ok(self.scene.cluster.get(object).await?.unwrap_or_default())
    }

    async fn all(&self, kind: &str) -> Result<Vec<Value>> {
        let (api_version, kind) = kind.rsplit_once('/').unwrap();
        let root = if api_version == "v1" { "api" } else { "apis" };
        let path = format!("/{root}/{api_version}/namespaces/{}/{}s", self.scene.ns, kind.to_lowercase());
        let list: Value =
            self.scene.cluster.client()?.request(http::Request::get(path).body(Vec::new())?).await?;
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }

    async fn until_all(&self, kind: &str, holds: impl Fn(&[Value]) -> bool) -> Result<()> {
        Ok(eventually(kind, || async { holds(&self.all(kind).await.unwrap()) }).await?)
    }

    fn app_kind(&self) -> String {
        format!("{}/v1/App", self.scene.group)
    }

    async fn create_apps(&self, count: usize) -> Result<()> {
        let create = async |number| self.scene.create("App", &format!("a{number}")).await.map(drop);
        futures::stream::iter(0..count).map(create).buffer_unordered(8).try_collect().await
    }

    /// Edits the App `a`, and waits for a pass over that edit.
    async fn want(&self, children: &[&Value]) -> Result<Value> {
        let app = self.scene.create_with("App", "a", json!({"spec": {"children": children}})).await?;
        self.scene.until("App", "a", |now| now["status"]["seen"] == app["metadata"]["generation"]).await
    }

    /// Waits for a whole pass over the App `a` that no edit has asked for.
    async fn poke(&self) -> Result<()> {
        self.poke_app("a").await
    }

    async fn poke_app(&self, name: &str) -> Result<()> {
        // The second begins only when the first has ended.
        for _ in 0..2 {
            let mark = fastrand::u32(..).to_string();
            self.scene.patch("App", name, json!({"metadata": {"labels": {"poke": mark}}})).await?;
            self.scene.until("App", name, |app| app["status"]["poke"] == mark).await?;
        }
        Ok(())
    }

    /// Waits until the App's condition `Held` names `child`, and gives its message.
    async fn held(&self, app: &str, reason: &str, child: &str) -> Result<String> {
        let says_so = |app: &Value| {
            let held = condition(app, "Held");
            held["status"] == "True"
                && held["reason"] == reason
                && held["message"].to_string().contains(child)
        };
        Ok(condition(&self.scene.until("App", app, says_so).await?, "Held")["message"]
            .as_str()
            .unwrap()
            .into())
    }

    async fn is_free(&self, app: &str) -> Result<()> {
        self.scene.until("App", app, |app| condition(app, "Held").is_null()).await.map(drop)
    }

    /// Does what kubectl would, for the command that `text` ends in.
    async fn run_command(&self, text: &str) -> Result<()> {
        let command = &text[text.rfind("kubectl").unwrap()..];
        let words = Vec::from_iter(command.split_whitespace());
        assert_eq!(words[..5], ["kubectl", "annotate", "--overwrite", "-n", &self.scene.ns]);
        let (kind, name) = words[5].split_once('/').unwrap();
        let kind = match kind {
            "lease" => "coordination.k8s.io/v1/Lease".into(),
            "ConfigMap" => MAP.into(),
            app => Some(self.app_kind()).filter(|_| app == format!("App.{}", self.scene.group)).unwrap(),
        };
        let change = |word: &&str| match word.split_once('=') {
            Some((name, value)) => (name.to_owned(), json!(value)),
            None => (word.strip_suffix('-').unwrap().into(), Value::Null),
        };
        let annotations = Value::from_iter(words[6..].iter().map(change));
        self.scene
            .cluster
            .patch(&self.object(&kind, name), json!({"metadata": {"annotations": annotations}}))
            .await?;
        Ok(())
    }

    async fn annotate(&self, object: &Value, name: &str, value: Option<&str>) -> Result<Value> {
        Ok(self.scene.cluster.patch(object, json!({"metadata": {"annotations": {name: value}}})).await?)
    }

    fn deletes(&self) -> usize {
        self.proxy.count(|request| request.method() == "DELETE")
    }

    async fn warned(&self, reason: &str, part: &str) -> Result<()> {
        let is_it = |event: &k8s_openapi::api::events::v1::Event| {
            event.reason.as_deref() == Some(reason)
                && event.note.as_ref().is_some_and(|note| note.contains(part))
        };
        eventually(reason, || async { events(&self.scene).await.unwrap().iter().any(is_it) }).await?;
        assert!(!logged(&["WARN", &self.scene.ns, part]).is_empty(), "{part} is not in the log");
        Ok(())
    }
}

/// A child's field `options` lists those of its apply.
fn declare(scene: &Scene, kinds: &[String], manager: &Manager, options: Options, wants: Wants) -> Result<()> {
    let apps = manager.watch(scene.describe("App").plural("apps").namespaces([&scene.ns]))?;
    let mut controller = Controller::new("apps", &apps);
    let mut watches = BTreeMap::new();
    for kind in kinds {
        let name = kind.rsplit('/').next().unwrap();
        let watch = Watch::dynamic(kind.parse()?).plural(&format!("{}s", name.to_lowercase()));
        let is_global = ["Namespace", "CustomResourceDefinition"].contains(&name);
        let watch = manager.watch(if is_global { watch } else { watch.namespaces([&scene.ns]) })?;
        controller = controller.owns(&watch);
        watches.insert(name.to_owned(), watch);
    }
    let watches = Arc::new(watches);
    manager.add_fn(options(controller), (watches, wants), async |app, cx, (watches, wants)| {
        for mut body in wants(&app) {
            let watch = &watches[body["kind"].as_str().unwrap()];
            let options = body.as_object_mut().unwrap().remove("options").unwrap_or_default();
            if watch.installed()?.is_none()
                || (options == "fallback" && watches["Route"].installed()?.is_some())
            {
                continue;
            }
            if options == "delete" {
                let cache = watch.installed()?.unwrap();
                if let Some(entry) =
                    cache.entry(cx.key().namespace(), body["metadata"]["name"].as_str().unwrap())?
                {
                    cx.delete(watch, &entry).await?;
                }
                continue;
            }
            let apply = cx.apply(watch, Partial::new(body));
            match options.as_str() {
                Some("once") => apply.once(),
                Some("initial") => apply.initial("stringData.password"),
                Some("adopt") => apply.adopt(),
                Some("shared") => apply.shared(),
                Some("replace") => apply.replace(PropagationPolicy::Background),
                _ => apply,
            }
            .await?;
        }
        cx.set_status(json!({"seen": app.metadata.generation, "poke": app.labels().get("poke")}));
        Ok(Action::done().prune())
    })?;
    Ok(())
}

fn with(child: &Value, options: &str) -> Value {
    merged(child.clone(), json!({"options": options}))
}

fn claim_spec(class: &str) -> Value {
    json!({"spec": {"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": {"requests": {"storage": "1Gi"}}}})
}

/// A claim lingers for its finalizer, since no controller manager runs.
fn is_going(object: &Value) -> bool {
    object.is_null() || exists(&object["metadata"]["deletionTimestamp"])
}

fn held_count(manager: &Manager, guard: &str) -> f64 {
    metric(&manager.metrics(), "dynwatch_held", &[guard]).unwrap()
}

fn failures(manager: &Manager) -> f64 {
    metric(&manager.metrics(), "controller_runtime_reconcile_errors_total", &[]).unwrap()
}
