//! Makes a manager from the author's code. Every command does it this way, so what is printed fits what runs.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Result, anyhow};
use dynwatch::{__private::Host, Failure, LeaderElection, Manager, ManagerBuilder, Rbac};
use dynwatch_webhook::{Address, Certificates, Webhooks};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{Setup, flags::Scope};

/// The operator, with its author's flags applied.
pub(crate) struct Program<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub about: &'a str,
    pub lease: LeaderElection,
    pub configure: &'a dyn Fn(ManagerBuilder) -> ManagerBuilder,
    pub set_up: &'a dyn Fn(&mut Setup) -> Result<(), Failure>,
    /// The author's flags, as they were typed.
    pub own_flags: Vec<String>,
}

/// What differs between commands.
#[derive(Default)]
pub(crate) struct Choices {
    pub scope: Scope,
    pub elects: bool,
    pub webhooks: Option<WebhookChoices>,
    pub installs_crds: bool,
}

pub(crate) struct WebhookChoices {
    pub address: Address,
    pub listen: SocketAddr,
    /// Given if someone else registers them.
    pub cert_folder: Option<PathBuf>,
}

impl WebhookChoices {
    /// For a manager that does not run, and so listens nowhere.
    pub fn unopened(address: Address) -> Self {
        Self { address, listen: ([127, 0, 0, 1], 0).into(), cert_folder: None }
    }

    fn webhooks(&self, manager: &Manager) -> Webhooks {
        let webhooks = Webhooks::new(manager, self.address.clone());
        let Some(folder) = &self.cert_folder else { return webhooks };
        webhooks
            .register(false)
            .certificates(Certificates::files(folder.join("tls.crt"), folder.join("tls.key")))
    }
}

pub(crate) struct Assembly {
    pub manager: Manager,
    pub crds: Vec<CustomResourceDefinition>,
    /// `None` unless the author has asked for them, and a flag has given their address.
    pub webhooks: Option<ServedWebhooks>,
    pub rbac: Rbac,
}

pub(crate) struct ServedWebhooks {
    pub bound: SocketAddr,
    pub configurations: Vec<Value>,
}

impl Program<'_> {
    pub fn offline(&self, namespace: &str, choices: Choices) -> Result<Assembly> {
        self.assemble((self.configure)(Manager::offline(namespace, self.name)), choices)
    }

    /// `builder` has been through `configure`.
    pub fn assemble(&self, mut builder: ManagerBuilder, choices: Choices) -> Result<Assembly> {
        if let Some(namespaces) = choices.scope.namespaces()? {
            builder = builder.namespaces(namespaces);
        }
        if choices.elects {
            let lease = self.lease.clone();
            builder = builder.leader_election(match &choices.scope.namespace {
                Some(namespace) => lease.namespace(namespace),
                None => lease,
            });
        }
        let manager = builder.build()?;
        let mut setup = Setup {
            webhooks: choices.webhooks.as_ref().map(|choices| choices.webhooks(&manager)),
            wants_webhooks: false,
            crds: Vec::new(),
            rbac: Rbac::new(Host::of(&manager).namespace(), self.name).crds(true).events(true),
            manager,
        };
        (self.set_up)(&mut setup).map_err(|failure| anyhow!("{failure}"))?;

        let Setup { manager, webhooks, wants_webhooks, crds, rbac } = setup;
        let serve = |(webhooks, choices): (Webhooks, WebhookChoices)| {
            let configurations = webhooks.manifests();
            webhooks.serve(choices.listen).map(|bound| ServedWebhooks { bound, configurations })
        };
        let webhooks = webhooks.filter(|_| wants_webhooks).zip(choices.webhooks).map(serve).transpose()?;
        for crd in crds.iter().filter(|_| choices.installs_crds) {
            // The author may have it installed whatever the flags.
            if !Host::of(&manager).installs_crd(&crd.name_any()) {
                manager.install_crd(crd.clone(), self.version)?;
            }
        }
        Ok(Assembly { manager, crds, webhooks, rbac })
    }
}

impl Assembly {
    pub fn service_account(&self) -> Value {
        let host = Host::of(&self.manager);
        let metadata = json!({"name": host.name(), "namespace": host.namespace()});
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    }

    /// Each role, followed by its binding.
    pub fn roles(&self) -> Result<Vec<Value>> {
        Ok(self.manager.rbac(self.rbac.clone())?.iter().map(|role| json!(role)).collect())
    }
}
