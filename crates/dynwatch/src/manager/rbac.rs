//! Derives roles from what a manager has declared.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::core::DynamicObject;
use serde_json::{Value, json};

use super::core::Core;
use crate::{
    Error, Kind, Manager,
    base::names::check_subdomain,
    cluster::{ErasedSource, Informer, Namespaces, Rule, Set},
    controller::Role,
    reads::Permit,
    values::{error::Result, served::Served},
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// Options for [`Manager::rbac`].
///
/// ```
/// let options = dynwatch::Rbac::new("operators", "my-service-account").crds(true).events(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rbac {
    namespace: String,
    service_account: String,
    crds: bool,
    events: bool,
    status: bool,
    /// Each with its namespace.
    own_rules: Vec<(Option<String>, PolicyRule)>,
}

impl Rbac {
    /// For the service account that the operator runs as.
    pub fn new(namespace: &str, service_account: &str) -> Self {
        Self {
            namespace: namespace.into(),
            service_account: service_account.trim().into(),
            crds: false,
            events: false,
            status: true,
            own_rules: Vec::new(),
        }
    }

    /// Also allows listing and watching CRDs, which makes changes show at once. Off by default.
    pub fn crds(mut self, allowed: bool) -> Self {
        self.crds = allowed;
        self
    }

    /// Also allows [`Context::publish_event`](crate::Context::publish_event). Off by default.
    pub fn events(mut self, allowed: bool) -> Self {
        self.events = allowed;
        self
    }

    /// Allows writing the status of primaries, and of what a world controller reports on. On by default.
    pub fn status(mut self, allowed: bool) -> Self {
        self.status = allowed;
        self
    }

    /// Adds a rule of your own, as for what you do with the client. It holds in one namespace, or with `None` in all.
    pub fn rule(mut self, namespace: Option<&str>, rule: PolicyRule) -> Self {
        self.own_rules.push((namespace.map(Into::into), rule));
        self
    }
}

/// The server would refuse the whole role for one such rule.
fn check_rule(rule: &PolicyRule, is_namespaced: bool) -> Result<()> {
    let has = |list: &Option<Vec<String>>| list.as_ref().is_some_and(|list| !list.is_empty());
    let reason = match (has(&rule.non_resource_urls), has(&rule.api_groups), has(&rule.resources)) {
        _ if rule.verbs.is_empty() => "it has no verbs",
        // The server would store it, and it would allow nothing.
        _ if rule.verbs.iter().any(|verb| verb.contains(|c: char| c.is_uppercase() || c.is_whitespace())) => {
            "write each verb by itself, in lower case"
        }
        (true, ..) if is_namespaced => "a rule for URLs cannot have a namespace",
        (true, false, false) | (false, true, true) => return Ok(()),
        _ => r#"give it either URLs, or groups and resources; the core group is """#,
    };
    Err(Error::invalid("RBAC rule", &json!(rule).to_string(), reason))
}

/// The roles and bindings from [`Manager::rbac`]. They print as a JSON `List`, ready for `kubectl apply`.
#[derive(Clone, Debug)]
pub struct Roles(Vec<DynamicObject>);

impl Roles {
    /// Each role, followed by its binding.
    pub fn iter(&self) -> impl Iterator<Item = &DynamicObject> {
        self.0.iter()
    }
}

impl IntoIterator for Roles {
    type Item = DynamicObject;
    type IntoIter = std::vec::IntoIter<DynamicObject>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", json!({"apiVersion": "v1", "kind": "List", "items": self.0}))
    }
}

/// Objects that a rule can be about.
#[derive(Clone)]
struct RuleTarget {
    /// `""` stands for all.
    namespaces: BTreeSet<String>,
    group: String,
    plural: String,
    name: Option<String>,
}

fn lacks_plural(kind: &Kind) -> Error {
    Error::invalid(
        "watch for RBAC",
        &kind.to_string(),
        "its plural is not known offline; state it with Watch::plural",
    )
}

impl RuleTarget {
    fn new(namespaces: &Namespaces, group: &str, plural: &str) -> Self {
        let namespaces =
            if let Namespaces::Fixed(names) = namespaces { names.clone() } else { [String::new()].into() };
        Self { namespaces, group: group.into(), plural: plural.into(), name: None }
    }

    fn of_watch(informer: &Informer) -> Result<Self> {
        let (identity, view) = (&informer.identity, informer.view());
        let plural = view.served().map(|served| &served.plural).or(informer.stated_plural.get());
        let plural = plural.ok_or_else(|| lacks_plural(&identity.kind))?;
        let namespaces = if view.stores.namespaced { &identity.namespaces } else { &Namespaces::All };
        Ok(Self {
            name: identity.selection.fields.only_name().map(Into::into),
            ..Self::new(namespaces, identity.kind.group(), plural)
        })
    }

    fn of_permit(permit: &Permit) -> Result<Self> {
        let plural = permit.plural.as_ref().ok_or_else(|| lacks_plural(&permit.kind))?;
        Ok(Self { name: permit.name.clone(), ..Self::new(&permit.namespaces, permit.kind.group(), plural) })
    }

    fn of_set(set: &Set) -> Result<Self> {
        match &set.kinds.0 {
            Rule::Group(group) => Ok(Self::new(&set.namespaces, group, "*")),
            _ => Err(Error::invalid(
                "set for RBAC",
                &set.kinds.to_string(),
                "no rule can name its kinds, so write the role by hand",
            )),
        }
    }

    fn of(group: &ErasedSource) -> Result<Self> {
        match group {
            ErasedSource::One(handle) => Self::of_watch(handle.informer()),
            ErasedSource::Set(set) => Self::of_set(set),
        }
    }

    fn sub(&self, subresource: &str) -> Self {
        Self { plural: format!("{}/{subresource}", self.plural), ..self.clone() }
    }

    /// OpenShift asks for this before a Route may set or change its host or certificate.
    fn route_host(&self) -> Option<Self> {
        let has_routes = self.group == "route.openshift.io" && matches!(self.plural.as_str(), "routes" | "*");
        has_routes.then(|| Self { plural: "routes/custom-host".into(), ..self.unnamed() })
    }

    /// A plain create cannot be limited to a name.
    fn unnamed(&self) -> Self {
        Self { name: None, ..self.clone() }
    }
}

/// By group, resource and name.
type Verbs = BTreeMap<(String, String, Option<String>), BTreeSet<&'static str>>;

/// By namespace, the derived rules and the user's own.
#[derive(Clone, Default)]
pub(super) struct Rules(BTreeMap<String, (Verbs, Vec<Value>)>);

impl Rules {
    fn allow(&mut self, target: &RuleTarget, verbs: &[&'static str]) {
        for namespace in &target.namespaces {
            let resource = (target.group.clone(), target.plural.clone(), target.name.clone());
            self.0.entry(namespace.clone()).or_default().0.entry(resource).or_default().extend(verbs);
        }
    }

    fn allow_editing(&mut self, target: &RuleTarget) {
        self.allow(target, &["get", "patch"]);
        target.route_host().inspect(|host| self.allow(host, &["create", "update"]));
    }

    fn allow_owning(&mut self, target: &RuleTarget) {
        self.allow_editing(target);
        self.allow(&target.unnamed(), &["create"]);
    }

    /// Without a `name`, they are named after the account.
    fn manifests(&self, home: &str, account: &str, name: Option<&String>) -> Vec<Value> {
        let subject = json!({"kind": "ServiceAccount", "namespace": home, "name": account});
        let pair = |(namespace, (derived, own)): (&String, &(Verbs, Vec<Value>))| {
            let rule = |((group, plural, name), verbs): (&(String, String, Option<String>), _)| {
                let mut rule = json!({"apiGroups": [group], "resources": [plural], "verbs": verbs});
                name.iter().for_each(|name| rule["resourceNames"] = json!([name]));
                rule
            };
            let rules = Vec::from_iter(derived.iter().map(rule).chain(own.iter().cloned()));
            // An install in another namespace can have an account of the same name.
            let by_account = if namespace == home { account.into() } else { format!("{account}.{home}") };
            let name = name.unwrap_or(&by_account);
            let kind = if namespace.is_empty() { "ClusterRole" } else { "Role" };
            let (api_version, metadata) = (
                format!("{RBAC}/v1"),
                json!({"name": name, "namespace": Some(namespace).filter(|name| !name.is_empty())}),
            );
            [
                json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": rules}),
                json!({
                    "apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": metadata,
                    "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": [subject],
                }),
            ]
        };
        self.0.iter().flat_map(pair).collect()
    }
}

impl Core {
    /// Adds to the derived role. `namespace` is `""` for all.
    pub fn allow(
        &self,
        namespace: &str,
        group: &str,
        plural: &str,
        name: Option<&str>,
        verbs: &[&'static str],
    ) {
        let (namespaces, name) = ([namespace.into()].into(), name.map(Into::into));
        let target = RuleTarget { namespaces, group: group.into(), plural: plural.into(), name };
        self.further_rules.lock().allow(&target, verbs);
    }

    /// Adds the rights on one cluster-scoped object to the ClusterRole `role`, which has its own binding.
    pub fn allow_separately(&self, role: &str, served: &Served, name: &str, verbs: &[&'static str]) {
        let target = RuleTarget {
            name: Some(name.into()),
            ..RuleTarget::new(&Namespaces::All, &served.group, &served.plural)
        };
        self.separate_rules.lock().entry(role.into()).or_default().allow(&target, verbs);
    }
}

impl Manager {
    /// The least roles and bindings for the watches, controllers, CRDs, webhooks and Lease declared so far. It needs
    /// no cluster. Watches over fixed namespaces get Roles, and the rest a ClusterRole. In the operator's own namespace
    /// they have the service account's name, and elsewhere `ACCOUNT.NAMESPACE`. Webhooks that register themselves have a
    /// ClusterRole of their own.
    ///
    /// A controller may patch its primaries only if it has a finalizer, so declare one if it applies children
    /// outside their owner's namespace. A kind that passes name gets rights only from
    /// [`may_read`](crate::Controller::may_read) or [`may_own`](crate::Controller::may_own). What you do with
    /// [`Self::client`] needs a [rule](Rbac::rule) of your own.
    ///
    /// ```
    /// # use dynwatch::{Manager, Rbac, Watch};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), dynwatch::Error> {
    /// let manager = Manager::offline("operators", "my-operator").build()?;
    /// let _routes = manager.watch(Watch::dynamic("route.openshift.io/v1/Route".parse()?).plural("routes"))?;
    /// let roles = manager.rbac(Rbac::new("operators", "my-operator").crds(true))?;
    /// assert!(roles.to_string().contains(r#""routes""#));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for a dynamic watch without a [plural](crate::Watch::plural), a set of kinds that
    /// is not a group, or a malformed name or rule.
    ///
    #[doc = include_str!("../../reference/rights.md")]
    pub fn rbac(&self, options: Rbac) -> Result<Roles> {
        let (core, mut rules) = (self.core(), self.core().further_rules.lock().clone());
        let (namespace, account) = (Namespaces::check_one(&options.namespace)?, &options.service_account);
        check_subdomain(account)
            .map_err(|why| Error::invalid("service account", account, format!("it {why}")))?;

        let sets = core.sets();
        for set in &sets {
            rules.allow(&RuleTarget::of_set(set)?, &["list", "watch"]);
        }
        let in_sets: BTreeSet<u64> =
            sets.iter().flat_map(|set| set.members()).map(|handle| handle.id()).collect();
        for informer in core
            .runtime
            .cluster
            .registry
            .declared()
            .iter()
            .filter(|informer| !in_sets.contains(&informer.id()))
        {
            rules.allow(&RuleTarget::of_watch(informer)?, &["list", "watch"]);
        }
        for controller in core.controllers() {
            let (owns_any, permits) = (controller.setup.owns_any(), &controller.setup.reader.permits);
            for permit in &permits.kinds {
                let target = RuleTarget::of_permit(permit)?;
                rules.allow(&target, &["get", "list", "watch"]);
                if permit.owns {
                    rules.allow_owning(&target);
                    rules.allow(&target, &["delete"]);
                }
            }
            for (role, group) in &controller.settings.uses {
                let target = RuleTarget::of(group)?;
                if *role == Role::Owned {
                    rules.allow_owning(&target);
                }
                if *role == Role::Owned
                    && !controller.settings.with(&[Role::Undeletable]).any(|other| other.is_same(group))
                {
                    rules.allow(&target, &["delete"]);
                }
                if *role == Role::Edited {
                    rules.allow_editing(&target);
                }
                if *role == Role::Scaled {
                    rules.allow(&target, &["get"]);
                    rules.allow(&target.sub("scale"), &["get", "patch"]);
                }
                if matches!(role, Role::Primary | Role::Reported) {
                    let is_patched = controller.settings.has_cleanup()
                        || (*role == Role::Reported && owns_any)
                        || permits.let_own_some();
                    rules.allow(&target, if is_patched { &["get", "patch"] } else { &["get"] });
                    if options.status {
                        rules.allow(&target.sub("status"), &["patch"]);
                    }
                    if owns_any {
                        // OpenShift asks for this before a reference may block its owner's deletion.
                        rules.allow(&target.sub("finalizers"), &["update"]);
                    }
                    if options.events {
                        rules.allow(
                            &RuleTarget {
                                group: "events.k8s.io".into(),
                                plural: "events".into(),
                                ..target.unnamed()
                            },
                            &["create", "patch"],
                        );
                    }
                }
            }
        }
        if let Some(election) = &core.runtime.election {
            let leases = RuleTarget::new(
                &Namespaces::Fixed([election.namespace.clone()].into()),
                "coordination.k8s.io",
                "leases",
            );
            rules.allow(&leases, &["create"]);
            rules.allow(&RuleTarget { name: Some(election.name.clone()), ..leases }, &["get", "update"]);
        }
        if core.runtime.fleet.is_used()
            && core.controllers().iter().any(|controller| controller.settings.permits.let_own_some())
        {
            let namespaces = RuleTarget::new(&Namespaces::All, "", "namespaces");
            rules.allow(&RuleTarget { name: Some("kube-system".into()), ..namespaces }, &["get"]);
        }
        if options.crds {
            rules.allow(
                &RuleTarget::new(&Namespaces::All, "apiextensions.k8s.io", "customresourcedefinitions"),
                &["list", "watch"],
            );
        }
        for (namespace, rule) in &options.own_rules {
            check_rule(rule, namespace.is_some())?;
            let namespace = namespace.as_deref().map(Namespaces::check_one).transpose()?;
            rules.0.entry(namespace.unwrap_or_default()).or_default().1.push(json!(rule));
        }
        let mut manifests = rules.manifests(&namespace, account, None);
        for (name, rules) in core.separate_rules.lock().iter() {
            manifests.extend(rules.manifests(&namespace, account, Some(name)));
        }
        serde_json::from_value(manifests.into())
            .map(Roles)
            .map_err(|why| Error::invalid("role", account, why))
    }
}
