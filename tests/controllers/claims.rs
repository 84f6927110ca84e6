//! Reads from inside a pass, which also subscribe.

use std::{collections::BTreeMap, sync::Arc};

use kube::core::PartialObjectMeta;

use crate::support::*;

/// How many reads of a kind get a watch of their own.
const NARROW: usize = 16;

/// Each App has `spec.get` or `spec.list`, and its passes note what they were told.
struct Rig {
    scene: Scene,
    manager: Manager,
    proxy: Proxy,
    apps: Dynamic,
    told: Arc<Mutex<BTreeMap<String, String>>>,
}

async fn read(spec: &Value, cx: &Cx) -> Result<String, Error> {
    let watch = || spec["kind"].as_str().unwrap_or("v1/ConfigMap").parse().map(Watch::dynamic);
    let (namespace, mut told) = (spec["namespace"].as_str().unwrap_or(cx.key().namespace()), Vec::new());
    for name in spec["get"].as_array().into_iter().flatten() {
        told.push(match cx.get(watch()?, namespace, name.as_str().unwrap()).await? {
            Presence::Found(object) => object.data["data"]["v"].as_str().unwrap_or("empty").into(),
            other => format!("{other:?}"),
        });
    }
    if let Some(selector) = spec["list"].as_str() {
        let listed = cx.list(watch()?.labels(selector).namespaces([namespace])).await?;
        told.push(format!("{:?}", listed.map(|all| Vec::from_iter(all.iter().map(Entry::name)).join("+"))));
    }
    Ok(told.join(" "))
}

impl Rig {
    async fn new() -> Result<Self> {
        let scene = Scene::new().await?;
        let config = scene.config();
        Self::with(scene, config).await
    }

    async fn with(scene: Scene, config: Config) -> Result<Self> {
        scene.install("App").await?;
        let proxy = Proxy::start_http2(config).await?;
        let manager = manager(proxy.config());
        let apps = manager.watch(scene.describe("App").plural("apps").namespaces([&scene.ns]))?;
        Ok(Self { scene, manager, proxy, apps, told: Arc::default() })
    }

    fn start(
        &self,
        declare: impl FnOnce(Controller<DynamicObject>) -> Controller<DynamicObject>,
    ) -> (Journal, Running) {
        let told = self.told.clone();
        let journal = add(&self.manager, declare(Controller::new("apps", &self.apps)), move |app, cx| {
            let told = told.clone();
            async move {
                let answer = read(&app.data["spec"], &cx).await;
                told.lock()
                    .insert(app.name_any(), answer.as_ref().map_or_else(ToString::to_string, Clone::clone));
                cx.set_condition(cx.dependencies_condition());
                answer?;
                if app.data["spec"]["fails"] == true { Err("as asked".into()) } else { Ok(Action::done()) }
            }
        });
        (journal, run(&self.manager))
    }

    async fn app(&self, name: &str, spec: Value) -> Result<Value> {
        self.scene.create_with("App", name, json!({"spec": spec})).await
    }

    async fn put(&self, kind: &str, name: &str, value: &str) -> Result<Value> {
        self.scene.create_with(kind, name, json!({"data": {"v": value}})).await
    }

    async fn is_told(&self, app: &str, part: &str) -> Result<()> {
        let waited = until(part, || self.told.lock().get(app).is_some_and(|told| told.contains(part))).await;
        waited.map_err(|_| anyhow::anyhow!("{app} is told {:?}, not {part:?}", self.told.lock().get(app)))
    }

    /// Has later reads of a kind go through the watch that they share.
    async fn use_up_narrow_watches(&self, kind: &str) -> Result<()> {
        let names = Vec::from_iter((0..NARROW).map(|number| format!("unused{number}")));
        self.app("filler", json!({"kind": kind, "get": names})).await?;
        self.is_told("filler", &["NotFound"; NARROW].join(" ")).await
    }

    fn claimed(&self) -> Vec<WatchStatus> {
        self.manager.watch_statuses().into_iter().filter(WatchStatus::is_claimed).collect()
    }

    fn claims(&self) -> Option<f64> {
        metric(&self.manager.metrics(), "dynwatch_claims", &[])
    }
}

#[tokio::test]
async fn a_read_wakes_its_reader_and_nobody_else_whichever_watch_serves_it() -> Result<()> {
    for served_by in ["its own", "the shared", "a declared"] {
        let rig = Rig::new().await?;
        let declared = (served_by == "a declared").then(|| rig.scene.config_maps(&rig.manager));
        let (journal, _running) = rig.start(|controller| declared.iter().fold(controller, Controller::uses));
        if served_by == "the shared" {
            rig.use_up_narrow_watches("v1/ConfigMap").await?;
        }
        rig.app("getter", json!({"get": ["one"]})).await?;
        rig.app("lister", json!({"list": "tier=web"})).await?;
        rig.app("bystander", json!({"get": ["two"], "list": "tier=db"})).await?;
        rig.is_told("getter", "NotFound").await?;
        rig.is_told("lister", r#"Some("")"#).await?;
        rig.is_told("bystander", r#"NotFound Some("")"#).await?;
        polls(&rig.proxy, 2).await?;
        let quiet = journal.passes("bystander");

        for value in ["first", "second"] {
            rig.put("ConfigMap", "one", value).await?;
            rig.is_told("getter", value).await?;
        }
        for (tier, listed) in [("web", r#"Some("one")"#), ("other", r#"Some("")"#), ("web", r#"Some("one")"#)]
        {
            rig.scene.patch("ConfigMap", "one", json!({"metadata": {"labels": {"tier": tier}}})).await?;
            rig.is_told("lister", listed).await?;
        }
        rig.scene.delete("ConfigMap", "one").await?;
        rig.is_told("getter", "NotFound").await?;
        rig.is_told("lister", r#"Some("")"#).await?;
        assert_eq!(journal.passes("bystander"), quiet, "{served_by}");
        let watches = match served_by {
            "its own" => 4,
            "the shared" => NARROW + 1,
            _ => 1,
        };
        assert_eq!(open_watches(&rig.proxy, "configmaps"), watches, "{served_by}");
    }
    Ok(())
}

#[tokio::test]
async fn only_what_is_read_is_held_and_it_is_fetched_once_and_let_go() -> Result<()> {
    let rig = Rig::new().await?;
    let names = Vec::from_iter((0..60).map(|number| format!("map{number}")));
    futures::future::try_join_all(names.iter().map(|name| rig.put("ConfigMap", name, "x"))).await?;
    let (journal, _running) = rig.start(|controller| controller);
    for app in ["a", "b"] {
        rig.app(app, json!({"get": names[..40]})).await?;
        rig.is_told(app, &["x"; 40].join(" ")).await?;
    }
    journal.again("a", rig.scene.patch("App", "a", json!({"spec": {"poke": 1}}))).await?;
    let gets = rig.proxy.count(|request| request.path().contains("/configmaps/"));
    assert_eq!((gets, open_watches(&rig.proxy, "configmaps")), (40 - NARROW, NARROW + 1));
    let sum = |count: fn(&WatchStatus) -> usize| rig.claimed().iter().map(count).sum::<usize>();
    assert_eq!((sum(WatchStatus::objects), sum(WatchStatus::claims)), (40, 80));
    assert!(rig.claimed().iter().all(|watch| watch.users() == ["apps"]));
    let metrics = rig.manager.metrics();
    assert_eq!(metric(&metrics, "dynwatch_claimed_watches", &["Ready"]), Some(NARROW as f64 + 1.0));
    assert!(
        metrics.contains("\ndynwatch_claimed_objects 40\n") && !metrics.contains("ConfigMap"),
        "{metrics}"
    );

    // A pass that fails only adds, and one that succeeds replaces.
    rig.app("a", json!({"get": ["map59"], "fails": true})).await?;
    journal.failed("a", "as asked").await?;
    assert_eq!(rig.claims(), Some(81.0));
    rig.app("a", json!({})).await?;
    until("a's claims to go", || rig.claims() == Some(40.0)).await?;
    rig.scene.delete("App", "b").await?;
    let are_gone = || async { rig.claimed().is_empty() && open_watches(&rig.proxy, "configmaps") == 0 };
    Ok(within(std::time::Duration::from_secs(30), "the watches to stop", are_gone).await?)
}

#[tokio::test]
async fn a_reader_follows_its_kind_as_it_comes_changes_version_and_goes() -> Result<()> {
    let rig = Rig::new().await?;
    let (kind, _running) = (format!("{}/v2,v1/Part", rig.scene.group), rig.start(|controller| controller));
    let names = Vec::from_iter((0..=NARROW).map(|number| format!("part{number}")));
    let app = rig.app("a", json!({"kind": kind, "get": names, "list": "a=b"})).await?;
    let has_dependencies = |status: &'static str| {
        rig.scene.cluster.wait_for(&app, move |app| condition(app, "DependenciesReady")["status"] == status)
    };
    let not_installed = format!("{} None", ["NotInstalled"; NARROW + 1].join(" "));
    rig.is_told("a", &not_installed).await?;
    assert!(
        condition(&has_dependencies("False").await?, "DependenciesReady")["message"]
            .to_string()
            .contains("/Part is Absent")
    );

    let parts = rig.scene.install("Part").await?;
    rig.put("Part", "part0", "first").await?;
    rig.put("Part", &names[NARROW], "last").await?;
    rig.is_told("a", &format!("first {} last Some", ["NotFound"; NARROW - 1].join(" "))).await?;
    has_dependencies("True").await?;
    let parts = parts.versions(&["v2"]);
    rig.scene.cluster.install(&parts).await?;
    until("the switch", || rig.claimed().iter().all(|watch| watch.version() == Some("v2"))).await?;
    rig.scene
        .cluster
        .patch(&parts.object(&rig.scene.ns, &names[NARROW]), json!({"data": {"v": "later"}}))
        .await?;
    rig.is_told("a", "later").await?;
    rig.scene.cluster.uninstall(&parts).await?;
    rig.is_told("a", &not_installed).await
}

#[tokio::test]
async fn a_change_that_the_shared_watch_has_missed_wakes_its_reader() -> Result<()> {
    let rig = Rig::new().await?;
    let _running = rig.start(|controller| controller);
    rig.use_up_narrow_watches("v1/ConfigMap").await?;
    rig.put("ConfigMap", "one", "before").await?;
    rig.app("a", json!({"get": ["one"]})).await?;
    rig.is_told("a", "before").await?;
    let expired = rig.proxy.inject(in_stream(410, "too old"), watches_of("configmaps"));
    rig.proxy.cut();
    rig.put("ConfigMap", "one", "after").await?;
    rig.is_told("a", "after").await?;
    drop(expired);
    Ok(())
}

#[tokio::test]
async fn a_cluster_scoped_kind_ignores_the_namespace() -> Result<()> {
    let rig = Rig::new().await?;
    let (crd, kind) = (rig.scene.crd("Issuer").cluster_scoped(), format!("{}/v1/Issuer", rig.scene.group));
    rig.scene.cluster.install(&crd).await?;
    let _running = rig.start(|controller| controller);
    for (app, value) in [("narrow", "first"), ("shared", "second")] {
        rig.app(app, json!({"kind": kind, "get": [app]})).await?;
        rig.is_told(app, "NotFound").await?;
        rig.scene.cluster.apply(&merged(crd.object("", app), json!({"data": {"v": value}}))).await?;
        rig.is_told(app, value).await?;
        rig.use_up_narrow_watches(&kind).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_misspelled_or_forbidden_kind_costs_few_requests_and_no_readiness() -> Result<()> {
    let scene = Scene::new().await?;
    let user = scene.user().await?;
    user.grant(Some(&scene.ns), &format!("*.{}", scene.group), OPERATE).await?;
    let rig = Rig::with(scene, user.config()).await?;
    let _running = rig.start(|controller| controller);
    for number in 0..10 {
        rig.app(&format!("typo{number}"), json!({"kind": "apps/v1/Deploymnet", "get": ["one"]})).await?;
        rig.app(&format!("denied{number}"), json!({"get": ["one"]})).await?;
    }
    rig.is_told("typo9", "NotInstalled").await?;
    rig.is_told("denied9", "grant the verb list on configmaps").await?;
    let denied = rig
        .scene
        .until("App", "denied9", |app| {
            condition(app, "DependenciesReady")["message"].to_string().contains("Forbidden")
        })
        .await?;
    assert_eq!(condition(&denied, "DependenciesReady")["status"], "Unknown");
    assert!(rig.manager.check_ready().is_ok());

    polls(&rig.proxy, 5).await?;
    let others = || rig.proxy.count(|request| !is_poll(request));
    let allowed = 10 + 22 * requests_beside_a_poll(rig.scene.cluster, 2).await?;
    let before = others();
    polls(&rig.proxy, 20).await?;
    assert!(others() - before < allowed, "{:?}", rig.proxy.requests());
    user.grant(Some(&rig.scene.ns), "configmaps", READ).await?;
    rig.is_told("denied0", "NotFound").await
}

#[tokio::test]
async fn bad_input_and_the_limits_fail_that_object_alone() -> Result<()> {
    let rig = Rig::new().await?;
    let maps = rig.scene.config_maps(&rig.manager);
    let _running = rig.start(|controller| controller.uses(&maps));
    rig.put("ConfigMap", "one", "fine").await?;
    for (app, spec, told) in [
        (
            "many",
            json!({"get": Vec::from_iter((0..1001).map(|number| format!("m{number}")))}),
            "1000 different reads",
        ),
        ("path", json!({"get": ["../secrets/one"]}), "may not contain '/'"),
        ("empty", json!({"get": [" "]}), "it is empty"),
        ("nowhere", json!({"get": ["one"], "namespace": ""}), "no namespace was given"),
        ("selector", json!({"list": "a=b c"}), "invalid label selector"),
        ("text", json!({"get": ["one,metadata.name!=x?y"], "kind": "v1/Secret"}), "NotFound"),
        ("again", json!({"get": vec!["one"; 1001]}), "fine fine"),
        (
            "typed",
            json!({"get": [" one "], "namespace": format!(" {} ", rig.scene.ns.to_uppercase())}),
            "fine",
        ),
    ] {
        rig.app(app, spec).await?;
        rig.is_told(app, told).await?;
    }
    Ok(())
}

#[tokio::test]
async fn kinds_are_limited_per_object_and_absent_ones_leave_room_for_others() -> Result<()> {
    let rig = Rig::new().await?;
    let (group, refusals) = (rig.scene.group.clone(), Arc::new(Mutex::new(BTreeMap::new())));
    let noted = refusals.clone();
    add(&rig.manager, Controller::new("apps", &rig.apps).concurrency(1), move |app, cx| {
        let (group, noted) = (group.clone(), noted.clone());
        async move {
            let kind = |number| format!("{group}/v1/{}x{number}", app.name_any()).parse().unwrap();
            let reads =
                (0..33).map(|number| cx.get(Watch::dynamic(kind(number)), cx.key().namespace(), "one"));
            let answers = futures::future::join_all(reads).await.into_iter().filter_map(Result::err);
            let refused =
                answers.filter(|error| matches!(error, Error::Invalid { .. })).map(|error| error.to_string());
            noted.lock().insert(app.name_any(), Vec::from_iter(refused));
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    for app in (0..9).map(|number| format!("app{number}")) {
        rig.app(&app, json!({})).await?;
        until("a pass", || refusals.lock().contains_key(&app)).await?;
    }
    let refusals = refusals.lock().clone();
    let is_past_its_own = |refused: &Vec<String>| matches!(&refused[..], [only] if only.contains("32 kinds"));
    assert!(refusals.values().all(is_past_its_own), "{refusals:?}");
    assert_eq!(rig.claimed().len(), 288);
    Ok(())
}

#[tokio::test]
async fn a_controller_reads_only_what_it_may_and_its_derived_role_is_enough() -> Result<()> {
    let scene = Scene::new().await?;
    let (config, ns) = (scene.user().await?.config(), scene.ns.clone());
    let rig = Rig::with(scene, config).await?;
    let token =
        Watch::<k8s_openapi::api::core::v1::Secret>::typed().namespaces([&ns]).fields("metadata.name=token");
    let maps = Watch::<PartialObjectMeta<ConfigMap>>::typed().namespaces([&ns]);
    let _running = rig.start(|controller| controller.may_read(token).may_read(maps));
    let roles = rig.manager.rbac(Rbac::new(&ns, "operator"))?;
    assert!(
        !roles.to_string().contains("ClusterRole") && roles.to_string().contains("resourceNames"),
        "{roles}"
    );
    for manifest in roles {
        rig.scene.cluster.apply(&manifest).await?;
    }
    rig.use_up_narrow_watches("v1/ConfigMap").await?;
    rig.put("ConfigMap", "one", "fetched").await?;
    for (app, spec, told) in [
        ("shared", json!({"get": ["one"]}), "fetched"),
        ("token", json!({"kind": "v1/secrets", "get": ["token"]}), "NotFound"),
        ("name", json!({"kind": "v1/Secret", "get": ["other"]}), "has no `may_read`"),
        ("namespace", json!({"get": ["one"], "namespace": "default"}), "has no `may_read`"),
        ("version", json!({"kind": "v2/ConfigMap", "get": ["one"]}), "has no `may_read`"),
        ("kind", json!({"kind": "v1/Pod", "get": ["one"]}), "has no `may_read`"),
    ] {
        rig.app(app, spec).await?;
        rig.is_told(app, told).await?;
    }
    assert_eq!(rig.proxy.count(about("pods")), 0);

    let labelled = Controller::new("other", &rig.apps).may_read(Watch::<ConfigMap>::typed().labels("a=b"));
    assert!(
        rig.manager
            .add(labelled, Journal::default())
            .unwrap_err()
            .to_string()
            .contains("a role has no selectors")
    );
    Ok(())
}

#[tokio::test]
async fn a_world_is_woken_for_its_own_reads_and_for_those_of_an_object_that_it_passes_over() -> Result<()> {
    let rig = Rig::new().await?;
    let (apps, told, ns) = (rig.apps.clone(), rig.told.clone(), rig.scene.ns.clone());
    rig.manager.add_world(WorldController::new("apps").watches(&rig.apps), move |world: World| {
        let (apps, told, ns) = (apps.clone(), told.clone(), ns.clone());
        async move {
            let settings = world.get(Watch::<ConfigMap>::typed(), &ns, "settings").await?;
            told.lock().insert("world".into(), format!("{settings:?}"));
            for app in world.entries(&apps)? {
                let is_changed = world.changes().iter().any(|change| change.key() == Some(&app.key()));
                let spec = app.parse::<Value>()?["spec"].take();
                if is_changed && exists(&spec["get"]) {
                    let answer = read(&spec, &world.context(&app)?).await?;
                    told.lock().insert(app.name().into(), answer);
                }
            }
            Ok(())
        }
    })?;
    let _running = run(&rig.manager);
    rig.app("a", json!({"get": ["one"]})).await?;
    rig.is_told("a", "NotFound").await?;
    rig.is_told("world", "NotFound").await?;
    rig.put("ConfigMap", "settings", "").await?;
    until("the world's read", || rig.told.lock()["world"] == "Found").await?;
    rig.put("ConfigMap", "one", "seen").await?;
    rig.is_told("a", "seen").await?;
    rig.app("a", json!({})).await?;
    until("the object's claim to go", || rig.claims() == Some(1.0)).await
}

#[tokio::test]
async fn a_step_that_is_left_out_keeps_its_claims_and_unwanted_ones_still_go() -> Result<()> {
    let rig = Rig::new().await?;
    let (pods, apps) = (rig.manager.watch(rig.scene.describe("Idle"))?, rig.apps.clone());
    let (told, ns, namespace) = (rig.told.clone(), rig.scene.ns.clone(), rig.scene.ns.clone());
    let rare = Step::new("rare", move |world: World| {
        let (told, ns) = (told.clone(), ns.clone());
        async move {
            let settings = world.get(Watch::<ConfigMap>::typed(), &ns, "settings").await?;
            told.lock().insert("rare".into(), format!("is {settings:?}"));
            Ok(())
        }
    });
    let frequent = Step::new("frequent", move |world: World| {
        let (apps, namespace) = (apps.clone(), namespace.clone());
        async move {
            for app in world.entries(&apps)? {
                world.get(Watch::<ConfigMap>::typed(), &namespace, app.name()).await?;
            }
            Ok(())
        }
    });
    let workflow = Workflow::new().then(rare.on(&pods)).then(frequent.on(&rig.apps));
    rig.manager.add_world(WorldController::new("apps").watches(&rig.apps).watches(&pods), workflow)?;
    let _running = run(&rig.manager);
    rig.is_told("rare", "is NotFound").await?;
    rig.app("a", json!({})).await?;
    until("both claims", || rig.claims() == Some(2.0)).await?;
    rig.put("ConfigMap", "settings", "").await?;
    rig.is_told("rare", "is Found").await?;
    rig.scene.delete("App", "a").await?;
    until("the App's claim to go", || rig.claims() == Some(1.0)).await
}

#[tokio::test]
async fn a_list_by_name_finds_it_in_every_namespace_whichever_watch_serves_it() -> Result<()> {
    for served_by in ["its own", "the shared", "a permit's"] {
        let rig = Rig::new().await?;
        let (parts, told) = (rig.scene.install("Part").await?, rig.told.clone());
        for namespace in [&rig.scene.ns, &rig.scene.other_namespace("far").await?] {
            rig.scene.cluster.apply(&parts.object(namespace, "one")).await?;
        }
        let (scene, filler) = (rig.scene.clone(), if served_by == "its own" { 0 } else { NARROW });
        let mut controller = Controller::new("apps", &rig.apps);
        if served_by == "a permit's" {
            controller = controller
                .may_read(scene.describe("Part").fields("metadata.name=one"))
                .may_read(scene.describe("Part"));
        }
        add(&rig.manager, controller, move |_, cx| {
            let (scene, told) = (scene.clone(), told.clone());
            async move {
                for number in 0..filler {
                    cx.get(scene.describe("Part"), &scene.ns, &format!("unused{number}")).await?;
                }
                let found = cx.list(scene.describe("Part").fields("metadata.name=one")).await?;
                told.lock().insert("a".into(), format!("{:?}", found.map(|all| all.len())));
                Ok(Action::done())
            }
        });
        let _running = run(&rig.manager);
        rig.app("a", json!({})).await?;
        rig.is_told("a", "Some(2)").await?;
        let is_shared = rig.claimed().iter().any(|watch| watch.watch().contains("only=changes"));
        assert_eq!(is_shared, served_by == "the shared");
    }
    Ok(())
}

#[tokio::test]
async fn passes_that_keep_failing_do_not_gather_kinds_without_end() -> Result<()> {
    let rig = Rig::new().await?;
    let group = rig.scene.group.clone();
    let journal = add(&rig.manager, Controller::new("apps", &rig.apps), move |app, cx| {
        let (group, edit) = (group.clone(), app.metadata.generation.unwrap());
        async move {
            let kind = |number| format!("{group}/v1/Kind{edit}x{number}").parse().unwrap();
            futures::future::join_all((0..30).map(|number| cx.get(Watch::dynamic(kind(number)), "a", "one")))
                .await;
            Err(Terminal::new(format!("edit {edit}")).into())
        }
    });
    let _running = run(&rig.manager);
    for edit in 1..=5 {
        rig.app("a", json!({"edit": edit})).await?;
        journal.failed("a", &format!("edit {edit}")).await?;
        assert!(rig.claims().is_some_and(|claims| claims <= 90.0), "{:?}", rig.claims());
    }
    Ok(())
}
