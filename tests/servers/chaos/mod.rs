//! Everything at once, at random, and then a comparison with the server.
//!
//! `CHAOS_SEED` repeats a run's choices (not its timing), and `CHAOS_SECONDS` makes it longer.

mod compare;
mod operator;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use dynwatch_testkit::{ApiServer, EtcdHold, FaultGuard};
use fastrand::Rng;

use self::operator::{Observed, Operator};
use crate::support::*;

const GROUP: &str = "chaos.test";
const KINDS: [&str; 3] = ["Alpha", "Beta", "Gamma"];
const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const ALL: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];
const STEPS_PER_ROUND: usize = 70;

type Id = (String, String);

struct Chaos<'a> {
    rng: Rng,
    cluster: &'a Cluster,
    user: User,
    proxy: Proxy,
    /// Behind the proxy, and in front of both servers.
    balancer: Balancer,
    second: ApiServer,
    lag: Option<EtcdHold>,
    installed: BTreeMap<&'static str, Crd>,
    faults: Vec<FaultGuard>,
    has_rights: bool,
    writes: u64,
    /// UIDs that this test has deleted, or whose CRD it has.
    deleted: BTreeSet<String>,
    live: BTreeMap<Id, String>,
    counts: BTreeMap<&'static str, u64>,
}

impl Chaos<'_> {
    async fn grant(&mut self, on_crds: bool) -> Result<()> {
        if !std::mem::replace(&mut self.has_rights, true) {
            self.user.grant(None, &format!("*.{GROUP}"), ALL).await?;
            self.user.grant(Some("default"), "configmaps", ALL).await?;
            if on_crds {
                self.user.grant(None, CRDS, READ).await?;
            }
        }
        Ok(())
    }

    /// A write may meet a CRD change that the server is still taking in.
    async fn insist<T, F: Future<Output = dynwatch_testkit::Result<T>>>(write: impl Fn() -> F) -> Result<T> {
        let result = Mutex::new(None);
        eventually("a write", || async {
            let written = write().await;
            result.lock().insert(written).is_ok()
        })
        .await
        .ok();
        Ok(result.into_inner().unwrap()?)
    }

    async fn step(&mut self) -> Result<&'static str> {
        let (kind, name, cluster) =
            (self.rng.choice(KINDS).unwrap(), self.rng.choice(NAMES).unwrap(), self.cluster);
        let id = (kind.to_owned(), name.to_owned());
        Ok(match (self.rng.u32(0..122), self.installed.get(kind).cloned()) {
            (0..66, None) => {
                cluster.install(&crd(GROUP, kind)).await?;
                self.installed.insert(kind, crd(GROUP, kind));
                "install"
            }
            (0..42, Some(crd)) => {
                self.writes += 1;
                let object = merged(crd.object("default", name), json!({"spec": self.writes}));
                let stored = Self::insist(|| cluster.apply(&object)).await?;
                self.live.insert(id, stored["metadata"]["uid"].as_str().unwrap().into());
                "write"
            }
            (42..52, Some(crd)) => {
                self.deleted.extend(self.live.remove(&id));
                let object = crd.object("default", name);
                Self::insist(|| cluster.delete(&object)).await?;
                "delete"
            }
            (112.., _) => {
                let Some(uid) = self.live.get(&id) else { return Ok("nothing to copy") };
                if let Some(child) = cluster.get(&config_map("default", &format!("{uid}-always"))).await? {
                    self.writes += 1;
                    let copy = copy_of(&child, &format!("foreign-{uid}-{}", self.writes));
                    post(cluster, &config_maps_in("default"), &copy).await?;
                }
                "copy"
            }
            (52..56, Some(crd)) => {
                self.deleted.extend(self.live.extract_if(.., |id, _| id.0 == kind).map(|(_, uid)| uid));
                cluster.uninstall(&crd).await?;
                self.installed.remove(kind);
                "uninstall"
            }
            (roll @ 56..66, Some(crd)) => {
                let served: &[&str] =
                    self.rng.choice([&["v1"][..], &["v2"], &["v1", "v2"], &["v2", "v1"]]).unwrap();
                let crd = if roll < 61 { crd.versions(served) } else { crd };
                let mut manifest = serde_json::to_value(&crd)?;
                for version in manifest["spec"]["versions"].as_array_mut().unwrap() {
                    version["schema"]["openAPIV3Schema"]["properties"] =
                        json!({"default": {"type": "integer", "default": self.writes}});
                }
                cluster.install(&manifest).await?;
                self.installed.insert(kind, crd);
                if roll < 61 { "version change" } else { "schema change" }
            }
            (66..69, _) => {
                self.user.revoke_all().await?;
                self.has_rights = false;
                "revoke"
            }
            (69..77, _) => {
                let on_crds = self.rng.bool();
                self.grant(on_crds).await?;
                "grant"
            }
            (77..81, _) => {
                self.proxy.cut();
                "cut"
            }
            (81, _) => {
                self.proxy.black_hole();
                "black hole"
            }
            (82..88, _) => {
                let faults = [
                    Fault::status(500, "chaos"),
                    Fault::status(410, "chaos"),
                    Fault::throttle(1),
                    Fault::body(200, "{\"cut"),
                    Fault::stall(),
                    Fault::body(404, "404 page not found"),
                    Fault::delay(POLL),
                ];
                let (fault, share) = (self.rng.choice(faults).unwrap(), self.rng.u8(0..3));
                let plural = format!("{}s", kind.to_lowercase());
                self.faults.push(self.proxy.inject(fault, move |request| {
                    [true, request.is_watch(), request.path().ends_with(&plural)][usize::from(share)]
                }));
                "fault"
            }
            (99, _) => {
                cluster.restart_api_server(self.rng.choice([Stop::Kill, Stop::Graceful]).unwrap()).await?;
                "restart"
            }
            (100..105, _) => {
                let servers = [cluster.config(), self.second.config()];
                self.balancer
                    .route(self.rng.choice([&servers[..1], &servers[1..], &servers]).unwrap().to_vec())?;
                self.balancer.cut();
                "reroute"
            }
            (105..110, _) => {
                self.lag = self.lag.is_none().then(|| self.second.hold_etcd());
                "lag or catch up"
            }
            (110..112, _) => {
                self.faults.push(self.proxy.inject(Fault::body(404, "404 page not found"), |_| true));
                self.proxy.cut();
                "gateway"
            }
            _ => {
                self.faults.clear();
                "heal"
            }
        })
    }

    /// Deletes an object while no watch can deliver that, so that only the diff of a list can find it.
    async fn delete_unseen(&mut self, watch: &Dynamic) -> Result<()> {
        let (kind, cluster) = (KINDS[0], self.cluster);
        let crd = self.installed.entry(kind).or_insert_with(|| crd(GROUP, kind)).clone();
        if cluster.get(&crd).await?.is_none() {
            cluster.install(&crd).await?;
        }
        let object = crd.object("default", "unseen");
        let stored = Self::insist(|| cluster.apply(&object)).await?;
        until("the object", || watch.get("default", "unseen").is_ok_and(|found| found.is_some())).await?;

        let _expired = self.proxy.inject(Fault::status(410, "too old"), watches_of("alphas"));
        self.proxy.cut();
        until("the watch to end", || open_watches(&self.proxy, "alphas") == 0).await?;
        self.deleted.insert(stored["metadata"]["uid"].as_str().unwrap().into());
        Self::insist(|| cluster.delete(&object)).await?;
        let lists = self.proxy.count(lists_of("alphas"));
        until("a list", || self.proxy.count(lists_of("alphas")) > lists).await
    }

    /// Goes back to a copy of etcd that lacks one ConfigMap and has another, and lets the revision catch up unseen.
    async fn restore(&mut self, maps: &Handle<ConfigMap>) -> Result<()> {
        let (cluster, [lost, ghost]) =
            (self.cluster, ["lost", "ghost"].map(|name| config_map("default", name)));
        let mut revision = async || {
            self.writes += 1;
            let filler =
                merged(config_map("kube-public", "filler"), json!({"data": {"n": self.writes.to_string()}}));
            anyhow::Ok(
                cluster.apply(&filler).await?["metadata"]["resourceVersion"]
                    .as_str()
                    .unwrap()
                    .parse::<u64>()?,
            )
        };
        cluster.apply(&lost).await?;
        let copy = cluster.save_etcd()?;
        for _ in 0..100 {
            revision().await?;
        }
        cluster.delete(&lost).await?;
        cluster.apply(&ghost).await?;
        until("the ghost", || maps.get("default", "ghost").is_ok_and(|found| found.is_some())).await?;

        self.balancer.route([])?;
        self.balancer.cut();
        let reached = revision().await?;
        cluster.restore_etcd(&copy).await?;
        while revision().await? <= reached {}
        Ok(self.balancer.route([cluster.config(), self.second.config()])?)
    }
}

async fn run_chaos(seed: u64, length: Duration) -> Result<()> {
    let cluster = Cluster::start().await?;
    let user = cluster.user("default", "operator").await?;
    let (second, balancer) = (cluster.add_api_server().await?, Balancer::start(user.config()).await?);
    let proxy = Proxy::start_http2(balancer.config()).await?;
    let (runtime, observed) = (Isolated::new(), Arc::new(Mutex::new(Observed::default())));
    let options = builder(proxy.config())
        .watch_timeout(Duration::from_secs(6))
        .request_timeout(Duration::from_secs(3))
        .verdict_delay(Duration::from_secs(10));
    let manager = runtime.enter(|| options.build())?;
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespaces(["default"]))?;
    let watches = KINDS
        .map(|kind| manager.watch(Watch::dynamic(format!("{GROUP}/v2,v1/{kind}").parse().unwrap())).unwrap());
    for (kind, watch) in KINDS.into_iter().zip(&watches) {
        let controller = Controller::new(kind, watch).owns(&maps).backoff(POLL, POLL * 5);
        manager.add(controller, Operator { observed: observed.clone(), maps: maps.clone() })?;
    }
    let (installed, deleted, live, counts) = Default::default();
    let mut chaos = Chaos {
        rng: Rng::with_seed(seed),
        cluster: &cluster,
        user,
        proxy,
        balancer,
        second,
        lag: None,
        installed,
        faults: vec![],
        has_rights: false,
        writes: 0,
        deleted,
        live,
        counts,
    };
    chaos.grant(true).await?;
    let running = runtime.enter(|| run(&manager));
    until("the start", || manager.check_ready().is_ok()).await?;
    polls(&chaos.proxy, 2).await?;
    let baseline = runtime.own_tasks(&chaos.proxy);

    let began = Instant::now();
    while began.elapsed() < length {
        // Foreign objects that look as much like children as they can.
        for uid in chaos.live.values() {
            let owner = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "Alpha", "metadata": {"name": "a", "uid": uid}});
            cluster
                .apply(&merged(config_map("default", &format!("foreign-{uid}")), owned_by(&owner)))
                .await?;
        }
        for _ in 0..STEPS_PER_ROUND {
            let step = chaos.step().await?;
            println!("{:?} {step}", began.elapsed());
            *chaos.counts.entry(step).or_default() += 1;
            let pause = chaos.rng.u64(0..100);
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        (chaos.faults, chaos.lag) = (Vec::new(), None);
        let on_crds = chaos.rng.bool();
        chaos.grant(on_crds).await?;
        chaos.delete_unseen(&watches[0]).await?;
        // Before the restore too, which would otherwise take back statuses that were stored.
        chaos.settle(&watches, &maps, &observed).await?;
        chaos.restore(&maps).await?;
        chaos.settle(&watches, &maps, &observed).await?;
        *chaos.counts.entry("rounds settled").or_default() += 1;

        {
            let observed = observed.lock();
            anyhow::ensure!(observed.violations.is_empty(), "{:?}", observed.violations);
            let false_deletes = Vec::from_iter(observed.reported_deleted.difference(&chaos.deleted));
            anyhow::ensure!(false_deletes.is_empty(), "reported as deleted while alive: {false_deletes:?}");
        }
        let current = Vec::from_iter(
            observed.lock().last.values().flatten().map(|(uid, spec)| format!("{uid}-{spec}")),
        );
        for request in chaos.proxy.requests().iter().filter(|request| request.method() == "DELETE") {
            let name = request.path().rsplit('/').next().unwrap();
            let is_wanted = name.ends_with("-always")
                || name.starts_with("foreign-")
                || current.iter().any(|wanted| wanted == name);
            anyhow::ensure!(!is_wanted, "{name} was deleted");
        }
        until("tasks to be back at the baseline", || runtime.own_tasks(&chaos.proxy) <= baseline).await?;
        // There is no garbage collector here.
        for child in names(&maps)
            .unwrap_or_default()
            .iter()
            .filter(|child| chaos.deleted.iter().any(|uid| child.contains(uid)))
        {
            cluster.delete(&config_map("default", child)).await?;
        }
    }
    let pruned = chaos.proxy.count(|request| request.method() == "DELETE");
    println!(
        "seed {seed}: {:?}, {} passes, {pruned} prunes, {} requests",
        chaos.counts,
        observed.lock().passes,
        chaos.proxy.requests().len()
    );
    running.stop().await?;
    drop(manager);
    until("no task and no socket to be left", || runtime.tasks() == 0 && chaos.proxy.connections() == 0).await
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_at_once_settles_to_the_truth() -> Result<()> {
    let setting = |name| std::env::var(name).ok().map(|text| text.trim().parse::<u64>()).transpose();
    let (seed, seconds) = (setting("CHAOS_SEED")?.unwrap_or(1), setting("CHAOS_SECONDS")?.unwrap_or(25));
    println!("CHAOS_SEED={seed}");
    run_chaos(seed, Duration::from_secs(seconds))
        .await
        .map_err(|error| error.context(format!("CHAOS_SEED={seed}")))
}
