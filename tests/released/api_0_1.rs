//! A program against the whole public API of version 0.1. It must keep compiling and passing as it is.

use std::{
    collections::BTreeMap,
    error::Error as StdError,
    fmt::{Debug, Display},
    hash::Hash,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use dynwatch::{
    Action, Adoption, AdoptionOutcome, AdoptionReport, ApiError, Applied, Apply, ApplyOutcome, Availability,
    Cache, Change, ChangeType, Child, Children, Condition, Context, Controller, ControllerHandle, Decodable,
    Desired, Entry, Error, Failure, Handle, IntoSelector, Key, Kind, KindSelector, KindSet, LeaderElection,
    Links, Manager, ManagerBuilder, NamespaceSet, NotReady, Ownable, Owner, OwnershipError, Partial, Rbac,
    Readiness, Reconciler, Roles, Source, State, Step, StepOutcome, StepReport, Terminal, Topology,
    Unavailable, Watch, WatchStatus, Workflow, World, WorldController, WorldReconciler,
    kube::{
        self,
        core::{DynamicObject, Expression, PartialObjectMeta, Selector, Status},
    },
};
use dynwatch_testkit::{
    self as testkit, AggregatedApi, Cluster, ClusterBuilder, Crd, Fault, FaultGuard, Proxy, Request, Stop,
    User, eventually, read_manifests, within,
};
use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::{Value, json};

type Result<T = (), E = Box<dyn StdError>> = std::result::Result<T, E>;

const MINUTE: Duration = Duration::from_secs(60);

struct Apps {
    maps: Handle<ConfigMap>,
    gadgets: Handle<DynamicObject>,
}

impl Reconciler<DynamicObject> for Apps {
    async fn reconcile(&self, _: Arc<DynamicObject>, cx: Context<DynamicObject>) -> Result<Action, Failure> {
        let applying: Apply<ConfigMap> =
            cx.apply(&self.maps, Partial::new(json!({"metadata": {"name": cx.key().name()}})));
        let applied: Applied<ConfigMap> = applying.adopt().await?;
        if let ApplyOutcome::Created | ApplyOutcome::Updated = applied.outcome() {
            cx.publish_event("Applied", applied.name()).await;
        }
        let gadgets: Option<Cache<DynamicObject>> = cx.needs(&self.gadgets)?;
        cx.set_status(json!({"kind": cx.kind().name(), "gadgets": gadgets.map(|cache| cache.len())}));
        cx.set_condition(cx.dependencies_condition());
        cx.set_condition(cx.children()?.ready_condition());
        Ok(Action::requeue_after(MINUTE).prune())
    }

    async fn blocked(&self, _: Arc<DynamicObject>, _: Context<DynamicObject>) -> Result<Action, Failure> {
        Err(Failure::from("blocked").retry_after(MINUTE))
    }

    async fn cleanup(&self, _: Arc<DynamicObject>, cx: Context<DynamicObject>) -> Result<Action, Failure> {
        let Some(maps) = self.maps.installed_in(cx.key().namespace())? else {
            return Err(Terminal::new("no ConfigMaps").into());
        };
        if let Some(child) = maps.entry(cx.key().namespace(), cx.key().name())? {
            cx.delete(&self.maps, &child).await?;
        }
        Ok(Action::done())
    }

    async fn deleted(&self, _: Context<DynamicObject>) -> Result<Action, Failure> {
        Ok(Action::done())
    }
}

/// Only `reconcile` has to be written.
struct Least;

impl<K: Decodable> Reconciler<K> for Least {
    async fn reconcile(&self, _: Arc<K>, _: Context<K>) -> Result<Action, Failure> {
        Ok(Action::done())
    }
}

struct Census(Handle<DynamicObject>, Handle<ConfigMap>);

impl WorldReconciler for Census {
    async fn reconcile(&self, world: World) -> Result<(), Failure> {
        let data = json!({"apps": world.entries(&self.0)?.len().to_string()});
        world
            .apply(
                &self.1,
                Partial::new(json!({"metadata": {"namespace": "default", "name": "census"}, "data": data})),
            )
            .await?;
        Ok(())
    }
}

#[tokio::test]
async fn an_operator_works() -> Result {
    let builder: ClusterBuilder = Cluster::builder().api_server_args(&["--v=0"]);
    let cluster = builder.start().await?;
    let (app_crd, gadget_crd) = (
        Crd::new("api.test", "App", "apps"),
        Crd::new("api.test", "Gadget", "gadgets").versions(&["v1"]).cluster_scoped(),
    );
    cluster.install(&app_crd).await?;
    let app: Value = cluster.apply(&app_crd.object("default", "shop")).await?;

    let election = LeaderElection::new().name("api").namespace("default").identity("one").timing(
        MINUTE,
        MINUTE / 2,
        MINUTE / 30,
    );
    let builder: ManagerBuilder = Manager::builder(cluster.config(), "api");
    let manager: Manager = builder
        .poll_interval(MINUTE / 60)
        .watch_crds(true)
        .request_timeout(MINUTE)
        .watch_timeout(MINUTE)
        .max_message_bytes(1 << 24)
        .concurrency(4)
        .start_timeout(MINUTE)
        .shutdown_grace(MINUTE)
        .leader_election(election)
        .build()?;
    let apps = manager.watch(Watch::dynamic("api.test/v1/App".parse()?).plural("apps"))?;
    let gadgets = manager.watch(Watch::<DynamicObject>::of("Gadget.api.test".parse()?).plural("gadgets"))?;
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces(["default"]).keep_decoded())?;
    let controller = Controller::new("apps", &apps)
        .owns(&maps)
        .uses(&gadgets)
        .finalizer("api.test/cleanup")
        .concurrency(2)
        .timeout(MINUTE)
        .resync(MINUTE)
        .backoff(MINUTE / 1000, MINUTE)
        .field_manager("api");
    let added: ControllerHandle =
        manager.add(controller, Arc::new(Apps { maps: maps.clone(), gadgets: gadgets.clone() }))?;
    let census = WorldController::new("census")
        .watches(&apps)
        .owns(&maps)
        .debounce(MINUTE / 1000, MINUTE)
        .timeout(MINUTE)
        .resync(MINUTE)
        .backoff(MINUTE / 1000, MINUTE)
        .field_manager("census");
    manager.add_world(census, Arc::new(Census(apps.clone(), maps.clone())))?;
    let roles: Roles = manager.rbac(Rbac::new("default", "api").crds(true).events(true).status(false))?;
    assert!(roles.iter().count() == 4 && !roles.to_string().contains("apps/status"), "{roles}");
    for role in roles {
        cluster.apply(&role).await?;
    }
    let address: SocketAddr = manager.serve("127.0.0.1:0".parse()?)?;
    assert_ne!(address.port(), 0);
    let (stop, stopped) = futures::channel::oneshot::channel::<()>();
    let running = tokio::spawn(manager.clone().run(stopped));

    cluster.wait_for(&app, |app| app["status"]["conditions"][0]["reason"] == "KindsMissing").await?;
    cluster.install(&gadget_crd).await?;
    cluster.wait_for(&app, |app| app["status"]["gadgets"] == 0 && app["status"]["kind"] == "App").await?;
    let ready: Availability = gadgets.wait_for(State::Ready).await?;
    assert_eq!(
        (ready.kind(), ready.state(), ready.version(), ready.message()),
        (gadgets.kind(), State::Ready, Some("v1"), "")
    );
    assert!(
        manager.is_leader()
            && manager.check_ready().is_ok()
            && manager.metrics().contains("dynwatch_watch_state{")
    );
    let child: Option<Arc<ConfigMap>> = maps.get("default", "shop")?;
    assert_eq!(child.map(|child| Key::of(&*child)), Some(Key::new("default", "shop")));

    cluster.delete(&app).await?;
    cluster.wait_for(&app, Value::is_null).await?;
    eventually("the census", || async {
        maps.get("default", "census").is_ok_and(|map| map.is_some_and(|map| json!(map.data)["apps"] == "0"))
    })
    .await?;
    assert!(maps.get("default", "shop")?.is_none());
    added.stop().await;
    drop(stop);
    Ok(running.await??)
}

/// The rest is only compiled, which pins its names and types.
#[expect(dead_code, reason = "compiling is the check")]
mod signatures {
    use super::*;

    fn values() -> Result {
        let kind: Kind = Kind::of::<ConfigMap>();
        let _: (&str, &str, &[String]) = (kind.group(), kind.name(), kind.versions());
        let condition = Condition::new("Ready", true, "Ready", "");
        let _: (&str, Option<bool>, &str, &str) =
            (condition.type_(), condition.status(), condition.reason(), condition.message());
        let _ = Condition::new("Ready", None, "Waiting", String::new());
        let _ = [Readiness::of(&json!({})), Readiness::Ready, Readiness::Terminating];
        let _ =
            [Readiness::Progressing, Readiness::Failed, Readiness::Unknown].map(|state| state(String::new()));
        let _ = [
            State::Probing,
            State::Absent,
            State::Syncing,
            State::Ready,
            State::Terminating,
            State::Stale,
            State::Forbidden,
            State::Failing,
        ];
        let _ = [
            ChangeType::Added,
            ChangeType::Updated,
            ChangeType::Deleted,
            ChangeType::Left,
            ChangeType::Availability,
        ];
        let _ =
            [StepOutcome::Succeeded, StepOutcome::Unchanged, StepOutcome::Skipped, StepOutcome::NotReached];
        let _ = (ApplyOutcome::Unchanged, LeaderElection::default(), Links::default(), Workflow::default());
        let _: [KindSelector; 4] = [
            "*.api.test".parse()?,
            KindSelector::group("core")?,
            KindSelector::category("all")?,
            KindSelector::crd_labels("a=b")?,
        ];
        Ok(())
    }

    fn watches(client: kube::Client, kind: Kind, selector: impl IntoSelector) -> Result {
        let _: ManagerBuilder = Manager::offline("default", "api");
        let manager = Manager::with_client(client, "api").build()?;
        let (listed, matching): (NamespaceSet, NamespaceSet) =
            (NamespaceSet::new(["a"])?, manager.namespaces_matching(selector)?);
        listed.replace(vec![String::from("b")])?;
        let _: Watch<PartialObjectMeta> =
            Watch::metadata(kind).namespace_set(&matching).fields("metadata.name=a");
        let _ = Watch::<PartialObjectMeta<Secret>>::typed()
            .labels("a")
            .labels(String::new())
            .labels(Selector::default())
            .labels(Expression::Exists("a".into()));
        let _ =
            Watch::<Secret>::typed().index("type", |secret| secret.type_.clone()).readiness(Readiness::of);
        let set: KindSet<DynamicObject> = manager.watch_set("*.api.test".parse()?, Watch::dynamic)?;
        let members: Vec<Handle<DynamicObject>> = set.members()?;
        let _: [BoxStream<'static, Availability>; 2] =
            [set.availability_changes().boxed(), members[0].availability_changes().boxed()];
        let _: (SystemTime, kube::Client, Result<(), NotReady>) =
            (members[0].availability().since(), manager.client(), manager.check_ready());
        let status: &WatchStatus = &manager.watch_statuses()[0];
        let _: (&str, State, &str, Option<&str>, usize, usize, &[String]) = (
            status.watch(),
            status.state(),
            status.message(),
            status.version(),
            status.objects(),
            status.bytes(),
            status.users(),
        );
        Ok(())
    }

    fn reads<K: Decodable>(watch: &Handle<K>, owner: &Secret) -> Result<(), Error> {
        let Some(cache): Option<Cache<K>> = watch.installed()? else { return Ok(()) };
        let _: (Option<Arc<K>>, Vec<Arc<K>>, bool) =
            (cache.get("a", "b")?, cache.objects()?, cache.is_empty());
        let entries: Vec<Entry<K>> =
            [cache.entries(), cache.owned_by(owner), cache.indexed("type", "tls")?].concat();
        let entry = &entries[0];
        let _: [&str; 6] = [
            entry.api_version(),
            entry.kind(),
            entry.namespace(),
            entry.name(),
            entry.uid(),
            entry.resource_version(),
        ];
        let _: [BTreeMap<String, String>; 2] = [entry.labels(), entry.annotations()];
        let _: (Key, Option<i64>, bool, Arc<K>, Value, Owner) = (
            entry.key(),
            entry.generation(),
            entry.is_deleting(),
            entry.object()?,
            entry.parse()?,
            entry.into(),
        );
        Ok(())
    }

    fn controllers(
        manager: &Manager,
        maps: &Handle<ConfigMap>,
        secrets: &impl Source<Secret>,
        set: &KindSet<DynamicObject>,
    ) -> Result {
        let controller: Controller<ConfigMap> = Controller::new("maps", maps)
            .owns(set)
            .descendants(secrets)
            .requires(maps)
            .watches(secrets, |secret| [secret.key()])
            .references(secrets, |map| [Key::of(map)])
            .filter(maps, |old, new| old.uid() != new.uid())
            .triggered_by(futures::stream::empty());
        manager.add_fn(controller, maps.clone(), |map, cx, maps| async move {
            cx.apply(&maps, Arc::unwrap_or_clone(map)).await?;
            Ok(Action::done())
        })?;
        manager.add(Controller::new("set", set), Least)?;
        let step = || Step::new("step", async |_: World| Ok(())).requires(maps).on(set);
        let workflow =
            Workflow::new().then(step()).together([step()]).finally(|_, steps: Vec<StepReport>| async move {
                let _: (&str, &[Availability], Condition) =
                    (steps[0].name(), steps[0].lacking(), StepReport::dependencies_condition(&steps));
                if let StepOutcome::Failed(why) = steps[0].outcome() {
                    Err(why.as_str().into())
                } else {
                    Ok(())
                }
            });
        manager.add_world(WorldController::new("world").reports_on(maps), workflow)?;
        Ok(())
    }

    async fn writes(
        manager: Manager,
        cx: Context<Secret>,
        maps: Handle<ConfigMap>,
        desired: impl Desired<ConfigMap>,
        child: &mut impl Ownable,
    ) -> Result<(), Failure> {
        let applied = cx.apply(&maps, desired).shared().unowned().await?;
        cx.keep(&applied);
        cx.publish_warning("Reason", String::new()).await;
        let _: kube::Client = cx.client();
        let children: Children = cx.children()?;
        let _: Option<(&Entry<DynamicObject>, usize, &Readiness)> =
            children.iter().map(|child: &Child| (child.entry(), child.depth(), child.readiness())).next();

        let (owner, choice) =
            (Owner::new(&json!({}))?, || Adoption::named(["a"]).namespace("b").shared().dry_run());
        let _: [Result<(), OwnershipError>; 6] = [
            owner.control(child),
            owner.share(child),
            owner.annotate(child),
            owner.release(child),
            owner.share(&mut Secret::default()),
            owner.share(&mut Partial::new(json!({}))),
        ];
        let reports: [Vec<AdoptionReport>; 4] = [
            cx.adopt(&maps, Adoption::labelled("a=b")).await?,
            cx.release(&maps, choice()).await?,
            manager.adopt(&owner, &maps, choice()).await?,
            manager.release(&owner, &maps, choice()).await?,
        ];
        let _: &Key = reports[0][0].key();
        match reports[0][0].outcome() {
            AdoptionOutcome::Changed | AdoptionOutcome::Unchanged | AdoptionOutcome::NotFound => {}
            AdoptionOutcome::Refused(why) => refusals(why),
            AdoptionOutcome::Failed(why) => errors(why),
            _ => {}
        }
        Ok(())
    }

    async fn worlds(world: World, maps: Handle<ConfigMap>, set: KindSet<DynamicObject>) -> Result<(), Error> {
        let change: &Change = &world.changes()[0];
        let _: (&Kind, Option<&Key>, ChangeType, bool) =
            (change.kind(), change.key(), change.type_(), change.is_of(&set));
        let _: [Option<Cache<ConfigMap>>; 2] = [world.installed(&maps)?, world.installed_in(&maps, "a")?];
        let (members, entry): (Vec<Handle<DynamicObject>>, &Entry<ConfigMap>) =
            (world.members(&set)?, &world.entries(&maps)?[0]);
        let _: (Context<ConfigMap>, kube::Client) = (world.context(entry)?, world.client());
        world.delete(&maps, entry).await?;
        world.prune(&maps, entry)?;
        world.requeue_after(MINUTE);
        let topology: Topology =
            world.topology(&Links::new().include(&maps).link(&maps, &members[0], |map| [Key::of(map)]))?;
        let _: [Vec<&Entry<DynamicObject>>; 4] =
            [topology.nodes(), topology.roots(), topology.parents(entry), topology.children(entry)];
        let _: (Vec<Vec<&Entry<DynamicObject>>>, String) = (topology.paths(entry, entry)?, topology.to_dot());
        Ok(())
    }

    fn takes<T>(_: T) {}

    fn errors(error: &Error) {
        match error {
            Error::Invalid { what, input, reason, .. } => takes::<[&String; 3]>([what, input, reason]),
            Error::NotWatched { kind, key, reason, .. } | Error::Decode { kind, key, reason, .. } => {
                takes::<(&String, &Key, &String)>((kind, key, reason))
            }
            Error::Unavailable(why) => takes::<State>(why.state()),
            Error::Ownership(why) => refusals(why),
            Error::Api(why) => takes::<&Status>(why.status()),
            Error::Connection { request, reason, .. } => takes::<[&String; 2]>([request, reason]),
            Error::Client { source, .. } => takes::<&kube::Error>(source),
            Error::PassEnded { .. } | Error::NotLeader { .. } | Error::Stopped { .. } => {}
            _ => {}
        }
    }

    fn refusals(error: &OwnershipError) {
        use OwnershipError::*;
        match error {
            IncompleteOwner { field, .. } => takes::<&String>(field),
            OtherNamespace { child, .. }
            | ClusterScopedChild { child, .. }
            | OwnsItself { child, .. }
            | Deleting { child, .. }
            | OwnerDeleting { child, .. } => takes::<&Key>(child),
            AlreadyControlled { child, controller: text, .. } | NotAdopted { child, kind: text, .. } => {
                takes::<(&Key, &String)>((child, text))
            }
            MalformedChild { .. } => {}
            _ => {}
        }
    }

    async fn test_kit(crd: Crd) -> testkit::Result<()> {
        let cluster: Cluster = Cluster::start().await?;
        let manifests: Vec<Value> = read_manifests("crd.yaml")?;
        cluster.start_controller_manager(&[])?;
        cluster.create_namespace("a").await?;
        let _: [Value; 2] =
            [cluster.patch(&crd, json!({})).await?, cluster.patch_status(&crd, json!({})).await?];
        let _: (Option<Value>, u32, kube::Client) =
            (cluster.get(&manifests[0]).await?, cluster.open_watches(&crd).await?, cluster.client()?);
        cluster.uninstall(&crd).await?;
        cluster.stop_api_server(Stop::Kill).await?;
        cluster.start_api_server().await?;
        cluster.restart_api_server(Stop::Graceful).await?;

        let user: User = cluster.user("a", "b").await?;
        user.grant(Some("a"), "pods", &["list"]).await?;
        user.revoke_all().await?;
        let mut aggregated: AggregatedApi = cluster.aggregate(&crd).await?;
        aggregated.stop().await;
        aggregated.start().await?;
        let proxy: Proxy = Proxy::start(user.config()).await?;
        let _: (Value, PathBuf) = (aggregated.api_service(), cluster.kubeconfig(&proxy.config())?);
        let faults = [
            Fault::status(500, ""),
            Fault::body(200, "{}"),
            Fault::throttle(1),
            Fault::stall(),
            Fault::delay(MINUTE),
        ];
        let _guards: [FaultGuard; 5] = faults.map(|fault| proxy.inject(fault, Request::is_write));
        proxy.cut();
        proxy.black_hole();
        let request: &Request = &proxy.requests()[0];
        let _: (&str, &str, Option<&str>, bool, Instant) =
            (request.method(), request.path(), request.parameter("a"), request.is_open(), request.received());
        match within(MINUTE, "watches", || async { proxy.count(Request::is_watch) == proxy.connections() })
            .await
        {
            Err(
                testkit::Error::Setup(text) | testkit::Error::Manifest(text) | testkit::Error::TimedOut(text),
            ) => takes::<String>(text),
            Err(testkit::Error::Api(error)) => takes::<kube::Error>(error),
            _ => {}
        }
        Ok(())
    }

    /// The traits that users rely on without naming them.
    fn traits() {
        macro_rules! all {
            ($($type:ty),* => $($bound:tt)*) => {{
                fn check<T: Debug + Send + 'static + $($bound)*>() {}
                $(check::<$type>();)*
            }};
        }
        all!(Controller<Secret>, Apply<Secret> => Sized);
        all!(ManagerBuilder, Watch<Secret>, WorldController, Step, Workflow, Links, Adoption, AdoptionReport, AdoptionOutcome, ClusterBuilder, User, AggregatedApi, Proxy, FaultGuard => Sync);
        all!(Manager, ControllerHandle, Handle<Secret>, KindSet<Secret>, Cache<Secret>, Entry<Secret>, Applied<Secret>, Context<Secret>, World, Change, StepReport, Topology, NamespaceSet, LeaderElection, Rbac, Cluster, Fault, Request => Sync + Clone);
        all!(Availability, Child, Children, KindSelector, Roles, Readiness => Sync + Clone + Display);
        all!(Action, Condition, Owner, Readiness, StepOutcome, OwnershipError => Sync + Clone + Eq);
        all!(ApplyOutcome, ChangeType, State, Stop => Sync + Copy + Eq);
        all!(Key, Kind, State => Sync + Clone + Eq + Hash + Display);
        all!(Key => Ord);
        all!(Partial => PartialEq);
        all!(State, Partial, WatchStatus, Crd => Sync + Clone + serde::Serialize);
        all!(Error, testkit::Error, Terminal => Sync + StdError);
        all!(ApiError, OwnershipError, Unavailable, NotReady => Sync + Clone + StdError + Into<Failure>);
        all!(ApiError, OwnershipError, Unavailable => Into<Error>);
        all!(Failure => Sync + Display);
    }

    fn futures_are_send(
        manager: Manager,
        cluster: Cluster,
        maps: Handle<ConfigMap>,
        added: ControllerHandle,
        crd: Crd,
    ) {
        tokio::spawn(async move {
            added.stop().await;
            let _ = (maps.wait_for(State::Ready).await, manager.run(async {}).await);
            let _ = (cluster.wait_for(&crd, Value::is_null).await, test_kit(crd).await);
        });
    }
}
