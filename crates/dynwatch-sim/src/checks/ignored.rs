//! A pass that is skipped would have written nothing.
//!
//! Whenever an App's history says that an event has been ignored, and nothing else is due for it, this triggers the pass
//! after all, and reads in the history what that has done.

use std::{sync::Arc, time::Duration};

use dynwatch::{Causes, Controller, Effect, Handle, History, Key, Manager, PastWrite};
use dynwatch_model::is_deleting;
use futures::channel::mpsc;
use kube::core::DynamicObject;
use tokio::{sync::Notify, time::sleep};

use super::running::Pass;
use crate::{
    apps::{APPS, HOME},
    state::Shared,
};

/// Passes per object, and in all.
pub const AUDITED_HISTORY: (usize, usize) = (2, 100);
/// For a pass to end. An App that is busy for longer is left until the next event.
const PAUSES: [u64; 7] = [1, 10, 30, 100, 300, 1000, 3000];

pub fn is_aside(causes: &Causes) -> bool {
    causes.to_string() == "trigger"
}

/// No child's event changes that condition, and a new reason why a kind is absent causes no pass.
fn only_tells_of_kinds(write: &PastWrite) -> bool {
    write.fields == ["status.conditions[DependenciesReady].message"]
}

#[derive(Clone)]
struct Auditor {
    shared: Shared,
    replica: usize,
    triggers: mpsc::UnboundedSender<Key>,
}

pub fn audit(
    shared: &Shared,
    (replica, apps): (usize, u8),
    controller: Controller<DynamicObject>,
    children: [&Handle<DynamicObject>; 2],
) -> Controller<DynamicObject> {
    let (triggers, keys) = mpsc::unbounded();
    let auditor = Auditor { shared: shared.clone(), replica, triggers };
    let events = Arc::new(Vec::from_iter((0..apps).map(|_| Arc::new(Notify::new()))));
    for (app, event) in (0..).zip(events.iter()) {
        tokio::spawn(
            auditor.clone().follow(Key::new(HOME, &char::from(b'a' + app).to_string()), event.clone()),
        );
    }
    children.into_iter().fold(controller.triggered_by(keys), |controller, watch| {
        let events = events.clone();
        controller.watches(watch, move |_| {
            events.iter().for_each(|event| event.notify_one());
            None
        })
    })
}

impl Auditor {
    fn manager(&self) -> Option<Manager> {
        Some(self.shared.lock().replicas[self.replica].process.as_ref()?.manager.clone())
    }

    async fn history_at_rest(&self, key: &Key) -> Option<History> {
        for pause in PAUSES {
            sleep(Duration::from_millis(pause)).await;
            let history = self.manager()?.history(key).ok()?.pop()?;
            if history.waits_for == ["a change, or the resync"] {
                return Some(history);
            }
        }
        None
    }

    async fn follow(self, key: Key, event: Arc<Notify>) {
        loop {
            event.notified().await;
            self.look_at(&key).await;
        }
    }

    async fn look_at(&self, key: &Key) -> Option<()> {
        let last = self.history_at_rest(key).await?.passes.pop()?;
        let ignored = Some(last.ignored.to_string()).filter(|ignored| !ignored.is_empty())?;
        let began = *self.shared.lock().replicas[self.replica].seen.hooks.get(key.name())?.last()?;
        let given = self.shared.lock().replicas[self.replica].seen.last_pass.get(key.name())?.content.clone();
        self.triggers.unbounded_send(key.clone()).ok()?;
        // If another cause has come meanwhile, its pass is the last.
        let [before, aside] = self.history_at_rest(key).await?.passes.try_into().ok()?;
        let state = &mut *self.shared.lock();
        // A watch that only turns stale causes no pass, though the next would report it.
        let is_comparable = state.replicas[self.replica].seen.last_availability < began;
        // A read can put a change of the App into the cache before its event, which will cause the pass.
        let app = state.model.etcd.get(&dynwatch_model::Key::new(APPS, HOME, key.name()))?;
        let is_as_given = !is_deleting(app) && Pass::content_of(app) == given;
        if is_comparable
            && is_as_given
            && before.began == last.began
            && is_aside(&aside.causes)
            && aside.ending == "succeeded"
        {
            state.trace.count("skipped passes that are run aside");
            if aside.writes.iter().any(|write| {
                !matches!(write.effect, Effect::Skip | Effect::Fail) && !only_tells_of_kinds(write)
            }) {
                state
                    .trace
                    .broken(format!("r{} has ignored {ignored}, and then: {aside}", self.replica), None);
            }
        }
        Some(())
    }
}
