//! The operator under test, as an object controller or as a world. It tells the checks what it sees.
//!
//! It gives each App an ID once, as if it made something in a cloud, applies the App's children, and prunes the rest.
//! A stateful one also stores the ID before it goes on, edits a user's object, and has a task for the leader.
//! One with claims also reads Inputs and owns Extras, which it has not declared.

use std::{sync::Arc, time::Duration};

use dynwatch::{
    Action, Causes, ChangeType, Condition, Context, Controller, Failure, Key, Manager, Partial, Presence,
    Reconciler, World, WorldController, WorldReconciler,
};
use dynwatch_model::{QUOTED, TOO_LARGE};
use kube::{api::PropagationPolicy, core::DynamicObject};
use serde_json::{Value, json};

use crate::{
    apps::{
        APPS, AWAY, EXTRAS, GROUP, HOME, INPUTS, Making, PARTS, SPARES, TIER, children, edit_label, input,
        instance, names_extras, reads, theirs, wants_edit, watch_of,
    },
    checks::{audit, is_aside},
    replica::Watches,
    setup::Setup,
    state::Shared,
};

const TIMEOUT: Duration = Duration::from_secs(45);
const BACKOFF: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(30));
const PASSWORD: &str = "hunter2";
/// The one key of a world controller.
pub const WORLD: &str = "the world";
/// The leader's task counts as a key, so it never runs in two processes.
pub const TASK: &str = "the task";

type Cx = Context<DynamicObject>;

#[derive(Clone)]
pub struct Operator {
    pub shared: Shared,
    pub replica: usize,
    pub watches: Watches,
}

/// A hook is running for this key.
struct Running<'a>(&'a Operator, String);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.shared.lock().hook_ends(self.0.replica, &self.1);
    }
}

impl Operator {
    pub fn add_to(self, manager: &Manager, setup: Setup) -> Result<(), dynwatch::Error> {
        let [apps, parts, spares] = [APPS, PARTS, SPARES].map(|plural| &self.watches[plural]);
        if setup.is_stateful {
            let operator = self.clone();
            manager.add_leader_task("task", move || operator.clone().lead())?;
        }
        if setup.is_world {
            let controller =
                WorldController::new("apps").reports_on(apps).owns(parts).owns(spares).edits(spares);
            let controller = if setup.has_claims { controller.may_own_any() } else { controller };
            return manager
                .add_world(controller.timeout(TIMEOUT).backoff(BACKOFF.0, BACKOFF.1), self)
                .map(drop);
        }
        let mut controller = Controller::new("apps", apps).owns(parts).owns(spares);
        if setup.is_stateful {
            controller = controller.edits(spares).watches(spares, move |spare| {
                let apps = if spare.name() == theirs().name { 0..setup.apps } else { 0..0 };
                apps.map(|app| Key::new(HOME, &char::from(b'a' + app).to_string()))
            });
        }
        if setup.has_claims {
            controller = controller.may_own_any();
        }
        if setup.is_audited {
            controller = audit(&self.shared, (self.replica, setup.apps), controller, [parts, spares]);
        }
        if setup.has_cleanup {
            controller = controller.finalizer("sim.test/cleanup");
        }
        manager.add(controller.timeout(TIMEOUT).backoff(BACKOFF.0, BACKOFF.1), self).map(drop)
    }

    fn enter(&self, hook: &'static str, key: &str) -> Running<'_> {
        self.shared.lock().hook_begins(self.replica, hook, key);
        Running(self, key.into())
    }

    fn enter_pass(&self, hook: &'static str, key: &str, causes: &Causes) -> Running<'_> {
        self.shared.lock().check_causes(self.replica, key, causes);
        self.enter(hook, key)
    }

    async fn lead(self) -> Result<(), Failure> {
        let _running = self.enter("its task", TASK);
        std::future::pending().await
    }

    /// Takes any time from none to more than the time-out, and now and then fails. A pass that is run aside does neither.
    async fn work(&self, cx: &Cx) -> Result<(), Failure> {
        if is_aside(cx.causes()) {
            return Ok(());
        }
        let (longest, fails) = {
            let state = &mut *self.shared.lock();
            let (is_rough, roll) = (!state.is_healed, state.rng.u8(..100));
            let longest = match roll {
                _ if is_rough && roll < state.setup.slow_passes => {
                    [2000, 2000, 8000, 60_000][state.rng.usize(..4)]
                }
                ..70 => 0,
                _ => 40,
            };
            (longest, is_rough && state.rng.u8(..100) == 0)
        };
        if longest > 0 {
            self.shared.pause(1..longest).await;
        }
        if fails { Err("the cloud is down".into()) } else { Ok(()) }
    }

    async fn converge(&self, app: &Value, cx: &Cx) -> Result<(), Failure> {
        let id = self.shared.lock().reconciles(self.replica, app);
        cx.set_status(json!({"id": id, "seen": app["spec"]["n"]}));
        let (n, is_stateful) =
            (app["spec"]["n"].as_u64().unwrap_or_default(), self.shared.lock().setup.is_stateful);
        if is_stateful && n % 2 == 1 {
            cx.set_condition(Condition::new("Odd", true, "Counted", ""));
        } else if is_stateful {
            cx.remove_condition("Odd");
        }
        self.leave_a_writer_behind(cx);
        self.work(cx).await?;
        if is_stateful && n % 3 > 0 {
            cx.write_status().await?;
            self.shared.lock().check_id_is_used(self.replica, app, id);
        }
        let has_parts = cx.needs(&self.watches[PARTS])?.is_some();
        let has_spares = cx.needs(&self.watches[SPARES])?.is_some();
        if self.shared.lock().setup.has_claims {
            self.read(app, cx).await?;
        }
        let extras = match names_extras(app) {
            // Going on without an answer must not get them pruned.
            true => cx.owns(watch_of(EXTRAS)?).await.or_else(|error| match error {
                dynwatch::Error::Unavailable(_) => Ok(None),
                error => Err(error),
            })?,
            false => None,
        };
        cx.set_condition(cx.dependencies_condition());
        for child in children(app) {
            let watch = match child.key.plural.as_str() {
                EXTRAS => extras.as_ref(),
                PARTS => has_parts.then(|| &self.watches[PARTS]),
                _ => has_spares.then(|| &self.watches[SPARES]),
            };
            if let Some(watch) = watch.filter(|_| !(child.stands_in && has_parts)) {
                let metadata = match Making::of(&child.key) {
                    Making::Generated => json!({"generateName": format!("{}-run-", cx.key().name())}),
                    _ => json!({"namespace": child.key.namespace, "name": child.key.name}),
                };
                let body = Partial::new(json!({"metadata": metadata, "spec": child.spec}));
                let apply = cx.apply(watch, body);
                let apply = if child.key.namespace == HOME { apply.in_owners_namespace() } else { apply };
                match Making::of(&child.key) {
                    Making::Plain if child.is_shared => apply.shared(),
                    Making::Plain => apply,
                    Making::Once => apply.once(),
                    Making::Generated => apply.instance(instance(app)),
                    Making::WithInitialSize => apply.initial("spec.size"),
                    Making::Replaced if n % 3 == 0 => apply.replace(PropagationPolicy::Background),
                    Making::Replaced if n % 3 == 1 => apply.replace(PropagationPolicy::Foreground),
                    Making::Replaced => apply.replace(PropagationPolicy::Orphan),
                }
                .await?;
            }
        }
        if is_stateful {
            self.edit_theirs(cx, wants_edit(app).then_some(n)).await?;
        }
        let setup = self.shared.lock().setup;
        if setup.is_audited && !setup.has_claims {
            cx.set_condition(cx.children()?.ready_condition());
        }
        self.work(cx).await
    }

    /// Applies a user's manifest for another namespace. Only a pass that has failed does, since a refusal stops pruning.
    async fn stray(&self, cx: &Cx) {
        let body = Partial::new(json!({"metadata": {"namespace": AWAY, "name": "stray"}}));
        let outcome = cx.apply(&self.watches[SPARES], body).in_owners_namespace().await;
        self.shared.lock().check_stray_is_refused(self.replica, outcome.is_err());
    }

    /// Applies what the server refuses by quoting it. As with [`Self::stray`], only a pass that has failed does.
    async fn provoke_quotation(&self, cx: &Cx) {
        let body = Partial::new(json!({"metadata": {"name": "quoted"}, "spec": {QUOTED: PASSWORD}}));
        let Err(error) = cx.apply(&self.watches[SPARES], body).await else { return };
        let trace = &mut self.shared.lock().trace;
        let shown = format!("{error} {error:?}");
        if shown.contains(PASSWORD) {
            trace.broken(format!("r{} shows a value: {shown}", self.replica), None);
        } else if shown.contains("is too short") {
            trace.count("refusals that quote a value");
        }
    }

    /// Now and then leaves a task that writes through the client long after the pass, when another replica may lead.
    fn leave_a_writer_behind(&self, cx: &Cx) {
        let state = &mut *self.shared.lock();
        if state.is_healed || state.setup.replicas == 1 || state.rng.u8(..16) > 0 {
            return;
        }
        let (shared, client) = (self.shared.clone(), cx.client());
        tokio::spawn(async move {
            shared.pause(1..30_000).await;
            let url = format!("/apis/{GROUP}/v1/namespaces/{HOME}/{SPARES}/nothing");
            let request = http::Request::delete(url).body(Vec::new()).expect("the URL is valid");
            if client
                .request_text(request)
                .await
                .is_err_and(|error| error.to_string().contains("not the leader"))
            {
                shared.lock().trace.count("writes through the client that are refused");
            }
        });
    }

    fn value_of(&self, key: &dynwatch_model::Key, presence: Presence<DynamicObject>) -> Value {
        if matches!(presence, Presence::NotFound) {
            self.shared.lock().check_not_found(self.replica, key);
        }
        let word = format!("{presence:?}");
        presence.found().map_or(word.into(), |object| object.data["spec"].clone())
    }

    async fn read(&self, app: &Value, cx: &Cx) -> Result<(), dynwatch::Error> {
        let ((keys, tier), mut got) = (reads(app), Vec::new());
        for key in keys {
            got.push(self.value_of(&key, cx.get(watch_of(&key.plural)?, HOME, &key.name).await?));
        }
        let listed = cx.list(watch_of(INPUTS)?.labels(format!("{TIER}={tier}")).namespaces([HOME])).await?;
        let describe = |entry: dynwatch::Entry<_>| Ok(json!([entry.name(), entry.parse::<Value>()?["spec"]]));
        let listed =
            listed.map(|all| all.into_iter().map(describe).collect::<Result<Vec<_>, dynwatch::Error>>());
        self.shared.lock().is_told(self.replica, cx.key().name(), json!([got, listed.transpose()?]));
        Ok(())
    }

    async fn edit_theirs(&self, cx: &Cx, n: Option<u64>) -> Result<(), dynwatch::Error> {
        let (spares, label) = (&self.watches[SPARES], edit_label(cx.key().name()));
        let Some(cache) = spares.installed()? else { return Ok(()) };
        let Some(theirs) = cache.entry(HOME, &theirs().name)? else { return Ok(()) };
        match n {
            Some(n) => cx
                .edit(spares, &theirs, json!({"metadata": {"labels": {label: n.to_string()}}}))
                .await
                .map(drop),
            None => cx.withdraw(spares, &theirs).await,
        }
    }
}

impl Reconciler<DynamicObject> for Operator {
    async fn reconcile(&self, app: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        let _running = self.enter_pass("reconcile", cx.key().name(), cx.causes());
        if let Err(failure) = self.converge(&json!(*app), &cx).await {
            self.stray(&cx).await;
            self.provoke_quotation(&cx).await;
            return Err(failure);
        }
        Ok(Action::done().prune())
    }

    async fn cleanup(&self, app: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        let _running = self.enter_pass("cleanup", cx.key().name(), cx.causes());
        self.shared.lock().check_cleanup(self.replica, &json!(*app));
        if app.data["spec"]["n"].as_u64().is_some_and(|n| n % 4 == 0) {
            cx.set_status(json!({"id": app.data["status"]["id"], TOO_LARGE: true}));
        }
        self.work(&cx).await?;
        Ok(Action::done())
    }

    async fn deleted(&self, cx: Cx) -> Result<Action, Failure> {
        let _running = self.enter_pass("deleted", cx.key().name(), cx.causes());
        self.shared.lock().check_deleted(self.replica, cx.key().name());
        self.work(&cx).await?;
        Ok(Action::done())
    }
}

impl WorldReconciler for Operator {
    async fn reconcile(&self, world: World) -> Result<(), Failure> {
        let (_running, apps) = (self.enter_pass("reconcile", WORLD, world.causes()), &self.watches[APPS]);
        let deletions = world.changes().iter().filter(|change| change.type_() == ChangeType::Deleted);
        for key in deletions.filter(|change| change.is_of(apps)).filter_map(|change| change.key()) {
            self.shared.lock().check_deleted(self.replica, key.name());
        }
        let has_claims = self.shared.lock().setup.has_claims;
        if has_claims && !world.entries(apps)?.is_empty() {
            let got = self.value_of(&input(0), world.get(watch_of(INPUTS)?, HOME, &input(0).name).await?);
            self.shared.lock().is_told(self.replica, WORLD, got);
        }
        let converge = async |app: dynwatch::Entry<DynamicObject>| {
            self.converge(&app.parse()?, &world.context(&app)?).await?;
            if has_claims {
                return Ok(world.prune_all(&app)?);
            }
            world.prune(&self.watches[PARTS], &app)?;
            Ok(world.prune(&self.watches[SPARES], &app)?)
        };
        let apps = world.entries(apps)?.into_iter().filter(|app| !app.is_deleting());
        futures::future::join_all(apps.map(converge)).await.into_iter().collect()
    }
}
