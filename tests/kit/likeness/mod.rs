//! The server in memory beside a real one.

mod answers;
mod changed_crds;
mod requests;
mod table;

use crate::support::*;

/// A kind that is modelled, with what the comparison may send of it.
struct Sample {
    /// The least that is valid.
    base: Value,
    /// Any of them can be merged into the base.
    parts: Vec<Value>,
    statuses: Vec<Value>,
    /// Its deletion goes on in the background, or waits for a controller.
    lingers: bool,
}

fn samples(file: &str) -> Result<Vec<Sample>> {
    let sample = |mut base: Value| {
        let mut take = |name| base.as_object_mut().unwrap().remove(name).unwrap_or_default();
        let [parts, statuses] =
            ["parts", "statuses"].map(|name| take(name).as_array().cloned().unwrap_or_default());
        Sample { parts, statuses, lingers: take("lingers") == true, base }
    };
    let path = format!("{}/tests/kit/likeness/{file}", env!("CARGO_MANIFEST_DIR"));
    Ok(read_manifests(path)?.into_iter().map(sample).collect())
}

async fn get(client: &kube::Client, path: &str) -> Result<Value> {
    Ok(client.request(http::Request::get(path).body(Vec::new())?).await?)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn root_of(api_version: &str) -> String {
    format!("{}/{api_version}", if api_version == "v1" { "/api" } else { "/apis" })
}

/// The model is of one minor version. Others have other fields, and some other rules.
async fn is_modelled_version(cluster: &Cluster) -> Result<bool> {
    let real = cluster.client()?.apiserver_version().await?.minor;
    let modelled = Cluster::in_memory().client()?.apiserver_version().await?.minor;
    if real != modelled {
        use std::io::Write;
        writeln!(
            std::io::stderr(),
            "NOT COMPARED: the server in memory is of 1.{modelled}, and this one of 1.{real}"
        )?;
    }
    Ok(real == modelled)
}
