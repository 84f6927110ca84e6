//! Many objects and many events.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use dynwatch_testkit::{Fault, Proxy, Request, eventually};
use serde_json::{Value, json};

use super::Bench;
use crate::{
    contenders::SENTINEL,
    data::{self, GROUP, OWNERS},
    process::GO,
    report::{DISPATCH, EVENT_CPU, GET, HEAP, SYNC_CPU},
};

const OURS: &str = "dynwatch";
const OURS_DECODED: &str = "dynwatch, keep_decoded";
const OURS_COMPRESSED: &str = "dynwatch, compressed";
const RUST: [&str; 3] = [OURS, "kube typed", "kube dynamic"];

impl Bench {
    /// Adds Certificates until there are `count`. The cases run in order of size.
    pub(super) async fn grow_to(&mut self, count: usize) -> Result<f64> {
        self.cluster.install(&data::crd(GROUP, "Certificate")?).await?;
        let numbers = std::mem::replace(&mut self.certificates, count)..count;
        data::create(&self.cluster, numbers.map(data::certificate)).await
    }

    /// The server cannot make events fast enough, so the proxy replays its objects as events. The sentinel's is last.
    async fn replay(&self, accept: &str, count: usize) -> Result<Fault> {
        let list =
            http::Request::get(format!("/apis/{GROUP}/v1/certificates")).header(http::header::ACCEPT, accept);
        let mut list: Value = self.cluster.client()?.request(list.body(Vec::new())?).await?;
        let is_sentinels = |object: &Value| object["metadata"]["ownerReferences"][0]["name"] == SENTINEL;
        let (last, others): (Vec<_>, Vec<_>) =
            list["items"].as_array_mut().context("no items")?.drain(..).partition(is_sentinels);
        let event = |(mut object, version): (Value, u64)| {
            object["metadata"]["resourceVersion"] = version.to_string().into();
            if let Some(status) = object.get_mut("status") {
                status["revision"] = version.into();
            }
            format!("{{\"type\":\"MODIFIED\",\"object\":{object}}}\n")
        };
        let objects = others.into_iter().cycle().take(count - 1).chain(last);
        Ok(Fault::body(200, String::from_iter(objects.zip(900_000_000..).map(event))))
    }

    pub(super) async fn events(&mut self) -> Result<()> {
        let (group, count) = (GROUP, self.size(100_000, 40_000));
        self.grow_to(OWNERS).await?;
        self.cluster.install(&data::crd(group, "App")?).await?;
        let app = |owner| json!({"apiVersion": format!("{group}/v1"), "kind": "App", "metadata": {"namespace": data::key(owner).0, "name": format!("app-{owner}")}});
        data::create(&self.cluster, (0..OWNERS).map(app)).await?;

        let whole = self.replay("application/json", count).await?;
        let metadata =
            self.replay("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1", count).await?;

        for name in [&RUST[..], &["dynwatch, history", "dynwatch, metadata", "kube metadata"]]
            .concat()
            .repeat(self.size(3, 1))
        {
            let replay = if name.ends_with("metadata") { &metadata } else { &whole };
            let proxy = Proxy::start(self.cluster.config()).await?;
            let mut contender = self.programs.spawn(
                name,
                "owners",
                group,
                &self.cluster.kubeconfig(&proxy.config())?,
                false,
            )?;
            contender.ask("start").await?;
            contender.until(1).await?;
            contender.settle(Duration::from_millis(300)).await?;
            // The next watch gets the replay, and whatever is asked after that marks its end.
            let (now, replayed_at) = (Instant::now(), Arc::new(OnceLock::new()));
            let is_new = move |request: &Request| {
                request.path().ends_with("/certificates") && request.received() > now
            };
            let (first, later) = (replayed_at.clone(), replayed_at);
            let is_replayed = move |request: &Request| {
                is_new(request) && request.is_watch() && first.set(request.received()).is_ok()
            };
            let is_after_replay = move |request: &Request| {
                is_new(request) && later.get().is_some_and(|&at| request.received() > at)
            };
            let _replaying = proxy.inject(replay.clone(), is_replayed);
            let _over = proxy.inject(Fault::stall(), is_after_replay.clone());
            // A second list of the Apps would wake the sentinel early.
            let _held = proxy.inject(Fault::stall(), |request| request.path().ends_with("/apps"));
            let before = contender.ask("stats").await?;
            proxy.cut();
            contender.until(before.progress as usize + 1).await?;
            // The sentinel alone is no proof: a late first list wakes it too.
            eventually("the end of the replay", || async { proxy.count(&is_after_replay) > 0 }).await?;
            let after = contender.ask("stats").await?;
            self.report.add(EVENT_CPU, name, (after.cpu_us - before.cpu_us) / count as f64);
        }
        Ok(())
    }

    pub(super) async fn dispatch(&mut self) -> Result<()> {
        let (group, count) = (GROUP, self.size(10_000, 4000));
        self.grow_to(count).await?;
        for (figure, task) in [(DISPATCH, "sleep"), ("The same, each requeued after 10 ms", "sleep-and-wait")]
        {
            for name in [OURS, OURS_DECODED, "kube typed"].repeat(self.size(3, 1)) {
                let mut contender = self.spawn(name, task, group, false)?;
                contender.ask("start").await?;
                let (before, after) = (contender.until(count).await?, contender.until(count * 4).await?);
                self.report.add(
                    figure,
                    name,
                    (after.progress - before.progress) / (after.cpu_us - before.cpu_us) * 1e6,
                );
            }
        }
        Ok(())
    }

    /// CPU per object, and resident or live memory per object, from the start through one reconcile of each.
    async fn sync(
        &self,
        name: &str,
        task: &str,
        count: usize,
        count_heap: bool,
    ) -> Result<(f64, f64, crate::process::Contender)> {
        let mut contender = self.spawn(name, task, GROUP, count_heap)?;
        let (heap, resident) = (contender.ask("heap").await?.heap, contender.memory("VmRSS")?);
        let before = contender.ask("stats").await?;
        contender.ask("start").await?;
        let mut cpu = contender.until(count).await?.cpu_us - before.cpu_us;
        contender.settle(Duration::from_millis(100)).await?;
        if name == OURS_COMPRESSED {
            // It learns its last dictionary once the cache has stopped growing.
            cpu = contender.settle(Duration::from_secs(3)).await?.cpu_us - before.cpu_us;
        }
        let memory = if count_heap {
            contender.ask("heap").await?.heap - heap
        } else {
            contender.memory("VmRSS")? - resident
        };
        Ok((cpu / count as f64, memory / count as f64, contender))
    }

    pub(super) async fn compression(&mut self) -> Result<()> {
        let count = self.size(10_000, 5000);
        self.grow_to(count).await?;
        for name in [OURS, OURS_COMPRESSED].repeat(self.size(3, 1)) {
            let (cpu, resident, contender) = self.sync(name, "sync", count, false).await?;
            let figure = |what| format!("With {count} Certificates: {what}");
            self.report.add(
                &figure("resident memory of the process, MB"),
                name,
                contender.memory("VmRSS")? / 1e6,
            );
            self.report.add(&figure("its growth per object, B"), name, resident);
            self.report.add(&figure("CPU per object, µs"), name, cpu);
        }
        Ok(())
    }

    pub(super) async fn cache(&mut self) -> Result<()> {
        let count = self.size(20_000, 5000);
        let size = self.grow_to(count).await?;
        self.report.add("Objects cached", "all", count as f64);
        self.report.add("Size on the wire, B", "all", size);
        let contenders = self.programs.available(&[&RUST[..], &[OURS_DECODED, OURS_COMPRESSED, GO]].concat());
        // The first list also warms the server.
        for &name in &contenders {
            let (_, heap, mut contender) = self.sync(name, "sync", count, true).await?;
            self.report.add(HEAP, name, heap);
            if name == OURS {
                let before = contender.ask("heap").await?.heap;
                let growth = contender.ask(&format!("reads {count}")).await?.heap - before;
                self.report.add(
                    "Heap growth from all the reads below, %",
                    name,
                    growth / (heap * count as f64) * 100.0,
                );
            }
        }
        for name in contenders.repeat(self.size(3, 1)) {
            let (cpu, resident, mut contender) = self.sync(name, "sync", count, false).await?;
            self.report.add(SYNC_CPU, name, cpu);
            self.report.add("Resident memory per object after sync, B", name, resident);
            let reads = contender.ask(&format!("reads {count}")).await?.reads;
            for (figure, field, unit) in [
                ("Decoded get of 100 hot objects, ns", "hot", 1.0),
                (GET, "get", 1.0),
                ("Decoded list, µs", "list", 1000.0),
                ("Lookup by owner, µs", "owned", 1000.0),
            ] {
                reads[field].as_f64().inspect(|nanos| self.report.add(figure, name, nanos / unit));
            }
        }
        for name in [OURS, "kube typed"] {
            let peak = self.relist_peak(name, count).await?;
            self.report.add("Peak during a relist, over steady resident memory", name, peak);
        }
        Ok(())
    }

    pub(super) async fn pods(&mut self) -> Result<()> {
        let count = self.size(10_000, 2000);
        data::create(&self.cluster, (0..count).map(data::pod)).await?;
        data::set_statuses(&self.cluster, (0..count).map(data::pod)).await?;
        let contenders =
            self.programs.available(&[OURS, OURS_COMPRESSED, "dynwatch, two fields", "kube typed", GO]);
        for &name in &contenders {
            let (_, heap, _) = self.sync(name, "pods", count, true).await?;
            self.report.add("Pods: live heap per object, B", name, heap);
        }
        for name in contenders {
            let (cpu, resident, _) = self.sync(name, "pods", count, false).await?;
            self.report.add("Pods: resident memory per object, B", name, resident);
            self.report.add("Pods: CPU from list through reconcile, µs per object", name, cpu);
        }
        Ok(())
    }

    /// Fails unless the contender has asked for every page again, and has then gone back to watching.
    async fn relist_peak(&self, name: &str, count: usize) -> Result<f64> {
        let proxy = Proxy::start(self.cluster.config()).await?;
        let kubeconfig = self.cluster.kubeconfig(&proxy.config())?;
        let mut contender = self.programs.spawn(name, "sync", GROUP, &kubeconfig, false)?;
        contender.ask("start").await?;
        contender.until(count).await?;
        contender.settle(Duration::from_millis(500)).await?;
        let is_watch = |request: &Request| request.path().ends_with("/certificates") && request.is_watch();
        let pages = || {
            proxy.count(|request| {
                request.path().ends_with("/certificates") && request.parameter("limit") == Some("500")
            })
        };
        let (steady, per_list) = (contender.memory("VmRSS")?, pages());
        contender.reset_peak()?;

        let status = json!({"kind": "Status", "status": "Failure", "code": 410, "reason": "Expired", "message": "too old"});
        let expired = proxy
            .inject(Fault::body(200, format!("{}\n", json!({"type": "ERROR", "object": status}))), is_watch);
        proxy.cut();
        eventually("a second list", || async { pages() > per_list }).await?;
        drop(expired);
        let is_watching = || proxy.count(|request| is_watch(request) && request.is_open()) > 0;
        eventually("the end of the second list", || async { pages() >= 2 * per_list && is_watching() })
            .await?;
        contender.settle(Duration::from_secs(2)).await?;
        Ok(contender.memory("VmHWM")? / steady)
    }

    pub(super) async fn scale(&mut self) -> Result<()> {
        let many = self.size(200_000, 15_000);
        self.grow_to(many).await?;
        let (_, heap, _) = self.sync(OURS, "sync", many, true).await?;
        let figure = |what| format!("With {many} objects: {what}");
        self.report.add(&figure("live heap per object, B"), OURS, heap);
        for _ in 0..self.size(3, 1) {
            let (cpu, resident, _) = self.sync(OURS, "sync", many, false).await?;
            self.report.add(&figure("resident memory per object, B"), OURS, resident);
            self.report.add(&figure("CPU per object, µs"), OURS, cpu);
        }
        Ok(())
    }
}
