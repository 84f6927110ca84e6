//! What the tests share.

mod journal;
mod logs;
mod process;
mod scene;
mod states;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use anyhow::Result;
pub use dynwatch::*;
pub use dynwatch_testkit::{
    Balancer, Cluster, Crd, Fault, Proxy, Request, Stop, User, eventually, read_manifests, within,
};
use futures::future::OptionFuture;
pub use journal::{Call, Hook, Journal};
pub use k8s_openapi::api::core::v1::ConfigMap;
pub use kube::{Config, ResourceExt, core::DynamicObject};
pub use logs::logged;
pub use parking_lot::Mutex;
pub use process::{Process, fetch};
pub use scene::{Scene, cluster_in_memory, cluster_with_operator};
pub use serde_json::{Value, json};
pub use states::states;
use tokio::{sync::oneshot, task::JoinHandle};

pub type Dynamic = Handle<DynamicObject>;
pub type Cx = Context<DynamicObject>;

pub const POLL: Duration = Duration::from_millis(200);
/// The name of an object that only shows how far events have got; see `Rig::flush`.
pub const MARKER: &str = "marker";
pub const OPERATE: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];
pub const CRDS: &str = "customresourcedefinitions.apiextensions.k8s.io";
pub const READ: &[&str] = &["list", "watch"];

pub fn crd(group: &str, kind: &str) -> Crd {
    Crd::new(group, kind, &format!("{}s", kind.to_lowercase()))
}

pub fn config_map(namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}})
}

pub fn named(name: &str) -> Partial {
    Partial::new(json!({"metadata": {"name": name}}))
}

pub fn merged(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(fields) if base.is_object() => {
            fields.into_iter().for_each(|(name, value)| base[&name] = merged(base[&name].take(), value));
            base
        }
        more => more,
    }
}

pub fn owned_by(owner: &Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
    json!({"metadata": {"ownerReferences": [reference]}})
}

pub fn managers(object: &Value) -> Vec<&str> {
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries.filter_map(|entry| entry["manager"].as_str()).collect()
}

/// What `kubectl get -o yaml`, an edit of the name, and `kubectl create` would send.
pub fn copy_of(object: &Value, name: &str) -> Value {
    merged(object.clone(), json!({"metadata": {"name": name, "uid": null, "resourceVersion": null}}))
}

/// Creates an object, as opposed to applying it.
pub async fn post(cluster: &Cluster, collection: &str, object: &Value) -> Result<Value> {
    let request =
        kube::core::Request::new(collection).create(&Default::default(), object.to_string().into())?;
    Ok(cluster.client()?.request(request).await?)
}

pub fn config_maps_in(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps")
}

pub async fn events(scene: &Scene) -> Result<Vec<k8s_openapi::api::events::v1::Event>> {
    Ok(kube::Api::namespaced(scene.cluster.client()?, &scene.ns).list(&Default::default()).await?.items)
}

pub fn base64_decoded(value: &Value) -> String {
    String::from_utf8(serde_json::from_value::<k8s_openapi::ByteString>(value.clone()).unwrap().0).unwrap()
}

/// Whether the server is of Kubernetes 1.`minor` or later. If not, it says that `what` is left out.
pub async fn is_at_least(cluster: &Cluster, minor: u32, what: &str) -> Result<bool> {
    use std::io::Write;
    let found: u32 = cluster.client()?.apiserver_version().await?.minor.trim_end_matches('+').parse()?;
    if found < minor {
        // Past the harness, which shows no output of a test that passes.
        writeln!(std::io::stderr(), "NOT RUN on 1.{found}: {what}")?;
    }
    Ok(found >= minor)
}

/// An older server refuses those of cert-manager and of OLM.
pub async fn takes_upstream_crds(cluster: &Cluster) -> Result<bool> {
    is_at_least(cluster, 30, "the CRDs of cert-manager and OLM").await
}

/// A printed webhook configuration, as this server takes it.
pub async fn fitted(cluster: &Cluster, mut configuration: Value) -> Result<Value> {
    if !is_at_least(cluster, 27, "the conditions of printed hooks").await? {
        for hook in configuration["webhooks"].as_array_mut().unwrap() {
            hook.as_object_mut().unwrap().remove("matchConditions");
        }
    }
    Ok(configuration)
}

pub fn exists(object: &Value) -> bool {
    !object.is_null()
}

/// `Null` if the object has no such condition.
pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == type_).unwrap_or(&Value::Null)
}

/// A config or a client.
pub trait Reach: dynwatch_testkit::Connection + Clone + Send + Sync {
    fn builder(self, name: &str) -> ManagerBuilder;
    fn client(self) -> Result<kube::Client>;
}

impl Reach for Config {
    fn builder(self, name: &str) -> ManagerBuilder {
        Manager::builder(self, name)
    }

    fn client(self) -> Result<kube::Client> {
        Ok(self.try_into()?)
    }
}

impl Reach for kube::Client {
    fn builder(self, name: &str) -> ManagerBuilder {
        Manager::with_client(self, name)
    }

    fn client(self) -> Result<kube::Client> {
        Ok(self)
    }
}

pub fn builder(connection: impl Reach) -> ManagerBuilder {
    logs::capture();
    connection.builder("test").poll_interval(POLL)
}

pub fn manager(connection: impl Reach) -> Manager {
    builder(connection).build().unwrap()
}

pub struct Running {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

/// Runs until the result is stopped or dropped.
pub fn run(manager: &Manager) -> Running {
    let (stop, stopped) = oneshot::channel();
    Running { stop, task: tokio::spawn(manager.clone().run(stopped)) }
}

impl Running {
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        Ok(self.task.await??)
    }

    /// Ends it at once, with no clean-up.
    pub async fn crash(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}

/// Adds a controller whose passes are `pass`, and gives the journal of those that have returned.
pub fn add<F>(
    manager: &Manager,
    controller: Controller<DynamicObject>,
    pass: impl Fn(Arc<DynamicObject>, Cx) -> F + Send + Sync + 'static,
) -> Journal
where
    F: Future<Output = Result<Action, Failure>> + Send,
{
    let journal = Journal::default();
    let added = manager.add_fn(controller, journal.clone(), move |object, cx, notes| {
        let passing = (cx.key().name() != MARKER).then(|| pass(object.clone(), cx));
        async move {
            let result = OptionFuture::from(passing).await.unwrap_or(Ok(Action::done()));
            notes.note(
                Hook::Reconcile,
                Key::of(&*object),
                Some(object),
                result.as_ref().err().map(ToString::to_string),
            );
            result
        }
    });
    added.unwrap();
    journal
}

#[track_caller]
pub fn until(what: &str, holds: impl Fn() -> bool) -> impl Future<Output = Result<()>> {
    let what = format!("{what} at {}", std::panic::Location::caller());
    async move { Ok(eventually(&what, || async { holds() }).await?) }
}

pub async fn reach<K>(watch: &Handle<K>, state: State) -> Result<Availability> {
    let waited = tokio::time::timeout(Duration::from_secs(60), watch.wait_for(state)).await;
    Ok(waited.map_err(|_| anyhow::anyhow!("never {state}: {}", watch.availability()))??)
}

/// The sorted names in a cache; `None` unless it is installed.
pub fn names<K>(watch: &Handle<K>) -> Option<Vec<String>> {
    let mut names: Vec<String> =
        watch.installed().ok()??.entries().iter().map(|entry| entry.name().into()).collect();
    names.sort();
    Some(names)
}

pub async fn holds<K>(watch: &Handle<K>, expected: &[&str]) -> Result<()> {
    let waited = until("the cache", || names(watch).is_some_and(|names| names == expected)).await;
    waited.map_err(|_| anyhow::anyhow!("{watch:?} holds {:?}, not {expected:?}", names(watch)))
}

/// Waits for a state whose message holds `part`.
pub async fn says<K>(watch: &Handle<K>, state: State, part: &str) -> Result<()> {
    let is_it = |now: Availability| now.state() == state && now.message().contains(part);
    until(part, || is_it(watch.availability())).await.map_err(|error| error.context(watch.availability()))
}

/// A watch that is accepted, and whose first event is an error.
pub fn in_stream(code: u16, message: &str) -> Fault {
    let event = json!({"type": "ERROR", "object": {"kind": "Status", "code": code, "message": message}});
    Fault::body(200, format!("{event}\n"))
}

/// Lifts a fault when it is awaited.
pub async fn lift(fault: dynwatch_testkit::FaultGuard) -> Result<()> {
    drop(fault);
    Ok(())
}

pub fn is_poll(request: &Request) -> bool {
    request.path() == "/apis"
}

pub fn about(plural: &'static str) -> impl Fn(&Request) -> bool + Copy {
    move |request| request.path().split('/').any(|part| part == plural)
}

pub fn watches_of(plural: &'static str) -> impl Fn(&Request) -> bool + Copy {
    move |request| about(plural)(request) && request.is_watch()
}

/// The first pages of real lists, not the one-item samples.
pub fn lists_of(plural: &'static str) -> impl Fn(&Request) -> bool + Copy {
    move |request| {
        about(plural)(request)
            && request.parameter("limit") == Some("500")
            && request.parameter("continue").is_none()
    }
}

pub fn open_watches(proxy: &Proxy, plural: &'static str) -> usize {
    proxy.count(|request| watches_of(plural)(request) && request.is_open())
}

/// Lets the manager poll `count` more times: a window for what polls and timers do. For what events do, use a marker.
pub async fn polls(proxy: &Proxy, count: usize) -> Result<()> {
    let target = proxy.count(is_poll) + count;
    Ok(within(Duration::from_secs(120), "more polls", || async { proxy.count(is_poll) >= target }).await?)
}

/// Without aggregated discovery, each poll also asks for every watched named group, and for its one version.
pub async fn requests_beside_a_poll(cluster: &Cluster, groups: usize) -> Result<usize> {
    let aggregated = cluster.client()?.list_api_groups_aggregated().await;
    Ok(if aggregated.is_ok_and(|list| !list.items.is_empty()) { 0 } else { 2 * groups })
}

/// The value of the one series whose line starts with `name{` and holds each of `labels`.
pub fn metric(text: &str, name: &str, labels: &[&str]) -> Option<f64> {
    let is_it = |line: &&str| {
        line.starts_with(&format!("{name}{{")) && labels.iter().all(|label| line.contains(label))
    };
    text.lines().find(is_it)?.rsplit(' ').next()?.parse().ok()
}

pub fn upstream_crds() -> PathBuf {
    std::env::var_os("DYNWATCH_CRDS").expect("DYNWATCH_CRDS must name the folder of upstream CRDs").into()
}

pub fn upstream_crd(name: &str) -> Value {
    read_manifests(upstream_crds().join(format!("{name}.yaml"))).unwrap().remove(0)
}

pub fn alive_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

/// A runtime for a manager alone, whose tasks can be counted apart from the test's.
pub struct Isolated(Option<tokio::runtime::Runtime>);

impl Isolated {
    pub fn new() -> Self {
        Self(Some(
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap(),
        ))
    }

    pub fn enter<T>(&self, start: impl FnOnce() -> T) -> T {
        let _entered = self.0.as_ref().unwrap().enter();
        start()
    }

    /// Leaves out the task of each connection, which must be over HTTP/2.
    pub fn own_tasks(&self, proxy: &Proxy) -> usize {
        self.tasks().saturating_sub(proxy.connections())
    }

    pub fn tasks(&self) -> usize {
        self.0.as_ref().unwrap().metrics().num_alive_tasks()
    }
}

impl Drop for Isolated {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}
