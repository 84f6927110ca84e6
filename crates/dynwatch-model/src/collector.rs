//! The garbage collector, and the controllers that empty a CRD or a namespace which is being deleted.

use std::collections::BTreeMap;

use http::Method;
use serde_json::{Value, json};

use super::{
    CRDS, Catalog, Key, Model, NAMESPACES, Request,
    built_in::rules::CLAIM_PROTECTION,
    deletes::{FOREGROUND, ORPHAN},
    is_deleting, items, text, uid,
};

const MANAGER: &str = "kube-controller-manager";

fn is_deleting_with(object: &Value, finalizer: &str) -> bool {
    is_deleting(object) && items(&object["metadata"]["finalizers"]).contains(&finalizer.into())
}

fn owners(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

enum Chore {
    /// With this propagation.
    Delete(&'static str),
    Patch(Value),
    Remove,
}

fn own_policy(object: &Value) -> &'static str {
    let has = |finalizer: &str| items(&object["metadata"]["finalizers"]).contains(&finalizer.into());
    [(ORPHAN, "Orphan"), (FOREGROUND, "Foreground")]
        .into_iter()
        .find(|(finalizer, _)| has(finalizer))
        .map_or("Background", |(_, policy)| policy)
}

fn without_finalizer(object: &Value, finalizer: &str) -> Chore {
    let others = items(&object["metadata"]["finalizers"]).iter().filter(|name| *name != finalizer);
    Chore::Patch(json!({"finalizers": Vec::from_iter(others)}))
}

impl Model {
    /// Makes one of the writes that are due; `pick` is given their number. False if none can be made.
    pub fn collect(&mut self, catalog: &Catalog, pick: impl FnOnce(usize) -> usize) -> bool {
        let by_uid = BTreeMap::from_iter(self.etcd.all().map(|(_, object)| (uid(object), &**object)));
        let chores = self
            .etcd
            .all()
            .filter_map(|(key, object)| Some((key.clone(), self.chore(catalog, &by_uid, key, object)?)));
        let mut chores = Vec::from_iter(chores);
        if chores.is_empty() {
            return false;
        }
        let first = pick(chores.len());
        chores.rotate_left(first);
        let before = self.etcd.revision;
        // One that is refused must not hold up the others.
        chores.into_iter().any(|(key, chore)| {
            let request = |method, body| Request::about(&key, method, MANAGER, body);
            match chore {
                Chore::Delete(policy) => {
                    self.act(catalog, request(Method::DELETE, json!({"propagationPolicy": policy})))
                }
                Chore::Patch(metadata) => {
                    self.act(catalog, request(Method::PATCH, json!({"metadata": metadata})))
                }
                Chore::Remove => self.etcd.remove(&key),
            }
            self.etcd.revision != before
        })
    }

    /// Makes a write that does not depend on what any server serves. A refusal only means that it changes nothing.
    pub fn act(&mut self, catalog: &Catalog, mut request: Request) {
        let Some(kind) = catalog.kind(&request.plural) else { return };
        request.version = kind.storage.clone();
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
        let is_released = is_deleting(object) && items(&object["metadata"]["finalizers"]).is_empty();
        if key.plural == CRDS {
            let is_empty = self.etcd.of(self.etcd.collection_of(&key.name)).next().is_none();
            return (is_released && is_empty).then_some(Chore::Remove);
        }
        if catalog.kind(&key.plural)?.is_terminating && !is_deleting(object) {
            return Some(Chore::Delete(own_policy(object)));
        }
        if self.lacks_controller_manager {
            return None;
        }
        if key.plural == NAMESPACES && is_released {
            return self.etcd.all().all(|(inside, _)| inside.namespace != key.name).then_some(Chore::Remove);
        }
        if !is_deleting(object)
            && self.etcd.get(&Key::new(NAMESPACES, "", &key.namespace)).is_some_and(is_deleting)
        {
            return Some(Chore::Delete("Background"));
        }

        if is_deleting_with(object, CLAIM_PROTECTION) && !self.is_mounted(key) {
            return Some(without_finalizer(object, CLAIM_PROTECTION));
        }

        // It looks for an owner in the child's own namespace.
        let is_near = |owner: &&&Value| ["", &key.namespace].contains(&text(&owner["metadata"]["namespace"]));
        let owner_of = |reference: &Value| by_uid.get(text(&reference["uid"])).filter(is_near);
        let holds = |reference: &&Value| {
            owner_of(reference).is_some_and(|owner| !is_deleting_with(owner, FOREGROUND))
        };
        let orphans =
            |reference: &&Value| owner_of(reference).is_some_and(|owner| is_deleting_with(owner, ORPHAN));
        let kept =
            Vec::from_iter(owners(object).iter().filter(|reference| holds(reference) && !orphans(reference)));
        // It gives up on a cluster-scoped object that names an owner of a namespaced kind.
        let is_namespaced = |reference: &Value| {
            let group = text(&reference["apiVersion"]).rsplit_once('/').map_or("", |(group, _)| group);
            catalog
                .kinds
                .iter()
                .any(|kind| kind.is_namespaced && kind.group == group && reference["kind"] == kind.name)
        };
        let is_unresolvable = key.namespace.is_empty() && owners(object).iter().any(is_namespaced);
        if kept.len() < owners(object).len() && !is_unresolvable {
            if owners(object).iter().any(|reference| holds(&reference)) {
                return Some(Chore::Patch(json!({"ownerReferences": kept})));
            } else if !is_deleting(object) {
                let is_awaited = owners(object).iter().any(|reference| owner_of(reference).is_some());
                let is_child =
                    |other: &Value| owners(other).iter().any(|reference| reference["uid"] == uid(object));
                let hands_down = is_awaited && self.etcd.all().any(|(_, other)| is_child(other));
                return Some(Chore::Delete(if hands_down { "Foreground" } else { own_policy(object) }));
            }
        }

        let finalizer =
            [ORPHAN, FOREGROUND].into_iter().find(|finalizer| is_deleting_with(object, finalizer))?;
        let blocks = |reference: &Value| {
            reference["uid"] == uid(object)
                && (finalizer == ORPHAN || reference["blockOwnerDeletion"] == true)
        };
        // A server that is behind can store an object whose CRD has gone. The collector cannot list that one.
        let mut seen = self.etcd.all().filter(|(key, _)| catalog.kind(&key.plural).is_some());
        (!seen.any(|(_, child)| owners(child).iter().any(blocks)))
            .then(|| without_finalizer(object, finalizer))
    }

    /// Only a Pod that has a node uses a claim.
    fn is_mounted(&self, claim: &Key) -> bool {
        let pods = self
            .etcd
            .of("pods")
            .filter(|(key, pod)| key.namespace == claim.namespace && pod["spec"]["nodeName"].is_string());
        pods.flat_map(|(_, pod)| items(&pod["spec"]["volumes"]))
            .any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim.name)
    }
}
