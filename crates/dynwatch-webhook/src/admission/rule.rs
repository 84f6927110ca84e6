//! How a hook is registered.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{ApiResource, Selector, admission::Operation};
use serde_json::{Value, json};

use super::{
    exemptions,
    scale::{is_custom, may_have_scale},
};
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
    pub(super) subresource: Option<String>,
    pub(super) operations: Vec<Operation>,
    pub(super) labels: Selector,
    pub(super) namespaces: Option<Vec<String>>,
    /// Otherwise it gets the manager's.
    pub(super) has_own_namespaces: bool,
    pub(super) namespace_labels: Selector,
    /// Each name with its expression.
    pub(super) conditions: Vec<(String, String)>,
    pub(super) timeout: Duration,
    pub(super) fails_open: bool,
}

fn with_conditions(mut entry: Value, conditions: &[(String, String)]) -> Value {
    if !conditions.is_empty() {
        entry["matchConditions"] = conditions
            .iter()
            .map(|(name, expression)| json!({"name": name, "expression": expression}))
            .collect();
    }
    entry
}

impl Rule {
    pub(super) fn choose_namespaces(&mut self, names: Option<Vec<String>>) {
        self.namespaces = names;
        self.has_own_namespaces = true;
    }

    fn suffix(&self) -> String {
        self.subresource.as_ref().map(|name| format!("--{name}")).unwrap_or_default()
    }

    /// Users read it in each refusal. The server demands three parts.
    pub fn name(&self) -> String {
        let ApiResource { group, version, plural, .. } = &self.resource;
        format!("{plural}{}.{version}.{}", self.suffix(), if group.is_empty() { "core" } else { group })
    }

    /// As controller-runtime forms it, since it is a label of the metrics.
    pub fn path(&self, phase: Phase) -> String {
        let ApiResource { group, version, kind, .. } = &self.resource;
        let verb = if phase == Phase::Validating { "validate" } else { "mutate" };
        format!("/{verb}-{}-{version}-{}{}", group.replace('.', "-"), kind.to_lowercase(), self.suffix())
    }

    pub fn time_to_answer(&self) -> Duration {
        self.timeout * 9 / 10
    }

    /// Whether it gets updates of the object, by whatever path they come.
    fn judges_updates(&self) -> bool {
        self.subresource.is_none() && self.operations.contains(&Operation::Update)
    }

    pub(super) fn judges_scaling(&self) -> bool {
        self.judges_updates() && may_have_scale(&self.resource)
    }

    fn matching(&self, subresources: &[&str], operations: &[Operation]) -> Value {
        let ApiResource { group, version, plural, .. } = &self.resource;
        let path = |name: &&str| if name.is_empty() { plural.clone() } else { format!("{plural}/{name}") };
        json!({
            "apiGroups": [group], "apiVersions": [if subresources == ["scale"] { "*" } else { version }],
            "resources": Vec::from_iter(subresources.iter().map(path)), "operations": operations, "scope": "*",
        })
    }

    /// The entries of a configuration's `webhooks`.
    pub fn manifests(&self, phase: Phase, endpoint: &Endpoint) -> Vec<Value> {
        let entry = |name, rules, labels| self.entry(name, rules, labels, phase, endpoint);
        let updating = |subresources: &[&str]| self.matching(subresources, &[Operation::Update]);
        let mut rules =
            vec![self.matching(&[self.subresource.as_deref().unwrap_or_default()], &self.operations)];
        if self.judges_updates() && self.resource.group.is_empty() && self.resource.plural == "pods" {
            rules.push(updating(&["ephemeralcontainers", "resize"]));
        }
        // A Scale has no labels and few fields, so a selector or a condition would let it pass.
        let is_scale_apart = !self.labels.selects_all() || !self.conditions.is_empty();
        rules.extend((self.judges_scaling() && !is_scale_apart).then(|| updating(&["scale"])));
        let exemptions =
            exemptions::conditions(if self.subresource.is_none() { &self.operations } else { &[] });
        let conditions = [exemptions, self.conditions.clone()].concat();
        let mut entries = vec![with_conditions(entry(self.name(), rules, self.labels.clone()), &conditions)];
        if self.judges_scaling() && is_scale_apart {
            entries.push(entry(
                format!("scale.{}", self.name()),
                vec![updating(&["scale"])],
                Selector::default(),
            ));
        }
        if self.judges_updates() && !is_custom(&self.resource) {
            let mut status =
                entry(format!("status.{}", self.name()), vec![updating(&STATUS_PATHS)], self.labels.clone());
            // Kubelets and controllers write there, and must go on while no replica runs.
            status["failurePolicy"] = "Ignore".into();
            // No condition of the user's can have this name.
            let own = ("metadata.changes".into(), changes_labels_or_annotations());
            entries.push(with_conditions(status, &[&[own], &self.conditions[..]].concat()));
        }
        entries
    }

    /// It is as the server gives it back, so that a leader can see that it need not write.
    fn namespace_selector(&self, endpoint: &Endpoint) -> Value {
        let group = self.resource.group.as_str();
        let by_name = |operator: &str, names: &[&str]| json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": names});
        let chosen = self
            .namespaces
            .as_ref()
            .map(|names| by_name("In", &Vec::from_iter(names.iter().map(String::as_str))));
        let mut vital = vec![endpoint.namespace.as_str(), "kube-system"];
        vital.extend((group == "coordination.k8s.io").then_some("kube-node-lease"));
        let spared = VITAL_GROUPS.contains(&group).then(|| by_name("NotIn", &vital));
        let mut selector = json!(LabelSelector::from(self.namespace_labels.clone()));
        let by_labels = selector["matchExpressions"].as_array().cloned().unwrap_or_default();
        let expressions = Vec::from_iter(chosen.into_iter().chain(spared).chain(by_labels));
        if !expressions.is_empty() {
            selector["matchExpressions"] = expressions.into();
        }
        selector
    }

    fn entry(
        &self,
        name: String,
        rules: Vec<Value>,
        labels: Selector,
        phase: Phase,
        endpoint: &Endpoint,
    ) -> Value {
        json!({
            "name": name,
            "admissionReviewVersions": ["v1"],
            "clientConfig": endpoint.client_config(&self.path(phase)),
            "rules": rules,
            "namespaceSelector": self.namespace_selector(endpoint),
            "objectSelector": LabelSelector::from(labels),
            "failurePolicy": if self.fails_open { "Ignore" } else { "Fail" },
            "sideEffects": "NoneOnDryRun",
            "timeoutSeconds": self.timeout.as_secs(),
        })
    }
}
