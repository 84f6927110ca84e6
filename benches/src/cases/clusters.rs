//! Many clusters. All are clients of the one real server, each with a connection and a namespace of its own.

use std::time::{Duration, Instant};

use anyhow::Result;
use dynwatch_testkit::{Fault, Proxy};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Bench;
use crate::{
    contenders::clusters::DOOMED_EVERY,
    process::{Contender, GO},
};

const OURS: &str = "dynwatch";
const QUIET: Duration = Duration::from_secs(2);

struct Hub {
    name: &'static str,
    run: String,
    contender: Contender,
    /// The way to the clusters that stay healthy, and to the others.
    proxies: [Proxy; 2],
    progress: usize,
}

fn owner(run: &str, number: usize, value: usize) -> Value {
    let metadata = json!({"namespace": run, "name": format!("{run}-{number}")});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value.to_string()}})
}

impl Bench {
    async fn start_hub(&self, name: &'static str, task: &str, count: usize, count_heap: bool) -> Result<Hub> {
        let run = format!("hub{}", fastrand::u32(..));
        let proxies = [
            Proxy::start_http2(self.cluster.config()).await?,
            Proxy::start_http2(self.cluster.config()).await?,
        ];
        let [healthy, doomed] =
            [&proxies[0], &proxies[1]].map(|proxy| self.cluster.kubeconfig(&proxy.config()));
        let subject = format!("{run},{count},{},{}", healthy?.display(), doomed?.display());
        if task == "clusters" {
            self.cluster.create_namespace(&run).await?;
            for number in 0..count {
                self.cluster.create_namespace(&format!("{run}-{number}")).await?;
                self.cluster.apply(&owner(&run, number, 0)).await?;
            }
        }
        let mut contender = self.spawn(name, task, &subject, count_heap)?;
        contender.ask("start").await?;
        contender.until(count).await?;
        contender.settle(QUIET).await?;
        Ok(Hub { name, run, contender, proxies, progress: count })
    }

    /// From an edit of an owner until its three children are written.
    async fn time_edits(&mut self, hub: &mut Hub, count: usize, setting: &str) -> Result<()> {
        for number in (0..count).step_by(DOOMED_EVERY) {
            hub.progress += 1;
            sleep(Duration::from_millis(100)).await;
            let began = Instant::now();
            self.cluster.apply(&owner(&hub.run, number, hub.progress)).await?;
            hub.contender.until(hub.progress).await?;
            let (figure, millis) =
                ("Edit to children in a healthy cluster, ms", began.elapsed().as_secs_f64() * 1000.0);
            self.report.add(figure, &format!("{}, {setting}", hub.name), millis);
        }
        Ok(())
    }

    async fn measure_hub(&mut self, name: &'static str, count: usize) -> Result<()> {
        let resident =
            async |hub: &mut Hub| hub.contender.ask("heap").await.and(hub.contender.memory("VmRSS"));
        let one = resident(&mut self.start_hub(name, "clusters", 1, false).await?).await?;
        let mut hub = self.start_hub(name, "clusters", count, false).await?;
        let each = (resident(&mut hub).await? - one) / (count - 1) as f64;
        self.report.add("Resident memory per cluster, KB", name, each / 1000.0);

        self.time_edits(&mut hub, count, "none silent").await?;
        let _silence = hub.proxies[1].inject(Fault::stall(), |_| true);
        hub.proxies[1].black_hole();
        // So that a pass hangs in each.
        for number in (1..count).step_by(DOOMED_EVERY) {
            self.cluster.apply(&owner(&hub.run, number, 1)).await?;
        }
        self.time_edits(&mut hub, count, "a quarter silent").await
    }

    /// Side by side. In the full run, for long enough that every watch is renewed.
    async fn measure_idle_hubs(&mut self, count: usize) -> Result<()> {
        let mut hubs = Vec::new();
        for name in self.programs.available(&[OURS, GO]) {
            hubs.push(self.start_hub(name, "clusters", count, false).await?);
        }
        let requests = |hub: &Hub| hub.proxies.iter().map(|proxy| proxy.count(|_| true)).sum::<usize>();
        let before = Vec::from_iter(hubs.iter().map(requests));
        let minutes = self.size(10, 1);
        sleep(Duration::from_secs(60 * minutes as u64)).await;
        for (hub, before) in hubs.iter().zip(before) {
            let rate = (requests(hub) - before) as f64 / (count * minutes) as f64;
            self.report.add("Requests per idle cluster and minute", hub.name, rate);
        }
        Ok(())
    }

    pub(super) async fn clusters(&mut self) -> Result<()> {
        for _ in 0..self.size(3, 1) {
            for name in self.programs.available(&[OURS, GO]) {
                self.measure_hub(name, self.size(200, 40)).await?;
            }
        }
        for count in [50, self.size(1000, 200)] {
            let mut hub = self.start_hub(OURS, "cluster-churn", count, true).await?;
            let (stats, at) = (hub.contender.ask("reads 1").await?, format!("{OURS}, after {count}"));
            self.report.add("Clusters added and removed: tasks", &at, stats.tasks);
            self.report.add(
                "Clusters: connections",
                &at,
                hub.proxies.iter().map(Proxy::connections).sum::<usize>() as f64,
            );
            self.report.add("Clusters: lines of metrics", &at, stats.reads.as_f64().unwrap_or(f64::NAN));
            self.report.add("Clusters: live heap, KB", &at, stats.heap / 1000.0);
        }
        self.measure_idle_hubs(self.size(200, 40)).await
    }
}
