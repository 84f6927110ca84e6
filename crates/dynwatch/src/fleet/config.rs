use std::{fmt, sync::Arc};

use kube::{Client, Config};

use crate::{
    base::tasks::Tasks,
    cluster::{Namespaces, Wire},
    values::error::{Result, with_causes},
};

/// The way to another cluster, for [`Manager::add_cluster`](crate::Manager::add_cluster). Make it from a [`Config`], or
/// from a [`Client`] as for [`Manager::with_client`](crate::Manager::with_client).
#[must_use]
pub struct ClusterConfig {
    way: Way,
    namespaces: Option<Vec<String>>,
}

#[derive(Clone)]
pub(super) enum Way {
    Config(Box<Config>),
    /// kube's errors about it may quote a key, and a tenant may read ours.
    FromSecret(Box<Config>),
    Client(Client),
}

/// What a cluster is to be reached with.
pub(super) struct Route {
    pub way: Way,
    pub namespaces: Namespaces,
}

impl From<Config> for ClusterConfig {
    fn from(config: Config) -> Self {
        Self { way: Way::Config(config.into()), namespaces: None }
    }
}

impl From<Client> for ClusterConfig {
    fn from(client: Client) -> Self {
        Self { way: Way::Client(client), namespaces: None }
    }
}

impl ClusterConfig {
    /// As [`ManagerBuilder::namespaces`](crate::ManagerBuilder::namespaces), for that cluster. The default is all, whatever
    /// the manager's are.
    pub fn namespaces(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.namespaces = Some(names.into_iter().map(|name| name.as_ref().into()).collect());
        self
    }

    pub(super) fn into_route(self) -> Result<Route> {
        Ok(Route {
            way: self.way,
            namespaces: self.namespaces.map_or(Ok(Namespaces::All), Namespaces::fixed)?,
        })
    }
}

impl fmt::Debug for ClusterConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterConfig")
    }
}

impl Way {
    /// Whether building the wire again may give new credentials. A provider's refresh token may be good only once.
    pub fn can_be_renewed(&self) -> bool {
        matches!(self, Self::Config(config) if config.auth_info.auth_provider.is_none())
    }

    pub async fn wire(&self, tasks: &Arc<Tasks>) -> Result<Wire, String> {
        let config = match self {
            Self::Client(client) => return Ok(client.clone().into()),
            Self::Config(config) | Self::FromSecret(config) => Config::clone(config),
        };
        let tasks = tasks.clone();
        // It reads files, and runs an exec plugin.
        let built = tokio::task::spawn_blocking(move || Wire::new(config, &tasks)).await;
        built.map_err(|_| "kube has panicked on its settings")?.map_err(|error| match self {
            Self::FromSecret(_) => "its certificates, its key or its user's names are malformed".into(),
            _ => with_causes(&error),
        })
    }
}
