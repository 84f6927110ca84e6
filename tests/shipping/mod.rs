//! The operators' command line, and what it generates.

mod bundle;
mod chart;
mod command_line;
mod life;
mod manifests;
mod metrics;

use std::{net::SocketAddr, path::Path};

use anyhow::ensure;
use dynwatch_testkit::Image;
use tempfile::TempDir;

use crate::{
    examples::webapp::{OPERATOR, app, child, printed},
    support::*,
};

const NAME: &str = "webapp-operator";
const IMAGE: &str = "example.com/webapp-operator:1";
const DATABASE_OPERATOR: &str = env!("CARGO_BIN_EXE_database-operator");
/// Each example operator, with the flags that it needs.
const EXAMPLES: [(&str, &[&str]); 4] = [
    (OPERATOR, &[]),
    (DATABASE_OPERATOR, &["--buckets", "http://127.0.0.1:0"]),
    (env!("CARGO_BIN_EXE_bundle-operator"), &[]),
    (env!("CARGO_BIN_EXE_gateway-policy"), &[]),
];

/// What a command has printed. A failure has its error output.
async fn output(command: &mut tokio::process::Command) -> Result<String> {
    let output = command.kill_on_drop(true).output().await?;
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{err}{out}");
    Ok(out)
}

/// Runs `chart` or `bundle` into a new folder.
async fn generate(binary: &str, command: &str, flags: &[&str]) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    output(Process::command(binary, None, &[command, "--image", IMAGE]).args(flags).arg(folder.path()))
        .await?;
    Ok(folder)
}

/// `line` has spaces between its words, and `CHART` for the chart. No setting of the user's is read.
pub async fn helm(cluster: Option<&Cluster>, chart: &Path, line: &str) -> Result<String> {
    let (home, mut command) = (tempfile::tempdir()?, tokio::process::Command::new("helm"));
    command.env_clear().env("PATH", std::env::var("PATH")?).env("HOME", home.path());
    command.envs(
        cluster
            .map(|cluster| cluster.kubeconfig(&cluster.config()))
            .transpose()?
            .map(|path| ("KUBECONFIG", path)),
    );
    output(
        command
            .args(line.split_whitespace().map(|word| if word == "CHART" { chart } else { Path::new(word) })),
    )
    .await
}

async fn takes_installs(cluster: &Cluster) -> Result<bool> {
    is_at_least(cluster, 27, "generated installs").await
}

async fn restricted_namespace(cluster: &Cluster, name: &str) -> Result<()> {
    let metadata = json!({"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await?;
    Ok(())
}

fn webapp_crd() -> Value {
    child("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", "webapps.demo.example.com")
}

fn columns(crd: &Value) -> usize {
    crd["spec"]["versions"][0]["additionalPrinterColumns"].as_array().map_or(0, Vec::len)
}

/// Makes a CRD what release 0.1 might have had.
fn make_older(crd: &mut Value) {
    crd["spec"]["versions"][0]["additionalPrinterColumns"].as_array_mut().unwrap().truncate(1);
    crd["metadata"]["annotations"]["dynwatch/release"] = "0.1.0".into();
}

/// Creates a WebApp, and waits for its Ingress.
async fn is_served(cluster: &Cluster, namespace: &str, name: &str) -> Result<Value> {
    let app = cluster.apply(&app(namespace, name)).await?;
    cluster.wait_for(&child("networking.k8s.io/v1", "Ingress", namespace, name), exists).await?;
    Ok(app)
}

async fn until_validated(cluster: &Cluster, namespace: &str) -> Result<()> {
    let bad = merged(app(namespace, "bad"), json!({"spec": {"host": "a b"}}));
    let is_refused =
        || async { cluster.dry_run(&bad).await.is_err_and(|why| why.to_string().contains("DNS name")) };
    Ok(eventually("the webhook's refusal", is_refused).await?)
}

/// The status and the body of a page over TLS. Without a CA, the certificate is not checked.
async fn get_securely(
    address: SocketAddr,
    ca: Option<&Path>,
    caller: &Config,
    path: &str,
) -> Result<(u16, String)> {
    use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
    let mut config = Config::new(format!("https://{address}").parse()?);
    config.root_cert =
        Some(Vec::from_iter(ca.map(CertificateDer::from_pem_file).transpose()?.map(|der| der.to_vec())));
    config.accept_invalid_certs = ca.is_none();
    config.default_retry = false;
    config.auth_info = caller.auth_info.clone();
    config.tls_server_name = caller.tls_server_name.clone();
    let request = http::Request::get(path).body(kube::client::Body::empty())?;
    let (head, body) = kube::Client::try_from(config)?.send(request).await?.into_parts();
    Ok((head.status.as_u16(), String::from_utf8(body.collect_bytes().await?.into())?))
}
