//! The flags for an example's webhooks.

use std::net::SocketAddr;

use anyhow::Context;
use dynwatch::Manager;
use dynwatch_webhook::{Address, Webhooks};

/// Where API servers reach the webhooks. Without either flag, the operator has none.
#[derive(clap::Args)]
#[group(id = "webhook_address", multiple = false)]
pub struct WebhookAddress {
    /// The URL at which API servers reach the webhooks, as in https://192.0.2.7:9443.
    #[arg(long, value_name = "URL")]
    webhook_url: Option<String>,
    /// The Service through which they do, in the operator's namespace. The default port is 443.
    #[arg(long, value_name = "NAME[:PORT]")]
    webhook_service: Option<String>,
}

impl WebhookAddress {
    /// With no hook yet.
    pub fn webhooks(&self, manager: &Manager) -> anyhow::Result<Option<Webhooks>> {
        let address = match (&self.webhook_url, &self.webhook_service) {
            (Some(url), _) => Address::url(url)?,
            (None, Some(service)) => {
                let (name, port) = service.split_once(':').unwrap_or((service, "443"));
                Address::service(name, port.trim().parse().context("invalid port in --webhook-service")?)?
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(Webhooks::new(manager, address)))
    }
}

/// The options of a running operator's webhooks.
#[derive(clap::Args)]
pub struct WebhookPort {
    /// Serves the webhooks there, as in 0.0.0.0:9443, and registers them.
    #[arg(long, value_name = "ADDR", requires = "webhook_address")]
    webhook: Option<SocketAddr>,
    #[command(flatten)]
    pub address: WebhookAddress,
}

impl WebhookPort {
    /// For a manager that does not run, and so listens nowhere.
    pub fn unopened(address: WebhookAddress) -> Self {
        Self { webhook: Some(([127, 0, 0, 1], 0).into()), address }
    }

    pub fn open(&self, webhooks: Webhooks) -> anyhow::Result<()> {
        let bound = webhooks.serve(self.webhook.context("--webhook must say where to listen")?)?;
        if bound.port() != 0 {
            tracing::info!("webhooks answer on {bound}");
        }
        Ok(())
    }
}
