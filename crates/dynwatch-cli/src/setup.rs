use std::fmt;

use dynwatch::{__private::Host, Manager, Rbac};
use dynwatch_webhook::Webhooks;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

/// Pruning a CRD would delete all its objects. Helm, Argo CD and Flux each heed one of these.
const NEVER_PRUNED: [(&str, &str); 3] = [
    ("helm.sh/resource-policy", "keep"),
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
];

/// What the function that is given to [`Operator::main`](crate::Operator::main) fills in.
pub struct Setup {
    pub(crate) manager: Manager,
    pub(crate) webhooks: Option<Webhooks>,
    pub(crate) wants_webhooks: bool,
    pub(crate) crds: Vec<CustomResourceDefinition>,
    pub(crate) rbac: Rbac,
}

impl Setup {
    /// The manager to add watches and controllers to. They keep to `WATCH_NAMESPACE` by themselves.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Declares one of the operator's own CRDs. A later one of the same name replaces it, as that from
    /// [`Webhooks::convert`] should. It gets the annotations that keep Helm, Argo CD and Flux from deleting it.
    pub fn crd(&mut self, mut crd: CustomResourceDefinition) {
        for (key, value) in NEVER_PRUNED {
            crd.metadata.annotations.get_or_insert_default().entry(key.into()).or_insert(value.into());
        }
        self.crds.retain(|earlier| earlier.metadata.name != crd.metadata.name);
        self.crds.push(crd);
    }

    /// The webhooks to add hooks to. `None` in a plan, and where no flag says how API servers reach them.
    ///
    /// What is generated has those flags if you call this. Go on calling it in the release that drops your last hook, so that
    /// the leader takes that out of the cluster.
    pub fn webhooks(&mut self) -> Option<&mut Webhooks> {
        self.wants_webhooks = true;
        self.webhooks.as_mut()
    }

    /// Changes the options of the derived roles, as to add a [rule](Rbac::rule). Events are allowed to begin with.
    pub fn rbac(&mut self, change: impl FnOnce(Rbac) -> Rbac) {
        self.rbac = change(self.rbac.clone());
    }

    /// The namespaces that are watched, or `None` for all. For a chart or a bundle, a placeholder stands for them.
    pub fn namespaces(&self) -> Option<Vec<String>> {
        Host::of(&self.manager).watched_namespaces()
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Setup({:?})", self.manager)
    }
}
