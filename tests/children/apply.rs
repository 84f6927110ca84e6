//! Applying children.

use std::sync::Arc;

use crate::support::*;

pub struct Rig {
    pub scene: Scene,
    pub manager: Manager,
    pub proxy: Proxy,
    pub apps: Dynamic,
    pub maps: Handle<ConfigMap>,
    pub app: Value,
}

impl Rig {
    /// The App `a`, and watches of Apps and of the ConfigMaps beside it, behind a proxy.
    pub async fn new() -> Result<Self> {
        Self::in_scene(Scene::new().await?).await
    }

    pub async fn in_memory() -> Result<Self> {
        Self::in_scene(Scene::in_memory().await?).await
    }

    pub async fn in_scene(scene: Scene) -> Result<Self> {
        scene.install("App").await?;
        let (app, (manager, proxy)) = (scene.create("App", "a").await?, scene.proxied().await?);
        Ok(Self {
            apps: scene.watch(&manager, "App"),
            maps: scene.config_maps(&manager),
            scene,
            manager,
            proxy,
            app,
        })
    }

    pub fn add<F>(
        &self,
        pass: impl Fn(Arc<DynamicObject>, Cx, Handle<ConfigMap>) -> F + Send + Sync + 'static,
    ) -> Journal
    where
        F: Future<Output = Result<Action, Failure>> + Send,
    {
        let maps = self.maps.clone();
        add(&self.manager, Controller::new("apps", &self.apps).owns(&self.maps), move |app, cx| {
            pass(app, cx, maps.clone())
        })
    }

    /// Adds a controller that declares one other watch, and whose passes are given that.
    pub fn add_for<K: Decodable, F>(
        &self,
        watch: Watch<K>,
        declare: impl FnOnce(Controller<DynamicObject>, &Handle<K>) -> Controller<DynamicObject>,
        pass: impl Fn(Arc<DynamicObject>, Cx, Handle<K>) -> F + Send + Sync + 'static,
    ) -> Journal
    where
        F: Future<Output = Result<Action, Failure>> + Send,
    {
        let watch = self.manager.watch(watch).unwrap();
        let controller = declare(Controller::new("apps", &self.apps), &watch);
        add(&self.manager, controller, move |app, cx| pass(app, cx, watch.clone()))
    }

    /// Names an object of a kind such as `apps/v1/Deployment` in the scene's namespace.
    pub fn manifest(&self, kind: &str, name: &str) -> Value {
        let (api_version, kind) = kind.rsplit_once('/').unwrap();
        crate::examples::webapp::child(api_version, kind, &self.scene.ns, name)
    }

    /// As a new process would, with no controller yet.
    pub fn renew(&mut self) {
        self.manager = self.scene.manager_behind(&self.proxy);
        (self.apps, self.maps) =
            (self.scene.watch(&self.manager, "App"), self.scene.config_maps(&self.manager));
    }

    /// Adds a controller that applies each object in the App's `spec.children` to a watch of `kind`, and prunes.
    pub fn add_mirror(
        &self,
        kind: Watch<DynamicObject>,
        options: impl FnOnce(Controller<DynamicObject>) -> Controller<DynamicObject>,
    ) -> Result<Journal> {
        let children = self.manager.watch(kind)?;
        Ok(add(
            &self.manager,
            options(Controller::new("apps", &self.apps).owns(&children)),
            move |app, cx| {
                let wanted = app.data["spec"]["children"].as_array().cloned().unwrap_or_default();
                let applies =
                    Vec::from_iter(wanted.into_iter().map(|child| cx.apply(&children, Partial::new(child))));
                async {
                    for apply in applies {
                        apply.await?;
                    }
                    Ok(Action::done().prune())
                }
            },
        ))
    }

    /// A watch of a built-in kind in the scene's namespace.
    pub fn built_in(&self, kind: &str) -> Watch<DynamicObject> {
        Watch::dynamic(kind.parse().unwrap()).namespaces([&self.scene.ns])
    }

    pub fn skipped(&self, what: &str) -> f64 {
        metric(&self.manager.metrics(), "dynwatch_skipped_total", &[&format!("\"{what}\"")]).unwrap()
    }

    pub async fn set_spec(&self, spec: Value) -> Result<Value> {
        self.scene.create_with("App", "a", json!({"spec": spec})).await
    }

    /// Has the App reconciled with nothing of substance changed.
    pub async fn poke(&self, journal: &Journal) -> Result<()> {
        let mark = fastrand::u32(..).to_string();
        self.scene.patch("App", "a", json!({"metadata": {"labels": {"poke": mark}}})).await?;
        let is_poked =
            |call: &Call| call.object.as_ref().is_some_and(|app| app.labels().get("poke") == Some(&mark));
        until("the poked pass", || journal.calls().iter().any(is_poked)).await?;
        self.idle().await
    }

    /// Waits until each event of Apps and ConfigMaps so far has been handled, and each that those passes have caused.
    /// A marker goes through both watches and the queue, behind them.
    pub async fn flush(&self, journal: &Journal) -> Result<()> {
        for _ in 0..10 {
            let before = self.writes();
            self.idle().await?;
            let mark = json!({"metadata": {"labels": {"mark": fastrand::u32(..).to_string()}}});
            journal.again(MARKER, self.scene.create_with("App", MARKER, mark.clone())).await?;
            let child = merged(owned_by(&self.scene.get("App", MARKER).await?), mark);
            journal.again(MARKER, self.scene.create_with("ConfigMap", MARKER, child)).await?;
            self.idle().await?;
            if self.writes() == before {
                return Ok(());
            }
        }
        anyhow::bail!("the writes do not stop")
    }

    /// Waits until the event that `cause` brings about has caused a pass over the App, or has been ignored.
    pub async fn heard<T, E: Into<anyhow::Error>>(
        &self,
        journal: &Journal,
        cause: impl Future<Output = Result<T, E>>,
    ) -> Result<()> {
        let counts = || {
            (
                journal.passes("a"),
                metric(&self.manager.metrics(), "dynwatch_ignored_events_total", &["unread"]),
            )
        };
        let before = counts();
        cause.await.map_err(Into::into)?;
        until("the event", || counts() != before).await
    }

    /// Waits until no pass runs. A write shows on the server before its answer is in, and a stall would hold that.
    pub async fn idle(&self) -> Result<()> {
        until("the pass to end", || {
            metric(&self.manager.metrics(), "controller_runtime_active_workers", &[]) == Some(0.0)
        })
        .await
    }

    pub fn writes(&self) -> usize {
        self.proxy.count(Request::is_write)
    }

    pub fn real_writes(&self) -> usize {
        self.proxy.count(|request| request.is_write() && request.parameter("dryRun").is_none())
    }

    /// Gives the operator every right, as for kinds that only an administrator may write.
    pub async fn make_operator_admin(&mut self) -> Result<()> {
        let user = self.scene.user().await?;
        user.grant(None, "*.*", &["*"]).await?;
        self.proxy = Proxy::start_http2(user.config()).await?;
        self.renew();
        Ok(())
    }
}

/// Adds a controller that applies the App's `spec.child` with `options`.
pub fn add_with(
    rig: &Rig,
    kind: &str,
    options: impl Fn(Apply<DynamicObject>) -> Apply<DynamicObject> + Send + Sync + 'static,
) -> Journal {
    rig.add_for(
        rig.built_in(kind),
        |controller, watch| controller.owns(watch),
        move |app, cx, watch| {
            let apply = options(cx.apply(&watch, Partial::new(app.data["spec"]["child"].clone())));
            async { Ok(apply.await.map(|_| Action::done())?) }
        },
    )
}

/// A ConfigMap whose data is the App's spec.
fn from_spec(app: &DynamicObject) -> Partial {
    Partial::new(json!({"metadata": {"name": "child"}, "data": app.data["spec"]}))
}

#[tokio::test]
async fn a_child_is_owned_skipped_while_unchanged_and_repaired_when_it_drifts() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(json!({"a": "1", "b": "2"})).await?;
    let journal =
        rig.add(async |app, cx, maps| Ok(cx.apply(&maps, from_spec(&app)).await.map(|_| Action::done())?));
    let _running = run(&rig.manager);
    let child = rig.scene.until("ConfigMap", "child", exists).await?;
    let reference = merged(
        owned_by(&rig.app)["metadata"]["ownerReferences"][0].take(),
        json!({"blockOwnerDeletion": true}),
    );
    assert_eq!(child["metadata"]["ownerReferences"], json!([reference]));
    assert_eq!(child["metadata"]["managedFields"][0]["manager"], "test/apps");
    rig.poke(&journal).await?;
    assert_eq!(rig.writes(), 1);

    rig.scene.patch("ConfigMap", "child", json!({"data": {"a": "drift", "theirs": "x"}})).await?;
    rig.scene
        .until("ConfigMap", "child", |child| child["data"] == json!({"a": "1", "b": "2", "theirs": "x"}))
        .await?;
    // A body that is a subset of what is stored is still a change.
    rig.set_spec(json!({"a": "1"})).await?;
    rig.scene.until("ConfigMap", "child", |child| child["data"] == json!({"a": "1", "theirs": "x"})).await?;
    rig.scene.delete("ConfigMap", "child").await?;
    rig.scene.until("ConfigMap", "child", |child| child["data"] == json!({"a": "1"})).await.map(drop)
}

#[tokio::test]
async fn writes_are_visible_to_the_next_read_while_the_watch_lags() -> Result<()> {
    let rig = Rig::new().await?;
    let ns = rig.scene.ns.clone();
    let journal = rig.add(move |app, cx, maps| {
        let ns = ns.clone();
        async move {
            if app.data["spec"] == "go" {
                let typed = serde_json::from_value::<ConfigMap>(merged(
                    config_map(&ns, "child"),
                    json!({"metadata": {"uid": "stale"}}),
                ))?;
                let child = cx.apply(&maps, typed).await?;
                let read = (maps.get(&ns, "child")?.is_some(), cx.children()?.iter().count());
                cx.delete(&maps, &child).await?;
                cx.set_status(json!({"afterApply": read, "afterDelete": maps.get(&ns, "child")?.is_some()}));
            }
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("configmaps"));
    rig.set_spec(json!("go")).await?;
    let app = rig.scene.until("App", "a", |app| exists(&app["status"])).await?;
    assert_eq!(app["status"], json!({"afterApply": [true, 1], "afterDelete": false}));
    Ok(())
}

#[tokio::test]
async fn what_is_not_ours_is_refused_even_where_the_cache_cannot_see_it() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.maps = rig.manager.watch(Watch::typed().namespaces([&rig.scene.ns]).labels("ours=yes"))?;
    let other = rig.scene.create("ConfigMap", "other-owner").await?;
    let before = [
        rig.scene.create_with("ConfigMap", "unowned", json!({"data": {"k": "theirs"}})).await?,
        rig.scene.create_with("ConfigMap", "taken", owned_by(&other)).await?,
    ];
    let journal = rig.add(async |app, cx, maps| {
        let Some(name) = app.data["spec"].as_str() else { return Ok(Action::done()) };
        let body = Partial::new(
            json!({"metadata": {"name": name, "labels": {"ours": "yes"}}, "data": {"k": "ours"}}),
        );
        let apply = cx.apply(&maps, body);
        if name == "taken" { apply.adopt() } else { apply }.await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    for (name, refusal) in
        [("unowned", "adopt it to take it over"), ("taken", "is controlled by ConfigMap other-owner")]
    {
        rig.set_spec(json!(name)).await?;
        journal.failed("a", refusal).await?;
    }
    assert_eq!(
        [rig.scene.get("ConfigMap", "unowned").await?, rig.scene.get("ConfigMap", "taken").await?],
        before
    );
    Ok(())
}

#[tokio::test]
async fn an_object_created_between_the_look_and_the_apply_is_not_taken() -> Result<()> {
    let rig = Rig::new().await?;
    let journal =
        rig.add(async |_, cx, maps| Ok(cx.apply(&maps, named("child")).await.map(|_| Action::done())?));
    let stall = rig.proxy.inject(Fault::stall(), Request::is_write);
    let _running = run(&rig.manager);
    until("the apply", || rig.writes() == 1).await?;
    let theirs = rig.scene.create("ConfigMap", "child").await?;
    drop(stall);
    journal.failed("a", "adopt it").await?;
    assert_eq!(rig.scene.get("ConfigMap", "child").await?, theirs);
    Ok(())
}

#[tokio::test]
async fn adopting_takes_the_applied_fields_and_leaves_the_rest() -> Result<()> {
    let rig = Rig::new().await?;
    let theirs =
        merged(config_map(&rig.scene.ns, "child"), json!({"data": {"a": "1", "b": "2", "theirs": "x"}}));
    let api = kube::Api::<ConfigMap>::namespaced(rig.scene.cluster.client()?, &rig.scene.ns);
    api.create(&Default::default(), &serde_json::from_value(theirs)?).await?;
    rig.set_spec(json!({"a": "1", "b": "2"})).await?;
    rig.add(async |app, cx, maps| {
        Ok(cx.apply(&maps, from_spec(&app)).adopt().await.map(|_| Action::done())?)
    });
    let _running = run(&rig.manager);
    rig.scene.until("ConfigMap", "child", |child| exists(&child["metadata"]["ownerReferences"])).await?;
    rig.set_spec(json!({"a": "1"})).await?;
    rig.scene
        .until("ConfigMap", "child", |child| child["data"] == json!({"a": "1", "theirs": "x"}))
        .await
        .map(drop)
}

#[tokio::test]
async fn malformed_and_unwatched_applies_are_refused_without_a_request() -> Result<()> {
    let rig = Rig::new().await?;
    let selected =
        rig.manager.watch(Watch::<ConfigMap>::typed().labels("ours=yes").fields("metadata.name!=barred"))?;
    let (absent, undeclared) = (rig.scene.watch(&rig.manager, "Missing"), rig.apps.clone());
    let (maps, errors) = (rig.maps.clone(), Arc::new(Mutex::new(Vec::new())));
    let (controller, record) =
        (Controller::new("apps", &rig.apps).owns(&maps).owns(&selected).owns(&absent), errors.clone());
    let journal = add(&rig.manager, controller, move |_, cx| {
        let body = |json| Partial::new(json);
        let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
        let applies = [
            cx.apply(&maps, body(json!([1]))),
            cx.apply(&maps, body(json!({"metadata": {}}))),
            cx.apply(&maps, body(json!({"metadata": {"name": "a"}, "data": deep}))),
            cx.apply(&maps, body(json!({"metadata": {"name": "a", "labels": {"n": 1}}}))),
            cx.apply(&maps, body(json!({"kind": "Secret", "metadata": {"name": "a"}}))),
            cx.apply(&maps, named("../secrets/a")),
            cx.apply(&maps, body(json!({"metadata": {"name": "a", "namespace": "default"}}))),
            cx.apply(&selected, named("a")),
            cx.apply(&selected, body(json!({"metadata": {"name": "barred", "labels": {"ours": "yes"}}}))),
        ];
        let (others, record) =
            ([cx.apply(&absent, named("a")), cx.apply(&undeclared, named("a"))], record.clone());
        async move {
            let mut errors = Vec::new();
            for apply in applies {
                errors.push(apply.await.unwrap_err().to_string());
            }
            for apply in others {
                errors.push(apply.await.unwrap_err().to_string());
            }
            *record.lock() = errors;
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    journal.reconciled("a").await?;
    let causes = [
        "not a JSON object",
        "no metadata.name",
        "nested more than",
        "metadata is malformed",
        "the watch is of v1 ConfigMap",
        "may not contain '/'",
        "its namespace is not watched",
        "labels do not match ours=yes",
        "fields do not match",
        "Missing is Absent",
        "must declare that watch with `owns`",
    ];
    for (error, cause) in errors.lock().iter().zip(causes) {
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!((errors.lock().len(), rig.writes()), (causes.len(), 0));
    Ok(())
}

#[tokio::test]
async fn several_owners_can_share_a_child() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.create("App", "b").await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.apply(&maps, named("common")).shared().await?;
        cx.apply(&maps, named("free")).unowned().await?;
        Ok(Action::done().prune())
    });
    let _running = run(&rig.manager);
    let has_both = |child: &Value| {
        child["metadata"]["ownerReferences"].as_array().is_some_and(|owners| owners.len() == 2)
    };
    let common = rig.scene.until("ConfigMap", "common", has_both).await?;
    assert!(!common.to_string().contains("\"controller\":true"));
    assert!(!exists(&rig.scene.until("ConfigMap", "free", exists).await?["metadata"]["ownerReferences"]));
    journal
        .again(
            "a",
            journal.again(
                "b",
                rig.scene.patch(
                    "ConfigMap",
                    "common",
                    json!({"metadata": {"annotations": {"dynwatch/keep": "true"}}}),
                ),
            ),
        )
        .await
}

#[tokio::test]
async fn a_context_that_outlives_its_pass_refuses_writes() -> Result<()> {
    let (rig, kept) = (Rig::new().await?, Arc::new(Mutex::new(None)));
    let keep = kept.clone();
    let journal = rig.add(move |_, cx, _| {
        *keep.lock() = Some(cx);
        async { Ok(Action::done()) }
    });
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    let cx = kept.lock().take().unwrap();
    assert!(matches!(cx.apply(&rig.maps, named("late")).await, Err(Error::PassEnded { .. })));
    cx.set_status(json!({"late": true}));
    assert_eq!(rig.skipped("status"), 1.0);
    assert_eq!(rig.writes(), 0);
    Ok(())
}

#[tokio::test]
async fn a_failed_write_is_retried_and_leaves_availability_alone() -> Result<()> {
    let rig = Rig::new().await?;
    let journal =
        rig.add(async |_, cx, maps| Ok(cx.apply(&maps, named("child")).await.map(|_| Action::done())?));
    let mut faults = vec![rig.proxy.inject(Fault::status(500, "first"), Request::is_write)];
    let _running = run(&rig.manager);
    reach(&rig.maps, State::Ready).await?;
    let seen = states(&rig.maps);
    for code in [500, 404, 403] {
        faults.push(rig.proxy.inject(Fault::status(code, &format!("fault {code}")), Request::is_write));
        journal.failed("a", &format!("fault {code}")).await?;
    }
    drop(faults);
    rig.scene.until("ConfigMap", "child", exists).await?;
    assert_eq!(seen.so_far(), [State::Ready]);
    Ok(())
}

#[tokio::test]
async fn a_child_released_behind_the_caches_back_is_not_taken_again() -> Result<()> {
    let rig = Rig::new().await?;
    let journal =
        rig.add(async |app, cx, maps| Ok(cx.apply(&maps, from_spec(&app)).await.map(|_| Action::done())?));
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    let _lag = rig.proxy.inject(Fault::stall(), watches_of("configmaps"));
    let released = json!({"metadata": {"ownerReferences": null, "annotations": null}});
    let released = rig.scene.patch("ConfigMap", "child", released).await?;
    rig.set_spec(json!({"a": "1"})).await?;
    journal.failed("a", "adopt it").await?;
    assert_eq!(rig.scene.get("ConfigMap", "child").await?, released);
    Ok(())
}

#[tokio::test]
async fn two_controllers_that_share_a_child_settle() -> Result<()> {
    let rig = Rig::new().await?;
    let [first, second] = ["first", "second"].map(|name| {
        let maps = rig.maps.clone();
        add(&rig.manager, Controller::new(name, &rig.apps).owns(&maps), move |_, cx| {
            let apply = cx.apply(&maps, named("common")).shared();
            async { Ok(apply.await.map(|_| Action::done())?) }
        })
    });
    let _running = run(&rig.manager);
    tokio::try_join!(rig.poke(&first), second.reconciled("a"))?;
    rig.flush(&first).await?;
    rig.flush(&second).await?;
    let settled = rig.writes();
    rig.poke(&second).await?;
    assert_eq!(rig.writes(), settled);
    assert!([first, second].iter().flat_map(Journal::calls).all(|call| call.error.is_none()));
    Ok(())
}

#[tokio::test]
async fn an_apply_tells_what_it_did_and_a_refusal_names_the_child() -> Result<()> {
    let (rig, outcomes) = (Rig::new().await?, Arc::new(Mutex::new(Vec::new())));
    rig.set_spec(json!({"a": "1"})).await?;
    let record = outcomes.clone();
    let journal = rig.add(move |app, cx, maps| {
        let record = record.clone();
        async move {
            let applied = cx.apply(&maps, from_spec(&app)).await?;
            record.lock().push(applied.outcome());
            Ok(Action::done())
        }
    });
    let _running = run(&rig.manager);
    until("the child's own event", || outcomes.lock().len() > 1).await?;
    rig.set_spec(json!({"a": "2"})).await?;
    until("the update", || outcomes.lock().ends_with(&[ApplyOutcome::Updated, ApplyOutcome::Unchanged]))
        .await?;
    outcomes.lock().dedup();
    assert_eq!(
        *outcomes.lock(),
        [ApplyOutcome::Created, ApplyOutcome::Unchanged, ApplyOutcome::Updated, ApplyOutcome::Unchanged]
    );
    rig.set_spec(json!({"no spaces": "3"})).await?;
    journal
        .failed("a", &format!("cannot apply ConfigMap {}/child: the API server answered 422", rig.scene.ns))
        .await
}
