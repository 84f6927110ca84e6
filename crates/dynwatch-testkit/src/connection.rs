//! The two ways in which an operator reaches a cluster.

use kube::{Client, Config};

use crate::{Error, Result, relay};

/// What an operator starts from: a [`Config`], or a [`Client`]. Only a client reaches a cluster
/// [in memory](crate::Cluster::in_memory).
pub trait Connection: Into<Access> + TryFrom<Access, Error = Error> + 'static {}

impl Connection for Config {}
impl Connection for Client {}

#[derive(Clone)]
pub enum Access {
    Config(Box<Config>),
    Client(Client),
}

impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Config(config) => config.cluster_url.fmt(f),
            Self::Client(_) => f.write_str("no address"),
        }
    }
}

impl From<Config> for Access {
    fn from(config: Config) -> Self {
        Self::Config(config.into())
    }
}

impl From<Client> for Access {
    fn from(client: Client) -> Self {
        Self::Client(client)
    }
}

impl TryFrom<Access> for Config {
    type Error = Error;

    fn try_from(access: Access) -> Result<Self> {
        match access {
            Access::Config(config) => Ok(*config),
            Access::Client(_) => {
                Err(Error::Setup("what is in memory has no address: use `client`, not `config`".into()))
            }
        }
    }
}

impl TryFrom<Access> for Client {
    type Error = Error;

    fn try_from(access: Access) -> Result<Self> {
        match access {
            Access::Config(config) => Ok(Self::try_from(*config)?),
            Access::Client(client) => Ok(client),
        }
    }
}

impl Access {
    #[track_caller]
    pub(crate) fn config(self) -> Config {
        match self.try_into() {
            Ok(config) => config,
            Err(error) => panic!("{error}"),
        }
    }

    /// For polling: kube's own retries would hide a 429 or a 503 for minutes.
    pub(crate) fn impatient_client(self) -> Result<Client> {
        match self {
            Self::Config(config) => relay::upstream(*config),
            Self::Client(client) => Ok(client),
        }
    }
}
