//! What the API server spends, and whether streaming lists would spare it any.

use std::{pin::pin, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use dynwatch_testkit::Cluster;
use futures::{AsyncBufReadExt, TryStreamExt};
use kube::{Client, core::ListMeta};
use serde::Deserialize;

use super::{Bench, churn::apply_crd};
use crate::data::{self, GROUP};

const WAYS: [&str; 2] = ["pages, then a watch", "a streaming list"];

/// By the server's own metrics.
pub struct Usage {
    pub cpu: f64,
    /// Only contenders run under service accounts.
    pub requests_of_accounts: f64,
    /// About one WebApp or one child, less what the case `operator` sends itself.
    pub operators_requests_for_objects: f64,
}

impl Usage {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let text = cluster.client()?.request_text(get("/metrics")?).await?;
        let value = |series: &str| {
            text.lines().find(|line| line.starts_with(series))?.rsplit(' ').next()?.parse::<f64>().ok()
        };
        let dispatched = |schema| {
            value(&format!("apiserver_flowcontrol_dispatched_requests_total{{flow_schema=\"{schema}\""))
        };
        let has = |line: &str, label: &str, values: &[&str]| {
            values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
        };
        let is_operators = |line: &&str| {
            let is_about_status = has(line, "subresource", &["status"]);
            let is_about_child = has(line, "resource", &["deployments", "services", "ingresses", "routes"])
                && !is_about_status;
            let is_about_app =
                has(line, "resource", &["webapps"]) && (is_about_status || has(line, "verb", &["GET"]));
            line.starts_with("apiserver_request_total{")
                && !has(line, "verb", &["LIST", "WATCH"])
                && (is_about_child || is_about_app)
        };
        let counts =
            text.lines().filter(is_operators).filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        Ok(Self {
            operators_requests_for_objects: counts.sum(),
            cpu: value("process_cpu_seconds_total").context("the server does not tell its CPU")?,
            requests_of_accounts: ["service-accounts", "probes"].into_iter().filter_map(dispatched).sum(),
        })
    }
}

fn get(path: &str) -> Result<http::Request<Vec<u8>>> {
    Ok(http::Request::get(path).body(Vec::new())?)
}

/// Ends when all objects have come, and a watch is open.
async fn sync(client: &Client, way: &str, group: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Page {
        metadata: ListMeta,
    }
    let path = format!("/apis/{group}/v1/certificates");
    if way == WAYS[1] {
        let query =
            "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
        let mut lines = pin!(client.request_stream(get(&format!("{path}?{query}"))?).await?.lines());
        while let Some(line) = lines.try_next().await? {
            ensure!(!line.starts_with(r#"{"type":"ERROR""#), "the server cannot stream lists");
            if line.starts_with(r#"{"type":"BOOKMARK""#) {
                return Ok(());
            }
        }
        bail!("the stream has ended early");
    }
    let mut page = ListMeta::default();
    loop {
        let token = page.continue_.unwrap_or_default();
        page = client.request::<Page>(get(&format!("{path}?limit=500&continue={token}"))?).await?.metadata;
        if page.continue_.as_deref().is_none_or(str::is_empty) {
            let from = page.resource_version.unwrap_or_default();
            return Ok(client
                .request_stream(get(&format!("{path}?watch=true&resourceVersion={from}"))?)
                .await
                .map(drop)?);
        }
    }
}

impl Bench {
    pub(super) async fn streaming(&mut self) -> Result<()> {
        let (count, mut config) = (self.size(20_000, 5000), self.cluster.config());
        self.grow_to(count).await?;
        config.default_retry = false;
        let client = Client::try_from(config)?;
        if let Err(error) = sync(&client, WAYS[1], GROUP).await {
            eprintln!(
                "streaming lists are left out, since they need etcd 3.5.13 and Kubernetes 1.34: {error}"
            );
            return Ok(());
        }
        for way in WAYS.repeat(self.size(3, 1)) {
            let before = Usage::read(&self.cluster).await?.cpu;
            sync(&client, way, GROUP).await?;
            let used = Usage::read(&self.cluster).await?.cpu - before;
            self.report.add("Server's CPU for a first sync, µs per object", way, used * 1e6 / count as f64);
        }
        let crd = data::crd("streaming.test", "Certificate")?;
        for way in WAYS.repeat(self.size(9, 2)) {
            client.apiserver_version().await?;
            let began = Instant::now();
            apply_crd(&client, &crd).await?;
            while sync(&client, way, "streaming.test").await.is_err() {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            self.report.add("CRD applied to a first sync, ms", way, began.elapsed().as_secs_f64() * 1000.0);
            self.cluster.uninstall(&crd).await?;
        }
        Ok(())
    }
}
