//! The control plane's processes.

use std::{
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use k8s_openapi::ByteString;
use kube::{Client, Config};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use crate::{
    Error, Result, assets, connection::Access, error::Doing, in_memory::InMemory, janitor::Janitor, relay,
    within,
};

/// The name of the binary, of its process and of its folder.
pub(crate) const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";

/// Options for a [`Cluster`].
#[derive(Debug, Default)]
#[must_use]
pub struct ClusterBuilder {
    api_server_args: Vec<String>,
}

impl ClusterBuilder {
    /// Adds flags for kube-apiserver.
    pub fn api_server_args(mut self, args: &[&str]) -> Self {
        self.api_server_args.extend(args.iter().map(ToString::to_string));
        self
    }

    /// Starts the servers and waits until they are ready.
    ///
    /// # Errors
    /// [`Error::Setup`] if the binaries cannot be had or a server exits; it quotes the server's log.
    pub async fn start(self) -> Result<Cluster> {
        let assets = tokio::task::spawn_blocking(assets::locate).await.doing("find the binaries")??;
        let cluster = Cluster::launch(assets, self.api_server_args)?;
        cluster.start_etcd()?;
        cluster.start_api_server().await?;
        Ok(cluster)
    }
}

/// How to stop the API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// SIGKILL.
    Kill,
    /// SIGTERM, then SIGKILL after five seconds, as a kubelet would.
    Graceful,
}

/// A running etcd and kube-apiserver, or a server [in memory](Self::in_memory).
///
/// It is cheap to clone. The servers end, and their folder goes, when the last clone, [`User`](crate::User),
/// [`ApiServer`](crate::ApiServer) or [`AggregatedApi`](crate::AggregatedApi) is dropped, or the process ends in any
/// way. A cluster is tied to no tokio runtime, so tests can share one in a `static`.
///
/// ```no_run
/// # use dynwatch_testkit::{Cluster, Crd, Result};
/// # async fn test() -> Result<()> {
/// let cluster = Cluster::start().await?;
/// let routes = Crd::new("route.openshift.io", "Route", "routes");
/// cluster.install(&routes).await?;
/// // Run your operator with `cluster.config()`.
/// cluster.wait_for(&routes.object("default", "shop"), |route| route.is_object()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster {
    pub(crate) backend: Backend,
    /// The proxy through which an exploration's steps reach it.
    detour: Option<Access>,
}

#[derive(Clone)]
pub(crate) enum Backend {
    Real(Arc<Servers>),
    InMemory(InMemory),
}

pub(crate) struct Servers {
    janitor: Mutex<Janitor>,
    assets: PathBuf,
    etcd_port: u16,
    etcd_args: Vec<String>,
    /// All but the ports.
    api_server_args: Vec<String>,
    first: Arc<Instance>,
    further: Mutex<Vec<Weak<Instance>>>,
    certificate: PathBuf,
    kubeconfigs: AtomicU32,
}

/// One API server, running or not.
pub(crate) struct Instance {
    pub name: String,
    pub config: Config,
    etcd_port: u16,
    port: u16,
}

impl Instance {
    fn new(mut config: Config, port: u16, etcd_port: u16) -> Result<Arc<Self>> {
        config.cluster_url = format!("https://127.0.0.1:{port}").parse().doing("form a URL")?;
        Ok(Arc::new(Self { name: format!("{API_SERVER}-{port}"), config, etcd_port, port }))
    }
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.backend {
            Backend::Real(servers) => write!(f, "Cluster({})", servers.first.config.cluster_url),
            Backend::InMemory(_) => f.write_str("Cluster(in memory)"),
        }
    }
}

impl Cluster {
    /// Starts a cluster with the default options.
    ///
    /// # Errors
    /// As [`ClusterBuilder::start`].
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// Options to start a cluster with.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    fn launch(assets: PathBuf, extra_args: Vec<String>) -> Result<Self> {
        let janitor = Janitor::start()?;
        let identity = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])
            .doing("make a certificate")?;
        let secret =
            ring::rand::generate::<[u8; 24]>(&ring::rand::SystemRandom::new()).doing("make a token")?;
        let token = assets::hex(&secret.expose());
        for (name, text) in [
            ("tls.crt", identity.cert.pem()),
            ("tls.key", identity.signing_key.serialize_pem()),
            ("tls.pub", identity.signing_key.public_key_pem()),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
        ] {
            write_private(&janitor.folder().join(name), &text)?;
        }

        let (etcd, peer, port) = (free_port()?, free_port()?, free_port()?);
        let etcd_args = format!(
            "--data-dir=etcd --unsafe-no-fsync --quota-backend-bytes=8000000000 \
             --listen-client-urls=http://127.0.0.1:{etcd} --advertise-client-urls=http://127.0.0.1:{etcd} \
             --listen-peer-urls=http://127.0.0.1:{peer} --initial-advertise-peer-urls=http://127.0.0.1:{peer} \
             --initial-cluster=default=http://127.0.0.1:{peer}"
        );

        // ServiceAccount admission is off because no controller makes the accounts that it asks for.
        let mut api_server_args = words(&format!(
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
             --service-cluster-ip-range=127.10.0.0/16 --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
             --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC \
             --service-account-key-file=tls.pub --service-account-signing-key-file=tls.key \
             --service-account-issuer=https://127.0.0.1:{port} --disable-admission-plugins=ServiceAccount"
        ));
        api_server_args.extend(extra_args);

        let mut admin = Config::new(format!("https://127.0.0.1:{port}").parse().doing("form a URL")?);
        admin.root_cert = Some(vec![identity.cert.der().to_vec()]);
        admin.auth_info.token = Some(token.into());
        let certificate = janitor.folder().join("tls.crt");
        let janitor = Mutex::new(janitor);
        Ok(Self::of(Backend::Real(Arc::new(Servers {
            janitor,
            assets,
            etcd_port: etcd,
            etcd_args: words(&etcd_args),
            api_server_args,
            first: Instance::new(admin, port, etcd)?,
            further: Mutex::default(),
            certificate,
            kubeconfigs: AtomicU32::new(0),
        }))))
    }

    pub(crate) fn of(backend: Backend) -> Self {
        Self { backend, detour: None }
    }

    fn servers(&self) -> &Servers {
        match &self.backend {
            Backend::Real(servers) => servers,
            Backend::InMemory(_) => panic!("this call needs a real server, so use `Cluster::start`"),
        }
    }

    pub(crate) fn access(&self) -> Access {
        self.detour.clone().unwrap_or_else(|| match &self.backend {
            Backend::Real(servers) => servers.first.config.clone().into(),
            Backend::InMemory(memory) => memory.0.client(None).into(),
        })
    }

    pub(crate) fn janitor(&self) -> MutexGuard<'_, Janitor> {
        self.servers().janitor.lock()
    }

    pub(crate) fn start_etcd(&self) -> Result<()> {
        self.janitor().spawn(&self.servers().assets.join(ETCD), ETCD, &self.servers().etcd_args)
    }

    /// The API server's, which is also its CA.
    pub(crate) fn certificate(&self) -> &Path {
        &self.servers().certificate
    }

    pub(crate) fn etcd_port(&self) -> u16 {
        self.servers().etcd_port
    }

    pub(crate) fn add_instance(&self, etcd_port: u16) -> Result<Arc<Instance>> {
        let instance = Instance::new(self.config(), free_port()?, etcd_port)?;
        self.servers().further.lock().push(Arc::downgrade(&instance));
        Ok(instance)
    }

    pub(crate) fn instances(&self) -> Vec<Arc<Instance>> {
        [self.servers().first.clone()]
            .into_iter()
            .chain(self.servers().further.lock().iter().filter_map(Weak::upgrade))
            .collect()
    }

    /// Connection settings with every right.
    ///
    /// # Panics
    /// For a cluster in memory, which has only a [client](Self::client).
    #[track_caller]
    pub fn config(&self) -> Config {
        self.access().config()
    }

    /// The same cluster, reached through a proxy.
    pub(crate) fn through(&self, proxy: Access) -> Self {
        Self { backend: self.backend.clone(), detour: Some(proxy) }
    }

    /// Whether this is the cluster as an exploration gives it to its steps.
    pub(crate) fn is_explored(&self) -> bool {
        self.detour.is_some()
    }

    /// A new client with every right.
    ///
    /// # Errors
    /// [`Error::Api`] if kube cannot build it.
    ///
    /// # Panics
    /// Outside a tokio runtime, as kube's client does.
    pub fn client(&self) -> Result<Client> {
        self.access().try_into()
    }

    pub(crate) fn impatient_client(&self) -> Result<Client> {
        self.access().impatient_client()
    }

    /// Writes a kubeconfig file for `config`, which comes from this cluster, a [`User`](crate::User) or
    /// a [`Proxy`](crate::Proxy). The file goes with the cluster.
    ///
    /// # Errors
    /// [`Error::Setup`] if it cannot be written.
    pub fn kubeconfig(&self, config: &Config) -> Result<PathBuf> {
        let server = config.cluster_url.to_string();
        let mut cluster = json!({"server": server.trim_end_matches('/')});
        match config.root_cert.as_deref() {
            // A proxy's own.
            Some([certificate]) if config.root_cert != self.servers().first.config.root_cert => {
                let base64 = json!(ByteString(certificate.clone()));
                let pem = format!(
                    "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                    base64.as_str().unwrap_or_default()
                );
                cluster["certificate-authority-data"] = json!(ByteString(pem.into()));
            }
            _ => cluster["certificate-authority"] = json!(self.servers().certificate),
        }
        let context = json!({"cluster": "test", "user": "test", "namespace": config.default_namespace});
        let text = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": config.auth_info}],
            "contexts": [{"name": "test", "context": context}],
        });
        let number = self.servers().kubeconfigs.fetch_add(1, Ordering::Relaxed);
        let path = self.servers().certificate.with_file_name(format!("kubeconfig-{number}"));
        write_private(&path, &text.to_string())?;
        Ok(path)
    }

    /// Starts kube-controller-manager, for garbage collection, namespace deletion, ReplicaSets and Pods.
    /// `args` are added to its flags. One that runs already is killed first.
    ///
    /// In memory it starts garbage collection and namespace deletion alone, and takes no `args`.
    ///
    /// # Errors
    /// [`Error::Setup`] if the binary is not there; envtest archives do not include it.
    pub fn start_controller_manager(&self, args: &[&str]) -> Result<()> {
        if let (Backend::InMemory(memory), []) = (&self.backend, args) {
            memory.0.start_controller_manager();
            return Ok(());
        }
        if !self.servers().assets.join(CONTROLLER_MANAGER).is_file() {
            return Err(Error::Setup(format!(
                "no {CONTROLLER_MANAGER} in {}: point KUBEBUILDER_ASSETS at a folder that has one",
                self.servers().assets.display()
            )));
        }
        let mut all = words(
            "--secure-port=0 --leader-elect=false --service-account-private-key-file=tls.key \
             --flex-volume-plugin-dir=volume-plugins",
        );
        all.push(format!("--kubeconfig={}", self.kubeconfig(&self.config())?.display()));
        all.extend(args.iter().map(ToString::to_string));
        let mut janitor = self.janitor();
        janitor.kill(CONTROLLER_MANAGER);
        janitor.spawn(&self.servers().assets.join(CONTROLLER_MANAGER), CONTROLLER_MANAGER, &all)
    }

    /// Stops the API server. etcd keeps the data.
    ///
    /// # Errors
    /// [`Error::Setup`] if the process cannot be signalled.
    pub async fn stop_api_server(&self, how: Stop) -> Result<()> {
        self.stop_instance(&self.servers().first, how).await
    }

    pub(crate) async fn stop_instance(&self, server: &Instance, how: Stop) -> Result<()> {
        if how == Stop::Graceful {
            self.janitor().signal(&server.name, rustix::process::Signal::TERM)?;
            // Open watches hold a graceful exit up for a minute.
            let exited = || async { self.janitor().exited(&server.name) };
            let _ = within(Duration::from_secs(5), "the API server's exit", exited).await;
        }
        self.janitor().kill(&server.name);
        Ok(())
    }

    /// Starts the API server on the same port, unless it runs, and waits until it is ready.
    ///
    /// # Errors
    /// [`Error::Setup`] if it exits or is not ready in three minutes; it quotes the server's log.
    pub async fn start_api_server(&self) -> Result<()> {
        self.start_instance(&self.servers().first).await
    }

    pub(crate) async fn start_instance(&self, server: &Instance) -> Result<()> {
        let Instance { name, config, etcd_port, port } = server;
        {
            let mut janitor = self.janitor();
            if janitor.exited(name) {
                let ports =
                    words(&format!("--etcd-servers=http://127.0.0.1:{etcd_port} --secure-port={port}"));
                janitor.spawn(
                    &self.servers().assets.join(API_SERVER),
                    name,
                    &[&ports[..], &self.servers().api_server_args].concat(),
                )?;
            }
        }
        let client = relay::upstream(config.clone())?;
        let dead = || [ETCD, name].into_iter().find(|name| self.janitor().exited(name));
        let answers = async |path| crate::quiet::get_text(&client, path).await.is_ok();
        let settled = || async {
            dead().is_some() || (answers("/readyz").await && answers("/api/v1/namespaces/default").await)
        };
        let waited = within(Duration::from_secs(180), "the API server", settled).await;
        match dead().or(waited.err().map(|_| name.as_str())) {
            Some(name) => {
                let log = self.janitor().log_tail(name);
                Err(Error::Setup(format!("{name} did not start; its log ends:\n{log}")))
            }
            None => Ok(()),
        }
    }

    /// Stops the API server and starts it again.
    ///
    /// # Errors
    /// As [`Self::stop_api_server`] and [`Self::start_api_server`].
    pub async fn restart_api_server(&self, how: Stop) -> Result<()> {
        self.stop_api_server(how).await?;
        self.start_api_server().await
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn write_private(path: &Path, text: &str) -> Result<()> {
    use std::{io::Write, os::unix::fs::OpenOptionsExt};
    let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).doing(format_args!("write {}", path.display()))
}

/// A port that stays free while its server is down. It lies below the range that the system gives to
/// outgoing connections, and no process that uses this kit picks it twice.
pub(crate) fn free_port() -> Result<u16> {
    // The UDP port of the same number is held as a claim until the process ends.
    static CLAIMS: Mutex<Vec<std::net::UdpSocket>> = Mutex::new(Vec::new());
    let claim = |port: u16| {
        let socket = std::net::UdpSocket::bind(("127.0.0.1", port)).ok()?;
        TcpListener::bind(("127.0.0.1", port)).ok()?;
        CLAIMS.lock().push(socket);
        Some(port)
    };
    (0..1000)
        .find_map(|_| claim(fastrand::u16(15000..32000)))
        .ok_or_else(|| Error::Setup("no free loopback port".into()))
}
