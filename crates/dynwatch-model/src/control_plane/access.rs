//! RBAC, for service accounts.

use http::Method;
use serde_json::{Value, json};

use super::Refusal;
use crate::{Answer, Key, Kind, Model, NAMESPACES, Request, items, selectors::Selection, text};

pub(super) const RBAC: &str = "rbac.authorization.k8s.io";

/// A service account.
#[derive(Clone, Debug)]
pub struct Account {
    pub namespace: String,
    pub name: String,
}

/// Each part may be `*`, when it comes from a rule. An empty namespace or name stands for all.
struct Right<'a> {
    namespace: &'a str,
    verb: &'a str,
    group: &'a str,
    /// With its subresource, as in `pods/status`.
    resource: &'a str,
    name: &'a str,
}

impl Right<'_> {
    fn is_given_by(&self, rule: &Value) -> bool {
        let has = |list: &str, wanted: &str| items(&rule[list]).iter().any(|item| item == wanted);
        let covers = |list, wanted| has(list, wanted) || has(list, "*");
        let of_any = self.resource.split_once('/').map(|(_, subresource)| format!("*/{subresource}"));
        covers("verbs", self.verb)
            && covers("apiGroups", self.group)
            && (covers("resources", self.resource) || of_any.is_some_and(|of_any| has("resources", &of_any)))
            && (items(&rule["resourceNames"]).is_empty() || has("resourceNames", self.name))
    }
}

fn role_of<'a>(model: &'a Model, namespace: &str, binding: &Value) -> Option<&'a Value> {
    let name = text(&binding["roleRef"]["name"]);
    model.etcd.get(&match text(&binding["roleRef"]["kind"]) {
        "Role" => Key::new("roles", namespace, name),
        _ => Key::new("clusterroles", "", name),
    })
}

fn with_subresource(plural: &str, subresource: &str) -> String {
    if subresource.is_empty() { plural.into() } else { format!("{plural}/{subresource}") }
}

impl Account {
    fn user(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.name)
    }

    fn is(&self, subject: &Value, bound_in: &str) -> bool {
        let name = text(&subject["name"]);
        match text(&subject["kind"]) {
            "ServiceAccount" => {
                name == self.name && subject["namespace"].as_str().unwrap_or(bound_in) == self.namespace
            }
            "User" => name == self.user(),
            _ => {
                matches!(name, "system:authenticated" | "system:serviceaccounts")
                    || name.strip_prefix("system:serviceaccounts:") == Some(&self.namespace)
            }
        }
    }

    fn has(&self, model: &Model, right: &Right<'_>) -> bool {
        let local = model.etcd.of("rolebindings").filter(|(key, _)| key.namespace == right.namespace);
        let bindings = model.etcd.of("clusterrolebindings").chain(local).filter(|(key, binding)| {
            items(&binding["subjects"]).iter().any(|subject| self.is(subject, &key.namespace))
        });
        let mut rules = bindings
            .filter_map(|(key, binding)| role_of(model, &key.namespace, binding))
            .flat_map(|role| items(&role["rules"]));
        rules.any(|rule| right.is_given_by(rule))
    }

    pub(super) fn authorize(&self, model: &Model, request: &Request) -> Result<(), Answer> {
        let verb = match (request.method.as_str(), request.name.is_empty()) {
            ("GET", _) if request.is_watch() => "watch",
            ("GET", true) => "list",
            ("GET", false) => "get",
            ("POST", _) => "create",
            ("PUT", _) => "update",
            ("PATCH", _) => "patch",
            (_, true) => "deletecollection",
            (_, false) => "delete",
        };
        self.authorize_verb(model, request, verb)
    }

    pub(super) fn authorize_verb(&self, model: &Model, request: &Request, verb: &str) -> Result<(), Answer> {
        let selection = Selection::of(request).ok().filter(|_| request.method == Method::GET);
        let selected = selection.as_ref().and_then(Selection::name).filter(|_| request.name.is_empty());
        let name = selected.unwrap_or(&request.name);
        let is_namespace = request.plural == NAMESPACES && request.group.is_empty();
        let namespace = if is_namespace { &request.name } else { &request.namespace };
        let resource = &with_subresource(&request.plural, &request.subresource);
        let group = &request.group;
        if self.has(model, &Right { namespace, verb, group, resource, name }) {
            return Ok(());
        }
        let scope = match namespace.as_str() {
            "" => "at the cluster scope".into(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let (plural, user) = (&request.plural, self.user());
        Err(Answer::refusal(403, "Forbidden", name).saying(format!(
            "{plural} is forbidden: User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}"
        )))
    }

    fn holds_all_of(&self, model: &Model, namespace: &str, rule: &Value) -> bool {
        let of = |list: &str| items(&rule[list]).iter().map(text);
        let names =
            Vec::from_iter(of("resourceNames").chain(of("resourceNames").next().is_none().then_some("")));
        let holds = |verb, group, resource| {
            names.iter().all(|name| self.has(model, &Right { namespace, verb, group, resource, name }))
        };
        of("nonResourceURLs").next().is_none()
            && of("verbs").all(|verb| {
                of("apiGroups").all(|group| of("resources").all(|resource| holds(verb, group, resource)))
            })
    }
}

/// Unless the test has made a cluster role of that name itself.
pub(super) fn refuse_built_in_role(model: &Model, name: &str) -> Result<(), Refusal> {
    let is_built_in =
        matches!(name, "admin" | "cluster-admin" | "edit" | "view") || name.starts_with("system:");
    if is_built_in && model.etcd.get(&Key::new("clusterroles", "", name)).is_none() {
        return Err(Refusal::NotModelled(format!("the built-in role {name}")));
    }
    Ok(())
}

/// Nobody may hand on a right that they lack. `object` is a role or a binding, as it would be stored.
pub(super) fn check_grant(
    model: &Model,
    account: Option<&Account>,
    kind: &Kind,
    namespace: &str,
    object: &Value,
) -> Result<(), Refusal> {
    let is_binding = object.get("roleRef").is_some();
    let role = if is_binding { role_of(model, namespace, object) } else { Some(object) };
    let role_name = text(if is_binding { &object["roleRef"]["name"] } else { &object["metadata"]["name"] });
    if object["roleRef"]["kind"] == "ClusterRole" {
        refuse_built_in_role(model, role_name)?;
    }
    if object.get("aggregationRule").is_some() {
        return Err(Refusal::NotModelled("an aggregated role".into()));
    }
    let Some(account) = account else { return Ok(()) };
    let (verb, resource) = match text(&object["roleRef"]["kind"]) {
        "" => ("escalate", kind.plural.as_str()),
        "Role" => ("bind", "roles"),
        _ => ("bind", "clusterroles"),
    };
    let is_exempt = account.has(model, &Right { namespace, verb, group: RBAC, resource, name: role_name });
    let name = text(&object["metadata"]["name"]);
    match role {
        _ if is_exempt => Ok(()),
        None => Err(kind.refusal(404, "NotFound", role_name, "is not there to be bound").into()),
        Some(role)
            if items(&role["rules"]).iter().all(|rule| account.holds_all_of(model, namespace, rule)) =>
        {
            Ok(())
        }
        Some(_) => {
            let why = format!(
                "is forbidden: user {:?} is attempting to grant RBAC permissions not currently held",
                account.user()
            );
            Err(kind.refusal(403, "Forbidden", name, &why).into())
        }
    }
}

/// Answers a SelfSubjectAccessReview.
pub(super) fn review(model: &Model, account: Option<&Account>, request: &Request) -> Result<Answer, Refusal> {
    let Some(asked) = request.body["spec"].get("resourceAttributes") else {
        return Err(Refusal::NotModelled("a review of a path".into()));
    };
    let [namespace, verb, group, plural, subresource, name] =
        ["namespace", "verb", "group", "resource", "subresource", "name"].map(|field| text(&asked[field]));
    let right = Right { namespace, verb, group, resource: &with_subresource(plural, subresource), name };
    let body = json!({
        "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "metadata": {},
        "spec": request.body["spec"], "status": {"allowed": account.is_none_or(|account| account.has(model, &right))},
    });
    Ok(Answer { code: 201, body })
}
