//! Kinds that come and go.

use std::time::{Duration, Instant};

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
const CRD_WATCH: &str = "kube with a CRD watch";
const FLOOR: &str = "floor: a tight poll";

/// One request on an open connection, so that the clock starts close to the server's work.
async fn apply_crd(client: &Client, crd: &Value) -> Result<()> {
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

impl Bench {
    /// From applying the CRD until the contender is ready, or with none, until a list is answered.
    async fn time_activation(
        &self,
        client: &Client,
        group: &str,
        contender: Option<&mut Contender>,
    ) -> Result<f64> {
        let (crd, began) = (data::crd(group, "Certificate")?, Instant::now());
        apply_crd(client, &crd).await?;
        let list = || http::Request::get(format!("/apis/{group}/v1/certificates?limit=500")).body(Vec::new());
        match contender {
            Some(contender) => drop(contender.until(1).await?),
            None => {
                while client.request_text(list()?).await.is_err() {
                    sleep(Duration::from_millis(1)).await;
                }
            }
        }
        let took = millis(began);
        self.cluster.uninstall(&crd).await?;
        Ok(took)
    }

    pub(super) async fn activation(&mut self) -> Result<()> {
        let (client, group) = (self.cluster.client()?, "activation.test");
        for repeat in 0..self.size(30, 10) {
            // The peers without a CRD watch take seconds, so they get few turns.
            let slow: &[&str] = if repeat < self.size(3, 1) { &["kube dynamic", GO] } else { &[] };
            for name in self.programs.available(&[&[OURS, FLOOR, CRD_WATCH], slow].concat()) {
                let mut contender =
                    (name != FLOOR).then(|| self.spawn(name, "activate", group, false)).transpose()?;
                if let Some(contender) = &mut contender {
                    contender.ask("start").await?;
                }
                sleep(Duration::from_millis(250)).await;
                let took = self.time_activation(&client, group, contender.as_mut()).await?;
                self.report.add(ACTIVATION, name, took);
            }
        }

        let user = self.cluster.user("default", "no-crds").await?;
        let groups: Vec<String> = (0..self.size(8, 4)).map(|number| format!("polled{number}.test")).collect();
        let (kubeconfig, mut waiting) = (self.cluster.kubeconfig(&user.config())?, Vec::new());
        for group in &groups {
            user.grant(None, &format!("certificates.{group}"), &["list", "watch"]).await?;
            waiting.push(self.programs.spawn(OURS, "activate", group, &kubeconfig, false)?);
            waiting.last_mut().expect("just pushed").ask("start").await?;
        }
        sleep(Duration::from_secs(4)).await;
        for (group, mut contender) in groups.iter().zip(waiting) {
            sleep(Duration::from_millis(fastrand::u64(0..1000))).await;
            let took = self.time_activation(&client, group, Some(&mut contender)).await?;
            self.report.add("The same without rights on CRDs, polling every 2 s, ms", OURS, took);
        }
        Ok(())
    }

    pub(super) async fn idle(&mut self) -> Result<()> {
        let (absence, began, mut waiting) = (self.size(120, 12) as u64, Instant::now(), Vec::new());
        let slow: &[&str] = if self.quick { &[] } else { &[GO, "kube dynamic"] };
        for (number, name) in
            self.programs.available(&[&[OURS, CRD_WATCH].repeat(5), slow].concat()).into_iter().enumerate()
        {
            let (group, mut contender) = (
                format!("late{number}.test"),
                self.spawn(name, "activate", &format!("late{number}.test"), false)?,
            );
            contender.ask("start").await?;
            waiting.push((name, group, contender));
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
        let client = self.cluster.client()?;
        client.apiserver_version().await?;
        for (name, group, mut contender) in waiting {
            let took = self.time_activation(&client, &group, Some(&mut contender)).await?;
            self.report.add(&format!("CRD applied to ready after {absence} s of absence, ms"), name, took);
            sleep(Duration::from_millis(250)).await;
        }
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
