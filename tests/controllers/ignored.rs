//! Events of children that can change nothing cause no pass, and no reconciler stalls for that.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use k8s_openapi::api::core::v1::Service;

use crate::{children::apply::Rig, support::*};

/// An App `a` that owns Parts, under a manager that keeps a history.
struct Family {
    rig: Rig,
    parts: Dynamic,
}

impl Family {
    async fn new() -> Result<Self> {
        let mut rig = Rig::new().await?;
        install_with_a_status(&rig.scene, "Part").await?;
        rig.manager = builder(rig.proxy.config()).history(16, 100).build()?;
        rig.apps = rig.scene.watch(&rig.manager, "App");
        Ok(Self { parts: rig.scene.watch(&rig.manager, "Part"), rig })
    }

    fn controller(&self) -> Controller<DynamicObject> {
        Controller::new("apps", &self.rig.apps).owns(&self.parts)
    }

    fn start<F>(
        &self,
        controller: Controller<DynamicObject>,
        pass: impl Fn(Value, Cx, Dynamic) -> F + Send + Sync + 'static,
    ) -> (Journal, Running)
    where
        F: Future<Output = Result<Action, Failure>> + Send,
    {
        let parts = self.parts.clone();
        let journal = add(&self.rig.manager, controller, move |app, cx| pass(json!(*app), cx, parts.clone()));
        (journal, run(&self.rig.manager))
    }

    /// Waits until so many events have been ignored for this reason, and no pass runs.
    async fn ignored(&self, why: &str, count: u32) -> Result<()> {
        let counted = || metric(&self.rig.manager.metrics(), "dynwatch_ignored_events_total", &[why]);
        until(&format!("{count} events ignored as {why}"), || counted() == Some(count.into())).await?;
        self.rig.idle().await
    }

    async fn set_status(&self, name: &str, status: Value) -> Result<Value> {
        Ok(self.rig.scene.cluster.patch_status(&self.rig.scene.object("Part", name), status).await?)
    }

    async fn reports(&self, type_: &str, status: &str) -> Result<Value> {
        self.rig.scene.until("App", "a", |app| condition(app, type_)["status"] == status).await
    }

    async fn has(&self, name: &str) -> Result<Value> {
        self.rig.scene.until("Part", name, exists).await
    }

    fn requests(&self, method: &str, ending: &str) -> usize {
        self.rig.proxy.count(|request| request.method() == method && request.path().ends_with(ending))
    }
}

/// Its objects have a status from the start, so their readiness does not go by the time.
async fn install_with_a_status(scene: &Scene, kind: &str) -> Result<()> {
    let mut crd = json!(scene.crd(kind));
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "default": {}});
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = json!({"status": status});
    Ok(scene.cluster.install(&crd).await?)
}

fn part(name: &str) -> Partial {
    Partial::new(json!({"metadata": {"name": name}, "spec": {"size": 1}}))
}

fn ready(status: &str) -> Value {
    json!({"conditions": [{"type": "Ready", "status": status}]})
}

/// Applies the Part that the App's label or spec names, reports, and prunes.
async fn whole_pass(app: Value, cx: Cx, parts: Dynamic) -> Result<Action, Failure> {
    let name = app["metadata"]["labels"]["part"].as_str().or(app["spec"]["part"].as_str());
    cx.apply(&parts, part(name.unwrap_or("p"))).await?;
    cx.set_condition(cx.children()?.ready_condition());
    Ok(Action::done().prune())
}

#[tokio::test]
async fn only_what_touches_our_fields_readiness_ownership_or_existence_causes_a_pass() -> Result<()> {
    let family = Family::new().await?;
    let (journal, _running) = family.start(family.controller(), whole_pass);
    let scene = &family.rig.scene;
    family.ignored("own_write", 1).await?;
    scene.patch("Part", "p", json!({"spec": {"theirs": 1}, "metadata": {"labels": {"a": "b"}}})).await?;
    family.set_status("p", json!({"load": 7})).await?;
    family.ignored("unread", 2).await?;
    assert_eq!(journal.passes("a"), 1);
    let history = family.rig.manager.history(&Key::new(&scene.ns, "a"))?[0].to_string();
    let ns = &scene.ns;
    let line = format!(
        "then no pass for Part {ns}/p added; Part {ns}/p updated (metadata.labels.a, spec.theirs, status.load)"
    );
    assert!(history.contains(&line), "{history}");

    scene.patch("Part", "p", json!({"spec": {"size": 2}})).await?;
    family.ignored("own_write", 2).await?;
    assert_eq!(scene.get("Part", "p").await?["spec"]["size"], 1);
    scene.patch("Part", "p", json!({"metadata": {"ownerReferences": null}})).await?;
    family.ignored("own_write", 3).await?;
    scene.delete("Part", "p").await?;
    family.ignored("own_write", 4).await?;
    assert_eq!(journal.passes("a"), 4);
    family.set_status("p", ready("False")).await?;
    family.reports("Ready", "False").await?;
    scene.patch("Part", "p", json!({"metadata": {"annotations": {"dynwatch/keep": "true"}}})).await?;
    scene.until("Part", "p", |part| part["metadata"]["ownerReferences"].is_null()).await.map(drop)
}

#[tokio::test]
async fn a_descendant_counts_by_its_readiness_and_a_named_kind_like_a_declared_one() -> Result<()> {
    let family = Family::new().await?;
    let scene = &family.rig.scene;
    install_with_a_status(scene, "Widget").await?;
    let group = scene.clone();
    let controller = Controller::new("apps", &family.rig.apps).may_own_any().descendants(&family.parts);
    let (journal, _running) = family.start(controller, move |app, cx, _| {
        let widgets = group.describe("Widget");
        async move {
            let widgets = cx.owns(widgets).await?.ok_or("no Widgets")?;
            whole_pass(app, cx, widgets).await
        }
    });
    family.reports("Ready", "True").await?;
    let widget = scene.get("Widget", "p").await?;
    scene.create_with("Part", "below", owned_by(&widget)).await?;
    family.set_status("below", ready("False")).await?;
    family.reports("Ready", "False").await?;
    family.rig.poke(&journal).await?;

    let passes = journal.passes("a");
    family.set_status("below", merged(ready("False"), json!({"load": 7}))).await?;
    scene.patch("Widget", "p", json!({"spec": {"theirs": 1}})).await?;
    family.ignored("unread", 2).await?;
    assert_eq!(journal.passes("a"), passes);
    scene.patch("Widget", "p", json!({"spec": {"size": 2}})).await?;
    scene.until("Widget", "p", |widget| widget["spec"]["size"] == 1).await.map(drop)
}

/// Each makes `first`, returns, and counts on its event for the pass that makes `second`.
#[tokio::test]
async fn a_reconciler_that_creates_a_child_and_returns_goes_on() -> Result<()> {
    let goes_on = async |by: &'static str| {
        let family = Family::new().await?;
        let has_run = std::sync::Arc::new(AtomicBool::new(false));
        let (_, _running) = family.start(family.controller(), move |app, cx, parts| {
            let has_run = has_run.swap(true, SeqCst);
            async move {
                let was_there = match by {
                    "a handle" => parts.get(cx.key().namespace(), "first")?.is_some(),
                    "the tree" => cx.children()?.iter().count() > 0,
                    "its status" => app["status"]["step"] == 2,
                    _ => has_run,
                };
                let first = cx.apply(&parts, part("first")).await?;
                if by == "its status" {
                    cx.set_status(json!({"step": 2}));
                }
                if if by == "the outcome" { first.outcome() != ApplyOutcome::Created } else { was_there } {
                    cx.apply(&parts, part("second")).await?;
                }
                Ok(if by == "a system outside" { Action::done() } else { Action::done().prune() })
            }
        });
        family.has("second").await.map_err(|error| error.context(by))
    };
    let ways = ["a handle", "the tree", "its status", "the outcome", "a system outside"];
    futures::future::try_join_all(ways.map(goes_on)).await.map(drop)
}

/// Each copies a field of its child's status to its own.
#[tokio::test]
async fn a_reconciler_that_reads_a_childs_status_wakes_for_it() -> Result<()> {
    let wakes = async |by: &'static str| {
        let family = Family::new().await?;
        let scene = family.rig.scene.clone();
        let controller = match by {
            "a client of its own" => family.controller().filter(&family.parts, |_, _| true),
            _ => family.controller(),
        };
        let (journal, _running) = family.start(controller, move |_, cx, parts| {
            let scene = scene.clone();
            async move {
                let applied = cx.apply(&parts, part("p")).await?;
                let ns = scene.ns.clone();
                let child: Value = match by {
                    "the result" => applied.parse()?,
                    "a handle" => json!(parts.get(&ns, "p")?.as_deref()),
                    "a task" => json!(tokio::spawn(async move { parts.get(&ns, "p") }).await??.as_deref()),
                    "the tree" => cx.children()?.iter().next().ok_or("no child")?.entry().parse()?,
                    "the client" => {
                        let url = format!("/apis/{}/v1/namespaces/{ns}/parts/p", scene.group);
                        cx.client().request(http::Request::get(url).body(Vec::new())?).await?
                    }
                    _ => scene.get("Part", "p").await?,
                };
                cx.set_status(json!({"address": child["status"]["address"].as_str().unwrap_or_default()}));
                Ok(Action::done().prune())
            }
        });
        family.has("p").await?;
        // Then the last pass has changed nothing.
        family.rig.poke(&journal).await?;
        family.rig.poke(&journal).await?;
        family.set_status("p", json!({"address": "here"})).await?;
        let copied = family.rig.scene.until("App", "a", |app| app["status"]["address"] == "here").await;
        copied.map_err(|error| error.context(by))
    };
    let ways = ["the result", "a handle", "a task", "the tree", "the client", "a client of its own"];
    futures::future::try_join_all(ways.map(wakes)).await.map(drop)
}

#[tokio::test]
async fn a_field_that_the_server_has_dropped_as_blank_is_still_repaired() -> Result<()> {
    let rig = Rig::new().await?;
    let body = json!({"metadata": {"name": "s"}, "spec": {"publishNotReadyAddresses": false, "ports": [{"port": 80}]}});
    let watch = Watch::<Service>::typed().namespaces([&rig.scene.ns]);
    let journal = rig.add_for(watch, Controller::owns, move |_, cx, services| {
        let apply = cx.apply(&services, serde_json::from_value::<Service>(body.clone()).unwrap());
        async { Ok(apply.await.map(|_| Action::done().prune())?) }
    });
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    let service = rig.manifest("v1/Service", "s");
    rig.scene.cluster.patch(&service, json!({"spec": {"publishNotReadyAddresses": true}})).await?;
    Ok(rig
        .scene
        .cluster
        .wait_for(&service, |stored| stored["spec"]["publishNotReadyAddresses"] != true)
        .await
        .map(drop)?)
}

#[tokio::test]
async fn an_apply_with_a_misspelled_field_is_refused_though_it_asks_for_no_validation() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add(async |_, cx, maps| {
        cx.apply(&maps, Partial::new(json!({"metadata": {"name": "c"}, "dta": {"k": "v"}}))).await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    journal.failed("a", "not declared in schema").await
}

#[tokio::test]
async fn each_owner_of_a_named_kind_wakes_by_its_own_rule_of_readiness() -> Result<()> {
    let family = Family::new().await?;
    let scene = family.rig.scene.clone();
    let controller = Controller::new("apps", &family.rig.apps).may_own_any();
    let (journal, _running) = family.start(controller, move |_, cx, _| {
        let type_ = format!("Up{}", cx.key().name());
        let watch = scene.describe("Part").readiness(move |part| Readiness::by_condition(part, &type_));
        async move {
            let parts = cx.owns(watch).await?.ok_or("no Parts")?;
            whole_pass(json!({"spec": {"part": cx.key().name()}}), cx, parts).await
        }
    });
    family.reports("Ready", "False").await?;
    family.rig.poke(&journal).await?;
    family.rig.scene.create("App", "b").await?;
    family.has("b").await?;
    family.set_status("a", json!({"conditions": [{"type": "Upa", "status": "True"}]})).await?;
    family.reports("Ready", "True").await.map(drop)
}

#[tokio::test]
async fn a_prune_rests_on_the_status_write_unless_that_would_say_too_much() -> Result<()> {
    let family = Family::new().await?;
    let scene = &family.rig.scene;
    let (journal, _running) = family.start(family.controller(), async |app, cx, parts| {
        cx.set_status(json!({"labels": app["metadata"]["labels"], "spec": app["spec"]}));
        whole_pass(app, cx, parts).await
    });
    let costs = async |change: Value, pruned: &str| {
        family.rig.poke(&journal).await?;
        let counts = || [family.requests("GET", "/apps/a"), family.requests("PATCH", "/apps/a/status")];
        let before = counts();
        let app = scene.patch("App", "a", change).await?;
        scene.until("Part", pruned, Value::is_null).await?;
        scene.until("App", "a", |now| now["status"] != app["status"]).await?;
        family.reports("Ready", "True").await?;
        family.rig.idle().await?;
        anyhow::Ok([0, 1].map(|verb| counts()[verb] - before[verb]))
    };
    let label = |part: &str| json!({"metadata": {"labels": {"part": part}}});
    family.has("p").await?;
    assert_eq!(costs(label("q"), "p").await?, [0, 1]);

    family.set_status("q", ready("False")).await?;
    family.reports("Ready", "False").await?;
    assert_eq!(costs(label("r"), "q").await?, [1, 1], "the pruned child is taken out of `Ready`");
    assert_eq!(costs(merged(label("s"), json!({"spec": {"edited": 1}})), "r").await?, [1, 1]);
    Ok(())
}

#[tokio::test]
async fn a_status_write_that_meets_a_newer_owner_proves_nothing() -> Result<()> {
    let family = Family::new().await?;
    let scene = &family.rig.scene;
    let wants_none = std::sync::Arc::new(AtomicBool::new(false));
    let (trigger, keys) = futures::channel::mpsc::unbounded();
    let flag = wants_none.clone();
    let (journal, _running) = family.start(family.controller().triggered_by(keys), move |app, cx, parts| {
        let wants_one = !flag.load(SeqCst) || app["spec"]["pinned"] == true;
        cx.set_condition(Condition::new("Wanted", wants_one, "Asked", ""));
        async move { if wants_one { whole_pass(app, cx, parts).await } else { Ok(Action::done().prune()) } }
    });
    family.has("p").await?;
    family.rig.poke(&journal).await?;
    let lag = family.rig.proxy.inject(Fault::stall(), watches_of("apps"));
    scene.patch("App", "a", json!({"spec": {"pinned": true}})).await?;
    wants_none.store(true, SeqCst);
    journal.again("a", async { trigger.unbounded_send(Key::new(&scene.ns, "a")) }).await?;
    family.rig.idle().await?;
    drop(lag);
    family.rig.poke(&journal).await?;
    assert_eq!(family.requests("DELETE", "/p"), 0);
    Ok(())
}
