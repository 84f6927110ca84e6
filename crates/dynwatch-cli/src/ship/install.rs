//! The objects of one install, but for those of its `workload`.

use anyhow::{Context, Result, ensure};
use dynwatch::__private::Host;
use dynwatch_webhook::Address;
use serde_json::{Value, json};

use super::workload::WEBHOOK_PORT;
use crate::{
    assembly::{Assembly, Choices, Program, WebhookChoices},
    flags::Scope,
    reviewed,
};

pub(super) const RBAC: &str = "rbac.authorization.k8s.io";
/// A Service's name has 63 characters, and OLM adds 8.
const LONGEST_NAME: usize = 55;
/// Where OLM mounts the certificate of a Deployment's webhooks.
pub(super) const OLM_CERT_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";

/// Who registers the webhooks, and keeps their certificates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Registrar {
    Operator,
    Olm,
}

impl Registrar {
    /// The name and port of the webhooks' Service.
    pub fn service(self, operator: &str) -> (String, u16) {
        match self {
            Self::Operator => (operator.into(), WEBHOOK_PORT),
            Self::Olm => (format!("{operator}-service"), 443),
        }
    }
}

pub(super) struct Install<'a> {
    pub program: &'a Program<'a>,
    pub assembly: Assembly,
    pub host: Host,
    pub scope: Scope,
    pub registrar: Registrar,
    pub installs_crds: bool,
}

impl<'a> Install<'a> {
    pub fn new(
        program: &'a Program<'a>,
        namespace: &str,
        scope: Scope,
        registrar: Registrar,
        installs_crds: bool,
    ) -> Result<Self> {
        let Program { name, version, .. } = program;
        semver::Version::parse(version)
            .with_context(|| format!("the operator's version {version:?} is not like 1.2.0"))?;
        ensure!(
            name.starts_with(|c: char| c.is_ascii_lowercase()) && name.len() <= LONGEST_NAME,
            "the operator's name {name:?} must begin with a lower-case letter and have at most {LONGEST_NAME} characters, \
             since it names a Service"
        );
        let (service, port) = registrar.service(name);
        let mut webhooks = WebhookChoices::unopened(Address::service(&service, port)?);
        webhooks.cert_folder = (registrar == Registrar::Olm).then(|| OLM_CERT_FOLDER.into());
        let choices = Choices { scope: scope.clone(), elects: true, webhooks: Some(webhooks), installs_crds };
        let mut assembly = program.offline(namespace, choices)?;
        assembly.rbac = reviewed::allow(assembly.rbac);
        Ok(Self { program, host: Host::of(&assembly.manager), assembly, scope, registrar, installs_crds })
    }

    pub fn selector(&self) -> Value {
        json!({"app.kubernetes.io/name": self.program.name})
    }

    /// One of the install's objects, with these top-level fields. It is in the operator's namespace.
    pub fn object(&self, api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
        fields["apiVersion"] = api_version.into();
        fields["kind"] = kind.into();
        fields["metadata"] =
            json!({"name": name, "namespace": self.host.namespace(), "labels": self.selector()});
        fields
    }

    /// Like [`Self::object`], for a cluster-scoped kind. Its name is `name.NAMESPACE`, so that two installs do not share it.
    pub fn cluster_object(&self, api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
        let name = format!("{name}.{}", self.host.namespace());
        without_namespace(self.object(api_version, kind, &name, fields))
    }

    /// The operator may not create its webhook configurations, which come as [`Self::shells`]. An uninstall deletes those
    /// first, and one that came back would refuse every write to its kind for good.
    pub fn roles(&self) -> Result<Vec<Value>> {
        let configurations = self.assembly.webhooks.iter().flat_map(|webhooks| &webhooks.configurations);
        let names =
            Vec::from_iter(configurations.map(|configuration| json!([configuration["metadata"]["name"]])));
        let mut roles = self.assembly.roles()?;
        let rules = roles.iter_mut().filter_map(|role| role.get_mut("rules")?.as_array_mut()).flatten();
        for rule in rules.filter(|rule| {
            rule["apiGroups"][0] == "admissionregistration.k8s.io" && names.contains(&rule["resourceNames"])
        }) {
            rule["verbs"].as_array_mut().into_iter().for_each(|verbs| verbs.retain(|verb| verb != "create"));
        }
        Ok(roles)
    }

    /// Empty objects that the operator fills in. Being part of the install, they go with it.
    pub fn shells(&self) -> Vec<Value> {
        let name = self.program.name;
        let lease = self.host.lease().filter(|lease| lease.namespace() == self.host.namespace());
        let mut shells = Vec::from_iter(
            lease.map(|lease| self.object("coordination.k8s.io/v1", "Lease", lease.name(), json!({}))),
        );
        if let Some(webhooks) = &self.assembly.webhooks {
            shells.push(self.object("v1", "Secret", &format!("{name}-webhook-ca"), json!({})));
            for kind in
                webhooks.configurations.iter().filter_map(|configuration| configuration["kind"].as_str())
            {
                shells.push(self.cluster_object("admissionregistration.k8s.io/v1", kind, name, json!({})));
            }
        }
        shells
    }

    /// The role to bind a scraper to.
    pub fn metrics_reader(&self) -> Value {
        let rules = json!({"rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]});
        self.cluster_object(
            &format!("{RBAC}/v1"),
            "ClusterRole",
            &format!("{}-metrics", self.program.name),
            rules,
        )
    }
}

pub(super) fn without_namespace(mut object: Value) -> Value {
    object["metadata"].as_object_mut().map(|metadata| metadata.remove("namespace"));
    object
}
