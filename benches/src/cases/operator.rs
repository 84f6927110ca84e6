//! One whole operator in each runtime, through four phases, each on a cluster of its own.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use dynwatch_testkit::{Cluster, Crd};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{Bench, server};
use crate::{
    contenders::webapp::WebApp,
    data,
    process::{Contender, GO},
    report::{OPERATOR_CPU, OPERATOR_MEMORY},
};

const APPS: &str = "/apis/demo.example.com/v1/webapps";
const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";
const INGRESSES: &str = "/apis/networking.k8s.io/v1/ingresses";
/// How often each Deployment's status changes in the storm. Only the first time changes its readiness.
const ROUNDS: usize = 4;

fn object(api_version: &str, kind: &str, number: usize) -> Value {
    let metadata = json!({"namespace": format!("team-{}", number % 20), "name": format!("app-{number}")});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
}

fn app(number: usize) -> Value {
    let mut app = object("demo.example.com/v1", "WebApp", number);
    let (image, host) =
        (format!("registry.example.com/app-{number}:1.{}", number % 7), format!("app-{number}.example.com"));
    app["spec"] = json!({"image": image, "replicas": 2, "host": host});
    app
}

fn rolled_out(number: usize, round: usize) -> Value {
    let mut deployment = object("apps/v1", "Deployment", number);
    let conditions = [("Available", "MinimumReplicasAvailable"), ("Progressing", "NewReplicaSetAvailable")].map(|(type_, reason)| {
        json!({"type": type_, "status": "True", "reason": reason, "lastUpdateTime": format!("2026-01-01T00:0{round}:00Z")})
    });
    deployment["status"] = json!({
        "observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2, "availableReplicas": 2,
        "conditions": conditions,
    });
    deployment
}

/// Readings at the start of a phase, or what the phase has added to them.
#[derive(Clone, Copy, Default)]
struct Usage {
    cpu: f64,
    requests: f64,
    server_cpu: f64,
}

struct Run {
    name: &'static str,
    count: usize,
    cluster: Cluster,
    kubeconfig: PathBuf,
    total: Usage,
    most_memory: f64,
}

impl Run {
    async fn usage(&self, operator: &mut Contender) -> Result<Usage> {
        let (cpu, server) =
            (operator.ask("stats").await?.cpu_us / 1e6, server::Usage::read(&self.cluster).await?);
        Ok(Usage { cpu, requests: server.requests_of_accounts, server_cpu: server.cpu })
    }

    /// Fails unless the collection has so many objects for which `holds`.
    async fn expect(&self, path: &str, count: usize, holds: impl Fn(&Value) -> bool) -> Result<()> {
        let list: Value = self.cluster.client()?.request(http::Request::get(path).body(Vec::new())?).await?;
        let found = list["items"].as_array().into_iter().flatten().filter(|object| holds(object)).count();
        ensure!(found == count, "{} has left {found} of {path} as wanted, not {count}", self.name);
        Ok(())
    }

    async fn expect_ready(&self, status: &str) -> Result<()> {
        let says = |condition: &Value| condition["type"] == "Ready" && condition["status"] == status;
        self.expect(APPS, self.count, |app| {
            app["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(says))
        })
        .await
    }
}

impl Bench {
    /// A phase lasts until the operator has been quiet for two seconds.
    async fn phase(
        &mut self,
        run: &mut Run,
        operator: &mut Contender,
        phase: &str,
        cause: impl AsyncFnOnce(&Cluster, &mut Contender) -> Result<()>,
    ) -> Result<()> {
        let before = run.usage(operator).await?;
        cause(&run.cluster, operator).await?;
        operator.settle(Duration::from_secs(2)).await?;
        let (after, memory) = (run.usage(operator).await?, operator.memory("VmRSS")? / 1e6);
        for (what, total, used) in [
            ("CPU, s", &mut run.total.cpu, after.cpu - before.cpu),
            ("requests", &mut run.total.requests, after.requests - before.requests),
            ("server's CPU, s", &mut run.total.server_cpu, after.server_cpu - before.server_cpu),
        ] {
            *total += used;
            self.report.add(&format!("{phase}: {what}"), run.name, used);
        }
        self.report.add(&format!("{phase}: resident memory, MB"), run.name, memory);
        run.most_memory = run.most_memory.max(memory);
        Ok(())
    }

    async fn run_operator(&mut self, mut run: Run) -> Result<()> {
        let (count, spawn) = (run.count, |bench: &Self, run: &Run| {
            bench.programs.spawn(run.name, "webapp", "", &run.kubeconfig, false)
        });
        let mut operator = spawn(self, &run)?;
        operator.ask("start").await?;
        operator.settle(Duration::from_secs(1)).await?;
        let create =
            async |cluster: &Cluster, _: &mut _| data::create(cluster, (0..count).map(app)).await.map(drop);
        self.phase(&mut run, &mut operator, "Creation", create).await?;
        for path in [DEPLOYMENTS, INGRESSES] {
            run.expect(path, count, |_| true).await?;
        }
        run.expect("/api/v1/services", count, |service| service["metadata"]["name"] != "kubernetes").await?;
        run.expect_ready("False").await?;

        drop(operator);
        let mut operator = spawn(self, &run)?;
        let start = async |_: &_, operator: &mut Contender| operator.ask("start").await.map(drop);
        self.phase(&mut run, &mut operator, "Restart", start).await?;
        let stats = operator.ask("reads 0").await?;
        let passes = stats.reads["passes"].as_f64().unwrap_or(stats.progress);
        ensure!(passes >= count as f64, "{} has made only {passes} passes after its restart", run.name);

        let statuses = (0..count * ROUNDS).map(|step| rolled_out(step % count, step / count));
        let storm = async |cluster: &Cluster, _: &mut _| data::set_statuses(cluster, statuses).await;
        self.phase(&mut run, &mut operator, "Storm", storm).await?;
        run.expect_ready("True").await?;

        let routes = Crd::new("route.openshift.io", "Route", "routes");
        let install = async |cluster: &Cluster, _: &mut _| {
            cluster.install(&routes).await?;
            // In a CRD's first 5 s, the server holds each create for 2 s. That would pass for the end of the phase.
            tokio::time::sleep(Duration::from_secs(7)).await;
            Ok(())
        };
        self.phase(&mut run, &mut operator, "Routes", install).await?;
        run.expect("/apis/route.openshift.io/v1/routes", count, |_| true).await?;
        run.expect(INGRESSES, 0, |_| true).await?;
        run.expect_ready("False").await?;

        self.report.add(OPERATOR_CPU, run.name, run.total.cpu);
        self.report.add(OPERATOR_MEMORY, run.name, run.most_memory);
        self.report.add("Whole operator: requests", run.name, run.total.requests);
        self.report.add("Whole operator: server's CPU, s", run.name, run.total.server_cpu);
        Ok(())
    }

    pub(super) async fn operator(&mut self) -> Result<()> {
        for name in self.programs.available(&["dynwatch", "kube typed", GO]) {
            let cluster = Cluster::start().await?;
            data::create_teams(&cluster).await?;
            cluster.install(&WebApp::crd()).await?;
            let user = cluster.user("default", "operator").await?;
            user.grant(None, "*.*", &["get", "list", "watch", "create", "update", "patch", "delete"]).await?;
            let (kubeconfig, count) = (cluster.kubeconfig(&user.config())?, self.size(2000, 400));
            self.run_operator(Run {
                name,
                count,
                cluster,
                kubeconfig,
                total: Usage::default(),
                most_memory: 0.0,
            })
            .await?;
        }
        Ok(())
    }
}
