//! The command line. `own` adds the flags of the operator's author to it.

pub(crate) mod own;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use dynwatch_webhook::Address;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Runs in a Pod, or against the current kubeconfig, until SIGTERM or Ctrl-C.
    Run(Run),
    /// Prints what `run` would do, and changes nothing. Exits with 0 for no change, 3 for changes and 1 for a failure.
    Plan {
        #[command(flatten)]
        scope: Scope,
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Prints the CRDs.
    Crd {
        /// The namespace that the operator runs in.
        #[arg(long, value_name = "NS", default_value = "default")]
        operator_namespace: String,
        #[command(flatten)]
        webhook: WebhookAddress,
    },
    /// Prints a service account and the least roles that `run` needs.
    Rbac(Rights),
    /// Prints an install for `kubectl apply`. The operator installs its CRDs itself.
    Manifests {
        #[command(flatten)]
        scope: Scope,
        /// An existing namespace to run in [default: --namespace, or else a new one with the operator's name].
        #[arg(long, value_name = "NS")]
        operator_namespace: Option<String>,
        /// The operator's image [default: a name under example.com, to be replaced].
        #[arg(long)]
        image: Option<String>,
        /// The operator gets no right to install its CRDs. Apply those of `crd` yourself.
        #[arg(long)]
        no_install_crd: bool,
    },
    /// Writes a Helm chart.
    Chart(Package),
    /// Writes an OLM bundle.
    Bundle {
        #[command(flatten)]
        package: Package,
        /// The channel that it is published in.
        #[arg(long, value_name = "NAME", default_value = "stable")]
        channel: String,
        /// Has the operator migrate the stored objects of its CRDs, which OLM does not.
        #[arg(long)]
        install_crd: bool,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("pages").multiple(true))]
pub(crate) struct Run {
    #[command(flatten)]
    pub scope: Scope,
    /// Whether to reconcile only while holding the Lease.
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub leader_elect: Option<bool>,
    /// Serves /healthz, /readyz, /metrics and /debug/watches there, as in 127.0.0.1:8080, or :8080 for all addresses.
    #[arg(long, value_name = "ADDR", value_parser = address, group = "pages")]
    pub listen: Option<SocketAddr>,
    /// Moves all but the probes there, over TLS and for callers whom RBAC allows the path.
    #[arg(long, value_name = "ADDR", value_parser = address, group = "pages")]
    pub metrics_listen: Option<SocketAddr>,
    /// A folder with tls.crt and tls.key for that [default: a self-signed certificate].
    #[arg(long, value_name = "DIR", requires = "metrics_listen")]
    pub metrics_cert_dir: Option<PathBuf>,
    /// Also serves each object's last passes at /debug/history: with --listen alone, to callers on loopback.
    #[arg(long, requires = "pages")]
    pub history: bool,
    /// Serves the webhooks there, as in :9443, and registers them.
    #[arg(long, value_name = "ADDR", value_parser = address, requires = "webhook_address")]
    pub webhook: Option<SocketAddr>,
    #[command(flatten)]
    pub webhook_address: WebhookAddress,
    /// Leaves the registration to someone else, such as OLM, who keeps tls.crt and tls.key in this folder.
    #[arg(long, value_name = "DIR", requires = "webhook")]
    pub webhook_cert_dir: Option<PathBuf>,
    /// Installs or upgrades the CRDs first, and migrates their stored objects.
    #[arg(long)]
    pub install_crd: bool,
    /// How long a kind must seem gone before that is believed without proof, as for an aggregated API [default: 60].
    #[arg(long, value_name = "SECONDS")]
    pub verdict_delay: Option<u64>,
    /// How long to go on after SIGTERM, while a Service still sends requests [default: 0].
    #[arg(long, value_name = "SECONDS")]
    pub shutdown_delay: Option<u64>,
    /// The form of the log, on standard error. RUST_LOG sets its level.
    #[arg(long, value_name = "FORMAT", value_enum, ignore_case = true, default_value_t)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Args)]
pub(crate) struct Rights {
    #[command(flatten)]
    pub scope: Scope,
    /// The namespace that the operator runs in [default: --namespace, or else `default`].
    #[arg(long, value_name = "NS")]
    pub operator_namespace: Option<String>,
    /// Leaves out the right to watch CRDs, so that new kinds are noticed by polling alone.
    #[arg(long)]
    pub no_crds: bool,
    /// Adds the rights for `run --install-crd`.
    #[arg(long)]
    pub install_crd: bool,
    /// Adds the rights for `run --metrics-listen`.
    #[arg(long)]
    pub secure_metrics: bool,
    #[command(flatten)]
    pub webhook: WebhookAddress,
}

#[derive(Args)]
pub(crate) struct Package {
    /// The folder to write. Only files from an earlier run are replaced.
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// The operator's image, as in registry.example.com/team/operator:1.2.0.
    #[arg(long)]
    pub image: String,
}

#[derive(Args, Clone, Default)]
pub(crate) struct Scope {
    /// Watches this namespace only, and keeps the Lease in it.
    #[arg(long, value_name = "NS")]
    pub namespace: Option<String>,
    /// Watches these namespaces only, with commas between them. Empty means all.
    #[arg(long, value_name = "LIST", env = "WATCH_NAMESPACE", hide_env_values = true)]
    pub watch_namespaces: Option<String>,
}

impl Scope {
    /// `None` for all.
    pub fn namespaces(&self) -> Result<Option<Vec<String>>> {
        let list = self.watch_namespaces.as_deref().unwrap_or_default().trim();
        let names = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
        let names = Vec::from_iter(names.map(dynwatch::__private::namespace));
        let names: Vec<String> = names.into_iter().collect::<Result<_, _>>().context("in WATCH_NAMESPACE")?;
        // A template that has lost its values must not widen the operator's reach.
        ensure!(
            list.is_empty() || !names.is_empty(),
            "WATCH_NAMESPACE is {list:?}, which names no namespace"
        );
        match self.namespace.as_deref().map(dynwatch::__private::namespace).transpose()? {
            Some(one) if names.iter().any(|name| *name != one) => {
                bail!("--namespace is {one}, but WATCH_NAMESPACE is {list:?}; give only one of them")
            }
            Some(one) => Ok(Some(vec![one])),
            None => Ok(Some(names).filter(|names| !names.is_empty())),
        }
    }
}

/// Where API servers reach the webhooks. Without either flag, the operator has none.
#[derive(Args)]
#[group(id = "webhook_address", multiple = false)]
pub(crate) struct WebhookAddress {
    /// The URL at which API servers reach the webhooks, as in https://192.0.2.7:9443.
    #[arg(long, value_name = "URL")]
    webhook_url: Option<String>,
    /// The Service through which they do, in the operator's namespace. The default port is 443.
    #[arg(long, value_name = "NAME[:PORT]")]
    webhook_service: Option<String>,
}

impl WebhookAddress {
    pub fn parse(&self) -> Result<Option<Address>> {
        Ok(match (&self.webhook_url, &self.webhook_service) {
            (Some(url), _) => Some(Address::url(url)?),
            (None, Some(service)) => {
                let (name, port) = service.split_once(':').unwrap_or((service, "443"));
                Some(Address::service(
                    name,
                    port.trim().parse().context("invalid port in --webhook-service")?,
                )?)
            }
            (None, None) => None,
        })
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    const FORM: &str = "write it like 127.0.0.1:8080, or :8080 for all addresses";
    let Some(port) = text.trim().strip_prefix(':') else { return text.trim().parse().map_err(|_| FORM) };
    let port = port.parse().map_err(|_| FORM)?;
    // One manifest must do for Pods with either family. A socket on `::` takes both, but some kernels have none.
    Ok(match UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)) {
        Ok(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
        Err(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespaces_are_read_as_people_type_them_or_refused() {
        let read = |one: Option<&str>, list: &str| {
            let scope = Scope { namespace: one.map(Into::into), watch_namespaces: Some(list.into()) };
            scope
                .namespaces()
                .map(|names| names.map(|names| names.join("+")))
                .map_err(|why| format!("{why:#}"))
        };
        for (one, list, expected) in [
            (None, "", None),
            (None, " \n", None),
            (None, "Shop", Some("shop")),
            (None, " a, b,,c d,", Some("a+b+c+d")),
            (Some(" Shop"), "", Some("shop")),
            (Some("shop"), "shop", Some("shop")),
        ] {
            assert_eq!(read(one, list), Ok(expected.map(Into::into)));
        }
        for (one, list, cause) in [
            (None, ",", "names no namespace"),
            (None, "a;b", "in WATCH_NAMESPACE: invalid namespace"),
            (None, "*", "invalid namespace"),
            (Some(""), "", "invalid namespace"),
            (Some("a"), "a,b", "only one of them"),
        ] {
            assert!(read(one, list).unwrap_err().contains(cause), "{list}");
        }
    }

    #[test]
    fn a_bare_port_means_all_addresses() {
        let all = address(" :8080").unwrap();
        assert!(all.ip().is_unspecified() && all.port() == 8080);
        assert_eq!(address("[::1]:1 "), Ok((Ipv6Addr::LOCALHOST, 1).into()));
        assert!(["8080", ":", ":http", "localhost:1", ":70000"].iter().all(|text| address(text).is_err()));
    }
}
