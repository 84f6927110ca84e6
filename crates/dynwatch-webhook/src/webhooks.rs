//! The entry point: it gathers hooks and options, and hands the server and its upkeep to the manager.

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc};

use dynwatch::{
    __private::{Host, check_subdomain, invalid},
    Error, Failure, Key, Manager,
};
use futures::FutureExt;
use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::CustomResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Notify};

use crate::{
    Address, Admission, Certificates, Conversion, Hook,
    address::Endpoint,
    admission::{Phase, Reviewer},
    certificates::{Identity, Origin},
    conversion::Converter,
    metrics::Metrics,
    server::{DEFAULT_MEMORY, RequestMemory, Router, Server},
    upkeep::{Anchor, CRD, Duty, Obstacles, SharedSecret, Target, Upkeep},
};

/// A manager's webhooks. Choose the options, add the hooks, and call [`Self::serve`].
///
/// Every replica answers, also a standby. [`Manager::rbac`] includes the rights that they need.
///
/// ```
/// # use dynwatch_webhook::{Address, Hook, Webhooks};
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # fn set_up(manager: &dynwatch::Manager) -> Result<(), Box<dyn std::error::Error>> {
/// let mut webhooks = Webhooks::new(manager, Address::service("my-operator", 443)?);
/// webhooks.mutate(Hook::<Deployment>::typed(), (), |mut deployment, _, ()| async move {
///     deployment.spec.get_or_insert_default().min_ready_seconds.get_or_insert(5);
///     Ok(deployment)
/// })?;
/// webhooks.serve("0.0.0.0:9443".parse()?)?;
/// # Ok(()) }
/// ```
///
#[doc = include_str!("../reference/serving.md")]
#[must_use]
pub struct Webhooks {
    manager: Manager,
    endpoint: Endpoint,
    /// By path.
    reviewers: BTreeMap<String, Reviewer>,
    converters: Vec<Converter>,
    registers: bool,
    configuration_name: String,
    annotations: BTreeMap<String, String>,
    request_memory: usize,
    certificates: Certificates,
    client_ca: Option<Vec<u8>>,
}

impl Webhooks {
    /// With no hook yet.
    pub fn new(manager: &Manager, address: Address) -> Self {
        let host = Host::of(manager);
        Self {
            manager: manager.clone(),
            endpoint: address.in_namespace(host.namespace()),
            // With the namespace, since an operator can be installed in several.
            configuration_name: format!("{}.{}", host.name(), host.namespace()),
            annotations: BTreeMap::new(),
            request_memory: DEFAULT_MEMORY,
            reviewers: BTreeMap::new(),
            converters: Vec::new(),
            registers: true,
            certificates: Certificates::default(),
            client_ca: None,
        }
    }

    /// Whether the leader creates, updates and deletes the webhook configurations. On by default. Off, apply
    /// [`Self::manifests`] yourself; their `caBundle` is still kept right, and no replica is ready without them.
    pub fn register(mut self, enabled: bool) -> Self {
        self.registers = enabled;
        self
    }

    /// The name of the webhook configurations, as when a chart of your own makes them. The default is `MANAGER.NAMESPACE`.
    pub fn configuration_name(mut self, name: &str) -> Self {
        self.configuration_name = name.trim().into();
        self
    }

    /// Puts an annotation on the configurations, and on the CRDs from later calls of [`Self::convert`]. That is how
    /// OpenShift and cert-manager are asked to inject their CA.
    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.trim().into(), value.into());
        self
    }

    /// How much memory all requests under way may take, from 20 MiB to 4 GiB. The default is 80 MiB, which fits a limit of
    /// 128 MB.
    ///
    /// A fifth is for the bodies of admissions, a fifth for those of conversions, and the rest for the objects that are
    /// parsed from them. Raise it for objects with thousands of small maps, or for lists of over 16 MiB.
    pub fn request_memory(mut self, bytes: usize) -> Self {
        self.request_memory = bytes;
        self
    }

    /// Chooses where the certificates come from. By default they are generated.
    pub fn certificates(mut self, certificates: Certificates) -> Self {
        self.certificates = certificates;
        self
    }

    /// Validates and defaults only for callers with a certificate from one of the CAs in `pem`. API servers show one only
    /// if their admission configuration says so. They never do for a conversion, so that stays open to all.
    pub fn require_client_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.client_ca = Some(pem.into());
        self
    }

    /// Has `validate` judge objects before they are stored. An error refuses the request, and its sender sees the text.
    /// Each call gets a clone of `state`, such as a handle of a watch, or `()`.
    ///
    /// An update that changes nothing but finalizers, owner references or `managedFields` is allowed without a call. So an object from
    /// before a new rule can still be deleted and migrated.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed hook, or a second one for the kind and version.
    pub fn validate<K, S, F>(
        &mut self,
        hook: Hook<K>,
        state: S,
        validate: impl Fn(K, Admission<K>, S) -> F + Send + Sync + 'static,
    ) -> Result<(), Error>
    where
        K: DeserializeOwned,
        S: Clone + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let call = move |object, admission| validate(object, admission, state.clone());
        let host = Host::of(&self.manager);
        self.add(Reviewer::validating(&host, hook.checked(Phase::Validating, &host)?, call))
    }

    /// Has `mutate` change objects before they are validated, as to fill in defaults. Only what it changes is patched,
    /// so fields that `K` does not know survive. Otherwise it is like [`Self::validate`].
    ///
    /// # Errors
    /// As [`Self::validate`].
    pub fn mutate<K, S, F>(
        &mut self,
        hook: Hook<K>,
        state: S,
        mutate: impl Fn(K, Admission<K>, S) -> F + Send + Sync + 'static,
    ) -> Result<(), Error>
    where
        K: DeserializeOwned + Serialize,
        S: Clone + Send + Sync + 'static,
        F: Future<Output = Result<K, Failure>> + Send + 'static,
    {
        let call = move |object, admission| mutate(object, admission, state.clone());
        let host = Host::of(&self.manager);
        self.add(Reviewer::defaulting(&host, hook.checked(Phase::Mutating, &host)?, call))
    }

    fn add(&mut self, reviewer: Reviewer) -> Result<(), Error> {
        let path = reviewer.rule.path(reviewer.phase);
        if self.reviewers.contains_key(&path) {
            return Err(invalid(
                "hook",
                &reviewer.rule.name(),
                "there is one already; do both in one function",
            ));
        }
        self.reviewers.insert(path, reviewer);
        Ok(())
    }

    /// Converts between the versions of a CRD. Gives the CRD that has them all and calls this webhook, for
    /// [`Manager::install_crd`] or to print. Watches of the kind no longer hold the manager's readiness back.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the versions are not of one kind, one is given twice, the storage version is not among
    /// them, or the kind has a conversion already.
    pub fn convert<Hub>(&mut self, conversion: Conversion<Hub>) -> Result<CustomResourceDefinition, Error>
    where
        Hub: CustomResourceExt + DeserializeOwned + Serialize,
    {
        let (converter, mut crd) = conversion.checked(&self.endpoint)?;
        if !self.annotations.is_empty() {
            crd.metadata.annotations.get_or_insert_default().extend(self.annotations.clone());
        }
        if self.converters.iter().any(|other| other.crd_name() == converter.crd_name()) {
            return Err(invalid("conversion", Hub::crd_name(), "there is one already; give it all versions"));
        }
        self.converters.push(converter);
        Ok(crd)
    }

    /// The configurations for the validating and defaulting hooks so far, without a `caBundle`. It needs no cluster.
    pub fn manifests(&self) -> Vec<Value> {
        [Phase::Mutating, Phase::Validating].into_iter().filter_map(|phase| self.manifest(phase)).collect()
    }

    fn manifest(&self, phase: Phase) -> Option<Value> {
        let reviewers = self.reviewers.values().filter(|reviewer| reviewer.phase == phase);
        let hooks =
            Vec::from_iter(reviewers.flat_map(|reviewer| reviewer.rule.manifests(phase, &self.endpoint)));
        let mut metadata = json!({"name": self.configuration_name});
        self.annotations.iter().for_each(|(key, value)| metadata["annotations"][key] = json!(value));
        (!hooks.is_empty()).then(|| {
            json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": phase.configuration_kind(),
                "metadata": metadata,
                "webhooks": hooks,
            })
        })
    }

    /// Listens on `listen` now, and answers there while the manager runs. Gives the address, which tells the port if 0
    /// was asked for. The manager is ready only while API servers can find it and trust its certificate.
    ///
    /// A manager that is offline or plans does not listen, and only learns which rights are needed.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an option out of range, an address that cannot be bound, or a manager that serves webhooks
    /// already; [`Error::Stopped`].
    ///
    /// # Panics
    /// Outside a tokio runtime with I/O.
    pub fn serve(self, listen: SocketAddr) -> Result<SocketAddr, Error> {
        let host = Host::of(&self.manager);
        let origin = self.certificates.checked()?;
        let memory = RequestMemory::new(self.request_memory)?;
        let name = &self.configuration_name;
        check_subdomain(name)
            .map_err(|why| invalid("name of the configurations", name, format!("it {why}")))?;
        let identity =
            Identity::new(self.client_ca.as_deref()).map_err(|why| invalid("client CA", "", why))?;
        let listening = host.can_run().then(|| bind(listen)).transpose();
        let listening = listening.map_err(|why| invalid("address to listen on", &listen.to_string(), why))?;
        host.reserve_for_webhooks(self.endpoint.host())?;
        let upkeep = Arc::new(self.upkeep(&host, origin, identity.into())?);
        let Some((listener, bound)) = listening else { return Ok(listen) };

        let (identity, metrics) = (upkeep.identity.clone(), upkeep.metrics.clone());
        self.converters.iter().for_each(|converter| host.converts(&converter.hub));
        let router = Router::new(host.clone(), self.reviewers, self.converters, metrics.clone(), memory);
        let server = Arc::new(Server { host: host.clone(), listener, identity: identity.clone(), router });
        self.manager.add_metrics(move || metrics.text())?;
        let (obstacles, may_lead) = (upkeep.obstacles.clone(), host.may_lead());
        let check = move || identity.check_ready().and_then(|()| obstacles.check(may_lead()));
        self.manager.add_ready_check("webhooks", check)?;
        host.spawn("the webhooks' server", move |stop| server.clone().run(stop));
        host.spawn("the webhooks' upkeep", move |stop| {
            stop.run_until_cancelled_owned(upkeep.clone().run()).map(drop)
        });
        Ok(bound)
    }

    fn upkeep(&self, host: &Host, origin: Origin, identity: Arc<Identity>) -> Result<Upkeep, Error> {
        let (ca_lifetime, files) = match origin {
            Origin::Generated { ca_lifetime } => (Some(ca_lifetime), None),
            Origin::Files(files) => (None, Some(files)),
        };
        let has_bundle = files.as_ref().is_none_or(|files| files.ca.is_some());
        let configuration = |(phase, remote): (Phase, _)| {
            let duty = match (self.manifest(phase), self.registers) {
                (Some(manifest), true) => Duty::Register(manifest),
                (Some(_), false) => Duty::KeepBundle,
                (None, true) => Duty::Remove,
                (None, false) => return None,
            };
            let key = Key::new("", &self.configuration_name);
            Some(Target { remote, key, kind: phase.configuration_kind(), duty, keeps_bundle: has_bundle })
        };
        let crd = |converter: &Converter| {
            let (remote, key) =
                (host.remote::<CustomResourceDefinition>(), Key::new("", &converter.crd_name()));
            Target { remote, key, kind: CRD, duty: Duty::KeepBundle, keeps_bundle: has_bundle }
        };
        let configurations = [
            (Phase::Mutating, host.remote::<MutatingWebhookConfiguration>()),
            (Phase::Validating, host.remote::<ValidatingWebhookConfiguration>()),
        ];
        let targets =
            configurations.into_iter().filter_map(configuration).chain(self.converters.iter().map(crd));
        let targets =
            Vec::from_iter(targets.filter(|target| has_bundle || !matches!(target.duty, Duty::KeepBundle)));
        let secret = ca_lifetime.map(|lifetime| SharedSecret {
            remote: host.remote::<Secret>(),
            key: Key::new(&self.endpoint.namespace, &format!("{}-webhook-ca", host.name())),
            lifetime,
        });

        let changed = Arc::new(Notify::new());
        self.reviewers.values().for_each(Reviewer::allow);
        let is_registered = |target: &Target| matches!(target.duty, Duty::Register(_));
        let anchor = targets.iter().any(is_registered).then(|| Anchor::new(host));
        for target in &targets {
            match anchor.as_ref().filter(|_| is_registered(target)) {
                Some(anchor) => anchor.allow(&target.remote, &target.key, target.duty.verbs()),
                None => host.allow(&target.remote, &target.key, target.duty.verbs()),
            }
        }
        secret.iter().for_each(|secret| host.allow(&secret.remote, &secret.key, &["get", "patch", "create"]));
        let kept = targets.iter().filter(|target| !matches!(target.duty, Duty::Remove));
        let kept = kept.map(|target| (&target.remote, &target.key));
        let kept = kept.chain(secret.iter().map(|secret| (&secret.remote, &secret.key)));
        let watches = kept.map(|(remote, key)| host.follow(remote, key, changed.clone()));
        Ok(Upkeep {
            _watches: watches.collect::<Result<_, _>>()?,
            host: host.clone(),
            endpoint: self.endpoint.clone(),
            identity,
            metrics: Metrics::new(),
            secret,
            files,
            ca_from_file: None.into(),
            obstacles: Obstacles::new(targets.iter().map(Target::first_obstacle)).into(),
            targets,
            anchor,
            changed,
        })
    }
}

fn bind(address: SocketAddr) -> std::io::Result<(TcpListener, SocketAddr)> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let bound = listener.local_addr()?;
    Ok((TcpListener::from_std(listener)?, bound))
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Webhooks({})", self.endpoint.host())
    }
}
