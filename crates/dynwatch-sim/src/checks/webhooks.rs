//! Replicas with webhooks start, crash and rotate their CA in any order. One that is ready can be called, none waits for
//! itself, and the configuration stays until the operator is removed.
//!
//! It has a cluster and a runtime of its own, since replicas listen on a port. Nothing calls that: the server goes by
//! their readiness, as a Service does.

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use dynwatch::{LeaderElection, Manager};
use dynwatch_model::{Answer, CRDS, Key, Request, Server, client_from, items, plain_response, text, uid};
use dynwatch_webhook::{Address, Certificates, Hook, Webhooks};
use fastrand::Rng;
use http::Method;
use k8s_openapi::{
    ByteString, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::sleep};

use super::{
    own_crd::established,
    settled::{Check, ensure},
};
use crate::{
    apps::{GROUP, HOME},
    replica::NAME,
};

const CONFIGURATIONS: &str = "validatingwebhookconfigurations";
const ROLES: &str = "clusterroles";
const BUILT_IN: [(&str, &str, &str); 5] = [
    ("", "namespaces", "Namespace"),
    ("", "secrets", "Secret"),
    ("rbac.authorization.k8s.io", ROLES, "ClusterRole"),
    ("admissionregistration.k8s.io", CONFIGURATIONS, "ValidatingWebhookConfiguration"),
    ("admissionregistration.k8s.io", "mutatingwebhookconfigurations", "MutatingWebhookConfiguration"),
];
/// It has one more hook.
const LAST_RELEASE: u32 = 99;
const CA_LIFETIME: Duration = Duration::from_secs(240);
/// More than a replica takes to learn of a change, with its backoff.
const BETWEEN_LOOKS: Duration = Duration::from_secs(4);

struct Replica {
    manager: Manager,
    task: JoinHandle<()>,
    /// At the last look it was ready, and could not be called.
    was_wrongly_ready: bool,
}

struct Site {
    server: Server,
    rng: Rng,
    replicas: Vec<Replica>,
    refuses_writes: bool,
    configuration_uid: Option<String>,
    /// Each CA that the Secret has had in use, and when it expires. A replica may use one for a moment after it has gone.
    authorities: BTreeSet<(u64, String)>,
}

type SharedSite = Arc<Mutex<Site>>;

fn role() -> Key {
    Key::new(ROLES, "", &format!("{NAME}-webhooks.{HOME}"))
}

fn configuration() -> Key {
    Key::new(CONFIGURATIONS, "", &format!("{NAME}.{HOME}"))
}

fn decoded(value: &Value) -> String {
    String::from_utf8(serde_json::from_value::<ByteString>(value.clone()).unwrap_or_default().0)
        .unwrap_or_default()
}

impl Site {
    fn get(&self, key: &Key) -> Value {
        self.server.edit(|model, _| model.etcd.get(key).cloned().unwrap_or_default())
    }

    fn act(&self, key: &Key, method: Method) {
        let body = json!({"metadata": {"name": key.name}});
        self.server.edit(|model, catalog| model.act(catalog, Request::about(key, method, "user", body)));
    }

    fn refusal(&self, request: &Request) -> Option<Answer> {
        let has_hooks = || !items(&self.get(&configuration())["webhooks"]).is_empty();
        let has_endpoint = || self.replicas.iter().any(|replica| replica.manager.check_ready().is_ok());
        match request.plural.as_str() {
            _ if !request.is_write() => None,
            CONFIGURATIONS if self.refuses_writes || self.get(&role()).is_null() => {
                Some(Answer::refusal(403, "Forbidden", ""))
            }
            CRDS if has_hooks() && !has_endpoint() => {
                let mut refusal = Answer::refusal(500, "InternalError", "");
                refusal.body["message"] =
                    format!("failed calling webhook \"a\": Post \"https://hooks.{HOME}.svc:443/a\"").into();
                Some(refusal)
            }
            _ => None,
        }
    }

    /// As the server's controllers do.
    fn tidy(&self) {
        self.server.edit(|model, catalog| {
            let key = Key::new(CRDS, "", &format!("gizmos.{GROUP}"));
            if let Some(mut crd) = model.etcd.get(&key).filter(|crd| crd["status"].is_null()).cloned() {
                crd["status"] = established(&crd);
                model.etcd.put(key, crd);
            }
            while model.collect(catalog, |_| 0) {}
        });
    }

    fn note_authority(&mut self) {
        let secret = self.get(&Key::new("secrets", HOME, &format!("{NAME}-webhook-ca")));
        let stored: Value =
            serde_json::from_str(&decoded(&secret["data"]["authorities.json"])).unwrap_or_default();
        let current = &stored["current"];
        self.authorities
            .extend(current["expires"].as_u64().map(|time| (time, text(&current["certificate"]).into())));
    }

    /// Whether the server trusts the CA that the replica says it uses. It is known by when it expires.
    fn can_call(&self, manager: &Manager) -> bool {
        let metrics = manager.metrics();
        let expires = metrics
            .lines()
            .find_map(|line| line.strip_prefix("dynwatch_webhook_ca_expiry_timestamp_seconds "));
        let expires = expires.and_then(|time| time.parse().ok());
        let is_in = |bundle: String| {
            self.authorities
                .iter()
                .any(|(time, certificate)| Some(*time) == expires && bundle.contains(certificate))
        };
        match items(&self.get(&configuration())["webhooks"]) {
            [] => !manager.is_leader(),
            hooks => hooks.iter().all(|hook| is_in(decoded(&hook["clientConfig"]["caBundle"]))),
        }
    }

    fn look(&mut self) -> Check {
        let stored = self.get(&configuration());
        let known = self.configuration_uid.get_or_insert_default();
        ensure(known.is_empty() || known == uid(&stored), || {
            "the configuration has gone, though the operator has not".into()
        })?;
        *known = uid(&stored).into();
        for at in 0..self.replicas.len() {
            let manager = &self.replicas[at].manager;
            let is_wrong = manager.check_ready().is_ok() && !self.can_call(manager);
            let was_wrong = std::mem::replace(&mut self.replicas[at].was_wrongly_ready, is_wrong);
            ensure(!(is_wrong && was_wrong), || "a replica is ready, and cannot be called".into())?;
        }
        Ok(())
    }
}

fn start(site: &SharedSite, release: u32) -> Result<(), Box<dyn std::error::Error>> {
    let shared = site.clone();
    let exchange = move |request: Request| {
        let site = shared.clone();
        async move {
            let delay = site.lock().rng.u64(..50);
            sleep(Duration::from_millis(delay)).await;
            let mut site = site.lock();
            let answer: io::Result<_> = site
                .refusal(&request)
                .map_or_else(|| site.server.respond(&request), |refusal| plain_response(Some(refusal)));
            if request.is_write() {
                site.tidy();
                site.note_authority();
            }
            answer
        }
    };
    let election = LeaderElection::new().identity(&site.lock().rng.u64(..).to_string());
    let manager = Manager::with_client(client_from(HOME, exchange), NAME)
        .watch_crds(false)
        .leader_election(election)
        .build()?;
    let version = json!({"name": "v1", "served": true, "storage": true});
    let spec = json!({"group": GROUP, "names": {"kind": "Gizmo", "plural": "gizmos"}, "scope": "Namespaced", "versions": [version]});
    manager.install_crd(
        serde_json::from_value(json!({"metadata": {}, "spec": spec}))?,
        &format!("{release}.0.0"),
    )?;
    let mut webhooks = Webhooks::new(&manager, Address::service("hooks", 443)?)
        .certificates(Certificates::generated(CA_LIFETIME));
    webhooks.validate(Hook::<CustomResourceDefinition>::typed(), (), async |_, _, ()| Ok(()))?;
    if release == LAST_RELEASE {
        webhooks.validate(Hook::<k8s_openapi::api::core::v1::Node>::typed(), (), async |_, _, ()| Ok(()))?;
    }
    webhooks.serve(([127, 0, 0, 1], 0).into())?;
    let running = manager.clone().run(std::future::pending::<()>());
    let task = tokio::spawn(async move { running.await.expect("a new manager must run") });
    site.lock().replicas.push(Replica { manager, task, was_wrongly_ready: false });
    Ok(())
}

fn crash(site: &SharedSite, at: usize) {
    let replica = site.lock().replicas.swap_remove(at);
    replica.task.abort();
}

async fn watch_for(site: &SharedSite, looks: u32) -> Check {
    for _ in 0..looks {
        sleep(BETWEEN_LOOKS).await;
        site.lock().look()?;
    }
    Ok(())
}

async fn play(site: &SharedSite, mut rng: Rng) -> Check {
    let start = |release| {
        start(site, release).map_err(|error| format!("cannot start a replica with webhooks: {error}"))
    };
    for release in 1..=12 {
        let count = site.lock().replicas.len();
        match rng.u8(..6) {
            0 => site.lock().refuses_writes ^= true,
            1 => site.lock().act(&Key::new("secrets", HOME, &format!("{NAME}-webhook-ca")), Method::DELETE),
            2 | 3 if count > 0 => crash(site, rng.usize(..count)),
            _ if count < 3 => start(release)?,
            _ => {}
        }
        sleep(Duration::from_millis(rng.u64(..300))).await;
        let longest = if rng.u8(..4) == 0 { 60 } else { 4 };
        watch_for(site, rng.u32(..longest)).await?;
    }

    // A new release, from no replicas.
    site.lock().refuses_writes = false;
    while !site.lock().replicas.is_empty() {
        crash(site, 0);
    }
    start(LAST_RELEASE)?;
    watch_for(site, 12).await?;
    let manager = site.lock().replicas[0].manager.clone();
    ensure(manager.is_leader() && manager.check_ready().is_ok(), || {
        format!("a new release does not start: {:?}", manager.check_ready())
    })?;

    if rng.bool() {
        crash(site, 0);
    }
    let removed = if rng.bool() { role() } else { Key::new("namespaces", "", HOME) };
    site.lock().act(&removed, Method::DELETE);
    site.lock().tidy();
    sleep(3 * BETWEEN_LOOKS).await;
    let left = site.lock().get(&configuration());
    ensure(left.is_null(), || format!("the configuration outlives {removed}"))
}

pub fn check_webhooks(seed: u64) -> Check {
    let (mut rng, server) = (Rng::with_seed(seed), Server::default());
    for (group, plural, kind) in BUILT_IN {
        let scope = if kind == "Secret" { "Namespaced" } else { "Cluster" };
        let spec = json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [{"name": "v1", "served": true}]});
        server.edit(|model, _| {
            model.install(&json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec}))
        });
    }
    let site = Site {
        server,
        rng: rng.fork(),
        replicas: Vec::new(),
        refuses_writes: false,
        configuration_uid: None,
        authorities: BTreeSet::new(),
    };
    [role(), Key::new("namespaces", "", HOME)].iter().for_each(|key| site.act(key, Method::POST));
    let site = Arc::new(Mutex::new(site));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
    runtime.expect("cannot start tokio").block_on(async {
        // The wall clock follows the paused one only while that is ahead.
        sleep(Duration::from_secs(3600)).await;
        let verdict = play(&site, rng).await;
        // They hold the site, and it holds them.
        let _replicas = std::mem::take(&mut site.lock().replicas);
        verdict
    })
}
