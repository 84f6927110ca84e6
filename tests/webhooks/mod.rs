//! Webhooks, called by a real API server. Their operators have only the derived role.

mod admission;
mod certificates;
mod conversion;
mod examples;
mod limits;
mod ordinary_types;
mod readiness;
mod registration;
mod repair;
mod replacing;
mod selecting;
mod server;
mod shutdown;
mod subresources;

use std::net::SocketAddr;

use dynwatch_testkit::WebhookService;
use dynwatch_webhook::{Address, Certificates, Hook, Operation, Webhooks};
use kube::core::{ApiResource, GroupVersionKind};

use crate::support::*;

const LOOPBACK: ([u8; 4], u16) = ([127, 0, 0, 1], 0);

/// A scene with Widgets, and a Service for its webhooks.
struct Stage {
    scene: Scene,
    service: WebhookService,
}

struct Replica {
    manager: Manager,
    address: SocketAddr,
    running: Running,
}

impl Stage {
    async fn new() -> Result<Self> {
        Self::in_scene(Scene::new().await?).await
    }

    async fn in_scene(scene: Scene) -> Result<Self> {
        scene.install("Widget").await?;
        Ok(Self { service: scene.cluster.webhook_service(&scene.ns, "hooks").await?, scene })
    }

    fn webhooks(&self, manager: &Manager) -> Webhooks {
        Webhooks::new(manager, Address::service(" Hooks ", self.service.port()).unwrap())
    }

    fn hook<K>(&self) -> Hook<K> {
        Hook::of(&ApiResource::from_gvk(&GroupVersionKind::gvk(&self.scene.group, "v1", "Widget")))
    }

    /// Adds a hook that allows every Widget, with a warning that shows that it was called.
    fn with_witness(&self, mut webhooks: Webhooks) -> Result<Webhooks> {
        webhooks.validate(self.hook::<DynamicObject>(), (), |_, admission, ()| async move {
            admission.warn("seen");
            Ok(())
        })?;
        Ok(webhooks)
    }

    async fn role(&self, declare: impl Fn(&Manager) -> Result<Webhooks>) -> Result<Config> {
        self.scene.under_derived_role(|manager| Ok(declare(manager)?.serve(LOOPBACK.into())?)).await
    }

    /// One replica without an election, to which the Service leads.
    async fn start(&self, declare: impl Fn(&Manager) -> Result<Webhooks>) -> Result<Replica> {
        let replica = Replica::start(manager(self.role(&declare).await?), &declare)?;
        self.service.route([replica.address])?;
        Ok(replica)
    }

    fn widget(&self, spec: Value) -> Value {
        merged(self.scene.object("Widget", "a"), json!({"spec": spec}))
    }

    async fn is_witnessed(&self) -> bool {
        self.scene
            .cluster
            .dry_run(&self.widget(json!({})))
            .await
            .is_ok_and(|answer| answer.warnings() == ["seen"])
    }

    async fn until_witnessed(&self) -> Result<()> {
        Ok(eventually("a call of the hook", || self.is_witnessed()).await?)
    }

    fn configuration(&self) -> Value {
        let (kind, name) = ("ValidatingWebhookConfiguration", format!("test.{}", self.scene.ns));
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}})
    }

    fn secret(&self) -> Value {
        crate::examples::webapp::child("v1", "Secret", &self.scene.ns, "test-webhook-ca")
    }
}

impl Replica {
    fn start(manager: Manager, declare: impl Fn(&Manager) -> Result<Webhooks>) -> Result<Self> {
        let address = declare(&manager)?.serve(LOOPBACK.into())?;
        Ok(Self { running: run(&manager), manager, address })
    }

    /// The sum of the series whose lines start with `name` and hold `label`.
    fn count(&self, name: &str, label: &str) -> f64 {
        let metrics = self.manager.metrics();
        let lines = metrics.lines().filter(|line| line.starts_with(name) && line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    async fn until_ready(&self) -> Result<()> {
        let waited = until("readiness", || self.manager.check_ready().is_ok()).await;
        waited.map_err(|error| error.context(format!("{:?}", self.manager.check_ready())))
    }

    /// Waits until it is not ready, for a reason that has all these parts.
    async fn until_unready(&self, parts: &[&str]) -> Result<()> {
        let says = |why: NotReady| parts.iter().all(|part| why.to_string().contains(part));
        let waited = until("the reason", || self.manager.check_ready().is_err_and(says)).await;
        waited.map_err(|error| error.context(format!("{:?}", self.manager.check_ready())))
    }

    fn answered(&self) -> f64 {
        self.count("controller_runtime_webhook_requests_total", "code=\"200\"")
    }
}

fn ca_bundle(configuration: &Value) -> &Value {
    &configuration["webhooks"][0]["clientConfig"]["caBundle"]
}

fn refusal<T: std::fmt::Debug, E: std::fmt::Display>(answer: Result<T, E>) -> String {
    answer.map_err(|error| error.to_string()).unwrap_err()
}

/// A CA such as cert-manager might run.
pub struct OutsideCa(rcgen::CertifiedIssuer<'static, rcgen::KeyPair>);

impl OutsideCa {
    pub fn new() -> Result<Self> {
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "outside CA");
        Ok(Self(rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?))
    }

    /// Writes `ca.crt`, `tls.crt` and `tls.key`.
    pub fn issue(&self, host: &str, folder: &std::path::Path) -> Result<()> {
        let key = rcgen::KeyPair::generate()?;
        let certificate = rcgen::CertificateParams::new([host.into()])?.signed_by(&key, &self.0)?;
        for (name, pem) in
            [("tls.key", key.serialize_pem()), ("ca.crt", self.0.pem()), ("tls.crt", certificate.pem())]
        {
            std::fs::write(folder.join(name), pem)?;
        }
        Ok(())
    }
}
