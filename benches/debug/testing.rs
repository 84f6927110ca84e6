//! Times the test kit as an operator's tests meet it: in a debug build. `bench testing` runs this.
//!
//! It takes the number of rows, and prints a line of JSON for each sample.

#[path = "../../examples/webapp-operator/operator.rs"]
pub mod webapp;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dynwatch::{Manager, ManagerBuilder, Rbac};
use dynwatch_testkit::{Cluster, Connection, Crd, User};
use kube::CustomResourceExt;
use serde_json::{Value, json};
use webapp::{NAME, WebApp, WebApps};

fn shop(image: usize) -> Value {
    let spec = json!({"image": format!("shop:{image}"), "host": "shop.example.com", "tls": true});
    json!({"apiVersion": "demo.example.com/v1", "kind": "WebApp", "metadata": {"name": "shop"}, "spec": spec})
}

fn optional_kinds() -> [Crd; 2] {
    [
        Crd::new("route.openshift.io", "Route", "routes"),
        Crd::new("cert-manager.io", "Certificate", "certificates"),
    ]
}

/// Each row has a cluster of its own, with none, one or both of the optional kinds.
async fn rows(count: usize) -> Result<Duration> {
    let began = Instant::now();
    for number in 0..count {
        let row = Cluster::in_memory().one_pass(NAME, |manager| WebApps::add(manager, None));
        let row = optional_kinds().iter().take(number % 3).fold(row, |row, crd| row.given(crd));
        let report = row.given(&WebApp::crd()).given(&shop(number)).run("webapp", "default/shop").await?;
        ensure!(report.writes().len() == if number % 3 == 2 { 5 } else { 4 }, "{report}");
    }
    Ok(began.elapsed())
}

/// The time per trial, with its share of the clean runs.
async fn trial<C: Connection>(
    cluster: Cluster,
    connect: fn(User) -> dynwatch_testkit::Result<C>,
    builder: fn(C) -> ManagerBuilder,
) -> Result<Duration> {
    let [routes, certificates] = optional_kinds();
    for crd in [json!(routes), json!(certificates), json!(WebApp::crd())] {
        cluster.install(&crd).await?;
    }
    let offline = Manager::offline("default", NAME).build()?;
    WebApps::add(&offline, None)?;
    for manifest in offline.rbac(Rbac::new("default", NAME).crds(true))? {
        cluster.apply(&manifest).await?;
    }
    let operator = move |connection| async move {
        let manager = builder(connection).build()?;
        WebApps::add(&manager, None)?;
        manager.run(std::future::pending::<()>()).await
    };
    let exploration = cluster
        .explore(connect(cluster.user("default", NAME).await?)?, operator)
        .step(async |cluster| cluster.apply(&shop(1)).await)
        .step(async |cluster| {
            cluster.patch(&shop(1), json!({"spec": {"image": "shop:2", "tls": false}})).await
        })
        .optional(&routes)
        .optional(&certificates);
    let began = Instant::now();
    let trials = exploration.run().await?.trials();
    Ok(began.elapsed() / u32::try_from(trials)?)
}

fn show(figure: &str, server: &str, time: Duration) {
    println!("{}", json!([figure, server, time.as_secs_f64() * 1000.0]));
}

fn main() -> Result<()> {
    const TRIAL: &str = "A trial of explore, ms";
    let count = std::env::args().nth(1).context("give the number of rows")?.parse()?;
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build()?.block_on(
        async {
            show(&format!("{count} table rows, ms"), "in memory", rows(count).await?);
            let time = trial(
                Cluster::in_memory(),
                |user| user.client(),
                |client| Manager::with_client(client, NAME),
            );
            show(TRIAL, "in memory", time.await?);
            anyhow::Ok(())
        },
    )?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let time =
            trial(Cluster::start().await?, |user| Ok(user.config()), |config| Manager::builder(config, NAME));
        show(TRIAL, "real server", time.await?);
        Ok(())
    })
}
