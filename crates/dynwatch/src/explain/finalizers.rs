//! The finalizers that a plan leaves, and that none of its controllers would remove.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serde::Serialize;

use crate::{
    base::text::{one_line, some_of},
    children::has_kind,
    cluster::ErasedSource,
    controller::{CLUSTERS_FINALIZERS, ControllerState, Role},
    object::Record,
};

const OWNERS: [Role; 2] = [Role::Primary, Role::Reported];
/// How the finalizers of the cluster's own controllers begin.
const CLUSTERS_PREFIXES: [&str; 4] = [
    "kubernetes.io/",
    "batch.kubernetes.io/",
    "service.kubernetes.io/",
    "customresourcecleanup.apiextensions.k8s.io",
];

/// A finalizer on reconciled objects or their children that no controller of a [`Plan`](crate::Plan) answers. If it is
/// that of the operator to be replaced, nothing would let those objects go.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlanFinalizer {
    /// The finalizer.
    pub name: String,
    /// The name of the objects' kind.
    pub kind: String,
    /// Their keys, sorted.
    pub objects: Vec<String>,
}

impl fmt::Display for PlanFinalizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, kind, objects } = self;
        let line = format!(
            "no controller here answers the finalizer {name} on {} {kind}: {}",
            objects.len(),
            some_of(objects, 3, ", ")
        );
        f.write_str(&one_line(&line))
    }
}

fn answers(controller: &ControllerState, finalizer: &String, object: &Record) -> bool {
    let manages_deletion = controller.settings.has_cleanup() || controller.setup.owns_any();
    let own = manages_deletion.then_some(&controller.setup.author.qualified_name);
    let mut names = controller.settings.finalizers().chain(own);
    names.any(|name| name == finalizer)
        && has_kind(&ErasedSource::distinct(controller.settings.with(&OWNERS)), object.group(), object.kind())
}

fn objects_of(controller: &ControllerState) -> Vec<Record> {
    let cached = |roles: &[Role]| {
        let handles = controller.settings.with(roles).flat_map(ErasedSource::members);
        Vec::from_iter(handles.flat_map(|handle| Vec::from_iter(handle.view().readable())))
    };
    let mut children = cached(&[Role::Owned]);
    let owners = cached(&OWNERS);
    let uids = BTreeSet::from_iter(owners.iter().map(Record::uid));
    children.retain(|child| child.controller().is_some_and(|owner| uids.contains(owner.uid)));
    [owners, children].concat()
}

/// After the passes, whose planned writes the caches show.
pub(crate) fn unanswered_finalizers(controllers: &[Arc<ControllerState>]) -> Vec<PlanFinalizer> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for object in controllers.iter().flat_map(|controller| objects_of(controller)) {
        for name in object.finalizers() {
            let is_answered = CLUSTERS_FINALIZERS.contains(&name.as_str())
                || CLUSTERS_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || controllers.iter().any(|controller| answers(controller, &name, &object));
            if !is_answered {
                found.entry((name, object.kind().to_owned())).or_default().insert(object.key().to_string());
            }
        }
    }
    found
        .into_iter()
        .map(|((name, kind), keys)| PlanFinalizer { name, kind, objects: Vec::from_iter(keys) })
        .collect()
}
