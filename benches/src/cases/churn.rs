//! Kinds that come and go.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use dynwatch_testkit::{Crd, Proxy};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Bench;
use crate::{
    data,
    process::{Contender, GO},
    report::ACTIVATION,
};

const OURS: &str = "dynwatch";
const FLOOR: &str = "floor: a tight poll";
const ACTIVATED: [&str; 5] = [OURS, FLOOR, "kube with a CRD watch", "kube dynamic", GO];
/// The longest period of any contender's retries, which is controller-runtime's.
const PHASES: Duration = Duration::from_secs(10);

/// A contender that waits for the Certificates of a group of its own.
struct Waiting {
    name: &'static str,
    group: String,
    /// `None` for the floor.
    contender: Option<Contender>,
}

/// One request on an open connection, so that the clock starts close to the server's work.
pub(super) async fn apply_crd(client: &Client, crd: &Value) -> Result<()> {
    let (name, params) = (crd["metadata"]["name"].as_str().unwrap_or_default(), PatchParams::apply("bench"));
    let request = Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").patch(
        name,
        &params,
        &Patch::Apply(crd),
    )?;
    Ok(client.request_text(request).await.map(drop)?)
}

fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}

impl Waiting {
    /// From applying the CRD, at a random moment, until the contender is ready or a list is answered.
    async fn time_activation(&mut self, client: &Client) -> Result<f64> {
        sleep(Duration::from_millis(250) + PHASES.mul_f64(fastrand::f64())).await;
        let (crd, began) = (data::crd(&self.group, "Certificate")?, Instant::now());
        apply_crd(client, &crd).await?;
        let list =
            || http::Request::get(format!("/apis/{}/v1/certificates?limit=500", self.group)).body(Vec::new());
        match &mut self.contender {
            Some(contender) => drop(contender.until(1).await?),
            None => {
                while client.request_text(list()?).await.is_err() {
                    sleep(Duration::from_millis(1)).await;
                }
            }
        }
        Ok(millis(began))
    }
}

impl Bench {
    async fn start_waiting(&self, name: &'static str, group: String, kubeconfig: &Path) -> Result<Waiting> {
        let spawn = || self.programs.spawn(name, "activate", &group, kubeconfig, false);
        let mut contender = (name != FLOOR).then(spawn).transpose()?;
        if let Some(contender) = &mut contender {
            contender.ask("start").await?;
        }
        Ok(Waiting { name, group, contender })
    }

    /// Installs each one's kind at a moment of its own, and then removes them one by one.
    async fn install_and_remove(
        &mut self,
        mut waiting: Vec<Waiting>,
        figures: (&str, Option<&str>),
    ) -> Result<()> {
        let client = self.cluster.client()?;
        client.apiserver_version().await?;
        let times =
            futures::future::try_join_all(waiting.iter_mut().map(|one| one.time_activation(&client))).await?;
        for (Waiting { name, group, contender }, took) in waiting.into_iter().zip(times) {
            self.report.add(figures.0, name, took);
            let crd = data::crd(&group, "Certificate")?;
            if let Some((figure, mut contender)) = figures.1.zip(contender).filter(|_| name == OURS) {
                // The poll has a phase too.
                sleep(Duration::from_secs(2).mul_f64(fastrand::f64())).await;
                let began = Instant::now();
                self.cluster.delete(&crd).await?;
                contender.until(2).await?;
                self.report.add(figure, name, millis(began));
            }
            self.cluster.uninstall(&crd).await?;
        }
        Ok(())
    }

    pub(super) async fn activation(&mut self) -> Result<()> {
        for _ in 0..self.size(15, 3) {
            let mut waiting = Vec::new();
            for (number, name) in self.programs.available(&ACTIVATED).into_iter().enumerate() {
                waiting.push(
                    self.start_waiting(name, format!("activation{number}.test"), &self.kubeconfig).await?,
                );
            }
            self.install_and_remove(waiting, (ACTIVATION, Some("CRD deleted to absent, ms"))).await?;
        }

        let user = self.cluster.user("default", "no-crds").await?;
        let (kubeconfig, mut waiting) = (self.cluster.kubeconfig(&user.config())?, Vec::new());
        for number in 0..self.size(15, 4) {
            let group = format!("polled{number}.test");
            user.grant(None, &format!("certificates.{group}"), &["list", "watch"]).await?;
            waiting.push(self.start_waiting(OURS, group, &kubeconfig).await?);
        }
        // Until its first verdict, a watch asks more often than the poll does.
        sleep(Duration::from_secs(4)).await;
        let figures = (
            "CRD applied to ready, without rights on CRDs, ms",
            Some("CRD deleted to absent, without rights on CRDs, ms"),
        );
        self.install_and_remove(waiting, figures).await
    }

    pub(super) async fn idle(&mut self) -> Result<()> {
        let (absence, began, mut waiting) = (self.size(120, 12) as u64, Instant::now(), Vec::new());
        let names = self.programs.available(&ACTIVATED).into_iter().filter(|name| *name != FLOOR);
        for (number, name) in Vec::from_iter(names).repeat(self.size(5, 1)).into_iter().enumerate() {
            waiting.push(self.start_waiting(name, format!("late{number}.test"), &self.kubeconfig).await?);
        }

        let proxy = Proxy::start(self.cluster.config()).await?;
        let kinds: Vec<String> = (0..100).map(|number| format!("absent{number}.test/v1/Widget")).collect();
        let mut idler = self.programs.spawn(
            OURS,
            "follow",
            &kinds.join(","),
            &self.cluster.kubeconfig(&proxy.config())?,
            true,
        )?;
        idler.ask("start").await?;
        let before = idler.settle(Duration::from_secs(1)).await?;
        let (requests, lines, window) = (proxy.requests().len(), idler.log_lines(), Instant::now());
        let mut large = Vec::new();
        for number in 0..10 {
            let mut crd = data::crd("unrelated.test", &format!("Large{number}x"))?;
            crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] =
                "x".repeat(400_000).into();
            crd["metadata"]["annotations"] =
                json!({"kubectl.kubernetes.io/last-applied-configuration": "x".repeat(40_000)});
            self.cluster.install(&crd).await?;
            large.push(crd);
            if matches!(large.len(), 1 | 10) {
                let growth = (idler.settle(Duration::from_secs(2)).await?.heap - before.heap) / 1000.0;
                self.report.add(
                    "Idle: heap growth from unrelated 440 KB CRDs, KB",
                    &format!("{OURS}, after {}", large.len()),
                    growth,
                );
            }
        }
        sleep(Duration::from_secs(absence).saturating_sub(began.elapsed())).await;
        let per_poll = (proxy.requests().len() - requests) as f64 / (window.elapsed().as_secs_f64() / 2.0);
        self.report.add("Idle with 100 absent kinds: requests per poll interval", OURS, per_poll);
        self.report.add("Idle: log lines", OURS, idler.log_lines() - lines);
        self.install_and_remove(
            waiting,
            (&format!("CRD applied to ready after {absence} s of absence, ms"), None),
        )
        .await?;
        for crd in &large {
            self.cluster.uninstall(crd).await?;
        }
        Ok(())
    }

    pub(super) async fn cycles(&mut self) -> Result<()> {
        let (crd, cycles) = (Crd::new("cycles.test", "Widget", "widgets"), self.size(1000, 100));
        let mut contender = self.spawn(OURS, "follow", "cycles.test/v1/Widget", true)?;
        contender.ask("start").await?;
        for cycle in 1..=cycles {
            self.cluster.install(&crd).await?;
            self.cluster.apply(&crd.object("default", &format!("widget-{cycle}"))).await?;
            // A missed object ends the run here, with an error.
            let reconciled = contender.until(cycle).await?.progress;
            if cycle == 50 || cycle == cycles {
                // The HTTP client drops a spare connection, with its buffers, after 90 to 180 s.
                sleep(Duration::from_secs(self.size(185, 0) as u64)).await;
                let stats = contender.settle(Duration::from_secs(2)).await?;
                let at = format!("{OURS}, cycle {cycle}");
                self.report.add("Install and remove cycles: reconciles", &at, reconciled);
                self.report.add("Cycles: live heap, KB", &at, stats.heap / 1000.0);
                self.report.add(
                    "Cycles: tasks, less one per socket",
                    &at,
                    stats.tasks - contender.sockets()?,
                );
                self.report.add("Cycles: sockets", &at, contender.sockets()?);
                self.report.add(
                    "Cycles: watches open on the server",
                    &at,
                    self.cluster.open_watches(&crd).await?.into(),
                );
            }
            self.cluster.uninstall(&crd).await?;
        }
        Ok(())
    }

    pub(super) async fn kinds(&mut self) -> Result<()> {
        for count in [self.size(50, 20), self.size(500, 100)] {
            // Ten to a group, as in a typical operator.
            let names: Vec<(String, String)> = (0..count)
                .map(|number| (format!("many{}.test", number / 10), format!("Kind{number}x")))
                .collect();
            let crds: Vec<Crd> =
                names.iter().map(|(group, kind)| Crd::new(group, kind, &data::plural(kind))).collect();
            let subject =
                Vec::from_iter(names.iter().map(|(group, kind)| format!("{group}/v1/{kind}"))).join(",");
            let mut contender = self.spawn(OURS, "follow", &subject, true)?;
            let empty = contender.ask("heap").await?;
            contender.ask("start").await?;
            let install = async |crd| {
                self.cluster.install(crd).await?;
                self.cluster.apply(&Crd::object(crd, "default", "one")).await.map(drop)
            };
            futures::stream::iter(&crds).map(install).buffer_unordered(8).try_collect::<()>().await?;
            let full = contender.until(count).await?;
            futures::stream::iter(&crds)
                .map(|crd| self.cluster.uninstall(crd))
                .buffer_unordered(8)
                .try_collect::<()>()
                .await?;
            let (end, at) =
                (contender.settle(Duration::from_secs(1)).await?, format!("{OURS}, {count} kinds"));
            self.report.add(
                "Kinds in and out at once: CPU per kind, ms",
                &at,
                (end.cpu_us - empty.cpu_us) / 1000.0 / count as f64,
            );
            self.report.add(
                "Kinds: live heap per installed kind, KB",
                &at,
                (full.heap - empty.heap) / 1000.0 / count as f64,
            );
        }
        Ok(())
    }
}
