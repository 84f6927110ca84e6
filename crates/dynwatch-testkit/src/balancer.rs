use kube::Config;

use crate::{Error, Result, error::Doing, tunnel::Tunnel};

/// A TCP load balancer in front of a cluster's API servers. It checks nobody's health, and stops when dropped.
///
/// ```no_run
/// # use dynwatch_testkit::{Balancer, Crd};
/// # async fn test(cluster: dynwatch_testkit::Cluster) -> dynwatch_testkit::Result<()> {
/// let second = cluster.add_api_server().await?;
/// let balancer = Balancer::start(cluster.config()).await?;
/// // Run your operator with `balancer.config()`.
/// let lag = second.hold_etcd();
/// cluster.install(&Crd::new("example.com", "Widget", "widgets")).await?;
/// // From here on, the operator talks to a server that has never heard of Widgets.
/// balancer.route([second.config()])?;
/// balancer.cut();
/// drop(lag);
/// # Ok(()) }
/// ```
pub struct Balancer {
    config: Config,
    tunnel: Tunnel,
}

impl std::fmt::Debug for Balancer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Balancer({})", self.config.cluster_url)
    }
}

fn port(config: &Config) -> Result<u16> {
    let url = &config.cluster_url;
    let port =
        url.port_u16().filter(|_| url.host() == Some("127.0.0.1") && url.scheme_str() == Some("https"));
    port.ok_or_else(|| {
        Error::Setup(format!("cannot balance to {url}: it is not a test cluster's API server"))
    })
}

impl Balancer {
    /// Starts a balancer, on the current runtime. At first it sends all connections to the server that `config` names.
    ///
    /// # Errors
    /// [`Error::Setup`] if it cannot listen, or `config` does not name a test cluster's API server.
    pub async fn start(mut config: Config) -> Result<Self> {
        let tunnel = Tunnel::start(vec![port(&config)?]).await?;
        config.cluster_url = format!("https://{}", tunnel.address).parse().doing("form a URL")?;
        Ok(Self { config, tunnel })
    }

    /// The settings that the balancer was started with, pointed at the balancer.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// Sends new connections to these servers in turn. With none, it closes them at once. Open connections stay.
    ///
    /// # Errors
    /// [`Error::Setup`] if one is not a test cluster's API server. Nothing changes then.
    pub fn route(&self, servers: impl IntoIterator<Item = Config>) -> Result<()> {
        self.tunnel.route(servers.into_iter().map(|server| port(&server)).collect::<Result<_>>()?);
        Ok(())
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.tunnel.cut();
    }
}
