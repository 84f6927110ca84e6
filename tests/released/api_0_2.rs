//! A program against all that version 0.2 has added to the public API. It must keep compiling and passing as it is.

use std::{
    error::Error as StdError,
    fmt::{Debug, Display},
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    time::{Duration, SystemTime},
};

use dynwatch::{
    Action, Applied, Apply, Callers, Causes, Children, Condition, Context, Controller, Decodable, Effect,
    Entry, Error, Failure, FieldChange, Handle, History, Key, Kind, Manager, ManagerBuilder, NotReady,
    Partial, PastPass, PastWrite, Plan, PlanFailure, PlannedChange, Presence, Rbac, Readiness, Trimmed,
    Watch, WatchStatus, World, WorldController,
    kube::{self, CustomResource, api::PropagationPolicy},
};
use dynwatch_testkit::{
    self as testkit, ApiServer, Balancer, Cluster, DryRun, EtcdCopy, EtcdHold, Exploration,
    ExplorationReport, Proxy, Request, Stop, WebhookService, eventually,
};
use dynwatch_webhook::{Address, Admission, Certificates, Conversion, Hook, Operation, Webhooks};
use k8s_openapi::{
    api::{
        authentication::v1::UserInfo,
        core::v1::{ConfigMap, Pod, Secret},
        rbac::v1::PolicyRule,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1 as meta,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

type Result<T = (), E = Box<dyn StdError>> = std::result::Result<T, E>;

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "api.test", version = "v1", kind = "App", namespaced, status = "AppStatus")]
struct AppSpec {
    colour: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
struct AppStatus {
    #[serde(default)]
    #[schemars(schema_with = "dynwatch::conditions_schema")]
    conditions: Vec<meta::Condition>,
}

async fn reconcile(app: Arc<App>, cx: Context<App>, size: &'static str) -> Result<Action, Failure> {
    let password: Presence<Secret> = cx.get(Watch::typed(), cx.key().namespace(), "password").await?;
    let data = json!({"colour": app.spec.colour, "size": size});
    let manifest =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "child"}, "data": data});
    let kind: Kind = Kind::of_manifest(&manifest)?;
    let maps = cx.owns(Watch::dynamic(kind)).await?.ok_or("no ConfigMaps")?;
    let child = cx.apply(&maps, Partial::new(manifest)).in_owners_namespace().await?;
    let is_ready = child.readiness() == Readiness::Ready && password.found().is_some();
    cx.set_condition(Condition::new("Ready", is_ready, "Checked", ""));
    cx.write_status().await?;
    Ok(Action::done().prune())
}

/// Gives the address of its webhooks. `size` stands for what changes between two versions of the operator.
fn set_up(manager: &Manager, port: u16, size: &'static str) -> Result<SocketAddr> {
    let mut webhooks = Webhooks::new(manager, Address::service("hooks", port)?);
    webhooks.mutate(Hook::<App>::typed(), "red", |mut app, _, colour| async move {
        app.spec.colour.get_or_insert(colour.into());
        Ok(app)
    })?;
    webhooks.validate(Hook::typed(), (), |app: App, admission: Admission<App>, ()| async move {
        admission.warn(format!("it is {}", app.spec.colour.unwrap_or_default()));
        Ok(())
    })?;
    manager.install_crd(<App as kube::CustomResourceExt>::crd(), "1.0.0")?;
    let controller = Controller::new("apps", &manager.watch(Watch::<App>::typed())?)
        .may_read(Watch::<Secret>::typed())
        .may_own(Watch::<ConfigMap>::typed());
    manager.add_fn(controller, size, reconcile)?;
    Ok(webhooks.serve("127.0.0.1:0".parse()?)?)
}

#[tokio::test]
async fn an_operator_with_webhooks_claims_a_history_and_a_plan_works() -> Result {
    let cluster = Cluster::start().await?;
    let service: WebhookService = cluster.webhook_service("default", "hooks").await?;
    let config = cluster.user("default", "api").await?.config();
    let builder = || Manager::builder(config.clone(), "api").verdict_delay(MINUTE).write_rate(100, 100);
    let manager = builder().history(16, 100).build()?;
    service.route([set_up(&manager, service.port(), "small")?])?;
    manager.add_metrics(|| Ok("own_total 1".into()))?;
    manager.serve_history(Callers::Loopback)?;
    for role in manager.rbac(Rbac::new("default", "api").crds(true))? {
        cluster.apply(&role).await?;
    }
    let (stop, stopped) = futures::channel::oneshot::channel::<()>();
    let running = tokio::spawn(manager.clone().run(stopped));

    let mut app = App::new("shop", AppSpec { colour: None });
    let is_hooked =
        |answer: DryRun| answer.warnings() == ["it is red"] && answer.object()["spec"]["colour"] == "red";
    eventually("both hooks", || async { cluster.dry_run(&app).await.is_ok_and(is_hooked) }).await?;
    app.spec.colour = Some("blue".into());
    cluster.apply(&app).await?;
    cluster.wait_for(&app, |app| app["status"]["conditions"][0]["status"] == "False").await?;
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "password"}})).await?;
    cluster.wait_for(&app, |app| app["status"]["conditions"][0]["status"] == "True").await?;

    let histories: Vec<History> = manager.history(&Key::new("default", "shop"))?;
    let mut writes = histories[0].passes.iter().flat_map(|pass| &pass.writes);
    assert!(writes.any(|write| (write.effect, &*write.kind) == (Effect::Create, "ConfigMap")));
    let history = json!(histories[0]);
    let has = |object: &Value, names: &[&str]| {
        assert!(names.iter().all(|name| object.get(name).is_some()), "{object}")
    };
    has(&history, &["controller", "kind", "key", "passes", "waitsFor", "children"]);
    has(
        &history["passes"][0],
        &["began", "waitedSeconds", "ranSeconds", "causes", "writes", "moreWrites", "ending"],
    );
    has(&history["passes"][0]["causes"], &["first", "more"]);
    has(&history["passes"][0]["causes"]["first"][0], &["type", "kind", "key", "state", "fields"]);
    assert!(manager.watch_statuses().iter().any(|watch| watch.is_claimed() && watch.claims() == 1));
    assert!(manager.check_health().is_ok() && manager.metrics().contains("own_total 1"));

    let next = builder().planning().build()?;
    set_up(&next, service.port(), "large")?;
    let plan: Plan = next.plan().await?;
    assert_eq!((plan.reconciled, plan.exit_code()), (1, ExitCode::from(3)), "{plan}");
    let field = json!({"path": "data.size", "before": "small", "after": "large"});
    let change = json!({"effect": "update", "kind": "ConfigMap", "key": "default/child", "fields": [field]});
    assert_eq!(json!(plan)["changes"], json!([change]));
    drop(stop);
    Ok(running.await??)
}

/// In a rolling update, one release's replicas answer at the paths that another has registered.
#[tokio::test]
async fn the_webhooks_paths_stay() -> Result {
    let manager = Manager::offline("default", "api").build()?;
    let mut webhooks = Webhooks::new(&manager, Address::service("hooks", 443)?);
    webhooks.mutate(Hook::<App>::typed(), (), |app, _, ()| async { Ok(app) })?;
    webhooks.validate(Hook::<App>::typed(), (), |_, _, ()| async { Ok(()) })?;
    let (crd, manifests) = (json!(webhooks.convert(Conversion::<App>::new())?), webhooks.manifests());
    let hooks =
        [&manifests[0]["webhooks"][0], &manifests[1]["webhooks"][0], &crd["spec"]["conversion"]["webhook"]];
    let paths = hooks.map(|hook| &hook["clientConfig"]["service"]["path"]);
    assert_eq!(paths, ["/mutate-api-test-v1-app", "/validate-api-test-v1-app", "/convert"]);
    Ok(())
}

/// The rest is only compiled, which pins its names and types.
#[expect(dead_code, reason = "compiling is the check")]
mod signatures {
    use super::*;

    fn managers(builder: ManagerBuilder, status: &WatchStatus) -> Result {
        let manager = builder.build()?;
        manager.add_ready_check("cloud", || Err::<(), Failure>("no login".into()))?;
        manager.add_leader_task("sweeper", || async { Ok::<(), Failure>(()) })?;
        manager.serve_history(Callers::Anyone)?;
        let _: (Result<(), NotReady>, usize) = (manager.check_health(), status.claims());
        let _: Rbac =
            Rbac::new("a", "b").rule(None, PolicyRule::default()).rule(Some("a"), PolicyRule::default());
        let pods: Watch<Trimmed<Pod>> = Watch::<Pod>::typed().keep_only(["status.phase"]).compress();
        let pod: Arc<Trimmed<Pod>> = manager.watch(pods)?.get("a", "b")?.ok_or("none")?;
        let _: (&Pod, Key) = (pod.kept(), Key::of(&*pod));
        Ok(())
    }

    fn controllers<K: Decodable>(watch: &Handle<K>) {
        let _: Controller<K> = Controller::new("a", watch).edits(watch).scales(watch).may_own_any();
        let _: WorldController = WorldController::new("a")
            .edits(watch)
            .scales(watch)
            .may_read(Watch::<Secret>::typed())
            .may_own(Watch::<Secret>::typed())
            .may_own_any()
            .concurrency(1);
    }

    async fn passes<K>(
        cx: Context<K>,
        watch: Handle<Pod>,
        entry: Entry<Pod>,
        error: Error,
    ) -> Result<(), Error> {
        let apply = || -> Apply<Pod> { cx.apply(&watch, Pod::default()) };
        let _: Applied<Pod> = apply().once().initial("spec.a").keep_nulls("spec.b").await?;
        let _: Applied<Pod> = apply().replace(PropagationPolicy::Orphan).await?;
        let _: Applied<Pod> = cx.edit(&watch, &entry, json!({})).await?;
        let _: [(); 3] = [
            cx.withdraw(&watch, &entry).await?,
            cx.scale(&watch, &entry, 0).await.map(drop)?,
            cx.delete(&watch, &entry).propagation(PropagationPolicy::Foreground).await?,
        ];
        let _: Option<Vec<Entry<Pod>>> = cx.list(Watch::typed()).await?;
        let _: Option<Handle<Pod>> = cx.owns(Watch::typed()).await?;
        let _: [Presence<Pod>; 3] =
            [Presence::Found(entry.object()?), Presence::NotFound, Presence::NotInstalled];
        let _: Children = cx.children()?.leave_out(|child| child.entry().name() == "a");
        let _: (&Causes, bool, bool) = (cx.causes(), cx.is_planning(), error.is_immutable());
        let _: Readiness = Readiness::by_condition(&Pod::default(), "Ready");
        cx.set_condition(Condition::new("Ready", true, "Ready", "").without_generation());
        cx.remove_condition("Ready");
        Ok(())
    }

    async fn worlds(world: World, watch: Handle<Pod>, entry: Entry<Pod>) -> Result<(), Error> {
        let _: Applied<Pod> = world.edit(&watch, &entry, json!({})).await?;
        let _: [(); 4] = [
            world.withdraw(&watch, &entry).await?,
            world.scale(&watch, &entry, 0).await.map(drop)?,
            world.delete(&watch, &entry).propagation(PropagationPolicy::Background).await?,
            world.prune_all(&entry)?,
        ];
        let _: Presence<Pod> = world.get(Watch::typed(), "a", "b").await?;
        let _: Option<Vec<Entry<Pod>>> = world.list(Watch::typed()).await?;
        let _: (&Causes, bool) = (world.causes(), world.is_planning());
        Ok(())
    }

    fn histories(history: History, pass: PastPass, write: PastWrite) {
        let History { controller, kind, key, passes, waits_for, children, .. } = history;
        let _: (String, Option<String>, Key, Vec<PastPass>, Vec<String>, Vec<String>) =
            (controller, kind, key, passes, waits_for, children);
        let PastPass { began, waited, ran, causes, writes, more_writes, ending, .. } = pass;
        let _: (SystemTime, Duration, Duration, Causes, Vec<PastWrite>, usize, String) =
            (began, waited, ran, causes, writes, more_writes, ending);
        let PastWrite { effect, kind, key, fields, reason, .. } = write;
        let _: (Effect, String, Key, Vec<String>, String) = (effect, kind, key, fields, reason);
        let _ = [
            Effect::Update,
            Effect::Status,
            Effect::Replace,
            Effect::Prune,
            Effect::Delete,
            Effect::Skip,
            Effect::Fail,
        ];
    }

    fn plans(plan: Plan, change: PlannedChange, field: FieldChange, failure: PlanFailure) {
        let _: (Vec<PlannedChange>, Vec<PlanFailure>, usize) = (plan.changes, plan.failures, plan.reconciled);
        let _: (Effect, String, Key, Vec<FieldChange>) =
            (change.effect, change.kind, change.key, change.fields);
        let _: (String, Option<Value>, Option<Value>) = (field.path, field.before, field.after);
        let _: (Option<String>, Option<Key>, String) = (failure.controller, failure.key, failure.reason);
    }

    fn webhooks(manager: &Manager, resource: &kube::core::ApiResource, admission: Admission<App>) -> Result {
        let files: Certificates = Certificates::files("tls.crt", "tls.key").ca_file("ca.crt");
        let _: [Certificates; 2] = [Certificates::default(), Certificates::generated(MINUTE)];
        let mut webhooks: Webhooks = Webhooks::new(manager, Address::url("https://localhost")?)
            .register(false)
            .certificates(files)
            .require_client_certificate("PEM");
        let _: Hook<Value> = Hook::of(resource)
            .operations([Operation::Create, Operation::Update, Operation::Delete])
            .labels("a=b")
            .namespaces(["a"])
            .timeout(MINUTE)
            .fail_open();
        let keep = |app: App| async { Ok::<App, Failure>(app) };
        let conversion: Conversion<App> = Conversion::new().version(keep, keep).storage_version("v1");
        let _: (CustomResourceDefinition, Vec<Value>) = (webhooks.convert(conversion)?, webhooks.manifests());
        let _: (Operation, &UserInfo, bool, Result<Option<App>, Failure>) =
            (admission.operation(), admission.user(), admission.is_dry_run(), admission.old());
        Ok(())
    }

    async fn control_planes(
        cluster: Cluster,
        service: WebhookService,
        request: Request,
    ) -> testkit::Result<()> {
        let server: ApiServer = cluster.add_api_server().await?;
        let _: (EtcdHold, [(); 2]) =
            (server.hold_etcd(), [server.stop(Stop::Kill).await?, server.start().await?]);
        let balancer: Balancer = Balancer::start(cluster.config()).await?;
        let _: [(); 2] = [balancer.route([server.config()])?, balancer.cut()];
        let _: Proxy = Proxy::start_http2(balancer.config()).await?;
        let _: (String, usize) = (service.url(), request.connection());
        let copy: EtcdCopy = cluster.save_etcd()?;
        cluster.restore_etcd(&copy).await
    }

    async fn explorations(cluster: Cluster, app: Value) -> testkit::Result<()> {
        let exploration: Exploration<'_> = cluster.explore(cluster.config(), |_: kube::Config| async {});
        let outcome = exploration
            .step(async |cluster: Cluster| cluster.apply(&app).await)
            .check(async |_: Cluster| Err(String::new()))
            .optional(&app)
            .ignore("status.noise")
            .only("crash")
            .quiet(MINUTE)
            .patience(MINUTE)
            .run()
            .await;
        let report: ExplorationReport = match outcome {
            Err(testkit::Error::Differs(report)) => report,
            other => other?,
        };
        let _: (usize, Vec<&str>) = (report.trials(), report.unreached().collect());
        let _: Vec<(&str, &[String])> = report.differences().collect();
        Ok(())
    }

    fn futures_are_send(cx: Context<Pod>, world: World, watch: Handle<Pod>, entry: Entry<Pod>, error: Error) {
        tokio::spawn(passes(cx, watch.clone(), entry.clone(), error));
        tokio::spawn(worlds(world, watch, entry));
        let _ = |manager: Manager| tokio::spawn(manager.plan());
        let _ = |cluster, service, request| tokio::spawn(control_planes(cluster, service, request));
    }

    fn traits() {
        fn shared<T: Send + Sync + Debug + 'static>() {}
        fn value<T: Send + Sync + Debug + Clone + 'static>() {}
        fn report<T: Send + Sync + Debug + Clone + Display + Serialize>() {}
        fn same<T: Eq>() {}
        fn default<T: Default>() {}
        shared::<(Presence<Pod>, Admission<Pod>, Hook<Pod>, Conversion<App>, Webhooks)>();
        shared::<(ApiServer, Balancer, EtcdCopy, EtcdHold, WebhookService)>();
        value::<(Callers, FieldChange, Trimmed<Pod>, Address, Certificates, DryRun, ExplorationReport)>();
        let _ =
            [report::<Causes>, report::<Effect>, report::<History>, report::<PastPass>, report::<PastWrite>];
        let _ = [report::<Plan>, report::<PlannedChange>, report::<PlanFailure>];
        same::<(Effect, Callers)>();
        let _ = |exploration: Exploration<'_>| format!("{exploration:?}");
        default::<(Causes, Conversion<App>)>();
        let _ = |effect: Effect, report: ExplorationReport| ([effect; 2], report.to_string());
    }
}
