//! One whole operator in each runtime, through four phases and some single edits, each on a cluster of its own.

use std::{
    path::PathBuf,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use dynwatch_testkit::{Cluster, Crd};
use futures::{AsyncBufReadExt, TryStreamExt};
use kube::{
    Api, CustomResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{Bench, server};
use crate::{
    contenders::{
        FLOOR,
        webapp::WebApp,
        webapp_bodies::{self as bodies, NOT_ADMITTED, UNSEEN_CHANGE, progressing},
    },
    data,
    process::{Contender, GO},
    report::{OPERATOR_CPU, OPERATOR_MEMORY, OPERATOR_PASSES, OPERATOR_SERVER_CPU},
};

const APPS: &str = "/apis/demo.example.com/v1/webapps";
const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";
const INGRESSES: &str = "/apis/networking.k8s.io/v1/ingresses";
/// How often each Deployment's status changes in the storm. Only the first time changes its readiness.
const ROUNDS: usize = 4;
const EDITS: usize = 50;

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

/// What is read before and after each phase.
const FIGURES: [&str; 5] =
    ["CPU, s", "passes", "requests", "writes, and reads of single objects", "server's CPU, s"];
type Usage = [f64; FIGURES.len()];

/// What the conditions of a WebApp say, without their times.
fn gist(app: &Value) -> Vec<[&Value; 5]> {
    let conditions = app["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .map(|one| ["type", "status", "reason", "message", "observedGeneration"].map(|field| &one[field]))
        .collect()
}

/// `unready` gives the message of `Ready` for a WebApp's name.
fn reports(app: &Value, unready: impl Fn(&str) -> String) -> bool {
    let metadata = &app["metadata"];
    gist(app)
        == gist(&bodies::status(
            metadata["generation"].as_i64(),
            &unready(metadata["name"].as_str().unwrap_or_default()),
        ))
}

struct Run {
    contender: &'static str,
    /// In the report.
    name: String,
    count: usize,
    cluster: Cluster,
    kubeconfig: PathBuf,
    total: Usage,
    most_memory: f64,
}

impl Run {
    async fn usage(&self, operator: &mut Contender) -> Result<Usage> {
        let cpu = operator.ask("stats").await?.cpu_us / 1e6;
        let stats = operator.ask("reads 0").await?;
        let passes = stats.reads["passes"].as_f64().unwrap_or(stats.progress);
        let server = server::Usage::read(&self.cluster).await?;
        Ok([cpu, passes, server.requests_of_accounts, server.operators_requests_for_objects, server.cpu])
    }

    /// Fails unless the collection has so many objects for which `holds`.
    async fn expect(&self, path: &str, count: usize, holds: impl Fn(&Value) -> bool) -> Result<()> {
        let list: Value = self.cluster.client()?.request(http::Request::get(path).body(Vec::new())?).await?;
        let found = list["items"].as_array().into_iter().flatten().filter(|object| holds(object)).count();
        ensure!(found == count, "{} has left {found} of {path} as wanted, not {count}", self.name);
        Ok(())
    }

    async fn expect_status(&self, unready: impl Fn(&str) -> String) -> Result<()> {
        self.expect(APPS, self.count, |app| reports(app, &unready)).await
    }

    /// In milliseconds, from sending each new image to the event of the status that follows the Deployment's write.
    async fn time_edits(&self) -> Result<Vec<f64>> {
        let client = self.cluster.client()?;
        let get = |query: &str| http::Request::get(format!("{APPS}?{query}")).body(Vec::new());
        let list: Value = client.request(get("limit=1")?).await?;
        let from = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let mut events =
            pin!(client.request_stream(get(&format!("watch=true&resourceVersion={from}"))?).await?.lines());
        let unready =
            |name: &str| format!("{}; {}", progressing("Deployment", name, UNSEEN_CHANGE), unadmitted(name));
        let mut times = Vec::new();
        for number in 0..EDITS {
            // The kit's own `patch` would first connect and read discovery, which takes longer than the operator.
            let metadata = &app(number)["metadata"];
            let [namespace, name] =
                ["namespace", "name"].map(|field| metadata[field].as_str().unwrap_or_default());
            let patch = Patch::Merge(json!({"spec": {"image": "registry.example.com/edited"}}));
            let apps = Api::<WebApp>::namespaced(client.clone(), namespace);
            let began = Instant::now();
            apps.patch(name, &PatchParams::default(), &patch).await?;
            loop {
                let line = tokio::time::timeout(Duration::from_secs(30), events.try_next()).await??;
                if reports(
                    &serde_json::from_str::<Value>(&line.context("the watch has ended")?)?["object"],
                    unready,
                ) {
                    break;
                }
            }
            times.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        Ok(times)
    }
}

fn unadmitted(name: &str) -> String {
    progressing("Route", name, NOT_ADMITTED)
}

impl Bench {
    /// A phase lasts until the operator has been quiet for two seconds.
    async fn phase(
        &mut self,
        run: &mut Run,
        operator: &mut Contender,
        phase: &str,
        cause: impl AsyncFnOnce(&Cluster, &mut Contender) -> Result<()>,
    ) -> Result<Usage> {
        let before = run.usage(operator).await?;
        cause(&run.cluster, operator).await?;
        operator.settle(Duration::from_secs(2)).await?;
        let (after, memory) = (run.usage(operator).await?, operator.memory("VmRSS")? / 1e6);
        let used = std::array::from_fn(|figure| after[figure] - before[figure]);
        for ((what, total), used) in FIGURES.iter().zip(&mut run.total).zip(used) {
            *total += used;
            self.report.add(&format!("{phase}: {what}"), &run.name, used);
        }
        self.report.add(&format!("{phase}: resident memory, MB"), &run.name, memory);
        run.most_memory = run.most_memory.max(memory);
        Ok(used)
    }

    async fn run_operator(&mut self, mut run: Run) -> Result<()> {
        let (count, spawn) = (run.count, |bench: &Self, run: &Run| {
            bench.programs.spawn(run.contender, "webapp", "", &run.kubeconfig, false)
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
        run.expect_status(|name| progressing("Deployment", name, "replicas is 0 of 2")).await?;

        drop(operator);
        let mut operator = spawn(self, &run)?;
        let start = async |_: &_, operator: &mut Contender| operator.ask("start").await.map(drop);
        let [_, passes, ..] = self.phase(&mut run, &mut operator, "Restart", start).await?;
        ensure!(passes >= count as f64, "{} has made only {passes} passes after its restart", run.name);

        let statuses = (0..count * ROUNDS).map(|step| rolled_out(step % count, step / count));
        let storm = async |cluster: &Cluster, _: &mut _| data::set_statuses(cluster, statuses).await;
        self.phase(&mut run, &mut operator, "Storm", storm).await?;
        run.expect_status(|_| String::new()).await?;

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
        run.expect_status(unadmitted).await?;

        let [cpu, passes, requests, for_objects, server_cpu] = run.total;
        for (figure, total) in [
            (OPERATOR_CPU, cpu),
            (OPERATOR_SERVER_CPU, server_cpu),
            (OPERATOR_PASSES, passes),
            ("Whole operator: requests", requests),
            ("Whole operator: writes, and reads of single objects", for_objects),
        ] {
            self.report.add(figure, &run.name, total);
        }
        if run.contender != FLOOR {
            self.report.add(OPERATOR_MEMORY, &run.name, run.most_memory);
            let times = run.time_edits().await?;
            times
                .into_iter()
                .for_each(|time| self.report.add("From an edit to its last write, ms", &run.name, time));
        }
        Ok(())
    }

    async fn operate(&mut self, contender: &'static str, name: String, count: usize) -> Result<()> {
        let cluster = Cluster::start().await?;
        data::create_teams(&cluster).await?;
        cluster.install(&WebApp::crd()).await?;
        let user = cluster.user("default", "operator").await?;
        user.grant(None, "*.*", &["get", "list", "watch", "create", "update", "patch", "delete"]).await?;
        let kubeconfig = cluster.kubeconfig(&user.config())?;
        self.run_operator(Run {
            contender,
            name,
            count,
            cluster,
            kubeconfig,
            total: Usage::default(),
            most_memory: 0.0,
        })
        .await
    }

    pub(super) async fn operator(&mut self) -> Result<()> {
        let operators = self.programs.available(&["dynwatch", "kube typed", GO]).repeat(self.size(3, 1));
        for contender in [operators, self.programs.available(&[FLOOR])].concat() {
            self.operate(contender, contender.into(), self.size(2000, 400)).await?;
        }
        Ok(())
    }

    pub(super) async fn large_operator(&mut self) -> Result<()> {
        let count = self.size(20_000, 1200);
        self.operate("dynwatch", format!("dynwatch, {count} WebApps"), count).await
    }
}
