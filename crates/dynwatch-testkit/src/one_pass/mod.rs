//! Runs one pass of a controller, as a row of a table test.

mod recorder;
mod report;

use std::{fmt, time::Duration};

use dynwatch::{__private::Host, Key, Manager, Rbac, State};
use serde::Serialize;
use serde_json::Value;

use self::recorder::Recorder;
pub use self::report::PassReport;
use crate::{
    Cluster, Error, Fault, FaultGuard, Proxy, Result, cluster::Backend, error::Doing, manifest::to_value,
    target::Target, within,
};

const NAMESPACE: &str = "default";
const WAIT_FOR_STALE: Duration = Duration::from_secs(60);

type SetUp<'a> = Box<dyn FnOnce(&Manager) -> Result<()> + 'a>;

/// One pass of a dynwatch operator, under its derived role. It comes from [`Cluster::one_pass`].
///
/// ```
/// # use dynwatch::{Action, Controller, Manager, Partial, Watch};
/// # use dynwatch_testkit::{Cluster, Crd};
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// fn set_up(manager: &Manager) -> Result<(), dynwatch::Error> {
///     let widgets = manager.watch(Watch::dynamic("example.com/v1/Widget".parse()?).plural("widgets"))?;
///     let maps = manager.watch(Watch::<ConfigMap>::typed())?;
///     manager.add_fn(Controller::new("widgets", &widgets).owns(&maps), maps, async |_, cx, maps| {
///         cx.apply(&maps, Partial::new(serde_json::json!({"metadata": {"name": "settings"}}))).await?;
///         Ok(Action::done())
///     })?;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> dynwatch_testkit::Result<()> {
/// let (cluster, widgets) = (Cluster::in_memory(), Crd::new("example.com", "Widget", "widgets"));
/// let row = cluster.one_pass("my-operator", set_up).given(&widgets).given(&widgets.object("default", "a"));
/// assert_eq!(row.run("widgets", "default/a").await?.writes(), ["create configmaps default/settings"]);
/// # Ok(()) }
/// ```
#[must_use = "no pass runs until `run` is awaited"]
pub struct OnePass<'a> {
    cluster: Cluster,
    name: String,
    set_up: SetUp<'a>,
    role: Rbac,
    given: Vec<Result<Value>>,
    failures: Vec<(String, u16)>,
    stale: Vec<String>,
}

impl Cluster {
    /// Begins to describe [one pass](OnePass) of the operator that `set_up` adds to a manager of this `name`.
    ///
    /// Each has a new manager, as after a restart. What the pass writes stays in the cluster, so a second pass goes on from it.
    pub fn one_pass<'a, T, E: fmt::Display>(
        &self,
        name: &str,
        set_up: impl FnOnce(&Manager) -> Result<T, E> + 'a,
    ) -> OnePass<'a> {
        OnePass {
            cluster: self.clone(),
            name: name.trim().into(),
            set_up: Box::new(|manager| set_up(manager).map(drop).doing("set the operator up")),
            role: Rbac::new(NAMESPACE, name).crds(true).events(true),
            given: Vec::new(),
            failures: Vec::new(),
            stale: Vec::new(),
        }
    }
}

impl OnePass<'_> {
    /// Applies an object before the pass, with its status if it has one. One with a `deletionTimestamp` is then deleted.
    /// A CRD is installed.
    pub fn given(mut self, manifest: &impl Serialize) -> Self {
        self.given.push(to_value(manifest));
        self
    }

    /// Changes the role, as to add a [rule](Rbac::rule). It begins as the derived one, with CRDs and Events.
    pub fn role(mut self, change: impl FnOnce(Rbac) -> Rbac) -> Self {
        self.role = change(self.role);
        self
    }

    /// Answers with this status code to the pass's first request that has `text` in its name, in any case. A request is named
    /// as in `PATCH deployments.apps default/shop`, or `PATCH sites.example.com default/shop/status`.
    pub fn fail(mut self, text: &str, code: u16) -> Self {
        self.failures.push((text.trim().into(), code));
        self
    }

    /// Has the declared watches of a kind be [`State::Stale`] during the pass. `kind` is its name, such as `Certificate`.
    pub fn stale(mut self, kind: &str) -> Self {
        self.stale.push(kind.trim().into());
        self
    }

    /// Runs the pass of a controller over the object `NAMESPACE/NAME`, or `NAME`. For a world, the key does not matter.
    ///
    /// # Errors
    /// [`Error::Setup`] if the operator cannot be set up or has no such controller, object or watch, or if no request has met
    /// a [failure](Self::fail); and as [`Cluster::apply`]. A pass that fails is no error: the report tells.
    pub async fn run(self, controller: &str, key: &str) -> Result<PassReport> {
        let Self { cluster, name, set_up, role, given, failures, stale } = self;
        if let Some((_, code)) = failures.iter().find(|(_, code)| !(400..600).contains(code)) {
            return Err(Error::Setup(format!(
                "a request cannot fail with {code}: take a code from 400 to 599"
            )));
        }
        for manifest in given {
            give(&cluster, &manifest?).await?;
        }
        let user = cluster.user(NAMESPACE, &name).await?;
        let recorder = Recorder::new(cluster.client()?, failures);
        let proxy = recorder.proxy(user.client()?);
        let manager = Manager::with_client(proxy.client()?, &name).build().doing("build the manager")?;
        set_up(&manager)?;
        for manifest in manager.rbac(role).doing("derive the role")? {
            cluster.apply(&manifest).await?;
        }
        if let Backend::Real(_) = cluster.backend {
            // Roles take effect in order, so these harmless ones show when the others have.
            user.grant(None, "nothings.testkit.dynwatch", &["get"]).await?;
            user.grant(Some(NAMESPACE), "nothings.testkit.dynwatch", &["list"]).await?;
        }

        let (namespace, object) = key.split_once('/').unwrap_or(("", key));
        let host = Host::of(&manager);
        let passing = async {
            host.started().await;
            let _outages = make_stale(&proxy, &recorder, &host, &stale).await?;
            recorder.begin();
            let end =
                host.pass(controller.trim(), &Key::new(namespace, object)).await.doing("run the pass")?;
            Ok(PassReport::new(recorder.end()?, end))
        };
        host.stand_by(passing).await.doing("run the manager")?
    }
}

impl fmt::Debug for OnePass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnePass({})", self.name)
    }
}

async fn give(cluster: &Cluster, manifest: &Value) -> Result<()> {
    if manifest["kind"] == "CustomResourceDefinition" {
        return cluster.install(manifest).await;
    }
    let stored = cluster.apply(manifest).await?;
    let (metadata, status) = (&manifest["metadata"], &manifest["status"]);
    let refuse = |why: String| {
        Err(Error::Setup(format!("cannot give {} {}: {why}", manifest["kind"], metadata["name"])))
    };
    let generation = &stored["metadata"]["generation"];
    if !metadata["generation"].is_null() && metadata["generation"] != *generation {
        return refuse(format!(
            "it has the generation {generation}, which only giving it with another spec raises"
        ));
    }
    if !status.is_null() && stored["status"] != *status {
        cluster.patch_status(manifest, status.clone()).await?;
    }
    if !metadata["deletionTimestamp"].is_null() {
        if stored["metadata"]["finalizers"].is_null() {
            return refuse("an object that is being deleted needs a finalizer".into());
        }
        cluster.delete(manifest).await?;
    }
    Ok(())
}

/// Breaks the watches of these kinds and refuses new ones, and waits until the manager has noticed.
async fn make_stale(
    proxy: &Proxy,
    recorder: &Recorder,
    host: &Host,
    kinds: &[String],
) -> Result<Option<FaultGuard>> {
    if kinds.is_empty() {
        return Ok(None);
    }
    let mut resources = Vec::new();
    for kind in kinds {
        let ready = host.watches_of(kind).into_iter().filter(|(state, _)| *state == State::Ready);
        let known = resources.len();
        resources.extend(ready.map(|(_, resource)| resource));
        if resources.len() == known {
            return Err(Error::Setup(format!(
                "cannot make {kind:?} stale: no watch of such a kind is ready"
            )));
        }
    }
    let refused = resources.clone();
    let outage = proxy.inject(Fault::status(503, "the test has made this kind stale"), move |request| {
        let target =
            Target::of(request.path()).filter(|target| !request.is_write() && target.id.name.is_empty());
        target.is_some_and(|target| refused.contains(&target.id.resource))
    });
    recorder.end_watches(&resources);
    let is_stale = |kind: &String| host.watches_of(kind).iter().all(|(state, _)| *state == State::Stale);
    within(WAIT_FOR_STALE, "the kinds to be stale", || async { kinds.iter().all(is_stale) }).await?;
    Ok(Some(outage))
}
