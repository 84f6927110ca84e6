//! A reconciler that writes down its calls.

use std::sync::Arc;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Reconcile,
    Blocked,
    Cleanup,
    Deleted,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub hook: Hook,
    pub key: Key,
    pub object: Option<Arc<DynamicObject>>,
    pub error: Option<String>,
}

#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Vec<Call>>>);

impl Journal {
    pub fn of(manager: &Manager, controller: Controller<DynamicObject>) -> Self {
        let journal = Self::default();
        manager.add(controller, journal.clone()).unwrap();
        journal
    }

    pub fn note(&self, hook: Hook, key: Key, object: Option<Arc<DynamicObject>>, error: Option<String>) {
        self.0.lock().push(Call { hook, key, object, error });
    }

    pub fn calls(&self) -> Vec<Call> {
        self.0.lock().clone()
    }

    pub fn count(&self, hook: Hook, name: &str) -> usize {
        self.0.lock().iter().filter(|call| call.hook == hook && call.key.name() == name).count()
    }

    pub fn passes(&self, name: &str) -> usize {
        self.count(Hook::Reconcile, name)
    }

    pub fn deletions(&self) -> Vec<String> {
        self.0
            .lock()
            .iter()
            .filter(|call| call.hook == Hook::Deleted)
            .map(|call| call.key.name().into())
            .collect()
    }

    #[track_caller]
    pub fn saw(&self, hook: Hook, name: &str) -> impl Future<Output = Result<()>> {
        until("a call", move || self.count(hook, name) > 0)
    }

    #[track_caller]
    pub fn reconciled(&self, name: &str) -> impl Future<Output = Result<()>> {
        self.saw(Hook::Reconcile, name)
    }

    /// Waits for a pass over `name` that begins after this call, and that `cause` brings about.
    pub async fn again<T, E: Into<anyhow::Error>>(
        &self,
        name: &str,
        cause: impl Future<Output = Result<T, E>>,
    ) -> Result<()> {
        let before = self.passes(name);
        cause.await.map_err(Into::into)?;
        until(&format!("another pass over {name}"), || self.passes(name) > before).await
    }

    pub async fn failed(&self, name: &str, with: &str) -> Result<()> {
        let is_it = |call: &Call| {
            call.key.name() == name && call.error.as_ref().is_some_and(|error| error.contains(with))
        };
        let waited = until("a failure", || self.0.lock().iter().any(is_it)).await;
        waited.map_err(|_| {
            anyhow::anyhow!(
                "no {with:?} in {:?}",
                self.calls().iter().map(|call| &call.error).collect::<Vec<_>>()
            )
        })
    }

    fn done(&self, hook: Hook, cx: &Cx, object: Option<Arc<DynamicObject>>) -> Result<Action, Failure> {
        self.note(hook, cx.key().clone(), object, None);
        Ok(Action::done())
    }
}

impl Reconciler<DynamicObject> for Journal {
    async fn reconcile(&self, object: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        self.done(Hook::Reconcile, &cx, Some(object))
    }

    async fn blocked(&self, object: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        cx.set_condition(cx.dependencies_condition());
        self.done(Hook::Blocked, &cx, Some(object))
    }

    async fn cleanup(&self, object: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        self.done(Hook::Cleanup, &cx, Some(object))
    }

    async fn deleted(&self, cx: Cx) -> Result<Action, Failure> {
        self.done(Hook::Deleted, &cx, None)
    }
}
