//! Which requests an admission hook gets, as users say it.

use std::{fmt, marker::PhantomData, time::Duration};

use dynwatch::{
    __private::{Host, check_label, check_subdomain, invalid, is_cluster_scoped, namespace, selector},
    Error, IntoSelector,
};
use kube::{
    Resource,
    core::{ApiResource, Selector, admission::Operation},
};

use super::rule::{Phase, Rule};

/// The server allows 64 in all.
const MAX_CONDITIONS: usize = 60;
/// A node needs these to join, and no replica may have a node to run on.
const FOR_JOINING: [(&str, &str); 3] =
    [("", "nodes"), ("storage.k8s.io", "csinodes"), ("certificates.k8s.io", "certificatesigningrequests")];

/// Which requests a validating or defaulting function gets. By default, every create and update of the kind, in
/// [the manager's namespaces](dynwatch::ManagerBuilder::namespaces).
///
/// Updates include those through `scale`, and a Pod's `resize` and `ephemeralcontainers`, and changes of labels or
/// annotations through the `status` of a built-in kind. The function gets the whole object for these too.
///
/// For a kind in the core, `apps`, `coordination.k8s.io` or `discovery.k8s.io` group, the operator's own namespace and
/// `kube-system` are left out. Otherwise a hook that no replica answers could keep the replicas from starting.
///
/// Nor can a hook block the cluster's own repair. It gets no delete of the garbage collector or of a namespace's contents,
/// and no update of only finalizers, owner references or `managedFields`. One on Nodes, CSINodes or
/// CertificateSigningRequests always [fails open](Self::fail_open).
///
/// ```
/// # use k8s_openapi::api::core::v1::Pod;
/// let hook = dynwatch_webhook::Hook::<Pod>::typed().namespace_labels("tier=production");
/// ```
///
#[doc = include_str!("../../reference/hooks.md")]
#[must_use]
pub struct Hook<K> {
    rule: Result<Rule, Error>,
    decodes_to: PhantomData<fn() -> K>,
}

fn operation_on(subresource: &str) -> Operation {
    match subresource {
        "attach" | "exec" | "portforward" | "proxy" => Operation::Connect,
        "binding" | "eviction" | "token" => Operation::Create,
        _ => Operation::Update,
    }
}

fn lacks_labels(subresource: &str) -> bool {
    subresource == "scale" || operation_on(subresource) != Operation::Update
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
            subresource: None,
            labels: Selector::default(),
            namespace_labels: Selector::default(),
            conditions: Vec::new(),
            namespaces: None,
            has_own_namespaces: false,
            timeout: Duration::from_secs(10),
            fails_open: FOR_JOINING.contains(&(&resource.group, &resource.plural)),
        };
        Self { rule: Ok(rule), decodes_to: PhantomData }
    }

    /// The first error is kept until the hook is added.
    fn with(self, change: impl FnOnce(&mut Rule) -> Result<(), Error>) -> Self {
        Self { rule: self.rule.and_then(|mut rule| change(&mut rule).map(|()| rule)), ..self }
    }

    /// Gets the requests for one subresource, and no others. `Body` is what those carry: the object for `status`, a `Scale`,
    /// an `Eviction`, or the options of an `exec`, which fit a `DynamicObject`. The operation is set to match.
    ///
    /// ```
    /// # use dynwatch_webhook::Hook;
    /// # use k8s_openapi::api::{core::v1::Pod, policy::v1::Eviction};
    /// let evictions: Hook<Eviction> = Hook::<Pod>::typed().subresource("eviction");
    /// ```
    pub fn subresource<Body>(self, name: &str) -> Hook<Body> {
        let name = name.trim().trim_start_matches('/').to_ascii_lowercase();
        let hook = self.with(|rule| {
            check_label(&name).map_err(|why| invalid("subresource", &name, format!("it {why}")))?;
            rule.operations = vec![operation_on(&name)];
            rule.subresource = Some(name);
            Ok(())
        });
        Hook { rule: hook.rule, decodes_to: PhantomData }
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

    /// Only objects in namespaces whose labels match, of those that it has otherwise.
    pub fn namespace_labels(self, labels: impl IntoSelector) -> Self {
        self.with(|rule| selector(labels).map(|labels| rule.namespace_labels = labels))
    }

    /// Only requests for which this CEL `expression` holds, such as `request.userInfo.username != 'backup'`. It is one of the
    /// hook's `matchConditions`, and `name` is a DNS label. The API server tests it, also while no replica runs.
    ///
    /// Servers before 1.28 ignore it. So does a write to `scale` that the function gets as an update of the whole object.
    pub fn match_condition(self, name: &str, expression: &str) -> Self {
        self.with(|rule| {
            let name = name.trim();
            let reason = match check_label(name) {
                Err(why) => format!("its name {why}"),
                _ if expression.trim().is_empty() => "it has no expression".into(),
                _ if rule.conditions.iter().any(|(other, _)| other == name) => {
                    "there is one of that name already".into()
                }
                _ if rule.conditions.len() >= MAX_CONDITIONS => {
                    format!("a hook can have at most {MAX_CONDITIONS}")
                }
                _ => {
                    rule.conditions.push((name.into(), expression.trim().into()));
                    return Ok(());
                }
            };
            Err(invalid("match condition", name, reason))
        })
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
            Operation::Connect => phase == Phase::Validating && rule.subresource.is_some(),
        };
        let reason = if let Err(why) = check_subdomain(&rule.name()) {
            format!("its name {why}")
        } else if rule.resource.kind.is_empty()
            || !rule.resource.kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            "its kind is malformed".into()
        } else if let Some(name) =
            rule.subresource.as_ref().filter(|name| rule.operations != [operation_on(name)])
        {
            format!("{name} has only the operation {:?}", operation_on(name))
        } else if !rule.labels.selects_all() && rule.subresource.as_deref().is_some_and(lacks_labels) {
            "the requests for its subresource do not carry the object's labels".into()
        } else if rule.operations.is_empty() || !rule.operations.iter().all(is_fit) {
            "its operations must be some of Create, Update and, for validation, Delete; only validation can have a Connect".into()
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
