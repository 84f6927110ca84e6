//! Many watches, and dead connections.

use std::time::{Duration, Instant};

use anyhow::Result;
use dynwatch_testkit::{Proxy, Request, Stop, within};
use tokio::time::sleep;

use super::Bench;
use crate::process::Contender;

const OURS: &str = "dynwatch";
const WATCHES: usize = 1200;
/// The pause between dynwatch's pings.
const PHASES: Duration = Duration::from_secs(15);

impl Bench {
    /// Waits until it watches the ConfigMaps of so many namespaces. Gives the CPU that it has taken.
    async fn watch_namespaces(&self, count: usize) -> Result<(f64, Contender)> {
        let mut contender = self.spawn(OURS, "namespaces", &count.to_string(), false)?;
        let before = contender.ask("stats").await?;
        contender.ask("start").await?;
        contender.until(1).await?;
        Ok((contender.settle(Duration::from_millis(200)).await?.cpu_us - before.cpu_us, contender))
    }

    /// From a connection's going silent, at a random moment, until the watch is open again.
    async fn time_silence(&self) -> Result<f64> {
        let proxy = Proxy::start_http2(self.cluster.config()).await?;
        let kubeconfig = self.cluster.kubeconfig(&proxy.config())?;
        let mut contender = self.programs.spawn(OURS, "namespaces", "1", &kubeconfig, false)?;
        contender.ask("start").await?;
        contender.until(1).await?;
        sleep(PHASES.mul_f64(fastrand::f64())).await;
        let began = Instant::now();
        proxy.black_hole();
        let is_new = |request: &Request| {
            request.is_watch() && request.path().ends_with("/configmaps") && request.received() > began
        };
        within(Duration::from_secs(300), "a new watch", || async { proxy.count(is_new) > 0 }).await?;
        Ok(began.elapsed().as_secs_f64())
    }

    pub(super) async fn connections(&mut self) -> Result<()> {
        for count in [300, self.size(3000, 1000)].repeat(self.size(3, 1)) {
            let (cpu, _) = self.watch_namespaces(count).await?;
            self.report.add(
                "CPU per watched namespace, µs",
                &format!("{OURS}, {count} namespaces"),
                cpu / count as f64,
            );
        }

        let ((_, mut contender), figure) =
            (self.watch_namespaces(WATCHES).await?, "Descriptors for 1,200 watches");
        self.report.add(figure, OURS, contender.descriptors()?);
        self.cluster.stop_api_server(Stop::Kill).await?;
        let mut most = 0.0f64;
        let sample = async {
            while contender.ask("stats").await?.progress < 2.0 {
                most = most.max(contender.descriptors()?);
                sleep(Duration::from_millis(5)).await;
            }
            anyhow::Ok(())
        };
        tokio::try_join!(sample, async { Ok(self.cluster.start_api_server().await?) })?;
        self.report.add(figure, "dynwatch, the most across a restart of the server", most);
        drop(contender);

        for seconds in
            futures::future::try_join_all((0..self.size(10, 2)).map(|_| self.time_silence())).await?
        {
            self.report.add("Silent connection to a new watch, s", OURS, seconds);
        }
        Ok(())
    }
}
