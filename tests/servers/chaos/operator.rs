//! The operator under test. It writes down what it sees, and what should never happen.

use super::*;

/// What the operator has seen and done.
#[derive(Default)]
pub struct Observed {
    running: BTreeSet<Id>,
    /// The UID and spec of the last pass over each object, or `None` after its deletion.
    pub last: BTreeMap<Id, Option<(String, Value)>>,
    pub reported_deleted: BTreeSet<String>,
    /// By UID, the one `status.id` that each object was given.
    pub ids: BTreeMap<String, u64>,
    pub violations: Vec<String>,
    pub passes: u64,
}

pub struct Operator {
    pub observed: Arc<Mutex<Observed>>,
    pub maps: Handle<ConfigMap>,
}

struct InPass<'a>(&'a Mutex<Observed>, Id);

impl Drop for InPass<'_> {
    fn drop(&mut self) {
        self.0.lock().running.remove(&self.1);
    }
}

impl Operator {
    async fn enter(&self, cx: &Cx) -> InPass<'_> {
        let id = (cx.kind().name().to_owned(), cx.key().name().to_owned());
        {
            let mut observed = self.observed.lock();
            observed.passes += 1;
            if !observed.running.insert(id.clone()) {
                observed.violations.push(format!("{id:?} ran twice at once"));
            }
        }
        let in_pass = InPass(&self.observed, id);
        tokio::time::sleep(Duration::from_millis(fastrand::u64(0..30))).await;
        in_pass
    }
}

/// An object with spec `n` wants the child `<uid>-always`, and `<uid>-<n>`, which is never wanted again. It gets a
/// `status.id` once.
impl Reconciler<DynamicObject> for Operator {
    async fn reconcile(&self, object: Arc<DynamicObject>, cx: Cx) -> Result<Action, Failure> {
        let (in_pass, uid) = (self.enter(&cx).await, object.uid().unwrap());
        self.observed.lock().last.insert(in_pass.1.clone(), Some((uid.clone(), object.data["spec"].clone())));
        if object.data["status"]["id"].is_null() {
            let mut observed = self.observed.lock();
            let id = observed.passes;
            if observed.ids.insert(uid.clone(), id).is_some() {
                observed.violations.push(format!("the status of {:?} was lost", in_pass.1));
            }
            cx.set_status(json!({"id": id}));
        }
        for suffix in ["always".into(), object.data["spec"].to_string()] {
            cx.apply(&self.maps, named(&format!("{uid}-{suffix}"))).await?;
        }
        Ok(Action::done().prune())
    }

    async fn deleted(&self, cx: Cx) -> Result<Action, Failure> {
        let in_pass = self.enter(&cx).await;
        let mut observed = self.observed.lock();
        let uid = observed.last.insert(in_pass.1.clone(), None).flatten().map(|(uid, _)| uid);
        observed.reported_deleted.extend(uid);
        Ok(Action::done())
    }
}
