//! The garbage collector, and the controller that empties a CRD which is being deleted.

use std::collections::BTreeMap;

use http::Method;
use serde_json::{Value, json};

use super::{
    CRDS, Catalog, Key, Model, Request, is_deleting, items, text, uid,
    writes::{FOREGROUND, ORPHAN},
};

const MANAGER: &str = "kube-controller-manager";

fn is_deleting_with(object: &Value, finalizer: &str) -> bool {
    is_deleting(object) && items(&object["metadata"]["finalizers"]).contains(&finalizer.into())
}

fn owners(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

enum Chore {
    Delete,
    Patch(Value),
    RemoveCrd,
}

impl Model {
    /// Makes one of the writes that are due; `pick` is given their number. False if there is none.
    pub fn collect(&mut self, catalog: &Catalog, pick: impl FnOnce(usize) -> usize) -> bool {
        let by_uid = BTreeMap::from_iter(self.etcd.all().map(|(_, object)| (uid(object), &**object)));
        let chores = self
            .etcd
            .all()
            .filter_map(|(key, object)| Some((key, self.chore(catalog, &by_uid, key, object)?)));
        let mut chores = Vec::from_iter(chores);
        if chores.is_empty() {
            return false;
        }
        let (key, chore) = chores.swap_remove(pick(chores.len()));
        let key = key.clone();
        match chore {
            Chore::Delete => self.act(catalog, Request::about(&key, Method::DELETE, MANAGER, Value::Null)),
            Chore::Patch(metadata) => {
                self.act(
                    catalog,
                    Request::about(&key, Method::PATCH, MANAGER, json!({"metadata": metadata})),
                );
            }
            Chore::RemoveCrd => self.etcd.remove(&key),
        }
        true
    }

    /// Makes a write that does not depend on what any server serves. A refusal only means that it changes nothing.
    pub fn act(&mut self, catalog: &Catalog, mut request: Request) {
        let Some(kind) = catalog.kind(&request.plural) else { return };
        request.version = "v1".into();
        drop(if request.method == Method::DELETE {
            self.delete(kind, &request)
        } else {
            self.write(kind, &request)
        });
    }

    fn chore(
        &self,
        catalog: &Catalog,
        by_uid: &BTreeMap<&str, &Value>,
        key: &Key,
        object: &Value,
    ) -> Option<Chore> {
        if key.plural == CRDS {
            let is_empty = self.etcd.of(text(&object["spec"]["names"]["plural"])).next().is_none();
            return (is_deleting(object) && is_empty).then_some(Chore::RemoveCrd);
        }
        if catalog.kind(&key.plural)?.is_terminating && !is_deleting(object) {
            return Some(Chore::Delete);
        }

        let owner_of = |reference: &Value| by_uid.get(text(&reference["uid"]));
        let holds = |reference: &&Value| {
            owner_of(reference).is_some_and(|owner| !is_deleting_with(owner, FOREGROUND))
        };
        let orphans =
            |reference: &&Value| owner_of(reference).is_some_and(|owner| is_deleting_with(owner, ORPHAN));
        let kept =
            Vec::from_iter(owners(object).iter().filter(|reference| holds(reference) && !orphans(reference)));
        if kept.len() < owners(object).len() {
            if owners(object).iter().any(|reference| holds(&reference)) {
                return Some(Chore::Patch(json!({"ownerReferences": kept})));
            } else if !is_deleting(object) {
                return Some(Chore::Delete);
            }
        }

        let finalizer =
            [ORPHAN, FOREGROUND].into_iter().find(|finalizer| is_deleting_with(object, finalizer))?;
        let blocks = |reference: &Value| {
            reference["uid"] == uid(object)
                && (finalizer == ORPHAN || reference["blockOwnerDeletion"] == true)
        };
        let others =
            Vec::from_iter(items(&object["metadata"]["finalizers"]).iter().filter(|name| *name != finalizer));
        // A server that is behind can store an object whose CRD has gone. The collector cannot list that one.
        let mut seen = self.etcd.all().filter(|(key, _)| catalog.kind(&key.plural).is_some());
        (!seen.any(|(_, child)| owners(child).iter().any(blocks)))
            .then(|| Chore::Patch(json!({"finalizers": others})))
    }
}
