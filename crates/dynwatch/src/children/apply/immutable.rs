//! Whether the server has refused an apply because a field cannot change.
//!
//! No code says so. A refusal's causes name the fields, which settles it for the built-in kinds. For a custom kind they
//! quote a rule's message, and the schema has the rule. A rule that only limits a change, as against a downgrade, must not
//! be got round by a delete. What is left goes by its wording, in [`Error::is_immutable`].

use kube::core::response::StatusCause;
use serde_json::Value;

use super::Application;
use crate::{Error, children::stored_form::has_fixed_schema, values::error::Result};

/// A value that is wrong in itself has the same cause, but then fails the trial that comes before each delete.
fn is_fixed(kind: &str, cause: &StatusCause) -> bool {
    let field = cause.field.split('[').next().unwrap_or_default();
    let is_forbidden = cause.reason == "FieldValueForbidden";
    match (kind, field) {
        ("Deployment" | "DaemonSet" | "ReplicaSet" | "Job", "spec.selector")
        | ("Job", "spec.template" | "spec.completionMode")
        | ("Service", "spec.clusterIP" | "spec.clusterIPs" | "spec.loadBalancerClass")
        | ("Secret", "type")
        | ("RoleBinding" | "ClusterRoleBinding", "roleRef")
        | ("IngressClass", "spec.controller") => true,
        ("Pod" | "StatefulSet" | "PersistentVolumeClaim", "spec")
        | ("Pod", "spec.containers" | "spec.initContainers" | "spec.tolerations")
        | ("Secret" | "ConfigMap", "data" | "binaryData" | "immutable")
        | ("StorageClass", "parameters" | "provisioner" | "reclaimPolicy") => {
            is_forbidden && field == cause.field
        }
        _ => false,
    }
}

/// What a rule of a CRD says of changes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Restriction {
    /// As in `self == oldSelf`, or `!has(oldSelf.a) || self.a == oldSelf.a`.
    Freezes,
    /// As in `self >= oldSelf`.
    Limits,
    Other,
}

fn restriction(rule: &str) -> Restriction {
    let rule = rule.replace(char::is_whitespace, "");
    let is_path = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    let is_presence =
        |text: &str| text.strip_prefix("has(").and_then(|rest| rest.strip_suffix(')')).is_some_and(is_path);
    let is_equation = |part: &str| {
        let now = |side: &str| side.replace("oldSelf", "self");
        let is_about_one_field =
            |(left, right)| left != right && now(left) == now(right) && (is_path(left) || is_presence(left));
        part.split_once("==").is_some_and(is_about_one_field)
    };
    let is_guard = |part: &str| part.strip_prefix('!').is_some_and(is_presence);
    let mut parts = rule.split("||");
    match parts.clone().any(is_equation) && parts.all(|part| is_equation(part) || is_guard(part)) {
        true => Restriction::Freezes,
        false if rule.contains(['<', '>']) => Restriction::Limits,
        false => Restriction::Other,
    }
}

fn rules_in(schema: &Value) -> Vec<&Value> {
    let own = schema["x-kubernetes-validations"].as_array().into_iter().flatten();
    let properties = schema["properties"].as_object().into_iter().flat_map(|fields| fields.values());
    let below = properties.chain(schema.get("items")).chain(schema.get("additionalProperties"));
    own.chain(below.flat_map(rules_in)).collect()
}

/// `document` is the OpenAPI of the kind's group and version. `None` if its rules do not tell.
fn is_frozen(document: &Value, kind: &str, causes: &[StatusCause]) -> Option<bool> {
    let schemas =
        document["components"]["schemas"].as_object().into_iter().flat_map(|schemas| schemas.values());
    let schemas = schemas.filter(|schema| schema["x-kubernetes-group-version-kind"][0]["kind"] == kind);
    let rules = Vec::from_iter(schemas.flat_map(rules_in));
    let is_by = |cause: &StatusCause, sort| {
        let is_quoted = |rule: &&&Value| {
            let words = rule["message"].as_str().or(rule["rule"].as_str());
            words.is_some_and(|words| cause.message.ends_with(&format!(": {}", words.trim())))
        };
        let mut quoted = rules.iter().filter(is_quoted).peekable();
        quoted.peek().is_some() && quoted.all(|rule| rule["rule"].as_str().map(restriction) == Some(sort))
    };
    let has = |sort| causes.iter().any(|cause| is_by(cause, sort));
    if has(Restriction::Limits) { Some(false) } else { has(Restriction::Freezes).then_some(true) }
}

impl Application<'_> {
    pub(super) async fn is_immutable(&self, error: &Error) -> Result<bool> {
        let causes = match error {
            Error::Api(refusal) if error.has_code(422) => {
                refusal.status().details.as_ref().map(|details| &details.causes[..])
            }
            _ => None,
        };
        let (causes, served) = (causes.unwrap_or_default(), &self.place.served);
        let by_causes = match causes {
            [] => None,
            _ if has_fixed_schema(served) => {
                causes.iter().any(|cause| is_fixed(&served.kind, cause)).then_some(true)
            }
            _ => match Box::pin(self.sender().get_schemas(self.place)).await {
                Err(Error::Api(refusal)) if (403..=406).contains(&refusal.status().code) => None,
                document => is_frozen(&document?, &served.kind, causes),
            },
        };
        Ok(by_causes.unwrap_or_else(|| error.is_immutable()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rule_that_allows_no_change_freezes() {
        for rule in ["self == oldSelf", "oldSelf.a==self.a", "!has(oldSelf.a) ||\n self.a == oldSelf.a"] {
            assert_eq!(restriction(rule), Restriction::Freezes, "{rule}");
        }
        for rule in [
            "self >= oldSelf",
            "self == self",
            "self.split('.')[0] == oldSelf.split('.')[0]",
            "self.a == oldSelf.b",
            "self == oldSelf || self == oldSelf + 1",
            "self.a == oldSelf.a || self.force",
            "!has(self.a) && has(self.b) || self.b == oldSelf.b",
            "!has(self.a)",
        ] {
            assert_ne!(restriction(rule), Restriction::Freezes, "{rule}");
        }
    }
}
