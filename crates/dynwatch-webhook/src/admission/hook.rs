//! Which requests an admission hook gets, and how it is registered.

use std::{fmt, marker::PhantomData, time::Duration};

use dynwatch::{
    __private::{Host, check_subdomain, invalid, is_cluster_scoped, namespace, selector},
    Error, IntoSelector,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Resource,
    core::{ApiResource, Selector, admission::Operation},
};
use serde_json::{Value, json};

use super::scale::{is_custom, may_have_scale};
use crate::address::Endpoint;

/// The groups without whose objects the operator's own Pods cannot start, be reached or lead.
const VITAL_GROUPS: [&str; 4] = ["", "apps", "coordination.k8s.io", "discovery.k8s.io"];

/// The subresources for the status of built-in kinds. Most let a write change labels and annotations too.
pub(super) const STATUS_PATHS: [&str; 3] = ["status", "finalize", "approval"];

/// In CEL, whether a request changes one of those.
fn changes_labels_or_annotations() -> String {
    let of = |object, field| format!("(has({object}.metadata.{field}) ? {object}.metadata.{field} : {{}})");
    ["labels", "annotations"]
        .map(|field| format!("{} != {}", of("object", field), of("oldObject", field)))
        .join(" || ")
}

/// Which requests a validating or defaulting function gets. By default, every create and update of the kind, in
/// [the manager's namespaces](dynwatch::ManagerBuilder::namespaces).
///
/// Updates include those through `scale`, and a Pod's `resize` and `ephemeralcontainers`, and changes of labels or
/// annotations through the `status` of a built-in kind. The function gets the whole object for these too.
///
/// For a kind in the core, `apps`, `coordination.k8s.io` or `discovery.k8s.io` group, the operator's own namespace and
/// `kube-system` are left out. Otherwise a hook that no replica answers could keep the replicas from starting.
#[must_use]
pub struct Hook<K> {
    rule: Result<Rule, Error>,
    decodes_to: PhantomData<fn() -> K>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Validating,
    Mutating,
}

impl Phase {
    pub fn configuration_kind(self) -> &'static str {
        match self {
            Self::Validating => "ValidatingWebhookConfiguration",
            Self::Mutating => "MutatingWebhookConfiguration",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(super) resource: ApiResource,
    operations: Vec<Operation>,
    pub(super) labels: Selector,
    pub(super) namespaces: Option<Vec<String>>,
    /// Otherwise it gets the manager's.
    has_own_namespaces: bool,
    timeout: Duration,
    pub(super) fails_open: bool,
}

impl<K> Hook<K> {
    /// For the kind and version of a Rust type. The API server converts requests for other versions to this one.
    pub fn typed() -> Self
    where
        K: Resource<DynamicType = ()> + 'static,
    {
        let hook = Self::of(&ApiResource::erase::<K>(&()));
        if is_cluster_scoped::<K>() { hook.all_namespaces() } else { hook }
    }

    /// For a kind that is named at run time. `K` is `DynamicObject`, or any type with the fields that you need.
    pub fn of(resource: &ApiResource) -> Self {
        let rule = Rule {
            resource: resource.clone(),
            operations: vec![Operation::Create, Operation::Update],
            labels: Selector::default(),
            namespaces: None,
            has_own_namespaces: false,
            timeout: Duration::from_secs(10),
            fails_open: false,
        };
        Self { rule: Ok(rule), decodes_to: PhantomData }
    }

    /// The first error is kept until the hook is added.
    fn with(self, change: impl FnOnce(&mut Rule) -> Result<(), Error>) -> Self {
        Self { rule: self.rule.and_then(|mut rule| change(&mut rule).map(|()| rule)), ..self }
    }

    /// Any of `Create`, `Update` and, for validation, `Delete`. For a delete, the function gets the stored object.
    pub fn operations(self, operations: impl IntoIterator<Item = Operation>) -> Self {
        self.with(|rule| {
            rule.operations = operations.into_iter().collect();
            Ok(())
        })
    }

    /// Only objects whose labels match, before or after the change. The API server cannot tell that for a write to
    /// `scale`, so it asks a replica about each of those.
    pub fn labels(self, labels: impl IntoSelector) -> Self {
        self.with(|rule| selector(labels).map(|labels| rule.labels = labels))
    }

    /// Only objects in these namespaces.
    pub fn namespaces(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: Result<_, _> = names.into_iter().map(|name| namespace(name.as_ref())).collect();
        self.with(|rule| names.map(|names| rule.choose_namespaces(Some(names))))
    }

    /// Objects in the whole cluster, whatever the manager's namespaces. Say it of a cluster-scoped kind, unless the
    /// hook is [typed](Self::typed).
    pub fn all_namespaces(self) -> Self {
        self.with(|rule| {
            rule.choose_namespaces(None);
            Ok(())
        })
    }

    /// How long the API server waits: whole seconds from 1 to 30, and 10 by default. The function gets nine tenths of
    /// that, so that the refusal of a slow one still arrives.
    pub fn timeout(self, limit: Duration) -> Self {
        self.with(|rule| {
            rule.timeout = limit;
            Ok(())
        })
    }

    /// Lets requests through while no replica answers, or the object behind a `scale` cannot be read. By default they are
    /// refused. A function that fails, panics or runs out of time still refuses.
    pub fn fail_open(self) -> Self {
        self.with(|rule| {
            rule.fails_open = true;
            Ok(())
        })
    }

    pub(crate) fn checked(self, phase: Phase, host: &Host) -> Result<Rule, Error> {
        let mut rule = self.rule?;
        if !rule.has_own_namespaces {
            rule.namespaces = host.watched_namespaces();
        }
        let is_fit = |operation: &Operation| match operation {
            Operation::Create | Operation::Update => true,
            Operation::Delete => phase == Phase::Validating,
            Operation::Connect => false,
        };
        let reason = if let Err(why) = check_subdomain(&rule.name()) {
            format!("its name {why}")
        } else if rule.resource.kind.is_empty()
            || !rule.resource.kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            "its kind is malformed".into()
        } else if rule.operations.is_empty() || !rule.operations.iter().all(is_fit) {
            "its operations must be some of Create, Update and, for validation, Delete".into()
        } else if rule.namespaces.as_ref().is_some_and(Vec::is_empty) {
            "it has no namespace".into()
        } else if !(1..=30).contains(&rule.timeout.as_secs()) || rule.timeout.subsec_nanos() > 0 {
            "its time-out must be whole seconds, from 1 to 30".into()
        } else {
            return Ok(rule);
        };
        Err(invalid("hook", &rule.name(), reason))
    }
}

impl<K> fmt::Debug for Hook<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hook").field(&self.rule).finish()
    }
}

impl Rule {
    fn choose_namespaces(&mut self, names: Option<Vec<String>>) {
        self.namespaces = names;
        self.has_own_namespaces = true;
    }

    /// Users read it in each refusal. The server demands three parts.
    pub fn name(&self) -> String {
        let ApiResource { group, version, plural, .. } = &self.resource;
        format!("{plural}.{version}.{}", if group.is_empty() { "core" } else { group })
    }

    /// As controller-runtime forms it, since it is a label of the metrics.
    pub fn path(&self, phase: Phase) -> String {
        let ApiResource { group, version, kind, .. } = &self.resource;
        let verb = if phase == Phase::Validating { "validate" } else { "mutate" };
        format!("/{verb}-{}-{version}-{}", group.replace('.', "-"), kind.to_lowercase())
    }

    pub fn time_to_answer(&self) -> Duration {
        self.timeout * 9 / 10
    }

    pub(super) fn judges_scaling(&self) -> bool {
        self.operations.contains(&Operation::Update) && may_have_scale(&self.resource)
    }

    /// The entries of a configuration's `webhooks`.
    pub fn manifests(&self, phase: Phase, endpoint: &Endpoint) -> Vec<Value> {
        let ApiResource { group, version, plural, .. } = &self.resource;
        let rule = |version: &str, resources: Value, operations: &[Operation]| {
            json!({
                "apiGroups": [group], "apiVersions": [version], "resources": resources,
                "operations": operations, "scope": "*",
            })
        };
        let mut rules = vec![rule(version, json!([plural]), &self.operations)];
        if self.operations.contains(&Operation::Update) && group.is_empty() && plural == "pods" {
            rules.push(rule(
                version,
                json!(["pods/ephemeralcontainers", "pods/resize"]),
                &[Operation::Update],
            ));
        }
        let scaling = self
            .judges_scaling()
            .then(|| rule("*", json!([format!("{plural}/scale")]), &[Operation::Update]));
        let entry = |name, rules, labels| self.entry(name, rules, labels, phase, endpoint);
        let mut entries = match scaling {
            // A Scale has no labels, so the selector would let it pass.
            Some(scaling) if !self.labels.selects_all() => vec![
                entry(self.name(), rules, self.labels.clone()),
                entry(format!("scale.{}", self.name()), vec![scaling], Selector::default()),
            ],
            _ => vec![entry(self.name(), rules.into_iter().chain(scaling).collect(), self.labels.clone())],
        };
        if self.operations.contains(&Operation::Update) && !is_custom(&self.resource) {
            let paths = json!(STATUS_PATHS.map(|path| format!("{plural}/{path}")));
            let rules = vec![rule(version, paths, &[Operation::Update])];
            let mut status = entry(format!("status.{}", self.name()), rules, self.labels.clone());
            status["matchConditions"] =
                json!([{"name": "metadata", "expression": changes_labels_or_annotations()}]);
            // Kubelets and controllers write there, and must go on while no replica runs.
            status["failurePolicy"] = "Ignore".into();
            entries.push(status);
        }
        entries
    }

    fn entry(
        &self,
        name: String,
        rules: Vec<Value>,
        labels: Selector,
        phase: Phase,
        endpoint: &Endpoint,
    ) -> Value {
        let group = &self.resource.group;
        let by_name = |operator: &str, names: Value| json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": names});
        let chosen = self.namespaces.as_ref().map(|names| by_name("In", json!(names)));
        let spared = VITAL_GROUPS
            .contains(&group.as_str())
            .then(|| by_name("NotIn", json!([endpoint.namespace, "kube-system"])));
        // Each is as the server gives it back, so that a leader can see that it need not write.
        let expressions = Vec::from_iter(chosen.into_iter().chain(spared));
        let namespaces =
            if expressions.is_empty() { json!({}) } else { json!({"matchExpressions": expressions}) };
        json!({
            "name": name,
            "admissionReviewVersions": ["v1"],
            "clientConfig": endpoint.client_config(&self.path(phase)),
            "rules": rules,
            "namespaceSelector": namespaces,
            "objectSelector": LabelSelector::from(labels),
            "failurePolicy": if self.fails_open { "Ignore" } else { "Fail" },
            "sideEffects": "NoneOnDryRun",
            "timeoutSeconds": self.timeout.as_secs(),
        })
    }
}
