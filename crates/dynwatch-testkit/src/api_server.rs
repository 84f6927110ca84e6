//! Further API servers on a cluster's etcd.

use std::sync::Arc;

use kube::Config;
use tokio::sync::watch;

use crate::{Cluster, Result, Stop, cluster::Instance, tunnel::Tunnel};

/// A further kube-apiserver on a cluster's etcd, as in a control plane with several nodes. It ends when dropped.
///
/// [`Balancer`](crate::Balancer) has an example.
pub struct ApiServer {
    cluster: Cluster,
    instance: Arc<Instance>,
    link: Tunnel,
}

/// Keeps an [`ApiServer`] cut off from etcd until it is dropped.
#[derive(Debug)]
#[must_use = "the server gets etcd back when this is dropped"]
pub struct EtcdHold(watch::Sender<usize>);

impl Drop for EtcdHold {
    fn drop(&mut self) {
        self.0.send_modify(|holds| *holds -= 1);
    }
}

impl Cluster {
    /// Starts another API server with the same flags, and waits until it is ready. Its link to etcd runs on the current
    /// runtime.
    ///
    /// # Errors
    /// As [`Self::start_api_server`].
    pub async fn add_api_server(&self) -> Result<ApiServer> {
        let link = Tunnel::start(vec![self.etcd_port()]).await?;
        let server =
            ApiServer { instance: self.add_instance(link.address.port())?, cluster: self.clone(), link };
        server.start().await?;
        Ok(server)
    }
}

impl ApiServer {
    /// Connection settings for this server, with every right.
    pub fn config(&self) -> Config {
        self.instance.config.clone()
    }

    /// Holds all data between this server and etcd. The server goes on answering discovery, authorization and 404s from
    /// memory, and so falls behind the others. Its consistent reads hang, and `/readyz` fails after a few seconds.
    pub fn hold_etcd(&self) -> EtcdHold {
        self.link.holds.send_modify(|holds| *holds += 1);
        EtcdHold(self.link.holds.clone())
    }

    /// As [`Cluster::stop_api_server`].
    ///
    /// # Errors
    /// As that.
    pub async fn stop(&self, how: Stop) -> Result<()> {
        self.cluster.stop_instance(&self.instance, how).await
    }

    /// As [`Cluster::start_api_server`].
    ///
    /// # Errors
    /// As that.
    pub async fn start(&self) -> Result<()> {
        self.cluster.start_instance(&self.instance).await
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.cluster.janitor().kill(&self.instance.name);
    }
}

impl std::fmt::Debug for ApiServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ApiServer({})", self.instance.config.cluster_url)
    }
}
