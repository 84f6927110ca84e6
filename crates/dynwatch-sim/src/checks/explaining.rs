//! Each pass has a cause, a history keeps its limits, and a plan changes nothing.

use std::collections::BTreeSet;

use dynwatch::{Action, Causes, Controller, Effect, Manager, Partial, Plan};
use dynwatch_model::{Answer, Request, client_from, is_deleting, plain_response, uid};
use serde_json::json;

use super::settled::{Check, ensure};
use crate::{
    apps::{APPS, HOME, KINDS, PARTS, SPARES, controller_of, watch_of},
    operator::WORLD,
    replica::{HISTORY, NAME},
    state::{Shared, State},
};

impl State {
    pub fn check_causes(&mut self, replica: usize, key: &str, causes: &Causes) {
        let causes = causes.to_string();
        let is_start = causes.split("; ").any(|cause| cause == "start");
        // Only a pass that was cancelled with its term, or put off, hands its causes on.
        let is_first = !self.replicas[replica].seen.hooks.contains_key(key);
        if causes.is_empty() {
            self.trace.broken(format!("r{replica} runs {key} for no cause"), None);
        } else if key == WORLD && is_start != is_first && self.setup.replicas == 1 && self.is_alive(replica) {
            self.trace.broken(format!("r{replica} runs the world because {causes}"), None);
        }
    }

    pub(super) fn check_history(&self, leader: usize, manager: &Manager) -> Check {
        let names =
            (0..self.setup.apps).map(|app| dynwatch::Key::new(HOME, &char::from(b'a' + app).to_string()));
        let keys = names.chain([dynwatch::Key::new("", "apps")]);
        let counts =
            Vec::from_iter(keys.flat_map(|key| manager.history(&key)).flatten().map(|one| one.passes.len()));
        let has_run = self.replicas[leader].seen.hooks.keys().any(|key| key != crate::operator::TASK);
        let in_all = counts.iter().sum::<usize>();
        ensure(
            counts.iter().all(|count| *count <= HISTORY.0) && in_all <= HISTORY.1 && (in_all > 0 || !has_run),
            || format!("r{leader} has {counts:?} passes on record"),
        )
    }

    /// `plan` is that of [`plan_upheaval`].
    fn check_plan(&self, plan: &Plan) -> Check {
        let apps = self.model.etcd.of(APPS).filter(|(_, app)| self.is_served(APPS) && !is_deleting(app));
        let apps = BTreeSet::from_iter(apps.map(|(_, app)| uid(app)));
        let count = |effect| plan.changes.iter().filter(|change| change.effect == effect).count();
        let children = [PARTS, SPARES].into_iter().filter(|plural| self.is_served(plural));
        let children = children.flat_map(|plural| self.model.etcd.of(plural)).filter(|(_, child)| {
            controller_of(child).is_some_and(|owner| apps.contains(owner))
                && !self.history.foreign.contains(uid(child))
        });
        let creates = if self.is_served(PARTS) { apps.len() } else { 0 };
        let is_right = (count(Effect::Status), count(Effect::Create)) == (apps.len(), creates)
            && count(Effect::Prune) <= children.count();
        ensure(is_right && plan.failures.is_empty(), || {
            format!("for {} Apps, the plan is: {plan}", apps.len())
        })
    }
}

/// Straight to the model, with watches that stay silent.
fn direct_client(shared: &Shared) -> kube::Client {
    let shared = shared.clone();
    client_from(crate::apps::HOME, move |request: Request| {
        let state = &mut *shared.lock();
        let before = state.model.etcd.revision;
        let answer = match request.uri.path() {
            "/readyz" => Some(Answer::ok("ok".into())),
            _ => (!request.is_watch()).then(|| state.model.answer_with(&state.catalog, &request)),
        };
        if state.model.etcd.revision != before {
            state.trace.broken(format!("a plan has carried out {request}"), None);
        }
        std::future::ready(plain_response(answer))
    })
}

/// Plans a version of the operator that wants one new Part for each App, and none of the children that it has.
async fn plan_upheaval(shared: &Shared) -> Result<Plan, dynwatch::Error> {
    let manager = Manager::with_client(direct_client(shared), NAME).planning().build()?;
    let [apps, parts, spares] = KINDS.map(|(plural, _)| manager.watch(watch_of(plural)?));
    let (apps, parts) = (apps?, parts?);
    let controller = Controller::new("apps", &apps).owns(&parts).owns(&spares?).finalizer("sim.test/planned");
    manager.add_fn(controller, parts, |_, cx, parts| async move {
        if parts.installed()?.is_some() {
            let name = format!("{}-planned", cx.key().name());
            cx.apply(&parts, Partial::new(json!({"metadata": {"name": name}}))).await?;
        }
        cx.set_status(json!({"planned": true}));
        Ok(Action::done().prune())
    })?;
    manager.plan().await
}

/// For a cluster that has settled.
pub async fn check_planning(shared: &Shared) -> Check {
    let plan = plan_upheaval(shared).await.map_err(|error| format!("cannot plan: {error}"))?;
    let state = &mut *shared.lock();
    plan.changes.iter().for_each(|_| state.trace.count("planned changes"));
    state.trace.violation.clone().map_or_else(|| state.check_plan(&plan), Err)
}
