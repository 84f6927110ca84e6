//! A few Secrets that are read, among many that are not.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use dynwatch_testkit::{Fault, Proxy, Request, eventually};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};

use super::Bench;
use crate::{
    data::{self, READERS, SECRETS_NAMESPACE, secret_name},
    process::{Contender, GO},
};

const OURS: &str = "dynwatch";
const DECLARED: &str = "dynwatch, declared";
const SECRET_BYTES: usize = 10_000;

fn object(kind: &str, number: usize) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": SECRETS_NAMESPACE, "name": secret_name(number)}})
}

fn secret(number: usize) -> Value {
    let (mut secret, mut bytes) = (object("Secret", number), vec![0; SECRET_BYTES]);
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    secret["data"] = json!({"key": ByteString(bytes)});
    secret
}

/// A list or a watch of all Secrets.
fn is_of_all(request: &Request) -> bool {
    request.path().ends_with("/secrets") && request.parameter("fieldSelector").is_none()
}

impl Bench {
    /// Waits until each reader has had a pass in which it read `names` Secrets.
    async fn start_reading(
        &self,
        name: &str,
        names: usize,
        kubeconfig: &Path,
        count_heap: bool,
    ) -> Result<(f64, Contender)> {
        let mut contender =
            self.programs.spawn(name, "secrets", &names.to_string(), kubeconfig, count_heap)?;
        let heap = contender.ask("heap").await?.heap;
        contender.ask("start").await?;
        contender.until(2 * READERS).await?;
        contender.settle(Duration::from_secs(1)).await?;
        Ok((contender.ask("heap").await?.heap - heap, contender))
    }

    pub(super) async fn claims(&mut self) -> Result<()> {
        let count = self.size(20_000, 2000);
        self.cluster.create_namespace(SECRETS_NAMESPACE).await?;
        data::create(&self.cluster, (0..count).map(secret)).await?;
        data::create(&self.cluster, (0..READERS).map(|number| object("ConfigMap", number))).await?;
        for name in self.programs.available(&[OURS, DECLARED, "kube typed", GO]) {
            let (heap, _) = self.start_reading(name, 1, &self.kubeconfig, true).await?;
            self.report.add(
                &format!("{READERS} of {count} Secrets are read: live heap, MB"),
                name,
                heap / 1e6,
            );
        }
        for name in [OURS, DECLARED].repeat(self.size(3, 1)) {
            self.time_wake_ups(name).await?;
        }
        for names in [1, self.size(100, 10)].repeat(self.size(3, 1)) {
            self.time_events(names).await?;
        }
        Ok(())
    }

    async fn time_wake_ups(&mut self, name: &str) -> Result<()> {
        let (_, mut contender) = self.start_reading(name, 1, &self.kubeconfig, false).await?;
        let secrets = Api::<Secret>::namespaced(self.cluster.client()?, SECRETS_NAMESPACE);
        for number in (0..READERS).cycle().take(self.size(500, 100)) {
            let before = contender.settle(Duration::from_millis(10)).await?.progress as usize;
            let patch = Patch::Merge(json!({"stringData": {"changed": fastrand::u64(..).to_string()}}));
            let (secret, params, began) = (secret_name(number), PatchParams::default(), Instant::now());
            let woken = async {
                let started = contender.until(before + 1).await.map(|_| began.elapsed())?;
                contender.until(before + 2).await.map(|_| [started, began.elapsed()])
            };
            let (patched, times) = tokio::join!(secrets.patch_metadata(&secret, &params, &patch), woken);
            patched?;
            for (figure, time) in
                ["Change sent to its reader's pass, ms", "The same, until the read returns, ms"]
                    .into_iter()
                    .zip(times?)
            {
                self.report.add(figure, name, time.as_secs_f64() * 1000.0);
            }
        }
        Ok(())
    }

    /// The proxy replays changes of Secrets that nobody reads.
    async fn time_events(&mut self, names: usize) -> Result<()> {
        let (count, proxy) = (self.size(100_000, 40_000), Proxy::start(self.cluster.config()).await?);
        let (_, mut contender) =
            self.start_reading(OURS, names, &self.cluster.kubeconfig(&proxy.config())?, false).await?;
        let who = format!("{OURS}, {} claims", names * READERS);
        let is_open = |request: &Request| {
            request.path().ends_with("/secrets") && request.is_watch() && request.is_open()
        };
        self.report.add("Watches of Secrets on the server", &who, proxy.count(is_open) as f64);

        let event = |(number, version): (usize, u64)| {
            let mut metadata = object("Secret", number)["metadata"].take();
            (metadata["uid"], metadata["resourceVersion"]) =
                (data::owner_uid(number).into(), version.to_string().into());
            let object = json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata});
            format!("{{\"type\":\"MODIFIED\",\"object\":{object}}}\n")
        };
        let numbers = (names * READERS..).take(count);
        let replay = Fault::body(200, String::from_iter(numbers.zip(900_000_000..).map(event)));
        // The next such watch gets the replay, and whatever is asked after that marks its end.
        let replayed_at = Arc::new(OnceLock::new());
        let (first, later) = (replayed_at.clone(), replayed_at);
        let is_after_replay = move |request: &Request| {
            is_of_all(request) && later.get().is_some_and(|&at| request.received() > at)
        };
        let (now, _over) = (Instant::now(), proxy.inject(Fault::stall(), is_after_replay.clone()));
        let _replaying = proxy.inject(replay, move |request| {
            is_of_all(request)
                && request.is_watch()
                && request.received() > now
                && first.set(request.received()).is_ok()
        });
        let before = contender.ask("stats").await?;
        proxy.cut();
        eventually("the end of the replay", || async { proxy.count(&is_after_replay) > 0 }).await?;
        let after = contender.ask("stats").await?;
        ensure!(after.progress == before.progress, "a pass has run, so more than events was measured");
        self.report.add(
            "CPU per event that nobody has claimed, µs",
            &who,
            (after.cpu_us - before.cpu_us) / count as f64,
        );
        Ok(())
    }
}
