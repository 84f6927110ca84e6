//! The test cluster gives Services addresses on loopback, so a tunnel can listen on each.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client};
use serde_json::json;

use super::{items, replica::Pod, unsupported};
use crate::{Result, manifest::text, tunnel::Tunnel};

#[derive(Default)]
pub(super) struct Services(BTreeMap<SocketAddr, Tunnel>);

impl Services {
    /// Points each Service that selects some of `pods` at the ready ones. Open connections stay.
    pub async fn route(&mut self, client: &Client, namespace: &str, pods: &[Arc<Pod>]) -> Result<()> {
        let mut routes = BTreeMap::new();
        for service in Api::<Service>::namespaced(client.clone(), namespace).list(&Default::default()).await?
        {
            let spec = json!(service.spec);
            let address = text(&spec["clusterIP"]).parse().ok().filter(IpAddr::is_loopback);
            let (Some(address), Some(selector)) = (address, spec["selector"].as_object()) else { continue };
            let is_selected = |pod: &&Arc<Pod>| {
                selector.iter().all(|(key, value)| pod.template["metadata"]["labels"][key] == *value)
            };
            let selected = Vec::from_iter(pods.iter().filter(is_selected));
            for port in
                items(&spec["ports"]).iter().filter(|port| port["protocol"] == "TCP" && !selected.is_empty())
            {
                let targets = selected
                    .iter()
                    .filter(|pod| pod.is_serving())
                    .filter_map(|pod| pod.address(&port["targetPort"]).ok());
                routes.insert(
                    SocketAddr::new(address, port["port"].as_u64().unwrap_or_default() as u16),
                    targets.collect(),
                );
            }
        }
        self.0.retain(|address, _| routes.contains_key(address));
        let mut outcome = Ok(());
        for (address, targets) in routes {
            if let Entry::Vacant(entry) = self.0.entry(address) {
                match Tunnel::start_at(address).await {
                    Ok(tunnel) => _ = entry.insert(tunnel),
                    Err(why) if address.port() < 1024 => {
                        outcome = Err(unsupported(format_args!(
                            "a Service's port below 1024 without privilege: {why}"
                        )));
                    }
                    Err(why) => outcome = Err(why),
                }
            }
            self.0.get(&address).inspect(|tunnel| tunnel.route_to(targets));
        }
        outcome
    }
}
