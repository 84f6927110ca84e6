//! Most tests run side by side on one cluster, each in its own API group and namespace.

use std::sync::atomic::{AtomicU32, Ordering};

use tokio::sync::OnceCell;

use super::*;

/// A test's own API group and namespace.
#[derive(Clone)]
pub struct Scene {
    pub cluster: &'static Cluster,
    operator: Operator,
    pub ns: String,
    pub group: String,
}

#[derive(Clone)]
enum Operator {
    Real(Box<Config>),
    /// The copy of the cluster is there to be dropped, which fails the test if it has needed what is not modelled.
    InMemory {
        client: kube::Client,
        _cluster: Box<Cluster>,
    },
}

impl Scene {
    /// For a test that depends on no behaviour of the server. It has no `config`.
    pub async fn in_memory() -> Result<Self> {
        let (cluster, client) = cluster_in_memory().await?;
        Self::named(
            Box::leak(cluster.clone().into()),
            Operator::InMemory { client, _cluster: cluster.into() },
        )
        .await
    }

    pub async fn new() -> Result<Self> {
        static SHARED: OnceCell<(Cluster, Config)> = OnceCell::const_new();
        Self::on(SHARED.get_or_try_init(cluster_with_operator).await?).await
    }

    pub async fn with_controller_manager() -> Result<Self> {
        static SHARED: OnceCell<(Cluster, Config)> = OnceCell::const_new();
        let start = async || {
            let (cluster, operator) = cluster_with_operator().await?;
            cluster.start_controller_manager(&[])?;
            anyhow::Ok((cluster, operator))
        };
        Self::on(SHARED.get_or_try_init(start).await?).await
    }

    /// The same group and namespace in a second cluster.
    pub async fn abroad(&self) -> Result<Self> {
        static SHARED: OnceCell<(Cluster, Config)> = OnceCell::const_new();
        let (cluster, operator) = SHARED.get_or_try_init(cluster_with_operator).await?;
        self.moved_to(cluster, operator).await
    }

    /// The same group and namespace in this cluster.
    pub async fn moved_to(&self, cluster: &'static Cluster, operator: &Config) -> Result<Self> {
        cluster.create_namespace(&self.ns).await?;
        Ok(Self { cluster, operator: Operator::Real(operator.clone().into()), ..self.clone() })
    }

    async fn on((cluster, operator): &'static (Cluster, Config)) -> Result<Self> {
        Self::named(cluster, Operator::Real(operator.clone().into())).await
    }

    async fn named(cluster: &'static Cluster, operator: Operator) -> Result<Self> {
        static SCENES: AtomicU32 = AtomicU32::new(100);
        logs::capture();
        let ns = format!("scene{}", SCENES.fetch_add(1, Ordering::Relaxed));
        cluster.create_namespace(&ns).await?;
        Ok(Self { cluster, operator, group: format!("{ns}.test"), ns })
    }

    pub fn crd(&self, kind: &str) -> Crd {
        crd(&self.group, kind)
    }

    pub async fn install(&self, kind: &str) -> Result<Crd> {
        let crd = self.crd(kind);
        self.cluster.install(&crd).await?;
        Ok(crd)
    }

    pub fn describe(&self, kind: &str) -> Watch<DynamicObject> {
        Watch::dynamic(format!("{}/v1/{kind}", self.group).parse().unwrap())
    }

    pub fn watch(&self, manager: &Manager, kind: &str) -> Dynamic {
        manager.watch(self.describe(kind)).unwrap()
    }

    /// A watch of the ConfigMaps in the scene's namespace.
    pub fn config_maps(&self, manager: &Manager) -> Handle<ConfigMap> {
        manager.watch(Watch::typed().namespaces([&self.ns])).unwrap()
    }

    /// The operator's settings; see [`cluster_with_operator`].
    pub fn config(&self) -> Config {
        match &self.operator {
            Operator::Real(config) => Config::clone(config),
            Operator::InMemory { .. } => panic!("a scene in memory has no config"),
        }
    }

    pub fn with_user(self, user: &User) -> Self {
        Self { operator: Operator::Real(user.config().into()), ..self }
    }

    pub fn builder(&self) -> ManagerBuilder {
        match &self.operator {
            Operator::Real(_) => builder(self.config()),
            Operator::InMemory { client, .. } => builder(client.clone()),
        }
    }

    /// The settings of an operator with rights on CRDs, and of one that has rights only in the scene.
    pub async fn with_and_without_crd_rights(&self) -> Result<[Config; 2]> {
        let user = self.user().await?;
        user.grant(None, &format!("*.{}", self.group), OPERATE).await?;
        user.grant(Some(&self.ns), "configmaps", OPERATE).await?;
        Ok([self.config(), user.config()])
    }

    pub fn manager(&self) -> Manager {
        self.builder().build().unwrap()
    }

    pub async fn proxied(&self) -> Result<(Manager, Proxy)> {
        let proxy = match &self.operator {
            Operator::Real(_) => Proxy::start_http2(self.config()).await?,
            Operator::InMemory { client, .. } => Proxy::around(client.clone()),
        };
        Ok((self.manager_behind(&proxy), proxy))
    }

    pub fn manager_behind(&self, proxy: &Proxy) -> Manager {
        match &self.operator {
            Operator::Real(_) => manager(proxy.config()),
            Operator::InMemory { .. } => manager(proxy.client().unwrap()),
        }
    }

    pub async fn user(&self) -> Result<User> {
        Ok(self.cluster.user(&self.ns, "operator").await?)
    }

    /// The settings of an operator in the scene's namespace that has just the role which `declare` needs.
    pub async fn under_derived_role<T>(&self, declare: impl FnOnce(&Manager) -> Result<T>) -> Result<Config> {
        let (offline, ns) = (Manager::offline(&self.ns, "test").build()?, &self.ns);
        let _declared = declare(&offline)?;
        for manifest in offline.rbac(Rbac::new(ns, ns))? {
            self.cluster.apply(&manifest).await?;
        }
        let user = self.cluster.user(ns, ns).await?;
        // Roles take effect in order, so this harmless one shows when the others have.
        user.grant(None, &format!("nothings.{}", self.group), &["get"]).await?;
        user.grant(Some(ns), &format!("nothings.{}", self.group), &["list"]).await?;
        Ok(user.config())
    }

    pub async fn other_namespace(&self, suffix: &str) -> Result<String> {
        let name = format!("{}-{suffix}", self.ns);
        self.cluster.create_namespace(&name).await?;
        Ok(name)
    }

    pub fn object(&self, kind: &str, name: &str) -> Value {
        if kind == "ConfigMap" { config_map(&self.ns, name) } else { self.crd(kind).object(&self.ns, name) }
    }

    pub async fn create(&self, kind: &str, name: &str) -> Result<Value> {
        Ok(self.cluster.apply(&self.object(kind, name)).await?)
    }

    /// Creates an object with more fields.
    pub async fn create_with(&self, kind: &str, name: &str, fields: Value) -> Result<Value> {
        Ok(self.cluster.apply(&merged(self.object(kind, name), fields)).await?)
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<Value> {
        Ok(self.cluster.patch(&self.object(kind, name), patch).await?)
    }

    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        Ok(self.cluster.delete(&self.object(kind, name)).await?)
    }

    /// `Null` if there is no such object.
    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        Ok(self.cluster.get(&self.object(kind, name)).await?.unwrap_or_default())
    }

    pub async fn until(&self, kind: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        Ok(self.cluster.wait_for(&self.object(kind, name), holds).await?)
    }
}

/// A new cluster, and the settings of an operator whose rights come from a role. An admin would never see the 403s of a
/// server that is starting.
pub async fn cluster_with_operator() -> Result<(Cluster, Config)> {
    let cluster = Cluster::start().await?;
    let config = wide_operator(&cluster).await?.config();
    Ok((cluster, config))
}

pub async fn cluster_in_memory() -> Result<(Cluster, kube::Client)> {
    let cluster = Cluster::in_memory();
    let client = wide_operator(&cluster).await?.client()?;
    Ok((cluster, client))
}

async fn wide_operator(cluster: &Cluster) -> Result<User> {
    let user = cluster.user("default", "wide-operator").await?;
    user.grant(None, "*.*", OPERATE).await?;
    Ok(user)
}
