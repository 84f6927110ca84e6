//! For testing webhooks: a way for the API server to reach them, and a way to see what they say.

use std::net::{Ipv4Addr, SocketAddr};

use http::header;
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Cluster, Error, Result, error::Doing, tunnel::Tunnel};

/// A Service through which the API server reaches webhooks on loopback. It stops when dropped.
///
/// Its port is known before any replica listens, and stays the same while replicas come and go.
///
/// ```no_run
/// # async fn test(cluster: dynwatch_testkit::Cluster, app: serde_json::Value) -> dynwatch_testkit::Result<()> {
/// # let replica = "127.0.0.1:9443".parse().unwrap();
/// let service = cluster.webhook_service("default", "my-operator").await?;
/// // Give your webhooks that name and `service.port()`, and have them listen on 127.0.0.1:0.
/// service.route([replica])?;
/// dynwatch_testkit::eventually("a warning", || async {
///     cluster.dry_run(&app).await.is_ok_and(|answer| answer.warnings() == ["cert-manager is not installed"])
/// })
/// .await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct WebhookService(Tunnel);

impl WebhookService {
    /// The Service's port.
    pub fn port(&self) -> u16 {
        self.0.address.port()
    }

    /// The same place, for a webhook that is registered by URL.
    pub fn url(&self) -> String {
        format!("https://{}", self.0.address)
    }

    /// Sends new connections to these replicas in turn. With none, as at first, it closes them. Open connections stay.
    ///
    /// # Errors
    /// [`Error::Setup`] if one is not on 127.0.0.1. Nothing changes then.
    pub fn route(&self, replicas: impl IntoIterator<Item = SocketAddr>) -> Result<()> {
        let port = |replica: SocketAddr| match replica.ip() == Ipv4Addr::LOCALHOST {
            true => Ok(replica.port()),
            false => Err(Error::Setup(format!("cannot route to {replica}: a test must listen on 127.0.0.1"))),
        };
        self.0.route(replicas.into_iter().map(port).collect::<Result<_>>()?);
        Ok(())
    }
}

/// What the API server has answered to [`Cluster::dry_run`].
#[derive(Clone, Debug)]
pub struct DryRun {
    object: Value,
    warnings: Vec<String>,
}

impl DryRun {
    /// The object as it would be stored, with its defaults.
    pub fn object(&self) -> &Value {
        &self.object
    }

    /// What `kubectl` would show after `Warning:`.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Cluster {
    /// Creates a Service for webhooks in an existing namespace. It runs on the current runtime.
    ///
    /// # Errors
    /// [`Error::Setup`] if it cannot listen; [`Error::Api`] if the Service is refused.
    pub async fn webhook_service(&self, namespace: &str, name: &str) -> Result<WebhookService> {
        let tunnel = Tunnel::start(Vec::new()).await?;
        self.apply(&loopback_service(namespace, name)).await?;
        Ok(WebhookService(tunnel))
    }

    /// Like [`Self::apply`], but stores nothing. Webhooks are called, so it can also wait for one to take effect.
    ///
    /// # Errors
    /// As [`Self::apply`]. A webhook's refusal is an [`Error::Api`].
    pub async fn dry_run(&self, manifest: &impl Serialize) -> Result<DryRun> {
        let located = self.locate(manifest).await?;
        let (params, patch) =
            (PatchParams::apply("testkit").force().dry_run(), Patch::Apply(located.manifest));
        let request =
            kube::core::Request::new(located.api.resource_url()).patch(&located.name, &params, &patch);
        let request = request.map_err(kube::Error::BuildRequest)?.map(Into::into);
        // kube's own methods keep the headers to themselves.
        let (head, body) = self.impatient_client()?.send(request).await?.into_parts();
        let object: Value = serde_json::from_slice(&body.collect_bytes().await?).doing("read the answer")?;
        if !head.status.is_success() {
            return Err(kube::Error::Api(serde_json::from_value(object).doing("read the refusal")?).into());
        }
        // The server escapes only quotes and backslashes, so JSON's rules can read its text.
        let text = |warning: &[u8]| serde_json::from_slice(warning.strip_prefix(b"299 - ")?).ok();
        let warnings =
            head.headers.get_all(header::WARNING).iter().filter_map(|warning| text(warning.as_bytes()));
        Ok(DryRun { object, warnings: warnings.collect() })
    }
}

/// The API server dials such a Service at whatever port it is told.
pub(crate) fn loopback_service(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"type": "ExternalName", "externalName": "localhost"},
    })
}
